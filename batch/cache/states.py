"""Allocates the states of recurrent layers, such as Mamba's, as pages.

A row's page table is sparse. It has the column that its next step starts from, and the last two columns of each step in
flight. A page whose positions have all run never changes. It is a *snapshot* of the state at a page boundary, which the
prefix cache and the tiers treat as any other page.

Each column of the table covers `page_size` token positions, and its page holds the state after the last of them that
has run. A step has *settled* once the scheduler has taken in its sampled tokens.
"""

from collections.abc import Sequence

import numpy as np

from tritium.batch.cache.pages import PageAllocator, ranges
from tritium.batch.limits import Limits
from tritium.batch.request import PageWrites
from tritium.kernels.runtime.language import cdiv

_NO_PAGE = -1
_CHUNK_PAGES = 2  # a prefill chunk writes its last state, and the state at its last page boundary


def allocator_for(limits: Limits, group: int, num_pages: int) -> PageAllocator:
    """Build the right kind of allocator for a cache group."""
    if group in limits.recurrent:
        return StateAllocator(num_pages, limits)
    max_len = limits.row_pages * limits.page_size
    unchunked_len = limits.max_len if limits.whole_prompts else limits.two_way_span
    window = limits.windows[group]
    chunked = group in limits.chunked
    return PageAllocator(num_pages, limits.page_size, limits.rows, max_len, window, unchunked_len, chunked)


class StateAllocator(PageAllocator):
    """The page table of a group of recurrent layers.

    A snapshot is left at the last page boundary of each prefill chunk, where a prompt branches off from cached ones,
    and at the last page boundary of a request's output when it ends or is retracted.
    """

    def __init__(self, num_pages: int, limits: Limits) -> None:
        super().__init__(num_pages, limits.page_size, limits.rows, limits.row_pages * limits.page_size, window=2)
        self.table.fill(_NO_PAGE)
        # A run of accepted draft tokens that is longer than a page may pass over a column without writing it.
        self.caches_output = not limits.draft or limits.draft.depth <= limits.page_size

        self.prompt_len = np.zeros(limits.rows, np.int64)
        self.planned_len = np.zeros(limits.rows, np.int64)  # tokens once all planned steps have run
        self.branch_len = np.zeros(limits.rows, np.int64)  # where the prompt branches off from cached ones, or 0
        # Whether a row's first column is a snapshot that the row itself does not need.
        self.has_spare_snapshot = np.zeros(limits.rows, bool)
        # Marks the pages that are no snapshot: a chunk ended inside them, and the next chunk skipped their boundary.
        self.is_incomplete = np.zeros_like(self.table, bool)
        self.locked: list[dict[int, bytes]] = [{} for _ in range(limits.rows)]  # each row's locked keys, by column
        self.unwritten: dict[bytes, int] = {}  # snapshots of steps that have not settled, and their rows

    @property
    def available(self) -> int:
        """The number of pages that are free, can be evicted, or are spare snapshots of running rows."""
        return super().available + int(self.has_spare_snapshot.sum())

    def room(self, row: int) -> int:
        """Return the length that a row's next chunk can reach. A chunk stops at the branch, to leave a snapshot."""
        max_len = super().room(row) if self.available < _CHUNK_PAGES else int(self.prompt_len[row])
        if self.planned_len[row] < self.branch_len[row]:
            return min(max_len, int(self.branch_len[row]))
        return max_len

    def share(self, row: int, keys: list[bytes]) -> None:
        """Start an empty row from the snapshot of the last key."""
        super().share(row, keys)
        self.shared[row] = keys[-1:]
        self.locked[row] = {len(keys) - 1: keys[-1]} if keys else {}
        self.num_shared[row] = len(self.locked[row])
        self.planned_len[row] = len(keys) * self.page_size

    def admit(self, row: int, length: int, spare: int, cached: int) -> bool:
        """Return whether a prompt can start. Its pages are allocated later, chunk by chunk.

        One kernel reads and writes the states, so a row cannot start from a snapshot in the step that writes it.
        """
        self.prompt_len[row] = length
        self.branch_len[row] = cached if cached + self.page_size < length else 0
        return self.available >= _CHUNK_PAGES + spare and self.unwritten.keys().isdisjoint(self.shared[row])

    def grow(self, rows: np.ndarray, lengths: np.ndarray, spare: int = 0) -> PageWrites | None:
        """Allocate as `PageAllocator.grow` does, except that a prefill chunk gets only its last two columns."""
        old_counts = self.counts[rows]
        is_prefill = lengths <= self.prompt_len[rows]
        first_written = np.where(is_prefill, cdiv(lengths, self.page_size) - _CHUNK_PAGES, 0)
        self.counts[rows] = np.maximum(old_counts, first_written)
        if (writes := super().grow(rows, lengths, spare)) is None:
            self.counts[rows] = old_counts
            return None
        skips_boundary = (old_counts <= first_written) & (self.planned_len[rows] % self.page_size > 0)
        self.is_incomplete[rows[skips_boundary], old_counts[skips_boundary] - 1] = True
        self.planned_len[rows] = lengths
        return writes

    def slide(self, rows: np.ndarray, lengths: np.ndarray) -> None:
        """Free the states of settled steps, except each row's current state and the snapshot before it."""
        current_columns = (lengths - 1) // self.page_size
        for i in np.flatnonzero(self.num_shared[rows]).tolist():  # only while a row passes over its prompt
            self._unlock_before(int(rows[i]), int(lengths[i]), int(current_columns[i]))
        old_first = self.first[rows]
        self.first[rows] = new_first = np.maximum(current_columns - 1, old_first)
        self._free_cells(ranges(rows, old_first, new_first - old_first))
        self.has_spare_snapshot[rows] = (new_first < current_columns) & (self.table[rows, new_first] != _NO_PAGE)

    def take(self, count: int) -> np.ndarray:
        """Take pages. Running rows give up their spare snapshots before the cache falls below a quarter of the pool."""
        num_evictable = max(len(self.tree.unlocked) - self.num_pages // 4, 0)
        if (shortfall := count - self.num_free - num_evictable) > 0:
            rows = np.flatnonzero(self.has_spare_snapshot)[:shortfall]
            self._free_cells((rows, self.first[rows]))
            self.has_spare_snapshot[rows] = False
        return super().take(count)

    def roll_back(self, rows: np.ndarray, lengths: np.ndarray) -> None:
        """Free the rows' states beyond these lengths."""
        num_kept = np.minimum(cdiv(lengths, self.page_size), self.counts[rows])
        self._free_cells(ranges(rows, num_kept, self.counts[rows] - num_kept))
        self.counts[rows] = num_kept

    def publish(self, row: int, keys: Sequence[bytes]) -> None:
        """Insert the snapshots of a planned step into the radix tree. They count as unwritten until it settles."""
        self.unwritten.update(dict.fromkeys(self._insert_snapshots(row, keys), row))

    def release(self, row: int, keys: Sequence[bytes] = ()) -> None:
        """Empty a row that no step touches any more. Its snapshots that have `keys` stay cached."""
        cacheable_keys = keys if self.caches_output else keys[: self.prompt_len[row] // self.page_size]
        self._insert_snapshots(row, cacheable_keys)
        num_columns = self.table.shape[1]
        self._unlock_before(row, num_columns * self.page_size, num_columns)
        self._free_cells((row, slice(self.first[row], self.counts[row])))

        self.first[row] = self.counts[row] = 0
        self.has_spare_snapshot[row] = False
        self.shared[row] = []
        if self.lower_tier and keys:
            self.lower_tier.on_release(keys)

    def _insert_snapshots(self, row: int, keys: Sequence[bytes]) -> list[bytes]:
        """Insert and lock a row's snapshots that the radix tree lacks, and return their keys."""
        cells = row, slice(self.first[row], len(keys))
        is_snapshot = (self.table[cells] != _NO_PAGE) & ~self.is_incomplete[cells]
        columns = self.first[row] + np.flatnonzero(is_snapshot)
        inserted = {column: keys[column] for column in columns.tolist() if keys[column] not in self.tree.pages}
        for column, key in inserted.items():
            self.tree.pages[key] = int(self.table[row, column])
        new_keys = list(inserted.values())
        self.tree.lock(new_keys)

        self.has_spare_snapshot[row] &= self.first[row] not in inserted
        self.locked[row] |= inserted
        self.shared[row] += new_keys
        self.num_shared[row] = len(self.locked[row])
        return new_keys

    def _unlock_before(self, row: int, settled_len: int, current_column: int) -> None:
        """Mark a row's snapshots up to `settled_len` as written, and unlock those before `current_column`.

        Earlier snapshots are unlocked first, so they are evicted first.
        """
        for column, key in sorted(self.locked[row].items()):
            if (column + 1) * self.page_size <= settled_len and self.unwritten.get(key) == row:
                del self.unwritten[key]
            if column < current_column:
                self.tree.unlock([self.locked[row].pop(column)])
                self.table[row, column] = _NO_PAGE
        self.num_shared[row] = len(self.locked[row])

    def _free_cells(self, cells: tuple[np.ndarray | int, np.ndarray | slice]) -> None:
        """Free the pages in these (rows, columns) of the table. Empty cells are skipped."""
        page_ids = self.table[cells]
        self._free_pages(page_ids[page_ids != _NO_PAGE])
        self.table[cells] = _NO_PAGE
        self.is_incomplete[cells] = False

    def _holdings(self, row: int) -> tuple[list[bytes], list[int]]:
        locked = self.locked[row]
        filled_columns = np.flatnonzero(self.table[row] != _NO_PAGE).tolist()
        private_columns = [column for column in filled_columns if column not in locked]
        return list(locked.values()), self.table[row, [*locked, *private_columns]].tolist()
