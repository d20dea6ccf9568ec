"""Anthropic's Messages API, as a translation to the chat path."""

import json
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from tritium.server.chat.deltas import Delta, blocks
from tritium.server.chat.handler import ChatDep
from tritium.server.chat.request import MAX_MESSAGES, MAX_TOOLS, ChatRequest, TranslatedRequest
from tritium.server.protocol import JsonSchema
from tritium.server.service import ServiceDep, check_not_aborted
from tritium.server.wire import StrictJsonRoute, event_stream, json_response

router = APIRouter(prefix="/v1/messages", route_class=StrictJsonRoute)
_ERROR_LABEL = "Error:"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class ImageSource(BaseModel):
    """Where an image comes from."""

    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class TextBlock(BaseModel):
    """A content block of text."""

    type: Literal["text"]
    text: str


class ImageBlock(BaseModel):
    """A content block with an image."""

    type: Literal["image"]
    source: ImageSource


class ThinkingBlock(BaseModel):
    """The reasoning of an earlier reply."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(BaseModel):
    """A tool call of an earlier reply."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(BaseModel):
    """The result of a tool call."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]] = ""
    is_error: bool | None = None

    def as_message(self) -> dict[str, Any]:
        """Return the result as a chat message. Chat templates have no place for `is_error`, so the content says it."""
        content = _chat_content(self.content)
        if self.is_error and isinstance(content, str):
            content = f"{_ERROR_LABEL} {content}"
        elif self.is_error:
            content = [{"type": "text", "text": _ERROR_LABEL}, *content]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


Block = Annotated[TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class Turn(BaseModel):
    """An entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Block], Field(fail_fast=True)]

    def as_messages(self) -> list[dict[str, Any]]:
        """Return the turn as chat messages: one for each tool result, and then one with the rest."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content, "tool_calls": []}]
        messages = []
        tool_calls = []
        thoughts = []
        for block in self.content:
            if isinstance(block, ToolResultBlock):
                messages.append(block.as_message())
            elif isinstance(block, ToolUseBlock):
                tool_calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
            elif isinstance(block, ThinkingBlock):
                thoughts.append(block.thinking)

        content = _chat_content(self.content)
        if content or not messages:
            message = {"role": self.role, "content": content, "tool_calls": tool_calls}
            if reasoning := " ".join(thoughts):
                message["reasoning_content"] = reasoning
            messages.append(message)
        return messages


class AnthropicTool(BaseModel):
    """An entry of `tools`."""

    name: str
    description: str = ""
    input_schema: dict[str, Any]

    def as_chat_tool(self) -> dict[str, Any]:
        """Return the tool in OpenAI's form."""
        return {"function": {"name": self.name, "description": self.description, "parameters": self.input_schema}}


class ToolChoice(BaseModel):
    """Whether the model may or must call a tool."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_chat_choice(self) -> str | dict[str, Any]:
        """Return the choice in OpenAI's form."""
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(BaseModel):
    """Whether the model reasons, and for how many tokens."""

    type: str
    budget_tokens: int | None = Field(None, ge=0)


class OutputConfig(BaseModel):
    """The JSON schema of the answer, and the reasoning effort."""

    format: JsonSchema | None = None
    effort: str | None = None


class MessagesRequest(TranslatedRequest):
    """The body of `/v1/messages` and of `/v1/messages/count_tokens`."""

    unsupported = TranslatedRequest.unsupported | dict.fromkeys(("mcp_servers", "container"))

    messages: list[Turn] = Field(max_length=MAX_MESSAGES, fail_fast=True)
    max_tokens: int | None = None
    system: str | list[TextBlock] = ""
    top_k: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[AnthropicTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: JsonSchema | None = None

    @property
    def budget_tokens(self) -> int | None:
        """The most tokens that the reply may reason for, or None if there is no such limit."""
        if self.thinking and self.thinking.type != "disabled":
            return self.thinking.budget_tokens
        return None

    def as_chat(self) -> ChatRequest:
        """Return the chat request that means the same."""
        messages: list[dict[str, Any]] = []
        if self.system:
            messages.append({"role": "system", "content": _chat_content(self.system)})
        for turn in self.messages:
            messages += turn.as_messages()

        variables: dict[str, Any] = {}
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        if self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        output_format = self.output_config.format or self.output_format
        return self.chat_request(
            messages=messages,
            max_tokens=self.max_tokens,
            top_k=self.top_k,
            stop=self.stop_sequences,
            json_schema=output_format.schema_ if output_format else None,
            tools=[tool.as_chat_tool() for tool in self.tools],
            tool_choice=self.tool_choice.as_chat_choice(),
            parallel_tool_calls=False if self.tool_choice.disable_parallel_tool_use else None,
            chat_template_kwargs=variables | self.chat_template_kwargs,
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
        )


def _chat_content(content: str | Sequence[Block]) -> str | list[Any]:
    """Return the text and the images of a content, as a chat message holds them."""
    if isinstance(content, str):
        return content
    parts = []
    for block in content:
        if isinstance(block, TextBlock):
            parts.append({"type": "text", "text": block.text})
        elif isinstance(block, ImageBlock):
            parts.append({"type": "image", "url": block.source.url or f"data:;base64,{block.source.data}"})
    return parts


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
    events = _events(message, reply.deltas)
    if request.stream:
        return event_stream("/v1/messages", events, named=True)
    async for _ in events:
        pass  # making the events fills the message in
    return json_response(message)


@router.post("/count_tokens")
async def count_tokens(request: MessagesRequest, chat: ChatDep) -> Response:
    """Count the tokens of a conversation's prompt."""
    return json_response({"input_tokens": await chat.count_tokens(request.as_chat())})


async def _events(message: dict[str, Any], deltas: AsyncIterator[Delta]) -> AsyncIterator[dict[str, Any]]:
    """Yield the events of Anthropic's stream, and fill `message` in on the way."""
    content = message["content"]
    field = ""  # the key under which the open block holds its text

    def event(kind: str, **fields: Any) -> dict[str, Any]:
        """Return an event about the latest content block."""
        return {"type": f"content_block_{kind}", "index": len(content) - 1, **fields}

    yield {"type": "message_start", "message": message}
    async for block_event, value in blocks(deltas):
        if block_event == "open":
            field = "thinking" if value == "reasoning" else "text"
            content.append({"type": field, field: ""} | ({"signature": ""} if field == "thinking" else {}))
            yield event("start", content_block=content[-1])
        elif block_event == "more":
            yield event("delta", delta={"type": f"{field}_delta", field: value})
        elif block_event == "close":
            content[-1][field] = value
            yield event("stop")
        elif block_event == "call":
            content.append({"type": "tool_use", "id": value["id"], "name": value["function"]["name"], "input": {}})
            yield event("start", content_block=content[-1])
            yield event("delta", delta={"type": "input_json_delta", "partial_json": value["function"]["arguments"]})
            content[-1]["input"] = json.loads(value["function"]["arguments"])
            yield event("stop")
    check_not_aborted(value.output)
    meta_info = value.output["meta_info"]
    ending = {"stop_reason": _STOP_REASONS[value.finish_reason], "stop_sequence": None}
    if isinstance(matched := meta_info["finish_reason"].get("matched"), str):
        ending = {"stop_reason": "stop_sequence", "stop_sequence": matched}
    usage = {
        "input_tokens": meta_info["prompt_tokens"] - meta_info["cached_tokens"],
        "output_tokens": meta_info["completion_tokens"],
    }
    message |= ending | {"usage": usage | {"cache_read_input_tokens": meta_info["cached_tokens"]}}
    yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
    yield {"type": "message_stop"}
