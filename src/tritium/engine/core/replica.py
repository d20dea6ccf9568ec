"""One scheduler with its runner: the unit that the core's loop plans, launches and settles."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tritium.batch.cache.pages import LeakError
from tritium.batch.request import Plan, Request
from tritium.batch.scheduler import Scheduler
from tritium.engine.core.admission import AdmissionStage, StageOutcome
from tritium.engine.core.job import Job, abort_reason
from tritium.engine.core.job_table import JobTable
from tritium.engine.core.readouts import deliver_pieces
from tritium.engine.core.step_hook import StepHook
from tritium.engine.core.step_log import StepLog, StepRecord
from tritium.engine.worker.interface import Result, StepRunner

Stage = TypeVar("Stage", bound=AdmissionStage)


class Planner(NamedTuple):
    """The function that plans a replica's next step, and how far it may run ahead of the device."""

    plan: Callable[[], Plan | None]
    depth: int  # the most steps that may be in flight
    plans_ahead: bool = True  # a row may be planned before its last token has settled


class Replica:
    """A scheduler, the runner that executes its plans, and the jobs that were routed to it.

    An engine has `dp_size` replicas. A job passes the admission `stages` in order, is scheduled, and stays here until
    it ends. The `hooks` run around each step.

    With `waits_on_device`, the runner drives a device of this process, and `settle` blocks on its oldest step when
    nothing else can be launched. Otherwise the steps run in other processes, whose answers wake the core.

    A step is *in flight* from its launch. It has *landed* once its result is on the host, and is *settled* once the
    scheduler has taken in its tokens.
    """

    def __init__(
        self,
        index: int,
        scheduler: Scheduler,
        runner: StepRunner,
        planner: Planner,
        stages: Sequence[AdmissionStage],
        hooks: Sequence[StepHook],
        job_table: JobTable,
        step_log: StepLog,
        waits_on_device: bool,
    ) -> None:
        self.index = index
        self.scheduler = scheduler
        self.runner = runner
        self.planner = planner
        self.stages = stages
        self.hooks = hooks
        self.job_table = job_table
        self.step_log = step_log
        self.waits_on_device = waits_on_device
        self.jobs: dict[Request, Job] = {}
        self.in_flight: deque[Result] = deque()  # launched and not settled, oldest first
        self.has_launched = False  # since the last call of `settle`
        self.steps = 0
        self.device_seconds = 0.0

    # The phases of a step.

    def plan(self) -> Plan | None:
        """Let the stages pass on the requests that are ready, and return the next step if anything can run."""
        if not self.stages:
            return self.planner.plan()
        self.poll_stages()
        plan = self.planner.plan()
        for stage in self.stages:
            plan = stage.prepare(plan)
        return plan

    def sample(self, result: Result) -> None:
        """Queue the sampling of a step whose forward pass the runner has launched. The step is then in flight."""
        for hook in self.hooks:
            hook.before_sampling(result, self)
        self.runner.finish(result)
        self.in_flight.append(result)
        self.has_launched = True
        self.steps += 1

    def settle(self) -> bool:
        """Settle the steps that have landed, and return whether there were any."""
        in_flight = self.in_flight
        has_settled = False
        if self.waits_on_device and in_flight and (not self.has_launched or len(in_flight) == self.planner.depth):
            self._settle_oldest()
            has_settled = True
        self.has_launched = False

        # A step that has already landed, as each has on a CPU, has no reason to wait.
        while in_flight and in_flight[0].landed.query():
            self._settle_oldest()
            has_settled = True
        if self.scheduler.idle:
            self.scheduler.check_idle()
        return has_settled

    def must_wait(self) -> bool:
        """Return whether a step must land before the next can be launched without blocking the core."""
        if len(self.in_flight) >= self.planner.depth:
            return True
        return bool(self.in_flight) and any(hook.would_block() for hook in self.hooks)

    def drain(self) -> None:
        """Wait for the steps in flight, and settle them."""
        while self.in_flight:
            self._settle_oldest()

    def _settle_oldest(self) -> None:
        """Wait for the oldest step in flight, give its tokens to the scheduler, and update the jobs."""
        result = self.in_flight.popleft()
        result.landed.synchronize()
        plan = result.plan
        seconds = result.started.elapsed_time(result.landed) / 1000
        self.device_seconds += seconds
        part, num_parts = plan.part
        if part < num_parts:  # only the last part of a split prefill samples
            return

        sampled = result.sampled.numpy()
        number = self.steps - len(self.in_flight)
        record = StepRecord(number, plan.tokens, result.shape.tokens, plan.rows.size, seconds, time.perf_counter())
        self.step_log.records.append(record)
        if self.step_log.observer:
            self.step_log.notify(plan, record, sampled, self.index * self.scheduler.limits.rows)

        for hook in self.hooks:
            hook.before_settle(result, self)
        if result.pieces:
            deliver_pieces(result, sampled, self.jobs)
        updated_requests = self.scheduler.settle(plan, sampled)
        for hook in self.hooks:
            hook.after_settle(result)

        for request in updated_requests:
            job = self.jobs[request]
            if request.row is None and not request.finish_reason:  # it failed, and is queued for another try
                job.prepare_retry()
            else:
                self._update(job)

    # The life of a job.

    def start_job(self, job: Job) -> None:
        """Take over a job, whose request enters the first admission stage."""
        self.jobs[job.request] = job
        self._admit(job, 0)

    def abort_job(self, job: Job, message: str, status_code: int | None = None) -> None:
        """End one of this replica's jobs early, wherever it is. Its caller gets what it has so far."""
        self.scheduler.finish(job.request, abort_reason(message, status_code))
        self._end_request(job)
        job.send()

    def withdraw_jobs(self) -> list[Job]:
        """Take out every job with its output so far, and free all that it holds. No step may be in flight.

        `start_job` continues such a job. One that a stage could not take a second time is aborted.
        """
        self.poll_stages()
        for request, job in list(self.jobs.items()):
            if not all(stage.can_restart(request) for stage in self.stages):
                self.abort_job(job, "aborted by pause_generation")

        jobs = list(self.jobs.values())
        self.jobs.clear()
        for job in jobs:
            self.scheduler.withdraw(job.request)
            for stage in self.stages:
                stage.release(job.request)
        self.poll_stages()  # drops the outcomes that are left for these jobs, which must not reach their next start
        return jobs

    def poll_stages(self) -> None:
        """Let each admission stage do a step's share of its work, and move on the requests that have become ready."""
        for stage_index, stage in enumerate(self.stages):
            for outcome in stage.poll():
                self._apply_outcome(outcome, stage_index)

    def _admit(self, job: Job, first_stage: int) -> None:
        """Pass a request through the stages from `first_stage` on. If none keeps it, queue it in the scheduler."""
        for stage in self.stages[first_stage:]:
            if not stage.add(job):
                return
        self.scheduler.add(job.request)

    def _apply_outcome(self, outcome: StageOutcome, stage_index: int) -> None:
        """Abort, report or pass on a request, as the stage that it waited in has decided."""
        job = self.jobs.get(outcome.request)
        if job is None:  # it has been aborted meanwhile
            return
        if outcome.error:
            self.abort_job(job, outcome.error, outcome.status_code)
            return
        stage = self.stages[stage_index]
        if outcome.withholds:
            job.withheld_by = stage
        elif job.withheld_by is stage:
            job.withheld_by = None
        self._update(job)  # the stage may have brought tokens
        if not outcome.request.finish_reason:
            self._admit(job, stage_index + 1)

    def _update(self, job: Job) -> None:
        """Handle a request's new tokens: stop it at a stop string, end it if it has finished, and tell its caller."""
        request = job.request
        stop = job.find_stop_string()
        if stop:
            self.scheduler.finish(request, {"type": "stop", "matched": stop.string})
            request.tokens = request.tokens[: len(request.tokens) - stop.num_extra_tokens]

        if job.withheld_by and not job.is_aborted:
            if request.finish_reason:
                # The withholding stage may be slow, and must not keep what the others hold from the next request.
                for stage in self.stages:
                    if stage is not job.withheld_by:
                        stage.release(request)
            return
        if request.finish_reason:
            self._end_request(job)
        job.send()

    def _end_request(self, job: Job) -> None:
        """Free what a job's finished request holds. If the job has a further request, start that."""
        request = job.request
        del self.jobs[request]
        for hook in self.hooks:
            hook.release(job)
        if not job.ends_with_request and job.advance_request():
            self.start_job(job)  # before the release, so that what both requests use stays cached
        else:
            self.job_table.remove(job)
        for stage in self.stages:
            stage.release(request)

    # Caches and statistics.

    def find_stage(self, stage_type: type[Stage]) -> Stage | None:
        """Return the admission stage of this type, for tools that look into one."""
        return next((stage for stage in self.stages if isinstance(stage, stage_type)), None)

    @property
    def idle(self) -> bool:
        """Whether there is no job, no step in flight, and no work left in any stage."""
        return not self.jobs and not self.scheduler.requests and all(stage.idle for stage in self.stages)

    def flush(self, device_only: bool = False, except_stage: AdmissionStage | None = None) -> None:
        """Drop everything in the stages' caches and the prefix cache that no running request uses."""
        self.drain()
        for stage in self.stages:
            if stage is not except_stage:
                stage.flush(device_only)
        for allocator in self.scheduler.allocators:
            allocator.flush()

    def switch_weights(self, weights_id: list[Any]) -> None:
        """Drop every cached page and feature that the old weights computed. The replica must be idle."""
        self.flush()
        if any(allocator.tree.pages for allocator in self.scheduler.allocators):
            raise LeakError("idle, yet something that the old weights computed is still held")
        for stage in self.stages:
            stage.switch_weights(weights_id)

    def stats(self) -> dict[str, Any]:
        """Return this replica's counters, all of which add up over replicas."""
        if not self.jobs:
            self.drain()  # a step that was launched ahead of the last token still holds pages
        allocators = self.scheduler.allocators
        num_running = int(self.scheduler.live.sum())
        counters = {
            "steps": self.steps,
            "retractions": self.scheduler.retractions,
            "running_requests": num_running,
            "waiting_requests": len(self.jobs) - num_running,
            "pages_total": sum(allocator.num_pages for allocator in allocators),
            "pages_free": sum(allocator.num_free for allocator in allocators),
            "pages_cached": sum(len(allocator.tree.pages) for allocator in allocators),
            "pages_held": sum(allocator.num_pages - allocator.available for allocator in allocators),
            "device_seconds": self.device_seconds,
        }
        for stage in self.stages:
            counters |= stage.stats()
        for hook in self.hooks:
            counters |= hook.stats()
        return counters
