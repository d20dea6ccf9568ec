"""The ops that follow the verification of draft tokens.

`accept` walks down each request's draft, to the child whose token equals the target's sample. `compact_cache` then
moves the accepted nodes' keys and values together, over the slots of the rejected ones.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritium.kernels.attention.op import random_parents
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op

# Fills a run of accepted tokens after its end. No sample ever equals it.
NOT_REACHED = -2
_NOT_REACHED = tl.constexpr(NOT_REACHED)


def _accept_samples(make: Inputs) -> Iterator[Sample]:
    """Yield walks at level 2 of 4. Tokens come from a tiny vocabulary, so that many samples match a child."""
    cases = [(8, 32, True)] if make.full_size else [(12, 4, False), (20, 7, True)]
    for num_requests, num_nodes, is_tree in cases:
        parents = make.ints([random_parents(make, num_nodes) for _ in range(num_requests)]) if is_tree else None
        places = make.below(num_nodes, num_requests) + num_nodes * make.ints(range(num_requests))
        rows = make.shuffled(num_requests).clamp(min=1) - 2  # two walks have ended already
        lengths = make.below(50, num_requests)
        sampled = make.below(4, num_requests) - 1
        ids = make.below(2, num_requests, num_nodes)
        runs = make.below(9, num_requests, 4)
        path = make.below(9, num_requests, 4)
        yield Sample(f"{num_requests}x{num_nodes}", (sampled, ids, parents, places, rows, lengths, runs, path, 2))


@op(
    samples=_accept_samples,
    cost=lambda sampled, ids, *_: Cost(2 * ids.nbytes, 0),
    mutates=("places", "rows", "lengths", "runs", "path"),
    fake=lambda *_: None,
    key=lambda *_: Key("any", 1),
    realize=lambda make, *_: next(_accept_samples(make)),
)
def accept(
    sampled: Tensor,
    ids: Tensor,
    parents: Tensor | None,
    places: Tensor,
    rows: Tensor,
    lengths: Tensor,
    runs: Tensor,
    path: Tensor,
    depth: int,
) -> None:
    """Advance each request's walk down its draft by one level.

    The walk moves to the first child whose token was sampled, and the request's length grows by one. If there is no
    such child, the walk ends.

    sampled [requests]: the token that the target sampled at the walk's current node.
    ids, parents [requests, nodes]: each node's token and parent. Without `parents`, the nodes are a chain.
    places [requests]: the current node, as an index among the step's tokens. Updated.
    rows [requests]: the table row, or -1 once the walk has ended. Updated.
    lengths [table rows]: updated.
    runs, path [requests, levels]: column `depth` gets `sampled` (or NOT_REACHED) and `places`.
    """
    num_nodes = ids.shape[1]
    is_walking = rows >= 0
    runs[:, depth] = sampled.where(is_walking, NOT_REACHED)
    path[:, depth] = places

    if parents is None:
        parents = torch.arange(-1, num_nodes - 1, device=ids.device)
    current_nodes = places % num_nodes
    is_next = (parents == current_nodes[:, None]) & (ids == sampled[:, None]) & is_walking[:, None]
    moves = is_next.any(1)
    next_nodes = is_next.int().argmax(1)

    places += torch.where(moves, next_nodes - current_nodes, 0)
    lengths[rows[moves]] += 1
    rows.masked_fill_(~moves, -1)


@jit("num_nodes", "num_levels", "depth")
def _accept(
    sampled: tl.tensor,
    ids: tl.tensor,
    parents: tl.tensor,
    places: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    runs: tl.tensor,
    path: tl.tensor,
    depth: tl.tensor,
    num_nodes: tl.tensor,
    num_levels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Run one program for each request, with a lane for each node."""
    request = tl.program_id(0)
    nodes = tl.arange(0, BLOCK)
    is_node = nodes < num_nodes
    row = tl.load(rows + request)
    place = tl.load(places + request)
    token = tl.load(sampled + request)

    offsets = request * num_nodes + nodes
    node_parents = nodes - 1
    if parents is not None:
        node_parents = tl.load(parents + offsets, mask=is_node, other=-1)
    node_ids = tl.load(ids + offsets, mask=is_node, other=0)
    is_next = is_node & (node_parents == place % num_nodes) & (node_ids == token)
    child = tl.min(tl.where(is_next, nodes, num_nodes), 0)
    moves = (child < num_nodes) & (row >= 0)
    length = tl.load(lengths + row, mask=moves, other=0)

    tl.debug_barrier()  # every thread has read what is overwritten below
    tl.store(runs + request * num_levels + depth, tl.where(row >= 0, token, _NOT_REACHED))
    tl.store(path + request * num_levels + depth, place)
    tl.store(places + request, request * num_nodes + child, mask=moves)
    tl.store(lengths + row, length + 1, mask=moves)
    tl.store(rows + request, tl.where(moves, row, -1))


@accept.implementation("triton")
def _launch_accept(
    sampled: Tensor,
    ids: Tensor,
    parents: Tensor | None,
    places: Tensor,
    rows: Tensor,
    lengths: Tensor,
    runs: Tensor,
    path: Tensor,
    depth: int,
) -> None:
    """Launch `_accept` with one warp for each request."""
    num_requests, num_nodes = ids.shape
    num_levels = runs.shape[1]
    tensors = sampled, ids, parents, places, rows, lengths, runs, path
    block = max(next_power_of_2(num_nodes), 32)
    launch(_accept, (num_requests,), *tensors, depth, num_nodes, num_levels, BLOCK=block, num_warps=1)


def _compact_sample(make: Inputs, kv_heads: int, head_dim: int) -> Sample:
    """Return four requests of seven nodes: two with nodes to move, one that accepted nothing, and padding."""
    path = make.ints([[0, 2, 3, 6], [7, 8, 11, 11], [14, 14, 14, 14], [21, 21, 21, 21]])
    slots = torch.cat([make.shuffled(32)[:21], make.ints([-1] * 7)])
    k_cache = make.normal(9, 4, kv_heads, head_dim)
    v_cache = make.normal(9, 4, kv_heads, head_dim)
    return Sample(f"{kv_heads}x{head_dim}", (k_cache, v_cache, slots, path))


def _compact_samples(make: Inputs) -> Iterator[Sample]:
    cases = [(8, 128)] if make.full_size else [(1, 16), (9, 128)]
    for kv_heads, head_dim in cases:
        yield _compact_sample(make, kv_heads, head_dim)


@op(
    samples=_compact_samples,
    cost=lambda k_cache, v_cache, slots, path: Cost(4 * path.numel() * k_cache[0, 0].nbytes, 0),
    mutates=("k_cache", "v_cache"),
    fake=lambda *_: None,
    key=lambda k_cache, *_: Key(f"{dtype_name(k_cache.dtype)} {k_cache[0, 0].numel()}", 1),
    realize=lambda make, k_cache, *_: _compact_sample(make, *k_cache.shape[2:]),
)
def compact_cache(k_cache: Tensor, v_cache: Tensor, slots: Tensor, path: Tensor) -> None:
    """Move the keys and values of each request's accepted nodes to the slots that follow its root's.

    k_cache, v_cache [pages, page size, heads, head size]: they may be the same tensor.
    slots [tokens]: the slot of each of the step's tokens.
    path [requests, levels]: indices into `slots`, the root's first. A path rises until it ends, and then repeats its
    last index.
    """
    sources = path[:, 1:]
    targets = path[:, :1] + torch.arange(1, path.shape[1], device=path.device)
    must_move = (path.diff() > 0) & (sources != targets)
    source_slots = slots[sources[must_move]]
    if not len(source_slots):
        return
    target_slots = slots[targets[must_move]]

    # Both are read before either is written, since they may be the same tensor.
    keys = k_cache.flatten(0, 1)[source_slots]
    values = v_cache.flatten(0, 1)[source_slots]
    k_cache.flatten(0, 1)[target_slots] = keys
    v_cache.flatten(0, 1)[target_slots] = values


@jit("num_levels")
def _compact_cache(
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    slots: tl.tensor,
    path: tl.tensor,
    num_levels: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Run one program for each request and block of a slot's columns. It moves the nodes in order of depth."""
    request_path = path + tl.program_id(0) * num_levels
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    root = tl.load(request_path)
    for depth in range(1, num_levels):
        place = tl.load(request_path + depth)
        is_accepted = place > tl.load(request_path + depth - 1)
        if is_accepted & (place != root + depth):
            source = tl.load(slots + place).to(tl.int64)
            target = tl.load(slots + root + depth).to(tl.int64)
            keys = tl.load(k_cache + source * WIDTH + columns, mask=columns < WIDTH)
            values = tl.load(v_cache + source * WIDTH + columns, mask=columns < WIDTH)
            tl.debug_barrier()  # the level before has been read, and may be what this one overwrites
            tl.store(k_cache + target * WIDTH + columns, keys, mask=columns < WIDTH)
            tl.store(v_cache + target * WIDTH + columns, values, mask=columns < WIDTH)


@compact_cache.implementation("triton", space=Space(BLOCK=(1024, 256), num_warps=(4, 1)))
def _launch_compact(k_cache: Tensor, v_cache: Tensor, slots: Tensor, path: Tensor, config: Config) -> None:
    num_requests, num_levels = path.shape
    width = k_cache.shape[2:].numel()
    grid = num_requests, cdiv(width, config["BLOCK"])
    launch(_compact_cache, grid, k_cache, v_cache, slots, path, num_levels, WIDTH=width, **config)
