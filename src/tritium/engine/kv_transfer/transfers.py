"""Copies pages between the device and the host's pools, a layer at a time, on a stream of their own."""

import mmap
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from tritium.batch.cache.tiers.hierarchy import Page
from tritium.batch.cache.tiers.host import HostTier, Moves
from tritium.batch.cache.tiers.page_format import decode_page, encode_page
from tritium.compiler.streams import Event
from tritium.engine.worker.kv_cache import CacheLayer, PendingCopies
from tritium.engine.worker.readout import upload
from tritium.engine.worker.runner import Runner
from tritium.errors import InputError
from tritium.kernels.step.page_copy import copy_pages

# From here on, overlapping the copies gains a step more than its graph does.
_LARGE_BYTES = 256 << 20


def page_words(layers: Sequence[CacheLayer], group: int) -> int:
    return sum(_words(pool).shape[1] for own, cache in layers if own == group for pool in cache)


def _words(pool: Tensor) -> Tensor:
    return pool.flatten(1).view(torch.int32)


class Transfers:
    """A host page holds all its layers in a row, so it is one piece for storage and for a peer."""

    def __init__(self, runner: Runner, layers: Sequence[CacheLayer], num_pages: Sequence[int]) -> None:
        self.runner, self.stream, self.copy = runner, runner.stream.beside(), runner.kernels.bind(copy_pages)
        self.pinned: list[Tensor] = []
        self.pools = [self._allocate(count, page_words(layers, group)) for group, count in enumerate(num_pages)]
        self.parts: list[tuple[int, list[tuple[Tensor, Tensor]]]] = []  # for each layer: (device, host) [pages, words]
        rest = list(self.pools)
        for group, cache in layers:
            self.parts.append((group, []))
            for pool in map(_words, cache) if group < len(rest) else ():
                self.parts[-1][1].append((pool, rest[group][:, : pool.shape[1]]))
                rest[group] = rest[group][:, pool.shape[1] :]
        self.in_flight: deque[tuple[list[Moves], Event]] = deque()
        self.events: list[Event] = []  # of the latest copies
        self.counts, self.started = Counter[str](), 0
        self._dry_run()

    def start(self, groups: Sequence[HostTier]) -> None:
        """Queue what the tiers have listed. It must come between a plan and its launch."""
        if any(batch := [tier.moves for tier in groups]):
            for tier in groups:
                tier.moves = Moves()
            self.move(batch)

    def move(self, batch: list[Moves]) -> None:
        sizes = [pool[0].nbytes for pool in self.pools]
        saved = sum(len(moves.saves) * size for moves, size in zip(batch, sizes, strict=True))
        loaded = sum(len(moves.loads) * size for moves, size in zip(batch, sizes, strict=True))
        self.counts.update(bytes_written=saved, bytes_read=loaded)
        if saved:
            self.stream.run(self.runner.stream.record().wait)  # a step in flight may still be filling them
        if saved or loaded:
            self.events = self._queue(batch)
        self.in_flight.append((batch, self.stream.record()))
        self.started += 1
        if any(moves.is_awaited for moves in batch):
            self.runner.kv_cache.hold_next_step(PendingCopies(self.events, saved + loaded >= _LARGE_BYTES))

    def export_page(self, namespace: bytes, page: Page) -> bytes:
        """A host page as a peer takes it. Any thread may call this and `import_page`."""
        return encode_page(namespace, page)

    def import_page(self, namespace: bytes, page: Page, encoded: bytes) -> bool:
        return decode_page(namespace, page, encoded)

    def landed(self, wait: bool = False) -> Iterator[list[Moves]]:
        while self.in_flight and (wait or self.in_flight[0][1].query()):
            batch, event = self.in_flight.popleft()
            event.synchronize()
            yield batch

    def close(self) -> None:
        self.stream.record().synchronize()
        while self.pinned:
            torch.cuda.cudart().cudaHostUnregister(self.pinned.pop().data_ptr())

    def _queue(self, batch: list[Moves]) -> list[Event]:
        lists = [((moves.saves, True), (list(moves.loads.items()), False)) for moves in batch]
        copies: list[list[tuple[Tensor, Tensor, bool]]] = [[] for _ in batch]

        def send_ids() -> None:
            for own, listed in zip(copies, lists, strict=True):
                own += [(*self._ids(pairs), to_host) for pairs, to_host in listed if pairs]

        def copy_layer(group: int, parts: list[tuple[Tensor, Tensor]]) -> None:
            with self.runner.compilations.noting():
                for pool, host in parts:
                    for pool_ids, host_ids, to_host in copies[group]:
                        self.copy(pool, pool_ids, host, host_ids, to_host)

        self.stream.run(send_ids)
        events = []
        for group, parts in self.parts:
            self.stream.run(partial(copy_layer, group, parts))
            events.append(self.stream.record())
        return events

    def _ids(self, pairs: Sequence[tuple[int, int]]) -> tuple[Tensor, Tensor]:
        near, far = (
            upload(each, self.runner.kv_cache.caches[0][0][0], torch.int32) for each in zip(*pairs, strict=True)
        )
        return near, far

    def _dry_run(self) -> None:
        """A pool's last page is spare, and the host's are still empty."""
        with self.runner.compilations.dry_running():
            for pool, host in (part for _, parts in self.parts for part in parts):
                for to_host in True, False:
                    pool_ids, host_ids = self._ids([(len(pool) - 1, 0)])
                    self.copy(pool, pool_ids, host, host_ids, to_host)
        self.runner.stream.record().synchronize()
        self.runner.compilations.mark_started()

    def _allocate(self, pages: int, words: int) -> Tensor:
        """torch's pinned allocator would round the size up to a power of two, and keep the memory after shutdown."""
        if not words:  # a stage of a pipeline that has no layer of this group
            return torch.empty(pages, 0, dtype=torch.int32)
        try:
            memory = mmap.mmap(-1, 4 * pages * words, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise InputError(f"the host's KV pool cannot be allocated ({error}); lower hicache_size") from None
        pool = torch.frombuffer(memory, dtype=torch.int32).view(pages, words)
        if self.runner.kernels.device.type == "cuda":
            if int(torch.cuda.cudart().cudaHostRegister(pool.data_ptr(), pool.nbytes, 0)):
                self.close()
                raise InputError(f"{pool.nbytes / 1e9:.1f} GB of host memory cannot be pinned; lower hicache_size")
            self.pinned.append(pool)
        return pool
