"""The short causal convolution before a recurrence. Its state is the tail: a request's last few inputs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.recurrent.states import MAX_NODES, Places, Scene, block_owner, extent, page_before, scenes
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.runtime.target import Target

_NODES = tl.constexpr(MAX_NODES)


def convolution_sample(make: Inputs, scene: Scene, taps: int, channels: int, has_bias: bool) -> Sample:
    tails, places = scene.build(make, (taps - 1, channels), make.dtype)
    x, weight = make.normal(scene.tokens, channels + 16)[:, :channels], make.normal(taps, channels) / 2
    args = x, weight, make.normal(channels) if has_bias else None, tails, *places
    return Sample(f"{scene.kind} {scene.tokens}x{channels}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.long:  # more channels than a block has
        yield convolution_sample(make, Scene("ragged", [1, 9], [9, 9], 4), 4, 600, True)
    for i, scene in enumerate(scenes(make)):
        yield convolution_sample(make, scene, 4, (8448 if i % 2 else 8192) if make.full_size else 24, i % 2 == 1)


def _cost(x: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor, *places: Any) -> Cost:
    tokens, moved = Places(*places).traffic()
    return Cost(2 * tokens * x[0].nbytes + moved * tails[0].nbytes + weight.nbytes, 2 * tokens * weight.numel())


def _key(x: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor, *places: Any) -> Key:
    return Key.of(f"{dtype_name(x.dtype)} {len(weight)}x{x.shape[1]} {Places(*places).kind}", len(x))


def _realize(make: Inputs, x: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor, *places: Any) -> Sample:
    return convolution_sample(
        make, Scene.like(make, len(x), Places(*places)), len(weight), x.shape[1], bias is not None
    )


def _output(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty(x.shape[0] if args[-1] is None else 0, x.shape[1])


@op(samples=_samples, cost=_cost, mutates=("tails",), fake=_output, key=_key, realize=_realize)
def causal_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor,
    page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool, page_size: int,
    writes: bool, tree: Tensor | None, path: Tensor | None,
) -> Tensor:  # fmt: skip
    """SiLU of each channel's weighted sum over a token and those just before it. Padding comes out as zero.

    x [tokens, channels], whose rows may lie apart; weight [taps, channels], the oldest first; bias [channels];
    tails [pages, taps - 1, channels]. kernels/recurrent/states.py explains the rest.
    """
    runs = list(Places(page_ids, rows, query_starts, seq_lens, uniform, page_size, writes, tree, path).runs())
    (tokens, channels), kept = x.shape, len(weight) - 1
    old = tails[[run.source or 0 for run in runs]]
    old[[i for i, run in enumerate(runs) if run.source is None]] = 0
    # The old tails follow the step's inputs, and `before` leads from each input to the one that precedes it.
    inputs, before = torch.cat([x, old.flatten(0, 1)]), np.arange(-1, tokens + len(runs) * kept - 1)
    for i, run in enumerate(runs):
        own = np.asarray(run.tokens)
        before[own[1:]] = own[:-1] if tree is None else own[0] + (tree[own[1:]] == 1).int().argmax(1).cpu().numpy()
        before[own[0]] = tokens + (i + 1) * kept - 1

    def window(last: Any, count: int) -> np.ndarray:
        found = [np.asarray(last, np.int64)]
        for _ in range(count - 1):
            found.insert(0, before[found[0]])
        return np.stack(found)

    if ends := [(run.tokens[done - 1], page) for run in runs for done, page in run.targets]:
        tails[[page for _, page in ends]] = inputs[window([last for last, _ in ends], kept).T]
    if path is not None:
        return x.new_empty(0, channels)
    real = sum(len(run.tokens) for run in runs)
    total = x.new_zeros(tokens, channels, dtype=torch.float32)
    for tap, places in zip(weight.float(), window(np.arange(real), kept + 1), strict=True):
        total[:real].addcmul_(inputs[places], tap)
    if bias is not None:
        total[:real] += bias
    return F.silu(total, inplace=True).to(x.dtype)


@jit()
def _inputs(
    x: tl.tensor, tail_end: tl.tensor, has_tail: tl.tensor, begin: tl.tensor, path: tl.tensor, offsets: tl.tensor,
    live: tl.tensor, columns: tl.tensor, CHANNELS: tl.constexpr, STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A request's inputs at these offsets from its first token. Negative ones lie in its tail."""
    places = begin + offsets if path is None else tl.load(path + offsets, mask=live & (offsets >= 0), other=0)
    is_new, mask = (offsets >= 0)[:, None], live[:, None] & (columns < CHANNELS)
    new = tl.load(x + places.to(tl.int64)[:, None] * STRIDE + columns, mask=mask & is_new, other=0.0)
    in_tail = offsets.to(tl.int64)[:, None] * CHANNELS + columns
    old = tl.load(tail_end + in_tail, mask=mask & ~is_new & has_tail, other=0.0)
    return tl.where(is_new, new, old)


@jit("num_tokens", "num_requests", "width")
def _causal_convolution(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, tails: tl.tensor, page_ids: tl.tensor, rows: tl.tensor,
    query_starts: tl.tensor, seq_lens: tl.tensor, tree: tl.tensor, path: tl.tensor, out: tl.tensor,
    num_tokens: tl.tensor, num_requests: tl.tensor, width: tl.tensor, pages_stride: tl.tensor,
    CHANNELS: tl.constexpr, STRIDE: tl.constexpr, TAPS: tl.constexpr, PAGE_SIZE: tl.constexpr, WRITES: tl.constexpr,
    BLOCK_TAIL: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    # With BLOCK_T 1, each request has one block. `width` is that of the tree or the path.
    request, index = tl.program_id(0), 0
    if BLOCK_T > 1:
        request, index = block_owner(query_starts, num_requests, request, BLOCK_T, 1)
    columns = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    offsets, own = index * BLOCK_T + tl.arange(0, BLOCK_T), tl.minimum(request, num_requests - 1)
    begin, first, count, edge = extent(query_starts, seq_lens, path, width, own, PAGE_SIZE)
    if (request == num_requests) | (count == 0):
        if out is not None:
            places = (tl.load(query_starts + request) if BLOCK_T > 1 else request) + offsets[:, None]
            is_padding = (places < num_tokens) & ((request == num_requests) | (BLOCK_T == 1))
            tl.store(out + places.to(tl.int64) * CHANNELS + columns, 0.0, mask=is_padding & (columns < CHANNELS))
        return
    pages, SIZE = page_ids + tl.load(rows + request) * pages_stride, (TAPS - 1) * CHANNELS
    tail_end = tails + (page_before(pages, first, first > 0, PAGE_SIZE) + 1) * SIZE
    if out is None:
        path += request * width
    else:
        live, total = offsets < count, tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
        if tree is not None:
            nodes, tree = tl.arange(0, _NODES)[None, :], tree + (begin + offsets) * width
            distances = tl.load(tree[:, None] + nodes, mask=live[:, None] & (nodes < width), other=-1)
            depths = tl.load(tree, mask=live, other=0)
        for back in tl.static_range(TAPS):
            earlier = offsets - back
            if tree is not None:
                earlier = tl.where(depths < back, depths - back, tl.sum(tl.where(distances == back, nodes, 0), 1))
            values = _inputs(x, tail_end, first > 0, begin, None, earlier, live, columns, CHANNELS, STRIDE)
            tap = tl.load(weight + (TAPS - 1 - back) * CHANNELS + columns, mask=columns < CHANNELS)
            total += values.to(tl.float32) * tap.to(tl.float32)
        if bias is not None:
            total += tl.load(bias + columns, mask=columns < CHANNELS).to(tl.float32)
        target = out + (begin + offsets).to(tl.int64)[:, None] * CHANNELS + columns
        tl.store(target, (total * tl.sigmoid(total)).to(out.dtype.element_ty), live[:, None] & (columns < CHANNELS))
    # Only a request's first block reads the old tail, so that one writes the new ones.
    if WRITES & (index == 0):
        lanes = tl.arange(0, BLOCK_TAIL)
        kept, backs = lanes < TAPS - 1, lanes - (TAPS - 1)
        last = _inputs(x, tail_end, first > 0, begin, path, count + backs, kept, columns, CHANNELS, STRIDE)
        snap = _inputs(x, tail_end, first > 0, begin, path, edge + backs, kept & (edge > 0), columns, CHANNELS, STRIDE)
        tl.debug_barrier()
        cells, mask = tails + lanes[:, None] * CHANNELS + columns, kept[:, None] & (columns < CHANNELS)
        tl.store(cells + page_before(pages, first + count, count > 0, PAGE_SIZE) * SIZE, last, mask=mask)
        tl.store(cells + page_before(pages, first + edge, edge > 0, PAGE_SIZE) * SIZE, snap, mask=mask & (edge > 0))


def _default(target: Target, *args: Any) -> Config:
    kind = Places(*args[4:]).kind
    wide = 512 if kind in ("decode", "commit") else 128
    return {"BLOCK_T": 32 if kind == "ragged" else 8, "BLOCK_C": wide, "num_warps": 8 if kind == "ragged" else 4}


@causal_convolution.implementation(
    "triton", space=Space(BLOCK_T=(8, 16, 32), BLOCK_C=(128, 256, 512), num_warps=(4, 8)), default=_default
)
def _launch(x: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor, *args: Any) -> Tensor:
    places, config, (tokens, channels), taps = Places(*args[:-1]), dict(args[-1]), x.shape, len(weight)
    out, blocks, drafts = _output(x, places.path), len(places.rows), places.tree if places.path is None else places.path
    config["BLOCK_T"] = (
        1 if places.uniform or places.path is not None else max(config["BLOCK_T"], next_power_of_2(taps))
    )
    if config["BLOCK_T"] > 1:
        blocks += tokens // config["BLOCK_T"] + 1
    launch(
        _causal_convolution, (blocks, cdiv(channels, config["BLOCK_C"])), x, weight, bias, tails, *places[:4],
        places.tree, places.path, out if places.path is None else None, tokens, len(places.rows),
        0 if drafts is None else drafts.shape[1], places.page_ids.stride(0), CHANNELS=channels, STRIDE=x.stride(0),
        TAPS=taps, PAGE_SIZE=places.page_size, WRITES=places.writes, BLOCK_TAIL=next_power_of_2(taps - 1), **config,
    )  # fmt: skip
    return out
