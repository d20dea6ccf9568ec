"""Allocates the KV pages of one cache group. A page belongs to the free list, the radix cache or one request's row.

A *cache group* is a set of layers with one kind of cache, which share a page table. A *row* is a running request's line
of that table. A page's *key* is its hash in the prefix cache. A step has *settled* once the scheduler has taken in its
sampled tokens.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any, Protocol

import numpy as np

from tritium.batch.cache.radix import RadixTree
from tritium.batch.request import PageWrites
from tritium.kernels.runtime.language import cdiv


class LeakError(AssertionError):
    """Raised when a page or a row has no owner, or several."""


class LowerTier(Protocol):
    """The cache tier below the device. It is told about pages while the radix tree still has them."""

    def on_release(self, keys: Sequence[bytes]) -> None:
        """Handle the pages of a request that has left its row. Pages in its sliding window stay cached."""

    def on_evict(self, keys: Sequence[bytes]) -> None:
        """Handle pages that are about to be evicted from the device."""

    def on_discard(self, keys: Sequence[bytes]) -> None:
        """Drop pages that may hold NaN, since no tier may keep them."""


class PageAllocator:
    """The host's page table of one cache group, with its free list and its radix cache.

    Each running request has a row of `table`, with a column for each page of its sequence. A row begins with shared
    pages, which belong to the radix tree and which the row keeps locked. The pages after those are private to the row.

    With a sliding window, a row gives up the columns before `first[row]`. It keeps the pages that a token at its last
    page boundary attends to, so that a later request can resume there. With `chunked` attention, those begin at the
    last multiple of the window.
    """

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        num_rows: int,
        max_len: int,
        window: int = 0,
        unchunked_len: int = 0,
        chunked: bool = False,
    ) -> None:
        """`unchunked_len` is the most tokens that may have to run in one prefill chunk."""
        self.num_pages = num_pages
        self.page_size = page_size
        self.window = window
        self.chunked = chunked
        self.unchunked_len = unchunked_len
        visible_len = window - 1 if window else max_len
        self.reach = cdiv(visible_len, page_size)  # the most earlier pages that the tokens of a page attend to

        self.free = np.arange(num_pages, dtype=np.int32)[::-1].copy()  # a stack, so that a small load stays compact
        self.num_free = num_pages
        self.tree = RadixTree()
        self.lower_tier: LowerTier | None = None
        self.partly_written: set[bytes] = set()  # keys of cached pages whose last layers are not even queued yet

        self.table = np.zeros((num_rows, cdiv(max_len, page_size)), np.int32)
        self.first = np.zeros(num_rows, np.int64)  # each row's first column that still has a page
        self.counts = np.zeros(num_rows, np.int64)  # each row's number of columns, counted from column 0
        self.shared: list[list[bytes]] = [[] for _ in range(num_rows)]  # the keys of each row's shared columns
        self.num_shared = np.zeros(num_rows, np.int64)

    @property
    def available(self) -> int:
        """The number of pages that are free or can be evicted."""
        return self.num_free + len(self.tree.unlocked)

    def first_visible(self, columns: Any) -> Any:
        """Return the first column that the tokens of a column attend to, for one column or an array of them."""
        if self.chunked:
            chunk_starts = columns * self.page_size // self.window * self.window
            return chunk_starts // self.page_size
        return np.maximum(columns - self.reach, 0)

    def resumable(self, keys: Sequence[bytes]) -> np.ndarray:
        """Return, for each number of leading pages from 0 to `len(keys)`, whether a request can resume after them."""
        if not self.window:
            return np.arange(len(keys) + 1) <= self.tree.match(keys)
        return self.resumable_with([key in self.tree.pages for key in keys])

    def resumable_with(self, is_cached: Sequence[bool]) -> np.ndarray:
        """Return the same as `resumable`, given whether each page is cached. No visible page may be missing."""
        num_missing = np.logical_not([True, *is_cached]).cumsum()
        window_starts = self.first_visible(np.arange(len(num_missing)))
        return num_missing == num_missing[window_starts]

    def room(self, row: int) -> int:
        """Return the length in tokens that a row can grow to."""
        return int(self.counts[row] + self.available) * self.page_size

    def share(self, row: int, keys: list[bytes]) -> None:
        """Start an empty row with the cached pages of a prefix hit, and lock them."""
        first = int(self.first_visible(len(keys)))
        self.table[row, first : len(keys)] = self.tree.lock(keys[first:])
        self.first[row] = first
        self.counts[row] = len(keys)
        self.num_shared[row] = len(keys)
        self.shared[row] = keys

    def admit(self, row: int, length: int, spare: int, cached: int) -> bool:
        """After `share`, allocate the pages of a prompt, or of its first window. Return whether they fitted.

        `spare` pages must be left over. `cached` is the longest prefix, in tokens, that any cache group has; only the
        allocator of recurrent states (states.py) reads it.
        """
        if self.window:
            first_window_len = (self.first[row] + self.reach + 1) * self.page_size + self.unchunked_len
            length = min(length, first_window_len)
        return self.grow(np.array([row]), np.array([length]), spare) is not None

    def slide(self, rows: np.ndarray, lengths: np.ndarray) -> None:
        """Give up the pages that have left the window of rows whose steps have settled up to these lengths."""
        old_first = self.first[rows]
        num_shared = self.num_shared[rows]
        self.first[rows] = new_first = np.maximum(self.first_visible(lengths // self.page_size), old_first)
        first_private = np.maximum(old_first, num_shared)
        self._free_pages(self.table[ranges(rows, first_private, np.maximum(new_first - first_private, 0))])
        # This loop runs only while a window passes over its prompt.
        for i in np.flatnonzero(np.minimum(new_first, num_shared) > old_first).tolist():
            self.tree.unlock(self.shared[rows[i]][old_first[i] : new_first[i]])

    def grow(self, rows: np.ndarray, lengths: np.ndarray, spare: int = 0) -> PageWrites | None:
        """Allocate the pages that rows need for these lengths, evicting cached ones if necessary.

        Return the new entries of the table. If `spare` pages would not be left, allocate none and return None.
        """
        num_missing = np.maximum(cdiv(lengths, self.page_size) - self.counts[rows], 0)
        total = int(num_missing.sum())
        if total + spare > self.available:
            return None
        cells = ranges(rows, self.counts[rows], num_missing)
        self.table[cells] = page_ids = self.take(total)
        self.counts[rows] += num_missing
        return PageWrites(*cells, page_ids)

    def take(self, count: int) -> np.ndarray:
        """Remove `count` pages from the free list for a new owner. At least so many must be `available`."""
        if count > self.num_free:
            self.evict(count - self.num_free)
        self.num_free -= count
        return self.free[self.num_free : self.num_free + count][::-1].copy()

    def evict(self, count: int) -> None:
        """Move the `count` least recently used pages from the radix cache to the free list."""
        if self.lower_tier:
            self.lower_tier.on_evict(list(islice(self.tree.unlocked, count)))
        self._free_pages(self.tree.evict(count))

    def roll_back(self, rows: np.ndarray, lengths: np.ndarray) -> None:
        """Free the rows' private pages beyond these lengths."""
        num_kept = np.minimum(cdiv(lengths, self.page_size), self.counts[rows])
        self._free_pages(self.table[ranges(rows, num_kept, self.counts[rows] - num_kept)])
        self.counts[rows] = num_kept

    def publish(self, row: int, keys: Sequence[bytes]) -> None:
        """Insert a running row's leading pages into the radix tree, up to the first that another row has inserted."""
        shared = self.shared[row]
        shared += keys[len(shared) : self.first[row]]  # these columns have already left the window
        for column in range(len(shared), len(keys)):
            if keys[column] in self.tree.pages:
                break
            self.tree.pages[keys[column]] = int(self.table[row, column])
            self.tree.lock([keys[column]])
            shared.append(keys[column])
        self.num_shared[row] = len(shared)

    def release(self, row: int, keys: Sequence[bytes] = ()) -> None:
        """Empty a row that no step touches any more. Its pages that have `keys` stay cached, and the rest are freed."""
        locked_keys = self.shared[row][self.first[row] :]
        first_private = max(self.first[row], self.num_shared[row])
        private_pages = self.table[row, first_private : self.counts[row]].tolist()
        new_keys = keys[first_private:]

        duplicates = []
        for key, page_id in zip(new_keys, private_pages, strict=False):
            if self.tree.pages.setdefault(key, page_id) != page_id:  # another row has cached the same tokens
                duplicates.append(page_id)
        self._free_pages(duplicates + private_pages[len(new_keys) :])
        # Unlocking the whole path at once puts it into the eviction order with its leaf first.
        self.tree.lock(new_keys)
        self.tree.unlock([*locked_keys, *new_keys])

        self.first[row] = self.counts[row] = self.num_shared[row] = 0
        self.shared[row] = []
        if self.lower_tier and keys:
            self.lower_tier.on_release(keys)

    def discard(self, row: int) -> None:
        """Empty a row whose pages may hold NaN. Its shared pages leave the cache too, unless other rows hold them."""
        shared_keys = self.shared[row]
        self.release(row)
        if self.lower_tier:
            self.lower_tier.on_discard(shared_keys)
        self._free_pages(self.tree.forget(shared_keys))

    def forget(self, keys: Sequence[bytes]) -> None:
        """Evict these unlocked pages from the prefix cache, whatever their age."""
        if self.lower_tier:
            self.lower_tier.on_evict(keys)
        self._free_pages(self.tree.forget(keys))

    def flush(self) -> None:
        """Free every cached page that no row holds, without telling the lower tier."""
        self._free_pages(self.tree.evict(len(self.tree.unlocked)))

    def audit(self) -> None:
        """Raise `LeakError` unless every page has exactly one owner and every lock has a holder."""
        owned_pages = [*self.free[: self.num_free].tolist(), *self.tree.pages.values()]
        locks: Counter[bytes] = Counter()
        for row in range(len(self.shared)):
            keys, page_ids = self._holdings(row)
            if page_ids[: len(keys)] != [self.tree.pages.get(key) for key in keys]:
                raise LeakError(f"row {row} shares a page that the tree does not have")
            owned_pages += page_ids[len(keys) :]
            locks.update(keys)

        num_owners = np.bincount(owned_pages, minlength=self.num_pages)
        if wrong_pages := np.flatnonzero(num_owners != 1).tolist():
            raise LeakError(f"pages {wrong_pages[:8]} have no owner or several")
        unheld_keys = self.tree.pages.keys() - locks.keys()
        if locks != self.tree.locks or unheld_keys != self.tree.unlocked.keys():
            raise LeakError("the tree's locks differ from what rows hold")

    def _holdings(self, row: int) -> tuple[list[bytes], list[int]]:
        """Return the keys that a row has locked, and all of its page ids, with the locked pages first."""
        first = self.first[row]
        return self.shared[row][first:], self.table[row, first : self.counts[row]].tolist()

    def _free_pages(self, page_ids: Sequence[int] | np.ndarray) -> None:
        self.free[self.num_free : self.num_free + len(page_ids)] = page_ids
        self.num_free += len(page_ids)


def ranges(rows: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and column indices of `counts[i]` consecutive cells from `starts[i]` in each `rows[i]`."""
    ends = counts.cumsum()
    return rows.repeat(counts), (starts + counts - ends).repeat(counts) + np.arange(counts.sum())
