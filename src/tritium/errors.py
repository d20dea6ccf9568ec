"""The errors that users see."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_MAX_LISTED_NAMES = 20


class InputError(ValueError):
    """A bad request, option or file. The message is one line and names the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(line.strip() for line in message.splitlines() if line.strip()))


class PromptTooLongError(InputError):
    """A prompt that does not fit the context. A program that meets it may shorten its conversation and try again."""

    def __init__(self, message: str, num_tokens: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.num_tokens = num_tokens  # twice the limit, for a text that was refused before it was counted to its end
        self.limit = limit


class EngineError(RuntimeError):
    """The engine has stopped and cannot serve the call."""


def drop_frames(error: BaseException) -> BaseException:
    """Remove the tracebacks of an error and of its causes, and return it.

    A traceback keeps its frames' variables alive, so whoever held the error would hold a model's weights too.
    Where the traceback helps to find a fault, its text stays as a note.
    """
    pending: list[BaseException | None] = [error]
    while pending:
        link = pending.pop()
        if link is None or link.__traceback__ is None:
            continue
        if not isinstance(link, InputError | EngineError):
            link.add_note("Raised at:\n" + "".join(traceback.format_tb(link.__traceback__)).rstrip())
        link.__traceback__ = None
        pending += [link.__cause__, link.__context__]
    return error


def unknown_name(kind: str, name: object, known: Iterable[str], *, suggest: bool = True) -> InputError:
    """Return the error for a name that is not among the known ones. It suggests the nearest, or lists a few."""
    names = sorted(known)
    nearest = get_close_matches(str(name), names, n=1) if suggest else []
    if nearest:
        hint = f"; did you mean {nearest[0]!r}?"
    elif len(names) <= _MAX_LISTED_NAMES:
        hint = f"; choose from {', '.join(names)}"
    else:
        hint = ""
    return InputError(f"unknown {kind} {name!r}{hint}")


@contextmanager
def located(place: str | None) -> Iterator[None]:
    """Put `place`, such as a prompt, a line or a file, before the message of an `InputError` from the block."""
    try:
        yield
    except InputError as error:
        if place is None:
            raise
        if isinstance(error, PromptTooLongError):
            raise PromptTooLongError(f"{place}: {error}", error.num_tokens, error.limit) from None
        raise InputError(f"{place}: {error}") from None
