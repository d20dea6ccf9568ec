"""Each family's mixture alone, against transformers' block with the same tensors."""

import importlib
import re
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

from tritium import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.launch import divert
from tritium.layers import Experts, MoE
from tritium.models.loading.loader import fill, pack_weights
from tritium.models.loading.matching import match_tensors
from tritium.models.loading.stored import Stored

HIDDEN, WIDTH, COUNT, TOP_K, TOKENS, VOCAB = 32, 16, 12, 3, 9, 20
GROUPED = {"n_group": 4, "topk_group": 2, "n_shared_experts": 2}
V4 = {"swiglu_limit": 0.7, "num_hidden_layers": 2, "mlp_layer_types": ["hash_moe", "moe"]}
SCALED = {"scale": 1.5, "float32": True}
# The model type, its block with any further arguments, its config, and our keywords for Experts and for MoE.
CASES = {
    "v2": (
        "deepseek_v2", ("DeepseekV2Moe",), GROUPED | {"topk_method": "group_limited_greedy"}, {"shared": 2 * WIDTH},
        SCALED | {"normalise": False, "groups": (4, 2, 1)},
    ),
    "v3": (
        "deepseek_v3", ("DeepseekV3MoE",), GROUPED, {"shared": 2 * WIDTH},
        SCALED | {"score": "sigmoid", "corrected": True, "groups": (4, 2, 2)},
    ),
    "v4": (
        "deepseek_v4", ("DeepseekV4SparseMoeBlock", 1), V4, {"shared": WIDTH, "limit": 0.7},
        {"score": "sqrtsoftplus", "scale": 1.5, "corrected": True},
    ),
    "v4 by table": (
        "deepseek_v4", ("DeepseekV4SparseMoeBlock", 0), V4, {"shared": WIDTH, "limit": 0.7},
        {"score": "sqrtsoftplus", "scale": 1.5, "table": VOCAB},
    ),
    "qwen3_next": (
        "qwen3_next", ("Qwen3NextSparseMoeBlock",), {"num_experts": COUNT, "shared_expert_intermediate_size": WIDTH},
        {"shared": WIDTH}, {"shared_gate": True},
    ),
    "longcat": (
        "longcat_flash", ("LongcatFlashMoE",),
        {"zero_expert_num": 6, "moe_topk": TOP_K, "expert_ffn_hidden_size": WIDTH}, {},
        SCALED | {"normalise": False, "corrected": True, "identities": 6},
    ),
}  # fmt: skip


def block_of(case):
    model_type, (name, *arguments), changes, _, _ = CASES[case]
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "n_routed_experts": COUNT, "vocab_size": VOCAB}
    sizes |= {"num_experts_per_tok": TOP_K, "routed_scaling_factor": 1.5}
    config = transformers.CONFIG_MAPPING[model_type](**sizes | changes)
    config._experts_implementation = "eager"
    module = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    block, generator = getattr(module, name)(config, *arguments), torch.Generator().manual_seed(0)
    for each in block.state_dict().values():
        if each.is_floating_point():
            each.normal_(std=0.2, generator=generator)
        else:
            each.random_(COUNT, generator=generator)
    return block


def mixture_of(case, tensors, backend="auto", fuses=True, dtype=torch.float32):
    kernels, (*_, own, routing) = Kernels(torch.device("cpu"), dtype, backend), CASES[case]
    kernels.fuses_shared_experts = fuses
    mixture = MoE(kernels, Experts(kernels, COUNT, HIDDEN, WIDTH, "silu", **own), TOP_K, **routing)
    mixture.load, mixture.log = torch.zeros(mixture.count).long(), torch.zeros(TOKENS, TOP_K).int()
    model = nn.ModuleDict({"mlp": mixture})
    model.ignores, model.task = (), "embed"
    # transformers 5.17 has rows for identity experts too, which checkpoints lack.
    tensors = tensors | {"experts.gate_up_proj": tensors["experts.gate_up_proj"][:COUNT]}
    renamed = (re.sub(r"router(.classifier)?", "gate", n).replace("shared_expert.", "shared_experts.") for n in tensors)
    stored = {f"mlp.{n}": Stored(n, tuple(t.shape), loaded=t) for n, t in zip(renamed, tensors.values(), strict=True)}
    pairs, fit = match_tensors(model, stored)
    assert not fit.problems
    fill(pairs)
    pack_weights(model)
    return mixture


def inputs():
    """The last token is padding."""
    x, slots = torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(1)), torch.arange(TOKENS).int()
    slots[-1] = -1
    return x, SimpleNamespace(slots=slots, offset=0), torch.arange(TOKENS).int() * 2


@pytest.mark.parametrize("case", CASES)
@torch.inference_mode()
def test_a_mixture_equals_transformers_fused_or_not(case):
    block, (x, context, ids) = block_of(case), inputs()
    expected = block(x[None], *[ids[None]] * case.startswith("v4"))[0]
    for backend, fuses in ("auto", True), ("auto", False), ("torch", True):
        mixture = mixture_of(case, block.state_dict(), backend, fuses)
        assert bool(mixture.experts.fused) == (fuses and case != "longcat")
        torch.testing.assert_close(mixture(x, context, ids)[:-1], expected[:-1], atol=2e-5, rtol=2e-5)
        assert mixture.load.tolist() == mixture.log[:-1].flatten().bincount(minlength=mixture.count).tolist()
        assert mixture.log[-1].tolist() == [-1] * TOP_K


@torch.inference_mode()
def test_router_logits_are_not_rounded_to_the_models_dtype():
    block, x = block_of("v3").half(), inputs()[0].half()
    logits = mixture_of("v3", block.state_dict(), "triton", dtype=torch.float16).gate(x)
    torch.testing.assert_close(logits, x.float() @ block.gate.weight.float().T)


@torch.inference_mode()
def test_fused_shared_experts_add_no_launch():
    tensors, launched = block_of("v3").state_dict(), {True: [], False: []}
    for fuses, found in launched.items():
        mixture = mixture_of("v3", tensors, "triton", fuses)
        with divert(found.append), torch.profiler.profile() as profile:
            mixture(*inputs())
        found += [each for each in profile.events() if each.name in ("aten::linear", "aten::add")]
    # The router's product, routing, grouping, two products and the sum; apart, two products, a gate and an addition.
    assert (len(launched[True]), len(launched[False])) == (6, 10)


@torch.inference_mode()
def test_a_rule_or_table_that_cannot_work_is_named():
    kernels = Kernels(torch.device("cpu"), torch.float32)
    experts = Experts(kernels, COUNT, HIDDEN, WIDTH, "silu")
    for keywords, message in ({"groups": (5, 2, 1)}, "n_group=5"), ({"score": "tanh"}, "scoring_func"):
        with pytest.raises(InputError, match=message):
            MoE(kernels, experts, TOP_K, **keywords)
    tensors = block_of("v4 by table").state_dict()
    tensors["gate.tid2eid"][3, 1] = COUNT
    with pytest.raises(InputError, match="tid2eid names experts outside"):
        mixture_of("v4 by table", tensors)
