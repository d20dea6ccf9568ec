"""`tritium tune`: lists, prunes or times the kernel candidates for a model's shapes."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Generic, NamedTuple, TypeVar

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
    from tritium.perf.tune.run import Tuner

# Kept back from the budget for writing the report and leaving.
_CLOSING_SECONDS = 5
# Below this speed with the new tables, relative to the defaults, the tuning has failed.
_MIN_SPEED_RATIO = 0.95

T = TypeVar("T")
Requests = list[tuple[list[int], int]]  # each one's prompt ids, and its number of new tokens


class TaskResults(NamedTuple, Generic[T]):
    """What became of the tasks that the budget reached."""

    finished: list[tuple["Task", T]]
    num_failed: int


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

    context.with_resource(_threads_of_one_rank(Layout.of(parse_options(options))))
    options = with_model(options)
    if output and output.exists():
        options = options | {"tuning_dir": str(output)}
    model_spec = ModelSpec(options, find_target(target) if target else None)
    if not any(fnmatch(name, op) for name in ops):
        raise unknown_name("op", op, ops)
    if any(binding.default.interpreted_on(model_spec.device) for binding in model_spec.kernels.bound.values()):
        raise InputError("Triton is interpreted on a CPU, and its timings mean nothing; use --target sm_90 to prune")
    requests = workload_requests(model_spec, workload)
    tasks = [task for task in find_tasks(model_spec, requests) if fnmatch(task.case.op, op)]
    if not tasks:
        raise InputError(f"no op that matches {op!r} has anything to choose from on this device with these options")
    if dry_run:
        raise typer.Exit(_list_tasks(tasks))

    from tritium.perf.tune.report import check_report_files
    from tritium.perf.tune.run import Tuner

    assert output
    make_folder(output)
    if not target:
        check_report_files(output)
    default_timeout = 30 if model_spec.device.type == "cpu" else 300
    tuner = Tuner(model_spec, output, deadline, trial_timeout or default_timeout, log)
    if target:
        num_failed = _prune_tasks(tuner, tasks)
    else:
        num_failed = _tune_tasks(tuner, tasks, model_spec, options, requests, output)
    raise typer.Exit(1 if num_failed else 0)


@contextmanager
def _threads_of_one_rank(layout: Layout) -> Iterator[None]:
    """Give torch the CPU threads that one rank would have, since a CPU's tables are for a number of threads."""
    import torch

    previous_threads = torch.get_num_threads()
    if layout.size > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(layout.threads)
    try:
        yield
    finally:
        torch.set_num_threads(previous_threads)


def workload_requests(model_spec: "ModelSpec", name: str | None) -> Requests:
    """Return the requests of the named workload, or those of `batch`, cut so that they fit any context."""
    from tritium.perf.bench.workloads import load_workload

    workload = load_workload(name or "batch", model_spec.limits.vocab_size)
    if name:
        return model_spec.requests(workload)
    half_len = model_spec.limits.max_len // 2
    return [(line.source["input_ids"][:half_len], min(line.max_new_tokens or 1, half_len)) for line in workload.lines]


def _list_tasks(tasks: list["Task"]) -> int:
    """Print each key's state and the configuration that it uses. Return 1 unless all are tuned."""
    num_tuned = 0
    for task in tasks:
        table_entry = task.binding.tabled.get(task.case.key)
        if not table_entry or table_entry.origin == "default":
            state = "missing"
        elif table_entry.origin == "stale":
            state = "stale"
        else:
            state = "tuned"
            num_tuned += 1

        chosen = task.binding.choose(task.case.key)
        if chosen.origin in ("default", "stale"):
            origin = "default"
        elif table_entry:
            origin = chosen.origin
        else:
            origin = f"nearest {chosen.origin} entry"
        settings = [f"{axis}={value}" for axis, value in (chosen.config or {}).items()]
        configuration = " ".join([chosen.implementation.name, *settings])
        print(f"{state:<8}{task.case}: {configuration} ({origin})")
    print(f"{num_tuned} of {len(tasks)} keys are tuned")
    return 0 if num_tuned == len(tasks) else 1


def _run_tasks(tuner: "Tuner", tasks: list["Task"], work: Callable[["Task"], T]) -> TaskResults[T]:
    """Call `work` for each task as far as the budget goes, and then close the tuner."""
    from tritium.perf.tune.trials import Rejected
    from tritium.perf.tune.worker import OutOfTime

    finished = []
    num_failed = 0
    with closing(tuner):
        try:
            with progress_bar("tuning", len(tasks)) as advance:
                for task in tasks:
                    try:
                        finished.append((task, work(task)))
                    except Rejected as rejection:
                        log(f"error: {task.case} cannot be tuned: {rejection.args[1]}")
                        num_failed += 1
                    advance(1)
        except OutOfTime:
            num_left = len(tasks) - len(finished) - num_failed
            log(f"the budget ran out with {num_left} keys left; run again to go on")
    return TaskResults(finished, num_failed)


def _prune_tasks(tuner: "Tuner", tasks: list["Task"]) -> int:
    """Build the candidates for an absent GPU, and print how many are left. Return the number of failures."""
    finished, num_failed = _run_tasks(tuner, tasks, tuner.prune)
    for task, (num_kept, num_built) in finished:
        print(f"{task.case}: {num_kept} of {num_built} Triton candidates are left to time")
    return num_failed


def _tune_tasks(
    tuner: "Tuner",
    tasks: list["Task"],
    model_spec: "ModelSpec",
    options: dict[str, Any],
    requests: Requests,
    folder: Path,
) -> int:
    """Time the candidates, the costliest keys first, and write the report. Return the number of failures."""
    import torch

    from tritium.perf.roofline import measure_ceilings
    from tritium.perf.tune.report import Tuned, op_table, write_report

    ceilings = measure_ceilings(model_spec.device, model_spec.dtype)
    torch.cuda.empty_cache()
    roofline_us = {task.case: ceilings.seconds(task.cost()) * 1e6 for task in tasks}
    tasks = sorted(tasks, key=lambda task: (-task.calls * roofline_us[task.case], roofline_us[task.case]))
    finished, num_failed = _run_tasks(tuner, tasks, tuner.tune)
    results = [Tuned(task, entry, roofline_us[task.case]) for task, entry in finished]
    if not results:
        return num_failed
    print(op_table(results), flush=True)

    layout = Layout.of(model_spec.options)
    lacks_gpus = model_spec.device.type == "cuda" and layout.size > torch.cuda.device_count()
    changes_workload = any(task.calls and entry.time_us != entry.default_time_us for task, entry in finished)
    if layout.site.total > 1 or lacks_gpus:
        gain = f"not measured: this machine alone cannot run {layout.size} ranks"
    elif not changes_workload:
        gain = "none: the default stays for every key that the workload uses"
    else:
        speed_ratio, gain = tuner.gain(options, requests)
        if speed_ratio and speed_ratio < _MIN_SPEED_RATIO:
            log("error: the workload is slower with these tables; tune again on a quiet machine")
            num_failed += 1

    report = write_report(folder, f"{model_spec.checkpoint.name} on {tuner.device_name}", results, gain)
    print(f"End-to-end gain: {gain}")
    print(f"Report: {report}")
    print(f"Use the tables with --tuning-dir {folder}")
    return num_failed
