"""Binds each op to an implementation and its configurations, once for each engine."""

from collections.abc import Callable, Hashable
from itertools import count
from typing import Any

import torch
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.language import HAS_TRITON
from tritium.kernels.registry import Config, Implementation, Op, bindings
from tritium.kernels.target import Target

_handles = count()


def why_not(implementation: Implementation, device: torch.device, dtype: torch.dtype) -> str | None:
    """The reason that an implementation cannot run here, or None if it can."""
    if implementation.name == "triton":
        if not HAS_TRITON:
            return "Triton is not installed (it needs Linux)"
        if device.type == "cpu" and dtype == torch.bfloat16:
            return "Triton's interpreter computes bfloat16 wrongly; use float32 or float16 on a CPU"
    return implementation.unsupported(device, dtype)


class Binding:
    """An op with its implementation chosen. Call it with the op's arguments."""

    def __init__(self, op: Op, implementation: Implementation, target: Target) -> None:
        self.op, self.implementation, self.target = op, implementation, target
        function = implementation.function
        self.function: Any = function() if isinstance(function, type) else function
        self.prepare: Callable[[Any], None] | None = getattr(self.function, "prepare", None)
        self.traceable = implementation.traceable
        self.configs: dict[str, Config] = {}
        self.packed: dict[int, tuple[Tensor, Any]] = {}
        self.has_run = False
        self.opaque = getattr(torch.ops.tritium, op.name).default
        self.handle = next(_handles)
        bindings[self.handle] = self

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.function(*args) if self.traceable else self.opaque(*args, self.handle)
        # The custom op costs tens of microseconds, so a call goes through it only when something is tracing.
        if not self.traceable and (torch._C._len_torch_dispatch_stack() or args[0].is_meta):
            return self.opaque(*args, self.handle)
        return self.run(*args)

    def adopt(self, weight: Tensor) -> Tensor | None:
        """Pack a weight. Return the tensor to pass in its place, which has its shape and takes no memory."""
        if self.implementation.pack is None:
            return weight
        if (packed := self.implementation.pack(weight)) is None:
            return None
        stand_in = weight.new_full((), torch.nan).expand_as(weight)
        self.packed[stand_in.data_ptr()] = stand_in, packed
        return stand_in

    def run(self, *args: Any) -> Any:
        """The body of the custom op."""
        self.has_run = True
        if self.packed:
            args = args[0], self.packed[args[1].data_ptr()][1], *args[2:]
        if self.implementation.space is None:
            return self.function(*args)
        key = self.op.key(*args)
        if key not in self.configs:
            self.configs[key] = self.implementation.configure(self.target, *args)
        return self.function(*args, self.configs[key])


class Kernels:
    """One engine's bindings. The order is the user's choice, then Triton on a GPU and torch on a CPU."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, backend: str = "auto", attention_backend: str = "auto"
    ) -> None:
        self.device, self.dtype, self.target = device, dtype, Target.of(device)
        self.backend, self.attention_backend = backend, attention_backend
        self.bound: dict[tuple[str, Hashable], Binding] = {}

    def bind(self, op: Op, scope: Hashable = None) -> Binding:
        """The op's binding. Callers that prepare it apart, as cache groups do, each give a scope."""
        if (op.name, scope) not in self.bound:
            self.bound[op.name, scope] = Binding(op, self._choose(op), self.target)
        return self.bound[op.name, scope]

    def adopt(self, op: Op, weight: Tensor) -> tuple[Binding, Tensor]:
        """A binding for one loaded weight, and what to pass for the weight: packed, if an implementation can."""
        for each in op.implementations.values():
            if self.backend == "auto" and each.pack and not why_not(each, self.device, self.dtype):
                if (op.name, each.name) not in self.bound:
                    self.bound[op.name, each.name] = Binding(op, each, self.target)
                if (stand_in := self.bound[op.name, each.name].adopt(weight)) is not None:
                    return self.bound[op.name, each.name], stand_in
        return self.bind(op), weight

    def captures(self, kind: str) -> bool:
        """Whether a CUDA graph can hold a step of this kind ("uniform" or "ragged")."""
        return all(kind in binding.implementation.captures for binding in self.bound.values())

    def chosen(self) -> dict[str, str]:
        """The implementation of each op that has run; "a+b" if its weights needed two."""
        names: dict[str, set[str]] = {}
        for each in self.bound.values():
            if each.has_run:
                names.setdefault(each.op.name, set()).add(each.implementation.name)
        return {op: "+".join(sorted(used)) for op, used in names.items()}

    def tuning(self) -> dict[str, str]:
        return {f"{each.op.name} {key}": "default" for each in self.bound.values() for key in each.configs}

    def _choose(self, op: Op) -> Implementation:
        option, name = "kernel_backend", self.backend
        if op.name == "attention" and self.attention_backend != "auto":
            option, name = "attention_backend", self.attention_backend
        if name == "auto":
            name = "triton" if self.device.type != "cpu" and HAS_TRITON else "torch"
        # Matrix products have no Triton implementation: they are cuBLAS's on every backend.
        implementation = op.implementations.get(name, op.implementations["torch"])
        if reason := why_not(implementation, self.device, self.dtype):
            raise InputError(f"{option}={name!r} cannot run {op.name}: {reason}")
        return implementation
