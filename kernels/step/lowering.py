"""Turns the packet that the host sends for a step into the step's kernel arguments, on the device.

`patch_tables` first applies the packet's changes to the request tables. `lower` then expands the plan, which has one
entry a request, into buffers with one entry a token. For a request in table row `row`:

    index = lengths[row] + arange(query_len)
    input_ids = tokens[row, index]
    positions = index + mrope_deltas[row]
    slots = page_ids[:, row, index // page_size] * page_size + index % page_size
    lengths[row] += query_len
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.runtime.language import jit, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, op


def _no_output(*args: Any) -> None:
    return None


def _patch_samples(make: Inputs) -> Iterator[Sample]:
    size = 1 << 20 if make.full_size else 3000
    for count in (0, 5, size - 100):
        addresses = make.shuffled(size)
        values = make.below(1000, size)
        arena = make.below(1000, size)
        counts = make.ints([0, 0, count, 0])
        yield Sample(f"{count} patches", (arena, torch.stack([addresses, values], 1), counts))


@op(
    samples=_patch_samples,
    cost=lambda arena, patches, counts: Cost(12 * int(counts[2]), 0),
    mutates=("arena",),
    fake=_no_output,
    key=lambda *_: Key("any", 1),
    realize=lambda make, *_: list(_patch_samples(make))[1],
)
def patch_tables(arena: Tensor, patches: Tensor, counts: Tensor) -> None:
    """Write values into arena [words], the int32 memory behind the request tables.

    patches is [capacity, (address, value)], and counts[2] says how many of them are real. No address may come twice.
    """
    addresses, values = patches[: int(counts[2])].unbind(1)
    arena[addresses] = values


@jit()
def _patch_tables(arena: tl.tensor, patches: tl.tensor, counts: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Of n programs, each applies every n-th block of patches. The grid does not depend on their number."""
    num_patches = tl.load(counts + 2)
    for start in range(tl.program_id(0) * BLOCK, num_patches, tl.num_programs(0) * BLOCK):
        patch_ids = start + tl.arange(0, BLOCK)
        mask = patch_ids < num_patches
        addresses = tl.load(patches + 2 * patch_ids, mask=mask, other=0)
        values = tl.load(patches + 2 * patch_ids + 1, mask=mask)
        tl.store(arena + addresses, values, mask=mask)


@patch_tables.implementation(
    "triton",
    space=Space(programs=(8, 32, 128), BLOCK=(512, 1024)),
    default=lambda target, *_: {"programs": min(target.multiprocessors, 32), "BLOCK": 1024},
)
def _launch_patch(arena: Tensor, patches: Tensor, counts: Tensor, config: Config) -> None:
    launch(_patch_tables, (config["programs"],), arena, patches, counts, BLOCK=config["BLOCK"])


def _lower_sample(make: Inputs, query_lens: list[int], padded_requests: int, padded_tokens: int) -> Sample:
    """Return a step with two cache groups and pages of 4. Its outputs start out as arbitrary values."""
    num_requests = len(query_lens)
    num_rows = padded_requests + 2
    lens = make.ints(query_lens)
    counts = make.ints([num_requests, sum(query_lens), 0, 0])
    entries = make.below(9, padded_requests, 4)
    rows = make.shuffled(num_rows)[:num_requests]
    entries[:num_requests] = torch.stack([rows, lens.cumsum(0) - lens, lens, lens % 2], 1)

    tokens = make.below(999, num_rows, 1000)
    page_ids = make.below(999, 2, num_rows, 250)
    lengths = make.below(99, num_rows)

    input_ids = make.below(9, padded_tokens)
    positions = make.below(9, 3, padded_tokens + 5)[:, :padded_tokens]
    slots = make.below(9, 2, padded_tokens)
    query_starts = make.below(9, padded_requests + 1)
    per_request = [make.below(9, padded_requests) for _ in range(4)]
    mrope_deltas = make.below(50, num_rows) - 25

    tables = (tokens, page_ids, lengths, mrope_deltas)
    outputs = (input_ids, positions, slots, query_starts, *per_request)
    name = f"{num_requests} requests, {sum(query_lens)} of {padded_tokens} tokens"
    return Sample(name, (counts, entries, *tables, *outputs, 4))


def _lower_samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield _lower_sample(make, [1] * 200, padded_requests=256, padded_tokens=256)
        yield _lower_sample(make, [1, 900, 70], padded_requests=256, padded_tokens=1024)
    else:
        yield _lower_sample(make, [1, 1, 1], padded_requests=4, padded_tokens=4)
        yield _lower_sample(make, [1, 300, 6], padded_requests=5, padded_tokens=600)
        yield _lower_sample(make, [], padded_requests=2, padded_tokens=3)


_PER_TOKEN_OUTPUTS = ("input_ids", "positions", "slots")
_PER_REQUEST_OUTPUTS = ("query_starts", "seq_lens", "rows", "logit_tokens", "logit_rows")


@op(
    samples=_lower_samples,
    cost=lambda counts, *_: Cost(28 * int(counts[1]) + 44 * int(counts[0]), 0),
    mutates=("lengths", *_PER_TOKEN_OUTPUTS, *_PER_REQUEST_OUTPUTS),
    fake=_no_output,
    key=lambda *_: Key("any", 1),
    realize=lambda make, *_: next(_lower_samples(make)),
)
def lower(
    counts: Tensor, entries: Tensor, tokens: Tensor, page_ids: Tensor, lengths: Tensor, mrope_deltas: Tensor,
    input_ids: Tensor, positions: Tensor, slots: Tensor,
    query_starts: Tensor, seq_lens: Tensor, rows: Tensor, logit_tokens: Tensor, logit_rows: Tensor, page_size: int,
) -> None:  # fmt: skip
    """Fill a step's argument buffers, padding included, and advance the length of each request in the step.

    Read from the packet:
        counts: (requests, tokens, ...)
        entries: [requests, (table row, query start, query length, whether it needs logits)]
    Read from the request tables:
        tokens: [rows, context]
        page_ids: [cache groups, rows, pages]
        lengths, mrope_deltas: [rows]
    Written for each token:
        input_ids: [tokens]
        positions: [3, tokens]; every axis is the token's index in its request plus the row's M-RoPE delta
        slots: [cache groups, tokens]; -1 for padding
    Written for each request:
        query_starts: [requests + 1]
        seq_lens, rows: [requests]
        logit_tokens: [requests]; where the request's last token is in the step
        logit_rows: [requests]; its table row if it samples a token, else -1
    """
    num_requests, num_tokens = counts[:2].tolist()
    request_rows, starts, query_lens, needs_logits = entries[:num_requests].unbind(1)
    token_requests = torch.repeat_interleave(query_lens, output_size=num_tokens)
    token_rows = request_rows[token_requests]
    index = (lengths[request_rows] - starts)[token_requests] + torch.arange(num_tokens, device=entries.device)
    pages = page_ids[:, token_rows, index // page_size]
    lengths[request_rows] += query_lens
    for buffer, values, padding in (
        (input_ids, tokens[token_rows, index], 0),
        (positions, index + mrope_deltas[token_rows], 0),
        (slots, pages * page_size + index % page_size, -1),
        (query_starts, starts, num_tokens),
        (seq_lens, lengths[request_rows], 0),
        (rows, request_rows, 0),
        (logit_tokens, starts + query_lens - 1, 0),
        (logit_rows, torch.where(needs_logits > 0, request_rows, -1), -1),
    ):
        buffer.fill_(padding)
        buffer[..., : values.shape[-1]] = values


@jit("padded_tokens")
def _lower(
    counts: tl.tensor, entries: tl.tensor, tokens: tl.tensor, page_ids: tl.tensor, lengths: tl.tensor,
    mrope_deltas: tl.tensor, input_ids: tl.tensor, positions: tl.tensor, slots: tl.tensor, query_starts: tl.tensor,
    seq_lens: tl.tensor, rows: tl.tensor, logit_tokens: tl.tensor, logit_rows: tl.tensor,
    padded_tokens: tl.tensor, tokens_stride: tl.tensor, group_stride: tl.tensor, pages_stride: tl.tensor,
    positions_stride: tl.tensor, slots_stride: tl.tensor,
    GROUPS: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program lowers one request, real or padding. One more program, the last, fills in the padding tokens."""
    request = tl.program_id(0)
    is_last = request == tl.num_programs(0) - 1
    is_real = request < tl.load(counts)
    num_tokens = tl.load(counts + 1)
    entry = entries + 4 * request
    row = tl.load(entry, mask=is_real, other=0)
    start = tl.load(entry + 1, mask=is_real, other=0) + tl.where(is_real, 0, num_tokens)
    query_len = tl.load(entry + 2, mask=is_real, other=0)
    needs_logits = tl.load(entry + 3, mask=is_real, other=0)
    prefix_len = tl.load(lengths + row, mask=is_real, other=0)
    mrope_delta = tl.load(mrope_deltas + row, mask=is_real, other=0)

    tokens_to_write = tl.where(is_last, padded_tokens - num_tokens, query_len)
    for offset in range(0, tokens_to_write, BLOCK):
        queries = offset + tl.arange(0, BLOCK)
        mask = queries < tokens_to_write
        index = prefix_len + queries  # in the request
        step_tokens = start + queries  # in the step
        token_ids = tl.load(tokens + row * tokens_stride + index, mask=mask & is_real, other=0)
        tl.store(input_ids + step_tokens, token_ids, mask=mask)
        position = tl.where(is_real, index + mrope_delta, 0)
        for axis in tl.static_range(3):
            tl.store(positions + axis * positions_stride + step_tokens, position, mask=mask)
        for group in tl.static_range(GROUPS):
            page_table = page_ids + group * group_stride + row * pages_stride
            pages = tl.load(page_table + index // PAGE_SIZE, mask=mask & is_real, other=0)
            slot = tl.where(is_real, pages * PAGE_SIZE + index % PAGE_SIZE, -1)
            tl.store(slots + group * slots_stride + step_tokens, slot, mask=mask)

    tl.store(query_starts + request, start)
    tl.store(seq_lens + request, prefix_len + query_len, mask=~is_last)
    tl.store(rows + request, row, mask=~is_last)
    tl.store(logit_tokens + request, tl.where(is_real, start + query_len - 1, 0), mask=~is_last)
    tl.store(logit_rows + request, tl.where(needs_logits > 0, row, -1), mask=~is_last)
    tl.debug_barrier()  # every warp must have read the old length before it is overwritten
    tl.store(lengths + row, prefix_len + query_len, mask=is_real)


@lower.implementation("triton", space=Space(BLOCK=(512, 256, 1024), num_warps=(4, 8)))
def _launch_lower(
    counts: Tensor, entries: Tensor, tokens: Tensor, page_ids: Tensor, lengths: Tensor, mrope_deltas: Tensor,
    input_ids: Tensor, positions: Tensor, slots: Tensor,
    query_starts: Tensor, seq_lens: Tensor, rows: Tensor, logit_tokens: Tensor, logit_rows: Tensor, page_size: int,
    config: Config,
) -> None:  # fmt: skip
    """Launch a program for each entry of `query_starts`, which has one more than there are requests."""
    tables = (tokens, page_ids, lengths, mrope_deltas)
    outputs = (input_ids, positions, slots, query_starts, seq_lens, rows, logit_tokens, logit_rows)
    strides = (tokens.stride(0), page_ids.stride(0), page_ids.stride(1), positions.stride(0), slots.stride(0))
    launch(
        _lower, (len(query_starts),), counts, entries, *tables, *outputs, len(input_ids), *strides,
        GROUPS=len(page_ids), PAGE_SIZE=page_size, **config,
    )  # fmt: skip
