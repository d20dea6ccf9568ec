"""The admission stage in which a request waits for KV pages from storage or from a disaggregated peer.

A *flow* is a generator that yields whenever its request must wait; see kv_transfer/flows.py.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tritium.batch.request import Plan, Request
from tritium.engine.core.admission import AdmissionStage, StageOutcome
from tritium.engine.core.job import Job
from tritium.engine.kv_transfer.flows import Flow
from tritium.engine.kv_transfer.prefetch import Prefetcher
from tritium.engine.kv_transfer.room import Room
from tritium.engine.kv_transfer.tiers import CacheTiers, PendingRequest


class PageStage(AdmissionStage):
    """Brings a request's pages into the host's pools, from where its admission loads them as a prefix hit.

    `handover` returns the flow of a job that has a `bootstrap_room`. It is None without disaggregation.
    """

    def __init__(self, tiers: CacheTiers, prefetcher: Prefetcher, handover: Callable[[Job], Flow[None]] | None) -> None:
        self.tiers = tiers
        self.prefetcher = prefetcher
        self.handover = handover
        self.handing_over: set[Request] = set()

    def add(self, job: Job) -> bool:
        """Start a request's flow. One that has neither a peer nor storage to wait for moves on at once."""
        request = job.request
        self.tiers.pending[request] = PendingRequest()
        if self.handover and Room in job.attachments:
            self.tiers.flows.run(request, self._hand_over(request, self.handover(job)))
        elif self.tiers.store:
            self.tiers.flows.run(request, self._prefetch(request))
        else:
            return True
        return False

    def poll(self) -> list[StageOutcome]:
        self.tiers.collect_finished()
        outcomes = self.tiers.flows.poll()
        self.tiers.drop_private_pages()
        self.tiers.check_idle()
        return outcomes

    def release(self, request: Request) -> None:
        self.tiers.flows.cancel(request)
        self.tiers.forget(request)
        self.tiers.drop_private_pages()

    @property
    def idle(self) -> bool:
        return self.tiers.idle

    def can_restart(self, request: Request) -> bool:
        """A peer would not repeat its side of a hand-over."""
        return request not in self.handing_over

    def prepare(self, plan: Plan | None) -> Plan | None:
        self.tiers.start_moves(plan)
        return plan

    def pending_writes(self) -> list[Future[None]]:
        last_write = self.tiers.finish_moves()  # writes end in order
        return [last_write] if last_write else []

    def flush(self, device_only: bool = False) -> None:
        if not device_only:
            self.tiers.flush()

    def switch_weights(self, weights_id: list[Any]) -> None:
        self.tiers.switch_weights(weights_id)

    def stats(self) -> dict[str, Any]:
        return {"cache_tiers": self.tiers.stats()}

    def close(self) -> None:
        for request in list(self.tiers.flows.paused):
            self.release(request)
        self.tiers.close()

    def _hand_over(self, request: Request, flow: Flow[None]) -> Flow[None]:
        self.handing_over.add(request)
        try:
            yield from flow
        finally:
            self.handing_over.remove(request)

    def _prefetch(self, request: Request) -> Flow[None]:
        yield from self.prefetcher.prefetch(request)
        yield StageOutcome(request)
