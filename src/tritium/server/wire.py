"""The formats on the wire: JSON in and out, server-sent events, and errors in each client's own format."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from json.encoder import encode_basestring as json_string
from typing import Any, NamedTuple

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json, to_json
from starlette.types import Receive, Scope, Send

from tritium.engine.frontend.output_processor import Progress
from tritium.errors import EngineError, InputError, PromptTooLongError
from tritium.server.connection import StreamOutlet
from tritium.server.request_record import note_failure, note_rid, note_status, request_id_headers

UNREAD_SECONDS = 60  # how long a stream waits for a client that has stopped reading
BLANK = secrets.token_hex(16)  # stands for a value in an event. It is never sent, so no client's string can spell it

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class Refusal(NamedTuple):
    """The HTTP status and the message for a request that gets no answer."""

    status: int
    message: str
    code: str | None = None  # OpenAI's name for the cause, where clients act on it
    param: str | None = None  # the field at fault


class CodedError(InputError):
    """A bad request whose cause has a name in OpenAI's API."""

    def __init__(self, message: str, code: str, param: str) -> None:
        super().__init__(message)
        self.code = code
        self.param = param


class _StrictJsonRequest(Request):
    """A request whose JSON parser, unlike the standard library's, bounds the depth and refuses lone surrogates."""

    async def json(self) -> Any:
        """Return the parsed body."""
        if hasattr(self, "_json"):
            return self._json
        body = await self.body()
        try:
            self._json = from_json(body.removeprefix(_BYTE_ORDER_MARK), allow_inf_nan=False)
        except ValueError as error:
            raise HTTPException(400, f"the body is not JSON of at most 200 levels: {error}") from None
        if isinstance(self._json, dict):
            note_rid(self._json.get("rid"))
        return self._json


class StrictJsonRoute(APIRoute):
    """The class of every route. It parses bodies with the strict JSON parser."""

    def get_route_handler(self) -> Callable[[Request], Any]:
        """Return FastAPI's handler, wrapped so that it gets a strict request."""
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            response = await handler(_StrictJsonRequest(request.scope, request.receive))
            note_status(response.status_code)
            return response

        return handle


def json_response(content: Any) -> Response:
    """Return a response with this content as JSON, in which NaN and infinity become null."""
    return Response(to_json(content, inf_nan_mode="null"), media_type="application/json")


def refusal_for(path: str, error: Exception) -> Refusal:
    """Return what a client of this path is told about a bad request, or about an engine that cannot serve it."""
    if isinstance(error, PromptTooLongError):
        return _too_long_refusal(path, error)
    if isinstance(error, CodedError):
        return Refusal(400, str(error), error.code, error.param)
    if isinstance(error, InputError):
        return Refusal(400, str(error))
    return Refusal(503, str(error) or "the engine does not answer")


def _too_long_refusal(path: str, error: PromptTooLongError) -> Refusal:
    """Word the error as OpenAI or Anthropic does. Agents and proxies match these words, and then shorten the prompt."""
    if path.startswith("/v1/messages"):
        maximum = min(error.limit, error.num_tokens - 1)  # a prompt that fills the context leaves no room for output
        return Refusal(400, f"prompt is too long: {error.num_tokens} tokens > {maximum} maximum")

    param: str | None
    message = f"This model's maximum context length is {error.limit} tokens. However, "
    if path.startswith("/v1/chat"):
        param = "messages"
        message += f"your messages resulted in {error.num_tokens} tokens. Please reduce the length of the messages."
    else:
        param = "input" if path.startswith(("/v1/responses", "/v1/embeddings")) else None
        message += f"you requested {error.num_tokens} tokens. Please reduce your prompt."
    if path.startswith("/v1/responses"):
        message = f"Your input exceeds the context window of this model. {message}"
    return Refusal(400, f"{message} ({error})", "context_length_exceeded", param)


def error_body(path: str, refusal: Refusal) -> dict[str, Any]:
    """Return an error in Anthropic's format for a path of that API, and in OpenAI's for any other.

    Every error that a client gets passes through here, so this is also where it is noted for the log.
    """
    note_failure(refusal.status, refusal.message)
    default_type = "invalid_request_error" if refusal.status < 500 else "api_error"
    error = {"type": _ERROR_TYPES.get(refusal.status, default_type), "message": refusal.message}
    if path.startswith("/v1/messages"):
        return {"type": "error", "error": error}
    return {"error": {**error, "param": refusal.param, "code": refusal.code or refusal.status}}


def error_response(path: str, refusal: Refusal, headers: Mapping[str, str] | None = None) -> Response:
    """Return the response for an error, with the headers that its status calls for."""
    all_headers = {**(headers or {}), **_ERROR_HEADERS.get(refusal.status, {}), **request_id_headers()}
    return Response(json.dumps(error_body(path, refusal)), refusal.status, all_headers, "application/json")


class Shortcut:
    """Sends a job's further tokens from the callback that receives them, and so past all of a route's generators.

    A route yields one after an event, if the next tokens will most likely give more events of that kind. `encode`
    makes such an event of some text. `read` returns the part of a job's new text that goes into it, or None to leave
    that text to the generators. The shortcut holds until they get the job's progress again, or the client lags.
    """

    __slots__ = ("encode", "progress", "read", "write")

    def __init__(
        self, progress: Progress, encode: Callable[[str], bytes], read: Callable[[str], str | None] | None = None
    ) -> None:
        self.progress = progress
        self.encode = encode
        self.read = read

    def open(self, write: Callable[[bytes], bool]) -> None:
        """Begin to send through a function that returns whether the client keeps up."""
        self.write = write
        self.progress.shortcut = self._send

    def _send(self, new_text: str) -> bool:
        text = new_text if self.read is None else self.read(new_text)
        if text is None:
            return False
        # A route that has no `read` sends an event for a token even if that adds no text.
        if (text or self.read is None) and not self.write(self.encode(text)):
            self.progress.shortcut = None
        return True


Event = Mapping[str, Any] | bytes | Shortcut  # one that is `bytes` has been encoded already


def encode_event(event: Mapping[str, Any], named: bool = False) -> bytes:
    """Return the bytes of one server-sent event. With `named`, it bears its type as its name."""
    name = b"event: %s\n" % event.get("type", "error").encode() if named else b""
    return b"%sdata: %s\n\n" % (name, to_json(event, inf_nan_mode="null"))


def split_event(event: Mapping[str, Any], named: bool = False) -> list[str]:
    """Encode an event in which `BLANK` stands for some values, and return the texts before, between and after them.

    A stream's events differ in little but their text, so it encodes one and fills in the blanks for each token.
    """
    return encode_event(event, named).decode().split(f'"{BLANK}"')


class TextEvent:
    """An event that has been encoded but for one string, for which `BLANK` stands."""

    __slots__ = ("after", "before")

    def __init__(self, event: Mapping[str, Any], named: bool = False) -> None:
        self.before, self.after = split_event(event, named)

    def fill(self, text: str) -> bytes:
        """Return the event's bytes with this string."""
        return f"{self.before}{json_string(text)}{self.after}".encode()


class _EventStream(Response):
    """A stream that gives up on a client who has stopped reading, which frees its requests and queue places.

    The guard cancels it when the client disconnects.
    """

    media_type = "text/event-stream"

    def __init__(self, path: str, events: AsyncIterator[Event], named: bool) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self.path = path
        self.events = events
        self.named = named
        self.num_turns = 0  # it goes up when a write begins and when it ends, so it is odd during one

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        with suppress(TimeoutError):  # the server closes a connection whose response is left unfinished
            async with asyncio.timeout(None) as deadline:
                watchdog = asyncio.create_task(self._watch_writes(deadline))
                try:
                    # In a task of its own, a token does not resume the frames of all the middleware above this one.
                    ending = await asyncio.create_task(self._send_events(StreamOutlet.of(scope, send)))
                    self.num_turns += 1
                    await send({"type": "http.response.body", "body": ending})
                finally:
                    watchdog.cancel()

    async def _send_events(self, outlet: StreamOutlet) -> bytes:
        """Send the events, and return the stream's ending. An error is an event too, since the status has been sent."""
        ending = b"" if self.named else b"data: [DONE]\n\n"
        send, chunk_queue = outlet
        write_chunk = chunk_queue.writer_for(send)
        shortened: set[Progress] = set()
        try:
            async for event in self.events:
                if not isinstance(event, Shortcut):
                    body = event if isinstance(event, bytes) else encode_event(event, self.named)
                    chunk_queue.flush()
                    self.num_turns += 1
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    self.num_turns += 1
                elif write_chunk:
                    event.open(write_chunk)
                    shortened.add(event.progress)
        except (EngineError, InputError) as error:
            return encode_event(error_body(self.path, refusal_for(self.path, error)), self.named) + ending
        finally:
            for progress in shortened:  # nothing may follow the ending
                progress.shortcut = None
            chunk_queue.flush()
        return ending

    async def _watch_writes(self, deadline: asyncio.Timeout) -> None:
        """Let the deadline pass once a write has lasted `UNREAD_SECONDS`. A timer for each write would cost more."""
        while True:
            num_turns = self.num_turns
            is_writing = num_turns % 2 == 1
            await asyncio.sleep(UNREAD_SECONDS if is_writing else UNREAD_SECONDS / 10)
            if is_writing and self.num_turns == num_turns:
                deadline.reschedule(0)
                return


def event_stream(path: str, events: AsyncIterator[Event], named: bool = False) -> Response:
    """Return a stream of server-sent events. With `named`, each bears its type as its name, and no [DONE] follows."""
    return _EventStream(path, events, named)
