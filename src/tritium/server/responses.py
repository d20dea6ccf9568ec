"""OpenAI's Responses API, as a translation to the chat path. Nothing is stored, so a client sends its history."""

import time
import uuid
from collections.abc import AsyncIterator
from itertools import count
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field, field_validator

from tritium.server.chat import (
    MAX_MESSAGES,
    MAX_TOOLS,
    ChatRequest,
    Chatting,
    Delta,
    Function,
    TranslatedRequest,
    blocks,
)
from tritium.server.service import Served, Service
from tritium.server.wire import Route, event_stream, reply

router = APIRouter(route_class=Route)


class Part(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "text", "input_image"]
    text: str = ""
    image_url: str | None = None


Content = str | Annotated[list[Part], Field(fail_fast=True)]


class Item(BaseModel):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: str = "user"
    content: Content | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: Content = ""


class FunctionTool(Function):
    type: Literal["function"]


class TextFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")


class TextSettings(BaseModel):
    format: TextFormat = TextFormat()


class Reasoning(BaseModel):
    effort: str | None = None


class ResponsesRequest(TranslatedRequest):
    unsupported = TranslatedRequest.unsupported | dict.fromkeys(
        ("previous_response_id", "conversation", "background", "prompt")
    )

    input: str | Annotated[list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True)]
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
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.instructions}] * bool(self.instructions)
        for item in [Item(content=self.input)] if isinstance(self.input, str) else self.input:
            if item.type == "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _parts(item.output)})
            elif item.type == "message" and item.role != "assistant":
                messages.append({"role": item.role, "content": _parts(item.content or "")})
            else:  # consecutive items of the assistant's are one message
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": "", "tool_calls": []})
                text = item.content if isinstance(item.content, str) else " ".join(e.text for e in item.content or ())
                if item.type == "function_call":
                    called = {"name": item.name, "arguments": item.arguments}
                    messages[-1]["tool_calls"].append({"id": item.call_id, "function": called})
                else:
                    field = "content" if item.type == "message" else "reasoning_content"
                    messages[-1][field] = " ".join(filter(None, [messages[-1].get(field), text]))
        choice = self.tool_choice
        form = self.text.format
        schema = None if form.schema_ is None else {"schema": form.schema_}
        return self.chat_request(
            messages=messages,
            max_tokens=self.max_output_tokens,
            reasoning_effort=self.reasoning.effort,
            tools=[{"function": tool.model_dump()} for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=None if form.type == "text" else {"type": form.type, "json_schema": schema},
        )


def _parts(content: Content) -> Any:
    if isinstance(content, str):
        return content
    return [
        {"type": "image", "url": each.image_url} if each.type == "input_image" else {"type": "text", "text": each.text}
        for each in content
    ]


@router.post("/v1/responses")
async def responses(request: ResponsesRequest, service: Served, chat: Chatting) -> Response:
    translated = request.as_chat()
    response = {"id": translated.ensure_rid("resp_"), "object": "response", "created_at": int(time.time())}
    response |= {
        "model": service.name,
        "status": "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
    }
    echoed = {
        "instructions",
        "max_output_tokens",
        "temperature",
        "top_p",
        "tools",
        "tool_choice",
        "parallel_tool_calls",
    }
    response |= request.model_dump(include=echoed)
    events = _events(service, response, await chat.start(translated))
    if request.stream:
        return event_stream("/v1/responses", events, named=True)
    async for _ in events:
        pass
    return reply(response)


async def _events(
    service: Service, response: dict[str, Any], deltas: AsyncIterator[Delta]
) -> AsyncIterator[dict[str, Any]]:
    """They fill `response` in as they go."""
    output, numbers, part = response["output"], count(), dict[str, Any]()

    def event(kind: str, **fields: Any) -> dict[str, Any]:
        place = {} if "response" in fields else {"output_index": len(output) - 1, "item_id": output[-1]["id"]}
        return {"type": f"response.{kind}", "sequence_number": next(numbers), **place, **fields}

    def added(kind: str, **fields: Any) -> dict[str, Any]:
        output.append({"id": f"item_{uuid.uuid4().hex}", "type": kind, "status": "in_progress", **fields})
        return event("output_item.added", item=output[-1])

    def done(**fields: Any) -> dict[str, Any]:
        output[-1] |= {"status": "completed", **fields}
        return event("output_item.done", item=output[-1])

    yield event("created", response=response)
    yield event("in_progress", response=response)
    async for what, value in blocks(deltas):
        if what == "open":
            is_text = value == "content"
            part = {"type": "output_text", "annotations": []} if is_text else {"type": "reasoning_text"}
            yield added("message", role="assistant", content=[]) if is_text else added(value, summary=[], content=[])
            yield event("content_part.added", content_index=0, part=part | {"text": ""})
        elif what == "more":
            yield event(f"{part['type']}.delta", content_index=0, delta=value, logprobs=[])
        elif what == "close":
            yield event(f"{part['type']}.done", content_index=0, text=value, logprobs=[])
            yield event("content_part.done", content_index=0, part=part | {"text": value})
            yield done(content=[part | {"text": value}])
        elif what == "call":
            name, arguments = value["function"].values()
            yield added("function_call", call_id=value["id"], name=name, arguments="")
            yield event("function_call_arguments.delta", delta=arguments)
            yield event("function_call_arguments.done", name=name, arguments=arguments)
            yield done(arguments=arguments)
    service.check_whole(value.output)
    meta, was_cut = value.output["meta_info"], value.finish_reason == "length"
    text = "".join(each["content"][0]["text"] for each in output if each["type"] == "reasoning")
    thought = (
        await service.off_loop(lambda: service.input_processor.prompt_tokenizer.tokenize(text, False)) if text else []
    )
    response["usage"] = {
        "input_tokens": meta["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": meta["cached_tokens"], "cache_write_tokens": 0},
        "output_tokens": meta["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": min(len(thought), meta["completion_tokens"])},
        "total_tokens": meta["prompt_tokens"] + meta["completion_tokens"],
    }
    response["status"] = "incomplete" if was_cut else "completed"
    response["incomplete_details"] = {"reason": "max_output_tokens"} if was_cut else None
    yield event(response["status"], response=response)
