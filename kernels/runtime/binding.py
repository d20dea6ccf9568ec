"""An op as one engine runs it: for each shape class, an implementation and its configuration."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.native.library import GRAPH_TOKENS, recording
from tritium.kernels.runtime.launch import route
from tritium.kernels.runtime.registry import Config, Implementation, Key, Op, Space, bindings
from tritium.kernels.runtime.target import Target
from tritium.kernels.runtime.tuning import Table

_handles = count()
# An entry speaks for sizes within this factor of its own; and from _LARGE tokens on, for all larger ones.
_NEAR, _LARGE = 4, 256


class Choice(NamedTuple):
    implementation: Implementation
    config: Config | None  # None until the implementation's own rule has seen the arguments
    origin: str  # user, shipped, stale or default


class Binding:
    """Call it with the op's arguments.

    `rivals` are the implementations that a table may choose instead of the default. A binding with a `family` serves
    that one alone, as the binding of a weight does.
    """

    def __init__(
        self,
        op: Op,
        default: Implementation,
        target: Target,
        rivals: Sequence[Implementation] = (),
        tables: Mapping[str, Table] | None = None,
        family: str | None = None,
    ) -> None:
        self.op, self.default, self.target, self.family = op, default, target, family
        self.candidates = {each.name: each for each in (default, *rivals)}
        self.tunable = len(self.candidates) > 1 or default.space is not None
        self.tabled = self._usable(tables or {})
        reachable = [default, *(choice.implementation for choice in self.tabled.values())]
        if family:
            reachable = [self.choose(Key(family, 1 << power)).implementation for power in range(22)]
        self.reachable = {each.name: each for each in reachable}
        self.functions: dict[str, Any] = {
            name: each.function() if isinstance(each.function, type) else each.function
            for name, each in self.reachable.items()
        }
        for each in self.reachable.values():
            for kernel in each.source.kernels:
                route(kernel)
        prepares = any(hasattr(function, "prepare") for function in self.functions.values())
        self.prepare: Callable[[Any], None] | None = self._prepare if prepares else None
        self.inlined = default.function if default.traceable and list(self.reachable) == [default.name] else None
        self.choices: dict[Key | None, Choice] = {}
        self.latest: Implementation | None = None
        self.packed: dict[int, tuple[Tensor, dict[str, Any]]] = {}
        self.opaque = getattr(torch.ops.tritium, op.name).default
        self.handle = next(_handles)
        bindings[self.handle] = self

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.inlined(*args) if self.inlined else self._call_opaque(args)
        # The custom op costs tens of microseconds, so a call goes through it only when something is tracing.
        if args[0].is_meta or (torch._C._len_torch_dispatch_stack() and (not self.inlined or recording.get())):
            if not (recording.get() and self.choose(self._key(args) if self.tunable else None).implementation.native):
                return self._call_opaque(args)
            with torch._C.DisableTorchFunction():  # a native graph takes the kernel's call itself
                return self.run(*args)
        return self.run(*args)

    def _call_opaque(self, args: tuple[Any, ...]) -> Any:
        return self.opaque(*args, *self.op.neutral[len(args) - self.op.required :], self.handle)

    def run(self, *args: Any) -> Any:
        """The body of the custom op."""
        key = self._key(args) if self.tunable else None
        if (choice := self.choices.get(key)) is None:
            choice = self.choose(key)
            if choice.config is None:
                choice = choice._replace(config=choice.implementation.configure(self.target, *args[: self.op.required]))
            self.choices[key] = choice
        self.latest = implementation = choice.implementation
        if implementation.pack:
            args = args[0], self.packed[args[1].data_ptr()][1][implementation.name], *args[2:]
        function, keywords = self.functions[implementation.name], {}
        if len(args) > self.op.required:
            args, keywords = args[: self.op.required], self.op.used(args)
        return function(*args, choice.config, **keywords) if implementation.space else function(*args, **keywords)

    def _key(self, args: tuple[Any, ...]) -> Key:
        return Key.of(self.family, len(args[0])) if self.family else self.op.key(*args)

    def choose(self, key: Key | None) -> Choice:
        """The key's own entry, else the nearest of its family that can speak for it, else the default."""
        if key is None:
            return Choice(self.default, None, "default")
        if key in self.tabled:
            return self.tabled[key]
        lenders = []
        for other, choice in self.tabled.items():
            distance = max(other.tokens / key.tokens, key.tokens / other.tokens)
            is_near = distance <= _NEAR or key.tokens > other.tokens >= _LARGE
            keeps_graphs = set(choice.implementation.captures) >= set(self.default.captures)
            keeps_graphs &= not self.leaves_native_graph(choice.implementation, key)
            is_able = other.family == key.family and choice.implementation.serves(self.target, key)
            if is_able and is_near and keeps_graphs:
                lenders.append((distance, other))
        return self.tabled[min(lenders)[1]] if lenders else Choice(self.default, None, "default")

    def leaves_native_graph(self, rival: Implementation, key: Key) -> bool:
        """Whether it would put Python back into a step that has none, at a cost that its own timing does not show."""
        return self.default.native and not rival.native and key.tokens <= GRAPH_TOKENS

    def adopt(self, weight: Tensor) -> Tensor:
        """Pack a weight in each form that is needed, and return the tensor to pass in its place.

        If no implementation reads the plain form, that tensor only has the weight's shape, and takes no memory.
        """
        forms = self.forms(weight)
        if not self.reads_plain:
            weight = weight.new_full((), torch.nan).expand_as(weight)
        if forms:
            self.packed[weight.data_ptr()] = weight, forms
        return weight

    @property
    def reads_plain(self) -> bool:
        return not all(each.pack for each in self.reachable.values())

    def forms(self, weight: Tensor) -> dict[str, Any]:
        return {name: each.pack(weight) for name, each in self.reachable.items() if each.pack}

    def unpack(self, adopted: Tensor) -> Tensor:
        """A copy of the values behind what `adopt` returned. It changes nothing, so any thread may call it."""
        if self.reads_plain:
            return adopted.clone()
        forms = self.packed[adopted.data_ptr()][1]
        for form in forms.values():
            if hasattr(form, "plain"):
                return form.plain().view(adopted.shape)
        if self.op.name != "linear":
            raise InputError(f"a weight that {self.default.name} has packed for {self.op.name} can only be set whole")
        # Another library's form shows its values only in a product with the identity.
        (name, form), whole, columns = next(iter(forms.items())), adopted.new_empty(adopted.shape), adopted.shape[1]
        for part in torch.arange(columns, device=adopted.device).split(_LARGE):
            x, each = torch.nn.functional.one_hot(part, columns).to(adopted.dtype), self.reachable[name]
            config = [each.configure(self.target, x, adopted, None)] if each.space else []
            whole[:, part] = self.functions[name](x, form, None, *config).t()
        return whole

    def _prepare(self, layout: Any) -> None:
        """Without a layout, the step may use any of the implementations."""
        choice = layout and (self.choices.get(layout.key) or self.choose(layout.key))
        for name in [choice.implementation.name] if choice else self.functions:
            if prepare := getattr(self.functions[name], "prepare", None):
                prepare(layout)

    def _usable(self, tables: Mapping[str, Table]) -> dict[Key, Choice]:
        used: dict[Key, Choice] = {}
        unused: dict[Key, Choice] = {}
        for origin, table in tables.items():
            for key, entry in table.items():
                if self.family not in (None, key.family):
                    continue
                winner = self.op.implementations.get(entry.implementation)
                if not winner or entry.source != winner.source.digest:
                    unused[key] = Choice(self.default, None, "stale")
                elif winner.name not in self.candidates or self.default.name not in (entry.default, winner.name):
                    # The winner is not on offer here, or it never met this default.
                    unused.setdefault(key, Choice(self.default, None, "default"))
                elif entry.config in (winner.space or Space()):
                    used.setdefault(key, Choice(winner, entry.config, origin))
                elif winner.default and (winner is not self.default or entry.time_us == entry.default_time_us):
                    used.setdefault(key, Choice(winner, None, origin))  # it was timed as its own rule configures it
                else:
                    unused[key] = Choice(self.default, None, "stale")
        return unused | used
