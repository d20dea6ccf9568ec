"""Multi-head latent attention. The cache has one row for a token: the latent, and the key part that all heads share."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tritium.compatibility import Feature, check_compatible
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
from tritium.models.layers.caches import CachedLayer, CacheGroup, Context, Pool, Pools, check_fp8
from tritium.models.layers.linear import Linear
from tritium.models.layers.norm import RMSNorm
from tritium.models.layers.rope import Rotary
from tritium.models.loading.kv_scales import KVScales, ScaledCacheLayer
from tritium.models.weights.shard import Share
from tritium.models.weights.slots import Slot, parameter

# The epsilon of the latents' norms in DeepSeek's own code and in transformers, whatever the config says.
LATENT_NORM_EPS = 1e-6
# The most that a chunk of expanded keys and values takes, on a GPU and on a CPU.
CHUNK_BYTES = {"cuda": 256 << 20, "cpu": 16 << 20}
# Products that a layer must save for its step to give up a graph: by estimate, a quarter of a millisecond on an H100.
GRAPH_WORTH = 1 << 36
# A step of up to this many tokens is not cut, and a part is padded to it: smaller ones may not have been rehearsed.
_FEWEST_TOKENS = 16
_BLOCK_QUERIES = 128  # that keep one multiprocessor busy


class Expansion(NamedTuple):
    """A step's requests from the `first` on attend in the expanded form, and those before it with absorbed weights."""

    first: int
    start: int  # that request's first token
    keys: int  # their lengths together, or more


@dataclass(frozen=True)
class Latents(CacheGroup):
    heads: int
    rank: int
    rope: int
    expanded: int  # the columns of key and value that a head gets from the latent
    scale: float
    selects: bool  # each query attends to a selection of the tokens
    dtype: torch.dtype  # the queries'
    fp8: bool

    def pools(self, page_size: int, dtype: torch.dtype) -> tuple[Pool, ...]:
        return (Pool((page_size, self.rank + self.rope), FP8 if self.fp8 else dtype),)

    def cost(self, tokens: int, keys: int, pairs: int, requests: int, dtype: torch.dtype) -> Cost:
        absorbed = pairs * (2 * self.rank + self.rope)
        expanded = pairs * (self.expanded + self.rope) + max(keys - tokens, 0) * self.rank * self.expanded
        return Cost(keys * self.page_bytes(1, dtype), 2 * self.heads * min(absorbed, expanded))

    def bind(self, kernels: Kernels) -> Binding:
        needs = ("selected",) * self.selects + ("tree",) * kernels.drafts + ("fp8",) * self.fp8
        return kernels.bind(latent_attention, self, needs)

    def movable(self, cache: Pools) -> Iterator[Pools]:
        return super().movable(tuple(pool.view(self.dtype) for pool in cache) if self.fp8 else cache)

    def prepare(self, kernels: Kernels) -> Callable[[Any], None] | None:
        return self.bind(kernels).prepare

    def layout(self, whole: Layout, tokens: int, hint: Expansion | None) -> Layout:
        if hint:
            query_lens, seq_lens, page_ids = (each[: hint.first] for each in whole[:3])
            whole = whole._replace(query_lens=query_lens, seq_lens=seq_lens, page_ids=page_ids)
            tokens = max(hint.start, _FEWEST_TOKENS)
        pool, mask = whole.k_cache, Mask(fp8=self.fp8)
        key = latent_key(self.dtype, tokens, self.heads, pool, whole.uniform, self.rank, pool.shape[1], mask)
        return whole._replace(key=key, heads=self.heads, scale=self.scale, query_dtype=self.dtype)

    def expands(self, kernels: Kernels) -> bool:
        """The two forms round differently, so deterministic inference keeps to one."""
        return not self.selects and not kernels.deterministic

    def hint(self, kernels: Kernels, query_lens: np.ndarray, seq_lens: np.ndarray, has_graph: bool) -> Expansion | None:
        """Where to cut the step for the fewest products. Expanding a step's own keys costs what absorbing does."""
        if not self.expands(kernels) or query_lens.sum() <= _FEWEST_TOKENS:
            return None
        queries, cached = query_lens.astype(np.float64), (seq_lens - query_lens).astype(np.float64)
        # The expanded form does not split keys, so few queries leave much of a GPU idle.
        filling = _BLOCK_QUERIES * kernels.target.multiprocessors * bool(kernels.target.capability)
        slowdown = max(filling / (queries.sum() * self.heads), 1)
        each_pair = 2 * self.rank + self.rope - slowdown * (self.expanded + self.rope)
        saved = queries * (cached + (queries + 1) / 2) * each_pair - cached * self.rank * self.expanded
        totals = saved[::-1].cumsum()[::-1] * self.heads
        if totals[first := int(totals.argmax())] <= GRAPH_WORTH * has_graph:
            return None
        return Expansion(first, int(query_lens[:first].sum()), int(seq_lens[first:].sum()))

    def dry_run_hint(self, kernels: Kernels) -> Expansion | None:
        return Expansion(0, 0, 1) if self.expands(kernels) else None


class _UpProjection(nn.Module):
    """From the latent to each head's key and value: a weight [heads, key + value, rank] that is never packed."""

    def __init__(self, kernels: Kernels, heads: Share, width: int, rank: int) -> None:
        super().__init__()
        self.weight, self.rows = parameter(kernels, heads.size, width, rank), heads.times(width)

    def slots(self, name: str) -> Iterator[Slot]:
        yield Slot(f"{name}.weight", self.weight, (self.rows.whole, self.weight.shape[2]), region=(self.rows.stored,))


def _softmax_scale(config: Any) -> float:
    """With `mscale_all_dim`, YaRN's temperature applies to whole heads, beside what it puts into the angles."""
    rope, scale = config.rope_parameters, (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return scale
    return scale * (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))) ** 2


class LatentAttention(CachedLayer, ScaledCacheLayer):
    """DeepSeek's attention, with the sizes of the config. Ranks split the heads, and each keeps the whole latent.

    `query_scale` multiplies the queries and `latent_scale` the normed latent. `eps` is that of the latents' norms, for
    which transformers does not read the config. With `selects`, `attend` takes a selection.
    """

    def __init__(
        self,
        config: Any,
        kernels: Kernels,
        *,
        rotary: Rotary = Rotary(interleaved=True),  # noqa: B008
        query_scale: float = 1.0,
        latent_scale: float = 1.0,
        eps: float = LATENT_NORM_EPS,
        selects: bool = False,
    ) -> None:
        super().__init__()
        hidden, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        rank, rope, plain = config.kv_lora_rank, config.qk_rope_head_dim, config.qk_nope_head_dim
        if (kv_heads := getattr(config, "num_key_value_heads", None) or heads) != heads:
            raise InputError(f"latent attention needs num_key_value_heads={kv_heads} to equal its {heads} heads")
        if rope % 2 or min(rank, rope, plain, value := config.v_head_dim or 0) < 1:
            raise InputError(
                "latent attention needs kv_lora_rank, qk_nope_head_dim, v_head_dim and an even qk_rope_head_dim above 0"
            )
        if kernels.deterministic and kernels.is_native:
            check_compatible([Feature.DETERMINISTIC, Feature.MLA_ON_CPU])
        self.ranks = kernels.ranks.attention
        own = Share.of(self.ranks, heads, "attention heads")
        check_fp8(kernels, rank + rope)
        scale, fp8 = _softmax_scale(config) * query_scale, kernels.fp8_cache
        self.group = Latents(own.size, rank, rope, plain + value, scale, selects, kernels.dtype, fp8)
        self.rotary, self.interleaved = rotary._replace(dim=rope), rotary.interleaved
        self.plain, self.latent_scale = plain, float(latent_scale)

        queries, q_rank = own.times(plain + rope), config.q_lora_rank
        first: dict[str, int | Share] = {"q_a_proj": q_rank} if q_rank else {"q_proj": queries}
        self.down_proj = Linear(kernels, hidden, first | {"kv_a_proj_with_mqa": rank + rope}, bias)
        self.down_proj.unbiased = ("q_proj",)
        self.q_a_layernorm = RMSNorm(kernels, q_rank, eps) if q_rank else None
        self.q_b_proj = Linear(kernels, q_rank, [queries]) if q_rank else None
        self.kv_a_layernorm, self.kv_b_proj = (
            RMSNorm(kernels, rank, eps),
            _UpProjection(kernels, own, plain + value, rank),
        )
        self.o_proj = Linear(kernels, own.times(value), hidden, bias)
        needs = ("fp8",) * fp8
        self.cache_latents, self.attend_latents = kernels.bind(latent_cache, needs=needs), self.group.bind(kernels)
        self.per_head = kernels.bind(head_linear, needs=("cos_sin", "interleaved", "transposed"))
        self.attend_expanded = kernels.bind(expanded_attention, needs=needs) if self.group.expands(kernels) else None
        self.chunk = max(CHUNK_BYTES[kernels.runs_on.type] // (own.size * (plain + value) * kernels.dtype.itemsize), 1)

    def set_kv_scales(self, scales: KVScales) -> None:
        """Keys and values come from the same row of the cache, so the keys' scale serves both."""
        super().set_kv_scales(KVScales(scales.key, scales.key))
        self.kv_a_layernorm.weight.div_(scales.key)

    def forward(self, x: Tensor, context: Context, cache: Pools) -> Tensor:
        return self.attend(self.store(x, context, cache), context, cache)

    def store(self, x: Tensor, context: Context, cache: Pools) -> Tensor:
        """Cache the tokens. Returns their normed query latent, or the queries if the model has none."""
        return self.write(self.down_proj(x), context, cache)

    def write(self, down: Tensor, context: Context, cache: Pools) -> Tensor:
        q_norm, norm = None if self.q_a_layernorm is None else self.q_a_layernorm.weight, self.kv_a_layernorm
        settings = q_norm, norm.weight, norm.eps, self.latent_scale, self.interleaved, self.group.fp8
        if self.kv_scales is not None:  # the latent is scaled by its norm's weight
            down[:, -self.group.rope :].div_(self.kv_scales.key)
        latent = self.cache_latents(down, context.cos_sin, context.slots, *cache, *settings)
        return down[:, : -cache[0].shape[2]] if q_norm is None else latent

    def attend(self, latent: Tensor, context: Context, cache: Pools, selected: Tensor | None = None) -> Tensor:
        """The layer's output, from what `store` gave. selected [tokens, k] is as `latent_attention` takes it."""
        q = (latent if self.q_b_proj is None else self.q_b_proj(latent)).unflatten(1, (self.group.heads, -1))
        if self.kv_scales is not None:
            q.mul_(self.kv_scales.key)
        out = self._expanded(q, context, cache[0]) if context.hint else self._absorbed(q, context, cache[0], selected)
        if self.kv_scales is not None:
            out.mul_(self.kv_scales.value)
        return self.ranks.all_reduce(self.o_proj(out.flatten(1)))

    def _expanded(self, q: Tensor, context: Context, pool: Tensor) -> Tensor:
        assert self.attend_expanded is not None and context.cos_sin is not None
        (first, start, keys), weight = context.hint, self.kv_b_proj.weight
        settings = self.group.scale, self.interleaved, first, keys, self.chunk, self.group.fp8
        out = self.attend_expanded(q, context.cos_sin, pool, weight, *context[2:6], *settings)
        if (count := min(start - context.offset, len(q))) > 0:
            padded = max(count, _FEWEST_TOKENS)
            before = context._replace(
                cos_sin=context.cos_sin[:padded], rows=context.rows[:first],
                query_starts=context.query_starts[: first + 1], seq_lens=context.seq_lens[:first],
            )  # fmt: skip
            out[:count] = self._absorbed(q[:padded], before, pool, None)[:count]
        return out

    def _absorbed(self, q: Tensor, context: Context, pool: Tensor, selected: Tensor | None) -> Tensor:
        """The keys' weights go into the queries and the values' into the output, so latents are read as they are."""
        group, weight = self.group, self.kv_b_proj.weight
        is_plain = selected is None and context.tree is None and not group.fp8
        mask = () if is_plain else (0, 1, selected, context.tree, None, group.fp8)
        q = self.per_head(q, weight[:, : self.plain], context.cos_sin, self.interleaved, True)
        out, _ = self.attend_latents(q, pool, *context[2:7], group.scale, group.rank, pool.shape[1], *mask)
        return self.per_head(out, weight[:, self.plain :])
