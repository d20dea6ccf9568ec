"""Turns a Lark grammar without recursion into one regular expression.

A model writes a custom tool's input as a string among a function's arguments, with whatever escapes its format has.
A JSON schema can hold such a string to a pattern, but not to a grammar. Most tools' grammars are regular anyway.
"""

import json
import re

_MAX_GRAMMAR_LEN = 1 << 14
_MAX_WRITTEN = 1 << 18  # characters in all rules together; a rule that is used twice at each level doubles them
_TOKEN = re.compile(
    r"""(?P<skipped>[ \t\r]+|(?://|\#)[^\n]*|\n\s*(?=\|)|->\ *\w+)
    |\n\s*
    |"(?:[^"\\\n]|\\.)*"i?
    |/(?:[^/\\\n]|\\.)+/[a-z]*
    |\{\d*,?\ *\d*\}|~\ *\d+(?:\.\.\d+)?
    |\.\.|%?\w+(?:\.\w+)?|(?s:.)""",
    re.VERBOSE,
)
_SPECIAL_CHARACTER = re.compile(r"[\\.^$*+?()\[\]{}|/\-\x00-\x1f]")
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"(?:[0-9]+[eE][+-]?[0-9]+|{_DECIMAL}(?:[eE][+-]?[0-9]+)?)"
# The terminals that `%import common.NAME` gives.
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}


class NotRegularError(ValueError):
    """A grammar that is recursive, too large, or written in a way that this module does not know."""


def lark_to_regex(grammar: str) -> str:
    """Return a regular expression for the texts that a grammar's `start` rule allows."""
    if len(grammar) > _MAX_GRAMMAR_LEN:
        raise NotRegularError("it is too large")
    try:
        return _Translator(grammar).translate()
    except RecursionError:
        raise NotRegularError("it is nested too deeply") from None


class _Translator:
    """Writes each rule of a grammar out in the places where it is used."""

    def __init__(self, grammar: str) -> None:
        self._definitions: dict[str, list[str]] = {}  # each rule's and terminal's tokens
        self._ignored: list[list[str]] = []
        self._regexes: dict[str, str | None] = {}  # None while a name is being translated
        self._gap = ""  # what `%ignore` allows between terminals
        self._num_written = 0
        statement: list[str] = []
        for token in _TOKEN.finditer(grammar + "\n"):
            if token["skipped"]:
                continue
            if token[0] in ('"', "/"):
                raise NotRegularError("a string or a regular expression is not closed")
            if token[0].startswith("\n"):
                self._read_statement(statement)
                statement = []
            else:
                statement.append(token[0])

    def translate(self) -> str:
        """Return the regular expression of the whole grammar."""
        if self._ignored:
            choices = [self._whole(tokens, in_rule=False) for tokens in self._ignored]
            self._gap = f"(?:{'|'.join(choices)})*"
        return self._gap + self._named("start")

    def _read_statement(self, tokens: list[str]) -> None:
        match tokens:
            case []:
                pass
            case ["%ignore", *body]:
                self._ignored.append(body)
            case ["%import", "common", "(", *names, ")"]:
                self._regexes |= {name: f"(?:{_COMMON[name]})" for name in names if name in _COMMON}
            case ["%import", path] if (name := path.removeprefix("common.")) in _COMMON:
                self._regexes[name] = f"(?:{_COMMON[name]})"
            case ["?" | "!", name, ":", *body] | [name, ":", *body]:
                self._definitions[name.partition(".")[0]] = body  # a priority follows the dot
            case _:
                raise NotRegularError(f"the statement that begins with {tokens[0][:40]!a} is not supported")

    def _named(self, name: str) -> str:
        """Return the regular expression of a rule or a terminal, as one group."""
        if name not in self._regexes:
            if name not in self._definitions:
                raise NotRegularError(f"{name[:40]!a} is not defined")
            self._regexes[name] = None
            self._regexes[name] = self._whole(self._definitions[name], in_rule=not name.isupper())
        regex = self._regexes[name]
        if regex is None:
            raise NotRegularError(f"the rule {name[:40]!a} is recursive")
        return regex

    def _whole(self, tokens: list[str], in_rule: bool) -> str:
        return self._alternatives([")", *reversed(tokens)], ")", in_rule, is_outermost=True)

    def _alternatives(self, stack: list[str], closing: str, in_rule: bool, is_outermost: bool = False) -> str:
        """Take tokens off the end of `stack` up to `closing`, and return them as one group."""
        regex = ""
        while stack and stack[-1] != closing:
            piece = stack.pop() if stack[-1] == "|" else self._repeated(stack, in_rule)
            regex += piece
            self._num_written += len(piece)
            if self._num_written > _MAX_WRITTEN:
                raise NotRegularError("it is too large")
        if not stack or (is_outermost and len(stack) > 1):
            raise NotRegularError("its brackets do not pair up")
        stack.pop()
        return f"(?:{regex})"

    def _repeated(self, stack: list[str], in_rule: bool) -> str:
        """Take an atom off the stack, with the operator that may repeat it."""
        atom = self._atom(stack, in_rule)
        operator = stack[-1] if stack else ""
        if operator in ("?", "*", "+"):
            return atom + stack.pop()
        if len(operator) > 1 and operator[0] in "{~":
            bounds = stack.pop().strip("{}~").replace("..", ",").replace(" ", "")
            return f"{atom}{{{'0' if bounds.startswith(',') else ''}{bounds}}}"
        return atom

    def _atom(self, stack: list[str], in_rule: bool) -> str:
        """Take a bracket, a name, a string, a range or a regular expression off the stack, and return it as a group."""
        token = stack.pop()
        if token == "(":
            return self._alternatives(stack, ")", in_rule)
        if token == "[":
            return f"(?:{self._alternatives(stack, ']', in_rule)}?)"
        if token.isidentifier() and not token.isupper():
            return self._named(token)

        if token.isidentifier():
            terminal = self._named(token)
        elif token.startswith("/"):
            source, _, flags = token[1:].rpartition("/")
            terminal = f"(?{flags}:{source})"
        elif stack[-1:] == [".."] and len(stack) > 1:
            stack.pop()
            terminal = f"[{_literal(token)}-{_literal(stack.pop())}]"
        else:
            terminal = f"(?{'i' if token.endswith('i') else ''}:{_literal(token)})"
        return f"(?:{terminal}{self._gap})" if in_rule and self._gap else terminal


def _literal(token: str) -> str:
    """Return a regular expression for the text of a quoted string."""
    try:
        text = json.loads(token.removesuffix("i"), strict=False)
    except ValueError:
        text = None
    if not isinstance(text, str):
        raise NotRegularError(f"{token[:40]!a} is not supported")
    return _SPECIAL_CHARACTER.sub(lambda found: rf"\x{ord(found[0]):02x}", text)
