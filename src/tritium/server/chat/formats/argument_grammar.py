"""Writes the grammar of a tool's arguments, in the syntax that the model knows.

llguidance follows a schema only in JSON. It gets each part that the model writes as JSON, and the rest is built here.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tritium.engine.frontend.schema_keywords import list_property_names, rewrite_format, rewrite_unique_items
from tritium.errors import InputError
from tritium.server.chat.formats.description import KEY, KeywordArguments, ObjectArguments, Span, TaggedArguments
from tritium.server.chat.formats.lark import ANY_TEXT, Lark, regex_terminal, text_terminal
from tritium.server.chat.formats.schemas import Schema, alternatives, properties_of, required_by

_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_ANY_KEY = "/[A-Za-z0-9_$@.-]{1,128}/"
_PYTHON_WORDS = {"boolean": '"True" | "False"', "null": '"None"'}
_PYTHON_STRING = r"""/'([^'\\]|\\[\\'"nrt])*'/"""
_ANNOTATIONS = {"title", "description", "default"}
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "email": r"[A-Za-z0-9._%+-]+@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+",
}
_EMBEDDED_ROOT = "tool_parameters"


class _Member(NamedTuple):
    """The expression of a key with its value."""

    expression: str
    is_required: bool


class ArgumentGrammar:
    """Writes the arguments of one tool, whose parameters have the schema `root`."""

    def __init__(self, lark: Lark, root: Schema) -> None:
        self.lark = lark
        self.root = root
        self._value_rules: dict[str, str] = {}  # by schema, which may refer to itself

    def expression(self, syntax: ObjectArguments | KeywordArguments | TaggedArguments) -> str:
        """Return the expression of all the arguments."""
        if isinstance(syntax, ObjectArguments):
            if syntax.quote != '"':
                return self._bare_value(syntax, self.root)
            style = {"item_separator": syntax.item_separator, "key_separator": syntax.key_separator}
            own_style = self.root.get("x-guidance")
            return self.lark.json(
                self.root | {"x-guidance": style | (own_style if isinstance(own_style, dict) else {})}
            )

        def argument(key: str | None, schema: Any) -> str:
            if isinstance(syntax, TaggedArguments):
                return self._tagged_argument(syntax, key, schema)
            return f"{self._with_key(KEY + '=', key)} {self._python_value(syntax, schema)}"

        objects = alternatives(self.root, self.root)
        return self._either([self._members(schema, argument, syntax.separator) for schema in objects])

    # Parts that all syntaxes share

    def _either(self, expressions: list[str]) -> str:
        """Return a rule for any one of these expressions."""
        if not expressions:
            raise InputError("a tool's schema has a parameter that no value can match")
        return self.lark.rule(" | ".join(dict.fromkeys(expression or '""' for expression in expressions)))

    def _with_key(self, text: str, key: str | None) -> str:
        """Return the expression of a text with this key in it, or with any key if it is None."""
        if key is not None:
            return self.lark.literal(text, key=key)
        before, _, after = text.partition(KEY)
        return f"{self.lark.literal(before)} {_ANY_KEY} {self.lark.literal(after)}"

    def _members(
        self, schema: Schema, write: Callable[[str | None, Any], str], separator: str, sorts: bool = False
    ) -> str:
        """Return the expression of an object's members: those that it names in order, or any if it names none."""
        lark = self.lark
        comma = lark.literal(separator)
        schema = dict(schema)
        list_property_names(schema, self.root)
        required = required_by(schema)
        extra = schema.get("additionalProperties", True)
        properties = properties_of(schema) | {key: extra for key in required if key not in properties_of(schema)}
        if not properties and extra is not False:
            any_member = lark.rule(write(None, extra))
            return f"({any_member} ({comma} {any_member})*)?"
        keys = sorted(properties, key=str.lower) if sorts else properties
        members = [
            _Member(write(key, properties[key]), key in required) for key in keys if properties[key] is not False
        ]

        # `first` matches the members from one on if none has come yet, and `later` if a separator must precede them.
        first = later = ""
        for member in reversed(members):
            own = lark.rule(member.expression)
            if member.is_required:
                first = lark.rule(f"{own} {later}")
                later = lark.rule(f"{comma} {own} {later}")
            else:
                first = self._either([f"{own} {later}", first])
                later = lark.rule(f"({comma} {own})? {later}")
        return first

    def _json(self, schema: Any, allows_python: bool = False) -> str:
        """Return a rule for a part of the schema as JSON. With `allows_python`, `True` and the like pass too."""
        schema = schema if isinstance(schema, dict) else {}
        expressions: list[str] = []
        if allows_python:
            for branch in alternatives(schema, self.root):
                if not branch.keys() - _ANNOTATIONS:
                    expressions += _PYTHON_WORDS.values()
                elif branch.get("type") in _PYTHON_WORDS:
                    values = [text_terminal(repr(value)) for value in branch.get("enum", ())]
                    expressions += values or [_PYTHON_WORDS[branch["type"]]]
        if '"$ref"' in json.dumps(schema):
            schema = _rerooted(schema) | {"$defs": {_EMBEDDED_ROOT: _rerooted(self.root)}}
        return self._either([self.lark.json(schema), *expressions])

    def _raw_string(self, schema: Schema, closing: str) -> str:
        """Return the expression of a string without quotes or escapes, and of the text that closes it."""
        lark = self.lark
        if "enum" in schema:
            return f"{self._either([text_terminal(value) for value in schema['enum']])} {lark.literal(closing)}"
        conditions = _string_conditions(schema)
        tag = closing.strip()
        trailing_space = lark.literal(closing[len(closing.rstrip()) :])
        if not conditions:
            return f"{lark.text_until(tag)} {trailing_space}"
        conditions.append(f"~({ANY_TEXT} {text_terminal(tag)} {ANY_TEXT})")
        return f"{lark.text_until(closing.rstrip(), lark.terminal(' & '.join(conditions)))} {trailing_space}"

    # Python's arguments

    def _python_value(self, syntax: KeywordArguments, schema: Any) -> str:
        """Return a rule for a value in JSON, or in Python's own words and quotes."""
        expressions = [self._json(schema, allows_python=True)]
        if not syntax.raw_quote and any(map(_allows_any_string, alternatives(schema, self.root))):
            expressions.append(_PYTHON_STRING)
        return self._either(expressions)

    # Tagged arguments

    def _tagged_argument(self, syntax: TaggedArguments, key: str | None, schema: Any) -> str:
        """Return the expression of one argument between its tags."""

        def tagged(span: Span, value: str) -> str:
            return f"{self._with_key(span.start, key)} {value}"

        def as_json(part: Any) -> str:
            value = self._json(part, allows_python=syntax.string == syntax.other)
            return tagged(syntax.other, f"{value} {self.lark.literal(syntax.other.end)}")

        branches = alternatives(schema, self.root)
        if all(branch.get("type", "string") != "string" for branch in branches):
            return as_json(schema)
        strings = [branch for branch in branches if branch.get("type", "string") == "string"]
        expressions = [tagged(syntax.string, self._raw_string(branch, syntax.string.end)) for branch in strings]
        has_free_string = any(map(_allows_any_string, strings))
        if not (has_free_string and syntax.string == syntax.other):  # or else that covers every other value's text
            expressions += [as_json(branch) for branch in branches if branch.get("type") != "string"]
        return self._either(expressions)

    # Objects with bare keys and raw strings

    def _bare_value(self, syntax: ObjectArguments, schema: Any) -> str:
        """Return a rule for a value at any depth."""
        identity = json.dumps(schema)
        if identity not in self._value_rules:
            name = self._value_rules[identity] = self.lark.new_name()
            branches = [
                branch | {"type": kind}
                for branch in alternatives(schema, self.root)
                for kind in ([branch["type"]] if "type" in branch else _ALL_TYPES)
            ]
            self.lark.define(name, self._either([self._bare_branch(syntax, branch) for branch in branches]))
        return self._value_rules[identity]

    def _bare_branch(self, syntax: ObjectArguments, schema: Schema) -> str:
        """Return the expression of a value that has one type."""
        if schema["type"] == "string":
            return f"{self.lark.literal(syntax.quote)} {self._raw_string(schema, syntax.quote)}"
        if schema["type"] == "array" and "enum" not in schema:
            schema = dict(schema)
            rewrite_unique_items(schema, self.root)  # this lists the values of a small set
        if schema["type"] in ("array", "object") and "enum" in schema:
            return self._either([self._bare_constant(syntax, value) for value in schema["enum"]])
        if schema["type"] not in ("array", "object"):
            return self._json(schema, allows_python=schema["type"] == "null")
        if schema["type"] == "array":
            return f'"[" {self._bare_items(syntax, schema)} "]"'

        def member(key: str | None, value: Any) -> str:
            return f"{self._with_key(KEY + syntax.key_separator, key)} {self._bare_value(syntax, value)}"

        return f'"{{" {self._members(schema, member, syntax.item_separator, syntax.sorts_keys)} "}}"'

    def _bare_constant(self, syntax: ObjectArguments, value: Any) -> str:
        """Return the expression of exactly this value."""
        comma = f" {text_terminal(syntax.item_separator)} "
        if isinstance(value, list | tuple):
            return f'"[" {comma.join(self._bare_constant(syntax, item) for item in value)} "]"'
        if isinstance(value, dict):
            members = [
                f"{text_terminal(key + syntax.key_separator)} {self._bare_constant(syntax, item)}"
                for key, item in value.items()
            ]
            return f'"{{" {comma.join(members)} "}}"'
        return self._bare_value(syntax, {"const": value})

    def _bare_items(self, syntax: ObjectArguments, schema: Schema) -> str:
        """Return the expression of an array's items. It has all of its `prefixItems`."""
        comma = text_terminal(syntax.item_separator)
        prefix = schema.get("prefixItems")
        fixed = [self._bare_value(syntax, item) for item in prefix] if isinstance(prefix, list) else []
        fewest = _count(schema, "minItems") or 0
        most = len(fixed) if schema.get("items") is False else _count(schema, "maxItems")
        if most is not None and most <= len(fixed):
            return f" {comma} ".join(fixed[:most])
        item = self._bare_value(syntax, schema.get("items", {}))
        written = fixed or [item]
        repeats = f"{{{max(fewest - len(written), 0)},{'' if most is None else most - len(written)}}}"
        more = f"({comma} {item}){repeats}" if most != len(written) else ""
        items = f"{f' {comma} '.join(written)} {more}"
        return items if fixed or fewest else f"({items})?"


def _count(schema: Schema, keyword: str) -> int | None:
    value = schema.get(keyword)
    return value if isinstance(value, int) and value >= 0 else None


def _allows_any_string(schema: Schema) -> bool:
    return schema.get("type", "string") == "string" and "enum" not in schema and not _string_conditions(schema)


def _string_conditions(schema: Schema) -> list[str]:
    """Return a terminal for each thing that a schema asks of a string."""
    if str(schema.get("format")) not in _STRING_FORMATS:
        schema = dict(schema)
        rewrite_format(schema)
    conditions = []
    shortest, longest = _count(schema, "minLength"), _count(schema, "maxLength")
    if shortest or longest is not None:
        conditions.append(f"/(?s:.{{{shortest or 0},{'' if longest is None else longest}}})/")
    if isinstance(pattern := schema.get("pattern"), str):
        conditions.append(regex_terminal(_whole_match(pattern)))
    if str(schema.get("format")) in _STRING_FORMATS:
        conditions.append(regex_terminal(_STRING_FORMATS[schema["format"]]))
    return conditions


def _whole_match(pattern: str) -> str:
    """Return a regular expression for the strings in which a schema's `pattern` is found."""
    choices = [""]
    depth = 0
    for unit in re.findall(r"\\.|\[(?:\\.|[^\]\\])*\]|.", pattern, re.DOTALL):
        depth += (unit == "(") - (unit == ")")
        if unit == "|" and not depth:
            choices.append("")
        else:
            choices[-1] += r"[0-9]" if unit == r"\d" else unit
    for index, choice in enumerate(choices):
        choice = choice[1:] if choice.startswith("^") else f"(?s:.*){choice}"
        is_anchored = choice.endswith("$") and not choice.endswith(r"\$")
        choices[index] = choice[:-1] if is_anchored else f"{choice}(?s:.*)"
    return "|".join(choices)


def _rerooted(schema: Any) -> Any:
    """Return a schema whose references point into a copy of the tool's schema among its definitions."""
    if isinstance(schema, list):
        return [_rerooted(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    changed = {key: _rerooted(value) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        changed["$ref"] = f"#/$defs/{_EMBEDDED_ROOT}{reference[1:]}"
    for keyword in ("$id", "$schema"):
        if isinstance(schema.get(keyword), str):
            del changed[keyword]
    return changed
