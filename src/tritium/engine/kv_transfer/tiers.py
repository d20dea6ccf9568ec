"""One replica's KV cache tiers below the device: the host's pools and storage, and the copies between them.

batch/cache/tiers/ decides which pages move. This module starts those moves between steps, and notices when they end.

A *flow* is a generator that yields whenever its request must wait; see kv_transfer/flows.py. A copy has *landed* once
it has finished.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from tritium.batch.cache.pages import LeakError
from tritium.batch.cache.tiers.hierarchy import Hierarchy, Page, PageReservation
from tritium.batch.cache.tiers.host import HostTier
from tritium.batch.cache.tiers.private import PrivateTier
from tritium.batch.cache.tiers.store import Store
from tritium.batch.request import Plan, Request
from tritium.batch.scheduler import Scheduler
from tritium.engine.config.options import Options
from tritium.engine.kv_transfer.flows import Flow, FlowRunner
from tritium.engine.kv_transfer.identity import namespace
from tritium.engine.kv_transfer.movers import PageMovers

_MAX_PENDING_WRITES = 4096
_TIERS = ("device", "host", "storage", "peer")
_COUNTERS = ("hit_tokens", "bytes_read", "bytes_written", "errors")


@dataclass
class PendingRequest:
    """The tiers' state for a request, until the scheduler first admits it."""

    reservation: PageReservation | None = None  # the host pages that are held for it
    gained_pages: Counter[str] = field(default_factory=Counter)  # by which each tier has lengthened its prefix hit


class _StorageWrite(NamedTuple):
    """A write or a deletion that storage has yet to finish."""

    future: Future[None]
    unlock: Callable[[], None] | None  # frees the host pages that it reads


class CacheTiers:
    """Gives a scheduler's page allocators a host tier each, and keeps pages moving between device, host and storage."""

    def __init__(self, options: Options, scheduler: Scheduler, movers: PageMovers, wakeup: threading.Event) -> None:
        self.scheduler = scheduler
        self.movers = movers
        self.transfers = movers.transfers
        self.store: Store | None = movers.store
        self.identity = movers.identity
        self.page_size = scheduler.limits.page_size
        self.timeout = options.hicache_prefetch_timeout

        # A model that reads prompts whole resumes from no page, so its requests get no keys at all.
        self.has_private_pages = options.disable_radix_cache and not scheduler.limits.whole_prompts
        write_policy = options.hicache_write_policy if options.enable_hierarchical_cache else None
        self.groups: list[HostTier] = []  # one for each cache group
        for allocator, pool in zip(scheduler.growing, self.transfers.pools, strict=True):
            memory = pool.view(torch.uint8).numpy()
            tier: HostTier
            if self.has_private_pages:
                tier = PrivateTier(allocator, memory, self._scopes_in_transit)
            else:
                tier = HostTier(allocator, memory, write_policy)
            allocator.lower_tier = tier
            self.groups.append(tier)
        self.hierarchy = Hierarchy(self.groups)
        scheduler.restore = self._restore

        self.flows = FlowRunner(wakeup)
        self.pending: dict[Request, PendingRequest] = {}
        self.claim_queue: deque[Request] = deque()  # the requests that want host pages, which get them in order
        self.writes: deque[_StorageWrite] = deque()
        self.counts = {tier_name: Counter[str]() for tier_name in _TIERS}

    @property
    def has_unstarted_moves(self) -> bool:
        return any(tier.moves for tier in self.groups)

    @property
    def is_moving(self) -> bool:
        """Whether any copy between the device and the host is listed or under way."""
        return bool(self.transfers.in_flight) or self.has_unstarted_moves

    @property
    def idle(self) -> bool:
        return self.flows.idle and not self.writes and not self.is_moving

    # Between steps.

    def start_moves(self, plan: Plan | None) -> None:
        """Count the prefix hits of the requests that a plan admits, and start the copies that planning called for."""
        if plan:
            for admission in plan.admissions:
                if admission.request in self.pending:
                    self._count_hit(self.pending[admission.request], admission.length // self.page_size)
                    self.forget(admission.request)
        self.transfers.start(self.groups)

    def collect_finished(self, wait: bool = False) -> None:
        """Take in the copies, writes and reads that have ended. With `wait`, first wait for every started copy."""
        for batch in self.transfers.landed(wait):
            for group, (tier, moves) in enumerate(zip(self.groups, batch, strict=True)):
                tier.landed(moves)
                for keys in moves.backups:
                    self._write_to_storage(group, keys)
                if self.store and moves.discarded:
                    deletion = self.store.delete([(group, key) for key in moves.discarded])
                    self.writes.append(_StorageWrite(deletion, None))
        while self.writes and self.writes[0].future.done():
            write = self.writes.popleft()
            if write.unlock:
                write.unlock()
        self.flows.run_cleanups()

    def finish_moves(self) -> Future[None] | None:
        """Finish the copies between device and host. Return the last write that storage has yet to finish, if any."""
        self.transfers.start(self.groups)
        self.collect_finished(wait=True)
        return self.writes[-1].future if self.writes else None

    def forget(self, request: Request) -> None:
        """Release the host pages that were held for a request until its admission."""
        pending = self.pending.pop(request, None)
        if pending and pending.reservation:
            pending.reservation.release()

    def drop_private_pages(self) -> None:
        """Without a prefix cache, free the pages that have been handed over or are not needed any more."""
        for tier in self.groups:
            if isinstance(tier, PrivateTier):
                tier.drop_unused()

    def check_idle(self) -> None:
        """If nothing is under way, check that every host page is free or cached."""
        if self.idle and not self.pending:
            for tier in self.groups:
                tier.check_idle()

    # For flows.

    def reserve_host_pages(
        self, request: Request, keys: Sequence[bytes], gives_up: Callable[[], bool]
    ) -> Flow[PageReservation]:
        """Return a reservation of the host pages that a request needs to resume after `keys`.

        The request must be in `claim_queue`. It waits for its turn, and then for room, as long as any is sure to come
        free. The reservation may therefore not fit.
        """
        yield lambda: self.claim_queue[0] is request or gives_up()
        reservation = PageReservation(self.groups, self.hierarchy.needed(keys))
        deadline = time.monotonic() + self.timeout

        def is_room_coming() -> bool:
            waits_for_storage = bool(self.writes or self.flows.cleanups) and time.monotonic() < deadline
            has_other_reservations = any(pending.reservation for pending in self.pending.values())
            return waits_for_storage or self.is_moving or has_other_reservations

        yield lambda: reservation.fits() or not is_room_coming() or gives_up()
        self.pending[request].reservation = reservation
        return reservation

    def wait_for_copies(self) -> Flow[None]:
        """Wait until the copies that are listed by now have landed."""
        transfers = self.transfers
        num_batches = transfers.started + (1 if self.has_unstarted_moves else 0)
        yield lambda: transfers.started - len(transfers.in_flight) >= num_batches

    def note_gain(self, request: Request, tier_name: str, num_pages: int) -> None:
        """Record that storage or a peer has lengthened a request's prefix hit by `num_pages`."""
        self.pending[request].gained_pages[tier_name] += max(num_pages, 0)

    # The whole cache.

    def flush(self) -> None:
        """Empty the host's pools of all pages that are not in use."""
        self.finish_moves()
        for tier in self.groups:
            tier.flush()

    def switch_weights(self, weights_id: list[Any]) -> None:
        """Take the namespace of other weights, which puts what storage and peers have of the old ones out of reach."""
        if any(tier.tree.pages for tier in self.groups):
            raise LeakError("idle, yet host pages that the old weights computed are still held")
        self.identity = self.identity | {"weights": weights_id}
        if self.store:
            self.store.namespace = namespace(self.identity)

    def close(self) -> None:
        """Finish what is on its way to storage, and free the host's pools."""
        try:
            last_write = self.finish_moves()
            if last_write and self.store:
                self.store.finish(last_write)
        finally:
            self.movers.close()

    def stats(self) -> dict[str, dict[str, int]]:
        """Return the counters of each tier."""
        counts = {tier_name: tier_counts.copy() for tier_name, tier_counts in self.counts.items()}
        counts["host"].update(self.transfers.counts, errors=sum(tier.unsaved for tier in self.groups))
        if self.store:
            counts["storage"].update(dict(self.store.counts))
        stats = {}
        for tier_name, tier_counts in counts.items():
            stats[tier_name] = {name: tier_counts[name] for name in _COUNTERS}
        stats["host"] |= {
            "pages_total": sum(len(tier.memory) for tier in self.groups),
            "pages_free": sum(len(tier.free) for tier in self.groups),
            "pages_cached": sum(len(tier.tree.unlocked) for tier in self.groups),
        }
        return stats

    def _scopes_in_transit(self) -> set[bytes]:
        """Return the `page_scope` of each request that is being handed over, or waits for its first admission."""
        return {request.page_scope for request in (*self.flows.paused, *self.pending)}

    def _restore(self, request: Request, keys: Sequence[bytes], spare_pages: int) -> None:
        """Load the host pages that lengthen a request's prefix hit. The scheduler calls this before an admission."""
        num_loaded = self.hierarchy.restore(keys, len(request.tokens), spare_pages)
        if request in self.pending:
            self.pending[request].gained_pages["host"] += num_loaded

    def _count_hit(self, pending: PendingRequest, hit_pages: int) -> None:
        """Count each page of a prefix hit for the farthest tier that it came from."""
        num_loaded = min(pending.gained_pages["host"], hit_pages)
        self.counts["device"]["hit_tokens"] += (hit_pages - num_loaded) * self.page_size
        for tier_name in ("peer", "storage", "host"):
            num_pages = min(pending.gained_pages[tier_name], num_loaded)
            self.counts[tier_name]["hit_tokens"] += num_pages * self.page_size
            num_loaded -= num_pages

    def _write_to_storage(self, group: int, keys: list[bytes]) -> None:
        """Have storage write these locked host pages, and unlock them when it has, or at once if it cannot."""
        tier = self.groups[group]
        unlock = partial(tier.tree.unlock, keys)
        if not self.store or not keys:
            unlock()
        elif len(self.writes) >= _MAX_PENDING_WRITES:
            self.store.fail(OSError(f"{_MAX_PENDING_WRITES} writes are waiting"))
            unlock()
        else:
            pages = [Page(group, key, tier.memory[tier.tree.pages[key]]) for key in keys]
            self.writes.append(_StorageWrite(self.store.write(pages), unlock))
