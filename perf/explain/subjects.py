"""Lists the calls that `tritium explain` reports on: the ops' full-size samples, or a model's keys."""

from collections.abc import Iterator
from fnmatch import fnmatch
from typing import NamedTuple

import torch

from tritium.errors import InputError
from tritium.kernels.catalog import ops
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.registry import Implementation, Inputs, Op, Sample
from tritium.kernels.runtime.target import Target
from tritium.perf.check.calls import takes
from tritium.perf.model_spec import ModelSpec, Requests
from tritium.perf.tune.cases import find_tasks

_CPU = torch.device("cpu")


class Subject(NamedTuple):
    """One implementation of an op on one sample."""

    op: Op
    implementation: Implementation
    sample: Sample


class Selection(NamedTuple):
    """Globs for the names of the ops, implementations and samples to report on."""

    op: str
    implementation: str
    sample: str


def subjects_of_samples(selection: Selection, target: Target) -> Iterator[Subject]:
    """Yield the chosen implementations on their ops' full-size samples, in bfloat16."""
    for op in ops.values():
        if fnmatch(op.name, selection.op) and _implementations(op, selection):
            for sample in op.samples(Inputs(_CPU, torch.bfloat16, full_size=True, shapes_only=True)):
                if fnmatch(sample.name, selection.sample):
                    yield from _subjects(op, sample, selection, target)


def subjects_of_model(selection: Selection, model_spec: ModelSpec, requests: Requests) -> Iterator[Subject]:
    """Yield the chosen implementations on each key of a model. Contexts are as long as the requests' on average."""
    tasks = find_tasks(model_spec, requests)
    op_names = sorted({task.case.op for task in tasks})
    if not any(fnmatch(name, selection.op) for name in op_names):
        raise InputError(f"this model has no keys for --op {selection.op!r}; it has keys for {', '.join(op_names)}")
    for task in tasks:
        case = task.case
        if fnmatch(case.op, selection.op) and fnmatch(str(case.key), selection.sample):
            sample = case.sample(_CPU, meta=True)._replace(name=str(case.key))
            yield from _subjects(task.binding.op, sample, selection, task.binding.target)


def _implementations(op: Op, selection: Selection) -> list[Implementation]:
    """Return the chosen implementations that are written in Triton, and torch's if a GPU runs that by default."""
    chosen = []
    for name, implementation in op.implementations.items():
        is_default = name == "triton" or (name == "torch" and "triton" not in op.implementations)
        if fnmatch(name, selection.implementation) and (is_default or implementation.source.kernels):
            chosen.append(implementation)
    return chosen


def _subjects(op: Op, sample: Sample, selection: Selection, target: Target) -> Iterator[Subject]:
    for implementation in _implementations(op, selection):
        if takes(Binding(op, implementation, target), sample):
            yield Subject(op, implementation, sample)
