"""Rounds activations to FP8 (E4M3), for the products in this folder.

    scale = max(abs(x)) / 448      over a row, or over each `group` inputs of it; or else a static scale
    codes = fp8(x * (1 / scale))

The kernels do the same float32 operations as the reference, so both give the same codes.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.attention.fp8_cache import FP8, to_fp8
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.runtime.target import Target

_STEP = tl.constexpr(1 / 448)  # the scale at which a magnitude of 1 takes the largest code
_MIN_SCALE = tl.constexpr(1e-30)  # so that a row of zeros has an inverse


def has_fp8_products(target: Target) -> bool:
    """Return whether a GPU's tensor cores multiply FP8."""
    return target.capability >= 89


def builds_for(target: Target, key: Key) -> bool:
    """Return whether this folder's kernels run on a target. Before sm_89, Triton refuses the type."""
    return has_fp8_products(target) or not target.capability


def needs_fp8_products(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why this folder's kernels cannot run on a device that is present, or None if they can."""
    if device.type == "cuda" and torch.cuda.is_available() and not has_fp8_products(Target.of(device)):
        return "FP8 products need sm_89 or later"
    return None


def num_groups(num_inputs: int, group: int) -> int:
    """Return how many scales a row has. A `group` of 0 is the whole row."""
    return cdiv(num_inputs, group) if group else 1


def describe_scales(static_scale: Tensor | None, group: int) -> str:
    """Return which inputs share a scale, as tuning keys spell it."""
    if static_scale is not None:
        return "static"
    return f"per {group or 'token'}"


def random_static_scale(make: Inputs) -> Tensor:
    """Return a scale [1] at which a few standard normal values saturate."""
    return make.normal(1, dtype=torch.float32).abs_().mul_(0.001).add_(0.005)


def _sample(make: Inputs, tokens: int, inputs: int, is_static: bool, group: int) -> Sample:
    static_scale = random_static_scale(make) if is_static else None
    name = f"{tokens}x{inputs} {describe_scales(static_scale, group)}"
    return Sample(name, (make.normal(tokens, inputs), static_scale, group))


def _samples(make: Inputs) -> Iterator[Sample]:
    shapes = [(1, 4096), (2048, 7168), (64, 5120)] if make.full_size else [(1, 48), (7, 304), (5, 80)]
    yield _sample(make, *shapes[0], is_static=False, group=0)
    yield _sample(make, *shapes[1], is_static=False, group=128)
    yield _sample(make, *shapes[2], is_static=True, group=0)


def _key(x: Tensor, static_scale: Tensor | None, group: int) -> Key:
    return Key.of(f"{dtype_name(x.dtype)} {x.shape[1]} {describe_scales(static_scale, group)}", len(x))


@op(
    samples=_samples,
    cost=lambda x, *_: Cost(x.nbytes + x.numel(), 2 * x.numel()),
    key=_key,
    realize=lambda make, x, static_scale, group: _sample(make, len(x), x.shape[1], static_scale is not None, group),
)
def quantise_fp8(x: Tensor, static_scale: Tensor | None, group: int) -> tuple[Tensor, Tensor]:
    """Return the FP8 codes [tokens, inputs] of x, and their float32 scales [groups, tokens].

    With static_scale [1], every token gets that scale, values beyond 448 times it saturate, and `group` must be 0.
    """
    tokens, inputs = x.shape
    groups = num_groups(inputs, group)
    width = group or inputs
    values = F.pad(x.float(), (0, groups * width - inputs)).view(tokens, groups, width)
    if static_scale is None:
        scales = (values.abs().amax(2) * _STEP.value).clamp(min=_MIN_SCALE.value)
    else:
        scales = static_scale.repeat(tokens, 1)
    scaled = (values * scales.reciprocal()[:, :, None]).flatten(1)[:, :inputs]
    return to_fp8(scaled).contiguous(), scales.t().contiguous()


@jit()
def scale_for(largest: tl.tensor) -> tl.tensor:
    """Return the scale of values whose largest magnitude is given."""
    return tl.maximum(largest * _STEP, _MIN_SCALE)


@jit()
def to_codes(scaled: tl.tensor) -> tl.tensor:
    """Round float32 values to the nearest FP8 value. Large ones saturate."""
    if not tl.target_info.cuda_capability_geq(9, 0):
        # Here Triton first truncates to float16, which could turn a value just above a tie into that tie. So the last
        # bit that float16 keeps is set if any of the 13 after it is.
        bits = scaled.to(tl.int32, bitcast=True)
        bits |= ((bits & 0x1FFF) + 0x1FFF) & 0x2000
        scaled = bits.to(tl.float32, bitcast=True)
    return scaled.to(tl.float8e4nv)


@jit()
def store_quantised(
    values: tl.tensor, static_scale: tl.tensor, codes: tl.tensor, scales: tl.tensor, tokens: tl.tensor,
    first_column: tl.tensor, num_tokens: tl.tensor, INPUTS: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    """Round and store float32 values [tokens, columns], which are zero beyond the row's end.

    Unless there is a static scale, the tile must hold whole groups, or whole rows if GROUP is 0.
    """
    BLOCK_T: tl.constexpr = values.shape[0]
    BLOCK_K: tl.constexpr = values.shape[1]
    WIDTH: tl.constexpr = GROUP if GROUP else BLOCK_K
    grouped = values.reshape(BLOCK_T, BLOCK_K // WIDTH, WIDTH)
    if static_scale is None:
        scale = scale_for(tl.max(tl.abs(grouped), 2))
    else:
        scale = tl.zeros([BLOCK_T, 1], tl.float32) + tl.load(static_scale)
    scaled = (grouped * tl.div_rn(1.0, scale)[:, :, None]).reshape(BLOCK_T, BLOCK_K)

    is_token = (tokens < num_tokens)[:, None]
    columns = first_column + tl.arange(0, BLOCK_K)[None, :]
    tl.store(codes + tokens[:, None] * INPUTS + columns, to_codes(scaled), mask=is_token & (columns < INPUTS))
    groups = first_column // WIDTH + tl.arange(0, BLOCK_K // WIDTH)[None, :]
    NUM_GROUPS: tl.constexpr = (INPUTS + WIDTH - 1) // WIDTH if GROUP else 1
    tl.store(scales + groups.to(tl.int64) * num_tokens + tokens[:, None], scale, mask=is_token & (groups < NUM_GROUPS))


@jit("num_tokens")
def _quantise_fp8(
    x: tl.tensor, static_scale: tl.tensor, codes: tl.tensor, scales: tl.tensor, num_tokens: tl.tensor,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """One program rounds BLOCK_K inputs of BLOCK_T tokens."""
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    first_column = tl.program_id(1) * BLOCK_K
    columns = first_column + tl.arange(0, BLOCK_K)[None, :]
    mask = (tokens < num_tokens)[:, None] & (columns < INPUTS)
    values = tl.load(x + tokens[:, None] * INPUTS + columns, mask=mask, other=0.0).to(tl.float32)
    store_quantised(values, static_scale, codes, scales, tokens, first_column, num_tokens, INPUTS, GROUP)


def empty_quantised(x: Tensor, num_inputs: int, group: int) -> tuple[Tensor, Tensor]:
    """Return unfilled codes and scales for the tokens of x."""
    codes = x.new_empty(len(x), num_inputs, dtype=FP8)
    return codes, x.new_empty(num_groups(num_inputs, group), len(x), dtype=torch.float32)


def tile_of(num_inputs: int, static_scale: Tensor | None, group: int, config: Config) -> dict[str, Any]:
    """Return a launch's constants: a tile of about BLOCK values, which has whole rows if their maximum is needed."""
    width = next_power_of_2(num_inputs)
    if group or static_scale is not None:
        width = max(min(width, 256), group)
    tile = {"BLOCK_T": max(config["BLOCK"] // width, 1), "BLOCK_K": width}
    return {"INPUTS": num_inputs, "GROUP": group, "num_warps": config["num_warps"], **tile}


def default_tile(num_tokens: int, num_inputs: int, static_scale: Tensor | None, group: int) -> Config:
    """Return small tiles for few tokens, where only latency counts, and enough warps for a long row."""
    needs_whole_rows = static_scale is None and not group
    num_warps = min(max(next_power_of_2(num_inputs) // 1024, 4), 16) if needs_whole_rows else 4
    return {"BLOCK": 1024 if num_tokens <= 64 else 4096, "num_warps": num_warps}


def _default(target: Target, x: Tensor, static_scale: Tensor | None, group: int) -> Config:
    return default_tile(len(x), x.shape[1], static_scale, group)


TILE_SPACE = Space(BLOCK=(1024, 2048, 4096), num_warps=(4, 8, 16))


@quantise_fp8.implementation(
    "triton", space=TILE_SPACE, default=_default, unsupported=needs_fp8_products, serves=builds_for
)
def _launch(x: Tensor, static_scale: Tensor | None, group: int, config: Config) -> tuple[Tensor, Tensor]:
    tokens, inputs = x.shape
    codes, scales = empty_quantised(x, inputs, group)
    tile = tile_of(inputs, static_scale, group, config)
    grid = (cdiv(tokens, tile["BLOCK_T"]), cdiv(inputs, tile["BLOCK_K"]))
    launch(_quantise_fp8, grid, x.contiguous(), static_scale, codes, scales, tokens, **tile)
    return codes, scales
