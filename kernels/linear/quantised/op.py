"""The ops `quantised_linear` and `quantised_experts`. layout.py describes their weights; inputs are never quantised."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.linear.quantised.layout import Form, PackedMatrix, dequantise, random_weight
from tritium.kernels.moe.expert_linear import expert_products
from tritium.kernels.moe.grouping import group_by_expert, random_routing
from tritium.kernels.runtime.registry import Cost, Inputs, Key, Sample, dtype_name, op

_NVFP4 = Form("fp4", 16, has_output_scales=True)


class Gate(NamedTuple):
    """The last arguments of `expert_linear`."""

    name: str = ""
    limit: float = 0.0
    alpha: float = 0.0


class Call(NamedTuple):
    """The arguments of a call of either op, by name."""

    x: Tensor
    weight: PackedMatrix
    form: Form
    bias: Tensor | None
    order: Tensor | None = None
    starts: Tensor | None = None
    gate: Gate = Gate()

    @staticmethod
    def of(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, *rest: Any) -> "Call":
        kind, group, *rest_list = rest
        num_routing = 5 if codes.ndim == 3 else 0
        routing = rest_list[:num_routing]
        output_scales = next(iter(rest_list[num_routing:]), None)
        weight = PackedMatrix(codes, scales, zeros, output_scales)
        form = Form(kind, group, zeros is not None, output_scales is not None)
        if not routing:
            return Call(x, weight, form, bias)
        order, starts, *gate = routing
        return Call(x, weight, form, bias, order, starts, Gate(*gate))

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weight: [outputs, inputs] or [experts, outputs, inputs]."""
        return (*self.weight.codes.shape[:-1], self.x.shape[-1])

    @property
    def top_k(self) -> int:
        assert self.order is not None
        return self.order.shape[0] // self.x.shape[0]

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.weight if tensor is not None)

    @property
    def family(self) -> str:
        """The family of the call's tuning key."""
        *experts, outputs, inputs = self.shape
        words = [dtype_name(self.x.dtype), str(self.form), f"{inputs}->{outputs}"]
        if self.bias is not None:
            words.append("bias")
        if experts:
            words += [f"{self.top_k} of {experts[0]}", self.gate.name]
        return " ".join(words).strip()


def _key(*args: Any) -> Key:
    call = Call.of(*args)
    return Key.of(call.family, len(call.x))


def _with_scales_like(sample: Sample, call: Call) -> Sample:
    """Return the sample with its scales in the call's dtype, since another dtype is another build."""
    x, codes, scales, *rest = sample.args
    return sample._replace(args=(x, codes, scales.to(call.weight.scales.dtype), *rest))


def linear_sample(make: Inputs, form: Form, tokens: int, inputs: int, outputs: int, bias: bool = False) -> Sample:
    """Return a random call of `quantised_linear`."""
    codes, scales, zeros, output_scales = random_weight(make, form, outputs, inputs)
    bias_values = make.normal(outputs) if bias else None
    args = (make.normal(tokens, inputs), codes, scales, zeros, bias_values, form.kind, form.group, output_scales)
    return Sample(f"{tokens}x{inputs}x{outputs} {form}", args)


def _linear_samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield linear_sample(make, Form("int4", 128, True), 1, 4096, 6144)
        yield linear_sample(make, Form("fp8"), 1, 4096, 6144)
        yield linear_sample(make, Form("int8"), 48, 1024, 4096, bias=True)
        yield linear_sample(make, Form("fp8", 128), 256, 1024, 4096)
        yield linear_sample(make, Form("int4", 128, True), 256, 1024, 4096)
        yield linear_sample(make, _NVFP4, 16, 4096, 4096)
    else:
        yield linear_sample(make, Form("int4", 32, True), 1, 96, 27)
        yield linear_sample(make, Form("int4", 128, True), 2, 512, 24, bias=True)
        yield linear_sample(make, Form("int4", 12), 5, 40, 24, bias=True)
        yield linear_sample(make, Form("int8"), 2, 64, 21, bias=True)
        yield linear_sample(make, Form("int8", 16, True), 19, 32, 16)
        yield linear_sample(make, Form("fp8", 128), 3, 304, 10)
        yield linear_sample(make, Form("fp8"), 7, 44, 10)
        yield linear_sample(make, Form("fp4", 32), 9, 64, 16)
        yield linear_sample(make, _NVFP4, 3, 128, 20, bias=True)
        yield linear_sample(make, Form("plain"), 1, 48, 9)


def _linear_cost(*args: Any) -> Cost:
    call = Call.of(*args)
    x = call.x
    outputs, _ = call.shape
    return Cost(x.nbytes + call.weight_bytes + len(x) * outputs * x.element_size(), 2 * x.numel() * outputs)


def _realize_linear(make: Inputs, *args: Any) -> Sample:
    call = Call.of(*args)
    outputs, inputs = call.shape
    return _with_scales_like(linear_sample(make, call.form, len(call.x), inputs, outputs, call.bias is not None), call)


def _product(x: Tensor, weight: Tensor, output_scales: Tensor | None, bias: Tensor | None) -> Tensor:
    """Return `linear` with a weight in the dtype of x. Output scales apply to the sums, before they are rounded."""
    if output_scales is None:
        return F.linear(x, weight, bias)
    sums = F.linear(x.float(), weight.float()) * output_scales
    return (sums if bias is None else sums + bias).to(x.dtype)


@op(samples=_linear_samples, cost=_linear_cost, key=_key, realize=_realize_linear, optional=("output_scales",))
def quantised_linear(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, kind: str, group: int,
    output_scales: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Return `linear` with a quantised weight, whose values `(code - zero) * scale` are rounded to the dtype of x."""
    return _product(x, dequantise(codes, scales, zeros, kind, group).to(x.dtype), output_scales, bias)


def expert_sample(
    make: Inputs, form: Form, tokens: int, top_k: int, shape: tuple[int, ...], bias: bool, gate: Gate
) -> Sample:
    """Return a random call of `quantised_experts` on a weight of `shape`, [experts, outputs, inputs]."""
    experts, outputs, inputs = shape
    x = make.normal(tokens, 1 if gate.name else top_k, inputs)
    codes, scales, zeros, output_scales = random_weight(make, form, *shape)
    order, starts = group_by_expert(random_routing(make, tokens, experts, top_k), experts)
    bias_values = make.normal(experts, outputs) if bias else None
    args = (x, codes, scales, zeros, bias_values, form.kind, form.group, order, starts, *gate, output_scales)
    _, _, family = Call.of(*args).family.partition(" ")
    return Sample(f"{tokens}x{family}", args)


def _expert_samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield expert_sample(make, Form("fp8", 128), 1, 8, (32, 1536, 2048), False, Gate("silu"))
        yield expert_sample(make, Form("int4", 128, True), 1024, 2, (8, 2048, 768), False, Gate())
        yield expert_sample(make, Form("fp4", 32), 512, 4, (8, 1440, 2880), True, Gate("clamped", 7.0, 1.702))
    else:
        yield expert_sample(make, Form("fp8", 16), 1, 2, (4, 48, 32), False, Gate("silu"))
        yield expert_sample(make, Form("int4", 24, True), 21, 3, (3, 24, 72), True, Gate())
        yield expert_sample(make, Form("fp4", 32), 9, 2, (3, 76, 64), True, Gate("clamped", 1.0, 1.702))
        yield expert_sample(make, Form("int8"), 2, 1, (2, 32, 32), False, Gate("silu", 0.5))
        yield expert_sample(make, Form("int4", 128, True), 2, 2, (3, 32, 256), False, Gate("silu"))
        yield expert_sample(make, _NVFP4, 3, 2, (3, 48, 32), True, Gate("silu"))


def expert_outputs(x: Tensor, codes: Tensor, order: Tensor, gate: str) -> Tensor:
    """Return an empty result [tokens, k, width] of `quantised_experts`. A gate halves the weight's outputs."""
    width = codes.shape[1] // 2 if gate else codes.shape[1]
    return x.new_empty(x.shape[0], order.shape[0] // x.shape[0], width)


def _fake_experts(*args: Any) -> Tensor:
    call = Call.of(*args)
    assert call.order is not None
    return expert_outputs(call.x, call.weight.codes, call.order, call.gate.name)


def _expert_cost(*args: Any) -> Cost:
    call = Call.of(*args)
    assert call.starts is not None
    experts, outputs, inputs = call.shape
    pair_counts = call.starts.diff()[:-1]
    read_bytes = int((pair_counts > 0).sum()) * call.weight_bytes // experts
    return Cost(call.x.nbytes + read_bytes + _fake_experts(*args).nbytes, 2 * int(pair_counts.sum()) * outputs * inputs)


def _realize_experts(make: Inputs, *args: Any) -> Sample:
    call = Call.of(*args)
    sample = expert_sample(make, call.form, len(call.x), call.top_k, call.shape, call.bias is not None, call.gate)
    return _with_scales_like(sample, call)


@op(
    samples=_expert_samples,
    cost=_expert_cost,
    fake=_fake_experts,
    key=_key,
    realize=_realize_experts,
    optional=("output_scales",),
)
def quantised_experts(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, kind: str, group: int,
    order: Tensor, starts: Tensor, gate: str, limit: float, alpha: float, output_scales: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Return `expert_linear` with quantised weights, which are rounded as in `quantised_linear`."""

    def weight_of(expert: int) -> Tensor:
        expert_zeros = None if zeros is None else zeros[expert]
        weight = dequantise(codes[expert], scales[expert], expert_zeros, kind, group).to(x.dtype)
        return weight if output_scales is None else weight * output_scales[expert, :, None]

    out = expert_outputs(x, codes, order, gate)
    if output_scales is None:
        return expert_products(x, weight_of, bias, order, starts, gate, limit, alpha, out)
    # In float32, scaling the weights is as good as scaling the sums.
    wide_bias = None if bias is None else bias.float()
    return expert_products(x.float(), weight_of, wide_bias, order, starts, gate, limit, alpha, out.float()).to(x.dtype)
