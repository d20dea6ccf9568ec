"""The file that `tritium generate` writes: one result a line, which a later run can complete."""

import fcntl
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from tritium import values
from tritium.errors import InputError, located
from tritium.files import has_content, write_whole

_RESULT_KEYS = ("text", "output_ids", "meta_info", "index")


class ExpectedResult(NamedTuple):
    """The facts about a result that are known in advance. They show whether a saved result belongs to this input."""

    request_id: str
    prompt_tokens: int
    extras: Mapping[str, Any]  # other keys of the prompt's line, such as an id, which its result repeats


def format_result(result: Mapping[str, Any], extras: Mapping[str, Any]) -> str:
    """Return a result's line of JSON, with the extra keys of its prompt."""
    line = json.dumps({**result, **_renamed(extras)}, ensure_ascii=False)
    return line.encode(errors="backslashreplace").decode()  # a lone surrogate goes back to being a JSON escape


def check_unused(path: Path) -> None:
    """Refuse an output file that has content."""
    if has_content(path):
        raise InputError(f"{path} exists and is not empty; add --resume to complete it, or --overwrite to replace it")


@contextmanager
def open_results(path: Path) -> Iterator[TextIO]:
    """Open the file for appending, and keep other runs from writing it meanwhile."""
    with path.open("a", encoding="utf-8") as file:
        try:
            if path.is_file():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing {path}") from None
        except OSError:
            pass  # some network file systems have no locks
        yield file


def resume_results(path: Path, file: TextIO, expected: Sequence[ExpectedResult]) -> set[int]:
    """Return the indices that need not run again, and leave the open file ready for more lines.

    A request that failed runs again, and so does one whose line was cut short. Nothing is changed unless every line
    is a result of this input.
    """
    data = path.read_bytes()
    *lines, last_line = data.split(b"\n")
    is_cut = _is_cut(last_line)
    if not is_cut:
        lines.append(last_line)

    finished = set()
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        with located(f"cannot resume {path}, line {number}"):
            result = _parse_result(line, expected)
        if result["meta_info"]["finish_reason"]["type"] != "abort":
            finished.add(result["index"])

    if is_cut:
        file.truncate(len(data) - len(last_line))
    elif last_line:
        print(file=file, flush=True)
    return finished


def sort_results(path: Path) -> None:
    """Put a resumed file into input order. Of two lines with one index, the later replaces the one that failed."""
    lines = [line for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    by_index = {json.loads(line)["index"]: line for line in lines}
    ordered = [by_index[index] for index in sorted(by_index)]
    if ordered != lines:
        write_whole(path, "".join(f"{line}\n" for line in ordered))


def _renamed(extras: Mapping[str, Any]) -> dict[str, Any]:
    """Return the extra keys, with `input_` before any that a result has too."""
    renamed = {}
    for name, value in extras.items():
        if name in _RESULT_KEYS:
            while name in extras:
                name = f"input_{name}"
        renamed[name] = value
    return renamed


def _is_cut(last_line: bytes) -> bool:
    """Return whether the text after the last line break is the beginning of a result, and not a whole one."""
    opening = b'{"text": "'
    if not last_line or not opening.startswith(last_line[: len(opening)]):
        return False
    try:
        json.loads(last_line)
    except (ValueError, RecursionError):
        return True
    return False


def _parse_result(line: bytes, expected: Sequence[ExpectedResult]) -> dict[str, Any]:
    """Return the result on a line, or raise if it is not one that this run would write."""
    try:
        result = json.loads(line)
        index = values.integer("index", result["index"], 0)
        meta_info = result["meta_info"]
        values.text("finish_reason", meta_info["finish_reason"]["type"])
        extras = {name: value for name, value in result.items() if name not in _RESULT_KEYS}
        saved = ExpectedResult(meta_info["id"], meta_info["prompt_tokens"], extras)
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InputError("it is not a result of `tritium generate`") from None

    if index >= len(expected):
        difference = f"it has index {index}, and this run has {len(expected)} results"
    elif saved.request_id != expected[index].request_id:
        difference = "it was run with another `n`"
    elif saved.prompt_tokens != expected[index].prompt_tokens:
        difference = f"its prompt had {saved.prompt_tokens} tokens, and now has {expected[index].prompt_tokens}"
    elif _as_json(saved.extras) != _as_json(_renamed(expected[index].extras)):
        difference = "its extra keys differ from its prompt's"
    else:
        return result
    raise InputError(f"it belongs to another input: {difference}")


def _as_json(extras: Mapping[str, Any]) -> str:
    """Return a form that can be compared, since a data frame's NaN does not equal itself."""
    return json.dumps(extras, sort_keys=True)
