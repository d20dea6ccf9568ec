"""`bench engine`: whole workloads on tritium and on transformers, in one run.

Each repeat is a fresh process. Repeats within one share its luck with memory and threads, so they agree more than two
runs do, and a comparison would take the difference for a regression.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from tritium.engine.config.layout import Layout
from tritium.engine.worker.startup import stored_dtype
from tritium.errors import EngineError, InputError
from tritium.kernels.runtime.registry import dtype_name
from tritium.kernels.runtime.tuning import device_name
from tritium.perf.bench import images as pictures
from tritium.perf.bench import lora as adapters
from tritium.perf.bench.contenders import run_fresh
from tritium.perf.bench.restore import measure_restore
from tritium.perf.bench.workloads import DEFAULT_MODEL, PICTURE_MODEL, describe, load_workloads, with_model
from tritium.perf.model_spec import ModelSpec
from tritium.perf.results import Metric, Results, hardware, library_versions
from tritium.perf.roofline import Ceilings, ideal_steps, measure_ceilings

_MIB = 1 << 20
_NOT_PLAIN = (
    "speculative_",
    "hicache_",
    "enable_hierarchical_cache",
    "lora_",
    "enable_lora",
    "max_lora",
    "max_loaded_loras",
    "quantization",
    "kv_cache_dtype",
)
Report = dict[str, Any]


def bench_engine(
    options: dict[str, Any],
    names: Sequence[str],
    pattern: str,
    repeats: int,
    peer: str | None,
    profile: Path | None,
    log: Callable[[str], None],
    times_startup: bool = True,
    save: Callable[[Results], None] = lambda results: None,
) -> Results:
    """Time the named workloads. `save` gets the results so far, whenever a process has added to them."""
    model_spec = ModelSpec(resolved := with_model(options, PICTURE_MODEL if "pictures" in names else DEFAULT_MODEL))
    if "pictures" in names:
        if len(set(names)) > 1 or peer not in (None, "auto", "generate") or profile:
            raise InputError("the workload pictures runs alone, beside the peer generate, and has no profile")
        return _bench_pictures(model_spec, options, resolved, repeats, bool(peer), log)
    if model_spec.limits.source_len:
        raise InputError("there is no workload for an encoder-decoder model")
    if "adapters" in names:
        if len(set(names)) > 1 or model_spec.options.lora_paths:
            raise InputError("the workload adapters runs alone, and makes its own lora_paths")
        with tempfile.TemporaryDirectory() as folder:
            given = options | {"lora_paths": adapters.write_adapters(model_spec.model, Path(folder))}
            results = bench_engine(given, ["batch"], pattern, repeats, peer, profile, log, times_startup)
        results.options["lora_paths"] = f"{adapters.COUNT} random ones of rank {adapters.RANK}"
        return results
    if model_spec.options.lora_paths and (peer not in (None, "auto", "plain") or profile):
        raise InputError("requests with adapters run beside the peer plain or none, and have no profile")
    if "restore" in names:
        if len(set(names)) > 1 or peer not in (None, "auto") or profile or model_spec.model.task != "generate":
            raise InputError("the workload restore runs alone, on a model that generates, with no peer or profile")
        if Layout.of(model_spec.options).size > 1:
            raise InputError("the workload restore runs on one rank")
        metrics, work = measure_restore(model_spec, resolved, repeats, run_fresh)
        environment = hardware(device_name(model_spec.device)) | library_versions()
        return Results("engine", environment, {"model_path": DEFAULT_MODEL} | options, {"restore": work}, metrics)
    device, requests, timed, described = model_spec.device, {}, dict[str, Any](), {}
    generates = model_spec.model.task == "generate"
    names = names or (("single", "batch", "prefix") if generates else ("sentences",))
    if not (names := [name for name in names if fnmatch(name, pattern)]):
        raise InputError(f"--filter {pattern!r} matches no workload")
    speculates = bool(model_spec.options.speculative_algorithm)
    plain = {name: value for name, value in resolved.items() if not name.startswith(_NOT_PLAIN)}
    if peer == "plain" and plain == resolved:
        raise InputError("the peer plain is the engine without speculation, tiers, adapters and quantisation: give one")
    if peer == "auto" and plain != resolved:
        peer = "plain"
    elif peer == "auto":
        has_library = model_spec.model.pooling.declared and find_spec("sentence_transformers")
        peer = "generate" if generates else "sentence-transformers" if has_library else None
    if peer and generates == (peer == "sentence-transformers"):
        raise InputError(f"the peer {peer} cannot run a model that is loaded to {model_spec.model.task}")
    contender, asked_peer = "tritium" if generates else "encode", peer
    for each in load_workloads(names, model_spec.limits.vocab_size):
        pairs, delays = model_spec.requests(each), [line.arrival_s for line in each.lines]
        requests[each.name], described[each.name] = (
            pairs,
            describe(model_spec.description, pairs, delays, each.temperature),
        )
        timed[each.name] = [(*pair, delay) for pair, delay in zip(pairs, delays, strict=True)], each.temperature
        if each.favoured:
            if peer not in (None, "plain") or profile:
                raise InputError(f"the workload {each.name} runs beside the peer plain or none, and has no profile")
            timed[each.name] += (each.favoured,)
        if not generates and all("prompt" in line.source for line in each.lines):
            timed[each.name] = [(line.source["prompt"], 0, 0) for line in each.lines], 0
        elif peer == "sentence-transformers":
            raise InputError(f"sentence-transformers takes text, and workload {each.name} has none; use --peer none")
    task = {"options": resolved, "device": str(device), "dtype": dtype_name(model_spec.dtype), "workloads": timed}

    rival = peer or "", task
    if peer == "plain":
        rival = contender, task | {"options": plain}
    ceilings: list[Ceilings] = []
    ours: list[Report] = []
    theirs: list[Report] = []
    cold: list[Report] = []

    def results_so_far() -> Results:
        stats, label = ours[0]["stats"], "plain" if peer == "plain" else "transformers"
        metrics = [
            Metric("ceiling.copy", "GB/s", "higher", [each.bytes_per_second / 1e9 for each in ceilings], control=True),
            Metric("ceiling.matmul", "TFLOP/s", "higher", [e.flops_per_second / 1e12 for e in ceilings], control=True),
        ]
        for metric in _process_metrics(ours, cold, theirs, label):
            if times_startup or "startup" not in metric.name:
                metrics.append(metric)
        is_packed = {"native", "fbgemm"} & {*stats["kernels"].get("linear", "").split("+")}
        is_alone = Layout.of(model_spec.options).size == 1
        weight_size = (stored_dtype(model_spec.config) if is_packed else model_spec.dtype).itemsize
        for name, pairs in requests.items():
            steps = ideal_steps(model_spec.model, model_spec.config.get_text_config(), pairs, weight_size)
            least = [sum(map(each.seconds, steps)) for each in ceilings]
            runs, peer_runs = ([each["runs"][name] for each in side] for side in (ours, theirs))
            metrics += _rate_metrics(name, "tokens/s" if generates else "prompts/s", runs, peer_runs, label)
            own = _workload_metrics(name, runs, least, at_once=not any(r[2] for r in timed[name][0]))
            # Those two are one device's.
            metrics += [each for each in own if is_alone or not each.name.endswith((".roofline_share", ".busy_share"))]
            if speculates:
                metrics.append(
                    Metric(f"{name}.accept_length", "tokens", "higher", [run["accept_length"] for run in runs])
                )
        observed = {name: stats[name] for name in ("kernels", "tuning")}
        observed["output_digests"] = {
            name: sorted({each["runs"][name]["digest"] for each in ours}) for name in requests
        }
        if peer == "plain" and theirs:
            observed["plain_digests"] = {
                name: sorted({each["runs"][name]["digest"] for each in theirs}) for name in requests
            }
        environment = hardware(device_name(device)) | library_versions()
        recorded = {"model_path": DEFAULT_MODEL} | options | {"peer": asked_peer or "none"}
        return Results("engine", environment, recorded, described, metrics, observed)

    times_cold_start = times_startup and device.type == "cuda"  # a CPU builds once, in seconds
    if times_cold_start:
        log("filling the kernel caches")
        run_fresh(contender, task | {"workloads": {}})
    for repeat in range(1, repeats + 1):
        log(f"repeat {repeat} of {repeats}")
        ceilings.append(measure_ceilings(device, model_spec.dtype))
        torch.cuda.empty_cache()
        ours.append(run_fresh(contender, task))
        if repeat == 1:
            save(results_so_far())  # the peer may take longer than the caller can wait
        try:
            theirs += [run_fresh(*rival)] if peer else []
        except EngineError as error:
            log(f"nothing for {peer}: {error}")  # our own figures are still worth having
            peer, theirs = None, []
        save(results_so_far())
    if times_cold_start:
        log("starting with empty kernel caches")
        cold.append(_cold_start(contender, task))
    if profile:
        log("traces: " + ", ".join(run_fresh("profile", task | {"folder": str(profile)})["traces"]))
    return results_so_far()


def _bench_pictures(
    model_spec: ModelSpec, given: Report, options: Report, repeats: int, with_peer: bool, log: Callable[[str], None]
) -> Results:
    work = list(range(pictures.REQUESTS)), pictures.OUTPUT_TOKENS
    task = {"options": options, "device": str(model_spec.device), "dtype": dtype_name(model_spec.dtype)}
    task["workloads"], ours, theirs = {"pictures": work}, [], list[Report]()
    for repeat in range(1, repeats + 1):
        log(f"repeat {repeat} of {repeats}")
        ours.append(run_fresh("pictures", task))
        try:
            theirs += [run_fresh("generate-pictures", task)] if with_peer and len(theirs) + 1 == repeat else []
        except EngineError as error:
            log(f"nothing for generate: {error}")
            theirs = []
    runs, peer_runs = ([each["runs"]["pictures"] for each in side] for side in (ours, theirs))
    gains = [run["first_token"] / run["first_token_again"] for run in runs]
    metrics = [
        *_process_metrics(ours, [], theirs, "transformers"),
        *_rate_metrics("pictures", "tokens/s", runs, peer_runs, "transformers"),
        Metric("pictures.first_token", "s", "lower", [run["first_token"] for run in runs]),
        Metric("pictures.second_question_speedup", "x", "higher", gains),
        Metric("pictures.second_question_encoder_runs", "runs", "lower", [r["encoder_runs_again"] for r in runs], True),
    ]
    described = {"pictures": {"model": model_spec.description, "size": list(pictures.SIZE), "requests": len(work[0])}}
    recorded = {"model_path": PICTURE_MODEL} | given | {"peer": "generate" if with_peer else "none"}
    observed = {"output_digests": {"pictures": sorted({run["digest"] for run in runs})}}
    environment = hardware(device_name(model_spec.device)) | library_versions()
    return Results("engine", environment, recorded, described, metrics, observed)


def _rate_metrics(name: str, unit: str, runs: list[Report], peer_runs: list[Report], peer: str) -> Iterator[Metric]:
    rates, peer_rates = ([run["tokens"] / run["seconds"] for run in side] for side in (runs, peer_runs))
    yield Metric(f"{name}.throughput", unit, "higher", rates)
    yield Metric(f"{name}.failures", "requests", "lower", [run["failures"] for run in runs], exact=True)
    if peer_runs:
        yield Metric(f"{name}.{peer}.throughput", unit, "higher", peer_rates, control=True)
        yield Metric(f"{name}.speedup", "x", "higher", [a / b for a, b in zip(rates, peer_rates, strict=True)])


def _process_metrics(ours: list[Report], cold: list[Report], theirs: list[Report], peer: str) -> Iterator[Metric]:
    for name, reports in (("startup", ours), ("startup_cold", cold)):
        if reports:
            yield Metric(name, "s", "lower", [each["startup"] for each in reports])
        if ratios := [own["startup"] / other["startup"] for own, other in zip(reports, theirs, strict=False)]:
            yield Metric(f"{name}_ratio", "x", "lower", ratios)
    if theirs:
        yield Metric(f"{peer}.startup", "s", "lower", [each["startup"] for each in theirs], control=True)
    yield Metric("peak_memory", "MiB", "lower", [each["peak_bytes"] / _MIB for each in ours])
    yield Metric("weights", "MiB", "lower", [each["stats"]["weight_bytes"] / _MIB for each in ours])
    yield Metric("pool", "MiB", "higher", [each["stats"]["pool_bytes"] / _MIB for each in ours])


def _workload_metrics(name: str, runs: list[Report], least: list[float], at_once: bool) -> Iterator[Metric]:
    for latency in ("ttft", "itl"):
        for rank in runs[0].get(latency, ()):
            samples = [1000 * run[latency][rank] for run in runs if run[latency]]
            yield Metric(f"{name}.{latency}_{rank}", "ms", "lower", samples)
    shares = [seconds / run["seconds"] for seconds, run in zip(least, runs, strict=True)]
    yield Metric(f"{name}.roofline_share", "ratio", "higher", shares)
    yield Metric(f"{name}.busy_share", "ratio", "higher", [run["device_seconds"] / run["seconds"] for run in runs])
    # What a late request finds in the cache depends on how far the others have got.
    yield Metric(f"{name}.cached_tokens", "tokens", "higher", [run["cached_tokens"] for run in runs], exact=at_once)


def _cold_start(contender: str, task: dict[str, Any]) -> Report:
    with tempfile.TemporaryDirectory() as empty:
        caches = {"TRITON_CACHE_DIR": empty, "TORCHINDUCTOR_CACHE_DIR": empty}
        return run_fresh(contender, task | {"workloads": {}}, caches)
