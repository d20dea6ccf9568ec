"""Decides which implementations of each op one engine may run.

In order of precedence: the backend that the user named, the best one in a tuning table, and then the default, which is
Triton on a GPU and C++ on a CPU. The default's *rivals* are the implementations that a table may choose instead. The
choice for each call's size is made by the op's `Binding` (binding.py).
"""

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
from tritium.kernels.runtime.registry import Implementation, Key, Op
from tritium.kernels.runtime.target import Target
from tritium.kernels.runtime.token_by_token import batch_invariant
from tritium.kernels.runtime.tuning import PREDICTED, Table, device_name, table_path, tables_for

_log = logging.getLogger("tritium")
_ATTENTIONS = ("attention", "latent_attention", "expanded_attention")  # what `attention_backend` governs


def why_not(implementation: Implementation, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return the reason that an implementation cannot run here, or None if it can."""
    if implementation.name == "triton" and not HAS_TRITON:
        return "Triton is not installed (it needs Linux)"
    return implementation.unsupported(device, dtype)


def _warn_if_tuned_elsewhere(tuning_dir: Path, device: str) -> None:
    """Warn if the user's tuning folder has tables for other devices only."""
    device_folder = table_path(tuning_dir, device, "").parent
    if device_folder.exists():
        return
    tables = [*tuning_dir.glob("*/*.json"), *tuning_dir.glob(f"*/{PREDICTED}/*.json")]
    other_devices = sorted({path.relative_to(tuning_dir).parts[0] for path in tables})
    if other_devices:
        message = "%s has tables for %s, but none for this device, %s"
        _log.warning(message, tuning_dir, ", ".join(other_devices), device_folder.name)


class Kernels:
    """One engine's kernel settings and bindings. A layer gets it when it is built, and calls `bind` for each op."""

    offers_external = False  # if False, another library's implementation is imported only if a table names it
    # Whether speculative decoding is on. The host then does not know a step's lengths, and attention must take `tree`.
    drafts = False
    page_size = 16  # for layers whose pools do not show it
    fuses_shared_experts = True  # shared experts join the routed experts' product, where their widths allow
    defers_weights = False  # layers that are built with it get their weights, quantised, from the loader
    fp8_cache = False  # layers that are built with it keep their keys and values in 8 bits
    fp8_activations = False  # FP8 weights that declare FP8 activations get them
    int8_activations = False  # the inputs of 8-bit and 4-bit integer weights are rounded to int8
    ranks = Ranks()  # layers that are built with it take this rank's share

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
        """With a `target`, the device is a GPU that need not be present, and no tuning table is read."""
        self.device = device  # where tensors are made
        self.runs_on = device  # the device that implementations are chosen for
        self.dtype = dtype
        self.target = target or Target.of(device)
        self.backend = backend
        self.attention_backend = attention_backend
        self.device_name = None if target else device_name(device)
        self.deterministic = deterministic
        # Whether ops run in the C++ library, if they have an implementation there.
        self.is_native = backend == "auto" and not library.unsupported(device, dtype)
        if deterministic and (reason := self._why_not_deterministic()):
            raise InputError(f"enable_deterministic_inference cannot be honoured: {reason}")
        self.tuning_dir = Path(tuning_dir).expanduser() if tuning_dir else None
        if self.tuning_dir and not self.tuning_dir.is_dir():
            raise InputError(f"tuning_dir={tuning_dir!r} is not a folder")
        if self.tuning_dir and self.device_name:
            _warn_if_tuned_elsewhere(self.tuning_dir, self.device_name)
        self.tables: dict[str, dict[str, Table]] = {}  # by op, then by origin
        self.bound: dict[tuple[str, Hashable], Binding] = {}  # by op and scope

    @property
    def fuses_products(self) -> bool:
        """Whether steps of few tokens call the ops that join a matrix product with its neighbours."""
        return self.runs_on.type == "cuda" and self.backend == "auto" and not self.deterministic

    def with_settings(self, **settings: Any) -> Self:
        """Return a view in which some class attributes, such as `ranks`, differ. It shares the bindings and tables."""
        view = copy.copy(self)
        vars(view).update(settings)
        return view

    def bind(self, op: Op, scope: Hashable = None, needs: tuple[str, ...] = ()) -> Binding:
        """Return the op's binding, for calls that use the optional arguments in `needs`.

        Callers with the same `scope` share a binding. Those that must prepare it separately, as cache groups do, each
        pass their own.
        """
        binding_id = (op.name, (scope, needs))
        if binding_id not in self.bound:
            default, *rivals = [candidate for candidate in self._candidates(op) if not candidate.pack]
            if lacking := default.lacks(needs):
                raise InputError(f"this model's {op.name} needs `{lacking[0]}`, which {default.name} does not take")
            rivals = [rival for rival in rivals if not rival.lacks(needs)]
            self.bound[binding_id] = Binding(op, default, self.target, rivals, self._tables(op))
        return self.bound[binding_id]

    def adopt(self, op: Op, weight: Tensor, family: str) -> tuple[Binding, Tensor]:
        """Return the binding for a loaded weight, and the tensor to pass in its place: see `Binding.adopt`."""
        binding = self.bind_weight(op, weight, family)
        return binding, binding.adopt(weight)

    def bind_weight(self, op: Op, weight: Tensor, family: str) -> Binding:
        """Return the binding for one family of tuning keys, among the implementations that can hold this weight."""
        candidates = [candidate for candidate in self._candidates(op) if candidate.accepts(weight)]
        default, *rivals = sorted(candidates, key=lambda candidate: (not candidate.native, not candidate.preferred))
        names = [candidate.name for candidate in candidates]
        binding_id = (op.name, (family, *names))
        if binding_id not in self.bound:
            self.bound[binding_id] = Binding(op, default, self.target, rivals, self._tables(op), family)
        return self.bound[binding_id]

    def captures(self, kind: str) -> bool:
        """Return whether a CUDA graph can hold the step that ran last, whose `kind` was "uniform" or "ragged"."""
        return all(kind in binding.latest.captures for binding in self.bound.values() if binding.latest)

    def table_displaces_default(self, num_tokens: int) -> bool:
        """Return whether a table picks another implementation at this size, for any family of keys that has run."""
        for binding in self.bound.values():
            for family in {key.family for key in binding.choices if key}:
                choice = binding.tabled.get(Key.of(family, num_tokens))
                if choice and choice.implementation is not binding.default:
                    return True
        return False

    def chosen(self) -> dict[str, str]:
        """Return the name of the implementation of each op that has run, or "a+b" if it differs between shapes."""
        names: dict[str, set[str]] = {}
        for binding in self.bound.values():
            for choice in binding.choices.values():
                names.setdefault(binding.op.name, set()).add(choice.implementation.name)
        return {op: "+".join(sorted(used)) for op, used in names.items()}

    def tuning(self) -> dict[str, str]:
        """Return where the choice came from (`Choice.origin`), for each op and key that has run."""
        origins = {}
        for binding in self.bound.values():
            for key, choice in binding.choices.items():
                if key:
                    origins[f"{binding.op.name} {key}"] = choice.origin
        return origins

    def can_time(self, implementation: Implementation) -> bool:
        """Return whether an implementation runs here without the interpreter, whose timings mean nothing."""
        if implementation.interpreted_on(self.runs_on):
            return False
        return not why_not(implementation, self.runs_on, self.dtype)

    def _why_not_deterministic(self) -> str | None:
        if self.runs_on.type == "cpu" and self.backend == "auto":
            return library.unsupported(self.runs_on, self.dtype)
        return None if HAS_TRITON else "Triton is not installed (it needs Linux)"

    def _tables(self, op: Op) -> dict[str, Table]:
        """Return the op's tuning tables by origin. Deterministic inference uses none: they choose by batch size."""
        if self.deterministic:
            return {}
        if op.name not in self.tables:
            self.tables[op.name] = tables_for(op.name, self.device_name, self.tuning_dir) if self.device_name else {}
        return self.tables[op.name]

    def _candidates(self, op: Op) -> list[Implementation]:
        """Return the op's default implementation, then its rivals. A backend that the user named has no rivals."""
        option = "kernel_backend"
        requested = self.backend
        if op.name in _ATTENTIONS and self.attention_backend in op.implementations:
            option = "attention_backend"
            requested = self.attention_backend

        backend = requested
        if requested == "auto":
            backend = "triton" if self.runs_on.type == "cuda" and HAS_TRITON else "torch"
        # Matrix products have no implementation named triton: they are cuBLAS's until a table says otherwise.
        default = op.implementations.get(backend, op.implementations["torch"])
        native = op.implementations.get("native")
        if requested == "auto" and self.is_native and native and not native.pack:
            default = native
        if reason := why_not(default, self.runs_on, self.dtype):
            raise InputError(f"{option}={requested!r} cannot run {op.name}: {reason}")

        if self.deterministic and backend == "triton":
            invariant = (candidate for candidate in op.implementations.values() if candidate.invariant)
            default = next(invariant, default)
            return [replace(default, default=default.invariant or default.default)]
        if self.deterministic and self.is_native and default.name == "torch":
            default = batch_invariant(op, default)
        if requested != "auto":
            return [default]
        return [default, *self._rivals(op, default)]

    def _rivals(self, op: Op, default: Implementation) -> list[Implementation]:
        """Return the implementations that a tuning table may choose instead of the default."""
        named_in_tables = {entry.implementation for table in self._tables(op).values() for entry in table.values()}
        rivals = []
        for rival in op.implementations.values():
            is_offered = self.offers_external or not rival.external or rival.name in named_in_tables
            chooses_by_size = self.deterministic and rival.displaces
            if rival is not default and is_offered and not chooses_by_size and self.can_time(rival):
                rivals.append(rival)
        return rivals


def meta_kernels() -> Kernels:
    """Return kernels with which a model can be built for its names, shapes and settings alone."""
    kernels = Kernels(torch.device("cpu"), torch.float32, "torch")
    kernels.device = torch.device("meta")
    return kernels
