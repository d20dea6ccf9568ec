"""The cheapest server that streams: a bare ASGI application that sends chunks which have been encoded already.

It runs in a process of its own, on the event loop and the HTTP parser that a frontend worker has. A request's body is
its chunks. Each byte from the parent process stands for a step, after which every open stream sends its next chunk.
"""

import asyncio
import os
import socket
import sys
from typing import Any

import uvicorn

from tritium.messaging import parent_channel

CHUNK_SEPARATOR = b"\0"
_HEADERS = [(b"content-type", b"text/event-stream")]


class BareApp:
    """Streams the chunks of each request, one for each step."""

    def __init__(self, parent: socket.socket) -> None:
        self.parent = parent
        self.waiters: list[asyncio.Future[None]] = []

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        parts = [await receive()]
        while parts[-1].get("more_body"):
            parts.append(await receive())
        chunks = b"".join(part["body"] for part in parts).split(CHUNK_SEPARATOR)

        create_future = asyncio.get_running_loop().create_future
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        for chunk in chunks:
            next_step = create_future()
            self.waiters.append(next_step)
            await next_step
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b""})

    def take_step(self) -> None:
        """Wake every stream, or end the process if the parent has hung up."""
        if not self.parent.recv(1):
            os._exit(0)
        for waiter in self.waiters:
            waiter.set_result(None)
        self.waiters.clear()


async def _serve(parent: socket.socket) -> None:
    """Listen on a free loopback port, tell the parent its number, and serve."""
    app = BareApp(parent)
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    listener.listen(4096)
    parent.sendall(listener.getsockname()[1].to_bytes(2))
    asyncio.get_running_loop().add_reader(parent, app.take_step)
    config = uvicorn.Config(app, http="httptools", log_level="warning", lifespan="off", ws="none")
    await uvicorn.Server(config).serve([listener])


if __name__ == "__main__":
    import uvloop

    channel = parent_channel()
    sys.exit(uvloop.run(_serve(channel.socket)))
