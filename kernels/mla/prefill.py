"""Latent attention for prefill: latents become each head's keys and values, a bounded chunk at a time.

A pair of query and key then costs 320 products in DeepSeek V3, against 1,088 with absorbed weights. The requests' keys
stand one after another, and a chunk is a range of them: the whole of many short prompts, or a part of a long prefix.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.attention.fp8_cache import as_bytes, widen
from tritium.kernels.attention.merge_states import merge_attention
from tritium.kernels.attention.triton_kernels import find_block
from tritium.kernels.mla.cache_write import angles_sample, load_turned, turned
from tritium.kernels.mla.op import Mask, latent_sample, typical_step
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.runtime.target import Target

_MOST_SCORES = 1 << 21  # that the reference holds at a time
_GATHERED_KEYS = 16  # by one program
_SEARCHED_REQUESTS = tl.constexpr(64)


def expanded_sample(
    make: Inputs, query_lens: Sequence[int], seq_lens: Sequence[int], shape: Sequence[int], chunk: int, first: int = 0,
    padding: int = 0, interleaved: bool = True, fp8: bool = False,
) -> Sample:  # fmt: skip
    """`shape` is (heads, plain, rope, value, rank, page_size)."""
    heads, plain, rope, value, rank, page_size = shape
    absorbed = latent_sample(make, query_lens, seq_lens, (1, rank + rope, rank, page_size), padding, Mask(fp8=fp8))
    q, cache, *layout = absorbed.args[:6]
    q, weight = make.normal(len(q), heads, plain + rope), make.normal(heads, plain + value, rank).mul_(rank**-0.5)
    settings = (plain + rope) ** -0.5, interleaved, first, sum(seq_lens[first:]), chunk, *[True] * fp8
    args = q, angles_sample(make, len(q), rope), cache, weight, *layout, *settings
    return Sample(f"{len(query_lens)}x{max(seq_lens)} in chunks of {chunk} {_family(*args)}", args)


def _samples(make: Inputs) -> Iterator[Sample]:
    if make.full_size:
        yield expanded_sample(make, [1, 700, 300], [90, 700, 3000], (16, 128, 64, 128, 512, 16), 1024, 1, padding=23)
        yield expanded_sample(make, [200], [600], (128, 128, 64, 128, 512, 16), 4096)
        yield expanded_sample(make, [200], [600], (128, 128, 64, 128, 512, 16), 4096, fp8=True)
    elif make.long:  # more requests than a program searches at a time
        yield expanded_sample(make, [1] * 258 + [2], [2] * 259, (1, 16, 8, 16, 24, 4), 1024)
    else:
        yield expanded_sample(make, [1, 9, 4], [5, 9, 50], (1, 16, 8, 24, 24, 4), 40, first=1, padding=1)
        yield expanded_sample(make, [20], [20], (2, 24, 12, 16, 32, 3), 64, interleaved=False)
        yield expanded_sample(make, [5], [20], (1, 16, 8, 16, 24, 4), 64, fp8=True)


def _shape(q: Tensor, cos_sin: Tensor, cache: Tensor, weight: Tensor) -> tuple[int, ...]:
    plain = q.shape[2] - cos_sin.shape[1]
    return len(weight), plain, cos_sin.shape[1], weight.shape[1] - plain, weight.shape[2], cache.shape[1]


def _family(*args: Any) -> str:
    traits = " interleaved" * args[9] + " fp8" * any(args[13:])
    return "{}x{}+{}/{} rank={} page={}".format(*_shape(*args[:4])) + traits


def _cost(q: Tensor, cos_sin: Tensor, cache: Tensor, weight: Tensor, *args: Any) -> Cost:
    (heads, plain, rope, value, *_), first = _shape(q, cos_sin, cache, weight), args[6]
    query_lens, seq_lens = args[2].diff()[first:].long(), args[3][first:].long()
    keys, pairs = int(seq_lens.sum()), int((query_lens * (2 * seq_lens - query_lens + 1)).sum()) // 2
    moved = len(q) * heads * (plain + rope + value) * q.element_size() + weight.nbytes + keys * cache[0, 0].nbytes
    return Cost(moved, 2 * (pairs * heads * (plain + rope + value) + keys * weight.numel()))


def _realize(make: Inputs, *args: Any) -> Sample:
    query_lens, seq_lens, padding = typical_step(make, len(args[0]), uniform=False)
    first = next((i for i, count in enumerate(query_lens) if count > 1), 0)
    return expanded_sample(make, query_lens, seq_lens, _shape(*args[:4]), args[12], first, padding, args[9], *args[13:])


@op(
    samples=_samples,
    cost=_cost,
    # Only large steps come here, so one configuration serves them all, and one rehearsal compiles it.
    key=lambda q, *args: Key.of(f"{dtype_name(q.dtype)} {_family(q, *args)}", 2048),
    realize=_realize,
    fake=lambda q, *args: q.new_empty(*q.shape[:2], _shape(q, *args[:3])[3]),
    optional=("fp8",),
)
def expanded_attention(
    q: Tensor, cos_sin: Tensor, cache: Tensor, weight: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, scale: float, interleaved: bool, first: int, keys: int, chunk: int, fp8: bool = False,
) -> Tensor:  # fmt: skip
    """Causal attention [tokens, heads, value] of the requests from number `first` on. Other tokens come out as zero.

    q [tokens, heads, plain + rope], whose last columns are yet to be rotated by cos_sin [tokens, rope]; the cache
    [pages, page_size, rank + rope]; weight [heads, plain + value, rank] makes a head's key and value from a latent.
    The step's layout is as `attention` has it. `keys` is the sum of those requests' lengths, or more. At most `chunk`
    keys are expanded at a time, and the chunks' results are merged by their log-sum-exp. `fp8` says that the cache is
    float8_e4m3fn.
    """
    (heads, plain, _, value, rank, page_size), starts = _shape(q, cos_sin, cache, weight), query_starts.tolist()
    queries = torch.cat([q[..., :plain], turned(q[..., plain:], cos_sin[:, None], interleaved)], -1).float().mul_(scale)
    out, lse = queries.new_zeros(len(q), heads, value), queries.new_full((len(q), heads), -torch.inf)
    for row, length, start, stop in [*zip(rows.tolist(), seq_lens.tolist(), starts, starts[1:], strict=False)][first:]:
        for low in range(0, length, chunk):
            places = torch.arange(low, min(low + chunk, length), device=q.device)
            latents = cache[page_ids[row, places // page_size], places % page_size].to(q.dtype)
            k, v = (latents[:, :rank] @ weight.mT).float().split([plain, value], -1)
            k, step = torch.cat([k, latents[:, rank:].expand(heads, -1, -1)], -1), _MOST_SCORES // k.shape[:2].numel()
            for token in range(max(start, stop - length + low), stop, step := min(max(step, 32), 256)):
                own = slice(token, min(token + step, stop))
                positions = torch.arange(own.start, own.stop, device=q.device)[:, None] + length - stop
                seen, common = (length - stop + each - low for each in (own.stop, own.start))
                scores = queries[own].transpose(0, 1) @ k[:, :seen].mT
                scores[..., common:].masked_fill_(places[common:seen] > positions, -torch.inf)
                peak = scores.amax(-1, keepdim=True)
                mass = scores.sub_(peak).exp_().sum(-1, keepdim=True)
                part = (scores @ v[:, :seen]).div_(mass).transpose(0, 1), (peak + mass.log())[..., 0].T
                out[own], lse[own] = merge_attention(out[own], lse[own], *part) if low else part
    return out.to(q.dtype)


@jit("low", "count", "num_requests")
def _gather_latents(
    cache: tl.tensor, page_ids: tl.tensor, rows: tl.tensor, key_starts: tl.tensor, key_ends: tl.tensor, out: tl.tensor,
    low: tl.tensor, count: tl.tensor, num_requests: tl.tensor, pages_stride: tl.tensor,
    WIDTH: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    requests = tl.zeros([BLOCK], tl.int32)
    for base in range(0, num_requests, _SEARCHED_REQUESTS):
        others = base + tl.arange(0, _SEARCHED_REQUESTS)[None, :]
        ends = tl.load(key_ends + others, mask=others < num_requests, other=2**31 - 1)
        requests += tl.sum((ends <= low + places[:, None]).to(tl.int32), 1)
    held = (places < count) & (requests < num_requests)
    keys = low + places - tl.load(key_starts + requests, mask=held, other=0)
    row = tl.load(rows + requests, mask=held, other=0).to(tl.int64)
    page = tl.load(page_ids + row * pages_stride + keys // PAGE_SIZE, mask=held, other=0).to(tl.int64)
    source, target = cache + (page * PAGE_SIZE + keys % PAGE_SIZE)[:, None] * WIDTH, out + places[:, None] * WIDTH
    for base in tl.static_range(0, WIDTH, 64):
        columns = base + tl.arange(0, 64)[None, :]
        latents = tl.load(source + columns, mask=held[:, None] & (columns < WIDTH), other=0.0)
        latents = widen(latents, out.dtype.element_ty)
        tl.store(target + columns, latents, mask=(places < count)[:, None] & (columns < WIDTH))


@jit("low", "high", "num_tokens", "num_requests")
def _expanded_attention(
    q: tl.tensor, cos_sin: tl.tensor, expanded: tl.tensor, latents: tl.tensor, key_starts: tl.tensor,
    query_starts: tl.tensor, seq_lens: tl.tensor, carried: tl.tensor, lse: tl.tensor, out: tl.tensor, scale: tl.tensor,
    low: tl.tensor, high: tl.tensor, num_tokens: tl.tensor, num_requests: tl.tensor, q_stride: tl.tensor,
    HEADS: tl.constexpr, PLAIN: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr, RANK: tl.constexpr,
    INTERLEAVED: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One head of a block of queries, on the keys from `low` to `high`. A block that has keys in a later chunk too
    leaves its output and log-sum-exp in `carried` and `lse`, and that chunk's softmax starts from them."""
    block, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    start, end, seq_len, origin = find_block(
        block, key_starts, query_starts, seq_lens, num_tokens, num_requests, BLOCK_M
    )
    count, position = tl.minimum(end - start, BLOCK_M), seq_len - (end - start)
    # From here on keys count from the chunk's start. A block without any gets its zeros in the first chunk.
    origin = tl.where(seq_len > 0, origin, 0) - low
    after = origin + tl.where(seq_len > 0, position + count, 0)
    if (start >= end) | (origin >= high - low) | ((after <= 0) & (low > 0)):
        return
    first, last, position = tl.maximum(origin, 0), tl.minimum(after, high - low), origin + position

    lanes = tl.arange(0, BLOCK_M)
    tokens, live = (start + lanes).to(tl.int64), lanes < count
    plain, rope, values = tl.arange(0, BLOCK_P)[None, :], tl.arange(0, BLOCK_R)[None, :], tl.arange(0, BLOCK_V)[None, :]
    q += tokens[:, None] * q_stride + head * (PLAIN + ROPE)
    q_plain = tl.load(q + plain, mask=live[:, None] & (plain < PLAIN), other=0.0)
    q_rope = load_turned(q + PLAIN, cos_sin + tokens[:, None] * ROPE, live[:, None], ROPE, BLOCK_R, INTERLEAVED)
    places, resumes = tokens * HEADS + head, live & (origin < 0)
    acc = tl.load(carried + places[:, None] * VALUE + values, mask=resumes[:, None] & (values < VALUE), other=0.0)
    peak, mass = tl.load(lse + places, mask=resumes, other=-1e30), resumes.to(tl.float32)

    diagonal = first + tl.maximum(tl.minimum(position + 1, last) - first, 0) // BLOCK_N * BLOCK_N
    for masked in tl.static_range(2):
        for base in range(diagonal if masked else first, last if masked else diagonal, BLOCK_N):
            keys = base + tl.arange(0, BLOCK_N)
            held = (keys < last)[:, None] if masked else True
            own = expanded + (keys[:, None] * HEADS + head) * (PLAIN + VALUE)
            shared = latents + keys[:, None] * (RANK + ROPE) + RANK
            k_plain = tl.load(own + plain, mask=(plain < PLAIN) & held, other=0.0)
            k_rope = tl.load(shared + rope, mask=(rope < ROPE) & held, other=0.0)
            scores = tl.dot(q_plain, tl.trans(k_plain), input_precision="ieee")
            scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee")
            if masked:
                scores = tl.where(
                    keys[None, :] <= tl.minimum(position + lanes, last - 1)[:, None], scores, float("-inf")
                )
            new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
            weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
            mass = mass * decay + tl.sum(weights, 1)
            v = tl.load(own + PLAIN + values, mask=(values < VALUE) & held, other=0.0)
            acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
            peak = new_peak

    acc, mask = acc * (1.0 / tl.where(mass == 0, 1.0, mass))[:, None], live[:, None] & (values < VALUE)
    if after > high - low:
        tl.store(carried + places[:, None] * VALUE + values, acc, mask=mask)
        tl.store(lse + places, peak + tl.log2(mass), mask=live)
    else:
        tl.store(out + places[:, None] * VALUE + values, acc.to(out.dtype.element_ty), mask=mask)


def _default(target: Target, q: Tensor, cos_sin: Tensor, cache: Tensor, weight: Tensor, *args: Any) -> Config:
    _, plain, rope, value, *_ = map(next_power_of_2, _shape(q, cos_sin, cache, weight))
    if q.dtype == torch.float32:
        return {"BLOCK_M": 32, "BLOCK_N": 32, "num_warps": 4, "num_stages": 1}
    for block_m, block_n, stages in (128, 64, 3), (128, 64, 2), (64, 32, 2):
        if (block_m * (plain + rope) + stages * block_n * (plain + rope + value)) * 2 <= target.shared_bytes:
            break
    return {"BLOCK_M": block_m, "BLOCK_N": block_n, "num_warps": block_m // 16, "num_stages": stages}


_SPACE = Space(BLOCK_M=(32, 64, 128), BLOCK_N=(32, 64, 128), num_warps=(4, 8), num_stages=(1, 2, 3, 4))


@expanded_attention.implementation("triton", space=_SPACE, default=_default)
def _launch(
    q: Tensor, cos_sin: Tensor, cache: Tensor, weight: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, scale: float, interleaved: bool, first: int, keys: int, chunk: int, config: Config,
    fp8: bool = False,
) -> Tensor:  # fmt: skip
    (heads, plain, rope, value, rank, page_size), tokens, requests = (
        _shape(q, cos_sin, cache, weight),
        len(q),
        len(rows),
    )
    chunk = min(chunk, max(keys, 1), (2**31 - 1) // max(weight.shape[:2].numel(), rank + rope))  # offsets are 32-bit
    cache, lens = as_bytes(cache) if fp8 else cache, seq_lens.clone()
    lens[:first].zero_()
    key_ends = lens.cumsum(0, dtype=torch.int32)
    key_starts, out = key_ends - lens, q.new_empty(tokens, heads, value)
    lse = q.new_empty(tokens if keys > chunk else 1, heads, dtype=torch.float32)
    carried = lse.new_empty(*lse.shape, value)
    latents, expanded = q.new_empty(chunk, rank + rope), q.new_empty(chunk, heads * (plain + value))
    block_p, block_r, block_v = (max(next_power_of_2(each), 16) for each in (plain, rope, value))
    for low in range(0, max(keys, 1), chunk):
        count = min(chunk, max(keys, 1) - low)
        launch(
            _gather_latents, (cdiv(count, _GATHERED_KEYS),), cache, page_ids, rows, key_starts, key_ends, latents,
            low, count, requests, page_ids.stride(0), WIDTH=rank + rope, PAGE_SIZE=page_size, BLOCK=_GATHERED_KEYS,
        )  # fmt: skip
        torch.mm(latents[:count, :rank], weight.flatten(0, 1).T, out=expanded[:count])
        launch(
            _expanded_attention, (tokens // config["BLOCK_M"] + requests + 1, heads), q, cos_sin, expanded, latents,
            key_starts, query_starts, lens, carried, lse, out, scale * math.log2(math.e), low, low + count, tokens,
            requests, q.stride(0), HEADS=heads, PLAIN=plain, ROPE=rope, VALUE=value, RANK=rank, INTERLEAVED=interleaved,
            BLOCK_P=block_p, BLOCK_R=block_r, BLOCK_V=block_v, **config,
        )  # fmt: skip
    return out
