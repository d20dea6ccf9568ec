"""Anthropic's Messages API, as a translation to the chat path."""

import json
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from tritium.server.chat import MAX_MESSAGES, MAX_TOOLS, ChatRequest, Chatting, Delta, TranslatedRequest, blocks
from tritium.server.service import Served, Service
from tritium.server.wire import Route, event_stream, reply

router = APIRouter(prefix="/v1/messages", route_class=Route)
_ERROR_LABEL = "Error:"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class Source(BaseModel):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class Text(BaseModel):
    type: Literal["text"]
    text: str


class Picture(BaseModel):
    type: Literal["image"]
    source: Source


class Thought(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[Text | Picture, Field(discriminator="type")]] = ""
    is_error: bool | None = None

    def as_message(self) -> dict[str, Any]:
        """Chat templates have no place for `is_error`, so the content says it."""
        content = _parts(self.content)
        if self.is_error and isinstance(content, str):
            content = f"{_ERROR_LABEL} {content}"
        elif self.is_error:
            content = [{"type": "text", "text": _ERROR_LABEL}, *content]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


Block = Annotated[Text | Picture | Thought | ToolUse | ToolResult, Field(discriminator="type")]


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Block], Field(fail_fast=True)]


class AnthropicTool(BaseModel):
    name: str
    description: str = ""
    input_schema: dict[str, Any]


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(BaseModel):
    type: str
    budget_tokens: int | None = Field(None, ge=0)


class Format(BaseModel):
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(BaseModel):
    format: Format | None = None
    effort: str | None = None


class MessagesRequest(TranslatedRequest):
    unsupported = TranslatedRequest.unsupported | dict.fromkeys(("mcp_servers", "container"))

    messages: list[Turn] = Field(max_length=MAX_MESSAGES, fail_fast=True)
    max_tokens: int | None = None
    system: str | list[Text] = ""
    top_k: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[AnthropicTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None

    def as_chat(self) -> ChatRequest:
        messages = [{"role": "system", "content": _parts(self.system)}] if self.system else []
        for turn in self.messages:
            own = [] if isinstance(turn.content, str) else turn.content
            results = [each for each in own if isinstance(each, ToolResult)]
            messages += [result.as_message() for result in results]
            calls = [
                {"id": e.id, "function": {"name": e.name, "arguments": e.input}} for e in own if isinstance(e, ToolUse)
            ]
            thought = " ".join(each.thinking for each in own if isinstance(each, Thought))
            if (content := _parts(turn.content)) or not results:
                messages.append({"role": turn.role, "content": content, "tool_calls": calls})
                messages[-1] |= {"reasoning_content": thought} if thought else {}
        choice, form = self.tool_choice, self.output_config.format or self.output_format
        named = {"any": "required", "tool": {"function": {"name": choice.name}}}
        tools = [
            {"name": each.name, "description": each.description, "parameters": each.input_schema} for each in self.tools
        ]
        settings: dict[str, Any] = {}
        if self.thinking:
            settings["enable_thinking"] = self.thinking.type != "disabled"
        if self.output_config.effort:
            settings["reasoning_effort"] = self.output_config.effort
        return self.chat_request(
            messages=messages,
            max_tokens=self.max_tokens,
            top_k=self.top_k,
            stop=self.stop_sequences,
            json_schema=form and form.schema_,
            tools=[{"function": tool} for tool in tools],
            tool_choice=named.get(choice.type, choice.type),
            parallel_tool_calls=False if choice.disable_parallel_tool_use else None,
            chat_template_kwargs=settings | self.chat_template_kwargs,
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
        )


def _parts(content: Any) -> Any:
    if isinstance(content, str):
        return content
    return [
        each.model_dump()
        if isinstance(each, Text)
        else {"type": "image", "url": each.source.url or f"data:;base64,{each.source.data}"}
        for each in content
        if isinstance(each, Text | Picture)
    ]


@router.post("")
async def messages(request: MessagesRequest, service: Served, chat: Chatting) -> Response:
    translated = request.as_chat()
    rid = translated.ensure_rid("msg_")
    budget_tokens = request.thinking.budget_tokens if request.thinking and request.thinking.type != "disabled" else None
    prompt_tokens, deltas = await chat.start_within_budget(translated, budget_tokens)
    message: dict[str, Any] = {"id": rid, "type": "message", "role": "assistant"}
    message |= {"model": service.name, "content": [], "stop_reason": None, "stop_sequence": None}
    message["usage"] = {"input_tokens": prompt_tokens, "output_tokens": 0}
    events = _events(service, message, deltas)
    if request.stream:
        return event_stream("/v1/messages", events, named=True)
    async for _ in events:
        pass
    return reply(message)


@router.post("/count_tokens")
async def count_tokens(request: MessagesRequest, chat: Chatting) -> Response:
    return reply({"input_tokens": await chat.count_tokens(request.as_chat())})


async def _events(
    service: Service, message: dict[str, Any], deltas: AsyncIterator[Delta]
) -> AsyncIterator[dict[str, Any]]:
    """They fill `message` in as they go."""
    content, field = message["content"], ""

    def event(kind: str, **fields: Any) -> dict[str, Any]:
        return {"type": f"content_block_{kind}", "index": len(content) - 1, **fields}

    yield {"type": "message_start", "message": message}
    async for what, value in blocks(deltas):
        if what == "open":
            field = "thinking" if value == "reasoning" else "text"
            content.append({"type": field, field: ""} | ({"signature": ""} if field == "thinking" else {}))
            yield event("start", content_block=content[-1])
        elif what == "more":
            yield event("delta", delta={"type": f"{field}_delta", field: value})
        elif what == "close":
            content[-1][field] = value
            yield event("stop")
        elif what == "call":
            content.append({"type": "tool_use", "id": value["id"], "name": value["function"]["name"], "input": {}})
            yield event("start", content_block=content[-1])
            yield event("delta", delta={"type": "input_json_delta", "partial_json": value["function"]["arguments"]})
            content[-1]["input"] = json.loads(value["function"]["arguments"])
            yield event("stop")
    service.check_whole(value.output)
    meta = value.output["meta_info"]
    ending = {"stop_reason": _STOP_REASONS[value.finish_reason], "stop_sequence": None}
    if isinstance(matched := meta["finish_reason"].get("matched"), str):
        ending = {"stop_reason": "stop_sequence", "stop_sequence": matched}
    usage = {"input_tokens": meta["prompt_tokens"] - meta["cached_tokens"], "output_tokens": meta["completion_tokens"]}
    message |= ending | {"usage": usage | {"cache_read_input_tokens": meta["cached_tokens"]}}
    yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
    yield {"type": "message_stop"}
