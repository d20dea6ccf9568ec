"""A member of a gloo group in a process of its own, since gloo ends the process that is sent more than it expects."""

import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from tritium.engine.weight_update.member import Member
from tritium.errors import InputError

_ENDED = "gloo gave up, as it does when a tensor is larger than its dtype and shape say"


class Relay:
    """It has a `Member`'s methods. Each order is a line of JSON, and so is each answer, before any tensor's bytes."""

    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,
            )
        self.answers = self.socket.makefile("rb")

    def join(self, host: str, port: int, rank: int, size: int, name: str, seconds: float) -> None:
        self._ask([host, port, rank, size, name, seconds], f"cannot join group {name!r}: its process has ended")

    def receive(self, name: str, dtype: str, shape: Sequence[int]) -> Tensor:
        self._ask([name, dtype, shape], failure := f"the trainer did not send {name}: {_ENDED}")
        tensor = torch.empty(tuple(shape), dtype=getattr(torch, dtype))
        if self.answers.readinto(_bytes(tensor)) != tensor.nbytes:
            raise InputError(failure)
        return tensor

    def leave(self) -> None:
        """Any thread may call it, and so end another's wait."""
        self.process.kill()
        self.process.wait()
        self.answers.close()
        self.socket.close()

    def _ask(self, order: list[Any], if_ended: str) -> None:
        failure = if_ended
        with suppress(OSError, ValueError):
            self.socket.sendall(_line(order))
            failure = json.loads(self.answers.readline())
        if failure:
            raise InputError(failure)


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _serve(link: socket.socket) -> None:
    def listen() -> None:
        with suppress(OSError):
            for line in link.makefile("rb"):
                orders.put(json.loads(line))
        os._exit(0)  # the engine has ended, perhaps while a broadcast is awaited

    orders, member = SimpleQueue[list[Any]](), Member(torch.device("cpu"))
    threading.Thread(target=listen, daemon=True).start()
    try:
        member.join(*orders.get())
        link.sendall(_line(None))
        while True:
            tensor = member.receive(*orders.get())
            link.sendall(_line(None))
            link.sendall(_bytes(tensor))
    except InputError as error:
        link.sendall(_line(str(error)))
    os._exit(0)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
