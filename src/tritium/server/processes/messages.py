"""What the pool and a frontend worker say to each other about the worker itself."""

from typing import NamedTuple, Protocol

from tritium.engine.config.options import Options
from tritium.messaging import Codec
from tritium.messaging.peer import one_way
from tritium.server.options import ServerOptions
from tritium.server.processes.metric_totals import MetricFamily


class WorkerSetup(NamedTuple):
    """The first message to a worker."""

    engine_options: Options
    options: ServerOptions
    number: int  # counts every worker that the server has started
    slot: int  # in `ServerCounts`. A worker's replacement has the same
    listener_descriptor: int
    counts_descriptor: int


SETUP: Codec[WorkerSetup] = Codec(WorkerSetup)


class PoolSide(Protocol):
    """The calls that a worker makes to the pool."""

    @one_way
    def report_ready(self) -> None:
        """Say that the worker accepts connections."""

    @one_way
    def report_bad_input(self, message: str) -> None:
        """Say that the worker cannot start, because an option or a file is at fault."""


class WorkerSide(Protocol):
    """The calls that the pool makes to a worker that is ready."""

    async def counted_metrics(self) -> list[MetricFamily]:
        """Return the metrics that this worker has counted."""
