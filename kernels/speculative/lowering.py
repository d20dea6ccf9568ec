"""The op that turns draft tokens into a step's kernel arguments.

A draft is a chain or a tree of nodes that grows from a request's newest token, the root. The nodes take consecutive
slots of the KV cache, while their positions go by their depths.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritium.kernels.attention.op import random_parents, tree_distances
from tritium.kernels.runtime.language import jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Cost, Inputs, Key, Sample, op


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _sample(make, num_real=7, first_node=0, num_queries=32, is_tree=True)
        return
    yield _sample(make, num_real=3, first_node=0, num_queries=5, is_tree=False)
    yield _sample(make, num_real=1, first_node=2, num_queries=1, is_tree=False)
    yield _sample(make, num_real=2, first_node=0, num_queries=11, is_tree=True)
    yield _sample(make, num_real=2, first_node=4, num_queries=3, is_tree=True)


def _sample(make: Inputs, num_real: int, first_node: int, num_queries: int, is_tree: bool) -> Sample:
    """Return a step with two cache groups, `num_real` requests and one more of padding."""
    num_requests = num_real + 1
    num_nodes = first_node + num_queries
    num_tokens = num_requests * num_queries

    root_lens = torch.cat([make.below(50, num_real) + 2, make.ints([0])])
    parents = make.ints([random_parents(make, num_nodes + 2) for _ in range(num_requests)]) if is_tree else None
    root_starts = make.ints([*range(num_requests), num_real])
    rows = make.shuffled(num_requests)
    page_ids = make.below(999, 2, num_requests, 30)
    mrope_deltas = make.below(50, num_requests) - 25

    outputs = (
        make.below(9, num_tokens),  # input_ids
        make.below(9, 3, num_tokens + 5)[:, :num_tokens],  # positions
        make.below(9, 2, num_tokens),  # slots
        make.below(9, num_requests + 1),  # query_starts
        make.below(9, num_requests),  # seq_lens
        make.below(9, num_requests, num_nodes),  # node_ids
        make.below(9, num_tokens, num_nodes) if is_tree else None,  # tree
    )
    ids = make.below(99, num_requests, num_queries) - 5
    inputs = ids, parents, root_starts, root_lens, rows, page_ids, mrope_deltas
    cache_lag = first_node // 4
    return Sample(f"{num_real}x{num_queries} of {num_nodes}", (*inputs, *outputs, first_node, cache_lag, 4))


@op(
    samples=_samples,
    cost=lambda ids, *_: Cost(32 * ids.numel(), 0),
    mutates=("input_ids", "positions", "slots", "query_starts", "seq_lens", "node_ids", "tree"),
    fake=lambda *_: None,
    key=lambda *_: Key("any", 1),
    realize=lambda make, *_: next(_samples(make)),
)
def lower_nodes(
    ids: Tensor,
    parents: Tensor | None,
    root_starts: Tensor,
    root_lens: Tensor,
    rows: Tensor,
    page_ids: Tensor,
    mrope_deltas: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    slots: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    node_ids: Tensor,
    tree: Tensor | None,
    first_node: int,
    cache_lag: int,
    page_size: int,
) -> None:
    """Fill a step's argument buffers, as `lower` does, for each request's nodes from `first_node` on.

    Node 0 lies `cache_lag` slots before the root's slot, and the other nodes follow it.

    ids [requests, queries]: the tokens of those nodes.
    parents [requests, nodes or more]: the parent of every node, earlier ones too. Without it, the nodes are a chain.
    root_starts, root_lens, rows: the `query_starts`, `seq_lens` and `rows` of the decode step that holds the roots.
    page_ids [groups, table rows, pages], mrope_deltas [table rows]: the tables.

    Written are `input_ids`, `positions`, `slots`, `query_starts` and `seq_lens`, as in `lower`, and:
    node_ids [requests, nodes]: gets `ids`, after those of the earlier nodes.
    tree [tokens, nodes]: gets attention's mask, if there are `parents`.
    """
    num_real = int(root_starts[-1])  # the requests that are not padding
    num_queries = ids.shape[1]
    num_nodes = first_node + num_queries
    nodes = torch.arange(first_node, num_nodes, device=ids.device)

    depths = nodes
    if parents is not None and tree is not None:
        tree.zero_()
        for request, request_parents in enumerate(parents[:num_real, :num_nodes].tolist()):
            start = request * num_queries
            tree[start : start + num_queries] = tree_distances(request_parents)[first_node:]
        depths = tree[: num_real * num_queries, 0].view(num_real, num_queries)  # the distance to node 0

    real_rows = rows[:num_real, None]
    first_indices = root_lens[:num_real, None] - 1 - cache_lag  # of node 0, in its sequence
    indices = first_indices + nodes
    node_slots = page_ids[:, real_rows, indices // page_size] * page_size + indices % page_size

    _fill(input_ids, ids[:num_real].clamp(min=0).flatten(), padding=0)
    _fill(positions, (first_indices + depths + mrope_deltas[real_rows]).flatten(), padding=0)
    _fill(slots, node_slots.flatten(1), padding=-1)
    _fill(seq_lens, indices[:, -1] + 1, padding=0)
    query_starts.copy_(root_starts * num_queries)
    node_ids[:, first_node:] = input_ids.view(-1, num_queries)


def _fill(buffer: Tensor, values: Tensor, padding: int) -> None:
    """Write `values` at the start of the buffer's last axis, and `padding` after them."""
    buffer.fill_(padding)
    buffer[..., : values.shape[-1]] = values


@jit("first_node", "num_queries", "cache_lag", "ids_stride", "parents_stride", "nodes_stride")
def _lower_nodes(
    ids: tl.tensor,
    parents: tl.tensor,
    root_starts: tl.tensor,
    root_lens: tl.tensor,
    rows: tl.tensor,
    page_ids: tl.tensor,
    mrope_deltas: tl.tensor,
    input_ids: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    node_ids: tl.tensor,
    tree: tl.tensor,
    first_node: tl.tensor,
    cache_lag: tl.tensor,
    num_queries: tl.tensor,
    ids_stride: tl.tensor,
    parents_stride: tl.tensor,
    nodes_stride: tl.tensor,
    group_stride: tl.tensor,
    pages_stride: tl.tensor,
    positions_stride: tl.tensor,
    slots_stride: tl.tensor,
    GROUPS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Run one program for each token of the step."""
    request = tl.program_id(0)
    query = tl.program_id(1)
    place = request * num_queries + query
    node = first_node + query
    num_nodes = first_node + num_queries

    root_len = tl.load(root_lens + request)
    row = tl.load(rows + request)
    is_real = root_len > 0
    first_index = root_len - 1 - cache_lag
    index = first_index + node

    depth = node
    if tree is not None:
        # Climb to node 0, and note the distance to each ancestor. Other nodes get -1, which hides them.
        lanes = tl.arange(0, BLOCK)
        ancestor = tl.where(is_real, node, -1)
        depth = tl.full([], -1, tl.int32)
        distances = tl.where(is_real, -1, 0) + tl.zeros([BLOCK], tl.int32)
        while ancestor >= 0:
            depth += 1
            distances = tl.where(lanes == ancestor, depth, distances)
            ancestor = tl.load(parents + request * parents_stride + ancestor)
        tl.store(tree + place * num_nodes + lanes, distances, mask=lanes < num_nodes)

    token = tl.maximum(tl.load(ids + request * ids_stride + query, mask=is_real, other=0), 0)
    tl.store(input_ids + place, token)
    tl.store(node_ids + request * nodes_stride + node, token)

    mrope_delta = tl.load(mrope_deltas + row, mask=is_real, other=0)
    position = tl.where(is_real, first_index + depth + mrope_delta, 0)
    for axis in tl.static_range(3):
        tl.store(positions + axis * positions_stride + place, position)

    for group in tl.static_range(GROUPS):
        page_table = page_ids + group * group_stride + row * pages_stride
        page = tl.load(page_table + index // PAGE_SIZE, mask=is_real, other=0)
        slot = tl.where(is_real, page * PAGE_SIZE + index % PAGE_SIZE, -1)
        tl.store(slots + group * slots_stride + place, slot)

    if query == 0:
        tl.store(query_starts + request + 1, tl.load(root_starts + request + 1) * num_queries)
        tl.store(query_starts, 0, mask=request == 0)
        tl.store(seq_lens + request, tl.where(is_real, first_index + num_nodes, 0))


@lower_nodes.implementation("triton")
def _launch(
    ids: Tensor,
    parents: Tensor | None,
    root_starts: Tensor,
    root_lens: Tensor,
    rows: Tensor,
    page_ids: Tensor,
    mrope_deltas: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    slots: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    node_ids: Tensor,
    tree: Tensor | None,
    first_node: int,
    cache_lag: int,
    page_size: int,
) -> None:
    """Launch `_lower_nodes` with one warp for each token."""
    num_requests, num_queries = ids.shape
    inputs = ids, parents, root_starts, root_lens, rows, page_ids, mrope_deltas
    outputs = input_ids, positions, slots, query_starts, seq_lens, node_ids, tree
    strides = (
        ids.stride(0),
        0 if parents is None else parents.stride(0),
        node_ids.stride(0),
        page_ids.stride(0),
        page_ids.stride(1),
        positions.stride(0),
        slots.stride(0),
    )
    # Only a tree uses the lanes. A chain has a fixed block, so that its length compiles nothing new.
    block = 32 if parents is None else max(next_power_of_2(first_node + num_queries), 32)
    launch(
        _lower_nodes,
        (num_requests, num_queries),
        *inputs,
        *outputs,
        first_node,
        cache_lag,
        num_queries,
        *strides,
        GROUPS=len(page_ids),
        PAGE_SIZE=page_size,
        BLOCK=block,
        num_warps=1,
    )
