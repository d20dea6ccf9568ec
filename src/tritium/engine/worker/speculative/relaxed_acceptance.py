"""Lossy acceptance. The guesses' logits are raised before the target samples, so the walk itself stays the same."""

import torch
from torch import Tensor

from tritium.kernels.sampling.op import TEMPERATURE

# The most that the logarithm of a guess's odds grows, so that a logit bias of -100 still bans it.
_MOST_BOOST = 24.0


def favoured(
    logits: Tensor, ids: Tensor, is_child: Tensor, floats: Tensor, single: float, accumulated: float
) -> Tensor:
    """logits [requests, vocab], changed so that the children among ids [requests, nodes] together have their
    probability over `accumulated`, and one that has `single` or more has all. floats are the requests' settings.
    """
    temperature, ids = floats[:, TEMPERATURE, None], ids.long().clamp(0, logits.shape[1] - 1)
    scaled = logits.float() / temperature.where(temperature > 0, 1)
    chances = (scaled.gather(1, ids) - scaled.logsumexp(1, keepdim=True)).exp().where(is_child, 0)
    total, is_sure = chances.sum(1, keepdim=True), chances >= single
    boost = ((total / accumulated).clamp(max=1).logit() - total.logit()).nan_to_num(0).clamp(0, _MOST_BOOST)
    boost = torch.where(is_sure.any(1, keepdim=True), is_sure * _MOST_BOOST, is_child * boost)
    return logits.scatter_add(1, ids, (boost * temperature).to(logits.dtype))
