"""Lists the checks of `tritium check` in order: the defaults, the whole engine, then the candidates.

A default is an implementation that an engine runs with default options. Every other one is a candidate.
"""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import torch

from tritium.errors import InputError
from tritium.kernels.catalog import ops
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Op
from tritium.kernels.runtime.target import Target
from tritium.perf.check.ops import Check, build_checks, value_checks

ENGINE = "engine"  # stands for the whole tiny model where an op's name is expected
DTYPE_NAMES = ("float32", "float16", "bfloat16")

# Checks run on a device, or build for a target.
Place = torch.device | Target


class Outcome(NamedTuple):
    """A check's result, as one line of the report shows it."""

    verdict: Literal["ok", "FAIL", "skip"]
    name: str
    note: str


class PlannedCheck(NamedTuple):
    """A check by name, so that another process can find and run it."""

    op: str
    place: Place
    name: str
    why_skipped: str | None  # None if it can run here

    @property
    def dtype(self) -> str | None:
        """The dtype that the check's name has, if any."""
        return next((word for word in self.name.split() if word in DTYPE_NAMES), None)

    def run(self) -> Outcome:
        """Run the check in this process. An exception becomes a failed outcome."""
        try:
            check = {check.name: check for check in _checks(self.op, self.place)}[self.name]
            if not check.run:
                return Outcome("skip", self.name, check.why_skipped)
            return Outcome("ok", self.name, check.run() or "")
        except Exception as error:
            return Outcome("FAIL", self.name, " ".join(str(error).split()) or repr(error))


def plan_checks(op_names: Sequence[str], places: Sequence[Place]) -> dict[str, list[PlannedCheck]]:
    """Return the checks of the named ops in two phases, "defaults" and then "candidates"."""
    phases: dict[str, list[PlannedCheck]] = {"defaults": [], "candidates": []}
    for place in places:
        kernels = _default_kernels(place)
        for op_name in op_names:
            for check in _checks(op_name, place):
                is_default = op_name == ENGINE or check.name.split()[1] in default_names(ops[op_name], kernels)
                planned = PlannedCheck(op_name, place, check.name, None if check.run else check.why_skipped)
                phases["defaults" if is_default else "candidates"].append(planned)
    for checks in phases.values():
        checks.sort(key=_can_wait)
    return phases


def default_names(op: Op, kernels: Kernels) -> set[str]:
    """Return the names of the op's implementations that an engine with default options may run."""
    try:
        names = set(kernels.bind(op).reachable)
    except InputError:  # the op's default cannot run here, which its check will say
        return set()
    for implementation in op.implementations.values():
        is_preferred = implementation.native or implementation.preferred
        if implementation.pack and is_preferred and kernels.can_time(implementation):
            names.add(implementation.name)
    return names


def _default_kernels(place: Place) -> Kernels:
    """Return the choice of kernels that an engine with default options would make for a device or a target."""
    if isinstance(place, Target):
        return Kernels(torch.device("cuda"), torch.bfloat16, target=place)
    return Kernels(place, torch.bfloat16 if place.type == "cuda" else torch.float32)


def _checks(op_name: str, place: Place) -> Iterable[Check]:
    """Return the checks of one op, or of the engine, for a device or a target."""
    if isinstance(place, Target):
        return build_checks(ops[op_name], place)
    if op_name == ENGINE:
        from tritium.perf.check.engine import engine_checks  # a worker that checks an op does without transformers

        return engine_checks(place)
    return value_checks(ops[op_name], place)


def _can_wait(check: PlannedCheck) -> bool:
    """Return whether the check is of a dtype that a GPU's models seldom use, so that a run may be cut before it."""
    on_gpu = isinstance(check.place, torch.device) and check.place.type == "cuda"
    return on_gpu and check.dtype in ("float32", "float16")
