"""Attention through torch's fused kernel, the CPU's default. What all layers share is worked out once a step."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.attention.op import Layout, attention
from tritium.kernels.runtime.registry import Config, Space

# Requests are batched up to this many KiB of keys, so that what was gathered is still cached when read.
_SPACE = Space(batch_kib=(2048, 256, 8192, 32768))
# A batch's mask, or its scores where they must exist, has at most this many entries.
_MOST_PAIRS = 1 << 24
# Runs of queries up to this long are batched, and their masks kept for all layers.
_SHORT = 128


class _Batch(NamedTuple):
    """Shorter runs repeat their last query and their last slot, so no foreign one is read."""

    tokens: Tensor  # [runs * queries]
    slots: Tensor  # [runs * keys]
    first_seen: Tensor  # [runs, 1, queries, 1]: the range of keys that each query sees, and its own among them
    last_seen: Tensor
    own_key: Tensor
    mask: Any  # a tensor; None if all is seen; "causal"; or "large", to be made anew for each layer


@attention.implementation("torch", space=_SPACE, captures=())
class TorchAttention:
    def __init__(self) -> None:
        self.plan: list[_Batch] = []
        self.lengths: Tensor | None = None  # with the address of the page table, what the plan was made for
        self.table = 0

    def prepare(self, layout: Layout | None) -> None:
        self.lengths = None  # a plan is made by the first layer, from the device's own lengths and page tables

    def __call__(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
        seq_lens: Tensor, uniform: bool, scale: float, config: Config,
        window: int = 0, soft_cap: float = 0.0, sinks: Tensor | None = None, two_way: bool = False,
        ahead: Tensor | None = None, bias: Tensor | None = None, tree: Tensor | None = None, fp8: bool = False,
    ) -> Tensor:  # fmt: skip
        if tree is not None:  # a tree has few queries
            layout = page_ids, rows, query_starts, seq_lens, uniform, scale
            return attention(q, k_cache, v_cache, *layout, window, soft_cap, sinks, False, None, None, tree, fp8)
        (kv_heads, dim), heads, out = k_cache.shape[2:], q.shape[1], torch.zeros_like(q)
        is_fused = not soft_cap and sinks is None and bias is None
        if seq_lens is not self.lengths or page_ids.data_ptr() != self.table:  # a step with drafts has several passes
            self.lengths, self.table = seq_lens, page_ids.data_ptr()
            # A GPU may fall back to a kernel that keeps every head's scores.
            keeps_scores = q.is_cuda or not is_fused
            later = np.zeros(len(q), np.int64) if ahead is None else ahead.cpu().numpy()
            runs = _runs(rows, query_starts, seq_lens, window, two_way, later, heads if keeps_scores else 0)
            batches = _batched(runs, (config["batch_kib"] << 10) // (kv_heads * dim * q.element_size()))
            self.plan = [_batch(each, q.dtype, k_cache, page_ids, window, two_way, later) for each in batches]
        for batch in self.plan:
            (count, _, queries, _), mask = batch.last_seen.shape, batch.mask
            k, v = (
                cache.view(-1, kv_heads * dim)
                .index_select(0, batch.slots)
                .to(q.dtype)
                .view(count, -1, kv_heads, dim)
                .transpose(1, 2)
                for cache in (k_cache, v_cache)
            )
            own, is_causal = q.index_select(0, batch.tokens), False
            if isinstance(mask, str):
                is_causal = mask == "causal" and is_fused
                mask = None if is_causal else _mask(batch.first_seen, batch.last_seen, k.shape[2], q.dtype)
            if is_fused and queries == 1:
                # The heads that share a key head stand in for a sequence of queries.
                own = F.scaled_dot_product_attention(own.view(count, kv_heads, -1, dim), k, v, mask, scale=scale)
            elif is_fused:
                own = own.view(count, queries, heads, dim).transpose(1, 2)
                own = F.scaled_dot_product_attention(own, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=True)
                own = own.transpose(1, 2)
            else:
                if bias is not None:
                    distances = batch.own_key[:, 0] - torch.arange(k.shape[2], device=q.device)
                    added = bias[:, distances.clamp(0, bias.shape[1] - 1)].transpose(0, 1)
                    mask = added if mask is None else added + mask
                own = _unfused(own.view(count, queries, kv_heads, -1, dim), k, v, mask, scale, soft_cap, sinks)
            out.index_copy_(0, batch.tokens, own.reshape(-1, heads, dim))
        return out


def _unfused(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, soft_cap: float, sinks: Tensor | None
) -> Tensor:
    scores = torch.einsum("rqhgd,rhkd->rhgqk", q.float(), k.float()).mul_(scale / (soft_cap or 1))
    if soft_cap:
        scores.tanh_().mul_(soft_cap)
    if mask is not None:
        scores.add_(mask[:, None] if mask.shape[1] == 1 else mask.unflatten(1, scores.shape[1:3]))
    weights = scores.softmax(-1)
    if sinks is not None:
        weights.mul_((scores.logsumexp(-1, keepdim=True) - sinks.view(q.shape[2], -1, 1, 1)).sigmoid_())
    return torch.einsum("rhgqk,rhkd->rqhgd", weights, v.float()).to(q.dtype)


class _Run(NamedTuple):
    """Consecutive queries of one request, and the keys that any of them sees."""

    queries: int
    keys: int
    row: int
    token: int  # the first query's place in the step
    position: int  # and in its request
    first_key: int


def _runs(
    rows: Tensor, query_starts: Tensor, seq_lens: Tensor, window: int, two_way: bool, ahead: np.ndarray, kept_heads: int
) -> Iterator[_Run]:
    starts = query_starts.tolist()
    for row, length, start, stop in zip(rows.tolist(), seq_lens.tolist(), starts, starts[1:], strict=False):
        span = stop - start
        if slides := 0 < window < length:
            span = min(span, max(window // 2, _SHORT))
        if kept_heads or (not two_way and (slides or length > stop - start or (span > 1 and ahead[start:stop].any()))):
            span = min(span, _MOST_PAIRS // max((window + span if slides else length) * max(kept_heads, 1), 1))
        for token in range(start, stop, max(span, 1)):
            count, position = min(max(span, 1), stop - token), length - (stop - token)
            first_key = max(position - window + 1, 0) if window else 0
            end = position + count + int(ahead[token + count - 1])
            yield _Run(count, (length if two_way or end > length else end) - first_key, row, token, position, first_key)


def _batched(runs: Iterator[_Run], most_keys: int) -> list[list[_Run]]:
    batches: list[list[_Run]] = []
    keys = 0
    for run in sorted(runs, reverse=True):
        last = batches[-1] if batches else []
        alike = last and last[0].queries <= _SHORT and 4 * run.queries >= 3 * last[0].queries
        if alike and (len(last) + 1) * max(keys, run.keys) <= most_keys:
            last.append(run)
            keys = max(keys, run.keys)
        else:
            batches.append([run])
            keys = run.keys
    return batches


def _batch(
    runs: list[_Run], dtype: torch.dtype, k_cache: Tensor, page_ids: Tensor, window: int, two_way: bool,
    ahead: np.ndarray,
) -> _Batch:  # fmt: skip
    queries, keys, row, token, position, first_key = np.array(runs).T[:, :, None]
    steps, page_size = np.minimum(np.arange(queries.max()), queries - 1), k_cache.shape[1]
    index, own = first_key + np.minimum(np.arange(keys.max()), keys - 1), position + steps - first_key
    first, last = np.maximum(own - window + 1, 0) if window else 0 * own, keys - 1 + 0 * own
    last = last if two_way else np.minimum(own + ahead[token + steps], last)
    tokens, rows, columns, offsets, first_seen, last_seen, own_key = (
        torch.from_numpy(each).to(k_cache.device)
        for each in (token + steps, row, index // page_size, index % page_size, first, last, own)
    )
    seen = first_seen[:, None, :, None], last_seen[:, None, :, None]
    mask: Any = "large"
    if not first.any() and last.min() == keys.max() - 1:
        mask = None
    elif not first.any() and (last == np.arange(queries.max())).all():
        mask = "causal"
    elif queries.max() <= _SHORT:
        mask = _mask(*seen, int(keys.max()), dtype)
    slots = page_ids[rows, columns].long() * page_size + offsets
    return _Batch(tokens.flatten(), slots.flatten(), *seen, own_key[:, None, :, None], mask)


def _mask(first_seen: Tensor, last_seen: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    index = torch.arange(keys, device=first_seen.device)
    return torch.where((index >= first_seen) & (index <= last_seen), 0, -torch.inf).to(dtype)
