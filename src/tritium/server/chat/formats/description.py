"""The description of a reply's format. The parser reads what it describes, and the grammars force it.

Every text here is what the model writes, apart from four placeholders. The parser ignores a text's whitespace, except
where it touches a raw value.
"""

import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

NAME = "{name}"  # the tool's name
KEY = "{key}"  # a parameter's name
INDEX = "{index}"  # the call's number
WORD = "{word}"  # any word or none, such as the call's id
PLACEHOLDER = re.compile(r"(\{(?:name|key|index|word)\})")

TAG = re.compile(r"<[^\s<>]+>|\[/?[A-Z_]+\]")
# Texts are compared in these units: a placeholder, a tag or its beginning, a word, or any other character.
_ATOM = re.compile(r"\{(?:name|key|index|word)\}|</?[^\s<>=\"{]*>?|\[/?[A-Z_]+\]|\w+|.", re.DOTALL)
_JSON_OPENING = re.compile(r"(\[\s*)?\{\s*\".*", re.DOTALL)


def atoms(text: str) -> list[str]:
    """Split a text into units that are never divided between two parts of a format."""
    return _ATOM.findall(text)


class Span(NamedTuple):
    """The texts before and after something."""

    start: str
    end: str


@dataclass(frozen=True)
class ObjectArguments:
    """Arguments as one object: JSON, or else Gemma's variant, with bare keys and raw strings between a `quote` tag."""

    quote: str = '"'
    item_separator: str = ", "
    key_separator: str = ": "
    sorts_keys: bool = False


@dataclass(frozen=True)
class KeywordArguments:
    """Arguments as in a Python call: `path="a", lines=[1, 2]`."""

    separator: str = ", "
    raw_quote: str = ""  # an argument between these quotes has no escapes, so its backslashes are its own


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments that stand between tags, whose `start` holds the key. Strings are raw, and other values are JSON.

    If both kinds have the same tags, only the tool's schema tells the string `7` from the number.
    """

    string: Span
    other: Span
    separator: str = ""
    verbatim: Span | None = None  # further tags for a string, such as XML's CDATA


@dataclass(frozen=True)
class CallFormat:
    """One way to write tool calls: `start head arguments`, then `between head arguments` for each other, then `end`."""

    start: str
    head: str  # begins with the tool's name
    arguments: ObjectArguments | KeywordArguments | TaggedArguments
    between: str | None  # None if a reply has only one call
    end: str

    @property
    def is_json(self) -> bool:
        """Whether each call is a JSON object, with the name and the arguments as its members."""
        return bool(_JSON_OPENING.search(self.start))

    @property
    def lead(self) -> str:
        """The part of `start` before any JSON."""
        return _JSON_OPENING.sub("", self.start)

    @property
    def trigger(self) -> str:
        """The text that announces calls. Without one, they look like content, and count only as a whole message."""
        lead = PLACEHOLDER.split(self.lead)[0].strip().removesuffix("[")
        tag = TAG.match(lead)
        return tag[0] if tag else lead

    def with_escapes(self) -> "CallFormat":
        """Return this format with escapes in its Python strings, which is how a grammar writes them."""
        if isinstance(self.arguments, KeywordArguments):
            return replace(self, arguments=replace(self.arguments, raw_quote=""))
        return self


@dataclass(frozen=True)
class ReplyFormat:
    """All that a model writes around its reasoning, its content and its calls.

    Where a field has alternatives, the parser reads them all, and a grammar writes the first.
    """

    reasoning: Span | None = None
    calls: tuple[CallFormat, ...] = ()
    # Some formats, such as Harmony, make a reply of several messages. Each begins with a header that says what it is.
    content_headers: tuple[str, ...] = ()
    message_separators: tuple[str, ...] = ()
    content_end: str = ""  # may follow the last message

    def texts(self) -> Iterator[str]:
        """Yield every text of the format."""
        pending: list[Any] = [astuple(self)]
        while pending:
            value = pending.pop()
            if isinstance(value, str):
                yield value
            elif isinstance(value, tuple):
                pending += value


class Stage(Enum):
    """Where a prompt leaves the reply. A chat template may open the reasoning itself, or close it."""

    BEFORE_REASONING = auto()
    IN_REASONING = auto()
    AFTER_REASONING = auto()
