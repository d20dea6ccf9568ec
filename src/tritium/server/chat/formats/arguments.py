"""Reads a tool call's arguments in any of the three syntaxes, and writes them as a JSON object while they arrive."""

import json
from contextlib import suppress

from tritium.server.chat.formats.description import CallFormat, KeywordArguments, ObjectArguments, TaggedArguments
from tritium.server.chat.formats.scanner import BrokenFormat, Pattern, Patterns, Reading, Scanner, Sink, exactly
from tritium.server.chat.formats.schemas import Schema, type_of, types_of_parameter
from tritium.server.chat.formats.values import ValueReader, json_text, whole_value

_OPENING_BRACKETS = {"{": "object", "[": "array"}
_MAX_SCALAR_CHARACTERS = 64  # a longer text is a string, if the schema allows one
_KEYWORD = r"\s{0,64}+[\w$@.-]{1,256}+\s{0,64}+="


def first_sources(call: CallFormat, patterns: Patterns) -> tuple[str, ...]:
    """Return the expressions with one of which a call's arguments begin."""
    arguments = call.arguments
    if isinstance(arguments, ObjectArguments):
        return (patterns.source("{"),)
    if isinstance(arguments, KeywordArguments):
        return (patterns.source(")"), _KEYWORD)
    texts = (arguments.string.start, arguments.other.start, call.end, call.between or call.end)
    return tuple(dict.fromkeys(map(patterns.first_atom_source, texts)))


class ArgumentsReader:
    """Reads the arguments of one call to a tool that has this `schema`."""

    def __init__(self, scanner: Scanner, patterns: Patterns, call: CallFormat, schema: Schema, write: Sink) -> None:
        self.scanner = scanner
        self.patterns = patterns
        self.call = call
        self.schema = schema
        self.write = write

    def read(self) -> Reading[None]:
        """Read all the arguments. Their JSON is complete only if they are."""
        arguments = self.call.arguments
        if isinstance(arguments, ObjectArguments):
            raw_quote = None if arguments.quote == '"' else self.patterns.value_end(arguments.quote, ())
            yield from ValueReader(self.scanner, self.write, raw_quote).value()
            return
        self.write("{")
        if isinstance(arguments, KeywordArguments):
            yield from self._keywords(arguments)
        else:
            yield from self._tagged(arguments)
        self.write("}")

    def _call_ends(self) -> tuple[str, ...]:
        """Return the expressions that may follow a call's last argument."""
        sources = [self.patterns.source(self.call.end), self.patterns.cut_source(self.call.end)]
        if self.call.between is not None:
            sources.append(self.patterns.source(self.call.between + self.call.head))
        return tuple(sources)

    def _keywords(self, arguments: KeywordArguments) -> Reading[None]:
        """Read Python's keyword arguments. Some models escape no quotes, so a string ends only where one could."""
        scanner = self.scanner
        values = ValueReader(scanner, self.write, is_python=True)
        followers = (self.patterns.source(",") + _KEYWORD, *(f",?{source}" for source in self._call_ends()))
        separator = ""
        while (yield from values.next_visible()) != ")":
            key = yield from values.bare_key()
            yield from scanner.expect(exactly("="))
            self.write(f'{separator}"{json_text(key)}": ')
            separator = ", "
            character = yield from values.next_visible()
            if character == arguments.raw_quote:
                scanner.position += 1
                yield from values.raw_string(self.patterns.value_end(character, followers))
            elif character in "\"'":
                yield from values.quoted_string(self.patterns.value_end(character, followers))
            else:
                yield from values.value()
            if (yield from values.next_visible()) != ")":
                yield from scanner.expect(exactly(","))

    def _tagged(self, arguments: TaggedArguments) -> Reading[None]:
        """Read tagged arguments. A closing tag is part of a value unless another argument or the call's end follows."""
        scanner, patterns = self.scanner, self.patterns
        spans = dict.fromkeys(span for span in (arguments.verbatim, arguments.string, arguments.other) if span)
        followers = (*(patterns.source(arguments.separator + span.start) for span in spans), *self._call_ends())
        is_first = True
        while True:
            separator = "" if is_first else arguments.separator
            for span in spans:
                if found := (yield from scanner.take(patterns.of(separator + span.start))):
                    break
            else:
                yield from scanner.expect(patterns.of("", self._call_ends()))
                return
            if own_space := span.start[len(span.start.rstrip()) :]:
                yield from scanner.take(exactly(own_space))

            key = found["key"]
            self.write(f'{"" if is_first else ", "}"{json_text(key)}": ')
            is_first = False
            if span != arguments.other:
                types = {"string"}
            elif span != arguments.string:
                types = {"object", "array", "number", "boolean", "null"}
            else:
                types = types_of_parameter(self.schema, key)
            yield from self._raw_value(types, patterns.value_end(span.end, followers))

    def _raw_value(self, types: set[str], closing: Pattern) -> Reading[None]:
        """Read a value that has no quotes and may be of these types, or of any if there are none."""
        scanner = self.scanner
        values = ValueReader(scanner, self.write)
        if types == {"string"}:
            yield from values.raw_string(closing)
            return
        container = _OPENING_BRACKETS.get((yield from scanner.next_character()))
        if container in types and "string" not in types:
            yield from values.value()
            yield from scanner.until((closing,), _refuse_all_but_space, sink_may_raise=True)
            yield from scanner.expect(closing)
            return

        # The text is held back for as long as it may be something else than a string.
        may_be_long = "string" not in types or container in types
        undecided = _UndecidedValue(values, None if may_be_long else _MAX_SCALAR_CHARACTERS)
        yield from scanner.until((closing,), undecided.add)
        yield from scanner.expect(closing)
        undecided.finish(types)


class _UndecidedValue:
    """A raw value whose type shows only at its end, or once it is longer than `max_held`, which makes it a string."""

    def __init__(self, values: ValueReader, max_held: int | None) -> None:
        self.values = values
        self.max_held = max_held
        self.held: list[str] = []
        self.length = 0
        self.is_string = False

    def add(self, text: str) -> None:
        """Take more of the value's text."""
        self.held.append(text)
        self.length += len(text)
        if self.max_held is not None and self.length > self.max_held:
            self._write_as_string()

    def finish(self, types: set[str]) -> None:
        """Write the rest. The value is a string if it spells nothing else, or nothing else that `types` allow."""
        if not self.is_string:
            with suppress(BrokenFormat):
                written = whole_value("".join(self.held))
                kind = type_of(json.loads(written))
                is_allowed = kind in types or (kind == "integer" and "number" in types)
                if kind != "string" and (is_allowed or "string" not in types):
                    self.values.write(written)
                    return
        self._write_as_string()
        self.values.write('"')

    def _write_as_string(self) -> None:
        if not self.is_string:
            self.values.write('"')
            self.is_string = True
        self.values.write_text("".join(self.held))
        self.held.clear()


def _refuse_all_but_space(text: str) -> None:
    if not text.isspace():
        raise BrokenFormat
