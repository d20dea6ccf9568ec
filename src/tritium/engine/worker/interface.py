"""The core's interface to a worker: the `StepRunner` protocol, and the `Result` of a step.

An *entry* is one request's place in a step's plan, and a *row* its lasting place in the scheduler's tables. A *node* is
one token of a chain or tree of draft tokens. A draft's *root* is the request's newest token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from tritium.batch.cache.pages import PageAllocator
from tritium.batch.limits import Limits
from tritium.batch.request import Plan
from tritium.batch.tables import Shape
from tritium.compiler.streams import Event, Stream
from tritium.engine.worker.models import Models
from tritium.engine.worker.readout import Piece
from tritium.kernels.runtime.dispatch import Kernels
from tritium.messaging import Local
from tritium.models.model import Model

# How many steps may be in flight: one runs while the next is planned. Each has its own host buffers.
MAX_IN_FLIGHT = 2


class DraftTokens(NamedTuple):
    """The drafts of a pass, on the host. Node 0 is the root, and a parent comes before its children."""

    ids: np.ndarray  # [entries or more, nodes]
    parents: np.ndarray


@dataclass
class Result:
    """The outputs of one step. Only `plan` may be read before the event `landed` says that they are on the host."""

    plan: Local[Plan]
    shape: Shape  # the padded size at which the step ran
    started: Local[Event]
    landed: Local[Event] = field(init=False)
    sampled: Tensor = field(init=False)  # on the host: [entries], or with drafts [entries, depth + 1]
    pieces: list[Piece] = field(default_factory=list)  # logprobs, hidden states and the like
    confidence: Tensor | None = None  # on the host: [entries], what a drafter expects of its next draft tokens
    outputs: Local[Any] = None  # what the forward pass left on the device, between `launch` and `finish`
    # Set by `launch` if the plan has both drafts and grammar entries. It returns before the forward pass has ended.
    wait_for_drafts: Local[Callable[[], DraftTokens] | None] = None
    # [grammar entries, nodes, ceil(vocab / 32)]: a bit for each token that may follow a node. Without drafts, an entry
    # has one node. The core sets it between `launch` and `finish`.
    masks: Local[np.ndarray | None] = None


class StepRunner(Protocol):
    """Runs plans, on this process's device (`Runner`) or on other ranks (`RemoteRunner`)."""

    models: Models
    model: Model  # the target model
    limits: Limits
    kernels: Kernels
    stream: Stream

    def launch(self, plan: Plan, allocators: Sequence[PageAllocator]) -> Result:
        """Queue a step's forward pass. `finish` must follow, and at most `MAX_IN_FLIGHT` steps may be in flight."""

    def finish(self, result: Result) -> None:
        """Queue the step's sampling, under `result.masks` if it has any, and the copies back to the host."""
