"""A weight update on one device, from its first tensor until it is committed or discarded.

A `Slot` says which part of a checkpoint's tensor fills which part of a parameter.
"""

from typing import Any

from torch import Tensor

from tritium.engine.kv_transfer.identity import digest, hash_tensor
from tritium.engine.weight_update.matching import Match
from tritium.engine.weight_update.staging import Staging
from tritium.models.loading.stored import Stored

# The hashes that identify the weights in the keys of stored KV pages: one entry for the target, and one for any
# drafter. It is empty unless pages leave the process.
WeightsIdentity = list[Any]


class PendingUpdate:
    """Stages an update's tensors, and works out the identity that the weights will have."""

    def __init__(self, matches: list[Match], old_identity: WeightsIdentity) -> None:
        """`matches` says where the tensors go: in the target model and, if any are its, in the prediction head."""
        self.matches = matches
        self.slots = {name: slots for match in matches for name, slots in match.slots.items()}
        self.staging = Staging()
        self.old_identity = old_identity
        self.tensor_hashes: dict[str, str] = {}
        self.file_hashes: list[str] = []  # set for an update from disk

    @property
    def touches_experts(self) -> bool:
        """Whether the update changes any expert's weights."""
        return any("experts." in slot.name for slots in self.slots.values() for slot in slots)

    def take_stored(self, tensor: Stored) -> None:
        """Stage a tensor of a checkpoint. If it is in memory, this update owns it, so it is not copied."""
        self.staging.take(tensor, self.slots.get(tensor.name, []), is_borrowed=tensor.loaded is not None)

    def take_tensor(self, name: str, values: Tensor, is_borrowed: bool) -> None:
        """Stage a tensor from a caller or a trainer. If it `is_borrowed`, it will not change, so it is not copied."""
        self.staging.take(Stored(name, tuple(values.shape), loaded=values), self.slots.get(name, []), is_borrowed)
        if self.old_identity and name in self.slots:
            self.tensor_hashes[name] = hash_tensor(values)

    def new_identity(self) -> WeightsIdentity:
        """Return the identity after the update. That of a partial update depends on the weights before it."""
        identity = list(self.old_identity)
        if not identity:
            return identity
        for index, match in enumerate(self.matches):
            if self.file_hashes:
                identity[index] = self.file_hashes
            elif match.slots:
                base = self.old_identity[index] if match.missing else None
                identity[index] = digest([base, {name: self.tensor_hashes[name] for name in match.slots}])
        return identity
