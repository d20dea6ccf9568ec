"""N-gram embeddings of LongCat's kind: more tables, indexed by hashes of a token and its predecessors."""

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
    """The last arguments of `hash_ngrams`."""

    vocab: int
    size: int
    order: int
    splits: int
    end: int

    @staticmethod
    def of(config: Any) -> "Ngrams | None":
        """None if the model has no such tables."""
        if (ratio := getattr(config, "ngram_vocab_size_ratio", None)) is None:
            return None
        if type(ratio) not in (int, float) or not 1 <= ratio * config.vocab_size < 2**31:
            raise InputError(
                f"ngram_vocab_size_ratio must be a positive number that gives under 2**31 rows, got {ratio!r}"
            )
        order = values.integer("emb_neighbor_num", getattr(config, "emb_neighbor_num", None), 2)
        splits = values.integer("emb_split_num", getattr(config, "emb_split_num", None), 1)
        if (order - 1) * splits > config.hidden_size:
            raise InputError("emb_neighbor_num and emb_split_num give more n-gram tables than the hidden size")
        ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        if len(ends) != 1 or ends[0] is None:
            raise InputError(f"n-grams restart after one eos_token_id, and the config has {config.eos_token_id}")
        ngrams = Ngrams(config.vocab_size, int(ratio * config.vocab_size), order, splits, ends[0])
        if sum(ngrams.sizes) >= 2**31:
            raise InputError(f"the n-gram tables have {sum(ngrams.sizes):,} rows, which is past the limit of 2**31")
        return ngrams

    @property
    def sizes(self) -> list[int]:
        return [self.size + 2 * table + 1 for table in range((self.order - 1) * self.splits)]


class NgramEmbedding(nn.Module):
    """The mean of a word's embedding and a projected row of each table, `embedders.N` by `post_projs.N`.

    The tables lie end to end, and ranks split those rows. The projections lie side by side, and are one product.
    """

    def __init__(self, kernels: Kernels, ngrams: Ngrams, hidden: int) -> None:
        super().__init__()
        self.ngrams, self.count, self.group = ngrams, len(ngrams.sizes), kernels.ranks.attention
        self.rows, width = Share.padded(self.group, sum(ngrams.sizes)), hidden // self.count
        # A later stage of a pipeline may have no room to make them even once.
        empty = partial(
            torch.empty, dtype=kernels.dtype, device="meta" if kernels.ranks.pipeline.rank else kernels.device
        )
        self.tables = nn.Parameter(empty(self.rows.size, width), requires_grad=False)
        self.projections = nn.Parameter(empty(hidden, self.count * width), requires_grad=False)
        self.hash, self.multiply = kernels.bind(hash_ngrams), kernels.bind(linear)
        self.gather = kernels.bind(gather_rows if self.group.size == 1 else gather_shard)

    @staticmethod
    def of(config: Any, kernels: Kernels) -> "NgramEmbedding | None":
        """None if the config has no `ngram_vocab_size_ratio`."""
        return NgramEmbedding(kernels, ngrams, config.hidden_size) if (ngrams := Ngrams.of(config)) else None

    def slots(self, name: str) -> Iterator[Slot]:
        first, own = -self.rows.start, self.rows.size
        for i, (size, projection) in enumerate(
            zip(self.ngrams.sizes, self.projections.chunk(self.count, 1), strict=True)
        ):
            start, stop = (min(max(each, 0), own) for each in (first, first + size))
            region = (slice(start - first, stop - first),)
            yield Slot(
                f"{name}.embedders.{i}.weight", self.tables[start:stop], (size, projection.shape[1]), region=region
            )
            yield Slot(f"{name}.post_projs.{i}.weight", projection, projection.shape)
            first += size

    def forward(self, step: Step, words: Tensor) -> Tensor:
        """words [tokens, hidden]. A row that a request supplied stays as it is."""
        layout = step.tokens, step.rows, step.query_starts, step.seq_lens, step.nodes, step.tree
        index = self.hash(step.input_ids, *layout, *self.ngrams).flatten()
        if self.group.size == 1:
            rows = self.gather(self.tables, index, None)
        else:
            rows = self.group.all_reduce(self.gather(self.tables, index, None, self.rows.start))
        mixed = self.multiply(rows.view(len(words), -1), self.projections, None).add_(words).div_(1 + self.count)
        return torch.where(step.input_ids[:, None] < 0, words, mixed)
