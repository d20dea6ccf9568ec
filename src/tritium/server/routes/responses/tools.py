"""The kinds of tools in the Responses API, and the plain functions as which a model sees them all."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, model_validator

from tritium.errors import InputError
from tritium.server.chat.request import MAX_TOOLS, Function, log_hosted_tools, warn_once
from tritium.server.routes.responses.lark_regex import NotRegularError, lark_to_regex

SEARCH_NAME = "tool_search"
INPUT_ARGUMENT = "input"  # the one argument of the function that stands for a custom tool
_DEFAULT_NAMESPACE = "functions"  # OpenAI's name for the place of tools that have no namespace
_NAMED_TYPES = ("function", "custom", "namespace")
_INPUT_OPENING = re.compile(rf'\s*\{{\s*"{INPUT_ARGUMENT}"\s*:\s*"')
_MAX_OPENING_LEN = 64
# Whole characters of a JSON string. The first half of a surrogate pair waits for the second.
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\["\\/bfnrt]|\\ud[89ab]\w\w\\u\w{4}|\\u(?!d[89ab])[\da-f]{4})*+', re.I)


class InputFormat(BaseModel):
    """The form of a custom tool's input: any text, or a text that follows a grammar."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class ToolEntry(BaseModel):
    """An entry of `tools`, or of a namespace's."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None  # of a custom tool
    tools: list["ToolEntry"] = Field([], max_length=MAX_TOOLS, fail_fast=True)  # of a namespace
    execution: str | None = None  # who runs a tool search

    @model_validator(mode="after")
    def _check_name(self) -> "ToolEntry":
        """OpenAI's own tools have no names, which tells them from a misspelt type."""
        if self.type in _NAMED_TYPES and not self.name:
            raise ValueError(f"a tool of type {self.type} needs a name beside its type")
        if self.type not in _NAMED_TYPES and self.name:
            raise ValueError(f"a tool with a name must be of type {' or '.join(_NAMED_TYPES)}")
        return self

    @property
    def is_hosted(self) -> bool:
        """Whether only OpenAI can run or describe the tool."""
        is_client_search = self.type == "tool_search" and self.execution == "client"
        return self.type not in _NAMED_TYPES and not is_client_search


class CallTarget(NamedTuple):
    """A tool as its client knows it."""

    type: str  # function, custom or tool_search
    name: str
    namespace: str | None = None


def function_name(name: str, namespace: str | None) -> str:
    """Return the name under which the model knows a tool. Some formats give dots a meaning, so none is used."""
    if not namespace or namespace == _DEFAULT_NAMESPACE:
        return name
    return f"{namespace.removesuffix('__')}__{name}"


class Toolset:
    """A request's tools as functions, with the way back from a function's name to the client's tool."""

    def __init__(self, entries: Iterable[ToolEntry]) -> None:
        self.functions: dict[str, Function] = {}
        self.hosted_types: set[str] = set()
        self._targets: dict[str, CallTarget] = {}
        for entry in entries:
            if entry.type != "namespace":
                self._add(entry)
            for index, member in enumerate(entry.tools):
                # Chat templates have no place for a namespace's description, so its first tool carries it.
                preface = f"About the {entry.name} tools: {entry.description}" if entry.description else None
                self._add(member, entry.name, None if index else preface)
        log_hosted_tools(self.hosted_types)

    def target(self, name: str) -> CallTarget:
        """Return the tool that a function stands for. A name that the model made up goes to the client as it is."""
        return self._targets.get(name) or CallTarget("function", name)

    def names_of(self, name: str, namespace: str | None) -> list[str]:
        """Return the functions that `tool_choice` means by a name. That may be a namespace's, or lack its namespace."""
        if function_name(name, namespace) in self.functions:
            return [function_name(name, namespace)]
        if namespace:
            return []
        return [known for known, target in self._targets.items() if name in (target.name, target.namespace)]

    def _add(self, entry: ToolEntry, namespace: str | None = None, preface: str | None = None) -> None:
        if entry.type == "namespace":
            raise InputError("a namespace cannot hold another namespace")
        if entry.is_hosted:
            self.hosted_types.add(entry.type)
            return
        target = CallTarget(entry.type, entry.name or SEARCH_NAME, namespace)
        name = function_name(target.name, namespace)
        if self._targets.setdefault(name, target) != target:
            raise InputError(f"two different tools would have the name {name[:128]!r}")
        if len(self._targets) > MAX_TOOLS:
            raise InputError(f"the request has more than {MAX_TOOLS} tools")

        description = "\n\n".join(filter(None, [preface, entry.description]))
        if entry.type == "custom":
            function = _custom_function(name, description, entry.format or InputFormat())
        else:
            function = Function(name=name, description=description, parameters=entry.parameters, strict=entry.strict)
        self.functions[name] = function


class _CustomFunction(Function):
    """The function that stands for a custom tool. Its one argument is the tool's whole input."""

    regex: str | None = Field(exclude=True)  # what the input must match; the model is shown the client's own grammar

    def arguments_schema(self) -> dict[str, Any]:
        """Return the JSON schema of a call's arguments."""
        pattern = {} if self.regex is None else {"pattern": f"^(?:{self.regex})$"}
        return _input_schema(**pattern) | {"additionalProperties": False}


def _input_schema(**keywords: str) -> dict[str, Any]:
    properties = {INPUT_ARGUMENT: {"type": "string", **keywords}}
    return {"type": "object", "properties": properties, "required": [INPUT_ARGUMENT]}


def _custom_function(name: str, description: str, input_format: InputFormat) -> Function:
    """Return the function for a custom tool. It is strict if the tool has a grammar that can be enforced."""
    explanation = "The tool's whole input, as plain text."
    definition = input_format.definition
    regex = None
    if input_format.type == "grammar" and input_format.syntax == "regex":
        explanation += f" It must match this regular expression:\n{definition}"
        regex = definition
    elif input_format.type == "grammar":
        explanation += f" It must follow this Lark grammar:\n{definition}"
        try:
            regex = lark_to_regex(definition)
        except NotRegularError as error:
            warn_once(f"the grammar of the tool {name[:128]!a} is shown to the model, but not enforced: {error}")
    parameters = _input_schema(description=explanation)
    is_strict = regex is not None
    return _CustomFunction(name=name, description=description, parameters=parameters, strict=is_strict, regex=regex)


class CustomInputReader:
    """Reads a custom tool's input out of its function's JSON arguments, while they are being written."""

    def __init__(self) -> None:
        self._unread = ""
        self._state: Literal["before", "inside", "after"] = "before"
        self._pieces: list[str] = []

    @property
    def has_streamed(self) -> bool:
        """Whether `feed` has found the input, and has given all of it so far."""
        return bool(self._pieces)

    def feed(self, arguments: str) -> str:
        """Take more of the arguments, and return what they add to the input."""
        if self._state == "after":
            return ""
        self._unread += arguments
        if self._state == "before":
            opening = _INPUT_OPENING.match(self._unread)
            if not opening:
                self._state = "after" if len(self._unread) > _MAX_OPENING_LEN else "before"
                return ""
            self._unread = self._unread[opening.end() :]
            self._state = "inside"

        characters = _WHOLE_CHARACTERS.match(self._unread)
        assert characters  # the pattern also matches no text
        self._unread = self._unread[characters.end() :]
        if self._unread.startswith('"'):
            self._state = "after"
        try:
            self._pieces.append(_decoded(characters[0]))
        except ValueError:
            self._state = "after"
            return ""
        return self._pieces[-1]

    def whole_input(self, arguments: str) -> str:
        """Return the input, given all the arguments. A model that named its one argument otherwise is understood."""
        if self.has_streamed:
            return "".join(self._pieces)
        with suppress(ValueError, TypeError, AttributeError, RecursionError):
            named = json.loads(arguments)
            value = next(iter(named.values())) if len(named) == 1 else named.get(INPUT_ARGUMENT)
            if isinstance(value, str):
                return _without_lone_surrogates(value)
        return arguments


def _decoded(characters: str) -> str:
    """Return the text that the inside of a JSON string spells."""
    return _without_lone_surrogates(json.loads(f'"{characters}"', strict=False))


def _without_lone_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()
