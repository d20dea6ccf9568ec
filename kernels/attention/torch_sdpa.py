"""Paged attention through torch's `scaled_dot_product_attention`.

The first layer of a step makes a plan, which the other layers reuse. The plan cuts each request's queries into runs,
and groups runs of about the same length into batches. A layer gathers a batch's keys and values into dense tensors,
and makes one call for the batch.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.attention.op import Layout, attention, window_start
from tritium.kernels.runtime.registry import Config, Space

# Requests are batched up to this many KiB of keys, so that what was gathered is still in the CPU's cache when read.
_SPACE = Space(batch_kib=(2048, 256, 8192, 32768))
# A batch's mask, or its scores where they must exist, has at most this many entries.
_MAX_PAIRS = 1 << 24
# Runs of up to this many queries are batched, and their masks kept for all layers.
_SHORT_RUN = 128

# An additive mask; or None if every query sees every key; or "causal"; or "large", to be made anew for each layer.
_Mask = Tensor | Literal["causal", "large"] | None


class _Run(NamedTuple):
    """Consecutive queries of one request, and the keys that any of them sees. Runs sort by their number of queries."""

    num_queries: int
    num_keys: int
    row: int  # of the page table
    first_token: int  # the first query's index in the step
    first_position: int  # and its position in its request
    first_key: int


class _Batch(NamedTuple):
    """Runs that are padded to one shape. A shorter run repeats its last query and slot, so no foreign one is read."""

    tokens: Tensor  # [runs * queries]
    slots: Tensor  # [runs * keys]
    # These three are [runs, 1, queries, 1], and count from the run's first key.
    first_visible: Tensor  # the first key that each query sees
    last_visible: Tensor
    positions: Tensor  # the query's own key
    mask: _Mask


@attention.implementation("torch", space=_SPACE, captures=())
class TorchAttention:
    """Runs `attention` in torch, and keeps the current step's plan."""

    def __init__(self) -> None:
        self.plan: list[_Batch] = []
        # What the plan was made for. A step with draft tokens has several forward passes, each with its own plan.
        self.planned_seq_lens: Tensor | None = None
        self.planned_table_address = 0

    def prepare(self, layout: Layout | None) -> None:
        """Drop the last step's plan. The first layer makes a new one, from the device's own lengths and page tables."""
        self.planned_seq_lens = None

    def __call__(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
        seq_lens: Tensor, uniform: bool, scale: float, config: Config,
        window: int = 0, soft_cap: float = 0.0, sinks: Tensor | None = None, two_way: bool = False,
        ahead: Tensor | None = None, bias: Tensor | None = None, tree: Tensor | None = None, fp8: bool = False,
        chunked: bool = False,
    ) -> Tensor:  # fmt: skip
        if tree is not None:  # a tree has few queries, so the reference is fast enough
            step = (page_ids, rows, query_starts, seq_lens, uniform, scale)
            return attention(q, k_cache, v_cache, *step, window, soft_cap, sinks, False, None, None, tree, fp8, chunked)
        heads = q.shape[1]
        kv_heads, head_dim = k_cache.shape[2:]
        is_fused = not soft_cap and sinks is None and bias is None

        if seq_lens is not self.planned_seq_lens or page_ids.data_ptr() != self.planned_table_address:
            self.planned_seq_lens = seq_lens
            self.planned_table_address = page_ids.data_ptr()
            # A GPU may fall back to a kernel that keeps every head's scores.
            heads_with_scores = heads if q.is_cuda or not is_fused else 0
            keys_ahead = np.zeros(len(q), np.int64) if ahead is None else ahead.cpu().numpy()
            runs = _cut_into_runs(rows, query_starts, seq_lens, window, chunked, two_way, keys_ahead, heads_with_scores)
            key_bytes = kv_heads * head_dim * q.element_size()
            groups = _group_runs(runs, max_keys=config["batch_kib"] * 1024 // key_bytes)
            sliding_window = 0 if chunked else window  # a run lies within one chunk
            self.plan = [
                _make_batch(group, q.dtype, k_cache, page_ids, sliding_window, two_way, keys_ahead) for group in groups
            ]

        out = torch.zeros_like(q)
        for batch in self.plan:
            num_runs, _, num_queries, _ = batch.last_visible.shape
            k = _gather(k_cache, batch.slots, num_runs, q.dtype)
            v = _gather(v_cache, batch.slots, num_runs, q.dtype)
            queries = q.index_select(0, batch.tokens)
            num_keys = k.shape[2]

            mask = batch.mask
            is_causal = False
            if isinstance(mask, str):
                is_causal = mask == "causal" and is_fused
                mask = None if is_causal else _additive_mask(batch.first_visible, batch.last_visible, num_keys, q.dtype)

            if is_fused and num_queries == 1:
                # The query heads that share a KV head stand in for a sequence of queries.
                queries = queries.view(num_runs, kv_heads, -1, head_dim)
                result = F.scaled_dot_product_attention(queries, k, v, mask, scale=scale)
            elif is_fused:
                queries = queries.view(num_runs, num_queries, heads, head_dim).transpose(1, 2)
                result = F.scaled_dot_product_attention(
                    queries, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=True
                ).transpose(1, 2)
            else:
                if bias is not None:
                    distances = batch.positions[:, 0] - torch.arange(num_keys, device=q.device)
                    biases = bias[:, distances.clamp(0, bias.shape[1] - 1)].transpose(0, 1)
                    mask = biases if mask is None else biases + mask
                queries = queries.view(num_runs, num_queries, kv_heads, -1, head_dim)
                result = _unfused_attention(queries, k, v, mask, scale, soft_cap, sinks)
            out.index_copy_(0, batch.tokens, result.reshape(-1, heads, head_dim))
        return out


def _gather(cache: Tensor, slots: Tensor, num_runs: int, dtype: torch.dtype) -> Tensor:
    """Return a batch's keys or values as [runs, kv_heads, keys, head_dim]."""
    kv_heads, head_dim = cache.shape[2:]
    gathered = cache.view(-1, kv_heads * head_dim).index_select(0, slots).to(dtype)
    return gathered.view(num_runs, -1, kv_heads, head_dim).transpose(1, 2)


def _unfused_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, soft_cap: float, sinks: Tensor | None
) -> Tensor:
    """Attend with explicit scores, for the variants that torch's fused kernel lacks.

    q and the result [runs, queries, kv_heads, group, head_dim]; k and v [runs, kv_heads, keys, head_dim];
    mask [runs, 1 or heads, queries, keys].
    """
    kv_heads, group_size = q.shape[2:4]
    scores = torch.einsum("rqhgd,rhkd->rhgqk", q.float(), k.float()).mul_(scale / (soft_cap or 1))
    if soft_cap:
        scores.tanh_().mul_(soft_cap)
    if mask is not None:
        scores.add_(mask[:, None] if mask.shape[1] == 1 else mask.unflatten(1, (kv_heads, group_size)))
    probs = scores.softmax(-1)
    if sinks is not None:
        share_of_keys = (scores.logsumexp(-1, keepdim=True) - sinks.view(kv_heads, -1, 1, 1)).sigmoid_()
        probs.mul_(share_of_keys)
    return torch.einsum("rhgqk,rhkd->rqhgd", probs, v.float()).to(q.dtype)


def _cut_into_runs(
    rows: Tensor, query_starts: Tensor, seq_lens: Tensor, window: int, chunked: bool, two_way: bool, ahead: np.ndarray,
    heads_with_scores: int,
) -> Iterator[_Run]:  # fmt: skip
    """Cut each request's queries into runs that read few keys outside their window, and whose masks and scores fit."""
    starts = query_starts.tolist()
    for row, seq_len, start, stop in zip(rows.tolist(), seq_lens.tolist(), starts, starts[1:], strict=False):
        query_len = stop - start
        run_len = query_len
        window_slides = 0 < window < seq_len
        if window_slides:
            run_len = min(run_len, max(window // 2, _SHORT_RUN))
        # torch's own causal mask serves only a whole prompt with no window and no look-ahead.
        needs_mask = window_slides or seq_len > query_len or (run_len > 1 and ahead[start:stop].any())
        if heads_with_scores or (needs_mask and not two_way):
            max_keys = window + run_len if window_slides else seq_len
            pairs_per_query = max_keys * max(heads_with_scores, 1)
            run_len = min(run_len, _MAX_PAIRS // max(pairs_per_query, 1))
        run_len = max(run_len, 1)

        token = start
        while token < stop:
            num_queries = min(run_len, stop - token)
            position = seq_len - (stop - token)
            first_key = window_start(position, window, chunked)
            if chunked:
                num_queries = min(num_queries, first_key + window - position)
            end_key = position + num_queries + int(ahead[token + num_queries - 1])
            if two_way or end_key > seq_len:
                end_key = seq_len
            yield _Run(num_queries, end_key - first_key, row, token, position, first_key)
            token += num_queries


def _group_runs(runs: Iterator[_Run], max_keys: int) -> list[list[_Run]]:
    """Group short runs with about as many queries. A group has up to `max_keys` keys, its padding included."""
    groups: list[list[_Run]] = []
    keys_per_run = 0
    for run in sorted(runs, reverse=True):
        if groups:
            group = groups[-1]
            queries_per_run = group[0].num_queries
            is_similar = queries_per_run <= _SHORT_RUN and 4 * run.num_queries >= 3 * queries_per_run
            keys_per_run = max(keys_per_run, run.num_keys)
            if is_similar and (len(group) + 1) * keys_per_run <= max_keys:
                group.append(run)
                continue
        groups.append([run])
        keys_per_run = run.num_keys
    return groups


def _make_batch(
    runs: list[_Run], dtype: torch.dtype, k_cache: Tensor, page_ids: Tensor, window: int, two_way: bool,
    ahead: np.ndarray,
) -> _Batch:  # fmt: skip
    """Work out a group's token indices, cache slots and mask."""
    # Each of these is [runs, 1].
    num_queries, num_keys, rows, first_token, first_position, first_key = np.array(runs).T[:, :, None]
    max_queries = int(num_queries.max())
    max_keys = int(num_keys.max())

    # These are [runs, queries].
    query_offsets = np.minimum(np.arange(max_queries), num_queries - 1)
    tokens = first_token + query_offsets
    positions = first_position + query_offsets - first_key
    first_visible = np.maximum(positions - window + 1, 0) if window else np.zeros_like(positions)
    last_visible = num_keys - 1 + np.zeros_like(positions)
    if not two_way:
        last_visible = np.minimum(positions + ahead[tokens], last_visible)

    def to_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(k_cache.device)

    page_size = k_cache.shape[1]
    key_positions = first_key + np.minimum(np.arange(max_keys), num_keys - 1)
    pages = page_ids[to_device(rows), to_device(key_positions // page_size)]
    slots = pages.long() * page_size + to_device(key_positions % page_size)

    first_keys = to_device(first_visible)[:, None, :, None]
    last_keys = to_device(last_visible)[:, None, :, None]
    own_keys = to_device(positions)[:, None, :, None]
    all_see_first_key = not first_visible.any()
    mask: _Mask = "large"
    if all_see_first_key and last_visible.min() == max_keys - 1:
        mask = None
    elif all_see_first_key and (last_visible == np.arange(max_queries)).all():
        mask = "causal"
    elif max_queries <= _SHORT_RUN:
        mask = _additive_mask(first_keys, last_keys, max_keys, dtype)
    return _Batch(to_device(tokens).flatten(), slots.flatten(), first_keys, last_keys, own_keys, mask)


def _additive_mask(first_visible: Tensor, last_visible: Tensor, num_keys: int, dtype: torch.dtype) -> Tensor:
    """Return [runs, 1, queries, keys], with 0 where a query sees a key and -inf elsewhere."""
    keys = torch.arange(num_keys, device=first_visible.device)
    is_visible = (keys >= first_visible) & (keys <= last_visible)
    return torch.where(is_visible, 0, -torch.inf).to(dtype)
