"""Writes users' files without losing what was there."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from tritium.errors import InputError

PRIVATE_FILE_MODE = 0o600
PRIVATE_FOLDER_MODE = 0o700
_OPENING_BYTES = 4096  # how much of a file's start is read to recognise its kind


def check_writable(path: Path) -> None:
    """Refuse a path that cannot be written, before the work that would write it. The path is left as it is."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: permission denied")


def has_content(path: Path) -> bool:
    """Return whether writing the path would destroy anything. Writing a device, a pipe or an empty file does not."""
    return path.is_file() and path.stat().st_size > 0


def opens_with(path: Path, pattern: bytes) -> bool:
    """Return whether the path is a file whose beginning matches a regular expression."""
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return re.match(pattern, file.read(_OPENING_BYTES), re.DOTALL) is not None


def check_replaceable(path: Path, kind: str, opening: bytes) -> None:
    """Refuse a file with content, unless its start matches the regular expression `opening`.

    Such a file is an earlier output of the same command. `kind` names that output in the error.
    """
    check_writable(path)
    if has_content(path) and not opens_with(path, opening):
        raise InputError(f"that would overwrite {path}, which is not {kind}; remove it or choose another name")


def check_not_an_input(output: Path, inputs: Iterable[str | Path]) -> None:
    """Refuse an output that is, under any name, one of the files that the command reads."""
    for source in inputs:
        if output.is_file() and os.path.exists(source) and output.samefile(source):
            raise InputError(f"writing {output} would overwrite {source}, which this command reads")


def make_private_folder(path: Path) -> None:
    """Create the folder and its missing parents for their owner alone. One that exists keeps its permissions."""
    if not path.parent.exists():
        make_private_folder(path.parent)
    path.mkdir(PRIVATE_FOLDER_MODE, exist_ok=True)


def make_folder(path: Path) -> None:
    """Create the folder and its missing parents."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def write_whole(path: Path, text: str) -> None:
    """Replace a file atomically, so that no reader sees a part of it. Devices and pipes are simply written."""
    if path.exists() and not path.is_file():
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        if path.exists():  # a private file stays private, even while it is being written
            temporary.touch(PRIVATE_FILE_MODE)
        temporary.write_text(text, encoding="utf-8")
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
