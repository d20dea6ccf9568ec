"""The commands that the driver sends to ranks, and the answers that ranks send back.

To add a command, declare it here, list it in `AnyCommand` (and a new type of answer in `AnyAnswer`), and give it a case
in `Executor.execute`.
"""

from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from tritium.batch.cache.tiers.host import PageMoves
from tritium.batch.request import Plan
from tritium.engine.weight_update.commands import OrderedCommand, UpdateCommand
from tritium.engine.worker.interface import DraftTokens, Result
from tritium.engine.worker.kv_canary import CanaryCheck, CanaryFault
from tritium.engine.worker.profiler import ProfileSettings
from tritium.messaging import Codec

# The largest messages hold one tensor of a weight update, or the hidden states of a long prompt.
_MAX_MESSAGE_BYTES = 64 << 30

Answer = TypeVar("Answer")


class Command(Generic[Answer]):
    """Work for a rank, which replies with an `Answer`."""

    @property
    def is_ordered(self) -> bool:
        """Whether the command runs in order with the steps. It need not if it touches nothing that a step uses."""
        return True


class StepOutput(NamedTuple):
    """One pipeline stage's result of a step, and the time that it took."""

    result: Result
    milliseconds: float


@dataclass(frozen=True)
class RunStep(Command[StepOutput]):
    """Run a step. Only the first rank of each attention group answers.

    If the plan has grammar entries, the rank runs the forward pass and then awaits `SampleUnderMasks`.
    """

    plan: Plan


@dataclass(frozen=True)
class GetDraftTokens(Command[DraftTokens]):
    """Return the draft tokens of the step that awaits its masks."""


@dataclass(frozen=True)
class SampleUnderMasks(Command[None]):
    """Finish the step that awaits its masks. No rank answers; the answer to its `RunStep` follows."""

    masks: np.ndarray  # see `Result.masks`


@dataclass(frozen=True)
class RunEncoder(Command[str | None]):
    """Compute rows `start` to `stop` of a media item's features. The answer is why that failed, if it did."""

    name: str  # see `feature_name`
    num_tokens: int  # of the whole item
    start: int
    stop: int
    parts: list[dict[str, Tensor]]
    cached_names: list[str]  # the features that the rank must keep; it drops all others


@dataclass(frozen=True)
class MovePages(Command[None]):
    """Copy KV pages between the device and the host's pool. The answer comes once the copies have finished."""

    batch: list[PageMoves]  # by cache group


class HostPage(NamedTuple):
    """A page in a rank's host pool."""

    group: int
    key: bytes
    page_id: int


class StorageStatus(NamedTuple):
    """The outcome of a storage command on one rank, and the state of that rank's storage client."""

    succeeded: set[tuple[int, bytes]]  # the (group, key) of each page that was found or read
    counts: dict[str, int]  # the store's counters since it was opened
    is_resting: bool  # it has failed, and is left alone for a while


@dataclass(frozen=True)
class UseStorageKeys(Command[StorageStatus]):
    """Look for the rank's shard of some KV pages in storage, or delete it."""

    action: Literal["find", "delete"]
    pairs: list[tuple[int, bytes]]  # (group, key)

    is_ordered = False


@dataclass(frozen=True)
class UseStoragePages(Command[StorageStatus]):
    """Read the rank's shard of some KV pages from storage into the host's pool, or write it."""

    action: Literal["read", "write"]
    pages: list[HostPage]

    is_ordered = False


@dataclass(frozen=True)
class ExportShard(Command[bytes]):
    """Return the rank's shard of a host page, encoded for a disaggregation peer."""

    page: HostPage

    is_ordered = False


@dataclass(frozen=True)
class ImportShard(Command[bool]):
    """Fill the rank's shard of a host page from a disaggregation peer's. The answer is whether that was intact."""

    page: HostPage
    encoded: bytes

    is_ordered = False


class CanaryReport(NamedTuple):
    """The faults that a rank has found in its shard of the KV cache."""

    faults: list[CanaryFault]


@dataclass(frozen=True)
class CheckCanary(Command[CanaryReport]):
    """Compare the slots that the last step read with their tags."""

    check: CanaryCheck


@dataclass(frozen=True)
class RebalanceExperts(Command[None]):
    """Move experts between ranks according to their recent load."""


@dataclass(frozen=True)
class GetStats(Command[dict[str, Any]]):
    """Return the rank's part of the engine's statistics."""


@dataclass(frozen=True)
class SwitchProfiler(Command[str | None]):
    """Start the rank's profiler or, without settings, stop it. The answer is why that failed, if it did."""

    settings: ProfileSettings | None


class UpdateOutcome(NamedTuple):
    """The return value of one command of a weight update, or the reason why it was refused."""

    value: Any = None
    failure: str | None = None


@dataclass(frozen=True)
class UpdateWeights(Command[UpdateOutcome]):
    """Have the rank's `WeightUpdateWorker` execute a command."""

    command: UpdateCommand

    @property
    def is_ordered(self) -> bool:
        return isinstance(self.command, OrderedCommand)


AnyCommand = (
    RunStep
    | GetDraftTokens
    | SampleUnderMasks
    | RunEncoder
    | MovePages
    | UseStorageKeys
    | UseStoragePages
    | ExportShard
    | ImportShard
    | CheckCanary
    | RebalanceExperts
    | GetStats
    | UpdateWeights
    | SwitchProfiler
)
AnyAnswer = (
    StepOutput | DraftTokens | StorageStatus | CanaryReport | UpdateOutcome | dict[str, Any] | bytes | str | bool | None
)


class Call(NamedTuple):
    """A command, with the number by which its reply is known."""

    call_id: int
    command: AnyCommand


class Reply(NamedTuple):
    """A rank's answer to a call."""

    call_id: int
    answer: AnyAnswer


class Ready(NamedTuple):
    """The report that a rank sends once it has loaded its weights and allocated its pools."""

    num_pages: list[int]  # on the device, by cache group
    host_pages: list[int]  # in the host's pool, by cache group
    host_page_bytes: list[int]
    identity: dict[str, Any] | None  # of the model, if its KV pages may leave the device
    has_store: bool
    code_in_use: list[str]  # its model class, and the kernels from outside tritium


class Heartbeat(NamedTuple):
    """A sign that a rank's process is alive."""


class Failure(NamedTuple):
    """The error that has stopped a rank."""

    error: str
    is_input_error: bool


Report = Reply | Ready | Heartbeat | Failure

CALLS: Codec[Call] = Codec(Call, _MAX_MESSAGE_BYTES)
REPORTS: Codec[Report] = Codec(Report, _MAX_MESSAGE_BYTES)
