"""A step of few tokens runs the norms, the rotary embedding and the gate inside its matrix products."""

import pytest
import torch

import tritium
from support import fixed, oracle, prompt_of, save_tiny
from tritium.kernels.runtime.launch import observe
from tritium.layers import Linear

pytestmark = pytest.mark.gpu

LIMITS = {"max_running_requests": 3, "chunked_prefill_size": 16, "skip_tokenizer_init": True}


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize(
    ("family", "changes", "fused_ops"),
    [
        ("Llama", {"attention_bias": True, "mlp_bias": True}, {"normed_qkv", "normed_linear"}),
        ("Qwen3", {}, {"normed_linear"}),
    ],
)
def test_the_fused_kernels_give_transformers_logprobs(tmp_path, family, changes, fused_ops):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only on an H100 do they run untuned")
    path = save_tiny(tmp_path, family, hidden_size=768, **changes)  # narrower models fuse one token only
    prompts = [prompt_of(6), prompt_of(3, 1), prompt_of(5, 2)]
    params = [fixed(num_tokens) for num_tokens in (6, 4, 2)]  # so that steps have three tokens, two, and one

    with tritium.Engine(path, device="cuda", dtype="float32", **LIMITS) as engine:
        results = engine.generate(None, params, input_ids=prompts, return_logprob=True)
        stats = engine.stats()

    assert {name for name, chosen in stats["kernels"].items() if "rows" in chosen} == {"linear", *fused_ops}
    assert stats["compiles_after_start"] == 0
    for prompt, result in zip(prompts, results, strict=True):
        expected = oracle(path, prompt + result["output_ids"])[len(prompt) - 1 : -1]
        assert result["output_ids"] == expected.argmax(-1).tolist()
        logprobs = [logprob for logprob, *_ in result["meta_info"]["output_token_logprobs"]]
        assert logprobs == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)


@pytest.mark.slow
@pytest.mark.sweep(sample=1)
def test_an_encoder_compiles_no_product_for_a_short_input(tiny_family):
    launched = []
    with tritium.Engine(tiny_family("T5"), device="cuda", dtype="float32", **LIMITS) as engine:
        model = engine._loop.call(lambda core: core.runner.model).result()
        layer = next(module for module in model.encoder.modules() if isinstance(module, Linear))
        with observe(lambda launch, _: launched.append(launch.name)):
            layer(torch.ones(1, 1, layer.weight.shape[1], device="cuda"))
    assert launched == []
