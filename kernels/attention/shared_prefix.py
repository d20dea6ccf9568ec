"""Decode attention that reads a prefix once for a team of neighbouring requests.

One kernel finds how many key tiles each team has in common, from the device's page tables, so a graph can hold it. The
common tiles and each request's own are then parts, as split keys are, and are merged the same way.
"""

import math

import torch
from torch import Tensor

from tritium.kernels.attention.op import attention
from tritium.kernels.attention.triton_kernels import attend_tiles, default_config, launch_attention, merged
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Space

_COMPARED_PAGES = tl.constexpr(64)
_MAX_SPLITS = 16


@jit("num_requests")
def _common_tiles(
    page_ids: tl.tensor, rows: tl.tensor, seq_lens: tl.tensor, common: tl.tensor, num_requests: tl.tensor,
    pages_stride: tl.tensor, TEAM: tl.constexpr, BLOCK_R: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    first, members = tl.program_id(0) * TEAM, tl.arange(0, BLOCK_R)
    lengths = tl.load(seq_lens + first + members, mask=(members < TEAM) & (first + members < num_requests), other=0)
    # Padding comes last, and has no say.
    keys = tl.min(tl.where(lengths > 0, lengths, tl.load(seq_lens + first)), 0)
    tables = page_ids + tl.load(rows + first + members, mask=lengths > 0, other=0) * pages_stride
    leader, pages = page_ids + tl.load(rows + first) * pages_stride, keys // PAGE_SIZE
    for base in range(0, keys // PAGE_SIZE, _COMPARED_PAGES):
        places = base + tl.arange(0, _COMPARED_PAGES)[None, :]
        mask = (lengths > 0)[:, None] & (places < pages)
        differs = tl.load(tables[:, None] + places, mask=mask) != tl.load(leader + places, mask=places < pages)
        pages = tl.min(tl.where(mask & differs, places, pages))
    tl.store(common + tl.program_id(0), pages * PAGE_SIZE // BLOCK_N)


@jit("num_requests")
def _attend_part(
    q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, page_ids: tl.tensor, rows: tl.tensor, seq_lens: tl.tensor,
    common: tl.tensor, parts: tl.tensor, lse: tl.tensor, scale: tl.tensor, num_requests: tl.tensor,
    pages_stride: tl.tensor, TOGETHER: tl.constexpr, TEAM: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    members: tl.constexpr = TEAM if TOGETHER else 1
    kv_head, request = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS * members
    num_keys, shared = tl.load(seq_lens + request), tl.load(common + request // TEAM)
    if TOGETHER:
        start, tiles = 0, shared
    else:
        start, tiles = shared, tl.maximum((num_keys + BLOCK_N - 1) // BLOCK_N - shared, 0)
    split, num_splits = tl.program_id(1), tl.num_programs(1)
    first, last = start + split * tiles // num_splits, start + (split + 1) * tiles // num_splits

    lanes, columns = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    live = (lanes < members * GROUP) & (request + lanes // GROUP < num_requests)
    is_real = tl.load(seq_lens + request + lanes // GROUP, mask=live, other=0) > 0
    heads = ((request + lanes // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + lanes % GROUP
    mask = is_real[:, None] & (columns < DIM)
    queries = tl.load(q + heads[:, None] * DIM + columns, mask=mask, other=0.0)
    pages, last_seen = page_ids + tl.load(rows + request) * pages_stride, num_keys - 1 + tl.zeros([BLOCK_M], tl.int32)
    peak, mass = tl.full([BLOCK_M], -1e30, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    acc, peak, mass = attend_tiles(
        tl.zeros([BLOCK_M, BLOCK_D], tl.float32), peak, mass,
        queries, k_cache + kv_head * DIM, v_cache + kv_head * DIM, pages, first, last, num_keys, last_seen, scale,
        0, None, last_seen, None, heads, 0, 0, KV_HEADS * DIM, PAGE_SIZE, DIM, BLOCK_D, BLOCK_N, not TOGETHER,
    )  # fmt: skip
    places = (2 * heads + TOGETHER) * num_splits + split
    tl.store(lse + places, tl.where(is_real, peak + tl.log2(mass), float("-inf")), mask=live)
    tl.store(parts + places[:, None] * DIM + columns, acc / mass[:, None], mask=mask & (first < last))


_SPACE = Space(programs=(132, 264, 528), BLOCK_M=(16, 64), BLOCK_N=(32, 64), num_warps=(4, 8), num_stages=(3, 5))


@attention.implementation("shared_prefix", space=_SPACE, default=default_config)
def _launch(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, uniform: bool, scale: float, config: Config,
) -> Tensor:  # fmt: skip
    if not uniform:
        return launch_attention(q, k_cache, v_cache, page_ids, rows, query_starts, seq_lens, uniform, scale, config)
    (requests, heads, dim), (page_size, kv_heads), constants = q.shape, k_cache.shape[1:3], dict(config)
    least = max(next_power_of_2(group := heads // kv_heads), 16)
    block_m, programs = max(constants.pop("BLOCK_M"), least), constants.pop("programs")
    team = block_m // group
    splits = min(max(programs // (kv_heads * cdiv(next_power_of_2(requests), team)), 1), _MAX_SPLITS)
    common, lse = rows.new_empty(cdiv(requests, team)), q.new_empty(requests, heads, 2 * splits, dtype=torch.float32)
    parts, sizes = lse.new_empty(*lse.shape, dim), (requests, page_ids.stride(0))
    launch(
        _common_tiles, (len(common),), page_ids, rows, seq_lens, common, *sizes,
        TEAM=team, BLOCK_R=next_power_of_2(team), PAGE_SIZE=page_size, BLOCK_N=config["BLOCK_N"],
    )  # fmt: skip
    for together, count, height in (1, len(common), block_m), (0, requests, least):
        launch(
            _attend_part, (count * kv_heads, splits), q, k_cache, v_cache, page_ids, rows, seq_lens, common, parts, lse,
            scale * math.log2(math.e), *sizes, TOGETHER=together, TEAM=team, KV_HEADS=kv_heads, GROUP=group, DIM=dim,
            PAGE_SIZE=page_size, BLOCK_D=max(next_power_of_2(dim), 16), BLOCK_M=height, **constants,
        )  # fmt: skip
    return merged(parts, lse, torch.empty_like(q))
