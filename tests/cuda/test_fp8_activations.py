"""A GPU with FP8 tensor cores rounds activations by default, and gives what the ops' references give on a CPU."""

import pytest
import torch

import tritium
from support import fixed, save_tiny
from support.fp8_activations import PROMPTS, SMALL, distance, logprobs_of
from support.quantised import MOE, ONE_LAYER, SIZES, save_fp8

pytestmark = pytest.mark.gpu

OPTIONS = SMALL | {"dtype": "float32", "max_running_requests": 2, "chunked_prefill_size": 16}


def decoded_logprobs(engine):
    """Return the logprobs [prompts, 1] from steps of one token, which have a kernel of their own."""
    asked = {"return_logprob": True, "token_ids_logprob": [7]}
    results = [engine.generate(None, fixed(1), input_ids=[token], **asked) for token in (3, 4, 5)]
    return torch.tensor([[result["meta_info"]["output_token_ids_logprobs"][0][0][0]] for result in results])


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("has_experts", [False, True], ids=["dense", "experts"])
def test_a_model(tmp_path, has_experts):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 products need sm_89 or later")
    if has_experts:
        sizes = SIZES | MOE | {"num_hidden_layers": 1, "mlp_only_layers": [], "hidden_size": 256, "head_dim": 32}
        sizes["moe_intermediate_size"] = 128
        path, _ = save_fp8(tmp_path, save_tiny(tmp_path / "plain", "Qwen3Moe", **sizes), (128, 128))
        options = OPTIONS
    else:
        path = save_tiny(tmp_path, **ONE_LAYER)
        options = OPTIONS | {"quantization": "fp8"}

    def on_a_cpu(activation_dtype):
        with tritium.Engine(path, device="cpu", activation_dtype=activation_dtype, **options) as engine:
            return logprobs_of(engine, PROMPTS[:3]), decoded_logprobs(engine)

    with tritium.Engine(path, device="cuda", **options) as engine:
        results = logprobs_of(engine, PROMPTS[:3]), decoded_logprobs(engine)
        assert engine.stats()["compiles_after_start"] == 0
    # A real GPU's sums are less exact, which moves some values to the next code.
    for got, rounded, plain in zip(results, on_a_cpu("fp8"), on_a_cpu("model"), strict=True):
        assert distance(got, rounded) < distance(got, plain) / 2
