"""The unpacking of 4-bit weights: every code in every place, and what it costs on a GPU."""

from dataclasses import replace

import pytest
import torch

from tritium.compiler.prediction.analysis import analyse
from tritium.kernels.catalog import ops
from tritium.kernels.linear.quantised import Form
from tritium.kernels.linear.quantised.op import linear_sample
from tritium.kernels.native import library
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import INTERPRETER, TARGETS
from tritium.models.weights.quantised_matrix import QuantisedMatrix
from tritium.perf.check.ops import launches

CPU = torch.device("cpu")
LINEAR = ops["quantised_linear"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # from the OCP's microscaling specification
VALUES = {"int4": torch.arange(16.0), "fp4": torch.cat([E2M1, -E2M1])}
HALF_TYPES = [torch.bfloat16, torch.float16]
FORMS = [Form("int4", 32), Form("int4", 64, has_zeros=True), Form("fp4", 32)]


def every_code(num_outputs, num_inputs):
    """Return codes in which each column has all 16 among any 16 rows, beside ever different neighbours."""
    generator = torch.Generator().manual_seed(0)
    orders = torch.rand(16, num_inputs, generator=generator).argsort(0)
    return orders.repeat(num_outputs // 16, 1).to(torch.uint8)


def weight_as_multiplied(matrix, implementation, dtype):
    """Return the weight that an implementation multiplies by, from its product with the identity."""
    codes, scales, zeros, _ = [None if tensor is None else tensor.contiguous() for tensor in matrix.pack()]
    identity = torch.eye(matrix.codes.shape[1], dtype=dtype)
    binding = Binding(LINEAR, LINEAR.implementations[implementation], INTERPRETER)
    return binding(identity, codes, scales, zeros, None, matrix.kind, matrix.group_size).t()


def exact_weight(matrix):
    values = VALUES[matrix.kind].double()[matrix.codes.long()]
    if matrix.kind == "int4":
        values -= 8 if matrix.zeros is None else matrix.zeros.repeat_interleave(matrix.group_size, 1)
    return values * matrix.scales.double().repeat_interleave(matrix.group_size, 1)


def random_matrix(form, scale_dtype, num_inputs=64):
    """Return a matrix with scales of both signs and, if the form has them, every zero point from 0 to 16."""
    num_outputs = 17 * 16
    shape = (num_outputs, num_inputs // form.group)
    scales = torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(scale_dtype)
    zeros = (torch.arange(num_outputs) // 16).to(torch.int8)[:, None].expand(shape) if form.has_zeros else None
    return QuantisedMatrix(form.kind, every_code(num_outputs, num_inputs), scales, zeros, form.group)


@pytest.mark.parametrize("scale_dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_every_code_in_every_place_gives_the_correctly_rounded_weight(form, dtype, scale_dtype):
    matrix = random_matrix(form, scale_dtype)
    assert torch.equal(weight_as_multiplied(matrix, "triton", dtype), exact_weight(matrix).to(dtype))


@pytest.mark.parametrize("implementation", ["triton", "native"])
@pytest.mark.parametrize("dtype", [*HALF_TYPES, torch.float32], ids=str)
def test_every_fp4_code_times_every_fp8_scale_is_exact(dtype, implementation):
    if implementation == "native" and (reason := library.unsupported(CPU, dtype)):
        pytest.skip(reason)
    scale_bits = torch.arange(256, dtype=torch.uint8)
    scale_bits[scale_bits & 127 == 127] = 0  # NaN
    scales = scale_bits.view(torch.float8_e4m3fn).view(128, 2)
    codes = every_code(16, 256).t().reshape(128, 32)
    matrix = QuantisedMatrix("fp4", codes, scales, None, 16)
    assert torch.equal(weight_as_multiplied(matrix, implementation, dtype).double(), exact_weight(matrix))


@pytest.mark.parametrize(("num_inputs", "group"), [(64, 32), (96, 8), (96, 12), (48, 16)])
@pytest.mark.parametrize("kind", VALUES)
def test_the_cpu_reads_every_code_whether_or_not_rows_are_interleaved(kind, num_inputs, group):
    if reason := library.unsupported(CPU, torch.float32):
        pytest.skip(reason)
    matrix = random_matrix(Form(kind, group, has_zeros=kind == "int4"), torch.bfloat16, num_inputs)
    assert torch.equal(weight_as_multiplied(matrix, "native", torch.float32).double(), exact_weight(matrix))


@pytest.mark.parametrize("division", [{"SPLITS": 4, "SLICES": 1}, {"SPLITS": 2, "SLICES": 4}], ids=str)
def test_divided_sums_equal_the_reference(division):
    make = Inputs(CPU, torch.float32, full_size=False)
    sample = linear_sample(make, Form("int4", 32, has_zeros=True, has_output_scales=True), 5, 768, 40, bias=True)
    config = {"BLOCK_M": 4, "BLOCK_N": 16, "BLOCK_K": 64, "num_warps": 4, "num_stages": 3, **division}
    binding = Binding(LINEAR, replace(LINEAR.implementations["triton"], default=lambda *_: config), INTERPRETER)
    assert [launch.name for launch in launches(binding, sample)] == ["_quantised_linear", "_add_splits"]
    torch.testing.assert_close(binding(*sample.args), LINEAR(*sample.args), atol=2e-5, rtol=2e-5)


@pytest.mark.slow
@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize("form", [*FORMS, Form("int4", 128, True), Form("fp4", 16, has_output_scales=True)], ids=str)
def test_an_h100_decodes_a_weight_in_four_instructions_and_prefetches_every_load(form):
    """A small change to the kernel, or to Triton, can send the decoded tile through shared memory."""
    target = TARGETS["sm_90"]
    sample = linear_sample(Inputs(CPU, torch.bfloat16, full_size=True, shapes_only=True), form, 1, 12288, 4096)
    (launch,) = launches(Binding(LINEAR, LINEAR.implementations["triton"], target), sample)
    loop = analyse(launch, target).inner_loop
    sizes = launch.constants
    weights = loop.unrolled * sizes["SLICES"] * sizes["BLOCK_N"] * sizes["BLOCK_K"] / (32 * sizes["num_warps"])
    arithmetic = sum(loop.code.instructions[kind] for kind in ("integer", "multiply", "float"))
    assert arithmetic / weights <= 4
    assert loop.code.instructions["barrier"] <= 2 * loop.unrolled
    assert loop.code.round_trips < 0.5 * loop.unrolled
