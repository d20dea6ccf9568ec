"""Compares the keys that a sparse attention's indexer selects with those that the reference selected.

Two selections may differ without a fault, when keys have equal scores. So it is their scores that are compared.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.sparse.indexer import entry_places
from tritium.models.layers.attention.block_sparse import BlockSelector
from tritium.models.layers.attention.indexer import Selector

_UNUSED = 2**31 - 1  # sorts after every entry


def as_selection(recorded: Tensor, start: int, selector: Selector) -> Tensor:
    """Return the reference's selection for the tokens from position `start` on, in the form that `selector` gives.

    That form is [tokens, selector.count], ascending and padded with -1. Some releases of transformers pad with entries
    that the token cannot see yet.
    """
    if isinstance(selector, BlockSelector):  # the reference lists each block's tokens, and then a partial block's
        recorded = recorded[:, : selector.count * selector.ratio : selector.ratio] // selector.ratio
    seq_lens = torch.arange(start + 1, start + 1 + len(recorded))
    num_visible = seq_lens[:, None] // selector.ratio
    entries = recorded.where((recorded >= 0) & (recorded < num_visible), _UNUSED)
    entries = torch.nn.functional.pad(entries, (0, selector.count), value=_UNUSED)
    entries = entries.sort().values[:, : selector.count]
    return entries.where(entries < _UNUSED, -1).int()


def score_gaps(selector: Selector, args: Sequence[Any], selected: Tensor, expected: Tensor) -> Tensor:
    """Return [tokens]: how far the scores of two selections [tokens, count] differ, as a share of the largest score.

    `args` are the selector's arguments. Selections that differ though they have room for every entry get 1.
    """
    q, head_weights, pool, context, page_size = args
    gaps = torch.zeros(len(selected))
    differs = (selected != expected).any(1)
    for token in differs.nonzero()[:, 0].tolist():
        both = torch.stack([selected[token], expected[token]])
        if both.min() < 0:
            gaps[token] = 1
            continue
        request = int((context.query_starts[1:] <= token).sum())
        page_ids = context.page_ids[context.rows[request]]
        keys = pool[entry_places(page_ids, both, page_size, selector.ratio)]
        scores = (keys @ q[token].T).relu() @ head_weights[token]
        scores = scores.sort().values
        largest_gap = (scores[0] - scores[1]).abs().max()
        gaps[token] = float(largest_gap / scores.abs().max().clamp(min=1e-30))
    return gaps
