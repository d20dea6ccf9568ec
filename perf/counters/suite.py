"""Runs the sections of `tritium bench counters` that a filter selects, and collects their metrics."""

from collections.abc import Callable, Sequence
from typing import Any

from tritium.errors import InputError
from tritium.kernels.runtime.target import find_target
from tritium.perf import filters
from tritium.perf.bench.workloads import describe, load_workloads, with_model
from tritium.perf.counters.device import CountingDevice
from tritium.perf.counters.ranks import rank_counters
from tritium.perf.counters.steps import CountedEngine
from tritium.perf.model_spec import ModelSpec
from tritium.perf.results import Metric, Results, library_versions

DEFAULT_MODEL = "llama-3.1-8b"
_REFUSED_OPTIONS = (
    "device",
    "kernel_backend",
    "attention_backend",
    "tuning_dir",
    "max_total_tokens",
    "mem_fraction_static",
)


def bench_counters(
    options: dict[str, Any], workloads: Sequence[str], globs: filters.Globs, log: Callable[[str], None]
) -> Results:
    """Return the counters whose names match any of the globs. Sections that they cannot match do not run."""
    _check_options(options)
    target = find_target("sm_90")
    from tritium.perf.counters.kernels import build_counters, byte_counters  # these import Triton
    from tritium.perf.counters.latent import latent_counters
    from tritium.perf.counters.recurrent import recurrent_counters
    from tritium.perf.counters.sparse import sparse_counters

    def start_section(section: str) -> bool:
        """Return whether the section should run, and log its name if so."""
        if not any(filters.may_match(glob, f"{section}.") for glob in filters.as_list(globs)):
            return False
        log(f"counting {section}")
        return True

    model_spec = ModelSpec(with_model(options, DEFAULT_MODEL), target)
    if not model_spec.model.capturable:
        raise InputError(f"the counters need a native model file, and {model_spec.checkpoint.architecture} has none")
    requests_by_workload = {
        workload.name: model_spec.requests(workload)
        for workload in load_workloads(workloads, model_spec.limits.vocab_size)
    }

    metrics: list[Metric] = []
    device = CountingDevice()
    with device.installed():
        engine = CountedEngine(model_spec, device)
        if start_section("step"):
            metrics += engine.step_counters()
        if engine.runner.model.generates and start_section("host"):
            metrics += engine.host_counters()
        if start_section("work"):
            for name, requests in requests_by_workload.items():
                metrics += engine.work_counters(name, requests)
        if start_section("compile"):
            metrics += engine.compile_counters()
        step_launches = engine.step_launches()

    # Some sections bring models of their own, so they say nothing about a model that the user names.
    is_default_model = "model_path" not in options
    if is_default_model and start_section("ranks"):
        metrics += rank_counters(target)
    if is_default_model and start_section("sparse"):
        metrics += sparse_counters()
    if start_section("bytes"):
        metrics += byte_counters()
    if is_default_model and start_section("latent"):
        metrics += latent_counters(target)
    if is_default_model and start_section("recurrent"):
        metrics += recurrent_counters()
    if start_section(target.name):
        metrics += build_counters(step_launches, target)

    names = [metric.name for metric in metrics]
    filters.check_each_matches(globs, names, "counter; try 'step.*' or 'bytes.attention*'")
    metrics = [metric for metric in metrics if filters.is_selected(metric.name, globs)]
    descriptions = {name: describe(model_spec.description, requests) for name, requests in requests_by_workload.items()}
    recorded_options = {"model_path": DEFAULT_MODEL} | options | {"filter": filters.recorded(globs)}
    details = {"kernels": model_spec.kernels.chosen()}
    return Results("counters", library_versions(), recorded_options, descriptions, metrics, details)


def _check_options(options: dict[str, Any]) -> None:
    """Refuse the engine options that the counters cannot honour."""
    for name in _REFUSED_OPTIONS:
        if name in options:
            raise InputError(
                f"the counters are of the default Triton path on sm_90 with a pool of their own: no {name}"
            )
    if options.get("pp_size", 1) != 1:
        raise InputError("the counters follow one rank through whole steps: no pp_size; `ranks.*` has a pipeline's")
