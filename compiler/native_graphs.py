"""A CPU's graph: the native kernels of a step run back to back, without the Python between them."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tritium.kernels.native.library import Call, listening, loaded
from tritium.kernels.registry import bindings

Outputs = TypeVar("Outputs")

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# With these, what a step does may depend on its values.
_READS = {"tolist", "numpy", "__array__", "__dlpack__", "item", "__bool__", "__int__", "__float__", "__index__"}
_BY_VALUE = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class NativeGraph(Generic[Outputs]):
    """It is recorded while its first step runs, so it costs nothing at start. Every tensor of that step is kept.

    If the model reads a tensor's values in Python, it is never replayed: each step calls the model.
    """

    def __init__(self, function: Callable[[], Outputs]) -> None:
        self.replay: Callable[[], Outputs] = partial(self._record, function)

    def _record(self, function: Callable[[], Outputs]) -> Outputs:
        with (recorder := _Recorder()), _Watcher(recorder), listening(recorder.calls.append):
            outputs = function()
        parts: list[Callable[[], None]] = []
        for is_native, calls in groupby(recorder.calls, lambda each: isinstance(each, Call)):
            own = list(calls)
            parts += [partial(_run, b"".join(each.words for each in own), own)] if is_native else own

        def replay() -> Outputs:
            for part in parts:
                part()
            return outputs

        self.replay = function if recorder.reads_values else replay
        return outputs


def _run(words: bytes, calls: list[Call]) -> None:
    loaded().run(words, all(each.is_small for each in calls))


def _repeat(function: Any, args: Any, kwargs: Any, kept: list[Any]) -> None:
    fresh = function(*args, **kwargs)
    for old, new in zip(kept, [fresh] if isinstance(fresh, Tensor) else tree_leaves(fresh), strict=True):
        if old is not new:
            old.copy_(new)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []
        self.reads_values = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first use would import the compiler

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function.namespace == "tritium":
            binding, args = bindings[args[-1]], args[:-1]
            if all(each.native for each in binding.reachable.values()):
                with self:
                    return binding.run(*args)
            with listening(lambda call: None):
                outputs = (function := binding.run)(*args)
        else:
            outputs = function(*args, **kwargs)
            self.reads_values |= bool(_BY_VALUE.intersection(function.tags))
            if function.overloadpacket.__name__ in _ALLOCATIONS or _is_view(function, args, outputs):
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
