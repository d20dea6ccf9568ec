"""Attention through torch's fused kernel, the CPU's default. What all layers share is worked out once a step."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.attention import Layout, attention
from tritium.kernels.registry import Config, Space

# Decoding requests are batched up to this many KiB of keys, so that what was gathered is still cached when read.
_SPACE = Space(batch_kib=(2048, 256, 8192, 32768))
# A chunk that follows cached tokens needs an explicit mask, which is built for at most this many pairs at a time.
_MASK_PAIRS = 1 << 24


class _Decodes(NamedTuple):
    tokens: Tensor  # [requests]
    slots: Tensor  # [requests * keys]; shorter requests repeat their last slot, so no foreign slot is read
    bias: Tensor | None  # [requests, 1, 1, keys]


class _Prefill(NamedTuple):
    start: int
    stop: int
    slots: Tensor  # [keys]


@attention.implementation("torch", space=_SPACE, captures=())
class TorchAttention:
    def __init__(self) -> None:
        self.plan: tuple[list[_Decodes], list[_Prefill]] | None = None

    def prepare(self, layout: Layout) -> None:
        self.plan = None  # made by the first layer, from the device's own lengths and page tables

    def __call__(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor,
        seq_lens: Tensor, uniform: bool, scale: float, config: Config,
    ) -> Tensor:  # fmt: skip
        if self.plan is None:
            self.plan = _plan(k_cache, page_ids, rows, query_starts, seq_lens, config["batch_kib"] << 10)
        decodes, prefills = self.plan
        (kv_heads, dim), out = k_cache.shape[2:], torch.zeros_like(q)

        def gather(slots: Tensor, requests: int) -> list[Tensor]:
            flat = (cache.view(-1, kv_heads * dim).index_select(0, slots) for cache in (k_cache, v_cache))
            return [each.view(requests, -1, kv_heads, dim).transpose(1, 2) for each in flat]

        for tokens, slots, bias in decodes:
            # The heads that share a key head stand in for a sequence of queries.
            packed = q.index_select(0, tokens).view(len(tokens), kv_heads, -1, dim)
            k, v = gather(slots, len(tokens))
            out.index_copy_(0, tokens, F.scaled_dot_product_attention(packed, k, v, bias, scale=scale).flatten(1, 2))
        for start, stop, slots in prefills:
            k, v = gather(slots, 1)
            cached = len(slots) - (stop - start)
            span = stop - start
            if cached or q.is_cuda:  # a GPU may fall back to a kernel that keeps every head's scores
                span = max(_MASK_PAIRS // (len(slots) * (q.shape[1] if q.is_cuda else 1)), 1)
            for first in range(start, stop, span):
                count, seen = min(span, stop - first), cached + first - start
                mask = q.new_full((count, seen + count), -torch.inf).triu_(seen + 1) if seen else None
                out[first : first + count] = F.scaled_dot_product_attention(
                    q[None, first : first + count].transpose(1, 2), k[:, :, : seen + count], v[:, :, : seen + count],
                    mask, is_causal=not seen, scale=scale, enable_gqa=True,
                )[0].transpose(0, 1)  # fmt: skip
        return out


def _plan(
    k_cache: Tensor, page_ids: Tensor, rows: Tensor, query_starts: Tensor, seq_lens: Tensor, batch_bytes: int
) -> tuple[list[_Decodes], list[_Prefill]]:
    page_size, query_lens = k_cache.shape[1], query_starts.diff()

    def slots(row: Tensor, index: Tensor) -> Tensor:
        return (page_ids[row, index // page_size].long() * page_size + index % page_size).flatten()

    prefills = []
    for request in (query_lens > 1).nonzero().flatten().tolist():
        start, stop = query_starts[request : request + 2].tolist()
        index = torch.arange(int(seq_lens[request]), device=rows.device)
        prefills.append(_Prefill(start, stop, slots(rows[request], index)))

    decodes, waiting = [], (query_lens == 1).nonzero().flatten()
    waiting = waiting[seq_lens[waiting].argsort(descending=True)]
    while len(waiting):
        longest = int(seq_lens[waiting[0]])
        count = max(batch_bytes // (longest * k_cache[0, 0].nbytes), 1)
        batch, waiting = waiting[:count], waiting[count:]
        index, lens = torch.arange(longest, device=rows.device), seq_lens[batch, None]
        bias = torch.where(index < lens, 0, -torch.inf).to(k_cache.dtype)[:, None, None] if len(batch) > 1 else None
        decodes.append(_Decodes(query_starts[batch].long(), slots(rows[batch, None], index.minimum(lens - 1)), bias))
    return decodes, prefills
