"""The stage before the scheduler in which a request waits for its pages, and the upkeep of the tiers between steps.

A request's way through it is a generator, which yields a test of whether it can go on. Nothing here waits.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch

from tritium.batch.cache.tiers.hierarchy import Claim, Hierarchy, Page
from tritium.batch.cache.tiers.host import HostTier
from tritium.batch.cache.tiers.store import Store
from tritium.batch.request import Plan, Request
from tritium.batch.scheduler import Scheduler
from tritium.engine.config.options import Options
from tritium.engine.kv_transfer.settings import host_pages, namespace, open_storage
from tritium.engine.kv_transfer.transfers import Transfers, page_words
from tritium.engine.worker.kv_cache import CacheLayer
from tritium.engine.worker.runner import Runner
from tritium.kernels.runtime.language import cdiv

_NAP_SECONDS = 0.002  # when nothing can run
_TIMED_TOKENS = 4096  # a read gets the timeout for each so many
_MOST_WRITES = 4096  # that wait for storage
_FIGURES = "hit_tokens", "bytes_read", "bytes_written", "errors"

Made = TypeVar("Made")
Flow = Generator[Callable[[], object], None, Made]


@dataclass
class Visit:
    """A request, until it is first admitted."""

    claim: Claim | None = None
    gains: Counter[str] = field(default_factory=Counter)  # the pages by which each tier lengthened its hit


def open_movers(
    options: Options,
    runner: Runner,
    layers: Sequence[CacheLayer],
    device_pages: Sequence[int],
    identity: dict[str, Any],
) -> tuple[Transfers, Store | None]:
    """What moves this device's pages: to the host's pools, and from there to storage."""
    storage, ranks = open_storage(options), runner.kernels.ranks
    sizes = [4 * page_words(layers, group) for group in range(len(device_pages))]
    transfers = Transfers(runner, layers, ranks.least(host_pages(options, device_pages, sizes)))
    return transfers, Store(storage, namespace(identity)) if storage else None


class Tiers:
    def __init__(
        self,
        options: Options,
        scheduler: Scheduler,
        transfers: Transfers,
        store: Store | None,
        identity: dict[str, Any],
    ) -> None:
        self.scheduler, self.identity, self.namespace = scheduler, identity, namespace(identity)
        self.page_size, self.timeout = scheduler.limits.page_size, options.hicache_prefetch_timeout
        self.threshold = max(cdiv(options.hicache_prefetch_threshold, self.page_size), 1)
        ledgers, self.transfers, self.store = scheduler.growing, transfers, store
        policy, self.groups = options.hicache_write_policy if options.enable_hierarchical_cache else None, []
        for ledger, pool in zip(ledgers, self.transfers.pools, strict=True):
            ledger.below = tier = HostTier(ledger, pool.view(torch.uint8).numpy(), policy)
            self.groups.append(tier)
        self.hierarchy, scheduler.restore = Hierarchy(self.groups), self._restore
        self.flows: dict[Request, tuple[Flow[None], Callable[[], object]]] = {}
        self.visits: dict[Request, Visit] = {}
        self.line: deque[Request] = deque()  # of those that want host pages
        self.writes: deque[tuple[Future[None], Callable[[], None]]] = deque()
        self.cleanups: dict[Future[Any], Callable[[], object]] = {}
        self.counts = {tier: Counter[str]() for tier in ("device", "host", "storage", "peer")}
        self.woken, self.late_reads = threading.Event(), 0

    @property
    def is_moving(self) -> bool:
        return bool(self.transfers.in_flight) or any(tier.moves for tier in self.groups)

    @property
    def idle(self) -> bool:
        return not (self.flows or self.writes or self.cleanups or self.is_moving)

    def add(self, request: Request, flow: Flow[None]) -> None:
        self.visits[request] = Visit()
        self._resume(request, flow)

    def release(self, request: Request) -> None:
        """It has ended."""
        if request in self.flows:
            self.flows.pop(request)[0].close()
        if (visit := self.visits.pop(request, None)) and visit.claim:
            visit.claim.release()

    def advance(self, may_nap: bool) -> None:
        if may_nap and not self.idle and not any(tier.moves for tier in self.groups):
            self.woken.wait(_NAP_SECONDS)
        self.woken.clear()
        self._land()
        for request, (flow, can_go_on) in list(self.flows.items()):
            if can_go_on():
                del self.flows[request]
                self._resume(request, flow)
        if self.idle and not self.visits:
            for tier in self.groups:
                tier.check_idle()

    def move(self, plan: Plan | None) -> None:
        """Start the copies that planning called for."""
        for _, request, _, length, _ in plan.admissions if plan else ():
            if visit := self.visits.pop(request, None):
                self._admitted(visit, length // self.page_size)
        self.transfers.start(self.groups)

    def settle(self) -> Future[None] | None:
        """Finish the copies. Return the last write that storage has yet to finish."""
        self.transfers.start(self.groups)
        self._land(wait=True)
        return self.writes[-1][0] if self.writes else None

    def flush(self) -> None:
        self.settle()
        for tier in self.groups:
            tier.flush()

    def rename(self, weights: list[Any]) -> None:
        """For other weights, while it is idle: what storage and peers have of the old ones is then out of reach."""
        self.identity = self.identity | {"weights": weights}
        self.namespace = namespace(self.identity)
        if self.store:
            self.store.namespace = self.namespace

    def close(self) -> None:
        try:
            if (last := self.settle()) and self.store:
                self.store.finish(last)
        finally:
            self.transfers.close()
            if self.store:
                self.store.close()

    def stats(self) -> dict[str, dict[str, int]]:
        counts = {name: each.copy() for name, each in self.counts.items()}
        counts["host"].update(self.transfers.counts, errors=sum(tier.unsaved for tier in self.groups))
        counts["storage"].update(dict(self.store.counts) if self.store else {})
        figures = {tier: {name: own[name] for name in _FIGURES} for tier, own in counts.items()}
        figures["host"] |= {
            "pages_total": sum(len(tier.memory) for tier in self.groups),
            "pages_free": sum(len(tier.free) for tier in self.groups),
            "pages_cached": sum(len(tier.tree.unlocked) for tier in self.groups),
        }
        return figures

    def prefetch(self, request: Request) -> Flow[None]:
        """Read what storage adds to a request's hit. What has not come by the deadline is left to be computed."""
        if not (store := self.store) or store.is_resting:
            return
        keys = self.scheduler.prefix_keys(request, request.reusable_len)
        if len(keys) - self.hierarchy.depth(keys) < self.threshold:
            return
        absent = [(group, key) for key in keys for group, tier in enumerate(self.groups) if not tier.has(key)]
        finding = store.find(absent)
        try:
            if not (yield from self.until([finding], self.timeout)):
                return store.fail(TimeoutError(f"it did not answer in {self.timeout:g} seconds"))
        finally:
            finding.cancel()
        keys = keys[: self.hierarchy.depth(keys, finding.result())]
        if len(keys) - self.hierarchy.depth(keys) < self.threshold:
            return
        # One request reads at a time, so those that share a prefix read it once. If it is late, those behind give up.
        self.line.append(request)
        late = self.late_reads
        try:
            claim = yield from self.claim(request, self.hierarchy.needed(keys), lambda: self.late_reads > late)
            before = self.hierarchy.depth(keys)
            if self.late_reads == late and not store.is_resting:
                yield from self._read(store, claim, self.timeout * cdiv(len(keys) * self.page_size, _TIMED_TOKENS))
            self.visits[request].gains["storage"] += max(self.hierarchy.depth(keys) - before, 0)
        finally:
            self.line.remove(request)

    def claim(
        self, request: Request, needed: Sequence[Sequence[bytes]], gives_up: Callable[[], bool] = bool
    ) -> Flow[Claim]:
        """For a request in `line`: wait for its turn, and for room as long as any is sure to come free."""
        yield lambda: self.line[0] is request or gives_up()
        claim, deadline = Claim(self.groups, needed), time.monotonic() + self.timeout

        def is_room_coming() -> bool:
            has_writes = bool(self.writes or self.cleanups) and time.monotonic() < deadline
            return has_writes or self.is_moving or any(visit.claim for visit in self.visits.values())

        yield lambda: claim.fits() or not is_room_coming() or gives_up()
        self.visits[request].claim = claim
        return claim

    def until(self, futures: Sequence[Future[Any]], seconds: float = float("inf")) -> Flow[bool]:
        """Whether all were done in time."""
        deadline, left = time.monotonic() + seconds, list(futures)
        while left and time.monotonic() < deadline:
            left[-1].add_done_callback(lambda _: self.woken.set())
            yield lambda: left[-1].done() or time.monotonic() > deadline
            left[:] = [each for each in left if not each.done()]
        return not left

    def copies_landed(self) -> Flow[None]:
        """Those that are listed by now."""
        transfers = self.transfers
        count = transfers.started + any(tier.moves for tier in self.groups)
        yield lambda: transfers.started - len(transfers.in_flight) >= count

    def afterwards(self, future: Future[Any], cleanup: Callable[[], object]) -> None:
        if future.done():
            cleanup()
        else:
            self.cleanups[future] = cleanup

    def _read(self, store: Store, claim: Claim, seconds: float) -> Flow[None]:
        batches = store.read(claim.reserve())

        def land(pages: Sequence[Page], future: Future[Any]) -> None:
            claim.land(pages, () if future.cancelled() else future.result())

        try:
            if not (yield from self.until([future for _, future in batches], seconds)):
                self.late_reads += 1
                kind = OSError if any(future.done() for _, future in batches) else TimeoutError
                store.fail(kind(f"a read took more than {seconds:g} seconds"))
        finally:
            for pages, future in batches:
                future.cancel()
                self.afterwards(future, partial(land, pages, future))

    def _resume(self, request: Request, flow: Flow[None]) -> None:
        for can_go_on in flow:
            if not can_go_on():
                self.flows[request] = flow, can_go_on
                return

    def _restore(self, request: Request, keys: Sequence[bytes], spare: int) -> None:
        gain = self.hierarchy.restore(keys, len(request.tokens), spare)
        if visit := self.visits.get(request):
            visit.gains["host"] += gain

    def _admitted(self, visit: Visit, hit: int) -> None:
        """Each page of the hit counts for the farthest tier that it came from."""
        loaded = min(visit.gains["host"], hit)
        self.counts["device"]["hit_tokens"] += (hit - loaded) * self.page_size
        for tier in "peer", "storage", "host":
            self.counts[tier]["hit_tokens"] += (own := min(visit.gains[tier], loaded)) * self.page_size
            loaded -= own
        if visit.claim:
            visit.claim.release()

    def _land(self, wait: bool = False) -> None:
        for batch in self.transfers.landed(wait):
            for group, (tier, moves) in enumerate(zip(self.groups, batch, strict=True)):
                tier.landed(moves)
                for keys in moves.backups:
                    self._back_up(group, keys)
                if self.store and moves.spoilt:
                    self.writes.append((self.store.delete([(group, key) for key in moves.spoilt]), lambda: None))
        while self.writes and self.writes[0][0].done():
            self.writes.popleft()[1]()
        for future in [each for each in self.cleanups if each.done()]:
            self.cleanups.pop(future)()

    def _back_up(self, group: int, keys: list[bytes]) -> None:
        tier = self.groups[group]
        unlock = partial(tier.tree.unlock, keys)
        if self.store and keys and len(self.writes) < _MOST_WRITES:
            pages = [Page(group, key, tier.memory[tier.tree.pages[key]]) for key in keys]
            return self.writes.append((self.store.write(pages), unlock))
        if self.store and keys:
            self.store.fail(OSError(f"{_MOST_WRITES} writes are waiting"))
        unlock()
