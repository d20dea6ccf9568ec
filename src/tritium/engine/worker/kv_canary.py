"""The worker's half of `enable_kv_canary`: a tag for each slot of the KV cache, and the check of a step's reads.

A tag says what its slot was written for, and has a checksum of the slot's keys and values in all layers on this
device. Tags are one more layer of their cache group, so they follow a page through every tier. Slots are found through
the device's page table, as attention finds them. What they should hold comes from the core: see
engine/core/hooks/canary.py.

Two kinds of cache have no slot for each token. Where an entry pools several tokens, each token still has a tag, and the
last one's has the entry's checksum. A page of recurrent states is one slot, tagged with the last token that it took in.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritium.batch.tables import Shape
from tritium.engine.worker.kv_cache import CacheLayer
from tritium.engine.worker.runner import Runner
from tritium.models.layers.caches import States

# The words of a tag. The context is a hash of all tokens up to the slot's own.
_TOKEN, _POSITION, _CONTEXT, _CHECKSUM = range(4)
_TAG_WORDS = 4
_SLICE_SLOTS = 2048  # whose checksums are computed at once
_MIXER = 0x1E3779B97F4A7C15


class SlotReads(NamedTuple):
    """The slots of one cache group that one row read in a step: those of the positions from `first_read` on."""

    row: int
    group: int
    tokens: np.ndarray  # the row's tokens up to the end of the step, from position 0
    first_read: int
    first_written: int  # the step wrote the positions from here on
    query_start: int | None  # where the step lists the slots that it wrote, if that list can be compared


class CanaryCheck(NamedTuple):
    """The request to check every slot that a step has read."""

    reads: list[SlotReads]
    shape: Shape


class CanaryFault(NamedTuple):
    """A row that read a slot which does not hold what it should."""

    row: int
    description: str


class _DeviceReads(NamedTuple):
    """A `SlotReads` with its slot ids and expected tags, as tensors on the device."""

    reads: SlotReads
    slots: Tensor  # [positions]
    expected: Tensor  # [positions, 3]: each slot's tag, without the checksum
    num_old: int  # how many of the positions an earlier step wrote


class CanaryTags:
    """The tags of one device's KV cache."""

    def __init__(self, runner: Runner, num_pages: list[int]) -> None:
        self.runner = runner
        self.device = runner.kernels.device
        self.page_size = runner.limits.page_size
        self.groups = [group for model in runner.kv_cache.models for group in model.groups]
        self.tags: list[Tensor] = []  # for each cache group: [pages + 1, slots in a page, 4]
        for group, group_pages in zip(self.groups, num_pages, strict=True):
            slots_per_page = 1 if isinstance(group, States) else self.page_size
            shape = (group_pages + 1, slots_per_page, _TAG_WORDS)
            self.tags.append(torch.full(shape, -1, dtype=torch.int64, device=self.device))
        self.layers = [CacheLayer(group, (tags,)) for group, tags in enumerate(self.tags)]

    def check(self, check: CanaryCheck) -> list[CanaryFault]:
        """Tag the slots that a step wrote, and return the faults among all that it read. No later step may have run."""
        located_reads = [self._locate(reads) for reads in check.reads]
        # A state is often updated in place, so its old tag must be compared before the new one replaces it.
        state_faults = [self._find_wrong_first_state(located) for located in located_reads]
        # Rows share pages within a step, so all writes come before any other comparison.
        for reads, slots, expected, num_old in located_reads:
            new_slots = slots[num_old:]
            self._slot_tags(reads.group)[new_slots] = self._complete_tags(reads.group, new_slots, expected[num_old:])

        faults = []
        for located, state_fault in zip(located_reads, state_faults, strict=True):
            reads, slots, expected, num_old = located
            if self._holds_states(reads.group):
                fault = state_fault or self._find_mismatch(reads.group, slots[num_old:], expected[num_old:])
            else:
                fault = self._find_stray_write(located, check.shape)
                fault = fault or self._find_mismatch(reads.group, slots, expected)
            if fault:
                faults.append(CanaryFault(reads.row, f"in cache group {reads.group}, {fault}"))
        return faults

    def _holds_states(self, group: int) -> bool:
        return isinstance(self.groups[group], States)

    def _locate(self, reads: SlotReads) -> _DeviceReads:
        """Find the slots in the device's page table, and compute the tags that they should have."""
        token_ids = torch.tensor(reads.tokens, device=self.device).long()
        positions = torch.arange(len(token_ids), device=self.device)
        contexts = _mix(token_ids, positions).cumsum(0)
        if self._holds_states(reads.group):
            read_positions = positions[self._state_positions(reads)]
        else:
            read_positions = positions[reads.first_read :]
        expected = torch.stack([token_ids, positions, contexts], 1)[read_positions]

        page_table = self.runner.lowering.tables.page_ids[reads.group, reads.row]
        page_ids = page_table[read_positions // self.page_size].long()
        num_pages, slots_per_page, _ = self.tags[reads.group].shape
        slots = page_ids.clamp(0, num_pages - 1) * slots_per_page + read_positions % slots_per_page
        return _DeviceReads(reads, slots, expected, reads.first_written - reads.first_read)

    def _state_positions(self, reads: SlotReads) -> list[int]:
        """Return the position of the state that a step started from, if any, and of those that it wrote.

        See `States` for which those are.
        """
        positions = list(range(reads.first_read, reads.first_written))
        last_position = len(reads.tokens) - 1
        last_page_start = last_position - last_position % self.page_size
        if reads.first_written < last_page_start:
            positions.append(last_page_start - 1)
        return [*positions, last_position]

    def _slot_tags(self, group: int) -> Tensor:
        """Return a view [slots, 4] of a group's tags."""
        return self.tags[group].flatten(0, 1)

    def _complete_tags(self, group: int, slots: Tensor, expected: Tensor) -> Tensor:
        """Return tags [slots, 4]: `expected` [slots, 3], followed by the checksum of what each slot holds."""
        checksums = torch.cat([self._checksums(group, part) for part in slots.split(_SLICE_SLOTS)])
        tokens_per_entry = self.groups[group].tokens_per_entry
        completes_entry = (expected[:, _POSITION] + 1) % tokens_per_entry == 0
        return torch.cat([expected, checksums.where(completes_entry, 0)[:, None]], 1)

    def _checksums(self, group: int, slots: Tensor) -> Tensor:
        """Return a hash [slots] of what each slot holds in all of the group's layers."""
        slots_per_page = self.tags[group].shape[1]
        page_ids = slots // slots_per_page
        entries = slots % slots_per_page // self.groups[group].tokens_per_entry
        checksums = torch.zeros_like(slots)
        for layer_group, pools in self.runner.kv_cache.layers:
            if layer_group != group:
                continue
            for pool in pools:
                contents = pool[page_ids] if self._holds_states(group) else pool[page_ids, entries]
                words = contents.flatten(1).view(torch.int32).long()
                word_indices = torch.arange(words.shape[1], device=self.device)
                checksums = checksums * _MIXER + _mix(words, word_indices).sum(1)
        return checksums

    def _find_wrong_first_state(self, located: _DeviceReads) -> str | None:
        """Return a description if a step of a recurrent group started from another state than its row's latest.

        If the step has updated that state in place, its values are gone, and only whose state it was can be compared.
        """
        reads, slots, expected, num_old = located
        if not self._holds_states(reads.group) or not num_old:
            return None
        is_overwritten = bool((slots[num_old:] == slots[0]).any())
        num_words = _CHECKSUM if is_overwritten else _TAG_WORDS
        return self._find_mismatch(reads.group, slots[:num_old], expected[:num_old], num_words)

    def _find_stray_write(self, located: _DeviceReads, shape: Shape) -> str | None:
        """Return a description if the step wrote to other slots than the page table gives."""
        reads = located.reads
        if reads.query_start is None:
            return None
        new_slots = located.slots[located.num_old :]
        step_slots = self.runner.lowering.buffers.step(shape).slots[reads.group, reads.query_start :]
        if torch.equal(step_slots[: len(new_slots)].long(), new_slots):
            return None
        return "the step wrote outside the request's pages"

    def _find_mismatch(self, group: int, slots: Tensor, expected: Tensor, num_words: int = _TAG_WORDS) -> str | None:
        """Return a description of the first slot whose tag differs in its first `num_words`, if there is any."""
        tags = self._slot_tags(group)[slots]
        is_wrong = (tags != self._complete_tags(group, slots, expected))[:, :num_words]
        if not is_wrong.any():
            return None
        index = int(is_wrong.any(1).int().argmax())
        expectation = f"slot {int(slots[index])} should hold {_describe(expected[index])}"
        if is_wrong[index, _TOKEN] or is_wrong[index, _POSITION]:
            return f"{expectation}, but holds {_describe(tags[index])}"
        if is_wrong[index, _CONTEXT]:
            return f"{expectation}, but it follows other tokens"
        return f"{expectation}, but it has been overwritten"


def _describe(tag: Tensor) -> str:
    return f"token {int(tag[_TOKEN])} at position {int(tag[_POSITION])}"


def _mix(values: Tensor, indices: Tensor) -> Tensor:
    """Hash each value with its index, so that the sum depends on which value is where. Products wrap around."""
    mixed = (values + (indices << 32)) * _MIXER
    return (mixed ^ (mixed >> 29)) * _MIXER
