"""Runs a block after the norm before it, and hands the norm to the block's first product where that can fuse it."""

from typing import Any

from torch import Tensor, nn

from tritium.models.layers.attention.standard import Attention
from tritium.models.layers.mlp import GatedMLP
from tritium.models.layers.moe.experts import Experts
from tritium.models.layers.moe.mixture import MoE
from tritium.models.layers.moe.outputs import ExpertOutputs
from tritium.models.layers.norm import RMSNorm
from tritium.models.layers.stock import is_stock
from tritium.models.weights.formats.base import NormInputs


def norm_then(
    norm: nn.Module, block: nn.Module, hidden: Tensor | ExpertOutputs, residual: Tensor, *args: Any
) -> tuple[Tensor, Tensor]:
    """Add `hidden` to the residual stream, both [tokens, hidden]. Return `block(norm(sum), *args)`, and the sum."""
    if _can_fuse(norm, block, residual):
        if isinstance(hidden, ExpertOutputs):
            hidden = hidden.as_tensor()
        assert isinstance(norm, RMSNorm) and isinstance(block, Attention | GatedMLP | MoE)
        inputs = NormInputs(hidden.contiguous(), residual.contiguous(), norm.weight, norm.eps)
        return block.forward_with_norm(inputs, *args)
    normed, residual = norm(hidden, residual)
    return block(normed, *args), residual


def _can_fuse(norm: nn.Module, block: Any, residual: Any) -> bool:
    if type(block) not in (Attention, GatedMLP, MoE) or residual is None:
        return False
    return block.takes_norm(residual) and is_stock(block, type(block)) and is_stock(norm, RMSNorm)


def defers_combine(layer: Any, next_layer: Any) -> bool:
    """Return whether a layer's experts may leave their sum to the next layer's norm, as `ExpertOutputs`.

    Nothing else may see the value. So each layer's own class must declare `hands_mlp_to_norm`: that its `forward`
    returns the output of `mlp` untouched, and gives its first argument to `input_layernorm` alone.
    """
    for module in layer, next_layer:
        if not vars(type(module)).get("hands_mlp_to_norm") or not is_stock(module, type(module)):
            return False
    has_experts = is_stock(layer.mlp, MoE) and is_stock(layer.mlp.experts, Experts)
    return has_experts and is_stock(next_layer.input_layernorm, RMSNorm)
