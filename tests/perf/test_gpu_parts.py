"""The parts of `make gpu`: a mistake in a command line must show here, not in a GPU's few minutes."""

import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import typer

from tritium.cli.main import app
from tritium.perf.bench.workloads import load_workload, shipped_models
from tritium.perf.gpu_run.archive import ARCHIVE_NAME
from tritium.perf.gpu_run.catalog import BUDGET_SECONDS, Catalog
from tritium.perf.gpu_run.costliest_kernels import time_shares

ROOT = Path(__file__).parents[2]
PARTS = Catalog().select(["first", "all"])
# What a GPU image may lack, of the packages that this project uses.
NOT_ON_THE_IMAGE = ["fastapi", "uvicorn", "llguidance", "av", "redis", "flashinfer", "xdist"]


def arguments_of(part, folder):
    (folder / "costliest.txt").write_text("first\nsecond\n")
    return [[str(argument) for argument in command.arguments] for command in part.commands(folder)]


def test_the_first_parts_fit_eight_minutes_and_any_other_fits_ten():
    groups = Catalog().groups()
    assert [part.name for part in groups["first"]] == ["defaults", "generation", "decode"]
    assert sum(part.seconds for part in groups["first"]) <= BUDGET_SECONDS <= 8 * 60
    assert sum(part.seconds for part in groups["check"]) < 10 * 60
    assert max(part.seconds for part in PARTS) < 10 * 60


def test_the_docs_list_every_part_in_order_with_its_limit():
    rows = re.findall(r"^\| `([\w-]+)` \| (\d+) \|", (ROOT / "docs" / "gpu-run.md").read_text(), re.MULTILINE)
    assert rows == [(part.name, str(part.seconds)) for part in PARTS]


def test_every_tritium_command_parses_and_names_real_models_and_workloads(tmp_path):
    commands = typer.main.get_command(app).commands
    lines = [arguments for part in PARTS for arguments in arguments_of(part, tmp_path)]
    lines = [arguments[3:] for arguments in lines if arguments[1:3] == ["-m", "tritium"]]
    assert {name for name, *_ in lines} == {"check", "bench", "tune"}
    for name, *arguments in lines:
        given = commands[name].make_context(name, arguments).params
        assert given["device"] == "cuda"
        if given.get("model_path"):
            assert given["model_path"] in shipped_models()
        if given.get("speculative_draft_model_path"):
            assert Path(given["speculative_draft_model_path"], "config.json").is_file()
        workloads = [given["workload"]] if name == "tune" else given.get("workload") or []
        for workload in set(workloads) - {"restore"}:
            assert load_workload(workload, 1000).lines


def test_the_workloads_of_the_first_benchmark_are_batches_of_1_and_64():
    assert [len(load_workload(name, 1000).lines) for name in ("single", "batch64")] == [1, 64]


def test_kernels_are_ranked_by_their_summed_time_under_the_names_that_ncu_matches():
    template = "void at::native::(anonymous namespace)::reduce_kernel<512, at::Sum<{}> >(at::Op<float>, int)"
    events = [
        {"cat": "kernel", "name": "_attention", "dur": 25},
        {"cat": "kernel", "name": template.format("float"), "dur": 20},
        {"cat": "kernel", "name": template.format("int"), "dur": 20},
        {"cat": "kernel", "name": "nvjet_tst_64x8_64x16_4x1_v_bz_TNT", "dur": 35},
        {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "dur": 900},
        {"name": "process_name"},
    ]
    shares = list(time_shares(events, "kernel").items())
    assert shares == [("reduce_kernel", 0.4), ("nvjet_tst_64x8_64x16_4x1_v_bz_TNT", 0.35), ("_attention", 0.25)]


@pytest.fixture
def bare_image(tmp_path):
    """An environment in which the packages that a GPU image may lack cannot be imported."""
    folder = tmp_path / "bare"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({NOT_ON_THE_IMAGE}))")
    return os.environ | {"PYTHONPATH": f"{ROOT / 'src'}{os.pathsep}{folder}", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def make(target, output, environment):
    """Return the exit status of a Makefile target on the CPU with the tiny model, and its records."""
    variables = [f"OUT={output}", f"PYTHON={sys.executable}", "VENV=absent", "GPU_FLAGS=--device cpu --tiny"]
    status = subprocess.run(["make", target, *variables], cwd=ROOT, env=environment).returncode
    with tarfile.open(output / ARCHIVE_NAME) as archive:
        return status, json.load(archive.extractfile("gpu-results/summary.json"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "headline"),
    [("decode", "batch64.throughput"), ("speculation", "guessable.speedup"), ("ncu", "costly kernel")],
)
def test_a_part_runs_on_the_tiny_model_with_only_a_gpu_image_s_packages(tmp_path, bare_image, part, headline):
    status, records = make(f"gpu-{part}", tmp_path, bare_image)
    assert status == 0
    assert any(headline in line for line in records[part]["headlines"])
    assert any("prediction.median_error" in line for line in records[part]["headlines"]) == (part == "decode")


@pytest.mark.slow
def test_the_programs_that_the_tools_watch_run(tmp_path, bare_image):
    catalog = Catalog("cpu", tiny=True)
    sanitized = arguments_of(*catalog.select(["sanitizer"]), tmp_path)[-1]
    profiled = arguments_of(*catalog.select(["ncu"]), tmp_path)[-2]
    assert "regex:^(first|second)$" in profiled

    def run_without_tool(arguments):
        program = arguments[arguments.index(sys.executable) :]
        return subprocess.run(program, env=bare_image, check=True, stdout=subprocess.PIPE, text=True).stdout

    assert re.match(r"ok   silu_gate launched on [1-9]", run_without_tool([*sanitized, "--op", "silu_gate"]))
    run_without_tool(profiled)


def pytest_output(folder, source):
    (folder / "test_planted.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "--no-summary", "-p", "tritium.perf.gpu_run.pytest_verdicts"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout


def test_a_failing_test_is_reported_before_a_later_one_ends_the_process(tmp_path):
    source = "import os\ndef test_right(): pass\ndef test_wrong(): assert 1 + 1 == 3\ndef test_fatal(): os._exit(1)\n"
    output = pytest_output(tmp_path, source)
    verdicts = re.findall(r"^(ok|FAIL) +test_planted.py::(\w+)", output, re.MULTILINE)
    assert verdicts == [("ok", "test_right"), ("FAIL", "test_wrong")]
    assert "assert 1 + 1 == 3" in output


def test_a_file_that_cannot_be_imported_is_reported_with_the_cause(tmp_path):
    output = pytest_output(tmp_path, "import absent_package")
    assert "\nFAIL test_planted.py cannot be imported" in output
    assert "No module named 'absent_package'" in output
