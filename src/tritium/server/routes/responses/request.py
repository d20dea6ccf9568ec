"""The body of a request to the Responses API, and the chat request that means the same."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, field_validator, model_validator

from tritium.errors import InputError
from tritium.server.chat.request import MAX_MESSAGES, MAX_TOOLS, ChatRequest, Tool, TranslatedRequest
from tritium.server.routes.responses.tools import INPUT_ARGUMENT, SEARCH_NAME, ToolEntry, Toolset, function_name

CallType = Literal["function_call", "custom_tool_call", "tool_search_call"]
ResultType = Literal["function_call_output", "custom_tool_call_output", "tool_search_output"]
Tools = Annotated[list[ToolEntry], Field(max_length=MAX_TOOLS, fail_fast=True)]


class ContentPart(BaseModel):
    """A text or an image in an item's content."""

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "input_image"]
    text: str = ""
    image_url: str | None = None


Content = str | Annotated[list[ContentPart], Field(fail_fast=True)]


class InputItem(BaseModel):
    """An entry of `input`: a message, reasoning, a tool call, its result, more tools, or the id of a stored item."""

    type: Literal["message", "reasoning", CallType, ResultType, "additional_tools", "item_reference"] = "message"
    id: str | None = None
    role: str = "user"
    content: Content | None = None
    summary: Content | None = None
    call_id: str | None = ""
    name: str | None = ""
    namespace: str | None = None
    arguments: str | dict[str, Any] = "{}"
    input: str = ""  # of a custom tool
    output: Content = ""
    tools: Tools = []

    @model_validator(mode="before")
    @classmethod
    def _name_reference(cls, item: Any) -> Any:
        """A reference may leave its type out."""
        if isinstance(item, dict) and not item.get("type") and item.keys() - {"type"} == {"id"}:
            return item | {"type": "item_reference"}
        return item

    def as_chat_call(self) -> dict[str, Any]:
        """Return an earlier call of any kind as a call of the function that stands for its tool."""
        name = SEARCH_NAME if self.type == "tool_search_call" else function_name(self.name or "", self.namespace)
        arguments = {INPUT_ARGUMENT: self.input} if self.type == "custom_tool_call" else self.arguments
        return {"id": self.call_id or "", "function": {"name": name, "arguments": arguments}}

    def as_chat_result(self) -> dict[str, Any]:
        """Return a call's result as a chat message. The tools that a search found join the others in the prompt."""
        content = _chat_content(self.output)
        if self.type == "tool_search_output":
            content = json.dumps({"loaded_tools": list(Toolset(self.tools).functions)})
        return {"role": "tool", "tool_call_id": self.call_id or "", "content": content}


class NamedChoice(BaseModel):
    """A tool that `tool_choice` names."""

    type: str
    name: str = ""
    namespace: str | None = None

    def functions_in(self, toolset: Toolset) -> list[str]:
        """Return the names of the functions that stand for it."""
        return toolset.names_of(SEARCH_NAME if self.type == "tool_search" else self.name, self.namespace)


class ToolChoice(NamedChoice):
    """A `tool_choice` that forces one tool, or one of type `allowed_tools`, which narrows the tools down."""

    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedChoice] = Field([], max_length=MAX_TOOLS, fail_fast=True)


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

    unsupported = TranslatedRequest.unsupported | dict.fromkeys(("conversation", "background", "prompt"))

    input: str | Annotated[list[InputItem], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: Reasoning = Reasoning()
    include: list[str] = Field([], fail_fast=True)
    store: bool | None = None
    previous_response_id: str | None = None
    rid: str | None = None

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError("message.output_text.logprobs is not supported; /v1/chat/completions gives logprobs")
        return include

    @model_validator(mode="after")
    def _refuse_to_store_under_rid(self) -> "ResponsesRequest":
        if self.store and self.rid:
            raise ValueError("store cannot go with rid, because others could guess that id and read the response")
        return self

    @property
    def is_stored(self) -> bool:
        """Whether the response is to be kept. One whose id the client chose never is."""
        return self.store is not False and not self.rid

    @property
    def items(self) -> list[InputItem]:
        """The input as a list of items."""
        return [InputItem(content=self.input)] if isinstance(self.input, str) else self.input

    def toolset(self, history: Sequence[InputItem]) -> Toolset:
        """Return the request's tools, followed by those that its conversation has added."""
        return Toolset([*self.tools, *(tool for item in history for tool in item.tools)])

    def as_chat(self, history: Sequence[InputItem], toolset: Toolset) -> ChatRequest:
        """Return the chat request that means the same. `history` is the input, after the stored items before it."""
        names, choice = self._chat_choice(toolset)
        return self.chat_request(
            messages=self._chat_messages(history),
            max_tokens=self.max_output_tokens,
            reasoning_effort=self.reasoning.effort,
            tools=[Tool(function=toolset.functions[name]) for name in names],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.text.format.as_response_format(),
            rid=self.rid,
        )

    def _chat_choice(self, toolset: Toolset) -> tuple[list[str], str | Tool]:
        """Return the names of the functions that the model sees, and chat's `tool_choice` among them."""
        choice = self.tool_choice
        names = list(toolset.functions)
        if isinstance(choice, str):
            if choice == "required" and toolset.hosted_types and not names:
                raise _hosted_error(min(toolset.hosted_types))
            return names, choice
        if choice.type == "allowed_tools":
            allowed = {name for tool in choice.tools for name in tool.functions_in(toolset)}
            return [name for name in names if name in allowed], choice.mode

        chosen = choice.functions_in(toolset)
        if len(chosen) == 1:
            return names, Tool(function=toolset.functions[chosen[0]])
        if not chosen and choice.type not in ("function", "custom", "namespace"):
            raise _hosted_error(choice.type)
        return chosen, "required"

    def _chat_messages(self, history: Sequence[InputItem]) -> list[dict[str, Any]]:
        """Return the instructions and the items as chat messages. Consecutive items of the assistant become one."""
        messages: list[dict[str, Any]] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for item in history:
            if item.type.endswith("_output"):
                messages.append(item.as_chat_result())
            elif item.type == "message" and item.role != "assistant":
                messages.append({"role": item.role, "content": _chat_content(item.content or "")})
            elif item.type != "additional_tools":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": "", "tool_calls": []})
                _add_to_reply(messages[-1], item)
        return messages


def _hosted_error(tool_type: str) -> InputError:
    return InputError(f"tool_choice forces the tool {tool_type[:80]!r}, which only OpenAI has")


def _add_to_reply(message: dict[str, Any], item: InputItem) -> None:
    """Add an item of the assistant's to a chat message: a tool call, text or reasoning."""
    if item.type.endswith("_call"):
        message["tool_calls"].append(item.as_chat_call())
        return
    content = item.content or item.summary or ""
    text = content if isinstance(content, str) else " ".join(part.text for part in content)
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
