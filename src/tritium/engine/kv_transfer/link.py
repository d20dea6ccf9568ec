"""A WebSocket from a decode engine to a prefill engine for each request, all on one thread with an event loop."""

import asyncio
import json
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import aiohttp
from aiohttp import web
from yarl import URL

from tritium.engine.core.job import Room
from tritium.errors import InputError

_MOST_ASKED_BYTES, _MOST_HANDED_BYTES = 64 << 20, 1 << 30  # in one message
_PARTING_SECONDS = 1

Made = TypeVar("Made")


class LinkError(Exception):
    """A hand-over cannot go on. The message says why, to the user."""


class Wire:
    """A read is always pending, since only a read answers the peer's pings and notices its silence."""

    def __init__(self, socket: Any) -> None:
        self.socket, self.incoming = socket, asyncio.ensure_future(socket.receive())
        self.taken, self.ended = (asyncio.get_running_loop().create_future() for _ in range(2))

    async def send(self, message: dict[str, Any] | bytes) -> None:
        await (self.socket.send_bytes(message) if isinstance(message, bytes) else self.socket.send_json(message))

    async def receive(self) -> Any:
        """An object or bytes. A peer that gives up says why."""
        message = await asyncio.shield(self.incoming)
        if message.type not in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY):
            raise LinkError("the peer hung up or stopped answering")
        content = json.loads(message.data) if message.type == aiohttp.WSMsgType.TEXT else bytes(message.data)
        if isinstance(content, dict) and "error" in content:
            raise LinkError(f"the peer says: {str(content['error'])[:400]}")
        self.incoming = asyncio.ensure_future(self.socket.receive())
        return content

    async def close(self, reason: str | None) -> None:
        with suppress(Exception):
            async with asyncio.timeout(_PARTING_SECONDS):
                if reason:
                    await self.send({"error": reason})
                await self.socket.close()
        self.incoming.cancel()
        if not self.ended.done():
            self.ended.set_result(None)


class Link:
    """One request's side of a wire. The step loop runs one coroutine on it at a time."""

    def __init__(self, exchange: "Exchange") -> None:
        self.exchange = exchange
        self.wire: Any = None
        self.running: Future[Any] | None = None

    def is_interrupted(self) -> bool:
        """For a time when the peer has nothing to say, unless it gives up."""
        return bool(self.wire.incoming.done())

    def run(self, work: Coroutine[Any, Any, Made]) -> Future[Made]:
        self.running = self.exchange.run(work)
        return self.running

    def close(self, reason: str | None) -> Future[None]:
        """Once that is done, no coroutine of this link touches a page."""
        if self.running:
            self.running.cancel()
        return self.exchange.run(self._close(reason))

    async def send(self, message: dict[str, Any] | bytes) -> None:
        async with asyncio.timeout(self.exchange.timeout):
            await self.wire.send(message)

    async def dial(self, room: Room, hello: dict[str, Any]) -> Any:
        """The prefill engine's first message, which comes when it has the same room's request."""
        address, seconds = f"{room.host}, port {room.port}", self.exchange.timeout
        try:
            async with asyncio.timeout(seconds):
                url = URL.build(scheme="ws", host=room.host, port=room.port, path="/handover")
                self.wire = Wire(await self.exchange.connect(url))
                await self.wire.send(hello | {"room": room.name})
                return await self.wire.receive()
        except TimeoutError:
            raise LinkError(f"the prefill server at {address} did not get this request in {seconds:g} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise LinkError(f"no prefill server answers at {address} ({type(error).__name__})") from None

    async def accept(self, room: Room) -> Any:
        """The decode engine's first message."""
        exchange, name = self.exchange, room.name
        if name in exchange.expected:
            raise LinkError("another request is waiting in that room")
        exchange.expected.add(name)
        meeting = exchange.meeting(name)
        try:
            if not (await asyncio.wait([meeting], timeout=exchange.timeout))[0]:
                raise LinkError(f"no decode server came for this request in {exchange.timeout:g} s")
        finally:
            exchange.expected.remove(name)
            exchange.leave(name, meeting)
        self.wire, hello = meeting.result()
        self.wire.taken.set_result(None)
        return hello

    async def _close(self, reason: str | None) -> None:
        await asyncio.sleep(0)  # the cancellation goes first
        if self.wire:
            await self.wire.close(reason)


class Exchange:
    """With an address it listens, as a prefill engine does."""

    def __init__(self, address: tuple[str, int] | None, timeout: float) -> None:
        self.timeout, self.loop = timeout, asyncio.new_event_loop()
        self.heartbeat = timeout / 2  # a ping after so much silence, and half as long again for the answer
        self.rooms: dict[str, asyncio.Future[tuple[Wire, Any]]] = {}
        self.expected: set[str] = set()
        self.thread = threading.Thread(target=self.loop.run_forever, name="tritium-handover", daemon=True)
        self.thread.start()
        try:
            self.port = self.run(self._open(address)).result()
        except (OSError, UnicodeError) as error:
            self.close()
            raise InputError(f"disaggregation_bootstrap_port: cannot listen on {address}: {error}") from None

    def run(self, work: Coroutine[Any, Any, Made]) -> Future[Made]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    async def connect(self, url: URL) -> Any:
        return await self.session.ws_connect(url, heartbeat=self.heartbeat, max_msg_size=_MOST_HANDED_BYTES)

    def meeting(self, name: str) -> asyncio.Future[tuple[Wire, Any]]:
        return self.rooms.setdefault(name, self.loop.create_future())

    def leave(self, name: str, meeting: asyncio.Future[Any]) -> None:
        if self.rooms.get(name) is meeting:
            del self.rooms[name]

    def close(self) -> None:
        self.run(self._close()).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()

    async def _open(self, address: tuple[str, int] | None) -> int | None:
        self.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        app = web.Application()
        app.add_routes([web.get("/handover", self._serve)])
        self.server = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self.server.setup()
        if address:
            await web.TCPSite(self.server, *address, backlog=4096).start()
        return self.server.addresses[0][1] if address else None

    async def _close(self) -> None:
        await self.session.close()
        await self.server.cleanup()
        for task in (tasks := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(self, http: web.Request) -> web.StreamResponse:
        # Any web page may open a WebSocket to loopback. A browser always sends an Origin, and an engine never does.
        if "Origin" in http.headers:
            return web.Response(status=403, text="web pages may not use the bootstrap port")
        socket = web.WebSocketResponse(heartbeat=self.heartbeat, max_msg_size=_MOST_ASKED_BYTES, compress=False)
        try:
            await socket.prepare(http)
        except ConnectionError:  # its request was aborted
            return web.Response()
        wire, reason = Wire(socket), "the first message names no room"
        with suppress(LinkError, TimeoutError, ValueError, LookupError, TypeError, RecursionError):
            async with asyncio.timeout(self.timeout):
                hello = await wire.receive()
            reason = await self._wait_in_room(wire, str(hello["room"]), hello)
        await wire.close(reason)
        return socket

    async def _wait_in_room(self, wire: Wire, name: str, hello: Any) -> str:
        if (meeting := self.meeting(name)).done():
            return "another request is waiting in that room"
        meeting.set_result((wire, hello))
        await asyncio.wait([wire.taken, wire.incoming], timeout=self.timeout, return_when=asyncio.FIRST_COMPLETED)
        self.leave(name, meeting)
        if not wire.taken.done():
            return f"it did not get this request in {self.timeout:g} s"
        await wire.ended
        return ""
