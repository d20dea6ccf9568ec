"""The formats on the wire: JSON in and out, server-sent events, and errors in each client's own format."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from pydantic_core import from_json, to_json
from starlette.types import Message, Send

from tritium.errors import EngineError, InputError, PromptTooLongError
from tritium.server.request_record import note_failure, note_rid, note_status, request_id_headers

UNREAD_SECONDS = 60  # how long a stream waits for a client that has stopped reading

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


class _EventStream(StreamingResponse):
    """A stream that gives up on a client who has stopped reading, which frees its requests and queue places."""

    async def stream_response(self, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(UNREAD_SECONDS):
                await send(message)

        with suppress(TimeoutError):  # the server closes a connection whose response is left unfinished
            await super().stream_response(send_in_time)


def event_stream(path: str, events: AsyncIterator[Mapping[str, Any]], named: bool = False) -> Response:
    """Return a stream of server-sent events. With `named`, each bears its type as its name, and no [DONE] follows."""

    def encoded(event: Mapping[str, Any]) -> bytes:
        """Return an event as the bytes of one server-sent event."""
        name = b"event: %s\n" % event.get("type", "error").encode() if named else b""
        return b"%sdata: %s\n\n" % (name, to_json(event, inf_nan_mode="null"))

    async def lines() -> AsyncIterator[bytes]:
        """Yield the encoded events. An error becomes an event too, since the status line has been sent."""
        try:
            async for event in events:
                yield encoded(event)
        except (EngineError, InputError) as error:
            yield encoded(error_body(path, refusal_for(path, error)))
        if not named:
            yield b"data: [DONE]\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return _EventStream(lines(), headers=headers, media_type="text/event-stream")
