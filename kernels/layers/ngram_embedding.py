"""The rows of n-gram embeddings: hashes of each token with its predecessors, which lie in the device's token table."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.attention.op import random_parents, tree_distances
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, op

_END = 2


def _sample(
    make: Inputs, query_lens: list[int], padding: int, hashing: tuple[int, ...], nodes: int = 0, branches: bool = False
) -> Sample:
    """With `nodes`, each request's queries are the last of that many drafts."""
    count, vocab, lens = len(query_lens), hashing[0], make.ints([*query_lens, 0])
    seq_lens = (lens.clamp(min=nodes) + make.below(6, count + 1)) * (lens > 0)

    def drawn(*shape: int) -> Tensor:
        special = make.below(16, *shape)
        return make.below(vocab, *shape).masked_fill(special == 0, _END).masked_fill(special == 1, -1)

    ids, tree = drawn(sum(query_lens) + padding), None
    if branches:
        masks = [tree_distances(random_parents(make, nodes))[nodes - queries :] for queries in query_lens]
        tree = make.ints(torch.cat([*masks, torch.zeros(padding, nodes, dtype=torch.int32)]))
    starts = torch.cat([make.ints([0]), lens.cumsum(0, dtype=torch.int32)])
    layout = drawn(count + 1, max(*query_lens, nodes) + 6), make.shuffled(count + 1), starts, seq_lens
    args = ids, *layout, drawn(count + 1, nodes) if nodes else None, tree, *hashing, _END
    return Sample(f"{len(ids)} tokens of {count}{f', {nodes} nodes' * bool(nodes)}{' in a tree' * branches}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    hashing = (131072, 78 * 131072, 4, 4)
    if make.full_size:
        yield _sample(make, [1, 1900, 70], 77, hashing)
        yield _sample(make, [32] * 7, 32, hashing, 32, True)
        return
    yield _sample(make, [1, 0, 40, 2], 3, hashing)
    yield _sample(make, [1, 1], 1, (50, 70, 3, 1), 3)
    yield _sample(make, [6, 6], 6, (50, 70, 5, 2), 9, True)


def _key(ids: Tensor, *args: Any) -> Key:
    *_, nodes, tree, _, _, order, splits, _ = args
    drafts = " tree" if tree is not None else " chain" * (nodes is not None)
    return Key.of(f"{order}-grams x{splits}{drafts}", len(ids))


def _realize(make: Inputs, ids: Tensor, *args: Any) -> Sample:
    _, rows, _, _, nodes, tree, *hashing, _ = args
    count = min(len(rows), len(ids))
    width = 0 if nodes is None else nodes.shape[1]
    return _sample(make, [len(ids) // count] * count, len(ids) % count, tuple(hashing), width, tree is not None)


def _cost(ids: Tensor, *args: Any) -> Cost:
    order, splits, _ = args[-3:]
    return Cost(4 * len(ids) * (order + (order - 1) * splits), 0)


@op(samples=_samples, cost=_cost, key=_key, realize=_realize)
def hash_ngrams(
    ids: Tensor, tokens: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor,
    nodes: Tensor | None, tree: Tensor | None, vocab: int, size: int, order: int, splits: int, end: int,
) -> Tensor:  # fmt: skip
    """For a step's ids [tokens], their rows [tokens, (order - 1) * splits] of as many tables, laid end to end.

    Table t has size + 2t + 1 rows, and takes n-grams of 2 + t // splits tokens. An n-gram is a number in base `vocab`
    whose last digit is the token itself, and its row is that number modulo the table's rows. Nothing counts from an
    earlier `end` or negative id back, nor before a request's start; padding has no predecessors.

    Predecessors are in tokens [table rows, context], by rows, query_starts and seq_lens as in `attention`. In a step of
    drafts they are a token's ancestors: nodes [requests, nodes] has the ids of each request's last slots, of which the
    first is its root, in the table. They form a chain, or else tree [tokens, nodes] is attention's mask.
    """
    place, backs = torch.arange(len(ids), device=ids.device), torch.arange(1, order, device=ids.device)
    request = (place[:, None] >= query_starts[1:-1]).sum(1)
    length, is_real = seq_lens[request], place < query_starts[-1]
    index = length - query_starts[request + 1] + place
    if nodes is not None:
        root = length - nodes.shape[1]
        depth = index - root if tree is None else tree[:, 0]
        index = root + depth
    sources = index[:, None] - backs
    earlier = tokens[rows[request, None], sources.clamp(0, tokens.shape[1] - 1)]
    if nodes is not None:
        above = depth[:, None] - backs if tree is None else (tree[:, None] == backs[:, None]).int().argmax(2)
        earlier = nodes[request[:, None], above.clamp(0, nodes.shape[1] - 1)].where(backs < depth[:, None], earlier)
    counts = (is_real[:, None] & (sources >= 0) & (earlier >= 0) & (earlier != end)).cumprod(1)

    table = torch.arange((order - 1) * splits, device=ids.device)
    sizes, total, power = size + 2 * table + 1, ids.clamp(min=0)[:, None], torch.ones_like(table)
    for back, digits in enumerate((earlier * counts).unbind(1)):
        power = power * vocab % sizes
        total = total + digits[:, None] * (power * (table // splits >= back))
    return (total % sizes + table * (size + table)).int()


@jit("count", "requests", "width", "nodes_stride")
def _hash_ngrams(
    ids: tl.tensor, tokens: tl.tensor, rows: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor, nodes: tl.tensor,
    tree: tl.tensor, out: tl.tensor, count: tl.tensor, requests: tl.tensor, width: tl.tensor, nodes_stride: tl.tensor,
    tokens_stride: tl.tensor, VOCAB: tl.constexpr, SIZE: tl.constexpr, ORDER: tl.constexpr, SPLITS: tl.constexpr,
    END: tl.constexpr, BLOCK: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    place, table = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, BLOCK_T)
    is_real = place < tl.load(query_starts + requests)
    request, span = tl.zeros([BLOCK], tl.int32), requests
    while span > 1:  # the last request that starts at or before each token
        middle = request + span // 2
        request = tl.where(tl.load(query_starts + middle) <= place, middle, request)
        span -= span // 2
    length, own = tl.load(seq_lens + request), tokens + tl.load(rows + request) * tokens_stride
    index, depth = length - tl.load(query_starts + request + 1) + place, tl.zeros([BLOCK], tl.int32)
    if tree is not None:
        depth = tl.load(tree + place * width, mask=is_real, other=0)
        index = length - width + depth
    elif nodes is not None:
        depth = index - length + width

    sizes, power, goes_on = (SIZE + 2 * table + 1).to(tl.int64), tl.full([BLOCK_T], 1, tl.int64), is_real
    total = tl.maximum(tl.load(ids + place, mask=place < count, other=0), 0).to(tl.int64)[:, None] * power[None, :]
    for back in tl.static_range(1, ORDER):
        goes_on = goes_on & (index >= back)
        earlier = tl.load(own + index - back, mask=goes_on & (depth <= back), other=0)
        if nodes is not None:
            is_draft, above = goes_on & (depth > back), depth - back
            if tree is not None:
                above = tl.zeros([BLOCK], tl.int32)
                for first in range(0, width, BLOCK_N):
                    node = first + tl.arange(0, BLOCK_N)[None, :]
                    distances = tl.load(tree + place[:, None] * width + node, is_draft[:, None] & (node < width), 0)
                    above += tl.sum(tl.where(distances == back, node, 0), 1)
            earlier += tl.load(nodes + request * nodes_stride + above, mask=is_draft, other=0)
        goes_on = goes_on & (earlier >= 0) & (earlier != END)
        power = power * VOCAB % sizes
        counts = goes_on[:, None] & (table >= (back - 1) * SPLITS)[None, :]
        total += tl.where(counts, earlier.to(tl.int64)[:, None] * power[None, :], 0)
    tables: tl.constexpr = (ORDER - 1) * SPLITS
    hashed = (total % sizes[None, :]).to(tl.int32) + (table * (SIZE + table))[None, :]
    tl.store(
        out + place[:, None] * tables + table[None, :], hashed, (place < count)[:, None] & (table < tables)[None, :]
    )


@hash_ngrams.implementation("triton", space=Space(BLOCK=(32, 16, 128), num_warps=(4, 2)))
def _launch(
    ids: Tensor, tokens: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, nodes: Tensor | None,
    tree: Tensor | None, vocab: int, size: int, order: int, splits: int, end: int, config: Config,
) -> Tensor:  # fmt: skip
    out = ids.new_empty(len(ids), (order - 1) * splits)
    width, stride = (0, 0) if nodes is None else (nodes.shape[1], nodes.stride(0))
    launch(
        _hash_ngrams, (cdiv(len(ids), config["BLOCK"]),), ids, tokens, rows, query_starts, seq_lens, nodes, tree, out,
        len(ids), len(rows), width, stride, tokens.stride(0), VOCAB=vocab, SIZE=size, ORDER=order, SPLITS=splits,
        END=end, BLOCK_T=next_power_of_2(out.shape[1]), BLOCK_N=32, **config,
    )  # fmt: skip
    return out
