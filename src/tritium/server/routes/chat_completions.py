"""OpenAI's `/v1/chat/completions`."""

from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Response

from tritium.server.chat.deltas import Delta, MoreText
from tritium.server.chat.handler import ChatDep
from tritium.server.chat.request import ChatRequest
from tritium.server.routes.choices import Choices
from tritium.server.routes.logprobs import chat_logprobs
from tritium.server.service import Service, ServiceDep
from tritium.server.wire import BLANK, Event, Shortcut, StrictJsonRoute, TextEvent

router = APIRouter(route_class=StrictJsonRoute)


@router.post("/v1/chat/completions")
async def chat_completions(request: ChatRequest, service: ServiceDep, chat: ChatDep) -> Response:
    """Answer a conversation."""
    request.ensure_rid("chatcmpl-")
    reply = await chat.start(request)
    choices = Choices(service, request, "chat.completion.chunk" if request.stream else "chat.completion")
    return await choices.response(_chunks(service, request, choices, reply.deltas))


async def _chunks(
    service: Service, request: ChatRequest, choices: Choices, deltas: AsyncIterator[Delta | MoreText]
) -> AsyncIterator[Event]:
    """Yield a chunk for each delta that has anything to say. A choice's first one names the role."""
    num_sent_tokens: dict[int, int] = {}
    text_events: dict[MoreText, TextEvent] = {}
    async for delta in deltas:
        if isinstance(delta, MoreText):
            text_event = text_events.get(delta)
            if text_event is None:
                text_event = choices.text_event(delta.progress.index, {"delta": _blank_message(delta)})
                text_events[delta] = text_event
            yield text_event.fill(delta.text)
            yield Shortcut(delta.progress, text_event.fill, delta.read)
            continue

        progress = delta.progress
        parts = {"content": delta.content, "reasoning_content": delta.reasoning, "tool_calls": delta.calls}
        message: dict[str, object] = {name: value for name, value in parts.items() if value}
        if progress.index not in num_sent_tokens:
            empty_content = None if delta.calls and not request.stream else ""
            message = {"role": "assistant", "content": empty_content, **message}
        elif not (message or delta.finish_reason or request.logprobs):
            continue

        logprobs = None
        if request.logprobs:
            start = num_sent_tokens.get(progress.index, 0)
            logprobs = chat_logprobs(service.input_processor, progress.meta_info(), start)
        num_sent_tokens[progress.index] = len(progress.output_ids)
        body = {"delta" if request.stream else "message": message, "logprobs": logprobs}
        yield choices.chunk(body, progress, delta.finish_reason)
    for chunk in choices.last_chunks():
        yield chunk


def _blank_message(more: MoreText) -> dict[str, Any]:
    """Return a chunk's `delta` for more of some text, with `BLANK` in its place."""
    if more.kind == "arguments":
        return {"tool_calls": [{"index": more.call_index, "function": {"arguments": BLANK}}]}
    return {"reasoning_content" if more.kind == "reasoning" else "content": BLANK}
