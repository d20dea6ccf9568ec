"""A chat model's text, told apart into reasoning, content and tool calls.

Parsing always starts from the whole text so far, and holds back whatever may yet become a marker. So each part only
ever grows, and a stream adds up to the same reply as no stream.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from tritium.engine.frontend.detokenizer import before_partial_stop


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


Schemas = Mapping[str, Any]  # each tool's parameters, by its name
ToolParser = Callable[[str, bool, Schemas], Reply]  # (text, whether that is all, tools)


# A tag inside one of a JSON call's strings ends nothing.
_TAGGED = re.compile(
    r"""<tool_call>(\s*[{\[](?:"(?:[^"\\]|\\.)*+(?:"|\\?\Z)|(?!</?tool_call>).)*+|(?:(?!</?tool_call>).)*+)(</tool_call>)?""",
    re.DOTALL,
)
_JSON = json.JSONDecoder(strict=False)  # models write line breaks in strings as they are
_KIMI_SECTION_MARKS = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_KIMI_CALL = re.compile(r"\s*(?:functions\.)?([\w.-]+):\d+\s*<\|tool_call_argument_begin\|>(.*)", re.DOTALL)
_LITERALS = {"True": "true", "False": "false", "None": "null"}


def split_thinking(text: str, done: bool, marks: tuple[str, str], is_open: bool) -> tuple[str, str]:
    """The reasoning and what follows it. `is_open` says that the prompt ended with the opening mark."""
    start = text.lstrip()
    if not done and marks[0].startswith(start):
        return "", ""
    if not is_open and not start.startswith(marks[0]):
        return "", text
    reasoning, closed, rest = start.removeprefix(marks[0]).partition(marks[1])
    return _settled(reasoning, done or bool(closed), marks[1]).strip(), rest.lstrip()


def parse_tagged(text: str, done: bool, tools: Schemas) -> Reply:
    """Qwen's and Hermes': each call between tags, as JSON or as Qwen3-Coder's elements."""
    reply, text, place = Reply(), _settled(text, done, "<tool_call>"), 0
    for block in _TAGGED.finditer(text):
        reply.content, place = reply.content + text[place : block.start()], block.end()
        if not (block[2] or done or place < len(text)):
            break
        calls = _elements(block[1], tools) or _json_calls(block[1])
        reply.calls += calls
        reply.content += block[0] * (not calls)
    reply.content += text[place:]
    return reply


def parse_llama(text: str, done: bool, tools: Schemas) -> Reply:
    """Calls are the whole answer, as JSON, or follow a tag."""
    before, tag, rest = text.partition("<|python_tag|>")
    if not tag and not before.lstrip().startswith("{"):
        return Reply(content=_settled(text, done, "<|python_tag|>"))
    before, rest = (before, rest) if tag and not before.lstrip().startswith("{") else ("", before + rest)
    calls = _json_calls(rest) if done else []
    calls *= bool(tag) or all(call.name in tools for call in calls)  # without the tag, it may be any JSON answer
    return Reply(content=before + rest * (done and not calls), calls=calls)


def parse_mistral(text: str, done: bool, tools: Schemas) -> Reply:
    """A tag and a JSON list; or, in newer models, a tag for each call, with its name before its arguments."""
    first, *blocks = _settled(text, done, "[TOOL_CALLS]").split("[TOOL_CALLS]")
    reply = Reply(content=first)
    for block in blocks if done else blocks[:-1]:
        named = re.fullmatch(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(\{.*)", block, re.DOTALL)
        own, after = _first_value(named[2] if named else block)
        calls = _call(named[1], own) if named else _json_calls(own)
        reply.calls += calls
        reply.content += after if calls else block
    return reply


def parse_kimi(text: str, done: bool, tools: Schemas) -> Reply:
    """Read Kimi's calls. Each is between marks, with an id such as `functions.name:0` and then its JSON arguments."""
    if not done:
        text = before_partial_stop(text, [*_KIMI_SECTION_MARKS, "<|tool_call_begin|>"])
    for mark in _KIMI_SECTION_MARKS:
        text = text.replace(mark, "")
    first, *blocks = text.split("<|tool_call_begin|>")
    reply = Reply(content=first)
    for number, block in enumerate(blocks, 1):
        body, is_closed, after = block.partition("<|tool_call_end|>")
        if number == len(blocks) and not (is_closed or done):
            break
        parts = _KIMI_CALL.fullmatch(body)
        calls = _call(parts[1], parts[2]) if parts else []
        reply.calls += calls
        reply.content += after if calls else body + after
    return reply


def parse_harmony(text: str, done: bool, tools: Schemas) -> Reply:
    """GPT-OSS's: messages with a header each, which names a channel and perhaps a recipient."""
    messages, reply = re.split(r"<\|(?:end|call|return)\|>", text), Reply()
    for i, message in enumerate(messages, 1):
        header, has_body, body = message.partition("<|message|>")
        is_whole, recipient = done or i < len(messages), re.search(r"to=(?:functions\.)?([\w.-]+)", header)
        if not has_body:
            reply.content += header if done and "<|" not in header else ""
        elif recipient:
            calls = _call(recipient[1], body) if is_whole else []
            reply.calls += calls
            reply.content += body * (is_whole and not calls)
        elif "analysis" in header:
            reply.reasoning += _settled(body, is_whole, "<|end|>")
        else:
            reply.content += _settled(body, is_whole, "<|end|>")
    return reply


class DeclaredParser:
    """For a checkpoint of another format, whose tokenizer has a `response_template`: transformers parses it."""

    def __init__(self, template: Any, prompt: str, tools: Any) -> None:
        from transformers.utils.chat_parsing.response_parser import ResponseParser

        self.parser: Any = ResponseParser(template, prefix=prompt, tools=tools)
        self.reply, self.fed = Reply(), 0

    def __call__(self, text: str, done: bool) -> Reply:
        fresh, self.fed, events = text[self.fed :], len(text), []
        try:
            events += self.parser.feed(fresh)
            events += self.parser.finalize()[1] if done else []
        except ValueError:  # the model broke its own format
            self.reply.content += fresh
        for event in events:
            if event["type"] == "region_chunk" and event["field"] in ("thinking", "reasoning_content"):
                self.reply.reasoning += event["text"]
            elif event["type"] == "region_chunk" and event["field"] == "content":
                self.reply.content += event["text"]
            elif event["type"] == "region_close" and event["field"] == "tool_calls":
                self.reply.calls += _json_calls(json.dumps(event["value"]))
        return Reply(self.reply.reasoning, self.reply.content, list(self.reply.calls))


def _settled(text: str, done: bool, mark: str) -> str:
    return text if done else before_partial_stop(text, [mark])


def _call(name: Any, arguments: Any) -> list[ToolCall]:
    try:
        arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
        call = ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
        f"{name}{call.arguments}".encode()  # an escape may spell half a character
    except (ValueError, RecursionError):
        return []
    return [call] if isinstance(name, str) and isinstance(arguments, dict) else []


def _json_calls(text: str) -> list[ToolCall]:
    """All of them, or none if anything in the text is not a call."""
    try:
        found = [each.get("function", each) for each in _json_values(text)]
        calls = [_call(each["name"], each.get("arguments", each.get("parameters", {}))) for each in found]
    except (ValueError, RecursionError, AttributeError, LookupError, TypeError):
        return []
    return [call for (call,) in calls] if all(calls) else []


def _first_value(text: str) -> tuple[str, str]:
    """The JSON that the text begins with, and what follows it."""
    try:
        end = _JSON.raw_decode(text := text.lstrip())[1]
    except (ValueError, RecursionError):
        end = 0
    return text[:end], text[end:]


def _json_values(text: str) -> Iterator[Any]:
    while text := text.lstrip(" \n\t\r;"):
        value, end = _JSON.raw_decode(text)
        yield from value if isinstance(value, list) else [value]
        text = text[end:]


def _elements(text: str, tools: Schemas) -> list[ToolCall]:
    if not (function := re.fullmatch(r"\s*<function=([^>]+)>(.*)</function>\s*", text, re.DOTALL)):
        return []
    arguments, schema = {}, tools.get(function[1], {})
    for name, value in re.findall(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", function[2], re.DOTALL):
        arguments[name], kinds = value, set[str]()
        with suppress(LookupError, TypeError, AttributeError, RecursionError):
            kinds.update(_kinds(schema["properties"][name], schema))
        written = _LITERALS.get(value, value)
        if "string" not in kinds or (written == "null" and "null" in kinds):
            with suppress(ValueError, RecursionError):
                arguments[name] = _JSON.decode(written)
    return _call(function[1], arguments)


def _kinds(schema: Any, root: Any) -> Iterator[str]:
    """The types that a schema names, itself or in its alternatives."""
    named = schema.get("type", [])
    yield from [named] if isinstance(named, str) else named
    yield from ("string" for each in (*schema.get("enum", ()), schema.get("const")) if isinstance(each, str))
    if "$ref" in schema:
        yield from _kinds(reduce(getitem, schema["$ref"].split("/")[1:], root), root)
    for each in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from _kinds(each, root)
