"""What the dense and the experts' FP8 products share: their operands' meaning, and one trip of their inner loops.

Both operands are E4M3 codes with float32 scales, one for each `group` inputs of a row, or for the whole row if `group`
is 0. `scale_rows` consecutive outputs have equal scales: 128 in a block-scaled checkpoint, and otherwise 1.

Hopper's tensor cores keep only about 14 bits of an FP8 product's running sum. So a kernel *promotes*: it starts each
trip's sum from zero, and adds it to a float32 accumulator. With groups that is where their scales are applied. Only
the dense product without groups may leave it out, for large batches, where it would stall the tensor cores.
"""

import torch
from torch import Tensor

from tritium.kernels.attention.fp8_cache import to_fp8
from tritium.kernels.fp8.quantise import num_groups
from tritium.kernels.runtime.language import jit, tl
from tritium.kernels.runtime.registry import Inputs

# No dtype of the result is more exact than the tensor cores' 14 bits.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 4e-3, torch.bfloat16: 1.6e-2}
_CODE_SPREAD = 100.0  # the standard deviation of random codes


def dequantise_fp8(codes: Tensor, scales: Tensor, group: int) -> Tensor:
    """Return codes [rows, inputs] times their scales [groups, rows], in float32."""
    row_scales = scales.t().float()
    if group:
        row_scales = row_scales.repeat_interleave(group, 1)[:, : codes.shape[1]]
    return codes.float() * row_scales


def random_operand(
    make: Inputs, shape: tuple[int, ...], group: int, spread: float, scale_rows: int = 1
) -> tuple[Tensor, Tensor]:
    """Return codes [..., rows, inputs] and scales [..., groups, rows] for values with a deviation of about `spread`."""
    *experts, rows, inputs = shape
    if make.shapes_only:
        codes = torch.empty(shape, dtype=torch.float8_e4m3fn, device=make.device)
    else:
        codes = to_fp8(make.normal(*shape, dtype=torch.float32).mul_(_CODE_SPREAD))
    scales = make.normal(*experts, num_groups(inputs, group), rows, dtype=torch.float32)
    if not make.shapes_only:
        scales = share_scales(scales.mul_(0.1).add_(1).mul_(spread / _CODE_SPREAD), scale_rows)
    return codes, scales


def share_scales(scales: Tensor, scale_rows: int) -> Tensor:
    """Return scales [..., rows] in which each `scale_rows` rows have the scale of their first."""
    return scales[..., ::scale_rows].repeat_interleave(scale_rows, -1)[..., : scales.shape[-1]].contiguous()


def describe_form(group: int, scale_rows: int) -> str:
    """Return which weights share a scale, as tuning keys spell it."""
    return f"fp8/{scale_rows}x{group}" if group else "fp8"


@jit()
def load_tiles(
    x_pointers: tl.tensor, weight_pointers: tl.tensor, is_token: tl.tensor, base: tl.tensor,
    INPUTS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Load both operands' tiles from input `base` on, with zeros past the last input. A trip takes BLOCK_K inputs."""
    if INPUTS % BLOCK_K == 0:
        x_tile = tl.load(x_pointers + base, mask=is_token, other=0.0)
        weight_tile = tl.load(weight_pointers + base)
    else:
        is_input = base + tl.arange(0, x_pointers.shape[1])[None, :] < INPUTS
        x_tile = tl.load(x_pointers + base, mask=is_token & is_input, other=0.0)
        weight_tile = tl.load(weight_pointers + base, mask=is_input, other=0.0)
    return x_tile, weight_tile


@jit()
def tile_product(x_tile: tl.tensor, weight_tile: tl.tensor) -> tl.tensor:
    """Return the product [tokens, outputs] of two tiles of codes, summed from zero.

    Hopper's fast instructions need 64 rows on the left, so with fewer tokens the weights go there.
    """
    return tl.dot(weight_tile, x_tile.T).T if x_tile.shape[0] < 64 else tl.dot(x_tile, weight_tile.T)
