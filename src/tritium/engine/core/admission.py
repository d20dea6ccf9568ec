"""The interface of an admission stage: something that a request may have to wait for before it is scheduled.

A request passes a replica's stages in order, and then joins the scheduler's queue. To add a stage, subclass
`AdmissionStage` in engine/core/stages/, and list it in `build_stages` in engine/builder.py. That package's
docstring names a short one to copy.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

from tritium.batch.request import Plan, Request
from tritium.engine.core.job import Job


class StageOutcome(NamedTuple):
    """A stage's verdict on a request that waited in it. Unless the request has failed or finished, it moves on."""

    request: Request
    error: str | None = None  # why the request is aborted
    status_code: int | None = None  # the HTTP status of an error that is not the request's fault
    # The request moves on, but its caller gets no update until it has ended and the stage has given a second outcome.
    # A prefill server uses this to answer only once the pages have been handed over.
    withholds: bool = False


class AdmissionStage(ABC):
    """Keeps requests from the scheduler until a resource that they need is ready.

    A stage belongs to one replica, and runs on the core's thread. It never blocks that thread: slow work runs
    elsewhere, and sets the core's `wakeup` event when it is done. Only the first three methods must be written.
    """

    @abstractmethod
    def add(self, job: Job) -> bool:
        """Take in `job.request`. Return True if it may move on at once; otherwise `poll` gives its outcome later."""

    @abstractmethod
    def poll(self) -> Iterable[StageOutcome]:
        """Do a step's share of the work, and return the outcomes of the requests that have stopped waiting."""

    @abstractmethod
    def release(self, request: Request) -> None:
        """Free what a request holds or waits for, since it has finished or has been aborted.

        This may be called twice for a request, and for one that never reached this stage.
        """

    @property
    def idle(self) -> bool:
        """Whether the stage has no work that outlives its requests, such as writes to storage."""
        return True

    def can_restart(self, request: Request) -> bool:
        """Return whether a request could be released now and added again later, with nothing lost."""
        return True

    def prepare(self, plan: Plan | None) -> Plan | None:
        """Return the plan to launch, having started or attached what its requests need on the device."""
        return plan

    def pending_writes(self) -> list[Future[None]]:
        """Return the writes that must finish before `flush` can drop everything that is cached."""
        return []

    def flush(self, device_only: bool = False) -> None:  # noqa: B027
        """Drop what is cached and not in use. With `device_only`, keep what lies in host memory."""

    def switch_weights(self, weights_id: list[Any]) -> None:  # noqa: B027
        """Note that the model has new weights, which `weights_id` identifies in the keys of stored KV pages.

        The stage is idle and flushed. Raise `LeakError` if it still holds anything that the old weights computed.
        """

    def stats(self) -> dict[str, Any]:
        """Return counters for `Engine.stats`. Those of several replicas are added up."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Finish what is pending, and end the stage's threads."""
