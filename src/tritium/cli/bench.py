"""`tritium bench`: runs one of the benchmark suites, prints its metrics, and writes its result file."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer

from tritium import values
from tritium.cli.flags import with_engine_options
from tritium.cli.progress import log
from tritium.errors import InputError, unknown_name
from tritium.files import check_not_an_input, check_writable, has_content, make_folder, opens_with
from tritium.perf.filters import EVERYTHING
from tritium.perf.results import Metric, Results, read_results, write_results

# With their default repeats.
SUITES = {"engine": 3, "kernels": 3, "counters": 1, "predicted": 1, "serving": 3, "host": 7, "frontend": 5}
EXACT_SUITES = ("counters", "predicted")  # these give the same figures in every run
_PEERS = ("auto", "generate", "continuous", "sentence-transformers", "plain", "native", "none")

Workloads = Annotated[
    list[str] | None,
    typer.Option(help="A file, or a name such as single, batch, prefix, edit or pictures; may be repeated."),
]
Filter = Annotated[
    list[str] | None,
    typer.Option(help="A glob over workloads, over op and op/implementation, or over metrics; may be repeated."),
]


@with_engine_options
def bench(
    suite: Annotated[str, typer.Argument(help="engine, serving, kernels, host, frontend, counters or predicted")],
    output: Annotated[Path | None, typer.Option(help="The result file, in JSON.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an --output or --plot that this suite did not write.")
    ] = False,
    workload: Workloads = None,
    filter: Filter = None,
    repeats: Annotated[int | None, typer.Option(help="Timed runs; 3 by default, 5 for frontend, 7 for host.")] = None,
    peer: Annotated[str, typer.Option(help="What runs beside us.", metavar="|".join(_PEERS))] = "auto",
    profile: Annotated[Path | None, typer.Option(help="A folder for a Perfetto trace of each workload.")] = None,
    skip_startup: Annotated[
        bool, typer.Option("--skip-startup", help="Do not time the start, which costs a GPU two more starts.")
    ] = False,
    url: Annotated[str | None, typer.Option(help="The server for `serving`. Default: one is started.")] = None,
    rate: Annotated[
        list[float] | None, typer.Option(help="Poisson arrivals a second; may be repeated. Default: inf.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="A .png or .svg of throughput against latency.")] = None,
    *,
    options: dict[str, Any],
) -> None:
    """Time workloads or single kernels beside their peers, count exactly what a step costs, or predict its time."""
    if suite not in SUITES:
        raise unknown_name("suite", suite, SUITES)
    if peer not in _PEERS:
        raise unknown_name("peer", peer, _PEERS)
    repeats = values.integer("repeats", SUITES[suite] if repeats is None else repeats, 1, 10000)
    if profile and suite != "engine":
        raise InputError("--profile is for the engine suite")
    if skip_startup and suite != "engine":
        raise InputError("--skip-startup is for the engine suite")
    if workload and suite in ("kernels", "predicted"):
        raise InputError(f"--workload is not for the {suite} suite, which has its own shapes")
    globs = filter or [EVERYTHING]
    if suite == "host" and (workload or options or globs != [EVERYTHING]):
        raise InputError("the host suite has its own loads and no model: it takes only --repeats and --output")
    if suite == "frontend" and (workload or options):
        raise InputError("the frontend suite has its own loads and no model: it takes --filter, --repeats and --output")
    if (url or rate or plot) and suite != "serving":
        raise InputError("--url, --rate and --plot are for the serving suite")
    if plot and plot.suffix.lower() not in (".png", ".svg"):
        raise InputError(f"--plot must end in .png or .svg, got {plot}")
    rates = _distinct_rates(rate or [math.inf])
    workloads = workload or ()
    _check_outputs(suite, output, plot, overwrite, workloads)
    if profile:
        make_folder(profile)

    def save(results: Results) -> None:
        """Write the results so far, so that a run that is cut short leaves them. A pipe gets only the final ones."""
        if output and (output.is_file() or not output.exists()):
            write_results(output, results)

    if suite == "kernels":
        from tritium.perf.bench.kernels import bench_kernels

        results = bench_kernels(options, globs, repeats, log, save)
    elif suite == "counters":
        from tritium.perf.counters.suite import bench_counters

        results = bench_counters(options, workloads or ("batch", "prefix"), globs, log)
    elif suite == "predicted":
        from tritium.perf.predicted.suite import bench_predicted

        results = bench_predicted(options, globs, log)
    elif suite == "host":
        from tritium.perf.bench.host import bench_host

        results = bench_host(repeats, log)
    elif suite == "frontend":
        from tritium.perf.bench.frontend.suite import bench_frontend

        results = bench_frontend(globs, repeats, log)
    elif suite == "serving":
        from tritium.perf.bench import serving

        results = serving.bench_serving(options, workloads, rates, repeats, url, log)
    else:
        from tritium.perf.bench.engine import bench_engine

        peer_name = None if peer == "none" else peer
        results = bench_engine(options, workloads, globs, repeats, peer_name, profile, log, not skip_startup, save)

    if output:
        write_results(output, results)
    _print_metrics(results.metrics, suite)
    if plot:
        serving.plot(results, plot)
    if suite in ("engine", "serving"):
        raise typer.Exit(_exit_status(results))


def suite_of(path: Path) -> str | None:
    """Return the suite whose results the file holds, or None if it is not a result file."""
    try:
        return read_results(path).suite
    except InputError:
        return None


def _distinct_rates(rates: list[float]) -> list[float]:
    checked = [values.number("rate", rate, 0.001, math.inf) for rate in rates]
    return list(dict.fromkeys(checked))


def _check_outputs(
    suite: str, output: Path | None, plot: Path | None, overwrite: bool, workloads: Sequence[str]
) -> None:
    """Refuse files that cannot be written, or that hold anything but this suite's earlier output."""
    for path in (output, plot):
        if path:
            check_writable(path)
            check_not_an_input(path, workloads)
    if output and has_content(output) and not overwrite and suite_of(output) != suite:
        raise InputError(f"{output} exists, and holds no results of `bench {suite}`; add --overwrite to replace it")
    if not plot:
        return

    from tritium.perf.bench.serving import PLOT_TITLE

    if output and output.resolve() == plot.resolve():
        raise InputError(f"--plot and --output both name {plot}")
    if has_content(plot) and not overwrite and not opens_with(plot, b".*" + PLOT_TITLE.encode()):
        raise InputError(f"{plot} exists, and is not a plot of `bench serving`; add --overwrite to replace it")


def _figure(value: float, digits: int = 4) -> str:
    """Return a value with so many significant digits. A large one gets an exponent only beyond ten digits."""
    if 10 ** (digits - 1) <= abs(value) < 1e10:
        return f"{value:.0f}"
    return f"{value:.{digits}g}"


def _print_metrics(metrics: list[Metric], suite: str) -> None:
    """Print a line for each metric, with its median and its range. The four metrics of a kernel share a line."""
    lines: dict[str, str] = {}
    for metric in metrics:
        middle = median(metric.samples)
        if suite == "kernels" and "/" in metric.name:
            kernel = metric.name.rpartition(".")[0]
            unit = metric.unit.replace("ratio", "of roofline")
            lines[kernel] = lines.get(kernel, "") + f"  {_figure(middle):>10} {unit}"
            continue
        digits = 7 if suite in EXACT_SUITES else 4
        lines[metric.name] = f"  {_figure(middle, digits):>10} {metric.unit}"
        if len(metric.samples) > 1:
            lines[metric.name] += f"  ({_figure(min(metric.samples))} to {_figure(max(metric.samples))})"
    name_width = max(map(len, lines), default=0)
    for name, figures in lines.items():
        print(name.ljust(name_width) + figures)


def _exit_status(results: Results) -> int:
    """Return 1 if requests failed, which is also logged, or if a peer was asked for and did not run. Else return 0."""
    failed = [metric.name for metric in results.metrics if metric.name.endswith(".failures") and any(metric.samples)]
    if failed:
        log(f"error: some requests ended early; see {', '.join(failed)}")
        return 1
    wants_peer = results.options.get("peer", "none") != "none"
    has_peer = any(metric.name.endswith(".speedup") for metric in results.metrics)
    return 1 if wants_peer and not has_peer else 0
