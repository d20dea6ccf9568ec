"""Adapts a conversation to a chat template, so that it renders and nothing in it is lost."""

from typing import Any

from tritium.engine.frontend.prompt.history.calls import (
    REASONING_FIELDS,
    adapt_calls,
    complete_tool,
    describe_tools,
)
from tritium.engine.frontend.prompt.history.contents import Message, is_empty, kind_of, move_media, reshape
from tritium.engine.frontend.prompt.history.traits import Traits
from tritium.engine.frontend.prompt.history.turns import order_turns

Variables = dict[str, Any]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def adapt(messages: list[Message], variables: Variables, traits: Traits) -> tuple[list[Message], Variables]:
    """Return the messages and variables to give to a template. What it takes as it is stays as it is."""
    variables = _adapt_effort(variables, traits)
    messages = [_with_known_role(message, traits) for message in messages]
    if tools := variables.get("tools"):
        if not traits.lists_tools:
            messages = describe_tools(messages, tools, traits)
            del variables["tools"]
        elif not traits.takes_bare_tools:
            variables["tools"] = [complete_tool(tool) for tool in tools]

    messages = [message for message in messages if not _is_refused_as_empty(message, traits)] or messages
    if traits.takes_results:
        messages = adapt_calls(move_media(messages, traits), traits)
    else:  # results become a user's messages, which keep their media
        messages = move_media(adapt_calls(messages, traits), traits)
    messages = order_turns(messages, traits)
    return [_place_reasoning(reshape(message, traits), traits) for message in messages], variables


def _adapt_effort(variables: Variables, traits: Traits) -> Variables:
    """Return a copy of the variables, with the nearest `reasoning_effort` that the template knows."""
    effort = variables.get("reasoning_effort")
    if not isinstance(effort, str) or effort not in traits.refused_efforts:
        return dict(variables)
    known = [name for name in reversed(EFFORTS[1:]) if name not in traits.refused_efforts]  # the higher wins a tie
    if not known:
        return {name: value for name, value in variables.items() if name != "reasoning_effort"}
    nearest = min(known, key=lambda name: abs(EFFORTS.index(name) - EFFORTS.index(effort)))
    return variables | {"reasoning_effort": nearest}


def _with_known_role(message: Message, traits: Traits) -> Message:
    if message["role"] == "developer" and not traits.takes_developer:
        return message | {"role": "system"}
    return message


def _is_refused_as_empty(message: Message, traits: Traits) -> bool:
    """Return whether a message says nothing, is no turn that the model must answer, and would be refused."""
    if message["role"] not in traits.needs_text or kind_of(message) not in ("system", "answer"):
        return False
    return is_empty(message["content"]) and not message.get("reasoning_content")


def _place_reasoning(message: Message, traits: Traits) -> Message:
    """Return a message with its reasoning in the field that the template reads, and in the standard one."""
    if "reasoning_content" not in message:
        return message
    fields = [name for name in REASONING_FIELDS if name == traits.reasoning_field or name in message]
    return message | dict.fromkeys(fields, message["reasoning_content"])
