"""The FastAPI application: its routes, its middleware, and the response to each kind of failure."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

import tritium
from tritium.errors import EngineError, InputError
from tritium.server.chat.handler import ChatHandler
from tritium.server.guard import Guard
from tritium.server.routes import (
    anthropic,
    chat_completions,
    completions,
    embeddings,
    generate,
    info,
    lora,
    operations,
    profiling,
    responses,
    scoring,
    tokenize,
    transcriptions,
    weight_updates,
)
from tritium.server.service import Service
from tritium.server.wire import Refusal, error_response, refusal_for

_ROUTE_MODULES = (
    chat_completions,
    completions,
    responses,
    anthropic,
    transcriptions,
    embeddings,
    scoring,
    generate,
    tokenize,
    info,
    operations,
    profiling,
    lora,
    weight_updates,
)
_EXPECTED_FAILURES = (InputError, EngineError, HTTPException, RequestValidationError, ValidationError, TimeoutError)


def make_app(service: Service) -> FastAPI:
    """Return the application that serves one engine."""
    # The pages of documentation are off, because they would load their scripts from elsewhere.
    app = FastAPI(title="tritium", version=tritium.__version__, docs_url=None, redoc_url=None)
    app.state.service = service
    app.state.chat = ChatHandler(service)
    for module in _ROUTE_MODULES:
        app.include_router(module.router)
    for failure in _EXPECTED_FAILURES:
        app.add_exception_handler(failure, _respond_to_failure)
    app.add_middleware(Guard, service=service)
    return app


async def _respond_to_failure(request: Request, error: Exception) -> Response:
    """Return the error response for one of the `_EXPECTED_FAILURES`."""
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        return error_response(path, Refusal(error.status_code, error.detail), error.headers)
    if isinstance(error, RequestValidationError | ValidationError):
        if isinstance(getattr(error, "body", None), bytes):  # FastAPI did not take the body for JSON
            return error_response(path, Refusal(415, "send JSON, with `Content-Type: application/json`"))
        return error_response(path, Refusal(400, _describe_validation_error(error)))
    return error_response(path, refusal_for(path, error))


def _describe_validation_error(error: RequestValidationError | ValidationError) -> str:
    """Return one line that names the bad field and its fault."""
    # A field of several types fails once for each. The deepest failure is that of the type that was meant.
    deepest = max(error.errors(), key=lambda failure: len(failure["loc"]))
    # pydantic also puts the names of a union's types into the location.
    steps = [str(step) for step in deepest["loc"] if step not in ("body", "str") and "[" not in str(step)]
    field = ".".join(steps)[:200] or "the body"
    fault = deepest["msg"].removeprefix("Value error, ")[:300]
    return f"{field}: {fault}"
