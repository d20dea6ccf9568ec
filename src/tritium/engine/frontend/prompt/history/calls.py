"""Adapts tools, earlier calls and their results to a chat template."""

# ruff: noqa: RUF001 (DeepSeek's tags have full-width bars)

import json
import re
from hashlib import sha256
from itertools import groupby
from typing import Any

from tritium.engine.frontend.prompt.history.contents import Message, is_empty, join, kind_of, tagged, text_of
from tritium.engine.frontend.prompt.history.traits import CallPlace, Traits

Call = dict[str, Any]
Tool = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
EXAMPLE_FUNCTION = {"name": "function_name", "arguments": {"parameter_name": "value"}}

# The first templates of DeepSeek V3 and R1 cannot be left to write their calls. They do so only for a null content,
# which transformers removes, and they close no single call and open none after the first.
DEEPSEEK_CALLS_START = "<｜tool▁calls▁begin｜>"
_DEEPSEEK_CALL = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```<｜tool▁call▁end｜>"
_DEEPSEEK_CALLS_END = "<｜tool▁calls▁end｜>"
_HERMES_CALL = '<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'

_TOOLS_TEXT = """# Tools

You can call these functions. Each line describes one in JSON.
<tools>
{definitions}
</tools>

Write each call in this form. Its result comes in the next turn.
{example}"""
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def parse_arguments(message: Message, traits: Traits) -> Message:
    """Return a message whose calls have objects as arguments, unless the template takes the strings that they have."""
    if not message.get("tool_calls") or (traits.writes_calls and traits.takes_string_arguments):
        return message
    calls = [_with_arguments(call, _as_object(call["function"]["arguments"])) for call in message["tool_calls"]]
    return message | {"tool_calls": calls}


def _as_object(arguments: str | dict[str, Any]) -> dict[str, Any]:
    """Parse arguments. Those that are no JSON object, as when a reply was cut off, become the value of one."""
    if not isinstance(arguments, str):
        return arguments
    try:
        parsed = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"arguments": arguments}


def _with_arguments(call: Call, arguments: Any) -> Call:
    return call | {"function": call["function"] | {"arguments": arguments}}


def complete_tool(tool: Tool) -> Tool:
    """Return a tool's definition with the optional fields that some templates cannot do without."""
    if not isinstance(tool.get("function"), dict):
        return tool
    function = tool["function"]
    parameters = dict(function.get("parameters") or {})
    parameters.setdefault("type", "object")
    parameters.setdefault("properties", {})
    return tool | {"function": function | {"description": function.get("description") or "", "parameters": parameters}}


def describe_tools(messages: list[Message], tools: list[Tool], traits: Traits) -> list[Message]:
    """Write the tools, and how to call them, at the end of the system prompt."""
    definitions = "\n".join(_to_json(tool.get("function", tool)) for tool in tools)
    example = traits.call_example or _calls_text([EXAMPLE_FUNCTION], traits)
    text = _TOOLS_TEXT.format(definitions=definitions, example=example)
    if kind_of(messages[0]) != "system":
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": join([messages[0]["content"], text])}, *messages[1:]]


def _calls_text(functions: list[dict[str, Any]], traits: Traits) -> str:
    """Return calls in DeepSeek's format, or else in Hermes', which models without one of their own know best."""
    is_deepseek = traits.call_text == "deepseek"
    form = _DEEPSEEK_CALL if is_deepseek else _HERMES_CALL
    text = "\n".join(
        form.format(name=_to_json(function["name"])[1:-1], arguments=_to_json(function["arguments"]))
        for function in functions
    )
    text = text.replace("</think>", r"<\/think>")  # the same JSON; a template may drop all that comes before this tag
    return DEEPSEEK_CALLS_START + text + _DEEPSEEK_CALLS_END if is_deepseek else text


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def result_as_text(result: Message) -> Message:
    """Return a tool's result as a user's message."""
    return {"role": "user", "content": tagged("tool_response", result["content"])}


def adapt_calls(messages: list[Message], traits: Traits) -> list[Message]:
    """Return a conversation with its calls and their results as the template takes them."""
    if traits.writes_calls:
        messages = _adapt_rounds(messages, traits)
    else:
        messages = [_calls_as_text(message, traits) if kind_of(message) == "call" else message for message in messages]
    return messages if traits.takes_results else _results_as_text(messages)


def _adapt_rounds(messages: list[Message], traits: Traits) -> list[Message]:
    """Adapt each round of a conversation: a message with calls, and the results that follow it."""
    rounds: list[list[Message]] = []  # any other message stands alone
    for message in messages:
        if kind_of(message) == "result" and rounds and kind_of(rounds[-1][0]) == "call":
            rounds[-1].append(message)
        else:
            rounds.append([message])
    last_answer = max((index for index, group in enumerate(rounds) if kind_of(group[0]) == "answer"), default=-1)

    adapted: list[Message] = []
    num_calls = 0
    for index, (message, *results) in enumerate(rounds):
        if kind_of(message) != "call":
            adapted.append(message)
            continue
        places: set[CallPlace] = {"later" if num_calls else "first"}
        if index < last_answer:
            places.add("finished")
        *texts, message = _settle_text(message, places, traits)
        adapted += texts + _adapt_round(message, results, num_calls, traits)
        num_calls += len(message["tool_calls"])
    return adapted


def _adapt_round(message: Message, results: list[Message], first_number: int, traits: Traits) -> list[Message]:
    """Return a message with calls, and their results. `first_number` calls came earlier in the conversation."""
    owners = _owners(message["tool_calls"], results)
    strays = []
    if None in owners and ("user", "result") in traits.refused_pairs:  # the template takes no result without a call
        num_kept = owners.index(None)
        strays = [result_as_text(result) for result in results[num_kept:]]
        results = results[:num_kept]
        owners = owners[:num_kept]

    calls = [_adapt_call(call, number, traits) for number, call in enumerate(message["tool_calls"], first_number)]
    message = message | {"tool_calls": calls}
    results = [
        result if owner is None else _adapt_result(result, calls[owner], traits)
        for result, owner in zip(results, owners, strict=True)
    ]
    turns = [message, *results] if traits.parallel_calls else _one_call_a_turn(message, results, owners)
    return turns + strays


def _calls_as_text(message: Message, traits: Traits) -> Message:
    """Return an assistant's message with its calls written after its text."""
    text = _calls_text([call["function"] for call in message["tool_calls"]], traits)
    return _without(message, "tool_calls") | {"content": join([message["content"], text], "\n")}


def _results_as_text(messages: list[Message]) -> list[Message]:
    """Return a conversation with each run of results as one user's message."""
    adapted: list[Message] = []
    for kind, run in groupby(messages, kind_of):
        if kind == "result":
            contents = [result_as_text(result)["content"] for result in run]
            adapted.append({"role": "user", "content": join(contents, "\n")})
        else:
            adapted += run
    return adapted


def _without(message: Message, *fields: str) -> Message:
    return {name: value for name, value in message.items() if name not in fields}


def _settle_text(message: Message, places: set[CallPlace], traits: Traits) -> list[Message]:
    """Return a message with calls, after a message of its own for its text if the template would lose that."""
    if is_empty(message["content"]):
        return [message]
    bare = _without(message, *REASONING_FIELDS)
    if places & traits.drops_text_beside_calls:
        return [_without(message, "tool_calls"), bare | {"content": ""}]
    if message.get("reasoning_content") and not traits.takes_reasoning_with_text:
        return [bare | {"content": join([message["reasoning_content"], text_of(message["content"])])}]
    return [message]


def _owners(calls: list[Call], results: list[Message]) -> list[int | None]:
    """Return the index of the call that each result answers: the one with its id, or else the first that is left."""
    index_of_id = {call["id"]: index for index, call in reversed(list(enumerate(calls))) if call.get("id")}
    owners = [index_of_id.pop(result.get("tool_call_id"), None) for result in results]
    unanswered = iter(sorted(set(range(len(calls))) - set(owners)))
    return [next(unanswered, None) if owner is None else owner for owner in owners]


def _adapt_call(call: Call, number: int, traits: Traits) -> Call:
    """Return the conversation's call of this number, with its id and arguments in the template's form."""
    arguments = call["function"]["arguments"]
    if not (traits.takes_object_arguments or isinstance(arguments, str)):
        call = _with_arguments(call, _to_json(arguments))

    call_id = call.get("id") or ""
    if traits.id_style == "named":
        return call | {"id": f"functions.{call['function']['name']}:{number}"}
    is_refused = not _SHORT_ID.fullmatch(call_id) if traits.id_style == "short" else traits.needs_ids and not call_id
    if is_refused:
        return call | {"id": sha256(str(number).encode()).hexdigest()[:9]}
    return call


def _adapt_result(result: Message, call: Call, traits: Traits) -> Message:
    """Return a result with the id and the name of its adapted call, if the template needs them."""
    if traits.needs_ids or traits.id_style != "given":
        result = result | {"tool_call_id": call["id"]}
    if traits.needs_result_names and not result.get("name"):
        result = result | {"name": call["function"]["name"]}
    return result


def _one_call_a_turn(message: Message, results: list[Message], owners: list[int | None]) -> list[Message]:
    """Return parallel calls as turns of one call each, followed by its result. Calls without one come last."""
    calls = message["tool_calls"]
    turns: list[Message] = []
    for result, owner in zip(results, owners, strict=True):
        if owner is not None:
            turns.append({"role": "assistant", "content": "", "tool_calls": [calls[owner]]})
        turns.append(result)
    for index in sorted(set(range(len(calls))) - set(owners)):
        turns.append({"role": "assistant", "content": "", "tool_calls": [calls[index]]})
    first = next(index for index, turn in enumerate(turns) if kind_of(turn) == "call")
    turns[first] = message | {"tool_calls": turns[first]["tool_calls"]}  # it keeps the text and the reasoning
    return turns
