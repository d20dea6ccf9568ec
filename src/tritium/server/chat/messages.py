"""Puts a chat request's messages, tools and settings into the form that a model's chat template expects."""

import json
from typing import Any

from tritium.errors import InputError
from tritium.server.chat.formats import ChatFormat
from tritium.server.chat.request import ChatRequest, Message

# These are arguments of the function that renders a template, and not variables in it.
_RESERVED_VARIABLES = {"chat_template", "conversation", "messages", "tokenize", "tokenizer_kwargs", "tools"}
_TOOLS_TEXT = (
    'You can call these functions:\n%s\nTo call one, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>.'
)


def template_variables(request: ChatRequest) -> dict[str, Any]:
    """Return the variables that a request gives to the chat template, apart from its messages and tools."""
    variables = dict(request.chat_template_kwargs)
    for name in variables.keys() & _RESERVED_VARIABLES:
        raise InputError(f"chat_template_kwargs cannot set {name}")
    if request.enable_thinking is not None:
        variables.setdefault("enable_thinking", request.enable_thinking)
    if request.reasoning_effort:
        variables.setdefault("reasoning_effort", request.reasoning_effort)
        variables.setdefault("enable_thinking", request.reasoning_effort != "none")
    if not request.add_generation_prompt:
        variables["add_generation_prompt"] = False
    if request.continue_final_message:
        variables |= {"add_generation_prompt": False, "continue_final_message": True}
    return variables


def template_message(message: Message, chat_format: ChatFormat) -> dict[str, Any]:
    """Return a message as chat templates take it, with the arguments of its tool calls parsed."""
    fields = message.model_dump(exclude_none=True)
    if message.role == "developer" and "developer" not in chat_format.template:
        fields["role"] = "system"
    if message.role == "assistant":
        fields.setdefault("content", "")
    if "reasoning_content" in fields and chat_format.is_harmony:
        fields["thinking"] = fields["reasoning_content"]
    if not fields.get("tool_calls"):
        fields.pop("tool_calls", None)
    for call in fields.get("tool_calls", ()):
        call["type"] = "function"
        function = call["function"]
        if isinstance(function["arguments"], str):
            try:
                function["arguments"] = json.loads(function["arguments"] or "{}")
            except (ValueError, RecursionError) as error:
                raise InputError(f"the arguments of an earlier tool call are not JSON: {error}") from None
    return fields


def name_calls_in_their_ids(messages: list[dict[str, Any]]) -> None:
    """Give earlier tool calls, and their results, ids such as `functions.name:0`, numbered through the conversation.

    Kimi's templates write a call's id and not its name, so the model would otherwise not see what it had called.
    """
    new_ids: dict[str, str] = {}
    num_calls = 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            new_id = f"functions.{call['function']['name']}:{num_calls}"
            new_ids[call["id"]] = new_id
            call["id"] = new_id
            num_calls += 1
        answered_id = message.get("tool_call_id")
        if isinstance(answered_id, str):
            message["tool_call_id"] = new_ids.get(answered_id, answered_id)


def write_tools_as_text(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> None:
    """Write the tools and the earlier calls into the messages' text, for a template that knows nothing of tools."""
    for message in messages:
        for call in message.pop("tool_calls", ()):
            _append_line(message, f"<tool_call>{json.dumps(call['function'], ensure_ascii=False)}</tool_call>")
        if message["role"] == "tool":
            message["role"] = "user"
    if tools and messages:
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system"})
        definitions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        _append_line(messages[0], _TOOLS_TEXT % definitions)


def _append_line(message: dict[str, Any], line: str) -> None:
    """Add a line of text to the end of a message's content, which becomes a list of parts."""
    parts = message.get("content") or []
    if isinstance(parts, str):
        parts = [{"type": "text", "text": parts}]
    if not parts:
        message["content"] = [{"type": "text", "text": line}]
    elif isinstance(parts[-1].get("text"), str):  # a part of its own would get a space before it
        last_part = parts[-1] | {"text": f"{parts[-1]['text']}\n{line}"}
        message["content"] = [*parts[:-1], last_part]
    else:
        message["content"] = [*parts, {"type": "text", "text": f"\n{line}"}]
