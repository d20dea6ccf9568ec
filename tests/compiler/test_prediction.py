"""The time model: what it counts in a launch, and how its predictions respond to the things that slow a kernel."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tritium.compiler.prediction.analysis import CannotRun, analyse
from tritium.compiler.prediction.chip import FITTED, H100
from tritium.compiler.prediction.sass import read_listing
from tritium.compiler.prediction.timing import time_launch
from tritium.kernels.attention.op import attention, attention_sample
from tritium.kernels.runtime.launch import Launch, launch
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import TARGETS
from tritium.perf.explain.calls import predict_call, predict_work

SM_90 = TARGETS["sm_90"]
BLOCK = 1024


@triton.jit
def sum_rows(x, lengths, rows, out, stride, BLOCK: tl.constexpr):
    """Each program sums the start of one row. Its pointers advance with the loop, and a length of zero exits."""
    length = tl.load(lengths + tl.program_id(0))
    if length == 0:
        return
    pointers = x + tl.load(rows + tl.program_id(0)).to(tl.int64) * stride + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for base in range(0, length, BLOCK):
        total += tl.load(pointers, mask=base + tl.arange(0, BLOCK) < length, other=0.0)
        pointers += BLOCK
    tl.store(out + tl.program_id(0), tl.sum(total, 0))


def summing(lengths, rows=None):
    lengths = torch.as_tensor(lengths, dtype=torch.int32)
    rows = torch.arange(len(lengths)) if rows is None else torch.as_tensor(rows)
    x = torch.empty(len(lengths), 1 << 24, device="meta")
    out = torch.empty(len(lengths), device="meta")
    return Launch(sum_rows, (len(lengths),), (x, lengths, rows.int(), out, x.stride(0)), {"BLOCK": BLOCK})


def trips(part):
    return (part.passes * part.unrolled).tolist()


def test_trips_and_bytes_are_counted_for_each_program():
    lengths = [3 * BLOCK, 0, 500 * BLOCK + 8, BLOCK]
    facts = analyse(summing(lengths))
    assert trips(facts.inner_loop) == [3, 0, 501, 1]
    assert facts.inner_loop.l2_bytes.tolist() == [4 * length for length in lengths]
    assert facts.distinct_bytes == 4 * (sum(lengths) + 4 + 3 + 3)
    whole, early_exit, _ = facts.parts
    assert (trips(whole), trips(early_exit)) == ([1, 0, 1, 1], [0, 1, 0, 0])
    assert (facts.kind, facts.assumptions) == ("streaming", ())
    assert time_launch(pickle.loads(pickle.dumps(facts))) == time_launch(facts)


def test_bytes_that_programs_share_come_from_dram_once_unless_they_have_left_l2():
    row_bytes = 4 * 64 * BLOCK
    num_programs = 16_000
    for num_rows, times_read in [(8, 1), (4000, 4)]:
        facts = analyse(summing([64 * BLOCK] * num_programs, torch.arange(num_programs) % num_rows))
        assert facts.requested_bytes == pytest.approx(num_programs * row_bytes, rel=0.01)
        assert time_launch(facts).dram_bytes == pytest.approx(times_read * num_rows * row_bytes, rel=0.15)


def test_a_large_copy_nears_the_roofline_and_never_passes_it():
    facts = analyse(summing([256 * BLOCK] * 4224))
    timing = time_launch(facts)
    assert timing.bound == "memory"
    assert timing.roofline_us < timing.us < 1.15 * timing.roofline_us
    instant = replace(H100, **{name: 1e-9 for name in FITTED if name.endswith(("_clocks", "launch_us", "factor"))})
    assert time_launch(facts, replace(instant, port_bytes_per_clock=1e3)).us >= timing.roofline_us


@pytest.mark.parametrize(
    ("lengths", "bound"),
    [([BLOCK], "launch"), ([4096 * BLOCK] * 4, "too few programs"), ([4096 * BLOCK] + [16 * BLOCK] * 999, "imbalance")],
)
def test_the_bound_names_the_cause(lengths, bound):
    assert time_launch(analyse(summing(lengths))).bound == bound


def test_lengths_without_values_are_a_stated_guess():
    plain = summing([BLOCK] * 4)
    args = (plain.args[0], plain.args[1].to("meta"), *plain.args[2:])
    assumptions = analyse(replace(plain, args=args)).assumptions
    assert any("a loop whose length" in assumption for assumption in assumptions)


@triton.jit
def fill_lengths(lengths, length):
    tl.store(lengths + tl.arange(0, 4), length)


def test_a_launch_sees_the_integers_that_earlier_work_wrote_and_no_others():
    plain = summing([0] * 4)
    lengths = plain.args[1]

    def planned():
        launch(fill_lengths, (1,), lengths, 3 * BLOCK)
        lengths.mul_(2)
        launch(plain.kernel, plain.grid, *plain.args, **plain.constants)

    parts = predict_work(planned, SM_90)
    assert [part.facts.name for part in parts] == ["fill_lengths", "mul_", "sum_rows"]
    assert trips(parts[-1].facts.inner_loop) == [6] * 4

    def computed():
        lengths.copy_(torch.empty(4, 8).argmax(1))
        launch(plain.kernel, plain.grid, *plain.args, **plain.constants)

    assert predict_work(computed, SM_90)[-1].facts.assumptions


@triton.jit
def halve_while_warm(x, temperatures, counts, BLOCK: tl.constexpr):
    if tl.load(temperatures + tl.program_id(0)) > 0.5:
        count = tl.load(counts + tl.program_id(0))
        while count > 1:
            count //= 2
            tl.store(x + count * BLOCK + tl.arange(0, BLOCK), 0.0)


def test_while_loops_and_branches_on_settings_are_followed():
    args = (torch.empty(64 * BLOCK), torch.tensor([1.0, 0.0, 0.7]), torch.tensor([64, 64, 4], dtype=torch.int32))
    facts = analyse(Launch(halve_while_warm, (3,), args, {"BLOCK": BLOCK}))
    assert (facts.inner_loop.l2_bytes / (4 * BLOCK)).tolist() == [6, 0, 2]
    assert not facts.assumptions


@triton.jit
def product(x, weight, out, depth, BLOCK: tl.constexpr):
    x_tiles = tl.make_tensor_descriptor(x, [1000, depth], [depth, 1], [BLOCK, 64])
    weight_tiles = tl.make_tensor_descriptor(weight, [BLOCK, depth], [depth, 1], [BLOCK, 64])
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for base in range(0, depth, 64):
        total = tl.dot(x_tiles.load([tl.program_id(0) * BLOCK, base]), weight_tiles.load([0, base]).T, total)
    tl.store(out + tl.program_id(0), tl.sum(total))


def test_tensor_descriptors_and_their_pipeline_are_read():
    x = torch.empty(1000, 4096, dtype=torch.bfloat16, device="meta")
    args = (x, torch.empty_like(x), torch.empty(16), 4096)
    facts = analyse(Launch(product, (16,), args, {"BLOCK": 64, "num_stages": 4}))
    assert facts.kind == "matmul"
    assert facts.flops == 2 * 1024 * 64 * 4096
    assert facts.distinct_bytes == pytest.approx(2 * (1000 + 64) * 4096, rel=0.001)
    assert facts.inner_loop.code.round_trips < 0.4
    assert facts.inner_loop.code.flops * facts.num_warps * sum(facts.inner_loop.passes) == facts.flops
    with pytest.raises(CannotRun, match="bytes of shared memory"):
        analyse(Launch(product, (16,), args, {"BLOCK": 64, "num_stages": 4}), replace(SM_90, shared_bytes=1024))


def predict_attention(name, query_lens, seq_lens, config=None):
    make = Inputs(torch.device("cpu"), torch.bfloat16, full_size=True, shapes_only=True)
    sample = attention_sample(make, query_lens, seq_lens, (32, 8, 128, 16))
    return predict_call(attention, attention.implementations[name], sample, SM_90, config), attention.cost(*sample.args)


def test_an_uneven_decode_batch_is_slower_than_an_even_one_with_as_many_keys():
    unsplit = {"programs": 1, "BLOCK_M": 16, "BLOCK_N": 64, "num_warps": 4, "num_stages": 5}
    even, cost = predict_attention("triton", [1] * 64, [2032] * 64, unsplit)
    uneven, _ = predict_attention("triton", [1] * 64, [1024] * 63 + [65536], unsplit)
    for prediction in (even, uneven):
        assert prediction.longest.facts.distinct_bytes == pytest.approx(cost.bytes, rel=0.01)
    assert (even.kind, even.bound, uneven.bound) == ("attention", "memory", "imbalance")
    assert uneven.us > 2 * even.us


@pytest.mark.slow
@pytest.mark.parametrize("name", ["triton", "hopper"])
def test_the_loops_of_prefill_attention_are_paired_with_their_machine_code(name):
    prediction, cost = predict_attention(name, [4096], [4096])
    facts = prediction.longest.facts
    built_flops = sum(np.mean(part.passes) * part.num_warps * part.code.flops for part in facts.parts)
    assert built_flops * facts.num_programs == pytest.approx(facts.flops, rel=0.05)
    assert facts.flops == pytest.approx(cost.flops, rel=0.05)
    assert prediction.roofline_us < prediction.us < 3 * prediction.roofline_us


def listing(*instructions):
    """Return the text that nvdisasm prints for instructions that neither stall nor wait."""
    lines = [f"/*{16 * index:04x}*/ {text} ;\n /* 0x000fe20000000000 */" for index, text in enumerate(instructions)]
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("stride", "access", "clocks"),
    [
        (4, "STS [R1], R2", 1),
        (128, "STS [R1+0x40], R2", 32),
        (0, "LDS R2, [R1]", 1),
        (16, "LDS.128 R4, [R1+UR4]", 4),
        (128, "LDSM.16.M88.4 R4, [R1]", 32),
        (128, "STS [R9], R2", 1),  # an address that cannot be worked out
    ],
)
def test_conflicts_between_banks_lengthen_an_access(stride, access, clocks):
    text = listing("S2R R0, SR_TID.X", f"IMAD R1, R0, {stride:#x}, RZ", access, "EXIT")
    assert read_listing(text, 1).outside_loops.code.shared_bytes == 128 * clocks


@pytest.mark.parametrize(
    ("between", "offset", "round_trips"),
    [("NOP", "+0x78", 1), ("NOP", "+0x80", 2), ("IADD3 R2, R2, 0x400, RZ", "", 2)],
)
def test_a_cache_line_that_was_just_loaded_costs_no_second_round_trip(between, offset, round_trips):
    loads = "LDG.E.64 R4, desc[UR6][R2.64]", between, f"LDG.E.64 R4, desc[UR6][R2.64{offset}]"
    sets_and_awaits_scoreboard_0 = "0x001e220000000000"
    text = listing(*loads, "EXIT").replace("0x000fe20000000000", sets_and_awaits_scoreboard_0)
    assert read_listing(text, 1).outside_loops.code.round_trips == round_trips


@triton.jit
def sum_twice(x, indices, out, first_trips, second_trips, BLOCK: tl.constexpr):
    """Two loops that are nearly alike. The second skips its work on most trips."""
    total = tl.zeros([BLOCK], tl.float32)
    for trip in range(first_trips):
        total += tl.exp(tl.load(x + tl.load(indices + trip) + tl.arange(0, BLOCK)))
    for trip in range(second_trips):
        if trip < 3:
            total = tl.softmax(total + tl.load(x + trip * BLOCK + tl.arange(0, BLOCK)))
    tl.store(out + tl.arange(0, BLOCK), total)


def test_a_trip_that_skips_its_work_runs_only_the_rest_of_the_loop():
    args = (torch.empty(1 << 20), torch.zeros(8, dtype=torch.int32), torch.empty(4096), 7, 30)
    _, first, full, short = analyse(Launch(sum_twice, (1,), args, {"BLOCK": 4096})).parts
    assert (trips(first), trips(full), trips(short)) == ([7], [3], [27])
    assert "barrier" in full.code.instructions and "barrier" not in first.code.instructions
    assert full.code.round_trips > short.code.round_trips == 0


def test_spills_cost_time_and_more_of_it_once_they_overflow_l1():
    facts = analyse(summing([256 * BLOCK] * 132))
    loop = facts.inner_loop
    code = replace(loop.code, spill_load_bytes=1024, spill_store_bytes=1024, spill_round_trips=4)
    parts = tuple(replace(part, code=code) if part is loop else part for part in facts.parts)
    small, large = (time_launch(replace(facts, parts=parts, spilled_bytes=size)).us for size in (32, 4096))
    assert time_launch(facts).us < small < 0.8 * large
