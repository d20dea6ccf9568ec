"""The supervisor of one machine's ranks: a process that forks them and outlives them.

The supervisor kills them all when one ends, when the driver hangs up, or when the process that started it is gone.
So no rank is left behind, even one that is stopped or waits in a collective.
"""

import gc
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from typing import NoReturn

from tritium.engine.config.layout import Layout
from tritium.engine.distributed.handshake import (
    HELLO,
    NODE_CONFIG,
    NODE_STATUS,
    NodeConfig,
    NodeHello,
    Shutdown,
    Welcome,
)
from tritium.messaging import Channel, MessageError, parent_channel, start_child

_POLL_SECONDS = 0.2
_CONNECT_SECONDS = 10  # for one attempt
_REASON_SECONDS = 2  # for the driver to say why a rank has ended
_EXIT_SECONDS = 20  # for killed ranks to give their devices back


class Node:
    """Starts the supervisor of this machine's ranks, and ends it."""

    def __init__(self, config: NodeConfig) -> None:
        layout = Layout.of(config.options)
        environment = {"OMP_NUM_THREADS": str(layout.threads)}
        if layout.ranks_on_a_machine == layout.size:
            environment["NCCL_SOCKET_IFNAME"] = "lo"
        environment |= os.environ
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # a plugin may be in the current folder
        self.process, self.channel = start_child(__name__, environment)
        with suppress(OSError):  # `wait` reports a supervisor that has ended
            self.channel.send(NODE_CONFIG, config)

    def wait(self) -> Shutdown:
        """Wait until the ranks have ended, and return why they did."""
        try:
            return _receive_shutdown(self.channel)
        except OSError:
            return Shutdown(f"this machine's ranks ended with status {self.process.wait()}")

    def end(self) -> None:
        """End the supervisor and its ranks, and wait for them."""
        self.channel.close()
        try:
            is_orderly = self.process.wait(_EXIT_SECONDS) == 0
        except subprocess.TimeoutExpired:
            is_orderly = False
        if not is_orderly:
            with suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class _Supervisor:
    """The supervisor itself, in its own process."""

    def __init__(self, parent: Channel) -> None:
        self.parent = parent
        self.config = parent.receive(NODE_CONFIG)
        self.rank_pids: list[int] = []

    def run(self) -> Shutdown:
        """Join the driver, fork the ranks, and return as soon as they must end."""
        layout = Layout.of(self.config.options)
        driver = self._connect()
        driver.send(HELLO, NodeHello(layout.site.number, self.config.secret, self.config.facts))
        try:
            status = driver.receive(NODE_STATUS)
        except ConnectionError:
            raise OSError("it hung up, as it also does if the machines run different versions of tritium") from None
        if isinstance(status, Shutdown):
            return status
        if not self.config.on_gpu:  # an import may touch CUDA, which does not survive a fork
            _import_worker_once()
        for rank in layout.own_ranks:
            pid = os.fork()
            if pid == 0:
                self._become_rank(rank, driver, status)
            self.rank_pids.append(pid)
        return self._watch(driver)

    def kill_ranks(self) -> None:
        for pid in self.rank_pids:
            os.kill(pid, signal.SIGKILL)
        for pid in self.rank_pids:
            os.waitpid(pid, 0)

    def _connect(self) -> Channel:
        """Connect to the driver, which may start later than this machine."""
        host, port = self.config.driver_address
        seconds = self.config.options.dist_timeout
        deadline = time.monotonic() + seconds
        while True:
            try:
                return Channel(socket.create_connection((host, port), min(seconds, _CONNECT_SECONDS)))
            except OSError as error:
                if time.monotonic() > deadline or _readable([self.parent], _POLL_SECONDS):
                    raise OSError(f"nothing answered at {host}:{port} in {seconds:g} seconds: {error}") from None

    def _become_rank(self, rank: int, driver: Channel, welcome: Welcome) -> NoReturn:
        """Run a rank in a process that has just been forked."""
        try:
            # Only this process's copies: `Channel.close` would hang up for the supervisor too.
            driver.socket.close()
            self.parent.socket.close()
            from tritium.engine.distributed.rank.worker import Worker

            Worker(self.config, rank, self._connect(), welcome.store_port).run()
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)

    def _watch(self, driver: Channel) -> Shutdown:
        """Wait until the driver shuts down, the parent hangs up, or a rank ends."""
        while True:
            readable = _readable([driver, self.parent], _POLL_SECONDS)
            if driver in readable:
                return _receive_shutdown(driver)
            if readable:
                return Shutdown()
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid:
                self.rank_pids.remove(pid)
                if _readable([driver], _REASON_SECONDS):
                    return _receive_shutdown(driver)
                return Shutdown(f"a rank ended with status {os.waitstatus_to_exitcode(status)}")


def _readable(channels: list[Channel], seconds: float) -> list[Channel]:
    """Wait for a message or a hang-up, and return the channels that have one. A closed channel has neither."""
    by_descriptor = {channel.socket.fileno(): channel for channel in channels}
    by_descriptor.pop(-1, None)
    poller = select.poll()  # `select` cannot take a descriptor above 1023, which the parent's may be
    for descriptor in by_descriptor:
        poller.register(descriptor, select.POLLIN)
    return [by_descriptor[descriptor] for descriptor, _ in poller.poll(seconds * 1000)]


def _receive_shutdown(channel: Channel) -> Shutdown:
    status = channel.receive(NODE_STATUS)
    assert isinstance(status, Shutdown)
    return status


def _import_worker_once() -> None:
    """Import the ranks' code before the forks, so that they share it."""
    gc.disable()
    import tritium.engine.distributed.rank.worker  # noqa: F401

    gc.freeze()  # a rank that searched these objects for garbage would copy their pages
    gc.enable()


def main() -> None:
    """Supervise this machine's ranks, and tell the parent why they have ended."""
    # A service manager signals all processes, and the driver must still be able to drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.dup2(2, 1)  # what a rank prints must not mix with the caller's results
    parent = parent_channel()
    supervisor = _Supervisor(parent)
    try:
        shutdown = supervisor.run()
    except (OSError, MessageError) as error:
        shutdown = Shutdown(f"machine 0 is out of reach: {error}")
    finally:
        supervisor.kill_ranks()
    with suppress(OSError):
        parent.send(NODE_STATUS, shutdown)
    os._exit(0)


if __name__ == "__main__":
    main()
