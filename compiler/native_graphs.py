"""The CPU's counterpart of a CUDA graph: a step's native kernels run back to back, without the Python in between.

A native kernel is one of tritium's C++ kernels for the CPU. The C++ kernels that Inductor has generated for a compiled
layer run among them, unless they are large enough to want threads of their own. A graph also holds torch's ops.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from fractions import Fraction
from functools import partial
from itertools import groupby
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tritium.kernels.native.generated import encode_generated
from tritium.kernels.native.library import Library, Recording, empty, loaded, recording
from tritium.kernels.native.memory import buffer_length, new_buffer, pooled_tensor
from tritium.kernels.native.step import zeros
from tritium.kernels.runtime.registry import bindings

Outputs = TypeVar("Outputs")
Pool = defaultdict[int, list[np.ndarray]]  # buffers, by their length

_POOLED_DTYPES = (torch.float32, torch.bfloat16)
# Inductor's kernel runs on one thread of the graph's team if none of the step's tensors that it takes has more values.
# Above that, its own threads gain more than the return to Python costs.
_MAX_SERIAL_VALUES = 1 << 17
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# These hand a tensor's values to Python, so what a step does next may depend on them.
_HOST_READS = {"tolist", "numpy", "__array__", "__dlpack__", "item", "__bool__", "__int__", "__float__", "__index__"}
_CANNOT_REPEAT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.inplace_view}


class SingleCall(NamedTuple):
    """A whole graph that is one call into C++."""

    library: Library
    words: bytes  # its launches
    is_small: bool
    outputs: Any

    def run(self) -> Any:
        self.library.run(self.words, self.is_small)
        return self.outputs


class NativeGraph(Generic[Outputs]):
    """A graph that is recorded while its first step runs, so it costs nothing at start.

    As on a GPU, graphs of one pool overwrite each other's outputs. If the model reads a tensor's values in Python, or
    changes a shape in place or by values, nothing is replayed: each step calls the model.
    """

    def __init__(
        self, function: Callable[[], Outputs], pool: Pool, dtype: torch.dtype, headroom: Fraction = Fraction(1)
    ) -> None:
        """Each buffer is chosen as if its tensor were `headroom` times as large."""
        self.pool = pool
        self.dtype = dtype
        self.headroom = headroom
        self.single_call: SingleCall | None = None  # the recording, if it is one call that may be resized
        self.replay = partial(self._record, function)  # the first call replaces this

    def _record(self, function: Callable[[], Outputs]) -> Outputs:
        """Run the first step, and set `replay` to what the later ones run."""
        recorder = _Recorder(self.pool, self.dtype, self.headroom)
        with recorder, _HostReadDetector(recorder), _recording(recorder):
            outputs = function()
        if not recorder.can_repeat:
            self.replay = partial(function)
            return outputs

        # Neighbouring native kernels become one call into C++. torch's ops stay one call each.
        parts: list[Callable[[], None]] = []
        single_call = None
        for native, calls in groupby(recorder.calls, lambda call: call[0] if isinstance(call, tuple) else None):
            if native:
                _, words, are_small = zip(*calls, strict=True)
                single_call = SingleCall(native, b"".join(words), all(are_small), outputs)
                parts.append(partial(native.run, single_call.words, single_call.is_small))
            else:
                parts += calls
        self.kept = recorder.kept
        self.single_call = single_call if len(parts) == 1 and not recorder.depends_on_size else None
        self.replay = partial(_replay, parts, outputs)
        return outputs


def native_capturer(dtype: torch.dtype) -> Callable[..., NativeGraph[Any]]:
    """Return a function that makes native graphs of a model with this dtype, which share one pool of buffers."""
    return partial(NativeGraph, pool=defaultdict(list), dtype=dtype)


@contextmanager
def paused_recording() -> Iterator[None]:
    """Hide the recorder of a native graph, if there is one, from Dynamo, which does not run under it."""
    if recording.get() is None:
        yield
        return
    with _pop_mode_temporarily(), _disable_current_modes():
        yield


def within_recording(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that resumes a paused recording for as long as `function` runs."""

    def resume_and_call(*args: Any) -> Any:
        recorder = recording.get()
        with recorder if isinstance(recorder, _Recorder) else nullcontext():
            return function(*args)

    return resume_and_call


def run_generated_kernel(kernel: Callable[..., None], fits_any_size: bool, *args: Any) -> None:
    """Run one of Inductor's C++ kernels, which no dispatch mode sees, and add it to the graph being recorded."""
    kernel(*args)
    recorder = recording.get()
    if isinstance(recorder, _Recorder):
        recorder.depends_on_size |= not fits_any_size
        with torch._C._DisableTorchDispatch():
            recorder.add_generated(kernel, args)


def generated_buffer(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an uninitialised tensor for Inductor's code, from the pool that native kernels' outputs come from."""
    if not math.prod(shape):
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    length = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    with torch._C._DisableTorchDispatch():
        return empty(length, dtype=dtype).as_strided(shape, strides)


def _replay(parts: list[Callable[[], None]], outputs: Outputs) -> Outputs:
    for part in parts:
        part()
    return outputs


@contextmanager
def _recording(recorder: Recording | None) -> Iterator[None]:
    """Make native kernels report their launches to `recorder`, or to nobody, within this block."""
    token = recording.set(recorder)
    try:
        yield
    finally:
        recording.reset(token)


def _repeat(function: Any, args: Any, kwargs: Any, outputs: list[Any]) -> None:
    """Run a recorded torch op again, and copy its results into the tensors that later calls read."""
    results = function(*args, **kwargs)
    for output, result in zip(outputs, [results] if isinstance(results, Tensor) else tree_leaves(results), strict=True):
        if output is not None:
            output.copy_(result.view(output.shape))  # `view` fails on a changed size, where a copy would broadcast


class _Recorder(TorchDispatchMode):
    """Records a step's native kernel launches and torch ops in order, and gives them buffers from the pool."""

    def __init__(self, pool: Pool, dtype: torch.dtype, headroom: Fraction) -> None:
        super().__init__()
        self.headroom = headroom
        self.dtype = dtype  # of the model, and so of the library that most launches are for
        self.calls: list[Any] = []
        self.kept: list[Any] = []  # keeps torch's allocations alive, since kernels may hold their addresses
        self.can_repeat = True
        self.depends_on_size = False  # whether it has compiled code that some other size of step may not run
        self.buffers: dict[int, np.ndarray] = {}  # the pool's buffers that this graph uses, by their address
        self.pool = pool
        self.free = defaultdict(list, {length: buffers[::-1] for length, buffers in pool.items()})

    def add(self, native: Library, words: bytes, is_small: bool) -> None:
        """Record the launch of a native kernel, whose arguments are packed into the bytes `words`."""
        self.calls.append((native, words, is_small))

    def add_generated(self, kernel: Callable[..., None], args: Sequence[Any]) -> None:
        """Record a call of one of Inductor's kernels: as a launch if it is small, and otherwise as a Python call."""
        tensors = [argument for argument in args if isinstance(argument, Tensor)]
        pooled_sizes = [tensor.numel() for tensor in tensors if _address(tensor) in self.buffers]
        is_small = max(pooled_sizes, default=0) <= _MAX_SERIAL_VALUES
        native = loaded(self.dtype)
        if is_small and (words := encode_generated(native, kernel, args)):
            self.add(native, words, is_small=True)
            self.kept += [tensor for tensor in tensors if _address(tensor) not in self.buffers]
        else:
            self.calls.append(partial(kernel, *tree_map_only(Tensor, self.alias, args)))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a tensor from the pool.

        A buffer is free again once no tensor uses it, so the layers reuse a few buffers, which stay in the CPU's cache.
        """
        length = buffer_length([math.ceil(math.prod(shape) * self.headroom)], dtype)
        with torch._C._DisableTorchDispatch():
            if not self.free[length]:
                self.pool[length].append(new_buffer(length))
                self.free[length].append(self.pool[length][-1])
            buffer = self.free[length].pop()
            self.buffers[buffer.ctypes.data] = buffer
            return pooled_tensor(buffer, shape, dtype, self.free[length])

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first use would import the compiler

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function.namespace == "tritium":
            binding = bindings[args[-1]]  # the last argument names the binding
            function = binding.run
            args = args[:-1]
            if binding.runs_natively(args):  # a compiled layer calls every op this way
                with self:
                    return function(*args)
            with _recording(None):
                outputs = function(*args)
        else:
            with self:  # only the parts of a composite op say whether they are views, or read values
                if (outputs := function.decompose(*args, **kwargs)) is not NotImplemented:
                    return outputs
            if function is torch.ops.aten.lift_fresh.default:  # a constant, which the step may go on to change
                function = torch.ops.aten.clone.default
            outputs = function(*args, **kwargs)
            if function.is_view or function is torch.ops.aten.detach_.default:
                return outputs
            if function is torch.ops.aten.zeros_like.default and _fits_pool(outputs):  # as every first residual is
                return zeros(outputs.shape, outputs.dtype)
            self.can_repeat &= _CANNOT_REPEAT.isdisjoint(function.tags)
        return self._record_call(function, args, kwargs, outputs)

    def _record_call(self, function: Any, args: Any, kwargs: Any, outputs: Any) -> Any:
        """Record an op that has just run. Return its outputs, with those that it allocated moved into the pool."""
        input_addresses = {_address(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}

        def is_new(leaf: Any) -> bool:
            return isinstance(leaf, Tensor) and _address(leaf) not in input_addresses

        outputs = tree_map_only(
            Tensor, lambda tensor: self._move_to_pool(tensor) if is_new(tensor) else tensor, outputs
        )
        new_outputs = [leaf if is_new(leaf) else None for leaf in tree_leaves(outputs)]
        call = tree_map_only(Tensor, self.alias, (args, kwargs, new_outputs))
        if getattr(function, "_opname", "") in _ALLOCATIONS:
            self.kept.append(call)
        else:
            self.calls.append(partial(_repeat, function, *call))
        return outputs

    def _move_to_pool(self, tensor: Tensor) -> Tensor:
        """Return a pooled copy of a contiguous float32 or bfloat16 tensor, and any other tensor as it is."""
        return self.empty(tensor.shape, tensor.dtype).copy_(tensor) if _fits_pool(tensor) else tensor

    def alias(self, tensor: Tensor) -> Tensor:
        """Return a tensor over the same memory that does not keep a pooled buffer from its next user."""
        if (buffer := self.buffers.get(_address(tensor))) is None:
            return tensor
        storage = torch.from_numpy(buffer).untyped_storage()
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _fits_pool(tensor: Tensor) -> bool:
    return tensor.dtype in _POOLED_DTYPES and tensor.is_contiguous() and tensor.numel() > 0


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _HostReadDetector(TorchFunctionMode):
    """Marks a recording as not replayable if Python reads a tensor's values."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.recorder.can_repeat &= getattr(function, "__name__", "") not in _HOST_READS
        return function(*args, **kwargs or {})
