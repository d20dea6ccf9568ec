"""A CPU's graph: the native kernels of a step run back to back, without the Python between them."""

import math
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
from torch.utils._pytree import tree_leaves, tree_map_only

from tritium.kernels.native.library import Recording, loaded, recording
from tritium.kernels.native.memory import new_buffer, pooled_tensor
from tritium.kernels.runtime.language import next_power_of_2
from tritium.kernels.runtime.registry import bindings

Outputs = TypeVar("Outputs")
Pool = defaultdict[int, list[np.ndarray]]  # float32 buffers, by their length

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# With these, what a step does may depend on its values.
_READS = {"tolist", "numpy", "__array__", "__dlpack__", "item", "__bool__", "__int__", "__float__", "__index__"}
_CANNOT_REPEAT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.inplace_view}


class NativeGraph(Generic[Outputs]):
    """It is recorded while its first step runs, so it costs nothing at start.

    As on a GPU, graphs of one pool overwrite each other's outputs. If the model reads a tensor's values in Python, or
    changes a shape in place or by values, nothing is replayed: each step calls the model.
    """

    def __init__(self, function: Callable[[], Outputs], pool: Pool) -> None:
        self.pool, self.replay = pool, partial(self._record, function)

    def _record(self, function: Callable[[], Outputs]) -> Outputs:
        with (recorder := _Recorder(self.pool)), _Watcher(recorder), _recording(recorder):
            outputs = function()
        if not recorder.can_repeat:
            self.replay = partial(function)
            return outputs
        parts: list[Callable[[], None]] = []
        for is_native, calls in groupby(recorder.calls, lambda each: isinstance(each, tuple)):
            if is_native:
                words, are_small = zip(*calls, strict=True)
                parts.append(partial(loaded().run, b"".join(words), all(are_small)))
            else:
                parts += calls
        self.kept, self.replay = recorder.kept, partial(_replay, parts, outputs)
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
        if old is not None:
            old.copy_(new.view(old.shape))  # which fails, where a copy would broadcast


class _Recorder(TorchDispatchMode):
    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self.calls: list[Any] = []
        self.kept: list[Any] = []  # what torch allocated, and a kernel may have the address of
        self.can_repeat = True
        self.lent: dict[int, np.ndarray] = {}  # the pool's buffers that this graph uses, by their address
        self.pool, self.free = pool, defaultdict(list, {length: own[::-1] for length, own in pool.items()})

    def add(self, words: bytes, is_small: bool) -> None:
        self.calls.append((words, is_small))

    def empty(self, shape: Sequence[int]) -> Tensor:
        """A buffer is free again once no tensor uses it, so the layers take turns on a few, which stay cached."""
        length = next_power_of_2(math.prod(shape))
        with torch._C._DisableTorchDispatch():
            if not self.free[length]:
                self.pool[length].append(new_buffer(length))
                self.free[length].append(self.pool[length][-1])
            buffer = self.free[length].pop()
            self.lent[buffer.ctypes.data] = buffer
            return pooled_tensor(buffer, shape, self.free[length])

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
            with self:  # only the parts of a composite op say whether they are views, or read values
                if (outputs := function.decompose(*args, **kwargs)) is not NotImplemented:
                    return outputs
            if function is torch.ops.aten.lift_fresh.default:  # a constant, which the step may go on to change
                function = torch.ops.aten.clone.default
            outputs = function(*args, **kwargs)
            if function.is_view or function is torch.ops.aten.detach_.default:
                return outputs
            self.can_repeat &= _CANNOT_REPEAT.isdisjoint(function.tags)
        given = {_address(each) for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)}
        outputs = tree_map_only(Tensor, lambda each: each if _address(each) in given else self._pooled(each), outputs)
        made = [
            each if isinstance(each, Tensor) and _address(each) not in given else None for each in tree_leaves(outputs)
        ]
        call = tree_map_only(Tensor, self._alias, (args, kwargs, made))
        if getattr(function, "_opname", "") in _ALLOCATIONS:
            self.kept.append(call)
        else:
            self.calls.append(partial(_repeat, function, *call))
        return outputs

    def _pooled(self, made: Tensor) -> Tensor:
        fits = made.dtype == torch.float32 and made.is_contiguous() and made.numel()
        return self.empty(made.shape).copy_(made) if fits else made

    def _alias(self, tensor: Tensor) -> Tensor:
        """The same memory, without keeping a buffer from its next user."""
        if (buffer := self.lent.get(_address(tensor))) is None:
            return tensor
        place = torch.from_numpy(buffer).untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(*place)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Watcher(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.recorder.can_repeat &= getattr(function, "__name__", "") not in _READS
        return function(*args, **kwargs or {})
