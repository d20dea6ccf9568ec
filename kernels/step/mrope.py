"""M-RoPE: three-axis positions from a table of media spans, and the rotary angles that they select."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, op

# The words of a span: its tokens' indices, its first token's position, the size of one frame, the positions from one
# frame to the next (a float32), and what the positions of the text after it are ahead of that text's indices.
START, STOP, POSITION, HEIGHT, WIDTH, TIME_STEP, DELTA = range(7)
SPAN_WORDS = 8
_WORDS = tl.constexpr(SPAN_WORDS)


def _span_samples(make: Inputs) -> Iterator[Sample]:
    size = 20 if make.full_size else 1
    for name, queries, keys in (("decode", [1, 1, 1], [4, 13, 900]), ("chunks", [7, 600, 9], [12, 600, 9])):
        query_lens, seq_lens = make.ints([*queries * size, 0]), make.ints([*keys * size, 0])
        spans = make.ints([[3, 9, 3, 2, 3, 0, -3, 0], [11, 551, 8, 3, 4, 0, -470, 0]]).repeat(len(seq_lens), 1, 1)
        spans[..., TIME_STEP] = torch.tensor(1.6).view(torch.int32)
        rows, starts = make.shuffled(len(seq_lens)), torch.cat([make.ints([0]), query_lens.cumsum(0).int()])
        counts, tokens = torch.empty_like(rows), int(starts[-1]) + 3
        counts[rows] = make.ints([2, 2, 0 if name == "chunks" else 2] * size + [1])
        outputs = make.below(9, 3, tokens + 5)[:, :tokens], make.below(9, tokens)
        yield Sample(name, (spans, counts, rows, starts, seq_lens, *outputs))


@op(
    samples=_span_samples,
    cost=lambda spans, counts, rows, query_starts, *_: Cost(16 * int(query_starts[-1]) + 16 * len(rows), 0),
    mutates=("positions", "ahead"),
    fake=lambda *_: None,
    key=lambda *_: Key("any", 1),
    realize=lambda make, *_: list(_span_samples(make))[1],
)
def span_positions(
    spans: Tensor, span_counts: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor,
    positions: Tensor, ahead: Tensor,
) -> None:  # fmt: skip
    """Correct positions [3, tokens] up to the end of each request's last span; beyond it, `lower` has them right.

    spans [table rows, most spans, 8] are in order, and span_counts [table rows] says how many each row has. A span
    is frames of height x width tokens, whose positions are its first token's plus their (time, row, column).
    ahead [tokens] gets the number of later tokens in the same span. Padding is left as it is.
    """
    num_tokens = int(query_starts[-1])
    owner = torch.repeat_interleave(query_starts.diff(), output_size=num_tokens)
    row = rows[owner]
    index = (seq_lens - query_starts[1:])[owner] + torch.arange(num_tokens, device=rows.device)
    counts = span_counts[row]
    most = int(counts.max()) if num_tokens else 0
    has_begun = (spans[row, :most, START] <= index[:, None]) & (
        torch.arange(most, device=rows.device) < counts[:, None]
    )
    latest = has_begun.sum(1) - 1
    span = spans[row, latest.clamp(min=0)].where(latest[:, None] >= 0, 0)
    inside, offset = index < span[:, STOP], index - span[:, START]
    height, width = span[:, HEIGHT].clamp(min=1), span[:, WIDTH].clamp(min=1)
    time = (offset // (height * width)).float() * span[:, TIME_STEP].contiguous().view(torch.float32)
    grid = span[:, POSITION] + torch.stack([time.long(), offset // width % height, offset % width])
    corrected = torch.where(inside, grid, index + span[:, DELTA])
    positions[:, :num_tokens] = corrected.where(inside | (latest < counts - 1), positions[:, :num_tokens])
    ahead[:num_tokens] = (span[:, STOP] - 1 - index).clamp(min=0)


@jit()
def _span_positions(
    spans: tl.tensor, span_counts: tl.tensor, rows: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor,
    positions: tl.tensor, ahead: tl.tensor, spans_stride: tl.tensor, positions_stride: tl.tensor,
    BISECTIONS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    start, stop = tl.load(query_starts + request), tl.load(query_starts + request + 1)
    row, seq_len = tl.load(rows + request), tl.load(seq_lens + request)
    count, own = tl.load(span_counts + row, mask=start < stop, other=0), spans + row * spans_stride
    end = tl.load(own + (count - 1) * _WORDS + 1, mask=count > 0, other=0)
    for base in range(start, stop, BLOCK):
        places = base + tl.arange(0, BLOCK)
        index = places + (seq_len - stop)
        live = (places < stop) & (index < end)
        # Each token finds the last span that begins at or before it. In decode no lane is live, and nothing is read.
        latest = tl.full([BLOCK], -1, tl.int32)
        for power in tl.static_range(BISECTIONS):
            probe = latest + (1 << (BISECTIONS - 1 - power))
            exists = live & (probe < count)
            latest = tl.where(exists & (tl.load(own + probe * _WORDS, mask=exists, other=0) <= index), probe, latest)
        span, found = own + latest * _WORDS, latest >= 0
        offset, left = index - tl.load(span, mask=found, other=0), tl.load(span + 1, mask=found, other=0) - index
        position = tl.load(span + 2, mask=found, other=0)
        height, width = tl.load(span + 3, mask=found, other=1), tl.load(span + 4, mask=found, other=1)
        time_step = tl.load(span + 5, mask=found, other=0).to(tl.float32, bitcast=True)
        time = ((offset // (height * width)).to(tl.float32) * time_step).to(tl.int32)
        text, target = index + tl.load(span + 6, mask=found, other=0), positions + places
        tl.store(target, tl.where(left > 0, position + time, text), mask=live)
        tl.store(target + positions_stride, tl.where(left > 0, position + offset // width % height, text), mask=live)
        tl.store(target + 2 * positions_stride, tl.where(left > 0, position + offset % width, text), mask=live)
        tl.store(ahead + places, tl.maximum(left - 1, 0), mask=places < stop)


@span_positions.implementation("triton", space=Space(BLOCK=(512, 256, 1024), num_warps=(4, 8)))
def _launch_spans(*args: Any) -> None:
    *tensors, config = args
    spans, _, rows, _, _, positions, _ = tensors
    strides = spans.stride(0), positions.stride(0)
    launch(_span_positions, (len(rows),), *tensors, *strides, BISECTIONS=spans.shape[1].bit_length(), **config)


def _angle_sample(make: Inputs, tokens: int, width: int) -> Sample:
    table, positions = make.normal(90, width, dtype=torch.float32), make.below(90, 3, tokens + 5)[:, :tokens]
    return Sample(f"{tokens}x{width}", (table, positions, make.below(3, width)))


def _angle_samples(make: Inputs) -> Iterator[Sample]:
    for tokens, width in [(1, 128), (2048, 128)] if make.full_size else [(1, 16), (70, 24)]:
        yield _angle_sample(make, tokens, width)


@op(
    samples=_angle_samples,
    cost=lambda table, positions, axes: Cost(positions.shape[1] * (2 * table[0].nbytes + 12), 0),
    key=lambda table, positions, axes: Key.of(str(table.shape[1]), positions.shape[1]),
    realize=lambda make, table, positions, axes: _angle_sample(make, positions.shape[1], table.shape[1]),
)
def mrope_angles(table: Tensor, positions: Tensor, axes: Tensor) -> Tensor:
    """[tokens, width] from table [positions, width]. Each column follows the axis of positions [3, tokens] that
    axes [width] names, which makes the sectioned and the interleaved layouts one kernel."""
    return table.gather(0, positions.index_select(0, axes).t().long())


@jit("num_tokens")
def _mrope_angles(
    table: tl.tensor, positions: tl.tensor, axes: tl.tensor, out: tl.tensor, num_tokens: tl.tensor,
    positions_stride: tl.tensor, WIDTH: tl.constexpr, BLOCK_W: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tokens, columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK_W)[None, :]
    mask, axis = (tokens < num_tokens) & (columns < WIDTH), tl.load(axes + columns, mask=columns < WIDTH, other=0)
    position = tl.load(positions + axis * positions_stride + tokens, mask=mask, other=0).to(tl.int64)
    tl.store(out + tokens * WIDTH + columns, tl.load(table + position * WIDTH + columns, mask=mask), mask=mask)


@mrope_angles.implementation("triton", space=Space(BLOCK=(8, 4, 16), num_warps=(4, 8)))
def _launch_angles(table: Tensor, positions: Tensor, axes: Tensor, config: Config) -> Tensor:
    tokens, width = positions.shape[1], table.shape[1]
    out = table.new_empty(tokens, width)
    launch(
        _mrope_angles, (cdiv(tokens, config["BLOCK"]),), table, positions, axes, out, tokens, positions.stride(0),
        WIDTH=width, BLOCK_W=next_power_of_2(width), **config,
    )  # fmt: skip
    return out
