"""The CPU's integer products at sizes that reach every tile, and with values that could overflow 16-bit sums."""

import pytest
import torch
from native_builds import TESTED_SETS, force_instructions

from tritium.kernels.catalog import ops
from tritium.kernels.linear.integer import integer_panels
from tritium.kernels.linear.quantised import BITS, Form, dequantise, random_weight
from tritium.kernels.native import library
from tritium.kernels.runtime.registry import Inputs

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(bool(library.unsupported(CPU, torch.float32)), reason="no native kernels here")
FORMS = [Form("int8"), Form("int8", 64, True), Form("int4", 32), Form("int4", 0, True)]


@pytest.fixture(params=TESTED_SETS, ids=lambda instructions: instructions.name, autouse=True)
def instructions(request, monkeypatch):
    force_instructions(monkeypatch, request.param)


def multiply(x, weight, form, implementation="native"):
    function = ops["integer_linear"].implementations[implementation].function
    return function(x, *integer_panels(weight, form.kind), None, BITS[form.kind], form.group)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_row_has_the_same_bits_whatever_its_batch(form):
    make = Inputs(CPU, torch.float32, False)
    weight = random_weight(make, form, 352, 160)
    x = make.normal(230, 160)
    whole = multiply(x, weight, form)
    torch.testing.assert_close(whole, multiply(x, weight, form, "torch"), atol=2e-5, rtol=2e-5)
    for rows in range(1, 15):
        assert torch.equal(multiply(x[3 : 3 + rows], weight, form), whole[3 : 3 + rows])


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_the_largest_codes_do_not_overflow(form, byte):
    weight = random_weight(Inputs(CPU, torch.float32, False), form, 32, 64)
    weight.codes.fill_(byte)
    # In each of these the scale comes out as 1, and a half rounds to the even code.
    pairs = torch.tensor([[63.5, 63.5], [-63.5, -63.5], [127, 0], [127, -127], [-127, 127], [0, 0]])
    x = pairs.repeat(1, 32)
    expected = x.round().double() @ dequantise(*weight[:3], form.kind, form.group).double().T
    torch.testing.assert_close(multiply(x, weight, form).double(), expected, atol=2e-4, rtol=2e-5)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(value):
    make = Inputs(CPU, torch.float32, False)
    x = make.normal(3, 64)
    x[1, 37] = value
    is_finite = multiply(x, random_weight(make, FORMS[0], 32, 64), FORMS[0]).isfinite()
    assert is_finite.sum(1).tolist() == [32, 0, 32]
