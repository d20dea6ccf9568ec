"""Counters of whole steps: the real scheduler and runner drive a full-size model on the counting device."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from tritium.batch.media import Media
from tritium.batch.params import SamplingParams
from tritium.batch.request import Readout, Request
from tritium.batch.tables import Shape
from tritium.compiler.regional import CompiledLayers
from tritium.engine.builder import build_core
from tritium.engine.core.engine_core import EngineCore
from tritium.engine.core.job import Job
from tritium.engine.replica_workers import LocalWorker, ReplicaWorker
from tritium.engine.worker.startup import choose_buckets
from tritium.engine.worker.warm_up import WarmUp
from tritium.errors import InputError
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.runtime.launch import Launch
from tritium.models.model import run_layer
from tritium.perf.bench.workloads import Requests
from tritium.perf.counters.device import CountingDevice, CountingGraph, CountingStream
from tritium.perf.counters.host import PythonWork, count_python_work
from tritium.perf.counters.metric import counter, plain_counter
from tritium.perf.model_spec import ModelSpec
from tritium.perf.results import Metric

_SMALL_BATCH = 8
_LARGE_BATCH = 256
_STEADY_STEPS = 16  # with pages of 16 tokens, each request crosses one page boundary
# The kinds of event that the counting device reports for a step or a workload, with their units.
_EVENT_UNITS = {
    "copies_to_device": "copies",
    "bytes_to_device": "bytes",
    "copies_to_host": "copies",
    "bytes_to_host": "bytes",
    "replays": "replays",
    "launches": "launches",
    "launches_in_graphs": "launches",
    "matrix_flops": "flops",
    "syncs": "syncs",
}


class CountedEngine:
    """A runner on the counting device, with a method for each section of counters.

    Build it and use it inside `device.installed()`.
    """

    def __init__(self, model_spec: ModelSpec, device: CountingDevice) -> None:
        self.model_spec = model_spec
        self.device = device
        self.limits = model_spec.limits
        if self.limits.rows < _LARGE_BATCH or self.limits.max_len < 128:
            raise InputError(
                f"the counters need max_running_requests={_LARGE_BATCH} and a context of 128 tokens, or more"
            )
        self.buckets = choose_buckets(model_spec.options, self.limits, model_spec.device)
        self.runner = model_spec.runner(CountingStream(device), self.buckets)
        WarmUp(self.runner).capture_graphs(partial(CountingGraph, device))

    def step_counters(self) -> Iterator[Metric]:
        """Yield `step.*`: what the device does in a steady decode step."""
        if self.runner.model.generates:
            core = self._decoding_core(_SMALL_BATCH)
            with self.device.counting() as counts:
                _run_steady_steps(core)
            yield from _event_counters("step", counts, _STEADY_STEPS)
            yield counter("step.collectives", "collectives", counts["collectives"], _STEADY_STEPS)
            yield counter("step.bytes_sent", "bytes", counts["bytes_sent"], _STEADY_STEPS)
        yield self._launches_in_a_layer()

    def host_counters(self) -> Iterator[Metric]:
        """Yield `host.*`: the Python that a steady decode step runs, and how it grows with the batch."""
        small = self._python_work(_SMALL_BATCH)
        large = self._python_work(_LARGE_BATCH)
        yield counter(f"host.python_calls_at_{_SMALL_BATCH}", "calls a step", small.calls, _STEADY_STEPS)
        yield counter(f"host.python_calls_at_{_LARGE_BATCH}", "calls a step", large.calls, _STEADY_STEPS)
        added_request_steps = _STEADY_STEPS * (_LARGE_BATCH - _SMALL_BATCH)
        added_lines = large.lines - small.lines
        yield counter("host.python_lines_for_each_request", "lines a step", added_lines, added_request_steps)
        yield from self._streaming_counters()

    def work_counters(self, name: str, requests: Requests) -> Iterator[Metric]:
        """Yield `work.NAME.*`: the counters of a whole workload, prefill included.

        The workload runs a second time as `tight_pool`, with so few pages that requests wait or are retracted.
        """
        # A request's last output token is sampled, but never run through the model.
        asked_tokens = sum(len(ids) + max(output_len - 1, 0) for ids, output_len in requests)
        max_request_len = max(len(ids) + output_len for ids, output_len in requests)
        pool_sizes = {
            f"work.{name}": None,
            f"work.{name}.tight_pool": max(asked_tokens // 8, max_request_len),
        }
        for prefix, pool_tokens in pool_sizes.items():
            core = self._new_core(requests, pool_tokens)
            compilations_before = self.runner.compilations.total
            with self.device.counting() as counts:
                computed_tokens = _run_to_the_end(core)
            yield counter(f"{prefix}.tokens_computed", "of those asked for", computed_tokens, asked_tokens)
            yield plain_counter(f"{prefix}.steps", "steps", core.steps)
            if pool_tokens is None:
                yield from _event_counters(prefix, counts)
                late_compilations = self.runner.compilations.total - compilations_before
                yield plain_counter(f"{prefix}.compilations", "compilations", late_compilations)

    def compile_counters(self) -> Iterator[Metric]:
        """Yield `compile.*`: what torch.compile's front end makes of each layer, as under `enable_torch_compile`."""
        compiled = CompiledLayers("eager")
        graph_breaks = Counter[str]()
        break_causes: dict[str, str] = {}  # by the layer's structure, so that an equal layer is not tried again

        def try_compiled(layer: Any, *args: Any) -> Any:
            """Run a layer compiled. If that fails, count a graph break and run it eagerly."""
            structure = repr(layer)
            if structure not in break_causes:
                try:
                    with _disable_current_modes():
                        return compiled(layer, *args)
                except Exception as error:
                    break_causes[structure] = _describe_graph_break(error, layer)
            graph_breaks[break_causes[structure]] += 1
            return run_layer(layer, *args)

        shapes = (
            Shape(_SMALL_BATCH, _SMALL_BATCH, uniform=True),
            Shape(40, _SMALL_BATCH, uniform=False),
            Shape(_LARGE_BATCH, _LARGE_BATCH, uniform=True),
            Shape(72, 24, uniform=False),
        )
        for shape in shapes:
            self._run_model(shape, try_compiled)
        yield counter("compile.graph_breaks", "breaks a step", graph_breaks, len(shapes))
        yield plain_counter("compile.layer_graphs", "graphs", compiled.compilations)

        variants: Any = self.runner.compilations.variants
        variants_by_kernel = Counter(kernel_name for kernel_name, *_ in variants)
        yield counter("compile.kernel_variants", "variants", variants_by_kernel)

    def step_launches(self) -> dict[str, list[Launch]]:
        """Return the Triton launches of three steps that stress a kernel in different ways, by the step's name."""
        shapes = {
            "decode_1": self.buckets.fit(1, 1),
            "decode_256": self.buckets.fit(_LARGE_BATCH, _LARGE_BATCH),
            "prefill": self.buckets.fit(min(2048, self.limits.step_tokens), 1),
        }
        launches = {}
        for name, shape in shapes.items():
            with self.device.counting():
                self.runner.forward(shape)
                launches[name] = self.device.launches
        return launches

    def _launches_in_a_layer(self) -> Metric:
        """Return the mean number of launches in a layer, in a decode step of one request."""
        launches = Counter[str]()
        num_layers = 0

        def counted_layer(*args: Any) -> Any:
            nonlocal num_layers
            with self.device.counting() as counts:
                carry = run_layer(*args)
            launches.update(counts["launches"])
            num_layers += 1
            return carry

        self._run_model(self.buckets.fit(1, 1), counted_layer)
        num_layers = num_layers or len(self.runner.kv_cache.caches[0])
        return counter("step.launches_in_a_layer", "launches", launches, num_layers)

    def _streaming_counters(self) -> Iterator[Metric]:
        """Yield `host.streaming.*`. A streamed request costs Python in each step, but no more in a larger batch."""
        small = self._python_work(_SMALL_BATCH, stream=True)
        doubled = self._python_work(2 * _SMALL_BATCH, stream=True)
        large = self._python_work(_LARGE_BATCH, stream=True)
        added_calls = doubled.calls - small.calls
        yield counter("host.streaming.python_calls_for_each", "calls a step", added_calls, _STEADY_STEPS * _SMALL_BATCH)

        linear_growth = Counter[str]()
        for function, num_lines in (doubled.lines - small.lines).items():
            linear_growth[function] = num_lines * (_LARGE_BATCH - _SMALL_BATCH) // _SMALL_BATCH
        excess_lines = large.lines - small.lines - linear_growth
        yield counter("host.streaming.python_lines_past_linear", "lines a step", excess_lines, _STEADY_STEPS)

    def _python_work(self, num_requests: int, stream: bool = False) -> PythonWork:
        core = self._decoding_core(num_requests, stream)
        return count_python_work(partial(_run_steady_steps, core))

    def _run_model(self, shape: Shape, layer_runner: Callable[..., Any]) -> None:
        """Run the model once on a step of this shape, with each layer called through `layer_runner`."""
        self.runner.model(self.runner.lowering.expand(shape), self.runner.kv_cache.caches[0], layer_runner)

    def _new_core(self, requests: Requests, pool_tokens: int | None = None, stream: bool = False) -> EngineCore:
        """Return a new core with the requests submitted. By default its KV cache has room for all of them at once."""
        page_size = self.limits.page_size
        if pool_tokens:
            num_pages = cdiv(pool_tokens, page_size)
        else:
            num_pages = sum(cdiv(len(ids) + output_len, page_size) + 1 for ids, output_len in requests)
        # The worker gets no encoder, since an encoder runs apart from steps.
        worker = ReplicaWorker(self.runner, [num_pages] * self.limits.groups)
        core = build_core(self.model_spec.options, LocalWorker(worker))

        # The requests of an encoder-decoder model come with a source that is already encoded.
        source = None
        source_len = min(self.limits.source_len, page_size)
        if source_len:
            encoded = self.runner.lowering.buffers.inputs["input_embeds"][:source_len]
            source = Media("text", b"", source_len, list, features={"encoded": encoded})

        for index, (ids, output_len) in enumerate(requests):
            params = SamplingParams(output_len, temperature=0.7)
            readout = None if output_len else Readout(pooled=True)
            request = Request(np.array(ids, np.int32), params, readout=readout, watched=stream, source=source)
            request.values = {"encoder_lens": source_len}
            job = Job(request, (str(index),), None, stream)
            job.deliver = lambda update: None
            core.submit([job])
        return core

    def _decoding_core(self, num_requests: int, stream: bool = False) -> EngineCore:
        """Return a core whose requests have all finished prefill, and will decode for many more steps."""
        max_tokens_a_step = self.limits.draft.depth + 1 if self.limits.draft else 1
        output_len = min(96 * max_tokens_a_step, self.limits.max_len - 32)
        requests = []
        for index in range(num_requests):
            prompt = [index % self.limits.vocab_size] * (8 + index % 16)
            requests.append((prompt, output_len))

        core = self._new_core(requests, stream=stream)
        while not _is_decoding(core, num_requests):
            core.step()
            if core.scheduler.idle:
                raise InputError(f"{num_requests} requests never decode together with these options")

        # A short sliding window frees a prompt's pages just after prefill, which is no part of a steady step.
        if any(0 < window <= _STEADY_STEPS for window in self.limits.windows):
            for _ in range(2 * _STEADY_STEPS):
                core.step()
        return core


def _is_decoding(core: EngineCore, num_requests: int) -> bool:
    """Return whether a recent step had one token for each request, or a step in flight verifies draft tokens."""
    if len(core.records) < 2:
        return False
    if core.records[-2].tokens == num_requests:
        return True
    return any(step.plan.draft for step in core.replicas[0].in_flight)


def _run_steady_steps(core: EngineCore) -> None:
    for _ in range(_STEADY_STEPS):
        core.step()


def _run_to_the_end(core: EngineCore) -> Counter[str]:
    """Step until every request has finished. Return the tokens computed for requests, and those for padding."""
    tokens = Counter[str]()
    while not core.scheduler.idle:
        core.step()
        while core.records:
            record = core.records.pop()
            tokens.update(requests=record.tokens, padding=record.padded_tokens - record.tokens)
    return tokens


def _event_counters(prefix: str, counts: Mapping[str, Counter[str]], num_steps: int = 1) -> Iterator[Metric]:
    """Yield a counter for each kind of event, as a mean over `num_steps`."""
    for kind, unit in _EVENT_UNITS.items():
        name = "launches_outside_graphs" if kind == "launches" else kind
        yield counter(f"{prefix}.{name}", unit, counts[kind], num_steps)


def _describe_graph_break(error: Exception, layer: nn.Module) -> str:
    """Return the start of torch.compile's error, with the layer and the line of source that caused it."""
    first_line = str(error).strip().splitlines()[0]
    description = f"{first_line[:120]} in {type(layer).__name__}"
    if stack := getattr(error, "real_stack", None):
        description += f" at `{stack[-1].line}`"
    return description
