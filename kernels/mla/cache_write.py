"""What follows latent attention's down projection, fused: both latents' norms, the key's rotation and the cache write.

q_latent, kv_latent, k_rope = down.split([q_rank, kv_rank, rope], 1)
cache[slots] = torch.cat([rms_norm(kv_latent) * gain, apply_rope(k_rope)], 1)
return rms_norm(q_latent)
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.kernels.attention.fp8_cache import as_bytes, narrow, to_fp8
from tritium.kernels.layers.norm import normalised
from tritium.kernels.mla.rope import apply_rope, load_rotated, random_cos_sin
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op


class _Sizes(NamedTuple):
    """The sizes and settings of a call."""

    num_tokens: int
    q_rank: int
    has_q_norm: bool
    kv_rank: int
    rope: int
    interleaved: bool
    fp8: bool = False

    @staticmethod
    def of(
        down: Tensor, cos_sin: Tensor, slots: Tensor, cache: Tensor, q_norm: Tensor | None, kv_norm: Tensor, eps: float,
        gain: float, interleaved: bool, fp8: bool = False,
    ) -> "_Sizes":  # fmt: skip
        """Read the sizes from the op's arguments."""
        q_rank = down.shape[1] - cache.shape[2]
        return _Sizes(len(down), q_rank, q_norm is not None, len(kv_norm), cos_sin.shape[1], interleaved, fp8)

    @property
    def family(self) -> str:
        """All but the number of tokens, as a tuning key and a sample's name have it."""
        family = f"{self.q_rank}+{self.kv_rank}+{self.rope}"
        if self.has_q_norm:
            family += " normed"
        if self.interleaved:
            family += " interleaved"
        if self.fp8:
            family += " fp8"
        return family


def _sample(make: Inputs, sizes: _Sizes) -> Sample:
    """Make a step in which some tokens are padding."""
    num_pages = cdiv(sizes.num_tokens, 4) + 2
    down = make.normal(sizes.num_tokens, sizes.q_rank + sizes.kv_rank + sizes.rope)
    cache = make.normal(num_pages, 4, sizes.kv_rank + sizes.rope)
    slots = make.shuffled(4 * num_pages - 4)[: sizes.num_tokens]
    q_norm = make.normal(sizes.q_rank) if sizes.has_q_norm else None
    kv_norm = make.normal(sizes.kv_rank)
    cos_sin = random_cos_sin(make, sizes.num_tokens, sizes.rope)
    # Padding may or may not be written to the spare page. With zeros on both sides, that makes no difference.
    slots[3::16] = -1
    down[3::16] = 0
    cache[-1] = 0
    if sizes.fp8:
        cache = to_fp8(cache)
    gain = 1.0 if sizes.has_q_norm else 1.5
    args: tuple[Any, ...] = (down, cos_sin, slots, cache, q_norm, kv_norm, 1e-6, gain, sizes.interleaved)
    if sizes.fp8:
        args += (True,)
    return Sample(f"{sizes.num_tokens}x{sizes.family}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _sample(make, _Sizes(1, 1536, True, 512, 64, interleaved=True))
        yield _sample(make, _Sizes(512, 3072, False, 512, 64, interleaved=False))
        yield _sample(make, _Sizes(64, 1536, True, 512, 64, interleaved=True, fp8=True))
    else:
        yield _sample(make, _Sizes(1, 16, True, 32, 8, interleaved=True))
        yield _sample(make, _Sizes(5, 40, False, 24, 12, interleaved=False))
        yield _sample(make, _Sizes(5, 16, False, 24, 12, interleaved=True, fp8=True))


def _cost(down: Tensor, cos_sin: Tensor, *args: Any) -> Cost:
    sizes = _Sizes.of(down, cos_sin, *args)
    q_columns = sizes.q_rank if sizes.has_q_norm else 0
    num_elements = sizes.num_tokens * (q_columns + sizes.kv_rank + sizes.rope)
    return Cost(2 * num_elements * down.element_size() + cos_sin.nbytes, 4 * num_elements)


@op(
    samples=_samples,
    cost=_cost,
    mutates=("cache",),
    key=lambda down, *args: Key.of(f"{dtype_name(down.dtype)} {_Sizes.of(down, *args).family}", len(down)),
    realize=lambda make, *args: _sample(make, _Sizes.of(*args)),
    optional=("fp8",),
)
def latent_cache(
    down: Tensor, cos_sin: Tensor, slots: Tensor, cache: Tensor, q_norm: Tensor | None, kv_norm: Tensor, eps: float,
    gain: float, interleaved: bool, fp8: bool = False,
) -> Tensor:  # fmt: skip
    """Store each token's normed KV latent, times `gain`, and rotated key at `slots`. Return its normed query latent.

    down [tokens, q_rank + kv_rank + rope] has the query's columns, the KV latent and the key; cos_sin [tokens, rope];
    cache [pages, page_size, kv_rank + rope]. q_norm [q_rank] and kv_norm [kv_rank] are RMSNorm weights. Without q_norm
    the result has no columns. `fp8` says that the cache is float8_e4m3fn.

    Padding has slot -1. The last page is spare, so an implementation may write padding there.
    """
    q_rank = down.shape[1] - cache.shape[2]
    q_latent, kv_latent, k_rope = down.split([q_rank, len(kv_norm), cos_sin.shape[1]], 1)
    kv_latent = normalised(kv_latent, kv_norm, eps) * gain
    rows = torch.cat([kv_latent, apply_rope(k_rope, cos_sin, interleaved)], 1)
    cache.view(-1, cache.shape[2]).index_put_((slots,), to_fp8(rows) if fp8 else rows)
    if q_norm is None:
        return down.new_empty(down.shape[0], 0)
    return normalised(q_latent, q_norm, eps)


@jit()
def _load_normed(x: tl.tensor, weight: tl.tensor, columns: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Load one row of WIDTH values, and return its RMSNorm."""
    row = tl.load(x + columns, mask=columns < WIDTH, other=0.0)
    row_float = row.to(tl.float32)
    weights = tl.load(weight + columns, mask=columns < WIDTH, other=0.0)
    inverse_rms = tl.rsqrt(tl.sum(row_float * row_float) / WIDTH + eps)
    return ((row_float * inverse_rms).to(weights.dtype) * weights).to(row.dtype)


@jit()
def _latent_cache(
    down: tl.tensor, cos_sin: tl.tensor, slots: tl.tensor, cache: tl.tensor, q_norm: tl.tensor, kv_norm: tl.tensor,
    out: tl.tensor, eps: tl.tensor, gain: tl.tensor, Q_RANK: tl.constexpr, KV_RANK: tl.constexpr, ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_R: tl.constexpr,
) -> None:  # fmt: skip
    """One program handles one token."""
    token = tl.program_id(0).to(tl.int64) + tl.zeros([1, 1], tl.int64)  # `load_rotated` takes [rows, 1]
    source = down + token * (Q_RANK + KV_RANK + ROPE)
    slot = tl.load(slots + token).to(tl.int64)
    offs_latent = tl.arange(0, BLOCK_L)[None, :]
    offs_rope = tl.arange(0, BLOCK_R)[None, :]
    target = cache + slot * (KV_RANK + ROPE)
    kv_latent = _load_normed(source + Q_RANK, kv_norm, offs_latent, eps, KV_RANK)
    k_rope = load_rotated(source + Q_RANK + KV_RANK, cos_sin + token * ROPE, slot >= 0, ROPE, BLOCK_R, INTERLEAVED)
    kv_latent = (kv_latent.to(tl.float32) * gain).to(kv_latent.dtype)
    tl.store(target + offs_latent, narrow(kv_latent, cache), mask=(slot >= 0) & (offs_latent < KV_RANK))
    tl.store(target + KV_RANK + offs_rope, narrow(k_rope, cache), mask=(slot >= 0) & (offs_rope < ROPE))
    if q_norm is not None:
        offs_q = tl.arange(0, BLOCK_Q)[None, :]
        q_mask = offs_q < Q_RANK
        out_ptrs = out + token * Q_RANK + offs_q
        q_latent = _load_normed(source, q_norm, offs_q, eps, Q_RANK)
        tl.store(out_ptrs, q_latent, mask=q_mask)


@latent_cache.implementation("triton", space=Space(num_warps=(4, 2, 8)))
def _launch(
    down: Tensor, cos_sin: Tensor, slots: Tensor, cache: Tensor, q_norm: Tensor | None, kv_norm: Tensor, eps: float,
    gain: float, interleaved: bool, config: Config, fp8: bool = False,
) -> Tensor:  # fmt: skip
    """Run `latent_cache` in Triton."""
    q_rank = down.shape[1] - cache.shape[2]
    kv_rank = len(kv_norm)
    rope = cos_sin.shape[1]
    out = down.new_empty(len(down), 0 if q_norm is None else q_rank)
    if fp8:
        cache = as_bytes(cache)
    launch(
        _latent_cache, (len(down),), down, cos_sin, slots, cache, q_norm, kv_norm, None if q_norm is None else out,
        eps, gain, Q_RANK=q_rank, KV_RANK=kv_rank, ROPE=rope, INTERLEAVED=interleaved,
        BLOCK_Q=next_power_of_2(q_rank), BLOCK_L=next_power_of_2(kv_rank), BLOCK_R=next_power_of_2(rope), **config,
    )  # fmt: skip
    return out
