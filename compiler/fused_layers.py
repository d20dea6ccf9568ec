"""An engine's use of torch.compile: a layer runs compiled only if it can be, and if that saves launches.

tritium's own ops stay as they are in a compiled layer. What Inductor fuses is the torch code between them.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from tritium.compiler.inductor import inductor
from tritium.compiler.native_graphs import within_recording
from tritium.compiler.regional import Backend, Carry, CompiledLayers, defers_writes

_log = logging.getLogger("tritium")
_MATRIX_PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm"}
# In a step of up to so many tokens, uncompiled layers on a GPU fold up to so many launches into their matrix products.
_FEW_TOKENS = 16
_FOLDED_LAUNCHES = 5


@dataclass(eq=False)
class LayerKind:
    """What compiling has shown about the layers of one structure."""

    name: str
    failure: str | None = None  # why they cannot be compiled whole
    saved_launches: int | None = None  # an estimate for one layer; None if they share the code of another kind
    has_missed: bool = False  # a step after the start found no compiled code that fits

    @property
    def is_compiled(self) -> bool:
        """Whether these layers run compiled."""
        return self.failure is None and self.saved_launches != 0


class FusedLayers(CompiledLayers):
    """Runs each layer compiled, or as it is if compiling it fails or gains nothing."""

    def __init__(self, backend: str | Backend = inductor, folds_launches: bool = False) -> None:
        """`folds_launches` says that uncompiled layers fuse their matrix products in steps of few tokens."""
        started = time.perf_counter()
        super().__init__(backend)
        self.folds_launches = folds_launches
        self.kinds: dict[Any, LayerKind] = {}  # of each layer that has run, and each end (see `Model.run_end`)
        self._kinds_by_structure: dict[tuple[type, str], LayerKind] = {}
        self._latest_saving = 0
        self._is_compiling = True
        self.seconds = time.perf_counter() - started  # what compiling has added to the start

    @property
    def layers(self) -> list[nn.Module]:
        """The layers that have run, without the model's ends."""
        return [layer for layer in self.kinds if isinstance(layer, nn.Module)]

    @property
    def num_compiled(self) -> int:
        """The number of layers that run compiled."""
        return sum(self.kinds[layer].is_compiled for layer in self.layers)

    @property
    def failures(self) -> list[LayerKind]:
        """The kinds of layer that cannot be compiled whole."""
        return [kind for kind in self._kinds_by_structure.values() if kind.failure]

    def __call__(self, layer: Any, carry: Carry, context: Any, cache: Any) -> Carry:
        kind = self._kind_of(layer)
        next_carry = None
        if self._gains(kind, len(carry[0])) and not defers_writes(cache):
            run = self._compile_and_run if self._is_compiling else self._run_or_note_miss
            next_carry = run(kind, layer, carry, context, cache)
        return next_carry or layer(*carry, context, cache)

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Count the whole of a block in `seconds`, and not only the calls in it that compile."""
        seconds_before = self.seconds
        started = time.perf_counter()
        yield
        self.seconds = seconds_before + time.perf_counter() - started

    def stop_compiling(self) -> None:
        """From now on, run only code that has been compiled. A call that none of it fits runs uncompiled."""
        super().stop_compiling()
        self._is_compiling = False

    def _kind_of(self, layer: Any) -> LayerKind:
        if layer not in self.kinds:
            structure = type(layer), repr(layer)
            self.kinds[layer] = self._kinds_by_structure.setdefault(structure, LayerKind(type(layer).__name__))
        return self.kinds[layer]

    def _gains(self, kind: LayerKind, num_tokens: int) -> bool:
        """Return whether compiled code saves more launches than it loses, in a step of this size."""
        if kind.saved_launches and self.folds_launches and num_tokens <= _FEW_TOKENS:
            return kind.is_compiled and kind.saved_launches > _FOLDED_LAUNCHES
        return kind.is_compiled

    def _compile_and_run(self, kind: LayerKind, *call: Any) -> Carry | None:
        """Run a layer, compiling it first if no code fits. Return None if that fails."""
        started = time.perf_counter()
        num_graphs = self.compilations
        try:
            next_carry = self._run_compiled(*call)
        except Exception as error:  # if the layer itself is at fault, its uncompiled call raises again
            kind.failure = describe_failure(error)
            self.seconds += time.perf_counter() - started
            return None
        if self.compilations > num_graphs:
            kind.saved_launches = max(kind.saved_launches or 0, self._latest_saving)
            self.seconds += time.perf_counter() - started
        return next_carry

    def _run_or_note_miss(self, kind: LayerKind, *call: Any) -> Carry | None:
        """Run a layer's compiled code. Return None, and count a late compilation once, if none fits."""
        next_carry = self._run_compiled(*call)
        if next_carry is None and not kind.has_missed:
            kind.has_missed = True
            self.compilations += 1
            _log.warning("%s was not compiled for a step like this one, so such steps run it uncompiled", kind.name)
        return next_carry

    def _compile(self, graph: Any, inputs: Any) -> Callable[..., Any]:
        """Compile a traced layer, unless it has nothing to fuse."""
        self._latest_saving = fusable_launches(graph.graph)
        if self._latest_saving:
            return super()._compile(graph, inputs)
        self.compilations += 1
        return within_recording(graph.forward)


def fusable_launches(graph: fx.Graph) -> int:
    """Estimate the launches that fusing saves: all but one of each run of torch ops between ops that stay apart."""
    saved = 0
    is_in_run = False
    for node in graph.nodes:
        if node.op not in ("call_function", "call_method"):
            continue
        name = getattr(node.target, "__name__", node.target)
        if getattr(node.target, "namespace", "aten") != "aten" or name in _MATRIX_PRODUCTS:
            is_in_run = False
        elif _computes(node, name):
            saved += is_in_run
            is_in_run = True
    return saved


def _computes(node: fx.Node, name: str) -> bool:
    """Return whether a traced torch op launches a kernel, unlike a view or a query of a shape."""
    result = node.meta.get("example_value")
    if not isinstance(result, Tensor) or "empty" in name:
        return False
    if name.endswith("_") or name in ("iadd", "isub", "imul", "itruediv"):  # it works in place
        return True
    inputs = tree_leaves([source.meta.get("example_value") for source in node.all_input_nodes])
    storages = {StorageWeakRef(value.untyped_storage()) for value in inputs if isinstance(value, Tensor)}
    return StorageWeakRef(result.untyped_storage()) not in storages


def first_line(error: BaseException) -> str:
    """Return the start of an error's message, for a log line."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0][:120]


def describe_failure(error: Exception) -> str:
    """Return the start of torch.compile's error, with the line of the layer's source that caused it."""
    description = first_line(getattr(error, "inner_exception", error))
    if stack := getattr(error, "real_stack", None):
        description += f" at `{stack[-1].line}`"
    return description
