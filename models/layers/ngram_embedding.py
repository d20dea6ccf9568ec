"""LongCat's n-gram embeddings: extra embedding tables, indexed by hashes of a token and the tokens before it."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritium import values
from tritium.batch.tables import Step
from tritium.errors import InputError
from tritium.kernels.distributed.shards import gather_shard
from tritium.kernels.layers.ngram_embedding import hash_ngrams
from tritium.kernels.linear.op import linear
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.step.gather import gather_rows
from tritium.models.weights.shard import Share
from tritium.models.weights.slots import Slot


class Ngrams(NamedTuple):
    """The sizes of the n-gram tables, in the order of the last arguments of `hash_ngrams`."""

    vocab: int
    size: int  # the rows of a table, before each gets its own odd increment
    order: int  # the longest n-gram
    splits: int  # the tables for each length of n-gram
    end: int  # the end-of-sequence token, after which n-grams restart

    @staticmethod
    def of(config: Any) -> "Ngrams | None":
        """Read and check the sizes in a config. Return None if the model has no n-gram tables."""
        ratio = getattr(config, "ngram_vocab_size_ratio", None)
        if ratio is None:
            return None
        if type(ratio) not in (int, float) or not 1 <= ratio * config.vocab_size < 2**31:
            raise InputError(
                f"ngram_vocab_size_ratio must be a positive number that gives under 2**31 rows, got {ratio!r}"
            )
        order = values.integer("emb_neighbor_num", getattr(config, "emb_neighbor_num", None), 2)
        splits = values.integer("emb_split_num", getattr(config, "emb_split_num", None), 1)
        if (order - 1) * splits > config.hidden_size:
            raise InputError("emb_neighbor_num and emb_split_num give more n-gram tables than the hidden size")
        eos_ids = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        if len(eos_ids) != 1 or eos_ids[0] is None:
            raise InputError(f"n-grams restart after one eos_token_id, and the config has {config.eos_token_id}")
        ngrams = Ngrams(config.vocab_size, int(ratio * config.vocab_size), order, splits, eos_ids[0])
        if sum(ngrams.sizes) >= 2**31:
            raise InputError(f"the n-gram tables have {sum(ngrams.sizes):,} rows, which is past the limit of 2**31")
        return ngrams

    @property
    def sizes(self) -> list[int]:
        """The number of rows in each table."""
        return [self.size + 2 * table + 1 for table in range((self.order - 1) * self.splits)]


class NgramEmbedding(nn.Module):
    """Averages a token's embedding with one row of each table `embedders.N`, projected by `post_projs.N`.

    The tables are stacked into one, whose rows the ranks split. The projections are fused into one product.
    """

    def __init__(self, kernels: Kernels, ngrams: Ngrams, hidden: int) -> None:
        super().__init__()
        self.ngrams = ngrams
        self.num_tables = len(ngrams.sizes)
        self.group = kernels.ranks.attention
        self.rows = Share.padded(self.group, sum(ngrams.sizes))
        table_width = hidden // self.num_tables

        # A later pipeline stage does not use the tables, and may have no room to allocate them even once.
        device = "meta" if kernels.ranks.pipeline.rank else kernels.device
        empty = partial(torch.empty, dtype=kernels.dtype, device=device)
        self.tables = nn.Parameter(empty(self.rows.size, table_width), requires_grad=False)
        self.projections = nn.Parameter(empty(hidden, self.num_tables * table_width), requires_grad=False)
        self.hash = kernels.bind(hash_ngrams)
        self.multiply = kernels.bind(linear)
        self.gather = kernels.bind(gather_rows if self.group.size == 1 else gather_shard)

    @staticmethod
    def of(config: Any, kernels: Kernels) -> "NgramEmbedding | None":
        """Build the module, or return None if the config has no `ngram_vocab_size_ratio`."""
        ngrams = Ngrams.of(config)
        return NgramEmbedding(kernels, ngrams, config.hidden_size) if ngrams else None

    def slots(self, name: str) -> Iterator[Slot]:
        """Yield the loader's rules (each a `Slot`) for the projections and for this rank's rows of each table."""
        projections = self.projections.chunk(self.num_tables, 1)
        table_start = -self.rows.start  # counted from this rank's first row
        for i, (num_rows, projection) in enumerate(zip(self.ngrams.sizes, projections, strict=True)):
            start = min(max(table_start, 0), self.rows.size)
            stop = min(max(table_start + num_rows, 0), self.rows.size)
            stored_shape = num_rows, projection.shape[1]
            region = (slice(start - table_start, stop - table_start),)
            yield Slot(f"{name}.embedders.{i}.weight", self.tables[start:stop], stored_shape, region=region)
            yield Slot(f"{name}.post_projs.{i}.weight", projection, projection.shape)
            table_start += num_rows

    def forward(self, step: Step, words: Tensor) -> Tensor:
        """Mix n-grams into the token embeddings words [tokens, hidden]. Rows from `input_embeds` stay as they are."""
        layout = step.tokens, step.rows, step.query_starts, step.seq_lens, step.nodes, step.tree
        row_ids = self.hash(step.input_ids, *layout, *self.ngrams).flatten()
        if self.group.size == 1:
            rows = self.gather(self.tables, row_ids, None)
        else:
            rows = self.group.all_reduce(self.gather(self.tables, row_ids, None, self.rows.start))
        projected = self.multiply(rows.view(len(words), -1), self.projections, None)
        mean = projected.add_(words).div_(1 + self.num_tables)
        return torch.where(step.input_ids[:, None] < 0, words, mean)
