"""MiMo-V2-Flash's FP8 scales for keys and values, whose blocks begin anew at each KV head.

Its makers quantised a head's 192 key rows and 128 value rows as one matrix, in blocks of 128, and then stored the two
apart. `k_proj` got the scales of the first two blocks, and `v_proj` those of the third. So the first 64 rows of a
head's values go by a scale that is stored with the keys. Layers in which blocks do not cross from keys to values are
stored as usual.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from einops import rearrange

from tritium.errors import InputError
from tritium.kernels.runtime.language import cdiv
from tritium.models.loading.quantised.schemes import Scheme
from tritium.models.loading.quantised.window import ROWS
from tritium.models.loading.stored import Stored

_SCALES = "weight_scale_inv"


def with_row_scales(settings: Mapping[str, Any], scheme: Scheme, tensors: Iterable[Stored]) -> list[Stored]:
    """Return a checkpoint's tensors, with a scale for each row in place of any scales that go by heads."""
    by_name = {tensor.name: tensor for tensor in tensors}
    block_rows = next((block[ROWS] for block in scheme.blocks), 0)
    if settings["model_type"] != "mimo_v2_flash" or not block_rows:
        return list(by_name.values())

    key_suffix = f"k_proj.{_SCALES}"
    for prefix in [name.removesuffix(key_suffix) for name in by_name if name.endswith(key_suffix)]:
        key_scales = by_name[prefix + key_suffix]
        keys = by_name.get(f"{prefix}k_proj.weight")
        if keys is None or key_scales.shape[:1] == (cdiv(keys.shape[0], block_rows),):
            continue
        value_scales = by_name.get(f"{prefix}v_proj.{_SCALES}")
        if value_scales is None:
            raise InputError(f"tensor {key_scales.name} has blocks for each head, so v_proj must have {_SCALES} too")
        head_dims = settings.get("head_dim", 192), settings.get("v_head_dim", 128)
        for scales in _expand(key_scales, value_scales, keys.shape[0] // head_dims[0], head_dims, block_rows):
            by_name[scales.name] = scales
    return list(by_name.values())


def _expand(
    key_scales: Stored, value_scales: Stored, num_heads: int, head_dims: tuple[int, int], block_rows: int
) -> list[Stored]:
    """Return the two tensors of scales as [rows, blocks of columns]. `head_dims` are a head's key and value rows."""
    head_rows = sum(head_dims)
    key_blocks = cdiv(head_dims[0], block_rows)
    value_blocks = cdiv(head_rows, block_rows) - key_blocks
    columns = key_scales.shape[1:]
    expected_shapes = (num_heads * key_blocks, *columns), (num_heads * value_blocks, *columns)
    if len(columns) != 1 or (key_scales.shape, value_scales.shape) != expected_shapes:
        raise InputError(
            f"tensors {key_scales.name} and {value_scales.name} have the shapes {list(key_scales.shape)} and "
            f"{list(value_scales.shape)}, which fit neither blocks of {block_rows} rows nor blocks within each head"
        )

    stored = key_scales, value_scales
    by_block = torch.cat([scales.read().unflatten(0, (num_heads, -1)) for scales in stored], 1)
    by_row = by_block[:, torch.arange(head_rows) // block_rows]
    expanded = []
    for scales, part in zip(stored, by_row.split(list(head_dims), 1), strict=True):
        rows = rearrange(part, "head row column -> (head row) column").contiguous()
        expanded.append(Stored(scales.name, tuple(rows.shape), loaded=rows, dtype=scales.dtype))
    return expanded
