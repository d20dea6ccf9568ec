"""Latent attention for prefill: latents are expanded to each head's keys and values, a bounded chunk at a time.

    k_nope, v = (latents @ weight.mT).split([nope, value], -1)
    out = causal_attention(torch.cat([q_nope, apply_rope(q_rope)], -1), torch.cat([k_nope, k_rope], -1), v)

A pair of query and key then costs 320 products in DeepSeek V3, against 1,088 with absorbed weights. The requests' keys
stand one after another, and a chunk is a range of them: the whole of many short prompts, or a part of a long prefix.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.kernels.attention.fp8_cache import as_bytes, widen
from tritium.kernels.attention.merge_states import merge_attention
from tritium.kernels.attention.op import typical_step
from tritium.kernels.attention.triton_kernels import find_block
from tritium.kernels.mla.op import Mask, latent_sample
from tritium.kernels.mla.rope import apply_rope, load_rotated, random_cos_sin
from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Key, Sample, Space, dtype_name, op
from tritium.kernels.runtime.target import Target

_MAX_SCORES = 1 << 21  # that the reference holds at a time
_GATHERED_KEYS = 16  # by one program
_SEARCHED_REQUESTS = tl.constexpr(64)  # offsets that a program compares at a time


class _Shape(NamedTuple):
    """The sizes of a layer and of its cache."""

    heads: int
    nope: int  # the columns of a query or key that do not rotate
    rope: int  # and those that do
    value: int
    rank: int  # of the KV latent
    page_size: int

    @staticmethod
    def of(q: Tensor, cos_sin: Tensor, cache: Tensor, weight: Tensor, *_: Any) -> "_Shape":
        """Read the sizes from the op's arguments."""
        rope = cos_sin.shape[1]
        nope = q.shape[2] - rope
        return _Shape(len(weight), nope, rope, weight.shape[1] - nope, weight.shape[2], cache.shape[1])

    def family(self, interleaved: bool, fp8: bool) -> str:
        """Return the text that a tuning key and a sample's name have for this shape."""
        family = f"{self.heads}x{self.nope}+{self.rope}/{self.value} rank={self.rank} page={self.page_size}"
        if interleaved:
            family += " interleaved"
        if fp8:
            family += " fp8"
        return family


def expanded_sample(
    make: Inputs, query_lens: Sequence[int], seq_lens: Sequence[int], shape: Sequence[int], chunk: int, first: int = 0,
    padding: int = 0, interleaved: bool = True, fp8: bool = False,
) -> Sample:  # fmt: skip
    """Make a step with `latent_sample`'s cache and requests. `shape` is (heads, nope, rope, value, rank, page_size)."""
    heads, nope, rope, value, rank, page_size = shape
    absorbed = latent_sample(make, query_lens, seq_lens, (1, rank + rope, rank, page_size), padding, Mask(fp8=fp8))
    absorbed_q, cache, *requests = absorbed.args[:6]
    num_tokens = len(absorbed_q)
    q = make.normal(num_tokens, heads, nope + rope)
    weight = make.normal(heads, nope + value, rank).mul_(rank**-0.5)
    cos_sin = random_cos_sin(make, num_tokens, rope)
    scale = (nope + rope) ** -0.5
    num_keys = sum(seq_lens[first:])
    args: tuple[Any, ...] = (q, cos_sin, cache, weight, *requests, scale, interleaved, first, num_keys, chunk)
    if fp8:
        args += (True,)
    family = _Shape(*shape).family(interleaved, fp8)
    return Sample(f"{len(query_lens)}x{max(seq_lens)} in chunks of {chunk} {family}", args)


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


def _key(
    q: Tensor, cos_sin: Tensor, cache: Tensor, weight: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, scale: float, interleaved: bool, first: int, keys: int, chunk: int, fp8: bool = False,
) -> Key:  # fmt: skip
    """Return one key for all steps. Only large ones come here, so one configuration and one warm-up serve them all."""
    family = _Shape.of(q, cos_sin, cache, weight).family(interleaved, fp8)
    return Key.of(f"{dtype_name(q.dtype)} {family}", 2048)


def _cost(
    q: Tensor, cos_sin: Tensor, cache: Tensor, weight: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, scale: float, interleaved: bool, first: int, *_: Any,
) -> Cost:  # fmt: skip
    """Count one expansion of every key, and two products for every visible pair of query and key."""
    shape = _Shape.of(q, cos_sin, cache, weight)
    query_lens = query_starts.diff()[first:].long()
    seq_lens = seq_lens[first:].long()
    num_keys = int(seq_lens.sum())
    num_pairs = int((query_lens * (2 * seq_lens - query_lens + 1)).sum()) // 2
    elements_per_token = shape.heads * (shape.nope + shape.rope + shape.value)  # of its query and its output
    num_bytes = len(q) * elements_per_token * q.element_size() + weight.nbytes + num_keys * cache[0, 0].nbytes
    return Cost(num_bytes, 2 * (num_pairs * elements_per_token + num_keys * weight.numel()))


def _realize(
    make: Inputs, q: Tensor, cos_sin: Tensor, cache: Tensor, weight: Tensor, page_ids: Tensor, rows: Tensor,
    query_starts: Tensor, seq_lens: Tensor, scale: float, interleaved: bool, first: int, keys: int, chunk: int,
    fp8: bool = False,
) -> Sample:  # fmt: skip
    """Make a sample with the tuning key of a traced call."""
    shape = _Shape.of(q, cos_sin, cache, weight)
    step = typical_step(make, len(q), uniform=False)
    first = next((request for request, query_len in enumerate(step.query_lens) if query_len > 1), 0)
    return expanded_sample(make, step.query_lens, step.seq_lens, shape, chunk, first, step.padding, interleaved, fp8)


@op(
    samples=_samples,
    cost=_cost,
    key=_key,
    realize=_realize,
    fake=lambda q, *args: q.new_empty(*q.shape[:2], _Shape.of(q, *args).value),
    optional=("fp8",),
)
def expanded_attention(
    q: Tensor, cos_sin: Tensor, cache: Tensor, weight: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, scale: float, interleaved: bool, first: int, keys: int, chunk: int, fp8: bool = False,
) -> Tensor:  # fmt: skip
    """Return causal attention [tokens, heads, value] for the requests from number `first` on. Other tokens get zeros.

    q [tokens, heads, nope + rope], whose last columns are yet to be rotated by cos_sin [tokens, rope];
    cache [pages, page_size, rank + rope]; weight [heads, nope + value, rank] makes keys and values from a latent.
    `page_ids` to `seq_lens` are as in `attention`. `fp8` says that the cache is float8_e4m3fn.

    `keys` is the sum of those requests' lengths, or more. At most `chunk` keys are expanded at a time, and the chunks'
    results are merged by their log-sum-exp.
    """
    heads, nope, _, value, rank, page_size = _Shape.of(q, cos_sin, cache, weight)
    q_rope = apply_rope(q[..., nope:], cos_sin[:, None], interleaved)
    queries = torch.cat([q[..., :nope], q_rope], -1).float().mul_(scale)
    out = queries.new_zeros(len(q), heads, value)
    lse = queries.new_full((len(q), heads), -torch.inf)
    starts = query_starts.tolist()
    requests = list(zip(rows.tolist(), seq_lens.tolist(), starts, starts[1:], strict=False))
    for row, seq_len, start, stop in requests[first:]:
        token_to_position = seq_len - stop
        for chunk_start in range(0, seq_len, chunk):
            # Expand the chunk to k [heads, keys, nope + rope] and v [heads, keys, value].
            key_positions = torch.arange(chunk_start, min(chunk_start + chunk, seq_len), device=q.device)
            latents = cache[page_ids[row, key_positions // page_size], key_positions % page_size].to(q.dtype)
            k_nope, v = (latents[:, :rank] @ weight.mT).float().split([nope, value], -1)
            k = torch.cat([k_nope, latents[:, rank:].expand(heads, -1, -1)], -1)

            # The queries that see any of it go in blocks, to bound the memory.
            block_len = min(max(_MAX_SCORES // (heads * len(key_positions)), 32), 256)
            first_token = max(start, chunk_start - token_to_position)
            for block_start in range(first_token, stop, block_len):
                block = slice(block_start, min(block_start + block_len, stop))
                positions = torch.arange(block.start, block.stop, device=q.device)[:, None] + token_to_position
                # Only the chunk's keys from `diagonal` to `num_seen` need a mask.
                diagonal = block.start + token_to_position - chunk_start
                num_seen = block.stop + token_to_position - chunk_start
                scores = queries[block].transpose(0, 1) @ k[:, :num_seen].mT
                scores[..., diagonal:].masked_fill_(key_positions[diagonal:num_seen] > positions, -torch.inf)
                row_max = scores.amax(-1, keepdim=True)
                probs = scores.sub_(row_max).exp_()
                row_sum = probs.sum(-1, keepdim=True)
                block_out = (probs @ v[:, :num_seen]).div_(row_sum).transpose(0, 1)
                block_lse = (row_max + row_sum.log())[..., 0].T
                if chunk_start > 0:
                    block_out, block_lse = merge_attention(out[block], lse[block], block_out, block_lse)
                out[block] = block_out
                lse[block] = block_lse
    return out.to(q.dtype)


@jit("chunk_start", "chunk_len", "num_requests")
def _gather_latents(
    cache: tl.tensor, page_ids: tl.tensor, rows: tl.tensor, key_starts: tl.tensor, key_ends: tl.tensor, out: tl.tensor,
    chunk_start: tl.tensor, chunk_len: tl.tensor, num_requests: tl.tensor, pages_stride: tl.tensor,
    WIDTH: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program copies BLOCK of a chunk's cached rows from their pages to out [chunk, WIDTH].

    key_starts and key_ends [requests] say where each request's keys lie among those of all requests.
    """
    out_rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    requests = tl.zeros([BLOCK], tl.int32)
    for base in range(0, num_requests, _SEARCHED_REQUESTS):
        candidates = base + tl.arange(0, _SEARCHED_REQUESTS)[None, :]
        ends = tl.load(key_ends + candidates, mask=candidates < num_requests, other=2**31 - 1)
        requests += tl.sum((ends <= chunk_start + out_rows[:, None]).to(tl.int32), 1)
    key_mask = (out_rows < chunk_len) & (requests < num_requests)
    positions = chunk_start + out_rows - tl.load(key_starts + requests, mask=key_mask, other=0)
    table_rows = tl.load(rows + requests, mask=key_mask, other=0).to(tl.int64)
    pages = tl.load(page_ids + table_rows * pages_stride + positions // PAGE_SIZE, mask=key_mask, other=0).to(tl.int64)
    source = cache + (pages * PAGE_SIZE + positions % PAGE_SIZE)[:, None] * WIDTH
    target = out + out_rows[:, None] * WIDTH
    for base in tl.static_range(0, WIDTH, 64):
        columns = base + tl.arange(0, 64)[None, :]
        latents = tl.load(source + columns, mask=key_mask[:, None] & (columns < WIDTH), other=0.0)
        latents = widen(latents, out.dtype.element_ty)
        tl.store(target + columns, latents, mask=(out_rows < chunk_len)[:, None] & (columns < WIDTH))


@jit("chunk_start", "chunk_end", "num_tokens", "num_requests")
def _expanded_attention(
    q: tl.tensor, cos_sin: tl.tensor, expanded: tl.tensor, latents: tl.tensor, key_starts: tl.tensor,
    query_starts: tl.tensor, seq_lens: tl.tensor, carried: tl.tensor, lse: tl.tensor, out: tl.tensor, scale: tl.tensor,
    chunk_start: tl.tensor, chunk_end: tl.tensor, num_tokens: tl.tensor, num_requests: tl.tensor, q_stride: tl.tensor,
    HEADS: tl.constexpr, NOPE: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr, RANK: tl.constexpr,
    INTERLEAVED: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program attends from one head of a block of queries to their keys in one chunk.

    expanded [chunk, HEADS, NOPE + VALUE] has the chunk's keys and values, and latents [chunk, RANK + ROPE] its rotated
    keys. A block that has keys in a later chunk too leaves its output and log-sum-exp in `carried` and `lse`, and that
    chunk's softmax starts from them.
    """
    block = tl.num_programs(0) - 1 - tl.program_id(0)
    head = tl.program_id(1)
    first_token, query_end, seq_len, request_start = find_block(
        block, key_starts, query_starts, seq_lens, num_tokens, num_requests, BLOCK_M
    )
    num_queries = tl.minimum(query_end - first_token, BLOCK_M)
    first_position = seq_len - (query_end - first_token)
    # From here on, keys count from the chunk's start. A block without any keys gets its zeros in the first chunk.
    request_start = tl.where(seq_len > 0, request_start, 0) - chunk_start
    visible_end = request_start + tl.where(seq_len > 0, first_position + num_queries, 0)
    is_surplus = first_token >= query_end
    starts_later = request_start >= chunk_end - chunk_start
    if is_surplus | starts_later | ((visible_end <= 0) & (chunk_start > 0)):
        return
    first_key = tl.maximum(request_start, 0)
    end_key = tl.minimum(visible_end, chunk_end - chunk_start)
    first_position = request_start + first_position

    offs_m = tl.arange(0, BLOCK_M)
    tokens = (first_token + offs_m).to(tl.int64)
    row_mask = offs_m < num_queries
    offs_nope = tl.arange(0, BLOCK_P)[None, :]
    offs_rope = tl.arange(0, BLOCK_R)[None, :]
    offs_v = tl.arange(0, BLOCK_V)[None, :]
    q += tokens[:, None] * q_stride + head * (NOPE + ROPE)
    q_nope = tl.load(q + offs_nope, mask=row_mask[:, None] & (offs_nope < NOPE), other=0.0)
    q_rope = load_rotated(q + NOPE, cos_sin + tokens[:, None] * ROPE, row_mask[:, None], ROPE, BLOCK_R, INTERLEAVED)

    # A normalised output and its log-sum-exp are a softmax state whose sum is 1.
    out_rows = tokens * HEADS + head
    resumes = row_mask & (request_start < 0)
    acc = tl.load(carried + out_rows[:, None] * VALUE + offs_v, mask=resumes[:, None] & (offs_v < VALUE), other=0.0)
    row_max = tl.load(lse + out_rows, mask=resumes, other=-1e30)
    row_sum = resumes.to(tl.float32)

    # The loop is unrolled into two: one for the tiles that every row sees whole, and a masked one for the diagonal.
    diagonal = first_key + tl.maximum(tl.minimum(first_position + 1, end_key) - first_key, 0) // BLOCK_N * BLOCK_N
    for masked in tl.static_range(2):
        for base in range(diagonal if masked else first_key, end_key if masked else diagonal, BLOCK_N):
            offs_n = base + tl.arange(0, BLOCK_N)
            key_mask = (offs_n < end_key)[:, None] if masked else True
            head_ptrs = expanded + (offs_n[:, None] * HEADS + head) * (NOPE + VALUE)
            rope_ptrs = latents + offs_n[:, None] * (RANK + ROPE) + RANK
            k_nope = tl.load(head_ptrs + offs_nope, mask=(offs_nope < NOPE) & key_mask, other=0.0)
            k_rope = tl.load(rope_ptrs + offs_rope, mask=(offs_rope < ROPE) & key_mask, other=0.0)
            scores = tl.dot(q_nope, tl.trans(k_nope), input_precision="ieee")
            scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee")
            if masked:
                visible = offs_n[None, :] <= tl.minimum(first_position + offs_m, end_key - 1)[:, None]
                scores = tl.where(visible, scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
            probs = tl.exp2(scores * scale - new_max[:, None])
            rescale = tl.exp2(row_max - new_max)
            row_sum = row_sum * rescale + tl.sum(probs, 1)
            v = tl.load(head_ptrs + NOPE + offs_v, mask=(offs_v < VALUE) & key_mask, other=0.0)
            acc = tl.dot(probs.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
            row_max = new_max

    acc = acc * (1.0 / tl.where(row_sum == 0, 1.0, row_sum))[:, None]
    mask = row_mask[:, None] & (offs_v < VALUE)
    if visible_end > chunk_end - chunk_start:
        tl.store(carried + out_rows[:, None] * VALUE + offs_v, acc, mask=mask)
        tl.store(lse + out_rows, row_max + tl.log2(row_sum), mask=row_mask)
    else:
        tl.store(out + out_rows[:, None] * VALUE + offs_v, acc.to(out.dtype.element_ty), mask=mask)


def _default(target: Target, q: Tensor, *args: Any) -> Config:
    """Return the untuned configuration: the largest tiles that fit in shared memory."""
    if q.dtype == torch.float32:
        return {"BLOCK_M": 32, "BLOCK_N": 32, "num_warps": 4, "num_stages": 1}
    shape = _Shape.of(q, *args)
    key_width = next_power_of_2(shape.nope) + next_power_of_2(shape.rope)
    value_width = next_power_of_2(shape.value)
    for block_m, block_n, stages in (128, 64, 3), (128, 64, 2), (64, 32, 2):
        num_elements = block_m * key_width + stages * block_n * (key_width + value_width)
        if 2 * num_elements <= target.shared_bytes:
            break
    return {"BLOCK_M": block_m, "BLOCK_N": block_n, "num_warps": block_m // 16, "num_stages": stages}


_SPACE = Space(BLOCK_M=(32, 64, 128), BLOCK_N=(32, 64, 128), num_warps=(4, 8), num_stages=(1, 2, 3, 4))


@expanded_attention.implementation("triton", space=_SPACE, default=_default)
def _launch(
    q: Tensor, cos_sin: Tensor, cache: Tensor, weight: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
    seq_lens: Tensor, scale: float, interleaved: bool, first: int, keys: int, chunk: int, config: Config,
    fp8: bool = False,
) -> Tensor:  # fmt: skip
    """Run `expanded_attention` in Triton. Each chunk is gathered, expanded by one matrix product, and attended to."""
    heads, nope, rope, value, rank, page_size = _Shape.of(q, cos_sin, cache, weight)
    num_tokens = len(q)
    num_requests = len(rows)
    num_keys = max(keys, 1)  # even with no key, one chunk runs and writes the zeros
    max_chunk = (2**31 - 1) // max(heads * (nope + value), rank + rope)  # offsets within a chunk are 32-bit
    chunk = min(chunk, num_keys, max_chunk)
    if fp8:
        cache = as_bytes(cache)

    key_lens = seq_lens.clone()
    key_lens[:first].zero_()
    key_ends = key_lens.cumsum(0, dtype=torch.int32)
    key_starts = key_ends - key_lens

    out = q.new_empty(num_tokens, heads, value)
    lse = q.new_empty(num_tokens if keys > chunk else 1, heads, dtype=torch.float32)
    carried = lse.new_empty(*lse.shape, value)
    latents = q.new_empty(chunk, rank + rope)
    expanded = q.new_empty(chunk, heads * (nope + value))
    block_sizes = {
        "BLOCK_P": max(next_power_of_2(nope), 16),
        "BLOCK_R": max(next_power_of_2(rope), 16),
        "BLOCK_V": max(next_power_of_2(value), 16),
    }
    num_blocks = num_tokens // config["BLOCK_M"] + num_requests + 1
    for chunk_start in range(0, num_keys, chunk):
        chunk_len = min(chunk, num_keys - chunk_start)
        launch(
            _gather_latents, (cdiv(chunk_len, _GATHERED_KEYS),), cache, page_ids, rows, key_starts, key_ends, latents,
            chunk_start, chunk_len, num_requests, page_ids.stride(0),
            WIDTH=rank + rope, PAGE_SIZE=page_size, BLOCK=_GATHERED_KEYS,
        )  # fmt: skip
        torch.mm(latents[:chunk_len, :rank], weight.flatten(0, 1).T, out=expanded[:chunk_len])
        launch(
            _expanded_attention, (num_blocks, heads), q, cos_sin, expanded, latents, key_starts, query_starts, key_lens,
            carried, lse, out, scale * math.log2(math.e), chunk_start, chunk_start + chunk_len, num_tokens,
            num_requests, q.stride(0),
            HEADS=heads, NOPE=nope, ROPE=rope, VALUE=value, RANK=rank, INTERLEAVED=interleaved, **block_sizes, **config,
        )  # fmt: skip
    return out
