"""Storage as the step loop sees it: futures that never raise. A fault makes a page a miss."""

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
_FINDERS, _READERS = 4, 16  # a disk needs many reads at once to reach its rate
_REST_SECONDS = 5  # for which storage is left alone after it has not answered
_PATIENCE_SECONDS = 10  # at shutdown, for the next write to end

Done = TypeVar("Done")
Pairs = set[tuple[int, bytes]]  # (group, key)


class _Threads:
    """Unlike an executor's, they still take work while Python exits, which is when an engine may write its last."""

    def __init__(self, count: int) -> None:
        self.queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self.threads = [threading.Thread(target=self._run, name="tritium-storage", daemon=True) for _ in range(count)]
        for thread in self.threads:
            thread.start()

    def submit(self, work: Callable[[], Done]) -> Future[Done]:
        future: Future[Done] = Future()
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
    def __init__(self, storage: Storage, namespace: bytes) -> None:
        self.storage, self.namespace = storage, namespace
        self.finders, self.readers, self.writer = _Threads(_FINDERS), _Threads(_READERS), _Threads(1)
        self.counts, self.lock = Counter[str](), threading.Lock()
        self.has_warned, self.rests_until = False, 0.0

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self.rests_until

    def find(self, pairs: Sequence[tuple[int, bytes]]) -> Future[Pairs]:
        return self.finders.submit(partial(self._find, pairs))

    def read(self, pages: Sequence[Page]) -> list[tuple[Sequence[Page], Future[Pairs]]]:
        """Batches of the pages, each with those that it filled. One that has not begun can be cancelled."""
        return [(batch, self.read_batch(batch)) for batch in self._batches(pages)]

    def read_batch(self, pages: Sequence[Page]) -> Future[Pairs]:
        return self.readers.submit(partial(self._read, pages))

    def write(self, pages: Sequence[Page]) -> Future[None]:
        """Those that storage lacks. Writes end in order."""
        return self.writer.submit(partial(self._write, pages))

    def delete(self, pairs: Sequence[tuple[int, bytes]]) -> Future[None]:
        return self.writer.submit(partial(self._delete, pairs))

    def fail(self, error: Exception) -> None:
        """It is logged once, and again only after a write has worked."""
        with self.lock:
            self.counts["errors"] += 1
            has_warned, self.has_warned = self.has_warned, True
        if isinstance(error, TimeoutError):
            self.rest()
        if not has_warned:
            _log.warning("KV storage failed, so what it lacks is computed: %s", error)

    def rest(self) -> None:
        self.rests_until = time.monotonic() + _REST_SECONDS

    def finish(self, write: Future[None]) -> None:
        """Wait for it as long as writing gets on."""
        before = None
        while not write.done() and before != (before := (self.counts["bytes_written"], self.writer.queue.qsize())):
            wait([write], _PATIENCE_SECONDS)
        if not write.done():
            self.rests_until = float("inf")
            _log.warning("KV storage wrote nothing for %g seconds, so the last pages are not stored", _PATIENCE_SECONDS)

    def close(self) -> None:
        for threads in self.finders, self.readers, self.writer:
            threads.stop()

    def _find(self, pairs: Sequence[tuple[int, bytes]]) -> Pairs:
        with self._trying():
            found = self.storage.exists(self._names(pairs), time.time_ns() // 1000)
            return {pair for pair, exists in zip(pairs, found, strict=True) if exists}
        return set()

    def _read(self, pages: Sequence[Page]) -> Pairs:
        filled: Pairs = set()
        with self._trying():
            damaged = []
            for page, stored in zip(pages, self.storage.get(self._names(pages)), strict=True):
                if stored is not None and decode_page(self.namespace, page, stored):
                    filled.add(page[:2])
                    self._count("bytes_read", len(stored))
                elif stored is not None:
                    damaged += self._names([page])
                    self.fail(ValueError(f"page {damaged[-1]} is damaged"))
            if damaged:
                self.storage.delete(damaged)
        return filled

    def _write(self, pages: Sequence[Page]) -> None:
        if self.is_resting:
            return self.fail(OSError("it does not answer"))
        with self._trying():
            found = self.storage.exists(self._names(pages), used := time.time_ns() // 1000)
            used -= sum(found)
            for batch in self._batches([page for page, exists in zip(pages, found, strict=True) if not exists]):
                encoded = [encode_page(self.namespace, page) for page in batch]
                self.storage.set(self._names(batch), encoded, used)
                self._count("bytes_written", sum(map(len, encoded)))
                self.has_warned, used = False, used - len(batch)

    def _delete(self, pairs: Sequence[tuple[int, bytes]]) -> None:
        with self._trying():
            self.storage.delete(self._names(pairs))

    def _batches(self, pages: Sequence[Page]) -> Iterator[Sequence[Page]]:
        return batches(pages, max((len(page.memory) for page in pages), default=0))

    def _names(self, pages: Sequence[Any]) -> list[str]:
        return [page_name(self.namespace, *page[:2]) for page in pages]

    def _count(self, name: str, amount: int) -> None:
        with self.lock:
            self.counts[name] += amount

    @contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(error)


def batches(pages: Sequence[Page], page_bytes: int) -> Iterator[Sequence[Page]]:
    size = max(_BATCH_BYTES // max(page_bytes, 1), 1)
    return (pages[start : start + size] for start in range(0, len(pages), size))
