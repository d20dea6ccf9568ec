"""`tritium tune`."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tritium import values
from tritium.cli.flags import with_engine_options
from tritium.cli.progress import log, progress_bar
from tritium.engine.config.layout import Layout
from tritium.engine.config.validation import parse_options
from tritium.errors import InputError, unknown_name
from tritium.files import make_folder

if TYPE_CHECKING:
    from tritium.perf.model_spec import ModelSpec
    from tritium.perf.tune.cases import Task

# Kept back from the budget for writing the report and leaving.
_CLOSING_SECONDS = 5
_SLOWER = 0.95


@with_engine_options
def tune(
    context: typer.Context,
    output: Annotated[Path | None, typer.Option(help="The folder for tables, trials and the report.")] = None,
    op: Annotated[str, typer.Option(help="Only the ops that match this glob.")] = "*",
    budget: Annotated[float | None, typer.Option(help="Seconds for the whole run. Run again to go on.")] = None,
    workload: Annotated[str | None, typer.Option(help="Its costliest shapes go first. Default: batch.")] = None,
    target: Annotated[str | None, typer.Option(help="Only build and prune, for this GPU, such as sm_90.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List keys as tuned, stale or missing.")] = False,
    trial_timeout: Annotated[
        float | None, typer.Option(help="Seconds until a candidate counts as hung: 30 on a CPU, 300 on a GPU.")
    ] = None,
    *,
    options: dict[str, Any],
) -> None:
    """Find the fastest implementation and configuration for each of a model's shapes."""
    deadline = math.inf
    if budget is not None:
        deadline = time.monotonic() + values.number("budget", budget, 0, 1e7, above=True) - _CLOSING_SECONDS
    if trial_timeout is not None:
        values.number("trial-timeout", trial_timeout, 0, 1e5, above=True)
    if dry_run and target:
        raise InputError("--dry-run lists this device's tables, and --target is for a GPU that is absent; give one")
    if output and Path(options.get("tuning_dir", output)) != output:
        raise InputError("tune reads and writes the tables in --output; leave --tuning-dir out")
    if not dry_run and not output:
        raise InputError("--output DIR is required")
    if output and output.exists() and not output.is_dir():
        raise InputError(f"--output {output} is not a folder")

    from tritium.kernels.catalog import ops
    from tritium.kernels.runtime.target import find_target
    from tritium.perf.bench.workloads import with_model
    from tritium.perf.model_spec import ModelSpec
    from tritium.perf.tune.cases import find_tasks

    context.with_resource(_as_one_rank(Layout.of(parse_options(options))))
    options = with_model(options) | ({"tuning_dir": str(output)} if output and output.exists() else {})
    model_spec = ModelSpec(options, find_target(target) if target else None)
    if not any(fnmatch(name, op) for name in ops):
        raise unknown_name("op", op, ops)
    if any(each.default.interpreted_on(model_spec.device) for each in model_spec.kernels.bound.values()):
        raise InputError("Triton is interpreted on a CPU, and its timings mean nothing; use --target sm_90 to prune")
    requests = _requests(model_spec, workload)
    if not (tasks := [task for task in find_tasks(model_spec, requests) if fnmatch(task.case.op, op)]):
        raise InputError(f"no op that matches {op!r} has anything to choose from on this device with these options")
    if dry_run:
        raise typer.Exit(_list(tasks))

    from tritium.perf.tune.report import check_report_files
    from tritium.perf.tune.run import Tuner

    assert output
    make_folder(output)
    if not target:
        check_report_files(output)
    timeout = trial_timeout or (30 if model_spec.device.type == "cpu" else 300)
    tuner = Tuner(model_spec, output, deadline, timeout, log)
    if target:
        counts, failures = _each(tasks, tuner.prune, tuner.close)
        for task, (kept, built) in counts:
            print(f"{task.case}: {kept} of {built} Triton candidates are left to time")
    else:
        failures = _measure(model_spec, options, output, tasks, tuner, requests)
    raise typer.Exit(int(failures > 0))


@contextmanager
def _as_one_rank(layout: Layout) -> Iterator[None]:
    """A CPU's tables are for a number of threads, and ranks divide the cores."""
    import torch

    threads = torch.get_num_threads()
    if layout.size > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(layout.threads)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _requests(model_spec: "ModelSpec", name: str | None) -> list[tuple[list[int], int]]:
    from tritium.perf.bench.workloads import load_workload

    workload = load_workload(name or "batch", model_spec.limits.vocab_size)
    if name:
        return model_spec.requests(workload)
    half = model_spec.limits.max_len // 2  # the default must fit any context
    return [(line.source["input_ids"][:half], min(line.max_new_tokens or 1, half)) for line in workload.lines]


def _list(tasks: list["Task"]) -> int:
    tuned = 0
    for task in tasks:
        own, used = task.binding.tabled.get(task.case.key), task.binding.choose(task.case.key)
        state = "missing" if not own or own.origin == "default" else "stale" if own.origin == "stale" else "tuned"
        tuned += state == "tuned"
        settings = " ".join([used.implementation.name, *(f"{k}={v}" for k, v in (used.config or {}).items())])
        origin = (
            "default" if used.origin in ("default", "stale") else used.origin if own else f"nearest {used.origin} entry"
        )
        print(f"{state:<8}{task.case}: {settings} ({origin})")
    print(f"{tuned} of {len(tasks)} keys are tuned")
    return int(tuned < len(tasks))


def _each(tasks: list["Task"], work: Callable[["Task"], Any], close: Callable[[], None]) -> tuple[list[Any], int]:
    """Each task with what `work` gave for it, as far as the budget goes; and how many failed."""
    from tritium.perf.tune.trials import Rejected
    from tritium.perf.tune.worker import OutOfTime

    done, failures = [], 0
    try:
        with progress_bar("tuning", len(tasks)) as advance:
            for task in tasks:
                try:
                    done.append((task, work(task)))
                except Rejected as rejection:
                    print(f"error: {task.case} cannot be tuned: {rejection.args[1]}", file=sys.stderr)
                    failures += 1
                advance(1)
    except OutOfTime:
        print(
            f"the budget ran out with {len(tasks) - len(done) - failures} keys left; run again to go on",
            file=sys.stderr,
        )
    finally:
        close()
    return done, failures


def _measure(
    model_spec: "ModelSpec", options: dict[str, Any], folder: Path, tasks: list["Task"], tuner: Any, requests: Any
) -> int:
    import torch

    from tritium.perf.roofline import measure_ceilings
    from tritium.perf.tune.report import Tuned, op_table, write_report

    ceilings = measure_ceilings(model_spec.device, model_spec.dtype)
    torch.cuda.empty_cache()
    least = {task.case: ceilings.seconds(task.cost()) * 1e6 for task in tasks}
    tasks = sorted(tasks, key=lambda task: (-task.calls * least[task.case], least[task.case]))
    done, failures = _each(tasks, tuner.tune, tuner.close)
    if results := [Tuned(task, entry, least[task.case]) for task, entry in done]:
        print(op_table(results), flush=True)
        gain = "none: the default stays for every key that the workload uses"
        layout = Layout.of(model_spec.options)
        if layout.site.total > 1 or (model_spec.device.type == "cuda" and layout.size > torch.cuda.device_count()):
            gain = f"not measured: this machine alone cannot run {layout.size} ranks"
        elif any(each.entry.time_us != each.entry.default_time_us and each.task.calls for each in results):
            ratio, gain = tuner.gain(options, requests)
            if ratio and ratio < _SLOWER:
                print("error: the workload is slower with these tables; tune again on a quiet machine", file=sys.stderr)
                failures += 1
        report = write_report(folder, f"{model_spec.checkpoint.name} on {tuner.device_name}", results, gain)
        print(f"End-to-end gain: {gain}\nReport: {report}\nUse the tables with --tuning-dir {folder}")
    return failures
