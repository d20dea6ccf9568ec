"""`bench predicted`: a crippled kernel fails `compare`, and the baseline and the docs agree."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

from tritium.cli.main import run
from tritium.kernels.catalog import ops
from tritium.kernels.runtime.registry import Key
from tritium.kernels.runtime.target import find_target
from tritium.kernels.runtime.tuning import Entry, table_path, write_table
from tritium.perf.gpu_run.predictions import record_predictions
from tritium.perf.predicted.cases import DEVICE_NAME, all_cases
from tritium.perf.predicted.suite import bench_predicted, shapes_only
from tritium.perf.predicted.table import with_tables
from tritium.perf.predicted.work import WorkFinder
from tritium.perf.results import read_results, write_results

ROOT = Path(__file__).parents[2]
BASELINE = read_results(ROOT / "perf" / "baselines" / "predicted.json")
CASES = {case.prefix: case for case in all_cases()}


def predicted(case, **options):
    return bench_predicted(options, f"{case}.*", lambda line: None)


clean = cache(predicted)


def report_of(base, head, folder, capsys):
    """Return the exit status of `compare`, and its JSON report."""
    write_results(folder / "base.json", base)
    write_results(folder / "head.json", head)
    status = run(["compare", str(folder / "base.json"), str(folder / "head.json"), "--format", "json"])
    return status, json.loads(capsys.readouterr().out)


def work_of(case):
    return WorkFinder(find_target("sm_90"), {}).find(CASES[case].subject)


def test_the_baseline_has_every_case_of_every_family():
    names = [metric.name for metric in BASELINE.metrics]
    assert names == [name for case in CASES.values() for name in case.metric_names]
    assert {case.family for case in CASES.values()} == {
        *("gemm.bf16", "gemm.fp8", "gemm.fp8_block", "gemm.int4", "attention.decode", "attention.prefill"),
        *("moe.bf16", "moe.fp8_block", "moe.int4", "moe.mxfp4", "mla.decode", "step"),
    }
    values = {metric.name: metric.samples[0] for metric in BASELINE.metrics}
    ratio = 354 / values["attention.decode.64x4k.predicted_us"]
    assert values["attention.decode.64x4k.vs_published"] == pytest.approx(ratio, rel=1e-3)
    assert all(0 < value <= 1 for name, value in values.items() if name.endswith(".vs_roofline"))


def test_the_docs_show_the_baseline():
    page = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    assert page == with_tables(page, BASELINE), "run `make accept-predicted`"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "op", "crippled"),
    [
        ("attention.prefill.8k", "attention", {"num_stages": 1}),
        ("attention.prefill.8k", "attention", {"BLOCK_M": 16, "BLOCK_N": 16}),
        ("moe.bf16.tokens_8192", "expert_linear", {"num_stages": 1}),
        ("moe.bf16.tokens_8192", "expert_linear", {"BLOCK_M": 16, "BLOCK_N": 16, "BLOCK_K": 16}),
    ],
    ids=str,
)
def test_a_crippled_configuration_fails_and_is_named(monkeypatch, tmp_path, capsys, case, op, crippled):
    base = clean(case)
    good = ops[op].implementations["triton"]
    bad = replace(good, default=lambda *args: {**good.default(*args), **crippled})
    monkeypatch.setitem(ops[op].implementations, "triton", bad)

    status, report = report_of(base, predicted(case), tmp_path, capsys)
    time_row, ratio_row = report["metrics"]
    assert (status, time_row["verdict"], ratio_row["verdict"]) == (1, "slower", "changed")
    assert time_row["change"] > 10
    assert time_row["notes"][0].startswith(f"{op} bfloat16")
    for axis, value in crippled.items():
        assert any(f"{axis}={value}" in change["head"] for change in report["changes"])


@pytest.mark.slow
def test_predictions_repeat_exactly():
    assert predicted("moe.bf16.tokens_8192").metrics == clean("moe.bf16.tokens_8192").metrics


def test_a_comparison_says_when_the_time_model_has_changed(monkeypatch, tmp_path, capsys):
    base = clean("gemm.bf16.tokens_1")
    monkeypatch.setattr("tritium.perf.predicted.suite.time_model_digest", lambda: "refitted")
    status, report = report_of(base, predicted("gemm.bf16.tokens_1"), tmp_path, capsys)
    assert status == 0
    assert "environment.time_model" in json.dumps(report)


@pytest.mark.slow
def test_a_tuning_table_for_an_h100_decides_what_is_predicted(tmp_path, capsys):
    config = {"programs": 1, "BLOCK_M": 16, "BLOCK_N": 64, "num_warps": 4, "num_stages": 5}  # keys are never split
    entry = Entry("triton", config, ops["attention"].implementations["triton"].source.digest, 1.0, "triton", 2.0)
    table = {Key("bfloat16 32/8x128 page=16 decode", 1): entry}
    write_table(table_path(tmp_path, DEVICE_NAME, "attention"), table, {})

    case = "attention.decode.1x32k"
    status, report = report_of(clean(case), predicted(case, tuning_dir=str(tmp_path)), tmp_path, capsys)
    assert status == 1 and report["metrics"][0]["change"] > 100


@pytest.mark.slow
def test_a_plugin_s_kernel_is_predicted_on_its_op_s_samples(tmp_path):
    flags = ["--plugin", ROOT / "examples" / "my_kernels.py", "--output", tmp_path / "out.json"]
    filters = ["--filter", "plugin.silu_gate/*", "--filter", "gemm.bf16.tokens_1.predicted_us"]
    subprocess.run([sys.executable, "-m", "tritium", "bench", "predicted", *flags, *filters], check=True)
    first, *others = [metric.name for metric in read_results(tmp_path / "out.json").metrics]
    assert first == "gemm.bf16.tokens_1.predicted_us"
    assert others and all(name.startswith("plugin.silu_gate/by_rows/") for name in others)


def test_a_mixture_runs_from_its_logits_on_skewed_loads():
    calls = work_of("moe.fp8_block.tokens_8192").op_calls
    names = [call.binding.op.name for call in calls]
    assert names == ["route_and_group", *["quantise_fp8", "fp8_experts"] * 2, "combine_experts"]

    args = calls[2].make_sample(shapes_only()).args
    *loads, padding = args[9].diff().tolist()
    assert sum(loads) == 8 * 8192 and padding == 0
    assert max(loads) > 4 * sum(loads) / len(loads)
    assert args[3].dtype == torch.float32  # the scales of an FP8 checkpoint


@pytest.mark.parametrize(
    ("case", "seq_lens"), [("step.llama_8b_batch_64", [1024] * 64), ("step.llama_8b_prefill_8k", [8192])]
)
def test_a_step_has_every_layer_and_ends_in_sampling(case, seq_lens):
    calls = work_of(case).op_calls
    (attention_call,) = [call for call in calls if call.binding.op.name == "attention"]
    assert attention_call.count == 32
    assert attention_call.make_sample(shapes_only()).layout.seq_lens.tolist() == seq_lens
    assert sum(call.count for call in calls if call.binding.op.name == "linear") == 4 * 32 + 1
    assert calls[-1].binding.op.name == "sample"


def test_a_measured_time_is_recorded_beside_its_prediction(tmp_path):
    record_predictions(["gemm.bf16.tokens_1"], torch.device("cpu"), tmp_path / "out.json", seconds=1000)
    results = read_results(tmp_path / "out.json")
    values = {metric.name.rpartition(".")[2]: metric.samples[0] for metric in results.metrics}
    assert values["predicted_us"] == pytest.approx(clean("gemm.bf16.tokens_1").metrics[0].samples[0], abs=0.01)
    assert values["median_error"] == pytest.approx(100 * abs(values["predicted_us"] / values["measured_us"] - 1))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--filter", "gemm.bf16.*", "--filter", "gemn.*"], "'gemn.*' matches no prediction"),
        (["--model", "tiny"], "it takes no model_path"),
        (["--workload", "short"], "its own shapes"),
        (["--tuning-dir", "absent"], "is not a folder"),
    ],
)
def test_bad_usage_is_refused(capsys, flags, message):
    assert run(["bench", "predicted", *flags]) == 2
    assert message in capsys.readouterr().err
