"""The ops that build a tree of draft tokens, as EAGLE-2 does.

At each level, `grow_tree` picks the k likeliest candidates for the drafter to expand. At the end, `prune_tree` keeps
the likeliest of all candidates for the target to verify.

Expanded nodes are numbered as they lie in the drafter's KV cache: the root is 0, then come k for each level. Candidate
n * k + j is the j-th best child of node n, and its score is the log-probability of its whole path. The chain of best
children is always expanded and always kept, so a tree never does worse than that chain.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.kernels.runtime.language import jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Cost, Inputs, Key, Sample, op
from tritium.kernels.sampling.triton_kernels import NEVER

# A score above all others, as NEVER is below them.
_ALWAYS = tl.constexpr(float("inf"))


class TreeTables(NamedTuple):
    """The state of trees while they grow."""

    scores: Tensor  # [requests, candidates]
    tokens: Tensor  # [requests, candidates]
    expanded: Tensor  # [requests, expanded nodes]: the candidate that a node is; -1 for the root
    parents: Tensor  # [requests, expanded nodes]: the node's parent; -1 for the root

    @staticmethod
    def allocate(num_requests: int, max_depth: int, k: int, device: torch.device) -> "TreeTables":
        """Return tables for trees of up to `max_depth` levels, with `k` nodes expanded at each."""
        num_nodes = 1 + max_depth * k
        num_candidates = (num_nodes - k) * k  # the last level's nodes get no children
        return TreeTables(
            scores=torch.zeros(num_requests, num_candidates, dtype=torch.float32, device=device),
            tokens=torch.full((num_requests, num_candidates), -1, dtype=torch.int32, device=device),
            expanded=torch.full((num_requests, num_nodes), -1, dtype=torch.int32, device=device),
            parents=torch.full((num_requests, num_nodes), -1, dtype=torch.int32, device=device),
        )

    def first(self, num_requests: int) -> "TreeTables":
        """Return views of the first requests' rows."""
        return TreeTables(*(table[:num_requests] for table in self))


def _random_children(make: Inputs, num_requests: int, k: int, level: int) -> tuple[Tensor, Tensor]:
    """Return `logprobs` and `ids` for `grow_tree`. The scores are multiples of a half, so that some tie."""
    num_nodes = num_requests * k if level else num_requests
    logprobs = -make.below(4, num_nodes, k).float().sort().values / 2
    return logprobs, make.below(99, num_nodes, k)


def _random_trees(make: Inputs, num_requests: int, max_depth: int, k: int, depth: int) -> TreeTables:
    """Return tables in which `depth` levels have grown."""
    tables = TreeTables.allocate(num_requests, max_depth, k, make.device)
    for level in range(depth):
        grow_tree(*_random_children(make, num_requests, k, level), *tables, level)
    return tables


def _grow_samples(make: Inputs) -> Iterator[Sample]:
    cases = [(4, 6, 10, 3)] if make.full_size else [(1, 2, 2, 0), (3, 4, 3, 2)]
    for num_requests, max_depth, k, level in cases:
        tables = _random_trees(make, num_requests, max_depth, k, level)
        logprobs, ids = _random_children(make, num_requests, k, level)
        yield Sample(f"{num_requests}x{k} level {level}", (logprobs, ids, *tables, level))


def _empty_level(logprobs: Tensor, ids: Tensor, scores: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Return empty outputs of `grow_tree`."""
    num_requests = len(scores)
    k = ids.shape[1]
    return ids.new_empty(num_requests, k), ids.new_empty(num_requests * k)


@op(
    samples=_grow_samples,
    cost=lambda logprobs, *_: Cost(4 * logprobs.nbytes, 0),
    mutates=("scores", "tokens", "expanded", "parents"),
    fake=_empty_level,
    key=lambda *_: Key("any", 1),
    realize=lambda make, *_: next(_grow_samples(make)),
)
def grow_tree(
    logprobs: Tensor, ids: Tensor, scores: Tensor, tokens: Tensor, expanded: Tensor, parents: Tensor, level: int
) -> tuple[Tensor, Tensor]:
    """Enter the children of a level's nodes as candidates, and choose the k best as the next level's nodes.

    logprobs, ids [requests * the level's nodes, k]: each node's k best children. Level 0 has one node, the root.
    scores, tokens, expanded, parents: the `TreeTables`, which are updated.

    Return the next level's tokens [requests, k], and the row of `logprobs` [requests * k] that each came from.
    """
    num_requests = len(scores)
    k = ids.shape[1]
    first_node = max(1 + (level - 1) * k, 0)
    stop_node = 1 + level * k

    if level:
        node_scores = scores.gather(1, expanded[:, first_node:stop_node].long())
    else:
        node_scores = scores.new_zeros(num_requests, 1)
    child_scores = (node_scores[:, :, None] + logprobs.view(num_requests, -1, k)).flatten(1)
    child_ids = ids.view(num_requests, -1)
    scores[:, first_node * k : stop_node * k] = child_scores
    tokens[:, first_node * k : stop_node * k] = child_ids

    child_scores[:, 0] = torch.inf  # the chain of best children goes on
    best = child_scores.argsort(dim=1, descending=True, stable=True)[:, :k]
    expanded[:, stop_node : stop_node + k] = first_node * k + best
    parents[:, stop_node : stop_node + k] = first_node + best // k

    first_rows = (stop_node - first_node) * torch.arange(num_requests, device=ids.device)
    origins = first_rows[:, None] + best // k
    return child_ids.gather(1, best), origins.int().flatten()


@jit("level")
def _grow_tree(
    logprobs: tl.tensor,
    ids: tl.tensor,
    scores: tl.tensor,
    tokens: tl.tensor,
    expanded: tl.tensor,
    parents: tl.tensor,
    level: tl.tensor,
    next_ids: tl.tensor,
    origins: tl.tensor,
    NODES: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Run one program for each request, with a lane for each child of the level's nodes."""
    request = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    first_node = tl.maximum(1 + (level - 1) * K, 0)
    stop_node = 1 + level * K
    num_children = (stop_node - first_node) * K
    candidates_offset = request * (NODES - K) * K
    nodes_offset = request * NODES
    children_offset = request * num_children
    is_child = lanes < num_children

    has_scored_parent = is_child & (level > 0)
    parent_candidates = tl.load(expanded + nodes_offset + first_node + lanes // K, mask=has_scored_parent, other=0)
    child_scores = tl.load(scores + candidates_offset + parent_candidates, mask=has_scored_parent, other=0.0)
    child_scores += tl.load(logprobs + children_offset + lanes, mask=is_child, other=NEVER)
    tl.store(scores + candidates_offset + first_node * K + lanes, child_scores, mask=is_child)
    child_ids = tl.load(ids + children_offset + lanes, mask=is_child)
    tl.store(tokens + candidates_offset + first_node * K + lanes, child_ids, mask=is_child)

    child_scores = tl.where(lanes == 0, _ALWAYS, child_scores)
    for rank in range(K):
        best = tl.min(tl.where(child_scores == tl.max(child_scores, 0), lanes, num_children - 1), 0)
        child_scores = tl.where(lanes == best, NEVER, child_scores)
        tl.store(expanded + nodes_offset + stop_node + rank, first_node * K + best)
        tl.store(parents + nodes_offset + stop_node + rank, first_node + best // K)
        tl.store(next_ids + request * K + rank, tl.load(ids + children_offset + best))
        tl.store(origins + request * K + rank, request * (stop_node - first_node) + best // K)


@grow_tree.implementation("triton")
def _launch_grow(
    logprobs: Tensor, ids: Tensor, scores: Tensor, tokens: Tensor, expanded: Tensor, parents: Tensor, level: int
) -> tuple[Tensor, Tensor]:
    """Launch `_grow_tree` with one warp for each request."""
    num_requests, num_nodes = expanded.shape
    k = ids.shape[1]
    next_ids, origins = _empty_level(logprobs, ids, scores)
    args = logprobs, ids, scores, tokens, expanded, parents, level, next_ids, origins
    block = max(next_power_of_2(k * k), 32)
    launch(_grow_tree, (num_requests,), *args, NODES=num_nodes, K=k, BLOCK=block, num_warps=1)
    return next_ids, origins


def _prune_samples(make: Inputs) -> Iterator[Sample]:
    cases = [(4, 6, 10, 6, 32)] if make.full_size else [(1, 2, 2, 1, 3), (3, 4, 3, 3, 9), (2, 4, 3, 4, 5)]
    for num_requests, max_depth, k, depth, num_nodes in cases:
        tables = _random_trees(make, num_requests, max_depth, k, depth)
        roots = make.below(99, num_requests)
        args = roots, tables.scores, tables.tokens, tables.expanded, k, depth, num_nodes
        yield Sample(f"{num_requests}x{num_nodes} of depth {depth}", args)


def _empty_tree(
    roots: Tensor, scores: Tensor, tokens: Tensor, expanded: Tensor, k: int, depth: int, num_nodes: int
) -> tuple[Tensor, Tensor]:
    """Return empty outputs of `prune_tree`."""
    return roots.new_empty(len(roots), num_nodes), roots.new_empty(len(roots), num_nodes)


@op(
    samples=_prune_samples,
    cost=lambda roots, scores, *_: Cost(2 * scores.nbytes, 0),
    fake=_empty_tree,
    key=lambda *_: Key("any", 1),
    realize=lambda make, *_: next(_prune_samples(make)),
)
def prune_tree(
    roots: Tensor, scores: Tensor, tokens: Tensor, expanded: Tensor, k: int, depth: int, num_nodes: int
) -> tuple[Tensor, Tensor]:
    """Return the tokens and parents [requests, num_nodes] of the root and the best candidates of `depth` levels.

    The candidates keep their order. None scores above its parent, and ties go to the earlier, so they form a tree.

    roots [requests]: the roots' tokens.
    scores, tokens, expanded: those of the `TreeTables`.
    """
    num_candidates = (1 + (depth - 1) * k) * k
    ranking = scores[:, :num_candidates].clone()
    # The chain of best children is always kept: the root's first child, and that of each level's first node.
    ranking[:, 0] = torch.inf
    ranking[:, k :: k * k] = torch.inf
    kept = ranking.argsort(dim=1, descending=True, stable=True)[:, : num_nodes - 1].sort().values

    # A candidate's place in the pruned tree is the number of kept candidates up to it. The root's (-1) is thus 0.
    parent_candidates = expanded.gather(1, kept // k)
    parents = (kept[:, None] <= parent_candidates[:, :, None]).sum(2)
    root_parents = torch.full_like(roots[:, None], -1)
    return torch.cat([roots[:, None], tokens.gather(1, kept)], 1), torch.cat([root_parents, parents], 1).int()


@jit("depth", "num_nodes")
def _prune_tree(
    roots: tl.tensor,
    scores: tl.tensor,
    tokens: tl.tensor,
    expanded: tl.tensor,
    depth: tl.tensor,
    num_nodes: tl.tensor,
    ids: tl.tensor,
    parents: tl.tensor,
    NODES: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Run one program for each request, with a lane for each candidate."""
    request = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    candidates_offset = request * (NODES - K) * K
    out_offset = request * num_nodes
    is_candidate = lanes < (1 + (depth - 1) * K) * K

    ranking = tl.load(scores + candidates_offset + lanes, mask=is_candidate, other=NEVER)
    is_on_best_chain = (lanes == 0) | (lanes % (K * K) == K)
    ranking = tl.where(is_candidate & is_on_best_chain, _ALWAYS, ranking)
    for _ in range(num_nodes - 1):  # take the best that is left, and mark it as NEVER
        best = tl.min(tl.where(ranking == tl.max(ranking, 0), lanes, BLOCK), 0)
        ranking = tl.where(lanes == best, NEVER, ranking)

    is_kept = is_candidate & (ranking == NEVER)
    places = tl.cumsum(is_kept.to(tl.int32), 0)
    is_kept = is_kept & (places < num_nodes)
    parent_candidates = tl.load(expanded + request * NODES + lanes // K, mask=is_kept, other=-1)
    kept_ids = tl.load(tokens + candidates_offset + lanes, mask=is_kept)
    tl.store(ids + out_offset + places, kept_ids, mask=is_kept)
    parent_places = tl.where(parent_candidates < 0, 0, tl.gather(places, tl.maximum(parent_candidates, 0), 0))
    tl.store(parents + out_offset + places, parent_places, mask=is_kept)
    tl.store(ids + out_offset, tl.load(roots + request))
    tl.store(parents + out_offset, -1)


@prune_tree.implementation("triton")
def _launch_prune(
    roots: Tensor, scores: Tensor, tokens: Tensor, expanded: Tensor, k: int, depth: int, num_nodes: int
) -> tuple[Tensor, Tensor]:
    """Launch `_prune_tree` with one program for each request."""
    ids, parents = _empty_tree(roots, scores, tokens, expanded, k, depth, num_nodes)
    block = max(next_power_of_2(scores.shape[1]), 32)
    num_warps = min(max(block // 256, 1), 8)
    args = roots, scores, tokens, expanded, depth, num_nodes, ids, parents
    launch(_prune_tree, (len(roots),), *args, NODES=expanded.shape[1], K=k, BLOCK=block, num_warps=num_warps)
    return ids, parents
