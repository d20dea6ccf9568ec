"""Messages between the front and its ranks: JSON, followed by the bytes of the arrays in it. Nothing is unpickled."""

import json
import socket
import struct
import threading
from contextlib import suppress
from typing import Any

import numpy as np
import torch

_HEADER = struct.Struct("<QQ")  # the bytes of the JSON, and of the arrays
# The system gives up on a machine that has answered nothing for about ten seconds.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 5}

Message = dict[str, Any]


def encode(message: Message) -> bytes:
    blobs = bytearray()

    def stand_in(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, torch.Tensor):
            raw = value.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            kind = ["tensor", str(value.dtype).removeprefix("torch."), list(value.shape)]
        elif isinstance(value, np.ndarray):
            raw, kind = value.tobytes(), ["array", value.dtype.str, value.shape]
        else:
            raw, kind = memoryview(value).tobytes(), ["bytes", "", []]
        start = len(blobs)
        blobs.extend(raw + bytes(-len(raw) % 16))
        return {"$": [*kind, start, len(raw)]}

    text = json.dumps(message, default=stand_in).encode()
    return b"".join([_HEADER.pack(len(text), len(blobs)), text, blobs])


def _decode(text: bytearray, blobs: bytearray) -> Message:
    def restored(found: dict[str, Any]) -> Any:
        if "$" not in found:
            return found
        kind, dtype, shape, start, size = found["$"]
        raw = np.frombuffer(blobs, np.uint8, size, start)
        if kind == "tensor":
            own = getattr(torch, dtype)
            return torch.from_numpy(raw).view(own).view(shape) if size else torch.empty(shape, dtype=own)
        return raw.view(dtype).reshape(shape) if kind == "array" else raw.tobytes()

    return dict(json.loads(text, object_hook=restored))


class Link:
    """Any thread may send, and one receives. A link that has closed raises `OSError`."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket, self.lock = connected, threading.Lock()
        connected.settimeout(None)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in _KEEPALIVE.keys() & vars(socket):
            connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])

    def send(self, message: Message | bytes) -> None:
        data = message if isinstance(message, bytes) else encode(message)
        with self.lock:
            self.socket.sendall(data)

    def receive(self, most_bytes: float = float("inf")) -> Message:
        sizes = _HEADER.unpack(self._read(_HEADER.size))
        if sum(sizes) > most_bytes:
            raise OSError(f"a message of {sum(sizes)} bytes is past the limit")
        return _decode(*map(self._read, sizes))

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # which also frees a thread that waits on it
        self.socket.close()

    def _read(self, size: int) -> bytearray:
        left = memoryview(data := bytearray(size))
        while left:
            if not (count := self.socket.recv_into(left)):
                raise ConnectionError("the connection has closed")
            left = left[count:]
        return data
