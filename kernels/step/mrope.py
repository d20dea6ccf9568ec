"""M-RoPE: positions with three axes (time, row, column), and the rotary angles that they select.

A *span* is the run of tokens that stands for one image or video. With `offset` counted from the span's first token:

    positions = first_position + [offset // (height * width) * time_step, offset // width % height, offset % width]

A text token has the same position on all three axes: its index plus the delta of the last span before it.
"""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, op

# The int32 fields of a span.
START = 0  # the index of its first token in the request
STOP = 1  # one past the index of its last token
POSITION = 2  # its first token's position
HEIGHT = 3  # of one frame, in tokens
WIDTH = 4
TIME_STEP = 5  # the positions from one frame to the next, as the bits of a float32
DELTA = 6  # position minus index, for the text after the span
SPAN_WORDS = 8

# A Triton kernel can only read globals that are constexpr.
_STOP = tl.constexpr(STOP)
_POSITION = tl.constexpr(POSITION)
_HEIGHT = tl.constexpr(HEIGHT)
_WIDTH = tl.constexpr(WIDTH)
_TIME_STEP = tl.constexpr(TIME_STEP)
_DELTA = tl.constexpr(DELTA)
_SPAN_WORDS = tl.constexpr(SPAN_WORDS)


def _span_sample(make: Inputs, name: str, query_lens: list[int], seq_lens: list[int], num_spans: list[int]) -> Sample:
    """Return a step of these requests, which have up to two spans each, and one padding request."""
    copies = 20 if make.full_size else 1
    num_requests = len(query_lens) * copies + 1
    two_spans = make.ints([[3, 9, 3, 2, 3, 0, -3, 0], [11, 551, 8, 3, 4, 0, -470, 0]])
    spans = two_spans.repeat(num_requests, 1, 1)
    spans[..., TIME_STEP] = torch.tensor(1.6).view(torch.int32)
    rows = make.shuffled(num_requests)
    span_counts = torch.empty_like(rows)
    span_counts[rows] = make.ints([*num_spans * copies, 1])
    query_starts = make.ints([0, *accumulate([*query_lens * copies, 0])])

    padded_tokens = int(query_starts[-1]) + 3
    positions = make.below(9, 3, padded_tokens + 5)[:, :padded_tokens]
    ahead = make.below(9, padded_tokens)
    return Sample(name, (spans, span_counts, rows, query_starts, make.ints([*seq_lens * copies, 0]), positions, ahead))


def _span_samples(make: Inputs) -> Iterator[Sample]:
    yield _span_sample(make, "decode", query_lens=[1, 1, 1], seq_lens=[4, 13, 900], num_spans=[2, 2, 2])
    yield _span_sample(make, "chunks", query_lens=[7, 600, 9], seq_lens=[12, 600, 9], num_spans=[2, 2, 0])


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
    """Overwrite positions [3, tokens] up to the end of each request's last span. `lower` gets the later ones right.

    spans [table rows, max spans, SPAN_WORDS] are in order, and span_counts [table rows] says how many each row has.
    ahead [tokens] gets the number of later tokens in the same span. Padding is left as it is.
    """
    num_tokens = int(query_starts[-1])
    token_requests = torch.repeat_interleave(query_starts.diff(), output_size=num_tokens)
    token_rows = rows[token_requests]
    index = (seq_lens - query_starts[1:])[token_requests] + torch.arange(num_tokens, device=rows.device)

    # Find the last span that starts at or before each token. A token before every span gets one of all zeros.
    num_spans = span_counts[token_rows]
    max_spans = int(num_spans.max()) if num_tokens else 0
    has_started = spans[token_rows, :max_spans, START] <= index[:, None]
    exists = torch.arange(max_spans, device=rows.device) < num_spans[:, None]
    span_index = (has_started & exists).sum(1) - 1
    span = spans[token_rows, span_index.clamp(min=0)].where(span_index[:, None] >= 0, 0)

    in_span = index < span[:, STOP]
    offset = index - span[:, START]
    height = span[:, HEIGHT].clamp(min=1)
    width = span[:, WIDTH].clamp(min=1)
    time = (offset // (height * width)).float() * span[:, TIME_STEP].contiguous().view(torch.float32)
    media_positions = span[:, POSITION] + torch.stack([time.long(), offset // width % height, offset % width])
    corrected = torch.where(in_span, media_positions, index + span[:, DELTA])
    needs_correction = in_span | (span_index < num_spans - 1)
    positions[:, :num_tokens] = corrected.where(needs_correction, positions[:, :num_tokens])
    ahead[:num_tokens] = (span[:, STOP] - 1 - index).clamp(min=0)


@jit()
def _span_positions(
    spans: tl.tensor, span_counts: tl.tensor, rows: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor,
    positions: tl.tensor, ahead: tl.tensor, spans_stride: tl.tensor, positions_stride: tl.tensor,
    BISECTIONS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program corrects the positions of one request's tokens, BLOCK at a time."""
    request = tl.program_id(0)
    start = tl.load(query_starts + request)
    stop = tl.load(query_starts + request + 1)
    row = tl.load(rows + request)
    seq_len = tl.load(seq_lens + request)
    num_spans = tl.load(span_counts + row, mask=start < stop, other=0)
    row_spans = spans + row * spans_stride
    last_span_stop = tl.load(row_spans + (num_spans - 1) * _SPAN_WORDS + _STOP, mask=num_spans > 0, other=0)
    for base in range(start, stop, BLOCK):
        step_tokens = base + tl.arange(0, BLOCK)
        index = step_tokens + (seq_len - stop)
        # In decode no token needs correction, so the masked loads below read nothing.
        needs_correction = (step_tokens < stop) & (index < last_span_stop)

        # Bisect for the last span that starts at or before each token.
        span_index = tl.full([BLOCK], -1, tl.int32)
        for power in tl.static_range(BISECTIONS):
            probe = span_index + (1 << (BISECTIONS - 1 - power))
            exists = needs_correction & (probe < num_spans)
            probe_start = tl.load(row_spans + probe * _SPAN_WORDS, mask=exists, other=0)
            span_index = tl.where(exists & (probe_start <= index), probe, span_index)

        span = row_spans + span_index * _SPAN_WORDS
        has_span = span_index >= 0
        offset = index - tl.load(span, mask=has_span, other=0)
        tokens_left = tl.load(span + _STOP, mask=has_span, other=0) - index
        first_position = tl.load(span + _POSITION, mask=has_span, other=0)
        height = tl.load(span + _HEIGHT, mask=has_span, other=1)
        width = tl.load(span + _WIDTH, mask=has_span, other=1)
        time_step = tl.load(span + _TIME_STEP, mask=has_span, other=0).to(tl.float32, bitcast=True)
        time = ((offset // (height * width)).to(tl.float32) * time_step).to(tl.int32)
        text_position = index + tl.load(span + _DELTA, mask=has_span, other=0)

        in_span = tokens_left > 0
        time_position = tl.where(in_span, first_position + time, text_position)
        row_position = tl.where(in_span, first_position + offset // width % height, text_position)
        column_position = tl.where(in_span, first_position + offset % width, text_position)
        target = positions + step_tokens
        tl.store(target, time_position, mask=needs_correction)
        tl.store(target + positions_stride, row_position, mask=needs_correction)
        tl.store(target + 2 * positions_stride, column_position, mask=needs_correction)
        tl.store(ahead + step_tokens, tl.maximum(tokens_left - 1, 0), mask=step_tokens < stop)


@span_positions.implementation("triton", space=Space(BLOCK=(512, 256, 1024), num_warps=(4, 8)))
def _launch_spans(
    spans: Tensor, span_counts: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor,
    positions: Tensor, ahead: Tensor, config: Config,
) -> None:  # fmt: skip
    """Launch a program for each request, with enough bisections for the most spans that a row can hold."""
    launch(
        _span_positions, (len(rows),), spans, span_counts, rows, query_starts, seq_lens, positions, ahead,
        spans.stride(0), positions.stride(0), BISECTIONS=spans.shape[1].bit_length(), **config,
    )  # fmt: skip


def _angle_sample(make: Inputs, tokens: int, width: int) -> Sample:
    table = make.normal(90, width, dtype=torch.float32)
    positions = make.below(90, 3, tokens + 5)[:, :tokens]
    return Sample(f"{tokens}x{width}", (table, positions, make.below(3, width)))


def _angle_samples(make: Inputs) -> Iterator[Sample]:
    shapes = [(1, 128), (2048, 128)] if make.full_size else [(1, 16), (70, 24)]
    for tokens, width in shapes:
        yield _angle_sample(make, tokens, width)


@op(
    samples=_angle_samples,
    cost=lambda table, positions, axes: Cost(positions.shape[1] * (2 * table[0].nbytes + 12), 0),
    key=lambda table, positions, axes: Key.of(str(table.shape[1]), positions.shape[1]),
    realize=lambda make, table, positions, axes: _angle_sample(make, positions.shape[1], table.shape[1]),
)
def mrope_angles(table: Tensor, positions: Tensor, axes: Tensor) -> Tensor:
    """Return each token's cosines and sines [tokens, width], looked up in table [positions, width].

    axes [width] says which axis of positions [3, tokens] each column follows, so one kernel serves both the sectioned
    and the interleaved layout.
    """
    column_positions = positions.index_select(0, axes).t()
    return table.gather(0, column_positions.long())


@jit("num_tokens")
def _mrope_angles(
    table: tl.tensor, positions: tl.tensor, axes: tl.tensor, out: tl.tensor, num_tokens: tl.tensor,
    positions_stride: tl.tensor, WIDTH: tl.constexpr, BLOCK_W: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program looks up every column for BLOCK tokens."""
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.arange(0, BLOCK_W)[None, :]
    mask = (tokens < num_tokens) & (columns < WIDTH)
    axis = tl.load(axes + columns, mask=columns < WIDTH, other=0)
    position = tl.load(positions + axis * positions_stride + tokens, mask=mask, other=0).to(tl.int64)
    values = tl.load(table + position * WIDTH + columns, mask=mask)
    tl.store(out + tokens * WIDTH + columns, values, mask=mask)


@mrope_angles.implementation("triton", space=Space(BLOCK=(8, 4, 16), num_warps=(4, 8)))
def _launch_angles(table: Tensor, positions: Tensor, axes: Tensor, config: Config) -> Tensor:
    tokens = positions.shape[1]
    width = table.shape[1]
    out = table.new_empty(tokens, width)
    grid = (cdiv(tokens, config["BLOCK"]),)
    launch(
        _mrope_angles, grid, table, positions, axes, out, tokens, positions.stride(0),
        WIDTH=width, BLOCK_W=next_power_of_2(width), **config,
    )  # fmt: skip
    return out
