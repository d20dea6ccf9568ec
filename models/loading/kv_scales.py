"""A quantised checkpoint's scales for an 8-bit KV cache.

The cache holds keys divided by `k_scale` and values divided by `v_scale`. Attention is linear in both, so a layer
undoes that by multiplying its queries by `k_scale` and its output by `v_scale`. No kernel needs to know of the scales.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tritium.errors import InputError
from tritium.models.loading.stored import Stored

# compressed-tensors and ModelOpt write `k_scale`, and older FP8 checkpoints write `k_proj.output_scale`.
_NAME = re.compile(r"\.(?:(k|v|kv)_scale|(k|v)_proj\.output_scale)$")


class KVScales(NamedTuple):
    """One layer's scales. They are tensors, so that layers with different scales share their compiled code."""

    key: Tensor  # [1], float32
    value: Tensor  # [1], float32


class ScaledCacheLayer(nn.Module):
    """An attention layer whose 8-bit cache can have scales."""

    kv_scales: KVScales | None = None

    def set_kv_scales(self, scales: KVScales) -> None:
        """Use these scales from now on. It is called once, after the weights are loaded."""
        self.kv_scales = scales


def is_kv_scale(name: str) -> bool:
    return _NAME.search(name) is not None


def load_kv_scales(model: nn.Module, stored: Mapping[str, Stored]) -> None:
    """Give each attention layer its scales. The keys of `stored` are the model's names for the tensors."""
    modules = dict(model.named_modules())
    scales_by_layer: defaultdict[ScaledCacheLayer, dict[str, float]] = defaultdict(dict)
    for name, tensor in stored.items():
        match = _NAME.search(name)
        layer = _owner(modules, name) if match else None
        if match and layer is not None:
            scales_by_layer[layer][match[1] or match[2]] = _read_scale(tensor)

    for layer, scales in scales_by_layer.items():
        # A layer with only one scale uses it for both keys and values.
        shared = scales.get("kv") or max(scales.values())
        key_scale = scales.get("k", shared)
        value_scale = scales.get("v", shared)
        if key_scale != 1 or value_scale != 1:
            device = next(layer.parameters()).device
            key = torch.tensor([key_scale], dtype=torch.float32, device=device)
            value = torch.tensor([value_scale], dtype=torch.float32, device=device)
            layer.set_kv_scales(KVScales(key, value))


def has_kv_scales(model: nn.Module) -> bool:
    return any(isinstance(layer, ScaledCacheLayer) and layer.kv_scales is not None for layer in model.modules())


def _owner(modules: Mapping[str, nn.Module], name: str) -> ScaledCacheLayer | None:
    """Return the layer that holds a scale, directly or through one projection. An encoder's scales have none."""
    parent = name.rpartition(".")[0]
    grandparent = parent.rpartition(".")[0]
    for path in parent, grandparent:
        module = modules.get(path)
        if isinstance(module, ScaledCacheLayer):
            return module
        if hasattr(module, "group"):  # an indexer has a cache of its own, which is never quantised
            return None
    return None


def _read_scale(tensor: Stored) -> float:
    """Return the scale. If each head has its own, return the largest, so that no head saturates."""
    scale = float(tensor.read().max())
    if not 0 < scale < math.inf:
        raise InputError(f"tensor {tensor.name} must be a positive scale for kv_cache_dtype='fp8', got {scale}")
    return scale
