"""Reads a value in JSON, in Python's spelling or in Gemma's, and writes it as JSON while it arrives."""

import json
import math
import re
from collections.abc import Callable
from json.encoder import encode_basestring
from typing import Any

import regex

from tritium.server.chat.formats.scanner import END, SPACE, BrokenFormat, Pattern, Reading, Scanner, Sink, exactly
from tritium.server.chat.formats.tokens import OPEN, unmarked

MAX_DEPTH = 64

_WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_WORD_CHARACTERS = re.compile(r"[\w.+-]*")
_BARE_KEY_CHARACTERS = re.compile(rf"[^:=,(){{}}\[\]\n{OPEN}-{END}]*")

_BACKSLASH = exactly("\\")
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "/": "/", "\\": "\\", '"': '"', "'": "'"}
_HEX = "[0-9a-fA-F]"
_JSON_CODE = rf"u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|u(?:[0-9a-cA-Ce-fE-F]{_HEX}|[dD][0-7]){_HEX}{{2}}"
_JSON_CODE_POINT = Pattern(regex.compile(_JSON_CODE))
_PYTHON_CODE_POINT = Pattern(regex.compile(rf"x{_HEX}{{2}}|U00(?:0[1-9a-fA-F]|10){_HEX}{{4}}"))


def json_text(text: str) -> str:
    """Return a piece of a string as it stands between JSON's quotes."""
    return encode_basestring(unmarked(text))[1:-1]


def scalar(word: str) -> Any:
    """Return the number, truth value or null that a word spells, or raise `BrokenFormat`."""
    if word in _WORDS:
        return _WORDS[word]
    if len(word) > 400 or not _NUMBER.fullmatch(word) or not math.isfinite(float(word)):
        raise BrokenFormat
    return json.loads(word)


def whole_value(text: str) -> str:
    """Return the JSON of a text that is one value, or raise `BrokenFormat`."""
    scanner = Scanner()
    scanner.add(text.strip(), is_final=True)
    pieces: list[str] = []
    for _ in ValueReader(scanner, pieces.append).value():
        raise AssertionError("a reply that has ended needs no more text")
    if scanner.text[scanner.position] != END:
        raise BrokenFormat
    return "".join(pieces)


class ValueReader:
    """Reads values from a scanner, and passes their JSON to `write`.

    `raw_quote` stands around strings that have no escapes. In a format that has one, keys need no quotes.
    """

    def __init__(
        self, scanner: Scanner, write: Sink, raw_quote: Pattern | None = None, is_python: bool = False
    ) -> None:
        self.scanner = scanner
        self.write = write
        self.raw_quote = raw_quote
        self.is_python = is_python

    def value(self, depth: int = 0) -> Reading[None]:
        """Read a value of any type."""
        if depth > MAX_DEPTH:
            raise BrokenFormat
        character = yield from self.next_visible()
        if character == "{":
            yield from self._items("{}", "}", lambda: self._member(depth + 1))
        elif character in "[(":
            yield from self._items("[]", "]" if character == "[" else ")", lambda: self.value(depth + 1))
        elif not (yield from self._any_string()):
            letters: list[str] = []
            yield from self.scanner.run(_WORD_CHARACTERS, letters.append)
            self.write(json.dumps(scalar("".join(letters))))

    def next_visible(self) -> Reading[str]:
        """Skip whitespace, and return the next character without reading it."""
        yield from self.scanner.run(SPACE)
        return self.scanner.text[self.scanner.position]

    def quoted_string(self, closing: Pattern) -> Reading[None]:
        """Read a string with escapes, from its opening quote to the `closing` one."""
        scanner = self.scanner
        is_python = self.is_python or scanner.text[scanner.position] == "'"
        scanner.position += 1
        self.write('"')
        while (stop := (yield from scanner.until((_BACKSLASH, closing), self.write_text))) is _BACKSLASH:
            scanner.position += 1
            self.write_text((yield from self._escape(is_python)))
        if stop is None:
            raise BrokenFormat
        yield from scanner.take(closing)
        self.write('"')

    def raw_string(self, closing: Pattern, beginning: str = "") -> Reading[None]:
        """Read the rest of a string without escapes, and its `closing` text."""
        self.write('"')
        self.write_text(beginning)
        yield from self.scanner.until((closing,), self.write_text)
        yield from self.scanner.expect(closing)
        self.write('"')

    def write_text(self, text: str) -> None:
        """Write a piece of a string."""
        self.write(json_text(text))

    def bare_key(self) -> Reading[str]:
        """Read a key that has no quotes."""
        pieces: list[str] = []
        yield from self.scanner.run(_BARE_KEY_CHARACTERS, pieces.append)
        if not (key := "".join(pieces).strip()):
            raise BrokenFormat
        return key

    def _any_string(self) -> Reading[bool]:
        """Read a string if one is next, and return whether it was."""
        character = self.scanner.text[self.scanner.position]
        if character in "\"'":
            yield from self.quoted_string(exactly(character))
        elif self.raw_quote and (yield from self.scanner.take(self.raw_quote)):
            yield from self.raw_string(self.raw_quote)
        else:
            return False
        return True

    def _escape(self, is_python: bool) -> Reading[str]:
        """Read what follows a backslash, and return the text that the two stand for."""
        scanner = self.scanner
        character = yield from scanner.next_character()
        if character in _ESCAPED:
            scanner.position += 1
            return _ESCAPED[character]
        if found := (yield from scanner.take(_JSON_CODE_POINT)):
            return json.loads(f'"\\{found[0]}"')
        if is_python and (found := (yield from scanner.take(_PYTHON_CODE_POINT))):
            return chr(int(found[0][1:], 16))
        return "\\"  # as in a regular expression's `\d`

    def _items(self, brackets: str, closing: str, read_item: Callable[[], Reading[None]]) -> Reading[None]:
        """Read an object or an array, and write it in these `brackets`."""
        self.scanner.position += 1
        self.write(brackets[0])
        separator = ""
        while (yield from self.next_visible()) != closing:
            self.write(separator)
            separator = ", "
            yield from read_item()
            character = yield from self.next_visible()
            if character == ",":
                self.scanner.position += 1
            elif character != closing:
                raise BrokenFormat
        self.scanner.position += 1
        self.write(brackets[1])

    def _member(self, depth: int) -> Reading[None]:
        """Read an object's key and its value."""
        if not (yield from self._any_string()):
            if not self.raw_quote:
                raise BrokenFormat
            self.write(f'"{json_text((yield from self.bare_key()))}"')
        if (yield from self.next_visible()) != ":":
            raise BrokenFormat
        self.scanner.position += 1
        self.write(": ")
        yield from self.value(depth)
