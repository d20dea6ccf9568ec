"""The matrix product of a linear layer, and its implementations in torch's CPU libraries.

out = x @ weight.T + bias
"""

import platform
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.runtime.registry import Cost, Inputs, Key, Sample, dtype_name, op


def linear_sample(make: Inputs, tokens: int, inputs: int, outputs: int, bias: bool) -> Sample:
    """Return a call whose weight is rounded to the checkpoint's dtype, and scaled for outputs of about 1."""
    weight = make.normal(outputs, inputs)
    if not make.shapes_only:
        weight.copy_(weight.mul_(inputs**-0.5).to(make.stored_dtype))
    x = make.normal(tokens, inputs)
    return Sample(f"{tokens}x{inputs}x{outputs}", (x, weight, make.normal(outputs) if bias else None))


def _samples(make: Inputs) -> Iterator[Sample]:
    full_shapes = [(1, 4096, 6144), (32, 1024, 4096), (256, 1024, 4096)]
    shapes = full_shapes if make.full_size else [(1, 32, 48), (5, 40, 24)]
    for tokens, inputs, outputs in shapes:
        yield linear_sample(make, tokens, inputs, outputs, bias=tokens > 1)


def linear_family(weight: Tensor, bias: Tensor | None) -> str:
    """Return the key family of a layer, such as "bfloat16 4096->6144 bias"."""
    return f"{dtype_name(weight.dtype)} {weight.shape[1]}->{len(weight)}{'' if bias is None else ' bias'}"


class WeightSize(NamedTuple):
    """The size of the weight in a key whose family begins as `linear_family` does."""

    inputs: int
    outputs: int
    element_bytes: int

    @staticmethod
    def of(key: Key) -> "WeightSize":
        """Read the size from a key."""
        dtype, shape, *_ = key.family.split()
        inputs, outputs = shape.split("->")
        return WeightSize(int(inputs), int(outputs), getattr(torch, dtype).itemsize)

    @property
    def megabytes(self) -> float:
        return self.inputs * self.outputs * self.element_bytes / 1e6


def _cost(x: Tensor, weight: Tensor, bias: Tensor | None) -> Cost:
    out_bytes = len(x) * len(weight) * x.element_size()
    return Cost(x.nbytes + weight.nbytes + out_bytes, 2 * len(x) * weight.numel())


@op(
    samples=_samples,
    cost=_cost,
    key=lambda x, weight, bias: Key.of(linear_family(weight, bias), len(x)),
    realize=lambda make, x, weight, bias: linear_sample(make, len(x), x.shape[1], len(weight), bias is not None),
)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return x [tokens, inputs] times the transpose of weight [outputs, inputs], plus bias [outputs]."""
    return F.linear(x, weight, bias)


def _needs_cpu(library: str, present: Callable[[], bool]) -> Callable[[torch.device, torch.dtype], str | None]:
    """Return the `unsupported` check for one of torch's CPU libraries, which `present` looks for."""

    def unsupported(device: torch.device, dtype: torch.dtype) -> str | None:
        if device.type != "cpu" or dtype != torch.float32:
            return f"{library} needs a CPU and float32"
        return None if present() else f"this build of torch has no {library}"

    return unsupported


def _fits_float16(weight: Tensor) -> bool:
    """Return whether float16 changes the weight less than float32's rounding does, as for most 16-bit checkpoints."""
    errors = [rows.half().float().sub_(rows).norm() for rows in weight.split(256)]
    return bool(torch.stack(errors).norm() <= 2**-23 * weight.norm())


def _pack_float16(weight: Tensor) -> Any:
    return torch.ops.quantized.linear_prepack_fp16(weight, None)


@linear.implementation(
    "fbgemm",
    unsupported=_needs_cpu("FBGEMM", lambda: torch.backends.quantized.engine in ("x86", "fbgemm")),
    pack=_pack_float16,
    accepts=_fits_float16,
    preferred=True,
)
def _fbgemm(x: Tensor, packed: Any, bias: Tensor | None) -> Tensor:
    """Float16 weights and float32 arithmetic: half the memory traffic, which is what bounds decoding on a CPU."""
    out = torch.ops.quantized.linear_dynamic_fp16.default(x, packed)
    return out if bias is None else out.add_(bias)


def _pack_blocked(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, 32)


@linear.implementation(
    "onednn",
    unsupported=_needs_cpu("oneDNN", lambda: hasattr(torch.ops.mkldnn, "_reorder_linear_weight")),
    pack=_pack_blocked,
    preferred=platform.machine() in ("x86_64", "AMD64"),
)
def _onednn(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    """Float32 weights in oneDNN's blocked layout, which holds any weight."""
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")
