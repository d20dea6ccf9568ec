"""A member of a trainer's gloo group, in a process of its own.

gloo ends a process that is sent more bytes than it expects, and a trainer's mistake must not end the engine.
"""

import os
import threading
from collections.abc import Sequence
from queue import SimpleQueue
from typing import NamedTuple

import torch
from torch import Tensor

from tritium.engine.weight_update.member import Member
from tritium.errors import InputError
from tritium.messaging import Channel, Codec, parent_channel, start_child

_MAX_TENSOR_BYTES = 64 << 30
_GLOO_GAVE_UP = "gloo gave up, as it does when a tensor is larger than its dtype and shape say"


class _Join(NamedTuple):
    """The arguments of `Member.join`."""

    host: str
    port: int
    rank: int
    size: int
    name: str
    seconds: float


class _Receive(NamedTuple):
    """The arguments of `Member.receive`."""

    name: str
    dtype: str
    shape: Sequence[int]


class _Reply(NamedTuple):
    """The outcome of a command."""

    tensor: Tensor | None = None
    failure: str | None = None


_COMMANDS: Codec[_Join | _Receive] = Codec(_Join | _Receive)
_REPLIES: Codec[_Reply] = Codec(_Reply, _MAX_TENSOR_BYTES)


class Relay:
    """Has the methods of a `Member`, and calls them in the other process."""

    def __init__(self) -> None:
        self.process, self.channel = start_child(__name__)

    def join(self, host: str, port: int, rank: int, size: int, name: str, seconds: float) -> None:
        """Join the trainer's group."""
        command = _Join(host, port, rank, size, name, seconds)
        self._call(command, if_ended=f"cannot join group {name!r}: its process has ended")

    def receive(self, name: str, dtype: str, shape: Sequence[int]) -> Tensor:
        """Return the trainer's next broadcast."""
        reply = self._call(_Receive(name, dtype, shape), if_ended=f"the trainer did not send {name}: {_GLOO_GAVE_UP}")
        assert reply.tensor is not None
        return reply.tensor

    def leave(self) -> None:
        """End the process. Any thread may call this, and so end another's wait."""
        self.process.kill()
        self.process.wait()
        self.channel.close()

    def _call(self, command: _Join | _Receive, if_ended: str) -> _Reply:
        try:
            self.channel.send(_COMMANDS, command)
            reply = self.channel.receive(_REPLIES)
        except OSError:
            raise InputError(if_ended) from None
        if reply.failure is not None:
            raise InputError(reply.failure)
        return reply


def _receive_commands(engine: Channel, commands: SimpleQueue[_Join | _Receive]) -> None:
    """Queue the engine's commands, and end the process with the engine, even while it waits for a broadcast."""
    try:
        while True:
            commands.put(engine.receive(_COMMANDS))
    finally:
        os._exit(0)


def main() -> None:
    """Execute the engine's commands until one fails."""
    engine = parent_channel()
    commands = SimpleQueue[_Join | _Receive]()
    threading.Thread(target=_receive_commands, args=(engine, commands), daemon=True).start()
    member = Member(torch.device("cpu"))
    try:
        while True:
            command = commands.get()
            if isinstance(command, _Join):
                member.join(*command)
                engine.send(_REPLIES, _Reply())
            else:
                engine.send(_REPLIES, _Reply(member.receive(*command)))
    except InputError as error:
        engine.send(_REPLIES, _Reply(failure=str(error)))
    os._exit(0)


if __name__ == "__main__":
    main()
