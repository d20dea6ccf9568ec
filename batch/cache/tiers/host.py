"""One cache group's pages in host memory. This module decides which pages to copy, and the engine copies them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tritium.batch.cache.pages import LeakError, PageAllocator
from tritium.batch.cache.radix import RadixTree
from tritium.messaging import Local


@dataclass
class PageMoves:
    """The copies between device and host that are due before the next step.

    Saves (device to host) run before loads (host to device), and both run after all earlier copies.
    """

    saves: list[tuple[int, int]] = field(default_factory=list)  # (device page, host page)
    loads: dict[int, int] = field(default_factory=dict)  # from a device page to its host page
    locked: Local[list[list[bytes]]] = field(default_factory=list)  # keys that stay locked until the copies have ended
    backups: Local[list[list[bytes]]] = field(default_factory=list)  # locked keys to write to storage once copied
    discarded: Local[list[bytes]] = field(default_factory=list)  # keys that must be deleted from storage
    is_awaited: bool = False  # the next step reads or overwrites a page that these or earlier copies touch

    def __bool__(self) -> bool:
        return bool(self.locked or self.backups or self.discarded or self.is_awaited)


class HostTier:
    """The radix cache of one group's host pool, and the `LowerTier` of its allocator.

    A key is in the tree from the moment that its save is listed in `moves`. Device pages are never locked for a copy.
    If one is reused before its copy has ended, the step waits instead.
    """

    def __init__(self, allocator: PageAllocator, memory: np.ndarray, policy: str | None) -> None:
        """memory is [pages, bytes]. With no write `policy`, pages are saved only when `hold` asks for them."""
        self.allocator = allocator
        self.memory = memory
        self.policy = policy
        self.tree = RadixTree()
        self.free = list(reversed(range(len(memory))))
        self.moves = PageMoves()
        self.being_saved: Counter[int] = Counter()  # the number of unfinished saves of each device page
        self.reused: set[bytes] = set()  # keys that a second request has hit on the device
        self.unsaved = 0  # pages for which the host pool had no room

    @property
    def available(self) -> int:
        """The number of host pages that are free or can be evicted."""
        return len(self.free) + len(self.tree.unlocked)

    def has(self, key: bytes) -> bool:
        """Return whether the device or the host has a page."""
        return key in self.allocator.tree.pages or key in self.tree.pages

    def take(self, max_pages: int) -> list[int]:
        """Allocate up to `max_pages` host pages, evicting cached ones if necessary."""
        shortfall = max(max_pages - len(self.free), 0)
        self.free += self.tree.evict(min(shortfall, len(self.tree.unlocked)))
        return [self.free.pop() for _ in range(min(max_pages, len(self.free)))]

    def hold(self, keys: Sequence[bytes]) -> list[bytes]:
        """Save the pages that only the device has, in order, while there is room.

        Lock the keys that the host then has, and return them.
        """
        device_pages = self.allocator.tree.pages
        host_pages = self.tree.pages
        self.tree.lock([key for key in keys if key in host_pages])

        device_only = [key for key in keys if key not in host_pages and key in device_pages]
        to_save = [key for key in device_only if key not in self.allocator.partly_written]
        new_pages = dict(zip(to_save, self.take(len(to_save)), strict=False))
        host_pages.update(new_pages)
        self.tree.lock(list(new_pages))
        self.moves.saves += [(device_pages[key], page_id) for key, page_id in new_pages.items()]
        self.being_saved.update(device_pages[key] for key in new_pages)
        self.unsaved += len(to_save) - len(new_pages)

        locked_keys = [key for key in keys if key in host_pages]
        if new_pages:
            self._lock_until_copied(locked_keys)
        return locked_keys

    def load(self, keys: Sequence[bytes]) -> None:
        """Bring the pages that the device lacks into its radix cache. The device must have room for all of them."""
        device_tree = self.allocator.tree
        missing = [key for key in keys if key not in device_tree.pages]
        device_tree.lock([key for key in keys if key in device_tree.pages])  # so that `take` does not evict them
        self._lock_until_copied(missing)
        for key, page_id in zip(missing, self.allocator.take(len(missing)).tolist(), strict=True):
            device_tree.pages[key] = page_id
            self.moves.loads[page_id] = self.tree.pages[key]
        device_tree.lock(missing)
        device_tree.unlock(keys)
        self.moves.is_awaited = True

    def on_release(self, keys: Sequence[bytes]) -> None:
        """Save the pages of a request that has left its row, under the write-through policies."""
        if self.policy == "write_through":
            self.moves.backups.append(self.hold(keys))
        elif self.policy == "write_through_selective":
            self.moves.backups.append(self.hold([key for key in keys if key in self.reused]))

    def on_evict(self, keys: Sequence[bytes]) -> None:
        """Save the pages that the device is about to evict, under the write-back policy."""
        if self.policy == "write_back":
            self.moves.backups.append(self.hold(keys[::-1]))  # leaves are evicted first, but roots are worth more
        self._note_leaving_device(keys)

    def on_discard(self, keys: Sequence[bytes]) -> None:
        """Drop pages that may hold NaN from the host, and list them for deletion from storage."""
        self._note_leaving_device(keys)
        self.free += self.tree.forget(keys)
        self.moves.discarded += keys

    def landed(self, moves: PageMoves) -> None:
        """Unlock the pages of copies that have ended. The caller unlocks `moves.backups`."""
        self.being_saved -= Counter(device_page for device_page, _ in moves.saves)
        for keys in moves.locked:
            self.tree.unlock(keys)
        self.free += self.tree.forget(moves.discarded)  # discarded pages that a load had kept locked

    def flush(self) -> None:
        """Free every cached host page that is not locked."""
        self.free += self.tree.evict(len(self.tree.unlocked))
        self.reused.clear()

    def check_idle(self) -> None:
        """Raise `LeakError` if a page is locked or lost although no request and no copy is running."""
        if self.available != len(self.memory) or self.tree.locks or self.being_saved:
            raise LeakError(f"idle, yet only {self.available} of {len(self.memory)} host pages are free or cached")

    def _lock_until_copied(self, keys: list[bytes]) -> None:
        self.tree.lock(keys)
        self.moves.locked.append(keys)

    def _note_leaving_device(self, keys: Sequence[bytes]) -> None:
        """Make the next step wait if it could overwrite one of these pages while it is still being saved."""
        self.reused.difference_update(keys)
        self.moves.is_awaited |= any(self.allocator.tree.pages.get(key, -1) in self.being_saved for key in keys)
