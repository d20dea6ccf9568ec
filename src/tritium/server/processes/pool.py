"""Starts the frontend workers, replaces those that die or hang, and ends them all. It runs in the core's process."""

import asyncio
import itertools
import logging
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Self

from tritium.engine.config.options import Options
from tritium.errors import EngineError, InputError
from tritium.messaging import start_child
from tritium.messaging.peer import Peer
from tritium.server.options import ServerOptions
from tritium.server.processes.counts import ServerCounts
from tritium.server.processes.messages import SETUP, PoolSide, WorkerSetup, WorkerSide
from tritium.server.processes.metric_totals import WorkerMetrics
from tritium.server.processes.shared import SharedState

if TYPE_CHECKING:
    from tritium.engine.api import Engine

DRAIN_SECONDS = 300  # how long open requests have to finish after a signal
FAILED_DRAIN_SECONDS = 5  # likewise, after the engine has failed
ERROR_SECONDS = 5  # after the drain, for sending errors to the requests that are still open
_EXIT_SECONDS = 5  # after that, for a worker to exit
_TICK_SECONDS = 0.05
_POLL_SECONDS = 2.0  # between two readings of a worker's metrics
# A worker hangs if it misses this many readings in a row, which takes two minutes. A count, unlike a clock, stands
# still while the whole server is suspended.
_MAX_MISSED_POLLS = 30
_MAX_FAILED_STARTS = 3  # of replacements, in a row; then the server ends
_WORKER_MODULE = "tritium.server.processes.worker"

_log = logging.getLogger("tritium")


class WorkerProcess:
    """One frontend worker as the pool sees it. It implements `PoolSide`."""

    def __init__(self, setup: WorkerSetup) -> None:
        """Start the process. It imports its modules and loads its tokenizer, and then waits for `connect`."""
        self.slot = setup.slot
        self.is_ready = False
        self.hangs = False
        self.bad_input: str | None = None
        shared_files = [setup.listener_descriptor, setup.counts_descriptor]
        self.process, channel = start_child(_WORKER_MODULE, shared_files=shared_files)
        with suppress(OSError):  # it has ended already, which the pool will see
            channel.send(SETUP, setup)
        self.peer = Peer(channel, "the frontend worker has ended")
        self._shared: SharedState | None = None
        self._metrics: WorkerMetrics | None = None  # once it is ready
        self._polling: asyncio.Task[None] | None = None

    def connect(self, engine: "Engine", shared: SharedState) -> None:
        """Answer the worker's calls from now on. Call it on the event loop of the shared state."""
        self._shared = shared
        self.peer.offer("pool", self, PoolSide)
        shared.offer(self.peer, asyncio.get_running_loop())
        engine.serve_frontend(self.peer)
        self.peer.start()
        self._polling = asyncio.create_task(self._poll())

    async def _poll(self) -> None:
        """Keep reading the worker's metrics, so that they outlive it, and notice if it stops answering."""
        num_missed = 0
        while not self.peer.closed.done():
            await asyncio.sleep(_POLL_SECONDS)
            if self._metrics:
                num_missed = 0 if await self._metrics.refresh() else num_missed + 1
                self.hangs = num_missed >= _MAX_MISSED_POLLS

    def report_ready(self) -> None:
        assert self._shared
        self._metrics = self._shared.metrics.add_worker(self.peer.proxy("worker", WorkerSide).counted_metrics)
        self.is_ready = True

    def report_bad_input(self, message: str) -> None:
        self.bad_input = message

    @property
    def has_ended(self) -> bool:
        """Whether the worker has hung up, and all that it sent has been read."""
        if self.process.poll() is not None:
            self.peer.close()  # a process that it forked may have kept the channel open
        return self.peer.closed.done()

    def kill(self) -> str:
        """End the process if it still runs, and return how it ended."""
        self.peer.close()
        self.process.kill()
        status = self.process.wait()
        if self.hangs:
            return "because it had stopped answering"
        return f"by signal {-status}" if status < 0 else f"with status {status}"


class FrontendPool:
    """The `tokenizer_worker_num` processes that accept connections from one socket.

    They start with the pool, so make it before the engine. Leaving its `with` block kills any that still run.
    """

    def __init__(self, engine_options: Options, options: ServerOptions, listener: socket.socket) -> None:
        self.engine_options = engine_options
        self.options = options
        self.listener = listener
        self.counts = ServerCounts.create(options.tokenizer_worker_num)
        self.shared = SharedState.create(options)
        self.ready = threading.Event()  # set once every worker accepts connections
        self.workers: list[WorkerProcess] = []
        self._worker_numbers = itertools.count()
        self._num_failed_starts = 0
        self._failure: str | None = None

    def __enter__(self) -> Self:
        try:
            for slot in range(self.options.tokenizer_worker_num):
                self.workers.append(self._start_worker(slot))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self.workers:
            worker.kill()

    @property
    def pids(self) -> list[int]:
        """The workers' process ids."""
        return [worker.process.pid for worker in self.workers]

    def serve(self, engine: "Engine") -> None:
        """Let the workers use an engine until they have drained. Then raise if the engine or the workers failed."""
        with self._draining_on_signals():
            asyncio.run(self._supervise(engine))
        failure = engine.stop_reason or self._failure
        if failure:
            raise EngineError(failure)

    def drain(self) -> None:
        """Begin to drain. A second call ends the wait for open requests."""
        self.counts.drain(0 if self.counts.is_draining else DRAIN_SECONDS)

    @contextmanager
    def _draining_on_signals(self) -> Iterator[None]:
        previous_handlers = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous_handlers[number] = signal.signal(number, lambda *_: self.drain())
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    async def _supervise(self, engine: "Engine") -> None:
        """Watch the workers until all have ended, or have had their time to."""
        for worker in self.workers:
            worker.connect(engine, self.shared)
        has_logged_drain = False
        while self.workers and self.counts.seconds_past_deadline < ERROR_SECONDS + _EXIT_SECONDS:
            await asyncio.sleep(_TICK_SECONDS)
            if engine.stop_reason:
                self.counts.drain(FAILED_DRAIN_SECONDS)
            if self.counts.is_draining and not has_logged_drain:
                has_logged_drain = True
                _log.info("draining %d open requests; new ones are refused", self.counts.num_open_requests)
            for worker in list(self.workers):
                is_needless = self.counts.is_draining and not worker.is_ready and not self.counts.num_open_requests
                if worker.has_ended or worker.hangs or is_needless:
                    self._replace(worker, engine)
            if not self.ready.is_set() and self.workers and all(worker.is_ready for worker in self.workers):
                self.ready.set()
                self._announce()

    def _replace(self, worker: WorkerProcess, engine: "Engine") -> None:
        """Free what a worker held, and start another in its slot unless the server is ending."""
        ending = worker.kill()
        self.workers.remove(worker)
        self.counts.clear_slot(worker.slot)
        if self.counts.is_draining:
            return
        if not self.ready.is_set():
            if worker.bad_input:
                raise InputError(worker.bad_input)
            raise EngineError(f"a frontend worker ended {ending} while the server started")

        self._num_failed_starts = 0 if worker.is_ready else self._num_failed_starts + 1
        if self._num_failed_starts == _MAX_FAILED_STARTS:
            self._failure = f"a frontend worker cannot be replaced: {worker.bad_input or f'it ended {ending}'}"
            self.counts.drain(DRAIN_SECONDS)
            return
        _log.warning("frontend worker %d ended %s; its requests are lost, and another starts", worker.slot, ending)
        replacement = self._start_worker(worker.slot)
        self.workers.append(replacement)
        replacement.connect(engine, self.shared)

    def _start_worker(self, slot: int) -> WorkerProcess:
        setup = WorkerSetup(
            engine_options=self.engine_options,
            options=self.options,
            number=next(self._worker_numbers),
            slot=slot,
            listener_descriptor=self.listener.fileno(),
            counts_descriptor=self.counts.file_descriptor,
        )
        return WorkerProcess(setup)

    def _announce(self) -> None:
        host, port = self.listener.getsockname()[:2]
        if ":" in host:
            host = f"[{host}]"
        scheme = "https" if self.options.ssl_certfile else "http"
        print(f"tritium is ready at {scheme}://{host}:{port}", file=sys.stderr, flush=True)
