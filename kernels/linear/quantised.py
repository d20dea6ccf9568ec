"""Products with quantised weights: the one form that every checkpoint is brought to, and its two ops.

A weight [outputs, inputs] is `(code - zero) * scale`, with a scale and a zero for each `group` inputs of an output:

- codes [outputs, bytes] is uint8. "int8" is signed and "fp8" is E4M3. "int4" is unsigned and "fp4" is E2M1, two to a
  byte with the low half first. "plain" codes are 16-bit floats, which a float32 model reads without widening them.
- scales [groups, outputs] is of any float type.
- zeros is like it, in int8. None means 8 for "int4", and else 0.

Experts have one more axis in front. Inputs are never quantised.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.moe.expert_linear import expert_products
from tritium.kernels.moe.grouping import group_by_expert, random_routing
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.runtime.registry import Cost, Inputs, Key, Sample, dtype_name, op

BITS = {"int8": 8, "fp8": 8, "int4": 4, "fp4": 4, "plain": 16}
_E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
# The standard deviation of each kind's random codes.
_SPREAD = {"int8": 74.0, "fp8": 100.0, "int4": 4.6, "fp4": 2.9, "plain": 1.0}


class Form(NamedTuple):
    kind: str
    group: int = 0  # 0 is all inputs
    has_zeros: bool = False

    def __str__(self) -> str:
        return f"{self.kind}{f'/{self.group}' * bool(self.group)}{' zeros' * self.has_zeros}"

    def groups(self, inputs: int) -> int:
        return cdiv(inputs, self.group or inputs)


def split_bytes(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def join_halves(halves: Tensor) -> Tensor:
    return halves[..., ::2] | halves[..., 1::2] << 4


def dequantise(codes: Tensor, scales: Tensor, zeros: Tensor | None, kind: str, group: int) -> Tensor:
    """In float32."""
    if kind == "fp4":
        values = scales.new_tensor([*_E2M1, *(-each for each in _E2M1)], dtype=torch.float32)[split_bytes(codes).int()]
    elif kind == "int4":
        values = split_bytes(codes).float() - 8 * (zeros is None)
    else:
        values = codes.view({"int8": torch.int8, "fp8": torch.float8_e4m3fn}.get(kind, codes.dtype)).float()

    def spread(each: Tensor) -> Tensor:
        return each.mT.repeat_interleave(group, -1)[..., : values.shape[-1]] if group else each.mT

    return (values if zeros is None else values - spread(zeros)) * spread(scales)


def random_weight(make: Inputs, form: Form, *shape: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Codes, scales and zeros that keep activations in range."""
    (*experts, outputs, inputs), kind = shape, form.kind
    scales = make.normal(*experts, form.groups(inputs), outputs, dtype=torch.bfloat16 if form.group else torch.float32)
    zeros = torch.empty_like(scales, dtype=torch.int8) if form.has_zeros else None
    if kind == "plain":
        codes = make.normal(*shape, dtype=make.stored_dtype)
    else:
        codes = torch.empty(*experts, outputs, inputs * BITS[kind] // 8, dtype=torch.uint8, device=make.device)
    if make.shapes_only:
        return codes, scales, zeros
    if kind != "plain":
        codes.random_(generator=make.generator)
    if kind == "fp8":
        codes.masked_fill_(codes & 127 == 127, 1)  # those are NaN
    if zeros is not None:
        zeros.random_(*((6, 10) if kind == "int4" else (-20, 20)), generator=make.generator)
    return codes, scales.mul_(0.1).add_(1).mul_(inputs**-0.5 / _SPREAD[kind]), zeros


def _family(x: Tensor, codes: Tensor, zeros: Tensor | None, bias: Tensor | None, kind: str, group: int) -> str:
    sizes = f"{x.shape[-1]}->{codes.shape[-2]}{' bias' * (bias is not None)}"
    return f"{dtype_name(x.dtype)} {Form(kind, group, zeros is not None)} {sizes}"


def _bytes(*tensors: Tensor | None) -> int:
    return sum(each.nbytes for each in tensors if each is not None)


def _sample(make: Inputs, form: Form, tokens: int, inputs: int, outputs: int, bias: bool = False) -> Sample:
    weight, own = random_weight(make, form, outputs, inputs), make.normal(outputs) if bias else None
    return Sample(f"{tokens}x{inputs}x{outputs} {form}", (make.normal(tokens, inputs), *weight, own, *form[:2]))


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _sample(make, Form("int4", 128, True), 1, 4096, 6144)
        yield _sample(make, Form("fp8"), 1, 4096, 6144)
        yield _sample(make, Form("int8"), 48, 1024, 4096, True)
        yield _sample(make, Form("fp8", 128), 256, 1024, 4096)
        yield _sample(make, Form("int4", 128, True), 256, 1024, 4096)
    else:
        yield _sample(make, Form("int4", 32, True), 1, 96, 27)
        yield _sample(make, Form("int4", 12), 5, 40, 24, True)
        yield _sample(make, Form("int8"), 2, 48, 21, True)
        yield _sample(make, Form("int8", 16, True), 19, 32, 16)
        yield _sample(make, Form("fp8", 128), 3, 304, 10)
        yield _sample(make, Form("fp8"), 7, 44, 10)
        yield _sample(make, Form("fp4", 32), 9, 64, 16)
        yield _sample(make, Form("plain"), 1, 48, 9)


def _cost(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, *_: Any) -> Cost:
    return Cost(_bytes(x, codes, scales, zeros) + len(x) * len(codes) * x.element_size(), 2 * x.numel() * len(codes))


def _realize(make: Inputs, x: Tensor, codes: Tensor, _: Tensor, zeros: Any, bias: Any, kind: str, group: int) -> Sample:
    return _sample(make, Form(kind, group, zeros is not None), len(x), x.shape[1], len(codes), bias is not None)


@op(
    samples=_samples,
    cost=_cost,
    key=lambda x, codes, scales, *args: Key.of(_family(x, codes, *args), len(x)),
    realize=_realize,
)
def quantised_linear(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, kind: str, group: int
) -> Tensor:
    """`linear`, with a quantised weight."""
    return F.linear(x, dequantise(codes, scales, zeros, kind, group).to(x.dtype), bias)


def _expert_sample(make: Inputs, form: Form, tokens: int, top_k: int, shape: Any, bias: bool, *gate: Any) -> Sample:
    (experts, outputs, inputs), gate = shape, (*gate, 0.0, 0.0)[:3]
    x, weight = make.normal(tokens, 1 if gate[0] else top_k, inputs), random_weight(make, form, *shape)
    grouped = group_by_expert(random_routing(make, tokens, experts, top_k), experts)
    args: tuple[Any, ...] = x, *weight, make.normal(experts, outputs) if bias else None, *form[:2], *grouped, *gate
    return Sample(f"{tokens}x{_expert_key(*args).family.partition(' ')[2]}", args)


def _expert_samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _expert_sample(make, Form("fp8", 128), 1, 8, (32, 1536, 2048), False, "silu")
        yield _expert_sample(make, Form("int4", 128, True), 1024, 2, (8, 2048, 768), False, "")
        yield _expert_sample(make, Form("fp4", 32), 512, 4, (8, 1440, 2880), True, "clamped", 7.0, 1.702)
    else:
        yield _expert_sample(make, Form("fp8", 16), 1, 2, (4, 48, 32), False, "silu")
        yield _expert_sample(make, Form("int4", 24, True), 21, 3, (3, 24, 72), True, "")
        yield _expert_sample(make, Form("fp4", 32), 9, 2, (3, 76, 64), True, "clamped", 1.0, 1.702)
        yield _expert_sample(make, Form("int8"), 2, 1, (2, 32, 32), False, "silu", 0.5)


def _expert_key(x: Tensor, codes: Tensor, scales: Tensor, *args: Any) -> Key:
    chosen = f"{len(args[4]) // len(x)} of {len(codes)} {args[6]}".strip()
    return Key.of(f"{_family(x, codes, *args[:4])} {chosen}", len(x))


def expert_outputs(x: Tensor, codes: Tensor, order: Tensor, gate: str) -> Tensor:
    return x.new_empty(x.shape[0], order.shape[0] // x.shape[0], codes.shape[1] >> bool(gate))


def _expert_cost(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, *args: Any) -> Cost:
    counts, each = args[4].diff()[:-1], _bytes(codes, scales, zeros) // len(codes)
    moved = x.nbytes + int((counts > 0).sum()) * each + expert_outputs(x, codes, args[3], args[5]).nbytes
    return Cost(moved, 2 * int(counts.sum()) * codes.shape[1] * x.shape[2])


def _realize_experts(make: Inputs, x: Tensor, codes: Tensor, _: Tensor, zeros: Any, bias: Any, *args: Any) -> Sample:
    form, shape = Form(args[0], args[1], zeros is not None), (*codes.shape[:2], x.shape[2])
    return _expert_sample(make, form, len(x), len(args[2]) // len(x), shape, bias is not None, *args[4:])


@op(
    samples=_expert_samples,
    cost=_expert_cost,
    fake=lambda x, codes, *args: expert_outputs(x, codes, args[5], args[7]),
    key=_expert_key,
    realize=_realize_experts,
)
def quantised_experts(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, kind: str, group: int,
    order: Tensor, starts: Tensor, gate: str, limit: float, alpha: float,
) -> Tensor:  # fmt: skip
    """`expert_linear`, with quantised weights."""

    def weight(expert: int) -> Tensor:
        own = None if zeros is None else zeros[expert]
        return dequantise(codes[expert], scales[expert], own, kind, group).to(x.dtype)

    return expert_products(x, weight, bias, order, starts, gate, limit, alpha, expert_outputs(x, codes, order, gate))
