"""Hyper-connections: a block reads a weighted sum of several residual streams, and writes back into a mix of them.

Between one block and the next, for one token with streams [count, hidden] and the block's output x [hidden]:

    streams = gains[:, None] * x + mix.T @ streams                 # the first block writes
    gates, gains, mix = project(rms_norm(streams.flatten()))       # the second block's coefficients
    x = rms_norm(gates @ streams)                                  # the second block reads

In Triton that is two launches. `_write_streams` writes, and multiplies what it has written by the projection's weight
while it is still in registers. In `_gate_streams`, some programs sum and normalise the streams while others run the
Sinkhorn iterations for `mix`, which hides their latency.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.layers.norm import normalised
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Op, Sample, Space, op, shape_key
from tritium.kernels.runtime.target import Target

_TILE_DEPTH = 128  # the inner size of one tile of the projection, over all streams
_SINKHORN_TOKENS = 8  # the tokens whose mix matrices one program normalises


def _sample(make: Inputs, tokens: int, count: int, hidden: int, mixes: bool) -> Sample:
    """Return a call of `mix_streams` if `mixes`, and otherwise of `collapse_streams`."""

    def normal_float32(*shape: int) -> Tensor:
        return make.normal(*shape, dtype=torch.float32)

    num_outputs = count * (count + 2) if mixes else count
    width = count * hidden
    streams = make.normal(tokens, count, hidden)
    x = make.normal(tokens, hidden)
    gains = normal_float32(tokens, count).sigmoid()
    weight = normal_float32(num_outputs, width) * width**-0.5
    bias = normal_float32(num_outputs)
    scale = normal_float32(3 if mixes else 1) / 2
    iterations = 20 if make.full_size else 3
    norm_and_iterations = (make.normal(hidden), iterations) if mixes else ()
    mix = normal_float32(tokens, count, count).softmax(1)
    args = (streams, x, gains, mix, weight, bias, scale, 1e-6, 1e-6, *norm_and_iterations)
    return Sample(f"{tokens}x{count}x{hidden}", args)


def _streams_op(mixes: bool, full_shapes: list[tuple[int, int, int]]) -> Callable[[Callable[..., Any]], Op]:
    """Return the `@op` for `mix_streams` or `collapse_streams`. A shape is (tokens, count, hidden)."""

    def cost(streams: Tensor, x: Tensor, gains: Tensor, mix: Tensor, weight: Tensor, *_: Any) -> Cost:
        stream_bytes = 2 * streams.nbytes if mixes else streams.nbytes
        flops = 2 * streams.numel() * (len(weight) + streams.shape[1] + 3)
        return Cost(stream_bytes + 2 * x.nbytes + weight.nbytes, flops)

    def samples(make: Inputs) -> Iterator[Sample]:
        small_shapes = [(35, 3, 40)] if make.long else [(1, 4, 96), (9, 3, 40)]
        shapes = full_shapes if make.full_size else small_shapes
        for shape in shapes:
            yield _sample(make, *shape, mixes)

    return op(
        samples=samples,
        cost=cost,
        key=lambda streams, *_: shape_key(streams),
        realize=lambda make, streams, *_: _sample(make, len(streams), streams.shape[1], streams.shape[2], mixes),
    )


def written(streams: Tensor, x: Tensor, gains: Tensor, mix: Tensor) -> Tensor:
    """Return the streams [tokens, count, hidden] after a block has written its output x [tokens, hidden] to them.

    New stream j is gains[j] * x, plus mix[i, j] times old stream i for each i. gains [tokens, count] and
    mix [tokens, count, count] are float32.
    """
    return torch.baddbmm(gains[:, :, None] * x[:, None], mix.mT, streams.float()).to(streams.dtype)


def _project(streams: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return [tokens, outputs]: each token's float32 streams, joined and at unit root mean square, times `weight`."""
    joined = streams.flatten(1)
    return F.linear(joined, weight) * (joined * joined).mean(1, keepdim=True).add_(eps).rsqrt_()


@_streams_op(mixes=False, full_shapes=[(64, 4, 4096)])
def collapse_streams(
    streams: Tensor, x: Tensor, gains: Tensor, mix: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, eps: float,
    floor: float,
) -> Tensor:  # fmt: skip
    """Write the last block's output to the streams, and return their gated sum [tokens, hidden].

    The first four arguments are those of `written`. weight [count, count * hidden], scale [1] and bias [count] give the
    gates' logits, and are float32. A gate is a sigmoid plus `floor`.
    """
    float_streams = written(streams, x, gains, mix).float()
    gates = (_project(float_streams, weight, eps) * scale + bias).sigmoid_().add_(floor)
    return torch.bmm(gates[:, None], float_streams)[:, 0].to(x.dtype)


@_streams_op(mixes=True, full_shapes=[(1, 4, 4096), (1024, 4, 7168)])
def mix_streams(
    streams: Tensor, x: Tensor, gains: Tensor, mix: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, eps: float,
    floor: float, norm: Tensor, iterations: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Write a block's output to the streams. Return the next block's gains and mix, the streams, and its input.

    The input is `collapse_streams` followed by an RMSNorm with the weight `norm`. `weight` and `bias` have `count` rows
    for the gates, as many for the gains, and count * count for the mix; scale [3] has a factor for each of these parts.
    """
    count = streams.shape[1]
    streams = written(streams, x, gains, mix)
    float_streams = streams.float()
    part_sizes = [count, count, count**2]
    gate_part, gain_part, mix_part = _project(float_streams, weight, eps).split(part_sizes, 1)
    gate_bias, gain_bias, mix_bias = bias.split(part_sizes)
    gates = torch.addcmul(gate_bias, gate_part, scale[0]).sigmoid_().add_(floor)
    next_gains = torch.addcmul(gain_bias, gain_part, scale[1]).sigmoid() * 2
    next_mix = torch.addcmul(mix_bias, mix_part, scale[2]).unflatten(1, (count, count)).softmax(2) + floor

    # Sinkhorn: scale the columns to sum to 1, `iterations` times, and the rows in between.
    for step in range(2 * iterations - 1):
        summed_axis = 1 + step % 2
        next_mix = next_mix / next_mix.sum(summed_axis, keepdim=True).add_(floor)

    gated_sum = torch.bmm(gates[:, None], float_streams)[:, 0].to(x.dtype)
    return next_gains, next_mix, streams, normalised(gated_sum, norm.float(), eps)


@jit("num_tokens")
def _write_streams(
    streams: tl.tensor, x: tl.tensor, gains: tl.tensor, mix: tl.tensor, weight: tl.tensor, out: tl.tensor,
    partials: tl.tensor, num_tokens: tl.tensor,
    COUNT: tl.constexpr, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr, SPAN: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_O: tl.constexpr,
) -> None:  # fmt: skip
    """One program writes one split, SPAN columns wide, of the new streams of BLOCK_T tokens.

    It stores the split's share of the projection in partials [tokens, splits, BLOCK_O]: OUTPUTS products, and after
    them the sum of squares.
    """
    token_rows = (tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
    # The streams' tiles are [token, stream, column].
    tokens = token_rows[:, :, None]
    stream_ids = tl.arange(0, BLOCK_C)[None, :, None]
    stream_mask = (tokens < num_tokens) & (stream_ids < COUNT)
    # The weight's tiles are [(stream, column), output].
    inputs = tl.arange(0, BLOCK_C * BLOCK_H)[:, None]
    outputs = tl.arange(0, BLOCK_O)[None, :]

    products = tl.zeros([BLOCK_T, BLOCK_O], tl.float32)
    sum_squares = tl.zeros([BLOCK_T], tl.float32)
    for base in range(0, SPAN, BLOCK_H):
        first_column = tl.program_id(1) * SPAN + base
        columns = first_column + tl.arange(0, BLOCK_H)[None, None, :]
        column_mask = (tokens < num_tokens) & (columns < HIDDEN)
        block_output = tl.load(x + tokens * HIDDEN + columns, mask=column_mask, other=0.0).to(tl.float32)
        new_streams = tl.load(gains + tokens * COUNT + stream_ids, mask=stream_mask, other=0.0) * block_output
        for i in tl.static_range(COUNT):
            old_row = tokens * COUNT + i
            old_stream = tl.load(streams + old_row * HIDDEN + columns, mask=column_mask, other=0.0).to(tl.float32)
            new_streams += tl.load(mix + old_row * COUNT + stream_ids, mask=stream_mask, other=0.0) * old_stream
        rounded = new_streams.to(out.dtype.element_ty)
        tl.store(out + (tokens * COUNT + stream_ids) * HIDDEN + columns, rounded, mask=stream_mask & column_mask)

        joined = tl.reshape(rounded, [BLOCK_T, BLOCK_C * BLOCK_H]).to(tl.float32)
        input_streams = inputs // BLOCK_H
        input_columns = inputs % BLOCK_H
        weight_mask = (outputs < OUTPUTS) & (input_streams < COUNT) & (first_column + input_columns < HIDDEN)
        weight_offsets = (outputs * COUNT + input_streams) * HIDDEN + first_column + input_columns
        weight_tile = tl.load(weight + weight_offsets, mask=weight_mask, other=0.0)
        products = tl.dot(joined, weight_tile, products, input_precision=PRECISION)
        sum_squares += tl.sum(joined * joined, 1)

    results = tl.where(outputs == OUTPUTS, sum_squares[:, None], products)
    partial_rows = token_rows * tl.num_programs(1) + tl.program_id(1)
    tl.store(partials + partial_rows * BLOCK_O + outputs, results, mask=token_rows < num_tokens)


@jit()
def _sum_splits(
    partials: tl.tensor, tokens: tl.tensor, outputs: tl.tensor, mask: tl.tensor,
    SPLITS: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_O: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the sum over all splits of partials[tokens, :, outputs], as a tile [token, output]."""
    splits = tl.arange(0, BLOCK_S)[None, None, :]
    offsets = (tokens[:, :, None] * SPLITS + splits) * BLOCK_O + outputs[:, :, None]
    return tl.sum(tl.load(partials + offsets, mask=mask[:, :, None] & (splits < SPLITS), other=0.0), 2)


@jit("num_tokens", "sinkhorn_programs")
def _gate_streams(
    streams: tl.tensor, partials: tl.tensor, bias: tl.tensor, scale: tl.tensor, norm: tl.tensor, gains: tl.tensor,
    mix: tl.tensor, out: tl.tensor, num_tokens: tl.tensor, sinkhorn_programs: tl.tensor, eps: tl.tensor,
    floor: tl.tensor,
    COUNT: tl.constexpr, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr, ITERATIONS: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_S: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_T: tl.constexpr,
    SINKHORN_TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    """The first `sinkhorn_programs` store the next gains and mix. Each other one stores BLOCK_T tokens' gated sums."""
    if tl.program_id(0) < sinkhorn_programs:
        if mix is not None:
            _store_gains_and_mix(
                partials, bias, scale, gains, mix, num_tokens, eps, floor,
                COUNT, HIDDEN, OUTPUTS, ITERATIONS, SPLITS, BLOCK_S, BLOCK_O, BLOCK_C, SINKHORN_TOKENS,
            )  # fmt: skip
    else:
        tokens = ((tl.program_id(0) - sinkhorn_programs) * BLOCK_T + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
        stream_ids = tl.arange(0, BLOCK_C)[None, :]
        columns = tl.arange(0, BLOCK_H)[None, :]
        is_token = tokens < num_tokens
        is_stream = stream_ids < COUNT
        mask = is_token & (columns < HIDDEN)

        squares_output = tl.full([1, 1], OUTPUTS, tl.int32)
        sum_squares = _sum_splits(partials, tokens, squares_output, is_token, SPLITS, BLOCK_S, BLOCK_O)
        logits = _sum_splits(partials, tokens, stream_ids, is_token & is_stream, SPLITS, BLOCK_S, BLOCK_O)
        logits *= tl.rsqrt(sum_squares / (COUNT * HIDDEN) + eps) * tl.load(scale)
        gates = tl.sigmoid(logits + tl.load(bias + stream_ids, mask=is_stream, other=0.0)) + floor

        total = tl.zeros([BLOCK_T, BLOCK_H], tl.float32)
        for i in tl.static_range(COUNT):
            stream = tl.load(streams + (tokens * COUNT + i) * HIDDEN + columns, mask=mask, other=0.0)
            gate = tl.sum(tl.where(stream_ids == i, gates, 0.0), 1)[:, None]  # gates[:, i]
            total += gate * stream.to(tl.float32)
        if norm is not None:
            total = total.to(out.dtype.element_ty).to(tl.float32)  # rounded as in the reference
            total *= tl.rsqrt(tl.sum(total * total, 1) / HIDDEN + eps)[:, None]
            total *= tl.load(norm + columns, mask=columns < HIDDEN).to(tl.float32)
        tl.store(out + tokens * HIDDEN + columns, total.to(out.dtype.element_ty), mask=mask)


@jit()
def _store_gains_and_mix(
    partials: tl.tensor, bias: tl.tensor, scale: tl.tensor, gains: tl.tensor, mix: tl.tensor, num_tokens: tl.tensor,
    eps: tl.tensor, floor: tl.tensor,
    COUNT: tl.constexpr, HIDDEN: tl.constexpr, OUTPUTS: tl.constexpr, ITERATIONS: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_S: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_T: tl.constexpr,
) -> None:  # fmt: skip
    """Store the next block's gains and mix for this program's BLOCK_T tokens."""
    tokens = (tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
    stream_ids = tl.arange(0, BLOCK_C)[None, :]
    is_token = tokens < num_tokens
    is_stream = stream_ids < COUNT
    squares_output = tl.full([1, 1], OUTPUTS, tl.int32)
    sum_squares = _sum_splits(partials, tokens, squares_output, is_token, SPLITS, BLOCK_S, BLOCK_O)
    inverse_rms = tl.rsqrt(sum_squares / (COUNT * HIDDEN) + eps)

    # The gains are the projection's second COUNT outputs.
    gain_mask = is_token & is_stream
    gain_logits = _sum_splits(partials, tokens, COUNT + stream_ids, gain_mask, SPLITS, BLOCK_S, BLOCK_O) * inverse_rms
    gain_logits = gain_logits * tl.load(scale + 1) + tl.load(bias + COUNT + stream_ids, mask=is_stream, other=0.0)
    tl.store(gains + tokens * COUNT + stream_ids, 2 * tl.sigmoid(gain_logits), mask=gain_mask)

    # The mix is the rest. Its matrix is padded to [BLOCK_C, BLOCK_C], and is flat while it is loaded and stored.
    cells = tl.arange(0, BLOCK_C * BLOCK_C)[None, :]
    cell_rows = cells // BLOCK_C
    cell_columns = cells % BLOCK_C
    cell_offsets = cell_rows * COUNT + cell_columns
    is_cell = (cell_rows < COUNT) & (cell_columns < COUNT)
    mix_mask = is_token & is_cell
    mix_logits = _sum_splits(partials, tokens, 2 * COUNT + cell_offsets, mix_mask, SPLITS, BLOCK_S, BLOCK_O)
    mix_logits *= inverse_rms
    mix_logits = mix_logits * tl.load(scale + 2) + tl.load(bias + 2 * COUNT + cell_offsets, mask=is_cell, other=0.0)
    matrix = tl.reshape(tl.where(is_cell, mix_logits, -1e30), [BLOCK_T, BLOCK_C, BLOCK_C])
    in_matrix = (stream_ids[:, :, None] < COUNT) & (stream_ids[:, None, :] < COUNT)

    # A softmax along the rows, and then Sinkhorn: columns first, and after that rows and columns in turn.
    matrix = tl.exp(matrix - tl.max(matrix, 2)[:, :, None])
    matrix = tl.where(in_matrix, matrix / tl.sum(matrix, 2)[:, :, None] + floor, 0.0)
    matrix = tl.where(in_matrix, matrix / (tl.sum(matrix, 1)[:, None, :] + floor), 0.0)
    for _ in range(ITERATIONS - 1):
        matrix = tl.where(in_matrix, matrix / (tl.sum(matrix, 2)[:, :, None] + floor), 0.0)
        matrix = tl.where(in_matrix, matrix / (tl.sum(matrix, 1)[:, None, :] + floor), 0.0)
    flat = tl.reshape(matrix, [BLOCK_T, BLOCK_C * BLOCK_C])
    tl.store(mix + tokens * COUNT * COUNT + cell_offsets, flat, mask=mix_mask)


def _config(streams: Tensor, block_t: int, splits: int) -> Config:
    return {"BLOCK_T": block_t, "splits": splits, "num_warps": 8 if streams.shape[2] > 2048 else 4}


def _default(target: Target, streams: Tensor, *_: Any) -> Config:
    """Split the columns until there are about three programs for each multiprocessor."""
    block_t = 32 if len(streams) > 256 else 16
    padded_tokens = next_power_of_2(max(len(streams), block_t))
    splits = next_power_of_2(3 * target.multiprocessors * block_t // padded_tokens)
    return _config(streams, block_t, min(splits, 64))


_TRAITS: dict[str, Any] = {
    "space": Space(BLOCK_T=(16, 32), splits=(1, 2, 4, 8, 16, 32, 64), num_warps=(4, 8, 16)),
    "default": _default,
    "invariant": lambda target, streams, *_: _config(streams, block_t=16, splits=16),
}


@mix_streams.implementation("triton", **_TRAITS)
def _launch(
    streams: Tensor, x: Tensor, gains: Tensor, mix: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, eps: float,
    floor: float, norm: Tensor | None, iterations: int, config: Config,
) -> tuple[Tensor | None, Tensor | None, Tensor, Tensor]:  # fmt: skip
    """Launch both kernels. With no `iterations`, as for `collapse_streams`, there are no next gains and mix."""
    tokens, count, hidden = streams.shape
    num_outputs = len(weight)
    block_c = next_power_of_2(count)
    block_o = max(next_power_of_2(num_outputs + 1), 16)  # one more for the sum of squares
    sizes = {"COUNT": count, "HIDDEN": hidden, "OUTPUTS": num_outputs, "BLOCK_C": block_c, "BLOCK_O": block_o}

    tile_columns = max(_TILE_DEPTH // block_c // cdiv(block_o, 32), 16)
    span = cdiv(hidden, config["splits"] * tile_columns) * tile_columns
    splits = cdiv(hidden, span)
    new_streams = torch.empty_like(streams)
    partials = weight.new_empty(tokens, splits, block_o)
    precision = "tf32" if x.dtype == torch.bfloat16 else "ieee"  # bfloat16 is the only dtype coarser than TF32
    grid = (cdiv(tokens, config["BLOCK_T"]), splits)
    launch(
        _write_streams, grid, streams, x, gains, mix, weight, new_streams, partials, tokens,
        PRECISION=precision, SPAN=span, BLOCK_T=config["BLOCK_T"], BLOCK_H=tile_columns,
        num_warps=config["num_warps"], num_stages=1, **sizes,
    )  # fmt: skip

    next_gains = torch.empty_like(gains) if iterations else None
    next_mix = torch.empty_like(mix) if iterations else None
    sinkhorn_programs = cdiv(tokens, _SINKHORN_TOKENS) if iterations else 0
    out = torch.empty_like(x)
    block_h = next_power_of_2(hidden)
    block_t = max(1024 // block_h, 1)
    num_programs = sinkhorn_programs + cdiv(tokens, block_t)
    launch(
        _gate_streams, (num_programs,), new_streams, partials, bias, scale, norm, next_gains, next_mix, out, tokens,
        sinkhorn_programs, eps, floor, ITERATIONS=iterations, SPLITS=splits, BLOCK_S=next_power_of_2(splits),
        BLOCK_H=block_h, BLOCK_T=block_t, SINKHORN_TOKENS=_SINKHORN_TOKENS, num_warps=config["num_warps"], **sizes,
    )  # fmt: skip
    return next_gains, next_mix, new_streams, out


@collapse_streams.implementation("triton", **_TRAITS)
def _launch_collapse(
    streams: Tensor, x: Tensor, gains: Tensor, mix: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, eps: float,
    floor: float, config: Config,
) -> Tensor:  # fmt: skip
    *_, out = _launch(streams, x, gains, mix, weight, bias, scale, eps, floor, norm=None, iterations=0, config=config)
    return out
