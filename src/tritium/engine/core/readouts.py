"""Hands a step's logprobs, hidden states and other extra outputs to the jobs that asked for them.

A *piece* holds one request's logprobs, hidden states or the like, for the positions of one step. An *entry* is one
request's place in a step's plan, and a *row* its lasting place in the scheduler's tables.
"""

from collections.abc import Mapping

import numpy as np

from tritium.batch.request import Request
from tritium.engine.core.job import Job
from tritium.engine.worker.interface import Result
from tritium.kernels.sampling.op import NO_TOKEN


def deliver_pieces(result: Result, sampled: np.ndarray, jobs: Mapping[Request, Job]) -> None:
    """Add each piece of a finished step to its job. `sampled` is `result.sampled` as an array."""
    plan = result.plan
    for piece in result.pieces:
        request = piece.span.request
        entry = piece.span.entry
        if request.row != plan.rows[entry]:  # the request has ended since the step was launched
            continue
        if sampled.ndim == 2:  # a row may get several tokens; its unused columns are negative
            num_tokens = int((sampled[entry] >= 0).sum())
            jobs[request].pieces.append(piece.kept(num_tokens))
        elif not (plan.logit_lens[entry] and sampled[entry] == NO_TOKEN):
            jobs[request].pieces.append(piece.kept())
