"""`tritium check`: runs the checks of `tritium.perf.check`, and prints a line for each."""

import os
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatch
from typing import TYPE_CHECKING, Annotated

import typer

from tritium import values
from tritium.errors import InputError, unknown_name
from tritium.plugins import load_plugins

if TYPE_CHECKING:
    from tritium.perf.check.plan import Outcome, Place, PlannedCheck

_PHASES = ("defaults", "candidates")
_TIMEOUT_SECONDS = 300
# Compiling takes most of a GPU's check, and each worker holds a CUDA context and full-size samples.
_MAX_GPU_JOBS = 12


def check(
    op: Annotated[str, typer.Option(help="Only the ops that match this glob. `engine` is the whole tiny model.")] = "*",
    only: Annotated[
        str | None,
        typer.Option(help="Only what an engine runs here by default, or only the rest.", metavar="|".join(_PHASES)),
    ] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(help="Check ops' values only in this dtype; may be repeated.")
    ] = None,
    target: Annotated[
        list[str] | None, typer.Option(help="Build for this GPU, such as sm_90, instead of running; may be repeated.")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "auto",
    plugin: Annotated[list[str] | None, typer.Option(help="A Python file or module to import first.")] = None,
    jobs: Annotated[
        int | None,
        typer.Option(help=f"Worker processes. Default: for a GPU, one a core, up to {_MAX_GPU_JOBS}; else 0."),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(help=f"Seconds until a check counts as hung; it implies a worker. Default: {_TIMEOUT_SECONDS}."),
    ] = None,
) -> None:
    """Check every implementation against its reference, and replay against eager."""
    _check_flags(only, jobs, timeout)

    from tritium.compiler.streams import stream_for
    from tritium.engine.config.resolve import choose_device
    from tritium.kernels.catalog import ops
    from tritium.kernels.runtime.target import find_target
    from tritium.perf.check.plan import DTYPE_NAMES, ENGINE

    unknown_dtypes = set(dtype or ()) - set(DTYPE_NAMES)
    if unknown_dtypes:
        raise unknown_name("dtype", min(unknown_dtypes), DTYPE_NAMES)
    plugins = plugin or []
    load_plugins(plugins)

    places: list[Place]
    if target:
        places = [find_target(name) for name in target]
        op_names = [name for name in ops if fnmatch(name, op)]
    else:
        local_device = choose_device(device)
        places = [local_device]
        op_names = [name for name in (*ops, ENGINE) if fnmatch(name, op)]
        if local_device.type == "cuda" and jobs is None:
            jobs = min(os.cpu_count() or 1, _MAX_GPU_JOBS)
        if not jobs:
            stream_for(local_device)  # the checks run on this thread, which needs the device and a stream
    if not op_names:
        raise unknown_name("op", op, ops)

    phases = _select_checks(op_names, places, only, dtype)
    if all(planned.why_skipped is not None for checks in phases for planned in checks):
        among = f" among the {only}" if only else ""
        raise InputError(f"no op that matches {op!r} has an implementation to check here{among}")

    counts: Counter[str] = Counter()
    for checks in phases:
        for outcome in _run_checks(checks, plugins, jobs, timeout):
            counts[outcome.verdict] += 1
            print(f"{outcome.verdict:<5}{outcome.name:<36} {outcome.note}", flush=True)
    print(f"{counts['ok']} passed, {counts['FAIL']} failed, {counts['skip']} skipped")
    raise typer.Exit(1 if counts["FAIL"] else 0)


def _check_flags(only: str | None, jobs: int | None, timeout: float | None) -> None:
    """Refuse bad values of the flags that can be checked before torch is imported."""
    if only is not None and only not in _PHASES:
        raise unknown_name("value of --only", only, _PHASES)
    if jobs is not None:
        values.integer("jobs", jobs, 0, 256)
    if timeout is not None:
        values.number("timeout", timeout, 0, 1e5, above=True)
        if jobs == 0:
            raise InputError("--timeout needs a worker process, and --jobs is 0")


def _select_checks(
    op_names: list[str], places: list["Place"], only: str | None, dtypes: list[str] | None
) -> list[list["PlannedCheck"]]:
    """Return the checks of each phase that `--only` and `--dtype` leave."""
    from tritium.perf.check.plan import plan_checks

    phases = []
    for phase, checks in plan_checks(op_names, places).items():
        if only not in (None, phase):
            continue
        if dtypes:
            checks = [planned for planned in checks if planned.dtype in (None, *dtypes)]
        phases.append(checks)
    return phases


def _run_checks(
    checks: list["PlannedCheck"], plugins: list[str], jobs: int | None, timeout: float | None
) -> Iterable["Outcome"]:
    """Run checks in worker processes if there are jobs or a timeout, and else in this process."""
    from tritium.perf.check.workers import run_in_workers

    if jobs or timeout:
        return run_in_workers(checks, plugins, jobs or 1, timeout or _TIMEOUT_SECONDS)
    return (planned.run() for planned in checks)
