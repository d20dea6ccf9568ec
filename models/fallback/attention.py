"""Connects transformers' attention interface to tritium's paged attention.

transformers' code sees a step as one sequence with the tokens' own positions, and keeps no cache. Only attention may
look from one token to another. Each call to attention gets a paged KV cache.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from tritium.errors import InputError
from tritium.kernels.attention.op import Variant
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.attention.rope import longest_context, switch_length
from tritium.models.layers.attention.standard import KeysAndValues
from tritium.models.layers.caches import CachedLayer, Context, Pools
from tritium.models.loading.kv_scales import ScaledCacheLayer

# The names of two attention implementations. transformers makes masks only for the second, which shows their rules.
RUNNING = "tritium"
PROBING = "tritium_probe"
_UNDERSTOOD = {"scaling", "softcap", "s_aux", "sliding_window", "position_ids", "cache_position"}


class AttentionCall(NamedTuple):
    """The arguments of one call to attention. Its result is [1, tokens, heads, dim]."""

    module: nn.Module
    query: Tensor  # [1, heads, tokens, dim], as are the key and the value
    key: Tensor
    value: Tensor
    mask: Any
    keywords: dict[str, Any]

    @property
    def sinks(self) -> Tensor | None:
        return self.keywords.get("s_aux")

    @property
    def result_shape(self) -> tuple[int, ...]:
        _, heads, num_tokens, _ = self.query.shape
        return 1, num_tokens, heads, self.value.shape[-1]


_attend: ContextVar[Callable[[AttentionCall], Tensor]] = ContextVar("attend")


def _attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **more: Any) -> Any:
    """The attention function that transformers calls. It forwards to the function given to `attending`."""
    return _attend.get()(AttentionCall(module, query, key, value, attention_mask, more)), None


def _mask(q_length: int | None = None, *, kv_length: int, mask_function: Any, **more: Any) -> Tensor:
    """Return a placeholder mask that carries transformers' mask function, from which the window is read."""
    mask: Any = torch.zeros(1, 1, kv_length, kv_length, dtype=more.get("dtype"), device=more.get("device"))
    mask.rule = mask_function
    return mask


AttentionInterface.register(RUNNING, _attention)
AttentionInterface.register(PROBING, _attention)
AttentionMaskInterface.register(PROBING, _mask)


@contextmanager
def attending(attend: Callable[[AttentionCall], Tensor]) -> Iterator[None]:
    """Route transformers' calls to attention to `attend` within this block."""
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def longest_independent_context(config: Any) -> int:
    """Return the context length. It ends where LongRoPE's long angles or chunked attention would begin.

    Past either, what transformers computes for a token depends on the other tokens in the step.
    """
    text_config = config.get_text_config()
    chunk_size = getattr(text_config, "attention_chunk_size", 0)
    return min(filter(None, (longest_context(text_config), switch_length(text_config), chunk_size)))


def cache_groups(calls: list[AttentionCall], kernels: Kernels, num_tokens: int, max_len: int) -> list[KeysAndValues]:
    """Return the kind of cache for each call of a pass over `num_tokens`. Raise if paged attention cannot serve one."""
    if not calls:
        raise InputError("it does not use transformers' attention interface")
    window_of = cache(_window)  # the layers share a few masks
    groups = []
    for call in calls:
        batch_size, heads, num_queries, query_dim = call.query.shape
        _, kv_heads, num_keys, key_dim = call.key.shape
        if (batch_size, num_queries, num_keys) != (1, num_tokens, num_tokens) or kv_heads != call.value.shape[1]:
            raise InputError("its keys are not one for each token")
        for name, value in call.keywords.items():
            if isinstance(value, Tensor) and name not in _UNDERSTOOD:
                raise InputError(f"its attention takes `{name}`")

        variant = Variant.of(window_of(call.mask, max_len), float(call.keywords.get("softcap") or 0), call.sinks)
        scale = call.keywords.get("scaling")
        scale = query_dim**-0.5 if scale is None else float(scale)
        head_dim = max(key_dim, call.value.shape[-1])
        groups.append(KeysAndValues.of(kernels, heads, kv_heads, head_dim + head_dim % 2, scale, variant))
    return groups


def _window(mask: Any, max_len: int) -> int:
    """Return the sliding window that a mask amounts to over the whole context, or 0 if it is plainly causal."""
    if not hasattr(mask, "rule"):
        raise InputError("it makes or changes its attention mask itself")
    keys = torch.arange(max_len, device="cpu" if mask.is_meta else mask.device)
    sampled_positions = [0, *(min(3**power, max_len - 1) for power in range(14)), max_len - 1]
    queries = keys[sampled_positions, None]
    seen = mask.rule(keys[0], keys[0], queries, keys[None]).expand(len(queries), -1)
    window = int(seen[-1].sum())
    if not seen.equal((keys <= queries) & (keys > queries - window)):
        raise InputError("its attention mask is neither causal nor a sliding window")
    return window if window < max_len else 0


class PagedAttention(CachedLayer, ScaledCacheLayer):
    """Caches keys and values that are already rotated, and attends to the cache."""

    def __init__(self, kernels: Kernels, group: KeysAndValues) -> None:
        super().__init__()
        self.group = group
        self.write_cache, self.writer_args = group.bind_writer(kernels)
        self.attend = group.bind(kernels)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, context: Context, cache: Pools
    ) -> Tensor:
        """Map query, key and value, each [1, heads, tokens, dim], to [1, tokens, heads, dim]."""
        group = self.group
        scales = self.kv_scales
        result_dtype = query.dtype
        if scales is not None:
            query = query * scales.key
            key = key / scales.key
            value = value / scales.value
        qkv = torch.cat([self._by_token(query), self._by_token(key), self._by_token(value)], 1).flatten(1)
        queries = self.write_cache(qkv, None, context.slots, *cache, None, None, 0.0, *self.writer_args)

        layout = context.page_ids, context.rows, context.query_starts, context.seq_lens, context.uniform
        attended = self.attend(queries, *cache, *layout, group.scale, *group.extras(sinks, tree=context.tree))
        if scales is not None:
            attended = attended * scales.value
        return attended[None, ..., : value.shape[-1]].to(result_dtype).contiguous()

    def _by_token(self, heads: Tensor) -> Tensor:
        """Return [1, heads, tokens, dim] as [tokens, heads, dim], in the cache's dtype and padded to its head size."""
        by_token = heads[0].transpose(0, 1).to(self.group.dtype)
        padding = self.group.head_dim - heads.shape[-1]
        return F.pad(by_token, (0, padding)) if padding else by_token
