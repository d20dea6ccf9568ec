import json

import pytest

from tritium.cli.main import run
from tritium.perf.blueprint import Blueprint
from tritium.perf.roofline import ideal_steps
from tritium.perf.workloads import load_workload, with_model


@pytest.mark.parametrize("peer", ["generate", pytest.param("continuous", marks=pytest.mark.slow)])
def test_bench_engine_writes_a_result_file(tmp_path, peer):
    lines = [{"input_ids": [5] * 9, "max_new_tokens": 4}, {"input_ids": [6], "max_new_tokens": 7, "arrival_s": 0.2}]
    (tmp_path / "mine.jsonl").write_text("\n".join(map(json.dumps, lines)))
    arguments = ["--workload", str(tmp_path / "mine.jsonl"), "--output", str(tmp_path / "out.json"), "--repeats", "2"]
    assert run(["bench", "engine", "--model", "tiny", "--peer", peer, *arguments]) == 0
    results = json.loads((tmp_path / "out.json").read_text())
    assert list(results) == ["format", "suite", "commit", "environment", "options", "workload", "metrics"]
    assert (results["format"], results["workload"]["mine"]["output_tokens"]) == (1, 11)
    samples = {metric["name"]: metric["samples"] for metric in results["metrics"]}
    assert len(samples["mine.speedup"]) == 2
    for name in "mine.throughput", "mine.transformers.throughput":
        assert all(0 < rate < 11 / 0.2 for rate in samples[name])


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
    model = Blueprint(with_model({"device": "cpu"}, name)).model
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e9, 2) == billions


def test_the_roofline_counts_weights_once_a_step_and_a_shared_prefix_once():
    model = Blueprint(with_model({"device": "cpu"}, "tiny")).model
    weights, token = 2 * (64 * 128 + 64 * 64 + 3 * 64 * 128) + 512 * 64, 2 * 2 * 2 * 16 * 4
    steps = ideal_steps(model, [([1, 2, 3], 3), ([1, 2, 4, 5], 2)], weight_size=4)
    assert [step.bytes - 4 * weights for step in steps] == [5 * token, 7 * token, 5 * token]
    assert steps[2].flops == 2 * weights + 5 * 2 * 4 * 4 * 16
