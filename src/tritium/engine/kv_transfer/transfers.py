"""Copies KV pages between the device and the host's pools, a layer at a time, on a stream of their own.

A copy has *landed* once it has finished.
"""

import mmap
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tritium.batch.cache.tiers.hierarchy import Page
from tritium.batch.cache.tiers.host import HostTier, PageMoves
from tritium.batch.cache.tiers.page_format import decode_page, encode_page
from tritium.compiler.streams import Event
from tritium.engine.worker.kv_cache import CacheLayer, PendingCopies
from tritium.engine.worker.readout import upload
from tritium.engine.worker.runner import Runner
from tritium.errors import InputError
from tritium.kernels.step.page_copy import copy_pages

_WORD_BYTES = 4  # pages are copied as int32, whatever their dtype
# From this size on, a step gains more by overlapping the copies layer by layer than by replaying its CUDA graph.
_OVERLAP_BYTES = 256 << 20


class StartedMoves(NamedTuple):
    """Copies that have been queued together, and the event that follows them."""

    batch: list[PageMoves]  # for each cache group
    landed: Event


class _PoolPair(NamedTuple):
    """One of a layer's pools, such as its keys, on both sides."""

    device: Tensor  # [device pages + 1, words]
    host: Tensor  # [host pages, words]: its columns of the cache group's host pool


class _LayerPools(NamedTuple):
    """The pools of one layer. There are none if its cache group has no host tier."""

    group: int
    pairs: list[_PoolPair]


class _PageIds(NamedTuple):
    """The pages of a cache group that are copied in one direction."""

    on_device: Tensor  # [pages]
    on_host: Tensor  # [pages]
    to_host: bool


def host_page_bytes(layers: Sequence[CacheLayer], group: int) -> int:
    """Return the size of a cache group's page over all its layers."""
    pools = [pool for layer in layers if layer.group == group for pool in layer.pools]
    return _WORD_BYTES * sum(_as_words(pool).shape[1] for pool in pools)


def _as_words(pool: Tensor) -> Tensor:
    """Return a view [pages, words] of a pool."""
    return pool.flatten(1).view(torch.int32)


class Transfers:
    """Owns one device's host pools, which have `num_pages` for each cache group, and copies pages to and from them.

    A host page holds all its layers in a row, so storage and peers take it as one piece.
    """

    def __init__(self, runner: Runner, layers: Sequence[CacheLayer], num_pages: Sequence[int]) -> None:
        self.runner = runner
        self.stream = runner.stream.beside()
        self.copy = runner.kernels.bind(copy_pages)
        self.pinned_pools: list[Tensor] = []
        self.pools = [  # for each cache group: [pages, words]
            self._allocate(count, host_page_bytes(layers, group)) for group, count in enumerate(num_pages)
        ]
        self.layers = self._pair_pools(layers)
        self.in_flight: deque[StartedMoves] = deque()
        self.started = 0  # batches of moves, since start
        self.layer_events: list[Event] = []  # of the latest copies
        self.counts = Counter[str]()
        self._warm_up()

    def start(self, groups: Sequence[HostTier]) -> None:
        """Queue the copies that the host tiers have listed. This must come between a plan and its launch."""
        batch = [tier.moves for tier in groups]
        if any(batch):
            for tier in groups:
                tier.moves = PageMoves()
            self.move(batch)

    def move(self, batch: list[PageMoves]) -> None:
        """Queue each cache group's copies. If the next step depends on any, make it wait for them."""
        saved_bytes = 0
        loaded_bytes = 0
        for moves, pool in zip(batch, self.pools, strict=True):
            saved_bytes += len(moves.saves) * pool[0].nbytes
            loaded_bytes += len(moves.loads) * pool[0].nbytes
        self.counts.update(bytes_written=saved_bytes, bytes_read=loaded_bytes)

        if saved_bytes:
            self.stream.run(self.runner.stream.record().wait)  # a step in flight may still be filling those pages
        if saved_bytes or loaded_bytes:
            self.layer_events = self._queue_copies(batch)
        self.in_flight.append(StartedMoves(batch, self.stream.record()))
        self.started += 1
        if any(moves.is_awaited for moves in batch):
            is_large = saved_bytes + loaded_bytes >= _OVERLAP_BYTES
            self.runner.kv_cache.hold_next_step(PendingCopies(self.layer_events, is_large))

    def landed(self, wait: bool = False) -> Iterator[list[PageMoves]]:
        """Yield the batches whose copies have ended, oldest first. With `wait`, wait for all of them."""
        while self.in_flight and (wait or self.in_flight[0].landed.query()):
            started = self.in_flight.popleft()
            started.landed.synchronize()
            yield started.batch

    def export_page(self, namespace: bytes, page: Page) -> bytes:
        """Return a host page, encoded for a peer. Any thread may call this."""
        return encode_page(namespace, page)

    def import_page(self, namespace: bytes, page: Page, encoded: bytes) -> bool:
        """Fill a host page from a peer's, and return whether that was intact. Any thread may call this."""
        return decode_page(namespace, page, encoded)

    def close(self) -> None:
        """Wait for the copies, and unpin the host's pools."""
        self.stream.record().synchronize()
        while self.pinned_pools:
            torch.cuda.cudart().cudaHostUnregister(self.pinned_pools.pop().data_ptr())

    def _allocate(self, num_pages: int, page_bytes: int) -> Tensor:
        """Return a host pool [pages, words], which is pinned beside a GPU.

        torch's pinned allocator would round the size up to a power of two, and keep the memory after shutdown.
        """
        if not page_bytes:  # a pipeline stage that has no layer of this cache group
            return torch.empty(num_pages, 0, dtype=torch.int32)
        try:
            memory = mmap.mmap(-1, num_pages * page_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise InputError(f"the host's KV pool cannot be allocated ({error}); lower hicache_size") from None
        pool = torch.frombuffer(memory, dtype=torch.int32).view(num_pages, page_bytes // _WORD_BYTES)
        if self.runner.kernels.device.type == "cuda":
            error_code = int(torch.cuda.cudart().cudaHostRegister(pool.data_ptr(), pool.nbytes, 0))
            if error_code:
                self.close()
                raise InputError(f"{pool.nbytes / 1e9:.1f} GB of host memory cannot be pinned; lower hicache_size")
            self.pinned_pools.append(pool)
        return pool

    def _pair_pools(self, layers: Sequence[CacheLayer]) -> list[_LayerPools]:
        """Give each layer's pools the next columns of their cache group's host pool."""
        next_column = [0] * len(self.pools)
        paired_layers = []
        for layer in layers:
            pairs = []
            if layer.group < len(self.pools):
                for pool in layer.pools:
                    device_pool = _as_words(pool)
                    start = next_column[layer.group]
                    stop = start + device_pool.shape[1]
                    pairs.append(_PoolPair(device_pool, self.pools[layer.group][:, start:stop]))
                    next_column[layer.group] = stop
            paired_layers.append(_LayerPools(layer.group, pairs))
        return paired_layers

    def _queue_copies(self, batch: list[PageMoves]) -> list[Event]:
        """Queue each layer's saves and then its loads. Return an event for each layer."""
        saves = [moves.saves for moves in batch]
        loads = [list(moves.loads.items()) for moves in batch]
        ids_by_group: list[list[_PageIds]] = [[] for _ in batch]

        def upload_ids() -> None:
            for group, group_ids in enumerate(ids_by_group):
                if saves[group]:
                    group_ids.append(self._upload_ids(saves[group], to_host=True))
                if loads[group]:
                    group_ids.append(self._upload_ids(loads[group], to_host=False))

        def copy_layer(layer: _LayerPools) -> None:
            with self.runner.compilations.counting():
                for pair in layer.pairs:
                    for ids in ids_by_group[layer.group]:
                        self.copy(pair.device, ids.on_device, pair.host, ids.on_host, ids.to_host)

        self.stream.run(upload_ids)
        events = []
        for layer in self.layers:
            self.stream.run(partial(copy_layer, layer))
            events.append(self.stream.record())
        return events

    def _upload_ids(self, pages: Sequence[tuple[int, int]], to_host: bool) -> _PageIds:
        """Return pairs of a device page and a host page as two tensors on the device."""
        device_ids, host_ids = zip(*pages, strict=True)
        any_pool = self.runner.kv_cache.caches[0][0][0]
        return _PageIds(upload(device_ids, any_pool, torch.int32), upload(host_ids, any_pool, torch.int32), to_host)

    def _warm_up(self) -> None:
        """Compile every copy kernel. This is safe: a device pool's last page is spare, and host pages are empty."""
        with self.runner.compilations.dry_running():
            for layer in self.layers:
                for pair in layer.pairs:
                    spare_page = len(pair.device) - 1
                    for to_host in (True, False):
                        ids = self._upload_ids([(spare_page, 0)], to_host)
                        self.copy(pair.device, ids.on_device, pair.host, ids.on_host, to_host)
        self.runner.stream.record().synchronize()
        self.runner.compilations.mark_started()
