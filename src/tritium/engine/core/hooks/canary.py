"""`enable_kv_canary`: each slot has a tag, and after each step every slot that it read must still match its own.

A tag is what the slot was written for, and a checksum of its keys and values in all layers. Tags are one more layer of
their cache group, so they follow a page through every tier. Slots are found through the device's page table, as
attention finds them, and what they should hold comes from the host's copy of the request.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tritium.batch.scheduler import Scheduler
from tritium.engine.worker.interface import Result
from tritium.engine.worker.kv_cache import CacheLayer
from tritium.engine.worker.runner import Runner

_TOKEN, _POSITION, _CONTEXT = range(3)  # a tag's words; the checksum is last
_SLICE_SLOTS = 2048
_MIXER = 0x1E3779B97F4A7C15


class Canary:
    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self.runner, self.scheduler, self.faults = runner, scheduler, 0
        self.device, self.page_size = runner.kernels.device, scheduler.limits.page_size
        shapes = ((ledger.num_pages + 1, self.page_size, 4) for ledger in scheduler.ledgers)
        self.tags = [torch.full(shape, -1, dtype=torch.int64, device=self.device) for shape in shapes]
        self.layers: list[CacheLayer] = [CacheLayer(group, (tags,)) for group, tags in enumerate(self.tags)]

    def check(self, result: Result) -> Iterator[tuple[int, str]]:
        """For a step that has landed and is not settled yet, with none behind it: the rows at fault, and how."""
        reads = list(self._reads(result))
        for _, group, slots, expected, fresh in reads:  # rows share pages within a step, so all writes come first
            written = torch.cat([expected[fresh:], self._checksums(group, slots[fresh:])[:, None]], 1)
            self.tags[group].flatten(0, 1)[slots[fresh:]] = written
        faults: dict[int, str] = {}
        for entry, group, slots, expected, fresh in reads:
            if fault := self._misplaced(result, entry, group, slots[fresh:]) or self._mismatch(group, slots, expected):
                faults.setdefault(int(result.plan.rows[entry]), f"in cache group {group}, {fault}")
        self.faults += len(faults)
        yield from faults.items()

    def _reads(self, result: Result) -> Iterator[tuple[int, int, Tensor, Tensor, int]]:
        """(entry, group, its slots, what they should hold, where those that this step wrote begin)."""
        plan, scheduler = result.plan, self.scheduler
        sources = {each.row: len(each.source_slots) for each in plan.admissions if each.source_slots is not None}
        for entry, row in enumerate(plan.rows.tolist()):
            stop = int(plan.seq_lens[entry]) - (plan.draft.depth if plan.draft else 0)
            start, tokens = stop - int(plan.query_lens[entry]), scheduler.tokens[row, :stop]
            if plan.draft:
                run = result.sampled[entry].numpy()
                tokens = np.append(tokens, run[run >= 0][:-1])
            for group, ledger in enumerate(scheduler.growing):
                first = max(start - ledger.window + 1, 0) if ledger.window else 0
                yield entry, group, *self._expect(row, group, tokens, first), start - first
            if source := scheduler.requests[row].source:
                marks, group = np.full(source.tokens, int.from_bytes(source.digest[:4])), len(scheduler.growing)
                yield entry, group, *self._expect(row, group, marks, 0), source.tokens - sources.get(row, 0)

    def _expect(self, row: int, group: int, tokens: np.ndarray, first: int) -> tuple[Tensor, Tensor]:
        ids, positions = torch.tensor(tokens, device=self.device).long(), torch.arange(len(tokens), device=self.device)
        expected = torch.stack([ids, positions, _mixed(ids, positions).cumsum(0)], 1)[first:]
        pages = self.runner.lowering.tables.page_ids[group, row][positions[first:] // self.page_size].long()
        pages = pages.clamp(0, len(self.tags[group]) - 1)
        return pages * self.page_size + positions[first:] % self.page_size, expected

    def _checksums(self, group: int, slots: Tensor) -> Tensor:
        if len(slots) > _SLICE_SLOTS:
            return torch.cat([self._checksums(group, part) for part in slots.split(_SLICE_SLOTS)])
        total = torch.zeros_like(slots)
        for pool in (pool for own, cache in self.runner.kv_cache.layers if own == group for pool in cache):
            words = pool.flatten(2).flatten(0, 1)[slots].view(torch.int32).long()
            total = total * _MIXER + _mixed(words, torch.arange(words.shape[1], device=self.device)).sum(1)
        return total

    def _misplaced(self, result: Result, entry: int, group: int, slots: Tensor) -> str | None:
        """A step with drafts moves its accepted nodes afterwards, so only a plain one's slots can be compared."""
        if result.plan.draft or group >= len(self.scheduler.growing):
            return None
        used = self.runner.lowering.buffers.step(result.shape).slots[group, result.plan.query_starts[entry] :]
        return None if torch.equal(used[: len(slots)].long(), slots) else "the step wrote outside the request's pages"

    def _mismatch(self, group: int, slots: Tensor, expected: Tensor) -> str | None:
        tags = self.tags[group].flatten(0, 1)[slots]
        wrong = tags != torch.cat([expected, self._checksums(group, slots)[:, None]], 1)
        if not wrong.any():
            return None
        i = int(wrong.any(1).int().argmax())
        place = f"slot {int(slots[i])} should hold {_described(expected[i])}"
        if wrong[i, _TOKEN] or wrong[i, _POSITION]:
            return f"{place}, but holds {_described(tags[i])}"
        return f"{place}, but {'it follows other tokens' if wrong[i, _CONTEXT] else 'it has been overwritten'}"


def _described(tag: Tensor) -> str:
    return f"token {int(tag[_TOKEN])} at position {int(tag[_POSITION])}"


def _mixed(values: Tensor, places: Tensor) -> Tensor:
    """Their sum depends on which value is in which place. Products wrap around."""
    mixed = (values + (places << 32)) * _MIXER
    return (mixed ^ (mixed >> 29)) * _MIXER
