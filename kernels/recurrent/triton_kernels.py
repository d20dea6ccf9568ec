"""The recurrence in Triton.

A request with one token, or an accepted path, goes to `_step`, which reads and writes each state once. Longer ones are
cut into chunks, one of which ends at the snapshot. `_prepare_chunks` does, for all chunks at once, what needs no state.
`_scan_chunks` then walks them in order with its part of a state in registers, at three to five products a chunk.
A tree of drafts is one chunk under its own mask.
"""

from typing import Any

import torch
from torch import Tensor

from tritium.kernels.recurrent.op import UNIT_EPS, Heads, recurrence
from tritium.kernels.recurrent.states import Places, block_owner, extent, longer_requests, page_before
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Space
from tritium.kernels.runtime.target import Target

_UNIT_EPS = tl.constexpr(UNIT_EPS)
_GATED_HEADS = 16  # whose gates one program prepares
_BLOCK_G = tl.constexpr(_GATED_HEADS)
_SCANNED_REQUESTS = 8  # at a time: a ragged step has many requests of padding, and few long ones


@jit()
def _gates(
    raw: tl.tensor, log_rates: tl.tensor, step_bias: tl.tensor, head: tl.tensor, least: tl.tensor, most: tl.tensor
) -> Any:
    """The step, and the logarithm of the decay."""
    x = raw.to(tl.float32) + tl.load(step_bias + head)
    small = tl.exp(-tl.abs(x))
    # 1 + small would lose the digits of a short step, so a series takes over.
    rest = tl.where(small < 0.02, small * (1 - small * (0.5 - small * (1 / 3 - small / 4))), tl.log(1 + small))
    step = tl.minimum(tl.maximum(tl.maximum(x, 0.0) + rest, least), most)
    return step, -step * tl.exp(tl.load(log_rates + head))


@jit("levels", "uniform")
def _step(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, steps: tl.tensor, betas: tl.tensor, log_rates: tl.tensor,
    step_bias: tl.tensor, skip: tl.tensor, least: tl.tensor, most: tl.tensor, states: tl.tensor, page_ids: tl.tensor,
    rows: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor, path: tl.tensor, out: tl.tensor, levels: tl.tensor,
    uniform: tl.tensor, pages_stride: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:  # fmt: skip
    head, request, dims = tl.program_id(1), tl.program_id(2), tl.arange(0, BLOCK_K)
    lanes = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    live, units, columns = lanes < VALUE_DIM, head * VALUE_DIM + lanes, head // GROUP * KEY_DIM + dims
    pages = page_ids + tl.load(rows + request) * pages_stride
    begin, first, count, edge = extent(query_starts, seq_lens, path, levels, request, PAGE_SIZE)
    if (count == 0) | ((count > 1) & (path is None)):
        if path is None:
            tl.store(out + request * (HEADS * VALUE_DIM) + units, 0.0, mask=live & (uniform != 0))
        return
    cells, mask = units[:, None] * KEY_DIM + dims[None, :], live[:, None] & (dims < KEY_DIM)[None, :]
    SIZE: tl.constexpr = HEADS * VALUE_DIM * KEY_DIM
    source = states + page_before(pages, first, first > 0, PAGE_SIZE) * SIZE
    target = states + page_before(pages, first + count, count > 0, PAGE_SIZE) * SIZE
    state = tl.load(source + cells, mask=mask & (first > 0), other=0.0)
    for level in range(1 if path is None else count):
        token = (begin if path is None else tl.load(path + request * levels + level)).to(tl.int64)
        key = tl.load(k + token * STRIDE + columns, mask=dims < KEY_DIM, other=0.0).to(tl.float32)
        value = tl.load(v + token * STRIDE + units, mask=live, other=0.0).to(tl.float32)
        step, decay = _gates(tl.load(steps + token * GATE_STRIDE + head), log_rates, step_bias, head, least, most)
        state *= tl.exp(decay)
        if betas is None:
            update = step * value
        else:
            key *= tl.rsqrt(tl.sum(key * key, 0) + _UNIT_EPS)
            gain = tl.sigmoid(tl.load(betas + token * GATE_STRIDE + head).to(tl.float32))
            update = gain * (value - tl.sum(state * key[None, :], 1))
        state += update[:, None] * key[None, :]
        if path is None:
            query = tl.load(q + token * STRIDE + columns, mask=dims < KEY_DIM, other=0.0).to(tl.float32)
            if betas is not None:
                query *= tl.rsqrt((tl.sum(query * query, 0) + _UNIT_EPS) * KEY_DIM)
            result = tl.sum(state * query[None, :], 1)
            if skip is not None:
                result += tl.load(skip + head) * value
            tl.store(out + token * (HEADS * VALUE_DIM) + units, result.to(out.dtype.element_ty), mask=live)
        elif level + 1 == edge:
            tl.debug_barrier()
            tl.store(states + page_before(pages, first + edge, edge > 0, PAGE_SIZE) * SIZE + cells, state, mask=mask)
    tl.debug_barrier()  # the source has been read, and may be the target
    tl.store(target + cells, state, mask=mask)


@jit()
def _inverse(lower: tl.tensor, CHUNK: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Of the identity plus a strictly lower matrix. Each round joins the inverses of two neighbouring diagonal blocks,
    which, unlike a series of powers, stays accurate when keys repeat."""
    lanes = tl.arange(0, CHUNK)
    apart = lanes[:, None] ^ lanes[None, :]
    inverse, size = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)), tl.full([], 2, tl.int32)
    while size < CHUNK:
        corners = tl.where((apart >= size) & (apart < 2 * size), -lower, 0.0)
        left = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse = tl.dot(left, inverse, inverse, input_precision=PRECISION)
        size *= 2
    return inverse


@jit("num_tokens", "num_requests", "num_nodes")
def _prepare_chunks(
    q: tl.tensor, k: tl.tensor, steps: tl.tensor, betas: tl.tensor, log_rates: tl.tensor, step_bias: tl.tensor,
    least: tl.tensor, most: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor, tree: tl.tensor,
    scores: tl.tensor, solvers: tl.tensor, factors: tl.tensor, out: tl.tensor,
    num_tokens: tl.tensor, num_requests: tl.tensor, num_nodes: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK_K: tl.constexpr, WRITES: tl.constexpr,
    CHUNK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """scores [key heads, tokens, CHUNK] gets each query's products with the keys that it sees in its chunk.
    solvers [heads, tokens, CHUNK] gets the weights that make each update out of what the old state fails to predict.
    factors [heads, 3, tokens] gets the logarithm of the decay since the chunk began, a key's scale and a query's.
    """
    request, index = block_owner(query_starts, num_requests, tl.program_id(0), CHUNK, 2)
    key_head, part, lanes = tl.program_id(1), tl.program_id(2), tl.arange(0, CHUNK)
    lowest, num_heads = key_head * GROUP + part * _BLOCK_G, tl.minimum(GROUP - part * _BLOCK_G, _BLOCK_G)
    if request == num_requests:
        padding = (tl.load(query_starts + request) + index * CHUNK + lanes).to(tl.int64)[:, None]
        for base in range(0, num_heads * VALUE_DIM, 64):
            units = base + tl.arange(0, 64)[None, :]
            is_padding = (padding < num_tokens) & (units < num_heads * VALUE_DIM)
            tl.store(out + (padding * HEADS + lowest) * VALUE_DIM + units, 0.0, mask=is_padding)
        return
    begin, _, count, edge = extent(query_starts, seq_lens, None, 0, request, PAGE_SIZE)
    edge *= WRITES
    early = tl.cdiv(edge, CHUNK)
    start = tl.where(index < early, index * CHUNK, edge + (index - early) * CHUNK)
    stop = tl.where(index < early, edge, count)
    if (start >= stop) | (count <= WRITES):
        return
    tokens, live = (begin + start + lanes).to(tl.int64), start + lanes < stop
    sees = live[:, None] & (lanes[None, :] <= lanes[:, None])
    if tree is not None:
        sees &= tl.load(tree + tokens[:, None] * num_nodes + lanes[None, :], mask=sees, other=-1) >= 0

    members = tl.arange(0, _BLOCK_G)[None, :]
    heads, gated = lowest + tl.minimum(members, num_heads - 1), live[:, None] & (members < num_heads)
    raw = tl.load(steps + tokens[:, None] * GATE_STRIDE + heads, mask=gated, other=0.0)
    step, decays = _gates(raw, log_rates, step_bias, heads, least, most)
    sums = tl.cumsum(decays, 0) if tree is None else tl.dot(sees.to(tl.float32), decays, input_precision="ieee")
    own = factors + heads.to(tl.int64) * 3 * num_tokens + tokens[:, None]
    tl.store(own, sums, mask=gated)

    dims = tl.arange(0, BLOCK_K)[None, :]
    places, mask = tokens[:, None] * STRIDE + key_head * KEY_DIM + dims, live[:, None] & (dims < KEY_DIM)
    queries, keys = tl.load(q + places, mask=mask, other=0.0), tl.load(k + places, mask=mask, other=0.0)
    products, cells = tl.dot(queries, tl.trans(keys), input_precision="ieee"), tokens[:, None] * CHUNK + lanes[None, :]
    if betas is None:
        tl.store(own + num_tokens, step, mask=gated)
    else:
        query_scales = tl.rsqrt((tl.sum(queries.to(tl.float32) * queries.to(tl.float32), 1) + _UNIT_EPS) * KEY_DIM)
        key_scales = tl.rsqrt(tl.sum(keys.to(tl.float32) * keys.to(tl.float32), 1) + _UNIT_EPS)
        tl.store(own + num_tokens, key_scales[:, None], mask=gated)
        tl.store(own + 2 * num_tokens, query_scales[:, None], mask=gated)
        products *= query_scales[:, None] * key_scales[None, :]
    products = tl.where(sees, products, 0.0).to(scores.dtype.element_ty)
    tl.store(scores + key_head.to(tl.int64) * num_tokens * CHUNK + cells, products, mask=live[:, None] & (part == 0))
    if betas is not None:
        overlaps = tl.dot(keys, tl.trans(keys), input_precision="ieee") * key_scales[:, None] * key_scales[None, :]
        overlaps = tl.where(sees & (lanes[None, :] < lanes[:, None]), overlaps, 0.0)
        for member in range(num_heads):
            head, total = (lowest + member).to(tl.int64), tl.sum(tl.where(members == member, sums, 0.0), 1)
            gains = tl.sigmoid(tl.load(betas + tokens * GATE_STRIDE + head, mask=live, other=0.0).to(tl.float32))
            between = tl.exp(tl.minimum(total[:, None] - total[None, :], 0.0))
            solver = _inverse(gains[:, None] * between * overlaps, CHUNK, PRECISION) * gains[None, :]
            tl.store(solvers + head * num_tokens * CHUNK + cells, solver.to(queries.dtype), mask=live[:, None])


@jit("num_tokens", "num_requests")
def _scan_chunks(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, skip: tl.tensor, states: tl.tensor, page_ids: tl.tensor,
    rows: tl.tensor, query_starts: tl.tensor, seq_lens: tl.tensor, scores: tl.tensor, solvers: tl.tensor,
    factors: tl.tensor, out: tl.tensor, num_tokens: tl.tensor, num_requests: tl.tensor, pages_stride: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, WRITES: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    head, lanes, dims = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)
    units = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    cells, held = (head * VALUE_DIM + units) * KEY_DIM + dims[:, None], (units < VALUE_DIM) & (dims < KEY_DIM)[:, None]
    SIZE: tl.constexpr = HEADS * VALUE_DIM * KEY_DIM
    factors += head.to(tl.int64) * 3 * num_tokens
    columns = lanes[:, None] * STRIDE + head // GROUP * KEY_DIM + dims[None, :]
    square = lanes[:, None] * CHUNK + lanes[None, :]
    low, high = longer_requests(query_starts, num_requests, 1 + WRITES)
    for request in range(low + tl.program_id(2), high, tl.num_programs(2)):
        begin, first, count, edge = extent(query_starts, seq_lens, None, 0, request, PAGE_SIZE)
        if count > WRITES:
            pages, edge = page_ids + tl.load(rows + request) * pages_stride, edge * WRITES
            source = states + page_before(pages, first, first > 0, PAGE_SIZE) * SIZE
            state = tl.load(source + cells, mask=held & (first > 0), other=0.0)
            for half in range((edge == 0).to(tl.int32), 2):  # up to the snapshot, and from there on
                stop = tl.where(half == 0, edge, count)
                for start in range(half * edge, stop, CHUNK):
                    token, live = (begin + start).to(tl.int64), start + lanes < stop
                    wide, narrow = live[:, None] & (dims < KEY_DIM)[None, :], live[:, None] & (units < VALUE_DIM)
                    queries = tl.load(q + token * STRIDE + columns, mask=wide, other=0.0)
                    keys = tl.load(k + token * STRIDE + columns, mask=wide, other=0.0)
                    own = v + token * STRIDE + head * VALUE_DIM
                    values = tl.load(own + (lanes[:, None] * STRIDE + units), mask=narrow, other=0.0).to(tl.float32)
                    own_scores = scores + ((head // GROUP).to(tl.int64) * num_tokens + token) * CHUNK
                    products = tl.load(own_scores + square, mask=live[:, None], other=0.0).to(tl.float32)
                    sums = tl.load(factors + token + lanes, mask=live, other=0.0)
                    scales = tl.load(factors + num_tokens + token + lanes, mask=live, other=0.0)
                    whole = tl.load(factors + token + tl.minimum(stop - start, CHUNK) - 1)

                    old, since_start = state.to(keys.dtype), tl.exp(sums)
                    products *= tl.exp(tl.minimum(sums[:, None] - sums[None, :], 0.0))
                    result = tl.dot(queries, old, input_precision="ieee") * since_start[:, None]
                    if solvers is None:
                        updates, products = values, products * scales[None, :]
                    else:
                        result *= tl.load(factors + 2 * num_tokens + token + lanes, mask=live, other=0.0)[:, None]
                        own_solvers = solvers + (head.to(tl.int64) * num_tokens + token) * CHUNK
                        solver = tl.load(own_solvers + square, mask=live[:, None], other=0.0)
                        missed = values - tl.dot(keys, old, input_precision="ieee") * (since_start * scales)[:, None]
                        updates = tl.dot(solver, missed.to(keys.dtype), input_precision="ieee")
                    result = tl.dot(products.to(keys.dtype), updates.to(keys.dtype), result, input_precision="ieee")
                    if skip is not None:
                        result += tl.load(skip + head) * values
                    target = out + (token * HEADS + head) * VALUE_DIM
                    tl.store(target + (lanes[:, None] * (HEADS * VALUE_DIM) + units), result.to(keys.dtype), narrow)
                    kept = (updates * (tl.exp(tl.minimum(whole - sums, 0.0)) * scales)[:, None]).to(keys.dtype)
                    state = tl.dot(tl.trans(keys), kept, state * tl.exp(whole), input_precision="ieee")
                if WRITES:
                    tl.debug_barrier()  # the source has been read, and may be the target
                    page = page_before(pages, first + stop, stop > 0, PAGE_SIZE)
                    tl.store(states + page * SIZE + cells, state, mask=held)


def _stepping(heads: Heads) -> Config:
    return {"BLOCK_V": 32 if heads.key_dim <= 128 else 16, "num_warps": 4, "num_stages": 1}


def _default(target: Target, *args: Any) -> Config:
    heads, kind = Heads.of(*args), Places(*args[11:]).kind
    if kind in ("decode", "commit"):
        return {"CHUNK": 16, **_stepping(heads)}
    warps = 4 if heads.key_dim <= 128 else 8
    if kind != "ragged" or (args[0].dtype == torch.float32 and target.capability):  # few tokens, or no tensor cores
        return {"CHUNK": 16, "BLOCK_V": 16, "num_warps": warps, "num_stages": 1}
    # Two stages of queries, keys and smaller tiles take about 100 KiB.
    stages = 2 if target.shared_bytes > 128 * 1024 else 1
    return {"CHUNK": 64 if heads.key_dim <= 128 else 32, "BLOCK_V": 32, "num_warps": warps, "num_stages": stages}


_SPACE = Space(CHUNK=(16, 32, 64), BLOCK_V=(16, 32, 64), num_warps=(4, 8), num_stages=(1, 2, 3))


@recurrence.implementation("triton", space=_SPACE, default=_default)
def _launch(*args: Any) -> Tensor:
    (q, k, v, steps, betas, log_rates, step_bias, skip, least, most, states), config = args[:11], dict(args[-1])
    heads, places, chunk = Heads.of(*args), Places(*args[11:-1]), config.pop("CHUNK")
    tokens, requests, tree, path = len(q), len(places.rows), places.tree, places.path
    if not q.stride(0) == k.stride(0) == v.stride(0) or (betas is not None and betas.stride(0) != steps.stride(0)):
        raise ValueError("q, k and v must be columns of one tensor, and so must steps and betas")
    out, group = v.new_empty(tokens if path is None else 0, v.shape[1]), heads.count // heads.key_heads
    sizes = {
        "HEADS": heads.count, "GROUP": group, "KEY_DIM": heads.key_dim, "VALUE_DIM": heads.value_dim,
        "STRIDE": q.stride(0), "PAGE_SIZE": places.page_size, "BLOCK_K": max(next_power_of_2(heads.key_dim), 16),
    }  # fmt: skip
    is_stepped = places.kind in ("decode", "commit")
    if places.writes:
        own = config if is_stepped else _stepping(heads)
        launch(
            _step, (cdiv(heads.value_dim, own["BLOCK_V"]), heads.count, requests), *args[:15], path,
            out if path is None else None, 0 if path is None else path.shape[1], int(places.uniform),
            places.page_ids.stride(0), GATE_STRIDE=steps.stride(0), **sizes, **own,
        )  # fmt: skip
    if is_stepped:
        return out
    nodes = 0 if tree is None else tree.shape[1]
    sizes |= {"CHUNK": (chunk := max(chunk, next_power_of_2(nodes))), "WRITES": int(places.writes)}
    scores = q.new_empty(heads.key_heads, tokens, chunk)
    solvers = q.new_empty(heads.count, tokens, chunk) if heads.delta else None
    prepared = scores, solvers, q.new_empty(heads.count, 3, tokens, dtype=torch.float32), out, tokens, requests
    launch(
        _prepare_chunks, (tokens // chunk + 2 * requests + 1, heads.key_heads, cdiv(group, _GATED_HEADS)),
        q, k, steps, betas, log_rates, step_bias, least, most, *places[2:4], tree, *prepared, nodes,
        GATE_STRIDE=steps.stride(0), PRECISION="ieee" if q.dtype == torch.float32 else "tf32", num_stages=1,
        num_warps=8 if chunk > 16 and heads.delta else 4, **sizes,
    )  # fmt: skip
    scanned = min(requests, _SCANNED_REQUESTS) if places.writes else requests
    launch(
        _scan_chunks, (cdiv(heads.value_dim, config["BLOCK_V"]), heads.count, scanned),
        q, k, v, skip, states, *places[:4], *prepared, places.page_ids.stride(0), **sizes, **config,
    )  # fmt: skip
    return out
