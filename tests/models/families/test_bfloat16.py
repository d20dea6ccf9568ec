"""In bfloat16 a family's C++ kernels get a mix of dtypes: float32 routers, sinks, states and decay rates."""

from functools import partial

import pytest
import torch

import tritium
from support import fixed, oracle, prompt_of
from support.hybrids import save_hybrid
from support.latent import save_deepseek
from support.sparse import save_sparse
from support.v4 import save_v4
from tritium.kernels.native import library

pytestmark = pytest.mark.skipif(
    bool(library.unsupported(torch.device("cpu"), torch.float32)), reason="no native kernels here"
)
# Each family's maker, and an op of its own.
FAMILIES = {
    "Qwen3Next": (partial(save_hybrid, family="Qwen3Next"), "recurrence"),
    "NemotronH": (partial(save_hybrid, family="NemotronH"), "gated_rms_norm"),
    "FalconH1": (partial(save_hybrid, family="FalconH1"), "recurrence"),
    "Lfm2Moe": (partial(save_hybrid, family="Lfm2Moe"), "causal_convolution"),
    "DeepseekV3": (save_deepseek, "expanded_attention"),
    "GlmMoeDsa": (save_sparse, "latent_attention"),
    "DeepseekV4": (save_v4, "route_experts"),
}


def median_error(path, engine):
    """The median is taken because rounding may change a token's experts, and with them its logprob."""
    prompt = prompt_of(60)
    result = engine.generate(None, fixed(30), input_ids=prompt, return_logprob=True, logprob_start_len=0)
    triples = result["meta_info"]["input_token_logprobs"][1:] + result["meta_info"]["output_token_logprobs"]
    expected = oracle(path, prompt + result["output_ids"])
    errors = [abs(logprob - expected[position, token]) for position, (logprob, token, _) in enumerate(triples)]
    return float(torch.tensor(errors).median())


@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_native_kernels_are_about_as_near_float32_as_torch_s(tmp_path, family):
    save, op = FAMILIES[family]
    path = save(tmp_path)
    with tritium.Engine(path, device="cpu", dtype="bfloat16") as engine:
        native_error = median_error(path, engine)
        assert engine.stats()["kernels"][op] == "native"
    with tritium.Engine(path, device="cpu", dtype="bfloat16", kernel_backend="torch") as engine:
        torch_error = median_error(path, engine)
    assert native_error < 2 * torch_error
