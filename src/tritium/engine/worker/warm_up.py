"""Before a runner serves: dry runs, which compile all that any step can need, and the capture of graphs.

Kernels are specialised by *shape class*: sizes that round up to the same power of two share their code.

A *ragged* step is one whose requests may have several tokens each, as in prefill. A *bucket* is a padded step size that
gets a graph.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from tritium.batch.tables import Shape
from tritium.compiler.buckets import Buckets
from tritium.compiler.graphs import Graph
from tritium.compiler.resized_graphs import Record, ResizedGraphs
from tritium.engine.worker.layer_runner import AS_CAPTURED, RunMode
from tritium.engine.worker.readout import slice_positions
from tritium.engine.worker.runner import Runner

Capture = Callable[[Callable[[], Any]], Graph[Any]]


class WarmUp:
    """Runs steps that hold only padding. They launch the kernels of real steps, and change no request's state."""

    def __init__(self, runner: Runner, buckets: Buckets | None = None, mode: RunMode = AS_CAPTURED) -> None:
        """By default, the steps have the runner's own buckets and run as its graphs will."""
        self.runner = runner
        self.limits = runner.limits
        self.buckets = buckets or runner.buckets
        self.mode = mode

    def capture_graphs(self, capture: Capture) -> None:
        """Compile everything that any step can need, and capture the shapes whose implementations allow it."""
        runner = self.runner
        for shape in self.dry_run_all():
            if self._can_capture(shape):
                runner.graphs[shape] = capture(partial(runner.forward, shape))
                for key, work in runner.decoding.extra_graphs(shape).items():
                    if self._can_capture(shape._replace(uniform=False)):
                        runner.graphs[key] = capture(work)

        max_requests = max(self.buckets.sizes[True], default=0) if runner.graphs else 0
        for shape in runner.decoding.extra_shapes():
            self.dry_run(shape)
            if shape.requests <= max_requests and self._can_capture(shape):
                runner.graphs[shape] = capture(partial(runner.forward, shape))
                for key, work in runner.decoding.extra_graphs(shape).items():
                    runner.graphs[key] = capture(work)

    def record_lazily(self, max_tokens: int, record: Record) -> None:
        """Give each decode step of up to `max_tokens` a graph that is made at its first use, without padding."""
        runner = self.runner
        shapes = [Shape(num_tokens, num_tokens, uniform=True) for num_tokens in range(1, max_tokens + 1)]
        extra_shapes = runner.decoding.extra_shapes(max_tokens)
        resized_graphs = ResizedGraphs(record, has_own_kernels=runner.kernels.table_displaces_default)
        for shape in shapes + extra_shapes:
            forward = partial(runner.forward, shape)
            is_resized = not extra_shapes and shape.tokens > 1  # torch treats an axis of one apart
            runner.graphs[shape] = resized_graphs.graph(shape.tokens, forward) if is_resized else record(forward)
            for key, work in runner.decoding.extra_graphs(shape).items():
                runner.graphs[key] = record(work)

    def dry_run_forms(self, num_tokens: int) -> None:
        """Dry-run a small step of each form for which a layer is compiled: ragged, decode, and each shape of draft.

        Inductor sizes its blocks for the first step of a form that it sees, which has up to `num_tokens`.
        """
        limits = self.limits
        buckets = self.buckets
        shapes = [
            buckets.shape(min(num_tokens, limits.step_tokens), uniform=False),
            buckets.shape(min(num_tokens, limits.rows), uniform=True),
            buckets.shape(1, uniform=True),
        ]
        if not buckets.shapes():  # otherwise the dry runs before the captures have the remaining forms
            shapes.append(Shape(min(2, limits.step_tokens), 1, uniform=False))
            shapes += [shape for shape in self.runner.decoding.extra_shapes() if shape.requests <= 2]
        for shape in shapes:
            self.dry_run(shape)

    def reserve_workspaces(self) -> None:
        """Plan a step of each bucket and shape class, so that attention allocates the buffers that it keeps."""
        buckets = self.buckets
        attention = self.runner.attention
        shapes = buckets.shapes()
        shapes += [buckets.shape(size, uniform=False) for size in shape_classes(self.limits.step_tokens)]
        shapes += [buckets.shape(size, uniform=True) for size in shape_classes(self.limits.rows)]
        # The largest decode bucket needs the most, and the others share what it gets.
        for shape in sorted(shapes, key=lambda shape: (shape.uniform, shape.tokens), reverse=True):
            attention.prepare(attention.layouts(shape, shape in buckets))

    def dry_run(self, shape: Shape, mode: RunMode | None = None) -> None:
        """Run one step of padding, with its sampling."""
        runner = self.runner
        mode = mode or self.mode
        runner.lowering.packet.zero_()
        runner.attention.prepare(runner.attention.layouts(shape, shape in self.buckets, mode.hints))
        with runner.compilations.dry_running():
            runner.decoding.dry_run_before_forward(shape)
            runner.decoding.dry_run_finish(shape, runner.forward(shape, mode))

    def dry_run_all(self) -> Iterator[Shape]:
        """Dry-run every shape class and every bucket. Yield each bucket right after its dry run."""
        limits = self.limits
        self._dry_run_unbucketed(shape_classes(limits.step_tokens)[1:], uniform=False)
        self._dry_run_unbucketed(shape_classes(limits.rows), uniform=True)
        hints = self.runner.attention.dry_run_hints()
        if hints:
            largest = self.buckets.shape(limits.step_tokens, uniform=False)
            self.dry_run(largest, RunMode(is_eager=True, hints=hints))

        # After a ragged step, any number of rows may sample, and any number of a prompt's positions be scored.
        self.dry_run_sampling(shape_classes(limits.rows))
        for num_tokens in shape_classes(min(limits.chunk_size, slice_positions(limits.vocab_size))):
            self.dry_run_head(num_tokens)
        if self.runner.model.features:
            for num_tokens in shape_classes(limits.source_len or limits.chunk_size):
                self.runner.uploader.dry_run_features(num_tokens)

        for shape in self.buckets.shapes():
            self.dry_run(shape)
            yield shape

    def dry_run_extra_shapes(self) -> None:
        """Dry-run the shapes that the runner's `Decoding` adds to the buckets, such as those with draft tokens."""
        for shape in self.runner.decoding.extra_shapes():
            self.dry_run(shape)

    def dry_run_packed(self, num_groups: int) -> None:
        """Dry-run steps in which attention groups do not pad to one size, since those have kernels of their own."""
        for power in range(1, self.limits.step_tokens.bit_length()):
            num_tokens = 2**power
            mode = RunMode(is_eager=True, group_tokens=(num_tokens,) * num_groups)
            self.dry_run(self.buckets.shape(num_tokens, uniform=False), mode)

    def dry_run_head(self, num_tokens: int) -> None:
        """Compute the logits of so many positions, as prompt logprobs do, or pool so many prompts."""
        runner = self.runner
        model = runner.model
        hidden = torch.zeros(num_tokens, model.hidden_size, dtype=model.dtype, device=runner.kernels.device)
        with runner.compilations.dry_running():
            if model.generates:
                model.head(hidden)
            elif model.task != "generate" and runner.kernels.ranks.pipeline.is_last and hidden.is_cuda:
                model.pool(hidden, hidden.new_ones(num_tokens, dtype=torch.int32))

    def dry_run_sampling(self, row_counts: Sequence[int]) -> None:
        """Sample so many rows of a ragged step."""
        with self.runner.compilations.dry_running():
            self.runner.decoding.dry_run_sampling(row_counts)

    def _dry_run_unbucketed(self, sizes: Sequence[int], uniform: bool) -> None:
        """Dry-run steps of these numbers of tokens, unless a bucket holds them."""
        bucket_shapes = self.buckets.shapes()
        compiles_layers = self.runner.layer_runner.compiled_layers and not self.mode.is_eager
        for num_tokens in sizes:
            if self.buckets.fit(num_tokens, num_tokens if uniform else 1) in bucket_shapes:
                continue
            self.dry_run(self.buckets.shape(num_tokens, uniform))
            if compiles_layers and not uniform:
                self.dry_run(Shape(num_tokens, 1, uniform))  # a layer's own code may treat a size of 1 apart

    def _can_capture(self, shape: Shape) -> bool:
        """Return whether a graph can hold the implementations that ran in the last dry run."""
        kernels = self.runner.kernels
        return kernels.runs_on.type != "cuda" or kernels.captures("uniform" if shape.uniform else "ragged")


def shape_classes(max_size: int) -> list[int]:
    """Return the largest size in each shape class up to `max_size`, ascending."""
    return sorted({min(2**power, max_size) for power in range(max_size.bit_length() + 1)})
