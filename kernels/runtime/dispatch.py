"""Binds each op for one engine: the user's choice, the measured best, then Triton on a GPU and C++ on a CPU."""

import copy
import logging
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.distributed.collectives import Ranks
from tritium.kernels.native import library
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.language import HAS_TRITON
from tritium.kernels.runtime.registry import Implementation, Op
from tritium.kernels.runtime.target import Target
from tritium.kernels.runtime.tuning import Table, device_name, table_path, tables_for

_log = logging.getLogger("tritium")
_ATTENTIONS = ("attention", "latent_attention", "expanded_attention")  # what `attention_backend` governs


def why_not(implementation: Implementation, device: torch.device, dtype: torch.dtype) -> str | None:
    """The reason that an implementation cannot run here, or None if it can."""
    if implementation.name == "triton" and not HAS_TRITON:
        return "Triton is not installed (it needs Linux)"
    return implementation.unsupported(device, dtype)


class Kernels:
    offers_external = False  # an engine imports another library only if a table names it
    drafts = False  # the host does not know a step's lengths, and attention must take `tree`
    page_size = 16  # for layers whose pools do not show it
    fuses_shared_experts = True  # into the routed product, where their widths allow
    defers_weights = False  # the layers that are built next get their weights, quantised, from the loader
    fp8_cache = False  # the layers that are built next keep their keys and values in 8 bits
    ranks = Ranks()  # the layers that are built next take this rank's share

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        backend: str = "auto",
        attention_backend: str = "auto",
        tuning_dir: str | None = None,
        target: Target | None = None,
        deterministic: bool = False,
    ) -> None:
        """With a `target`, the device is a GPU that need not be present, and no table is read."""
        self.device = self.runs_on = device  # where tensors are made, and what dispatch decides for
        self.dtype, self.target = dtype, target or Target.of(device)
        self.backend, self.attention_backend = backend, attention_backend
        self.device_name, self.deterministic = None if target else device_name(device), deterministic
        # Whether ops run in the C++ library, if they have an implementation there.
        self.is_native = backend == "auto" and not library.unsupported(device, dtype)
        if deterministic and (reason := self._why_not_deterministic()):
            raise InputError(f"enable_deterministic_inference cannot be honoured: {reason}")
        self.tuning_dir = Path(tuning_dir).expanduser() if tuning_dir else None
        if self.tuning_dir and not self.tuning_dir.is_dir():
            raise InputError(f"tuning_dir={tuning_dir!r} is not a folder")
        if self.tuning_dir and self.device_name:
            own = table_path(self.tuning_dir, self.device_name, "").parent
            if not own.exists() and (others := sorted({path.parent.name for path in self.tuning_dir.glob("*/*.json")})):
                _log.warning(
                    "%s has tables for %s, but none for this device, %s", tuning_dir, ", ".join(others), own.name
                )
        self.tables: dict[str, dict[str, Table]] = {}
        self.bound: dict[tuple[str, Hashable], Binding] = {}

    def with_settings(self, **settings: Any) -> Self:
        """Return a view in which some class attributes, such as `ranks`, differ. It shares the bindings and tables."""
        view = copy.copy(self)
        vars(view).update(settings)
        return view

    def bind(self, op: Op, scope: Hashable = None, needs: tuple[str, ...] = ()) -> Binding:
        """The op's binding, for calls that use the optional arguments in `needs`.

        Callers that prepare it apart, as cache groups do, each give a scope.
        """
        scope = scope, needs
        if (op.name, scope) not in self.bound:
            default, *rivals = (each for each in self._allowed(op) if not each.pack)
            if lacking := default.lacks(needs):
                raise InputError(f"this model's {op.name} needs `{lacking[0]}`, which {default.name} does not take")
            rivals = [each for each in rivals if not each.lacks(needs)]
            self.bound[op.name, scope] = Binding(op, default, self.target, rivals, self._tables(op))
        return self.bound[op.name, scope]

    def adopt(self, op: Op, weight: Tensor, family: str) -> tuple[Binding, Tensor]:
        """The binding for a loaded weight, and the tensor to pass for it: see `Binding.adopt`."""
        binding = self.bind_weight(op, weight, family)
        return binding, binding.adopt(weight)

    def bind_weight(self, op: Op, weight: Tensor, family: str) -> Binding:
        allowed = [each for each in self._allowed(op) if each.accepts(weight)]
        default, *rivals = sorted(allowed, key=lambda each: (not each.native, not each.preferred))
        scope = family, *(each.name for each in allowed)
        if (op.name, scope) not in self.bound:
            self.bound[op.name, scope] = Binding(op, default, self.target, rivals, self._tables(op), family)
        return self.bound[op.name, scope]

    def captures(self, kind: str) -> bool:
        """Whether a CUDA graph can hold the step that ran last, which was "uniform" or "ragged"."""
        return all(kind in each.latest.captures for each in self.bound.values() if each.latest)

    def chosen(self) -> dict[str, str]:
        """The implementation of each op that has run; "a+b" if it differs between shapes."""
        names: dict[str, set[str]] = {}
        for each in self.bound.values():
            for choice in each.choices.values():
                names.setdefault(each.op.name, set()).add(choice.implementation.name)
        return {op: "+".join(sorted(used)) for op, used in names.items()}

    def tuning(self) -> dict[str, str]:
        choices = ((each.op.name, *pair) for each in self.bound.values() for pair in each.choices.items())
        return {f"{op} {key}": choice.origin for op, key, choice in choices if key}

    def _why_not_deterministic(self) -> str | None:
        if self.runs_on.type == "cpu" and self.backend == "auto":
            return library.unsupported(self.runs_on, self.dtype)
        return None if HAS_TRITON else "Triton is not installed (it needs Linux)"

    def _tables(self, op: Op) -> dict[str, Table]:
        if self.deterministic:
            return {}
        if op.name not in self.tables:
            self.tables[op.name] = tables_for(op.name, self.device_name, self.tuning_dir) if self.device_name else {}
        return self.tables[op.name]

    def _allowed(self, op: Op) -> list[Implementation]:
        """The default, then its rivals. A user's choice has none."""
        option, asked = "kernel_backend", self.backend
        if op.name in _ATTENTIONS and self.attention_backend in op.implementations:
            option, asked = "attention_backend", self.attention_backend
        name = asked if asked != "auto" else "triton" if self.runs_on.type == "cuda" and HAS_TRITON else "torch"
        # Matrix products have no implementation named triton: they are cuBLAS's until a table says otherwise.
        default = op.implementations.get(name, op.implementations["torch"])
        native = op.implementations.get("native") if asked == "auto" and self.is_native else None
        default = native if native and not native.pack else default
        if reason := why_not(default, self.runs_on, self.dtype):
            raise InputError(f"{option}={asked!r} cannot run {op.name}: {reason}")
        if self.deterministic and name == "triton":
            default = next((each for each in op.implementations.values() if each.invariant), default)
            return [replace(default, default=default.invariant or default.default)]
        others = (each for each in op.implementations.values() if each is not default and asked == "auto")
        named = {entry.implementation for table in self._tables(op).values() for entry in table.values()}
        wanted = (each for each in others if self.offers_external or not each.external or each.name in named)
        return [default, *(each for each in wanted if self.can_time(each))]

    def can_time(self, implementation: Implementation) -> bool:
        """Whether it runs natively here. The interpreter's timings mean nothing."""
        return not implementation.interpreted_on(self.runs_on) and not why_not(implementation, self.runs_on, self.dtype)
