"""The benchmark's client, which reads many streams in step with the server, and the clock of another process."""

import ctypes
import socket
import time
from collections.abc import Sequence

from tritium.errors import EngineError

_TIMEOUT_SECONDS = 60


class ProcessClock:
    """The CPU time of all threads of a process, in the kernel and outside it."""

    def __init__(self, pid: int) -> None:
        clock_id = ctypes.c_int()
        if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock_id)):
            raise EngineError(f"the CPU time of process {pid} cannot be read")
        self._clock_id = clock_id.value

    def seconds(self) -> float:
        """Return the time so far, once the process has nothing left to do."""
        previous = -1.0
        while (seconds := time.clock_gettime(self._clock_id)) - previous > 20e-6:
            previous = seconds
            time.sleep(0.001)
        return seconds


class Streams:
    """Connections to a loopback port, each of which has posted one body and been answered with a stream's headers."""

    def __init__(self, port: int, path: str, bodies: Sequence[bytes]) -> None:
        self.sockets: list[socket.socket] = []
        self.files = []
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n".encode()
        # One after another, so that a server takes them in this order.
        for body in bodies:
            connection = socket.create_connection(("127.0.0.1", port), _TIMEOUT_SECONDS)
            connection.sendall(head + b"Content-Length: %d\r\n\r\n" % len(body) + body)
            file = connection.makefile("rb", 1 << 16)
            self.sockets.append(connection)
            self.files.append(file)
            status = file.readline()
            if b" 200 " not in status:
                raise EngineError(f"{path} answered {status!r}")
            while file.readline().strip():
                pass

    def __enter__(self) -> "Streams":
        return self

    def __exit__(self, *exception: object) -> None:
        for opened in (*self.files, *self.sockets):
            opened.close()

    def read_chunks(self) -> list[bytes]:
        """Return the next chunk of each stream.

        The last stream is read first. A reader that waited on each in turn would make the server pay for waking it.
        """
        return [self._read_chunk(index) for index in reversed(range(len(self.files)))][::-1]

    def read_through(self, text: bytes) -> None:
        """Read each stream up to the end of a chunk that has this text."""
        for index in reversed(range(len(self.files))):
            while text not in self._read_chunk(index):
                pass

    def read_to_end(self) -> None:
        for index in reversed(range(len(self.files))):
            while self._read_chunk(index):
                pass

    def _read_chunk(self, index: int) -> bytes:
        """Return the body of one HTTP chunk. It is empty at the stream's end."""
        file = self.files[index]
        size = int(file.readline(), 16)
        return file.read(size + 2)[:-2]
