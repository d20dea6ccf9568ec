"""OpenAI's Responses API, as a translation to the chat path. Nothing is stored, so a client sends its history."""

import time
import uuid
from collections.abc import AsyncIterator
from itertools import count
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field, field_validator

from tritium.server.chat.deltas import Delta, blocks
from tritium.server.chat.handler import ChatDep
from tritium.server.chat.request import MAX_MESSAGES, MAX_TOOLS, ChatRequest, Function, TranslatedRequest
from tritium.server.service import Service, ServiceDep, check_not_aborted
from tritium.server.wire import StrictJsonRoute, event_stream, json_response

router = APIRouter(route_class=StrictJsonRoute)
# The fields of a request that its response repeats.
_ECHOED_FIELDS = {
    "instructions",
    "max_output_tokens",
    "temperature",
    "top_p",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
}


class ContentPart(BaseModel):
    """A text or an image in an item's content."""

    type: Literal["input_text", "output_text", "reasoning_text", "text", "input_image"]
    text: str = ""
    image_url: str | None = None


Content = str | Annotated[list[ContentPart], Field(fail_fast=True)]


class InputItem(BaseModel):
    """An entry of `input`: a message, a function call, its output, or reasoning."""

    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: str = "user"
    content: Content | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: Content = ""


class FunctionTool(Function):
    """An entry of `tools`. Unlike in chat, the function's fields stand beside its type."""

    type: Literal["function"]


class TextFormat(BaseModel):
    """The form that the answer must have."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")

    def as_response_format(self) -> dict[str, Any] | None:
        """Return chat's `response_format` for it."""
        if self.type == "text":
            return None
        json_schema = None if self.schema_ is None else {"schema": self.schema_}
        return {"type": self.type, "json_schema": json_schema}


class TextSettings(BaseModel):
    """The request's `text`."""

    format: TextFormat = TextFormat()


class Reasoning(BaseModel):
    """The request's `reasoning`."""

    effort: str | None = None


class ResponsesRequest(TranslatedRequest):
    """The body of `/v1/responses`."""

    unsupported = TranslatedRequest.unsupported | dict.fromkeys(
        ("previous_response_id", "conversation", "background", "prompt")
    )

    input: str | Annotated[list[InputItem], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: Reasoning = Reasoning()
    include: list[str] = Field([], fail_fast=True)

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError("message.output_text.logprobs is not supported; /v1/chat/completions gives logprobs")
        return include

    def as_chat(self) -> ChatRequest:
        """Return the chat request that means the same."""
        choice = self.tool_choice
        return self.chat_request(
            messages=self._chat_messages(),
            max_tokens=self.max_output_tokens,
            reasoning_effort=self.reasoning.effort,
            tools=[{"function": tool.model_dump()} for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.text.format.as_response_format(),
        )

    def _chat_messages(self) -> list[dict[str, Any]]:
        """Return the instructions and the input as chat messages. Consecutive items of the assistant become one."""
        messages: list[dict[str, Any]] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        items = [InputItem(content=self.input)] if isinstance(self.input, str) else self.input
        for item in items:
            if item.type == "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _chat_content(item.output)})
            elif item.type == "message" and item.role != "assistant":
                messages.append({"role": item.role, "content": _chat_content(item.content or "")})
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": "", "tool_calls": []})
                _add_to_reply(messages[-1], item)
        return messages


def _add_to_reply(message: dict[str, Any], item: InputItem) -> None:
    """Add an item of the assistant's to a chat message: a function call, text or reasoning."""
    if item.type == "function_call":
        function = {"name": item.name, "arguments": item.arguments}
        message["tool_calls"].append({"id": item.call_id, "function": function})
        return
    text = item.content if isinstance(item.content, str) else " ".join(part.text for part in item.content or ())
    field = "content" if item.type == "message" else "reasoning_content"
    message[field] = " ".join(filter(None, [message.get(field), text]))


def _chat_content(content: Content) -> str | list[dict[str, Any]]:
    """Return an item's text and images as a chat message holds them."""
    if isinstance(content, str):
        return content
    parts: list[dict[str, Any]] = []
    for part in content:
        if part.type == "input_image":
            parts.append({"type": "image", "url": part.image_url})
        else:
            parts.append({"type": "text", "text": part.text})
    return parts


@router.post("/v1/responses")
async def responses(request: ResponsesRequest, service: ServiceDep, chat: ChatDep) -> Response:
    """Answer a text or a conversation."""
    chat_request = request.as_chat()
    response = {
        "id": chat_request.ensure_rid("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": service.name,
        "status": "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
        **request.model_dump(include=_ECHOED_FIELDS),
    }
    reply = await chat.start(chat_request)
    events = _events(service, response, reply.deltas)
    if request.stream:
        return event_stream("/v1/responses", events, named=True)
    async for _ in events:
        pass  # making the events fills the response in
    return json_response(response)


async def _events(
    service: Service, response: dict[str, Any], deltas: AsyncIterator[Delta]
) -> AsyncIterator[dict[str, Any]]:
    """Yield the events of the Responses stream, and fill `response` in on the way."""
    output = response["output"]
    sequence_numbers = count()
    part: dict[str, Any] = {}  # the open content part, without its text

    def event(kind: str, **fields: Any) -> dict[str, Any]:
        """Return the next event, which is about the whole response or else about its latest item."""
        place = {} if "response" in fields else {"output_index": len(output) - 1, "item_id": output[-1]["id"]}
        return {"type": f"response.{kind}", "sequence_number": next(sequence_numbers), **place, **fields}

    def added(kind: str, **fields: Any) -> dict[str, Any]:
        """Add an item to the output, and return the event that announces it."""
        output.append({"id": f"item_{uuid.uuid4().hex}", "type": kind, "status": "in_progress", **fields})
        return event("output_item.added", item=output[-1])

    def done(**fields: Any) -> dict[str, Any]:
        """Complete the latest item with these fields, and return the event that says so."""
        output[-1] |= {"status": "completed", **fields}
        return event("output_item.done", item=output[-1])

    yield event("created", response=response)
    yield event("in_progress", response=response)
    async for block_event, value in blocks(deltas):
        if block_event == "open":
            is_text = value == "content"
            part = {"type": "output_text", "annotations": []} if is_text else {"type": "reasoning_text"}
            yield added("message", role="assistant", content=[]) if is_text else added(value, summary=[], content=[])
            yield event("content_part.added", content_index=0, part=part | {"text": ""})
        elif block_event == "more":
            yield event(f"{part['type']}.delta", content_index=0, delta=value, logprobs=[])
        elif block_event == "close":
            yield event(f"{part['type']}.done", content_index=0, text=value, logprobs=[])
            yield event("content_part.done", content_index=0, part=part | {"text": value})
            yield done(content=[part | {"text": value}])
        elif block_event == "call":
            name, arguments = value["function"].values()
            yield added("function_call", call_id=value["id"], name=name, arguments="")
            yield event("function_call_arguments.delta", delta=arguments)
            yield event("function_call_arguments.done", name=name, arguments=arguments)
            yield done(arguments=arguments)
    check_not_aborted(value.output)
    meta_info = value.output["meta_info"]
    was_cut = value.finish_reason == "length"
    reasoning_text = "".join(item["content"][0]["text"] for item in output if item["type"] == "reasoning")
    reasoning_ids = (
        await service.run_in_pool(lambda: service.input_processor.prompt_tokenizer.tokenize(reasoning_text, False))
        if reasoning_text
        else []
    )
    response["usage"] = {
        "input_tokens": meta_info["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": meta_info["cached_tokens"], "cache_write_tokens": 0},
        "output_tokens": meta_info["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": min(len(reasoning_ids), meta_info["completion_tokens"])},
        "total_tokens": meta_info["prompt_tokens"] + meta_info["completion_tokens"],
    }
    response["status"] = "incomplete" if was_cut else "completed"
    response["incomplete_details"] = {"reason": "max_output_tokens"} if was_cut else None
    yield event(response["status"], response=response)
