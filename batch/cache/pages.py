"""Who owns which page of a cache group: the free list, the prefix cache, or one table row."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Protocol

import numpy as np

from tritium.batch.cache.radix import RadixTree
from tritium.batch.request import PageWrites
from tritium.kernels.runtime.language import cdiv


class LeakError(AssertionError):
    """The books of pages or rows do not balance."""


class Below(Protocol):
    """What lies under a ledger's cache. It hears of pages while the tree still has them."""

    def kept(self, keys: Sequence[bytes]) -> None:
        """A row has ended, and left these cached, as far as its window reached."""

    def evicting(self, keys: Sequence[bytes]) -> None: ...

    def spoiling(self, keys: Sequence[bytes]) -> None: ...


class PageLedger:
    """A row's table begins with pages of the tree, which it holds locked; the rest are its own.

    With a window, a row lets go of the columns before its `first`. It keeps what its last page edge can see, so that
    a later request can resume there.
    """

    def __init__(
        self, num_pages: int, page_size: int, num_rows: int, max_len: int, window: int = 0, uncut: int = 0
    ) -> None:
        """So many tokens may have to run `uncut`, in one chunk."""
        self.num_pages, self.page_size, self.window, self.uncut = num_pages, page_size, window, uncut
        self.reach = cdiv((window - 1) if window else max_len, page_size)  # the earlier pages that a page's tokens see
        self.free = np.arange(num_pages, dtype=np.int32)[::-1].copy()  # a stack, so that a small load stays compact
        self.num_free = num_pages
        self.tree = RadixTree()
        self.table = np.zeros((num_rows, cdiv(max_len, page_size)), np.int32)
        self.first, self.counts, self.num_shared = np.zeros((3, num_rows), np.int64)
        self.shared: list[list[bytes]] = [[] for _ in range(num_rows)]
        self.below: Below | None = None
        self.partly_written: set[bytes] = set()  # keys of cached pages whose last layers are not even queued yet

    @property
    def available(self) -> int:
        return self.num_free + len(self.tree.unlocked)

    def resumable(self, keys: Sequence[bytes]) -> np.ndarray:
        """For each number of leading pages, 0 included, whether a row can go on from there."""
        if not self.window:
            return np.arange(len(keys) + 1) <= self.tree.match(keys)
        return self.resumable_with([key in self.tree.pages for key in keys])

    def resumable_with(self, present: Sequence[bool]) -> np.ndarray:
        absent = np.logical_not([True, *present]).cumsum()
        return absent == absent[np.maximum(np.arange(len(absent)) - self.reach, 0)]

    def room(self, row: int) -> int:
        """The length that the row can grow to."""
        return int(self.counts[row] + self.available) * self.page_size

    def share(self, row: int, keys: list[bytes]) -> None:
        """Start an empty row with cached pages."""
        self.first[row] = first = max(len(keys) - self.reach, 0)
        self.table[row, first : len(keys)] = self.tree.lock(keys[first:])
        self.counts[row], self.num_shared[row], self.shared[row] = len(keys), len(keys), keys

    def admit(self, row: int, length: int, spare: int, cached: int) -> bool:
        """After `share`: pages for a prompt, or for its first window. Some group has `cached` of its tokens."""
        if self.window:
            length = min(length, (self.first[row] + self.reach + 1) * self.page_size + self.uncut)
        return self.grow(np.array([row]), np.array([length]), spare) is not None

    def slide(self, rows: np.ndarray, lengths: np.ndarray) -> None:
        """Let go of what has left the window of rows whose steps have settled up to these lengths."""
        old, num_shared = self.first[rows], self.num_shared[rows]
        self.first[rows] = new = np.maximum(lengths // self.page_size - self.reach, old)
        own = np.maximum(old, num_shared)
        self._give_back(self.table[ranges(rows, own, np.maximum(new - own, 0))])
        for i in np.flatnonzero(np.minimum(new, num_shared) > old).tolist():  # only while it passes over a prompt
            self.tree.unlock(self.shared[rows[i]][old[i] : new[i]])

    def grow(self, rows: np.ndarray, lengths: np.ndarray, spare: int = 0) -> PageWrites | None:
        """Give rows the pages for these lengths, evicting if needed. If `spare` more would not be left, give none."""
        missing = np.maximum(cdiv(lengths, self.page_size) - self.counts[rows], 0)
        total = int(missing.sum())
        if total + spare > self.available:
            return None
        pages, places = self.take(total), ranges(rows, self.counts[rows], missing)
        self.table[places] = pages
        self.counts[rows] += missing
        return PageWrites(*places, pages)

    def take(self, count: int) -> np.ndarray:
        """Pages for a new owner. So many must be available."""
        if count > self.num_free:
            self.evict(count - self.num_free)
        self.num_free -= count
        return self.free[self.num_free : self.num_free + count][::-1].copy()

    def evict(self, count: int) -> None:
        if self.below:
            self.below.evicting(list(islice(self.tree.unlocked, count)))
        self._give_back(self.tree.evict(count))

    def roll_back(self, rows: np.ndarray, lengths: np.ndarray) -> None:
        """Free the rows' own pages beyond these lengths."""
        kept = np.minimum(cdiv(lengths, self.page_size), self.counts[rows])
        self._give_back(self.table[ranges(rows, kept, self.counts[rows] - kept)])
        self.counts[rows] = kept

    def publish(self, row: int, keys: Sequence[bytes]) -> None:
        """Hand the row's leading pages to the tree, up to the first that the tree has from another row."""
        shared = self.shared[row]
        shared += keys[len(shared) : self.first[row]]
        for column in range(len(shared), len(keys)):
            if keys[column] in self.tree.pages:
                break
            self.tree.pages[keys[column]] = int(self.table[row, column])
            self.tree.lock([keys[column]])
            shared.append(keys[column])
        self.num_shared[row] = len(shared)

    def release(self, row: int, keys: Sequence[bytes] = ()) -> None:
        """Empty a row that no step touches any more. Its pages with `keys` stay cached, unless they already are."""
        held, start = self.shared[row][self.first[row] :], max(self.first[row], self.num_shared[row])
        own, fresh = self.table[row, start : self.counts[row]].tolist(), keys[start:]
        kept = zip(fresh, own, strict=False)
        duplicates = [page for key, page in kept if self.tree.pages.setdefault(key, page) != page]
        self._give_back(duplicates + own[len(fresh) :])
        self.tree.lock(fresh)
        self.tree.unlock([*held, *fresh])
        self.first[row], self.counts[row], self.num_shared[row], self.shared[row] = 0, 0, 0, []
        if self.below and keys:
            self.below.kept(keys)

    def discard(self, row: int) -> None:
        """Empty a row whose pages may hold NaN. Those that no other row holds leave the cache too."""
        published = self.shared[row]
        self.release(row)
        if self.below:
            self.below.spoiling(published)
        self._give_back(self.tree.forget(published))

    def flush(self) -> None:
        self._give_back(self.tree.evict(len(self.tree.unlocked)))

    def audit(self) -> None:
        """Raise unless every page has exactly one owner and every lock has a holder."""
        owners = [*self.free[: self.num_free].tolist(), *self.tree.pages.values()]
        held = [self._holdings(row) for row in range(len(self.shared))]
        for row, (keys, pages) in enumerate(held):
            if pages[: len(keys)] != [self.tree.pages.get(key) for key in keys]:
                raise LeakError(f"row {row} shares a page that the tree does not have")
            owners += pages[len(keys) :]
        if wrong := np.flatnonzero(np.bincount(owners, minlength=self.num_pages) != 1).tolist():
            raise LeakError(f"pages {wrong[:8]} have no owner or several")
        locks = Counter(key for keys, _ in held for key in keys)
        if locks != self.tree.locks or self.tree.pages.keys() - locks.keys() != self.tree.unlocked.keys():
            raise LeakError("the tree's locks differ from what rows hold")

    def _holdings(self, row: int) -> tuple[list[bytes], list[int]]:
        """The keys that it has locked; and its pages, theirs first."""
        return self.shared[row][self.first[row] :], self.table[row, self.first[row] : self.counts[row]].tolist()

    def _give_back(self, pages: Sequence[int] | np.ndarray) -> None:
        self.free[self.num_free : self.num_free + len(pages)] = pages
        self.num_free += len(pages)


def ranges(rows: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (row, column) of `counts` consecutive columns from `starts`, for each row."""
    ends = counts.cumsum()
    return rows.repeat(counts), (starts + counts - ends).repeat(counts) + np.arange(counts.sum())
