"""Verifying drafts: follow the child that equals the target's sample, and close the gaps that the others leave."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.attention.op import random_parents
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op

# What fills a run of accepted tokens after its end.
NOT_REACHED = -2
_NOT_REACHED = tl.constexpr(NOT_REACHED)


def _accept_samples(make: Inputs) -> Iterator[Sample]:
    for requests, nodes, branches in [(8, 32, True)] if make.full_size else [(12, 4, False), (20, 7, True)]:
        parents = make.ints([random_parents(make, nodes) for _ in range(requests)]) if branches else None
        places = make.below(nodes, requests) + nodes * make.ints(range(requests))
        rows, lengths = make.shuffled(requests).clamp(min=1) - 2, make.below(50, requests)
        drafts = make.below(4, requests) - 1, make.below(2, requests, nodes), parents
        out = make.below(9, requests, 4), make.below(9, requests, 4)
        yield Sample(f"{requests}x{nodes}", (*drafts, places, rows, lengths, *out, 2))


@op(
    samples=_accept_samples,
    cost=lambda sampled, ids, *_: Cost(2 * ids.nbytes, 0),
    mutates=("places", "rows", "lengths", "runs", "path"),
    fake=lambda *_: None,
    key=lambda *_: Key("any", 1),
    realize=lambda make, *_: next(_accept_samples(make)),
)
def accept(
    sampled: Tensor, ids: Tensor, parents: Tensor | None, places: Tensor, rows: Tensor, lengths: Tensor,
    runs: Tensor, path: Tensor, depth: int,
) -> None:  # fmt: skip
    """Take one level of each request's walk down its drafts: ids and parents [requests, nodes], or a chain.

    places [requests] is where a walk stands among the step's tokens, and sampled [requests] what the target drew
    there. Column `depth` of path and runs [requests, levels] records the two. The walk moves to the first child with
    that token, and its row's entry of lengths [table rows] grows; or it ends, and its entry of rows becomes -1.
    """
    nodes = ids.shape[1]
    runs[:, depth], path[:, depth] = sampled.where(rows >= 0, NOT_REACHED), places
    above = torch.arange(-1, nodes - 1, device=ids.device) if parents is None else parents
    is_next = (above == places[:, None] % nodes) & (ids == sampled[:, None]) & (rows[:, None] >= 0)
    moves = is_next.any(1)
    places += moves * (is_next.int().argmax(1) - places % nodes)
    lengths[rows[moves]] += 1
    rows.masked_fill_(~moves, -1)


@jit("nodes", "levels", "depth")
def _accept(
    sampled: tl.tensor, ids: tl.tensor, parents: tl.tensor, places: tl.tensor, rows: tl.tensor, lengths: tl.tensor,
    runs: tl.tensor, path: tl.tensor, depth: tl.tensor, nodes: tl.tensor, levels: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    request, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    row, place, token = tl.load(rows + request), tl.load(places + request), tl.load(sampled + request)
    own, above = request * nodes + lanes, lanes - 1
    if parents is not None:
        above = tl.load(parents + own, mask=lanes < nodes, other=-1)
    is_next = (lanes < nodes) & (above == place % nodes) & (tl.load(ids + own, mask=lanes < nodes, other=0) == token)
    child = tl.min(tl.where(is_next, lanes, nodes), 0)
    moves = (child < nodes) & (row >= 0)
    length = tl.load(lengths + row, mask=moves, other=0)
    tl.debug_barrier()  # every thread has read what is now overwritten
    tl.store(runs + request * levels + depth, tl.where(row >= 0, token, _NOT_REACHED))
    tl.store(path + request * levels + depth, place)
    tl.store(places + request, request * nodes + child, mask=moves)
    tl.store(lengths + row, length + 1, mask=moves)
    tl.store(rows + request, tl.where(moves, row, -1))


@accept.implementation("triton")
def _launch_accept(*args: Any) -> None:
    (requests, nodes), levels = args[1].shape, args[6].shape[1]
    launch(_accept, (requests,), *args, nodes, levels, BLOCK=max(next_power_of_2(nodes), 32), num_warps=1)


def _compact_sample(make: Inputs, kv_heads: int, dim: int) -> Sample:
    path = make.ints([[0, 2, 3, 6], [7, 8, 11, 11], [14, 14, 14, 14], [21, 21, 21, 21]])
    slots = torch.cat([make.shuffled(32)[:21], make.ints([-1] * 7)])
    caches = (make.normal(9, 4, kv_heads, dim) for _ in "kv")
    return Sample(f"{kv_heads}x{dim}", (*caches, slots, path))


def _compact_samples(make: Inputs) -> Iterator[Sample]:
    for heads in [(8, 128)] if make.full_size else [(1, 16), (9, 128)]:
        yield _compact_sample(make, *heads)


@op(
    samples=_compact_samples,
    cost=lambda k_cache, v_cache, slots, path: Cost(4 * path.numel() * k_cache[0, 0].nbytes, 0),
    mutates=("k_cache", "v_cache"),
    fake=lambda *_: None,
    key=lambda k_cache, *_: Key(f"{dtype_name(k_cache.dtype)} {k_cache[0, 0].numel()}", 1),
    realize=lambda make, k_cache, *_: _compact_sample(make, *k_cache.shape[2:]),
)
def compact_cache(k_cache: Tensor, v_cache: Tensor, slots: Tensor, path: Tensor) -> None:
    """Move the keys and values of each request's path [requests, levels] to the slots that follow its root's.

    A path holds places in slots [tokens]. It rises until it ends, and then repeats its last place. The two pools may
    be one.
    """
    targets = path[:, :1] + torch.arange(1, path.shape[1], device=path.device)
    moves = (path.diff() > 0) & (path[:, 1:] != targets)
    if len(sources := slots[path[:, 1:][moves]]):
        caches = k_cache.flatten(0, 1), v_cache.flatten(0, 1)
        for cache, moved in zip(caches, [each[sources] for each in caches], strict=True):
            cache[slots[targets[moves]]] = moved


@jit("levels")
def _compact_cache(
    k_cache: tl.tensor, v_cache: tl.tensor, slots: tl.tensor, path: tl.tensor, levels: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    own, columns = path + tl.program_id(0) * levels, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    root = tl.load(own)
    for depth in range(1, levels):
        place = tl.load(own + depth)
        if (place > tl.load(own + depth - 1)) & (place != root + depth):
            source, target = tl.load(slots + place).to(tl.int64), tl.load(slots + root + depth).to(tl.int64)
            keys = tl.load(k_cache + source * WIDTH + columns, mask=columns < WIDTH)
            values = tl.load(v_cache + source * WIDTH + columns, mask=columns < WIDTH)
            tl.debug_barrier()  # the level before has been read, and may be what this one overwrites
            tl.store(k_cache + target * WIDTH + columns, keys, mask=columns < WIDTH)
            tl.store(v_cache + target * WIDTH + columns, values, mask=columns < WIDTH)


@compact_cache.implementation("triton", space=Space(BLOCK=(1024, 256), num_warps=(4, 1)))
def _launch_compact(k_cache: Tensor, v_cache: Tensor, slots: Tensor, path: Tensor, config: Config) -> None:
    width = k_cache.shape[2:].numel()
    grid = len(path), cdiv(width, config["BLOCK"])
    launch(_compact_cache, grid, k_cache, v_cache, slots, path, path.shape[1], WIDTH=width, **config)
