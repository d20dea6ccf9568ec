"""`tritium bench`."""

import sys
from fnmatch import fnmatch
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer

from tritium import values
from tritium.cli.flags import with_engine_options
from tritium.engine.options import Options
from tritium.errors import InputError, unknown_name
from tritium.files import check_writable
from tritium.plugins import load_plugins

_REPEATS = {"engine": 3, "kernels": 11}
_PEERS = ("generate", "continuous", "none")


@with_engine_options
def bench(
    suite: Annotated[str, typer.Argument(help="engine or kernels")],
    output: Annotated[Path | None, typer.Option(help="The result file, in JSON.")] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(help="single, short, batch, prefix, wide, offline or a file; may be repeated."),
    ] = None,
    filter: Annotated[str, typer.Option(help="A glob over workloads, or over op and op/implementation.")] = "*",
    repeats: Annotated[int | None, typer.Option(help="Timed runs: 3 of a workload, 11 of a kernel.")] = None,
    peer: Annotated[str, typer.Option(help="How transformers runs beside us.", metavar="|".join(_PEERS))] = "generate",
    *,
    options: dict[str, Any],
) -> None:
    """Time workloads on the engine, or single kernels, beside their peers and the hardware's ceilings."""
    if suite not in _REPEATS:
        raise unknown_name("suite", suite, _REPEATS)
    if peer not in _PEERS:
        raise unknown_name("peer", peer, _PEERS)
    repeats = values.integer("repeats", _REPEATS[suite] if repeats is None else repeats, 1, 10000)
    if output:
        check_writable(output)

    from tritium.perf.results import write_results

    if suite == "kernels":
        if workload:
            raise InputError("--workload is for the engine suite; kernels have their own shapes")
        device, recorded, described, metrics = _kernels(options, filter, repeats)
    else:
        device, recorded, described, metrics = _engine(options, workload, filter, repeats, peer)
    if output:
        write_results(output, suite, device, recorded, described, metrics)
    _print(metrics, suite)
    if suite == "engine" and peer != "none" and all(metric.name != "transformers.startup" for metric in metrics):
        raise typer.Exit(1)


def _log(line: str) -> None:
    print(line, file=sys.stderr)


def _engine(options: dict[str, Any], workloads: list[str] | None, pattern: str, repeats: int, peer: str) -> Any:
    from tritium.perf.bench_engine import bench_engine
    from tritium.perf.blueprint import Blueprint
    from tritium.perf.workloads import with_model

    if not (names := [name for name in workloads or ("single", "batch", "prefix") if fnmatch(name, pattern)]):
        raise InputError(f"--filter {pattern!r} matches no workload")
    blueprint = Blueprint(resolved := with_model(options))
    against = None if peer == "none" else peer
    measured = bench_engine(blueprint, resolved, names, repeats, against, lambda stage: _log(f"timing {stage}"))
    return blueprint.device, resolved | options | {"peer": peer}, *measured


def _kernels(options: dict[str, Any], pattern: str, repeats: int) -> Any:
    import torch

    from tritium.compiler.streams import stream_for
    from tritium.engine.startup import choose_device
    from tritium.kernels.dispatch import Kernels
    from tritium.perf.bench_kernels import bench_kernels

    options = Options.check(options)
    if unused := options.keys() - {"device", "dtype", "tuning_dir", "plugins"}:
        raise InputError(
            f"the kernels suite has its own shapes and runs every implementation; it takes no {min(unused)}"
        )
    load_plugins(options.get("plugins", ()))
    stream_for(device := choose_device(options.get("device", "auto")))
    if (dtype := options.get("dtype", "auto")) == "auto":
        dtype = "bfloat16" if device.type == "cuda" else "float32"
    kernels = Kernels(device, getattr(torch, dtype), tuning_dir=options.get("tuning_dir"))
    return device, options | {"dtype": dtype}, {"filter": pattern}, bench_kernels(kernels, pattern, repeats, _log)


def _print(metrics: list[Any], suite: str) -> None:
    """A line for each metric; a kernel's four share one."""
    lines: dict[str, str] = {}
    for name, unit, _, samples, _ in metrics:
        if suite == "kernels" and "/" in name:
            name = name.rpartition(".")[0]
            lines[name] = f"{lines.get(name, '')}  {median(samples):>10.4g} {unit.replace('ratio', 'of roofline')}"
        else:
            spread = f"  ({min(samples):.4g} to {max(samples):.4g})" if len(samples) > 1 else ""
            lines[name] = f"  {median(samples):>10.4g} {unit}{spread}"
    for name, figures in lines.items():
        print(name.ljust(max(map(len, lines))) + figures)
