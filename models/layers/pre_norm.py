"""Runs a block after the norm before it, and hands the norm to the block's first product where that can fuse it."""

from typing import Any

from torch import Tensor, nn

from tritium.models.layers.attention import Attention
from tritium.models.layers.mlp import GatedMLP
from tritium.models.layers.norm import RMSNorm
from tritium.models.layers.stock import is_stock
from tritium.models.weights.formats.base import NormInputs


def norm_then(norm: nn.Module, block: nn.Module, hidden: Tensor, residual: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    """Add `hidden` to the residual stream, both [tokens, hidden]. Return `block(norm(sum), *args)`, and the sum."""
    if _can_fuse(norm, block, hidden, residual):
        assert isinstance(norm, RMSNorm) and isinstance(block, Attention | GatedMLP)
        return block.forward_with_norm(NormInputs(hidden, residual, norm.weight, norm.eps), *args)
    normed, residual = norm(hidden, residual)
    return block(normed, *args), residual


def _can_fuse(norm: nn.Module, block: Any, hidden: Any, residual: Any) -> bool:
    if type(block) not in (Attention, GatedMLP) or not isinstance(hidden, Tensor) or residual is None:
        return False
    return block.takes_norm(hidden) and is_stock(block, type(block)) and is_stock(norm, RMSNorm)
