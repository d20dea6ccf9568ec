"""Finds the format of one model's replies, and makes their parsers and grammars."""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

from tritium.engine.frontend.prompt.chat_template import ChatTemplate
from tritium.server.chat.formats.declared import DeclaredParser, declared_reasoning
from tritium.server.chat.formats.derivation import derive_format
from tritium.server.chat.formats.description import (
    TAG,
    CallFormat,
    KeywordArguments,
    ObjectArguments,
    ReplyFormat,
    Span,
    Stage,
)
from tritium.server.chat.formats.grammar import ReplyGrammar
from tritium.server.chat.formats.known import CALL_FORMATS, HARMONY, REASONING_FORMATS
from tritium.server.chat.formats.parser import Parser, ReplyParser, ReplySettings
from tritium.server.chat.formats.scanner import Patterns
from tritium.server.chat.formats.tokens import TokenMarker

_log = logging.getLogger("tritium")


class _Markers(NamedTuple):
    """One way to recognise a format's texts."""

    patterns: Patterns
    tokens: dict[int, str]  # those that are marked in the reply


class ChatFormat:
    """How one model writes reasoning and tool calls. The two names are those of the server's options."""

    def __init__(
        self,
        tokenizer: Any,
        template: ChatTemplate | None,
        eos_ids: Collection[int],
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
    ) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder if tokenizer else {}
        self.special_tokens = frozenset(token.content for token in added.values() if token.special)
        # llguidance takes an added token in angle brackets for special too.
        control_tokens = {
            token_id: token.content
            for token_id, token in added.items()
            if token.content.strip() and (token.special or (token.content[0], token.content[-1]) == ("<", ">"))
        }
        source = template.text if template else ""
        response_template = getattr(tokenizer, "response_template", None) or {}

        usual_reasoning = _reasoning_named_in(source) or declared_reasoning(response_template)
        if "gpt-oss" in (tool_call_parser, reasoning_parser) or (
            "<|channel|>" in source and tool_call_parser == "auto"
        ):
            shown = HARMONY
        elif template:
            stop_tokens = [added[token_id].content for token_id in eos_ids if token_id in added]
            shown = derive_format(template, stop_tokens, usual_reasoning)
        else:
            shown = ReplyFormat(usual_reasoning)
        self.is_derived = bool(shown.calls) and shown is not HARMONY
        self.form = shown
        if shown is not HARMONY:
            calls = _call_formats(shown.calls, tool_call_parser, template, set(control_tokens.values()))
            self.form = replace(shown, calls=calls, reasoning=_reasoning(shown.reasoning, reasoning_parser))

        # transformers' parser streams no arguments and gives no grammar, so it reads only what has no description.
        is_automatic = tool_call_parser == reasoning_parser == "auto"
        is_described = shown.calls or (shown.reasoning and "tool_calls" not in response_template.get("fields", ()))
        self.response_template = response_template if is_automatic and not is_described else {}
        is_unread = not (shown.calls or self.response_template) and tool_call_parser == "auto"
        if is_unread and template and template.traits(with_tools=True).writes_calls:
            _log.warning("The chat template's way to write tool calls is not understood; set tool_call_parser.")

        texts = "\0".join(self.form.texts())
        own_tokens = {token_id: token for token_id, token in control_tokens.items() if token in texts}
        self.token_ids = {token: token_id for token_id, token in own_tokens.items()}
        others = {token_id: token for token_id, token in control_tokens.items() if token_id not in own_tokens}
        # A model may never have learnt a token that its template does not write, and spell that marker instead.
        written = {token_id: token for token_id, token in own_tokens.items() if token in source}
        self._as_tokens = _Markers(Patterns(written.values()), others | written)
        self._as_text = _Markers(Patterns(()), others)

    def parser(self, settings: ReplySettings, opening: str = "", reads_spelled: bool = False) -> Parser | None:
        """Return the parser of one reply to a prompt that ends with `opening`, or None if it is all content.

        With `reads_spelled`, ordinary tokens that spell a marker count as that marker.
        """
        if self.response_template:
            return DeclaredParser(self.response_template, opening, settings)
        if not (settings.tools or self.form.reasoning or self.form.content_headers):
            return None
        markers = self._as_text if reads_spelled else self._as_tokens
        return ReplyParser(self.form, markers.patterns, TokenMarker(self.tokenizer, markers.tokens), settings)

    def grammar(self, stage: Stage) -> ReplyGrammar:
        """Return the writer of a grammar for a reply that begins at this stage."""
        return ReplyGrammar(self.form, self.token_ids, stage)

    def stage_after_prompt(self, opening: str) -> Stage:
        """Return where the reply begins if the prompt ends with `opening`."""
        reasoning = self.form.reasoning
        if reasoning and opening.rstrip().endswith(reasoning.start.strip()):
            return Stage.IN_REASONING
        # Where a reply is a series of messages, the end of reasoning looks like the opening of any reply.
        if reasoning and opening.rstrip().endswith(reasoning.end.strip()) and not self.form.content_headers:
            return Stage.AFTER_REASONING
        return Stage.BEFORE_REASONING

    def stage_after_prefill(self, prefill: str) -> Stage:
        """Return where the reply goes on if it begins with `prefill`."""
        reasoning = self.form.reasoning
        if reasoning and prefill.rfind(reasoning.start.strip()) > prefill.rfind(reasoning.end.strip()):
            return Stage.IN_REASONING
        return Stage.AFTER_REASONING

    def reasoning_end(self, then_answers: bool = False) -> str:
        """Return the text that ends reasoning, or nothing if the model has none. `then_answers` rules out a call."""
        if self.form.reasoning is None:
            return ""
        header = "".join(self.form.content_headers[:1]) if then_answers else ""
        return self.form.reasoning.end + header

    def summary(self) -> str:
        """Return a sentence for each of tool calls and reasoning, which says how the model writes them."""
        if self.response_template:
            return "Tool calls and reasoning: as its tokenizer's response_template declares."
        if self.form is HARMONY:
            return "Tool calls and reasoning: Harmony's channels (gpt-oss)."
        call = self.form.calls[0]
        if isinstance(call.arguments, ObjectArguments):
            syntax = "JSON arguments" if call.arguments.quote == '"' else "arguments in an object with raw strings"
        else:
            syntax = "Python arguments" if isinstance(call.arguments, KeywordArguments) else "tagged arguments"
        shape = " ".join(f"{call.start}{call.head}...{call.end}".replace("{name}", "NAME").split())
        origin = "from its chat template" if self.is_derived else "since its chat template shows no calls"
        reasoning = self.form.reasoning
        thinking = f"{reasoning.start.strip()}...{reasoning.end.strip()}" if reasoning else "none"
        return f"Tool calls: {shape} with {syntax}, {origin}. Reasoning: {thinking}."


def _reasoning_named_in(source: str) -> Span | None:
    """Return the known reasoning format whose opening or closing tag a template's source holds."""
    for span in REASONING_FORMATS.values():
        if span and span != HARMONY.reasoning and (span.start.strip() in source or span.end in source):
            return span
    return None


def _reasoning(shown: Span | None, name: str) -> Span | None:
    """Return the reasoning format of this name. The template's spelling of it has the right whitespace."""
    if name == "auto":
        return shown
    named = REASONING_FORMATS[name]
    return shown if shown and named and shown.end.strip() == named.end else named


def _call_formats(
    shown: tuple[CallFormat, ...], name: str, template: ChatTemplate | None, tokens: set[str]
) -> tuple[CallFormat, ...]:
    """Return the call formats to read, beginning with the one to force.

    They are the family of this name; or what the template shows, with the known families that begin calls alike.
    """
    if name != "auto":
        family = CALL_FORMATS[name]
        shown = tuple(call.with_escapes() for call in shown)  # as every named family has them
        is_same_family = shown and _opening(shown[0]) in map(_opening, family)
        found = [*shown, *family] if is_same_family else [*family, *shown]
        if not shown and template and not template.traits(with_tools=True).lists_tools:
            found += CALL_FORMATS["hermes"]  # which the prompt asks for
    elif shown:
        found = [*shown, *_families(lambda call: _opening(call) == _opening(shown[0]))]
    else:
        source = template.text if template else ""
        mentioned = _families(lambda call: bool(TAG.fullmatch(call.trigger)) and call.trigger in source)
        mentioned += CALL_FORMATS["llama3"] if "ipython" in source else ()
        found = [*mentioned, *CALL_FORMATS["hermes"], *_families(lambda call: call.trigger in tokens)]
        if template and not template.traits(with_tools=True).lists_tools:  # the prompt then asks for Hermes' format
            found[:0] = CALL_FORMATS["hermes"]
    return tuple(dict.fromkeys(found))


def _opening(call: CallFormat) -> str:
    return call.trigger or call.start.strip()[:1]


def _families(matches: Callable[[CallFormat], bool]) -> list[CallFormat]:
    """Return the formats of the known families whose main format `matches`. Harmony is never mixed with others."""
    families = [family for family in CALL_FORMATS.values() if family is not HARMONY.calls and matches(family[0])]
    return [call for family in families for call in family]
