"""Reads a request's prefix from storage into the host's pools, before the scheduler sees the request.

A *flow* is a generator that yields whenever its request must wait; see kv_transfer/flows.py. A prefix's *depth* is
how many of its leading pages are cached. A store *rests*, and is not asked, for a while after it has timed out.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from tritium.batch.cache.tiers.hierarchy import Page, PageReservation
from tritium.batch.cache.tiers.store import Pairs, Store
from tritium.batch.request import Request
from tritium.engine.config.options import Options
from tritium.engine.kv_transfer.flows import Flow
from tritium.engine.kv_transfer.tiers import CacheTiers
from tritium.kernels.runtime.language import cdiv

_TOKENS_PER_TIMEOUT = 4096  # `hicache_prefetch_timeout` is the time allowed for reading this many tokens


class Prefetcher:
    """Lengthens prefix hits with pages from storage. Pages that miss the deadline are computed instead."""

    def __init__(self, options: Options, tiers: CacheTiers) -> None:
        self.tiers = tiers
        self.timeout = options.hicache_prefetch_timeout
        self.min_pages = max(cdiv(options.hicache_prefetch_threshold, tiers.page_size), 1)  # that are worth a read
        self.num_late_reads = 0

    def prefetch(self, request: Request) -> Flow[None]:
        """Read the pages that storage adds to a request's prefix hit, if there are enough to be worth it."""
        tiers = self.tiers
        store = tiers.store
        if store is None or store.is_resting:
            return
        keys = tiers.scheduler.prefix_keys(request, request.reusable_len)
        if not self._is_worth_reading(keys):
            return
        keys = yield from self._find_stored_prefix(store, keys)
        if not self._is_worth_reading(keys):
            return

        # Requests read one at a time, in the order of `claim_queue`, so those that share a prefix read it once.
        # If a read misses its deadline, the requests behind it give up theirs.
        num_late_before = self.num_late_reads

        def gives_up() -> bool:
            return self.num_late_reads > num_late_before

        tiers.claim_queue.append(request)
        try:
            reservation = yield from tiers.reserve_host_pages(request, keys, gives_up)
            depth_before = tiers.hierarchy.depth(keys)
            if not gives_up() and not store.is_resting:
                seconds = self.timeout * cdiv(len(keys) * tiers.page_size, _TOKENS_PER_TIMEOUT)
                yield from self._read(store, reservation, seconds)
            tiers.note_gain(request, "storage", tiers.hierarchy.depth(keys) - depth_before)
        finally:
            tiers.claim_queue.remove(request)

    def _is_worth_reading(self, keys: Sequence[bytes]) -> bool:
        """Return whether the device and the host together lack enough of these pages."""
        return len(keys) - self.tiers.hierarchy.depth(keys) >= self.min_pages

    def _find_stored_prefix(self, store: Store, keys: list[bytes]) -> Flow[list[bytes]]:
        """Return the leading keys that all tiers together can supply, or none if storage does not answer in time."""
        tiers = self.tiers
        absent = [(group, key) for key in keys for group, tier in enumerate(tiers.groups) if not tier.has(key)]
        lookup = store.find(absent)
        try:
            is_in_time = yield from tiers.flows.wait_for([lookup], self.timeout)
        finally:
            lookup.cancel()
        if not is_in_time:
            store.fail(TimeoutError(f"it did not answer in {self.timeout:g} seconds"))
            return []
        return keys[: tiers.hierarchy.depth(keys, lookup.result())]

    def _read(self, store: Store, reservation: PageReservation, seconds: float) -> Flow[None]:
        """Fill a reservation's missing pages from storage, waiting for at most `seconds`."""
        flows = self.tiers.flows
        batches = store.read(reservation.reserve())
        reads = [read for _, read in batches]
        try:
            is_in_time = yield from flows.wait_for(reads, seconds)
            if not is_in_time:
                self.num_late_reads += 1
                # A store that has answered nothing is left alone for a while. One that is only slow is not.
                error_type = OSError if any(read.done() for read in reads) else TimeoutError
                store.fail(error_type(f"a read took more than {seconds:g} seconds"))
        finally:
            for pages, read in batches:
                read.cancel()
                flows.clean_up_after(read, partial(_commit_read, reservation, pages, read))


def _commit_read(reservation: PageReservation, pages: Sequence[Page], read: Future[Pairs]) -> None:
    """Put the pages that a read has filled in the host's cache, and free the other pages reserved for it."""
    reservation.land(pages, () if read.cancelled() else read.result())
