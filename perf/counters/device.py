"""A GPU that only keeps books. Its tensors are on the meta device, so what crosses to the host can be told apart."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.fx.experimental import _config as tracing
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tritium.compiler.graphs import HOST_READS
from tritium.compiler.streams import Event, Stream
from tritium.kernels.distributed import collectives
from tritium.kernels.runtime.launch import Launch, divert, observe
from tritium.kernels.runtime.registry import bindings

aten = torch.ops.aten
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "triton"}
# These only pass work on, so it is put down to their callers.
_RELAYS = ("tritium.perf.counters.", "tritium.compiler.streams", "tritium.kernels.distributed.collectives")
# What a rank of so many sends around a ring, for each byte of its argument.
_SENT: dict[str, Callable[[int], float]] = {
    "all_reduce": lambda ranks: 2 - 2 / ranks,
    "all_gather": lambda ranks: ranks - 1,
    "reduce_scatter": lambda ranks: 1 - 1 / ranks,
    "all_to_all": lambda ranks: 1 - 1 / ranks,
    "broadcast": lambda ranks: 1,
}
_PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm"}
_NEEDS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}


def place_of(frame: FrameType) -> str | None:
    """The function that a frame belongs to, or None if it is not tritium's or a plugin's own."""
    module = frame.f_globals.get("__name__", "torch")
    code = frame.f_code
    if module.partition(".")[0] in _LIBRARIES or module.startswith(_RELAYS) or code.co_filename.startswith("<"):
        return None
    file = module.removeprefix("tritium.").replace(".", "/") if module.startswith("tritium.") else None
    return f"{code.co_qualname.partition('.<locals>')[0]} ({file or Path(code.co_filename).stem}.py)"


def _caller() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and not place_of(frame):
        frame = frame.f_back
    return (frame and place_of(frame)) or "an unknown place"


class CountingDevice(TorchDispatchMode):
    """`counts` maps each kind of event to its causes. Whatever the host reads from this device is zero."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.launches: list[Launch] = []

    @contextmanager
    def counting(self) -> Iterator[defaultdict[str, Counter[str]]]:
        """Gives the counts of what happens inside, which no enclosing count gets."""
        outer, self.counts, self.launches = self.counts, defaultdict(Counter), []
        try:
            yield self.counts
        finally:
            self.counts = outer

    @contextmanager
    def installed(self) -> Iterator[None]:
        def synchronize(device: Any = None) -> None:
            self.note("syncs", "synchronize")

        def watched(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
            """Making a meta tensor from Python's values reaches no dispatch mode."""

            def call(*args: Any, **kwargs: Any) -> Tensor:
                made = make(*args, **kwargs)
                if not torch.compiler.is_compiling() and made.is_meta and not isinstance(args[-1], Tensor):
                    self._blocking_upload(make.__name__)
                return made

            return call

        # torch lists its constructors once. If it listed the wrappers, `with device` would pass the real ones over.
        _device_constructors()
        with ExitStack() as stack, torch.inference_mode(), divert(Launch.variant), self:
            stack.enter_context(patch.object(torch.cuda, "synchronize", synchronize))
            stream = SimpleNamespace(synchronize=synchronize)
            stack.enter_context(patch.object(torch.cuda, "current_stream", lambda device=None: stream))
            stack.enter_context(patch.object(tracing, "meta_nonzero_assume_all_nonzero", True))
            for name in ("tensor", "as_tensor"):
                stack.enter_context(patch.object(torch, name, watched(getattr(torch, name))))
            yield

    def note(self, kind: str, what: str, amount: int = 1) -> None:
        self.counts[kind][f"{what} in {_caller()}"] += amount

    def note_collective(self, what: str, size: int) -> None:
        self.note("collectives", what)
        self.note("bytes_sent", what, size)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        if function.namespace == "tritium":
            with self, observe(self._launched):
                return bindings[args[-1]].run(*args[:-1])
        if function.namespace == collectives.NAMESPACE:
            if size := args[0].nbytes:
                self.note_collective(name, round(size * _SENT[name](collectives.groups[args[-1]].size)))
            return function(*args, **kwargs)
        if name in ("to", "item", "is_nonzero", "reshape", "flatten", "contiguous", "type_as", "argwhere"):
            with self:  # whether these do any work shows in the ops that they consist of
                return function.decompose(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if name in ("copy_", "_to_copy") and self._crosses(name, args, kwargs):
            return args[0].zero_() if name == "copy_" else torch.zeros_like(args[0], **_placement(kwargs))
        if function in HOST_READS and tensors[0].is_meta:
            self.note("syncs", "item" if name == "_local_scalar_dense" else name)
            return function(*(torch.zeros_like(each, device="cpu") for each in args))
        try:
            outputs = function(*args, **kwargs)
        except RuntimeError:
            if not _NEEDS_VALUES.intersection(function.tags) and name != "repeat_interleave":
                raise
            # The size of its output depends on values, so the host must wait for them.
            self.note("syncs", name)
            on_host = tree_map_only(Tensor, partial(torch.ones_like, device="cpu"), args)
            return tree_map_only(Tensor, partial(torch.empty_like, device="meta"), function(*on_host, **kwargs))
        if any(isinstance(each, Tensor) and each.is_meta for each in (*tensors, *tree_leaves(outputs))):
            if any(not each.is_meta and each.ndim for each in tensors):
                self._blocking_upload(name)
            if name == "index" and any(each.dtype == torch.bool for each in tensors[1:]):
                self.note("syncs", "indexing by a mask")
            if not function.is_view and name not in _ALLOCATIONS:
                self.note("launches", name)
            if name in _PRODUCTS:
                self.note("matrix_flops", name, 2 * outputs.numel() * args[name == "addmm"].shape[-1])
        return outputs

    def _blocking_upload(self, name: str) -> None:
        self.note("copies_to_device", name)
        self.note("syncs", f"a blocking copy for {name}")

    def _crosses(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        source = args[name == "copy_"]
        target = args[0].device if name == "copy_" else kwargs.get("device") or source.device
        if not isinstance(source, Tensor) or source.is_meta == (target.type == "meta"):
            return False
        way = "to_host" if source.is_meta else "to_device"
        self.note(f"copies_{way}", "copy")
        self.note(f"bytes_{way}", "copy", source.nbytes)
        if not (kwargs.get("non_blocking") or any(args[2:])):
            self.note("syncs", "a blocking copy")
        return True

    def _launched(self, launch: Launch, outcome: object) -> None:
        self.counts["launches"][launch.name] += 1
        self.launches.append(launch)


def _placement(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: kwargs[name] for name in ("dtype", "device") if name in kwargs}


class CountingGraph:
    """A replay counts again all that the capture did. A real capture would fail on a sync; this one reports it."""

    def __init__(self, device: CountingDevice, function: Callable[[], Any]) -> None:
        with device.counting() as self.counts:
            self.device, self.outputs = device, function()

    def replay(self) -> Any:
        self.device.note("replays", "replay")
        for kind, causes in self.counts.items():
            self.device.counts["launches_in_graphs" if kind == "launches" else kind].update(causes)
        return self.outputs


class CountingStream(Stream):
    """As a GPU that is slower than the host: nothing has landed until the host waits for it."""

    def __init__(self, device: CountingDevice) -> None:
        self.device, self.queued, self.landed = device, 0, 0

    def run(self, work: Callable[[], object]) -> None:
        self.queued += 1
        work()

    def record(self) -> Event:
        return _Event(self, self.queued)


class _Event:
    def __init__(self, stream: CountingStream, place: int) -> None:
        self.stream, self.place = stream, place

    def query(self) -> bool:
        return self.place <= self.stream.landed

    def synchronize(self) -> None:
        if not self.query() and self.place == self.stream.queued:
            self.stream.device.note("syncs", "a wait with no work queued behind it")
        self.stream.landed = max(self.stream.landed, self.place)

    def wait(self) -> None:
        """There is one stream, so its order is enough."""

    def elapsed_time(self, end: Any, /) -> float:
        return 0.0
