"""From a packet to kernel arguments: patch the tables, then expand the plan into one entry a token."""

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
        patches = torch.stack([make.shuffled(size), make.below(1000, size)], 1)
        yield Sample(f"{count} patches", (make.below(1000, size), patches, make.ints([0, 0, count, 0])))


@op(
    samples=_patch_samples,
    cost=lambda arena, patches, counts: Cost(12 * int(counts[2]), 0),
    mutates=("arena",),
    fake=_no_output,
    key=lambda *_: Key("any", 1),
    realize=lambda make, *_: list(_patch_samples(make))[1],
)
def patch_tables(arena: Tensor, patches: Tensor, counts: Tensor) -> None:
    """Apply the first counts[2] of patches [capacity, (address, value)] to arena [words]. No address comes twice."""
    addresses, values = patches[: int(counts[2])].unbind(1)
    arena[addresses] = values


@jit()
def _patch_tables(arena: tl.tensor, patches: tl.tensor, counts: tl.tensor, BLOCK: tl.constexpr) -> None:
    count = tl.load(counts + 2)
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        lanes = start + tl.arange(0, BLOCK)
        addresses = tl.load(patches + 2 * lanes, mask=lanes < count, other=0)
        tl.store(arena + addresses, tl.load(patches + 2 * lanes + 1, mask=lanes < count), mask=lanes < count)


@patch_tables.implementation(
    "triton",
    space=Space(programs=(8, 32, 128), BLOCK=(512, 1024)),
    default=lambda target, *_: {"programs": min(target.multiprocessors, 32), "BLOCK": 1024},
)
def _launch_patch(arena: Tensor, patches: Tensor, counts: Tensor, config: Config) -> None:
    launch(_patch_tables, (config["programs"],), arena, patches, counts, BLOCK=config["BLOCK"])


def _samples(make: Inputs) -> Iterator[Sample]:
    small = [([1, 1, 1], 4, 4), ([1, 300, 6], 5, 600), ([], 2, 3)]
    for query_lens, requests, padded in [([1] * 200, 256, 256), ([1, 900, 70], 256, 1024)] if make.full_size else small:
        count, num_rows, lens = len(query_lens), requests + 2, make.ints(query_lens)
        entries = make.below(9, requests, 4)
        entries[:count] = torch.stack([make.shuffled(num_rows)[:count], lens.cumsum(0) - lens, lens, lens % 2], 1)
        tables = make.below(999, num_rows, 1000), make.below(999, 2, num_rows, 250), make.below(99, num_rows)
        per_token = make.below(9, padded), make.below(9, 3, padded + 5)[:, :padded], make.below(9, 2, padded)
        per_request = [make.below(9, size) for size in (requests + 1, requests, requests, requests, requests)]
        counts = make.ints([count, sum(query_lens), 0, 0])
        args = counts, entries, *tables, make.below(50, num_rows) - 25, *per_token, *per_request, 4
        yield Sample(f"{count} requests, {sum(query_lens)} of {padded} tokens", args)


@op(
    samples=_samples,
    cost=lambda counts, *_: Cost(28 * int(counts[1]) + 44 * int(counts[0]), 0),
    mutates=(
        "lengths", "input_ids", "positions", "slots", "query_starts", "seq_lens", "rows", "logit_tokens", "logit_rows",
    ),
    fake=_no_output,
    key=lambda *_: Key("any", 1),
    realize=lambda make, *_: next(_samples(make)),
)  # fmt: skip
def lower(
    counts: Tensor, entries: Tensor, tokens: Tensor, page_ids: Tensor, lengths: Tensor, mrope_deltas: Tensor,
    input_ids: Tensor, positions: Tensor, slots: Tensor,
    query_starts: Tensor, seq_lens: Tensor, rows: Tensor, logit_tokens: Tensor, logit_rows: Tensor, page_size: int,
) -> None:  # fmt: skip
    """Fill a step's argument buffers, padding included, and advance each planned row's length.

    From the packet: counts (requests, tokens, ...) and entries [requests, (row, query start, query length, logits)].
    From the tables: tokens [rows, context], page_ids [groups, rows, pages], lengths and mrope_deltas [rows].
    Out, per token: input_ids, positions [3, tokens] (each axis is the index plus the row's delta) and
    slots [groups, tokens], which is -1 for padding. Out, per request: query_starts (one longer), seq_lens, rows,
    logit_tokens (its last token's place in the step) and logit_rows (its row if it samples, else -1).
    """
    num_requests, num_tokens = counts[:2].tolist()
    row, start, query_len, samples = entries[:num_requests].unbind(1)
    owner = torch.repeat_interleave(query_len, output_size=num_tokens)
    index = (lengths[row] - start)[owner] + torch.arange(num_tokens, device=row.device)
    token_row = row[owner]
    lengths[row] += query_len
    for buffer, values, pad in (
        (input_ids, tokens[token_row, index], 0),
        (positions, index + mrope_deltas[token_row], 0),
        (slots, page_ids[:, token_row, index // page_size] * page_size + index % page_size, -1),
        (query_starts, start, num_tokens),
        (seq_lens, lengths[row], 0),
        (rows, row, 0),
        (logit_tokens, start + query_len - 1, 0),
        (logit_rows, torch.where(samples > 0, row, -1), -1),
    ):
        buffer.fill_(pad)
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
    # One program a request, and one more whose "request" is the padding tokens.
    request = tl.program_id(0)
    is_padding = request == tl.num_programs(0) - 1
    is_real = request < tl.load(counts)
    num_tokens = tl.load(counts + 1)
    row = tl.load(entries + 4 * request, mask=is_real, other=0)
    start = tl.load(entries + 4 * request + 1, mask=is_real, other=0) + tl.where(is_real, 0, num_tokens)
    query_len = tl.load(entries + 4 * request + 2, mask=is_real, other=0)
    samples = tl.load(entries + 4 * request + 3, mask=is_real, other=0)
    length = tl.load(lengths + row, mask=is_real, other=0)
    delta = tl.load(mrope_deltas + row, mask=is_real, other=0)

    count = tl.where(is_padding, padded_tokens - num_tokens, query_len)
    for offset in range(0, count, BLOCK):
        lanes = offset + tl.arange(0, BLOCK)
        mask, index, places = lanes < count, length + lanes, start + lanes
        ids = tl.load(tokens + row * tokens_stride + index, mask=mask & is_real, other=0)
        tl.store(input_ids + places, ids, mask=mask)
        for axis in tl.static_range(3):
            tl.store(positions + axis * positions_stride + places, tl.where(is_real, index + delta, 0), mask=mask)
        for group in tl.static_range(GROUPS):
            table = page_ids + group * group_stride + row * pages_stride
            pages = tl.load(table + index // PAGE_SIZE, mask=mask & is_real, other=0)
            slot = tl.where(is_real, pages * PAGE_SIZE + index % PAGE_SIZE, -1)
            tl.store(slots + group * slots_stride + places, slot, mask=mask)

    tl.store(query_starts + request, start)
    tl.store(seq_lens + request, length + query_len, mask=~is_padding)
    tl.store(rows + request, row, mask=~is_padding)
    tl.store(logit_tokens + request, tl.where(is_real, start + query_len - 1, 0), mask=~is_padding)
    tl.store(logit_rows + request, tl.where(samples > 0, row, -1), mask=~is_padding)
    tl.debug_barrier()  # every warp has read the old length
    tl.store(lengths + row, length + query_len, mask=is_real)


@lower.implementation("triton", space=Space(BLOCK=(512, 256, 1024), num_warps=(4, 8)))
def _launch_lower(*args: Any) -> None:
    *tensors, page_size, config = args
    _, _, tokens, page_ids, _, _, input_ids, positions, slots, query_starts, *_ = tensors
    launch(
        _lower, (len(query_starts),), *tensors, len(input_ids),
        tokens.stride(0), page_ids.stride(0), page_ids.stride(1), positions.stride(0), slots.stride(0),
        GROUPS=len(page_ids), PAGE_SIZE=page_size, **config,
    )  # fmt: skip
