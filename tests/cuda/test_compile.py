"""torch.compile on a GPU: Inductor's Triton kernels in our CUDA graphs, and the check of both at start."""

import pytest

import tritium
from support import assert_oracle, fixed, prompt_of
from support.torch_layers import TorchLlama, plug_in

pytestmark = pytest.mark.gpu

SMALL = {"dtype": "float32", "max_total_tokens": 64, "max_running_requests": 2, "chunked_prefill_size": 16}


def generate(engine, path):
    """Check two prompts against transformers, and return the engine's statistics."""
    prompts = [prompt_of(19), prompt_of(3, 1)]
    results = engine.generate(input_ids=prompts, sampling_params=[fixed(3), fixed(2)], return_logprob=True)
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(path, prompt, result)
    return engine.stats()


def test_a_plugins_torch_code_is_compiled_and_captured(tiny, monkeypatch):
    plug_in(monkeypatch, TorchLlama)
    with tritium.Engine(tiny, enable_torch_compile=True, **SMALL) as engine:
        stats = generate(engine, tiny)
    assert stats["compiled_layers"] == 2 and stats["compiles_after_start"] == 0
    assert stats["graph_replays"] == stats["steps"]
