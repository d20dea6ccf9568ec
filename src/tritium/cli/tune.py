"""`tritium tune`: lists, prunes, predicts or times the kernel candidates for a model's shapes."""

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
    from tritium.perf.tune.cases import Case, Task
    from tritium.perf.tune.predicted_run import PredictedTuner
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
    predict: Annotated[
        bool, typer.Option("--predict", help="Choose by predicted time, for an H100 SXM that need not be present.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List keys as tuned, predicted, stale or missing.")
    ] = False,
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
    if dry_run and target and not predict:
        raise InputError("--dry-run lists this device's tables, and --target is for a GPU that is absent; give one")
    if output and Path(options.get("tuning_dir", output)) != output:
        raise InputError("tune reads and writes the tables in --output; leave --tuning-dir out")
    if not dry_run and not output:
        raise InputError("--output DIR is required")
    if output and output.exists() and not output.is_dir():
        raise InputError(f"--output {output} is not a folder")

    from tritium.compiler.prediction.chip import chip_for
    from tritium.kernels.catalog import ops
    from tritium.kernels.runtime.target import find_target
    from tritium.kernels.runtime.tuning import H100_SXM
    from tritium.perf.bench.workloads import with_model
    from tritium.perf.model_spec import ModelSpec
    from tritium.perf.tune.cases import find_tasks

    context.with_resource(_threads_of_one_rank(Layout.of(parse_options(options))))
    options = with_model(options)
    options.pop("enable_deterministic_inference", None)  # such an engine reads no table
    if output and output.exists():
        options = options | {"tuning_dir": str(output)}
    if predict:
        predicted_target = find_target(target or "sm_90")
        chip_for(predicted_target)  # refuses a target without a time model
        model_spec = ModelSpec(options, predicted_target, device_name=H100_SXM)
    else:
        model_spec = ModelSpec(options, find_target(target) if target else None)
    if not any(fnmatch(name, op) for name in ops):
        raise unknown_name("op", op, ops)
    if any(binding.default.interpreted_on(model_spec.device) for binding in model_spec.kernels.bound.values()):
        raise InputError("Triton is interpreted on a CPU, and its timings mean nothing; use --target sm_90 to prune")
    requests = workload_requests(model_spec, workload)
    # No key borrows a prediction, so even those that seldom run need their own.
    tasks = [task for task in find_tasks(model_spec, requests, unpadded=predict) if fnmatch(task.case.op, op)]
    if not tasks:
        raise InputError(f"no op that matches {op!r} has anything to choose from on this device with these options")
    if dry_run:
        raise typer.Exit(_list_tasks(tasks))

    from tritium.perf.tune.report import check_report_files
    from tritium.perf.tune.run import Tuner

    assert output
    make_folder(output)
    if predict:
        raise typer.Exit(1 if _predict_tasks(tasks, model_spec, output, deadline) else 0)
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
        key = task.case.key
        table_entry = task.binding.tabled.get(key)
        chosen = task.binding.choose(key)
        if table_entry and table_entry.origin != "default":
            state = "stale" if table_entry.origin == "stale" else "tuned"
        elif chosen is task.binding.predicted.get(key):
            state = chosen.origin  # predicted, or stale
        else:
            state = "missing"
        if state == "tuned":
            num_tuned += 1

        if chosen.origin in ("default", "stale"):
            origin = "default"
        elif table_entry or chosen.origin == "predicted":
            origin = chosen.origin
        else:
            origin = f"nearest {chosen.origin} entry"
        settings = [f"{axis}={value}" for axis, value in (chosen.config or {}).items()]
        configuration = " ".join([chosen.implementation.name, *settings])
        print(f"{state:<7} {task.case}: {configuration} ({origin})")
    print(f"{num_tuned} of {len(tasks)} keys are tuned")
    return 0 if num_tuned == len(tasks) else 1


def _run_tasks(tuner: "Tuner | PredictedTuner", tasks: list["Task"], work: Callable[["Task"], T]) -> TaskResults[T]:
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


def _predict_tasks(tasks: list["Task"], model_spec: "ModelSpec", folder: Path, deadline: float) -> int:
    """Write and print each key's predicted best, the costliest keys first. Return the number of failures."""
    from tritium.compiler.prediction.chip import chip_for
    from tritium.compiler.prediction.timing import peak_flops_per_us
    from tritium.perf.roofline import Ceilings
    from tritium.perf.tune.plots import check_plot_file
    from tritium.perf.tune.predicted_run import PredictedTuner

    tuner = PredictedTuner(model_spec, folder, deadline, log)
    for task in tasks:
        check_plot_file(tuner.plot_path(task))
    chip = chip_for(model_spec.kernels.target)
    ceilings = Ceilings(chip.dram_bytes_per_us * 1e6, peak_flops_per_us(chip, eight_bits=False) * 1e6)
    roofline_us = {task.case: ceilings.seconds(task.cost()) * 1e6 for task in tasks}
    finished, num_failed = _run_tasks(tuner, _costliest_first(tasks, roofline_us), tuner.tune)

    for task, entry in finished:
        settings = [f"{axis}={value}" for axis, value in entry.config.items()]
        if entry.default_time_us is None:
            comparison = "the default is wrong"
        elif entry.default_time_us == entry.time_us:
            comparison = "the default stays"
        else:
            comparison = f"the default: {entry.default_time_us:.1f} us"
        choice = " ".join([entry.implementation, *settings])
        print(f"{task.case}: {choice}: predicted {entry.time_us:.1f} us ({comparison})")
    print(f"{len(finished)} of {len(tasks)} keys are predicted for an {chip.name}; nothing was measured")
    if finished:
        print(f"Use the tables with --tuning-dir {folder}")
    return num_failed


def _costliest_first(tasks: list["Task"], roofline_us: dict["Case", float]) -> list["Task"]:
    """Return the tasks by their share of the workload's least time. Those that it never calls follow, small first."""
    return sorted(tasks, key=lambda task: (-task.calls * roofline_us[task.case], roofline_us[task.case]))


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
    from tritium.perf.tune.plots import check_plot_file
    from tritium.perf.tune.report import Tuned, op_table, write_report

    for task in tasks:
        check_plot_file(tuner.plot_path(task))
    ceilings = measure_ceilings(model_spec.device, model_spec.dtype)
    torch.cuda.empty_cache()
    roofline_us = {task.case: ceilings.seconds(task.cost()) * 1e6 for task in tasks}
    finished, num_failed = _run_tasks(tuner, _costliest_first(tasks, roofline_us), tuner.tune)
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
