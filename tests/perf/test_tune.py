"""Runs with plugins are separate processes, since a plugin's declarations last as long as its process."""

import json
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tritium
from support import assert_oracle, fixed, prompt_of
from tritium.cli.main import run
from tritium.engine.worker.runner import Runner
from tritium.kernels.attention.op import attention, attention_sample
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import TARGETS
from tritium.perf.bench.kernels import attention_ratios, sdpa, time_once
from tritium.perf.bench.workloads import with_model
from tritium.perf.model_spec import ModelSpec
from tritium.perf.timing import Rotation, Timer, cache_bytes
from tritium.perf.tune import trials
from tritium.perf.tune.cases import find_tasks
from tritium.perf.tune.gain import seconds_without_and_with
from tritium.perf.tune.journal import Journal

EXAMPLE = Path(__file__).parents[2] / "examples" / "my_kernels.py"
SMALL = ["--device", "cpu", "--max-running-requests", "2", "--chunked-prefill-size", "6"]

# The reference sleeps, so that which candidate is fastest does not depend on the machine.
NAPS = """
import os, time, torch, tritium

def samples(make):
    for rows in ROWS if make.full_size else (3,):
        yield tritium.Sample(str(rows), (make.normal(rows, 8),))

@tritium.op(samples=samples, cost=lambda x: tritium.Cost(1 << 30, 0))
def double(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.02)
    return x * 2

@double.implementation("naps", space=tritium.Space(ms=NAP_MS))
def naps(x, config):
    time.sleep(config["ms"] / 1000)
    return x + x
"""
PLANTED = """
@double.implementation("crashing")
def crashing(x):
    os.abort()

@double.implementation("hanging")
def hanging(x):
    time.sleep(1000)

@double.implementation("raising")
def raising(x):
    raise RuntimeError("no such luck")

@double.implementation("wrong")
def wrong(x):
    return x * 2.001

@double.implementation("in_place")
def in_place(x):
    return x.mul_(2).clone()

@double.implementation("no_tail")
def no_tail(x):
    out = torch.empty_like(x)
    out[:2] = x[:2] * 2
    return out

calls = []

@double.implementation("right_once")
def right_once(x):
    calls.append(None)
    return x * 2 if len(calls) == 1 else x
"""


def command(*arguments):
    return [sys.executable, "-m", "tritium", *map(str, arguments)]


def cli(*arguments):
    return subprocess.run(command(*arguments), capture_output=True, text=True)


def naps(folder, ms, rows=(1,), more=""):
    (folder / "plugin.py").write_text(f"ROWS, NAP_MS = {rows}, {ms}\n{NAPS}{more}")
    return (
        "tune",
        "--model",
        "tiny",
        *SMALL,
        "--plugin",
        folder / "plugin.py",
        "--op",
        "double",
        "--output",
        folder / "out",
    )


def journal(folder, kind):
    lines = (folder / "trials.jsonl").read_text().splitlines() if (folder / "trials.jsonl").exists() else []
    return [record for line in lines if line.endswith("}") and (record := json.loads(line))["kind"] == kind]


def entries(folder, op):
    (path,) = folder.glob(f"*/{op}.json")
    return json.loads(path.read_text())["entries"]


@pytest.mark.slow
def test_bad_candidates_are_logged_and_skipped_and_a_rerun_times_only_what_is_new(tmp_path):
    out = tmp_path / "out"
    done = cli(*naps(tmp_path, (40, 8), more=PLANTED), "--trial-timeout", 4)
    assert done.returncode == 0, done.stderr
    first = journal(out, "trial")
    assert {each["implementation"]: each["verdict"] for each in first} == {
        "torch": "ok", "naps": "ok", "crashing": "crashed", "hanging": "hung", "raising": "failed",
        "wrong": "wrong", "in_place": "wrong", "right_once": "wrong", "no_tail": "wrong",
    }  # fmt: skip
    assert "skipped in_place: wrong: argument 0" in done.stderr and "no such luck" in done.stderr
    (entry,) = entries(out, "double").values()
    assert (entry["implementation"], entry["config"]) == ("naps", {"ms": 8}) and entry["default_time_us"] > 20000

    before = (out / "trials.jsonl").read_bytes()
    assert cli(*naps(tmp_path, (40, 8, 1), more=PLANTED), "--trial-timeout", 4).returncode == 0
    assert (out / "trials.jsonl").read_bytes().startswith(before)
    assert [each["config"] for each in journal(out, "trial")[len(first) :]] == [{"ms": 1}]
    assert [each["config"] for each in entries(out, "double").values()] == [{"ms": 1}]

    assert cli(*naps(tmp_path, (40, 8, 1), more=PLANTED), "--trial-timeout", 5).returncode == 0
    assert [each["timeout"] for each in journal(out, "trial") if each["verdict"] == "hung"] == [4, 5]

    arguments = naps(tmp_path, (40, 8, 1))
    (tmp_path / "plugin.py").write_text((tmp_path / "plugin.py").read_text().replace("x + x", "2 * x + 0"))
    listed = cli(*arguments, "--dry-run")
    assert (listed.returncode, listed.stdout.split()[0]) == (1, "stale")


@pytest.mark.slow
def test_a_killed_run_is_finished_by_two_at_once_with_no_trial_done_twice(tmp_path):
    arguments, out = naps(tmp_path, (30, 25, 5), rows=(1, 2, 4, 8)), tmp_path / "out"
    with subprocess.Popen(command(*arguments)) as killed:
        while len(journal(out, "trial")) < 6 and killed.poll() is None:
            time.sleep(0.02)
        killed.kill()
    assert 6 <= len(journal(out, "trial")) < 16
    with (out / "trials.jsonl").open("a") as file:
        file.write('{"format": 1, "kind": "tri')
    assert [each.wait() for each in [subprocess.Popen(command(*arguments)) for _ in range(2)]] == [0, 0]
    done = [(each["case"], each["candidate"]) for each in journal(out, "trial")]
    assert len(done) == len(set(done)) == 16
    assert [each["config"] for each in entries(out, "double").values()] == [{"ms": 5}] * 4


@pytest.mark.slow
def test_the_budget_cuts_a_hanging_trial_short_without_blaming_it(tmp_path):
    done = cli(*naps(tmp_path, (10**6,)), "--budget", 30, "--trial-timeout", 10**5)
    assert done.returncode == 0 and "the budget ran out with 1 keys left" in done.stderr
    assert all(each["verdict"] == "ok" for each in journal(tmp_path / "out", "trial"))


@pytest.mark.slow
def test_after_a_run_the_engine_has_no_untuned_key(tiny, tmp_path, capsys):
    arguments = ["tune", "--model", tiny, *SMALL, "--page-size", "4", "--output", str(tmp_path)]
    (tmp_path / "work.jsonl").write_text('{"input_ids": [1, 2, 3], "max_new_tokens": 20}')
    assert run([*arguments, "--dry-run"]) == 1 and "missing linear" in capsys.readouterr().out
    status, (out, err) = run([*arguments, "--workload", str(tmp_path / "work.jsonl")]), capsys.readouterr()
    # Whether a workload of milliseconds comes out slower is for the clock to say, not this test.
    assert status == ("the workload is slower" in err) and "End-to-end gain" in out
    assert journal(tmp_path, "final")[0]["case"] == "linear float32 48->160 tokens=1"  # twice in each of two layers
    assert "of roofline" in (tmp_path / "report.md").read_text() and (tmp_path / "report.png").stat().st_size
    assert len(list(tmp_path.glob("*/searches/*.png"))) == len(journal(tmp_path, "final"))
    assert run([*arguments, "--dry-run"]) == 0
    assert (
        run([*arguments, "--dry-run", "--dtype", "float16"]) == run([*arguments, "--dry-run", "--page-size", "8"]) == 1
    )

    options = {"max_running_requests": 2, "chunked_prefill_size": 6, "page_size": 4}
    with tritium.Engine(tiny, device="cpu", tuning_dir=tmp_path, **options) as engine:
        prompts = [prompt_of(length, length) for length in range(1, 15)]
        results = engine.generate(None, fixed(3), input_ids=prompts, return_logprob=True, logprob_start_len=0)
        used = engine.stats()["tuning"]
    assert set(used.values()) == {"user"}
    assert used.keys() <= {f"{op} {key}" for op in {key.split()[0] for key in used} for key in entries(tmp_path, op)}
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(tiny, prompt, result)


def test_the_gain_runs_the_whole_workload_on_both_engines(tiny, tmp_path, monkeypatch):
    launched, launch = Counter(), Runner.launch
    monkeypatch.setattr(
        Runner, "launch", lambda own, *args: (launched.update([own.kernels.tuning_dir]), launch(own, *args))[1]
    )
    with torch.inference_mode():
        seconds = seconds_without_and_with(
            {"model_path": tiny, "device": "cpu"}, str(tmp_path), torch.device("cpu"), [([1, 2], 5)]
        )
    assert launched == {None: 2 + 5, tmp_path: 2 + 5} and min(seconds) > 0


def test_tracing_for_a_gpu_finds_every_key_of_the_triton_path(tiny):
    options = {"model_path": tiny, "dtype": "float32", "max_running_requests": 4, "chunked_prefill_size": 40}
    tasks = find_tasks(ModelSpec(options, TARGETS["sm_90"]), [([1] * 9, 4)])
    with tritium.Engine(kernel_backend="triton", device="cpu", **options) as engine:
        engine.generate(["a" * 50, "b", "c"], fixed(2))
        traced = find_tasks(ModelSpec(options | {"kernel_backend": "triton"}, TARGETS["sm_90"]), [([1] * 9, 4)])
        assert engine.stats()["tuning"].keys() == {str(task.case) for task in traced}
    products = {"linear", "gated_linear", "normed_linear", "normed_qkv"}
    assert {task.case.op for task in tasks} - {task.case.op for task in traced} == products
    for task in tasks:
        assert task.binding.op.key(*task.case.sample(torch.device("cpu")).args) == task.case.key
        for other in filter(None, (task.odd, task.long)):
            assert task.binding.op.key(*other.sample(torch.device("cpu")).args) == task.case.key
        assert bool(task.long) == (task.case.op == "attention")
        assert task.odd or task.case.key.tokens <= 2
        if task.case.op == "attention":  # torch's cannot be captured
            assert {each.implementation for each in task.candidates()[0]} == {"triton", "tma", "shared_prefix"}


UNFIT = """
import torch, triton, triton.language as tl, tritium

@triton.jit
def square(x, out, N: tl.constexpr):
    places = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tile = tl.load(x + places)
    tl.store(out + places, tl.dot(tile, tile).to(tile.dtype))

def samples(make):
    yield tritium.Sample("one", (make.normal(128, 128),))

@tritium.op(samples=samples, cost=lambda x: tritium.Cost(1, 1))
def squared(x: torch.Tensor) -> torch.Tensor:
    return x @ x

@squared.implementation("triton", space=tritium.Space(N=(32, 33, 128), num_warps=(4, 1), unused=(0, 1)))
def launch(x, config):
    square[(1,)](x, out := torch.empty_like(x), N=config["N"], num_warps=config["num_warps"])
    return out
"""


@pytest.mark.slow
def test_pruning_for_an_absent_gpu_drops_what_does_not_build_spills_or_repeats(tmp_path):
    (tmp_path / "unfit.py").write_text(UNFIT)
    done = cli(
        "tune",
        "--model",
        "tiny",
        "--plugin",
        tmp_path / "unfit.py",
        "--op",
        "squared",
        "--target",
        "sm_90",
        "--output",
        tmp_path,
    )
    assert done.returncode == 0 and "3 of 12 Triton candidates" in done.stdout, done.stdout + done.stderr
    verdicts = {
        (each["config"]["N"], each["config"]["num_warps"]): each["verdict"] for each in journal(tmp_path, "build")
    }
    assert (verdicts[32, 4], verdicts[33, 4], verdicts[128, 1]) == ("ok", "failed", "spills")
    assert not journal(tmp_path, "trial") and not list(tmp_path.glob("*/*.json"))


def test_a_candidate_that_overflows_shared_memory_is_dropped():
    options = with_model({"max_running_requests": 1, "chunked_prefill_size": 1}, "tiny")
    task = next(
        each for each in find_tasks(ModelSpec(options, TARGETS["sm_90"]), [([1], 1)]) if each.case.op == "attention"
    )
    with pytest.raises(trials.Rejected, match="too large"):
        trials.build(task.case, task.candidates()[0][0], replace(TARGETS["sm_90"], shared_bytes=1024))


@pytest.mark.slow
def test_the_example_plugin_is_checked_tuned_benchmarked_and_dispatched(tmp_path):
    plugin = "--plugin", EXAMPLE
    checked = cli("check", "--op", "s[io]*", "--device", "cpu", *plugin)
    assert checked.returncode == 0
    assert "ok   silu_gate by_rows float32" in checked.stdout and "ok   soft_cap one_buffer float32" in checked.stdout
    assert "ok   silu_gate by_rows sm_90" in cli("check", "--op", "silu*", "--target", "sm_90", *plugin).stdout
    assert (
        "End-to-end gain" in cli("tune", "--model", "tiny", *SMALL, "--op", "s*", "--output", tmp_path, *plugin).stdout
    )
    assert {each["implementation"] for each in journal(tmp_path, "trial")} == {
        "native",
        "torch",
        "sigmoid",
        "one_buffer",
    }
    assert "soft_cap/one_buffer" in cli("bench", "kernels", "--filter", "soft_cap", *plugin).stdout

    # Whichever won here, the engine must run what the table names.
    (path,) = tmp_path.glob("*/silu_gate.json")
    options = with_model({"device": "cpu", "plugins": [str(EXAMPLE)], "tuning_dir": str(tmp_path)}, "tiny")
    code = f"""
import tritium
from tritium.kernels.runtime.tuning import Path, read_table, write_table
from tritium.plugins import load_plugins
load_plugins([{str(EXAMPLE)!r}])
digest, path = tritium.ops["silu_gate"].implementations["sigmoid"].source.digest, Path({str(path)!r})
table = {{key: entry._replace(implementation="sigmoid", source=digest) for key, entry in read_table(path).items()}}
write_table(path, table, {{}})
engine = tritium.Engine(**{options})
engine.generate(input_ids=[1, 2, 3])
print(engine.stats()["kernels"]["silu_gate"])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "sigmoid\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--kernel-backend", "triton"], "timings mean nothing"),
        (["--op", "linaer"], "did you mean 'linear'"),
        (["--op", "lower", "--kernel-backend", "torch"], "has anything to choose from"),
        (["--budget", "0"], "budget must be"),
        (["--target", "sm_1"], "unknown target"),
        (["--plugin", "absent.py"], "plugin absent.py failed to load"),
        (["--tuning-dir", "elsewhere"], "--output"),
    ],
)
def test_bad_usage_is_one_line_and_leaves_nothing(tmp_path, capsys, arguments, message):
    assert run(["tune", "--model", "tiny", *SMALL, "--output", str(tmp_path / "out"), *arguments]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_journal_of_format_1_opens_and_a_newer_one_is_refused(tmp_path):
    line = '{"format": 1, "kind": "trial", "setting": "s", "case": "c", '
    line += '"candidate": "a", "verdict": "ok", "time_us": 2.5}\n'
    (path := tmp_path / "trials.jsonl").write_text(line + "damaged\n" + line)
    assert Journal(path).find("trial", "s", "c") == [json.loads(line)] * 2
    path.write_text(line.replace(": 1,", ": 2,"))
    with pytest.raises(tritium.InputError, match=r"trials.jsonl has format 2"):
        Journal(path).read()


def test_timing_rotates_past_the_cache_and_undoes_what_an_in_place_op_did():
    cpu = torch.device("cpu")
    sample = next(tritium.ops["lower"].samples(Inputs(cpu, torch.float32, full_size=False)))
    seen, lengths = [], sample.args[4].clone()

    def bind(copy):
        return lambda: (seen.append(torch.equal(copy.args[4], lengths)), tritium.ops["lower"](*copy.args))

    Timer(Rotation(tritium.ops["lower"], sample, cpu), bind, capture=False).median(40)
    assert len(seen) > 40 and all(seen) and torch.equal(sample.args[4], lengths)
    wide = tritium.Sample("", (torch.ones(1, 1024), torch.ones(cache_bytes(cpu) // 8192, 1024), None))
    assert len({copy.args[1].data_ptr() for copy in Rotation(tritium.ops["linear"], wide, cpu).copies}) > 2


@pytest.mark.slow
def test_bench_kernels_times_ops_beside_their_peers(tmp_path):
    flags = ["--filter", "attention/[st]*", "--repeats", "2", "--output", str(tmp_path / "k")]
    assert cli("bench", "kernels", "--device", "cpu", *flags).returncode == 0
    metrics = json.loads((tmp_path / "k").read_text())["metrics"]
    timed = {"/".join(each["name"].split("/")[:2]) for each in metrics if each["unit"] == "GB/s"}
    assert timed == {"attention/torch", "attention/sdpa"}


@pytest.mark.sweep(sample=0)
@pytest.mark.slow
def test_bench_kernels_times_every_sample_of_every_op(monkeypatch):
    monkeypatch.setattr("tritium.perf.bench.kernels._ROUNDS", 1)
    skipped = []
    metrics = time_once({"device": "cpu"}, "*", skipped.append).metrics
    timed = {"/".join(each.name.split("/")[:2]) for each in metrics if each.unit == "GB/s"}
    assert timed >= {f"{name}/torch" for name in tritium.ops} | {"attention/flex", "attention/sdpa"}
    assert not skipped and not any("triton" in name for name in timed)


def test_peers_compute_the_same_attention():
    for queries in (1, 32):
        sample = attention_sample(
            Inputs(torch.device("cpu"), torch.float32, False), [queries] * 2, [32] * 2, (4, 2, 16, 16)
        )
        torch.testing.assert_close(sdpa(sample)().transpose(1, 2).flatten(0, 1), attention(*sample.args))


def test_attention_ratios_are_geometric_means_against_the_best_peer():
    times = [
        (True, {"triton": 1, "flashinfer": 2}),
        (True, {"triton": 1, "flashinfer": 8}),
        (False, {"triton": 4, "sdpa": 3, "flashinfer": 2}),
    ]
    ratios = {each.name: each.samples[0] for each in attention_ratios(times, "triton")}
    assert ratios == pytest.approx({"attention.decode_vs_flashinfer": 4, "attention.prefill_vs_best_peer": 0.5})
