"""Multi-head latent attention. The cache has one row for a token: the latent, and the key part that all heads share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tritium.errors import InputError
from tritium.kernels.binding import Binding
from tritium.kernels.dispatch import Kernels
from tritium.kernels.head_linear import head_linear
from tritium.kernels.latent import latent_attention
from tritium.kernels.latent_cache import latent_cache
from tritium.kernels.registry import Cost
from tritium.models.caches import CacheGroup, Context, Keeper, Pool, Pools
from tritium.models.layers import Linear, RMSNorm, Slot, parameter
from tritium.models.rope import Rotary
from tritium.models.sharding import Share


@dataclass(frozen=True)
class Latents(CacheGroup):
    heads: int
    rank: int
    rope: int
    expanded: int  # the columns of key and value that a head gets from the latent
    scale: float
    selects: bool = False  # each query attends to a selection of the tokens

    def pools(self, page_size: int, dtype: torch.dtype) -> tuple[Pool, ...]:
        return (Pool((page_size, self.rank + self.rope), dtype),)

    def cost(self, tokens: int, keys: int, pairs: int, requests: int, dtype: torch.dtype) -> Cost:
        absorbed = pairs * (2 * self.rank + self.rope)
        expanded = pairs * (self.expanded + self.rope) + max(keys - tokens, 0) * self.rank * self.expanded
        return Cost(keys * self.page_bytes(1, dtype), 2 * self.heads * min(absorbed, expanded))

    def bind(self, kernels: Kernels) -> Binding:
        return kernels.bind(latent_attention, self, ("selected",) * self.selects + ("tree",) * kernels.drafts)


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


class LatentAttention(Keeper):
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
        eps: float = 1e-6,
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
            raise InputError("enable_deterministic_inference does not work with latent attention on a CPU")
        self.ranks = kernels.ranks.attention
        own = Share.of(self.ranks, heads, "attention heads")
        self.group = Latents(own.size, rank, rope, plain + value, _softmax_scale(config) * query_scale, selects)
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
        self.cache_latents, self.attend_latents = kernels.bind(latent_cache), self.group.bind(kernels)
        self.per_head = kernels.bind(head_linear, needs=("cos_sin", "interleaved"))

    def forward(self, x: Tensor, context: Context, cache: Pools) -> Tensor:
        return self.attend(self.store(x, context, cache), context, cache)

    def store(self, x: Tensor, context: Context, cache: Pools) -> Tensor:
        """Cache the tokens. Returns their normed query latent, or the queries if the model has none."""
        return self.write(self.down_proj(x), context, cache)

    def write(self, down: Tensor, context: Context, cache: Pools) -> Tensor:
        q_norm, norm = None if self.q_a_layernorm is None else self.q_a_layernorm.weight, self.kv_a_layernorm
        settings = q_norm, norm.weight, norm.eps, self.latent_scale, self.interleaved
        latent = self.cache_latents(down, context.cos_sin, context.slots, *cache, *settings)
        return down[:, : -cache[0].shape[2]] if q_norm is None else latent

    def attend(self, latent: Tensor, context: Context, cache: Pools, selected: Tensor | None = None) -> Tensor:
        """The layer's output, from what `store` gave. selected [tokens, k] is as `latent_attention` takes it."""
        q = (latent if self.q_b_proj is None else self.q_b_proj(latent)).unflatten(1, (self.group.heads, -1))
        return self.ranks.all_reduce(self.o_proj(self._absorbed(q, context, cache[0], selected).flatten(1)))

    def _absorbed(self, q: Tensor, context: Context, pool: Tensor, selected: Tensor | None) -> Tensor:
        """The keys' weights go into the queries and the values' into the output, so latents are read as they are."""
        group, weight = self.group, self.kv_b_proj.weight
        mask = () if selected is None and context.tree is None else (0, 1, selected, context.tree)
        q = self.per_head(q, weight[:, : self.plain].mT, context.cos_sin, self.interleaved)
        out, _ = self.attend_latents(q, pool, *context[2:7], group.scale, group.rank, pool.shape[1], *mask)
        return self.per_head(out, weight[:, self.plain :])
