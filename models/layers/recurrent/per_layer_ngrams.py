"""Qwen4's per-layer embedding (PLE): rows of a table of hashed n-grams, gated into every residual stream.

A `Share` is one rank's slice of an axis. A `Slot` is the loader's rule for filling a parameter from a checkpoint.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, count, islice
from math import isqrt
from typing import Any

import torch
from torch import Tensor, nn

from tritium import values
from tritium.errors import InputError
from tritium.kernels.distributed.shards import gather_shard
from tritium.kernels.layers.ngram_heads import hash_ngram_heads
from tritium.kernels.recurrent.convolution import causal_convolution
from tritium.kernels.recurrent.states import StateLayout
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.step.gather import gather_rows
from tritium.models.layers.attention.compressed import RecentRows
from tritium.models.layers.caches import CachedLayer, Context, Pool, Pools
from tritium.models.layers.gated_residual import StreamNorm
from tritium.models.layers.linear import Linear
from tritium.models.layers.recurrent.short_convolution import ConvolutionStates
from tritium.models.weights.shard import Share
from tritium.models.weights.slots import Slot, frozen, parameter

_MAX_VOCAB = 1 << 24  # ids are cached as float32
_LEAST_SCORE = 1e-6


@dataclass(frozen=True)
class RecentIds(RecentRows):
    """A sliding-window cache of token ids."""

    def pools(self, page_size: int, dtype: torch.dtype) -> tuple[Pool, ...]:
        return super().pools(page_size, torch.float32)


class HashedNgrams(CachedLayer):
    """One table in which each head has a prime number of rows. It gives a token's rows of all heads, side by side.

    Ranks split the rows. A checkpoint has them cut into `split_ngram_parts` tensors.
    """

    def __init__(self, config: Any, kernels: Kernels, layer_index: int) -> None:
        super().__init__()
        order = values.integer("ngram_size", config.ngram_size, 2)
        num_heads = (order - 1) * config.heads_per_ngram
        first_head = config.ple_layer_ids.index(layer_index + 1) * num_heads
        base = values.integer("ngram_vocab_size_base", config.ngram_vocab_size_base, 1)
        row_multiple = values.integer(
            "make_ngram_vocab_size_divisible_by", config.make_ngram_vocab_size_divisible_by, 1
        )
        if base * num_heads >= 2**30 or config.vocab_size > _MAX_VOCAB:
            raise InputError("n-gram tables need under 2**30 rows, and a vocabulary of at most 2**24 tokens")
        self.head_sizes = list(islice(_primes_from(base), first_head, first_head + num_heads))
        self.head_offsets = [0, *accumulate(self.head_sizes[:-1])]
        self.num_parts = values.integer("split_ngram_parts", config.split_ngram_parts, 1)
        self.vocab_size = config.vocab_size
        self.end_id = config.eos_token_id[0] if isinstance(config.eos_token_id, list) else config.eos_token_id
        self.group = RecentIds(width=1, tokens=order)

        self.ranks = kernels.ranks.attention
        self.rows = Share.padded(self.ranks, cdiv(sum(self.head_sizes), row_multiple) * row_multiple)
        # Another pipeline stage may have no room to allocate the table even once.
        device = kernels.device if layer_index in kernels.ranks.layers(config.num_hidden_layers) else "meta"
        head_dim = config.ple_embed_dim // num_heads
        self.table = frozen(torch.empty(self.rows.size, head_dim, dtype=kernels.dtype, device=device))
        # These are no parameters, so that random weights leave them valid.
        self.multipliers = torch.ones(order, dtype=torch.int64, device=device)
        self.sizes = torch.tensor(self.head_sizes, device=device)
        self.offsets = torch.tensor(self.head_offsets, device=device)
        self.hash = kernels.bind(hash_ngram_heads)
        self.gather = kernels.bind(gather_rows if self.ranks.size == 1 else gather_shard)

    def slots(self, name: str) -> Iterator[Slot]:
        """Yield the slots of this rank's rows of each part of the table, and those of the hash's constants."""
        part_len = cdiv(self.rows.whole, self.num_parts)
        for part, part_start in enumerate(range(0, self.rows.whole, part_len)):
            num_rows = min(part_len, self.rows.whole - part_start)
            first_row = part_start - self.rows.start  # counted from this rank's first
            start = min(max(first_row, 0), self.rows.size)
            stop = min(max(first_row + num_rows, 0), self.rows.size)
            region = (slice(start - first_row, stop - first_row),)
            shape = num_rows, self.table.shape[1]
            yield Slot(f"{name}.ngram_embedding.shard_{part}.weight", self.table[start:stop], shape, region=region)

        yield Slot(f"{name}.layer_multipliers", self.multipliers, self.multipliers.shape, self._checked_multipliers)
        for leaf, target, expected in (
            ("ngram_heads_vocab_sizes", self.sizes, self.head_sizes),
            ("ngram_heads_offsets", self.offsets, self.head_offsets),
        ):
            yield Slot(f"{name}.{leaf}", target, target.shape, partial(_checked_equal, f"{name}.{leaf}", expected))

    def forward(self, ids: Tensor, context: Context, cache: Pools) -> Tensor:
        """Return the embeddings [tokens, ple_embed_dim] of the n-grams that end in ids [tokens]."""
        constants = self.multipliers, self.sizes, self.offsets, self.end_id
        paging = context.page_ids, context.rows, context.query_starts, context.seq_lens, context.uniform
        row_ids = self.hash(ids, *constants, context.slots, *cache, *paging).flatten()
        if self.ranks.size == 1:
            return self.gather(self.table, row_ids, None).view(ids.shape[0], -1)
        return self.ranks.all_reduce(self.gather(self.table, row_ids, None, self.rows.start).view(ids.shape[0], -1))

    def _checked_multipliers(self, stored: Tensor) -> Tensor:
        if stored.dtype != torch.int64 or int(stored.min()) < 0 or int(stored.max()) * (self.vocab_size - 1) >= 2**63:
            raise InputError("layer_multipliers must be int64, and their products with token ids from 0 to 2**63")
        return stored


class DilatedConvolution(CachedLayer):
    """A depthwise causal convolution whose taps are `dilation` tokens apart, with a SiLU. Every rank has all of it.

    It runs as an ordinary convolution with zeros between the taps.
    """

    def __init__(self, kernels: Kernels, channels: int, taps: int, dilation: int) -> None:
        super().__init__()
        self.taps = taps
        self.dilation = dilation
        self.page_size = kernels.page_size
        self.group = ConvolutionStates(channels, (taps - 1) * dilation + 1)
        self.weight = parameter(kernels, self.group.conv_size, channels)
        self.run = kernels.bind(causal_convolution)

    def slots(self, name: str) -> Iterator[Slot]:
        yield Slot(f"{name}.weight", self.weight, (self.group.channels, 1, self.taps), self._with_gaps)

    def convolve(self, x: Tensor, context: Context, cache: Any) -> Tensor:
        """Convolve x [tokens, channels]. While drafts are verified, leave a commit that writes the state later."""
        tails, *commit_lists = cache
        paging = context.page_ids, context.rows, context.query_starts, context.seq_lens, context.uniform
        layout = StateLayout(*paging, self.page_size, writes=not commit_lists, tree=context.tree)
        for commits in commit_lists:
            commits.append(partial(self._commit, x, tails, layout))
        return self.run(x, self.weight, None, tails, *layout)

    def _commit(self, x: Tensor, tails: Tensor, layout: StateLayout, path: Tensor) -> None:
        self.run(x, self.weight, None, tails, *layout._replace(writes=True, tree=None, path=path))

    def _with_gaps(self, stored: Tensor) -> Tensor:
        weight = stored.new_zeros(self.weight.shape)
        weight[:: self.dilation] = stored[:, 0].t()
        return weight


class PerLayerNgrams(nn.Module):
    """The per-layer embedding of layer `layer_index`, with the sizes of the config. It has two caches.

    A token's n-gram embedding gives one value, and a key for each stream. The product of a stream with its key gates
    the value, and a dilated convolution of the result is added to it.
    """

    def __init__(self, config: Any, kernels: Kernels, layer_index: int) -> None:
        super().__init__()
        self.hidden_size = config.hidden_size
        width = config.hc_count * config.hidden_size
        taps = values.integer("ple_conv_kernel_size", config.ple_conv_kernel_size, 2)
        self.ple_embedding = HashedNgrams(config, kernels, layer_index)
        self.key_proj = Linear(kernels, config.ple_embed_dim, width)
        self.value_proj = Linear(kernels, config.ple_embed_dim, config.hidden_size)
        self.norm_key = StreamNorm(config, kernels)
        self.norm_query = StreamNorm(config, kernels)
        self.norm_conv = StreamNorm(config, kernels)
        self.conv1d = DilatedConvolution(kernels, width, taps, dilation=config.ngram_size)

    def forward(self, streams: Tensor, ids: Tensor, context: Context, caches: tuple[Any, ...]) -> Tensor:
        """Return what is added to streams [tokens, streams * hidden], for the token ids [tokens]."""
        history, tails = caches
        embeddings = self.ple_embedding(ids, context, history)
        keys = self.norm_key(self.key_proj(embeddings))
        value = self.value_proj(embeddings)
        products = (keys * self.norm_query(streams)).unflatten(1, (-1, self.hidden_size))
        scores = products.sum(2, keepdim=True) * self.hidden_size**-0.5
        gates = (scores.abs().clamp(min=_LEAST_SCORE).sqrt() * scores.sign()).sigmoid()
        gated = (gates * value[:, None]).flatten(1)
        return gated + self.conv1d.convolve(self.norm_conv(gated), context.others[0], tails)


def _primes_from(start: int) -> Iterator[int]:
    """Yield the primes from `start` on."""
    for number in count(max(start, 2)):
        if all(number % divisor for divisor in range(2, isqrt(number) + 1)):
            yield number


def _checked_equal(name: str, expected: list[int], stored: Tensor) -> Tensor:
    if stored.tolist() != expected:
        raise InputError(f"tensor {name} is not what the config's ngram_vocab_size_base and ple_layer_ids give")
    return stored
