"""Files of prompts: plain text with a prompt a line, JSON Lines, a JSON array, or a table with a `prompt` column."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from tritium import values
from tritium.batch.params import SamplingParams
from tritium.engine.frontend.arguments import Arguments
from tritium.errors import InputError, located, unknown_name

MAX_FILE_BYTES = 1 << 30
MAX_ARRIVAL_SECONDS = 86400
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",;\t|"
_SOURCES = ("prompt", "messages", "input_ids")
_NUMBERS = ("max_new_tokens", "arrival_s")
_FIELDS = (*_SOURCES, *_NUMBERS)
# These would change a request's answer. Carrying one along as a label would silently ignore it.
_SETTINGS = {
    *(field.name for field in fields(SamplingParams)),
    *(field.name for field in fields(Arguments) if field.name != "rid"),
    *("max_tokens", "max_completion_tokens", "min_tokens", "seed", "system", "tools", "response_format"),
}


class Line(NamedTuple):
    """One request of a file."""

    place: str  # the file and line number, for errors
    source: dict[str, Any]  # exactly one of prompt, messages and input_ids
    max_new_tokens: int | None = None
    arrival_s: float = 0.0
    extras: Mapping[str, Any] = MappingProxyType({})  # the user's own keys, such as an id


def read_prompts(path: Path) -> list[Line]:
    """Read the file in the format that its name or its first characters show. Blank lines are skipped."""
    text = _read_text(path)
    suffix = path.suffix.lower()
    if not text.strip():
        lines = []
    elif suffix in _TABLE_SUFFIXES:
        lines = _read_table(path, text)
    elif _is_json_document(suffix, text):
        lines = _read_json_document(path, text)
    elif suffix in _JSON_SUFFIXES or re.match(r'\s*\{\s*"', text):
        lines = [_parse_json_line(place, line) for place, line in _numbered_lines(path, text)]
    else:
        lines = [Line(place, {"prompt": line}) for place, line in _numbered_lines(path, text)]
    if not lines:
        raise InputError(f"{path} has no prompts")
    return lines


def _read_text(path: Path) -> str:
    """Return the file's text, with every line ending as a line feed."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")

    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        lines_so_far = error.object[: error.start + 1].splitlines()
        place = f"{path}, line {len(lines_so_far)}"
        raise InputError(f"{place}: byte {len(lines_so_far[-1])} is not UTF-8; save the file as UTF-8") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        number = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {number}: it has a NUL byte, as UTF-16 does; save the file as UTF-8")
    return text.replace("\n\ufeff", "\n")  # files that were joined keep their byte-order marks


def _numbered_lines(path: Path, text: str) -> Iterator[tuple[str, str]]:
    """Yield the place and the text of each line that is not blank."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"{path}, line {number}", line


def _is_json_document(suffix: str, text: str) -> bool:
    """Return whether the text is one JSON value: an array, or an object that is indented over several lines."""
    if suffix in _JSON_SUFFIXES:
        return bool(re.match(r"\s*(\[|\{ *\n)", text))
    return bool(re.match(r'\s*\[\s*\{\s*"', text))


def _read_json_document(path: Path, text: str) -> list[Line]:
    """Read a file that is one JSON document, and not one a line."""
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}: not JSON ({error.msg} at column {error.colno}); "
            "the file must hold one array, or one whole object on each line"
        ) from None
    except (ValueError, RecursionError):
        raise InputError(f"{path}: not JSON (too large)") from None

    items = document if isinstance(document, list) else [document]
    lines = []
    for number, item in enumerate(items, 1):
        place = f"{path}, item {number}"
        record = {"prompt": item} if isinstance(item, str) else item
        if not isinstance(record, dict):
            raise InputError(f"{place}: each item must be a JSON object or a string")
        lines.append(_parse_record(place, record))
    return lines


def _parse_json_line(place: str, text: str) -> Line:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
        raise InputError(f"{place}: not JSON ({cause}); each line must hold one whole object") from None
    if not isinstance(record, dict):
        raise InputError(f"{place}: each line must hold one JSON object")
    return _parse_record(place, record)


def _read_table(path: Path, text: str) -> list[Line]:
    """Read delimited text, such as CSV, whose first row names the columns."""
    csv.field_size_limit(MAX_FILE_BYTES)  # the default is shorter than a long prompt
    delimiter = _find_delimiter(path, text)
    # A space after each delimiter is layout if the header has it too. Otherwise it belongs to the prompt.
    is_spaced = f"{delimiter} " in text.strip().partition("\n")[0]
    rows = _table_rows(path, text, delimiter, skipinitialspace=is_spaced, strict=True)
    header_place, header = next(rows)
    names = [_column_name(cell, number) for number, cell in enumerate(header, 1)]
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise InputError(f"{header_place}: two columns are named {repeated!r}")

    lines = []
    for place, cells in rows:
        if cells == header:
            raise InputError(f"{place}: it repeats the header; remove it")
        if len(cells) != len(names):
            raise InputError(
                f"{place}: it has {len(cells)} cells and the header has {len(names)}; "
                f"a prompt with {delimiter!r} or a line break in it needs double quotes around it"
            )
        record: dict[str, Any] = dict(zip(names, cells, strict=True))
        for name, title in zip(names, header, strict=True):
            if not title.strip() and not record[name].strip():  # a spreadsheet's unused column
                del record[name]
        if not record["prompt"].strip():
            raise InputError(f"{place}: the prompt is empty")
        for name in record.keys() & _NUMBERS:
            record[name] = _parse_number(place, name, record[name])
        lines.append(_parse_record(place, record))
    return lines


def _find_delimiter(path: Path, text: str) -> str:
    """Return the delimiter under which the first row has a `prompt` column."""
    # A header with one column fits every delimiter, so the one that the file's name implies goes first.
    implied = "\t" if path.suffix.lower() == ".tsv" else ","
    for delimiter in implied + _DELIMITERS:
        _, header = next(_table_rows(path, text, delimiter), ("", []))
        if any(cell.strip().lower() == "prompt" for cell in header):
            return delimiter
    first_line = text.strip().partition("\n")[0]
    raise InputError(
        f"{path} has no `prompt` column: its first row must name the columns, and is {first_line[:120]!r}; "
        "for one prompt a line, name the file .txt"
    )


def _table_rows(path: Path, text: str, delimiter: str, **dialect: Any) -> Iterator[tuple[str, list[str]]]:
    """Yield the place and the cells of each row that is not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, **dialect)
    place = f"{path}, line 1"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield place, cells
            place = f"{path}, line {reader.line_num + 1}"
    except csv.Error as error:
        raise InputError(f"{place}: its double quotes do not pair up ({error})") from None


def _column_name(cell: str, number: int) -> str:
    name = cell.strip()
    if name.lower() in _FIELDS:
        return name.lower()
    return name or f"column_{number}"


def _parse_number(place: str, name: str, cell: str) -> float | None:
    if not cell.strip():
        return None
    try:
        return float(cell)
    except ValueError:
        raise InputError(f"{place}: {name} must be a plain number, got {cell[:80]!r}") from None


def _parse_record(place: str, record: dict[str, Any]) -> Line:
    """Check one request's fields. A field that is null counts as absent."""
    fields = {name: value for name, value in record.items() if value is not None}
    source = {name: fields[name] for name in _SOURCES if name in fields}
    extras = {name: value for name, value in record.items() if name not in _FIELDS}
    with located(place):
        if len(source) != 1:
            raise _source_error(source, extras)
        for name, value in extras.items():
            if value not in (None, ""):
                _check_extra(name)

        max_new_tokens = fields.get("max_new_tokens")
        if isinstance(max_new_tokens, float) and max_new_tokens.is_integer():
            max_new_tokens = int(max_new_tokens)  # data frames write a column of integers that has gaps as floats
        if max_new_tokens is not None:
            max_new_tokens = values.integer("max_new_tokens", max_new_tokens, 0)
        arrival_s = values.number("arrival_s", fields.get("arrival_s", 0), 0, MAX_ARRIVAL_SECONDS)
    return Line(place, source, max_new_tokens, arrival_s, extras)


def _source_error(source: dict[str, Any], extras: dict[str, Any]) -> InputError:
    """Return the error for a record with no prompt or with several, which points out a misspelt key."""
    if not source:
        for name in extras:
            if get_close_matches(name[:64], _SOURCES, cutoff=0.8):
                return unknown_name("field", name, _SOURCES)
    found = ", ".join(source or extras)[:200] or "no keys"
    return InputError(f"it must have exactly one of prompt, messages and input_ids; it has {found}")


def _check_extra(name: str) -> None:
    """Refuse a key that was probably meant to change the request."""
    if name.lower() in _SETTINGS:
        raise InputError(
            f"{name} cannot be set for one prompt; set it for the whole run, or rename it if it is only a label"
        )
    if get_close_matches(name[:64].lower(), _NUMBERS, cutoff=0.85):
        raise unknown_name("field", name, _NUMBERS)
