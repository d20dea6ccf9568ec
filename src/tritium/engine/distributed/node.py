"""The process that forks a machine's ranks and outlives them.

It kills them all when one ends, when the front hangs up, or when the process that started it is gone. So no rank is
left behind, even one that is stopped or waits in a collective.
"""

import gc
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from tritium.engine.config.layout import Layout
from tritium.engine.config.options import Options
from tritium.engine.distributed.wire import Link

_POLL_SECONDS = 0.2
_LAST_WORD_SECONDS = 2  # for the front to say why a rank has ended
_END_SECONDS = 20  # for killed ranks to give their devices back


class Node:
    """That process, as the one that starts it sees it."""

    def __init__(self, options: Options, on_gpu: bool, **orders: Any) -> None:
        """`orders`: the front's `address`, its `secret`, the `facts` to show it, and whether to `record` graphs."""
        layout, environment = Layout.of(options), dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path))
        environment.setdefault("OMP_NUM_THREADS", str(layout.threads))
        if layout.ranks_on_a_machine == layout.size:
            environment.setdefault("NCCL_SOCKET_IFNAME", "lo")
        # In a session of its own, a terminal's interrupt reaches only the caller, which then shuts down in order.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment,
            start_new_session=True, bufsize=0,
        )  # fmt: skip
        assert self.process.stdin
        with suppress(OSError):
            self.process.stdin.write(
                json.dumps({"options": asdict(options), "on_gpu": on_gpu, **orders}).encode() + b"\n"
            )

    def verdict(self) -> dict[str, Any]:
        """Wait for its end. The answer has an `error` unless the front has shut down in order."""
        assert self.process.stdout
        said = self.process.stdout.read()
        return json.loads(said) if said else {"error": f"this machine's ranks ended with status {self.process.wait()}"}

    def end(self) -> None:
        assert self.process.stdin and self.process.stdout
        with suppress(OSError):
            self.process.stdin.close()
        try:
            is_orderly = self.process.wait(_END_SECONDS) == 0
        except subprocess.TimeoutExpired:
            is_orderly = False
        if not is_orderly:
            with suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.process.stdout.close()


def _connect(address: tuple[str, int], seconds: float) -> Link:
    """The front may start later than this machine."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return Link(socket.create_connection(address, min(seconds, 10)))
        except OSError as error:
            if time.monotonic() > deadline or select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
                raise OSError(
                    f"nothing answered at {address[0]}:{address[1]} in {seconds:g} seconds: {error}"
                ) from None


def _supervise(orders: dict[str, Any], pids: list[int], report: int) -> dict[str, Any]:
    options = Options(**orders["options"] | {"plugins": tuple(orders["options"]["plugins"])})
    layout, address = Layout.of(options), (orders["address"][0], orders["address"][1])
    link = _connect(address, options.dist_timeout)
    link.send({"node": layout.site.number, "secret": orders["secret"], "facts": orders["facts"]})
    if "error" in (welcome := link.receive()):
        return welcome
    if not orders["on_gpu"]:  # once for all ranks. An import may touch CUDA, which does not survive a fork
        gc.disable()
        import tritium.engine.distributed.worker  # noqa: F401

        gc.freeze()  # a rank that searched these objects for garbage would copy their pages
        gc.enable()
    for rank in layout.own_ranks:
        if not (pid := os.fork()):
            try:
                link.socket.close()
                os.close(report)
                from tritium.engine.distributed.worker import serve

                serve(options, rank, _connect(address, options.dist_timeout), orders | welcome)
            except BaseException:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(1)
        pids.append(pid)
    while not (ready := select.select([link.socket, sys.stdin], [], [], _POLL_SECONDS)[0]):
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid:
            pids.remove(pid)
            if select.select([link.socket], [], [], _LAST_WORD_SECONDS)[0]:
                return link.receive()
            return {"error": f"a rank ended with status {os.waitstatus_to_exitcode(status)}"}
    return link.receive() if link.socket in ready else {}


def main() -> None:
    for each in signal.SIGINT, signal.SIGTERM:  # a service manager signals all processes, and the front must drain
        signal.signal(each, signal.SIG_IGN)
    orders, pids, report = json.loads(sys.stdin.readline()), list[int](), os.dup(1)
    os.dup2(2, 1)  # what a rank prints must not mix with the caller's results
    try:
        verdict = _supervise(orders, pids, report)
    except OSError as error:
        verdict = {"error": f"machine 0 is out of reach: {error}"}
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for pid in pids:
            os.waitpid(pid, 0)
    with suppress(OSError):
        os.write(report, json.dumps(verdict).encode())
    os._exit(0)


if __name__ == "__main__":
    main()
