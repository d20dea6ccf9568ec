"""Counters of whole steps: the real scheduler and runner, with a full-size model, on the counting device."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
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
from tritium.perf.counters.host import python_work
from tritium.perf.model_spec import ModelSpec
from tritium.perf.results import Metric

_FEW, _MANY = 8, 256
_STEADY_STEPS = 16  # with pages of 16, each request crosses one edge
_EVENTS = (
    "copies_to_device", "bytes_to_device", "copies_to_host", "bytes_to_host", "replays", "launches",
    "launches_in_graphs", "matrix_flops", "syncs",
)  # fmt: skip


def counter(name: str, unit: str, parts: Mapping[str, float], per: int = 1) -> Metric:
    shares = {part: round(count / per, 6) for part, count in sorted(parts.items()) if count}
    return Metric(name, unit, "lower", [round(sum(parts.values()) / per, 6)], True, shares)


class CountedEngine:
    """Use it inside `device.installed()`."""

    def __init__(self, model_spec: ModelSpec, device: CountingDevice) -> None:
        self.model_spec, self.device, self.limits = model_spec, device, model_spec.limits
        if self.limits.rows < _MANY or self.limits.max_len < 128:
            raise InputError(f"the counters need max_running_requests={_MANY} and a context of 128 tokens, or more")
        self.buckets = choose_buckets(model_spec.options, self.limits, model_spec.device)
        self.runner = model_spec.runner(CountingStream(device), self.buckets)
        WarmUp(self.runner).capture_graphs(partial(CountingGraph, device))

    def step_counters(self) -> Iterator[Metric]:
        if self.runner.model.generates:
            core = self._decoding(_FEW)
            with self.device.counting() as counts:
                _steps(core)
            yield from _events("step", counts, _STEADY_STEPS)
            yield counter("step.collectives", "collectives", counts["collectives"], _STEADY_STEPS)
            yield counter("step.bytes_sent", "bytes", counts["bytes_sent"], _STEADY_STEPS)
        layers, inside = list[Any](), Counter[str]()

        def counted_layer(*args: Any) -> Any:
            with self.device.counting() as counts:
                carry = run_layer(*args)
            inside.update(counts["launches"])
            layers.append(args[0])
            return carry

        self.runner.model(
            self.runner.lowering.expand(self.buckets.fit(1, 1)), self.runner.kv_cache.caches[0], counted_layer
        )
        yield counter(
            "step.launches_in_a_layer", "launches", inside, len(layers) or len(self.runner.kv_cache.caches[0])
        )

    def host_counters(self) -> Iterator[Metric]:
        lines = {}
        for requests in (_FEW, _MANY):
            calls, lines[requests] = python_work(partial(_steps, self._decoding(requests)))
            yield counter(f"host.python_calls_at_{requests}", "calls a step", calls, _STEADY_STEPS)
        growth = lines[_MANY] - lines[_FEW]
        yield counter("host.python_lines_for_each_request", "lines a step", growth, _STEADY_STEPS * (_MANY - _FEW))

        # A streamed request costs Python in each step, but no more for having neighbours.
        few, more, many = (python_work(partial(_steps, self._decoding(n, True))) for n in (_FEW, 2 * _FEW, _MANY))
        yield counter("host.streaming.python_calls_for_each", "calls a step", more[0] - few[0], _STEADY_STEPS * _FEW)
        expected = Counter({place: count * (_MANY - _FEW) // _FEW for place, count in (more[1] - few[1]).items()})
        yield counter(
            "host.streaming.python_lines_past_linear", "lines a step", many[1] - few[1] - expected, _STEADY_STEPS
        )

    def work_counters(self, name: str, requests: Requests) -> Iterator[Metric]:
        """A whole workload, prefill included; then again with so few pages that requests wait or are retracted."""
        asked = sum(len(ids) + max(count - 1, 0) for ids, count in requests)
        longest = max(len(ids) + count for ids, count in requests)
        for label, pool in ((name, None), (f"{name}.tight_pool", max(asked // 8, longest))):
            core, tokens, compiled = self._core(requests, pool), Counter[str](), self.runner.compilations.total
            with self.device.counting() as counts:
                while not core.scheduler.idle:
                    core.step()
                    while core.records:
                        record = core.records.pop()
                        tokens.update(requests=record.tokens, padding=record.padded_tokens - record.tokens)
            yield counter(f"work.{label}.tokens_computed", "of those asked for", tokens, asked)
            yield Metric(f"work.{label}.steps", "steps", "lower", [core.steps], True)
            if pool is None:
                yield from _events(f"work.{label}", counts)
                late = self.runner.compilations.total - compiled
                yield Metric(f"work.{label}.compilations", "compilations", "lower", [late], True)

    def compile_counters(self) -> Iterator[Metric]:
        """torch.compile's front end on each layer, as `enable_torch_compile` runs it."""
        compiled, breaks, causes = CompiledLayers("eager"), Counter[str](), dict[str, str]()

        def tried_layer(layer: Any, *args: Any) -> Any:
            if (kind := repr(layer)) not in causes:
                try:
                    with _disable_current_modes():
                        return compiled(layer, *args)
                except Exception as error:
                    stack = getattr(error, "real_stack", None)
                    where = f" at `{stack[-1].line}`" if stack else ""
                    causes[kind] = f"{str(error).strip().splitlines()[0][:120]} in {type(layer).__name__}{where}"
            breaks[causes[kind]] += 1
            return run_layer(layer, *args)

        shapes = Shape(_FEW, _FEW, True), Shape(40, _FEW, False), Shape(_MANY, _MANY, True), Shape(72, 24, False)
        for shape in shapes:
            self.runner.model(self.runner.lowering.expand(shape), self.runner.kv_cache.caches[0], tried_layer)
        yield counter("compile.graph_breaks", "breaks a step", breaks, len(shapes))
        yield Metric("compile.layer_graphs", "graphs", "lower", [compiled.compilations], True)
        variants: Any = self.runner.compilations.variants  # each begins with its kernel's name
        yield counter("compile.kernel_variants", "variants", Counter(each[0] for each in variants))

    def launches(self) -> Iterator[tuple[str, list[Launch]]]:
        """The Triton launches of three steps that stress a kernel in different ways."""
        prefill = min(2048, self.limits.step_tokens)
        for name, tokens, requests in (("decode_1", 1, 1), ("decode_256", _MANY, _MANY), ("prefill", prefill, 1)):
            with self.device.counting():
                self.runner.forward(self.buckets.fit(tokens, requests))
                found = self.device.launches
            yield name, found

    def _core(self, requests: Requests, pool_tokens: int | None = None, stream: bool = False) -> EngineCore:
        size = self.limits.page_size
        roomy = sum(cdiv(len(ids) + count, size) + 1 for ids, count in requests)
        num_pages = [cdiv(pool_tokens, size) if pool_tokens else roomy] * self.limits.groups
        worker = ReplicaWorker(self.runner, num_pages)  # without an encoder, which runs apart from steps
        core = build_core(self.model_spec.options, LocalWorker(worker))
        source = None
        if length := min(self.limits.source_len, size):
            encoded = self.runner.lowering.buffers.inputs["input_embeds"][:length]
            source = Media("text", b"", length, list, features={"encoded": encoded})
        for i, (ids, count) in enumerate(requests):
            params, readout = SamplingParams(count, temperature=0.7), None if count else Readout(pooled=True)
            request = Request(np.array(ids, np.int32), params, readout=readout, watched=stream, source=source)
            request.values = {"encoder_lens": length}
            job = Job(request, (str(i),), None, stream)
            job.deliver = lambda update: None
            core.submit([job])
        return core

    def _decoding(self, requests: int, stream: bool = False) -> EngineCore:
        """A core whose requests have all left prefill behind."""
        count = min(96 * (self.limits.draft.depth + 1 if self.limits.draft else 1), self.limits.max_len - 32)
        core = self._core(
            [([i % self.limits.vocab_size] * (8 + i % 16), count) for i in range(requests)], stream=stream
        )
        while len(core.records) < 2 or not (
            core.records[-2].tokens == requests or any(each.plan.draft for each in core.replicas[0].in_flight)
        ):
            core.step()
            if core.scheduler.idle:
                raise InputError(f"{requests} requests never decode together with these options")
        # A short window lets go of a prompt's pages just after prefill, which is no part of a steady step.
        is_short = any(0 < window <= _STEADY_STEPS for window in self.limits.windows)
        for _ in range(2 * _STEADY_STEPS * is_short):
            core.step()
        return core


def _steps(core: EngineCore) -> None:
    for _ in range(_STEADY_STEPS):
        core.step()


def _events(prefix: str, counts: Mapping[str, Counter[str]], steps: int = 1) -> Iterator[Metric]:
    for kind in _EVENTS:
        name = "launches_outside_graphs" if kind == "launches" else kind
        yield counter(f"{prefix}.{name}", kind.removeprefix("matrix_").partition("_")[0], counts[kind], steps)
