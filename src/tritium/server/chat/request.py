"""OpenAI's chat request. The requests of the Responses and Anthropic APIs are translated to it."""

import logging
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from tritium.server.protocol import GenerationRequest, RequestBody

MAX_TOOLS = 512
MAX_MESSAGES = 65536
# A schema with no other keywords than these describes a plain function signature.
_SIGNATURE_KEYWORDS = {"type", "properties", "required", "$defs", "title", "description"}
# Claude Code opens its system prompt with this line. Its numbers change, so every prompt would miss the prefix cache.
_BILLING_LINE = re.compile(r"x-anthropic-billing-header:[^\n]*\n*")

_log = logging.getLogger("tritium.server")


class Function(BaseModel):
    """A function that the model may call."""

    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str | None = ""
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, exclude=True)  # the chat template does not see it

    def arguments_schema(self) -> dict[str, Any]:
        """Return the JSON schema of a call's arguments. A plain signature allows no arguments but those it lists."""
        parameters = self.parameters or {}
        schema: dict[str, Any] = {"type": "object"}
        if parameters.keys() <= _SIGNATURE_KEYWORDS:
            schema["additionalProperties"] = False
        return schema | parameters


class Tool(BaseModel):
    """An entry of `tools`, or a `tool_choice` that names a function."""

    type: Literal["function"] = "function"
    function: Function


class FunctionCall(BaseModel):
    """The function and the arguments of an earlier tool call."""

    name: str
    arguments: str | dict[str, Any] = "{}"


class EarlierToolCall(BaseModel):
    """A tool call in an assistant's message of the history."""

    id: str = ""
    function: FunctionCall


class Message(BaseModel):
    """One message of the history. Its other fields, such as `tool_call_id`, reach the chat template as they are."""

    model_config = ConfigDict(extra="allow")

    role: str
    content: str | Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    tool_calls: list[EarlierToolCall] | None = Field(None, max_length=MAX_TOOLS)


class ChatRequest(GenerationRequest):
    """The body of `/v1/chat/completions`."""

    unsupported = GenerationRequest.unsupported | {"truncate_prompt_tokens": -1}
    unsupported |= dict.fromkeys(("chat_template", "documents", "add_special_tokens", "echo", "reasoning", "thinking"))

    messages: list[Message] = Field(max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=128)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    separate_reasoning: bool = True
    include_reasoning: Literal[True] = True

    @model_validator(mode="before")
    @classmethod
    def _translate_other_spellings(cls, body: Any) -> Any:
        """Follow DeepSeek's `thinking` and OpenRouter's `reasoning`, where a field of this route means the same."""
        if not isinstance(body, dict):
            return body
        body = dict(body)
        if body.get("thinking") in ({"type": "enabled"}, {"type": "disabled"}):
            body.setdefault("enable_thinking", body.pop("thinking")["type"] == "enabled")
        if isinstance(body.get("reasoning"), dict) and body["reasoning"].keys() == {"effort"}:
            body.setdefault("reasoning_effort", body.pop("reasoning")["effort"])
        return body

    @field_validator("messages")
    @classmethod
    def _drop_billing_line(cls, messages: list[Message]) -> list[Message]:
        """Remove Claude Code's billing line. A proxy may have translated its request to any of the chat APIs."""
        if not messages or messages[0].role not in ("system", "developer") or not messages[0].content:
            return messages
        content = _without_billing_line(messages[0].content)
        if not content:
            return messages[1:]
        return [messages[0].model_copy(update={"content": content}), *messages[1:]]

    @property
    def forces_tool_call(self) -> bool:
        """Whether `tool_choice` is `required` or names a function."""
        return self.tool_choice not in ("auto", "none")

    @property
    def max_tool_calls(self) -> int | None:
        """How many of a reply's tool calls are returned, or None for all."""
        return None if self.parallel_tool_calls else 1


class TranslatedRequest(RequestBody):
    """A request of another chat API, which becomes a `ChatRequest`."""

    # These APIs have no place for several choices, and their routes give no logprobs.
    unsupported = ChatRequest.unsupported | {"n": 1, "logprobs": None, "top_logprobs": None}

    model: str = ""
    lora_path: str | None = None
    cache_salt: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    stream: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def chat_request(self, **translated: Any) -> ChatRequest:
        """Return a `ChatRequest` with the `translated` fields, and any other chat fields that the client sent."""
        shared = self.model_dump(include=set(TranslatedRequest.model_fields))
        chat_fields = ChatRequest.model_fields.keys() - self.unsupported.keys()
        extras = {name: value for name, value in (self.model_extra or {}).items() if name in chat_fields}
        translated = {name: value for name, value in translated.items() if value is not None}
        return ChatRequest.model_validate(shared | extras | translated)


def _without_billing_line(content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """Return a content without the billing line with which its text, or any of its parts, begins."""
    if isinstance(content, str):
        line = _BILLING_LINE.match(content)
        return content[line.end() :] if line else content
    parts = []
    for part in content:
        text = part.get("text")
        if not (isinstance(text, str) and _BILLING_LINE.match(text)):
            parts.append(part)
        elif rest := _without_billing_line(text):
            parts.append(part | {"text": rest})
    return parts


def log_hosted_tools(types: Iterable[str]) -> None:
    """Log that tools of these types are left out of a request, because only their API's own provider has them."""
    if names := ", ".join(sorted(set(types))):
        warn_once(f"tools that only the API's own provider has are left out of the prompt: {names[:200]!a}")


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    """Log a warning unless it was logged lately. An agent sends the same tools with each of its requests."""
    _log.warning("%s", message)
