"""Collects the rules of a Lark grammar for llguidance."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tritium.engine.frontend.json_schemas import json_rule
from tritium.server.chat.formats.description import INDEX, PLACEHOLDER, WORD
from tritium.server.chat.formats.tokens import any_of

ANY_TEXT = "/(?s:.*)/"  # which has no control tokens
_PLACEHOLDERS = {INDEX: "/[0-9]{1,4}/", WORD: "/[A-Za-z0-9]{9}/"}


def regex_terminal(pattern: str) -> str:
    """Return a regular expression between Lark's slashes."""
    escaped = re.sub(r"(\\.)|(/)|\n", lambda found: found[1] or (r"\/" if found[2] else r"\n"), pattern)
    return f"/{escaped}/"


def text_terminal(text: str) -> str:
    """Return the terminal of a text in which nothing is a control token."""
    return json.dumps(text, ensure_ascii=False)


class Lark:
    """A grammar that is being written. Its methods return expressions, and add the rules that those need.

    `token_ids` has the control tokens of the format's texts, which llguidance matches only by their ids.
    """

    def __init__(self, token_ids: Mapping[str, int]) -> None:
        self.token_ids = token_ids
        self._token_pattern = any_of(token_ids)
        self._rules: list[str] = []
        self._names: dict[str, str] = {}  # by the definition, so that each is written once

    def source(self, start: str) -> str:
        """Return the whole grammar."""
        return "\n".join([f"start: {start}", *self._rules])

    def new_name(self) -> str:
        """Return the name of a rule that `define` will give later, so that the rule can refer to itself."""
        name = f"rule_{len(self._names)}"
        self._names[name] = name
        return name

    def define(self, name: str, expression: str) -> None:
        """Give the rule of a `new_name`."""
        self._rules.append(f"{name}: {expression}")

    def rule(self, expression: str, is_lazy: bool = False) -> str:
        """Return the name of a rule. A lazy one is a terminal that ends as early as it can."""
        definition = f"{'[lazy]' if is_lazy else ''}: {expression or text_terminal('')}"
        if definition not in self._names:
            self._names[definition] = f"rule_{len(self._names)}"
            self._rules.append(self._names[definition] + definition)
        return self._names[definition]

    def terminal(self, expression: str) -> str:
        """Return the name of a terminal, which the lexer matches as a whole."""
        if expression not in self._names:
            self._names[expression] = f"TERMINAL_{len(self._names)}"
            self._rules.append(f"{self._names[expression]}: {expression}")
        return self._names[expression]

    def json(self, schema: dict[str, Any]) -> str:
        """Return the name of a rule for JSON that follows a schema."""
        definition = json.dumps(schema)
        if definition not in self._names:
            self._names[definition] = f"json_{len(self._names)}"
            self._rules.append(json_rule(self._names[definition], schema))
        return self._names[definition]

    def literal(self, text: str, **values: str) -> str:
        """Return the expression of a format's text. `values` fill its placeholders, and are never control tokens."""
        expressions = []
        for index, piece in enumerate(self._token_pattern.split(text)):
            if index % 2:
                expressions.append(f"<[{self.token_ids[piece]}]>")
                continue
            plain = ""
            for part in PLACEHOLDER.split(piece):
                if part in _PLACEHOLDERS:
                    expressions += [text_terminal(plain), _PLACEHOLDERS[part]]
                    plain = ""
                else:
                    plain += values[part[1:-1]] if PLACEHOLDER.fullmatch(part) else part
            expressions.append(text_terminal(plain))
        return " ".join(expression for expression in expressions if expression != '""')

    def text_until(self, closing: str, text: str = ANY_TEXT) -> str:
        """Return the expression of a `text`, which is a terminal, and of the format's text that closes it."""
        plain = self._token_pattern.split(closing)[0]
        if plain == closing:
            return self.rule(f"{text} {text_terminal(plain)}", is_lazy=True)
        # The lexer is greedy, so the text would otherwise swallow the characters before the token.
        terminal = self.terminal(f"{text} {text_terminal(plain)}" if plain else text)
        return f"{terminal} {self.literal(closing.removeprefix(plain))}"
