import json

import pytest

from support import Bench, fixed, prompt_of
from tritium.cli.main import run
from tritium.engine.core.token_trace import TokenTrace
from tritium.perf.bench import host as bench_host
from tritium.perf.bench import restore as restoring
from tritium.perf.bench.child import measure
from tritium.perf.bench.kernels import time_once
from tritium.perf.bench.workloads import load_workload, shipped_models, with_model
from tritium.perf.model_spec import ModelSpec
from tritium.perf.results import read_results
from tritium.perf.roofline import ideal_steps


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["generate", "continuous"])
def test_bench_engine_writes_a_result_file(tmp_path, peer):
    lines = [{"input_ids": [5] * 9, "max_new_tokens": 4}, {"input_ids": [6], "max_new_tokens": 7, "arrival_s": 0.2}]
    (tmp_path / "mine.jsonl").write_text("\n".join(map(json.dumps, lines)))
    arguments = ["--workload", str(tmp_path / "mine.jsonl"), "--output", str(tmp_path / "out.json"), "--repeats", "1"]
    assert run(["bench", "engine", "--model", "tiny", "--peer", peer, *arguments]) == 0
    results = json.loads((tmp_path / "out.json").read_text())
    assert {"format", "suite", "commit", "environment", "options", "workload", "metrics"} <= results.keys()
    assert (results["format"], results["workload"]["mine"]["output_tokens"]) == (1, 11)
    samples = {metric["name"]: metric["samples"] for metric in results["metrics"]}
    assert samples["mine.speedup"] == [samples["mine.throughput"][0] / samples["mine.transformers.throughput"][0]]
    for name in "mine.throughput", "mine.transformers.throughput":
        assert all(0 < rate < 11 / 0.2 for rate in samples[name])


@pytest.mark.slow
def test_speculation_is_timed_against_the_same_engine_without_it(tmp_path):
    arguments = ["--workload", "guessable", "--output", str(tmp_path / "out.json"), "--repeats", "1"]
    drafter = [
        "--speculative-algorithm",
        "STANDALONE",
        "--speculative-draft-model-path",
        shipped_models()["tiny"]["model_path"],
    ]
    assert run(["bench", "engine", "--model", "tiny", *drafter, *arguments]) == 0
    results = read_results(tmp_path / "out.json")
    samples = {metric.name: metric.samples[0] for metric in results.metrics}
    assert samples["guessable.speedup"] == samples["guessable.throughput"] / samples["guessable.plain.throughput"]
    assert "guessable.accept_length" in samples and len(results.observed["output_digests"]["guessable"]) == 1


def test_the_workload_restore_times_a_prefix_from_each_tier(tmp_path, monkeypatch):
    monkeypatch.setattr("tritium.perf.bench.engine.run_fresh", lambda _, task: restoring.run_once(task))
    monkeypatch.setitem(restoring._PREFIX_TOKENS, "cpu", 320)
    arguments = ["--workload", "restore", "--output", str(tmp_path / "out.json"), "--repeats", "2", "--device", "cpu"]
    arguments += ["--hicache-storage-url", str(tmp_path / "kv"), "--enable-hierarchical-cache"]
    assert run(["bench", "engine", "--model", "tiny", "--hicache-prefetch-timeout", "60", *arguments]) == 0
    samples = {each.name.removeprefix("restore."): each.samples for each in read_results(tmp_path / "out.json").metrics}
    assert samples["storage_speedup"][1] == pytest.approx(samples["computed_ttft"][1] / samples["storage_ttft"][1])
    assert samples["failures"] == [0, 0] and len(list(tmp_path.glob("kv/*/*.kv"))) == 40


@pytest.mark.slow
def test_each_repeat_does_the_same_work_and_the_profile_is_a_trace(tmp_path):
    lines = [{"input_ids": [5] * 40 + [i], "max_new_tokens": 30} for i in range(3)]
    (tmp_path / "w.jsonl").write_text("\n".join(map(json.dumps, lines)))
    arguments = ["--workload", str(tmp_path / "w.jsonl"), "--output", str(tmp_path / "out.json"), "--repeats", "2"]
    assert run(["bench", "engine", "--model", "tiny", "--peer", "none", "--profile", str(tmp_path), *arguments]) == 0
    results = read_results(tmp_path / "out.json")
    samples = {metric.name: metric.samples for metric in results.metrics}
    assert (samples["w.cached_tokens"], samples["w.failures"]) == ([64, 64], [0, 0])
    assert len(results.observed["output_digests"]["w"]) == 1
    assert results.observed["kernels"]["sample"] in ("native", "torch")
    assert len(samples["startup"]) == len(samples["peak_memory"]) == 2
    for i, rate in enumerate(samples["w.throughput"]):
        assert 0 < samples["w.ttft_median"][i] <= samples["w.ttft_p99"][i] < 90 / rate * 1000
        assert 0 < samples["w.itl_median"][i] <= samples["w.itl_p99"][i] < 90 / rate * 1000
    events = json.loads((tmp_path / "w.trace.json").read_text())["traceEvents"]
    is_native = results.observed["kernels"]["attention"] == "native"
    kernels = {"native::attention", "native::graph"} if is_native else {"aten::scaled_dot_product_attention"}
    assert {"step 1", "step 30", *kernels} <= {e["name"] for e in events if e["ph"] == "X"}


def test_bench_host_reports_growth_as_the_larger_load_over_the_smaller(tmp_path, monkeypatch):
    load = bench_host.Load
    loads = {"running": (load(2, 16, 4), load(4, 16, 4)), "cached": (load(2, 64, 4, 200), load(2, 64, 4, 2000))}
    monkeypatch.setattr(bench_host, "_LOADS", loads)
    assert run(["bench", "host", "--repeats", "2", "--output", str(tmp_path / "host.json")]) == 0
    samples = {metric.name: metric.samples for metric in read_results(tmp_path / "host.json").metrics}
    assert len(samples["running.time_growth"]) == len(samples["cached.time"]) == 2
    assert samples["cached.memory_growth"][0] > 3


def test_token_times_follow_a_request_through_chunks_and_retraction(tiny):
    bench, trace = Bench(tiny, max_total_tokens=48, chunked_prefill_size=8), TokenTrace()
    bench.core.watch_steps(trace.add_step)
    bench.run([prompt_of(10, i) for i in range(3)], [fixed(20 + i, seed=i) for i in range(3)])
    assert bench.core.stats()["retractions"]
    assert {seed: len(set(own)) for seed, own in trace.token_times().by_seed.items()} == {0: 20, 1: 21, 2: 22}


def test_step_records_describe_each_step(engine):
    before = engine.stats()
    engine.generate(input_ids=[prompt_of(40), prompt_of(3)], sampling_params=fixed(2))
    after, records = engine.stats(), [each for each in engine.step_records() if each["step"] > before["steps"]]
    assert [(each["tokens"], each["requests"]) for each in records] == [(32, 1), (11, 2), (2, 2)]
    spent = after["device_seconds"] - before["device_seconds"]
    assert sum(each["device_seconds"] for each in records) == pytest.approx(spent) and spent > 0


@pytest.mark.parametrize(
    ("name", "requests", "outputs"),
    [("single", 1, 128), ("batch", 32, 2444), ("prefix", 32, 1024), ("wide", 256, 131072)],
)
def test_built_in_workloads_stay_the_same(name, requests, outputs):
    lines = load_workload(name, 49152).lines
    assert (len(lines), sum(line.max_new_tokens for line in lines)) == (requests, outputs)


@pytest.mark.parametrize(
    ("name", "billions"), [("llama-3.1-8b", 8.03), ("llama-3.2-1b", 1.24), ("qwen3-0.6b", 0.60), ("qwen3-8b", 8.19)]
)
def test_shipped_configs_have_their_models_sizes(name, billions):
    model = ModelSpec(with_model({"device": "cpu"}, name)).model
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e9, 2) == billions


def test_the_roofline_counts_weights_once_a_step_and_a_shared_prefix_once():
    model_spec = ModelSpec(with_model({"device": "cpu"}, "tiny"))
    weights, token = 2 * (64 * 128 + 64 * 64 + 3 * 64 * 128) + 512 * 64, 2 * 2 * 2 * 16 * 4
    steps = ideal_steps(model_spec.model, model_spec.config, [([1, 2, 3], 3), ([1, 2, 4, 5], 2)], weight_size=4)
    assert [step.bytes - 4 * weights for step in steps] == [5 * token, 7 * token, 5 * token]
    assert steps[2].flops == 2 * weights + 5 * 2 * 4 * 4 * 16


def test_our_own_figures_are_saved_before_the_peer_runs(tmp_path, monkeypatch):
    def run_here(contender, task):
        if contender != "tritium":
            raise KeyboardInterrupt
        return measure(task | {"contender": contender, "launched_at": 0})

    monkeypatch.setattr("tritium.perf.bench.engine.run_fresh", run_here)
    arguments = ["--model", "tiny", "--device", "cpu", "--workload", "short", "--skip-startup"]
    assert run(["bench", "engine", *arguments, "--output", str(tmp_path / "out.json")]) == 130
    names = [metric.name for metric in read_results(tmp_path / "out.json").metrics]
    assert "short.throughput" in names
    assert "startup" not in names


def test_bench_kernels_saves_its_results_after_each_op():
    saved = []

    def save(results):
        saved.append({metric.name.partition("/")[0] for metric in results.metrics})

    time_once({"device": "cpu"}, "add_*_norm/torch", print, save)
    assert [len(ops) for ops in saved] == [1, 2]


@pytest.mark.parametrize(
    ("command", "valid_glob"),
    [("bench engine --model tiny", "single"), ("bench kernels", "silu_gate"), ("models --sweep", "Llama*")],
)
def test_every_glob_of_a_repeated_filter_must_match(capsys, command, valid_glob):
    assert run([*command.split(), "--device", "cpu", "--filter", "nothing*", "--filter", valid_glob]) == 2
    assert "'nothing*' matches no" in capsys.readouterr().err


@pytest.mark.slow
def test_bench_frontend_compares_every_route_with_a_bare_app(tmp_path, monkeypatch, capfd):
    from tritium.perf.bench.frontend import suite

    monkeypatch.setattr(suite, "LOAD", suite.Load(streams=4, long_output=200, window_steps=5))
    assert run(["bench", "frontend", "--repeats", "1", "--output", str(tmp_path / "front.json")]) == 0
    assert "failed" not in capfd.readouterr().err
    figures = {metric.name: metric.samples[0] for metric in read_results(tmp_path / "front.json").metrics}
    for case in suite.CASES:
        ratio = figures[f"{case}.at_100.token_us"] / figures[f"{case}.at_100.bare_us"]
        assert figures[f"{case}.at_100.vs_bare"] == pytest.approx(ratio) and ratio > 0
    assert {"chat.growth", "chat.merged_us", "chat.workers_for_100000", "core.vs_offline"} <= figures.keys()
