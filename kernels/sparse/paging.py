"""Where a step's tokens lie in their requests and in a paged cache, for ops that work token by token.

A token's *index* is its place in its request, which under M-RoPE is not its rotary position.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.kernels.attention.op import padded_requests
from tritium.kernels.runtime.language import cdiv, jit, tl
from tritium.kernels.runtime.registry import Inputs

_SEARCHED_REQUESTS = tl.constexpr(256)  # offsets that a program compares at a time


class Paging(NamedTuple):
    """A step's layout over one cache. The fields are as in `attention`."""

    page_ids: Tensor
    rows: Tensor
    query_starts: Tensor
    seq_lens: Tensor
    uniform: bool

    def locate(self, num_tokens: int) -> tuple[Tensor, Tensor]:
        """Return each token's row of the page table, and its index, which is -1 for padding. Both are [tokens]."""
        tokens = torch.arange(num_tokens, device=self.rows.device)
        requests = (tokens[:, None] >= self.query_starts[1:-1]).sum(1)
        indices = self.seq_lens[requests] - self.query_starts[requests + 1] + tokens
        return self.rows[requests], indices.where(tokens < self.query_starts[-1], -1)

    def slots(self, table_rows: Tensor, indices: Tensor, page_size: int) -> Tensor:
        """Return the cache slots of the tokens at indices [tokens, count] of the requests in table_rows [tokens]."""
        return self.page_ids[table_rows[:, None], indices // page_size].long() * page_size + indices % page_size


class SamplePages(NamedTuple):
    """A step for a sample, on scattered pages. Columns past a request's end name the last page, which no token has."""

    paging: Paging
    slots: Tensor  # [tokens]: -1 for padding
    num_pages: int

    @staticmethod
    def of(
        make: Inputs, query_lens: Sequence[int], seq_lens: Sequence[int], page_size: int, padding: int
    ) -> "SamplePages":
        """Make a step with these lengths, followed by `padding` tokens and as many requests."""
        num_requests = len(query_lens)
        page_counts = [cdiv(seq_len, page_size) for seq_len in seq_lens]
        num_used = sum(page_counts)
        pages = make.shuffled(num_used)
        rows = make.shuffled(num_requests + 1)[:num_requests]
        page_ids = pages.new_full((num_requests + 1, max(page_counts)), num_used)
        for row, request_pages in zip(rows.tolist(), pages.split(page_counts), strict=True):
            page_ids[row, : len(request_pages)] = request_pages

        paging = Paging(page_ids, *padded_requests(make, rows, query_lens, seq_lens, padding), max(query_lens) == 1)
        table_rows, indices = paging.locate(sum(query_lens) + padding)
        slots = paging.slots(table_rows, indices.clamp(min=0)[:, None], page_size)[:, 0]
        return SamplePages(paging, slots.where(indices >= 0, -1).int(), num_used + 1)


@jit()
def request_of(query_starts: tl.tensor, num_requests: tl.tensor, token: tl.tensor, UNIFORM: tl.constexpr) -> Any:
    """Return the request that a token belongs to. Padding belongs to one past the last."""
    request = token
    if not UNIFORM:
        request = token * 0
        for base in range(0, num_requests, _SEARCHED_REQUESTS):
            candidates = base + tl.arange(0, _SEARCHED_REQUESTS)
            ends = tl.load(query_starts + candidates + 1, mask=candidates < num_requests, other=2**31 - 1)
            request += tl.sum((ends <= token).to(tl.int32), 0)
    return request


@jit()
def locate_token(
    rows: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor, num_requests: tl.tensor, token: tl.tensor,
    UNIFORM: tl.constexpr,
) -> Any:  # fmt: skip
    """Return what `Paging.locate` does, for one token."""
    request = request_of(query_starts, num_requests, token, UNIFORM)
    exists = request < num_requests
    later_queries = tl.load(query_starts + request + 1, mask=exists, other=0) - 1 - token
    last_index = tl.load(seq_lens + request, mask=exists, other=0) - 1
    return tl.load(rows + request, mask=exists, other=0), tl.where(later_queries >= 0, last_index - later_queries, -1)


@jit()
def slots_at(page_table: tl.tensor, indices: tl.tensor, mask: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """Return the cache slots of a request's tokens at `indices`. `page_table` points to its row of the page table."""
    pages = tl.load(page_table + indices // PAGE_SIZE, mask=mask, other=0).to(tl.int64)
    return pages * PAGE_SIZE + indices % PAGE_SIZE
