"""Multi-head latent attention (MLA). A token's row of the cache is its latent and one rotated key for all heads.

Attention has two forms. The absorbed form multiplies the key and value weights into the query and the output, and reads
the latents as they are; it suits decode. The expanded form makes each head's keys and values; it suits long prefills.

A `Share` is one rank's slice of an axis. A step's *hint* is the host's choice of where the expanded form begins.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tritium.errors import InputError
from tritium.kernels.attention.fp8_cache import FP8
from tritium.kernels.attention.op import Layout
from tritium.kernels.mla.cache_write import latent_cache
from tritium.kernels.mla.head_linear import head_linear
from tritium.kernels.mla.op import Mask, latent_attention, latent_key
from tritium.kernels.mla.prefill import expanded_attention
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Cost
from tritium.models.layers.attention.rope import Rotary
from tritium.models.layers.caches import CachedLayer, CacheGroup, Context, Pool, Pools, check_fp8
from tritium.models.layers.linear import Linear
from tritium.models.layers.norm import RMSNorm
from tritium.models.loading.kv_scales import KVScales, ScaledCacheLayer
from tritium.models.weights.shard import Share
from tritium.models.weights.slots import Slot, parameter

# The epsilon of the latents' norms in DeepSeek's own code and in transformers, whatever the config says.
LATENT_NORM_EPS = 1e-6
# The most memory that a chunk of expanded keys and values takes, on a GPU and on a CPU.
CHUNK_BYTES = {"cuda": 256 << 20, "cpu": 16 << 20}
# The multiplications that the expanded form must save in a layer for the step to run without its graph.
# By estimate, that is a quarter of a millisecond on an H100.
MIN_SAVING_WITHOUT_GRAPH = 1 << 36
# A step of up to this many tokens is not split, and the absorbed part of a split step is padded to it.
# Warm-up may not have compiled the kernels for fewer.
_MIN_TOKENS = 16
_QUERIES_PER_MULTIPROCESSOR = 128  # the queries that keep one of a GPU's multiprocessors busy


class Expansion(NamedTuple):
    """Where a step is split: requests from `first_request` on use the expanded form, and earlier ones the absorbed."""

    first_request: int
    first_token: int  # of that request, in the step
    num_keys: int  # the sum of the expanded requests' lengths, or more


@dataclass(frozen=True)
class Latents(CacheGroup):
    """MLA's cache: one row of `latent_dim + rope_dim` numbers for each token."""

    heads: int  # on this rank
    latent_dim: int  # the config's kv_lora_rank
    rope_dim: int
    expanded_dim: int  # the key and value columns that one head gets from the latent
    scale: float
    selects: bool  # each query attends only to the tokens that an indexer selects
    dtype: torch.dtype  # of the queries
    fp8: bool

    def pools(self, page_size: int, dtype: torch.dtype) -> tuple[Pool, ...]:
        return (Pool((page_size, self.latent_dim + self.rope_dim), FP8 if self.fp8 else dtype),)

    def cost(self, tokens: int, keys: int, pairs: int, requests: int, dtype: torch.dtype) -> Cost:
        absorbed = pairs * (2 * self.latent_dim + self.rope_dim)
        up_projection = max(keys - tokens, 0) * self.latent_dim * self.expanded_dim
        expanded = pairs * (self.expanded_dim + self.rope_dim) + up_projection
        return Cost(keys * self.page_bytes(1, dtype), 2 * self.heads * min(absorbed, expanded))

    def bind(self, kernels: Kernels) -> Binding:
        """Bind the op of the absorbed form for the layers of this group."""
        flags = {"selected": self.selects, "tree": kernels.drafts, "fp8": self.fp8}
        needs = tuple(name for name, is_set in flags.items() if is_set)
        return kernels.bind(latent_attention, self, needs)

    def movable(self, cache: Pools) -> Iterator[Pools]:
        if self.fp8:  # 8-bit rows move as wider numbers, bit for bit
            cache = tuple(pool.view(self.dtype) for pool in cache)
        return super().movable(cache)

    def prepare(self, kernels: Kernels) -> Callable[[Any], None] | None:
        return self.bind(kernels).prepare

    def layout(self, whole: Layout, tokens: int, hint: Expansion | None) -> Layout:
        """Return the layout of the requests that attend in the absorbed form."""
        if hint:
            absorbed = slice(hint.first_request)
            whole = whole._replace(
                query_lens=whole.query_lens[absorbed],
                seq_lens=whole.seq_lens[absorbed],
                page_ids=whole.page_ids[absorbed],
            )
            tokens = max(hint.first_token, _MIN_TOKENS)
        pool = whole.k_cache
        mask = Mask(fp8=self.fp8)
        key = latent_key(self.dtype, tokens, self.heads, pool, whole.uniform, self.latent_dim, pool.shape[1], mask)
        return whole._replace(key=key, heads=self.heads, scale=self.scale, query_dtype=self.dtype)

    def expands(self, kernels: Kernels) -> bool:
        """Return whether the expanded form may run. It rounds differently, so deterministic inference never uses it."""
        return not self.selects and not kernels.deterministic

    def hint(self, kernels: Kernels, query_lens: np.ndarray, seq_lens: np.ndarray, has_graph: bool) -> Expansion | None:
        """Return the split of a step that takes the fewest multiplications, or None to absorb throughout."""
        if not self.expands(kernels) or query_lens.sum() <= _MIN_TOKENS:
            return None
        num_queries = query_lens.astype(np.float64)
        num_cached = (seq_lens - query_lens).astype(np.float64)
        # The expanded form does not split keys among blocks, so few queries leave much of a GPU idle.
        slowdown = 1.0
        if kernels.target.capability:
            queries_to_fill_gpu = _QUERIES_PER_MULTIPROCESSOR * kernels.target.multiprocessors
            slowdown = max(queries_to_fill_gpu / (num_queries.sum() * self.heads), 1)

        num_pairs = num_queries * (num_cached + (num_queries + 1) / 2)
        saved_per_pair = 2 * self.latent_dim + self.rope_dim - slowdown * (self.expanded_dim + self.rope_dim)
        # Only cached keys count against it: expanding a step's own keys costs as much as absorbing does.
        saved_per_request = num_pairs * saved_per_pair - num_cached * self.latent_dim * self.expanded_dim
        saved_from_request = saved_per_request[::-1].cumsum()[::-1] * self.heads
        first = int(saved_from_request.argmax())
        if saved_from_request[first] <= (MIN_SAVING_WITHOUT_GRAPH if has_graph else 0):
            return None
        return Expansion(first, int(query_lens[:first].sum()), int(seq_lens[first:].sum()))

    def dry_run_hint(self, kernels: Kernels) -> Expansion | None:
        return Expansion(0, 0, 1) if self.expands(kernels) else None


class _UpProjection(nn.Module):
    """The weight [heads, key + value, latent] that makes a head's key and value. It is never packed."""

    def __init__(self, kernels: Kernels, heads: Share, expanded_dim: int, latent_dim: int) -> None:
        super().__init__()
        self.weight = parameter(kernels, heads.size, expanded_dim, latent_dim)
        self.rows = heads.times(expanded_dim)

    def slots(self, name: str) -> Iterator[Slot]:
        """Yield the loader's rule (a `Slot`) for reading this rank's heads of the weight."""
        stored_shape = self.rows.whole, self.weight.shape[2]
        yield Slot(f"{name}.weight", self.weight, stored_shape, region=(self.rows.stored,))


def _softmax_scale(config: Any, rotary: Rotary | None) -> float:
    """Return the scale of the attention scores.

    With `mscale_all_dim`, YaRN's temperature applies to whole heads, in addition to its factor on the rotary angles.
    """
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rotary is None:
        return scale
    rope = config.rope_parameters
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return scale
    mscale = 1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))
    return scale * mscale**2


def _check_sizes(config: Any, latent_dim: int, rope_dim: int, nope_dim: int, value_dim: int) -> None:
    """Refuse a config whose sizes latent attention cannot have."""
    num_heads = config.num_attention_heads
    num_kv_heads = getattr(config, "num_key_value_heads", None) or num_heads
    if num_kv_heads != num_heads:
        raise InputError(f"latent attention needs num_key_value_heads={num_kv_heads} to equal its {num_heads} heads")
    if rope_dim % 2 or min(latent_dim, rope_dim, nope_dim, value_dim) < 1:
        raise InputError(
            "latent attention needs kv_lora_rank, qk_nope_head_dim, v_head_dim and an even qk_rope_head_dim above 0"
        )


class LatentAttention(CachedLayer, ScaledCacheLayer):
    """DeepSeek's MLA, with the sizes of the config. Ranks split the heads, and each caches the whole latent.

    `query_scale` multiplies the queries, and `latent_scale` the normalised latent. `eps` is that of the latents' norms,
    for which transformers does not read the config. With `selects`, `attend` takes a selection of tokens.
    With `rotary=None` nothing is rotated, and the heads still share the last `qk_rope_head_dim` columns of a key.
    """

    def __init__(
        self,
        config: Any,
        kernels: Kernels,
        *,
        rotary: Rotary | None = Rotary(interleaved=True),  # noqa: B008
        query_scale: float = 1.0,
        latent_scale: float = 1.0,
        eps: float = LATENT_NORM_EPS,
        selects: bool = False,
    ) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        has_bias = config.attention_bias
        latent_dim = config.kv_lora_rank
        rope_dim = config.qk_rope_head_dim
        nope_dim = config.qk_nope_head_dim
        value_dim = config.v_head_dim or 0
        _check_sizes(config, latent_dim, rope_dim, nope_dim, value_dim)
        self.ranks = kernels.ranks.attention
        heads = Share.of(self.ranks, config.num_attention_heads, "attention heads")
        check_fp8(kernels, latent_dim + rope_dim)

        expanded_dim = nope_dim + value_dim
        scale = _softmax_scale(config, rotary) * query_scale
        fp8 = kernels.fp8_cache
        self.group = Latents(heads.size, latent_dim, rope_dim, expanded_dim, scale, selects, kernels.dtype, fp8)
        self.rotary = None if rotary is None else rotary._replace(dim=rope_dim)
        self.interleaved = rotary is not None and rotary.interleaved
        # The cosines and sines of angles of zero, with which the ops leave their inputs as they are.
        self.zero_angles = torch.tensor([1.0] * (rope_dim // 2) + [0.0] * (rope_dim // 2), device=kernels.device)
        self.nope_dim = nope_dim
        self.latent_scale = float(latent_scale)

        # One product gives the queries, or their latent if they have one, and the row of the cache.
        q_share = heads.times(nope_dim + rope_dim)
        q_latent_dim = config.q_lora_rank
        down_outputs: dict[str, int | Share] = {"q_a_proj": q_latent_dim} if q_latent_dim else {"q_proj": q_share}
        down_outputs["kv_a_proj_with_mqa"] = latent_dim + rope_dim
        self.down_proj = Linear(kernels, hidden_size, down_outputs, has_bias)
        self.down_proj.unbiased = ("q_proj",)
        self.q_a_layernorm = RMSNorm(kernels, q_latent_dim, eps) if q_latent_dim else None
        self.q_b_proj = Linear(kernels, q_latent_dim, [q_share]) if q_latent_dim else None
        self.kv_a_layernorm = RMSNorm(kernels, latent_dim, eps)
        self.kv_b_proj = _UpProjection(kernels, heads, expanded_dim, latent_dim)
        self.o_proj = Linear(kernels, heads.times(value_dim), hidden_size, has_bias)

        needs = ("fp8",) if fp8 else ()
        self.cache_latents = kernels.bind(latent_cache, needs=needs)
        self.attend_latents = self.group.bind(kernels)
        self.per_head = kernels.bind(head_linear, needs=("cos_sin", "interleaved", "transposed"))
        self.attend_expanded = kernels.bind(expanded_attention, needs=needs) if self.group.expands(kernels) else None
        expanded_token_bytes = heads.size * expanded_dim * kernels.dtype.itemsize
        self.chunk_tokens = max(CHUNK_BYTES[kernels.runs_on.type] // expanded_token_bytes, 1)

    def set_kv_scales(self, scales: KVScales) -> None:
        """Apply an FP8 cache's scales. Keys and values come from one cached row, so the key scale serves both."""
        super().set_kv_scales(KVScales(scales.key, scales.key))
        self.kv_a_layernorm.weight.div_(scales.key)

    def forward(self, x: Tensor, context: Context, cache: Pools) -> Tensor:
        """Cache the step's latents, and attend. x and the result are [tokens, hidden]."""
        if self.rotary is None:
            context = context._replace(cos_sin=self.zero_angles.repeat(x.shape[0], 1))
        return self.attend(self.store(x, context, cache), context, cache)

    def store(self, x: Tensor, context: Context, cache: Pools) -> Tensor:
        """Cache the tokens' latents. Return their normalised query latents, or the queries if the model has none."""
        projected = self.down_proj(x)
        q_norm_weight = None if self.q_a_layernorm is None else self.q_a_layernorm.weight
        kv_norm = self.kv_a_layernorm
        settings = q_norm_weight, kv_norm.weight, kv_norm.eps, self.latent_scale, self.interleaved, self.group.fp8
        if self.kv_scales is not None:  # the latent itself is scaled by its norm's weight
            projected[:, -self.group.rope_dim :].div_(self.kv_scales.key)
        q_latent = self.cache_latents(projected, context.cos_sin, context.slots, *cache, *settings)
        return projected[:, : -cache[0].shape[2]] if q_norm_weight is None else q_latent

    def attend(self, q_latent: Tensor, context: Context, cache: Pools, selected: Tensor | None = None) -> Tensor:
        """Return the layer's output, given what `store` returned.

        selected [tokens, k] holds the positions that each query attends to, as `latent_attention` takes them.
        """
        q = q_latent if self.q_b_proj is None else self.q_b_proj(q_latent)
        q = q.unflatten(1, (self.group.heads, -1))
        if self.kv_scales is not None:
            q.mul_(self.kv_scales.key)
        out = self._expanded(q, context, cache[0]) if context.hint else self._absorbed(q, context, cache[0], selected)
        if self.kv_scales is not None:
            out.mul_(self.kv_scales.value)
        return self.ranks.all_reduce(self.o_proj(out.flatten(1)))

    def _expanded(self, q: Tensor, context: Context, pool: Tensor) -> Tensor:
        """Attend in the expanded form from the hint's first request on, and in the absorbed form before it."""
        assert self.attend_expanded is not None and context.cos_sin is not None
        first_request, first_token, num_keys = context.hint
        layout = context.page_ids, context.rows, context.query_starts, context.seq_lens
        settings = self.group.scale, self.interleaved, first_request, num_keys, self.chunk_tokens, self.group.fp8
        out = self.attend_expanded(q, context.cos_sin, pool, self.kv_b_proj.weight, *layout, *settings)

        num_absorbed = min(first_token - context.offset, len(q))
        if num_absorbed > 0:
            num_padded = max(num_absorbed, _MIN_TOKENS)
            absorbed_context = context._replace(
                cos_sin=context.cos_sin[:num_padded],
                rows=context.rows[:first_request],
                query_starts=context.query_starts[: first_request + 1],
                seq_lens=context.seq_lens[:first_request],
            )
            out[:num_absorbed] = self._absorbed(q[:num_padded], absorbed_context, pool, None)[:num_absorbed]
        return out

    def _absorbed(self, q: Tensor, context: Context, pool: Tensor, selected: Tensor | None) -> Tensor:
        """Attend to the cached latents directly. The key weights go into q, and the value weights into the output."""
        group = self.group
        weight = self.kv_b_proj.weight
        layout = context.page_ids, context.rows, context.query_starts, context.seq_lens, context.uniform
        is_plain = selected is None and context.tree is None and not group.fp8
        # The op's window, ratio, selected, tree, sinks and fp8.
        optional_args = () if is_plain else (0, 1, selected, context.tree, None, group.fp8)
        q = self.per_head(q, weight[:, : self.nope_dim], context.cos_sin, self.interleaved, True)
        out, _ = self.attend_latents(q, pool, *layout, group.scale, group.latent_dim, pool.shape[1], *optional_args)
        return self.per_head(out, weight[:, self.nope_dim :])
