"""A CPU's graph: the native kernels of a step run back to back, without the Python between them."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tritium.kernels.language import next_power_of_2
from tritium.kernels.native.library import Recording, loaded, recording
from tritium.kernels.registry import bindings

Outputs = TypeVar("Outputs")
Pool = defaultdict[int, list[np.ndarray]]  # float32 buffers, by their length

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "lift_fresh"}
# With these, what a step does may depend on its values.
_READS = {"tolist", "numpy", "__array__", "__dlpack__", "item", "__bool__", "__int__", "__float__", "__index__"}
_BY_VALUE = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class NativeGraph(Generic[Outputs]):
    """It is recorded while its first step runs, so it costs nothing at start.

    As on a GPU, graphs of one pool overwrite each other's outputs. If the model reads a tensor's values in Python,
    nothing is replayed: each step calls the model.
    """

    def __init__(self, function: Callable[[], Outputs], pool: Pool) -> None:
        self.pool, self.replay = pool, partial(self._record, function)

    def _record(self, function: Callable[[], Outputs]) -> Outputs:
        with (recorder := _Recorder(self.pool)), _Watcher(recorder), _recording(recorder):
            outputs = function()
        parts: list[Callable[[], None]] = []
        for is_native, calls in groupby(recorder.calls, lambda each: isinstance(each, tuple)):
            if is_native:
                words, are_small = zip(*calls, strict=True)
                parts.append(partial(loaded().run, b"".join(words), all(are_small)))
            else:
                parts += calls
        self.kept = recorder.kept
        self.replay = partial(function) if recorder.reads_values else partial(_replay, parts, outputs)
        return outputs


def native_capturer() -> Callable[[Callable[[], Outputs]], NativeGraph[Outputs]]:
    return partial(NativeGraph, pool=defaultdict(list))


def _replay(parts: list[Callable[[], None]], outputs: Outputs) -> Outputs:
    for part in parts:
        part()
    return outputs


@contextmanager
def _recording(recorder: Recording | None) -> Iterator[None]:
    token = recording.set(recorder)
    try:
        yield
    finally:
        recording.reset(token)


def _repeat(function: Any, args: Any, kwargs: Any, kept: list[Any]) -> None:
    fresh = function(*args, **kwargs)
    for old, new in zip(kept, [fresh] if isinstance(fresh, Tensor) else tree_leaves(fresh), strict=True):
        if old is not new:
            old.copy_(new)


class _Recorder(TorchDispatchMode):
    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self.calls: list[Any] = []
        self.kept: list[Any] = []  # what torch allocated, and a kernel may have the address of
        self.reads_values = False
        self.pool, self.free = pool, defaultdict(list, {length: own[::-1] for length, own in pool.items()})

    def add(self, words: bytes, is_small: bool) -> None:
        self.calls.append((words, is_small))

    def empty(self, shape: Sequence[int]) -> Tensor:
        """A buffer is free again once no tensor uses it, so the layers take turns on a few, which stay cached."""
        length = next_power_of_2(count := math.prod(shape))
        with torch._C._DisableTorchDispatch():
            if not self.free[length]:
                self.pool[length].append(torch.empty(length, dtype=torch.float32).numpy())
                self.free[length].append(self.pool[length][-1])
            view = (buffer := self.free[length].pop())[:count].reshape(shape)
            weakref.finalize(view, self.free[length].append, buffer).atexit = False
            return torch.from_numpy(view)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first use would import the compiler

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function.namespace == "tritium":
            function, args = bindings[args[-1]].run, args[:-1]
            with _recording(None):
                outputs = function(*args)
        else:
            outputs = function(*args, **kwargs)
            self.reads_values |= bool(_BY_VALUE.intersection(function.tags))
            if function.overloadpacket.__name__ in _ALLOCATIONS:
                self.kept.append(outputs)
                return outputs
            if _is_view(function, args, outputs):
                return outputs
        self.calls.append(partial(_repeat, function, args, kwargs, tree_leaves(outputs)))
        return outputs


def _is_view(function: Any, args: Any, outputs: Any) -> bool:
    """`flatten` and its like give a view or a copy, and only the result tells which."""
    first = tree_leaves(outputs)[0]
    return function.is_view and first.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()


class _Watcher(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.recorder.reads_values |= getattr(function, "__name__", "") in _READS
        return function(*args, **kwargs or {})
