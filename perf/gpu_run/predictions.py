"""Times the op calls behind `bench predicted`, and records each one's predicted time beside the measured one.

The result file is rewritten after each call, so a run that is cut short keeps what it had.
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tritium.compiler.streams import stream_for
from tritium.engine.config.resolve import choose_device
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import find_target
from tritium.kernels.runtime.tuning import device_name
from tritium.perf import filters
from tritium.perf.check.calls import bound_call
from tritium.perf.predicted.cases import DEVICE_NAME, all_cases
from tritium.perf.predicted.suite import predict_op_call
from tritium.perf.predicted.tracing import OpCall
from tritium.perf.predicted.work import DTYPE, WorkFinder
from tritium.perf.results import Metric, Results, hardware, library_versions, write_results
from tritium.perf.timing import Rotation, Timer

_MEASUREMENTS = 7


def record_predictions(globs: Sequence[str], device: torch.device, output: Path, seconds: float) -> None:
    """Time and predict the calls of the cases that match the globs. No call starts after `seconds`."""
    deadline = time.monotonic() + seconds
    stream_for(device)
    finder = WorkFinder(find_target("sm_90"), {})
    environment = hardware(device_name(device)) | library_versions()
    results = Results("predictions", environment, {}, {"predicted_for": DEVICE_NAME}, [])

    call_metrics: list[Metric] = []
    errors: list[float] = []
    for case_name, call in _calls(finder, globs):
        if time.monotonic() > deadline:
            print(f"the time is up; {case_name} is unfinished")
            break
        label, choice, prediction = predict_op_call(call, finder.target)
        name = f"{case_name}/{label}"
        measured_us = _measure(call, device)
        errors.append(abs(prediction.us / measured_us - 1))
        print(f"{name}: predicted {prediction.us:.1f} us, measured {measured_us:.1f} us")

        results.observed[name] = {
            "implementation": choice.implementation.name,
            "config": dict(prediction.config),
            "kind": prediction.kind,
            "bound": prediction.bound,
            "calls": call.count,
        }
        call_metrics.append(Metric(f"{name}.predicted_us", "us", "lower", [prediction.us], exact=True))
        call_metrics.append(Metric(f"{name}.measured_us", "us", "lower", [measured_us]))
        results.metrics = [*call_metrics, *_error_metrics(errors)]
        write_results(output, results)


def _calls(finder: WorkFinder, globs: Sequence[str]) -> Iterator[tuple[str, OpCall]]:
    """Yield each op call of the cases that match, with a name for its case."""
    cases = {case.prefix: case for case in all_cases()}
    filters.check_each_matches(globs, cases, "case")
    for prefix, case in cases.items():
        if filters.is_selected(prefix, globs):
            # Two calls of a step may share a tuning key, so each gets its number.
            for number, call in enumerate(finder.find(case.subject).op_calls):
                yield f"{prefix}/{number}", call


@torch.no_grad()
def _measure(call: OpCall, device: torch.device) -> float:
    """Return the median microseconds of a call on cold inputs, inside a CUDA graph, as the prediction assumes."""
    binding = call.binding
    sample = call.make_sample(Inputs(device, DTYPE, full_size=True))
    rotation = Rotation(binding.op, sample, device)
    timer = Timer(rotation, partial(bound_call, binding), capture=sample.kind in binding.default.captures)
    return 1e6 * timer.median(_MEASUREMENTS)


def _error_metrics(errors: list[float]) -> list[Metric]:
    """Return how many calls were compared, and the median and 90th percentile of |predicted / measured - 1|."""
    median_error, p90_error = 100 * np.quantile(errors, [0.5, 0.9])
    return [
        Metric("prediction.calls", "calls", "higher", [len(errors)]),
        Metric("prediction.median_error", "%", "lower", [float(median_error)]),
        Metric("prediction.p90_error", "%", "lower", [float(p90_error)]),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--filter", action="append", default=[], help="A glob over FAMILY.CASE; may be repeated.")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="No call starts after this long.")
    arguments = parser.parse_args()
    record_predictions(arguments.filter, choose_device(arguments.device), arguments.output, arguments.seconds)
