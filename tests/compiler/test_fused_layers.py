"""torch.compile in an engine on a CPU. tests/cuda/test_compile.py has the same on a GPU."""

import logging

import pytest
import torch

from support import Bench, assert_oracle, fixed, prompt_of
from support.lora import assert_mixed_batch, save_adapter
from support.torch_layers import StockLlama, TorchLlama, TorchMLP, plug_in, trace_only
from tritium.batch.tables import Shape
from tritium.cli.main import run
from tritium.kernels.native import library

pytestmark = pytest.mark.skipif(isinstance(library.library(torch.float32), str), reason="needs the C++ kernels")


def generate(path, **options):
    """Check prompts of several lengths and batch sizes against transformers, and return the engine."""
    bench = Bench(path, **options)
    for prompts in [prompt_of(1)], [prompt_of(70, 1)], [prompt_of(5 + 9 * seed, seed) for seed in range(2, 5)]:
        results = bench.run(prompts, [fixed(4 + index) for index in range(len(prompts))])
        for prompt, result in zip(prompts, results, strict=True):
            assert_oracle(path, prompt, result)
    return bench


def replayed_calls(bench):
    """Return how many calls from Python replay a decode step of one request."""
    parts, _ = bench.core.runner.graphs[Shape(1, 1, uniform=True)].replay.args
    return len(parts)


def test_a_native_model_runs_exactly_as_without_the_option(tiny_qwen3, caplog):
    plain = generate(tiny_qwen3)
    with caplog.at_level(logging.INFO, "tritium"):
        asked = generate(tiny_qwen3, enable_torch_compile=True)
    assert "torch.compile is not used: Qwen3ForCausalLM" in caplog.text
    assert replayed_calls(asked) == replayed_calls(plain)
    assert asked.core.stats()["graph_replays"] == plain.core.stats()["graph_replays"] > 0
    assert asked.core.stats()["compile_seconds"] == 0


@pytest.mark.slow
def test_a_plugin_with_nothing_to_fuse_runs_as_without_the_option(tiny, monkeypatch):
    plug_in(monkeypatch, StockLlama)
    bench = generate(tiny, enable_torch_compile=True)
    stats = bench.core.stats()
    assert bench.core.runner.layer_runner.compiled_layers is None
    assert stats["graph_replays"] and not stats["compiled_layers"]


@pytest.mark.slow
def test_a_plugins_torch_code_is_fused_and_still_replayed(tiny, monkeypatch, caplog):
    plug_in(monkeypatch, TorchLlama)
    plain = generate(tiny)
    with caplog.at_level(logging.INFO, "tritium"):
        fused = generate(tiny, enable_torch_compile=True)
    stats = fused.core.stats()
    assert stats["graph_replays"] == plain.core.stats()["graph_replays"] > 0
    assert stats["compiled_layers"] == 2 and stats["compiles_after_start"] == 0
    assert f"torch.compile added {stats['compile_seconds']:.1f} s to the start, and 2 of 2 layers" in caplog.text
    # In each layer, two norms of seven ops and an activation of two join the native kernels' call into C++.
    assert replayed_calls(plain) - replayed_calls(fused) > 2 * 16
    assert fused.core.runner.layer_runner.compiled_layers.compilations == 2  # decode and ragged


@pytest.mark.slow
def test_a_layer_that_cannot_be_compiled_whole_runs_uncompiled(tiny, monkeypatch, caplog, capsys):
    def activate(self, gate, up):
        torch._dynamo.graph_break()
        return gate * gate.sigmoid() * up

    plug_in(monkeypatch, TorchLlama)
    monkeypatch.setattr(TorchMLP, "activate", activate)
    stats = generate(tiny, enable_torch_compile=True).core.stats()
    [message] = [message for message in caplog.messages if "cannot be compiled whole" in message]
    assert message.startswith("PreNormLayer") and "graph_break()" in message
    assert stats["graph_replays"] and not stats["compiled_layers"]

    assert run(["models", tiny]) == 0
    assert "It loses compilation: PreNormLayer cannot be compiled whole" in capsys.readouterr().out


@pytest.mark.slow
def test_compiled_code_that_computes_something_else_is_dropped_at_start(tiny, monkeypatch, caplog):
    def wrong_backend(graph, inputs):
        return lambda *args: [output * 1.001 for output in graph(*args)]

    plug_in(monkeypatch, TorchLlama)
    trace_only(monkeypatch, wrong_backend)
    stats = generate(tiny, enable_torch_compile=True).core.stats()
    assert "runs without torch.compile: compiled PreNormLayer differs from the eager one by 0.10%" in caplog.text
    assert stats["graph_replays"] and not stats["compiled_layers"]


@pytest.mark.slow
def test_a_fallback_whose_compiled_embedding_computes_something_else_runs_eagerly(tiny, monkeypatch, caplog):
    def wrong_before_the_layers(graph, inputs):
        makes_angles = any(node.target == "cos" for node in graph.graph.nodes)
        return (lambda *args: [output * 1.001 for output in graph(*args)]) if makes_angles else graph

    trace_only(monkeypatch, wrong_before_the_layers)
    stats = generate(tiny, model_impl="transformers", enable_torch_compile=True).core.stats()
    assert "compiled TracedEnd differs from the eager one by 0.10%" in caplog.text
    assert not stats["compiled_layers"]


@pytest.mark.slow
def test_a_step_that_no_compiled_code_fits_runs_uncompiled_and_is_counted(tiny, monkeypatch, caplog):
    def activate(self, gate, up):
        return gate * gate.sigmoid() * up if len(gate) == 70 else torch.nn.functional.silu(gate) * up

    plug_in(monkeypatch, TorchLlama)
    trace_only(monkeypatch)
    monkeypatch.setattr(TorchMLP, "activate", activate)
    stats = generate(tiny, enable_torch_compile=True).core.stats()
    assert "PreNormLayer was not compiled for a step like this one" in caplog.text
    assert stats["compiled_layers"] == 2 and stats["compiles_after_start"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"quantization": "int8"}, {"speculative_algorithm": "NGRAM", "max_running_requests": 2}],
    ids=["quantised", "speculation"],
)
def test_the_compiled_fallback_gives_what_the_uncompiled_one_gives(tiny_qwen3, monkeypatch, options):
    trace_only(monkeypatch)
    prompts = [prompt_of(7) * 3, prompt_of(4, 1)]
    logprobs = []
    for is_compiled in False, True:
        bench = Bench(tiny_qwen3, model_impl="transformers", enable_torch_compile=is_compiled, **options)
        results = bench.run(prompts, [fixed(12), fixed(5)])
        logprobs.append([entry[0] for result in results for entry in result["meta_info"]["output_token_logprobs"]])
    assert logprobs[1] == pytest.approx(logprobs[0], abs=1e-4)
    stats = bench.core.stats()
    assert stats["compiled_layers"] == 2 and stats["graph_replays"] and stats["compiles_after_start"] == 0


@pytest.mark.slow
def test_the_compiled_fallback_applies_adapters(tiny, tmp_path, monkeypatch):
    trace_only(monkeypatch)
    folders = {"tuned": save_adapter(tmp_path, tiny)}
    bench = Bench(tiny, model_impl="transformers", enable_torch_compile=True, lora_paths=folders)
    assert_mixed_batch(bench, tiny, folders)
    stats = bench.core.stats()
    assert stats["compiled_layers"] == 2 and stats["graph_replays"] and stats["compiles_after_start"] == 0
