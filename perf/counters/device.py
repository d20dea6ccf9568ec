"""A stand-in for a GPU that computes nothing, and counts launches, copies, syncs and collectives.

Its tensors are on the meta device, so any transfer between it and the host is visible.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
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
from tritium.perf.counters.callers import current_caller

# For each kind of event, such as "syncs", how much of it each cause accounts for.
Counts = defaultdict[str, Counter[str]]

# The bytes that one rank sends around a ring for each byte of its argument, given the number of ranks.
_BYTES_SENT_PER_BYTE: dict[str, Callable[[int], float]] = {
    "all_reduce": lambda num_ranks: 2 - 2 / num_ranks,
    "all_gather": lambda num_ranks: num_ranks - 1,
    "reduce_scatter": lambda num_ranks: 1 - 1 / num_ranks,
    "all_to_all": lambda num_ranks: 1 - 1 / num_ranks,
    "broadcast": lambda num_ranks: 1,
}
_MATRIX_PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
# Whether these do any work shows only in the ops that they decompose into.
_COMPOSITE_OPS = {"to", "item", "is_nonzero", "reshape", "flatten", "contiguous", "type_as", "argwhere"}
_VALUE_DEPENDENT_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class CountingDevice(TorchDispatchMode):
    """Intercepts every torch op and counts what it would cost on a GPU. Whatever the host reads back is zero."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counts = defaultdict(Counter)
        self.launches: list[Launch] = []  # Triton's, since `counting` was last entered

    @contextmanager
    def counting(self) -> Iterator[Counts]:
        """Yield the counts of what happens inside the block. An enclosing block does not get them."""
        outer_counts = self.counts
        self.counts = defaultdict(Counter)
        self.launches = []
        try:
            yield self.counts
        finally:
            self.counts = outer_counts

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Send torch's ops, Triton's launches and CUDA's synchronisations to this device inside the block."""

        def synchronize(device: object = None) -> None:
            self.note("syncs", "synchronize")

        # torch lists its constructors once. If it listed the wrappers, `with device` would pass the real ones over.
        _device_constructors()
        stream = SimpleNamespace(synchronize=synchronize)
        with ExitStack() as stack, torch.inference_mode(), divert(Launch.variant), self:
            stack.enter_context(patch.object(torch.cuda, "synchronize", synchronize))
            stack.enter_context(patch.object(torch.cuda, "current_stream", lambda device=None: stream))
            stack.enter_context(patch.object(tracing, "meta_nonzero_assume_all_nonzero", True))
            for name in ("tensor", "as_tensor"):
                stack.enter_context(patch.object(torch, name, self._count_uploads_of(getattr(torch, name))))
            yield

    def note(self, kind: str, what: str, amount: int = 1) -> None:
        """Count an event, and charge it to the function that caused it."""
        self.counts[kind][f"{what} in {current_caller()}"] += amount

    def note_collective(self, what: str, num_bytes: int) -> None:
        """Count a collective in which this rank sends `num_bytes`."""
        self.note("collectives", what)
        self.note("bytes_sent", what, num_bytes)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Count one op, and return outputs of the right shapes."""
        kwargs = kwargs or {}
        name = function.overloadpacket.__name__
        if function.namespace == "tritium":
            with self, observe(self._count_triton_launch):
                return bindings[args[-1]].run(*args[:-1])
        if function.namespace == collectives.NAMESPACE:
            if num_bytes := args[0].nbytes:
                num_ranks = collectives.groups[args[-1]].size
                self.note_collective(name, round(num_bytes * _BYTES_SENT_PER_BYTE[name](num_ranks)))
            return function(*args, **kwargs)
        if name in _COMPOSITE_OPS:
            with self:
                return function.decompose(*args, **kwargs)

        if name in ("copy_", "_to_copy") and self._count_transfer(name, args, kwargs):
            if name == "copy_":
                return args[0].zero_()
            placement = {key: kwargs[key] for key in ("dtype", "device") if key in kwargs}
            return torch.zeros_like(args[0], **placement)

        inputs = _tensors_in((args, kwargs))
        if function in HOST_READS and inputs[0].is_meta:
            self.note("syncs", "item" if name == "_local_scalar_dense" else name)
            return function(*(torch.zeros_like(arg, device="cpu") for arg in args))

        try:
            outputs = function(*args, **kwargs)
        except RuntimeError:
            if not _VALUE_DEPENDENT_TAGS.intersection(function.tags) and name != "repeat_interleave":
                raise
            # The size of its output depends on values, so the host must wait for them.
            self.note("syncs", name)
            host_args = tree_map_only(Tensor, partial(torch.ones_like, device="cpu"), args)
            host_outputs = function(*host_args, **kwargs)
            return tree_map_only(Tensor, partial(torch.empty_like, device="meta"), host_outputs)

        if any(tensor.is_meta for tensor in inputs + _tensors_in(outputs)):
            self._count_device_op(function, args, inputs, outputs)
        return outputs

    def _count_device_op(self, function: Any, args: Any, inputs: list[Tensor], outputs: Any) -> None:
        """Count the launch, FLOPs and hidden syncs of a torch op that ran on the device."""
        name = function.overloadpacket.__name__
        if any(not tensor.is_meta and tensor.ndim for tensor in inputs):
            self._count_blocking_upload(name)
        if name == "index" and any(index.dtype == torch.bool for index in inputs[1:]):
            self.note("syncs", "indexing by a mask")
        if not function.is_view and name not in _ALLOCATIONS:
            self.note("launches", name)
        if name in _MATRIX_PRODUCTS:
            left = args[1] if name == "addmm" else args[0]
            self.note("matrix_flops", name, 2 * outputs.numel() * left.shape[-1])

    def _count_transfer(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        """Count a copy if it goes between the host and the device, and return whether it does."""
        if name == "copy_":
            source = args[1]
            target_device = args[0].device
        else:
            source = args[0]
            target_device = kwargs.get("device") or source.device
        if not isinstance(source, Tensor) or source.is_meta == (target_device.type == "meta"):
            return False

        direction = "to_host" if source.is_meta else "to_device"
        self.note(f"copies_{direction}", "copy")
        self.note(f"bytes_{direction}", "copy", source.nbytes)
        is_non_blocking = kwargs.get("non_blocking") or any(args[2:])
        if not is_non_blocking:
            self.note("syncs", "a blocking copy")
        return True

    def _count_uploads_of(self, constructor: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Wrap a tensor constructor, since making a meta tensor from Python's values reaches no dispatch mode."""

        def counted(*args: Any, **kwargs: Any) -> Tensor:
            tensor = constructor(*args, **kwargs)
            if not torch.compiler.is_compiling() and tensor.is_meta and not isinstance(args[-1], Tensor):
                self._count_blocking_upload(constructor.__name__)
            return tensor

        return counted

    def _count_blocking_upload(self, name: str) -> None:
        self.note("copies_to_device", name)
        self.note("syncs", f"a blocking copy for {name}")

    def _count_triton_launch(self, launch: Launch, outcome: object) -> None:
        self.counts["launches"][launch.name] += 1
        self.launches.append(launch)


def _tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class CountingGraph:
    """A CUDA graph whose replay counts again everything that its capture did.

    A real capture would fail on a sync. This one reports the sync.
    """

    def __init__(self, device: CountingDevice, function: Callable[[], Any]) -> None:
        self.device = device
        with device.counting() as self.counts:
            self.outputs = function()

    def replay(self) -> Any:
        self.device.note("replays", "replay")
        for kind, causes in self.counts.items():
            replayed_kind = "launches_in_graphs" if kind == "launches" else kind
            self.device.counts[replayed_kind].update(causes)
        return self.outputs


class CountingStream(Stream):
    """The stream of a GPU that is slower than the host: no work counts as finished until the host waits for it."""

    def __init__(self, device: CountingDevice) -> None:
        self.device = device
        self.num_queued = 0
        self.num_finished = 0

    def run(self, work: Callable[[], object]) -> None:
        self.num_queued += 1
        work()

    def record(self) -> Event:
        return _CountingEvent(self, self.num_queued)


class _CountingEvent:
    """An event after the first `position` pieces of work. Waiting for it is a sync if that leaves the GPU idle."""

    def __init__(self, stream: CountingStream, position: int) -> None:
        self.stream = stream
        self.position = position

    def query(self) -> bool:
        return self.position <= self.stream.num_finished

    def synchronize(self) -> None:
        if not self.query() and self.position == self.stream.num_queued:
            self.stream.device.note("syncs", "a wait with no work queued behind it")
        self.stream.num_finished = max(self.stream.num_finished, self.position)

    def wait(self) -> None:
        """Do nothing: there is one stream, so its order is enough."""

    def elapsed_time(self, end: Any, /) -> float:
        return 0.0
