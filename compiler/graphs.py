"""Graph capture and replay for any device: a CPU gets a recording that follows the rules of a CUDA graph."""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from tritium.compiler.cuda_graphs import CudaGraph
from tritium.kernels.runtime.launch import divert

Outputs = TypeVar("Outputs", covariant=True)

# These hand a tensor's values to the host, which a graph cannot do.
HOST_READS = (
    torch.ops.aten._local_scalar_dense.default,
    torch.ops.aten.item.default,
    torch.ops.aten.is_nonzero.default,
    torch.ops.aten.nonzero.default,
    torch.ops.aten.masked_select.default,
    torch.ops.aten.equal.default,
)


class Graph(Protocol[Outputs]):
    """A captured call: a CUDA graph, or its stand-in on a CPU."""

    def replay(self) -> Outputs:
        """Run again on the same buffers, and return the same output tensors."""


class RecordedGraph(Generic[Outputs]):
    """Replays each op with the same tensors and scalars that it had at capture, without the Python in between."""

    def __init__(self, function: Callable[[], Outputs]) -> None:
        recorder = _Recorder()
        with recorder, divert(lambda launch: None):  # as on a GPU, capturing runs no kernel
            self.outputs = function()
        self.calls = recorder.calls

    def replay(self) -> Outputs:
        """Run the recorded ops again, copy their results into the recorded outputs, and return those."""
        with _disable_current_modes():
            for function, args, kwargs, outputs in self.calls:
                results = function(*args, **kwargs)
                for output, result in zip(tree_leaves(outputs), tree_leaves(results), strict=True):
                    if isinstance(output, Tensor) and output.data_ptr() != result.data_ptr():
                        output.copy_(result)
        return self.outputs


class _Recorder(TorchDispatchMode):
    """Records each torch op with its arguments and outputs, and refuses those that read values on the host."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Callable[..., Any], Any, dict[str, Any], Any]] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in HOST_READS:
            raise RuntimeError(f"{function} waits for the device, which a captured region cannot do")
        return self.record(function, args, kwargs or {})

    def record(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Call a function, keep the call for replays, and return its outputs."""
        outputs = function(*args, **kwargs)
        self.calls.append((function, args, kwargs, outputs))
        return outputs


def call_whole(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that torch.compile has compiled.

    Dynamo does not run under a dispatch mode, so a `RecordedGraph` keeps the function as one call, not op by op.
    """
    recorder = _get_current_dispatch_mode()
    if not isinstance(recorder, _Recorder):
        return function(*args)
    with _disable_current_modes():
        return recorder.record(function, args, {})


def capturer(device: torch.device) -> Callable[[Callable[[], Any]], Graph[Any]]:
    """Return the function that captures graphs on a device. Its CUDA graphs share one memory pool."""
    if device.type != "cuda":
        return RecordedGraph
    pool = torch.cuda.graph_pool_handle()
    return lambda function: CudaGraph(function, pool)
