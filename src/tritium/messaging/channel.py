"""Carries messages over a stream socket, and starts child processes that are connected by one."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tritium.messaging.codec import HEADER, Codec, Message

# With these, the system gives up on a machine that has answered nothing for about ten seconds.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 5}


class Channel:
    """A connected TCP or Unix socket that carries whole messages in order.

    Any thread may send, and one thread receives. Both raise `OSError` once either end has closed. The socket closes
    when the channel is garbage-collected.
    """

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self.send_lock = threading.Lock()
        connected.settimeout(None)
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE.items():
                if hasattr(socket, name):
                    connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def __del__(self) -> None:
        self.socket.close()

    def send(self, codec: Codec[Message], message: Message) -> None:
        """Encode a message and send it."""
        self.send_frame(codec.encode(message))

    def send_frame(self, frame: bytes) -> None:
        """Send the result of `Codec.encode`, so that a message for many receivers is encoded once."""
        with self.send_lock:
            self.socket.sendall(frame)

    def receive(self, codec: Codec[Message]) -> Message:
        """Wait for the next message. After a `MessageError` the channel is out of step, and must be closed."""
        header = self.receive_bytes(HEADER.size)
        frame = bytearray(codec.frame_size(header))  # which checks the limit before anything is allocated
        frame[: HEADER.size] = header
        self._read_into(memoryview(frame)[HEADER.size :])
        return codec.decode(frame)

    def receive_bytes(self, num_bytes: int) -> bytearray:
        """Wait for exactly this many bytes."""
        received = bytearray(num_bytes)
        self._read_into(memoryview(received))
        return received

    def close(self) -> None:
        """Hang up, which also wakes a thread that waits in `receive`."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _read_into(self, remaining: memoryview) -> None:
        while remaining:
            num_bytes = self.socket.recv_into(remaining)
            if not num_bytes:
                raise ConnectionError("the connection has closed")
            remaining = remaining[num_bytes:]


def start_child(
    module: str, environment: Mapping[str, str] | None = None, shared_files: Sequence[int] = ()
) -> tuple[subprocess.Popen[bytes], Channel]:
    """Run a module in a new Python process, and return the process and a channel to it.

    The module gets its end from `parent_channel`. `environment` is added to this process's variables. The child
    also has the file descriptors `shared_files`, under the same numbers.
    """
    # The child finds modules where this process does, except in the current folder.
    search_path = [*filter(None, sys.path), str(Path(__file__).parents[2])]
    parent_socket, child_socket = socket.socketpair()
    channel = Channel(parent_socket)
    with child_socket:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(child_socket.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[child_socket.fileno(), *shared_files],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(search_path), **(environment or {})},
            start_new_session=True,  # so that Ctrl-C reaches only the parent, which then shuts down in order
        )
    return process, channel


def parent_channel() -> Channel:
    """Return the channel to the process that started this one with `start_child`."""
    connected = socket.socket(fileno=int(sys.argv[1]))
    connected.set_inheritable(False)  # a compiler that this process runs must not keep the channel open
    return Channel(connected)
