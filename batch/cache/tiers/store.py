"""Asynchronous access to storage for the step loop. Its futures never raise: a fault makes a page a cache miss."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from tritium.batch.cache.tiers.hierarchy import Page
from tritium.batch.cache.tiers.page_format import decode_page, encode_page, page_name
from tritium.batch.cache.tiers.storage import Storage

_log = logging.getLogger("tritium")
_BATCH_BYTES = 8 << 20
_NUM_LOOKUP_THREADS = 4
_NUM_READ_THREADS = 16  # a disk needs many reads at once to reach its rate
_BACKOFF_SECONDS = 5  # how long storage is left alone after a timeout
_SHUTDOWN_WAIT_SECONDS = 10  # at shutdown, how long to wait for the next write to end

Result = TypeVar("Result")
Pairs = set[tuple[int, bytes]]  # (group, key)


class _Threads:
    """A thread pool that, unlike an executor, still takes work while Python exits.

    An engine may write its last pages at exit.
    """

    def __init__(self, count: int) -> None:
        self.queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self.threads = [threading.Thread(target=self._run, name="tritium-storage", daemon=True) for _ in range(count)]
        for thread in self.threads:
            thread.start()

    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self.queue.put((work, future))
        return future

    def stop(self) -> None:
        for _ in self.threads:
            self.queue.put(None)

    def _run(self) -> None:
        for work, future in iter(self.queue.get, None):
            if future.set_running_or_notify_cancel():
                future.set_result(work())


class Store:
    """Looks up, reads, writes and deletes pages in a `Storage`, on background threads."""

    def __init__(self, storage: Storage, namespace: bytes) -> None:
        self.storage = storage
        self.namespace = namespace
        self.finders = _Threads(_NUM_LOOKUP_THREADS)
        self.readers = _Threads(_NUM_READ_THREADS)
        self.writer = _Threads(1)
        self.counts = Counter[str]()
        self.lock = threading.Lock()
        self.has_warned = False
        self.rests_until = 0.0

    @property
    def is_resting(self) -> bool:
        """Whether storage is being left alone, because it timed out a moment ago."""
        return time.monotonic() < self.rests_until

    def find(self, pairs: Sequence[tuple[int, bytes]]) -> Future[Pairs]:
        """Start to look up (group, key) pairs. The future gives those that are stored."""
        return self.finders.submit(partial(self._find, pairs))

    def read(self, pages: Sequence[Page]) -> list[tuple[Sequence[Page], Future[Pairs]]]:
        """Start to read pages in batches, and return each batch with its future. A waiting batch can be cancelled."""
        return [(batch, self.read_batch(batch)) for batch in self._batches(pages)]

    def read_batch(self, pages: Sequence[Page]) -> Future[Pairs]:
        """Start to fill pages from storage. The future gives the (group, key) of those that were filled."""
        return self.readers.submit(partial(self._read, pages))

    def write(self, pages: Sequence[Page]) -> Future[None]:
        """Start to write those of the pages that storage lacks. Writes end in order."""
        return self.writer.submit(partial(self._write, pages))

    def delete(self, pairs: Sequence[tuple[int, bytes]]) -> Future[None]:
        """Start to delete pages, after the writes that are under way."""
        return self.writer.submit(partial(self._delete, pairs))

    def fail(self, error: Exception) -> None:
        """Count an error. It is logged once, and again only after a write has succeeded."""
        with self.lock:
            self.counts["errors"] += 1
            has_warned = self.has_warned
            self.has_warned = True
        if isinstance(error, TimeoutError):
            self.rest()
        if not has_warned:
            _log.warning("KV storage failed, so what it lacks is computed: %s", error)

    def rest(self) -> None:
        """Back off: leave storage alone for a few seconds."""
        self.rests_until = time.monotonic() + _BACKOFF_SECONDS

    def finish(self, write: Future[None]) -> None:
        """Wait for a write, as long as writing makes progress."""
        last_progress = None
        while not write.done():
            progress = self.counts["bytes_written"], self.writer.queue.qsize()
            if progress == last_progress:
                break
            last_progress = progress
            wait([write], _SHUTDOWN_WAIT_SECONDS)
        if not write.done():
            self.rests_until = float("inf")
            _log.warning(
                "KV storage wrote nothing for %g seconds, so the last pages are not stored", _SHUTDOWN_WAIT_SECONDS
            )

    def close(self) -> None:
        """Stop the threads once they have done their queued work."""
        for threads in self.finders, self.readers, self.writer:
            threads.stop()

    def _find(self, pairs: Sequence[tuple[int, bytes]]) -> Pairs:
        with self._catching_errors():
            is_stored = self.storage.exists(self._names(pairs), time.time_ns() // 1000)
            return {pair for pair, exists in zip(pairs, is_stored, strict=True) if exists}
        return set()

    def _read(self, pages: Sequence[Page]) -> Pairs:
        """Fill pages from storage, delete those that are damaged, and return the pairs that were filled."""
        filled: Pairs = set()
        with self._catching_errors():
            damaged = []
            for page, stored in zip(pages, self.storage.get(self._names(pages)), strict=True):
                if stored is None:
                    continue
                if decode_page(self.namespace, page, stored):
                    filled.add((page.group, page.key))
                    self._count("bytes_read", len(stored))
                else:
                    damaged += self._names([page])
                    self.fail(ValueError(f"page {damaged[-1]} is damaged"))
            if damaged:
                self.storage.delete(damaged)
        return filled

    def _write(self, pages: Sequence[Page]) -> None:
        """Write the pages that storage lacks, and mark the others as used."""
        if self.is_resting:
            return self.fail(OSError("it does not answer"))
        with self._catching_errors():
            used_at = time.time_ns() // 1000
            is_stored = self.storage.exists(self._names(pages), used_at)
            used_at -= sum(is_stored)  # later pages of a prefix count as older
            missing = [page for page, exists in zip(pages, is_stored, strict=True) if not exists]
            for batch in self._batches(missing):
                encoded = [encode_page(self.namespace, page) for page in batch]
                self.storage.set(self._names(batch), encoded, used_at)
                self._count("bytes_written", sum(map(len, encoded)))
                self.has_warned = False
                used_at -= len(batch)

    def _delete(self, pairs: Sequence[tuple[int, bytes]]) -> None:
        with self._catching_errors():
            self.storage.delete(self._names(pairs))

    def _batches(self, pages: Sequence[Page]) -> Iterator[Sequence[Page]]:
        max_page_bytes = max((len(page.memory) for page in pages), default=0)
        return batches(pages, max_page_bytes)

    def _names(self, pages: Sequence[Page | tuple[int, bytes]]) -> list[str]:
        return [page_name(self.namespace, group, key) for group, key, *_ in pages]

    def _count(self, name: str, amount: int) -> None:
        with self.lock:
            self.counts[name] += amount

    @contextmanager
    def _catching_errors(self) -> Iterator[None]:
        """Count and log any error of the block with `fail`, instead of raising it."""
        try:
            yield
        except Exception as error:
            self.fail(error)


def batches(pages: Sequence[Page], page_bytes: int) -> Iterator[Sequence[Page]]:
    """Split pages into batches of about `_BATCH_BYTES`."""
    size = max(_BATCH_BYTES // max(page_bytes, 1), 1)
    return (pages[start : start + size] for start in range(0, len(pages), size))
