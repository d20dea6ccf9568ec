"""The errors that users see."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """A bad request, option or file. The message is one line and names the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(line.strip() for line in message.splitlines() if line.strip()))


class EngineError(RuntimeError):
    """The engine has stopped and cannot serve the call."""


def unknown_name(kind: str, name: object, known: Iterable[str], *, suggest: bool = True) -> InputError:
    """The error for a name that is not among the known ones, with the nearest or a short list of them."""
    names = sorted(known)
    if suggest and (nearest := get_close_matches(str(name), names, n=1)):
        hint = f"; did you mean {nearest[0]!r}?"
    else:
        hint = f"; choose from {', '.join(names)}" if len(names) <= 20 else ""
    return InputError(f"unknown {kind} {name!r}{hint}")


@contextmanager
def located(place: str | None) -> Iterator[None]:
    """Say which prompt, line or file an error is about."""
    try:
        yield
    except InputError as error:
        if place is None:
            raise
        raise InputError(f"{place}: {error}") from None
