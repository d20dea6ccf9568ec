"""Runs plans on the device: one packet in, a graph replay or eager launches, and the sampled tokens out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tritium.batch.cache.pages import PageLedger
from tritium.batch.limits import Limits
from tritium.batch.lowering import Lowering
from tritium.batch.request import Plan
from tritium.batch.sampler import bind_sampler
from tritium.batch.speculative.draft_length import DraftLengthPolicy
from tritium.batch.tables import Shape, Step
from tritium.compiler.buckets import Buckets
from tritium.compiler.graphs import Graph
from tritium.compiler.regional import CompiledLayers
from tritium.compiler.streams import Event, Stream
from tritium.engine.worker.readout import Piece, read_out, slice_positions, upload
from tritium.kernels.attention.op import Layout
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.runtime.launch import Launch, divert, observe
from tritium.kernels.sampling.grammar_mask import mask_logits
from tritium.kernels.sampling.op import NO_TOKEN
from tritium.kernels.step.gather import gather_rows
from tritium.kernels.step.scatter import scatter_rows
from tritium.messaging import Local
from tritium.models.layers.caches import Context, Pools
from tritium.models.model import Model, RunLayer, run_layer

# Steps that may be in flight: one runs while the next is planned. Each has its own host buffers.
DEPTH = 2

Layer = tuple[int, Pools]  # a cache, after the number of its group


class Arrivals(NamedTuple):
    """Work on another stream that a step must not overtake."""

    events: Sequence[Event]  # one for each of `Runner.layers`, in order
    is_long: bool  # so that running each layer as soon as it may is worth more than a graph


@dataclass
class Result:
    plan: Local[Plan]
    shape: Shape
    sampled: Tensor  # [entries], or with drafts [entries, depth + 1], on the host
    started: Local[Event]
    landed: Local[Event] = field(init=False)  # nothing else here may be read before it has passed
    pieces: list[Piece] = field(default_factory=list)
    held: Local[tuple[Tensor, ...]] = ()  # hidden states, logits and tokens on the device, until it is finished
    confidence: Tensor | None = None  # [entries]: what a drafter expects of its next guesses, on the host
    gates: Local[Sequence[Event]] = ()  # which its layers wait for, one by one
    hints: Local[tuple[Any, ...]] = ()  # see `CacheGroup.hint`


class Outputs(NamedTuple):
    """What a step's graph leaves. A ragged one ends at the hidden states: few of its tokens need logits."""

    step: Step
    hidden: Tensor
    drawn: tuple[Tensor, Tensor] | None  # logits and sampled tokens


class Runner:
    draft_policy: DraftLengthPolicy | None = None  # if it can run plans with drafts

    def __init__(self, model: Model, kernels: Kernels, limits: Limits, stream: Stream) -> None:
        self.model, self.kernels, self.limits, self.stream = model, kernels, limits, stream
        self.run_model: Callable[[Step, Sequence[Pools], RunLayer], Tensor] = model
        self.lowering = Lowering(limits, kernels, model.inputs, model.values)
        self.gather, self.sample = kernels.bind(gather_rows), bind_sampler(kernels)
        self.prepares = [g.prepare(kernels) if g in model.layer_groups else None for g in model.groups]
        self.groups, self.generates = model.groups, model.task == "generate"
        self.capturable = model.capturable
        self.staging = cycle(
            [(stream.staging(len(self.lowering.packet)), stream.staging(limits.rows)) for _ in range(DEPTH)]
        )
        self.mask = kernels.bind(mask_logits)
        # One is enough: it is written only once every earlier step has settled.
        self.masks = stream.staging(limits.rows * cdiv(limits.vocab_size, 32)).view(limits.rows, -1)
        self.caches: list[Pools] = []
        self.arrivals: Arrivals | None = None  # for the next step
        self.compiled: CompiledLayers | None = None
        self.buckets = Buckets(limits, 0, 0)
        self.graphs: dict[Shape, Graph[Outputs]] = {}
        self.replays = 0
        self.variants: set[object] = set()
        self.compilations_at_start = 0

    @property
    def page_bytes(self) -> list[int]:
        """For each cache group, over all its layers."""
        return self._page_bytes(self.model)

    @property
    def layers(self) -> list[Layer]:
        return self._layers(self.model, self.caches, 0)

    @property
    def weight_bytes(self) -> int:
        return self.model.weight_bytes

    @property
    def compilations(self) -> int:
        return len(self.variants) + (self.compiled.compilations if self.compiled else 0)

    def stats(self, num_pages: Sequence[int]) -> dict[str, Any]:
        return {
            "graph_replays": self.replays,
            "compiles_after_start": self.compilations - self.compilations_at_start,
            "weight_bytes": self.weight_bytes,
            "pool_bytes": sum(count * size for count, size in zip(num_pages, self.page_bytes, strict=True)),
            "expert_load": [] if self.model.expert_load is None else self.model.expert_load.tolist(),
            "kernels": self.kernels.chosen(),
            "tuning": self.kernels.tuning(),
        }

    def allocate(self, num_pages: Sequence[int]) -> None:
        self.caches = self._caches(self.model, num_pages)

    def reserve_workspaces(self, buckets: Buckets) -> None:
        """Plan a step of each bucket and shape class, so that attention allocates the buffers that it keeps."""
        self.buckets = buckets
        shapes = buckets.shapes()
        shapes += [buckets.shape(tokens, uniform=False) for tokens in _classes(self.limits.step_tokens)]
        shapes += [buckets.shape(tokens, uniform=True) for tokens in _classes(self.limits.rows)]
        # The largest decode bucket needs the most, and the others share what it gets.
        for shape in sorted(shapes, key=lambda shape: (shape.uniform, shape.tokens), reverse=True):
            self._prepare(self._layouts(shape, None, [], ()))

    def dry_run(self, shape: Shape, hints: tuple[Any, ...] = ()) -> None:
        """Run a step of padding alone, which compiles what this shape needs and writes nowhere real."""
        self.lowering.packet.zero_()
        self._prepare(self._layouts(shape, None, [], hints))
        with self.dry_running():
            step, hidden, drawn = self._forward(shape, hints=hints)
            if drawn is None:
                self._draw(step, hidden, shape.requests)

    def dry_run_head(self, count: int) -> None:
        if self.generates:
            with self.dry_running():
                self.model.head(
                    torch.zeros(count, self.model.hidden_size, dtype=self.model.dtype, device=self.kernels.device)
                )

    def dry_run_sampling(self, counts: Sequence[int]) -> None:
        shape = Shape(self.limits.step_tokens, self.limits.rows, uniform=False)
        step = self.lowering.buffers.step(shape)
        hidden = step.input_ids.new_zeros(shape.tokens, self.model.hidden_size, dtype=self.kernels.dtype)
        with self.dry_running():
            self.lowering.expand(shape)
            for count in counts:
                logits = self._draw(step, hidden, count)[0]
                if self.generates:
                    self.mask(logits, torch.zeros_like(step.rows[:count]), self.masks[:count].to(logits.device))

    def dry_run_transforms(self) -> None:
        """Rehearse the steps that a subclass adds, such as those with drafts. This runner has none."""

    def dry_run_all(self, buckets: Buckets) -> Iterator[Shape]:
        """Rehearse every shape class that any step can have, and give each bucket just after its turn."""
        shapes, limits = buckets.shapes(), self.limits
        for uniform, most in ((False, limits.step_tokens), (True, limits.rows)):
            for tokens in _classes(most)[not uniform :]:
                if buckets.fit(tokens, tokens if uniform else 1) not in shapes:
                    self.dry_run(buckets.shape(tokens, uniform))
                    if self.compiled and not uniform:
                        self.dry_run(Shape(tokens, 1, uniform))  # dynamo compiles a size of 1 apart
        if any(hints := tuple(group.dry_run_hint(self.kernels) for group in self.groups)):
            self.dry_run(buckets.shape(limits.step_tokens, uniform=False), hints)
        # After a ragged step, any number of rows may sample, and any number of a prompt's positions be scored.
        self.dry_run_sampling(_classes(limits.rows))
        for count in _classes(min(limits.chunk, slice_positions(limits.vocab_size))):
            self.dry_run_head(count)
        for count in _classes(limits.source_len or limits.chunk) if self.model.features else ():
            self._dry_run_features(count)
        for shape in shapes:
            self.dry_run(shape)
            yield shape

    def warm_up(self, buckets: Buckets, capture: Callable[[Callable[[], Outputs]], Graph[Outputs]]) -> None:
        """Compile everything that any step can need, and capture the buckets whose implementations allow it."""
        self.buckets = buckets
        for shape in self.dry_run_all(buckets):
            if self.kernels.runs_on.type != "cuda" or self.kernels.captures("uniform" if shape.uniform else "ragged"):
                self.graphs[shape] = capture(partial(self._forward, shape))
        self.compilations_at_start = self.compilations

    def record_lazily(self, most: int, graph: Callable[[Callable[[], Outputs]], Graph[Outputs]]) -> None:
        """Give each decode step of up to `most` requests a graph that needs no warm-up, and so no padding."""
        for count in range(1, most + 1):
            shape = Shape(count, count, uniform=True)
            self.graphs[shape] = graph(partial(self._forward, shape))

    def launch(self, plan: Plan, ledgers: list[PageLedger]) -> Result:
        """Queue a step's forward pass; `finish` must follow. At most DEPTH may be unsettled."""
        packet, sampled = next(self.staging)
        used = self.lowering.pack(plan, packet.numpy())
        result = self._begin(plan, sampled)
        layouts = self._layouts(result.shape, plan, ledgers, result.hints)
        self.stream.copy(self.lowering.packet[:used], packet[:used])
        for target, source in self.lowering.uploads(plan):
            self.stream.copy(target, source)
        for slot, lora_weights in plan.loads:
            assert self.model.lora_slots
            for target, source in self.model.lora_slots.uploads(slot, lora_weights):
                self.stream.copy(target, source)
        if self.model.features:
            for features, places, buffer in self._features(plan):
                self.stream.run(partial(self._place, features, places, buffer))
        if self.arrivals:
            (events, is_long), self.arrivals = self.arrivals, None
            replays = result.shape.uniform or plan.draft or (result.shape in self.graphs and not is_long)
            if self.capturable and not replays:  # the fallback runs its layers itself
                result.gates = events
            else:
                self.stream.run(events[-1].wait)
        self.stream.run(partial(self._execute, layouts, result))
        return result

    def finish(self, result: Result) -> None:
        """Queue the rest: sampling under `masks`, a row for each of the plan's guided entries, and the copies back."""
        self.stream.run(partial(self._collect, result))
        result.landed = self.stream.record()

    def _begin(self, plan: Plan, sampled: Tensor) -> Result:
        shape = (
            plan.size if plan.size and plan.is_eager else self.buckets.fit(*plan.size or (plan.tokens, len(plan.rows)))
        )
        result = Result(plan, shape, sampled[: len(plan.rows)], self.stream.record())
        if not shape.uniform and len(plan.rows):
            has_graph = shape in self.graphs and not plan.is_eager
            hints = tuple(group.hint(self.kernels, plan.query_lens, plan.seq_lens, has_graph) for group in self.groups)
            result.hints = hints if any(hints) else ()
        return result

    def _page_bytes(self, model: Model) -> list[int]:
        size, dtype = self.limits.page_size, self.kernels.dtype
        return [model.layer_groups.count(group) * group.page_bytes(size, dtype) for group in model.groups]

    def _layers(self, model: Model, caches: Sequence[Pools], first_group: int) -> list[Layer]:
        pairs = zip(model.layer_groups, caches, strict=True)
        return [(first_group + model.groups.index(group), cache) for group, cache in pairs]

    def _caches(self, model: Model, num_pages: Sequence[int]) -> list[Pools]:
        pages, kernels = dict(zip(model.groups, num_pages, strict=True)), self.kernels
        return [g.allocate(pages[g], self.limits.page_size, kernels.dtype, kernels.device) for g in model.layer_groups]

    def _features(self, plan: Plan) -> Iterator[tuple[Tensor, np.ndarray, Tensor | None]]:
        yield from self.lowering.features(plan)
        for _, request, _, _, slots in plan.admissions:
            if request.source and slots is not None and len(slots):
                yield request.source.features["encoded"][-len(slots) :], slots, None

    def _place(self, features: Tensor, places: np.ndarray, buffer: Tensor | None) -> None:
        """An encoder's output goes to a declared buffer, or without one to the slots of its cache group."""
        index = upload(places, features, torch.int32)
        with self.noting_variants():
            if buffer is None:
                self.model.remember(features, index, self.caches)  # type: ignore[operator]
            else:
                self.kernels.bind(scatter_rows)(features, index, buffer)

    def _dry_run_features(self, count: int) -> None:
        """Zeros are the padding of a buffer, and the last slot of a pool is spare."""
        buffer = self.lowering.buffers.inputs["input_embeds"]
        spare = self.caches[-1][0].shape[:2].numel() - 1
        target = (np.full(count, spare), None) if self.limits.source_len else (np.arange(count), buffer)
        with self.dry_running():
            self._place(buffer.new_zeros(count, buffer.shape[1]), *target)

    def _execute(self, layouts: list[Layout | None], result: Result) -> None:
        plan, shape = result.plan, result.shape
        self._prepare(layouts)
        with self.noting_variants():
            graph = None if result.gates or result.hints or plan.is_eager else self.graphs.get(shape)
            self.replays += graph is not None
            step, hidden, drawn = (
                graph.replay() if graph else self._forward(shape, result.gates, plan.is_eager, result.hints)
            )
            # Only a plan's last entry can be a chunk that does not sample.
            result.held = hidden, *(drawn or self._draw(step, hidden, int(plan.logit_lens.sum())))

    def _collect(self, result: Result) -> None:
        plan, (hidden, logits, sampled), result.held = result.plan, result.held, ()
        masked = None
        if count := len(plan.guided):
            entries, rows = (upload(each, logits, torch.int32) for each in (plan.guided, plan.rows[plan.guided]))
            with self.noting_variants():
                masked = self.mask(logits, entries, self.masks[:count].to(logits.device, non_blocking=True))
                sampled.index_put_((entries,), self._sample(masked, rows))
        result.sampled[: len(sampled)].copy_(sampled[: len(plan.rows)], non_blocking=True)
        if plan.spans:
            with self.noting_variants():
                result.pieces += read_out(plan, hidden, logits, masked, sampled, self.model, self.lowering.tables)

    def _forward(
        self, shape: Shape, gates: Sequence[Event] = (), is_eager: bool = False, hints: tuple[Any, ...] = ()
    ) -> Outputs:
        step, run = self.lowering.expand(shape), run_layer if is_eager or hints else self.compiled or run_layer
        step = step._replace(hints=hints) if hints else step
        hidden = self.run_model(step, self.caches, _gated(run, gates) if gates else run)
        if gates:
            gates[-1].wait()
        return Outputs(step, hidden, self._draw(step, hidden, shape.requests) if shape.uniform else None)

    def _draw(self, step: Step, hidden: Tensor, count: int) -> tuple[Tensor, Tensor]:
        last = hidden if step.uniform else self.gather(hidden, step.logit_tokens[:count], None)
        if not self.generates:  # there is nothing to draw, but an overflow must still be known
            return last, torch.where(last.isfinite().all(1), 0, NO_TOKEN).int()
        logits = self.model.head(last)
        return logits, self._sample(logits, step.logit_rows[:count])

    def _sample(self, logits: Tensor, rows: Tensor) -> Tensor:
        tables = self.lowering.tables
        state = tables.lengths, tables.tokens, tables.ints, tables.floats, tables.history, tables.bias
        return self.sample(logits, rows, *state)

    def _layouts(
        self, shape: Shape, plan: Plan | None, ledgers: list[PageLedger], hints: tuple[Any, ...]
    ) -> list[Layout | None]:
        layouts: list[Layout | None] = [None] * len(self.prepares)
        for i, group in enumerate(self.groups):
            if self.prepares[i] is None:
                continue
            if plan is None or not len(plan.rows):
                query_lens = seq_lens = np.zeros(0, np.int64)
                page_ids = np.zeros((0, 0), np.int32)
            else:
                query_lens, seq_lens = plan.query_lens, plan.seq_lens
                page_ids = ledgers[i].table[plan.rows, : cdiv(seq_lens.max(), self.limits.page_size)]
            pool, max_pages = (
                self.caches[self.model.layer_groups.index(group)][0],
                self.lowering.tables.page_ids.shape[2],
            )
            traits = shape.requests, shape.uniform, shape in self.buckets, pool, max_pages
            whole = Layout(query_lens, seq_lens, page_ids, *traits)
            layouts[i] = group.layout(whole, shape.tokens, hints[i] if hints else None)
        return layouts

    def _prepare(self, layouts: list[Layout | None]) -> None:
        for prepare, layout in zip(self.prepares, layouts, strict=True):
            if prepare:
                prepare(layout)

    @contextmanager
    def dry_running(self) -> Iterator[None]:
        # The interpreter has nothing to compile, so there it is enough to note each variant.
        with nullcontext() if self.kernels.device.type == "cuda" else divert(Launch.variant), self.noting_variants():
            yield

    def noting_variants(self) -> Any:
        return observe(lambda launch, variant: self.variants.add(variant))


def _gated(run: RunLayer, gates: Sequence[Event]) -> RunLayer:
    events = iter(gates)

    def wait_and_run(layer: Any, carry: Any, context: Context, cache: Any) -> Any:
        for event in islice(events, 1 + len(context.others)):
            event.wait()
        return run(layer, carry, context, cache)

    return wait_and_run


def _classes(most: int) -> list[int]:
    """The largest size in each shape class up to `most`, ascending."""
    return sorted({min(2**power, most) for power in range(most.bit_length() + 1)})
