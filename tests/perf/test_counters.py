"""The counters meet their bars, and a planted regression is caught and named."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

from tritium.batch.lowering import Lowering
from tritium.batch.speculative.draft_length import DraftLengthPolicy
from tritium.cli.main import run
from tritium.engine.core.engine_core import EngineCore
from tritium.engine.core.replica import Replica
from tritium.engine.worker.decoding import PlainDecoding
from tritium.engine.worker.runner import Runner
from tritium.kernels.attention.op import attention
from tritium.kernels.attention.triton_kernels import launch_attention
from tritium.kernels.runtime.target import MAX_SPILLED_BYTES
from tritium.models.layers.mlp import GatedMLP
from tritium.perf.compare.report import render
from tritium.perf.compare.verdicts import Rules, compare
from tritium.perf.counters.device import CountingDevice
from tritium.perf.counters.suite import bench_counters
from tritium.perf.results import read_results

BASELINE = Path(__file__).parents[2] / "perf" / "baselines" / "counters.json"


def counters(pattern, **options):
    return bench_counters({"model_path": "tiny", **options}, ["single"], pattern, lambda line: None)


clean = cache(counters)


def failures(pattern, plant, **options):
    """The text report's lines for what fails once the regression is planted."""
    base = clean(pattern)
    plant()
    comparison = compare([base], counters(pattern, **options), Rules())
    comparison.rows = [row for row in comparison.rows if row.fails]
    assert comparison.failed
    return render("text", comparison)


def before(monkeypatch, owner, name, extra):
    original = getattr(owner, name)

    def changed(*args):
        extra(*args)
        return original(*args)

    return lambda: monkeypatch.setattr(owner, name, changed)


def test_the_committed_baseline_meets_the_bars():
    values = {metric.name: metric.samples[0] for metric in read_results(BASELINE).metrics}
    kinds = "copies_to_device", "replays", "launches_outside_graphs", "syncs"
    assert [values[f"step.{kind}"] for kind in kinds] == [1, 1, 0, 0]
    assert values["step.launches_in_a_layer"] <= 8
    assert 1 <= values["bytes.attention/triton.decode_kv_loaded"] <= 1.05
    assert values["host.python_calls_at_256"] == values["host.python_calls_at_8"] > 0
    zeros = [name for name in values if name.endswith(("compilations", "breaks", "each_request"))]
    spills = [value for name, value in values.items() if name.endswith("spilled_bytes")]
    assert zeros and not any(values[name] for name in zeros)
    assert len(spills) > 20 and max(spills) <= MAX_SPILLED_BYTES


@pytest.mark.parametrize(("algorithm", "topk"), [("NGRAM", 1), ("STANDALONE", 1), ("EAGLE3", 2)])
def test_a_step_with_drafts_is_one_copy_and_one_replay(tmp_path, monkeypatch, algorithm, topk):
    config = json.loads((BASELINE.parents[1] / "configs" / "tiny" / "config.json").read_text())
    config |= {"num_hidden_layers": 1, "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 0, 1]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"speculative_algorithm": algorithm, "speculative_num_steps": 2, "speculative_eagle_topk": topk}
    options |= {} if algorithm == "NGRAM" else {"speculative_draft_model_path": str(tmp_path)}
    monkeypatch.setattr(DraftLengthPolicy, "choose", lambda draft_policy, *_: draft_policy.drafts[-1])
    values, plain = (
        {each.name: each.samples[0] for each in results.metrics}
        for results in (counters("step.*", **options), clean("step.*"))
    )
    kinds = "copies_to_device", "replays", "launches_outside_graphs", "syncs"
    assert [values[f"step.{kind}"] for kind in kinds] == [1, 1, 0, 0]
    assert values["step.matrix_flops"] >= 3 * plain["step.matrix_flops"]


@pytest.mark.parametrize("pattern", ["step.*", "host.*", "work.*"])
def test_counters_repeat_exactly(pattern):
    assert counters(pattern).metrics == clean(pattern).metrics


READS = {
    "item": lambda x: x.sum().item(),
    "int": lambda x: int(x[0, 0]),
    "if": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: torch.unique(x),
    "repeat": lambda x: x[0].repeat_interleave(x[0].long()),
    "stream": lambda x: torch.cuda.current_stream().synchronize(),
    "mask": lambda x: x[x > 0],
    "synchronize": lambda x: torch.cuda.synchronize(),
    "tensor": lambda x: torch.tensor([1, 2], device=x.device),
}


@pytest.mark.parametrize("read", READS)
def test_a_host_read_in_a_layer_is_named(monkeypatch, read):
    report = failures("step.syncs", before(monkeypatch, GatedMLP, "forward", lambda mlp, x, context: READS[read](x)))
    assert "step.syncs" in report and "(test_counters.py): 0 -> 2" in report


def test_an_item_in_the_step_is_named(monkeypatch):
    def peek(runner, *_):
        runner.lowering.tables.lengths[0].item()

    report = failures("step.*", before(monkeypatch, Runner, "_execute", peek))
    assert "item in test_an_item_in_the_step_is_named (test_counters.py): 0 -> 1" in report


def test_an_extra_copy_is_named(monkeypatch):
    def copy_again(runner, *_):
        runner.stream.copy(runner.lowering.packet[:4], torch.zeros(4, dtype=torch.int32))

    report = failures("step.*", before(monkeypatch, Runner, "launch", copy_again))
    assert "step.copies_to_device" in report and "copy in test_an_extra_copy_is_named" in report
    assert "step.syncs" not in report


def test_a_graph_break_is_named(monkeypatch):
    report = failures("compile.*", before(monkeypatch, GatedMLP, "forward", lambda *_: torch._dynamo.graph_break()))
    assert "compile.graph_breaks" in report and "graph_break()" in report


def test_counting_leaves_torch_s_default_device_working():
    torch.utils._device._device_constructors.cache_clear()
    with CountingDevice().installed(), torch.device("meta"):
        torch.zeros(1)
    with torch.device("meta"):
        assert torch.tensor([]).is_meta and torch.as_tensor([]).is_meta


@pytest.mark.slow
def test_a_kernel_that_reads_keys_and_values_twice_is_named(monkeypatch):
    def twice(*args):
        launch_attention(*args)
        return launch_attention(*args)

    planted = replace(attention.implementations["triton"], function=twice)
    report = failures("bytes.attention*", lambda: monkeypatch.setitem(attention.implementations, "triton", planted))
    assert "bytes.attention/triton.decode_kv_loaded" in report and "loads of k_cache: 0.5 -> 1" in report


def test_a_loop_over_requests_is_named_even_if_it_calls_nothing(monkeypatch):
    def loop(core):
        for row in core.scheduler.requests:
            core.scheduler.in_flight[row] += 0

    report = failures("host.*", before(monkeypatch, EngineCore, "step", loop))
    assert "host.python_lines_for_each_request" in report
    assert "test_a_loop_over_requests_is_named_even_if_it_calls_nothing (test_counters.py): 0 -> 2" in report


@pytest.mark.slow
def test_a_loop_over_requests_for_each_streamed_one_is_named(monkeypatch):
    def loop(replica, job):
        for _ in replica.jobs:
            pass

    assert "host.streaming.python_lines_past_linear" in failures(
        "host.*", before(monkeypatch, Replica, "_update", loop)
    )


def test_larger_copies_and_products_are_named(monkeypatch):
    def plant():
        pack, draw = Lowering.pack, PlainDecoding.sample_rows
        monkeypatch.setattr(Lowering, "pack", lambda *args: pack(*args) + 100)
        monkeypatch.setattr(PlainDecoding, "sample_rows", lambda *args: (args[0].model.head(args[2]), draw(*args))[1])

    report = failures("work.*", plant)
    assert "work.single.bytes_to_device" in report and "work.single.matrix_flops" in report


@pytest.mark.parametrize(
    ("pattern", "option", "named"),
    [
        ("step.*", "disable_cuda_graph", "step.launches_outside_graphs"),
        ("step.*", "disable_overlap_schedule", "a wait with no work queued behind it"),
    ],
)
def test_a_lost_feature_is_named(pattern, option, named):
    assert named in failures(pattern, lambda: None, **{option: True})


def test_repeated_filters_add_up(tmp_path):
    flags = ["--filter", "step.syncs", "--filter", "step.replays", "--output", str(tmp_path / "head.json")]
    assert run(["bench", "counters", "--model", "tiny", "--workload", "single", *flags]) == 0
    head = read_results(tmp_path / "head.json")
    comparison = compare([clean("step.*")], head, Rules())
    assert {row.name: row.verdict for row in comparison.rows} == {"step.replays": "same", "step.syncs": "same"}


def test_one_more_call_in_a_step_passes_and_twenty_fail(monkeypatch):
    base = clean("host.*")
    with monkeypatch.context() as patched:
        original = Runner.finish
        patched.setattr(Runner, "finish", lambda runner, result: original(runner, result))
        comparison = compare([base], counters("host.python_calls_*"), Rules())
    assert [row.head - row.base for row in comparison.rows] == [1, 1] and not comparison.failed

    plant = before(monkeypatch, Runner, "finish", lambda *_: [len("") for _ in range(20)])
    assert "host.python_calls_at_8" in failures("host.*", plant)


def test_tokens_computed_show_what_the_prefix_cache_saves():
    def computed(**options):
        results = bench_counters({"model_path": "tiny", **options}, ["prefix"], "work.prefix.tokens_computed", print)
        return results.metrics[0].parts["requests"]

    assert computed() == round((512 + 32 * 63) / (32 * 575), 6)
    assert computed(disable_radix_cache=True) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--filter", "nothing*"], "matches no counter"),
        (["--filter", "step.syncs", "--filter", "nothing*"], "'nothing*' matches no counter"),
        (["--kernel-backend", "torch"], "no kernel_backend"),
        (["--max-running-requests", "4"], "max_running_requests=256"),
        (["--profile", "somewhere"], "engine suite"),
    ],
)
def test_bad_usage_is_refused(capsys, flags, message):
    assert run(["bench", "counters", "--model", "tiny", *flags]) == 2
    assert message in capsys.readouterr().err
