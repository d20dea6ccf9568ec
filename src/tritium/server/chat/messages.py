"""Puts a chat request's messages, tools and settings into the form that the engine takes."""

import json
from contextlib import suppress
from typing import Any

from tritium.errors import InputError
from tritium.server.chat.request import ChatRequest, Message

# These are arguments of the function that renders a template, and not variables in it.
_RESERVED_VARIABLES = {"chat_template", "conversation", "messages", "tokenize", "tokenizer_kwargs", "tools"}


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


def template_message(message: Message) -> dict[str, Any]:
    """Return a message for the engine, which adapts it to the chat template."""
    fields = message.model_dump(exclude_none=True)
    for call in fields.get("tool_calls", ()):
        function = call["function"]
        # Parsed arguments are written in the model's own spacing, whatever the client's was.
        with suppress(TypeError, ValueError, RecursionError):
            if isinstance(parsed := json.loads(function["arguments"]), dict):
                function["arguments"] = parsed
    return fields
