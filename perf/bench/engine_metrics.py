"""Turns the reports of `bench engine`'s processes into metrics. Each repeat gives one sample."""

from collections.abc import Iterator

from tritium.perf.bench.fresh_process import Report, Run
from tritium.perf.results import Metric
from tritium.perf.roofline import Ceilings

_MIB = 1 << 20


def runs_of(workload: str, reports: list[Report]) -> list[Run]:
    """Return one workload's run in each repeat."""
    return [report["runs"][workload] for report in reports]


def output_digests(workload: str, reports: list[Report]) -> list[str]:
    """Return the distinct digests of a workload's output. There is one if all repeats gave the same tokens."""
    return sorted({run["digest"] for run in runs_of(workload, reports)})


def ceiling_metrics(ceilings: list[Ceilings]) -> Iterator[Metric]:
    """Yield the machine's own speed, as control metrics."""
    copy_rates = [ceiling.bytes_per_second / 1e9 for ceiling in ceilings]
    matmul_rates = [ceiling.flops_per_second / 1e12 for ceiling in ceilings]
    yield Metric("ceiling.copy", "GB/s", "higher", copy_rates, control=True)
    yield Metric("ceiling.matmul", "TFLOP/s", "higher", matmul_rates, control=True)


def startup_metrics(
    reports: list[Report], cold_reports: list[Report], peer_reports: list[Report], peer_label: str
) -> Iterator[Metric]:
    """Yield the startup times with warm and with empty kernel caches, and their ratios to the peer's."""
    peer_seconds = [report["startup"] for report in peer_reports]
    for name, tritium_reports in (("startup", reports), ("startup_cold", cold_reports)):
        seconds = [report["startup"] for report in tritium_reports]
        if seconds:
            yield Metric(name, "s", "lower", seconds)
        compile_seconds = [report["stats"]["compile_seconds"] for report in tritium_reports]
        if any(compile_seconds):
            yield Metric(f"{name}_compile", "s", "lower", compile_seconds)
        if seconds and peer_seconds:
            ratios = [ours / peers for ours, peers in zip(seconds, peer_seconds, strict=False)]
            yield Metric(f"{name}_ratio", "x", "lower", ratios)
    if peer_seconds:
        yield Metric(f"{peer_label}.startup", "s", "lower", peer_seconds, control=True)


def memory_metrics(reports: list[Report]) -> Iterator[Metric]:
    """Yield the process's peak memory, and the sizes of the weights and of the KV cache."""
    yield Metric("peak_memory", "MiB", "lower", [report["peak_bytes"] / _MIB for report in reports])
    yield Metric("weights", "MiB", "lower", [report["stats"]["weight_bytes"] / _MIB for report in reports])
    yield Metric("pool", "MiB", "higher", [report["stats"]["pool_bytes"] / _MIB for report in reports])


def throughput_metrics(
    name: str, unit: str, runs: list[Run], peer_runs: list[Run], peer_label: str
) -> Iterator[Metric]:
    """Yield a workload's throughput and failures, and if the peer ran, its throughput and the speedup over it."""
    rates = [run["tokens"] / run["seconds"] for run in runs]
    yield Metric(f"{name}.throughput", unit, "higher", rates)
    yield Metric(f"{name}.failures", "requests", "lower", [run["failures"] for run in runs], exact=True)
    if peer_runs:
        peer_rates = [run["tokens"] / run["seconds"] for run in peer_runs]
        speedups = [rate / peer_rate for rate, peer_rate in zip(rates, peer_rates, strict=True)]
        yield Metric(f"{name}.{peer_label}.throughput", unit, "higher", peer_rates, control=True)
        yield Metric(f"{name}.speedup", "x", "higher", speedups)


def latency_metrics(name: str, runs: list[Run]) -> Iterator[Metric]:
    """Yield percentiles of the time to the first token and between tokens. A model that only encodes has none."""
    for latency in ("ttft", "itl"):
        for percentile in runs[0].get(latency, ()):
            milliseconds = [1000 * run[latency][percentile] for run in runs if run[latency]]
            yield Metric(f"{name}.{latency}_{percentile}", "ms", "lower", milliseconds)


def utilisation_metrics(name: str, runs: list[Run], roofline_seconds: list[float]) -> Iterator[Metric]:
    """Yield the roofline's time, and the time that the device was busy, as shares of the workload's time."""
    roofline_shares = [seconds / run["seconds"] for seconds, run in zip(roofline_seconds, runs, strict=True)]
    yield Metric(f"{name}.roofline_share", "ratio", "higher", roofline_shares)
    yield Metric(f"{name}.busy_share", "ratio", "higher", [run["device_seconds"] / run["seconds"] for run in runs])


def image_metrics(name: str, runs: list[Run]) -> Iterator[Metric]:
    """Yield the time to the first token for a new image, and what a second question about that image saves."""
    speedups = [run["first_token"] / run["first_token_again"] for run in runs]
    encoder_runs = [run["encoder_runs_again"] for run in runs]
    yield Metric(f"{name}.first_token", "s", "lower", [run["first_token"] for run in runs])
    yield Metric(f"{name}.second_question_speedup", "x", "higher", speedups)
    yield Metric(f"{name}.second_question_encoder_runs", "runs", "lower", encoder_runs, exact=True)
