"""Binds each op to an implementation and its configurations, once for each engine."""

from collections.abc import Callable, Hashable
from itertools import count
from typing import Any

import torch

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
        self.has_run = False
        self.opaque = getattr(torch.ops.tritium, op.name).default
        self.handle = next(_handles)
        bindings[self.handle] = self

    def __call__(self, *args: Any) -> Any:
        if not self.traceable:
            return self.opaque(*args, self.handle)
        if not torch.compiler.is_compiling():
            self.has_run = True
        return self.function(*args)

    def run(self, *args: Any) -> Any:
        """The body of the custom op."""
        self.has_run = True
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

    def captures(self, kind: str) -> bool:
        """Whether a CUDA graph can hold a step of this kind ("uniform" or "ragged")."""
        return all(kind in binding.implementation.captures for binding in self.bound.values())

    def chosen(self) -> dict[str, str]:
        return {each.op.name: each.implementation.name for each in list(self.bound.values()) if each.has_run}

    def tuning(self) -> dict[str, str]:
        return {f"{each.op.name} {key}": "default" for each in list(self.bound.values()) for key in list(each.configs)}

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
