"""An indexer's selection against the reference's. Which of two keys with equal scores is selected is no fault."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.sparse.indexer import entry_places
from tritium.models.layers.indexer import Selector


def as_selection(recorded: Tensor, start: int, selector: Selector) -> Tensor:
    """The reference's for the tokens from `start` on, in our form. Some releases pad it with entries not yet seen."""
    seen, last = torch.arange(start + 1, start + 1 + len(recorded))[:, None] // selector.ratio, 2**31 - 1
    kept = recorded.where((recorded >= 0) & (recorded < seen), last)
    kept = torch.nn.functional.pad(kept, (0, selector.count), value=last).sort().values[:, : selector.count]
    return kept.where(kept < last, -1).int()


def shortfalls(selector: Selector, args: Sequence[Any], own: Tensor, theirs: Tensor) -> Tensor:
    """For each token, by how much the reference's entries score below ours, as a share of the largest score."""
    (q, weights, pool, context, page_size), found = args, torch.zeros(len(own))
    for token in (own != theirs).any(1).nonzero()[:, 0].tolist():
        both, found[token] = torch.stack([own[token], theirs[token]]), 1
        if both.min() >= 0:
            pages = context.page_ids[context.rows[int((context.query_starts[1:] <= token).sum())]]
            keys = pool[entry_places(pages, both, page_size, selector.ratio)]
            scores = ((keys @ q[token].T).relu() @ weights[token]).sort().values
            found[token] = float((scores[0] - scores[1]).abs().max() / scores.abs().max().clamp(min=1e-30))
    return found
