"""How far predictions were from measurements that the constants were not fitted on, for each kind of kernel."""

import json
from functools import cache
from importlib.resources import files
from typing import NamedTuple


class HeldOutError(NamedTuple):
    """The relative error of the predictions for one kind of kernel."""

    median: float
    p90: float  # nine in ten are below it
    cases: int


@cache
def _errors() -> dict[str, HeldOutError]:
    record = json.loads((files("tritium.compiler.prediction") / "accuracy.json").read_text())
    return {kind: HeldOutError(entry["median"], entry["p90"], entry["cases"]) for kind, entry in record.items()}


def held_out_error(kind: str) -> HeldOutError | None:
    """Return the error for a kind of kernel, or None if no kernel of that kind was compared with measurements."""
    return _errors().get(kind)


def describe_error(kind: str) -> str:
    """Return the error for a kind of kernel in words."""
    error = held_out_error(kind)
    if error is None:
        return "unvalidated"
    return f"held-out error: median {error.median:.0%}, nine in ten under {error.p90:.0%}, on {error.cases} cases"
