"""The first product of a pre-norm block, together with the residual add and the RMSNorm before it.

    normed, total = add_rms_norm(x, residual, norm_weight, eps)
    normed_linear: linear(normed, weight, bias), or `silu_gate` of that
    normed_qkv:    rotary_cache(linear(normed, weight, bias), ...)

Each is one op so that a step of few tokens can run it in one launch; gemv.py has those kernels. The implementations
here launch the parts one by one, with cuBLAS for the product.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.layers.gated_activation import launch_silu_gate, silu_gate
from tritium.kernels.layers.norm import NORM_SPACE, add_rms_norm, default_norm_config, launch_add_rms_norm
from tritium.kernels.layers.rotary import head_sizes, launch_rotary_cache, rotary_cache, rotary_family, rotary_sample
from tritium.kernels.linear.op import linear_family, linear_sample
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Op, Sample, op
from tritium.kernels.runtime.target import INTERPRETER

_EPS = 1e-5


def _product_args(
    make: Inputs, tokens: int, inputs: int, outputs: int, bias: bool, norm_dtype: torch.dtype | None
) -> tuple[Any, ...]:
    """Return the six arguments that both ops begin with."""
    x, weight, bias_values = linear_sample(make, tokens, inputs, outputs, bias).args
    return x, make.normal(tokens, inputs) + 0.5, make.normal(inputs, dtype=norm_dtype), _EPS, weight, bias_values


def _product_family(norm_weight: Tensor, weight: Tensor, bias: Tensor | None) -> str:
    family = linear_family(weight, bias)
    return family if norm_weight.dtype == weight.dtype else f"{family} float32-norm"


def _cost(x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, *_: Any) -> Cost:
    return Cost(3 * x.nbytes + weight.nbytes, 2 * len(x) * weight.numel())


def _linear_sample(
    make: Inputs, tokens: int, inputs: int, outputs: int,
    bias: bool = False, gated: bool = False, norm_dtype: torch.dtype | None = None,
) -> Sample:  # fmt: skip
    args = _product_args(make, tokens, inputs, outputs, bias, norm_dtype)
    return Sample(f"{tokens}x{inputs}x{outputs}{' gated' if gated else ''}", (*args, gated))


def _linear_samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _linear_sample(make, 1, 2048, 16384, gated=True)
        yield _linear_sample(make, 4, 1024, 4096, bias=True, norm_dtype=torch.float32)
    else:
        yield _linear_sample(make, 1, 32, 48, gated=True)
        yield _linear_sample(make, 5, 40, 24, bias=True, norm_dtype=torch.float32)


def _linear_key(
    x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, bias: Tensor | None, gated: bool
) -> Key:
    return Key.of(_product_family(norm_weight, weight, bias) + (" gated" if gated else ""), len(x))


def _realize_linear(
    make: Inputs, x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float,
    weight: Tensor, bias: Tensor | None, gated: bool,
) -> Sample:  # fmt: skip
    return _linear_sample(make, len(x), x.shape[1], len(weight), bias is not None, gated, norm_weight.dtype)


@op(samples=_linear_samples, cost=_cost, key=_linear_key, realize=_realize_linear)
def normed_linear(
    x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, bias: Tensor | None, gated: bool
) -> tuple[Tensor, Tensor]:
    """Add x to residual, both [tokens, inputs]. Return `linear` of the sum's RMSNorm, and the sum.

    If `gated`, the product [tokens, outputs] passes through `silu_gate`, which halves its width.
    """
    normed, total = add_rms_norm(x, residual, norm_weight, eps)
    out = F.linear(normed, weight, bias)
    return silu_gate(out) if gated else out, total


def _qkv_sample(
    make: Inputs, tokens: int, inputs: int, heads: int, kv_heads: int, dim: int, rotary_dim: int,
    bias: bool = False, norm_dtype: torch.dtype | None = None, interleaved: bool = False, fp8: bool = False,
) -> Sample:  # fmt: skip
    """Return a call with the cache and slots of a sample of `rotary_cache`."""
    rotary = rotary_sample(make, tokens, heads, kv_heads, dim, rotary_dim, None, interleaved, fp8)
    qkv, cos_sin, slots, k_cache, v_cache, _, _, _, *optional = rotary.args
    x, residual, *parameters = _product_args(make, tokens, inputs, qkv.shape[1], bias, norm_dtype)

    # An implementation may or may not write padding to the spare page, so the product of padding must be zero.
    if bias:
        slots = make.shuffled(len(k_cache) * k_cache.shape[1])[:tokens]
    else:
        x[slots < 0] = 0
        residual[slots < 0] = 0
    return Sample(
        f"{rotary.name} from {inputs}", (x, residual, *parameters, cos_sin, slots, k_cache, v_cache, *optional)
    )


def _qkv_samples(make: Inputs) -> Iterator[Sample]:
    """Yield calls with whole, partial and no rotation, interleaved, and with an FP8 cache."""
    if make.full_size:
        yield _qkv_sample(make, 1, 4096, 32, 8, 128, rotary_dim=128)
        yield _qkv_sample(make, 4, 896, 14, 2, 64, rotary_dim=32, bias=True, interleaved=True, fp8=True)
    else:
        yield _qkv_sample(make, 1, 32, 4, 2, 16, rotary_dim=16, bias=True)
        yield _qkv_sample(make, 5, 40, 2, 1, 24, rotary_dim=8, norm_dtype=torch.float32)
        yield _qkv_sample(make, 2, 32, 2, 1, 16, rotary_dim=12, interleaved=True)
        yield _qkv_sample(make, 1, 32, 2, 2, 16, rotary_dim=0, fp8=True)


def _qkv_key(
    x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, bias: Tensor | None,
    cos_sin: Tensor | None, slots: Tensor, k_cache: Tensor, v_cache: Tensor,
    interleaved: bool = False, fp8: bool = False,
) -> Key:  # fmt: skip
    heads = rotary_family(len(weight), cos_sin, k_cache, False, interleaved, fp8)
    return Key.of(f"{_product_family(norm_weight, weight, bias)} {heads}", len(x))


def _realize_qkv(
    make: Inputs, x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, bias: Tensor | None,
    cos_sin: Tensor | None, slots: Tensor, k_cache: Tensor, v_cache: Tensor,
    interleaved: bool = False, fp8: bool = False,
) -> Sample:  # fmt: skip
    sizes = head_sizes(len(weight), cos_sin, k_cache)
    return _qkv_sample(make, len(x), x.shape[1], *sizes, bias is not None, norm_weight.dtype, interleaved, fp8)


@op(
    samples=_qkv_samples,
    cost=_cost,
    mutates=("k_cache", "v_cache"),
    key=_qkv_key,
    realize=_realize_qkv,
    optional=("interleaved", "fp8"),
)
def normed_qkv(
    x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, bias: Tensor | None,
    cos_sin: Tensor | None, slots: Tensor, k_cache: Tensor, v_cache: Tensor,
    interleaved: bool = False, fp8: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Run `normed_linear`, then `rotary_cache` without QK-norm. Return the queries [tokens, heads, dim] and the sum.

    QK-norm needs a whole head in one program, which would leave most of a GPU without one.
    """
    qkv, total = normed_linear(x, residual, norm_weight, eps, weight, bias, False)
    return rotary_cache(qkv, cos_sin, slots, k_cache, v_cache, None, None, 0.0, interleaved, fp8), total


def _untuned(part: Op, *args: Any) -> Config:
    """Return the default configuration of a part's Triton kernel, which is the same on every target."""
    return part.implementations["triton"].configure(INTERPRETER, *args)


@normed_linear.implementation("triton", space=NORM_SPACE, default=default_norm_config)
def _unfused_linear(
    x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, bias: Tensor | None, gated: bool,
    config: Config,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Launch the norm with `config`, torch's product, and the gate."""
    normed, total = launch_add_rms_norm(x, residual, norm_weight, eps, config)
    out = F.linear(normed, weight, bias)
    return launch_silu_gate(out, _untuned(silu_gate, out)) if gated else out, total


@normed_qkv.implementation("triton", space=NORM_SPACE, default=default_norm_config)
def _unfused_qkv(
    x: Tensor, residual: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, bias: Tensor | None,
    cos_sin: Tensor | None, slots: Tensor, k_cache: Tensor, v_cache: Tensor, config: Config,
    interleaved: bool = False, fp8: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Launch the norm with `config`, torch's product, and the rotary embedding with the cache write."""
    qkv, total = _unfused_linear(x, residual, norm_weight, eps, weight, bias, False, config)
    args = (qkv, cos_sin, slots, k_cache, v_cache, None, None, 0.0)
    return launch_rotary_cache(*args, _untuned(rotary_cache, *args), interleaved, fp8), total
