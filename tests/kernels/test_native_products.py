"""The CPU's matrix products in both dtypes, at sizes that reach every tile, with each tested instruction set."""

import random

import pytest
import torch
from native_builds import TESTED_SETS, force_instructions

from tritium.kernels.catalog import ops
from tritium.kernels.linear import quantised
from tritium.kernels.linear.lora import add_lora, lora_sample
from tritium.kernels.linear.op import linear, linear_family, linear_sample
from tritium.kernels.linear.triton_kernels import wide_linear
from tritium.kernels.native import instruction_sets, library
from tritium.kernels.native.products import amx
from tritium.kernels.native.products.linear import pack_panels
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import INTERPRETER
from tritium.perf.check.ops import assert_matches, bound_call, on_poisoned_memory

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(bool(library.unsupported(CPU, torch.float32)), reason="no native kernels here")
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True, params=TESTED_SETS, ids=lambda instructions: instructions.name)
def instructions(request, monkeypatch):
    force_instructions(monkeypatch, request.param)


def run(op, sample, name="native"):
    return on_poisoned_memory(bound_call(Binding(op, op.implementations[name], INTERPRETER), sample))


def assert_rows_ignore_their_batch(op, sample, whole, counts):
    x, *rest = sample.args
    for count in counts:
        assert torch.equal(run(op, sample._replace(args=(x[3 : 3 + count], *rest))), whole[3 : 3 + count])


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [(torch.float32, stored) for stored in (torch.bfloat16, torch.float16, torch.float32)] + [(torch.bfloat16,) * 2],
    ids=str,
)
def test_products_keep_each_weight_exactly_and_each_row_whatever_its_batch(dtype, stored):
    make = Inputs(CPU, dtype, False, stored_dtype=stored)
    for inputs, outputs in (1, 1), (37, 300), (385, 20), (700, 67):
        sample = linear_sample(make, 420, inputs, outputs, bias=True)
        _, weight, _ = sample.args
        whole = run(linear, sample)
        assert_matches(linear, dtype, whole, sample, sample)
        assert_rows_ignore_their_batch(linear, sample, whole, range(1, 28))
        identity = torch.eye(inputs, dtype=dtype)
        assert torch.equal(run(linear, sample._replace(args=(identity, weight, None))), weight.T)
        assert torch.equal(pack_panels(weight).plain()[0], weight)
    assert pack_panels(weight[:64]).words.nbytes == 64 * 700 * stored.itemsize


def test_a_bfloat16_product_is_rounded_once_to_the_nearest():
    generator = torch.Generator().manual_seed(0)
    # float32 sums these integers exactly, and many of the sums lie halfway between two bfloat16.
    x, weight = (torch.randint(-9, 10, (rows, 801), generator=generator).bfloat16() for rows in (14, 70))
    bias = torch.arange(70).bfloat16()
    sample = linear_sample(Inputs(CPU, torch.bfloat16, False), 1, 1, 1, bias=False)._replace(args=(x, weight, bias))
    assert torch.equal(run(linear, sample), linear(x.double(), weight.double(), bias.double()).bfloat16())


@both_dtypes
def test_a_nan_stays_in_its_own_row(dtype):
    sample = linear_sample(Inputs(CPU, dtype, False), 5, 37, 40, bias=False)
    x, weight, _ = sample.args
    # A wider product leaves NaN in the memory into which the rows are copied.
    run(linear, sample._replace(args=(x.new_full((5, 64), torch.nan), weight.new_ones(400, 64), None)))
    x[2, 0] = torch.nan
    assert run(linear, sample).isnan().sum(1).tolist() == [0, 0, 40, 0, 0]


def test_a_long_sum_keeps_small_terms_that_follow_an_outlier():
    x = torch.ones(7, 8192)
    x[:, 0] = 2**24
    sample = linear_sample(Inputs(CPU, torch.float32, False), 7, 8192, 3, bias=False)
    lost = 2**24 + 8191 - run(linear, sample._replace(args=(x, torch.ones(3, 8192), None))).double()
    assert lost.abs().max() < 200


@pytest.mark.parametrize("form", [quantised.Form("int8"), quantised.Form("int4", 32, True)], ids=str)
def test_quantised_weights_give_a_bfloat16_row_the_same_bits_in_any_batch(form):
    op = ops["quantised_linear"]
    sample = quantised.op.linear_sample(Inputs(CPU, torch.bfloat16, False), form, 150, 1056, 50, bias=True)
    whole = run(op, sample)
    assert_matches(op, torch.bfloat16, whole, sample, sample)
    assert_rows_ignore_their_batch(op, sample, whole, [1, 5, 20])


def test_a_routers_logits_keep_float32s_precision_in_any_batch():
    sample = linear_sample(Inputs(CPU, torch.bfloat16, False), 53, 203, 37, bias=True)
    whole = run(wide_linear, sample)
    torch.testing.assert_close(whole, wide_linear(*sample.args))
    assert_rows_ignore_their_batch(wide_linear, sample, whole, [1, 2, 7, 25])


@both_dtypes
def test_adapters_at_any_size(dtype):
    for seed in range(25):
        rng = random.Random(seed)
        widths = [rng.choice([1, 15, 64, 200]) for _ in range(rng.randint(1, 3))]
        ranks = [[rng.choice([0, 1, 4, 7, 33]) for _ in widths] for _ in range(rng.randint(0, 3))] + [[2] * len(widths)]
        sizes = rng.choice([1, 2, 7, 30, 130]), rng.choice([3, 16, 50, 192]), widths, ranks, rng.choice([1, 3])
        sample, same = (lora_sample(Inputs(CPU, dtype, False, seed), *sizes) for _ in range(2))
        assert_matches(add_lora, dtype, run(add_lora, sample), sample, same)


def test_the_product_for_amx_unpacks_every_slice_exactly(monkeypatch):
    """Without AMX, torch multiplies the same tensors by other instructions."""
    monkeypatch.setattr(amx, "_SLICE_BYTES", 1 << 13)
    sample = linear_sample(Inputs(CPU, torch.bfloat16, False), 9, 101, 141, bias=True)
    _, weight, _ = sample.args
    assert_matches(linear, torch.bfloat16, run(linear, sample, "amx"), sample, sample)
    assert torch.equal(run(linear, sample._replace(args=(torch.eye(101).bfloat16(), weight, None)), "amx"), weight.T)


@pytest.mark.parametrize(("deterministic", "for_many_tokens"), [(False, "amx"), (True, "native")])
def test_amx_takes_many_tokens_from_the_same_copy_of_the_weight(monkeypatch, deterministic, for_many_tokens):
    monkeypatch.setattr(instruction_sets, "has_amx", lambda: True)
    x, weight, _ = linear_sample(Inputs(CPU, torch.bfloat16, False), 129, 16, 8, bias=False).args
    kernels = Kernels(CPU, torch.bfloat16, deterministic=deterministic)
    product, adopted = kernels.adopt(linear, weight, linear_family(weight, None))
    for rows, name in (x[:128], "native"), (x, for_many_tokens):
        torch.testing.assert_close(product(rows, adopted, None), linear(rows, weight, None))
        assert product.latest.name == name
    ((_, forms),) = product.packed.values()
    assert len({form.words.data_ptr() for form in forms.values()}) == 1 and not product.reads_plain
