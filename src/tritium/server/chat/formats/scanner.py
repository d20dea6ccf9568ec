"""Reads text that arrives in pieces, and never looks at what it has passed again.

A reading function is a generator. It yields when it needs more text, and returns its result.
"""

import re
from collections.abc import Callable, Collection, Generator, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import regex

from tritium.server.chat.formats.description import INDEX, KEY, NAME, WORD, atoms
from tritium.server.chat.formats.tokens import CLOSE, OPEN, any_of

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

END = "\ud802"  # follows a reply's last character
SPACE = re.compile(r"\s*")

# Every pattern has a bounded length, since one that may yet match is tried again when more text comes.
_GAP = r"\s{0,64}+"
_PLACEHOLDERS = {
    NAME: r"(?P<name>[\w.-]{1,128}+)",
    KEY: rf"(?P<key>[^<>\"\n{OPEN}-{END}]{{1,256}}?)",
    INDEX: r"\d{1,9}+",
    WORD: r"[\w-]{0,64}+",
}


class BrokenFormat(Exception):
    """The model has left its format, or the reply ends too early."""


class Pattern(NamedTuple):
    """A regular expression. If it has a group named `end`, the text from there on must be present but is not read."""

    expression: Any  # of the `regex` module, which can say that a text is the beginning of a match
    first_characters: str = ""  # where a search must try it


class Patterns:
    """Makes patterns of a format's texts, in which `tokens` match only as tokens. It keeps them for every reply."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._token_pattern = any_of(tokens)
        self.atoms = cache(self._atoms)
        self.of = cache(self._of)
        self.value_end = cache(self._value_end)

    def _atoms(self, text: str) -> list[str]:
        """Return a text's units as the parser sees them, without whitespace."""
        units = []
        for index, piece in enumerate(self._token_pattern.split(text)):
            units += [OPEN + piece + CLOSE] if index % 2 else [atom for atom in atoms(piece) if not atom.isspace()]
        return units

    def source(self, text: str) -> str:
        """Return the expression of a text, with any whitespace before and between its units."""
        return "".join(_GAP + _atom_source(atom) for atom in self.atoms(text))

    def first_atom_source(self, text: str) -> str:
        """Return the expression of a text's first unit."""
        return "".join(_GAP + _atom_source(atom) for atom in self.atoms(text)[:1])

    def cut_source(self, text: str) -> str:
        """Return the expression of a text's beginning, with which the reply ends."""
        rest = "".join(f"(?:{_GAP}{_atom_source(atom)})?" for atom in self.atoms(text)[1:])
        return self.first_atom_source(text) + rest + _GAP + END

    def _of(self, text: str, before: tuple[str, ...] = ()) -> Pattern:
        """Return the pattern of a text. With `before`, one of those expressions must follow it."""
        first_character = "".join(self.atoms(text)[:1])[:1]
        return Pattern(regex.compile(self.source(text) + _lookahead(before)), first_character)

    def _value_end(self, text: str, before: tuple[str, ...]) -> Pattern:
        """Return the pattern of a raw value's closing text, which takes no other whitespace from the value."""
        own_space = text[: len(text) - len(text.lstrip())]
        source = f"(?:{regex.escape(own_space)})?" + self.source(text).removeprefix(_GAP) + _lookahead(before)
        return Pattern(regex.compile(source), own_space[:1] + self.atoms(text)[0][0])


def _atom_source(atom: str) -> str:
    return _PLACEHOLDERS.get(atom) or regex.escape(atom)


def _lookahead(sources: tuple[str, ...]) -> str:
    return f"(?P<end>)(?:{'|'.join(sources)})" if sources else ""


@cache
def exactly(text: str) -> Pattern:
    """Return the pattern of a text as it stands."""
    return Pattern(regex.compile(regex.escape(text)), text[:1])


@cache
def _other_characters(characters: str) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(characters)}{OPEN}{END}]*")


class Wait(NamedTuple):
    """A search that has read all the text. It would give `sink` any more that has none of `stop_characters`."""

    stop_characters: str
    sink: Sink


class Scanner:
    """The part of a reply that has arrived, and has not been read yet."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.has_ended = False
        self.wait: Wait | None = None
        self._recorded: list[str] | None = None
        self._record_start = 0

    def add(self, text: str, is_final: bool) -> None:
        """Take more text, and drop what has been read."""
        if self._recorded is not None:
            self._recorded.append(self.text[self._record_start : self.position])
        self.text = self.text[self.position :] + text + (END if is_final else "")
        self.position = self._record_start = 0
        self.has_ended = is_final

    def pass_on(self, text: str) -> None:
        """Do for the search that waits what it would do with text that has none of its stop characters."""
        assert self.wait
        self.add(text, is_final=False)
        self.position = len(text)
        self.wait.sink(text)

    def start_recording(self, position: int) -> None:
        """Keep all that is read from a position in the present text on."""
        self._recorded = []
        self._record_start = position

    def stop_recording(self) -> str:
        """Return what has been read since `start_recording`."""
        recorded = "".join(self._recorded or ()) + self.text[self._record_start : self.position]
        self._recorded = None
        return recorded

    def next_character(self) -> Reading[str]:
        """Return the next character without reading it."""
        while self.position == len(self.text):
            yield
        return self.text[self.position]

    def peek(self, pattern: Pattern) -> Reading[Any]:
        """Return a pattern's match at the present position without reading it, or None."""
        while True:
            found = pattern.expression.match(self.text, self.position, partial=not self.has_ended)
            if not (found and found.partial):
                return found
            yield

    def take(self, pattern: Pattern) -> Reading[Any]:
        """Read a pattern if it is next, and return its match or None."""
        found = yield from self.peek(pattern)
        if found:
            self.position = found.end("end" if "end" in pattern.expression.groupindex else 0)
        return found

    def expect(self, pattern: Pattern) -> Reading[Any]:
        """Read a pattern that must be next, and return its match."""
        found = yield from self.take(pattern)
        if not found:
            raise BrokenFormat
        return found

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[None]:
        """Read as many as there are of a pattern such as `[a-z]*`, and pass them on as they come."""
        while True:
            found = characters.match(self.text, self.position)
            assert found
            self.position = found.end()
            if sink and found[0]:
                sink(found[0])
            if self.position < len(self.text):
                return
            yield

    def until(self, stops: Sequence[Pattern], sink: Sink, sink_may_raise: bool = False) -> Reading[Pattern | None]:
        """Pass text on up to one of the stops, and return that without reading it. None means the reply's end."""
        stop_characters = "".join(stop.first_characters for stop in stops)
        others = _other_characters(stop_characters)
        wait = None if sink_may_raise else Wait(stop_characters, sink)  # an error must reach the reading functions
        while True:
            self.wait = wait
            yield from self.run(others, sink)
            self.wait = None
            character = self.text[self.position]
            if character == END:
                return None
            for stop in stops:
                if character in stop.first_characters and (yield from self.peek(stop)):
                    return stop
            end = self.text.index(CLOSE, self.position) if character == OPEN else self.position
            sink(self.text[self.position : end + 1])
            self.position = end + 1
