"""`tritium explain`: prints what each Triton implementation builds, and how long it should take. It needs no GPU."""

import json
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tritium.cli.flags import with_engine_options
from tritium.cli.progress import log
from tritium.cli.tune import workload_requests
from tritium.errors import InputError, unknown_name
from tritium.files import make_folder
from tritium.plugins import load_plugins

if TYPE_CHECKING:
    from tritium.kernels.runtime.target import Target
    from tritium.perf.explain.subjects import Selection, Subject

_FORMATS = ("text", "json")


@with_engine_options
def explain(
    op: Annotated[str, typer.Option(help="Only the ops that match this glob.")] = "*",
    implementation: Annotated[str, typer.Option(help="Only the implementations that match this glob.")] = "*",
    sample: Annotated[str, typer.Option(help="Only the samples, or the model's keys, that match this glob.")] = "*",
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", help="Change a tuning axis from its default; may be repeated.", metavar="AXIS=VALUE"),
    ] = None,
    target: Annotated[str, typer.Option(help="The GPU to predict for.")] = "sm_90",
    output_format: Annotated[str, typer.Option("--format", help="How to print.", metavar="|".join(_FORMATS))] = "text",
    dump: Annotated[Path | None, typer.Option(help="A folder for each kernel's TTGIR, PTX and SASS.")] = None,
    workload: Annotated[str | None, typer.Option(help="It sets a model's context length. Default: batch.")] = None,
    *,
    options: dict[str, Any],
) -> None:
    """Show what each Triton kernel builds to, its predicted time, and what bounds it."""
    if output_format not in _FORMATS:
        raise unknown_name("format", output_format, _FORMATS)
    overrides = _parse_settings(settings or [])

    from tritium.compiler.prediction.chip import chip_for
    from tritium.kernels.runtime.target import find_target
    from tritium.perf.explain import report
    from tritium.perf.explain.calls import predict_call
    from tritium.perf.explain.subjects import Selection

    gpu = find_target(target)
    chip = chip_for(gpu)
    if dump:
        make_folder(dump)

    objects: list[dict[str, Any]] = []
    num_failed = 0
    known_axes: set[str] = set()
    for subject in _subjects(Selection(op, implementation, sample), gpu, workload, options):
        known_axes.update(subject.implementation.axes)
        if not overrides.keys() <= subject.implementation.axes.keys():
            continue
        if not objects and not num_failed:
            log(f"Times are predicted for an {chip.name}, and not measured.")
        try:
            default = subject.implementation.configure(gpu, *subject.sample.args[: subject.op.required])
            prediction = predict_call(*subject, gpu, {**default, **overrides})
        except Exception as error:  # a plugin's kernel may fail to build in any way
            log(f"error: {report.title(subject)}: {error}")
            num_failed += 1
            continue
        objects.append(report.as_json(subject, prediction))
        if dump:
            report.dump_code(subject, prediction, dump)
        if output_format == "text":
            print(report.as_text(subject, prediction), end="\n\n", flush=True)

    if not objects and not num_failed:
        if known_axes and (unknown_axes := overrides.keys() - known_axes):
            raise unknown_name("axis", min(unknown_axes), known_axes)
        with_axes = f", and has the axes {', '.join(overrides)}" if overrides else ""
        raise InputError(
            f"no Triton implementation matches --op {op!r} --implementation {implementation!r} --sample {sample!r}"
            f"{with_axes}"
        )
    if output_format == "json":
        print(json.dumps(objects, indent=2))
    raise typer.Exit(1 if num_failed else 0)


def _parse_settings(settings: list[str]) -> dict[str, int]:
    overrides = {}
    for setting in settings:
        axis, _, value = setting.partition("=")
        if not axis or not value.isdecimal():
            raise InputError(f"--set takes an axis and a whole number, such as num_stages=3; got {setting!r}")
        overrides[axis] = int(value)
    return overrides


def _subjects(
    selection: "Selection", target: "Target", workload: str | None, options: dict[str, Any]
) -> Iterator["Subject"]:
    """Return the calls to explain: a model's if one is named, and else the ops' own samples."""
    from tritium.kernels.catalog import ops
    from tritium.perf.bench.workloads import with_model
    from tritium.perf.explain.subjects import subjects_of_model, subjects_of_samples
    from tritium.perf.model_spec import ModelSpec

    load_plugins(options.get("plugins", ()))
    if not any(fnmatch(name, selection.op) for name in ops):
        raise unknown_name("op", selection.op, ops)
    if "model_path" in options:
        model_spec = ModelSpec(with_model(options), target)
        log("Tracing the model's steps, to find its kernels' calls.")
        return subjects_of_model(selection, model_spec, workload_requests(model_spec, workload))
    needless = sorted(options.keys() - {"plugins"}) + (["workload"] if workload else [])
    if needless:
        raise InputError(f"--{needless[0].replace('_', '-')} needs --model")
    return subjects_of_samples(selection, target)
