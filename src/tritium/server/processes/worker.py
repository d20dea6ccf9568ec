"""A frontend worker: a process that answers HTTP, tokenizes and detokenizes, and leaves the rest to the core."""

import gc
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address

import torch

from tritium.engine.api import Engine
from tritium.errors import EngineError, InputError
from tritium.messaging import parent_channel
from tritium.messaging.peer import Peer
from tritium.server.processes.counts import ServerCounts
from tritium.server.processes.messages import SETUP, PoolSide, WorkerSetup, WorkerSide
from tritium.server.processes.shared import SharedState
from tritium.server.run import Server, configure_logging, listen, new_event_loop
from tritium.server.service import Service

_MAX_TORCH_THREADS = 4  # for preprocessing media. The other cores are left to the core's process


class WorkerServer(Server):
    """A server that tells the pool when it is ready, and leaves signals to it."""

    def __init__(self, service: Service, pool: PoolSide) -> None:
        super().__init__(service)
        self.pool = pool

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        gc.freeze()  # every full collection would otherwise visit a million lasting objects, while streams wait
        self.pool.report_ready()


def serve_as_worker(setup: WorkerSetup, peer: Peer, pool: PoolSide) -> None:
    """Wait for the core, and answer requests until the server has drained or the core's process has gone."""
    listener = socket.socket(fileno=setup.listener_descriptor)
    listener.set_inheritable(False)
    counts = ServerCounts(setup.counts_descriptor, setup.slot)
    event_loop = new_event_loop()
    engine = Engine.connect(peer, setup.engine_options, setup.number, event_loop)

    is_local = ip_address(listener.getsockname()[0]).is_loopback
    service = Service(engine, setup.options, is_local, counts, SharedState.at(peer))
    peer.offer("worker", service, WorkerSide, event_loop)
    server = WorkerServer(service, pool)
    listen(listener)
    event_loop.run_until_complete(server.serve([listener]))


def main() -> int:
    """Run the worker that the parent's first message describes, and return its exit status."""
    # A service manager may signal every process at once, and the server must still drain in order.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    torch.set_num_threads(min(torch.get_num_threads(), _MAX_TORCH_THREADS))
    channel = parent_channel()
    try:
        setup = channel.receive(SETUP)
    except OSError:
        return 1
    configure_logging(setup.engine_options, setup.options)
    peer = Peer(channel, "the engine's process has ended")
    pool = peer.proxy("pool", PoolSide)
    try:
        serve_as_worker(setup, peer, pool)
    except InputError as error:
        pool.report_bad_input(str(error))
        return 2
    except EngineError:  # the core's process says why itself
        return 1
    return 0


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    os._exit(status)  # Python's own exit would wait for threads that download or decode for requests that have gone
