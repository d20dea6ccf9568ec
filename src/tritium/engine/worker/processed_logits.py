"""The logits that a step's tokens were sampled from, for logprobs that follow the request's sampling parameters."""

import torch
from torch import Tensor

from tritium.batch.tables import Tables
from tritium.kernels.sampling.op import (
    FREQUENCY,
    GENERATED,
    LOGIT_LIMIT,
    MIN_NEW_TOKENS,
    PRESENCE,
    REPETITION,
    STOPS,
    TEMPERATURE,
)


def processed_logits(logits: Tensor, sampled: Tensor, rows: Tensor, tables: Tables, is_adjusted: bool) -> Tensor:
    """Return float32 logits after bias, penalties and temperature, but before top-k, top-p and min-p.

    logits [requests, positions, vocab] gave the tokens sampled [requests, positions], which are negative past the end
    of a run of drafts. rows [requests] are the table rows. Only `is_adjusted` requests have a bias and a history
    of their tokens.
    """
    logits = logits.float()
    settings = tables.floats[rows, :, None, None]
    if is_adjusted:
        history = _history_before(sampled, tables.history[rows])
        counts = history // GENERATED
        logits = logits + tables.bias[rows, None]

        repetition_penalty = settings[:, REPETITION]
        penalised = torch.where(logits > 0, logits / repetition_penalty, logits * repetition_penalty)
        has_occurred = (history & ~STOPS) != 0
        logits = torch.where(has_occurred, penalised, logits)
        logits = logits - settings[:, FREQUENCY] * counts - settings[:, PRESENCE] * (counts > 0)

        is_too_early = counts.sum(-1, keepdim=True) < tables.ints[rows, MIN_NEW_TOKENS, None, None]
        is_stop_token = (history & STOPS) != 0
        logits = logits.masked_fill(is_too_early & is_stop_token, -torch.inf)

    temperature = settings[:, TEMPERATURE]
    return (logits / torch.where(temperature > 0, temperature, 1)).clamp(max=LOGIT_LIMIT)


def _history_before(sampled: Tensor, history: Tensor) -> Tensor:
    """Return the history [requests, positions, vocab] before each sample, given the final one [requests, vocab]."""
    added = history.new_zeros(*sampled.shape, history.shape[1])
    token_ids = sampled.clamp(min=0).long()
    increments = torch.where(sampled >= 0, GENERATED, 0).to(added.dtype)
    added.scatter_(2, token_ids[:, :, None], increments[:, :, None])
    added_from_here = added.flip(1).cumsum(1, dtype=added.dtype).flip(1)
    return history[:, None] - added_from_here
