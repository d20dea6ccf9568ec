"""The routes of Anthropic's Messages API, and the events of its stream."""

import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Response

from tritium.server.chat.deltas import Delta, MoreText, blocks
from tritium.server.chat.handler import ChatDep
from tritium.server.routes.anthropic.request import MessagesRequest
from tritium.server.service import ServiceDep, check_not_aborted
from tritium.server.wire import BLANK, Event, Shortcut, StrictJsonRoute, TextEvent, event_stream, json_response

router = APIRouter(prefix="/v1/messages", route_class=StrictJsonRoute)
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


@router.post("")
async def messages(request: MessagesRequest, service: ServiceDep, chat: ChatDep) -> Response:
    """Answer a conversation."""
    chat_request = request.as_chat()
    rid = chat_request.ensure_rid("msg_")
    reply = await chat.start(chat_request, request.budget_tokens)
    message: dict[str, Any] = {
        "id": rid,
        "type": "message",
        "role": "assistant",
        "model": service.name,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": 0},
    }
    events = _events(message, reply.deltas, request.max_tokens)
    if request.stream:
        return event_stream("/v1/messages", events, named=True)
    async for _ in events:
        pass  # making the events fills the message in
    return json_response(message)


@router.post("/count_tokens")
async def count_tokens(request: MessagesRequest, chat: ChatDep) -> Response:
    """Count the tokens of a conversation's prompt."""
    return json_response({"input_tokens": await chat.count_tokens(request.as_chat())})


async def _events(
    message: dict[str, Any], deltas: AsyncIterator[Delta | MoreText], max_tokens: int | None
) -> AsyncIterator[Event]:
    """Yield the events of Anthropic's stream, and fill `message` in on the way."""
    content = message["content"]
    field = ""  # the key under which the open block holds its text
    has_broken_call = False

    def event(kind: str, **fields: Any) -> dict[str, Any]:
        """Return an event about the latest content block."""
        return {"type": f"content_block_{kind}", "index": len(content) - 1, **fields}

    def delta_event(delta: dict[str, str]) -> TextEvent:
        """Return the event that goes on with the latest content block."""
        return TextEvent(event("delta", delta=delta), named=True)

    yield {"type": "message_start", "message": message}
    async for block_event, value in blocks(deltas):
        if block_event == "open":
            field = "thinking" if value == "reasoning" else "text"
            content.append({"type": field, field: ""} | ({"signature": ""} if field == "thinking" else {}))
            yield event("start", content_block=content[-1])
            more_event = delta_event({"type": f"{field}_delta", field: BLANK})
        elif block_event in ("more", "call_more"):
            yield more_event.fill(value)
        elif block_event == "may_go_on":
            yield Shortcut(value.progress, more_event.fill, value.read)
        elif block_event == "close":
            content[-1][field] = value
            yield event("stop")
        elif block_event == "call_open":
            content.append({"type": "tool_use", "id": value["id"], "name": value["function"]["name"], "input": {}})
            yield event("start", content_block=content[-1])
            more_event = delta_event({"type": "input_json_delta", "partial_json": BLANK})
        elif block_event == "call":
            try:
                content[-1]["input"] = json.loads(value["function"]["arguments"])
            except ValueError:  # a streamed call may be cut off, and its client has the text
                has_broken_call = True
            yield event("stop")
    check_not_aborted(value.output)
    meta_info = value.output["meta_info"]
    ending = {"stop_reason": _STOP_REASONS[value.finish_reason], "stop_sequence": None}
    if isinstance(matched := meta_info["finish_reason"].get("matched"), str):
        ending = {"stop_reason": "stop_sequence", "stop_sequence": matched}
    elif value.finish_reason == "length" and meta_info["completion_tokens"] < (max_tokens or 0):
        ending["stop_reason"] = "model_context_window_exceeded"
    elif has_broken_call:
        # Anthropic's SDK completes partial JSON, so only this reason keeps its user from running half a call.
        ending["stop_reason"] = "max_tokens"
    usage = {
        "input_tokens": meta_info["prompt_tokens"] - meta_info["cached_tokens"],
        "output_tokens": meta_info["completion_tokens"],
    }
    message |= ending | {"usage": usage | {"cache_read_input_tokens": meta_info["cached_tokens"]}}
    yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
    yield {"type": "message_stop"}
