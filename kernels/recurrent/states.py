"""Where the ops of recurrent layers find a request's state, and where they leave it.

A page holds one state: that after the last token written in the page's span. For positions [s, e) an op starts from
zeros if s is 0, and else from column (s - 1) // page_size of the request's row. It writes the last state to column
c = (e - 1) // page_size. If position c * page_size - 1 is one of its own, the state after it goes to column c - 1, as a
snapshot for the prefix cache. No other column need have a page. The source may be a target too.

Such an op's last arguments are the fields of `Places`.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.kernels.attention.op import random_parents, tree_distances
from tritium.kernels.runtime.language import cdiv, jit, tl
from tritium.kernels.runtime.registry import Inputs

MAX_NODES = 64  # of a tree of drafts, which is one chunk
_SEARCHED_REQUESTS = tl.constexpr(256)


class Run(NamedTuple):
    """One request's part of a step."""

    tokens: Sequence[int]  # their places in the step
    source: int | None  # the page to start from
    targets: list[tuple[int, int]]  # after how many of the tokens a state is written, and to which page


class Places(NamedTuple):
    """The first five are as in `attention`."""

    page_ids: Tensor
    rows: Tensor
    query_starts: Tensor
    seq_lens: Tensor
    uniform: bool
    page_size: int
    writes: bool = True  # a step that verifies drafts writes no state
    tree: Tensor | None = None  # [tokens, nodes], as in `attention`: in such a step, a token follows its parent
    # [requests, levels], as in `compact_cache`: after such a step, only these tokens count, and the output is empty.
    path: Tensor | None = None

    @property
    def kind(self) -> str:
        if self.writes:
            return "commit" if self.path is not None else "decode" if self.uniform else "ragged"
        return "chain" if self.tree is None else "tree"

    def runs(self) -> Iterator[Run]:
        starts, size, table = self.query_starts.tolist(), self.page_size, self.page_ids
        paths = [] if self.path is None else self.path.tolist()
        for i, (row, length) in enumerate(zip(self.rows.tolist(), self.seq_lens.tolist(), strict=True)):
            if count := starts[i + 1] - starts[i]:
                tokens: Sequence[int] = sorted(set(paths[i])) if paths else range(starts[i], starts[i + 1])
                first = length - count
                column = (first + len(tokens) - 1) // size
                ends = [(column * size - first, column - 1), (len(tokens), column)] if self.writes else []
                targets = [(done, int(table[row, each])) for done, each in ends if done > 0]
                yield Run(tokens, int(table[row, (first - 1) // size]) if first else None, targets)

    def traffic(self) -> tuple[int, int]:
        """The tokens that count, and the states that are read or written."""
        runs = list(self.runs())
        return sum(len(run.tokens) for run in runs), sum((run.source is not None) + len(run.targets) for run in runs)


class Scene(NamedTuple):
    """A step to make samples for."""

    kind: str  # as `Places.kind`
    query_lens: Sequence[int]
    seq_lens: Sequence[int]
    page_size: int = 16
    padding: int = 1  # tokens, and as many requests

    @staticmethod
    def like(make: Inputs, tokens: int, traced: Places) -> "Scene":
        """Of a traced call's shape class."""
        kind, typical, requests = traced.kind, max(make.context, 2), len(traced.rows)
        if kind in ("chain", "tree", "commit"):
            return Scene(kind, [tokens // requests] * requests, [typical + tokens] * requests, traced.page_size, 0)
        padding = int(make.mixed and tokens > 2)
        decodes = tokens - padding if traced.uniform else min((tokens - padding - 1) // 2, 32) * make.mixed
        chunks = [min(typical, tokens - padding - start) for start in range(decodes, tokens - padding, typical)]
        return Scene(kind, [1] * decodes + chunks, [typical] * (decodes + len(chunks)), traced.page_size, padding)

    @property
    def tokens(self) -> int:
        return sum(self.query_lens) + self.padding

    def build(self, make: Inputs, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Places]:
        """A pool of scattered pages. Columns that a request must not touch name its last page, which holds NaN."""
        count, size, pad = len(self.query_lens), self.page_size, [0] * self.padding
        owned = []
        for queries, length in zip(self.query_lens, self.seq_lens, strict=True):
            first, last = length - queries, (length - 1) // size
            written = range(max(first // size, 0 if self.kind == "commit" else last - 1), last + 1)
            owned.append(sorted({*written, *[(first - 1) // size] * bool(first)}))
        pages, rows = make.shuffled(sum(map(len, owned))), make.shuffled(count + 1)[:count]
        pool = make.normal(len(pages) + 1, *shape, dtype=dtype)
        page_ids = pages.new_full((count + 1, 16 * cdiv(max(self.seq_lens), 16 * size)), len(pages))
        pool[-1] = torch.nan
        for row, columns, own in zip(rows.tolist(), owned, pages.split([*map(len, owned)]), strict=True):
            page_ids[row, columns] = own
        starts, tree, path = [0, *accumulate(self.query_lens)], None, None
        if self.kind in ("tree", "commit"):
            nodes = self.query_lens[0]
            trees = [tree_distances(random_parents(make, nodes)) for _ in range(count)]
            if self.kind == "tree":
                tree = torch.cat([*map(make.ints, trees), make.below(3, self.padding, nodes)])
            else:
                ends = (each[-1 - i % nodes] for i, each in enumerate(trees))
                walks = [((end >= 0).nonzero()[:, 0] + starts[i]).tolist() for i, end in enumerate(ends)]
                path = make.ints([(walk + walk[-1:] * nodes)[:nodes] for walk in walks + [[0]] * self.padding])
        layout = torch.cat([rows, make.ints(pad)]), make.ints(starts + starts[-1:] * self.padding)
        how: Any = self.kind == "decode", size, self.kind not in ("chain", "tree"), tree, path
        return pool, Places(page_ids, *layout, make.ints([*self.seq_lens, *pad]), *how)


def scenes(make: Inputs) -> list[Scene]:
    """One of each kind."""
    if make.full_size:
        drafts = [Scene(kind, [nodes] * 2, [3000, 70]) for kind, nodes in (("chain", 4), ("tree", 32), ("commit", 8))]
        return [Scene("decode", [1] * 15, range(1, 75, 5)), Scene("ragged", [1, 900, 100], [70, 900, 1111]), *drafts]
    if make.long:  # more requests than a program searches at a time
        return [Scene("ragged", [1] * 258 + [70, 2], [3] * 258 + [70, 5], 4)]
    drafts = [Scene(kind, [6] * 2, [9, 14], 4) for kind in ("chain", "tree", "commit")]
    return [Scene("decode", [1] * 3, [1, 5, 7], 4), Scene("ragged", [1, 70, 2], [9, 70, 5], 4), *drafts]


@jit()
def block_owner(
    query_starts: tl.tensor, num_requests: tl.tensor, block: tl.tensor, SIZE: tl.constexpr, SPARE: tl.constexpr
) -> Any:
    """A block's request, and its index there. Request r owns the blocks from query_starts[r] // SIZE + SPARE * r on,
    and the padding counts as one more request."""
    request = -1
    for base in range(0, num_requests + 1, _SEARCHED_REQUESTS):
        others = base + tl.arange(0, _SEARCHED_REQUESTS)
        starts = tl.load(query_starts + others, mask=others <= num_requests, other=0)
        request += tl.sum(((others <= num_requests) & (starts // SIZE + SPARE * others <= block)).to(tl.int32), 0)
    return request, block - tl.load(query_starts + request) // SIZE - SPARE * request


@jit()
def longer_requests(query_starts: tl.tensor, num_requests: tl.tensor, LEAST: tl.constexpr) -> Any:
    """A range that holds every request with at least so many tokens."""
    low, high = num_requests, 0
    for base in range(0, num_requests, _SEARCHED_REQUESTS):
        others = base + tl.arange(0, _SEARCHED_REQUESTS)
        starts, exists = query_starts + others, others < num_requests
        is_long = tl.load(starts + 1, mask=exists, other=0) - tl.load(starts, mask=exists, other=0) >= LEAST
        low = tl.minimum(low, tl.min(tl.where(is_long, others, num_requests), 0))
        high = tl.maximum(high, tl.max(tl.where(is_long, others + 1, 0), 0))
    return low, high


@jit()
def extent(
    query_starts: tl.tensor, seq_lens: tl.tensor, path: tl.tensor, levels: tl.tensor, request: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> Any:  # fmt: skip
    """A request's first place in the step, its first position, its tokens, and how many precede the snapshot."""
    begin = tl.load(query_starts + request)
    count = tl.load(query_starts + request + 1) - begin
    first = tl.load(seq_lens + request) - count
    if path is not None:
        count = tl.minimum(count, 1)
        for level in range(request * levels + 1, (request + 1) * levels):
            count += ((count > 0) & (tl.load(path + level) > tl.load(path + level - 1))).to(tl.int32)
    return begin, first, count, tl.maximum(tl.maximum(first + count - 1, 0) // PAGE_SIZE * PAGE_SIZE - first, 0)


@jit()
def page_before(pages: tl.tensor, position: tl.tensor, exists: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """The page of the state that precedes a position."""
    return tl.load(pages + (position - 1) // PAGE_SIZE, mask=exists, other=0).to(tl.int64)
