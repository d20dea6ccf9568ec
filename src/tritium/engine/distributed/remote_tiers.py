"""Cache tiers across ranks. The front keeps the books, and each rank has the pools and stores its own shard.

A page counts as moved, found or read only when every rank says so.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from tritium.batch.cache.tiers.hierarchy import Page
from tritium.batch.cache.tiers.host import Moves
from tritium.batch.cache.tiers.store import Pairs, Store, batches
from tritium.compiler.streams import HostEvent
from tritium.engine.distributed.remote import RemoteRunner
from tritium.engine.kv_transfer.transfers import Transfers


class _Answered(HostEvent):
    def __init__(self, answers: list[Future[Any]]) -> None:
        self.answers = answers

    def query(self) -> bool:
        return all(each.done() for each in self.answers)

    def synchronize(self) -> None:
        for each in self.answers:
            each.result()


class RemoteTransfers(Transfers):
    """A page of its pools holds only its own number, by which ranks find theirs."""

    def __init__(self, runner: RemoteRunner, num_pages: Sequence[int], page_bytes: Sequence[int]) -> None:
        self.workers, self.ranks, self.page_bytes = runner.workers, runner.ranks, page_bytes
        self.pools = [torch.arange(count, dtype=torch.int32)[:, None] for count in num_pages]
        self.in_flight, self.counts, self.started = deque(), Counter(), 0

    def move(self, batch: list[Moves]) -> None:
        for moves, size in zip(batch, self.page_bytes, strict=True):
            self.counts.update(bytes_written=len(moves.saves) * size, bytes_read=len(moves.loads) * size)
        listed = [[moves.saves, list(moves.loads.items()), moves.is_awaited] for moves in batch]
        self.in_flight.append((batch, _Answered(self.workers.ask(self.ranks, {"do": "move", "batch": listed}))))
        self.started += 1

    def export_page(self, namespace: bytes, page: Page) -> bytes:
        """Every rank's shard, each with its own name and checksum, after a list of their sizes."""
        shards = [each.result() for each in self.workers.ask(self.ranks, {"do": "shard", "page": _placed([page])[0]})]
        return b"".join([np.array([len(each) for each in shards], "<u8").tobytes(), *shards])

    def import_page(self, namespace: bytes, page: Page, encoded: bytes) -> bool:
        sizes, answers = np.frombuffer(encoded, "<u8", len(self.ranks)).tolist(), []
        for rank, (start, stop) in zip(self.ranks, pairwise(accumulate(sizes, initial=8 * len(sizes))), strict=True):
            answers += self.workers.ask(
                [rank], {"do": "shard", "page": _placed([page])[0], "given": encoded[start:stop]}
            )
        return all([each.result() for each in answers])  # noqa: C419  (none may still be writing)

    def close(self) -> None:
        """The pools end with their ranks."""


class RemoteStore(Store):
    """Its threads wait for the ranks' stores, where a store's own would wait for storage."""

    def __init__(self, runner: RemoteRunner, page_bytes: int) -> None:
        super().__init__(None, b"")  # type: ignore[arg-type]
        self.workers, self.ranks, self.page_bytes = runner.workers, runner.ranks, page_bytes
        self.reported = {rank: Counter[str]() for rank in self.ranks}

    def _batches(self, pages: Sequence[Page]) -> Iterator[Sequence[Page]]:
        return batches(pages, self.page_bytes)

    def _find(self, pairs: Sequence[tuple[int, bytes]]) -> Pairs:
        return self._ask("find", pairs)

    def _read(self, pages: Sequence[Page]) -> Pairs:
        return self._ask("read", _placed(pages))

    def _write(self, pages: Sequence[Page]) -> None:
        for batch in self._batches(pages):  # so that `finish` sees it get on
            self._ask("write", _placed(batch))

    def _delete(self, pairs: Sequence[tuple[int, bytes]]) -> None:
        self._ask("delete", pairs)

    def _ask(self, action: str, pages: Sequence[Any]) -> Pairs:
        """The pages for which all ranks succeeded. Storage may be slow, and has its own deadlines."""
        try:
            asked = self.workers.ask(self.ranks, {"do": "storage", "action": action, "pages": pages}, is_timed=False)
            answers = [each.result() for each in asked]
        except RuntimeError:  # the ranks are gone, which the loop reports
            return set()
        with self.lock:
            for rank, answer in zip(self.ranks, answers, strict=True):
                self.counts += Counter(answer["counts"]) - self.reported[rank]
                self.reported[rank] |= Counter(answer["counts"])
        if any(answer["is_resting"] for answer in answers):
            self.rest()
        return set.intersection(*({(group, key) for group, key in answer["found"]} for answer in answers))


def _placed(pages: Sequence[Page]) -> list[tuple[int, bytes, int]]:
    return [(group, key, int(memory.view(np.int32)[0])) for group, key, memory in pages]
