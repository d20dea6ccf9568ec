"""`tune --predict`, and what else tuning takes from the time model. Runs with plugins are separate processes."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

import tritium
from tritium.cli.main import run
from tritium.compiler.ahead_of_time import build
from tritium.compiler.prediction.accuracy import HeldOutError
from tritium.kernels.catalog import ops
from tritium.kernels.runtime.launch import Launch
from tritium.kernels.runtime.registry import Key
from tritium.kernels.runtime.target import MAX_SPILLED_BYTES, TARGETS
from tritium.kernels.runtime.tuning import H100_SXM, predicted_table_path, read_table, table_path
from tritium.perf.bench.workloads import with_model
from tritium.perf.model_spec import ModelSpec
from tritium.perf.tune import gates, predicted_run
from tritium.perf.tune.cases import Candidate, find_tasks
from tritium.perf.tune.journal import Journal
from tritium.perf.tune.plots import Search, check_plot_file, plot_path, plot_search
from tritium.perf.tune.resume import TrialLog

ONE_TOKEN = ["--model", "tiny", "--max-running-requests", "1", "--chunked-prefill-size", "1"]

# The default's tiles are far too small. The largest are the fastest, and are wrong.
PRODUCT = """
import torch, triton, triton.language as tl, tritium

@triton.jit(do_not_specialize=["M"])
def tiles(x, w, out, M, N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr):
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    acc = tl.zeros([TILE, TILE], tl.float32)
    for base in range(0, K, 64):
        k = base + tl.arange(0, 64)
        left = tl.load(x + rows * K + k[None, :], mask=(rows < M) & (k < K)[None, :], other=0.0)
        right = tl.load(w + columns * K + k[:, None], mask=(columns < N) & (k < K)[:, None], other=0.0)
        acc = tl.dot(left, right, acc, input_precision="ieee")
    if TILE == 128:
        acc += 1.0
    tl.store(out + rows * N + columns, acc.to(out.dtype.element_ty), mask=(rows < M) & (columns < N))

def samples(make):
    m, n, k = (4096, 4096, 4096) if make.full_size else (3, 5, 70)
    yield tritium.Sample("one", (make.normal(m, k), make.normal(n, k) / 8))

@tritium.op(samples=samples, cost=lambda x, w: tritium.Cost(x.nbytes + w.nbytes, 2 * len(x) * w.numel()))
def product(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return (x.float() @ w.float().T).to(x.dtype)

space = tritium.Space(TILE=TILES, early=(0, 1)).where(lambda config: config["TILE"] != 16 or not config["early"])

@product.implementation("triton", space=space)
def launch(x, w, config):
    out, tile = x.new_empty(len(x), len(w)), config["TILE"]
    grid = triton.cdiv(len(x), tile), triton.cdiv(len(w), tile)
    tiles[grid](x, w, out, len(x), N=len(w), K=x.shape[1], TILE=tile, launch_pdl=bool(config["early"]))
    return out
"""


def tune_product(folder, tiles, *flags):
    (folder / "plugin.py").write_text(f"TILES = {tiles}\n{PRODUCT}")
    plugin = ["--plugin", folder / "plugin.py", "--op", "product", "--dtype", "bfloat16"]
    command = [sys.executable, "-m", "tritium", "tune", *ONE_TOKEN, *plugin, "--output", folder / "out", *flags]
    return subprocess.run(command, capture_output=True, text=True)


def records(folder, kind):
    lines = map(json.loads, (folder / "predictions.jsonl").read_text().splitlines())
    return [record for record in lines if record["kind"] == kind]


@pytest.fixture(scope="module")
def task():
    options = with_model({"max_running_requests": 1, "chunked_prefill_size": 1}, "tiny")
    tasks = find_tasks(ModelSpec(options, TARGETS["sm_90"]), [([1], 1)])
    return next(task for task in tasks if task.case.op == "attention")


@pytest.mark.slow
def test_the_predicted_best_is_the_fastest_that_is_plain_and_right_and_replaces_even_a_wrong_default(tmp_path):
    out = tmp_path / "out"
    done = tune_product(tmp_path, (16, 64, 128), "--predict")
    assert done.returncode == 0 and "skipped triton TILE=128 early=0: wrong" in done.stderr, done.stderr
    (entry,) = read_table(predicted_table_path(out, H100_SXM, "product")).values()
    assert entry.config == {"TILE": 64, "early": 0} and entry.default_time_us > 2 * entry.time_us
    verdicts = {tuple(record["config"].values()): record["verdict"] for record in records(out, "prediction")}
    assert verdicts == {(16, 0): "ok", (64, 0): "ok", (128, 0): "ok", (64, 1): "not plain", (128, 1): "not plain"}
    assert not table_path(out, H100_SXM, "product").exists() and not (out / "trials.jsonl").exists()
    assert len(list(out.glob("*/predicted/searches/product-*.png"))) == 1

    # No candidate is new, so nothing is predicted again.
    done = tune_product(tmp_path, (128, 64), "--predict")
    assert done.returncode == 0 and "the default is wrong" in done.stdout, done.stdout + done.stderr
    (entry,) = read_table(predicted_table_path(out, H100_SXM, "product")).values()
    assert (entry.config["TILE"], entry.default_time_us) == (64, None)
    assert len(records(out, "prediction")) == 5


@pytest.mark.slow
def test_a_prediction_is_listed_as_such_and_never_as_tuned(tmp_path, capsys):
    command = ["tune", *ONE_TOKEN, "--op", "gather_rows", "--output", str(tmp_path), "--predict"]
    assert run([*command, "--budget", "1"]) == 0
    assert "the budget ran out" in capsys.readouterr().err and not list(tmp_path.rglob("*.json"))
    assert run(command) == 0
    assert "the default stays" in capsys.readouterr().out
    assert run([*command, "--dry-run"]) == 1
    *lines, total = capsys.readouterr().out.splitlines()
    assert {line.split()[0] for line in lines} == {"predicted"} and total.startswith("0 of")

    (plot, *_) = tmp_path.rglob("*.png")
    plot.write_text("my notes")
    assert run(command) == 2
    assert "would overwrite" in capsys.readouterr().err and plot.read_text() == "my notes"


def test_a_target_without_a_model_is_refused(tmp_path, capsys):
    assert run(["tune", *ONE_TOKEN, "--output", str(tmp_path / "out"), "--predict", "--target", "sm_80"]) == 2
    assert "no time model for sm_80" in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("kernel_kind", "time_us", "wins"),
    [("known", 80, True), ("known", 85, False), ("new", 70, False), ("new", 65, True)],
)
def test_a_gain_must_exceed_the_error_of_both_predictions(monkeypatch, kernel_kind, time_us, wins):
    monkeypatch.setattr(predicted_run, "held_out_error", {"known": HeldOutError(0.1, 0.3, 50)}.get)
    rival = {"time_us": time_us, "kernel_kind": kernel_kind}
    assert predicted_run.gains_beyond_error(rival, {"time_us": 100, "kernel_kind": "known"}) == wins


@pytest.mark.parametrize(("least_us", "is_searched"), [(80, True), (85, False)])
def test_a_default_within_the_error_of_its_roofline_needs_no_search(monkeypatch, least_us, is_searched):
    monkeypatch.setattr(predicted_run, "held_out_error", {"known": HeldOutError(0.1, 0.3, 50)}.get)
    baseline = {"time_us": 100, "least_us": least_us, "kernel_kind": "known"}
    assert predicted_run.can_be_beaten(baseline, "known") == is_searched
    assert not predicted_run.can_be_beaten(baseline, "unvalidated")


@triton.jit
def ordered(flag, HOW: tl.constexpr):
    if HOW == "barrier":
        tl.debug_barrier()
    elif HOW == "spin":
        while tl.atomic_cas(flag, 0, 1) == 1:
            pass
    elif HOW == "dependent":
        tl.extra.cuda.gdc_wait()
    tl.atomic_add(flag, tl.sum(tl.load(flag + tl.arange(0, 1024))))


@pytest.mark.parametrize("how", ["plain", "barrier", "spin", "dependent"])
def test_a_kernel_that_orders_its_own_accesses_is_not_plain(how):
    built = build(Launch(ordered, (1,), (torch.zeros(1024, dtype=torch.int32),), {"HOW": how}), TARGETS["sm_90"])
    caveat = gates.caveat_of_code(built.compiled.asm["ttir"])
    assert caveat == "" if how == "plain" else how in caveat


def test_a_kernel_in_gluon_is_not_plain():
    kernel = ops["attention"].implementations["hopper"].source.kernels[0]
    assert "Gluon" in gates.caveat_of_launch(Launch(kernel, (1,), (), {}))


@pytest.mark.parametrize(("spilled_bytes", "is_reconsidered"), [(8, True), (MAX_SPILLED_BYTES + 8, False)])
def test_a_candidate_that_an_older_journal_dropped_for_a_small_spill_is_new(
    task, tmp_path, spilled_bytes, is_reconsidered
):
    default, spilling = task.candidates().all[:2]
    candidates = {candidate.id: candidate for candidate in (default, spilling)}
    journal = Journal(tmp_path / "trials.jsonl")
    reason = f"_attention spills {spilled_bytes} bytes a thread"
    journal.append("build", "b", str(task.case), candidate=spilling.id, verdict="spills", reason=reason)
    final = {"winner": default.id, "default": default.id, "time_us": 1, "default_time_us": 1}
    journal.append("final", "t", task.timed_as, considered=list(candidates), **final)

    trial_log = TrialLog(journal, "b", "t", 30, print)
    progress = trial_log.resume(task, default, candidates)
    assert progress.new_candidates == ([spilling] if is_reconsidered else [])
    assert bool(trial_log.builds(task.case)) != is_reconsidered
    trial_log.record_final(task, default, list(candidates), progress.outcome)
    assert not trial_log.resume(task, default, candidates).new_candidates


def test_a_plot_replaces_only_an_earlier_plot_of_a_search(task, tmp_path):
    default, fast, failed, untried = (Candidate("triton", (("BLOCK", size),), "") for size in range(4))
    search = Search(task.case, default, fast, {default: 9.0, failed: None, fast: 4.0}, {fast: 5.0, untried: 70.0})
    path = plot_path(tmp_path / "device" / "attention.json", task.case)
    plot_search(path, search)
    plot_search(path, search)
    path.write_bytes(b"\x89PNG of a holiday")
    with pytest.raises(tritium.InputError, match="would overwrite"):
        check_plot_file(path)


def test_keys_that_read_alike_have_their_own_plots(task, tmp_path):
    cases = [replace(task.case, key=Key(family, 1)) for family in ("a/b", "a->b", "../../b")]
    paths = {plot_path(tmp_path / "t.json", case) for case in cases}
    assert len(paths) == 3 and {path.parent for path in paths} == {tmp_path / "searches"}
