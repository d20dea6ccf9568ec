"""Reads and writes `trials.jsonl`. Every build, trial and final is appended as it ends, so that a run can resume."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from tritium.errors import InputError

FORMAT = 1
# The fields without which a record of each kind is ignored.
_REQUIRED_FIELDS = {
    "build": {"candidate", "verdict"},
    "trial": {"candidate", "verdict", "time_us"},
    "final": {"considered", "winner", "default", "time_us", "default_time_us"},
    # The next two are in `predictions.jsonl`.
    "prediction": {"candidate", "verdict"},
    "gate": {"candidate", "verdict"},
}

Record = dict[str, Any]  # one line of the file


class Journal:
    """An append-only log that several runs may share. The caller holds the folder's lock while it reads or appends.

    Records are looked up by `kind`, `setting` (the hardware and library versions that they hold for) and `case`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.bytes_read = 0
        self.records: dict[tuple[str, str, str], list[Record]] = defaultdict(list)

    def find(self, kind: str, setting: str, case: str) -> list[Record]:
        """Return the matching records, oldest first."""
        self.read()
        return self.records[kind, setting, case]

    def append(self, kind: str, setting: str, case: str, **fields: Any) -> Record:
        """Write a record to the file, and return it."""
        record = {"format": FORMAT, "kind": kind, "setting": setting, "case": case, **fields}
        line = json.dumps(record).encode() + b"\n"
        self.read()
        with self.path.open("ab") as file:
            if file.tell() > self.bytes_read:  # a run was killed in the middle of a line
                line = b"\n" + line
            file.write(line)
        return record

    def read(self) -> None:
        """Load the complete lines that any run has appended since the last call."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self.bytes_read)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self.bytes_read += len(line)
                self._load(line)

    def _load(self, line: bytes) -> None:
        """Index one line. A damaged line is skipped, which only costs a repeat of its trial."""
        try:
            record = json.loads(line)
            is_too_new = record["format"] > FORMAT
            if not is_too_new and record.keys() >= _REQUIRED_FIELDS[record["kind"]]:
                self.records[record["kind"], record["setting"], record["case"]].append(record)
        except (ValueError, KeyError, TypeError, RecursionError):
            return
        if is_too_new:
            raise InputError(f"{self.path} has format {record['format']}; this tritium reads format {FORMAT}")
