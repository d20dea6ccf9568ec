"""N-gram embeddings for transformers' LongCat, which has none: the definition, token by token, in Python's integers."""

from typing import Any

import torch
from torch import Tensor, nn

from tritium.models.layers.ngram_embedding import Ngrams


class PlainNgrams(nn.Module):
    """It keeps no state, so it must be given whole sequences."""

    def __init__(self, ngrams: Ngrams, hidden: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.ngrams, width = ngrams, hidden // len(ngrams.sizes)
        self.embedders = nn.ModuleList(nn.Embedding(size, width, dtype=dtype) for size in ngrams.sizes)
        self.post_projs = nn.ModuleList(nn.Linear(width, hidden, bias=False, dtype=dtype) for _ in ngrams.sizes)

    def forward(self, ids: Tensor, words: Tensor) -> Tensor:
        for table, size in enumerate(self.ngrams.sizes):
            length = 2 + table // self.ngrams.splits
            rows = [[self._number(own[: i + 1][-length:]) % size for i in range(len(own))] for own in ids.tolist()]
            words = words + self.post_projs[table](self.embedders[table](ids.new_tensor(rows)))
        return words / (1 + len(self.embedders))

    def _number(self, ngram: list[int]) -> int:
        number = 0
        for token in ngram[:-1]:
            number = 0 if token == self.ngrams.end else number * self.ngrams.vocab + token
        return number * self.ngrams.vocab + ngram[-1]


def add_ngrams(network: Any) -> PlainNgrams | None:
    """Give transformers' model the tables that its config names, if any. They are still to be filled."""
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
