"""Groups a step's tokens by expert, so that each expert's weights are read once.

A *pair* is a token with one of its k choices, numbered token * k + choice. A padding token's pairs go to no expert.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, op

NO_EXPERT = -1


def random_routing(make: Inputs, tokens: int, experts: int, top_k: int) -> Tensor:
    """Return random expert ids [tokens, top_k], which differ within a token. Every 16th token is padding."""
    ids = make.below(1 << 20, tokens, experts).argsort(dim=1, stable=True)[:, :top_k].int().contiguous()
    ids[3::16] = NO_EXPERT
    return ids


def _sample(make: Inputs, tokens: int, experts: int, top_k: int) -> Sample:
    return Sample(f"{tokens}x{top_k} of {experts}", (random_routing(make, tokens, experts, top_k), experts))


def _samples(make: Inputs) -> Iterator[Sample]:
    sizes = [(1, 128, 8), (2048, 32, 4)] if make.full_size else [(1, 4, 2), (37, 6, 3)]
    for tokens, experts, top_k in sizes:
        yield _sample(make, tokens, experts, top_k)


@op(
    samples=_samples,
    cost=lambda ids, experts: Cost(2 * ids.nbytes, 0),
    key=lambda ids, experts: Key.of(f"{ids.shape[1]} of {experts}", len(ids)),
    realize=lambda make, ids, experts: _sample(make, len(ids), experts, ids.shape[1]),
)
def group_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Return the pairs of ids [tokens, k] in a stable order by expert, and where each expert's begin in that order.

    The results are `order` [pairs] and `starts` [experts + 2]. Padding comes last, as if it were one more expert's.
    """
    ordered, order = ids.where(ids >= 0, experts).flatten().sort(stable=True)
    bounds = torch.arange(experts + 2, dtype=ids.dtype, device=ids.device)
    return order.int(), torch.searchsorted(ordered, bounds, out_int32=True)


@jit()
def group_in_one_program(
    ids: tl.tensor, pairs: tl.tensor, exists: tl.tensor, order: tl.tensor, starts: tl.tensor, num_pairs: tl.tensor,
    EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    """Store the results of `group_by_expert` for a few pairs, by comparing each with all the others.

    ids, pairs and exists are vectors: the experts, the pairs' numbers in ascending order, and which lanes are pairs.
    """
    num_lanes: tl.constexpr = ids.shape[0]
    owners = tl.where(exists, tl.where(ids < 0, EXPERTS, ids), EXPERTS + 1)
    keys = owners * num_lanes + tl.arange(0, num_lanes)
    places = tl.sum((keys[:, None] < keys[None, :]).to(tl.int32), 0)
    tl.store(order + places, pairs, mask=exists)

    experts = tl.arange(0, BLOCK_E)
    ends = tl.sum((owners[:, None] <= experts[None, :]).to(tl.int32), 0)
    tl.store(starts, 0)
    tl.store(starts + 1 + experts, ends, mask=experts < EXPERTS)
    tl.store(starts + 1 + EXPERTS, num_pairs)


@jit()
def _load_owners(ids: tl.tensor, pairs: tl.tensor, num_pairs: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """Return the pairs' experts: EXPERTS for padding, and one more for a pair that does not exist."""
    experts = tl.load(ids + pairs, mask=pairs < num_pairs, other=EXPERTS + 1)
    return tl.where(experts < 0, EXPERTS, experts)


@jit("num_pairs")
def _group_one_block(
    ids: tl.tensor, order: tl.tensor, starts: tl.tensor, num_pairs: tl.tensor,
    EXPERTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program counts the pairs before its expert's, and then lists its own. All pairs fit in one block."""
    expert = tl.program_id(0)
    pairs = tl.arange(0, BLOCK)
    owners = _load_owners(ids, pairs, num_pairs, EXPERTS)
    start = tl.sum((owners < expert).to(tl.int32), 0)
    tl.store(starts + expert, start)
    tl.store(starts + expert + 1, num_pairs, mask=expert == EXPERTS)
    is_own = owners == expert
    tl.store(order + start + tl.cumsum(is_own.to(tl.int32), 0) - 1, pairs, mask=is_own)


@jit("num_pairs")
def _count_chunk(
    ids: tl.tensor, chunk_ends: tl.tensor, num_pairs: tl.tensor,
    EXPERTS: tl.constexpr, CHUNK: tl.constexpr, BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    """Fill chunk_ends [chunks, EXPERTS] with the number of each chunk's pairs that go to each expert or a lower one."""
    chunk = tl.program_id(0)
    experts = tl.program_id(1) * BLOCK_E + tl.arange(0, BLOCK_E)
    owners = _load_owners(ids, chunk * CHUNK + tl.arange(0, CHUNK), num_pairs, EXPERTS)
    ends = tl.sum((owners[:, None] <= experts[None, :]).to(tl.int32), 0)
    tl.store(chunk_ends + chunk.to(tl.int64) * EXPERTS + experts, ends, mask=experts < EXPERTS)


@jit("num_pairs")
def _scan_chunks(
    chunk_ends: tl.tensor, chunk_offsets: tl.tensor, starts: tl.tensor, num_pairs: tl.tensor,
    EXPERTS: tl.constexpr, CHUNK: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:  # fmt: skip
    """One program finds where its expert's pairs start, and how many of them come before each chunk."""
    expert = tl.program_id(0)
    num_chunks = tl.cdiv(num_pairs, CHUNK)
    start = 0
    num_own = 0
    for first_chunk in range(0, num_chunks, BLOCK_C):
        chunks = first_chunk + tl.arange(0, BLOCK_C).to(tl.int64)
        exists = chunks < num_chunks
        begins = tl.load(chunk_ends + chunks * EXPERTS + expert - 1, mask=exists & (expert > 0), other=0)
        # Padding ends with its chunk. That is too many for the last chunk, on which no offset depends.
        ends = tl.load(chunk_ends + chunks * EXPERTS + expert, mask=exists & (expert < EXPERTS), other=CHUNK)
        counts = ends - begins
        offsets = num_own + tl.cumsum(counts, 0) - counts
        tl.store(chunk_offsets + chunks * (EXPERTS + 1) + expert, offsets, mask=exists)
        start += tl.sum(begins, 0)
        num_own += tl.sum(counts, 0)
    tl.store(starts + expert, start)
    tl.store(starts + expert + 1, num_pairs, mask=expert == EXPERTS)


@jit("num_pairs")
def _place_chunk(
    ids: tl.tensor, chunk_offsets: tl.tensor, starts: tl.tensor, order: tl.tensor, num_pairs: tl.tensor,
    EXPERTS: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """One program stores each pair of a chunk after those of its expert in earlier chunks, and earlier in its own."""
    chunk = tl.program_id(0)
    lanes = tl.arange(0, CHUNK)
    pairs = chunk * CHUNK + lanes
    exists = pairs < num_pairs
    owners = _load_owners(ids, pairs, num_pairs, EXPERTS)
    places = tl.load(starts + owners, mask=exists, other=0)
    places += tl.load(chunk_offsets + chunk.to(tl.int64) * (EXPERTS + 1) + owners, mask=exists, other=0)
    precedes = (owners[:, None] == owners[None, :]) & (lanes[:, None] < lanes[None, :])
    tl.store(order + places + tl.sum(precedes.to(tl.int32), 0), pairs, mask=exists)


def default_grouping(ids: Tensor) -> Config:
    """Return the untuned configuration for ids [tokens, k]."""
    max_pairs = next_power_of_2(len(ids)) * ids.shape[1]
    if 1024 < max_pairs <= 4096:
        return {"BLOCK": next_power_of_2(max_pairs), "CHUNK": 128, "num_warps": 16}
    return {"BLOCK": 1024, "CHUNK": 128, "num_warps": 8}


@group_by_expert.implementation(
    "triton",
    space=Space(BLOCK=(1024, 64, 2048, 4096), CHUNK=(128, 64), num_warps=(8, 16)),
    default=lambda target, ids, experts: default_grouping(ids),
)
def launch_grouping(ids: Tensor, experts: int, config: Config) -> tuple[Tensor, Tensor]:
    """Sort by counting, without atomics: in one launch up to BLOCK pairs, and otherwise by chunks, in three."""
    num_pairs = ids.numel()
    order = ids.new_empty(num_pairs)
    starts = ids.new_empty(experts + 2)
    # Steps with one tuning key must share their builds, so the largest of them decides.
    if next_power_of_2(len(ids)) * ids.shape[1] <= config["BLOCK"]:
        launch(
            _group_one_block, (experts + 1,), ids, order, starts, num_pairs,
            EXPERTS=experts, BLOCK=config["BLOCK"], num_warps=config["num_warps"],
        )  # fmt: skip
        return order, starts

    sizes = {"EXPERTS": experts, "CHUNK": config["CHUNK"]}
    num_chunks = cdiv(num_pairs, config["CHUNK"])
    chunk_ends = ids.new_empty(num_chunks, experts)
    chunk_offsets = ids.new_empty(num_chunks, experts + 1)
    block_e = min(next_power_of_2(experts), 128)
    launch(_count_chunk, (num_chunks, cdiv(experts, block_e)), ids, chunk_ends, num_pairs, BLOCK_E=block_e, **sizes)
    launch(
        _scan_chunks, (experts + 1,), chunk_ends, chunk_offsets, starts, num_pairs,
        BLOCK_C=config["BLOCK"] // 2, num_warps=config["num_warps"], **sizes,
    )  # fmt: skip
    launch(_place_chunk, (num_chunks,), ids, chunk_offsets, starts, order, num_pairs, **sizes)
    return order, starts
