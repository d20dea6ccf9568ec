"""What lies between an indexer's projections and its selection, fused: the key's norm, rotation and cache write.

cache[slots] = rope(layer_norm(k))
return rope(q)
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op


class _Sizes(NamedTuple):
    """The sizes and settings of a call."""

    num_tokens: int
    heads: int
    dim: int
    rope: int
    interleaved: bool

    @staticmethod
    def of(q: Tensor, k: Tensor, cos_sin: Tensor, *args: Any) -> "_Sizes":
        """Read the sizes from the op's arguments."""
        num_tokens, heads, dim = q.shape
        return _Sizes(num_tokens, heads, dim, cos_sin.shape[1], interleaved=args[-1])

    @property
    def family(self) -> str:
        """All but the number of tokens, as a tuning key and a sample's name have it."""
        family = f"{self.heads}x{self.dim} turned={self.rope}"
        return f"{family} interleaved" if self.interleaved else family


def _sample(make: Inputs, sizes: _Sizes) -> Sample:
    """Make a step with strided keys, in which some tokens are padding."""
    num_tokens, heads, dim, rope, interleaved = sizes
    num_pages = cdiv(num_tokens, 4) + 2
    angles = make.normal(num_tokens, rope // 2).float()
    cos_sin = torch.cat([angles.cos(), angles.sin()], -1)
    k = make.normal(num_tokens, dim + heads)[:, :dim]
    slots = make.shuffled(4 * num_pages - 4)[:num_tokens]
    slots[3::16] = -1
    cache = make.normal(num_pages, 4, dim)
    q = make.normal(num_tokens, heads, dim)
    weight = make.normal(dim)
    bias = make.normal(dim)
    return Sample(f"{num_tokens}x{sizes.family}", (q, k, cos_sin, slots, cache, weight, bias, 1e-6, interleaved))


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _sample(make, _Sizes(1, 64, 128, 64, interleaved=False))
        yield _sample(make, _Sizes(512, 32, 128, 64, interleaved=True))
    else:
        yield _sample(make, _Sizes(1, 2, 16, 16, interleaved=False))
        yield _sample(make, _Sizes(4, 3, 24, 8, interleaved=True))


def _rotate(x: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    """Return x [tokens, heads, dim] with its first dimensions rotated, as `index_cache` describes."""
    rope = cos_sin.shape[1]
    cos, sin = cos_sin[:, None].chunk(2, -1)
    rotating = x[..., :rope].float()
    if interleaved:
        x1 = rotating[..., ::2]
        x2 = rotating[..., 1::2]
    else:
        x1, x2 = rotating.chunk(2, -1)
    rotated1 = (x1 * cos - x2 * sin).to(x.dtype)
    rotated2 = (x2 * cos + x1 * sin).to(x.dtype)
    return torch.cat([rotated1, rotated2, x[..., rope:]], -1)


@op(
    samples=_samples,
    cost=lambda q, k, cos_sin, *_: Cost(2 * q.nbytes + 2 * k.nbytes + cos_sin.nbytes, 3 * q.numel()),
    mutates=("cache",),
    key=lambda q, *args: Key.of(f"{dtype_name(q.dtype)} {_Sizes.of(q, *args).family}", len(q)),
    realize=lambda make, *args: _sample(make, _Sizes.of(*args)),
)
def index_cache(
    q: Tensor, k: Tensor, cos_sin: Tensor, slots: Tensor, cache: Tensor, weight: Tensor, bias: Tensor, eps: float,
    interleaved: bool,
) -> Tensor:  # fmt: skip
    """Store each key at its slot, after a LayerNorm and rotated, and return the queries rotated.

    q [tokens, heads, dim]; k [tokens, dim], whose rows may be strided; cos_sin [tokens, rope] in float32, cosines
    first; slots [tokens], -1 for padding; cache [pages, page_size, dim], whose last slot is spare and keeps its value.

    The first `rope` dimensions rotate, paired half with half or, if `interleaved`, each with the next. They come out
    half and half either way, which changes no product of a query and a key.
    """
    k = F.layer_norm(k, weight.shape, weight, bias, eps)
    k = _rotate(k[:, None], cos_sin, interleaved)[:, 0]
    cache_rows = cache.view(-1, cache.shape[2])
    is_real = slots[:, None] >= 0
    cache_rows.index_put_((slots,), k.where(is_real, cache_rows[-1]))
    return _rotate(q, cos_sin, interleaved)


@jit()
def _index_cache(
    q: tl.tensor, k: tl.tensor, cos_sin: tl.tensor, slots: tl.tensor, cache: tl.tensor, weight: tl.tensor,
    bias: tl.tensor, out: tl.tensor, k_stride: tl.tensor, eps: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr,
    ROPE: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    """One program rotates BLOCK_H query heads of one token. A token's first program also stores its key."""
    # A pair is two dimensions that rotate together. The other dimensions pair up too, and rotate by no angle.
    token = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, BLOCK_D)
    rotates = pairs < ROPE // 2
    pair_mask = pairs < DIM // 2
    out_dims1 = tl.where(rotates, pairs, pairs + ROPE // 2)
    out_dims2 = tl.where(rotates, pairs + ROPE // 2, pairs + DIM // 2)
    in_dims1 = out_dims1
    in_dims2 = out_dims2
    if INTERLEAVED:
        in_dims1 = tl.where(rotates, 2 * pairs, out_dims1)
        in_dims2 = tl.where(rotates, 2 * pairs + 1, out_dims2)
    cos = tl.load(cos_sin + token * ROPE + pairs, mask=rotates, other=1.0)
    sin = tl.load(cos_sin + token * ROPE + ROPE // 2 + pairs, mask=rotates, other=0.0)

    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    head_offsets = (token * HEADS + heads) * DIM
    mask = (heads < HEADS) & pair_mask[None, :]
    q1 = tl.load(q + head_offsets + in_dims1[None, :], mask=mask).to(tl.float32)
    q2 = tl.load(q + head_offsets + in_dims2[None, :], mask=mask).to(tl.float32)
    tl.store(out + head_offsets + out_dims1[None, :], q1 * cos[None, :] - q2 * sin[None, :], mask=mask)
    tl.store(out + head_offsets + out_dims2[None, :], q2 * cos[None, :] + q1 * sin[None, :], mask=mask)

    slot = tl.load(slots + token).to(tl.int64)
    if (tl.program_id(1) == 0) & (slot >= 0):
        k1 = tl.load(k + token * k_stride + in_dims1, mask=pair_mask, other=0.0).to(tl.float32)
        k2 = tl.load(k + token * k_stride + in_dims2, mask=pair_mask, other=0.0).to(tl.float32)
        mean = tl.sum(k1 + k2, 0) / DIM
        k1 = tl.where(pair_mask, k1 - mean, 0.0)
        k2 = tl.where(pair_mask, k2 - mean, 0.0)
        rstd = tl.rsqrt(tl.sum(k1 * k1 + k2 * k2, 0) / DIM + eps)
        k1 = k1 * rstd * tl.load(weight + in_dims1, mask=pair_mask) + tl.load(bias + in_dims1, mask=pair_mask)
        k2 = k2 * rstd * tl.load(weight + in_dims2, mask=pair_mask) + tl.load(bias + in_dims2, mask=pair_mask)
        # The reference rounds the norm's output before it rotates.
        k1 = k1.to(k.dtype.element_ty).to(tl.float32)
        k2 = k2.to(k.dtype.element_ty).to(tl.float32)
        tl.store(cache + slot * DIM + out_dims1, k1 * cos - k2 * sin, mask=pair_mask)
        tl.store(cache + slot * DIM + out_dims2, k2 * cos + k1 * sin, mask=pair_mask)


@index_cache.implementation("triton", space=Space(BLOCK_H=(32, 16, 64), num_warps=(4, 2, 8)))
def _launch(
    q: Tensor, k: Tensor, cos_sin: Tensor, slots: Tensor, cache: Tensor, weight: Tensor, bias: Tensor, eps: float,
    interleaved: bool, config: Config,
) -> Tensor:  # fmt: skip
    """Run `index_cache` in Triton."""
    num_tokens, heads, dim = q.shape
    out = torch.empty_like(q)
    grid = (num_tokens, cdiv(heads, config["BLOCK_H"]))
    launch(
        _index_cache, grid, q, k, cos_sin, slots, cache, weight, bias, out, k.stride(0), eps,
        HEADS=heads, DIM=dim, ROPE=cos_sin.shape[1], INTERLEAVED=interleaved, BLOCK_D=next_power_of_2(dim // 2),
        **config,
    )  # fmt: skip
    return out
