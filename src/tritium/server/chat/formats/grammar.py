"""Writes the Lark grammars that hold a reply to its model's own format. Each lets the model reason first."""

import re
from collections.abc import Mapping
from typing import Any

from tritium.errors import InputError
from tritium.server.chat.formats.argument_grammar import ArgumentGrammar
from tritium.server.chat.formats.description import ReplyFormat, Stage
from tritium.server.chat.formats.lark import ANY_TEXT, Lark, regex_terminal
from tritium.server.chat.formats.schemas import Schemas

_LINE_BREAKS = r"/\n{1,2}/?"


class ReplyGrammar:
    """Writes one grammar, for a reply that begins at `stage`. `token_ids` has the format's control tokens."""

    def __init__(self, form: ReplyFormat, token_ids: Mapping[str, int], stage: Stage) -> None:
        self.form = form
        self.stage = stage
        self.lark = Lark(token_ids)

    def answer(self, kind: str, source: Any) -> str:
        """Return the grammar of content that follows a `json_schema` or a `regex`."""
        lark = self.lark
        answer = lark.json(source) if kind == "json_schema" else lark.rule(regex_terminal(source))
        header = lark.literal("".join(self.form.content_headers[:1]))
        return lark.source(f"{self._reasoning(_LINE_BREAKS)} {header} {answer}")

    def forced_calls(self, tools: Schemas, allows_several: bool) -> str:
        """Return the grammar of a reply that calls these tools, and has no content."""
        start = self.lark.literal(self.form.calls[0].start)
        return self.lark.source(f"{self._reasoning()} {_LINE_BREAKS} {start} {self._calls(tools, allows_several)}")

    def optional_calls(self, tools: Schemas, allows_several: bool) -> str:
        """Return the grammar of a reply with any content, whose calls follow their schemas if it has any."""
        lark, form = self.lark, self.form
        call = form.calls[0]
        calls = lark.rule(self._calls(tools, allows_several))
        whole_calls = f"{lark.literal(call.start)} {calls}"
        if form.content_headers:
            headers = lark.rule(" | ".join(lark.literal(text) for text in form.content_headers if "{" not in text))
            content_end = lark.rule(lark.literal(form.content_end))
            choices = [f"{headers} {ANY_TEXT} {content_end}?", whole_calls]
            choices += [f"{headers} {lark.text_until(text)} {whole_calls}" for text in form.message_separators[:1]]
        elif call.trigger:
            after_trigger = lark.literal(call.start.partition(call.trigger)[2])
            choices = [ANY_TEXT, f"{lark.text_until(call.trigger)} {after_trigger} {calls}"]
        else:  # content must not begin as a call does
            other_character = f"[^\\s{re.escape(call.start.strip()[:1])}]"
            choices = [regex_terminal(rf"\s*({other_character}(?s:.*))?"), whole_calls]
        return lark.source(f"{self._reasoning()} ({' | '.join(choices)})")

    def _reasoning(self, then: str = "") -> str:
        """Return the expression of the reasoning that is still to come, and of what follows if there is any."""
        span = self.form.reasoning
        if span is None or self.stage is Stage.AFTER_REASONING:
            return ""
        thought = self.lark.text_until(span.end.strip())
        if self.stage is Stage.IN_REASONING:
            return f"{thought} {then}"
        line_break = _LINE_BREAKS if span.start.startswith("\n") else ""
        start = self.lark.literal(span.start.strip("\n"))
        return f"({line_break} {start} {thought} {then})?"

    def _calls(self, tools: Schemas, allows_several: bool) -> str:
        """Return the expression of calls, from the first one's name on."""
        lark = self.lark
        call = self.form.calls[0]
        choices = []
        for name, schema in tools.items():
            try:
                arguments = ArgumentGrammar(lark, schema).expression(call.arguments)
            except RecursionError:
                raise InputError(f"the parameters of the tool {name} are nested too deeply") from None
            choices.append(f"{lark.literal(call.head, name=name)} {arguments}")
        one_call = lark.rule(" | ".join(choices))
        more = f"({lark.literal(call.between)} {one_call})*" if allows_several and call.between is not None else ""
        return f"{one_call} {more} {lark.literal(call.end)}"
