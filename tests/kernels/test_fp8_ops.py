"""The kernels of an 8-bit cache, against the format's definition and against their references."""

import random
from dataclasses import replace

import pytest
import torch

from tritium import InputError
from tritium.compiler.ahead_of_time import build
from tritium.kernels.attention.fp8_cache import FP8, assert_same_fp8, to_fp8
from tritium.kernels.attention.op import Variant, attention, attention_sample
from tritium.kernels.catalog import ops
from tritium.kernels.layers.rotary import rotary_cache
from tritium.kernels.mla.op import Mask, latent_attention, latent_sample
from tritium.kernels.native import library
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.interpreter import interpret
from tritium.kernels.runtime.launch import divert
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import TARGETS, Target
from tritium.perf.check.ops import assert_matches, bound_call, launches

CPU = torch.device("cpu")
NAMES = ["torch", "triton", *["native"] * (not library.unsupported(CPU, torch.float32))]
PLACES = [*((name, "cpu") for name in NAMES), pytest.param("triton", "cuda", marks=pytest.mark.gpu)]
# The numbers of the codes 0 to 126: four bits of exponent with a bias of 7, and three of fraction.
SIZES = torch.tensor([(code % 8 + 8 * (code >= 8)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)])


def bound(op, name, device="cpu"):
    return Binding(op, op.implementations[name], Target.of(torch.device(device)))


@pytest.mark.parametrize(("name", "device"), PLACES)
def test_a_write_rounds_to_the_nearest_even_saturates_and_keeps_a_nan(name, device):
    ties, codes = (SIZES[1:] + SIZES[:-1]) / 2, torch.arange(127)
    cases = [
        (SIZES, codes),
        (ties, codes[1:] // 2 * 2),
        (ties.nextafter(SIZES[:-1]), codes[:-1]),
        (ties.nextafter(SIZES[1:]), codes[1:]),
        (torch.tensor([1e-40, 449, 464, 480, 1e5, 3e38, torch.inf, torch.nan]), torch.tensor([0, *[126] * 6, 127])),
    ]
    sizes, expected = (torch.cat(each)[:, None].expand(-1, 2) for each in zip(*cases, strict=True))
    qkv = torch.cat([sizes, sizes, -sizes], 1).to(device)
    caches = torch.zeros(2, len(qkv) + 1, 1, 1, 2, device=device).to(FP8)
    slots = torch.arange(len(qkv), dtype=torch.int32, device=device)
    bound(rotary_cache, name, device)(qkv, None, slots, *caches, None, None, 0.0, False, True)
    keys, values = caches.view(torch.uint8)[:, :-1].flatten(2).long().cpu()
    assert keys[:-1].equal(expected[:-1]) and values[:-1].equal(expected[:-1] + 128)
    assert caches[:, -2].float().isnan().all()


@pytest.mark.parametrize(("name", "device"), PLACES)
def test_attention_reads_every_code(name, device):
    """A query with one key gives its value."""
    values = torch.arange(256, dtype=torch.uint8, device=device).view(FP8).view(1, 1, 4, 64)
    layout = (torch.tensor(each, dtype=torch.int32, device=device) for each in ([[0]], [0], [0, 1], [1]))
    q = torch.ones(1, 4, 64, dtype=torch.float32 if device == "cpu" else torch.bfloat16, device=device)
    out = bound(attention, name, device)(q, torch.zeros_like(values), values, *layout, True, 1.0, *Variant()[:2],
                                         None, False, None, None, None, True)  # fmt: skip
    half = torch.cat([SIZES, torch.tensor([torch.nan])])
    torch.testing.assert_close(out.flatten().float().cpu(), torch.cat([half, -half]), atol=0, rtol=0, equal_nan=True)


def test_attention_reads_every_code_on_a_gpu_without_fp8_instructions():
    with divert(lambda launch: interpret(launch, capability=80)):
        test_attention_reads_every_code("triton", "cpu")


@pytest.mark.parametrize("seed", range(12))
def test_attention_for_any_layout_and_mask(seed):
    rng = random.Random(seed)
    query_lens = [rng.choice([1, rng.randint(2, 20)]) if seed % 3 else 1 for _ in range(rng.randint(1, 3))]
    window, cap = rng.choice([0, 0, 5, 33]), rng.choice([0.0, 2.0])
    sinks, two_way, ahead, bias = (rng.random() < 0.3 for _ in range(4))
    variant = Variant(window, cap, sinks, two_way and not window, ahead and not two_way, bias, fp8=True)
    if seed % 6 == 1:
        query_lens, variant = [7, 7], Variant(window, cap, sinks, tree=True, fp8=True)
    seq_lens = [length + rng.choice([0, 31, 33, 70]) for length in query_lens]
    shape = 2 * rng.choice([1, 3, 8]), 2, rng.choice([2, 24, 80]), rng.choice([1, 3, 16])
    sample = attention_sample(Inputs(CPU, torch.float32, False, seed), query_lens, seq_lens, shape, 1, variant, 32)
    for name in NAMES:
        assert_matches(attention, torch.float32, bound_call(bound(attention, name), sample)(), sample, sample)


def test_decoding_loads_one_byte_for_each_number():
    make, lengths = Inputs(CPU, torch.float16, False), [70, 33]
    sample = attention_sample(make, [1, 1], lengths, (4, 2, 16, 16), 1, Variant(fp8=True))
    loaded = interpret(launches(bound(attention, "triton"), sample)[0]).loaded
    assert loaded["k_cache"] == loaded["v_cache"] == sum(lengths) * 2 * 16
    sample = latent_sample(make, [1, 1], lengths, (4, 24, 16, 16), 1, Mask(fp8=True))
    assert interpret(launches(bound(latent_attention, "triton"), sample)[0]).loaded["cache"] == sum(lengths) * 24


@pytest.mark.parametrize("target", ["sm_90", pytest.param("sm_80", marks=pytest.mark.slow)])
def test_decoding_keeps_tensor_cores_and_16_byte_loads_and_converts_in_hardware_where_it_can(target):
    make = Inputs(CPU, torch.bfloat16, True, shapes_only=True)
    sample = attention_sample(make, [1], [4000], (32, 8, 128, 16), variant=Variant(fp8=True))
    binding = Binding(attention, attention.implementations["triton"], TARGETS[target])
    instructions = build(launches(binding, sample)[0], TARGETS[target]).instructions()
    assert {"HMMA.16816.F32", "LDSM.16.MT88.4", "LDGSTS.E.BYPASS.128"} <= instructions
    assert any("E4M3" in name for name in instructions) == (target == "sm_90")


def test_an_implementation_that_cannot_read_it_is_passed_over_or_refused(monkeypatch):
    kernels = Kernels(torch.device("cuda"), torch.bfloat16, target=TARGETS["sm_90"])
    assert set(kernels.bind(attention, needs=("fp8",)).candidates) == {"triton", "torch"}
    assert {"hopper", "tma", "shared_prefix"} < set(kernels.bind(attention).candidates)
    plugin = replace(rotary_cache.implementations["triton"], function=lambda *args: None)
    monkeypatch.setitem(ops["rotary_cache"].implementations, "triton", plugin)
    with pytest.raises(InputError, match="needs `fp8`, which triton does not take"):
        kernels.bind(rotary_cache, needs=("fp8",))


def test_the_check_of_a_cache_allows_a_tie_but_not_another_rounding():
    x = Inputs(CPU, torch.float32, False).normal(900)
    x[0] = 1.0625
    assert_same_fp8(to_fp8(x * (1 + 1e-6)), to_fp8(x), 2e-5, "cache")
    for wrong in (x.view(torch.int32) & -(1 << 20)).view(torch.float32), x.index_fill(0, torch.tensor(0), 1.25):
        with pytest.raises(AssertionError, match="cache"):
            assert_same_fp8(to_fp8(wrong), to_fp8(x), 2e-5, "cache")
