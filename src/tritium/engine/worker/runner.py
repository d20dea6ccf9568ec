"""Runs a step on one device: upload, lower, layers, sample, copy back.

There is one `Runner`. What differs between engines is in the parts that it is given, which `assembly.py` chooses.

The *packet* is a step's plan, packed into one integer buffer for a single copy to the device. To *lower* it is to
expand it there into positions, cache slots and the other tensors that the layers read.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from tritium.batch.cache.pages import PageAllocator
from tritium.batch.lowering import Lowering
from tritium.batch.request import Plan
from tritium.batch.tables import Shape
from tritium.compiler.buckets import Buckets
from tritium.compiler.graphs import Graph
from tritium.compiler.streams import Stream
from tritium.engine.worker.attention_planner import AttentionPlanner, Layouts
from tritium.engine.worker.compilations import Compilations
from tritium.engine.worker.decoding import Decoding
from tritium.engine.worker.interface import Result
from tritium.engine.worker.kv_cache import KVCache
from tritium.engine.worker.layer_runner import AS_CAPTURED, LayerRunner, RunMode
from tritium.engine.worker.models import Models
from tritium.engine.worker.uploader import Uploader


class Runner:
    """The `StepRunner` of this process's device. It only queues work on its stream, and never waits for it."""

    def __init__(
        self,
        models: Models,
        stream: Stream,
        *,
        buckets: Buckets,
        graphs: dict[Hashable, Graph[Any]],
        compilations: Compilations,
        kv_cache: KVCache,
        lowering: Lowering,
        uploader: Uploader,
        attention: AttentionPlanner,
        layer_runner: LayerRunner,
        decoding: Decoding,
    ) -> None:
        self.models = models
        self.model = models.target
        self.limits = models.limits
        self.kernels = models.kernels
        self.stream = stream
        self.buckets = buckets
        self.graphs = graphs  # `WarmUp` fills it. The graph of `forward` has its `Shape` as the key
        self.compilations = compilations
        self.kv_cache = kv_cache
        self.lowering = lowering
        self.uploader = uploader
        self.attention = attention
        self.layer_runner = layer_runner
        self.decoding = decoding
        self.replays = 0  # of graphs, for the statistics

    def launch(self, plan: Plan, allocators: Sequence[PageAllocator]) -> Result:
        """Queue a step's uploads and its forward pass."""
        shape = self.decoding.shape_of(plan)
        result = Result(plan, shape, self.stream.record())
        has_graph = shape in self.graphs and not plan.is_eager
        hints = () if shape.uniform else self.attention.hints(plan, shape, has_graph)
        layouts: Layouts = {}
        if self.attention.preparers:
            layouts = self.attention.layouts(shape, shape in self.buckets, hints, plan, allocators)

        self.uploader.upload(plan)
        mode = self.layer_runner.mode_of(plan, shape, hints, has_graph)
        self.decoding.before_forward(result)
        self.stream.run(partial(self._execute, result, layouts, mode))
        return result

    def finish(self, result: Result) -> None:
        """Queue what is left of the step's sampling, and the copies back to the host."""
        self.decoding.finish(result)
        result.landed = self.stream.record()

    def forward(self, shape: Shape, mode: RunMode = AS_CAPTURED) -> Any:
        """Run the step whose packet was uploaded last. This is what a step's graph holds."""
        lowered = self.layer_runner.paused_step() if mode.resumes else self.decoding.lower(shape)
        lowered, hidden = self.layer_runner.run(lowered, mode)
        if hidden is None:  # a later plan runs the remaining layers
            return None
        return self.decoding.sample(lowered, hidden)

    def stats(self, num_pages: Sequence[int]) -> dict[str, Any]:
        """Return the worker's part of the engine's statistics."""
        return {
            "graph_replays": self.replays,
            "compiles_after_start": self.compilations.after_start,
            "compiled_layers": self.compilations.num_compiled_layers,
            "compile_seconds": self.compilations.compile_seconds,
            "pool_bytes": self.kv_cache.num_bytes(num_pages),
            **self.models.stats(),
            "kernels": self.kernels.chosen(),
            "tuning": self.kernels.tuning(),
        }

    def _execute(self, result: Result, layouts: Layouts, mode: RunMode) -> None:
        """On the stream: replay the step's graph if it has one, else run its forward pass eagerly.

        On a pipeline stage, the *carry* (the hidden states and residual) is received before and sent on after.
        """
        shape = result.shape
        if self.attention.preparers:
            self.attention.prepare(layouts)
        if self.layer_runner.link:
            self.layer_runner.receive_carry(shape, mode)

        graph = self.graphs.get(shape) if mode is AS_CAPTURED else None
        with self.compilations.counting():
            if graph:
                self.replays += 1
                result.outputs = graph.replay()
            else:
                result.outputs = self.forward(shape, mode)

        if self.layer_runner.link:
            self.layer_runner.send_carry(shape, mode)
