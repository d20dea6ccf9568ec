"""Splits a reply into reasoning, content and tool calls while it is being written.

Each character is read once, and whatever may yet become a marker is held back. So the pieces of a stream add up to
those of the whole reply. The one exception is a call that breaks or is cut off: it stays content if none of it has
been handed out, and otherwise its arguments stay incomplete, so that nobody runs half a call.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from json.encoder import encode_basestring
from operator import attrgetter
from typing import Any, Literal, NamedTuple, Protocol

from tritium.server.chat.formats.arguments import ArgumentsReader, first_sources
from tritium.server.chat.formats.description import CallFormat, ReplyFormat, Stage, atoms
from tritium.server.chat.formats.scanner import BrokenFormat, Pattern, Patterns, Reading, Scanner
from tritium.server.chat.formats.schemas import Schemas
from tritium.server.chat.formats.tokens import MARKED_TOKEN, OPEN, TokenMarker
from tritium.server.chat.formats.values import ValueReader, whole_value

Kind = Literal["reasoning", "content", "call", "arguments"]

_NAME_MEMBERS = ("name", "tool_name")
_ARGUMENTS_MEMBERS = ("arguments", "parameters")
_OTHER_MEMBER = ', "{word}": "{word}"'  # such as an id, after the arguments of a JSON call


class Piece(NamedTuple):
    """A part of a reply: some reasoning or content, the name that begins a call, or some JSON of the latest call."""

    kind: Kind
    text: str


class Parser(Protocol):
    """Reads one reply."""

    def feed(self, new_text: str, new_ids: Sequence[int], is_final: bool) -> list[Piece]:
        """Take more of the reply's text and token ids, and return the pieces that they add."""
        ...

    def feed_plain(self, new_text: str) -> str | None:
        """Take text that can only go on with the latest piece, and return what it adds to that. This is quick.

        Other text is not taken, and gives None. The next `feed` gets the ids of all text since the last.
        """
        ...


@dataclass(frozen=True)
class ReplySettings:
    """What a request decides about the reading of its replies."""

    stage: Stage
    tools: Schemas  # without any, nothing is a call
    hidden_tokens: Collection[str] = ()  # these are left out of reasoning and content
    continues_content: bool = False  # whether the prompt ends with the beginning of the content
    has_call_grammar: bool = False  # whether calls follow one of `ReplyGrammar`'s grammars


def json_calls(value: Any) -> list[Piece]:
    """Return the pieces of a JSON call, or of a list of them. If anything in it is no call, there are none."""
    pieces = []
    for item in value if isinstance(value, list) else [value]:
        call = item.get("function", item) if isinstance(item, dict) else None
        if not isinstance(call, dict):
            return []
        name = next((call[member] for member in _NAME_MEMBERS if member in call), None)
        arguments: Any = next((call[member] for member in _ARGUMENTS_MEMBERS if member in call), {})
        try:
            written = whole_value(arguments if isinstance(arguments, str) else json.dumps(arguments))
        except BrokenFormat:
            return []
        if not (isinstance(name, str) and name.isprintable() and written.startswith("{")):
            return []
        pieces += [Piece("call", name), Piece("arguments", written)]
    return pieces


def joined(pieces: list[Piece]) -> list[Piece]:
    """Return pieces with each run of one kind as one, and without those that are empty."""
    runs = groupby((piece for piece in pieces if piece.text), attrgetter("kind"))
    return [Piece(kind, "".join(piece.text for piece in run)) for kind, run in runs]


class _Text:
    """Passes reasoning or content on, without hidden tokens and perhaps without the whitespace at its two ends."""

    def __init__(self, kind: Kind, pieces: list[Piece], hidden_tokens: Collection[str], trims: bool) -> None:
        self.kind = kind
        self.pieces = pieces
        self.hidden_tokens = hidden_tokens
        self.trims_start = trims
        self.trims_end = trims
        self.has_begun = False
        self.held_space: list[str] = []

    def add(self, text: str) -> None:
        """Take more of the text."""
        if OPEN in text:
            text = MARKED_TOKEN.sub(lambda token: "" if token[1] in self.hidden_tokens else token[1], text)
        if self.trims_start and not self.has_begun:
            text = text.lstrip()
        visible = text.rstrip() if self.trims_end else text
        if visible:
            self.pieces.append(Piece(self.kind, "".join(self.held_space) + visible))
            self.held_space.clear()
            self.has_begun = True
        if len(visible) < len(text):
            self.held_space.append(text[len(visible) :])


class _CallStart(NamedTuple):
    """A pattern with which calls begin."""

    pattern: Pattern
    call: CallFormat
    reads_whole: bool  # whether JSON follows that is not in the format's own order, and is read before it is judged


class ReplyParser:
    """Reads one reply in a described format."""

    def __init__(self, form: ReplyFormat, patterns: Patterns, marker: TokenMarker, settings: ReplySettings) -> None:
        self.form = form
        self.patterns = patterns
        self.marker = marker
        self.settings = settings
        self.scanner = Scanner()
        self.pieces: list[Piece] = []  # those that the present `feed` will return
        self.num_feeds = 0
        self.latest_kind: Kind | None = None
        self.special_characters: frozenset[str] | None = None  # text without them is plain. None if no text is
        self.open_text: _Text | None = None  # the reasoning or content that plain text goes to
        self.is_in_string = False  # whether it goes to a string in a call's arguments instead

        self.reasoning = _Text("reasoning", self.pieces, settings.hidden_tokens, trims=True)
        # Space around calls is no content.
        self.content = _Text("content", self.pieces, settings.hidden_tokens, trims=bool(settings.tools))
        self.content.has_begun = settings.continues_content

        calls = form.calls if settings.tools else ()
        if settings.has_call_grammar:
            calls = tuple(call.with_escapes() for call in calls)
        self.call_starts = [
            _CallStart(patterns.of(call.start + call.head, first_sources(call, patterns)), call, False)
            for call in calls
        ]
        json_start = (patterns.source("{"), patterns.source("[{"))
        self.call_starts += [
            _CallStart(patterns.of(call.lead, json_start), call, True) for call in calls if call.is_json
        ]
        self.reading = self._read_reply()

    def feed(self, new_text: str, new_ids: Sequence[int], is_final: bool) -> list[Piece]:
        """Take more of the reply's text and token ids, and return the pieces that they add."""
        self.scanner.add(self.marker.mark(new_text, new_ids, is_final), is_final)
        self.num_feeds += 1
        next(self.reading, None)
        pieces = joined(self.pieces)
        self.pieces.clear()
        if pieces:
            self.latest_kind = pieces[-1].kind
        self._expect_plain_text()
        return pieces

    def feed_plain(self, new_text: str) -> str | None:
        """Take text that can only go on with the latest piece, and return what it adds to that, or else None."""
        if self.special_characters is None or not self.special_characters.isdisjoint(new_text):
            return None
        if not new_text:
            return ""
        self.marker.run_texts.append(new_text)
        open_text = self.open_text
        if open_text is not None and not open_text.held_space and not new_text[-1].isspace():
            return new_text
        if self.is_in_string:
            return encode_basestring(new_text)[1:-1]
        self.scanner.pass_on(new_text)
        added = "".join([piece.text for piece in self.pieces])
        self.pieces.clear()
        return added

    def _expect_plain_text(self) -> None:
        """Let `feed_plain` take text if nothing is held back, and more text would be of the latest piece's kind."""
        self.special_characters = None
        wait = self.scanner.wait
        if wait is None or self.marker.emitted or self.marker.held:
            return
        self.open_text = next((text for text in (self.reasoning, self.content) if wait.sink == text.add), None)
        reader = getattr(wait.sink, "__self__", None)
        self.is_in_string = isinstance(reader, ValueReader) and reader.write == self._add_arguments
        if self.latest_kind == (self.open_text.kind if self.open_text else "arguments"):
            self.special_characters = frozenset(wait.stop_characters + self.marker.first_characters)

    def _read_reply(self) -> Reading[None]:
        """Read each part of the reply by how it begins."""
        scanner, patterns, form = self.scanner, self.patterns, self.form
        is_reasoning = self.settings.stage is Stage.IN_REASONING
        separators = [patterns.of(text) for text in form.message_separators]
        # In a format with headers, a call is a message of its own.
        triggered = [start.pattern for start in self.call_starts if start.call.trigger and not form.content_headers]
        while True:
            may_reason = is_reasoning or form.content_headers or not self.content.has_begun
            if form.reasoning and may_reason:
                has_start = yield from scanner.take(patterns.of(form.reasoning.start))
                if has_start or is_reasoning:
                    is_reasoning = False
                    yield from self._read_reasoning(patterns.of(form.reasoning.end))
                    continue
            if (yield from self._read_any_calls()):
                continue

            for header in form.content_headers:
                if (yield from scanner.take(patterns.of(header))):
                    break
            stop = yield from scanner.until([*separators, *triggered], self.content.add)
            if stop is None:
                return
            if stop in separators:
                yield from scanner.take(stop)

    def _read_reasoning(self, end: Pattern) -> Reading[None]:
        """Read reasoning and its closing text."""
        yield from self.scanner.until((end,), self.reasoning.add)
        yield from self.scanner.take(end)
        self.content.trims_start = True

    def _read_any_calls(self) -> Reading[bool]:
        """Read calls if they are next, and return whether anything was read."""
        for pattern, call, reads_whole in self.call_starts:
            found = yield from self.scanner.peek(pattern)
            if not found:
                continue
            if reads_whole:
                yield from self._read_whole_json(call, found)
                return True
            if not self._may_be_content(call) or found["name"] in self.settings.tools:
                yield from self._read_calls(call, found)
                return True
        return False

    def _may_be_content(self, call: CallFormat) -> bool:
        """Return whether nothing marks such calls, so that only a tool's name tells them from an answer."""
        return not (call.trigger or self.form.content_headers)

    def _read_calls(self, call: CallFormat, head: Any) -> Reading[None]:
        """Read a series of calls, the first of whose `head` has matched."""
        scanner, patterns = self.scanner, self.patterns
        next_head = None
        if call.between is not None:
            next_head = patterns.of(call.between + call.head, first_sources(call, patterns))
        while head:
            if not (yield from self._read_call(call, head)):
                return
            while call.is_json and (yield from scanner.take(patterns.of(_OTHER_MEMBER))):
                pass
            head = (yield from scanner.peek(next_head)) if next_head else None
        yield from self._skip_end(call, call.end)

    def _read_call(self, call: CallFormat, head: Any) -> Reading[bool]:
        """Read one call, and return whether it was whole."""
        scanner = self.scanner
        scanner.start_recording(scanner.position)
        scanner.position = head.end("end")
        first_feed = self.num_feeds
        first_piece = len(self.pieces)
        self.pieces.append(Piece("call", head["name"]))
        schema = self.settings.tools.get(head["name"], {})
        try:
            yield from ArgumentsReader(scanner, self.patterns, call, schema, self._add_arguments).read()
        except BrokenFormat:
            if first_feed == self.num_feeds:
                del self.pieces[first_piece:]
                self.content.add(scanner.stop_recording())
            return False
        finally:
            scanner.stop_recording()
        return True

    def _add_arguments(self, text: str) -> None:
        self.pieces.append(Piece("arguments", text))

    def _read_whole_json(self, call: CallFormat, lead: Any) -> Reading[None]:
        """Read a JSON value, which is calls if it has their members in any order, and otherwise content."""
        scanner = self.scanner
        scanner.start_recording(scanner.position)
        scanner.position = lead.end("end")
        written: list[str] = []
        try:
            yield from ValueReader(scanner, written.append).value()
            pieces = json_calls(json.loads("".join(written)))
        except BrokenFormat:
            pieces = []
        text = scanner.stop_recording()
        names = {piece.text for piece in pieces if piece.kind == "call"}
        if not pieces or (self._may_be_content(call) and not names <= self.settings.tools.keys()):
            self.content.add(text)
            return
        self.pieces += pieces
        yield from self._skip_end(call, call.end.lstrip("}] \n"))

    def _skip_end(self, call: CallFormat, end: str) -> Reading[None]:
        """Skip as much as there is of the text that follows calls."""
        texts = [end] if (yield from self.scanner.peek(self.patterns.of(end))) else atoms(end)
        if self._may_be_content(call):
            texts.append(";")
        for text in texts:
            yield from self.scanner.take(self.patterns.of(text))
