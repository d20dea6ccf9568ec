"""Predicts the cases that a filter selects, and a plugin's own kernels, as a result file."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from tritium.compiler.prediction.digest import time_model_digest
from tritium.engine.config.option_fields import check_options
from tritium.engine.config.options import Options
from tritium.errors import InputError, located
from tritium.kernels.catalog import ops
from tritium.kernels.runtime.binding import Binding, Choice
from tritium.kernels.runtime.registry import Implementation, Inputs, Op, Sample
from tritium.kernels.runtime.target import Target, find_target
from tritium.perf import filters
from tritium.perf.check.calls import takes
from tritium.perf.explain.calls import CallPrediction, predict_call, predict_work
from tritium.perf.predicted.cases import DEVICE_NAME, Case, Step, all_cases
from tritium.perf.predicted.tracing import OpCall, Work
from tritium.perf.predicted.work import DTYPE, WorkFinder
from tritium.perf.results import Metric, Results, library_versions
from tritium.plugins import load_plugins

_OPTIONS = {"plugins", "tuning_dir"}
_PLUGIN_FAMILY = "plugin"


class Total(NamedTuple):
    """The predicted time of some work."""

    us_by_call: Counter[str]
    roofline_us: float  # the sum of its op calls' rooflines

    @property
    def us(self) -> float:
        return sum(self.us_by_call.values())


class PredictedCall(NamedTuple):
    """What an engine runs for a call of an op, and how long that should take."""

    label: str  # the op and its tuning key
    choice: Choice
    prediction: CallPrediction


def bench_predicted(options: dict[str, Any], globs: filters.Globs, log: Callable[[str], None]) -> Results:
    """Return the predictions whose names match any of the globs. A case that has no such metric builds nothing."""
    options = check_options(options, Options)
    if unused := options.keys() - _OPTIONS:
        raise InputError(f"the predicted suite has its own shapes and models; it takes no {min(unused)}")
    target = find_target("sm_90")
    load_plugins(options.get("plugins", ()))
    finder = WorkFinder(target, options)

    cases = all_cases()
    plugin_calls = dict(_plugin_calls(target))
    names = [name for case in cases for name in case.metric_names]
    filters.check_each_matches(globs, [*names, *plugin_calls], "prediction; try 'gemm.*' or 'step.*'")

    metrics: list[Metric] = []
    kernels: dict[str, str] = {}
    for case in cases:
        if any(filters.is_selected(name, globs) for name in case.metric_names):
            log(f"predicting {case.prefix}")
            with located(case.prefix):
                metrics += _case_metrics(case, finder, kernels)
    for name, call in plugin_calls.items():
        if filters.is_selected(name, globs):
            log(f"predicting {name.removesuffix('.predicted_us')}")
            with located(name):
                metrics.append(_time_metric(name, _predict_total(Work([call]), target, kernels, f"{_PLUGIN_FAMILY} ")))

    metrics = [metric for metric in metrics if filters.is_selected(metric.name, globs)]
    recorded_options = options | {"filter": filters.recorded(globs)}
    workload = {"predicted_for": DEVICE_NAME}
    environment = library_versions() | {"time_model": time_model_digest()}
    return Results("predicted", environment, recorded_options, workload, metrics, {"kernels": kernels})


def shapes_only() -> Inputs:
    """Return a maker of samples whose integers are filled, and whose floats take no memory."""
    return Inputs(torch.device("cpu"), DTYPE, full_size=True, shapes_only=True)


def predict_op_call(call: OpCall, target: Target) -> PredictedCall:
    """Predict one call with the implementation and configuration that its binding chooses."""
    binding = call.binding
    op = binding.op
    sample = call.make_sample(shapes_only())
    key = op.key(*sample.args)
    choice = binding.choose(key if binding.tunable else None)
    prediction = predict_call(op, choice.implementation, sample, target, choice.config)
    return PredictedCall(f"{op.name} {key}", choice, prediction)


def _case_metrics(case: Case, finder: WorkFinder, kernels: dict[str, str]) -> Iterator[Metric]:
    """Yield a case's time, and each time that it is compared with divided by it."""
    label_prefix = "deterministic " if case.fastest_subject else ""  # its keys are also those of the fastest mode
    total = _predict_total(finder.find(case.subject), finder.target, kernels, label_prefix)
    yield _time_metric(f"{case.prefix}.predicted_us", total)

    other_times = {}
    if case.published_us:
        other_times["published"] = case.published_us
    if case.shows_roofline:
        subject = case.subject
        other_times["roofline"] = finder.step_roofline_us(subject) if isinstance(subject, Step) else total.roofline_us
    if case.even_subject:
        other_times["even"] = _predict_total(finder.find(case.even_subject), finder.target, kernels).us
    if case.fastest_subject:
        other_times["fastest"] = _predict_total(finder.find(case.fastest_subject), finder.target, kernels).us
    for name, other_us in other_times.items():
        yield Metric(f"{case.prefix}.vs_{name}", "x", "higher", [round(other_us / total.us, 4)], exact=True)


def _time_metric(name: str, total: Total) -> Metric:
    parts = {label: round(us, 2) for label, us in total.us_by_call.items()}
    return Metric(name, "us", "lower", [round(total.us, 2)], exact=True, parts=parts)


def _predict_total(work: Work, target: Target, kernels: dict[str, str], label_prefix: str = "") -> Total:
    """Return the sum of the work's calls, which run one after another. `kernels` gets what each op call runs."""
    us_by_call = Counter[str]()
    roofline_us = 0.0
    for call in work.op_calls:
        label, choice, prediction = predict_op_call(call, target)
        us_by_call.update({label: call.count * prediction.us})
        roofline_us += call.count * prediction.roofline_us
        kernels[label_prefix + label] = _describe(choice.implementation, prediction)

    with torch.inference_mode():
        for torch_call in work.torch_calls:
            for part in predict_work(torch_call, target):
                us_by_call.update({f"torch's {part.facts.name}": part.timing.us})
    return Total(us_by_call, roofline_us)


def _describe(implementation: Implementation, prediction: CallPrediction) -> str:
    """Return a call's configuration and its kernels' largest resources, which a comparison shows if they differ."""
    settings = [f"{axis}={value}" for axis, value in prediction.config.items()]
    description = " ".join([implementation.name, *settings])
    builds = [part.build for part in prediction.parts if part.build]
    if not builds:
        return description
    registers = max(build.registers for build in builds)
    shared_bytes = max(build.shared_bytes for build in builds)
    spilled_bytes = max(build.spilled_bytes for build in builds)
    return f"{description}; {registers} registers, {shared_bytes} bytes shared, {spilled_bytes} spilled"


def _plugin_calls(target: Target) -> Iterator[tuple[str, OpCall]]:
    """Yield a metric's name and a call for each plugin's Triton implementation, on each full-size sample that it takes.

    An engine runs such an implementation only where a tuning table chooses it, so the cases may never reach it.
    """
    for op in ops.values():
        for implementation in op.implementations.values():
            is_built_in = implementation.function.__module__.startswith("tritium.")
            if not is_built_in and implementation.source.kernels:
                yield from _sample_calls(op, implementation, target)


def _sample_calls(op: Op, implementation: Implementation, target: Target) -> Iterator[tuple[str, OpCall]]:
    binding = Binding(op, implementation, target)
    name_counts = Counter[str]()
    for sample in op.samples(shapes_only()):
        name_counts[sample.name] += 1
        if takes(binding, sample):
            occurrence = name_counts[sample.name]
            name = sample.name if occurrence == 1 else f"{sample.name} ({occurrence})"
            call = OpCall(binding, _returning(sample))
            yield f"{_PLUGIN_FAMILY}.{op.name}/{implementation.name}/{name}.predicted_us", call


def _returning(sample: Sample) -> Callable[[Inputs], Sample]:
    return lambda make: sample
