"""All that relies on the inside of uvicorn: the limits of an HTTP connection, and a quick way for a stream's chunks."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

import httptools
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

MAX_HEADER_BYTES = 64 << 10
MAX_PIPELINED_REQUESTS = 64
_OUTLET = "tritium.stream_outlet"  # a key in a request's scope


class Connection(HttpToolsProtocol):
    """Bounds what a client can make the server hold before the guard sees it, and declines offers to upgrade.

    uvicorn limits headers only under its slower parser, h11. Some clients, such as Java's, offer HTTP/2 with every
    request, and httptools would drop the body of such a request.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.num_header_bytes = 0  # received since a head was complete or a body went on
        self.head_without_upgrade = b""  # of a request that must be parsed again

    def data_received(self, data: bytes) -> None:
        super().data_received(b"")  # this stops the timer of an idle connection
        self.num_header_bytes += len(data)
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
            return
        if self.num_header_bytes > MAX_HEADER_BYTES:
            self.send_400_response(f"The headers are larger than the limit of {MAX_HEADER_BYTES >> 10} KiB.")

    def _parse(self, data: bytes) -> None:
        """Give data to the parser. It stops after a head that offers an upgrade, and a new one goes on without that."""
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                (head_end,) = upgrade.args
                data = self.head_without_upgrade + data[head_end:]
                self.head_without_upgrade = b""
                self.parser = httptools.HttpRequestParser(self)

    # The parser's callbacks. An error in one comes out of the parser as an `HttpParserError`.

    def on_headers_complete(self) -> None:
        self.num_header_bytes = 0
        method = self.parser.get_method()
        if method == b"CONNECT" or len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            raise ValueError("the server is no proxy, and takes only so many requests ahead of their answers")
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            return
        lines = [b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())]
        lines += [b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade"]
        self.head_without_upgrade = b"\r\n".join(lines) + b"\r\n\r\n"

    def on_body(self, body: bytes) -> None:
        self.num_header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.head_without_upgrade:
            super().on_message_complete()


class ChunkQueue:
    """Holds the chunks that the tokens of one step give, and then writes them all.

    The interpreter is much quicker in a loop that no system call interrupts, since those displace its caches.
    """

    def __init__(self) -> None:
        self._chunks: list[tuple[asyncio.Transport, bytes]] = []

    def writer_for(self, send: Any) -> Callable[[bytes], bool] | None:
        """Return a function that does what uvicorn's `send` does for a stream's chunk, but needs no task to await it.

        It returns whether the client keeps up. There is none for another `send`, or before the stream's headers.
        """
        response = getattr(send, "__self__", None)
        if not isinstance(response, RequestResponseCycle) or not response.chunked_encoding:
            return None
        event_loop = asyncio.get_running_loop()
        chunks = self._chunks
        transport = response.transport
        flow = response.flow

        def write_chunk(body: bytes) -> bool:
            if not chunks:
                event_loop.call_soon(self.flush)
            chunks.append((transport, b"%x\r\n%b\r\n" % (len(body), body)))
            return not flow.write_paused

        return write_chunk

    def flush(self) -> None:
        """Write the chunks. A stream that may have queued one must call this before it uses `send`."""
        for transport, chunk in self._chunks:
            if not transport.is_closing():
                transport.write(chunk)
        self._chunks.clear()


class StreamOutlet(NamedTuple):
    """The HTTP server's own `send`, which no middleware has wrapped, and the server's queue of chunks."""

    send: Send
    chunk_queue: ChunkQueue

    @staticmethod
    def of(scope: Scope, send: Send) -> "StreamOutlet":
        """Return a request's outlet. Under another server than ours, it is the `send` that the response has got."""
        return scope.get(_OUTLET) or StreamOutlet(send, ChunkQueue())


class StreamOutlets:
    """The outermost ASGI middleware, which gives each request its `StreamOutlet`."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self.chunk_queue = ChunkQueue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[_OUTLET] = StreamOutlet(send, self.chunk_queue)
        try:
            await self.app(scope, receive, send)
        finally:
            del scope[_OUTLET]  # it refers to the scope, and the circle would wait for the garbage collector
