"""Self-attention and cross-attention over the paged KV cache. Model files need not know of batches or pages.

A `Share` is one rank's slice of an axis. A `Slot` is the loader's rule for filling a parameter from a checkpoint's
tensor; it is unrelated to `context.slots`, the tokens' places in the KV cache.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritium.errors import InputError
from tritium.kernels.attention.fp8_cache import FP8, to_fp8
from tritium.kernels.attention.op import PLAIN, Layout, Variant, attention, attention_key
from tritium.kernels.layers.query_temperature import scale_queries
from tritium.kernels.layers.rotary import rotary_cache
from tritium.kernels.linear.normed import normed_qkv
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Cost
from tritium.kernels.step.scatter import scatter_rows
from tritium.models.layers.attention.qk_norm import NormAcrossHeads
from tritium.models.layers.attention.rope import Rotary
from tritium.models.layers.caches import CachedLayer, CacheGroup, Context, Pool, Pools, check_fp8
from tritium.models.layers.linear import Linear, takes_norm
from tritium.models.layers.norm import RMSNorm
from tritium.models.loading.kv_scales import KVScales, ScaledCacheLayer
from tritium.models.weights.formats.base import NormInputs
from tritium.models.weights.shard import Share, fused_shares
from tritium.models.weights.slots import Slot, parameter


class Cache(NamedTuple):
    """One layer's keys and values, each [pages + 1, page_size, kv_heads, head_dim]. The last page is spare."""

    keys: Tensor
    values: Tensor


class Temperature(NamedTuple):
    """Attention temperature tuning: a query is scaled by `1 + strength * log(1 + (position + offset) // period)`."""

    period: int
    strength: float
    offset: int = 0


@dataclass(frozen=True)
class KeysAndValues(CacheGroup):
    """The ordinary KV cache: a key and a value for each token and KV head."""

    heads: int  # on this rank, as are `kv_heads`
    kv_heads: int
    head_dim: int
    scale: float
    variant: Variant
    dtype: torch.dtype  # of the queries

    @staticmethod
    def of(
        kernels: Kernels, heads: int, kv_heads: int, head_dim: int, scale: float, variant: Variant
    ) -> "KeysAndValues":
        """Build the group, with an FP8 cache if the engine has one."""
        check_fp8(kernels, kv_heads * head_dim)
        variant = variant._replace(fp8=kernels.fp8_cache)
        return KeysAndValues(heads, kv_heads, head_dim, scale, variant, kernels.dtype)

    @property
    def window(self) -> int:
        return self.variant.window

    @property
    def is_chunked(self) -> bool:
        return self.variant.chunked

    def pools(self, page_size: int, dtype: torch.dtype) -> tuple[Pool, ...]:
        pool = Pool((page_size, self.kv_heads, self.head_dim), FP8 if self.variant.fp8 else dtype)
        return pool, pool

    def cost(self, tokens: int, keys: int, pairs: int, requests: int, dtype: torch.dtype) -> Cost:
        return Cost(keys * self.page_bytes(1, dtype), pairs * 4 * self.heads * self.head_dim)

    def prepare(self, kernels: Kernels) -> Callable[[Any], None] | None:
        return self.bind(kernels).prepare

    def layout(self, whole: Layout, tokens: int, hint: Any) -> Layout:
        key = attention_key(self.dtype, tokens, self.heads, whole.k_cache, whole.uniform, self.variant)
        return whole._replace(key=key, heads=self.heads, scale=self.scale, query_dtype=self.dtype)

    def movable(self, cache: Pools) -> Iterator[Pools]:
        if self.variant.fp8:  # 8-bit rows move as wider numbers, bit for bit
            yield tuple(pool.flatten(2).view(self.dtype)[:, :, None] for pool in cache)
        else:
            yield cache

    def allocate(self, pages: int, page_size: int, dtype: torch.dtype, device: torch.device) -> Cache:
        return Cache(*super().allocate(pages, page_size, dtype, device))

    def bind(self, kernels: Kernels) -> Binding:
        """Bind the attention op for the layers of this group."""
        needs_tree = ("tree",) if kernels.drafts else ()
        return kernels.bind(attention, self, self.variant.needs + needs_tree)

    def bind_writer(self, kernels: Kernels, interleaved: bool = False) -> tuple[Binding, tuple[bool, ...]]:
        """Bind `rotary_cache`, the op that writes this cache. Return it, and its optional arguments."""
        flags = {"interleaved": interleaved, "fp8": self.variant.fp8}
        needs = tuple(name for name, is_set in flags.items() if is_set)
        optional_args = tuple(flags.values()) if needs else ()
        return kernels.bind(rotary_cache, needs=needs), optional_args

    def extras(
        self, sinks: Tensor | None, ahead: Tensor | None = None, bias: Tensor | None = None, tree: Tensor | None = None
    ) -> tuple[Any, ...]:
        """Return the attention op's optional arguments. Plain causal attention has none."""
        if self.variant == PLAIN and tree is None:
            return ()
        variant = self.variant
        ahead = ahead if variant.ahead and tree is None else None
        return variant.window, variant.soft_cap, sinks, variant.two_way, ahead, bias, tree, variant.fp8, variant.chunked


def head_size(config: Any) -> int:
    """Return the size of one attention head."""
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def layer_window(config: Any, index: int) -> int | None:
    """Return the sliding window of layer `index` by the config's `layer_types`, or None for full attention."""
    layer_type = config.layer_types[index]
    if layer_type not in ("full_attention", "sliding_attention"):
        raise InputError(f"layer_types has {layer_type!r}; only full and sliding attention are supported")
    return config.sliding_window if layer_type == "sliding_attention" else None


def _value_rows(kv_heads: Share, value_dim: int, head_dim: int) -> list[Share]:
    """Return the rows of `v_proj` that make up this rank's values, at `head_dim` rows for each head.

    The kernels take values as wide as keys, so a narrower head is filled up with copies of its first rows. The QKV
    product then writes them in place, and attention's output drops them again.
    """
    if value_dim == head_dim:
        return [kv_heads.times(head_dim)]
    rows = []
    for head in range(kv_heads.whole)[kv_heads.stored]:
        head_rows = Share(head, 1, kv_heads.whole).times(value_dim)
        for filled in range(0, head_dim, value_dim):
            rows.append(head_rows._replace(size=min(value_dim, head_dim - filled)))
    return rows


def _checked_temperature(temperature: Temperature) -> Temperature:
    """Return a temperature with the types that its op takes. Refuse one that would give a query no finite scale."""
    period, strength, offset = temperature
    if not period or period < 1 or period % 1 or offset < 0:
        raise InputError(f"attention needs a whole, positive period and no negative offset, got {temperature}")
    return Temperature(int(period), float(strength), int(offset))


class Attention(CachedLayer, ScaledCacheLayer):
    """Multi-head or grouped-query self-attention, with the sizes of the config. Tensor parallelism splits the heads.

    docs/port-a-model.md describes all keywords except two. With `two_way_spans`, the tokens of one image attend to
    each other in both directions. `distance_bias` is T5's relative position bias, with a row for each head.
    """

    def __init__(
        self,
        config: Any,
        kernels: Kernels,
        *,
        rotary: Rotary | None = Rotary(),  # noqa: B008
        num_kv_heads: int | None = None,
        value_dim: int | None = None,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: Callable[[int], RMSNorm] | None = None,
        norm_across_heads: bool = False,
        scale: float | None = None,
        key_scale: float = 1.0,
        value_scale: float = 1.0,
        window: int | None = None,
        chunk: int | None = None,
        temperature: Temperature | None = None,
        soft_cap: float | None = None,
        sinks: bool = False,
        two_way: bool = False,
        fused: bool = False,
        transposed: bool = False,
        two_way_spans: bool = False,
        distance_bias: nn.Parameter | None = None,
    ) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        head_dim = head_size(config)
        num_heads = config.num_attention_heads
        num_kv_heads = num_kv_heads or getattr(config, "num_key_value_heads", None) or num_heads
        if num_heads % num_kv_heads:
            raise InputError(f"num_attention_heads={num_heads} is not a multiple of num_key_value_heads={num_kv_heads}")
        if chunk is not None:
            if window is not None:
                raise InputError(f"attention takes a window or a chunk, and got window={window} and chunk={chunk}")
            window = chunk  # a chunk is a window that does not slide
        if head_dim % 2 or (window is not None and (window < 1 or two_way)):
            raise InputError(
                f"attention with heads of {head_dim}, window={window} and two_way={two_way} is not supported"
            )
        self.value_dim = value_dim or head_dim
        if not 0 < self.value_dim <= head_dim or (fused and self.value_dim != head_dim):
            raise InputError(f"attention with keys of {head_dim}, values of {value_dim} and {fused=} is not supported")

        self.ranks = kernels.ranks.attention
        self.heads = Share.of(self.ranks, num_heads, "attention heads")
        kv_heads = Share.of(self.ranks, num_kv_heads, "key-value heads", replicates=True)
        q_share = self.heads.times(head_dim)
        kv_share = kv_heads.times(head_dim)
        self.key_columns = slice(q_share.size, q_share.size + kv_share.size)  # of the fused QKV product

        scale = head_dim**-0.5 if scale is None else float(scale)
        # Scaling the scores instead of the keys is free. But the unscaled keys may be too large for 8 bits, and a norm
        # of the keys comes after their scale.
        if not kernels.fp8_cache and not qk_norm:
            scale *= key_scale
            key_scale = 1.0
        self.key_scale = key_scale
        # Attention is linear in the values, so their scale can wait for its output, unless they are rounded to 8 bits.
        self.value_scale = value_scale if kernels.fp8_cache else 1.0
        self.output_scale = 1.0 if kernels.fp8_cache else value_scale
        variant = Variant(
            window=window or 0,
            soft_cap=float(soft_cap or 0),
            sinks=sinks,
            two_way=two_way,
            ahead=two_way_spans,
            bias=distance_bias is not None,
            chunked=chunk is not None,
        )
        self.group = KeysAndValues.of(kernels, self.heads.size, kv_heads.size, head_dim, scale, variant)
        self.rotary = None if rotary is None else rotary.of(config, head_dim)

        value_rows = _value_rows(kv_heads, self.value_dim, head_dim)
        qkv_shares = {"q_proj": [q_share], "k_proj": [kv_share], "v_proj": value_rows}
        qkv_outputs = fused_shares(q_share, kv_share, kv_share) if fused else qkv_shares
        self.qkv_proj = Linear(kernels, hidden_size, qkv_outputs, qkv_bias, transposed=transposed)
        self.o_proj = Linear(kernels, self.heads.times(self.value_dim), hidden_size, out_bias, transposed=transposed)
        self.q_norm = qk_norm(q_share.whole if norm_across_heads else head_dim) if qk_norm else None
        self.k_norm = qk_norm(kv_share.whole if norm_across_heads else head_dim) if qk_norm else None
        self.norm_across_heads = NormAcrossHeads(kernels, q_share, kv_share) if norm_across_heads else None
        self.sinks = parameter(kernels, self.heads.size) if sinks else None
        # Another module owns this weight. The tuple keeps torch from registering it here too.
        self.distance_bias = (None if distance_bias is None else distance_bias[self.heads.stored],)

        is_interleaved = bool(rotary and rotary.interleaved)
        self.rotate_and_cache, self.rotary_args = self.group.bind_writer(kernels, is_interleaved)
        # From the norm before this block to the cache write, for steps of few tokens.
        self.normed_qkv = kernels.bind(normed_qkv) if kernels.fuses_products else None
        self.attend = self.group.bind(kernels)
        self.temperature = None if temperature is None else _checked_temperature(temperature)
        self.scale_queries = None if temperature is None else kernels.bind(scale_queries)

    def slots(self, name: str) -> Iterator[Slot]:
        """Yield where this module's own parameters are in a checkpoint."""
        for leaf, weight in self.named_parameters(recurse=False):
            if leaf == "sinks":
                yield Slot(f"{name}.{leaf}", weight, (self.heads.whole,), region=(self.heads.stored,))
            else:
                yield Slot(f"{name}.{leaf}", weight, weight.shape)

    def set_kv_scales(self, scales: KVScales) -> None:
        """Fold an FP8 cache's scales into a factor for each column of the QKV product.

        The rotary embedding is linear, so the factors can come before it.
        """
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
        """Cache the step's keys and values, and attend. x and the result are [tokens, hidden]."""
        return self.ranks.all_reduce(self.o_proj(self.attend_heads(x, context, cache)))

    def attend_heads(self, x: Tensor, context: Context, cache: Cache) -> Tensor:
        """Return the output of this rank's heads before `o_proj`, as [tokens, heads * value_dim]."""
        return self._attend(self._write_cache(self.qkv_proj(x), context, cache), context, cache)

    def takes_norm(self, x: Tensor) -> bool:
        """Return whether `forward_with_norm` should replace the norm of x [tokens, hidden] and `forward`."""
        return takes_norm(self.qkv_proj, x)

    def forward_with_norm(self, norm: NormInputs, context: Context, cache: Cache) -> tuple[Tensor, Tensor]:
        """Return `forward` of the normalised sum, and the sum. The QKV product does the add and the norm."""
        projection = self.qkv_proj
        only_rotates = self.q_norm is None and self.key_scale == self.value_scale == 1 and self.kv_scales is None
        if self.normed_qkv is not None and only_rotates and projection.matrix.is_plain:
            cache_args = context.cos_sin, context.slots, *cache, *self.rotary_args
            q, total = self.normed_qkv(*norm, projection.weight, projection.bias, *cache_args)
        else:
            qkv, total = projection.matrix.format.multiply_normed(norm, projection.bias, gated=False)
            q = self._write_cache(qkv, context, cache)
        return self.ranks.all_reduce(self.o_proj(self._attend(q, context, cache))), total

    def _write_cache(self, qkv: Tensor, context: Context, cache: Cache) -> Tensor:
        """Cache the keys and values in the QKV product, and return its rotated queries [tokens, heads, head_dim]."""
        if self.key_scale != 1:
            qkv[:, self.key_columns].mul_(self.key_scale)
        if self.value_scale != 1:
            qkv[:, self.key_columns.stop :].mul_(self.value_scale)
        if self.kv_scales is not None:
            qkv.mul_(self.qkv_scales)
        norms: tuple[Tensor | None, Tensor | None, float] = None, None, 0.0
        if self.q_norm is not None and self.k_norm is not None:
            if self.norm_across_heads is None:
                norms = self.q_norm.weight, self.k_norm.weight, self.q_norm.eps
            else:
                self.norm_across_heads(qkv, self.q_norm, self.k_norm)
        return self.rotate_and_cache(qkv, context.cos_sin, context.slots, *cache, *norms, *self.rotary_args)

    def _attend(self, q: Tensor, context: Context, cache: Cache) -> Tensor:
        if self.scale_queries is not None and self.temperature is not None:
            q = self.scale_queries(q, context.positions, *self.temperature)
        layout = context.page_ids, context.rows, context.query_starts, context.seq_lens, context.uniform
        extras = self.group.extras(self.sinks, context.ahead, *self.distance_bias, context.tree)
        attended = self.attend(q, *cache, *layout, self.group.scale, *extras)
        if self.value_dim != self.group.head_dim:
            attended = attended[..., : self.value_dim]
        if self.output_scale != 1:
            attended = attended * self.output_scale
        attended = attended.flatten(1).contiguous()
        if self.kv_scales is not None:
            attended.mul_(self.kv_scales.value)
        return attended


class CrossAttention(ScaledCacheLayer):
    """Attention to an encoder's output, whose keys and values are cached once a request. Keys have no bias."""

    def __init__(self, config: Any, kernels: Kernels, *, bias: bool = False, scale: float | None = None) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        head_dim = head_size(config)
        self.ranks = kernels.ranks.attention
        heads = Share.of(self.ranks, config.num_attention_heads, "attention heads")
        scale = head_dim**-0.5 if scale is None else scale
        self.group = KeysAndValues.of(kernels, heads.size, heads.size, head_dim, scale, Variant(two_way=True))

        channels = heads.times(head_dim)
        self.q_proj = Linear(kernels, hidden_size, [channels], bias)
        self.k_proj = Linear(kernels, hidden_size, [channels], False)
        self.v_proj = Linear(kernels, hidden_size, [channels], bias)
        self.o_proj = Linear(kernels, channels, hidden_size, bias)
        self.attend = self.group.bind(kernels)
        self.scatter = kernels.bind(scatter_rows)

    def cache_encoder_output(self, encoded: Tensor, slots: Tensor, cache: Cache) -> None:
        """Write the keys and values of encoded [tokens, hidden] to these slots of the cache."""
        keys = self.k_proj(encoded)
        values = self.v_proj(encoded)
        if self.kv_scales is not None:
            keys.div_(self.kv_scales.key)
            values.div_(self.kv_scales.value)
        for projected, pool in zip((keys, values), cache, strict=True):
            rows = to_fp8(projected) if self.group.variant.fp8 else projected
            pool_rows = pool.flatten(2).flatten(0, 1)  # [slots, kv_heads * head_dim]
            self.scatter(rows.view(self.group.dtype), slots, pool_rows.view(self.group.dtype))

    def forward(self, x: Tensor, context: Context, cache: Cache) -> Tensor:
        """Attend from x [tokens, hidden] to each request's cached encoder output."""
        q = self.q_proj(x).unflatten(1, (self.group.heads, -1))
        if self.kv_scales is not None:
            q.mul_(self.kv_scales.key)
        layout = context.encoder_page_ids, context.rows, context.query_starts, context.encoder_lens, context.uniform
        attended = self.attend(q, *cache, *layout, self.group.scale, *self.group.extras(None))
        if self.kv_scales is not None:
            attended.mul_(self.kv_scales.value)
        return self.ranks.all_reduce(self.o_proj(attended.flatten(1)))
