"""Files of prompts: plain text with a prompt a line, or JSON Lines."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from tritium import values
from tritium.errors import InputError, located, unknown_name

MAX_FILE_BYTES = 1 << 30
MAX_ARRIVAL_SECONDS = 86400
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SOURCES = ("prompt", "messages", "input_ids")
_FIELDS = (*_SOURCES, "max_new_tokens", "arrival_s")


class Line(NamedTuple):
    place: str  # the file and line number, for errors
    source: dict[str, Any]  # exactly one of prompt, messages and input_ids
    max_new_tokens: int | None = None
    arrival_s: float = 0.0


def read_prompts(path: Path) -> list[Line]:
    """Blank lines are skipped. The file is JSON Lines if its name or its first line says so."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
    lines, is_json = [], None
    for number, raw in enumerate(data.splitlines(), 1):
        place = f"{path}, line {number}"
        with located(place):
            if not (text := _decode(raw)).strip():
                continue
            if is_json is None:
                is_json = path.suffix.lower() in _JSON_SUFFIXES or bool(re.match(r'\s*\{\s*"', text))
            lines.append(_json_line(place, text) if is_json else Line(place, {"prompt": text}))
    if not lines:
        raise InputError(f"{path} has no prompts")
    return lines


def _decode(raw: bytes) -> str:
    try:
        text = raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"byte {error.start + 1} is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise InputError("it has a NUL byte, as UTF-16 does; save the file as UTF-8")
    return text


def _json_line(place: str, text: str) -> Line:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
        raise InputError(f"not JSON ({cause}); each line must hold one whole object") from None
    if not isinstance(record, dict):
        raise InputError("each line must hold one JSON object")
    for name in record:
        if name not in _FIELDS:
            raise unknown_name("field", name, _FIELDS)
    record = {name: value for name, value in record.items() if value is not None}
    if len(source := {name: record[name] for name in _SOURCES if name in record}) != 1:
        raise InputError("it must have exactly one of prompt, messages and input_ids")
    if (most := record.get("max_new_tokens")) is not None:
        # Data frames write a column of integers that has gaps as floats.
        most = values.integer("max_new_tokens", int(most) if isinstance(most, float) and most.is_integer() else most, 0)
    return Line(place, source, most, values.number("arrival_s", record.get("arrival_s", 0), 0, MAX_ARRIVAL_SECONDS))
