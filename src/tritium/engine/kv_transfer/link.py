"""The connections of prefill/decode disaggregation: a WebSocket from decode to prefill for each request.

All of them run on one thread with an event loop, since thousands of requests may wait for their peers at once. A
WebSocket brings the framing and the heartbeats that such a loop needs. Each of its messages is one of `protocol`'s.

A *room* is SGLang's `bootstrap_room`: the id by which a request's two sides find each other. The *facts* are the values
that both sides must agree on.
"""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn, TypeVar

import aiohttp
from aiohttp import web
from yarl import URL

from tritium.engine.kv_transfer.protocol import (
    MAX_BYTES_TO_DECODE,
    MAX_BYTES_TO_PREFILL,
    PEER_MESSAGES,
    Abort,
    Accepted,
    Hello,
    PeerMessage,
)
from tritium.engine.kv_transfer.room import Room
from tritium.errors import InputError
from tritium.messaging import MessageError, VersionError

_CLOSE_SECONDS = 1
_MAX_REASON_CHARACTERS = 400
_ROOM_TAKEN = "another request is waiting in that room"
_OTHER_VERSION = "the prefill and decode sides run different versions of tritium; upgrade both"

Value = TypeVar("Value")
Expected = TypeVar("Expected", bound=PeerMessage)


class LinkError(Exception):
    """A KV transfer cannot go on. The message tells the user why."""


class _OtherVersionError(LinkError):
    """The peer's messages are those of another version."""


class Wire:
    """A WebSocket that carries typed messages.

    A read is always pending, since only a read answers the peer's pings and notices its silence.
    """

    def __init__(self, socket: aiohttp.ClientWebSocketResponse | web.WebSocketResponse) -> None:
        self.socket = socket
        self.incoming = asyncio.ensure_future(socket.receive())
        loop = asyncio.get_running_loop()
        self.claimed: asyncio.Future[None] = loop.create_future()  # by the prefill request of its room
        self.closed: asyncio.Future[None] = loop.create_future()

    async def send(self, message: PeerMessage) -> None:
        try:
            frame = PEER_MESSAGES.encode(message)
        except MessageError as error:
            raise LinkError(str(error)) from None
        await self.socket.send_bytes(frame)

    async def receive(self, expected: type[Expected]) -> Expected:
        """Return the next message. Raise `LinkError` if it is of another type, or the peer has given up."""
        message = await self.peek()
        if not isinstance(message, expected):
            raise LinkError("the peer spoke out of turn")
        self.incoming = asyncio.ensure_future(self.socket.receive())
        return message

    async def peek(self) -> PeerMessage:
        """Return the next message without taking it. Raise `LinkError` if the peer has given up."""
        frame = await asyncio.shield(self.incoming)
        if frame.type == aiohttp.WSMsgType.TEXT:
            raise _OtherVersionError(_OTHER_VERSION)
        if frame.type != aiohttp.WSMsgType.BINARY:
            raise LinkError("the peer hung up or stopped answering")
        try:
            message = PEER_MESSAGES.decode(frame.data)
        except VersionError:
            raise _OtherVersionError(_OTHER_VERSION) from None
        except MessageError as error:
            raise LinkError(f"the peer's message is not understood: {error}") from None
        if isinstance(message, Abort):
            raise LinkError(f"the peer says: {message.reason[:_MAX_REASON_CHARACTERS]}")
        return message

    async def close(self, reason: str | None) -> None:
        """Hang up. With a reason, first tell the peer that this side gives up."""
        with suppress(Exception):
            async with asyncio.timeout(_CLOSE_SECONDS):
                if reason == _OTHER_VERSION:  # as JSON text, the one form that every version understands
                    await self.socket.send_json({"error": reason})
                elif reason:
                    await self.send(Abort(reason))
                await self.socket.close()
        self.incoming.cancel()
        if not self.closed.done():
            self.closed.set_result(None)


class _Arrival(NamedTuple):
    """A decode engine that waits in a room for the prefill engine's request."""

    wire: Wire
    hello: Hello


class Link:
    """One request's connection to its peer. The step loop runs one coroutine on it at a time."""

    wire: Wire  # once `dial` or `accept` has connected it

    def __init__(self, exchange: "Exchange") -> None:
        self.exchange = exchange
        self.running: Future[Any] | None = None

    def is_interrupted(self) -> bool:
        """Return whether a message has come. Call this only while the peer would send nothing but an abort."""
        return self.wire.incoming.done()

    def run(self, work: Coroutine[Any, Any, Value]) -> Future[Value]:
        """Start a coroutine on the exchange's thread. `close` cancels it."""
        self.running = self.exchange.run(work)
        return self.running

    def close(self, reason: str | None) -> Future[None]:
        """Hang up. Once the future is done, no coroutine of this link touches a page."""
        if self.running:
            self.running.cancel()
        return self.exchange.run(self._close(reason))

    async def send(self, message: PeerMessage) -> None:
        """Send a message, or raise `TimeoutError` if the peer does not take it."""
        async with asyncio.timeout(self.exchange.timeout):
            await self.wire.send(message)

    async def receive(self, expected: type[Expected]) -> Expected:
        """Return the peer's next message, which must be of this type."""
        return await self.wire.receive(expected)

    async def raise_interruption(self) -> NoReturn:
        """Raise the `LinkError` that says why `is_interrupted` is true."""
        await self.wire.peek()
        raise LinkError("the peer spoke out of turn")

    async def dial(self, room: Room, facts: dict[str, Any]) -> None:
        """On the decode side, connect and wait until the prefill engine has accepted the same room's request."""
        address = f"{room.host}, port {room.port}"
        seconds = self.exchange.timeout
        try:
            async with asyncio.timeout(seconds):
                url = URL.build(scheme="ws", host=room.host, port=room.port, path="/handover")
                self.wire = Wire(await self.exchange.connect(url))
                await self.wire.send(Hello(room.name, facts))
                await self.wire.receive(Accepted)
        except TimeoutError:
            raise LinkError(f"the prefill server at {address} did not get this request in {seconds:g} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise LinkError(f"no prefill server answers at {address} ({type(error).__name__})") from None

    async def accept(self, room: Room, facts: dict[str, Any]) -> None:
        """On the prefill side, wait for the decode engine, and accept it if its facts are the same."""
        self.wire, hello = await self.exchange.wait_for_decode(room.name)
        self.wire.claimed.set_result(None)
        differing = [name for name, value in facts.items() if hello.facts.get(name) != value]
        if differing:
            raise LinkError(f"the prefill and decode sides differ in {' and '.join(differing)}")
        await self.wire.send(Accepted())

    async def _close(self, reason: str | None) -> None:
        await asyncio.sleep(0)  # the cancellation goes first
        if hasattr(self, "wire"):
            await self.wire.close(reason)


class Exchange:
    """The thread on which an engine's links run. With an address it is also the prefill side's bootstrap server."""

    def __init__(self, address: tuple[str, int] | None, timeout: float) -> None:
        self.timeout = timeout
        self.heartbeat = timeout / 2  # a ping after so much silence, and half as long again for the answer
        self.rooms: dict[str, asyncio.Future[_Arrival]] = {}  # those in which either side waits
        self.expected: set[str] = set()  # the rooms in which a prefill request waits
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, name="tritium-handover", daemon=True)
        self.thread.start()
        try:
            self.port = self.run(self._open(address)).result()
        except (OSError, UnicodeError) as error:
            self.close()
            raise InputError(f"disaggregation_bootstrap_port: cannot listen on {address}: {error}") from None

    def run(self, work: Coroutine[Any, Any, Value]) -> Future[Value]:
        """Start a coroutine on the exchange's thread."""
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    async def connect(self, url: URL) -> aiohttp.ClientWebSocketResponse:
        """Open a WebSocket to a prefill engine."""
        return await self.session.ws_connect(url, heartbeat=self.heartbeat, max_msg_size=MAX_BYTES_TO_DECODE)

    async def wait_for_decode(self, room: str) -> _Arrival:
        """Wait until a decode engine has come to a room, which it may have done already."""
        if room in self.expected:
            raise LinkError(_ROOM_TAKEN)
        self.expected.add(room)
        arrival = self._enter(room)
        try:
            arrived, _ = await asyncio.wait([arrival], timeout=self.timeout)
        finally:
            self.expected.remove(room)
            self._leave(room, arrival)
        if not arrived:
            raise LinkError(f"no decode server came for this request in {self.timeout:g} s")
        return arrival.result()

    def close(self) -> None:
        """Close every connection, and end the thread."""
        self.run(self._close()).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()

    def _enter(self, room: str) -> asyncio.Future[_Arrival]:
        return self.rooms.setdefault(room, self.loop.create_future())

    def _leave(self, room: str, arrival: asyncio.Future[_Arrival]) -> None:
        if self.rooms.get(room) is arrival:
            del self.rooms[room]

    async def _open(self, address: tuple[str, int] | None) -> int | None:
        """Open the client and the server. Return the server's port, if it listens."""
        self.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        app = web.Application()
        app.add_routes([web.get("/handover", self._serve)])
        self.server = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self.server.setup()
        if address is None:
            return None
        await web.TCPSite(self.server, *address, backlog=4096).start()
        return int(self.server.addresses[0][1])

    async def _close(self) -> None:
        await self.session.close()
        await self.server.cleanup()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(self, http: web.Request) -> web.StreamResponse:
        """Handle a decode engine's connection, from its hello until it is closed."""
        # Any web page may open a WebSocket to loopback. A browser always sends an Origin, and an engine never does.
        if "Origin" in http.headers:
            return web.Response(status=403, text="web pages may not use the bootstrap port")
        socket = web.WebSocketResponse(heartbeat=self.heartbeat, max_msg_size=MAX_BYTES_TO_PREFILL, compress=False)
        try:
            await socket.prepare(http)
        except ConnectionError:  # its request was aborted
            return web.Response()
        wire = Wire(socket)
        reason: str | None
        try:
            async with asyncio.timeout(self.timeout):
                hello = await wire.receive(Hello)
        except _OtherVersionError:
            reason = _OTHER_VERSION
        except (LinkError, TimeoutError):
            reason = "the first message names no room"
        else:
            reason = await self._wait_for_prefill(wire, hello)
        await wire.close(reason)
        return socket

    async def _wait_for_prefill(self, wire: Wire, hello: Hello) -> str | None:
        """Offer a connection to its room's request, and wait until that has used it. Return an error if none came."""
        arrival = self._enter(hello.room)
        if arrival.done():
            return _ROOM_TAKEN
        arrival.set_result(_Arrival(wire, hello))
        events: list[asyncio.Future[Any]] = [wire.claimed, wire.incoming]
        await asyncio.wait(events, timeout=self.timeout, return_when=asyncio.FIRST_COMPLETED)
        self._leave(hello.room, arrival)
        if not wire.claimed.done():
            return f"it did not get this request in {self.timeout:g} s"
        await wire.closed
        return None
