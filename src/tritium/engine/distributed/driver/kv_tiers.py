"""The hierarchical KV cache across ranks. The driver keeps the index, and each rank holds and stores its own shard.

A page counts as moved, found or read only when every rank says so.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from tritium.batch.cache.tiers.hierarchy import Page
from tritium.batch.cache.tiers.host import PageMoves
from tritium.batch.cache.tiers.store import Pairs, Store, batches
from tritium.compiler.streams import HostEvent
from tritium.engine.distributed.commands import (
    Command,
    ExportShard,
    HostPage,
    ImportShard,
    MovePages,
    StorageStatus,
    UseStorageKeys,
    UseStoragePages,
)
from tritium.engine.distributed.driver.remote_runner import RemoteRunner
from tritium.engine.kv_transfer.transfers import StartedMoves, Transfers

_SHARD_SIZE = np.dtype("<u8")


class _AllAnswered(HostEvent):
    """An event that completes once all the ranks that were asked have answered."""

    def __init__(self, answers: list[Future[Any]]) -> None:
        self.answers = answers

    def query(self) -> bool:
        return all(answer.done() for answer in self.answers)

    def synchronize(self) -> None:
        for answer in self.answers:
            answer.result()


class RemoteTransfers(Transfers):
    """Has ranks copy KV pages. A page of the driver's pools holds only its own id, by which ranks find theirs."""

    def __init__(self, runner: RemoteRunner, num_pages: Sequence[int], page_bytes: Sequence[int]) -> None:
        self.workers = runner.workers
        self.ranks = runner.ranks
        self.page_bytes = page_bytes
        self.pools = [torch.arange(count, dtype=torch.int32)[:, None] for count in num_pages]
        self.in_flight = deque()
        self.counts = Counter()
        self.started = 0

    def move(self, batch: list[PageMoves]) -> None:
        for moves, page_bytes in zip(batch, self.page_bytes, strict=True):
            self.counts.update(bytes_written=len(moves.saves) * page_bytes, bytes_read=len(moves.loads) * page_bytes)
        answers = self.workers.ask(self.ranks, MovePages(batch))
        self.in_flight.append(StartedMoves(batch, _AllAnswered(answers)))
        self.started += 1

    def export_page(self, namespace: bytes, page: Page) -> bytes:
        """Return the sizes of the ranks' shards, and then the shards, each with its own name and checksum.

        A single rank's shard stands alone, as an engine of one device sends it.
        """
        answers = self.workers.ask(self.ranks, ExportShard(_host_page(page)))
        shards = [answer.result() for answer in answers]
        if len(shards) == 1:
            return shards[0]
        sizes = np.array([len(shard) for shard in shards], _SHARD_SIZE)
        return b"".join([sizes.tobytes(), *shards])

    def import_page(self, namespace: bytes, page: Page, encoded: bytes) -> bool:
        """Give each rank its shard of what `export_page` returned. Return whether all of them were intact."""
        if len(self.ranks) == 1:
            (answer,) = self.workers.ask(self.ranks, ImportShard(_host_page(page), encoded))
            return answer.result()
        sizes = np.frombuffer(encoded, _SHARD_SIZE, len(self.ranks))
        start = sizes.nbytes
        answers = []
        for rank, size in zip(self.ranks, sizes.tolist(), strict=True):
            answers += self.workers.ask([rank], ImportShard(_host_page(page), encoded[start : start + size]))
            start += size
        are_intact = [answer.result() for answer in answers]  # wait for all, so that none is still writing
        return all(are_intact)

    def close(self) -> None:
        """Do nothing: the pools end with their ranks."""


class RemoteStore(Store):
    """The driver's `Store`, which forwards each lookup, read and write to the stores of the ranks."""

    def __init__(self, runner: RemoteRunner, page_bytes: int) -> None:
        super().__init__(None, b"")  # type: ignore[arg-type]
        self.workers = runner.workers
        self.ranks = runner.ranks
        self.page_bytes = page_bytes
        self.reported_counts = {rank: Counter[str]() for rank in self.ranks}

    def _batches(self, pages: Sequence[Page]) -> Iterator[Sequence[Page]]:
        return batches(pages, self.page_bytes)

    def _find(self, pairs: Sequence[tuple[int, bytes]]) -> Pairs:
        return self._ask(UseStorageKeys("find", list(pairs)))

    def _read(self, pages: Sequence[Page]) -> Pairs:
        return self._ask(UseStoragePages("read", [_host_page(page) for page in pages]))

    def _write(self, pages: Sequence[Page]) -> None:
        for batch in self._batches(pages):  # so that `finish` sees progress
            self._ask(UseStoragePages("write", [_host_page(page) for page in batch]))

    def _delete(self, pairs: Sequence[tuple[int, bytes]]) -> None:
        self._ask(UseStorageKeys("delete", list(pairs)))

    def _ask(self, command: Command[StorageStatus]) -> Pairs:
        """Return the pages for which all ranks succeeded."""
        try:
            # Storage may be slow, and has deadlines of its own.
            answers = self.workers.ask(self.ranks, command, is_timed=False)
            statuses = [answer.result() for answer in answers]
        except RuntimeError:  # the ranks are gone, which the engine's loop reports
            return set()
        with self.lock:
            for rank, status in zip(self.ranks, statuses, strict=True):
                counts = Counter(status.counts)
                self.counts += counts - self.reported_counts[rank]
                self.reported_counts[rank] |= counts  # the maximum, since replies may arrive out of order
        if any(status.is_resting for status in statuses):
            self.rest()
        return set.intersection(*(status.succeeded for status in statuses))


def _host_page(page: Page) -> HostPage:
    page_id = int(page.memory.view(np.int32)[0])
    return HostPage(page.group, page.key, page_id)
