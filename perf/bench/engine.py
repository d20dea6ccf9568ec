"""`bench engine` times whole workloads on tritium and on a peer, such as transformers, in one run.

Each repeat is a fresh process. Repeats within one process share its luck with memory and threads, so they agree more
than two runs do, and a comparison would take the difference for a regression.
"""

import tempfile
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from tritium.engine.config.layout import Layout
from tritium.engine.worker.dtypes import stored_dtype
from tritium.errors import EngineError, InputError
from tritium.kernels.runtime.registry import dtype_name
from tritium.kernels.runtime.tuning import device_name
from tritium.perf import filters
from tritium.perf.bench import engine_metrics, images, lora
from tritium.perf.bench.engine_metrics import output_digests, runs_of
from tritium.perf.bench.fresh_process import Report, Task, TimedRequest, TimedWorkload, run_fresh
from tritium.perf.bench.restore import measure_restore
from tritium.perf.bench.workloads import (
    DEFAULT_IMAGE_MODEL,
    DEFAULT_MODEL,
    Requests,
    Workload,
    describe,
    load_workloads,
    with_model,
)
from tritium.perf.model_spec import ModelSpec
from tritium.perf.results import Metric, Results, hardware, library_versions
from tritium.perf.roofline import Ceilings, ideal_steps, measure_ceilings

_IMAGE_WORKLOAD = "pictures"
# The peer "plain" is tritium without the options that start with one of these.
_FEATURE_OPTION_PREFIXES = (
    "speculative_",
    "hicache_",
    "enable_hierarchical_cache",
    "lora_",
    "enable_lora",
    "max_lora",
    "max_loaded_loras",
    "quantization",
    "activation_dtype",
    "kv_cache_dtype",
)


def bench_engine(
    options: dict[str, Any],
    names: Sequence[str],
    globs: filters.Globs,
    repeats: int,
    peer: str | None,
    profile: Path | None,
    log: Callable[[str], None],
    times_startup: bool = True,
    save: Callable[[Results], None] = lambda results: None,
) -> Results:
    """Time the named workloads. `save` gets the results so far, whenever a process has added to them."""
    engine_options = with_model(options, DEFAULT_IMAGE_MODEL if _IMAGE_WORKLOAD in names else DEFAULT_MODEL)
    model_spec = ModelSpec(engine_options)
    has_several_workloads = len(set(names)) > 1

    if _IMAGE_WORKLOAD in names:
        if has_several_workloads or peer not in (None, "auto", "generate") or profile:
            raise InputError(f"the workload {_IMAGE_WORKLOAD} runs alone, beside the peer generate, and has no profile")
        return _bench_images(model_spec, options, engine_options, repeats, bool(peer), log)
    if model_spec.limits.source_len:
        raise InputError("there is no workload for an encoder-decoder model")

    if "adapters" in names:
        if has_several_workloads or model_spec.options.lora_paths:
            raise InputError("the workload adapters runs alone, and makes its own lora_paths")
        with tempfile.TemporaryDirectory() as folder:
            with_adapters = options | {"lora_paths": lora.write_adapters(model_spec.model, Path(folder))}
            results = bench_engine(with_adapters, ["batch"], globs, repeats, peer, profile, log, times_startup)
        results.options["lora_paths"] = f"{lora.NUM_ADAPTERS} random ones of rank {lora.RANK}"
        return results
    if model_spec.options.lora_paths and (peer not in (None, "auto", "plain") or profile):
        raise InputError("requests with adapters run beside the peer plain or none, and have no profile")

    if "restore" in names:
        if has_several_workloads or peer not in (None, "auto") or profile or model_spec.model.task != "generate":
            raise InputError("the workload restore runs alone, on a model that generates, with no peer or profile")
        if Layout.of(model_spec.options).size > 1:
            raise InputError("the workload restore runs on one rank")
        metrics, description = measure_restore(model_spec, engine_options, repeats, run_fresh)
        recorded_options = {"model_path": DEFAULT_MODEL} | options
        return Results("engine", _environment(model_spec), recorded_options, {"restore": description}, metrics)

    names = _select_workloads(model_spec, names, globs)
    peer = _choose_peer(model_spec, engine_options, peer)
    recorded_options = dict(options)
    if filters.recorded(globs) != filters.EVERYTHING:
        recorded_options["filter"] = filters.recorded(globs)
    benchmark = _TextBenchmark(model_spec, recorded_options, engine_options, peer, profile, times_startup)
    for workload in load_workloads(names, model_spec.limits.vocab_size):
        benchmark.add_workload(workload)
    return benchmark.run(repeats, log, save)


def _select_workloads(model_spec: ModelSpec, names: Sequence[str], globs: filters.Globs) -> list[str]:
    """Return the names that match `--filter`, out of those given or else the model's default ones."""
    default_names = ("single", "batch", "prefix") if model_spec.model.task == "generate" else ("sentences",)
    candidates = names or default_names
    filters.check_each_matches(globs, candidates, "workload")
    return [name for name in candidates if filters.is_selected(name, globs)]


def _choose_peer(model_spec: ModelSpec, engine_options: dict[str, Any], peer: str | None) -> str | None:
    """Resolve the peer "auto", and refuse a peer that cannot run this model."""
    generates = model_spec.model.task == "generate"
    uses_features = _without_features(engine_options) != engine_options
    if peer == "plain" and not uses_features:
        raise InputError("the peer plain is the engine without speculation, tiers, adapters and quantisation: give one")
    if peer == "native":
        if model_spec.options.model_impl != "transformers":
            raise InputError("the peer native runs beside the fallback: give --model-impl transformers")
        ModelSpec(_natively(engine_options))  # this refuses a model that has no such file
        return peer
    if peer == "auto":
        if uses_features:
            peer = "plain"
        elif generates:
            peer = "generate"
        elif model_spec.model.pooling.declared and find_spec("sentence_transformers"):
            peer = "sentence-transformers"
        else:
            peer = None
    peer_generates = peer != "sentence-transformers"
    if peer and peer_generates != generates:
        raise InputError(f"the peer {peer} cannot run a model that is loaded to {model_spec.model.task}")
    return peer


def _without_features(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if not name.startswith(_FEATURE_OPTION_PREFIXES)}


def _natively(options: dict[str, Any]) -> dict[str, Any]:
    return options | {"model_impl": "native", "enable_torch_compile": False}


def _environment(model_spec: ModelSpec) -> dict[str, Any]:
    return hardware(device_name(model_spec.device)) | library_versions()


def _make_task(model_spec: ModelSpec, engine_options: dict[str, Any], workloads: dict[str, Any]) -> Task:
    return {
        "options": engine_options,
        "device": str(model_spec.device),
        "dtype": dtype_name(model_spec.dtype),
        "workloads": workloads,
    }


class _TextBenchmark:
    """One run of `bench engine` on text workloads, and the reports that it has gathered so far.

    `user_options` are recorded in the results. `engine_options` are the same with the model resolved.
    """

    def __init__(
        self,
        model_spec: ModelSpec,
        user_options: dict[str, Any],
        engine_options: dict[str, Any],
        peer: str | None,
        profile: Path | None,
        times_startup: bool,
    ) -> None:
        self.model_spec = model_spec
        self.user_options = user_options
        self.engine_options = engine_options
        self.peer = peer
        self.peer_label = peer if peer in ("plain", "native") else "transformers"
        self.profile = profile
        self.times_startup = times_startup
        self.generates = model_spec.model.task == "generate"
        self.contender = "tritium" if self.generates else "encode"

        # By workload name.
        self.requests: dict[str, Requests] = {}
        self.descriptions: dict[str, Any] = {}
        self.timed_workloads: dict[str, TimedWorkload] = {}
        # By repeat.
        self.ceilings: list[Ceilings] = []
        self.reports: list[Report] = []
        self.peer_reports: list[Report] = []
        self.cold_reports: list[Report] = []

    def add_workload(self, workload: Workload) -> None:
        """Tokenize a workload, and check that the peer can run it."""
        name = workload.name
        requests = self.model_spec.requests(workload)
        arrivals = [line.arrival_s for line in workload.lines]
        self.requests[name] = requests
        self.descriptions[name] = describe(self.model_spec.description, requests, arrivals, workload.temperature)

        if workload.num_allowed_tokens and (self.peer not in (None, "plain") or self.profile):
            raise InputError(f"the workload {name} runs beside the peer plain or none, and has no profile")
        if not self.generates and all("prompt" in line.source for line in workload.lines):
            texts = [TimedRequest(line.source["prompt"], output_len=0) for line in workload.lines]
            self.timed_workloads[name] = TimedWorkload(texts)
            return
        if self.peer == "sentence-transformers":
            raise InputError(f"sentence-transformers takes text, and workload {name} has none; use --peer none")
        timed_requests = [
            TimedRequest(prompt_ids, output_len, arrival_s)
            for (prompt_ids, output_len), arrival_s in zip(requests, arrivals, strict=True)
        ]
        self.timed_workloads[name] = TimedWorkload(timed_requests, workload.temperature, workload.num_allowed_tokens)

    def run(self, repeats: int, log: Callable[[str], None], save: Callable[[Results], None]) -> Results:
        """Run tritium and the peer alternately, then the cold start and the profile."""
        device = self.model_spec.device
        task = _make_task(self.model_spec, self.engine_options, self.timed_workloads)
        startup_task: Task = task | {"workloads": {}}
        # Without torch.compile, a CPU builds its kernels once, in seconds.
        builds_kernels = device.type == "cuda" or self.model_spec.options.enable_torch_compile
        times_cold_start = self.times_startup and builds_kernels
        if times_cold_start:
            log("filling the kernel caches")
            run_fresh(self.contender, startup_task)

        peer = self.peer
        for repeat in range(1, repeats + 1):
            log(f"repeat {repeat} of {repeats}")
            self.ceilings.append(measure_ceilings(device, self.model_spec.dtype))
            torch.cuda.empty_cache()
            self.reports.append(run_fresh(self.contender, task))
            if repeat == 1:
                save(self._results())  # the peer may take longer than the caller can wait
            if peer:
                try:
                    self.peer_reports.append(self._run_peer(peer, task))
                except EngineError as error:
                    log(f"nothing for {peer}: {error}")  # tritium's own figures are still worth having
                    peer = None
                    self.peer_reports = []
            save(self._results())

        if times_cold_start:
            log("starting with empty kernel caches")
            with tempfile.TemporaryDirectory() as empty_folder:
                empty_caches = {"TRITON_CACHE_DIR": empty_folder, "TORCHINDUCTOR_CACHE_DIR": empty_folder}
                self.cold_reports.append(run_fresh(self.contender, startup_task, empty_caches))
        if self.profile:
            report = run_fresh("profile", task | {"folder": str(self.profile)})
            log("traces: " + ", ".join(report["traces"]))
        return self._results()

    def _run_peer(self, peer: str, task: Task) -> Report:
        if peer == "plain":
            return run_fresh(self.contender, task | {"options": _without_features(self.engine_options)})
        if peer == "native":
            return run_fresh(self.contender, task | {"options": _natively(self.engine_options)})
        return run_fresh(peer, task)

    def _results(self) -> Results:
        """Return the results of the processes that have run so far."""
        metrics = list(engine_metrics.ceiling_metrics(self.ceilings))
        if self.times_startup:
            metrics += engine_metrics.startup_metrics(
                self.reports, self.cold_reports, self.peer_reports, self.peer_label
            )
        metrics += engine_metrics.memory_metrics(self.reports)
        for name in self.requests:
            metrics += self._workload_metrics(name)

        stats = self.reports[0]["stats"]
        observed = {
            "kernels": stats["kernels"],
            "tuning": stats["tuning"],
            "output_digests": {name: output_digests(name, self.reports) for name in self.requests},
        }
        if self.peer == "plain" and self.peer_reports:
            observed["plain_digests"] = {name: output_digests(name, self.peer_reports) for name in self.requests}
        recorded_options = {"model_path": DEFAULT_MODEL} | self.user_options | {"peer": self.peer or "none"}
        return Results("engine", _environment(self.model_spec), recorded_options, self.descriptions, metrics, observed)

    def _workload_metrics(self, name: str) -> list[Metric]:
        """Return the metrics of one workload."""
        runs = runs_of(name, self.reports)
        peer_runs = runs_of(name, self.peer_reports)
        unit = "tokens/s" if self.generates else "prompts/s"
        metrics = list(engine_metrics.throughput_metrics(name, unit, runs, peer_runs, self.peer_label))
        metrics += engine_metrics.latency_metrics(name, runs)
        if Layout.of(self.model_spec.options).size == 1:  # the roofline and the busy time are one device's
            metrics += engine_metrics.utilisation_metrics(name, runs, self._roofline_seconds(name))

        # What a late request finds in the cache depends on how far the others have got, so then it is not exact.
        all_arrive_at_once = not any(request.arrival_s for request in self.timed_workloads[name].requests)
        cached_tokens = [run["cached_tokens"] for run in runs]
        metrics.append(Metric(f"{name}.cached_tokens", "tokens", "higher", cached_tokens, exact=all_arrive_at_once))
        if self.model_spec.options.speculative_algorithm:
            metrics.append(Metric(f"{name}.accept_length", "tokens", "higher", [run["accept_length"] for run in runs]))
        return metrics

    def _roofline_seconds(self, name: str) -> list[float]:
        """Return the workload's least possible time under each repeat's ceilings."""
        spec = self.model_spec
        linear_kernels = self.reports[0]["stats"]["kernels"].get("linear", "").split("+")
        packs_weights = "native" in linear_kernels or "fbgemm" in linear_kernels
        weight_dtype = stored_dtype(spec.config) if packs_weights else spec.dtype
        steps = ideal_steps(spec.model, spec.config.get_text_config(), self.requests[name], weight_dtype.itemsize)
        return [sum(ceiling.seconds(step) for step in steps) for ceiling in self.ceilings]


def _bench_images(
    model_spec: ModelSpec,
    user_options: dict[str, Any],
    engine_options: dict[str, Any],
    repeats: int,
    with_peer: bool,
    log: Callable[[str], None],
) -> Results:
    """Time the image workload on tritium and, `with_peer`, on transformers."""
    name = _IMAGE_WORKLOAD
    workload = images.ImageWorkload(list(range(images.NUM_REQUESTS)), images.OUTPUT_LEN)
    task = _make_task(model_spec, engine_options, {name: workload})
    reports = []
    peer_reports = []
    runs_peer = with_peer
    for repeat in range(1, repeats + 1):
        log(f"repeat {repeat} of {repeats}")
        reports.append(run_fresh("tritium-images", task))
        if runs_peer:
            try:
                peer_reports.append(run_fresh("generate-images", task))
            except EngineError as error:
                log(f"nothing for generate: {error}")
                runs_peer = False
                peer_reports = []

    runs = runs_of(name, reports)
    metrics = [
        *engine_metrics.startup_metrics(reports, [], peer_reports, "transformers"),
        *engine_metrics.memory_metrics(reports),
        *engine_metrics.throughput_metrics(name, "tokens/s", runs, runs_of(name, peer_reports), "transformers"),
        *engine_metrics.image_metrics(name, runs),
    ]
    description = {"model": model_spec.description, "size": list(images.IMAGE_SIZE), "requests": images.NUM_REQUESTS}
    peer = "generate" if with_peer else "none"
    recorded_options = {"model_path": DEFAULT_IMAGE_MODEL} | user_options | {"peer": peer}
    observed = {"output_digests": {name: output_digests(name, reports)}}
    return Results("engine", _environment(model_spec), recorded_options, {name: description}, metrics, observed)
