"""Runs a range of a model's layers over a carry: the tensors, with a row for each token, that pass between layers.

Usually the range is the whole model. A pipeline stage has only some of the layers, and a part of a split prefill runs
only some, so the carry may also come from, and go to, another device or another step.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from tritium.batch.request import Plan
from tritium.batch.tables import Shape, Step
from tritium.compiler.regional import CompiledLayers
from tritium.compiler.streams import Event, Stream
from tritium.engine.worker.attention_planner import Hints
from tritium.engine.worker.decoding import Lowered
from tritium.engine.worker.kv_cache import KVCache
from tritium.engine.worker.split_prefill import WHOLE, copy_step, layers_of_part
from tritium.models.layers.caches import Context
from tritium.models.model import Carry, LayerStack, RunLayer, run_layer


class RunMode(NamedTuple):
    """The settings of a step whose layers run differently from its captured graph."""

    is_eager: bool = False  # the layers run uncompiled
    hints: Hints = ()
    gates: Sequence[Event] = ()  # for each cache, a copy that its layer waits for
    part: tuple[int, int] = WHOLE  # see `Plan.part`
    resumes: bool = False  # an earlier part has built the step's tensors
    group_tokens: tuple[int, ...] | None = None  # see `Step.group_tokens`
    num_micro_batches: int = 1


AS_CAPTURED = RunMode()
EAGER = RunMode(is_eager=True)


class CarryLink(Protocol):
    """Connects this device's layers to those before and after them, through static buffers that graphs can hold."""

    def receive(self, num_tokens: int) -> None:
        """Outside any graph: fill the incoming buffers."""

    def incoming(self, num_tokens: int) -> Carry:
        """Return the carry that was received."""

    def hand_on(self, carry: Carry) -> None:
        """Copy a carry to the outgoing buffers."""

    def send(self, num_tokens: int) -> None:
        """Outside any graph: send the outgoing buffers."""


class LayerRunner:
    """Runs those of a step's layers that are on this device."""

    def __init__(
        self,
        stack: LayerStack,
        kv_cache: KVCache,
        stream: Stream,
        compiled_layers: CompiledLayers | None = None,
        link: CarryLink | None = None,
    ) -> None:
        """`stack` is the target model, or something that wraps it."""
        self.stack = stack
        self.kv_cache = kv_cache
        self.model = kv_cache.models[0]
        self.stream = stream
        self.compiled_layers = compiled_layers
        self.link = link
        self._paused: Lowered | None = None
        self._paused_carry: Carry | None = None

    def mode_of(self, plan: Plan, shape: Shape, hints: Hints, has_graph: bool) -> RunMode:
        """Return how a plan's layers run. Call it once for each plan, just before the layers are queued."""
        gates = self._await_copies(plan, shape, has_graph) if self.kv_cache.pending_copies else ()
        if not (plan.is_eager or hints or gates):
            return AS_CAPTURED
        return RunMode(
            is_eager=plan.is_eager or bool(hints),
            hints=hints,
            gates=gates,
            part=plan.part,
            resumes=plan.part[0] > 1,
            group_tokens=plan.group_tokens,
            num_micro_batches=plan.num_micro_batches,
        )

    def receive_carry(self, shape: Shape, mode: RunMode) -> None:
        """Receive the carry if the device before this one sends it in this step."""
        if self.link and self._receives(mode):
            self.link.receive(shape.tokens)

    def send_carry(self, shape: Shape, mode: RunMode) -> None:
        """Send the carry to the layers after this device's, if the step has run this device's last layer."""
        if self.link and self.model.own_layers[-1] in self._layers(mode):
            self.link.send(shape.tokens)

    def paused_step(self) -> Lowered:
        """Return the step whose earlier parts have run."""
        assert self._paused
        return self._paused

    def run(self, lowered: Lowered, mode: RunMode) -> tuple[Lowered, Tensor | None]:
        """Run the layers. Return the step as it ran, and its hidden states [tokens, hidden] unless parts remain.

        On a device that lacks the model's last layer, the hidden states are only a placeholder of that length.
        """
        part, num_parts = mode.part
        if num_parts > 1 and not mode.resumes:
            lowered = lowered._replace(step=copy_step(lowered.step))
        step = lowered.step
        if mode is not AS_CAPTURED:
            step = step._replace(
                hints=mode.hints, group_tokens=mode.group_tokens, num_micro_batches=mode.num_micro_batches
            )

        carry = self._run_range(step, lowered.caches, mode)
        if num_parts > 1:
            self._paused = lowered if part < num_parts else None
            self._paused_carry = carry if part < num_parts else None
            if part < num_parts:
                return lowered, None

        assert carry
        return lowered, self.stack.finish(carry) if self.model.is_last else carry[0]

    def _run_range(self, step: Step, caches: Sequence[Any], mode: RunMode) -> Carry | None:
        """Fetch the carry, run the step's layers on this device, and hand the carry on if they were the last here."""
        own_layers = self.model.own_layers
        layers = self._layers(mode)
        carry = self._paused_carry if mode.resumes else None
        if self.link and self._receives(mode):
            carry = self.link.incoming(len(step.input_ids))
            if mode.part != WHOLE:  # the steps between the parts overwrite the link's buffers
                carry = tuple(tensor.clone() for tensor in carry)
        if not layers:
            return carry

        run: RunLayer = run_layer if mode.is_eager else self.compiled_layers or run_layer
        carry = self.stack.run_layers(step, caches, _gated(run, mode.gates) if mode.gates else run, carry, layers)
        if mode.gates:  # the caches of other models come last
            mode.gates[-1].wait()

        if self.link and own_layers[-1] in layers and not self.model.is_last:
            self.link.hand_on(carry)
        return carry

    def _receives(self, mode: RunMode) -> bool:
        """Return whether a step runs the layer before this device's first."""
        return self.model.own_layers.start - 1 in layers_of_part(mode.part, self.model.num_layers)

    def _layers(self, mode: RunMode) -> range:
        """Return the layers that a step runs on this device."""
        own_layers = self.model.own_layers
        if mode.part == WHOLE:
            return own_layers
        layers = layers_of_part(mode.part, self.model.num_layers)
        return range(max(layers.start, own_layers.start), min(layers.stop, own_layers.stop))

    def _await_copies(self, plan: Plan, shape: Shape, has_graph: bool) -> Sequence[Event]:
        """Return the pending copies of the cache if each layer can wait for its own. Else wait for all of them."""
        copies = self.kv_cache.take_pending_copies()
        assert copies
        prefers_graph = shape.uniform or shape.draft or (has_graph and not copies.is_long)
        runs_each_layer_once = plan.part == WHOLE and plan.num_micro_batches == 1
        # A model that cannot be captured runs through transformers, which calls the layers itself.
        if self.model.capturable and runs_each_layer_once and not prefers_graph:
            return copies.events
        self.stream.run(copies.events[-1].wait)
        return ()


def _gated(run: RunLayer, gates: Sequence[Event]) -> RunLayer:
    """Return a `RunLayer` that first waits for the next gate, once for each cache of the layer."""
    events = iter(gates)

    def wait_and_run(layer: nn.Module, carry: Carry, context: Context, cache: Any) -> Carry:
        num_caches = 1 + len(context.others) if cache else 0
        for event in islice(events, num_caches):
            event.wait()
        return run(layer, carry, context, cache)

    return wait_and_run
