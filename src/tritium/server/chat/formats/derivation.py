"""Derives a reply's format from a chat template, by rendering replies whose every part is a word that can be found.

What stands between those words is the format.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from tritium.engine.frontend.prompt.chat_template import ChatTemplate
from tritium.engine.frontend.prompt.conversation import split_messages
from tritium.server.chat.formats.description import (
    INDEX,
    KEY,
    NAME,
    TAG,
    WORD,
    CallFormat,
    KeywordArguments,
    ObjectArguments,
    ReplyFormat,
    Span,
    TaggedArguments,
    atoms,
)

_QUESTION = "ProbeQuestion"
_THOUGHT = "ProbeThought"
_ANSWER = "ProbeAnswer"
_NAMES = ("probe_first", "probe_second")
_IDS = ("ProbeIdAa", "ProbeIdBb")
_KEYS = ("probe_alpha", "probe_beta")
_STRINGS = ("ProbeRed", "ProbeBlue")
_NUMBER = 86421
_PATH = "Probe\\Folder"

_PARAMETERS = {"type": "object", "properties": {key: {"type": "string", "description": "A value."} for key in _KEYS}}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in _NAMES
]
_THINKING_ON = {"enable_thinking": True, "thinking": True}
_ID_MEMBER = re.compile(rf',\s*"\w+":\s*"{re.escape(WORD)}"')  # which a server adds, and no model needs to write


class _NotShown(Exception):
    """The template does not show a part of the format, or shows it in a way that no description fits."""


def derive_format(template: ChatTemplate, stop_tokens: Collection[str], usual_reasoning: Span | None) -> ReplyFormat:
    """Return as much of the format as a template shows.

    `stop_tokens` end a reply. `usual_reasoning` is for a template that leaves earlier reasoning out.
    """
    try:
        probes = _Probes(template, stop_tokens, usual_reasoning)
    except _NotShown:
        return ReplyFormat(usual_reasoning)
    calls = None
    if template.traits(with_tools=True).has_call_format:
        with suppress(_NotShown):
            calls = probes.call_format()
    reasoning = probes.reasoning(calls) or usual_reasoning
    call_formats = (calls,) if calls else ()
    if not probes.content_header:
        return ReplyFormat(reasoning, call_formats)
    headers, separators = probes.messages(calls, reasoning)
    return ReplyFormat(reasoning, call_formats, headers, separators, probes.cut_at_stop(probes.turn_end).strip())


class _Probes:
    """Renders replies with one template, and reads the parts of the format off them."""

    def __init__(self, template: ChatTemplate, stop_tokens: Collection[str], usual_reasoning: Span | None) -> None:
        self.template = template
        self.stop_tokens = stop_tokens
        self.opening = self._render(None)

        self.with_thought = ""
        for content, calls in ((_ANSWER, ()), ("", [{_KEYS[0]: _NUMBER}])):  # some keep it only before calls
            with suppress(_NotShown):
                if not self.with_thought and _THOUGHT in (turn := self._reply(content, calls, _THOUGHT)):
                    self.with_thought = turn
        after_thought = self.with_thought.partition(_THOUGHT)[2] or (usual_reasoning.end if usual_reasoning else "")
        closing_tag = TAG.search(after_thought)
        self.reasoning_closer = closing_tag[0] if closing_tag else ""

        before_answer, self.turn_end = _split(self._reply(_ANSWER), _ANSWER)
        header = self._own_start(before_answer)
        self.content_header = header if header.strip() else ""
        if self.content_header and _ANSWER in after_thought:  # an empty message ends as reasoning does
            self.reasoning_closer = after_thought.partition(_ANSWER)[0].removesuffix(self.content_header)

    # Rendering

    def _render(self, reply: dict[str, Any] | None) -> str:
        """Return what follows a user's question: this reply, or else the template's opening of one."""
        messages: list[dict[str, Any]] = [{"role": "user", "content": _QUESTION}]
        messages += [reply] if reply else []
        variables = _THINKING_ON | {"tools": _TOOLS, "add_generation_prompt": not reply}
        try:
            text = self.template.render(split_messages(messages, {}, {}, as_parts=False).messages, variables)
        except Exception as error:  # a template is a program, and may raise anything
            raise _NotShown from error
        return _split(text, _QUESTION)[1]

    def _reply(self, content: str = "", calls: Sequence[dict[str, Any]] = (), reasoning: str = "") -> str:
        """Return the text of a reply. `calls` has the arguments of each call."""
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [
                {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for call_id, name, arguments in zip(_IDS, _NAMES, calls, strict=False)
            ]
        text = self._render(message)
        for call_id in _IDS:
            text = text.replace(call_id, WORD)
        return _ID_MEMBER.sub("", text)

    def _own_start(self, text: str) -> str:
        """Return the beginning of a reply without the template's opening, and without any empty reasoning."""
        text = text.removeprefix(_common_prefix(self.opening, text))
        return text.rpartition(self.reasoning_closer)[2] if self.reasoning_closer else text

    def cut_at_stop(self, text: str) -> str:
        """Return a text up to the first token that ends a reply."""
        for token in self.stop_tokens:
            text = text.partition(token)[0]
        return text

    def _own_end(self, text: str) -> str:
        """Return the end of a reply without the end of its turn."""
        before_stop = self.cut_at_stop(text)
        if before_stop == text:
            before_stop = text.removesuffix(_common_suffix(self.turn_end, text))
        return before_stop.rstrip()

    # Reasoning and content

    def reasoning(self, calls: CallFormat | None) -> Span | None:
        """Return the texts around reasoning, if the template shows them."""
        if not self.with_thought:
            return None
        before, after = _split(self.with_thought, _THOUGHT)
        start = before.removeprefix(_common_prefix(self.opening, before))
        if not start.strip():  # the template's opening begins the reasoning
            tags = list(TAG.finditer(before))
            start = before[tags[-1].start() :] if tags else ""
        if _ANSWER in after:
            end = after.partition(_ANSWER)[0].removesuffix(self.content_header)
        else:
            end = after.partition(_NAMES[0])[0].removesuffix(calls.start) if calls else ""
        return Span(start, end) if start.strip() and end.strip() else None

    def messages(self, calls: CallFormat | None, reasoning: Span | None) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Return the headers of a reply's content, and what separates its messages."""
        headers = [self.content_header]
        separators = [reasoning.end] if reasoning else []
        if calls:
            with suppress(_NotShown):
                before, between, _ = _split(self._reply(_ANSWER, [{_KEYS[0]: _NUMBER}]), _ANSWER, _NAMES[0])
                if self.cut_at_stop(between) == between:  # or else the two are separate turns
                    headers.append(self._own_start(before))
                    separators.insert(0, _numbered(between).removesuffix(calls.start))
        return _distinct(headers), _distinct(separators)

    # Calls

    def call_format(self) -> CallFormat:
        """Return the format of tool calls."""
        with_number = self._reply(calls=[{_KEYS[0]: _NUMBER}])
        start, *around_number = _split(with_number, _NAMES[0], _KEYS[0], str(_NUMBER))
        with_strings = self._reply(calls=[dict(zip(_KEYS, _STRINGS, strict=True))])
        _, *around_strings = _split(with_strings, _NAMES[0], _KEYS[0], _STRINGS[0], _KEYS[1], _STRINGS[1])

        before_key, before_value, after_value = around_number
        arguments: ObjectArguments | KeywordArguments | TaggedArguments
        opening_brace = re.search(r"\{\s*[\"']?\Z", before_key)
        closing_brace = re.match(r"\s*\}", after_value)
        if opening_brace and closing_brace and before_value.strip("\"' ") == ":":
            arguments = self._object_arguments(before_value, around_strings)
            head = before_key[: opening_brace.start()]
            value_end = closing_brace[0]
        elif before_value.strip() == "=" and before_key.rstrip().endswith("("):
            arguments = self._keyword_arguments(around_strings)
            head = before_key
            value_end = ""
        else:
            arguments, head = _tagged_arguments(around_number, around_strings)
            value_end = arguments.other.end

        return CallFormat(
            start=_numbered(self._own_start(start)).lstrip("\n"),
            head=NAME + _numbered(head).replace(_NAMES[0], NAME),
            arguments=arguments,
            between=self._between_calls(value_end),
            end=_numbered(self._own_end(after_value.removeprefix(value_end))),
        )

    def _object_arguments(self, before_number: str, around_strings: list[str]) -> ObjectArguments:
        """Return the spelling of arguments that are an object."""
        quote = around_strings[1].removeprefix(before_number)
        if not quote:
            raise _NotShown
        item_separator = around_strings[2].removeprefix(quote).rstrip("\"'")
        key_separator = before_number.lstrip("\"'")
        backwards = self._reply(calls=[dict.fromkeys(reversed(_KEYS), _NUMBER)])
        sorts_keys = backwards.find(_KEYS[0]) < backwards.find(_KEYS[1])
        item_separator = "," if item_separator == "," else ", "  # an indented object is written on one line
        return ObjectArguments(quote.replace("'", '"'), item_separator, key_separator, sorts_keys)

    def _keyword_arguments(self, around_strings: list[str]) -> KeywordArguments:
        """Return the spelling of arguments that are a Python call's."""
        is_raw = _PATH in self._reply(calls=[{_KEYS[0]: _PATH}])
        quote = around_strings[1][-1:]
        return KeywordArguments(separator=around_strings[2].lstrip("\"'"), raw_quote=quote if is_raw else "")

    def _between_calls(self, value_end: str) -> str | None:
        """Return the text from one call's arguments to the next call's name, if a reply may have several."""
        if not self.template.traits(with_tools=True).parallel_calls:
            return None
        try:
            between = _split(self._reply(calls=[{_KEYS[0]: _NUMBER}] * 2), str(_NUMBER), _NAMES[1])[1]
        except _NotShown:
            return None
        return _numbered(between.removeprefix(value_end)) if self.cut_at_stop(between) == between else None


def _tagged_arguments(around_number: list[str], around_strings: list[str]) -> tuple[TaggedArguments, str]:
    """Return the tags of arguments, and the text between a call's name and its first argument."""
    before_key, before_string, between_strings, _, after_strings = around_strings
    string_end = _common_prefix(between_strings, after_strings)
    next_start = between_strings.removeprefix(string_end)
    key_start = _common_suffix(before_key, next_start)
    head = before_key.removesuffix(key_start)
    call_end = after_strings.removeprefix(string_end)

    before_other_key, before_number, after_number = around_number
    string = Span(key_start + KEY + before_string, string_end)
    other = Span(before_other_key.removeprefix(head) + KEY + before_number, after_number.removesuffix(call_end))
    if not (string.end.strip() and other.end.strip() and before_string.strip() and before_number.strip()):
        raise _NotShown
    return TaggedArguments(string, other, separator=next_start.removesuffix(key_start)), head


def _split(text: str, *words: str) -> list[str]:
    """Return the texts before, between and after the first occurrences of these words, which come in this order."""
    pieces = []
    for word in words:
        piece, found, text = text.partition(word)
        if not found:
            raise _NotShown
        pieces.append(piece)
    return [*pieces, text]


def _numbered(text: str) -> str:
    """Return a text with a placeholder for the call's number."""
    return re.sub(r"\b[012]\b", INDEX, text)


def _distinct(texts: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text for text in texts if text.strip()))


def _shared_beginning(first: list[str], second: list[str]) -> list[str]:
    differences = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return first[: next(differences, len(second))]


def _common_prefix(first: str, second: str) -> str:
    return "".join(_shared_beginning(atoms(first), atoms(second)))


def _common_suffix(first: str, second: str) -> str:
    return "".join(reversed(_shared_beginning(atoms(first)[::-1], atoms(second)[::-1])))
