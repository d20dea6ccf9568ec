"""The parts of a GPU run, most valuable first, with their commands and time limits."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import tritium
from tritium.errors import unknown_name
from tritium.perf.bench.workloads import shipped_models
from tritium.perf.gpu_run.part import Command, Part

# What `make gpu` may take, less the runner's own start and end.
BUDGET_SECONDS = 475

_TESTS = Path(tritium.__file__).parents[2] / "tests"
_GENERATION_TESTS = _TESTS / "cuda" / "test_generation.py"
# The parts of the group `check` do the same, on many cores and without sharing a CUDA context.
_REPEATED_TEST = "test_each_implementation_equals_its_reference_on_a_gpu"
_SECONDS_FOR_A_TEST_FILE = 180
_NO_TESTS_COLLECTED = 5

_TRITIUM = (sys.executable, "-m", "tritium")
_ONE_KERNEL = (sys.executable, "-c", "import torch; torch.ones(8, device='cuda').sum().item()")
_ONCE = ("--repeats", "1", "--skip-startup")
_LLAMA_8B = "llama-3.1-8b"


@dataclass(frozen=True)
class Catalog:
    """Makes the parts for a device. With `tiny`, every model is the tiny one, so that a CPU can try the commands."""

    device: str = "cuda"
    tiny: bool = False

    def groups(self) -> dict[str, list[Part]]:
        """Return the parts of each group, in the order in which they run."""
        defaults = Part("defaults", 150, self.defaults)
        dtypes = Part("dtypes", 150, self.dtypes)
        candidates = Part("candidates", 270, self.candidates)
        first = [defaults, Part("generation", 165, self.generation), Part("decode", 160, self.decode)]
        rest = [
            Part("tests", 540, self.tests),
            Part("predictions", 300, self.predictions),
            Part("sanitizer", 420, self.sanitizer),
            Part("small", 420, self.small),
            Part("ncu", 360, self.ncu),
            candidates,
            dtypes,
            Part("8b", 540, self.llama_8b),
            Part("offline-8b", 540, self.offline_8b),
            Part("tune", 540, self.tune),
            Part("kernels", 540, self.kernels),
            Part("quantised", 480, self.quantised),
            Part("speculation", 360, self.speculation),
            Part("restore", 360, self.restore),
            Part("offline-small", 420, self.offline_small),
        ]
        return {"first": first, "all": rest, "check": [defaults, dtypes, candidates]}

    def select(self, names: Sequence[str]) -> list[Part]:
        """Return the parts that these names of parts and of groups stand for, each once."""
        groups = self.groups()
        known = groups | {part.name: [part] for part in groups["first"] + groups["all"]}
        chosen: dict[str, Part] = {}
        for name in names:
            if name not in known:
                raise unknown_name("part", name, known)
            chosen |= {part.name: part for part in known[name]}
        return list(chosen.values())

    def defaults(self, folder: Path) -> Iterator[Command]:
        """Each dtype compiles every kernel anew, so the first minutes go only to the one that models use."""
        yield self._check("--only", "defaults", "--dtype", "bfloat16", "--timeout", "90")

    def dtypes(self, folder: Path) -> Iterator[Command]:
        yield self._check("--only", "defaults", "--dtype", "float16", "--dtype", "float32", "--timeout", "90")

    def candidates(self, folder: Path) -> Iterator[Command]:
        yield self._check("--only", "candidates", "--timeout", "120")

    def generation(self, folder: Path) -> Iterator[Command]:
        yield from self._require_cuda()
        yield self._pytest(folder, _GENERATION_TESTS)

    def tests(self, folder: Path) -> Iterator[Command]:
        """Each file has a process, and so a CUDA context, of its own. Files without GPU tests are not imported."""
        yield from self._require_cuda()
        tests_of_cuda_itself = _GENERATION_TESTS.parent
        for path in sorted(_TESTS.rglob("test_*.py"), key=lambda path: (path.parent != tests_of_cuda_itself, path)):
            if path != _GENERATION_TESTS and "mark.gpu" in path.read_text(encoding="utf-8"):
                command = self._pytest(folder, path, ok_statuses=(0, _NO_TESTS_COLLECTED))
                yield replace(command, seconds=_SECONDS_FOR_A_TEST_FILE)

    def decode(self, folder: Path) -> Iterator[Command]:
        """One start serves both batch sizes, and it builds no kernel or graph for a larger batch."""
        workloads = ("--workload", "single", "--workload", "batch64", "--max-running-requests", "64")
        yield self._bench(folder / f"{_LLAMA_8B}.json", _LLAMA_8B, *workloads, "--peer", "none", *_ONCE)
        # The benchmark has just built these steps' kernels, so timing them one by one takes little more.
        yield self._predictions(folder, "step.llama_8b_batch_*", seconds=20)

    def predictions(self, folder: Path) -> Iterator[Command]:
        yield self._predictions(folder, "*", seconds=260)

    def sanitizer(self, folder: Path) -> Iterator[Command]:
        """Yield a trial of compute-sanitizer on one kernel, and then its three tools on every default kernel."""
        tool = [_cuda_tool("compute-sanitizer"), "--error-exitcode", "1", "--target-processes", "application-only"]
        tool += ["--launch-timeout", "0"]  # importing torch can take longer than the tool would wait
        tool += ["--report-api-errors", "no"]  # libraries make calls that may fail, and torch raises for the others
        yield Command([*tool, *_ONE_KERNEL], probe_prints="ERROR SUMMARY: 0 errors")
        tool += ["--print-limit", "50", "--kernel-name-exclude", "kns=_Z"]  # torch's kernels have C++ names
        program = [sys.executable, "-m", "tritium.perf.gpu_run.launch_defaults", "--device", self.device]
        # Each tensor is an allocation of its own with a gap after it, and a bad access ends only its own kernel.
        memcheck = ["--tool", "memcheck", "--padding", "256", "--destroy-on-device-error", "kernel"]
        yield Command([*tool, *memcheck, *program], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})
        yield Command([*tool, "--tool", "synccheck", *program])
        yield Command([*tool, "--tool", "racecheck", *program])

    def ncu(self, folder: Path) -> Iterator[Command]:
        """The ranking comes before the probe, since it is worth having where ncu does not work."""
        program = [sys.executable, "-m", "tritium.perf.gpu_run.costliest_kernels"]
        program += ["--model", self._model(_LLAMA_8B), "--device", self.device]
        ranking = folder / "costliest.txt"
        yield Command([*program, "rank", "--output", ranking], required=True)

        ncu = _cuda_tool("ncu")
        tool = [ncu, "--clock-control", "none", "--target-processes", "application-only"]
        counter = "sm__cycles_elapsed.max"
        yield Command([*tool, "--launch-count", "1", "--metrics", counter, *_ONE_KERNEL], probe_prints=counter)

        names = "|".join(map(re.escape, ranking.read_text().split()))
        report = folder / "costliest.ncu-rep"
        tool += ["--set", "full", "--profile-from-start", "off", "--kernel-name", f"regex:^({names})$"]
        yield Command([*tool, "--export", report, *program, "launch"], required=True)
        yield Command([ncu, "--import", report, "--page", "details", "--log-file", folder / "details.txt"])

    def small(self, folder: Path) -> Iterator[Command]:
        workloads = ("--workload", "single", "--workload", "wide")
        yield self._bench(folder / "qwen3-0.6b.json", "qwen3-0.6b", *workloads, "--peer", "none", *_ONCE)
        yield self._bench(folder / "llama-3.2-1b.json", "llama-3.2-1b", "--workload", "short")

    def llama_8b(self, folder: Path) -> Iterator[Command]:
        yield self._bench(folder / f"{_LLAMA_8B}.json", _LLAMA_8B, "--workload", "single", "--workload", "batch64")

    def offline_8b(self, folder: Path) -> Iterator[Command]:
        yield self._bench(folder / "qwen3-8b.json", "qwen3-8b", "--workload", "offline", "--peer", "continuous", *_ONCE)

    def offline_small(self, folder: Path) -> Iterator[Command]:
        arguments = ("--workload", "offline", "--peer", "continuous", *_ONCE)
        yield self._bench(folder / "qwen3-0.6b.json", "qwen3-0.6b", *arguments)

    def tune(self, folder: Path) -> Iterator[Command]:
        model = ("--device", self.device, "--model", self._model(_LLAMA_8B))
        budget = "30" if self.tiny else "420"
        yield Command(
            [*_TRITIUM, "tune", *model, "--workload", "offline", "--budget", budget, "--output", folder / "tuned"]
        )

    def kernels(self, folder: Path) -> Iterator[Command]:
        tuned = folder.parent / "tune" / "tuned"
        tables = ("--tuning-dir", tuned) if tuned.is_dir() else ()
        output = ("--output", folder / "kernels.json")
        yield Command([*_TRITIUM, "bench", "kernels", "--device", self.device, "--repeats", "1", *tables, *output])

    def quantised(self, folder: Path) -> Iterator[Command]:
        for scheme in ("fp8", "int4"):
            arguments = ("--workload", "single", "--quantization", scheme, *_ONCE)
            yield self._bench(folder / f"{scheme}.json", _LLAMA_8B, *arguments)

    def speculation(self, folder: Path) -> Iterator[Command]:
        head = Path(shipped_models()[self._model(_LLAMA_8B)]["model_path"], "eagle3")
        drafter = ("--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", str(head))
        yield self._bench(folder / "eagle3.json", _LLAMA_8B, "--workload", "guessable", *drafter, *_ONCE)

    def restore(self, folder: Path) -> Iterator[Command]:
        arguments = ["--workload", "restore", "--repeats", "1", "--max-total-tokens", "65536"]
        if self.tiny:
            arguments += ["--json-model-override-args", '{"max_position_embeddings": 65536}']
        yield self._bench(folder / f"{_LLAMA_8B}.json", _LLAMA_8B, *arguments)

    def _model(self, name: str) -> str:
        return "tiny" if self.tiny else name

    def _check(self, *arguments: str) -> Command:
        return Command([*_TRITIUM, "check", "--device", self.device, *arguments])

    def _bench(self, output: Path, model: str, *arguments: str) -> Command:
        engine = ("--device", self.device, "--model", self._model(model))
        return Command([*_TRITIUM, "bench", "engine", *engine, *arguments, "--output", output])

    def _predictions(self, folder: Path, cases: str, seconds: int) -> Command:
        program = [sys.executable, "-m", "tritium.perf.gpu_run.predictions", "--device", self.device]
        selection = ["--filter", "gemm.bf16.tokens_1" if self.tiny else cases, "--seconds", str(seconds)]
        return Command([*program, *selection, "--output", folder / "predictions.json"])

    def _require_cuda(self) -> Iterator[Command]:
        """Without a GPU, pytest would skip every test and succeed."""
        if self.device != "cpu":
            yield Command([sys.executable, "-c", "import torch; torch.cuda.init()"], required=True)

    def _pytest(self, folder: Path, path: Path, ok_statuses: tuple[int, ...] = (0,)) -> Command:
        selection = ("--all", "-m", "gpu and not hub", "-k", f"not {_REPEATED_TEST}")
        reporting = ("-q", "--tb=short", "--no-summary", "-p", "tritium.perf.gpu_run.pytest_verdicts")
        junit = folder / f"{path.parent.name}-{path.stem}.xml"
        arguments = [sys.executable, "-m", "pytest", *selection, *reporting, f"--junitxml={junit}", str(path)]
        return Command(arguments, {"HF_HUB_OFFLINE": "1"}, ok_statuses)


def _cuda_tool(name: str) -> str:
    """Return the tool on the PATH, else the one in the CUDA toolkit, else its bare name."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which(name) or shutil.which(name, path=toolkit) or name
