"""Finds what there is to tune: the op calls that a model makes, and how often a workload makes each of them."""

import json
from collections import Counter
from collections.abc import Hashable, Iterator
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
from torch.utils._pytree import tree_map_only

from tritium.batch.params import SamplingParams
from tritium.batch.request import Request
from tritium.batch.scheduler import Scheduler
from tritium.batch.tables import Shape
from tritium.compiler.buckets import Buckets
from tritium.engine.worker.dtypes import stored_dtype
from tritium.engine.worker.startup import choose_buckets
from tritium.engine.worker.warm_up import WarmUp
from tritium.kernels.catalog import ops
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.language import cdiv, next_power_of_2
from tritium.kernels.runtime.registry import Cost, Implementation, Inputs, Key, Sample, bindings
from tritium.perf.bench.workloads import Requests
from tritium.perf.model_spec import ModelSpec

_CPU = torch.device("cpu")
_ODD_CONTEXT_LEN = 333
# By device type: the long context at which a winner is also timed, and the limit on cached tokens in that sample.
_LONG_CONTEXT_LEN = {"cuda": 16384, "cpu": 2048}
_MAX_CACHED_TOKENS = {"cuda": 1 << 20, "cpu": 1 << 15}


class TensorSpec(NamedTuple):
    """A tensor argument of a traced call, without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Case:
    """One key of one op, with everything that another process needs to make its input tensors."""

    op: str
    key: Key
    args: tuple[Any, ...] | int  # the arguments of a traced call, or the index of one of the op's own samples
    dtype: torch.dtype
    stored_dtype: torch.dtype
    context_len: int
    mixed: bool = False  # whether the requests differ in length
    shared_prefix_len: int = 0

    def __str__(self) -> str:
        return f"{self.op} {self.key}"

    def sample(self, device: torch.device, meta: bool = False) -> Sample:
        """Make the op's inputs. With `meta`, only their shapes are needed."""
        op = ops[self.op]
        inputs = Inputs(
            device,
            self.dtype,
            full_size=True,
            shapes_only=meta,
            context=self.context_len,
            mixed=self.mixed,
            shared=self.shared_prefix_len,
            stored_dtype=self.stored_dtype,
        )
        if isinstance(self.args, int):
            return next(islice(op.samples(inputs), self.args, None))
        meta_args = [
            torch.empty(arg.shape, dtype=arg.dtype, device="meta") if isinstance(arg, TensorSpec) else arg
            for arg in self.args
        ]
        return op.realize(inputs, *meta_args)


class Candidate(NamedTuple):
    """One implementation of an op with one configuration."""

    implementation: str
    config: tuple[tuple[str, int], ...]  # (tuning axis, value) pairs
    source: str  # a digest of the implementation's code, so that an edit makes a new candidate

    @property
    def id(self) -> str:
        """The name under which the journal stores this candidate."""
        identity = json.dumps([self.implementation, sorted(self.config), self.source])
        return sha256(identity.encode()).hexdigest()[:12]

    def __str__(self) -> str:
        settings = [f"{axis}={value}" for axis, value in self.config]
        return " ".join([self.implementation, *settings])


class Candidates(NamedTuple):
    """All the candidates for one case."""

    heuristic: list[Candidate]  # each implementation as it configures itself untuned; the op's default comes first
    others: list[Candidate]  # every other configuration in their search spaces

    @property
    def default(self) -> Candidate:
        """The candidate that the engine uses without a tuning table."""
        return self.heuristic[0]

    @property
    def all(self) -> list[Candidate]:
        return [*self.heuristic, *self.others]


@dataclass
class Task:
    """A case to tune, with what the model and the workload require of its winner."""

    case: Case
    binding: Binding
    graph_kinds: set[str]  # the kinds of step ("uniform", "ragged") whose CUDA graphs hold this call
    max_context_len: int  # the longest context at which it is worth timing
    calls: int = 0  # how often the workload makes this call
    odd: Case | None = None  # the smallest size with the same key, which is no multiple of any tile

    @property
    def default(self) -> Implementation:
        """The implementation that the engine uses for this case without a tuning table."""
        return self.binding.default_for(self.case.key)

    @cached_property
    def depends_on_context(self) -> bool:
        """Whether the op's work grows with the context length, as attention's does."""
        longer = replace(self.case, context_len=2 * self.case.context_len + 2)
        return self.cost() != self.cost(longer)

    @property
    def timed_as(self) -> str:
        """The name under which the journal stores this task's timings. It has the context if that matters."""
        if not self.depends_on_context:
            return str(self.case)
        name = f"{self.case} context={self.case.context_len}"
        if self.case.shared_prefix_len:
            name += f" shared={self.case.shared_prefix_len}"
        return name

    @property
    def long(self) -> Case | None:
        """The same case at a long context, with requests of mixed lengths. None if the context does not matter.

        One key serves every context length, so its winner must not lose to the default there.
        """
        if not self.depends_on_context:
            return None
        context_len = max(self.max_context_len, self.case.context_len)
        return replace(self.case, context_len=context_len, mixed=True, shared_prefix_len=0)

    def cost(self, case: Case | None = None) -> Cost:
        """Return the bytes and FLOPs of one call of `case`, by default this task's own."""
        sample = (case or self.case).sample(_CPU, meta=True)
        return self.binding.op.cost(*sample.args)

    def candidates(self) -> Candidates:
        """Return every configuration of every implementation that may serve this case."""
        required_args = self.case.sample(_CPU, meta=True).args[: self.binding.op.required]
        candidates = Candidates(heuristic=[], others=[])
        for implementation in sorted(self.binding.candidates.values(), key=lambda rival: rival is not self.default):
            if not self._may_use(implementation):
                continue
            name = implementation.name
            digest = implementation.source.digest
            untuned_config = implementation.configure(self.binding.target, *required_args)
            candidates.heuristic.append(Candidate(name, tuple(untuned_config.items()), digest))
            for config in implementation.space or ():
                if config != untuned_config:
                    candidates.others.append(Candidate(name, tuple(config.items()), digest))
        return candidates

    def _may_use(self, implementation: Implementation) -> bool:
        if implementation is self.binding.default:
            return True
        # A faster kernel that costs a step its graph would make the engine slower.
        if not self.graph_kinds <= set(implementation.captures):
            return False
        # A plugin's implementation is exempt from this rule: its author always wants to see it timed.
        is_built_in = implementation.function.__module__.startswith("tritium.")
        if is_built_in and self.binding.leaves_native_graph(implementation, self.case.key):
            return False
        return implementation.serves(self.binding.target, self.case.key)


class _Call(NamedTuple):
    """One traced call of a tunable op."""

    binding: Binding
    key: Key
    args: tuple[Any, ...]


class _CallTracer(TorchDispatchMode):
    """Records the calls of tritium's ops while it is active, on the meta device."""

    def __init__(self) -> None:
        super().__init__()
        self.recorded: list[tuple[Binding, tuple[Any, ...]]] = []
        self.results: dict[Hashable, Any] = {}  # by the op and its arguments' shapes

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.namespace != "tritium":
            return function(*args, **kwargs or {})
        *op_args, binding_id = args
        self.recorded.append((bindings[binding_id], tuple(op_args)))

        # An op's reference gives the shapes of its results. That is slow, and every layer repeats the same calls.
        signature = function, *map(_signature, op_args)
        if signature not in self.results:
            self.results[signature] = function(*args, **kwargs or {})
        return tree_map_only(Tensor, _new_like, self.results[signature])

    def take(self) -> Iterator[_Call]:
        """Return the tunable calls that were recorded since the last `take`."""
        recorded = self.recorded
        self.recorded = []
        return (_Call(binding, binding.op.key(*args), args) for binding, args in recorded if binding.tunable)


def _new_like(tensor: Tensor) -> Tensor:
    """Return what `empty_like` does. On the meta device that runs in Python, and is far slower."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _signature(argument: Any) -> Hashable:
    """Return all that the shapes of an op's results can depend on in one argument."""
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.dtype
    if isinstance(argument, list):
        return tuple(map(_signature, argument))
    return argument


@torch.inference_mode()
def find_tasks(model_spec: ModelSpec, requests: Requests, unpadded: bool = False) -> list[Task]:
    """Return a task for every key that this engine can use, and for the samples of plugin ops that it never calls.

    `unpadded` adds the keys of small steps that run only without graphs, since a graph pads them to a larger key.
    """
    finder = _TaskFinder(model_spec, requests)
    with finder.tracer:
        finder.trace_every_key(finder.buckets)
        if unpadded:
            finder.trace_every_key(Buckets(model_spec.limits, 0, 0))
        finder.mark_graph_kinds()
        finder.add_odd_sizes()
        finder.count_workload_calls()
    finder.add_uncalled_plugin_ops()
    return [finder.tasks[name] for name in sorted(finder.tasks)]


class _TaskFinder:
    """Collects tasks by tracing dry runs of the model on the meta device. Each public method is one phase."""

    def __init__(self, model_spec: ModelSpec, requests: Requests) -> None:
        self.model_spec = model_spec
        self.step_counts, self.context_len = _simulate_workload(model_spec, requests)
        self.shared_prefix_len = 0
        if len(requests) > 1 and not model_spec.options.disable_radix_cache:
            self.shared_prefix_len = len(commonprefix([prompt_ids for prompt_ids, _ in requests]))  # noqa: RUF071
        self.buckets = choose_buckets(model_spec.options, model_spec.limits, model_spec.device)
        self.warm_up = WarmUp(model_spec.runner(buckets=self.buckets))
        # A table outlives the options that it was tuned with, so it must suit graphs even if these switch them off.
        with_graphs = replace(model_spec.options, disable_cuda_graph=False)
        self.graph_buckets = choose_buckets(with_graphs, model_spec.limits, model_spec.device)
        self.tracer = _CallTracer()
        self.tasks: dict[tuple[str, Key], Task] = {}

    def trace_every_key(self, buckets: Buckets) -> None:
        """Add a task for each call that the engine's warm-up makes with these buckets."""
        for _ in WarmUp(self.warm_up.runner, buckets).dry_run_all():
            pass
        for call in self.tracer.take():
            self._task_for(*call)

    def mark_graph_kinds(self) -> None:
        """Note for each task which kinds of CUDA graph hold its call."""
        graph_shapes = self.graph_buckets.shapes()
        one_of_each_class = {(next_power_of_2(shape.tokens), shape.uniform): shape for shape in graph_shapes}
        for shape in one_of_each_class.values():
            self.warm_up.dry_run(shape)
            for call in self.tracer.take():
                self._task_for(*call).graph_kinds.add("uniform" if shape.uniform else "ragged")

        self.warm_up.dry_run_extra_shapes()
        for call in self.tracer.take():
            task = self._task_for(*call)
            if graph_shapes:
                task.graph_kinds.add("ragged")

    def add_odd_sizes(self) -> None:
        """Give each task a case of 2**n + 1 tokens, which shows faults in a kernel's handling of a partial tile."""
        limits = self.model_spec.limits
        for power in range(1, (limits.step_tokens - 1).bit_length()):
            num_tokens = 2**power + 1
            self.warm_up.dry_run(self.buckets.shape(num_tokens, uniform=False))
            self.warm_up.dry_run_head(num_tokens)
            if num_tokens <= limits.rows:
                self.warm_up.dry_run(self.buckets.shape(num_tokens, uniform=True))
                self.warm_up.dry_run_sampling([num_tokens])
            for call in self.tracer.take():
                task = self.tasks.get((call.binding.op.name, call.key))
                if task and not task.odd:
                    odd_args = _without_values(call.args)
                    task.odd = replace(task.case, args=odd_args, context_len=_ODD_CONTEXT_LEN, mixed=True)

    def count_workload_calls(self) -> None:
        """Count how often the workload's steps make each task's call."""
        for shape, num_steps in self.step_counts.items():
            self.warm_up.dry_run(self.buckets.fit(shape.tokens, shape.requests) if shape.uniform else shape)
            for call in self.tracer.take():
                if task := self.tasks.get((call.binding.op.name, call.key)):
                    task.calls += num_steps

    def add_uncalled_plugin_ops(self) -> None:
        """Add tasks for the ops that plugins declare and the model does not call, from the ops' own samples."""
        kernels = self.model_spec.kernels
        called_names = {name for name, _ in kernels.bound}
        for name, op in ops.items():
            if name in called_names or op.reference.__module__.startswith("tritium."):
                continue
            binding = kernels.bind(op)
            if not binding.tunable:
                continue
            inputs = Inputs(_CPU, self.model_spec.dtype, full_size=True, shapes_only=True)
            for index, sample in enumerate(op.samples(inputs)):
                if not op.used(sample.args):
                    self._task_for(binding, op.key(*sample.args), index)

    def _task_for(self, binding: Binding, key: Key, args: tuple[Any, ...] | int) -> Task:
        """Return the task for this op and key, and make it if there is none yet."""
        name = binding.op.name
        if (name, key) in self.tasks:
            return self.tasks[name, key]
        spec = self.model_spec
        case = Case(
            name,
            key,
            args if isinstance(args, int) else _without_values(args),
            spec.dtype,
            stored_dtype(spec.config),
            self.context_len,
            shared_prefix_len=self.shared_prefix_len,
        )
        affordable_len = _MAX_CACHED_TOKENS[spec.device.type] // min(key.tokens, 256)
        max_context_len = min(spec.limits.max_len, _LONG_CONTEXT_LEN[spec.device.type], affordable_len)
        self.tasks[name, key] = Task(case, binding, graph_kinds=set(), max_context_len=max_context_len)
        return self.tasks[name, key]


def _without_values(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return a call's arguments in a hashable form, with a `TensorSpec` in place of each tensor."""
    specs: list[Any] = []
    for arg in args:
        if isinstance(arg, Tensor):
            specs.append(TensorSpec(tuple(arg.shape), arg.dtype))
        elif isinstance(arg, list):
            specs.append(tuple(arg))
        else:
            specs.append(arg)
    return tuple(specs)


def _simulate_workload(model_spec: ModelSpec, requests: Requests) -> tuple[Counter[Shape], int]:
    """Run the real scheduler on the workload, without a model.

    Return the number of steps of each shape, rounded up to powers of two, and the mean length of a running request.
    """
    limits = model_spec.limits
    workload_pages = sum(cdiv(len(ids) + output_len, limits.page_size) + 1 for ids, output_len in requests)
    full_batch_pages = (limits.rows + 1) * (cdiv(limits.max_len, limits.page_size) + 1)
    num_pages = min(workload_pages, full_batch_pages)
    cache_prefixes = not model_spec.options.disable_radix_cache
    scheduler = Scheduler(limits, [num_pages] * len(limits.windows), cache_prefixes=cache_prefixes)
    for prompt_ids, output_len in requests:
        scheduler.add(Request(np.array(prompt_ids, np.int32), SamplingParams(max_new_tokens=output_len)))

    step_counts = Counter[Shape]()
    total_seq_len = 0
    total_requests = 0
    while plan := scheduler.plan():
        num_tokens = int(plan.query_lens.sum())
        num_requests = len(plan.rows)
        is_uniform = num_tokens == num_requests
        padded_requests = min(next_power_of_2(num_requests), limits.rows)
        padded_tokens = padded_requests if is_uniform else min(next_power_of_2(num_tokens), limits.step_tokens)
        step_counts[Shape(padded_tokens, padded_requests, is_uniform)] += 1
        total_seq_len += int(plan.seq_lens.sum())
        total_requests += num_requests
        scheduler.settle(plan, np.zeros(num_requests, np.int32))
    return step_counts, total_seq_len // total_requests
