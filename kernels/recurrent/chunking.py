"""Where the chunked kernels of the recurrence find a chunk's tokens and their part of a request's state.

In all of them WRITES is 0 or 1. A step that writes states has a snapshot, and leaves single tokens to `_step`.
"""

from typing import Any

from tritium.kernels.recurrent.states import page_before, request_extent
from tritium.kernels.runtime.language import jit, tl


@jit()
def chunk_extent(
    query_starts: tl.tensor, seq_lens: tl.tensor, request: tl.tensor, chunk: tl.tensor, PAGE_SIZE: tl.constexpr,
    WRITES: tl.constexpr, CHUNK: tl.constexpr,
) -> Any:  # fmt: skip
    """Return a request's `query_start`, the `start` and `stop` of one of its chunks, and whether that has no work.

    The request's tokens are cut at the snapshot into two segments, and each segment into chunks. `start` and `stop`
    count from the request's first token, and `stop` is the end of the segment.
    """
    query_start, _, query_len, snapshot_len = request_extent(query_starts, seq_lens, None, 0, request, PAGE_SIZE)
    snapshot_len *= WRITES
    snapshot_chunks = tl.cdiv(snapshot_len, CHUNK)
    is_before_snapshot = chunk < snapshot_chunks
    start = tl.where(is_before_snapshot, chunk * CHUNK, snapshot_len + (chunk - snapshot_chunks) * CHUNK)
    stop = tl.where(is_before_snapshot, snapshot_len, query_len)
    return query_start, start, stop, (start >= stop) | (query_len <= WRITES)


@jit()
def zero_padding(
    out: tl.tensor, first_token: tl.tensor, num_tokens: tl.tensor, first_head: tl.tensor, num_heads: tl.tensor,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """Write zeros to some heads of out [tokens, HEADS, VALUE_DIM], for one chunk of padding tokens."""
    tokens = (first_token + tl.arange(0, CHUNK)).to(tl.int64)[:, None]
    for base in range(0, num_heads * VALUE_DIM, 64):
        columns = base + tl.arange(0, 64)[None, :]
        mask = (tokens < num_tokens) & (columns < num_heads * VALUE_DIM)
        tl.store(out + (tokens * HEADS + first_head) * VALUE_DIM + columns, 0.0, mask=mask)


@jit()
def state_tile(
    head: tl.tensor, offs_k: tl.tensor, offs_v: tl.tensor, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr
) -> Any:
    """Return the offsets in a page and the mask, both [keys, values], of a transposed part of one head's state.

    `offs_k` is [keys], and `offs_v` is [1, values].
    """
    offsets = (head * VALUE_DIM + offs_v) * KEY_DIM + offs_k[:, None]
    mask = (offs_v < VALUE_DIM) & (offs_k < KEY_DIM)[:, None]
    return offsets, mask


@jit()
def load_state(
    states: tl.tensor, page_table: tl.tensor, prefix_len: tl.tensor, offsets: tl.tensor, mask: tl.tensor,
    STATE_SIZE: tl.constexpr, PAGE_SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return a part of the state after a request's prefix, which is zeros if it has none."""
    page = page_before(page_table, prefix_len, prefix_len > 0, PAGE_SIZE)
    return tl.load(states + page * STATE_SIZE + offsets, mask=mask & (prefix_len > 0), other=0.0)


@jit()
def store_state(
    states: tl.tensor, page_table: tl.tensor, prefix_len: tl.tensor, num_done: tl.tensor, state: tl.tensor,
    offsets: tl.tensor, mask: tl.tensor, STATE_SIZE: tl.constexpr, PAGE_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Store a part of the state after a request's prefix and `num_done` of its tokens."""
    tl.debug_barrier()  # the page that the state was loaded from may be the one that is written
    page = page_before(page_table, prefix_len + num_done, num_done > 0, PAGE_SIZE)
    tl.store(states + page * STATE_SIZE + offsets, state, mask=mask)
