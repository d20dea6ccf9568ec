"""Tuning tables: for one device and op, the measured best implementation and configuration of each shape class.

A *shape class* is a `Key`: the calls that are alike enough, in dtype, widths and number of tokens, to share a choice.
Tables of predicted bests have the same format, and lie in a folder of their own inside the device's.
"""

import json
import platform
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tritium.errors import InputError
from tritium.files import write_whole
from tritium.kernels.runtime.registry import Key

FORMAT = 1
MAX_TABLE_BYTES = 16 << 20
PREDICTED = "predicted"  # the origin of a predicted entry, and the name of the folder that holds such tables
H100_SXM = "NVIDIA H100 80GB HBM3"  # as CUDA names it


class Entry(NamedTuple):
    """The winner of tuning one shape class."""

    implementation: str
    config: dict[str, int]
    source: str  # the implementation's digest when it was timed
    time_us: float
    default: str  # the implementation that it was timed against
    default_time_us: float | None  # None if the default failed


Table = dict[Key, Entry]


def device_name(device: torch.device) -> str:
    """Return the name that timings are filed under. A CPU's includes its instruction set and number of threads."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{_processor()} {torch.backends.cpu.get_cpu_capability()} {torch.get_num_threads()}t"


@cache
def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return match[1] if match else platform.machine()


def table_path(folder: Path, device: str, op: str) -> Path:
    """Return where a tuning folder keeps the table of one device and op."""
    device_folder = re.sub(r"[^A-Za-z0-9.]+", "-", device).strip("-").lower()
    return folder / device_folder / f"{op}.json"


def predicted_table_path(folder: Path, device: str, op: str) -> Path:
    """Return where a tuning folder keeps the predicted bests of one device and op."""
    measured_path = table_path(folder, device, op)
    return measured_path.parent / PREDICTED / measured_path.name


def shipped_folder() -> Path:
    """Return the tuning folder that is installed with the package."""
    return Path(str(files("tritium") / "kernels" / "tables"))


def read_table(path: Path) -> Table:
    """Return the table in a file, or an empty one if there is no such file. Refuse a corrupt or newer one."""
    try:
        with path.open("rb") as file:
            document = json.loads(file.read(MAX_TABLE_BYTES))
        if document["format"] != FORMAT:
            raise InputError(
                f"tuning table {path} has format {document['format']!r}; this tritium reads format {FORMAT}"
            )
        return {Key.parse(key): _checked(key, Entry(**entry)) for key, entry in document["entries"].items()}
    except FileNotFoundError:
        return {}
    except InputError:
        raise
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InputError(f"tuning table {path} is corrupt ({error!r:.200}); delete it and tune again") from None


def _checked(key: str, entry: Entry) -> Entry:
    """Return the entry, or raise if a field has the wrong type."""
    names_fit = all(isinstance(name, str) for name in (entry.implementation, entry.source, entry.default))
    times_fit = entry.time_us > 0 and (entry.default_time_us is None or entry.default_time_us > 0)
    config_fits = all(isinstance(value, int) for value in entry.config.values())
    if not (names_fit and times_fit and config_fits):
        raise ValueError(f"the entry for {key} has a value of the wrong kind")
    return entry


def write_table(path: Path, table: Table, about: Mapping[str, Any]) -> None:
    """Write a table under the header fields in `about`: sorted, one entry a line, so that a diff shows what changed."""
    header = {"format": FORMAT, **about}
    head = [f" {json.dumps(name)}: {json.dumps(value)}," for name, value in header.items()]
    rows = ",\n".join(f"  {json.dumps(str(key))}: {json.dumps(table[key]._asdict())}" for key in sorted(table))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, "\n".join(["{", *head, ' "entries": {', rows, " }", "}", ""]))


def write_entry(path: Path, key: Key, entry: Entry, about: Mapping[str, Any]) -> bool:
    """Put one entry in a table, unless it is there already. Return whether the table changed."""
    table = read_table(path)
    is_new = table.get(key) != entry
    if is_new:
        write_table(path, table | {key: entry}, about)
    return is_new


def tables_for(op: str, device: str, user_folder: Path | None) -> dict[str, Table]:
    """Return an op's tables by origin, in order of precedence: "user", "shipped", then "predicted"."""
    folders = {"user": user_folder, "shipped": shipped_folder()}
    tables = {}
    predicted: Table = {}
    for origin, folder in folders.items():
        if folder:
            tables[origin] = read_table(table_path(folder, device, op))
            predicted = read_table(predicted_table_path(folder, device, op)) | predicted
    return tables | {PREDICTED: predicted}
