"""Matches prefixes across the device and host pages of all cache groups, and reserves host pages for a request."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from tritium.batch.cache.tiers.host import HostTier
from tritium.kernels.runtime.language import cdiv


class Page(NamedTuple):
    """One KV page in host memory."""

    group: int
    key: bytes
    memory: np.ndarray  # its bytes in the host pool


class Hierarchy:
    """The host tiers of all cache groups. A request can resume only where every group can."""

    def __init__(self, groups: list[HostTier]) -> None:
        self.groups = groups

    def depth(self, keys: Sequence[bytes], elsewhere: Container[tuple[int, bytes]] = ()) -> int:
        """Return the longest prefix hit, in pages, on the device and the host together.

        The (group, key) pairs in `elsewhere`, such as those in storage, count as cached too.
        """
        resumable = []
        for group, tier in enumerate(self.groups):
            is_cached = [tier.has(key) or (group, key) in elsewhere for key in keys]
            resumable.append(tier.allocator.resumable_with(is_cached))
        return _longest_common_hit(resumable)

    def needed(self, keys: Sequence[bytes]) -> list[Sequence[bytes]]:
        """Return, for each group, the keys whose pages a request reads if it resumes after the last key."""
        return [keys[tier.allocator.first_visible(len(keys)) :] for tier in self.groups]

    def restore(self, keys: Sequence[bytes], length: int, spare: int) -> int:
        """Load the host pages that lengthen the device's prefix hit, and return by how many pages it grew.

        Nothing is loaded unless a prompt of `length` tokens then fits on the device, with `spare` pages left over.
        """
        device_hit = _longest_common_hit([tier.allocator.resumable(keys) for tier in self.groups])
        for tier in self.groups:
            if tier.policy == "write_through_selective":
                tier.reused.update(key for key in keys[:device_hit] if key in tier.allocator.tree.pages)
        host_hit = self.depth(keys)
        if host_hit == device_hit:
            return 0

        needed = list(zip(self.groups, self.needed(keys[:host_hit]), strict=True))
        for tier, group_keys in needed:
            allocator = tier.allocator
            num_hit_pages = sum(key not in allocator.tree.locks for key in group_keys)
            num_prefill_pages = 1 if allocator.window else cdiv(length, allocator.page_size) - host_hit
            if num_hit_pages + num_prefill_pages + spare > allocator.available:
                return 0
        for tier, group_keys in needed:
            tier.load(group_keys)
        return host_hit - device_hit


def _longest_common_hit(resumable: list[np.ndarray]) -> int:
    """Return the most leading pages after which every group can resume, given each group's `resumable` mask."""
    return int(np.flatnonzero(np.all(resumable, 0))[-1])


class PageReservation:
    """The host pages that are set aside for one request while it waits for storage or for a peer.

    Pages that are already cached are locked against eviction, and empty pages are reserved for the others.
    """

    def __init__(self, groups: list[HostTier], needed: Sequence[Sequence[bytes]]) -> None:
        self.groups = groups
        self.needed = needed  # each group's keys
        self.locked: list[set[bytes]] = [set() for _ in groups]
        self.reserved: dict[tuple[int, bytes], int] = {}  # from (group, key) to an empty host page
        self.is_released = False

    def fits(self) -> bool:
        """Return whether every group's host pool has room for the needed pages."""
        for tier, keys in zip(self.groups, self.needed, strict=True):
            num_pages = sum(key not in tier.tree.locks for key in keys)
            if num_pages > tier.available:
                return False
        return True

    def hold(self) -> list[Page]:
        """Lock the needed pages that the host has or can copy from the device, and return all that are locked."""
        pages = []
        for group, tier in enumerate(self.groups):
            keys = self.needed[group]
            locked = self.locked[group]
            locked.update(tier.hold([key for key in keys if key not in locked]))
            pages += [Page(group, key, tier.memory[tier.tree.pages[key]]) for key in keys if key in locked]
        return pages

    def reserve(self) -> list[Page]:
        """Return empty pages for the uncached keys, as far as there is room. Pass each to `land` afterwards."""
        self.hold()
        for group, tier in enumerate(self.groups):
            missing = [(group, key) for key in self.needed[group] if not tier.has(key)]
            self.reserved.update(zip(missing, tier.take(len(missing)), strict=False))
        return [Page(group, key, self.groups[group].memory[page_id]) for (group, key), page_id in self.reserved.items()]

    def land(self, pages: Sequence[Page], filled: Container[tuple[int, bytes]]) -> None:
        """Take back reserved pages, once nothing writes to them any more.

        A page whose (group, key) is in `filled` enters the host's cache, even after `release`. The others are freed.
        """
        for group, key, _ in pages:
            tier = self.groups[group]
            page_id = self.reserved.pop((group, key))
            if (group, key) in filled and key not in tier.tree.pages:
                tier.tree.pages[key] = page_id
            else:
                tier.free.append(page_id)
            if key in tier.tree.pages:
                tier.tree.lock([key])
                self.locked[group].add(key)
        if self.is_released:
            self.release()

    def release(self) -> None:
        """Unlock the request's pages. Reserved pages that are still being filled are unlocked by `land`."""
        for tier, keys, locked in zip(self.groups, self.needed, self.locked, strict=True):
            tier.tree.unlock([key for key in keys if key in locked])
            locked.clear()
        self.is_released = True
