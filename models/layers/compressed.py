"""Compressed attention. A query sees a window of rows that are both key and value, and entries that each stand for a
group of earlier tokens: all of them, or those that an indexer selects.

A compressor has no state but the raw rows of its latest tokens, which lie in pages as a window's keys do. So whatever
resumes from a page's edge, or takes back a draft, needs to know nothing of it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from tritium.errors import InputError
from tritium.kernels.attention.fp8_cache import FP8
from tritium.kernels.attention.merge_states import merge_attention
from tritium.kernels.mla.head_linear import head_linear
from tritium.kernels.mla.op import latent_attention
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.runtime.registry import Cost
from tritium.kernels.sparse.compression import compress_rows
from tritium.kernels.sparse.shared_kv import store_shared_rows, turn_heads, turn_heads_back
from tritium.models.layers.caches import CachedLayer, CacheGroup, Context, Pool, Pools, check_fp8
from tritium.models.layers.indexer import Selector
from tritium.models.layers.linear import Linear
from tritium.models.layers.norm import RMSNorm
from tritium.models.layers.rope import Rotary, switch_length
from tritium.models.weights.shard import Share
from tritium.models.weights.slots import Slot, parameter


@dataclass(frozen=True)
class RecentRows(CacheGroup):
    """A row for each of the last `tokens`. `heads` attend to them; raw rows have none, and are read once."""

    width: int
    tokens: int
    heads: int = 0
    fp8: bool = False  # never for raw rows
    takes_trees: ClassVar[bool] = False

    @property
    def window(self) -> int:
        return self.tokens

    def pools(self, page_size: int, dtype: torch.dtype) -> tuple[Pool, ...]:
        return (Pool((page_size, self.width), FP8 if self.fp8 else dtype),)

    def cost(self, tokens: int, keys: int, pairs: int, requests: int, dtype: torch.dtype) -> Cost:
        return Cost(
            (keys if self.heads else 2 * tokens) * self.page_bytes(1, dtype), 4 * pairs * self.heads * self.width
        )


class Indexing(NamedTuple):
    heads: int
    dim: int
    top_k: int  # the entries that a query selects


@dataclass(frozen=True)
class Entries(CacheGroup):
    """An entry for every `ratio` tokens, in the page of the last; with an indexer, its key too."""

    width: int
    ratio: int
    heads: int
    indexing: Indexing | None
    fp8: bool  # for the entries; an indexer's keys keep their dtype
    takes_trees: ClassVar[bool] = False

    def pools(self, page_size: int, dtype: torch.dtype) -> tuple[Pool, ...]:
        entries_per_page = cdiv(page_size, self.ratio)
        entries = Pool((entries_per_page, self.width), FP8 if self.fp8 else dtype)
        if self.indexing is None:
            return (entries,)
        return entries, Pool((entries_per_page, self.indexing.dim), dtype)

    def cost(self, tokens: int, keys: int, pairs: int, requests: int, dtype: torch.dtype) -> Cost:
        keys, pairs = keys // self.ratio, pairs // self.ratio
        heads, dim, count = self.indexing or (0, 0, pairs)
        read, attended = min(keys, tokens * count), min(pairs, tokens * count)
        flops = 4 * attended * self.heads * self.width + 2 * pairs * heads * dim
        entry_bytes = self.width * (FP8 if self.fp8 else dtype).itemsize
        return Cost(read * entry_bytes + keys * dim * dtype.itemsize, flops)


class _Pooling(nn.Module):
    """The weights that make entries of `dim` from raw rows."""

    def __init__(self, config: Any, kernels: Kernels, dim: int, ratio: int, overlaps: bool) -> None:
        super().__init__()
        self.width = dim * (1 + overlaps)  # of a raw row's values, and of its scores
        self.position_bias = parameter(kernels, ratio, self.width, dtype=torch.float32)
        self.kv_norm = RMSNorm(kernels, dim, config.rms_norm_eps)


class _Cache(CachedLayer):
    def __init__(self, group: CacheGroup) -> None:
        super().__init__()
        self.group = group


class Compressor(_Pooling):
    """It has two caches, for raw rows and for entries. With an indexer, groups overlap."""

    def __init__(self, config: Any, kernels: Kernels, entries: Entries) -> None:
        ratio, indexing = entries.ratio, entries.indexing
        super().__init__(config, kernels, entries.width, ratio, bool(indexing))
        self.indexer = _Pooling(config, kernels, indexing.dim, ratio, True) if indexing else None
        self.selector = Selector(kernels, indexing.top_k, ratio) if indexing else None
        owners = {"compressor": self} | ({"compressor.indexer": self.indexer} if self.indexer else {})
        self.parts = {f"{name}.{part}_proj": each.width for name, each in owners.items() for part in ("kv", "gate")}
        self.raw = _Cache(RecentRows(sum(self.parts.values()), ratio * (1 + bool(indexing))))
        self.entries = _Cache(entries)
        self.compress = kernels.bind(compress_rows, needs=("fp8",) if entries.fp8 else ())

    def add_entries(self, raw: Context, raw_cache: Tensor, slots: Tensor, pools: Pools, angles: Any) -> None:
        for each, column, pool in zip((self, self.indexer), (0, 2 * self.width), pools, strict=False):
            assert each is not None
            weights = each.position_bias, each.kv_norm.weight, each.kv_norm.eps, angles
            fp8 = pool.dtype == FP8
            self.compress(
                raw.positions, slots, pool, raw_cache, raw.page_ids, raw.rows, raw.query_starts, column, *weights, fp8
            )


class _GroupedLinear(nn.Module):
    """A product for each group of heads. A rank with a part of a group's heads gives its term of the group's sum."""

    def __init__(self, kernels: Kernels, inputs: Share, groups: Share, rank: int) -> None:
        super().__init__()
        each = inputs.whole // groups.whole
        self.rows, self.columns = groups.times(rank), Share(inputs.start % each, inputs.size // groups.size, each)
        self.weight, self.multiply = parameter(kernels, self.rows.size, self.columns.size), kernels.bind(head_linear)
        self.groups = groups.size

    def slots(self, name: str) -> Iterator[Slot]:
        shape, region = (self.rows.whole, self.columns.whole), (self.rows.stored, self.columns.stored)
        yield Slot(f"{name}.weight", self.weight, shape, region=region)

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x.unflatten(1, (self.groups, -1)), self.weight.unflatten(0, (self.groups, -1))).flatten(1)


class CompressedAttention(CachedLayer):
    """DeepSeek V4's attention, with the sizes of the config. Without a `ratio` it has the window alone.

    Ranks split the heads. Each keeps all rows and entries, and runs the whole indexer.
    """

    def __init__(
        self, config: Any, kernels: Kernels, rotary: Rotary, *, ratio: int | None = None, selects: bool = False
    ) -> None:
        super().__init__()
        check_fp8(kernels, config.head_dim)
        fp8 = kernels.fp8_cache
        hidden, dim, self.ranks = config.hidden_size, config.head_dim, kernels.ranks.attention
        indexing = Indexing(config.index_n_heads, config.index_head_dim, config.index_topk) if selects else None
        self.rotary = rotary.of(config, dim)
        _check(config, self.rotary.dim, ratio, indexing)
        self.heads = own = Share.of(self.ranks, config.num_attention_heads, "attention heads")
        groups = Share.of(self.ranks, config.o_groups, "groups of heads (o_groups)", replicates=True)
        self.group = RecentRows(dim, config.sliding_window, own.size, fp8)
        self.compressor = Compressor(config, kernels, Entries(dim, ratio, own.size, indexing, fp8)) if ratio else None

        # All that reads the input is one product, and so is all that reads the queries' latent.
        first = {"q_a_proj": config.q_lora_rank, "kv_proj": dim} | (self.compressor.parts if self.compressor else {})
        second: dict[str, int | Share] = {"q_b_proj": own.times(dim)}
        if indexing:
            first["compressor.indexer.scorer.weights_proj"] = indexing.heads
            second["compressor.indexer.q_b_proj"] = indexing.heads * indexing.dim
        self.in_proj, self.q_proj = Linear(kernels, hidden, first), Linear(kernels, config.q_lora_rank, second)
        self.q_a_norm = RMSNorm(kernels, config.q_lora_rank, config.rms_norm_eps)
        self.kv_norm = RMSNorm(kernels, dim, config.rms_norm_eps)
        self.sinks = parameter(kernels, own.size, dtype=torch.float32)
        self.o_a_proj = _GroupedLinear(kernels, own.times(dim), groups, config.o_lora_rank)
        self.o_b_proj = Linear(kernels, groups.times(config.o_lora_rank), hidden)

        needs_fp8 = ("fp8",) if fp8 else ()
        self.store = kernels.bind(store_shared_rows, needs=needs_fp8)
        self.turn, self.turn_back, self.merge = map(kernels.bind, (turn_heads, turn_heads_back, merge_attention))
        self.attend = kernels.bind(latent_attention, needs=("window", "ratio", "selected", "sinks", *needs_fp8))

    def slots(self, name: str) -> Iterator[Slot]:
        yield Slot(f"{name}.sinks", self.sinks, (self.heads.whole,), region=(self.heads.stored,))

    def forward(self, x: Tensor, context: Context, cache: Any) -> Tensor:
        caches: Any = cache if self.compressor else (cache, (None,), ())
        (rows,), (raw,), entries = caches
        (page_size, dim), eps = rows.shape[1:], self.kv_norm.eps
        projected, norms = self.in_proj(x), (self.q_a_norm.weight, self.kv_norm.weight, eps)
        raw_slots = context.others[0].slots if self.compressor else None
        fp8 = self.group.fp8
        queries = self.q_proj(self.store(projected, *norms, context.cos_sin, context.slots, rows, raw_slots, raw, fp8))
        q = self.turn(queries[:, : self.heads.size * dim].unflatten(1, (-1, dim)), context.cos_sin, eps)

        sizes = dim**-0.5, dim, page_size
        out, lse = self.attend(q, rows, *context[2:7], *sizes, self.group.window, 1, None, None, self.sinks, fp8)
        if (compressor := self.compressor) is not None:
            (near, far), group, selected = context.others, compressor.entries.group, None
            compressor.add_entries(near, raw, far.slots, entries, self.angles)
            if compressor.selector is not None:
                asking = queries[:, self.heads.size * dim :].unflatten(1, (group.indexing.heads, -1))
                weights = projected[:, -group.indexing.heads :]
                selected = compressor.selector(
                    self.turn(asking, context.cos_sin, None), weights, entries[1], far, page_size
                )
            on_entries = self.attend(q, entries[0], *far[2:7], *sizes, 0, group.ratio, selected, None, None, fp8)
            out, _ = self.merge(out, lse, *on_entries)
        self.turn_back(out, context.cos_sin)
        return self.ranks.all_reduce(self.o_b_proj(self.o_a_proj(out.flatten(1))))


def _check(config: Any, turned: int, ratio: int | None, indexing: Indexing | None) -> None:
    sizes = {name: getattr(config, name) for name in ("sliding_window", "q_lora_rank", "o_groups", "o_lora_rank")}
    sizes |= {} if ratio is None else {"compress_rates": ratio}
    for name, size in (sizes | ({"index_n_heads": indexing.heads} if indexing else {})).items():
        if type(size) is not int or size < 1:
            raise InputError(f"{name} must be at least 1, got {size!r}")
    for dim in (config.head_dim, *([indexing.dim] if indexing else [])):
        if dim % 2 or turned % 2 or not 0 < turned <= dim:
            raise InputError(f"compressed attention cannot rotate {turned} dimensions of a head of {dim}")
    if config.num_attention_heads * config.head_dim % config.o_groups:
        raise InputError(f"o_groups={config.o_groups} does not divide the heads")
    if switch_length(config):
        raise InputError("compressed attention does not work with LongRoPE")
