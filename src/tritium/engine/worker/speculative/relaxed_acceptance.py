"""Relaxed (lossy) acceptance, for `speculative_accept_threshold_single` and `speculative_accept_threshold_acc`.

The logits of the draft tokens are raised before the target samples, so accepting itself works as it does without.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tritium.engine.worker.speculative.drafter import Proposal
from tritium.kernels.sampling.op import TEMPERATURE

# The most by which the log-odds of a draft token grow, so that a logit bias of -100 still bans it.
_MAX_BOOST = 24.0


class Thresholds(NamedTuple):
    """The two thresholds of relaxed acceptance. With both at 1, acceptance is exact."""

    single: float  # a draft token that is at least this probable is accepted
    accumulated: float  # the probability of accepting one of a node's children is divided by this


def boost_draft_logits(
    logits: Tensor, proposal: Proposal, nodes: Tensor, settings: Tensor, thresholds: Thresholds
) -> Tensor:
    """Return the logits with those of the current nodes' children raised as the thresholds ask.

    logits [requests, vocab]: the target's, at each request's current node.
    nodes [requests]: the number of that node in the request's draft.
    settings [requests, SETTINGS_WIDTH]: the requests' rows of the sampler's float table.
    """
    parents = proposal.parents
    if parents is None:
        parents = torch.arange(-1, proposal.ids.shape[1] - 1, device=logits.device)
    is_child = (parents == nodes[:, None]) & (proposal.ids >= 0)  # a grammar may have taken a node out
    ids = proposal.ids.long().clamp(0, logits.shape[1] - 1)

    temperature = settings[:, TEMPERATURE, None]
    scaled = logits.float() / temperature.where(temperature > 0, 1)
    logprobs = scaled.gather(1, ids) - scaled.logsumexp(1, keepdim=True)
    probabilities = logprobs.exp().where(is_child, 0)

    # Adding the same to all children's logits adds that to the log-odds that one of them is sampled.
    total = probabilities.sum(1, keepdim=True)
    relaxed_total = (total / thresholds.accumulated).clamp(max=1)
    shared_boost = (relaxed_total.logit() - total.logit()).nan_to_num(0).clamp(0, _MAX_BOOST)
    accumulated_boosts = torch.where(is_child, shared_boost, 0)

    is_sure = probabilities >= thresholds.single
    sure_boosts = torch.where(is_sure, _MAX_BOOST, 0.0)
    boosts = torch.where(is_sure.any(1, keepdim=True), sure_boosts, accumulated_boosts)
    # A greedy request has a temperature of 0, and so stays as it is.
    return logits.scatter_add(1, ids, (boosts * temperature).to(logits.dtype))
