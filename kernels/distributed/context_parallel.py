"""The context-parallel split: which of a step's tokens a rank runs, laid out as a step of their own.

A step's tokens are cut into 2 * ranks equal chunks. Each rank takes an early chunk and the matching late one (a zigzag
split), so that under a causal mask all ranks attend to about as many keys. With two ranks:

    chunk   0  1  2  3
    rank    0  1  1  0
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, op


def _sample(make: Inputs, query_lens: Sequence[int], num_padding: int, rank: int, ranks: int) -> Sample:
    """Return a step of these requests, followed by `num_padding` requests and tokens of padding."""
    num_requests = len(query_lens)
    num_tokens = sum(query_lens)
    real_lens = make.ints(query_lens) + make.below(900, num_requests)
    seq_lens = torch.cat([real_lens, make.ints([0] * num_padding)])
    rows = make.shuffled(num_requests + num_padding)
    query_starts = make.ints([0, *accumulate(query_lens)] + [num_tokens] * num_padding)
    slots = make.shuffled(num_tokens + num_padding)
    uniform = max(query_lens) == 1
    name = f"{num_tokens} of {num_requests} for rank {rank} of {ranks}"
    return Sample(name, (slots, rows, query_starts, seq_lens, uniform, rank, ranks))


def _samples(make: Inputs) -> Iterator[Sample]:
    scale = 100 if make.full_size else 1
    yield _sample(make, [1] * 7 * scale, num_padding=2, rank=1, ranks=2)
    yield _sample(make, [1, 20 * scale, 9 * scale], num_padding=3, rank=2, ranks=3)


def _realize(
    make: Inputs,
    slots: Tensor,
    rows: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    uniform: bool,
    rank: int,
    ranks: int,
) -> Sample:
    query_lens = [1] * len(slots) if uniform else [len(slots)]
    return _sample(make, query_lens, 0, rank, ranks)


def _empty_outputs(
    slots: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool, rank: int, ranks: int
) -> tuple[Tensor, ...]:
    num_tokens = slots.shape[0]
    local_tokens = 2 * cdiv(num_tokens, 2 * ranks)
    local_requests = local_tokens if uniform else 2 * rows.shape[0]
    sizes = (local_tokens, local_tokens, local_requests, local_requests + 1, local_requests, num_tokens)
    return tuple(slots.new_empty(size) for size in sizes)


def _cost(
    slots: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool, rank: int, ranks: int
) -> Cost:
    outputs = _empty_outputs(slots, rows, query_starts, seq_lens, uniform, rank, ranks)
    return Cost(sum(tensor.nbytes for tensor in (rows, query_starts, seq_lens, *outputs)), 0)


def _key(
    slots: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool, rank: int, ranks: int
) -> Key:
    return Key.of("decode" if uniform else "ragged", len(slots))


@op(samples=_samples, cost=_cost, key=_key, realize=_realize, fake=_empty_outputs)
def deal_tokens(
    slots: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool, rank: int, ranks: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the layout of one rank's two chunks of a step. Of slots [tokens], only the length counts.

    The results are, in order:
    - token_indices [local tokens]: each local token's index in the step. Those past its end repeat the last.
    - local_slots [local tokens]: 0, 1, 2 and so on.
    - The rows, query_starts and seq_lens of the local tokens. Each chunk's part of a request counts as a request.
    - gathered_indices [tokens]: where each token of the step is, once all ranks' local tokens are concatenated.
    """
    num_tokens = len(slots)
    chunk_len = cdiv(num_tokens, 2 * ranks)
    early_start = rank * chunk_len
    late_start = (2 * ranks - 1 - rank) * chunk_len

    local_slots = torch.arange(2 * chunk_len, dtype=torch.int32, device=slots.device)
    chunk_starts = torch.where(local_slots < chunk_len, early_start, late_start).int()
    token_indices = (chunk_starts + local_slots % chunk_len).clamp(max=num_tokens - 1)

    tokens = torch.arange(num_tokens, dtype=torch.int32, device=slots.device)
    chunks = tokens // chunk_len
    gathered_chunks = torch.where(chunks < ranks, 2 * chunks, 4 * ranks - 1 - 2 * chunks)
    gathered_indices = gathered_chunks * chunk_len + tokens % chunk_len

    # Where each request starts within a chunk. The last element is the chunk's number of real tokens.
    early_starts = (query_starts - early_start).clamp(0, chunk_len)
    late_starts = (query_starts - late_start).clamp(0, chunk_len)
    if uniform:
        every_start = torch.arange(2 * chunk_len + 1, dtype=torch.int32, device=slots.device)
        local_starts = every_start.minimum(early_starts[-1] + late_starts[-1])
        local_rows = rows[token_indices]
        local_lens = seq_lens[token_indices]
    else:
        local_starts = torch.cat([early_starts[:-1], early_starts[-1] + late_starts])
        local_rows = rows.repeat(2)
        # A request's part does not see the request's tokens that come after the chunk.
        query_ends = query_starts[1:]
        early_lens = seq_lens - (query_ends - early_start - chunk_len).clamp(min=0)
        late_lens = seq_lens - (query_ends - late_start - chunk_len).clamp(min=0)
        local_lens = torch.cat([early_lens, late_lens])
    local_lens = local_lens.where(local_starts.diff() > 0, 0)
    return token_indices, local_slots, local_rows, local_starts, local_lens, gathered_indices


@jit()
def _clamp_to_chunk(offset: tl.tensor, chunk_len: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(offset, 0), chunk_len)


@jit("num_tokens", "num_requests", "chunk_len", "rank", "ranks")
def _deal_tokens(
    rows: tl.tensor,
    query_starts: tl.tensor,
    seq_lens: tl.tensor,
    token_indices: tl.tensor,
    local_slots: tl.tensor,
    local_rows: tl.tensor,
    local_starts: tl.tensor,
    local_lens: tl.tensor,
    gathered_indices: tl.tensor,
    num_tokens: tl.tensor,
    num_requests: tl.tensor,
    chunk_len: tl.tensor,
    rank: tl.tensor,
    ranks: tl.tensor,
    UNIFORM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write BLOCK elements of every output. `index` is a step's token, a local token or a local request in turn."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    early_start = rank * chunk_len
    late_start = (2 * ranks - 1 - rank) * chunk_len

    chunk = index // chunk_len
    gathered_chunk = tl.where(chunk < ranks, 2 * chunk, 4 * ranks - 1 - 2 * chunk)
    tl.store(gathered_indices + index, gathered_chunk * chunk_len + index % chunk_len, mask=index < num_tokens)

    token = index % chunk_len + tl.where(index < chunk_len, early_start, late_start)
    token = tl.minimum(token, num_tokens - 1)
    tl.store(token_indices + index, token, mask=index < 2 * chunk_len)
    tl.store(local_slots + index, index, mask=index < 2 * chunk_len)

    # The tokens that are not padding: of the step, of the early chunk, and of both chunks.
    num_real = tl.load(query_starts + num_requests)
    num_early = _clamp_to_chunk(num_real - early_start, chunk_len)
    num_local = num_early + _clamp_to_chunk(num_real - late_start, chunk_len)
    if UNIFORM:
        local_requests = 2 * chunk_len
        request = token
        start = tl.minimum(index, num_local)
        has_tokens = index < num_local
        num_after_chunk = 0
    else:
        local_requests = 2 * num_requests
        request = index % num_requests
        is_early = index < num_requests
        chunk_start = tl.where(is_early, early_start, late_start)
        begin = tl.load(query_starts + request) - chunk_start
        end = tl.load(query_starts + request + 1) - chunk_start
        start = _clamp_to_chunk(begin, chunk_len) + tl.where(is_early, 0, num_early)
        has_tokens = _clamp_to_chunk(begin, chunk_len) < _clamp_to_chunk(end, chunk_len)
        num_after_chunk = tl.maximum(end - chunk_len, 0)
    is_request = index < local_requests
    tl.store(local_rows + index, tl.load(rows + request), mask=is_request)
    tl.store(local_starts + index, tl.where(is_request, start, num_local), mask=index <= local_requests)
    seq_len = tl.load(seq_lens + request) - num_after_chunk
    tl.store(local_lens + index, tl.where(has_tokens, seq_len, 0), mask=is_request)


@deal_tokens.implementation("triton", space=Space(BLOCK=(256, 1024), num_warps=(4, 8)))
def _launch(
    slots: Tensor,
    rows: Tensor,
    query_starts: Tensor,
    seq_lens: Tensor,
    uniform: bool,
    rank: int,
    ranks: int,
    config: Config,
) -> tuple[Tensor, ...]:
    """Launch enough programs to cover the longest output."""
    outputs = _empty_outputs(slots, rows, query_starts, seq_lens, uniform, rank, ranks)
    grid = (cdiv(max(map(len, outputs)), config["BLOCK"]),)
    chunk_len = cdiv(len(slots), 2 * ranks)
    sizes = (len(slots), len(rows), chunk_len, rank, ranks)
    launch(_deal_tokens, grid, rows, query_starts, seq_lens, *outputs, *sizes, UNIFORM=uniform, **config)
    return outputs
