"""Records the Triton launches and the torch calls that a function would make on a GPU, without doing their work."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tritium.compiler.ahead_of_time import Build
from tritium.compiler.prediction.analysis import analyse_fully
from tritium.compiler.prediction.facts import LaunchFacts
from tritium.compiler.prediction.library import LibraryFacts
from tritium.compiler.prediction.traffic import storage_id
from tritium.kernels.runtime.launch import Launch, divert
from tritium.kernels.runtime.registry import bindings, dtype_name
from tritium.kernels.runtime.target import Target

_MAX_INTERPRETED_PASSES = 300  # through a kernel's code and its loops, by all programs together
# For each matrix product, the position of its left matrix among the arguments.
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_scaled_mm": 0, "_int_mm": 0}
_GATHERS = ("index", "index_select", "gather", "embedding")
_SCATTERS = ("index_put_", "index_copy_", "index_add_", "scatter_", "scatter_add_")
_WITHOUT_KERNEL = ("empty", "new_empty", "_unsafe_view", "_local_scalar_dense", "lift_fresh", "scalar_tensor")


class Recorded(NamedTuple):
    """One kernel that would run."""

    facts: LaunchFacts | LibraryFacts
    build: Build | None = None  # of a Triton kernel


def record(function: Callable[[], object], target: Target) -> list[Recorded]:
    """Return the kernels that a function would start, in order."""
    recorder = _Recorder(target)
    with torch.no_grad(), divert(recorder.add_launch), recorder:
        function()
    return recorder.kernels


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _stored_bytes(tensor: Tensor) -> int:
    """Return a tensor's bytes, counting those of a broadcast axis once."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


class _Recorder(TorchDispatchMode):
    """Work on integers alone is really done, since later kernels may loop over its results. All else is skipped."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.kernels: list[Recorded] = []
        # The outputs of skipped work, by `storage_id`. A weak reference keeps the id from being used again.
        self.unwritten: dict[int, StorageWeakRef] = {}

    def add_launch(self, launch: Launch) -> None:
        with _disable_current_modes():
            facts, build, written = analyse_fully(launch, self.target, self.unwritten)
            self.kernels.append(Recorded(facts, build))
            passes = facts.num_programs * sum(part.passes.mean() for part in facts.parts)
            if passes <= _MAX_INTERPRETED_PASSES and self._are_known_integers((launch.args, launch.constants)):
                launch.run()
            else:
                self._skip_writing(written)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:
            if function.namespace == "tritium":
                return bindings[args[-1]].run(*args[:-1])
            decomposed = function.decompose(*args, **kwargs)
        if decomposed is not NotImplemented:
            return decomposed

        name = function.overloadpacket.__name__
        if function.is_view or name.startswith(_WITHOUT_KERNEL):
            return function(*args, **kwargs)
        if self._are_known_integers((args, kwargs)):
            result = function(*args, **kwargs)
        else:
            result = self._skip(function, args, kwargs)
        if any(tensor.numel() for tensor in _tensors(result)):
            self.kernels.append(Recorded(_library_facts(name, args, _tensors(result))))
        return result

    def _are_known_integers(self, values: Any) -> bool:
        return not any(
            tensor.is_floating_point() or tensor.is_meta or storage_id(tensor) in self.unwritten
            for tensor in _tensors(values)
        )

    def _skip_writing(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self.unwritten[storage_id(tensor)] = StorageWeakRef(tensor.untyped_storage())

    def _skip(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Return outputs of the right shapes for a torch call. Integers are zero, which is a valid index."""
        if function._schema.is_mutable:
            result = kwargs.get("out", args[0])
        else:
            device = _tensors((args, kwargs))[0].device
            meta_args, meta_kwargs = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
            if "device" in meta_kwargs:
                meta_kwargs["device"] = "meta"
            try:
                shapes = function(*meta_args, **meta_kwargs)
            except (NotImplementedError, RuntimeError):  # the output's shape depends on values
                return function(*args, **kwargs)

            def allocate(meta: Tensor) -> Tensor:
                tensor = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device=device)
                return tensor if tensor.is_floating_point() else tensor.zero_()

            result = tree_map_only(Tensor, allocate, shapes)
        self._skip_writing(_tensors(result))
        return result


def _library_facts(name: str, args: Any, outputs: list[Tensor]) -> LibraryFacts:
    """Return the bytes and the products of one torch call."""
    inputs = _tensors(args)
    output_bytes = sum(tensor.nbytes for tensor in outputs)
    if name in _GATHERS:
        return LibraryFacts(name, 2 * output_bytes)
    if name in _SCATTERS:
        return LibraryFacts(name, 2 * sum(map(_stored_bytes, inputs[1:])))
    if name in ("copy_", "fill_", "zero_") or name.startswith("new_") or name.endswith("_like"):
        inputs = inputs[1:]
    num_bytes = output_bytes + sum(map(_stored_bytes, inputs))
    if name in _PRODUCTS:
        left = args[_PRODUCTS[name]]
        depth = left.shape[-1]
        shape = (len(left), outputs[0].shape[1], depth) if left.ndim == 2 else None
        return LibraryFacts(name, num_bytes, 2 * outputs[0].numel() * depth, dtype_name(left.dtype), shape)
    if "scaled_dot_product" in name:
        queries, keys, values = args[:3]
        flops = 2 * queries.shape[:-1].numel() * keys.shape[-2] * (keys.shape[-1] + values.shape[-1])
        return LibraryFacts(name, num_bytes, flops, dtype_name(queries.dtype))
    return LibraryFacts(name, num_bytes)
