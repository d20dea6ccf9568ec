"""The books of a group of recurrent states. A page holds the state after the last token written in its span.

A row's table is sparse. It has the column that its next step starts from, and the last two of each step in flight, so
a page whose span is complete never changes again: it is a snapshot, which the prefix cache and the tiers take as any
other page.
"""

from collections.abc import Sequence

import numpy as np

from tritium.batch.cache.pages import PageLedger, ranges
from tritium.batch.limits import Limits
from tritium.batch.request import PageWrites
from tritium.kernels.runtime.language import cdiv

_NO_PAGE = -1
_CHUNK_PAGES = 2  # its last state, and the one at its last edge


def ledger_for(limits: Limits, group: int, num_pages: int) -> PageLedger:
    if group in limits.recurrent:
        return StateLedger(num_pages, limits)
    length, uncut = limits.row_pages * limits.page_size, limits.max_len if limits.whole_prompts else limits.two_way_span
    return PageLedger(num_pages, limits.page_size, limits.rows, length, limits.windows[group], uncut)


class StateLedger(PageLedger):
    """Each chunk of a prompt leaves a snapshot at its last edge. So does the place where a prompt parts from cached
    ones, and a request's output when it ends or is retracted."""

    def __init__(self, num_pages: int, limits: Limits) -> None:
        super().__init__(num_pages, limits.page_size, limits.rows, limits.row_pages * limits.page_size, window=2)
        self.table.fill(_NO_PAGE)
        # A longer run of accepted drafts may pass over a column without writing it.
        self.keeps_output = not limits.draft or limits.draft.depth <= limits.page_size
        self.prompt_len, self.planned, self.branch = np.zeros((3, limits.rows), np.int64)
        self.has_edge = np.zeros(limits.rows, bool)  # its first column is a snapshot that it can do without
        self.is_cut = np.zeros_like(self.table, bool)  # a chunk ended inside it, and the next passed its edge by
        self.locked: list[dict[int, bytes]] = [{} for _ in range(limits.rows)]  # by column
        self.unwritten: dict[bytes, int] = {}  # snapshots of steps that have not settled, and their rows

    @property
    def available(self) -> int:
        return super().available + int(self.has_edge.sum())

    def room(self, row: int) -> int:
        room = super().room(row) if self.available < _CHUNK_PAGES else int(self.prompt_len[row])
        return min(room, int(self.branch[row])) if self.planned[row] < self.branch[row] else room

    def share(self, row: int, keys: list[bytes]) -> None:
        super().share(row, keys)
        self.shared[row], self.locked[row] = keys[-1:], {len(keys) - 1: keys[-1]} if keys else {}
        self.num_shared[row], self.planned[row] = len(self.locked[row]), len(keys) * self.page_size

    def admit(self, row: int, length: int, spare: int, cached: int) -> bool:
        """One kernel reads and writes the states, so a row cannot start from a snapshot in the step that makes it."""
        self.prompt_len[row], self.branch[row] = length, cached * (cached + self.page_size < length)
        return self.available >= _CHUNK_PAGES + spare and self.unwritten.keys().isdisjoint(self.shared[row])

    def grow(self, rows: np.ndarray, lengths: np.ndarray, spare: int = 0) -> PageWrites | None:
        counts, is_chunk = self.counts[rows], lengths <= self.prompt_len[rows]
        firsts = (cdiv(lengths, self.page_size) - _CHUNK_PAGES) * is_chunk
        self.counts[rows] = np.maximum(counts, firsts)
        if (writes := super().grow(rows, lengths, spare)) is None:
            self.counts[rows] = counts
        else:
            cut = (counts <= firsts) & (self.planned[rows] % self.page_size > 0)
            self.is_cut[rows[cut], counts[cut] - 1], self.planned[rows] = True, lengths
        return writes

    def slide(self, rows: np.ndarray, lengths: np.ndarray) -> None:
        sources = (lengths - 1) // self.page_size
        for i in np.flatnonzero(self.num_shared[rows]).tolist():  # only while it passes over a prompt
            self._unlock(int(rows[i]), int(lengths[i]), int(sources[i]))
        old = self.first[rows]
        self.first[rows] = new = np.maximum(sources - 1, old)
        self._free(ranges(rows, old, new - old))
        self.has_edge[rows] = (new < sources) & (self.table[rows, new] != _NO_PAGE)

    def take(self, count: int) -> np.ndarray:
        """Running rows give up their edges before the cache falls below a quarter of the pool."""
        if (short := count - self.num_free - max(len(self.tree.unlocked) - self.num_pages // 4, 0)) > 0:
            rows = np.flatnonzero(self.has_edge)[:short]
            self._free((rows, self.first[rows]))
            self.has_edge[rows] = False
        return super().take(count)

    def roll_back(self, rows: np.ndarray, lengths: np.ndarray) -> None:
        kept = np.minimum(cdiv(lengths, self.page_size), self.counts[rows])
        self._free(ranges(rows, kept, self.counts[rows] - kept))
        self.counts[rows] = kept

    def publish(self, row: int, keys: Sequence[bytes]) -> None:
        self.unwritten.update(dict.fromkeys(self._publish(row, keys), row))

    def release(self, row: int, keys: Sequence[bytes] = ()) -> None:
        self._publish(row, keys if self.keeps_output else keys[: self.prompt_len[row] // self.page_size])
        self._unlock(row, self.table.shape[1] * self.page_size, self.table.shape[1])
        self._free((row, slice(self.first[row], self.counts[row])))
        self.first[row], self.counts[row], self.has_edge[row], self.shared[row] = 0, 0, False, []
        if self.below and keys:
            self.below.kept(keys)

    def _publish(self, row: int, keys: Sequence[bytes]) -> list[bytes]:
        held = row, slice(self.first[row], len(keys))
        columns = self.first[row] + np.flatnonzero((self.table[held] != _NO_PAGE) & ~self.is_cut[held])
        fresh = {column: keys[column] for column in columns.tolist() if keys[column] not in self.tree.pages}
        self.tree.pages.update({key: int(self.table[row, column]) for column, key in fresh.items()})
        self.tree.lock(published := list(fresh.values()))
        self.has_edge[row] &= self.first[row] not in fresh
        self.locked[row] |= fresh
        self.shared[row] += published
        self.num_shared[row] = len(self.locked[row])
        return published

    def _unlock(self, row: int, settled: int, source: int) -> None:
        """Earlier snapshots go first, so they are evicted first."""
        for column, key in sorted(self.locked[row].items()):
            if (column + 1) * self.page_size <= settled and self.unwritten.get(key) == row:
                del self.unwritten[key]
            if column < source:
                self.tree.unlock([self.locked[row].pop(column)])
                self.table[row, column] = _NO_PAGE
        self.num_shared[row] = len(self.locked[row])

    def _free(self, places: tuple[np.ndarray | int, np.ndarray | slice]) -> None:
        pages = self.table[places]
        self._give_back(pages[pages != _NO_PAGE])
        self.table[places], self.is_cut[places] = _NO_PAGE, False

    def _holdings(self, row: int) -> tuple[list[bytes], list[int]]:
        locked, own = self.locked[row], np.flatnonzero(self.table[row] != _NO_PAGE).tolist()
        return list(locked.values()), self.table[row, [*locked, *(each for each in own if each not in locked)]].tolist()
