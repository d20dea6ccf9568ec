"""The ops `integer_linear` and `integer_experts`: 8-bit and 4-bit weights times inputs that are rounded to int8.

A CPU multiplies bytes two to four times as fast as floats. Each *block* of 32 inputs of a token gets a scale of its
own, so that an outlier coarsens only its neighbours. A block's products are summed exactly, as integers.

The weight lies in *panels* of 16 outputs, whose values alternate, so that one vector load serves many outputs:

    codes   [panels, words, 16] int32: four unsigned codes of 8 bits in a word, or eight of 4 bits
    scales  [panels, groups, 16]
    zeros   [panels, groups, 16] int8, or None

A weight is `(code - middle - zero) * scale`, where `middle` is 128 or 8. Experts have one more axis in front.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from tritium.kernels.linear.quantised.layout import BITS, Form, PackedMatrix, random_weight, unpack_nibbles
from tritium.kernels.linear.quantised.op import Gate
from tritium.kernels.moe.expert_linear import expert_products
from tritium.kernels.moe.grouping import group_by_expert, random_routing
from tritium.kernels.runtime.registry import Cost, Inputs, Key, Sample, dtype_name, op

BLOCK = 32
PANEL = 16
_MAX_CODE = 127
_MIN_SCALE = 1e-30


class IntegerMatrix(NamedTuple):
    """The tensors of a weight, in panels or still in rows [outputs, words or groups]."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None


def can_multiply(form: Form, outputs: int, inputs: int) -> bool:
    """Return whether these ops take a weight of this form and size. AVX-512 multiplies two panels at once."""
    is_integer = form.kind in ("int8", "int4") and not form.has_output_scales
    return is_integer and form.group % BLOCK == 0 and inputs % BLOCK == 0 and outputs % (2 * PANEL) == 0


def integer_rows(weight: PackedMatrix, kind: str) -> IntegerMatrix:
    """Return the rows of a weight of `quantised_linear` in the encoding of these ops."""
    zeros = None if weight.zeros is None else weight.zeros.mT
    if kind == "int8":
        codes = weight.codes ^ 0x80
    else:  # the low halves of a block's bytes are its first 16 codes
        low, high = rearrange(unpack_nibbles(weight.codes), "... (block half i) -> half ... (block i)", half=2, i=16)
        codes = low | high << 4
        zeros = None if zeros is None else zeros - 8
    return IntegerMatrix(codes.contiguous().view(torch.int32), weight.scales.mT, zeros)


def integer_panels(weight: PackedMatrix, kind: str) -> IntegerMatrix:
    """Return a weight of `quantised_linear` or `quantised_experts` as these ops read it."""

    def panels_of(rows: Tensor) -> Tensor:
        return rearrange(rows, "... (panel row) column -> ... panel column row", row=PANEL).contiguous()

    codes, scales, zeros = integer_rows(weight, kind)
    return IntegerMatrix(panels_of(codes), panels_of(scales), None if zeros is None else panels_of(zeros))


def round_inputs(x: Tensor) -> Tensor:
    """Return x [..., inputs] in float32, with each value rounded to an int8 code times its block's scale.

    The scale also keeps the sum of two neighbouring codes within 128. AVX2 adds their products with two bytes in 16
    bits, which would saturate otherwise.
    """
    pairs = rearrange(x.float(), "... (block pair side) -> ... block pair side", pair=BLOCK // 2, side=2)
    magnitudes = torch.cat([pairs, pairs.sum(-1, keepdim=True)], -1).abs()
    scales = (magnitudes.amax((-2, -1), keepdim=True) / _MAX_CODE).clamp(min=_MIN_SCALE)
    return ((pairs / scales).round() * scales).view(x.shape)


def _dequantise(codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, group: int) -> Tensor:
    """Return one matrix [outputs, inputs] in float32."""

    def rows_of(panels: Tensor) -> Tensor:
        return rearrange(panels, "panel column row -> (panel row) column").contiguous()

    values = rows_of(codes).view(torch.uint8)
    if bits == 4:
        values = rearrange([values & 15, values >> 4], "half row (block i) -> row (block half i)", i=16)
    inputs = values.shape[1]
    groups = torch.arange(inputs, device=codes.device) // (group or inputs)
    levels = values.float() - (1 << bits - 1)
    if zeros is not None:
        levels = levels - rows_of(zeros)[:, groups]
    return levels * rows_of(scales).float()[:, groups]


def _random_panels(make: Inputs, form: Form, *shape: int) -> IntegerMatrix:
    return integer_panels(random_weight(make, form, *shape), form.kind)


def _linear_sample(make: Inputs, form: Form, tokens: int, inputs: int, outputs: int, bias: bool = False) -> Sample:
    weight = _random_panels(make, form, outputs, inputs)
    args = (make.normal(tokens, inputs), *weight, make.normal(outputs) if bias else None, BITS[form.kind], form.group)
    return Sample(f"{tokens}x{inputs}x{outputs} {form}", args)


def _linear_samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _linear_sample(make, Form("int4", 32), 1, 2048, 6144)
        yield _linear_sample(make, Form("int4", 128, True), 256, 1024, 4096)
        yield _linear_sample(make, Form("int8"), 1, 2048, 6144)
        yield _linear_sample(make, Form("int8"), 256, 1024, 4096, bias=True)
    else:
        yield _linear_sample(make, Form("int4", 32), 1, 96, 64)
        yield _linear_sample(make, Form("int4", 64, True), 7, 160, 32, bias=True)
        yield _linear_sample(make, Form("int8"), 14, 64, 96, bias=True)
        yield _linear_sample(make, Form("int8", 32, True), 2, 64, 32)


def _expert_sample(
    make: Inputs, form: Form, tokens: int, top_k: int, shape: tuple[int, int, int], bias: bool, gate: Gate
) -> Sample:
    experts, outputs, inputs = shape
    x = make.normal(tokens, 1 if gate.name else top_k, inputs)
    weight = _random_panels(make, form, *shape)
    order, starts = group_by_expert(random_routing(make, tokens, experts, top_k), experts)
    bias_values = make.normal(experts, outputs) if bias else None
    args = (x, *weight, bias_values, BITS[form.kind], form.group, order, starts, *gate)
    return Sample(f"{tokens}x{inputs}x{outputs} {form} {top_k} of {experts}", args)


def _expert_samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _expert_sample(make, Form("int8"), 1, 8, (32, 1536, 2048), False, Gate("silu"))
        yield _expert_sample(make, Form("int4", 128, True), 256, 2, (8, 2048, 768), False, Gate())
    else:
        yield _expert_sample(make, Form("int8"), 1, 2, (4, 64, 32), False, Gate("silu"))
        yield _expert_sample(make, Form("int4", 32, True), 11, 3, (3, 32, 64), True, Gate())


def num_outputs(codes: Tensor) -> int:
    """Return the outputs of a weight, or of each of its experts."""
    return codes.shape[-3] * PANEL


def _form(zeros: Tensor | None, bits: int, group: int) -> Form:
    return Form(f"int{bits}", group, zeros is not None)


def _key(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, bits: int, group: int,
    *routing: Any,
) -> Key:  # fmt: skip
    words = [dtype_name(x.dtype), str(_form(zeros, bits, group)), f"{x.shape[-1]}->{num_outputs(codes)}"]
    if bias is not None:
        words.append("bias")
    if routing:
        order, _, gate, *_ = routing
        words += [f"{len(order) // len(x)} of {len(codes)}", gate]
    return Key.of(" ".join(words).strip(), len(x))


def _realize(
    make: Inputs, x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, bits: int,
    group: int, *routing: Any,
) -> Sample:  # fmt: skip
    form = _form(zeros, bits, group)
    if not routing:
        return _linear_sample(make, form, len(x), x.shape[-1], num_outputs(codes), bias is not None)
    order, _, *gate = routing
    shape = len(codes), num_outputs(codes), x.shape[-1]
    return _expert_sample(make, form, len(x), len(order) // len(x), shape, bias is not None, Gate(*gate))


def _linear_cost(x: Tensor, codes: Tensor, scales: Tensor, *rest: Any) -> Cost:
    written_bytes = len(x) * num_outputs(codes) * x.element_size()
    return Cost(x.nbytes + codes.nbytes + scales.nbytes + written_bytes, 2 * x.numel() * num_outputs(codes))


@op(samples=_linear_samples, cost=_linear_cost, key=_key, realize=_realize)
def integer_linear(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, bits: int, group: int
) -> Tensor:
    """Return `linear` of `round_inputs(x)` and a weight in panels."""
    weight = _dequantise(codes, scales, zeros, bits, group)
    return F.linear(round_inputs(x), weight, None if bias is None else bias.float()).to(x.dtype)


def _fake_experts(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, bits: int, group: int,
    order: Tensor, starts: Tensor, gate: str, *gate_settings: float,
) -> Tensor:  # fmt: skip
    width = num_outputs(codes) // 2 if gate else num_outputs(codes)
    return x.new_empty(x.shape[0], order.shape[0] // x.shape[0], width)


def _expert_cost(*args: Any) -> Cost:
    x, codes, scales, _, _, _, _, _, starts, *_ = args
    pair_counts = starts.diff()[:-1]
    read_bytes = int((pair_counts > 0).sum()) * (codes[0].nbytes + scales[0].nbytes)
    flops = 2 * int(pair_counts.sum()) * num_outputs(codes) * x.shape[-1]
    return Cost(x.nbytes + read_bytes + _fake_experts(*args).nbytes, flops)


@op(samples=_expert_samples, cost=_expert_cost, fake=_fake_experts, key=_key, realize=_realize)
def integer_experts(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, bits: int, group: int,
    order: Tensor, starts: Tensor, gate: str, limit: float, alpha: float,
) -> Tensor:  # fmt: skip
    """Return `expert_linear` of `round_inputs(x)` and weights in panels."""

    def weight_of(expert: int) -> Tensor:
        return _dequantise(codes[expert], scales[expert], None if zeros is None else zeros[expert], bits, group)

    out = _fake_experts(x, codes, scales, zeros, bias, bits, group, order, starts, gate).float()
    wide_bias = None if bias is None else bias.float()
    return expert_products(round_inputs(x), weight_of, wide_bias, order, starts, gate, limit, alpha, out).to(x.dtype)
