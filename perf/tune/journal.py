"""`trials.jsonl`: every build, trial and final, appended as it ends, so that a run can resume."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from tritium.errors import InputError

FORMAT = 1
_FIELDS = {
    "build": {"candidate", "verdict"},
    "trial": {"candidate", "verdict", "time_us"},
    "final": {"considered", "winner", "default", "time_us", "default_time_us"},
}


class Journal:
    """Its user holds the folder's lock while it reads and appends."""

    def __init__(self, path: Path) -> None:
        self.path, self.offset = path, 0
        self.records: dict[tuple[str, str, str], list[dict[str, Any]]] = defaultdict(list)

    def find(self, kind: str, setting: str, case: str) -> list[dict[str, Any]]:
        """`setting` is what the records hold for: the hardware and the libraries' versions."""
        self.read()
        return self.records[kind, setting, case]

    def append(self, kind: str, setting: str, case: str, **facts: Any) -> dict[str, Any]:
        record = {"format": FORMAT, "kind": kind, "setting": setting, "case": case, **facts}
        self.read()
        with self.path.open("ab") as file:
            torn = file.tell() > self.offset  # a run was killed in the middle of a line
            file.write(b"\n" * torn + json.dumps(record).encode() + b"\n")
        return record

    def read(self) -> None:
        """Take in what was appended since the last time, by any run. A damaged line only costs its trial."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self.offset += len(line)
                try:
                    record = json.loads(line)
                    newer = record["format"] > FORMAT
                    if not newer and record.keys() >= _FIELDS[record["kind"]]:
                        self.records[record["kind"], record["setting"], record["case"]].append(record)
                except (ValueError, KeyError, TypeError, RecursionError):
                    continue
                if newer:
                    raise InputError(f"{self.path} has format {record['format']}; this tritium reads format {FORMAT}")
