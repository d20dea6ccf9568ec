"""The recurrence in Triton, in the chunked form of Mamba-2's SSD and of flash-linear-attention.

A request with one token, or an accepted path of draft tokens, goes to `_step`, which reads and writes each state once.
Longer requests are cut into chunks, one of which ends at the snapshot. `_prepare_chunks` does, for all chunks at once,
what needs no state. `_scan_chunks` then walks them in order with its part of a state in registers, at three to five
products a chunk. A tree of draft tokens is one chunk under its own mask. With a decay for each channel, the chunks go
to the two kernels of channel_decay.py instead.
"""

from typing import Any

import torch
from torch import Tensor

from tritium.kernels.recurrent.channel_decay import launch_channel_chunks
from tritium.kernels.recurrent.chunk_math import NORM_EPS, invert_unit_lower, time_step
from tritium.kernels.recurrent.chunking import chunk_extent, load_state, state_tile, store_state, zero_padding
from tritium.kernels.recurrent.op import describe_call, recurrence
from tritium.kernels.recurrent.states import block_owner, longer_requests, page_before, request_extent
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Space
from tritium.kernels.runtime.target import Target

_PREPARED_HEADS = 16  # by one program of `_prepare_chunks`
_BLOCK_G = tl.constexpr(_PREPARED_HEADS)
_SCANNED_REQUESTS = 8  # at a time: a ragged step has many requests of padding, and few long ones


@jit()
def _gates(
    raw_dt: tl.tensor, log_rates: tl.tensor, step_bias: tl.tensor, head: tl.tensor, min_dt: tl.tensor, max_dt: tl.tensor
) -> Any:
    """Return the time step `dt`, and the logarithm of the decay."""
    dt = time_step(raw_dt.to(tl.float32) + tl.load(step_bias + head), min_dt, max_dt)
    return dt, -dt * tl.exp(tl.load(log_rates + head))


@jit("levels", "uniform")
def _step(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, steps: tl.tensor, betas: tl.tensor, log_rates: tl.tensor,
    step_bias: tl.tensor, skip: tl.tensor, min_dt: tl.tensor, max_dt: tl.tensor, states: tl.tensor, page_ids: tl.tensor,
    rows: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor, path: tl.tensor, out: tl.tensor, levels: tl.tensor,
    uniform: tl.tensor, pages_stride: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr, BETA_STRIDE: tl.constexpr, CHANNEL_DECAY: tl.constexpr, PAGE_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    """One program advances BLOCK_V rows of one head's state past a request's one token, or along its `path`.

    The grid is (blocks of value rows, heads, requests). Without a `path`, longer requests are skipped.
    """
    head = tl.program_id(1)
    request = tl.program_id(2)
    offs_k = tl.arange(0, BLOCK_K)
    offs_v = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    v_mask = offs_v < VALUE_DIM
    v_columns = head * VALUE_DIM + offs_v
    k_columns = head // GROUP * KEY_DIM + offs_k
    page_table = page_ids + tl.load(rows + request) * pages_stride
    query_start, prefix_len, query_len, snapshot_len = request_extent(
        query_starts, seq_lens, path, levels, request, PAGE_SIZE
    )
    if (query_len == 0) | ((query_len > 1) & (path is None)):
        if path is None:  # in a uniform step, a padding request has a padding token
            tl.store(out + request * (HEADS * VALUE_DIM) + v_columns, 0.0, mask=v_mask & (uniform != 0))
        return

    state_offsets = v_columns[:, None] * KEY_DIM + offs_k[None, :]
    state_mask = v_mask[:, None] & (offs_k < KEY_DIM)[None, :]
    STATE_SIZE: tl.constexpr = HEADS * VALUE_DIM * KEY_DIM
    source = states + page_before(page_table, prefix_len, prefix_len > 0, PAGE_SIZE) * STATE_SIZE
    target = states + page_before(page_table, prefix_len + query_len, query_len > 0, PAGE_SIZE) * STATE_SIZE
    state = tl.load(source + state_offsets, mask=state_mask & (prefix_len > 0), other=0.0)
    for level in range(1 if path is None else query_len):
        token = (query_start if path is None else tl.load(path + request * levels + level)).to(tl.int64)
        key = tl.load(k + token * STRIDE + k_columns, mask=offs_k < KEY_DIM, other=0.0).to(tl.float32)
        value = tl.load(v + token * STRIDE + v_columns, mask=v_mask, other=0.0).to(tl.float32)
        if CHANNEL_DECAY:
            channels = head * KEY_DIM + offs_k
            raw_dt = tl.load(steps + token * GATE_STRIDE + channels, mask=offs_k < KEY_DIM, other=0.0).to(tl.float32)
            dt = time_step(raw_dt + tl.load(step_bias + channels, mask=offs_k < KEY_DIM, other=0.0), min_dt, max_dt)
            log_decay = (-dt * tl.exp(tl.load(log_rates + head)))[None, :]
        else:
            raw_dt = tl.load(steps + token * GATE_STRIDE + head)
            dt, log_decay = _gates(raw_dt, log_rates, step_bias, head, min_dt, max_dt)
        state *= tl.exp(log_decay)
        if betas is None:
            update = dt * value
        else:
            key *= tl.rsqrt(tl.sum(key * key, 0) + NORM_EPS)
            beta = tl.sigmoid(tl.load(betas + token * BETA_STRIDE + head).to(tl.float32))
            update = beta * (value - tl.sum(state * key[None, :], 1))
        state += update[:, None] * key[None, :]

        if path is None:
            query = tl.load(q + token * STRIDE + k_columns, mask=offs_k < KEY_DIM, other=0.0).to(tl.float32)
            if betas is not None:
                query *= tl.rsqrt((tl.sum(query * query, 0) + NORM_EPS) * KEY_DIM)
            result = tl.sum(state * query[None, :], 1)
            if skip is not None:
                result += tl.load(skip + head) * value
            tl.store(out + token * (HEADS * VALUE_DIM) + v_columns, result.to(out.dtype.element_ty), mask=v_mask)
        elif level + 1 == snapshot_len:
            tl.debug_barrier()
            snapshot_page = page_before(page_table, prefix_len + snapshot_len, snapshot_len > 0, PAGE_SIZE)
            tl.store(states + snapshot_page * STATE_SIZE + state_offsets, state, mask=state_mask)
    tl.debug_barrier()  # the source has been read, and may be the target
    tl.store(target + state_offsets, state, mask=state_mask)


@jit("num_tokens", "num_requests", "num_nodes")
def _prepare_chunks(
    q: tl.tensor, k: tl.tensor, steps: tl.tensor, betas: tl.tensor, log_rates: tl.tensor, step_bias: tl.tensor,
    min_dt: tl.tensor, max_dt: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor, tree: tl.tensor,
    scores: tl.tensor, solvers: tl.tensor, factors: tl.tensor, out: tl.tensor,
    num_tokens: tl.tensor, num_requests: tl.tensor, num_nodes: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK_K: tl.constexpr, WRITES: tl.constexpr,
    CHUNK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One program prepares one chunk, for up to _BLOCK_G heads of one key head. It writes:

    scores [key heads, tokens, CHUNK]: each query's products with the keys that it sees in its chunk.
    solvers [heads, tokens, CHUNK]: the delta rule's weights, which make the updates from the old state's errors.
    factors [heads, 3, tokens]: the logarithm of the decay since the chunk began, a key's scale and a query's.
        In Mamba-2 a key's scale is `dt`, and a query has none.
    out: zeros for the padding tokens.
    """
    request, chunk = block_owner(query_starts, num_requests, tl.program_id(0), CHUNK, 2)
    key_head = tl.program_id(1)
    head_block = tl.program_id(2)
    offs_t = tl.arange(0, CHUNK)
    first_head = key_head * GROUP + head_block * _BLOCK_G
    num_heads = tl.minimum(GROUP - head_block * _BLOCK_G, _BLOCK_G)
    if request == num_requests:
        first_token = tl.load(query_starts + request) + chunk * CHUNK
        zero_padding(out, first_token, num_tokens, first_head, num_heads, HEADS, VALUE_DIM, CHUNK)
        return

    query_start, start, stop, is_idle = chunk_extent(query_starts, seq_lens, request, chunk, PAGE_SIZE, WRITES, CHUNK)
    if is_idle:
        return
    tokens = (query_start + start + offs_t).to(tl.int64)
    token_mask = start + offs_t < stop
    visible = token_mask[:, None] & (offs_t[None, :] <= offs_t[:, None])
    if tree is not None:
        visible &= tl.load(tree + tokens[:, None] * num_nodes + offs_t[None, :], mask=visible, other=-1) >= 0

    # The gates, as [CHUNK, _BLOCK_G].
    offs_g = tl.arange(0, _BLOCK_G)[None, :]
    heads = first_head + tl.minimum(offs_g, num_heads - 1)
    gate_mask = token_mask[:, None] & (offs_g < num_heads)
    raw_dt = tl.load(steps + tokens[:, None] * GATE_STRIDE + heads, mask=gate_mask, other=0.0)
    dt, log_decays = _gates(raw_dt, log_rates, step_bias, heads, min_dt, max_dt)
    if tree is None:
        log_decay_sums = tl.cumsum(log_decays, 0)
    else:
        log_decay_sums = tl.dot(visible.to(tl.float32), log_decays, input_precision="ieee")
    factor_ptrs = factors + heads.to(tl.int64) * 3 * num_tokens + tokens[:, None]
    tl.store(factor_ptrs, log_decay_sums, mask=gate_mask)

    # The scores. All heads of a key head share them, so only its first program stores them.
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    qk_offsets = tokens[:, None] * STRIDE + key_head * KEY_DIM + offs_k
    qk_mask = token_mask[:, None] & (offs_k < KEY_DIM)
    queries = tl.load(q + qk_offsets, mask=qk_mask, other=0.0)
    keys = tl.load(k + qk_offsets, mask=qk_mask, other=0.0)
    qk = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    square_offsets = tokens[:, None] * CHUNK + offs_t[None, :]
    if betas is None:
        tl.store(factor_ptrs + num_tokens, dt, mask=gate_mask)
    else:
        query_scales = tl.rsqrt((tl.sum(queries.to(tl.float32) * queries.to(tl.float32), 1) + NORM_EPS) * KEY_DIM)
        key_scales = tl.rsqrt(tl.sum(keys.to(tl.float32) * keys.to(tl.float32), 1) + NORM_EPS)
        tl.store(factor_ptrs + num_tokens, key_scales[:, None], mask=gate_mask)
        tl.store(factor_ptrs + 2 * num_tokens, query_scales[:, None], mask=gate_mask)
        qk *= query_scales[:, None] * key_scales[None, :]
    qk = tl.where(visible, qk, 0.0).to(scores.dtype.element_ty)
    scores_mask = token_mask[:, None] & (head_block == 0)
    tl.store(scores + key_head.to(tl.int64) * num_tokens * CHUNK + square_offsets, qk, mask=scores_mask)

    # In the delta rule each update depends on those before it. Invert that triangular system for each head.
    if betas is not None:
        kk = tl.dot(keys, tl.trans(keys), input_precision="ieee") * key_scales[:, None] * key_scales[None, :]
        kk = tl.where(visible & (offs_t[None, :] < offs_t[:, None]), kk, 0.0)
        for head_in_block in range(num_heads):
            head = (first_head + head_in_block).to(tl.int64)
            head_sums = tl.sum(tl.where(offs_g == head_in_block, log_decay_sums, 0.0), 1)
            beta = tl.sigmoid(tl.load(betas + tokens * GATE_STRIDE + head, mask=token_mask, other=0.0).to(tl.float32))
            decay_between = tl.exp(tl.minimum(head_sums[:, None] - head_sums[None, :], 0.0))
            solver = invert_unit_lower(beta[:, None] * decay_between * kk, CHUNK, PRECISION) * beta[None, :]
            solver_ptrs = solvers + head * num_tokens * CHUNK + square_offsets
            tl.store(solver_ptrs, solver.to(queries.dtype), mask=token_mask[:, None])


@jit("num_tokens", "num_requests")
def _scan_chunks(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, skip: tl.tensor, states: tl.tensor, page_ids: tl.tensor,
    rows: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor, scores: tl.tensor, solvers: tl.tensor,
    factors: tl.tensor, out: tl.tensor, num_tokens: tl.tensor, num_requests: tl.tensor, pages_stride: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, WRITES: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """One program carries BLOCK_V rows of one head's state through all chunks of some requests, and writes outputs.

    The grid is (blocks of value rows, heads, requests at a time). The state is held transposed, as [BLOCK_K, BLOCK_V].
    `scores`, `solvers` and `factors` are from `_prepare_chunks`.
    """
    head = tl.program_id(1)
    offs_t = tl.arange(0, CHUNK)
    offs_k = tl.arange(0, BLOCK_K)
    offs_v = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    state_offsets, state_mask = state_tile(head, offs_k, offs_v, KEY_DIM, VALUE_DIM)
    STATE_SIZE: tl.constexpr = HEADS * VALUE_DIM * KEY_DIM
    factors += head.to(tl.int64) * 3 * num_tokens
    qk_offsets = offs_t[:, None] * STRIDE + head // GROUP * KEY_DIM + offs_k[None, :]
    square_offsets = offs_t[:, None] * CHUNK + offs_t[None, :]

    # WRITES is 0 or 1: a step that writes has a snapshot, and leaves single tokens to `_step`.
    first_request, end_request = longer_requests(query_starts, num_requests, 1 + WRITES)
    for request in range(first_request + tl.program_id(2), end_request, tl.num_programs(2)):
        query_start, prefix_len, query_len, snapshot_len = request_extent(
            query_starts, seq_lens, None, 0, request, PAGE_SIZE
        )
        if query_len > WRITES:
            page_table = page_ids + tl.load(rows + request) * pages_stride
            snapshot_len *= WRITES
            state = load_state(states, page_table, prefix_len, state_offsets, state_mask, STATE_SIZE, PAGE_SIZE)
            # Segment 0 runs up to the snapshot, if there is one, and segment 1 from there on.
            for segment in range((snapshot_len == 0).to(tl.int32), 2):
                stop = tl.where(segment == 0, snapshot_len, query_len)
                for start in range(segment * snapshot_len, stop, CHUNK):
                    token = (query_start + start).to(tl.int64)
                    token_mask = start + offs_t < stop
                    qk_mask = token_mask[:, None] & (offs_k < KEY_DIM)[None, :]
                    v_mask = token_mask[:, None] & (offs_v < VALUE_DIM)
                    queries = tl.load(q + token * STRIDE + qk_offsets, mask=qk_mask, other=0.0)
                    keys = tl.load(k + token * STRIDE + qk_offsets, mask=qk_mask, other=0.0)
                    v_ptrs = v + token * STRIDE + head * VALUE_DIM + (offs_t[:, None] * STRIDE + offs_v)
                    values = tl.load(v_ptrs, mask=v_mask, other=0.0).to(tl.float32)
                    chunk_scores = scores + ((head // GROUP).to(tl.int64) * num_tokens + token) * CHUNK
                    qk = tl.load(chunk_scores + square_offsets, mask=token_mask[:, None], other=0.0).to(tl.float32)
                    log_decay_sums = tl.load(factors + token + offs_t, mask=token_mask, other=0.0)
                    key_scales = tl.load(factors + num_tokens + token + offs_t, mask=token_mask, other=0.0)
                    chunk_log_decay = tl.load(factors + token + tl.minimum(stop - start, CHUNK) - 1)

                    # An output is what the old state gives, plus the chunk's own updates.
                    old_state = state.to(keys.dtype)
                    decay_since_start = tl.exp(log_decay_sums)
                    qk *= tl.exp(tl.minimum(log_decay_sums[:, None] - log_decay_sums[None, :], 0.0))
                    result = tl.dot(queries, old_state, input_precision="ieee") * decay_since_start[:, None]
                    if solvers is None:
                        updates = values
                        qk *= key_scales[None, :]
                    else:
                        query_scales = tl.load(factors + 2 * num_tokens + token + offs_t, mask=token_mask, other=0.0)
                        result *= query_scales[:, None]
                        chunk_solver = solvers + (head.to(tl.int64) * num_tokens + token) * CHUNK
                        solver = tl.load(chunk_solver + square_offsets, mask=token_mask[:, None], other=0.0)
                        predicted = tl.dot(keys, old_state, input_precision="ieee")
                        errors = values - predicted * (decay_since_start * key_scales)[:, None]
                        updates = tl.dot(solver, errors.to(keys.dtype), input_precision="ieee")
                    result = tl.dot(qk.to(keys.dtype), updates.to(keys.dtype), result, input_precision="ieee")
                    if skip is not None:
                        result += tl.load(skip + head) * values
                    chunk_out = out + (token * HEADS + head) * VALUE_DIM
                    out_ptrs = chunk_out + (offs_t[:, None] * (HEADS * VALUE_DIM) + offs_v)
                    tl.store(out_ptrs, result.to(keys.dtype), mask=v_mask)

                    decay_to_end = tl.exp(tl.minimum(chunk_log_decay - log_decay_sums, 0.0))
                    decayed_updates = (updates * (decay_to_end * key_scales)[:, None]).to(keys.dtype)
                    state = tl.dot(
                        tl.trans(keys), decayed_updates, state * tl.exp(chunk_log_decay), input_precision="ieee"
                    )
                if WRITES:
                    store_state(
                        states, page_table, prefix_len, stop, state, state_offsets, state_mask, STATE_SIZE, PAGE_SIZE
                    )


def _step_config(key_dim: int) -> Config:
    """Return the untuned configuration of `_step`."""
    return {"BLOCK_V": 32 if key_dim <= 128 else 16, "num_warps": 4, "num_stages": 1}


def _default(target: Target, q: Tensor, *args: Any) -> Config:
    """Return the untuned configuration: of `_step` if a step needs no other kernel, and else of the chunked ones."""
    heads, layout = describe_call(q, *args)
    if layout.kind in ("decode", "commit"):
        return {"CHUNK": 16, **_step_config(heads.key_dim)}
    num_warps = 4 if heads.key_dim <= 128 else 8
    has_tensor_cores = q.dtype != torch.float32 or not target.capability
    if layout.kind != "ragged" or not has_tensor_cores:  # a step of draft tokens has few
        return {"CHUNK": 16, "BLOCK_V": 16, "num_warps": num_warps, "num_stages": 1}
    # Two stages of queries, keys and smaller tiles take about 100 KiB.
    stages = 2 if target.shared_bytes > 128 * 1024 else 1
    # With a decay for each channel, most of the work is on a chunk's pairs of tokens, so shorter chunks win.
    chunk = 64 if heads.key_dim <= 128 and not heads.channel_decay else 32
    return {"CHUNK": chunk, "BLOCK_V": 32, "num_warps": num_warps, "num_stages": stages}


_SPACE = Space(CHUNK=(16, 32, 64), BLOCK_V=(16, 32, 64), num_warps=(4, 8), num_stages=(1, 2, 3))


@recurrence.implementation("triton", space=_SPACE, default=_default)
def _launch(
    q: Tensor, k: Tensor, v: Tensor, steps: Tensor, betas: Tensor | None, log_rates: Tensor, step_bias: Tensor,
    skip: Tensor | None, least_step: float, most_step: float, states: Tensor,
    page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, uniform: bool, page_size: int,
    writes: bool, tree: Tensor | None, path: Tensor | None, config: Config,
) -> Tensor:  # fmt: skip
    """Run `recurrence` in Triton."""
    num_heads, value_dim, key_dim = states.shape[1:]
    has_channel_decay = steps.shape[1] != num_heads
    beta_stride = steps.stride(0) if betas is None else betas.stride(0)
    if not q.stride(0) == k.stride(0) == v.stride(0) or (beta_stride != steps.stride(0) and not has_channel_decay):
        raise ValueError("q, k and v must be columns of one tensor, and so must a head's step and beta")
    key_heads = k.shape[1] // key_dim
    group_size = num_heads // key_heads
    num_tokens = len(q)
    num_requests = len(rows)
    constants = dict(config)
    chunk = constants.pop("CHUNK")
    out = v.new_empty(num_tokens if path is None else 0, v.shape[1])
    sizes = {
        "HEADS": num_heads,
        "GROUP": group_size,
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        "STRIDE": q.stride(0),
        "PAGE_SIZE": page_size,
        "BLOCK_K": max(next_power_of_2(key_dim), 16),
    }

    if writes:
        needs_no_chunks = uniform or path is not None
        step_constants = constants if needs_no_chunks else _step_config(key_dim)
        levels = 0 if path is None else path.shape[1]
        grid = (cdiv(value_dim, step_constants["BLOCK_V"]), num_heads, num_requests)
        launch(
            _step, grid, q, k, v, steps, betas, log_rates, step_bias, skip, least_step, most_step, states, page_ids,
            rows, query_starts, seq_lens, path, out if path is None else None, levels, int(uniform), page_ids.stride(0),
            GATE_STRIDE=steps.stride(0), BETA_STRIDE=beta_stride, CHANNEL_DECAY=has_channel_decay, **sizes,
            **step_constants,
        )  # fmt: skip
        if needs_no_chunks:
            return out

    num_nodes = 0 if tree is None else tree.shape[1]
    chunk = max(chunk, next_power_of_2(num_nodes))
    requests_at_a_time = min(num_requests, _SCANNED_REQUESTS) if writes else num_requests
    if has_channel_decay:
        gates = steps, betas, log_rates, step_bias, skip, least_step, most_step
        layout = page_ids, rows, query_starts, seq_lens, uniform, page_size, writes, tree, path
        launch_channel_chunks((q, k, v, *gates, states, *layout), out, chunk, requests_at_a_time, constants)
        return out

    is_delta = betas is not None
    scores = q.new_empty(key_heads, num_tokens, chunk)
    solvers = q.new_empty(num_heads, num_tokens, chunk) if is_delta else None
    factors = q.new_empty(num_heads, 3, num_tokens, dtype=torch.float32)
    # A request may have two part-filled chunks: one before its snapshot, and its last.
    num_chunks = num_tokens // chunk + 2 * num_requests + 1
    grid = (num_chunks, key_heads, cdiv(group_size, _PREPARED_HEADS))
    launch(
        _prepare_chunks, grid, q, k, steps, betas, log_rates, step_bias, least_step, most_step, query_starts, seq_lens,
        tree, scores, solvers, factors, out, num_tokens, num_requests, num_nodes,
        GATE_STRIDE=steps.stride(0), WRITES=int(writes), CHUNK=chunk, **sizes,
        PRECISION="ieee" if q.dtype == torch.float32 else "tf32",
        num_warps=8 if chunk > 16 and is_delta else 4, num_stages=1,
    )  # fmt: skip

    grid = (cdiv(value_dim, config["BLOCK_V"]), num_heads, requests_at_a_time)
    launch(
        _scan_chunks, grid, q, k, v, skip, states, page_ids, rows, query_starts, seq_lens, scores, solvers, factors,
        out, num_tokens, num_requests, page_ids.stride(0), WRITES=int(writes), CHUNK=chunk, **sizes, **constants,
    )  # fmt: skip
    return out
