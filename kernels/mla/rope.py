"""The rotary embedding of latent attention's queries and keys, in torch and in Triton. Other ops fuse it.

Columns rotate in pairs. A column of the first half pairs with the same column of the second half, as in GPT-NeoX. If
`interleaved`, an even column pairs with the next, as in GPT-J. `cos_sin` has the pairs' cosines and then their sines.
`rope` is the number of rotated columns: the config's `qk_rope_head_dim`.
"""

import torch
from torch import Tensor

from tritium.kernels.runtime.language import jit, tl
from tritium.kernels.runtime.registry import Inputs


def apply_rope(x: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    """Return x [..., rope] rotated by cos_sin [..., rope]."""
    cos, sin = cos_sin.chunk(2, -1)
    x_float = x.float()
    if interleaved:
        x1 = x_float[..., ::2]
        x2 = x_float[..., 1::2]
    else:
        x1, x2 = x_float.chunk(2, -1)
    halves = [(x1 * cos).addcmul_(x2, sin, value=-1), (x2 * cos).addcmul_(x1, sin)]
    rotated = torch.stack(halves, -1).flatten(-2) if interleaved else torch.cat(halves, -1)
    return rotated.to(x.dtype)


@jit()
def load_rotated(
    x: tl.tensor, cos_sin: tl.tensor, row_mask: tl.tensor, ROPE: tl.constexpr, BLOCK_R: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load the rows that `x` points to, and return them rotated, as [rows, BLOCK_R]. The arguments are [rows, 1]."""
    columns = tl.arange(0, BLOCK_R)[None, :]
    if INTERLEAVED:
        pairs = columns // 2
        partner_columns = columns ^ 1
        is_first = columns % 2 == 0
    else:
        pairs = columns % (ROPE // 2)
        partner_columns = (columns + ROPE // 2) % ROPE
        is_first = columns < ROPE // 2
    mask = row_mask & (columns < ROPE)
    values = tl.load(x + columns, mask=mask, other=0.0)
    partners = tl.load(x + partner_columns, mask=mask, other=0.0)
    cos = tl.load(cos_sin + pairs, mask=mask, other=0.0)
    sin = tl.load(cos_sin + ROPE // 2 + pairs, mask=mask, other=0.0)
    return (values * cos + partners * tl.where(is_first, -sin, sin)).to(values.dtype)


def random_cos_sin(make: Inputs, num_tokens: int, rope: int) -> Tensor:
    """Return cos_sin [tokens, rope] of random angles, for a sample."""
    angles = make.normal(num_tokens, rope // 2, dtype=torch.float32)
    return torch.cat([angles.cos(), angles.sin()], -1)
