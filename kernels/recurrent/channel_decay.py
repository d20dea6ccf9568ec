"""The chunked kernels of the delta rule with a decay for each channel of a key, as in Kimi Delta Attention.

They divide the work as those of triton_kernels.py do. What differs is that the decay between two tokens can no longer
be taken out of their dot product. Scaling the later token by its decay since the chunk began, and the earlier one by
the inverse of its own, would overflow. So a chunk is halved again and again: a pair of tokens on both sides of a cut
shares its decay out at that cut, and both factors are at most 1. Each halving is then one product on tensor cores.
"""

from typing import Any

import torch
from torch import Tensor

from tritium.kernels.recurrent.chunk_math import NORM_EPS, invert_unit_lower, time_step
from tritium.kernels.recurrent.chunking import chunk_extent, load_state, state_tile, store_state, zero_padding
from tritium.kernels.recurrent.op import describe_call
from tritium.kernels.recurrent.states import block_owner, longer_requests, request_extent
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config


@jit()
def _chain_products(
    queries: tl.tensor, keys: tl.tensor, log_decays: tl.tensor, qk: tl.tensor, kk: tl.tensor, CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> Any:  # fmt: skip
    """Add to qk and kk [CHUNK, CHUNK] each token's decayed products with the keys before it, over some channels.

    queries, keys and log_decays are [CHUNK, channels].
    """
    token = tl.arange(0, CHUNK)[:, None]
    other = tl.arange(0, CHUNK)[None, :]
    half = tl.full([], 1, tl.int32)
    while half < CHUNK:
        # The cut is in the middle of each block of 2 * half tokens. Sum the decays between a token and its cut.
        is_after_cut = (token & half) != 0
        is_towards_cut = ((token ^ other) < half) & ((other <= token) == is_after_cut)
        factors = tl.exp(tl.dot(is_towards_cut.to(tl.float32), log_decays, input_precision=PRECISION))
        scaled_queries = (queries * factors).to(keys.dtype)
        scaled_keys = (keys * factors).to(keys.dtype)
        spans_cut = is_after_cut & ((token ^ other) >= half) & ((token ^ other) < 2 * half)
        qk += tl.where(spans_cut, tl.dot(scaled_queries, tl.trans(scaled_keys), input_precision="ieee"), 0.0)
        kk += tl.where(spans_cut, tl.dot(scaled_keys, tl.trans(scaled_keys), input_precision="ieee"), 0.0)
        half *= 2
    return qk, kk


@jit()
def _tree_products(
    queries: tl.tensor, keys: tl.tensor, log_decay_sums: tl.tensor, qk: tl.tensor, kk: tl.tensor,
    num_nodes: tl.tensor, CHUNK: tl.constexpr,
) -> Any:  # fmt: skip
    """As `_chain_products`, for a tree, which no cut divides alike for all its paths. This takes one key at a time.

    The products with keys that are not a token's ancestors are finite, and mean nothing.
    """
    token = tl.arange(0, CHUNK)[:, None]
    other = tl.arange(0, CHUNK)[None, :]
    for node in range(num_nodes):
        key = tl.sum(tl.where(token == node, keys.to(tl.float32), 0.0), 0)[None, :]
        key_sums = tl.sum(tl.where(token == node, log_decay_sums, 0.0), 0)[None, :]
        decayed_key = key * tl.exp(tl.minimum(log_decay_sums - key_sums, 0.0))
        is_column = (other == node) & (token > node)
        qk += tl.where(is_column, tl.sum(queries * decayed_key, 1)[:, None], 0.0)
        kk += tl.where(is_column, tl.sum(keys * decayed_key, 1)[:, None], 0.0)
    return qk, kk


@jit("num_tokens", "num_requests", "num_nodes")
def _prepare_channel_chunks(
    q: tl.tensor, k: tl.tensor, steps: tl.tensor, betas: tl.tensor, log_rates: tl.tensor, step_bias: tl.tensor,
    min_dt: tl.tensor, max_dt: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor, tree: tl.tensor,
    squares: tl.tensor, decayed: tl.tensor, chunk_decays: tl.tensor, out: tl.tensor,
    num_tokens: tl.tensor, num_requests: tl.tensor, num_nodes: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr, BETA_STRIDE: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_C: tl.constexpr, WRITES: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One program prepares one chunk for one head. It writes:

    squares [heads, tokens, 2, CHUNK]: each query's decayed products with the keys that it sees in its chunk; and the
        delta rule's weights, which make the updates from the old state's errors.
    decayed [heads, tokens, 3, KEY_DIM]: the normalised query and key, times the decay since the chunk began; and the
        normalised key times the decay until the chunk ends.
    chunk_decays [chunks, heads, KEY_DIM]: the decay over the whole chunk.
    out: zeros for the padding tokens.
    """
    request, chunk = block_owner(query_starts, num_requests, tl.program_id(0), CHUNK, 2)
    head = tl.program_id(1)
    offs_t = tl.arange(0, CHUNK)
    if request == num_requests:
        first_token = tl.load(query_starts + request) + chunk * CHUNK
        zero_padding(out, first_token, num_tokens, head, 1, HEADS, VALUE_DIM, CHUNK)
        return

    query_start, start, stop, is_idle = chunk_extent(query_starts, seq_lens, request, chunk, PAGE_SIZE, WRITES, CHUNK)
    if is_idle:
        return
    tokens = (query_start + start + offs_t).to(tl.int64)[:, None]
    token_mask = (start + offs_t < stop)[:, None]
    visible = token_mask & (offs_t[None, :] <= offs_t[:, None])
    if tree is not None:
        visible &= tl.load(tree + tokens * num_nodes + offs_t[None, :], mask=visible, other=-1) >= 0

    # The lengths of queries and keys, and each query's product with its own key, which does not decay.
    qk_rows = tokens * STRIDE + head // GROUP * KEY_DIM
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    whole_queries = tl.load(q + qk_rows + offs_k, mask=token_mask & (offs_k < KEY_DIM), other=0.0).to(tl.float32)
    whole_keys = tl.load(k + qk_rows + offs_k, mask=token_mask & (offs_k < KEY_DIM), other=0.0).to(tl.float32)
    query_scales = tl.rsqrt((tl.sum(whole_queries * whole_queries, 1) + NORM_EPS) * KEY_DIM)
    key_scales = tl.rsqrt(tl.sum(whole_keys * whole_keys, 1) + NORM_EPS)
    qk = tl.where(offs_t[None, :] == offs_t[:, None], tl.sum(whole_queries * whole_keys, 1)[:, None], 0.0)
    kk = tl.zeros([CHUNK, CHUNK], tl.float32)

    head_tokens = head.to(tl.int64) * num_tokens + tokens
    rate = tl.exp(tl.load(log_rates + head))
    for base in range(0, KEY_DIM, BLOCK_C):
        channels = base + tl.arange(0, BLOCK_C)[None, :]
        mask = token_mask & (channels < KEY_DIM)
        queries = tl.load(q + qk_rows + channels, mask=mask, other=0.0)
        keys = tl.load(k + qk_rows + channels, mask=mask, other=0.0)
        raw_dt = tl.load(steps + tokens * GATE_STRIDE + head * KEY_DIM + channels, mask=mask, other=0.0)
        bias = tl.load(step_bias + head * KEY_DIM + channels, mask=channels < KEY_DIM, other=0.0)
        log_decays = tl.where(mask, -rate * time_step(raw_dt.to(tl.float32) + bias, min_dt, max_dt), 0.0)

        # Every sum of decays is taken directly. As a difference of longer sums it would lose its digits.
        if tree is None:
            since_start = tl.dot(visible.to(tl.float32), log_decays, input_precision=PRECISION)
            qk, kk = _chain_products(queries, keys, log_decays, qk, kk, CHUNK, PRECISION)
        else:  # except along a tree's paths, which are short
            since_start = tl.dot(visible.to(tl.float32), log_decays, input_precision="ieee")
            qk, kk = _tree_products(queries, keys, since_start, qk, kk, num_nodes, CHUNK)
        is_later = (offs_t[None, :] > offs_t[:, None]).to(tl.float32)
        decay_to_end = tl.exp(tl.dot(is_later, log_decays, input_precision=PRECISION))
        decay_since_start = tl.exp(since_start)

        unit_keys = keys * key_scales[:, None]
        decayed_ptrs = decayed + head_tokens * (3 * KEY_DIM) + channels
        tl.store(decayed_ptrs, (queries * query_scales[:, None] * decay_since_start).to(keys.dtype), mask=mask)
        tl.store(decayed_ptrs + KEY_DIM, (unit_keys * decay_since_start).to(keys.dtype), mask=mask)
        tl.store(decayed_ptrs + 2 * KEY_DIM, (unit_keys * decay_to_end).to(keys.dtype), mask=mask)
        chunk_decay_ptrs = chunk_decays + (tl.program_id(0).to(tl.int64) * HEADS + head) * KEY_DIM + channels
        tl.store(chunk_decay_ptrs, tl.exp(tl.sum(log_decays, 0))[None, :], mask=channels < KEY_DIM)

    square_ptrs = squares + head_tokens * (2 * CHUNK) + offs_t[None, :]
    qk = tl.where(visible, qk * query_scales[:, None] * key_scales[None, :], 0.0)
    tl.store(square_ptrs, qk.to(squares.dtype.element_ty), mask=token_mask)

    # Each update depends on those before it. Invert that triangular system.
    beta_ptrs = betas + (query_start + start + offs_t).to(tl.int64) * BETA_STRIDE + head
    beta = tl.sigmoid(tl.load(beta_ptrs, mask=start + offs_t < stop, other=0.0).to(tl.float32))
    system = tl.where(visible, kk * (beta * key_scales)[:, None] * key_scales[None, :], 0.0)
    solver = invert_unit_lower(system, CHUNK, PRECISION) * beta[None, :]
    tl.store(square_ptrs + CHUNK, solver.to(squares.dtype.element_ty), mask=token_mask)


@jit("num_tokens", "num_requests")
def _scan_channel_chunks(
    v: tl.tensor, states: tl.tensor, page_ids: tl.tensor, rows: tl.tensor, query_starts: tl.tensor,
    seq_lens: tl.tensor, squares: tl.tensor, decayed: tl.tensor, chunk_decays: tl.tensor, out: tl.tensor,
    num_tokens: tl.tensor, num_requests: tl.tensor, pages_stride: tl.tensor,
    HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, STRIDE: tl.constexpr, PAGE_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, WRITES: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """One program carries BLOCK_V rows of one head's state through all chunks of some requests, and writes outputs.

    The grid is (blocks of value rows, heads, requests at a time). The state is held transposed, as [BLOCK_K, BLOCK_V].
    `squares`, `decayed` and `chunk_decays` are from `_prepare_channel_chunks`.
    """
    head = tl.program_id(1)
    offs_t = tl.arange(0, CHUNK)
    offs_k = tl.arange(0, BLOCK_K)
    offs_v = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    state_offsets, state_mask = state_tile(head, offs_k, offs_v, KEY_DIM, VALUE_DIM)
    STATE_SIZE: tl.constexpr = HEADS * VALUE_DIM * KEY_DIM
    decayed_offsets = offs_t[:, None] * (3 * KEY_DIM) + offs_k[None, :]
    square_offsets = offs_t[:, None] * (2 * CHUNK) + offs_t[None, :]

    first_request, end_request = longer_requests(query_starts, num_requests, 1 + WRITES)
    for request in range(first_request + tl.program_id(2), end_request, tl.num_programs(2)):
        query_start, prefix_len, query_len, snapshot_len = request_extent(
            query_starts, seq_lens, None, 0, request, PAGE_SIZE
        )
        if query_len > WRITES:
            page_table = page_ids + tl.load(rows + request) * pages_stride
            snapshot_len *= WRITES
            state = load_state(states, page_table, prefix_len, state_offsets, state_mask, STATE_SIZE, PAGE_SIZE)
            chunk = (query_start // CHUNK + 2 * request).to(tl.int64)  # as `block_owner` numbers them
            # Segment 0 runs up to the snapshot, if there is one, and segment 1 from there on.
            for segment in range((snapshot_len == 0).to(tl.int32), 2):
                stop = tl.where(segment == 0, snapshot_len, query_len)
                for start in range(segment * snapshot_len, stop, CHUNK):
                    token = (query_start + start).to(tl.int64)
                    token_mask = (start + offs_t < stop)[:, None]
                    key_mask = token_mask & (offs_k < KEY_DIM)[None, :]
                    v_mask = token_mask & (offs_v < VALUE_DIM)
                    head_token = head.to(tl.int64) * num_tokens + token
                    decayed_ptrs = decayed + head_token * (3 * KEY_DIM) + decayed_offsets
                    square_ptrs = squares + head_token * (2 * CHUNK) + square_offsets

                    # The updates correct what the old state predicts for each key.
                    keys = tl.load(decayed_ptrs + KEY_DIM, mask=key_mask, other=0.0)
                    v_ptrs = v + token * STRIDE + head * VALUE_DIM + (offs_t[:, None] * STRIDE + offs_v)
                    values = tl.load(v_ptrs, mask=v_mask, other=0.0).to(tl.float32)
                    solver = tl.load(square_ptrs + CHUNK, mask=token_mask, other=0.0)
                    old_state = state.to(keys.dtype)
                    errors = values - tl.dot(keys, old_state, input_precision="ieee")
                    updates = tl.dot(solver, errors.to(keys.dtype), input_precision="ieee").to(keys.dtype)

                    # An output is what the old state gives, plus the chunk's own updates.
                    queries = tl.load(decayed_ptrs, mask=key_mask, other=0.0)
                    scores = tl.load(square_ptrs, mask=token_mask, other=0.0)
                    result = tl.dot(queries, old_state, input_precision="ieee")
                    result = tl.dot(scores, updates, result, input_precision="ieee")
                    chunk_out = out + (token * HEADS + head) * VALUE_DIM
                    out_ptrs = chunk_out + (offs_t[:, None] * (HEADS * VALUE_DIM) + offs_v)
                    tl.store(out_ptrs, result.to(keys.dtype), mask=v_mask)

                    keys_at_end = tl.load(decayed_ptrs + 2 * KEY_DIM, mask=key_mask, other=0.0)
                    chunk_decay_ptrs = chunk_decays + (chunk * HEADS + head) * KEY_DIM + offs_k
                    chunk_decay = tl.load(chunk_decay_ptrs, mask=offs_k < KEY_DIM, other=0.0)
                    state = tl.dot(tl.trans(keys_at_end), updates, state * chunk_decay[:, None], input_precision="ieee")
                    chunk += 1
                if WRITES:
                    store_state(
                        states, page_table, prefix_len, stop, state, state_offsets, state_mask, STATE_SIZE, PAGE_SIZE
                    )


def launch_channel_chunks(
    args: tuple[Any, ...], out: Tensor, chunk: int, requests_at_a_time: int, config: Config
) -> None:
    """Fill `out` for the requests that need chunks. `args` are those of `recurrence`, and `config` is the scan's."""
    q, k, v, steps, betas, log_rates, step_bias, _, least_step, most_step, states = args[:11]
    heads, layout = describe_call(*args)
    num_tokens = len(q)
    num_requests = len(layout.rows)
    num_nodes = 0 if layout.tree is None else layout.tree.shape[1]
    # A request may have two part-filled chunks: one before its snapshot, and its last.
    num_chunks = num_tokens // chunk + 2 * num_requests + 1
    squares = q.new_empty(heads.count, num_tokens, 2, chunk)
    decayed = q.new_empty(heads.count, num_tokens, 3, heads.key_dim)
    chunk_decays = q.new_empty(num_chunks, heads.count, heads.key_dim, dtype=torch.float32)
    block_k = max(next_power_of_2(heads.key_dim), 16)
    # Several tiles of [chunk, BLOCK_C] must fit in registers.
    is_light = chunk <= 32 and layout.tree is None and q.dtype != torch.float32
    block_c = min(block_k, 64 if is_light else 32)
    num_warps = 4 if is_light or chunk == 16 else 8
    sizes = {
        "HEADS": heads.count,
        "KEY_DIM": heads.key_dim,
        "VALUE_DIM": heads.value_dim,
        "STRIDE": q.stride(0),
        "PAGE_SIZE": layout.page_size,
        "BLOCK_K": block_k,
        "WRITES": int(layout.writes),
        "CHUNK": chunk,
    }
    launch(
        _prepare_channel_chunks, (num_chunks, heads.count), q, k, steps, betas, log_rates, step_bias, least_step,
        most_step, layout.query_starts, layout.seq_lens, layout.tree, squares, decayed, chunk_decays, out, num_tokens,
        num_requests, num_nodes, GROUP=heads.count // heads.key_heads, GATE_STRIDE=steps.stride(0),
        BETA_STRIDE=betas.stride(0), BLOCK_C=block_c, **sizes,
        PRECISION="ieee" if q.dtype == torch.float32 else "tf32", num_warps=num_warps, num_stages=1,
    )  # fmt: skip
    grid = (cdiv(heads.value_dim, config["BLOCK_V"]), heads.count, requests_at_a_time)
    launch(
        _scan_channel_chunks, grid, v, states, layout.page_ids, layout.rows, layout.query_starts, layout.seq_lens,
        squares, decayed, chunk_decays, out, num_tokens, num_requests, layout.page_ids.stride(0), **sizes, **config,
    )  # fmt: skip
