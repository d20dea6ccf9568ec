"""DeepSeek V4's compressed attention.

A query attends to a sliding window of rows, each of which is both key and value. It also attends to compressed entries,
each of which pools a group of earlier tokens: to all entries, or to those that an indexer selects.

A compressor's only state is the raw (not yet pooled) rows of its latest tokens, which are paged as a window's keys are.
So prefix hits and rejected draft tokens need no special handling.

A `Share` is one rank's slice of an axis. A `Slot` is the loader's rule for filling a parameter from a checkpoint.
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
from tritium.models.layers.attention.indexer import Selector
from tritium.models.layers.attention.rope import Rotary, switch_length
from tritium.models.layers.caches import CachedLayer, CacheGroup, CacheHolder, Context, Pool, Pools, check_fp8
from tritium.models.layers.linear import Linear
from tritium.models.layers.norm import RMSNorm
from tritium.models.weights.shard import Share
from tritium.models.weights.slots import Slot, parameter


@dataclass(frozen=True)
class RecentRows(CacheGroup):
    """A sliding-window cache with one row for each token."""

    width: int
    tokens: int  # the size of the window
    heads: int = 0  # the heads that attend to the rows; 0 for a compressor's raw rows, which are read once
    fp8: bool = False  # never for raw rows
    takes_trees: ClassVar[bool] = False

    @property
    def window(self) -> int:
        return self.tokens

    def pools(self, page_size: int, dtype: torch.dtype) -> tuple[Pool, ...]:
        return (Pool((page_size, self.width), FP8 if self.fp8 else dtype),)

    def cost(self, tokens: int, keys: int, pairs: int, requests: int, dtype: torch.dtype) -> Cost:
        num_rows = keys if self.heads else 2 * tokens
        return Cost(num_rows * self.page_bytes(1, dtype), 4 * pairs * self.heads * self.width)


class Indexing(NamedTuple):
    """The sizes of a compressor's indexer."""

    heads: int
    dim: int
    top_k: int  # the entries that a query selects


@dataclass(frozen=True)
class Entries(CacheGroup):
    """A cache with one entry for every `ratio` tokens, in the last token's page. An indexer adds a key to each."""

    width: int
    ratio: int
    heads: int
    indexing: Indexing | None
    fp8: bool  # for the entries; an indexer's keys keep their dtype
    takes_trees: ClassVar[bool] = False

    @property
    def tokens_per_entry(self) -> int:
        return self.ratio

    def pools(self, page_size: int, dtype: torch.dtype) -> tuple[Pool, ...]:
        """Describe the pool of entries and, with an indexer, the pool of its keys."""
        entries_per_page = cdiv(page_size, self.ratio)
        entries = Pool((entries_per_page, self.width), FP8 if self.fp8 else dtype)
        if self.indexing is None:
            return (entries,)
        return entries, Pool((entries_per_page, self.indexing.dim), dtype)

    def cost(self, tokens: int, keys: int, pairs: int, requests: int, dtype: torch.dtype) -> Cost:
        """Return the least cost of scoring all entries and attending to the selected ones."""
        num_entries = keys // self.ratio
        scored_pairs = pairs // self.ratio
        indexing = self.indexing or Indexing(heads=0, dim=0, top_k=scored_pairs)  # without one, all are selected
        num_read = min(num_entries, tokens * indexing.top_k)
        attended_pairs = min(scored_pairs, tokens * indexing.top_k)

        flops = 4 * attended_pairs * self.heads * self.width + 2 * scored_pairs * indexing.heads * indexing.dim
        entry_bytes = self.width * (FP8 if self.fp8 else dtype).itemsize
        return Cost(num_read * entry_bytes + num_entries * indexing.dim * dtype.itemsize, flops)


class _PoolingWeights(nn.Module):
    """The weights that pool `ratio` raw rows into one entry of `dim` numbers."""

    def __init__(self, config: Any, kernels: Kernels, dim: int, ratio: int, overlaps: bool) -> None:
        super().__init__()
        self.width = 2 * dim if overlaps else dim  # of a raw row's values, and of its scores
        self.position_bias = parameter(kernels, ratio, self.width, dtype=torch.float32)
        self.kv_norm = RMSNorm(kernels, dim, config.rms_norm_eps)


class Compressor(_PoolingWeights):
    """Pools groups of tokens into entries. It has one cache for raw rows, and one for entries.

    With an indexer, neighbouring groups overlap.
    """

    def __init__(self, config: Any, kernels: Kernels, entries: Entries) -> None:
        ratio = entries.ratio
        indexing = entries.indexing
        super().__init__(config, kernels, entries.width, ratio, bool(indexing))
        self.indexer = _PoolingWeights(config, kernels, indexing.dim, ratio, True) if indexing else None
        self.selector = Selector(kernels, indexing.top_k, ratio) if indexing else None

        # The projections that make up a raw row, by their names in the checkpoint.
        self.projections = {"compressor.kv_proj": self.width, "compressor.gate_proj": self.width}
        if self.indexer:
            self.projections["compressor.indexer.kv_proj"] = self.indexer.width
            self.projections["compressor.indexer.gate_proj"] = self.indexer.width
        pooled_tokens = 2 * ratio if indexing else ratio
        self.raw = CacheHolder(RecentRows(sum(self.projections.values()), pooled_tokens))
        self.entries = CacheHolder(entries)
        self.compress = kernels.bind(compress_rows, needs=("fp8",) if entries.fp8 else ())

    def add_entries(self, raw: Context, raw_cache: Tensor, slots: Tensor, pools: Pools, angles: Tensor | None) -> None:
        """Write an entry, and an indexer's key, for each group of tokens that this step completes."""
        layout = raw.page_ids, raw.rows, raw.query_starts
        # A raw row has the values and scores for the entries, and then those for the indexer's keys.
        for pooling, first_column, pool in zip((self, self.indexer), (0, 2 * self.width), pools, strict=False):
            assert pooling is not None
            weights = pooling.position_bias, pooling.kv_norm.weight, pooling.kv_norm.eps, angles
            self.compress(raw.positions, slots, pool, raw_cache, *layout, first_column, *weights, pool.dtype == FP8)


class _GroupedLinear(nn.Module):
    """A linear layer with a weight of its own for each group of heads.

    A rank that has only some of a group's heads computes their term of the group's sum.
    """

    def __init__(self, kernels: Kernels, inputs: Share, groups: Share, group_outputs: int) -> None:
        super().__init__()
        group_inputs = inputs.whole // groups.whole
        self.rows = groups.times(group_outputs)
        self.columns = Share(inputs.start % group_inputs, inputs.size // groups.size, group_inputs)
        self.weight = parameter(kernels, self.rows.size, self.columns.size)
        self.multiply = kernels.bind(head_linear)
        self.groups = groups.size

    def slots(self, name: str) -> Iterator[Slot]:
        stored_shape = self.rows.whole, self.columns.whole
        yield Slot(f"{name}.weight", self.weight, stored_shape, region=(self.rows.stored, self.columns.stored))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.unflatten(0, (self.groups, -1))
        return self.multiply(x.unflatten(1, (self.groups, -1)), weight).flatten(1)


class CompressedAttention(CachedLayer):
    """DeepSeek V4's attention, with the sizes of the config.

    `ratio` is the number of tokens in an entry; without it the layer has only its sliding window. With `selects` it has
    an indexer. Ranks split the heads. Each rank caches all rows and entries, and runs the whole indexer.
    """

    def __init__(
        self, config: Any, kernels: Kernels, rotary: Rotary, *, ratio: int | None = None, selects: bool = False
    ) -> None:
        super().__init__()
        check_fp8(kernels, config.head_dim)
        fp8 = kernels.fp8_cache
        hidden_size = config.hidden_size
        head_dim = config.head_dim
        indexing = Indexing(config.index_n_heads, config.index_head_dim, config.index_topk) if selects else None
        self.rotary = rotary.of(config, head_dim)
        _check_sizes(config, self.rotary.dim, ratio, indexing)

        self.ranks = kernels.ranks.attention
        self.heads = Share.of(self.ranks, config.num_attention_heads, "attention heads")
        output_groups = Share.of(self.ranks, config.o_groups, "groups of heads (o_groups)", replicates=True)
        self.group = RecentRows(head_dim, config.sliding_window, self.heads.size, fp8)
        self.compressor = (
            Compressor(config, kernels, Entries(head_dim, ratio, self.heads.size, indexing, fp8)) if ratio else None
        )

        # All projections of the input are fused into one product, and so are all projections of the query latent.
        from_input = {"q_a_proj": config.q_lora_rank, "kv_proj": head_dim}
        from_q_latent: dict[str, int | Share] = {"q_b_proj": self.heads.times(head_dim)}
        if self.compressor:
            from_input |= self.compressor.projections
        if indexing:
            from_input["compressor.indexer.scorer.weights_proj"] = indexing.heads
            from_q_latent["compressor.indexer.q_b_proj"] = indexing.heads * indexing.dim
        self.in_proj = Linear(kernels, hidden_size, from_input)
        self.q_proj = Linear(kernels, config.q_lora_rank, from_q_latent)
        self.q_a_norm = RMSNorm(kernels, config.q_lora_rank, config.rms_norm_eps)
        self.kv_norm = RMSNorm(kernels, head_dim, config.rms_norm_eps)
        self.sinks = parameter(kernels, self.heads.size, dtype=torch.float32)
        self.o_a_proj = _GroupedLinear(kernels, self.heads.times(head_dim), output_groups, config.o_lora_rank)
        self.o_b_proj = Linear(kernels, output_groups.times(config.o_lora_rank), hidden_size)

        needs_fp8 = ("fp8",) if fp8 else ()
        self.store = kernels.bind(store_shared_rows, needs=needs_fp8)
        self.rotate = kernels.bind(turn_heads)
        self.rotate_back = kernels.bind(turn_heads_back)
        self.merge = kernels.bind(merge_attention)
        self.attend = kernels.bind(latent_attention, needs=("window", "ratio", "selected", "sinks", *needs_fp8))

    def slots(self, name: str) -> Iterator[Slot]:
        yield Slot(f"{name}.sinks", self.sinks, (self.heads.whole,), region=(self.heads.stored,))

    def forward(self, x: Tensor, context: Context, cache: Any) -> Tensor:
        """Cache the step's rows and entries, and attend. x and the result are [tokens, hidden]."""
        caches: Any = cache if self.compressor else (cache, (None,), ())
        (window_pool,), (raw_pool,), entry_pools = caches
        page_size, head_dim = window_pool.shape[1:]
        fp8 = self.group.fp8
        q_width = self.heads.size * head_dim

        # Cache the step's rows, and make the queries.
        projected = self.in_proj(x)
        norms = self.q_a_norm.weight, self.kv_norm.weight, self.kv_norm.eps
        raw_slots = context.others[0].slots if self.compressor else None
        q_latent = self.store(projected, *norms, context.cos_sin, context.slots, window_pool, raw_slots, raw_pool, fp8)
        queries = self.q_proj(q_latent)  # the attention heads', and then the indexer's
        q = self.rotate(queries[:, :q_width].unflatten(1, (-1, head_dim)), context.cos_sin, self.kv_norm.eps)

        # Attend to the window.
        layout = context.page_ids, context.rows, context.query_starts, context.seq_lens, context.uniform
        sizes = head_dim**-0.5, head_dim, page_size
        out, lse = self.attend(q, window_pool, *layout, *sizes, self.group.window, 1, None, None, self.sinks, fp8)

        # Attend to the compressed entries, and merge the two results by their log-sum-exp.
        if (compressor := self.compressor) is not None:
            raw, entries = context.others
            group = compressor.entries.group
            compressor.add_entries(raw, raw_pool, entries.slots, entry_pools, self.angles)
            selected = None
            if compressor.selector is not None:
                index_q = queries[:, q_width:].unflatten(1, (group.indexing.heads, -1))
                head_weights = projected[:, -group.indexing.heads :]
                index_q = self.rotate(index_q, context.cos_sin, None)
                selected = compressor.selector(index_q, head_weights, entry_pools[1], entries, page_size)
            layout = entries.page_ids, entries.rows, entries.query_starts, entries.seq_lens, entries.uniform
            on_entries = self.attend(q, entry_pools[0], *layout, *sizes, 0, group.ratio, selected, None, None, fp8)
            out, _ = self.merge(out, lse, *on_entries)

        self.rotate_back(out, context.cos_sin)  # the values were rotated too, since they are the keys
        return self.ranks.all_reduce(self.o_b_proj(self.o_a_proj(out.flatten(1))))


def _check_sizes(config: Any, rotary_dim: int, ratio: int | None, indexing: Indexing | None) -> None:
    """Refuse a config whose sizes compressed attention cannot have."""
    sizes = {name: getattr(config, name) for name in ("sliding_window", "q_lora_rank", "o_groups", "o_lora_rank")}
    head_dims = [config.head_dim]
    if ratio is not None:
        sizes["compress_rates"] = ratio
    if indexing:
        sizes["index_n_heads"] = indexing.heads
        head_dims.append(indexing.dim)

    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise InputError(f"{name} must be at least 1, got {size!r}")
    for head_dim in head_dims:
        if head_dim % 2 or rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
            raise InputError(f"compressed attention cannot rotate {rotary_dim} dimensions of a head of {head_dim}")
    if config.num_attention_heads * config.head_dim % config.o_groups:
        raise InputError(f"o_groups={config.o_groups} does not divide the heads")
    if switch_length(config):
        raise InputError("compressed attention does not work with LongRoPE")
