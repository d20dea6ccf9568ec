"""Kernels with the faults that authors really make, declared as a plugin would, each beside its right twin.

Their samples are small and mild, as an author's are. A kernel's `BUG` says which fault it has, and "" is the twin.
"""

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor

import tritium
from tritium.perf.check.faults import Fault, Kind
from tritium.perf.check.ops import value_checks

FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def forget_planted_ops():
    before = set(tritium.ops)
    yield
    for name in set(tritium.ops) - before:
        del tritium.ops[name]


def declare(reference, samples, launcher, space=None, **traits):
    """Declare an op with one Triton implementation. `samples` gives each sample's arguments."""

    def named(make):
        return (tritium.Sample(f"sample {number}", args) for number, args in enumerate(samples(make)))

    op = tritium.op(samples=named, cost=lambda x, *_: tritium.Cost(x.nbytes, 0), **traits)(reference)
    op.implementation("planted", space=space)(launcher)
    return op


def assert_verdict(op, kind, detail=""):
    """With a kind, the first check that fails must name it. Without one, every check must pass."""
    checks = [check for check in value_checks(op, torch.device("cpu")) if check.run]
    if kind is None:
        assert all(check.run() for check in checks)
        return
    with pytest.raises(Fault) as caught:
        for check in checks:
            check.run()
    assert str(caught.value).startswith(f"{kind}: ")
    assert detail in str(caught.value)


def rows(make):
    return [(make.normal(1, 16),), (make.normal(3, 100),)]


def planted_mean_square(x: Tensor) -> Tensor:
    return x.float().square().mean(1).sqrt().to(x.dtype)


@triton.jit
def mean_square(x, out, width, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    start = row * width
    if BUG == "32-bit row":
        start = tl.program_id(0) * width
    if BUG == "late cast":
        start = (tl.program_id(0) * width).to(tl.int64)
    total = tl.zeros([BLOCK], x.dtype.element_ty if BUG == "narrow total" else tl.float32)
    for base in range(0, width, 512 if BUG == "fixed step" else BLOCK):
        columns = base + tl.arange(0, BLOCK)
        mask = (tl.arange(0, BLOCK) if BUG == "first block's mask" else columns) < width
        values = tl.load(x + start + columns, mask=mask, other=0.0)
        if BUG != "narrow square":
            values = values.to(tl.float32)
        squares = (values * values).to(tl.float32) / width
        if BUG == "overwritten total":
            total = squares
        else:
            total += squares.to(total.dtype)
    if BUG == "narrow tl.sum":
        total = total.to(x.dtype.element_ty)
    tl.store(out + row, tl.sqrt(tl.sum(total, 0).to(tl.float32)))


@pytest.mark.parametrize(
    ("bug", "kind", "detail"),
    [
        ("", None, ""),
        ("narrow total", Kind.ACCUMULATOR, "test_planted_faults.py"),
        ("narrow tl.sum", Kind.ACCUMULATOR, "test_planted_faults.py"),
        ("narrow square", Kind.LARGE_VALUES, "float16"),
        ("overwritten total", Kind.LATER_BLOCK, "grown"),
        ("first block's mask", Kind.LATER_BLOCK, "grown"),
        ("fixed step", Kind.CONFIGURATION, "not BLOCK=1024, on"),
        ("32-bit row", Kind.OFFSET, "`x`"),
        ("late cast", Kind.OFFSET, "`x`"),
    ],
)
def test_a_sum_over_a_row(bug, kind, detail):
    def launcher(x, config):
        out = x.new_empty(len(x))
        mean_square[(len(x),)](x, out, x.shape[1], BUG=bug, **config)
        return out

    space = tritium.Space(BLOCK=(512, 1024), num_warps=(4, 8))
    assert_verdict(declare(planted_mean_square, rows, launcher, space), kind, detail)


def test_samples_grow_past_a_block_size_that_is_in_no_space():
    def launcher(x):
        out = x.new_empty(len(x))
        mean_square[(len(x),)](x, out, x.shape[1], BLOCK=16384, BUG="narrow total")
        return out

    assert_verdict(declare(planted_mean_square, rows, launcher), Kind.ACCUMULATOR)


@triton.jit
def squares_of_block(row, base, width, BLOCK: tl.constexpr):
    columns = base + tl.arange(0, BLOCK)
    values = tl.load(row + columns, mask=columns < width, other=0.0).to(tl.float32)
    return values * values / width


@triton.jit
def mean_square_without_range(x, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, LOOP: tl.constexpr, BUG: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros([BLOCK], x.dtype.element_ty if BUG == "narrow total" else tl.float32)
    if LOOP == "while":
        base = 0
        while base < WIDTH:
            total += squares_of_block(x + row * WIDTH, base, WIDTH, BLOCK).to(total.dtype)
            base += BLOCK
    else:
        for base in tl.static_range(0, WIDTH, BLOCK):
            total += squares_of_block(x + row * WIDTH, base, WIDTH, BLOCK).to(total.dtype)
    tl.store(out + row, tl.sqrt(tl.sum(total.to(tl.float32), 0)))


@pytest.mark.parametrize("loop", ["while", "static_range"])
@pytest.mark.parametrize(("bug", "kind"), [("", None), ("narrow total", Kind.ACCUMULATOR)])
def test_a_sum_in_a_loop_that_is_not_a_range(loop, bug, kind):
    def launcher(x):
        out = x.new_empty(len(x))
        mean_square_without_range[(len(x),)](x, out, x.shape[1], BLOCK=512, LOOP=loop, BUG=bug)
        return out

    assert_verdict(declare(planted_mean_square, rows, launcher), kind)


@triton.jit
def mean_square_by_blocks(x, out, width, BLOCK: tl.constexpr, ACCESS: tl.constexpr, BUG: tl.constexpr):
    row = tl.program_id(0) if BUG == "32-bit row" else tl.program_id(0).to(tl.int64)
    if ACCESS == "descriptor":
        source = tl.make_tensor_descriptor(x + row * width, [width], [1], [BLOCK])
    else:
        source = tl.make_block_ptr(x + row * width, [width], [1], [0], [BLOCK], [0])
    total = tl.zeros([BLOCK], tl.float32)
    for base in range(0, width, BLOCK):
        if ACCESS == "descriptor":
            values = source.load([base]).to(tl.float32)
        else:
            values = tl.load(source, boundary_check=[0], padding_option="zero").to(tl.float32)
            source = tl.advance(source, [BLOCK])
        total += values * values / width
    tl.store(out + row, tl.sqrt(tl.sum(total, 0)))


@pytest.mark.parametrize("access", ["block pointer", "descriptor"])
@pytest.mark.parametrize(("bug", "kind", "detail"), [("", None, ""), ("32-bit row", Kind.OFFSET, "`x`")])
def test_a_row_that_is_read_without_a_tile_of_pointers(access, bug, kind, detail):
    def launcher(x):
        out = x.new_empty(len(x))
        mean_square_by_blocks[(len(x),)](x, out, x.shape[1], BLOCK=512, ACCESS=access, BUG=bug)
        return out

    def aligned_rows(make):
        return [(make.normal(1, 16),), (make.normal(3, 104),)]

    assert_verdict(declare(planted_mean_square, aligned_rows, launcher), kind, detail)


def planted_product(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight


@triton.jit
def product(
    x, weight, out, tokens, depth, width, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    BUG: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(1) * (BLOCK_M if BUG == "mixed blocks" else BLOCK_N) + tl.arange(0, BLOCK_N)[None, :]
    inner = tl.arange(0, BLOCK_K)
    left = x + row * depth + inner[None, :]
    right = weight + inner[:, None] * width + column
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for base in range(0, depth, BLOCK_K):
        a = tl.load(left, mask=(row < tokens) & (inner[None, :] < depth - base), other=0.0)
        b = tl.load(right, mask=(inner[:, None] < depth - base) & (column < width), other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
        if BUG == "rounded total":
            total = total.to(a.dtype).to(tl.float32)
        left += BLOCK_K
        right += BLOCK_K if BUG == "no stride" else BLOCK_K * width
    tl.store(out + row * width + column, total, mask=(row < tokens) & (column < width))


@pytest.mark.parametrize(
    ("bug", "kind"),
    [
        ("", None),
        ("rounded total", Kind.ACCUMULATOR),
        ("no stride", Kind.LATER_BLOCK),
        ("mixed blocks", Kind.CONFIGURATION),
    ],
)
def test_a_matrix_product(bug, kind):
    def launcher(x, weight, config):
        out = x.new_empty(len(x), weight.shape[1])
        grid = (triton.cdiv(len(x), config["BLOCK_M"]), triton.cdiv(out.shape[1], config["BLOCK_N"]))
        product[grid](x, weight, out, len(x), *weight.shape, BUG=bug, **config)
        return out

    def samples(make):
        return [(make.normal(3, 24), make.normal(24, 20))]

    space = tritium.Space(BLOCK_M=(64, 128), BLOCK_N=(64, 128), BLOCK_K=(64, 128), num_warps=(4, 8))
    assert_verdict(declare(planted_product, samples, launcher, space), kind)


@triton.jit
def product_on_a_flat_grid(x, weight, out, tokens, depth, width, BLOCK: tl.constexpr, BUG: tl.constexpr):
    tile = tl.program_id(0).to(tl.int64)
    row_tiles = tl.cdiv(tokens, BLOCK)
    column_tiles = tl.cdiv(width, BLOCK)
    row_tile = tile // column_tiles
    column_tile = tile % column_tiles
    if BUG == "two tile orders":  # they agree while either count is one
        column_tile = tile // row_tiles % column_tiles
    row = row_tile * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = column_tile * BLOCK + tl.arange(0, BLOCK)[None, :]
    is_narrow: tl.constexpr = BUG == "float16 total" and x.dtype.element_ty == tl.float16
    total = tl.zeros([BLOCK, BLOCK], tl.float16 if is_narrow else tl.float32)
    for base in range(0, depth, BLOCK):
        inner = base + tl.arange(0, BLOCK)
        a = tl.load(x + row * depth + inner[None, :], mask=(row < tokens) & (inner[None, :] < depth), other=0.0)
        b_mask = (inner[:, None] < depth) & (column < width)
        b = tl.load(weight + inner[:, None] * width + column, mask=b_mask, other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee", out_dtype=total.dtype)
    tl.store(out + row * width + column, total, mask=(row < tokens) & (column < width))


@pytest.mark.parametrize(
    ("bug", "kind", "detail"),
    [
        ("", None, ""),
        ("float16 total", Kind.ACCUMULATOR, "in float16"),
        ("two tile orders", Kind.LATER_BLOCK, "its size 3 grown"),
    ],
)
def test_a_matrix_product_on_a_flat_grid(bug, kind, detail):
    def launcher(x, weight):
        out = x.new_empty(len(x), weight.shape[1])
        tiles = triton.cdiv(len(x), 64) * triton.cdiv(out.shape[1], 64)
        product_on_a_flat_grid[(tiles,)](x, weight, out, len(x), *weight.shape, BLOCK=64, BUG=bug)
        return out

    def samples(make):
        return [(make.normal(3, 24), make.normal(24, 20))]

    assert_verdict(declare(planted_product, samples, launcher), kind, detail)


def planted_softmax(x: Tensor) -> Tensor:
    return x.float().softmax(1).to(x.dtype)


@triton.jit
def softmax(x, scratch, out, width, BLOCK: tl.constexpr, BUG: tl.constexpr):
    """The row is reversed into a scratch buffer and read back, which moves it between threads."""
    start = tl.program_id(0).to(tl.int64) * width
    own = scratch if BUG == "shared scratch" else scratch + start
    peak = float("-inf")
    mass = 0.0
    for base in range(0, width, BLOCK):
        columns = base + tl.arange(0, BLOCK)
        values = tl.load(x + start + columns, mask=columns < width, other=float("-inf")).to(tl.float32)
        tl.store(own + width - 1 - columns, values, mask=columns < width)
        new_peak = tl.maximum(peak, tl.max(values, 0))
        if BUG != "no rescaling":
            mass *= tl.exp(peak - new_peak)
        mass += tl.sum(tl.exp(values - new_peak), 0)
        peak = new_peak
    if BUG != "no barrier":
        tl.debug_barrier()
    for base in range(0, width, BLOCK):
        columns = base + tl.arange(0, BLOCK)
        values = tl.load(own + columns, mask=columns < width, other=0.0)
        tl.store(out + start + width - 1 - columns, tl.exp(values - peak) / mass, mask=columns < width)


@pytest.mark.parametrize(
    ("bug", "kind", "detail"),
    [
        ("", None, ""),
        ("no rescaling", Kind.LATER_BLOCK, ""),
        ("no barrier", Kind.BARRIER, "loads an address of `scratch`"),
        ("shared scratch", Kind.RACE, "writes an address of `scratch`"),
    ],
)
def test_a_softmax_through_scratch_memory(bug, kind, detail):
    def launcher(x):
        out = torch.empty_like(x)
        scratch = torch.empty_like(x, dtype=torch.float32)
        softmax[(len(x),)](x, scratch, out, x.shape[1], BLOCK=min(triton.next_power_of_2(x.shape[1]), 4096), BUG=bug)
        return out

    assert_verdict(declare(planted_softmax, rows, launcher), kind, detail)


def planted_column_sums(x: Tensor) -> Tensor:
    return x.float().sum(0)


@triton.jit
def column_sums(x, out, lock, width, BLOCK: tl.constexpr, BUG: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < width
    values = tl.load(x + tl.program_id(0).to(tl.int64) * width + columns, mask=mask).to(tl.float32)
    if BUG == "zeroed by the first program" and tl.program_id(0) == 0:
        tl.store(out + columns, 0.0, mask=mask)
    if BUG == "plain addition":
        tl.store(out + columns, tl.load(out + columns, mask=mask) + values, mask=mask)
    elif lock is None:
        tl.atomic_add(out + columns, values.to(out.dtype.element_ty), mask=mask, sem="relaxed")
    else:
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        tl.store(out + columns, tl.load(out + columns, mask=mask) + values, mask=mask)
        tl.debug_barrier()
        tl.atomic_xchg(lock, 0, sem="relaxed" if BUG == "no release" else "release")


@pytest.mark.parametrize(
    ("bug", "locks", "kind", "detail"),
    [
        ("", False, None, ""),
        ("", True, None, ""),
        ("plain addition", False, Kind.RACE, "program (1, 0, 0) reads an address of `out`"),
        ("zeroed by the first program", False, Kind.RACE, "atomically changes"),
        ("no release", True, Kind.RACE, "reads an address of `out`"),
        ("narrow atomics", False, Kind.ACCUMULATOR, ""),
    ],
)
def test_a_sum_across_programs(bug, locks, kind, detail):
    def launcher(x):
        out = x.new_zeros(x.shape[1], dtype=x.dtype if bug == "narrow atomics" else torch.float32)
        lock = x.new_zeros(1, dtype=torch.int32) if locks else None
        column_sums[len(x), triton.cdiv(x.shape[1], 512)](x, out, lock, x.shape[1], BLOCK=512, BUG=bug)
        return out.float()

    assert_verdict(declare(planted_column_sums, rows, launcher), kind, detail)


def planted_lookup(index: Tensor, table: Tensor) -> Tensor:
    return table.float()[index].abs()


@triton.jit
def lookup(index, table, out, width, BLOCK: tl.constexpr, BUG: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(index + token)
    if BUG != "32-bit index":
        row = row.to(tl.int64)
    values = tl.load(table + row * width + columns, mask=columns < width)
    if BUG == "every half is float16" and values.dtype.primitive_bitwidth == 16:
        values = values.to(tl.float16, bitcast=True)
    if BUG == "every byte is e5m2" and values.dtype.primitive_bitwidth == 8:
        values = values.to(tl.float8e5, bitcast=True)
    tl.store(out + token * width + columns, tl.abs(values.to(tl.float32)), mask=columns < width)


@pytest.mark.parametrize(
    ("bug", "kind"),
    [
        ("", None),
        ("every half is float16", Kind.BFLOAT16),
        ("every byte is e5m2", Kind.FP8),
        ("32-bit index", Kind.OFFSET),
    ],
)
def test_a_lookup_in_a_table(bug, kind):
    def launcher(index, table):
        out = table.new_empty(len(index), table.shape[1], dtype=torch.float32)
        lookup[len(index), triton.cdiv(table.shape[1], 512)](index, table, out, table.shape[1], BLOCK=512, BUG=bug)
        return out

    def samples(make):
        return [(make.below(10, 3), make.normal(10, 24)), (make.below(10, 2), make.normal(10, 24).to(FP8))]

    assert_verdict(declare(planted_lookup, samples, launcher), kind)


def test_a_fault_in_fp8_is_named_when_every_sample_has_fp8():
    def launcher(index, table):
        out = table.new_empty(len(index), table.shape[1], dtype=torch.float32)
        lookup[len(index), 1](index, table, out, table.shape[1], BLOCK=32, BUG="every byte is e5m2")
        return out

    def samples(make):
        return [(make.below(10, 2), make.normal(10, 24).to(FP8))]

    assert_verdict(declare(planted_lookup, samples, launcher), Kind.FP8)


def planted_prefix_sum(x: Tensor, lengths: Tensor) -> Tensor:
    return (x.float() * (torch.arange(x.shape[1]) < lengths[:, None])).sum(1)


@triton.jit
def prefix_sum(x, lengths, out, width, BLOCK: tl.constexpr, BUG: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths + row)
    total = 0.0
    for base in range(0, length, BLOCK):
        columns = base + tl.arange(0, BLOCK)
        source = x + row * width + (tl.arange(0, BLOCK) if BUG == "first block again" else columns)
        total += tl.sum(tl.load(source, mask=columns < length, other=0.0).to(tl.float32), 0)
    tl.store(out + row, total)


@pytest.mark.parametrize(
    ("bug", "lengths", "long_lengths", "kind"),
    [
        ("", [5, 16, 9], None, None),
        ("first block again", [5, 16, 9], None, Kind.LATER_BLOCK),
        # These could be places along either axis, so they cannot be grown.
        ("first block again", [1, 2, 1], None, Kind.UNCHECKED_LOOP),
        ("first block again", [1, 2, 1], [1, 600, 2], Kind.LATER_BLOCK),
        ("", [1, 2, 1], [1, 600, 2], None),
    ],
)
def test_a_loop_over_a_loaded_length(bug, lengths, long_lengths, kind):
    def launcher(x, lengths):
        out = x.new_empty(len(x), dtype=torch.float32)
        prefix_sum[(len(x),)](x, lengths, out, x.shape[1], BLOCK=512, BUG=bug)
        return out

    def samples(make):
        if make.long and long_lengths:
            return [(make.normal(3, 600), make.ints(long_lengths))]
        return [(make.normal(3, 16), make.ints(lengths))]

    assert_verdict(declare(planted_prefix_sum, samples, launcher), kind)


def planted_negate(x: Tensor) -> Tensor:
    return -x


@triton.jit
def negate(x, out, tokens, width, BLOCK: tl.constexpr, BUG: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    start = tl.program_id(0).to(tl.int64) * width
    for row in range(tl.program_id(0), tokens, tl.num_programs(0)):
        source = start if BUG == "first row again" else row.to(tl.int64) * width
        values = tl.load(x + source + columns, mask=columns < width)
        tl.store(out + row.to(tl.int64) * width + columns, -values, mask=columns < width)


@pytest.mark.parametrize(("bug", "kind"), [("", None), ("first row again", Kind.LATER_BLOCK)])
def test_a_persistent_kernel(bug, kind):
    def launcher(x):
        out = torch.empty_like(x)
        negate[(min(len(x), 396),)](x, out, *x.shape, BLOCK=triton.next_power_of_2(x.shape[1]), BUG=bug)
        return out

    assert_verdict(declare(planted_negate, rows, launcher), kind)


def planted_double(x: Tensor) -> Tensor:
    return x * 2


@triton.jit
def double(x, out, count, BLOCK: tl.constexpr, UNROLL: tl.constexpr, BUG: tl.constexpr):
    for part in tl.static_range(min(UNROLL, 2) if BUG == "two parts at most" else UNROLL):
        at = (tl.program_id(0).to(tl.int64) * UNROLL + part) * BLOCK + tl.arange(0, BLOCK)
        if BUG == "fill, then overwrite":
            tl.store(out + count - 1 - at, 0.0, mask=at < count)
        tl.store(out + at, tl.load(x + at, mask=at < count) * 2, mask=at < count)


@pytest.mark.parametrize(
    ("bug", "kind", "detail"),
    [
        ("", None, ""),
        ("two parts at most", Kind.CONFIGURATION, "not UNROLL=4, on"),
        ("fill, then overwrite", Kind.BARRIER, "overwrites"),
    ],
)
def test_an_unrolled_elementwise_kernel(bug, kind, detail):
    def launcher(x, config):
        out = torch.empty_like(x)
        double[(triton.cdiv(x.numel(), config["BLOCK"] * config["UNROLL"]),)](x, out, x.numel(), BUG=bug, **config)
        return out

    space = tritium.Space(BLOCK=(1024, 2048, 4096), UNROLL=(1, 2, 4), num_warps=(4, 8))
    assert_verdict(declare(planted_double, rows, launcher, space), kind, detail)
