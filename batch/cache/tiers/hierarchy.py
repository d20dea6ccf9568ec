"""Prefixes across every cache group's device and host pages, and the host pages that a request waits for."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from tritium.batch.cache.tiers.host import HostTier
from tritium.kernels.runtime.language import cdiv


class Page(NamedTuple):
    group: int
    key: bytes
    memory: np.ndarray  # its bytes in the host's pool


class Hierarchy:
    def __init__(self, groups: list[HostTier]) -> None:
        self.groups = groups

    def depth(self, keys: Sequence[bytes], elsewhere: Container[tuple[int, bytes]] = ()) -> int:
        """The most leading pages that every group can resume from, with the (group, key) pairs `elsewhere`."""
        found = (
            tier.ledger.resumable_with([tier.has(key) or (group, key) in elsewhere for key in keys])
            for group, tier in enumerate(self.groups)
        )
        return int(np.flatnonzero(np.all(list(found), 0))[-1])

    def needed(self, keys: Sequence[bytes]) -> list[Sequence[bytes]]:
        """For each group, those that a row reads if it resumes after the last."""
        return [keys[max(len(keys) - tier.ledger.reach, 0) :] for tier in self.groups]

    def restore(self, keys: Sequence[bytes], length: int, spare: int) -> int:
        """Load what lengthens the device's hit, if a prompt of `length` and `spare` pages then fit. Give the gain."""
        hit = int(np.flatnonzero(np.all([tier.ledger.resumable(keys) for tier in self.groups], 0))[-1])
        for tier in self.groups:
            if tier.policy == "write_through_selective":
                tier.reused.update(key for key in keys[:hit] if key in tier.ledger.tree.pages)
        if (depth := self.depth(keys)) == hit:
            return 0
        needed = list(zip(self.groups, self.needed(keys[:depth]), strict=True))
        for tier, own in needed:
            ledger = tier.ledger
            rest = 1 if ledger.window else cdiv(length, ledger.page_size) - depth
            if sum(key not in ledger.tree.locks for key in own) + rest + spare > ledger.available:
                return 0
        for tier, own in needed:
            tier.load(own)
        return depth - hit


class Claim:
    """Host pages that stay put for a request: those of its keys that are at hand, and room for the others."""

    def __init__(self, groups: list[HostTier], needed: Sequence[Sequence[bytes]]) -> None:
        self.groups, self.needed = groups, needed
        self.held: list[set[bytes]] = [set() for _ in groups]
        self.reserved: dict[tuple[int, bytes], int] = {}
        self.is_released = False

    def fits(self) -> bool:
        pairs = zip(self.groups, self.needed, strict=True)
        return all(sum(key not in tier.tree.locks for key in keys) <= tier.available for tier, keys in pairs)

    def hold(self) -> list[Page]:
        for tier, keys, held in zip(self.groups, self.needed, self.held, strict=True):
            held.update(tier.hold([key for key in keys if key not in held]))
        return [
            Page(group, key, tier.memory[tier.tree.pages[key]])
            for group, tier in enumerate(self.groups)
            for key in self.needed[group]
            if key in self.held[group]
        ]

    def reserve(self) -> list[Page]:
        """Empty pages for the keys that are not at hand, as far as there is room. Each must be given to `land`."""
        self.hold()
        for group, tier in enumerate(self.groups):
            missing = [(group, key) for key in self.needed[group] if not tier.has(key)]
            self.reserved.update(zip(missing, tier.take(len(missing)), strict=False))
        return [Page(group, key, self.groups[group].memory[page]) for (group, key), page in self.reserved.items()]

    def land(self, pages: Sequence[Page], filled: Container[tuple[int, bytes]]) -> None:
        """Once nothing writes to these pages any more. Those that were filled stay cached, even after `release`."""
        for group, key, _ in pages:
            tier, page = self.groups[group], self.reserved.pop((group, key))
            if (group, key) not in filled or tier.tree.pages.setdefault(key, page) != page:
                tier.free.append(page)
            if key in tier.tree.pages:
                tier.tree.lock([key])
                self.held[group].add(key)
        if self.is_released:
            self.release()

    def release(self) -> None:
        for tier, keys, held in zip(self.groups, self.needed, self.held, strict=True):
            tier.tree.unlock([key for key in keys if key in held])
            held.clear()
        self.is_released = True
