"""A reference for LongCat's n-gram embeddings, which transformers lacks. It goes token by token, in plain Python."""

from typing import Any

import torch
from torch import Tensor, nn

from tritium.models.layers.ngram_embedding import Ngrams


class PlainNgrams(nn.Module):
    """The n-gram embeddings by their definition. The module keeps no state, so it must be given whole sequences."""

    def __init__(self, ngrams: Ngrams, hidden: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.ngrams, width = ngrams, hidden // len(ngrams.sizes)
        self.embedders = nn.ModuleList(nn.Embedding(size, width, dtype=dtype) for size in ngrams.sizes)
        self.post_projs = nn.ModuleList(nn.Linear(width, hidden, bias=False, dtype=dtype) for _ in ngrams.sizes)

    def forward(self, ids: Tensor, words: Tensor) -> Tensor:
        """Mix the n-grams of ids [batch, tokens] into the token embeddings words [batch, tokens, hidden]."""
        for table, size in enumerate(self.ngrams.sizes):
            length = 2 + table // self.ngrams.splits
            rows = [[self._number(own[: i + 1][-length:]) % size for i in range(len(own))] for own in ids.tolist()]
            words = words + self.post_projs[table](self.embedders[table](ids.new_tensor(rows)))
        return words / (1 + len(self.embedders))

    def _number(self, ngram: list[int]) -> int:
        """Read an n-gram as a number in base `vocab`, leaving out everything up to an earlier end-of-sequence token."""
        number = 0
        for token in ngram[:-1]:
            number = 0 if token == self.ngrams.end else number * self.ngrams.vocab + token
        return number * self.ngrams.vocab + ngram[-1]


def add_ngrams(network: Any) -> PlainNgrams | None:
    """Add the n-gram tables that its config names, if any, to transformers' model. The caller fills them."""
    model, config = network.base_model, network.config
    if config.model_type != "longcat_flash" or not (ngrams := Ngrams.of(config)):
        return None

    def embed(model: Any, args: tuple[Any, ...], given: dict[str, Any]) -> Any:
        if (ids := given.get("input_ids")) is not None:
            given |= {"input_ids": None, "inputs_embeds": model.ngram_embeddings(ids, model.embed_tokens(ids))}
        return args, given

    model.register_forward_pre_hook(embed, with_kwargs=True)
    model.ngram_embeddings = PlainNgrams(ngrams, config.hidden_size, network.dtype)
    return model.ngram_embeddings
