"""A norm moves into the next product only if nothing that the user added would be skipped."""

from types import SimpleNamespace

import pytest
import torch

from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.target import TARGETS
from tritium.layers import Experts, GatedMLP, LayerNorm, MoE, RMSNorm, norm_then
from tritium.perf.predicted.tracing import trace


class OwnNorm(RMSNorm):
    """A user's norm, which may compute anything."""


CHANGES = {
    "a subclass": lambda norm, mlp: setattr(norm, "__class__", OwnNorm),
    "a hook on the norm": lambda norm, mlp: norm.register_forward_hook(lambda *_: None),
    "a hook on the block": lambda norm, mlp: mlp.register_forward_pre_hook(lambda *_: None),
    "a hook on the product": lambda norm, mlp: mlp.gate_up_proj.register_forward_hook(lambda *_: None),
    "an adapter": lambda norm, mlp: mlp.gate_up_proj.matrix.attach_adapter(lambda x, out: out),
}


class OwnExperts(Experts):
    """A user's experts, which know nothing of the router's grouping."""

    def forward(self, x, ids, weights):
        return 2 * super().forward(x, ids, weights)


def absent_h100():
    kernels = Kernels(torch.device("cuda"), torch.bfloat16, target=TARGETS["sm_90"])
    kernels.device = torch.device("meta")
    return kernels


def first_op(num_tokens, change=None):
    kernels = absent_h100()
    norm = RMSNorm(kernels, 64, 1e-5)
    mlp = GatedMLP(kernels, 64, 128, "silu")
    if change:
        change(norm, mlp)
    x = torch.empty(num_tokens, 64, dtype=torch.bfloat16, device="meta")
    return trace(lambda: norm_then(norm, mlp, x, x)).op_calls[0].binding.op.name


def test_only_a_step_of_few_tokens_hands_the_norm_to_the_product():
    assert [first_op(num_tokens) for num_tokens in (1, 64)] == ["normed_linear", "add_rms_norm"]


@pytest.mark.parametrize("change", CHANGES)
def test_the_norm_runs_by_itself_with(change):
    assert first_op(1, CHANGES[change]) == "add_rms_norm"


@pytest.mark.parametrize(("experts_class", "router"), [(Experts, "route_and_group"), (OwnExperts, "route_experts")])
def test_a_fused_mixture_takes_token_ids_and_a_user_s_experts(experts_class, router):
    kernels = absent_h100()
    norm = RMSNorm(kernels, 64, 1e-5)
    moe = MoE(kernels, experts_class(kernels, 4, 64, 32, "silu"), 2, table=50)
    moe.load = torch.empty(4, dtype=torch.int64, device="meta")
    moe.log = torch.empty(1, 2, dtype=torch.int32, device="meta")
    x = torch.empty(1, 64, dtype=torch.bfloat16, device="meta")
    ids = torch.empty(1, dtype=torch.int32, device="meta")
    context = SimpleNamespace(slots=ids, offset=0, defers_combine=False)

    calls = trace(lambda: norm_then(norm, moe, x, x, context, ids)).op_calls

    assert [call.binding.op.name for call in calls[:2]] == ["normed_router_logits", router]


@pytest.mark.parametrize("norm_class", [RMSNorm, LayerNorm])
@pytest.mark.parametrize("num_inputs", [1, 2])
def test_triton_s_norms_take_columns_of_a_wider_tensor(norm_class, num_inputs):
    norm = norm_class(Kernels(torch.device("cpu"), torch.float32, "triton"), 16, 1e-5)
    for weight in norm.parameters():
        weight.fill_(1)
    inputs = torch.randn(3, 32, generator=torch.Generator().manual_seed(0)).chunk(2, 1)[:num_inputs]
    torch.testing.assert_close(norm(*inputs), norm(*(x.contiguous() for x in inputs)))


def test_a_fused_norm_gets_contiguous_rows():
    kernels = absent_h100()
    mlp = GatedMLP(kernels, 64, 128, "silu")
    mlp.forward_with_norm = lambda norm: (norm.x, norm.residual)
    rows = norm_then(RMSNorm(kernels, 64, 1e-5), mlp, *torch.empty(2, 128, device="meta").chunk(2, 1))
    assert all(x.is_contiguous() for x in rows)
