"""A norm moves into the next product only if nothing that the user added would be skipped."""

import pytest
import torch

from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.target import TARGETS
from tritium.layers import GatedMLP, RMSNorm, norm_then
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


def first_op(num_tokens, change=None):
    kernels = Kernels(torch.device("cuda"), torch.bfloat16, target=TARGETS["sm_90"])
    kernels.device = torch.device("meta")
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
