"""The commands that the `Updater` sends to each device's `WeightUpdateWorker`, as records that can go to a rank.

To *stage* a tensor is to check it and keep it in host memory until the update is committed.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class TensorSpec(NamedTuple):
    """A tensor of an update, before its values have come."""

    name: str
    dtype: str  # torch's name for it, without "torch."
    shape: tuple[int, ...]

    @staticmethod
    def of(name: str, values: Tensor) -> "TensorSpec":
        return TensorSpec(name, str(values.dtype).removeprefix("torch."), tuple(values.shape))


@dataclass(frozen=True)
class JoinGroup:
    """Join a trainer's process group, in place of any of that name."""

    name: str
    host: str
    port: int
    rank_offset: int  # the group's rank for the engine's first device
    world_size: int
    uses_nccl: bool


@dataclass(frozen=True)
class LeaveGroup:
    """Leave a trainer's process group, if the device is in it."""

    name: str


@dataclass(frozen=True)
class StageCheckpoint:
    """Begin an update, and stage every tensor of a checkpoint."""

    model_path: str


@dataclass(frozen=True)
class StageBroadcasts:
    """Begin an update, and stage the tensors that a trainer broadcasts, in this order."""

    group_name: str
    tensors: list[TensorSpec]


@dataclass(frozen=True)
class ExpectTensors:
    """Begin an update of these tensors. A `StageTensor` follows for each."""

    tensors: list[TensorSpec]


@dataclass(frozen=True)
class StageTensor:
    """Stage one of the expected tensors."""

    name: str
    values: Tensor
    is_borrowed: bool  # the caller leaves it unchanged until the update is over, so it need not be copied


@dataclass(frozen=True)
class FinishStaging:
    """Do the last part of an update that can fail, and answer with the identity that the weights will have."""


@dataclass(frozen=True)
class Commit:
    """Write the staged update."""


@dataclass(frozen=True)
class Discard:
    """Drop what is left of an update or a release, whether or not it went through."""


@dataclass(frozen=True)
class PrepareRelease:
    """Do the part of a memory release that can fail. It frees nothing."""

    tags: list[str]


@dataclass(frozen=True)
class Release:
    """Free the graphs, and the memory that was prepared for release."""


@dataclass(frozen=True)
class Resume:
    """Take back the memory of one tag."""

    tag: str


@dataclass(frozen=True)
class CaptureGraphs:
    """Capture the graphs again. All ranks of a replica must do so together."""


# These run on a thread of their own, while steps go on.
BackgroundCommand = (
    JoinGroup | LeaveGroup | StageCheckpoint | StageBroadcasts | ExpectTensors | StageTensor | FinishStaging | Discard
)
# These run between steps, and in order with them.
OrderedCommand = Commit | PrepareRelease | Release | Resume | CaptureGraphs
UpdateCommand = BackgroundCommand | OrderedCommand
