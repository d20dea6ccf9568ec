"""Kernel arguments for drafts: the nodes of a chain or a tree that grows from each request's newest token."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.attention.op import random_parents, tree_distances
from tritium.kernels.runtime.language import jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Cost, Inputs, Key, Sample, op


def _samples(make: Inputs) -> Iterator[Sample]:
    shapes = [(3, 0, 5, False), (1, 2, 1, False), (2, 0, 11, True), (2, 4, 3, True)]
    for count, first, queries, branches in [(7, 0, 32, True)] if make.full_size else shapes:
        requests, nodes = count + 1, first + queries
        tokens, lengths = requests * queries, torch.cat([make.below(50, count) + 2, make.ints([0])])
        parents = make.ints([random_parents(make, nodes + 2) for _ in range(requests)]) if branches else None
        roots = make.ints([*range(requests), count]), lengths, make.shuffled(requests)
        tables = make.below(999, 2, requests, 30), make.below(50, requests) - 25
        per_token = make.below(9, tokens), make.below(9, 3, tokens + 5)[:, :tokens], make.below(9, 2, tokens)
        out = *per_token, make.below(9, requests + 1), make.below(9, requests), make.below(9, requests, nodes)
        tree = make.below(9, tokens, nodes) if branches else None
        ids = make.below(99, requests, queries) - 5
        yield Sample(f"{count}x{queries} of {nodes}", (ids, parents, *roots, *tables, *out, tree, first, first // 4, 4))


@op(
    samples=_samples,
    cost=lambda ids, *_: Cost(32 * ids.numel(), 0),
    mutates=("input_ids", "positions", "slots", "query_starts", "seq_lens", "node_ids", "tree"),
    fake=lambda *_: None,
    key=lambda *_: Key("any", 1),
    realize=lambda make, *_: next(_samples(make)),
)
def lower_nodes(
    ids: Tensor, parents: Tensor | None, root_starts: Tensor, root_lens: Tensor, rows: Tensor,
    page_ids: Tensor, mrope_deltas: Tensor,
    input_ids: Tensor, positions: Tensor, slots: Tensor, query_starts: Tensor, seq_lens: Tensor, node_ids: Tensor,
    tree: Tensor | None, first: int, behind: int, page_size: int,
) -> None:  # fmt: skip
    """Fill a step's argument buffers, as `lower` does, for the nodes ids [requests, queries], from node `first` on.

    root_starts, root_lens and rows are the query_starts, seq_lens and rows of the decode step that has the roots.
    Node 0 lies `behind` slots before a root, and the others follow it; their positions go by their depths.
    With parents [requests, nodes or more], tree [tokens, nodes] gets attention's mask. Without, they are a chain.
    node_ids [requests, nodes] gets the ids too, after those of the earlier nodes.
    """
    (count, queries), device = (int(root_starts[-1]), ids.shape[1]), ids.device
    nodes, row = torch.arange(first, first + queries, device=device), rows[:count, None]
    base, depths = root_lens[:count, None] - 1 - behind, nodes
    if parents is not None and tree is not None:
        tree.zero_()
        for request, own in enumerate(parents[:count, : first + queries].tolist()):
            tree[request * queries :][:queries] = tree_distances(own)[first:]
        depths = tree[: count * queries, 0].view(count, queries)
    index = base + nodes
    for buffer, values, pad in (
        (input_ids, ids[:count].clamp(min=0).flatten(), 0),
        (positions, (base + depths + mrope_deltas[row]).flatten(), 0),
        (slots, (page_ids[:, row, index // page_size] * page_size + index % page_size).flatten(1), -1),
        (seq_lens, index[:, -1] + 1, 0),
    ):
        buffer.fill_(pad)
        buffer[..., : values.shape[-1]] = values
    query_starts.copy_(root_starts * queries)
    node_ids[:, first:] = input_ids.view(-1, queries)


@jit("first", "queries", "behind", "ids_stride", "parents_stride", "nodes_stride")
def _lower_nodes(
    ids: tl.tensor, parents: tl.tensor, root_starts: tl.tensor, root_lens: tl.tensor, rows: tl.tensor,
    page_ids: tl.tensor, mrope_deltas: tl.tensor, input_ids: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    query_starts: tl.tensor, seq_lens: tl.tensor, node_ids: tl.tensor, tree: tl.tensor, first: tl.tensor,
    behind: tl.tensor, queries: tl.tensor, ids_stride: tl.tensor, parents_stride: tl.tensor, nodes_stride: tl.tensor,
    group_stride: tl.tensor, pages_stride: tl.tensor, positions_stride: tl.tensor, slots_stride: tl.tensor,
    GROUPS: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    request, query = tl.program_id(0), tl.program_id(1)
    length, row, place = tl.load(root_lens + request), tl.load(rows + request), request * queries + query
    is_real, base, depth = length > 0, length - 1 - behind, first + query
    index = base + depth
    if tree is not None:
        lanes, node, depth = tl.arange(0, BLOCK), tl.where(is_real, first + query, -1), tl.full([], -1, tl.int32)
        distances = tl.where(is_real, -1, 0) + tl.zeros([BLOCK], tl.int32)
        while node >= 0:
            depth += 1
            distances = tl.where(lanes == node, depth, distances)
            node = tl.load(parents + request * parents_stride + node)
        tl.store(tree + place * (first + queries) + lanes, distances, mask=lanes < first + queries)
    token = tl.maximum(tl.load(ids + request * ids_stride + query, mask=is_real, other=0), 0)
    tl.store(input_ids + place, token)
    tl.store(node_ids + request * nodes_stride + first + query, token)
    position = tl.where(is_real, base + depth + tl.load(mrope_deltas + row, mask=is_real, other=0), 0)
    for axis in tl.static_range(3):
        tl.store(positions + axis * positions_stride + place, position)
    for group in tl.static_range(GROUPS):
        page = tl.load(page_ids + group * group_stride + row * pages_stride + index // PAGE_SIZE, mask=is_real, other=0)
        tl.store(slots + group * slots_stride + place, tl.where(is_real, page * PAGE_SIZE + index % PAGE_SIZE, -1))
    if query == 0:
        tl.store(query_starts + request + 1, tl.load(root_starts + request + 1) * queries)
        tl.store(query_starts, 0, mask=request == 0)
        tl.store(seq_lens + request, tl.where(is_real, base + first + queries, 0))


@lower_nodes.implementation("triton")
def _launch(*args: Any) -> None:
    *tensors, first, behind, page_size = args
    ids, parents, _, _, _, page_ids, _, _, positions, slots, _, _, node_ids, _ = tensors
    launch(
        _lower_nodes, tuple(ids.shape), *tensors, first, behind, ids.shape[1], ids.stride(0),
        0 if parents is None else parents.stride(0), node_ids.stride(0), page_ids.stride(0), page_ids.stride(1),
        positions.stride(0), slots.stride(0), GROUPS=len(page_ids), PAGE_SIZE=page_size,
        BLOCK=32 if parents is None else max(next_power_of_2(first + ids.shape[1]), 32), num_warps=1,
    )  # fmt: skip
