"""Cascade attention for decode: a prefix that a team of neighbouring requests shares is read once for all of them.

`_common_tiles` finds how many key tiles each team has in common. It reads the device's page tables, so a graph can hold
it. `_attend_part` then runs twice: on each team's common tiles, and on each request's remaining ones. The results are
merged as the splits of a request's keys are.
"""

import math

import torch
from torch import Tensor

from tritium.kernels.attention.op import attention
from tritium.kernels.attention.triton_kernels import attend_tiles, default_config, launch_attention, merge_splits
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Space

_COMPARED_PAGES = tl.constexpr(64)  # page ids of each request that a program compares at a time
_MAX_SPLITS = 16


@jit("num_requests")
def _common_tiles(
    page_ids: tl.tensor, rows: tl.tensor, seq_lens: tl.tensor, common: tl.tensor, num_requests: tl.tensor,
    pages_stride: tl.tensor, TEAM: tl.constexpr, BLOCK_R: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program writes to common [teams] how many leading key tiles the TEAM requests of one team share."""
    leader = tl.program_id(0) * TEAM
    members = tl.arange(0, BLOCK_R)
    lens = tl.load(seq_lens + leader + members, mask=(members < TEAM) & (leader + members < num_requests), other=0)
    # Padding requests come last, and do not count.
    min_len = tl.min(tl.where(lens > 0, lens, tl.load(seq_lens + leader)), 0)
    member_tables = page_ids + tl.load(rows + leader + members, mask=lens > 0, other=0) * pages_stride
    leader_table = page_ids + tl.load(rows + leader) * pages_stride
    num_common_pages = min_len // PAGE_SIZE
    for base in range(0, min_len // PAGE_SIZE, _COMPARED_PAGES):
        columns = base + tl.arange(0, _COMPARED_PAGES)[None, :]
        mask = (lens > 0)[:, None] & (columns < num_common_pages)
        member_pages = tl.load(member_tables[:, None] + columns, mask=mask)
        leader_pages = tl.load(leader_table + columns, mask=columns < num_common_pages)
        differs = member_pages != leader_pages
        num_common_pages = tl.min(tl.where(mask & differs, columns, num_common_pages))
    tl.store(common + tl.program_id(0), num_common_pages * PAGE_SIZE // BLOCK_N)


@jit("num_requests")
def _attend_part(
    q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, page_ids: tl.tensor, rows: tl.tensor, seq_lens: tl.tensor,
    common: tl.tensor, parts: tl.tensor, lse: tl.tensor, scale: tl.tensor, num_requests: tl.tensor,
    pages_stride: tl.tensor, TOGETHER: tl.constexpr, TEAM: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program attends over one split of one KV head's tiles: with TOGETHER a team's common ones, else a request's.

    It writes parts [requests, heads, 2 * splits, DIM], and their log-sum-exp in base 2 to `lse`.
    """
    REQUESTS: tl.constexpr = TEAM if TOGETHER else 1
    kv_head = tl.program_id(0) % KV_HEADS
    request = tl.program_id(0) // KV_HEADS * REQUESTS
    num_keys = tl.load(seq_lens + request)
    num_common_tiles = tl.load(common + request // TEAM)
    if TOGETHER:
        skipped_tiles = 0
        num_tiles = num_common_tiles
    else:
        skipped_tiles = num_common_tiles
        num_tiles = tl.maximum((num_keys + BLOCK_N - 1) // BLOCK_N - num_common_tiles, 0)
    split = tl.program_id(1)
    num_splits = tl.num_programs(1)
    first_tile = skipped_tiles + split * num_tiles // num_splits
    end_tile = skipped_tiles + (split + 1) * num_tiles // num_splits

    offs_m = tl.arange(0, BLOCK_M)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    row_mask = (offs_m < REQUESTS * GROUP) & (request + offs_m // GROUP < num_requests)
    is_real = tl.load(seq_lens + request + offs_m // GROUP, mask=row_mask, other=0) > 0
    q_rows = ((request + offs_m // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + offs_m % GROUP
    mask = is_real[:, None] & (offs_d < DIM)
    queries = tl.load(q + q_rows[:, None] * DIM + offs_d, mask=mask, other=0.0)

    page_table = page_ids + tl.load(rows + request) * pages_stride
    positions = num_keys - 1 + tl.zeros([BLOCK_M], tl.int32)
    row_max = tl.full([BLOCK_M], -1e30, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    k_head = k_cache + kv_head * DIM
    v_head = v_cache + kv_head * DIM
    acc, row_max, row_sum = attend_tiles(
        acc, row_max, row_sum, queries, k_head, v_head, page_table, first_tile, end_tile, num_keys, positions, scale,
        0, None, positions, None, q_rows, 0, 0,  # no window, soft cap or bias
        KV_HEADS * DIM, PAGE_SIZE, DIM, BLOCK_D, BLOCK_N, not TOGETHER,
    )  # fmt: skip

    out_rows = (2 * q_rows + TOGETHER) * num_splits + split
    tl.store(lse + out_rows, tl.where(is_real, row_max + tl.log2(row_sum), float("-inf")), mask=row_mask)
    tl.store(parts + out_rows[:, None] * DIM + offs_d, acc / row_sum[:, None], mask=mask & (first_tile < end_tile))


_SPACE = Space(programs=(132, 264, 528), BLOCK_M=(16, 64), BLOCK_N=(32, 64), num_warps=(4, 8), num_stages=(3, 5))


@attention.implementation("shared_prefix", space=_SPACE, default=default_config)
def _launch(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, uniform: bool, scale: float, config: Config,
) -> Tensor:  # fmt: skip
    """Run a decode step by teams, and any other step with the ordinary kernel. A team's query heads fill one tile."""
    if not uniform:
        return launch_attention(q, k_cache, v_cache, page_ids, rows, query_starts, seq_lens, uniform, scale, config)
    num_requests, heads, head_dim = q.shape
    page_size, kv_heads = k_cache.shape[1:3]
    group_size = heads // kv_heads
    constants = dict(config)
    request_block_m = max(next_power_of_2(group_size), 16)
    team_block_m = max(constants.pop("BLOCK_M"), request_block_m)
    team_size = team_block_m // group_size
    num_teams = cdiv(num_requests, team_size)
    unsplit_programs = kv_heads * cdiv(next_power_of_2(num_requests), team_size)
    num_splits = min(max(constants.pop("programs") // unsplit_programs, 1), _MAX_SPLITS)

    common = rows.new_empty(num_teams)
    lse = q.new_empty(num_requests, heads, 2 * num_splits, dtype=torch.float32)
    parts = lse.new_empty(*lse.shape, head_dim)
    launch(
        _common_tiles, (num_teams,), page_ids, rows, seq_lens, common, num_requests, page_ids.stride(0),
        TEAM=team_size, BLOCK_R=next_power_of_2(team_size), PAGE_SIZE=page_size, BLOCK_N=config["BLOCK_N"],
    )  # fmt: skip
    for together, num_blocks, block_m in (1, num_teams, team_block_m), (0, num_requests, request_block_m):
        grid = (num_blocks * kv_heads, num_splits)
        launch(
            _attend_part, grid, q, k_cache, v_cache, page_ids, rows, seq_lens, common, parts, lse,
            scale * math.log2(math.e), num_requests, page_ids.stride(0),
            TOGETHER=together, TEAM=team_size, KV_HEADS=kv_heads, GROUP=group_size, DIM=head_dim, PAGE_SIZE=page_size,
            BLOCK_D=max(next_power_of_2(head_dim), 16), BLOCK_M=block_m, **constants,
        )  # fmt: skip
    return merge_splits(parts, lse, torch.empty_like(q))
