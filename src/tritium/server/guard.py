"""The middleware that every request meets first: access control, a limit on its body, and a watch for disconnects.

When a request has ended, it logs any error and counts the response.
"""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tritium.server.access import access_refusal
from tritium.server.request_record import RequestRecord, current_record, note_failure
from tritium.server.service import Service
from tritium.server.wire import Refusal, error_response

MAX_BODY_BYTES = 128 << 20
SILENT_SECONDS = 60  # how long a client may pause while it sends a body
_PROBE_PATHS = ("/health", "/health_generate", "/metrics")


class Guard:
    """ASGI middleware that refuses a request, or reads its whole body and runs its route until the client leaves."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self.app = app
        self.service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        record = RequestRecord(Headers(scope=scope).get("x-request-id"))
        token = current_record.set(record)
        try:
            with self.service.request_scope():
                await self._answer(scope, receive, send)
        except Exception as error:  # a fault of ours. The HTTP server sends the response and logs the traceback
            note_failure(500, repr(error))
            raise
        finally:
            current_record.reset(token)
            self._report(scope, record)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuse a request, or run its route."""
        outcome = self._check_headers(scope) or await _read_body(receive)
        if isinstance(outcome, Refusal):
            response = error_response(scope["path"], outcome)
            await response(scope, receive, send)
        elif outcome is not None:
            await self._run_route(scope, outcome, receive, send)

    def _report(self, scope: Scope, record: RequestRecord) -> None:
        """Log a request's error, and count its response. Probes are not counted, and fail by design during a drain."""
        is_probe = scope["path"] in _PROBE_PATHS
        if not (is_probe and self.service.draining):
            record.log_failure(scope["method"], scope["path"])
        if not is_probe and record.status:
            route = scope.get("route")  # a path that matches none is the client's choice, and so cannot be a label
            self.service.metrics.count_response(route.path if route else "other", scope["method"], record.status)

    def _check_headers(self, scope: Scope) -> Refusal | None:
        """Return the refusal for a request that lacks access, comes during shutdown or declares too large a body."""
        headers = Headers(scope=scope)
        refusal = access_refusal(self.service, scope["path"], headers)
        if refusal:
            return refusal
        if self.service.draining and scope["path"] != "/metrics":
            return Refusal(503, "the server is shutting down")
        return _check_body_size(int(headers.get("content-length", 0)))

    async def _run_route(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Run the application on a body that has been read already, and cancel it if the client disconnects."""
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay_body() -> Message:
            if unread:
                return unread.pop()
            return await asyncio.Future()  # the route never hears of a disconnect; it is cancelled

        route = asyncio.ensure_future(self.app(scope, replay_body, send))
        disconnect = asyncio.ensure_future(receive())  # after the body, nothing else can come
        disconnect.add_done_callback(lambda _: route.cancel())
        try:
            await asyncio.wait([route])
        finally:
            disconnect.cancel()
        if not route.cancelled():
            route.result()


def _check_body_size(num_bytes: int) -> Refusal | None:
    if num_bytes > MAX_BODY_BYTES:
        return Refusal(413, f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
    return None


async def _read_body(receive: Receive) -> bytes | Refusal | None:
    """Return a request's body, a refusal if it is too large or too slow, or None if the client has gone."""
    body = bytearray()
    while True:
        try:
            async with asyncio.timeout(SILENT_SECONDS):
                message = await receive()
        except TimeoutError:
            return Refusal(408, f"the body stopped for {SILENT_SECONDS} seconds")
        if message["type"] != "http.request":
            return None
        body += message.get("body", b"")
        refusal = _check_body_size(len(body))
        if refusal:
            return refusal
        if not message.get("more_body"):
            return bytes(body)
