"""The rows of n-gram embeddings: hashes of each token with the tokens before it, read from the device's token table.

For a token at `index` of its request, and an embedding table of n-grams that has `table_rows` rows:

    row = sum(tokens[index - back] * vocab**back for back in range(n)) % table_rows
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.kernels.attention.op import random_parents, tree_distances
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, op

_SAMPLE_END_ID = 2


class _Hashing(NamedTuple):
    """The op's arguments that describe a model's tables."""

    vocab: int
    size: int
    order: int
    splits: int


def _sample(
    make: Inputs, query_lens: list[int], padding: int, hashing: _Hashing, num_nodes: int = 0, is_tree: bool = False
) -> Sample:
    """Return a step with one padding request. With `num_nodes`, a request's queries are the last of so many drafts."""
    num_requests = len(query_lens)
    lens = make.ints([*query_lens, 0])
    seq_lens = lens.clamp(min=num_nodes) + make.below(6, num_requests + 1)
    seq_lens[lens == 0] = 0

    def random_ids(*shape: int) -> Tensor:
        """Return token ids of which one in 16 is the end id, and one in 16 is negative."""
        kind = make.below(16, *shape)
        return make.below(hashing.vocab, *shape).masked_fill(kind == 0, _SAMPLE_END_ID).masked_fill(kind == 1, -1)

    ids = random_ids(sum(query_lens) + padding)
    tree = None
    if is_tree:
        masks = [tree_distances(random_parents(make, num_nodes))[num_nodes - query_len :] for query_len in query_lens]
        tree = make.ints(torch.cat([*masks, torch.zeros(padding, num_nodes, dtype=torch.int32)]))
    query_starts = torch.cat([make.ints([0]), lens.cumsum(0, dtype=torch.int32)])
    tokens = random_ids(num_requests + 1, max(*query_lens, num_nodes) + 6)
    rows = make.shuffled(num_requests + 1)
    nodes = random_ids(num_requests + 1, num_nodes) if num_nodes else None

    name = f"{len(ids)} tokens of {num_requests}"
    if num_nodes:
        name += f", {num_nodes} nodes"
    if is_tree:
        name += " in a tree"
    return Sample(name, (ids, tokens, rows, query_starts, seq_lens, nodes, tree, *hashing, _SAMPLE_END_ID))


def _samples(make: Inputs) -> Iterator[Sample]:
    hashing = _Hashing(vocab=131072, size=78 * 131072, order=4, splits=4)
    if make.full_size:
        yield _sample(make, [1, 1900, 70], 77, hashing)
        yield _sample(make, [32] * 7, 32, hashing, num_nodes=32, is_tree=True)
        return
    yield _sample(make, [1, 0, 40, 2], 3, hashing)
    yield _sample(make, [1, 1], 1, _Hashing(vocab=50, size=70, order=3, splits=1), num_nodes=3)
    yield _sample(make, [6, 6], 6, _Hashing(vocab=50, size=70, order=5, splits=2), num_nodes=9, is_tree=True)


def _key(
    ids: Tensor, tokens: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor,
    nodes: Tensor | None, tree: Tensor | None, vocab: int, size: int, order: int, splits: int, end: int,
) -> Key:  # fmt: skip
    family = f"{order}-grams x{splits}"
    if tree is not None:
        family += " tree"
    elif nodes is not None:
        family += " chain"
    return Key.of(family, len(ids))


def _realize(
    make: Inputs, ids: Tensor, tokens: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor,
    nodes: Tensor | None, tree: Tensor | None, vocab: int, size: int, order: int, splits: int, end: int,
) -> Sample:  # fmt: skip
    num_requests = min(len(rows), len(ids))
    query_len, padding = divmod(len(ids), num_requests)
    num_nodes = 0 if nodes is None else nodes.shape[1]
    hashing = _Hashing(vocab, size, order, splits)
    return _sample(make, [query_len] * num_requests, padding, hashing, num_nodes, is_tree=tree is not None)


def _cost(ids: Tensor, *args: Any) -> Cost:
    *_, order, splits, _end = args
    num_tables = (order - 1) * splits
    return Cost(4 * len(ids) * (order + num_tables), 0)


@op(samples=_samples, cost=_cost, key=_key, realize=_realize)
def hash_ngrams(
    ids: Tensor, tokens: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor,
    nodes: Tensor | None, tree: Tensor | None, vocab: int, size: int, order: int, splits: int, end: int,
) -> Tensor:  # fmt: skip
    """Return [tokens, tables]: each token's row in each of (order - 1) * splits embedding tables, laid end to end.

    Table t has size + 2t + 1 rows, and takes n-grams of 2 + t // splits tokens. An n-gram is a number in base `vocab`
    whose last digit is the token itself, and its row is that number modulo the table's rows. Going back, an n-gram
    stops short of an `end` id, a negative id or the request's start. Padding has no earlier tokens.

    ids: [tokens]; the step's token ids
    tokens: [table rows, context]; the earlier ids, found by `rows`, `query_starts` and `seq_lens` as in `attention`
    nodes: [requests, nodes]; in a speculative step, the ids in each request's last slots. The first is the root, which
        is also in `tokens`. A draft token's earlier tokens are its ancestors.
    tree: [tokens, nodes]; attention's mask, with the distance up to each ancestor. Without it the nodes are a chain.
    """
    step_tokens = torch.arange(len(ids), device=ids.device)
    steps_back = torch.arange(1, order, device=ids.device)
    request = (step_tokens[:, None] >= query_starts[1:-1]).sum(1)
    seq_len = seq_lens[request]
    is_real = step_tokens < query_starts[-1]
    index = seq_len - query_starts[request + 1] + step_tokens
    if nodes is not None:
        root_index = seq_len - nodes.shape[1]
        depth = index - root_index if tree is None else tree[:, 0]
        index = root_index + depth

    # earlier_ids is [tokens, order - 1], nearest first.
    earlier_index = index[:, None] - steps_back
    earlier_ids = tokens[rows[request, None], earlier_index.clamp(0, tokens.shape[1] - 1)]
    if nodes is not None:
        if tree is None:
            ancestors = depth[:, None] - steps_back
        else:
            ancestors = (tree[:, None] == steps_back[:, None]).int().argmax(2)
        ancestor_ids = nodes[request[:, None], ancestors.clamp(0, nodes.shape[1] - 1)]
        earlier_ids = ancestor_ids.where(steps_back < depth[:, None], earlier_ids)
    is_usable = is_real[:, None] & (earlier_index >= 0) & (earlier_ids >= 0) & (earlier_ids != end)
    digits = earlier_ids * is_usable.cumprod(1)  # zero from the first unusable one on

    tables = torch.arange((order - 1) * splits, device=ids.device)
    table_rows = size + 2 * tables + 1
    table_starts = tables * (size + tables)
    number = ids.clamp(min=0)[:, None]
    power = torch.ones_like(tables)
    for back, digit in enumerate(digits.unbind(1)):
        power = power * vocab % table_rows
        reaches_this_far = tables // splits >= back
        number = number + digit[:, None] * power.where(reaches_this_far, 0)
    return (number % table_rows + table_starts).int()


@jit("count", "num_requests", "num_nodes", "nodes_stride")
def _hash_ngrams(
    ids: tl.tensor, tokens: tl.tensor, rows: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor, nodes: tl.tensor,
    tree: tl.tensor, out: tl.tensor, count: tl.tensor, num_requests: tl.tensor, num_nodes: tl.tensor,
    nodes_stride: tl.tensor, tokens_stride: tl.tensor,
    VOCAB: tl.constexpr, SIZE: tl.constexpr, ORDER: tl.constexpr, SPLITS: tl.constexpr, END: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program hashes BLOCK of the step's tokens for every table."""
    step_tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tables = tl.arange(0, BLOCK_T)
    is_real = step_tokens < tl.load(query_starts + num_requests)

    # Bisect for the last request that starts at or before each token.
    request = tl.zeros([BLOCK], tl.int32)
    range_len = num_requests
    while range_len > 1:
        middle = request + range_len // 2
        request = tl.where(tl.load(query_starts + middle) <= step_tokens, middle, request)
        range_len -= range_len // 2

    seq_len = tl.load(seq_lens + request)
    row_tokens = tokens + tl.load(rows + request) * tokens_stride
    index = seq_len - tl.load(query_starts + request + 1) + step_tokens
    depth = tl.zeros([BLOCK], tl.int32)  # below the root, for a draft token
    if tree is not None:
        depth = tl.load(tree + step_tokens * num_nodes, mask=is_real, other=0)
        index = seq_len - num_nodes + depth
    elif nodes is not None:
        depth = index - seq_len + num_nodes

    table_rows = (SIZE + 2 * tables + 1).to(tl.int64)
    power = tl.full([BLOCK_T], 1, tl.int64)
    is_unbroken = is_real  # nothing has cut the n-gram short yet
    token_ids = tl.maximum(tl.load(ids + step_tokens, mask=step_tokens < count, other=0), 0)
    number = token_ids.to(tl.int64)[:, None] * power[None, :]
    for back in tl.static_range(1, ORDER):
        # The earlier token is either in the token table or a draft token. The other load gives 0.
        is_unbroken = is_unbroken & (index >= back)
        earlier_id = tl.load(row_tokens + index - back, mask=is_unbroken & (depth <= back), other=0)
        if nodes is not None:
            is_draft = is_unbroken & (depth > back)
            ancestor = depth - back
            if tree is not None:
                ancestor = tl.zeros([BLOCK], tl.int32)
                for first_node in range(0, num_nodes, BLOCK_N):
                    node = first_node + tl.arange(0, BLOCK_N)[None, :]
                    tree_mask = is_draft[:, None] & (node < num_nodes)
                    distances = tl.load(tree + step_tokens[:, None] * num_nodes + node, mask=tree_mask, other=0)
                    ancestor += tl.sum(tl.where(distances == back, node, 0), 1)
            earlier_id += tl.load(nodes + request * nodes_stride + ancestor, mask=is_draft, other=0)
        is_unbroken = is_unbroken & (earlier_id >= 0) & (earlier_id != END)
        power = power * VOCAB % table_rows
        is_digit = is_unbroken[:, None] & (tables >= (back - 1) * SPLITS)[None, :]
        number += tl.where(is_digit, earlier_id.to(tl.int64)[:, None] * power[None, :], 0)

    num_tables: tl.constexpr = (ORDER - 1) * SPLITS
    table_starts = tables * (SIZE + tables)
    hashed = (number % table_rows[None, :]).to(tl.int32) + table_starts[None, :]
    out_mask = (step_tokens < count)[:, None] & (tables < num_tables)[None, :]
    tl.store(out + step_tokens[:, None] * num_tables + tables[None, :], hashed, mask=out_mask)


@hash_ngrams.implementation("triton", space=Space(BLOCK=(32, 16, 128), num_warps=(4, 2)))
def _launch(
    ids: Tensor, tokens: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, nodes: Tensor | None,
    tree: Tensor | None, vocab: int, size: int, order: int, splits: int, end: int, config: Config,
) -> Tensor:  # fmt: skip
    """Launch a program for every BLOCK tokens of the step."""
    num_tables = (order - 1) * splits
    out = ids.new_empty(len(ids), num_tables)
    num_nodes = 0 if nodes is None else nodes.shape[1]
    nodes_stride = 0 if nodes is None else nodes.stride(0)
    grid = (cdiv(len(ids), config["BLOCK"]),)
    launch(
        _hash_ngrams, grid, ids, tokens, rows, query_starts, seq_lens, nodes, tree, out,
        len(ids), len(rows), num_nodes, nodes_stride, tokens.stride(0),
        VOCAB=vocab, SIZE=size, ORDER=order, SPLITS=splits, END=end, BLOCK_T=next_power_of_2(num_tables), BLOCK_N=32,
        **config,
    )  # fmt: skip
    return out
