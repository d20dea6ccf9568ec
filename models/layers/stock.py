"""Tells whether a fused kernel may stand in for a call of a module."""

from torch import nn


def is_stock(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Return whether calling a module runs the `forward` of `kind` and nothing else: no subclass's, and no hook."""
    return type(module) is kind and not module._forward_hooks and not module._forward_pre_hooks
