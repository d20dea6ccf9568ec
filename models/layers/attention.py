"""The attention layer. Batching, pages and dispatch end here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritium.errors import InputError
from tritium.kernels.attention.fp8_cache import FP8, to_fp8
from tritium.kernels.attention.op import PLAIN, Layout, Variant, attention, attention_key
from tritium.kernels.layers.rotary import rotary_cache
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Cost
from tritium.kernels.step.scatter import scatter_rows
from tritium.models.layers.caches import CachedLayer, CacheGroup, Context, Pool, Pools, check_fp8
from tritium.models.layers.linear import Linear
from tritium.models.layers.norm import RMSNorm
from tritium.models.layers.rope import Rotary
from tritium.models.loading.kv_scales import KVScales, ScaledCacheLayer
from tritium.models.weights.shard import Share, fused_shares
from tritium.models.weights.slots import Slot, parameter


class Cache(NamedTuple):
    """One layer's keys and values, each [pages + 1, page_size, kv_heads, head_dim]. The last page is spare."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class KeysAndValues(CacheGroup):
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    variant: Variant
    dtype: torch.dtype  # the queries'

    @staticmethod
    def of(kernels: Kernels, heads: int, kv_heads: int, dim: int, scale: float, variant: Variant) -> "KeysAndValues":
        check_fp8(kernels, kv_heads * dim)
        return KeysAndValues(heads, kv_heads, dim, scale, variant._replace(fp8=kernels.fp8_cache), kernels.dtype)

    @property
    def window(self) -> int:
        return self.variant.window

    def pools(self, page_size: int, dtype: torch.dtype) -> tuple[Pool, ...]:
        return (Pool((page_size, self.kv_heads, self.head_dim), FP8 if self.variant.fp8 else dtype),) * 2

    def cost(self, tokens: int, keys: int, pairs: int, requests: int, dtype: torch.dtype) -> Cost:
        return Cost(keys * self.page_bytes(1, dtype), pairs * 4 * self.heads * self.head_dim)

    def prepare(self, kernels: Kernels) -> Callable[[Any], None] | None:
        return self.bind(kernels).prepare

    def layout(self, whole: Layout, tokens: int, hint: Any) -> Layout:
        key = attention_key(self.dtype, tokens, self.heads, whole.k_cache, whole.uniform, self.variant)
        return whole._replace(key=key, heads=self.heads, scale=self.scale, query_dtype=self.dtype)

    def movable(self, cache: Pools) -> Iterator[Pools]:
        yield tuple(pool.flatten(2).view(self.dtype)[:, :, None] for pool in cache) if self.variant.fp8 else cache

    def allocate(self, pages: int, page_size: int, dtype: torch.dtype, device: torch.device) -> Cache:
        return Cache(*super().allocate(pages, page_size, dtype, device))

    def bind(self, kernels: Kernels) -> Binding:
        return kernels.bind(attention, self, self.variant.needs + ("tree",) * kernels.drafts)

    def bind_writer(self, kernels: Kernels, interleaved: bool = False) -> tuple[Binding, tuple[bool, ...]]:
        """`rotary_cache`, and its optional arguments."""
        needs = ("interleaved",) * interleaved + ("fp8",) * self.variant.fp8
        return kernels.bind(rotary_cache, needs=needs), (interleaved, self.variant.fp8) if needs else ()

    def extras(
        self, sinks: Tensor | None, ahead: Tensor | None = None, bias: Tensor | None = None, tree: Tensor | None = None
    ) -> tuple[Any, ...]:
        """The op's optional arguments."""
        if (variant := self.variant) == PLAIN and tree is None:
            return ()
        ahead = ahead if variant.ahead and tree is None else None
        return *variant[:2], sinks, variant.two_way, ahead, bias, tree, variant.fp8


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def layer_window(config: Any, index: int) -> int | None:
    """A layer's sliding window, by the config's `layer_types`."""
    if (kind := config.layer_types[index]) not in ("full_attention", "sliding_attention"):
        raise InputError(f"layer_types has {kind!r}; only full and sliding attention are supported")
    return config.sliding_window if kind == "sliding_attention" else None


class Attention(CachedLayer, ScaledCacheLayer):
    """Self-attention, with the sizes of the config. docs/port-a-model.md has the keywords."""

    def __init__(
        self,
        config: Any,
        kernels: Kernels,
        *,
        rotary: Rotary | None = Rotary(),  # noqa: B008
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: Callable[[int], RMSNorm] | None = None,
        scale: float | None = None,
        key_scale: float = 1.0,
        window: int | None = None,
        soft_cap: float | None = None,
        sinks: bool = False,
        two_way: bool = False,
        fused: bool = False,
        transposed: bool = False,
        two_way_spans: bool = False,
        distance_bias: nn.Parameter | None = None,
    ) -> None:
        super().__init__()
        hidden, heads, dim = config.hidden_size, config.num_attention_heads, head_size(config)
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        if heads % kv_heads:
            raise InputError(f"num_attention_heads={heads} is not a multiple of num_key_value_heads={kv_heads}")
        if dim % 2 or (window is not None and (window < 1 or two_way)):
            raise InputError(f"attention with heads of {dim}, window={window} and two_way={two_way} is not supported")
        variant = Variant(window or 0, float(soft_cap or 0), sinks, two_way, two_way_spans, distance_bias is not None)
        self.ranks = kernels.ranks.attention
        self.heads = own = Share.of(self.ranks, heads, "attention heads")
        own_kv = Share.of(self.ranks, kv_heads, "key-value heads", replicates=True)
        scale = dim**-0.5 if scale is None else float(scale)
        # Scaling the scores instead is free, but the unscaled keys may be too large for 8 bits.
        scale, self.key_scale = (scale, key_scale) if kernels.fp8_cache or qk_norm else (scale * key_scale, 1.0)
        self.key_columns = slice(own.size * dim, (own.size + own_kv.size) * dim)
        self.group = KeysAndValues.of(kernels, own.size, own_kv.size, dim, scale, variant)
        self.rotary = None if rotary is None else rotary.of(config, dim)
        widths = {"q_proj": own.times(dim), "k_proj": own_kv.times(dim), "v_proj": own_kv.times(dim)}
        outputs = fused_shares(*widths.values()) if fused else widths
        self.qkv_proj = Linear(kernels, hidden, outputs, qkv_bias, transposed=transposed)
        self.o_proj = Linear(kernels, own.times(dim), hidden, out_bias, transposed=transposed)
        self.q_norm = qk_norm(dim) if qk_norm else None
        self.k_norm = qk_norm(dim) if qk_norm else None
        self.sinks = parameter(kernels, own.size) if sinks else None
        self.distance_bias = (None if distance_bias is None else distance_bias[own.stored],)  # another module owns it
        self.rotate, self.style = self.group.bind_writer(kernels, bool(rotary and rotary.interleaved))
        self.attend = self.group.bind(kernels)

    def slots(self, name: str) -> Iterator[Slot]:
        for leaf, weight in self.named_parameters(recurse=False):
            whole = Slot(f"{name}.{leaf}", weight, weight.shape)
            yield whole._replace(shape=(self.heads.whole,), region=(self.heads.stored,)) if leaf == "sinks" else whole

    def set_kv_scales(self, scales: KVScales) -> None:
        """Work out the factor for each column of the QKV product. Rotation is linear, so they can come before it."""
        super().set_kv_scales(scales)
        keys = self.key_columns
        self.qkv_scales = scales.key.new_ones(keys.stop + self.group.kv_heads * self.group.head_dim)
        self.qkv_scales[keys.stop :] = 1 / scales.value
        if self.q_norm is not None and self.k_norm is not None:  # a norm would undo a factor that came before it
            self.q_norm.weight.mul_(scales.key)
            self.k_norm.weight.div_(scales.key)
        else:
            self.qkv_scales[: keys.start] = scales.key
            self.qkv_scales[keys] = 1 / scales.key

    def forward(self, x: Tensor, context: Context, cache: Cache) -> Tensor:
        return self.ranks.all_reduce(self.o_proj(self.attended(x, context, cache)))

    def attended(self, x: Tensor, context: Context, cache: Cache) -> Tensor:
        """The outputs of this rank's heads, side by side."""
        cos_sin, slots, *layout = context[:7]
        norms: tuple[Tensor | None, Tensor | None, float] = None, None, 0.0
        if self.q_norm is not None and self.k_norm is not None:
            norms = self.q_norm.weight, self.k_norm.weight, self.q_norm.eps
        qkv = self.qkv_proj(x)
        if self.key_scale != 1:
            qkv[:, self.key_columns].mul_(self.key_scale)
        if self.kv_scales is not None:
            qkv.mul_(self.qkv_scales)
        q = self.rotate(qkv, cos_sin, slots, *cache, *norms, *self.style)
        extras = self.group.extras(self.sinks, context.ahead, *self.distance_bias, context.tree)
        attended = self.attend(q, *cache, *layout, self.group.scale, *extras).flatten(1)
        if self.kv_scales is not None:
            attended.mul_(self.kv_scales.value)
        return attended


class CrossAttention(ScaledCacheLayer):
    """Attention to an encoder's output, whose keys and values are stored once for a request. Keys have no bias."""

    def __init__(self, config: Any, kernels: Kernels, *, bias: bool = False, scale: float | None = None) -> None:
        super().__init__()
        hidden, dim, self.ranks = config.hidden_size, head_size(config), kernels.ranks.attention
        own = Share.of(self.ranks, config.num_attention_heads, "attention heads")
        scale = dim**-0.5 if scale is None else scale
        self.group = KeysAndValues.of(kernels, own.size, own.size, dim, scale, Variant(two_way=True))
        self.q_proj, self.k_proj, self.v_proj = (
            Linear(kernels, hidden, [own.times(dim)], has_bias) for has_bias in (bias, False, bias)
        )
        self.o_proj = Linear(kernels, own.times(dim), hidden, bias)
        self.attend, self.scatter = self.group.bind(kernels), kernels.bind(scatter_rows)

    def remember(self, encoded: Tensor, slots: Tensor, cache: Cache) -> None:
        keys = self.k_proj(encoded)
        values = self.v_proj(encoded)
        if self.kv_scales is not None:
            keys.div_(self.kv_scales.key)
            values.div_(self.kv_scales.value)
        for projected, pool in zip((keys, values), cache, strict=True):
            rows = to_fp8(projected) if self.group.variant.fp8 else projected
            self.scatter(rows.view(self.group.dtype), slots, pool.flatten(2).flatten(0, 1).view(self.group.dtype))

    def forward(self, x: Tensor, context: Context, cache: Cache) -> Tensor:
        q = self.q_proj(x).unflatten(1, (self.group.heads, -1))
        if self.kv_scales is not None:
            q.mul_(self.kv_scales.key)
        layout = context.encoder_page_ids, context.rows, context.query_starts, context.encoder_lens, context.uniform
        attended = self.attend(q, *cache, *layout, self.group.scale, *self.group.extras(None))
        if self.kv_scales is not None:
            attended.mul_(self.kv_scales.value)
        return self.ranks.all_reduce(self.o_proj(attended.flatten(1)))
