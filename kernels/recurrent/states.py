"""Where the ops of recurrent layers find a request's state, and where they leave it.

States are paged like the KV cache. A page holds one state: the one after the last token written in the page's span.
For a request's positions [start, end), an op does this with the columns of the request's row of the page table:

- It starts from zeros if `start` is 0, and else from the state in column (start - 1) // page_size.
- It writes the final state to column c = (end - 1) // page_size.
- If position c * page_size - 1 is among its own, it writes the state after it to column c - 1. That is a snapshot at a
  page boundary, for the prefix cache.

No other column need have a page. The page that is read may be written too.

Such an op's last arguments are the fields of `StateLayout`.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.kernels.attention.op import padded_requests, random_parents, random_tree_mask, tree_distances, typical_step
from tritium.kernels.runtime.language import cdiv, jit, tl
from tritium.kernels.runtime.registry import Inputs

MAX_NODES = 64  # of a tree of draft tokens, which is one chunk
_SEARCHED_REQUESTS = tl.constexpr(256)  # offsets that a program compares at a time


class StateWrite(NamedTuple):
    """A state that a request leaves in the pool."""

    num_tokens: int  # of the run, that come before it
    page: int


class Run(NamedTuple):
    """One request's part of a step."""

    tokens: Sequence[int]  # their indices in the step
    source: int | None  # the page to start from, or None to start from zeros
    writes: list[StateWrite]


class StateLayout(NamedTuple):
    """A step's layout, which says where states are read and written. The first five fields are as in `attention`."""

    page_ids: Tensor
    rows: Tensor
    query_starts: Tensor
    seq_lens: Tensor
    uniform: bool
    page_size: int
    writes: bool = True  # a step that verifies draft tokens writes no state
    tree: Tensor | None = None  # [tokens, nodes], as in `attention`: in such a step, a token follows its parent
    # [requests, levels], as in `compact_cache`: the accepted tokens of a verified step. Only these count, and the
    # output is empty.
    path: Tensor | None = None

    @property
    def kind(self) -> str:
        """The kind of step: "decode" or "ragged"; a "chain" or "tree" of draft tokens to verify; or their "commit"."""
        if not self.writes:
            return "chain" if self.tree is None else "tree"
        if self.path is not None:
            return "commit"
        return "decode" if self.uniform else "ragged"

    def runs(self) -> Iterator[Run]:
        """Yield each real request's tokens and pages. This reads the layout on the host."""
        starts = self.query_starts.tolist()
        paths = [] if self.path is None else self.path.tolist()
        for request, (row, seq_len) in enumerate(zip(self.rows.tolist(), self.seq_lens.tolist(), strict=True)):
            query_len = starts[request + 1] - starts[request]
            if not query_len:
                continue
            tokens: Sequence[int] = range(starts[request], starts[request + 1])
            if paths:
                tokens = sorted(set(paths[request]))
            prefix_len = seq_len - query_len
            source = int(self.page_ids[row, (prefix_len - 1) // self.page_size]) if prefix_len else None
            writes = []
            if self.writes:
                last_column = (prefix_len + len(tokens) - 1) // self.page_size
                snapshot_len = last_column * self.page_size - prefix_len
                if snapshot_len > 0:
                    writes.append(StateWrite(snapshot_len, int(self.page_ids[row, last_column - 1])))
                writes.append(StateWrite(len(tokens), int(self.page_ids[row, last_column])))
            yield Run(tokens, source, writes)

    def traffic(self) -> tuple[int, int]:
        """Return the number of tokens that count, and the number of states that are read or written."""
        num_tokens = 0
        num_states = 0
        for run in self.runs():
            num_tokens += len(run.tokens)
            num_states += len(run.writes)
            if run.source is not None:
                num_states += 1
        return num_tokens, num_states


class SampleBatch(NamedTuple):
    """The requests of a step that samples are made for."""

    kind: str  # as `StateLayout.kind`
    query_lens: Sequence[int]
    seq_lens: Sequence[int]
    page_size: int = 16
    padding: int = 1  # tokens, and as many requests

    @staticmethod
    def like(make: Inputs, num_tokens: int, traced: StateLayout) -> "SampleBatch":
        """Return a step with the tuning key of a traced call."""
        context_len = max(make.context, 2)
        if traced.kind in ("chain", "tree", "commit"):
            num_requests = len(traced.rows)
            query_lens = [num_tokens // num_requests] * num_requests
            return SampleBatch(traced.kind, query_lens, [context_len + num_tokens] * num_requests, traced.page_size, 0)
        # A recurrence's work does not depend on the context's length, so all requests have the same.
        step = typical_step(make, num_tokens, traced.uniform)
        return SampleBatch(
            traced.kind, step.query_lens, [context_len] * len(step.query_lens), traced.page_size, step.padding
        )

    @property
    def tokens(self) -> int:
        """The number of tokens, with padding."""
        return sum(self.query_lens) + self.padding

    def build(self, make: Inputs, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, StateLayout]:
        """Make a pool of states of this shape, and the step's layout on scattered pages of it.

        Columns that a request must not touch name the pool's last page, which holds NaN.
        """
        num_requests = len(self.query_lens)
        used_columns = [self._used_columns(request) for request in range(num_requests)]
        page_counts = [len(columns) for columns in used_columns]
        pages = make.shuffled(sum(page_counts))
        rows = make.shuffled(num_requests + 1)[:num_requests]
        pool = make.normal(len(pages) + 1, *shape, dtype=dtype)
        nan_page = len(pages)
        pool[nan_page] = torch.nan
        num_columns = 16 * cdiv(max(self.seq_lens), 16 * self.page_size)
        page_ids = pages.new_full((num_requests + 1, num_columns), nan_page)
        for row, columns, request_pages in zip(rows.tolist(), used_columns, pages.split(page_counts), strict=True):
            page_ids[row, columns] = request_pages

        tree = None
        if self.kind == "tree":
            tree = random_tree_mask(make, self.query_lens, self.query_lens[0], self.padding)
        path = self._random_paths(make) if self.kind == "commit" else None
        rows, query_starts, seq_lens = padded_requests(make, rows, self.query_lens, self.seq_lens, self.padding)
        uniform = self.kind == "decode"
        writes = self.kind not in ("chain", "tree")
        return pool, StateLayout(page_ids, rows, query_starts, seq_lens, uniform, self.page_size, writes, tree, path)

    def _used_columns(self, request: int) -> list[int]:
        """Return the columns of a request's row that an op may read or write."""
        prefix_len = self.seq_lens[request] - self.query_lens[request]
        first_written = prefix_len // self.page_size
        last_written = (self.seq_lens[request] - 1) // self.page_size
        if self.kind != "commit":  # an accepted path may end anywhere
            first_written = max(first_written, last_written - 1)
        columns = set(range(first_written, last_written + 1))
        if prefix_len:
            columns.add((prefix_len - 1) // self.page_size)
        return sorted(columns)

    def _random_paths(self, make: Inputs) -> Tensor:
        """Return `path` [requests, levels]: a walk from the root of a random tree, with its last token repeated."""
        num_nodes = self.query_lens[0]
        starts = [0, *accumulate(self.query_lens)]
        paths = []
        for request in range(len(self.query_lens)):
            distances = tree_distances(random_parents(make, num_nodes))
            last_node = -1 - request % num_nodes
            ancestors = (distances[last_node] >= 0).nonzero()[:, 0]
            tokens = (ancestors + starts[request]).tolist()
            paths.append(tokens + tokens[-1:] * (num_nodes - len(tokens)))
        return make.ints(paths + [[0] * num_nodes] * self.padding)


def sample_batches(make: Inputs) -> list[SampleBatch]:
    """Return a step of each kind."""
    if make.full_size:
        return [
            SampleBatch("decode", [1] * 15, range(1, 75, 5)),
            SampleBatch("ragged", [1, 900, 100], [70, 900, 1111]),
            SampleBatch("chain", [4, 4], [3000, 70]),
            SampleBatch("tree", [32, 32], [3000, 70]),
            SampleBatch("commit", [8, 8], [3000, 70]),
        ]
    if make.long:  # more requests than a program searches at a time
        return [SampleBatch("ragged", [1] * 258 + [70, 2], [3] * 258 + [70, 5], 4)]
    return [
        SampleBatch("decode", [1, 1, 1], [1, 5, 7], 4),
        SampleBatch("ragged", [1, 70, 2], [9, 70, 5], 4),
        SampleBatch("chain", [6, 6], [9, 14], 4),
        SampleBatch("tree", [6, 6], [9, 14], 4),
        SampleBatch("commit", [6, 6], [9, 14], 4),
    ]


@jit()
def block_owner(
    query_starts: tl.tensor, num_requests: tl.tensor, block: tl.tensor, SIZE: tl.constexpr, SPARE: tl.constexpr
) -> Any:
    """Return the request that owns a block of SIZE tokens, and the block's index among that request's blocks.

    Request r owns the blocks from query_starts[r] // SIZE + SPARE * r on, so it may have SPARE part-filled ones. The
    padding tokens count as one more request.
    """
    request = -1
    for base in range(0, num_requests + 1, _SEARCHED_REQUESTS):
        candidates = base + tl.arange(0, _SEARCHED_REQUESTS)
        starts = tl.load(query_starts + candidates, mask=candidates <= num_requests, other=0)
        has_begun = (candidates <= num_requests) & (starts // SIZE + SPARE * candidates <= block)
        request += tl.sum(has_begun.to(tl.int32), 0)
    return request, block - tl.load(query_starts + request) // SIZE - SPARE * request


@jit()
def longer_requests(query_starts: tl.tensor, num_requests: tl.tensor, MIN_TOKENS: tl.constexpr) -> Any:
    """Return the start and the end of the shortest range that has every request with MIN_TOKENS tokens or more."""
    first_request = num_requests
    end_request = 0
    for base in range(0, num_requests, _SEARCHED_REQUESTS):
        candidates = base + tl.arange(0, _SEARCHED_REQUESTS)
        start_ptrs = query_starts + candidates
        exists = candidates < num_requests
        query_lens = tl.load(start_ptrs + 1, mask=exists, other=0) - tl.load(start_ptrs, mask=exists, other=0)
        is_long = query_lens >= MIN_TOKENS
        first_request = tl.minimum(first_request, tl.min(tl.where(is_long, candidates, num_requests), 0))
        end_request = tl.maximum(end_request, tl.max(tl.where(is_long, candidates + 1, 0), 0))
    return first_request, end_request


@jit()
def request_extent(
    query_starts: tl.tensor, seq_lens: tl.tensor, path: tl.tensor, levels: tl.tensor, request: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> Any:  # fmt: skip
    """Return a request's `query_start`, `prefix_len`, `query_len` and `snapshot_len`.

    With a `path`, `query_len` counts only the accepted tokens. `snapshot_len` is how many of the tokens come before the
    snapshot, and 0 if there is none to write.
    """
    query_start = tl.load(query_starts + request)
    query_len = tl.load(query_starts + request + 1) - query_start
    prefix_len = tl.load(seq_lens + request) - query_len
    if path is not None:  # a path's last token repeats to fill its row
        query_len = tl.minimum(query_len, 1)
        for level in range(request * levels + 1, (request + 1) * levels):
            goes_on = (query_len > 0) & (tl.load(path + level) > tl.load(path + level - 1))
            query_len += goes_on.to(tl.int32)
    last_page_start = tl.maximum(prefix_len + query_len - 1, 0) // PAGE_SIZE * PAGE_SIZE
    snapshot_len = tl.maximum(last_page_start - prefix_len, 0)
    return query_start, prefix_len, query_len, snapshot_len


@jit()
def page_before(page_table: tl.tensor, position: tl.tensor, exists: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """Return the page of the state that precedes a position, or 0 unless it `exists`."""
    return tl.load(page_table + (position - 1) // PAGE_SIZE, mask=exists, other=0).to(tl.int64)
