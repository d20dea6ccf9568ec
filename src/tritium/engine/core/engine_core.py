"""The engine's core: one loop that plans, launches and settles the steps of every replica.

The loop knows no feature. engine/builder.py gives each replica its admission stages, its step hooks and its runner.

To *settle* a step is to give its sampled tokens to the scheduler, as vLLM's `update_from_output` does. A *job* is one
sample of one prompt, from its submission to its last token.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, Protocol

from tritium.batch.request import Plan, Request
from tritium.engine.core.job import Job, abort_reason
from tritium.engine.core.job_table import JobTable
from tritium.engine.core.replica import Replica
from tritium.engine.core.step_log import StepLog, StepObserver, StepRecord
from tritium.errors import EngineError

PAUSE_MODES = "abort", "retract", "in_place"
_IDLE_WAIT_SECONDS = 0.002  # the longest wait while nothing can run; calls are served between two waits


class WorkerSignals(Protocol):
    """The signals with which devices, ranks and the stages' threads wake the core or make it fail."""

    wakeup: threading.Event  # set by any thread that has finished something the core may be waiting for
    lost: Future[None]  # fails once the engine cannot go on; any thread may fail it


class LockstepGroup(NamedTuple):
    """Replicas that take each step together, since they share collectives. Most groups have one replica."""

    replicas: Sequence[Replica]
    # Gives their plans the sizes that the collectives need. A replica that has no plan keeps None.
    align: Callable[[Sequence[Plan | None]], list[Plan | None]] | None = None


class Alarm(NamedTuple):
    """A function to call between two steps, once the core has launched `num_steps` since its start."""

    num_steps: int
    ring: Callable[["EngineCore"], None]


class EngineCore:
    """Routes jobs to replicas, and steps the replicas. One thread owns it; see `CoreThread`.

    `route` chooses a request's replica. `summarize` turns the replicas' counters into `Engine.stats`. `resources` is
    closed after the replicas.
    """

    def __init__(
        self,
        groups: Sequence[LockstepGroup],
        workers: WorkerSignals,
        job_table: JobTable,
        step_log: StepLog,
        route: Callable[[Request], Replica],
        summarize: Callable[[list[dict[str, Any]]], dict[str, Any]],
        resources: ExitStack,
    ) -> None:
        self.groups = groups
        self.replicas = [replica for group in groups for replica in group.replicas]
        self.wakeup = workers.wakeup
        self.lost = workers.lost
        self.job_table = job_table
        self.step_log = step_log
        self.route = route
        self.summarize = summarize
        self.resources = resources
        self.alarm: Alarm | None = None
        # Objects that features keep with the core, each under its own class. The core never reads them.
        self.attachments: dict[type, Any] = {}
        # Replicas have the same model and limits, so the first one's stand for all.
        self.scheduler = self.replicas[0].scheduler
        self.runner = self.replicas[0].runner

    # The loop.

    def step(self) -> None:
        """Launch the next step of every replica, and only then settle the steps before it."""
        has_progressed = False
        for group in self.groups:
            has_progressed |= self._launch(group)
        for replica in self.replicas:
            has_progressed |= replica.settle()
        if self.alarm and self.steps >= self.alarm.num_steps:
            ring = self.alarm.ring
            self.alarm = None
            ring(self)
        if not has_progressed and not self.idle:
            self._wait_for_wakeup()

    def _launch(self, group: LockstepGroup) -> bool:
        """Plan and launch a step on each replica of a group that has work. Return whether any had."""
        for replica in group.replicas:
            if not replica.waits_on_device and replica.must_wait():
                return False
        plans = [replica.plan() for replica in group.replicas]
        if not any(plans):
            return False
        if group.align:
            plans = group.align(plans)

        # No replica samples before all have launched, since their forward passes wait for each other.
        results = {}
        for replica, plan in zip(group.replicas, plans, strict=True):
            if plan:
                results[replica] = replica.runner.launch(plan, replica.scheduler.allocators)
        for replica in results:
            replica.sample(results[replica])
        return True

    def _wait_for_wakeup(self) -> None:
        """Wait a moment for another thread or process to finish something. Raise if the workers are lost."""
        self.wakeup.wait(_IDLE_WAIT_SECONDS)
        self.wakeup.clear()
        if self.lost.done():
            self.lost.result()

    def drain(self) -> None:
        """Wait for the steps in flight, and settle them."""
        for replica in self.replicas:
            replica.drain()

    @property
    def is_serving(self) -> bool:
        """Whether any job has started and not ended."""
        return any(replica.jobs for replica in self.replicas)

    @property
    def idle(self) -> bool:
        """Whether `step` has nothing to do. Jobs that wait because of `hold` or `pause` do not count."""
        return all(replica.idle for replica in self.replicas)

    # Jobs.

    @property
    def jobs(self) -> dict[Request, Job]:
        """Every open job, held ones included, by its current request."""
        jobs = {job.request: job for job in self.job_table.held}
        for replica in self.replicas:
            jobs |= replica.jobs
        return jobs

    def submit(self, jobs: Sequence[Job]) -> None:
        """Accept all the jobs, or raise and accept none."""
        self.job_table.add(jobs)
        if not self.job_table.is_holding and not self.job_table.is_paused:
            self._start(jobs)

    def abort(self, jobs: Iterable[Job], message: str, status_code: int | None = None) -> None:
        """End these jobs early. Those that have ended already are ignored."""
        for job in list(jobs):
            if job in self.job_table.held:
                job.request.finish_reason = abort_reason(message, status_code)
                self.job_table.remove(job)
                for hook in self.replicas[0].hooks:  # it may have run before a pause
                    hook.release(job)
                job.send()
            for replica in self.replicas:
                if job.request in replica.jobs:
                    replica.abort_job(job, message, status_code)

    def abort_by_id(self, name: str) -> None:
        """End the jobs that have this request id."""
        self.abort(self.job_table.by_name.get(name, ()), "aborted by abort_request")

    def refuse(self, reason: str | None) -> None:
        """Turn new jobs away with this reason. With None, accept them again."""
        self.job_table.refusal = reason
        self._start(self.job_table.take_startable())

    def hold(self, aborts: bool) -> None:
        """Keep new jobs waiting until `stop_holding`, so that the core goes idle. `aborts` ends the open ones."""
        self.job_table.is_holding = True
        if aborts:
            self.abort(self.jobs.values(), "aborted by abort_all_requests")
        if self.job_table.is_paused:  # the open jobs would never end
            self._withdraw_jobs()

    def stop_holding(self) -> None:
        """Start the jobs that have arrived since `hold`."""
        self.job_table.is_holding = False
        self._start(self.job_table.take_startable())

    def pause(self, mode: str) -> None:
        """Finish the steps that have been planned, and run no other until `resume`. New jobs wait.

        The open jobs end (abort), give up their pages (retract), or keep them (in_place).
        """
        self.job_table.is_paused = True
        if mode == "abort":
            self.abort(self.jobs.values(), "aborted by pause_generation")
        for replica in self.replicas:
            replica.scheduler.is_paused = True
        # A planner may still have parts of a step that it has not launched.
        while any(replica.scheduler.in_flight.any() for replica in self.replicas):
            self.step()
        self.drain()
        if mode == "retract" or self.job_table.is_holding:
            self._withdraw_jobs()

    def resume(self) -> None:
        """End a pause. The jobs that have no pages compute their prompts and outputs again."""
        self.job_table.is_paused = False
        for replica in self.replicas:
            replica.scheduler.is_paused = False
        self._start(self.job_table.take_startable())

    def _withdraw_jobs(self) -> None:
        """Take the jobs back from the replicas of a paused core, which then becomes idle."""
        self.job_table.hold_again([job for replica in self.replicas for job in replica.withdraw_jobs()])

    def _start(self, jobs: Sequence[Job]) -> None:
        """Give each job to the replica that `route` chooses."""
        for job in jobs:
            job.weight_version = self.job_table.weight_version
            self.route(job.request).start_job(job)

    # Caches.

    def pending_writes(self) -> list[Future[None]]:
        """Return the writes that must finish before `flush` can drop everything."""
        writes = []
        for replica in self.replicas:
            for stage in replica.stages:
                writes += stage.pending_writes()
        return writes

    def flush(self) -> bool:
        """Drop everything that is cached and not in use. Return False if running requests have kept some of it."""
        for replica in self.replicas:
            replica.flush()
        return not any(replica.scheduler.requests for replica in self.replicas)

    def flush_device(self) -> None:
        """Drop what is cached on the devices, and keep what lies in host memory. The core must be idle."""
        for replica in self.replicas:
            replica.flush(device_only=True)

    def switch_weights(self, weights_id: list[Any]) -> None:
        """Drop all that the old weights computed. The core must be idle; `weights_id` identifies the new weights."""
        for replica in self.replicas:
            replica.switch_weights(weights_id)

    def set_weight_version(self, version: str) -> None:
        """Label the weights, for the jobs that have started and for all later ones."""
        self.job_table.weight_version = version
        for replica in self.replicas:
            for job in replica.jobs.values():
                job.weight_version = version

    # Statistics, and the end.

    @property
    def steps(self) -> int:
        """The number of steps that all replicas have launched."""
        return sum(replica.steps for replica in self.replicas)

    @property
    def records(self) -> deque[StepRecord]:
        """The latest steps that have settled, oldest first."""
        return self.step_log.records

    def watch_steps(self, observer: StepObserver | None) -> None:
        """Show each step to `observer` as it settles, in place of any earlier observer."""
        self.step_log.observer = observer

    def stats(self) -> dict[str, Any]:
        """Return the statistics of `Engine.stats`, summed over the replicas."""
        stats = self.summarize([replica.stats() for replica in self.replicas])
        stats["waiting_requests"] += len(self.job_table.held)
        stats["paused"] = self.job_table.is_paused
        stats["weight_version"] = self.job_table.weight_version
        return stats

    def close(self) -> None:
        """Finish the stages' pending work, and end all threads and processes."""
        with self.resources, ExitStack() as stages:
            for replica in self.replicas:
                for stage in replica.stages:
                    stages.enter_context(suppress(EngineError))  # without its ranks, a stage has nothing to finish
                    stages.callback(stage.close)
