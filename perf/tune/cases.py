"""What there is to tune: the calls that tracing a model finds, and how often a workload makes each."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from itertools import islice
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tritium.batch.params import SamplingParams
from tritium.batch.request import Request
from tritium.batch.scheduler import Scheduler
from tritium.batch.tables import Shape
from tritium.engine.worker.startup import choose_buckets, stored_dtype
from tritium.engine.worker.warm_up import WarmUp
from tritium.kernels.catalog import ops
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.language import cdiv, next_power_of_2
from tritium.kernels.runtime.registry import Cost, Inputs, Key, Sample, bindings
from tritium.perf.model_spec import ModelSpec

_CPU = torch.device("cpu")
_ODD_CONTEXT = 333
# The long context that a winner is also timed at, and the most cached tokens for that in one sample.
_LONG_CONTEXTS = {"cuda": (16384, 1 << 20), "cpu": (2048, 1 << 15)}


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Case:
    """One key of one op, with all that another process needs to make its tensors."""

    op: str
    key: Key
    args: tuple[Any, ...] | int  # a traced call, or the number of one of the op's own samples
    dtype: torch.dtype
    stored_dtype: torch.dtype
    context: int
    mixed: bool = False
    shared: int = 0

    def __str__(self) -> str:
        return f"{self.op} {self.key}"

    def sample(self, device: torch.device, hollow: bool = False) -> Sample:
        make = Inputs(
            device,
            self.dtype,
            True,
            hollow=hollow,
            context=self.context,
            mixed=self.mixed,
            shared=self.shared,
            stored_dtype=self.stored_dtype,
        )
        if isinstance(self.args, int):
            return next(islice(ops[self.op].samples(make), self.args, None))
        args = (
            torch.empty(a.shape, dtype=a.dtype, device="meta") if isinstance(a, TensorSpec) else a for a in self.args
        )
        return ops[self.op].realize(make, *args)


class Candidate(NamedTuple):
    implementation: str
    config: tuple[tuple[str, int], ...]
    source: str

    @property
    def id(self) -> str:
        return sha256(json.dumps([self.implementation, sorted(self.config), self.source]).encode()).hexdigest()[:12]

    def __str__(self) -> str:
        return " ".join([self.implementation, *(f"{name}={value}" for name, value in self.config)])


@dataclass
class Task:
    case: Case
    binding: Binding
    graphs: set[str]  # the kinds of step whose graphs hold this call
    longest: int  # the longest context that is worth timing it at
    calls: int = 0  # in the workload
    odd: Case | None = None  # the smallest size of its class, which is no multiple of any tile

    @cached_property
    def depends_on_context(self) -> bool:
        return self.cost() != self.cost(replace(self.case, context=2 * self.case.context + 2))

    @property
    def timed_as(self) -> str:
        shared = f" shared={self.case.shared}" * bool(self.case.shared)
        return f"{self.case} context={self.case.context}{shared}" if self.depends_on_context else str(self.case)

    @property
    def long(self) -> Case | None:
        """One key serves every context, so its winner must not lose at a long one, among unlike requests."""
        context = max(self.longest, self.case.context)
        return replace(self.case, context=context, mixed=True, shared=0) if self.depends_on_context else None

    def cost(self, case: Case | None = None) -> Cost:
        return self.binding.op.cost(*(case or self.case).sample(_CPU, hollow=True).args)

    def candidates(self) -> tuple[list[Candidate], list[Candidate]]:
        """Each implementation as its own rule configures it, the default first; and all the other configurations."""
        args, ruled, others = self.case.sample(_CPU, hollow=True).args, [], []
        for each in self.binding.candidates.values():
            # A faster kernel that costs a step its graph would make the engine slower.
            keeps_graphs = self.graphs <= set(each.captures)
            if each.function.__module__.startswith("tritium."):  # a plugin's is always worth timing for its author
                keeps_graphs &= not self.binding.leaves_native_graph(each, self.case.key)
            if each is self.binding.default or (keeps_graphs and each.serves(self.binding.target, self.case.key)):
                rule = each.configure(self.binding.target, *args[: self.binding.op.required])
                ruled.append(Candidate(each.name, tuple(rule.items()), each.source.digest))
                configs = (config for config in each.space or () if config != rule)
                others += [Candidate(each.name, tuple(config.items()), each.source.digest) for config in configs]
        return ruled, others


class _Calls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[Binding, tuple[Any, ...]]] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.namespace == "tritium":
            self.found.append((bindings[args[-1]], args[:-1]))
        return function(*args, **kwargs or {})

    def take(self) -> Iterator[tuple[Binding, Key, tuple[Any, ...]]]:
        found, self.found = self.found, []
        return ((binding, binding.op.key(*args), args) for binding, args in found if binding.tunable)


@torch.inference_mode()
def find_tasks(model_spec: ModelSpec, requests: list[tuple[list[int], int]]) -> list[Task]:
    """Every key that this engine can use, and the samples of plugins' ops that the model does not call."""
    limits = model_spec.limits
    steps, context = _simulate(model_spec, requests)
    is_cached = len(requests) > 1 and not model_spec.options.disable_radix_cache
    shared = len(commonprefix([ids for ids, _ in requests])) if is_cached else 0  # noqa: RUF071
    tasks: dict[tuple[str, Key], Task] = {}
    buckets = choose_buckets(model_spec.options, model_spec.limits, model_spec.device)
    warm_up = WarmUp(model_spec.runner(buckets=buckets))
    # A table outlives the options that it was tuned with, so it must suit graphs even if these switch them off.
    usual = choose_buckets(replace(model_spec.options, disable_cuda_graph=False), model_spec.limits, model_spec.device)

    longest, cached = _LONG_CONTEXTS[model_spec.device.type]

    def task(binding: Binding, key: Key, args: tuple[Any, ...] | int) -> Task:
        if (binding.op.name, key) not in tasks:
            case = Case(
                binding.op.name,
                key,
                args if isinstance(args, int) else _specs(args),
                model_spec.dtype,
                stored_dtype(model_spec.config),
                context,
                shared=shared,
            )
            tasks[binding.op.name, key] = Task(
                case, binding, set(), min(model_spec.limits.max_len, longest, cached // min(key.tokens, 256))
            )
        return tasks[binding.op.name, key]

    with _Calls() as calls:
        for _ in warm_up.dry_run_all():
            pass
        for call in calls.take():
            task(*call)
        for shape in {(next_power_of_2(shape.tokens), shape.uniform): shape for shape in usual.shapes()}.values():
            warm_up.dry_run(shape)
            for call in calls.take():
                task(*call).graphs.add("uniform" if shape.uniform else "ragged")
        warm_up.dry_run_extra_shapes()
        for call in calls.take():
            task(*call).graphs.update({"ragged"} if usual.shapes() else ())
        for tokens in (2**power + 1 for power in range(1, (limits.step_tokens - 1).bit_length())):
            warm_up.dry_run(buckets.shape(tokens, uniform=False))
            warm_up.dry_run_head(tokens)
            if tokens <= limits.rows:
                warm_up.dry_run(buckets.shape(tokens, uniform=True))
                warm_up.dry_run_sampling([tokens])
            for binding, key, args in calls.take():
                if (found := tasks.get((binding.op.name, key))) and not found.odd:
                    found.odd = replace(found.case, args=_specs(args), context=_ODD_CONTEXT, mixed=True)
        for shape, count in steps.items():
            warm_up.dry_run(buckets.fit(shape.tokens, shape.requests) if shape.uniform else shape)
            for binding, key, _ in calls.take():
                if (binding.op.name, key) in tasks:
                    tasks[binding.op.name, key].calls += count

    called = {name for name, _ in model_spec.kernels.bound}
    for op in (
        op for name, op in ops.items() if name not in called and not op.reference.__module__.startswith("tritium.")
    ):
        if (binding := model_spec.kernels.bind(op)).tunable:
            for number, sample in enumerate(op.samples(Inputs(_CPU, model_spec.dtype, True, hollow=True))):
                if not op.used(sample.args):
                    task(binding, op.key(*sample.args), number)
    return [tasks[name] for name in sorted(tasks)]


def _specs(args: tuple[Any, ...]) -> tuple[Any, ...]:
    hashable = (tuple(each) if isinstance(each, list) else each for each in args)
    return tuple(TensorSpec(tuple(each.shape), each.dtype) if isinstance(each, Tensor) else each for each in hashable)


def _simulate(model_spec: ModelSpec, requests: list[tuple[list[int], int]]) -> tuple[Counter[Shape], int]:
    """The real scheduler on the workload: its steps by shape class, and the mean length of a running request."""
    limits, steps, tokens, entries = model_spec.limits, Counter[Shape](), 0, 0
    pages = sum(cdiv(len(ids) + count, limits.page_size) + 1 for ids, count in requests)
    pages = min(pages, (limits.rows + 1) * (cdiv(limits.max_len, limits.page_size) + 1))
    scheduler = Scheduler(
        limits, [pages] * len(limits.windows), cache_prefixes=not model_spec.options.disable_radix_cache
    )
    for ids, count in requests:
        scheduler.add(Request(np.array(ids, np.int32), SamplingParams(max_new_tokens=count)))
    while plan := scheduler.plan():
        total, count = int(plan.query_lens.sum()), len(plan.rows)
        rows = min(next_power_of_2(count), limits.rows)
        steps[
            Shape(rows if total == count else min(next_power_of_2(total), limits.step_tokens), rows, total == count)
        ] += 1
        tokens, entries = tokens + int(plan.seq_lens.sum()), entries + count
        scheduler.settle(plan, np.zeros(count, np.int32))
    return steps, tokens // entries
