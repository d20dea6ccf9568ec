"""OpenAI's `/v1/chat/completions`."""

from collections.abc import AsyncIterator

from fastapi import APIRouter, Response

from tritium.server.chat.deltas import Delta
from tritium.server.chat.handler import ChatDep
from tritium.server.chat.request import ChatRequest
from tritium.server.routes.choices import Choice, finish_fields, respond_with_choices
from tritium.server.routes.logprobs import chat_logprobs
from tritium.server.service import Service, ServiceDep
from tritium.server.wire import StrictJsonRoute

router = APIRouter(route_class=StrictJsonRoute)


@router.post("/v1/chat/completions")
async def chat_completions(request: ChatRequest, service: ServiceDep, chat: ChatDep) -> Response:
    """Answer a conversation."""
    request.ensure_rid("chatcmpl-")
    reply = await chat.start(request)
    choices = _choices(service, request, reply.deltas)
    return await respond_with_choices(service, request, choices, "chat.completion", "chat.completion.chunk")


async def _choices(service: Service, request: ChatRequest, deltas: AsyncIterator[Delta]) -> AsyncIterator[Choice]:
    """Yield a choice for each delta that has anything to say. A choice's first one names the role."""
    num_sent_tokens: dict[int, int] = {}
    async for delta in deltas:
        index = delta.output["index"]
        meta_info = delta.output["meta_info"]
        parts = {"content": delta.content, "reasoning_content": delta.reasoning, "tool_calls": delta.calls}
        message: dict[str, object] = {name: value for name, value in parts.items() if value}
        if index not in num_sent_tokens:
            empty_content = None if delta.calls and not request.stream else ""
            message = {"role": "assistant", "content": empty_content, **message}
        elif not (message or delta.finish_reason or request.logprobs):
            continue

        logprobs = None
        if request.logprobs:
            logprobs = chat_logprobs(service.input_processor, meta_info, start=num_sent_tokens.get(index, 0))
        num_sent_tokens[index] = meta_info["completion_tokens"]
        body = {"index": index, "delta" if request.stream else "message": message, "logprobs": logprobs}
        yield Choice(body | finish_fields(delta.finish_reason, meta_info), delta.output)
