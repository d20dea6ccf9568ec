"""The interface of a drafter: the part of speculative decoding that proposes tokens.

A *run* is the tokens that one verify pass gives a request: its accepted draft tokens, then the target's own. A
*confidence class* is a small integer by which a drafter says how likely its next draft token is to be accepted.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tritium.batch.limits import DraftShape, Limits
from tritium.batch.tables import Step, Tables
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.model import LayerStack


class Proposal(NamedTuple):
    """The drafts of a pass. Node 0 is the root: the request's newest token. A parent comes before its children."""

    ids: Tensor  # [requests, nodes]
    parents: Tensor | None  # [requests, nodes], with -1 for the root; None if the nodes are a chain


class Accepted(NamedTuple):
    """The outcome of verifying each request's draft. Both tensors are [requests, depth + 1]."""

    runs: Tensor  # the sampled tokens: the accepted draft tokens, then the target's own, then NOT_REACHED
    path: Tensor  # the node at which each was sampled, as an index among the pass's tokens


class Drafter(ABC):
    """Proposes draft tokens, and keeps its own state in step with the target.

    Its methods run inside graphs, so they must not read a tensor on the host. Their argument `root` is the decode step
    of the requests' newest tokens.
    """

    # The acceptance rate that `DraftLengthPolicy` first assumes for each confidence class.
    priors: Sequence[float] = (0.8,)

    def __init__(self, kernels: Kernels, limits: Limits, tables: Tables) -> None:
        self.tables = tables
        # For each entry of the last pass, the confidence class of its next draft token.
        self.confidence = torch.zeros(limits.rows, dtype=torch.int32, device=kernels.device)

    def watch(self, target: LayerStack) -> LayerStack:
        """Return the target, or a wrapper of it that saves the hidden states which the drafter needs."""
        return target

    @abstractmethod
    def propose(self, root: Step, draft: DraftShape) -> Proposal:
        """Return a draft of the given shape for each request."""

    @abstractmethod
    def follow(self, step: Step) -> None:
        """Catch up with a pass without drafts, after it has sampled."""

    @abstractmethod
    def extend(self, root: Step, runs: Tensor, path: Tensor) -> None:
        """Catch up with a verify pass. `runs` and `path` [requests, depth + 1] are what the op `accept` recorded."""
