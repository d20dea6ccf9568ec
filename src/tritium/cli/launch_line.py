"""Reads the arguments of `tritium serve` as SGLang's parser would.

A flag may be cut to an unambiguous prefix, a list's values may all follow one flag, and SGLang's other flags may be
present. `serve` has no positional arguments, so every word belongs to the flag before it.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from typer.core import TyperCommand

from tritium.engine.config.option_fields import COUNTS_WITH_UNITS, expand_units
from tritium.engine.config.translation import SGLANG_NAMES
from tritium.errors import InputError

OTHER_FLAGS = "tritium.other_flags"  # the key in `context.meta` of the flags that are not the command's own
_MAX_CANDIDATES_SHOWN = 8


class _Given(NamedTuple):
    """A flag as it was typed, and the words that follow it."""

    flag: str
    words: list[str]


class LaunchCommand(TyperCommand):
    """A command that gives typer its own flags in their plain form, and leaves all others in `context.meta`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        parameters = {flag: each for each in self.get_params(ctx) for flag in (*each.opts, *each.secondary_opts)}
        sglang_flags = [f"--{name.replace('_', '-')}" for name in SGLANG_NAMES]
        meanings = {flag: flag for flag in sglang_flags} | _main_spellings(parameters.values())

        own_arguments = []
        other_flags = ctx.meta[OTHER_FLAGS] = {}
        for given in _split_at_flags(args):
            flag = _complete(given.flag, meanings)
            if flag in parameters:
                own_arguments += _plain_arguments(flag, given.words, parameters[flag])
            else:
                other_flags[flag.removeprefix("--").replace("-", "_")] = _guess_value(given.words)
        return super().parse_args(ctx, own_arguments)


def _main_spellings(parameters: Iterable[Any]) -> dict[str, str]:
    """Return the main spelling of each flag. The negation of a switch is a flag of its own."""
    main_spellings: dict[str, str] = {}
    for parameter in parameters:
        for spellings in parameter.opts, parameter.secondary_opts:
            if spellings:
                main_spellings |= dict.fromkeys(spellings, spellings[0])
    return main_spellings


def _split_at_flags(arguments: list[str]) -> list[_Given]:
    """Return each flag with its words. A word after `=` is one of them, so it may itself begin with dashes."""
    groups: list[_Given] = []
    for argument in arguments:
        if argument.startswith("--") and argument != "--":
            flag, equals_sign, word = argument.partition("=")
            groups.append(_Given(flag.replace("_", "-"), [word] if equals_sign else []))
        elif groups:
            groups[-1].words.append(argument)
        else:
            raise InputError(f"{argument!r} follows no flag; a model is given as --model-path NAME")
    return groups


def _complete(flag: str, meanings: Mapping[str, str]) -> str:
    """Return the main spelling of the flag that this is, or is a prefix of. An unknown flag is returned as it is."""
    if flag in meanings:
        return meanings[flag]
    candidates = sorted({meaning for spelling, meaning in meanings.items() if spelling.startswith(flag)})
    if len(candidates) > 1:
        others = ", ..." if len(candidates) > _MAX_CANDIDATES_SHOWN else ""
        raise InputError(f"{flag} is ambiguous: it could be {', '.join(candidates[:_MAX_CANDIDATES_SHOWN])}{others}")
    return candidates[0] if candidates else flag


def _plain_arguments(flag: str, words: list[str], parameter: Any) -> list[str]:
    """Return one of the command's own flags as typer takes it: alone if it is a switch, else once for each value."""
    if parameter.is_flag:
        if words:
            raise InputError(f"{flag} takes no value, got {words[0]!r}")
        return [flag]
    if not parameter.multiple and len(words) != 1:
        raise InputError(f"{flag} takes one value, got {len(words)}")
    if parameter.name in COUNTS_WITH_UNITS:
        return [f"{flag}={expand_units(words[0])}"]
    return [f"{flag}={word}" for word in words]


def _guess_value(words: list[str]) -> Any:
    """Return the value of a flag whose type is not declared: True without words, else one value or a list."""
    if not words:
        return True
    parsed: list[Any] = list(words)
    with suppress(ValueError):
        parsed = [int(word) for word in words]
    return parsed[0] if len(parsed) == 1 else parsed
