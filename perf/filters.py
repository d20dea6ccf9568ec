"""The `--filter` flag: one or more globs, of which a name must match any."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from tritium.errors import InputError

Globs = str | Sequence[str]
EVERYTHING = "*"


def as_list(globs: Globs) -> list[str]:
    """Return the globs as a list. Giving none selects everything."""
    return [globs] if isinstance(globs, str) else list(globs or [EVERYTHING])


def is_selected(name: str, globs: Globs) -> bool:
    """Return whether the name matches any of the globs."""
    return any(fnmatchcase(name, glob) for glob in as_list(globs))


def may_match(glob: str, prefix: str) -> bool:
    """Return whether the glob could match a name that starts with the prefix, judging by how the glob begins."""
    if leading_class := re.match(r"\[.+?\]", glob):
        return fnmatchcase(prefix[0], leading_class[0])
    literal_start = re.split(r"[*?\[]", glob)[0]
    return literal_start.startswith(prefix) or prefix.startswith(literal_start)


def check_each_matches(globs: Globs, names: Iterable[str], what: str) -> None:
    """Refuse a glob that matches none of the names, so that a typing mistake cannot hide behind another glob."""
    names = list(names)
    for glob in as_list(globs):
        if not any(fnmatchcase(name, glob) for name in names):
            raise InputError(f"--filter {glob!r} matches no {what}")


def recorded(globs: Globs) -> str | list[str]:
    """Return the globs as a result file stores them: a single one as text, and several as a list."""
    listed = as_list(globs)
    return listed[0] if len(listed) == 1 else listed
