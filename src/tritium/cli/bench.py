"""`tritium bench`."""

import sys
from fnmatch import fnmatch
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer

from tritium import values
from tritium.cli.flags import with_engine_options
from tritium.errors import InputError, unknown_name
from tritium.files import check_writable

_PEERS = ("generate", "continuous", "none")


@with_engine_options
def bench(
    suite: Annotated[str, typer.Argument(help="engine")],
    output: Annotated[Path | None, typer.Option(help="The result file, in JSON.")] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(help="single, short, batch, prefix, wide, offline or a file; may be repeated."),
    ] = None,
    filter: Annotated[str, typer.Option(help="Only the workloads that match this glob.")] = "*",
    repeats: Annotated[int, typer.Option(help="Timed runs of each workload.")] = 3,
    peer: Annotated[str, typer.Option(help="How transformers runs beside us.", metavar="|".join(_PEERS))] = "generate",
    *,
    options: dict[str, Any],
) -> None:
    """Time workloads on the engine, beside transformers and the hardware's ceilings."""
    if suite != "engine":
        raise unknown_name("suite", suite, ["engine"])
    if peer not in _PEERS:
        raise unknown_name("peer", peer, _PEERS)
    values.integer("repeats", repeats, 1, 10000)
    if not (names := [name for name in workload or ("single", "batch", "prefix") if fnmatch(name, filter)]):
        raise InputError(f"--filter {filter!r} matches no workload")
    if output:
        check_writable(output)

    from tritium.perf.bench_engine import bench_engine
    from tritium.perf.blueprint import Blueprint
    from tritium.perf.results import write_results
    from tritium.perf.workloads import with_model

    blueprint = Blueprint(resolved := with_model(options))
    described, metrics = bench_engine(
        blueprint,
        resolved,
        names,
        repeats,
        None if peer == "none" else peer,
        lambda stage: print(f"timing {stage}", file=sys.stderr),
    )
    if output:
        recorded = resolved | options | {"peer": peer}
        write_results(output, suite, blueprint.device, recorded, described, metrics)
    width = max(len(metric.name) for metric in metrics)
    for name, unit, _, samples, _ in metrics:
        spread = f"  ({min(samples):.4g} to {max(samples):.4g})" if len(samples) > 1 else ""
        print(f"{name:<{width}}  {median(samples):>10.4g} {unit}{spread}")
    raise typer.Exit(int(peer != "none" and all(metric.name != "transformers.startup" for metric in metrics)))
