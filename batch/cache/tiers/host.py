"""One cache group's pages in host memory. It keeps the books and lists the copies, which the engine then makes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tritium.batch.cache.pages import LeakError, PageLedger
from tritium.batch.cache.radix import RadixTree
from tritium.messaging import Local


@dataclass
class Moves:
    """The copies between two steps. Saves run before loads, and all of them after the earlier ones."""

    saves: list[tuple[int, int]] = field(default_factory=list)  # (device page, host page)
    loads: dict[int, int] = field(default_factory=dict)
    held: Local[list[list[bytes]]] = field(default_factory=list)  # keys that stay locked until the copies have landed
    backups: Local[list[list[bytes]]] = field(default_factory=list)  # likewise, and then they go to storage
    spoilt: Local[list[bytes]] = field(default_factory=list)  # keys that storage must lose
    is_awaited: bool = False  # the next step reads or overwrites a page that these or earlier copies touch

    def __bool__(self) -> bool:
        return bool(self.held or self.backups or self.spoilt or self.is_awaited)


class HostTier:
    """A key is in the tree from the moment its save is listed. Device pages are never locked for a copy: if one is
    reused early, the step waits instead."""

    def __init__(self, ledger: PageLedger, memory: np.ndarray, policy: str | None) -> None:
        """memory is [pages, bytes]. With no policy, pages come here only when `hold` asks."""
        self.ledger, self.memory, self.policy = ledger, memory, policy
        self.tree, self.free, self.moves = RadixTree(), list(reversed(range(len(memory)))), Moves()
        self.being_saved: Counter[int] = Counter()  # device pages
        self.reused: set[bytes] = set()  # on the device, by a second request
        self.unsaved = 0  # pages that found no room

    @property
    def available(self) -> int:
        return len(self.free) + len(self.tree.unlocked)

    def has(self, key: bytes) -> bool:
        return key in self.ledger.tree.pages or key in self.tree.pages

    def take(self, most: int) -> list[int]:
        self.free += self.tree.evict(min(max(most - len(self.free), 0), len(self.tree.unlocked)))
        return [self.free.pop() for _ in range(min(most, len(self.free)))]

    def hold(self, keys: Sequence[bytes]) -> list[bytes]:
        """Save those that only the device has, the first ones first. Lock and return those that are then here."""
        device, pages = self.ledger.tree.pages, self.tree.pages
        self.tree.lock([key for key in keys if key in pages])
        wanted = [key for key in keys if key not in pages and key in device and key not in self.ledger.partly_written]
        fresh = dict(zip(wanted, self.take(len(wanted)), strict=False))
        pages |= fresh
        self.tree.lock(list(fresh))
        self.moves.saves += [(device[key], page) for key, page in fresh.items()]
        self.being_saved.update(device[key] for key in fresh)
        self.unsaved += len(wanted) - len(fresh)
        held = [key for key in keys if key in pages]
        if fresh:
            self._lock_for_moves(held)
        return held

    def load(self, keys: Sequence[bytes]) -> None:
        """Bring those that the device lacks into its cache. It must have room for all of them."""
        device = self.ledger.tree
        missing = [key for key in keys if key not in device.pages]
        device.lock([key for key in keys if key in device.pages])
        self._lock_for_moves(missing)
        for key, page in zip(missing, self.ledger.take(len(missing)).tolist(), strict=True):
            device.pages[key], self.moves.loads[page] = page, self.tree.pages[key]
        device.lock(missing)
        device.unlock(keys)
        self.moves.is_awaited = True

    def kept(self, keys: Sequence[bytes]) -> None:
        if self.policy == "write_through":
            self.moves.backups.append(self.hold(keys))
        elif self.policy == "write_through_selective":
            self.moves.backups.append(self.hold([key for key in keys if key in self.reused]))

    def evicting(self, keys: Sequence[bytes]) -> None:
        if self.policy == "write_back":
            self.moves.backups.append(self.hold(keys[::-1]))  # leaves are evicted first
        self._leaving(keys)

    def spoiling(self, keys: Sequence[bytes]) -> None:
        self._leaving(keys)
        self.free += self.tree.forget(keys)
        self.moves.spoilt += keys

    def landed(self, moves: Moves) -> None:
        """Its backups stay locked, for the caller to unlock."""
        self.being_saved -= Counter(page for page, _ in moves.saves)
        for keys in moves.held:
            self.tree.unlock(keys)
        self.free += self.tree.forget(moves.spoilt)  # those that their own loads had locked

    def flush(self) -> None:
        self.free += self.tree.evict(len(self.tree.unlocked))
        self.reused.clear()

    def check_idle(self) -> None:
        if self.available != len(self.memory) or self.tree.locks or self.being_saved:
            raise LeakError(f"idle, yet only {self.available} of {len(self.memory)} host pages are free or cached")

    def _lock_for_moves(self, keys: list[bytes]) -> None:
        self.tree.lock(keys)
        self.moves.held.append(keys)

    def _leaving(self, keys: Sequence[bytes]) -> None:
        self.reused.difference_update(keys)
        self.moves.is_awaited |= any(self.ledger.tree.pages.get(key, -1) in self.being_saved for key in keys)
