"""Everything that the frontend asks of the core. No other module of the frontend or the server calls the core.

A frontend in another process reaches each public method through a `Peer`, which encodes it by its type hints. So a new
call needs only a method here that takes and gives plain values. Jobs travel in their own way; see engine/remote/.

A *job* is one sample of one prompt, from its submission to its last token.
"""

from concurrent.futures import Future, wait
from typing import Any

from tritium.engine.core.engine_core import EngineCore
from tritium.engine.core.job import Job
from tritium.engine.core.step_log import StepRecord
from tritium.engine.core.thread import CoreThread
from tritium.engine.core.token_trace import TokenTrace
from tritium.engine.profiling import ProfileRequest, Profiling
from tritium.errors import EngineError
from tritium.messaging.peer import not_forwarded

_STORAGE_WRITE_SECONDS = 30  # how long a flush waits for the writes to storage


class CoreClient:
    """Reaches a core that runs on a thread of this process. Every call is served between two steps, in order.

    A method raises `EngineError` at once if the core has stopped.
    """

    def __init__(self, thread: CoreThread) -> None:
        self._thread = thread

    @property
    def stop_reason(self) -> str | None:
        """The reason why the core takes no more calls, or None while it runs."""
        return self._thread.stopped

    def ping(self) -> Future[None]:
        """Send an empty call, which raises if the core has stopped."""
        return self._thread.call(lambda core: None)

    @not_forwarded
    def submit(self, jobs: list[Job]) -> Future[None]:
        """Hand jobs to the core, which takes all of them or none."""
        return self._thread.call(lambda core: core.submit(jobs))

    @not_forwarded
    def abort(self, jobs: list[Job], message: str) -> Future[None]:
        """End those of the jobs that are still open, with this message in their finish reason."""
        return self._thread.call(lambda core: core.abort(jobs, message))

    def abort_by_id(self, rid: str) -> Future[None]:
        """End every open job that has this request id."""
        return self._thread.call(lambda core: core.abort_by_id(rid))

    def abort_all(self, message: str) -> Future[None]:
        """End every open job."""
        return self._thread.call(lambda core: core.abort(core.jobs.values(), message))

    def fail_all(self, message: str) -> Future[None]:
        """Raise an `EngineError` in the caller of every open job."""

        def deliver_error(core: EngineCore) -> None:
            for job in core.jobs.values():
                job.deliver(EngineError(message))

        return self._thread.call(deliver_error)

    def pause(self, mode: str) -> Future[None]:
        """Run no more steps until `resume`. The mode is one of `PAUSE_MODES`."""
        return self._thread.call(lambda core: core.pause(mode))

    def resume(self) -> Future[None]:
        """End a pause, if there is one."""
        return self._thread.call(lambda core: core.resume())

    def set_weight_version(self, version: str, aborts: bool) -> Future[None]:
        """Give the weights another label. With `aborts`, the open jobs first end under the old one."""

        def relabel(core: EngineCore) -> None:
            if aborts:
                core.abort(core.jobs.values(), "aborted by abort_all_requests")
            core.set_weight_version(version)

        return self._thread.call(relabel)

    def stats(self) -> Future[dict[str, Any]]:
        """Ask for the statistics that docs/python-api.md lists."""
        return self._thread.call(lambda core: core.stats())

    def step_records(self) -> Future[list[StepRecord]]:
        """Ask for the `StepRecord` of each of the latest steps, oldest first."""
        return self._thread.call(lambda core: list(core.records))

    def start_profile(self, request: ProfileRequest) -> Future[None]:
        """Begin a profile, now or at its `start_step`."""
        return self._thread.call(lambda core: core.attachments[Profiling].start(request, core))

    def stop_profile(self) -> Future[list[str]]:
        """End the profile, and ask for its files."""
        return self._thread.call(lambda core: core.attachments[Profiling].stop(core))

    def flush(self) -> bool:
        """Forget cached prefixes and media features, and return False if running requests kept some.

        It first waits a limited time for the pages that are on their way to storage.
        """
        writes = self._thread.call(lambda core: core.pending_writes()).result()
        wait(writes, _STORAGE_WRITE_SECONDS)
        return self._thread.call(lambda core: core.flush()).result()

    def evict_prefixes(self) -> None:
        """Evict every cached page that no request uses from the device, and wait until the lower tiers have them."""

        def evict(core: EngineCore) -> list[Future[None]]:
            core.drain()
            for allocator in core.scheduler.allocators:
                allocator.evict(len(allocator.tree.unlocked))
            return core.pending_writes()

        for write in self._thread.call(evict).result():
            write.result()

    @not_forwarded
    def trace(self, trace: TokenTrace | None) -> Future[None]:
        """Add every step that finishes from here on to `trace`. None ends the tracing."""
        watcher = trace.add_step if trace else None
        return self._thread.call(lambda core: core.watch_steps(watcher))
