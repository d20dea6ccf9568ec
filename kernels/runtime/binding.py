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
from tritium.kernels.runtime.tuning import PREDICTED, Table

MEASURED_ORIGINS = ("user", "shipped")
_handles = count()
# A table's entry also serves sizes within this factor of its own.
_NEAR_FACTOR = 4
# An entry for at least this many tokens also serves all larger sizes.
_LARGE_TOKENS = 256
# The rows of the identity matrix that `unpack` multiplies at a time.
_IDENTITY_ROWS = 256


class Choice(NamedTuple):
    """The implementation and configuration that run one shape class, and where that decision came from."""

    implementation: Implementation
    config: Config | None  # None until the implementation's default rule has seen the arguments
    origin: str  # user, shipped, predicted, stale or default


class Binding:
    """An op bound to one engine's implementations. Call it with the op's arguments.

    `rivals` are the implementations that a table may choose instead of the default. A binding with a `family` serves
    that key family alone, as the binding of a weight does.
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
        self.op = op
        self.default = default
        self.target = target
        self.family = family
        self.candidates = {candidate.name: candidate for candidate in (default, *rivals)}
        self.tunable = len(self.candidates) > 1 or default.space is not None
        measured_tables = dict(tables or {})
        self.predicted = self._predicted_choices_in(measured_tables.pop(PREDICTED, {}))
        self.tabled = self._choices_in(measured_tables)
        self.reachable = self._reachable_implementations()

        self.functions: dict[str, Any] = {}
        for name, implementation in self.reachable.items():
            function = implementation.function
            self.functions[name] = function() if isinstance(function, type) else function
            for kernel in implementation.source.kernels:
                route(kernel)
        needs_preparing = any(hasattr(function, "prepare") for function in self.functions.values())
        self.prepare: Callable[[Any], None] | None = self._prepare if needs_preparing else None
        # torch.compile traces into this function if there is one, and otherwise sees the opaque custom op.
        is_untuned = list(self.reachable) == [default.name] or not (self.tabled or self.predicted)
        self.inlined = default.function if default.traceable and is_untuned else None

        self.choices: dict[Key | None, Choice] = {}  # for the keys that have run
        self.latest: Implementation | None = None  # what the last call ran
        # By the address of an adopted weight: that tensor, and its packed form for each implementation.
        self.packed: dict[int, tuple[Tensor, dict[str, Any]]] = {}
        self.opaque = getattr(torch.ops.tritium, op.name).default
        self.handle = next(_handles)
        bindings[self.handle] = self

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.inlined(*args) if self.inlined else self._call_opaque(args)
        # The custom op costs tens of microseconds, so a call goes through it only when something is tracing.
        if args[0].is_meta or (torch._C._len_torch_dispatch_stack() and (not self.inlined or recording.get())):
            if not (recording.get() and self.runs_natively(args)):
                return self._call_opaque(args)
            with torch._C.DisableTorchFunction():  # a native graph records the C++ call itself
                return self.run(*args)
        return self.run(*args)

    def runs_natively(self, args: tuple[Any, ...]) -> bool:
        """Return whether the implementation that is chosen for these arguments calls the CPU's C++ library."""
        return self.choose(self._key(args) if self.tunable else None).implementation.native

    def _call_opaque(self, args: tuple[Any, ...]) -> Any:
        omitted_defaults = self.op.neutral[len(args) - self.op.required :]
        return self.opaque(*args, *omitted_defaults, self.handle)

    def run(self, *args: Any) -> Any:
        """Run the implementation that is chosen for these arguments. This is also the body of the custom op."""
        key = self._key(args) if self.tunable else None
        choice = self.choices.get(key)
        if choice is None:
            choice = self.choose(key)
            if choice.config is None:
                config = choice.implementation.configure(self.target, *args[: self.op.required])
                choice = choice._replace(config=config)
            self.choices[key] = choice
        implementation = choice.implementation
        self.latest = implementation

        if implementation.pack:
            _, forms = self.packed[args[1].data_ptr()]
            args = (args[0], forms[implementation.name], *args[2:])
        keywords = {}
        if len(args) > self.op.required:
            keywords = self.op.used(args)
            args = args[: self.op.required]
        function = self.functions[implementation.name]
        if implementation.space:
            return function(*args, choice.config, **keywords)
        return function(*args, **keywords)

    def _key(self, args: tuple[Any, ...]) -> Key:
        return Key.of(self.family, len(args[0])) if self.family else self.op.key(*args)

    def choose(self, key: Key | None) -> Choice:
        """Return the key's own measured entry, else the nearest that can serve it, else its prediction or the default.

        A prediction serves only its own key, since its gain was weighed against the model's error at that size alone.
        """
        if key is None:
            return Choice(self.default, None, "default")
        measured = self._measured_choices(key)
        if key in self.predicted and not any(choice.origin in MEASURED_ORIGINS for choice in measured):
            choice = self.predicted[key]
        else:
            choice = measured[0] if measured else Choice(self.default, None, "default")
        if choice.origin in ("default", "stale"):
            return choice._replace(implementation=self.default_for(key))
        return choice

    def default_for(self, key: Key) -> Implementation:
        """Return the implementation that runs a key without a table: the default, unless a size rule displaces it."""
        for candidate in self.candidates.values():
            if candidate.displaces and candidate.displaces(self.target, key):
                return candidate
        return self.default

    def _measured_choices(self, key: Key) -> list[Choice]:
        """Return the choices of the measured entries that can serve a key, the nearest in size first."""
        neighbours = []
        for other, choice in self.tabled.items():
            distance = max(other.tokens / key.tokens, key.tokens / other.tokens)
            is_near = distance <= _NEAR_FACTOR or key.tokens > other.tokens >= _LARGE_TOKENS
            keeps_cuda_graphs = set(choice.implementation.captures) >= set(self.default.captures)
            keeps_native_graphs = not self.leaves_native_graph(choice.implementation, key)
            can_run = other.family == key.family and choice.implementation.serves(self.target, key)
            if other == key or (can_run and is_near and keeps_cuda_graphs and keeps_native_graphs):
                neighbours.append((distance, other))
        return [self.tabled[other] for _, other in sorted(neighbours)]

    def leaves_native_graph(self, rival: Implementation, key: Key) -> bool:
        """Return whether a rival would put Python into a native graph, a cost that its own timing does not show."""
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
        """Whether some reachable implementation reads the weight unpacked."""
        return not all(implementation.pack for implementation in self.reachable.values())

    def forms(self, weight: Tensor) -> dict[str, Any]:
        """Return the weight packed for each reachable implementation that packs it, by name."""
        packers = {name: implementation.pack for name, implementation in self.reachable.items() if implementation.pack}
        packed = {pack: pack(weight) for pack in set(packers.values())}  # those that pack alike share one copy
        return {name: packed[pack] for name, pack in packers.items()}

    def unpack(self, adopted: Tensor) -> Tensor:
        """Return a copy of the values behind what `adopt` returned. It changes nothing, so any thread may call it."""
        if self.reads_plain:
            return adopted.clone()
        _, forms = self.packed[adopted.data_ptr()]
        for form in forms.values():
            if hasattr(form, "plain"):
                return form.plain().view(adopted.shape)
        if self.op.name != "linear":
            raise InputError(f"a weight that {self.default.name} has packed for {self.op.name} can only be set whole")
        # Another library's form shows its values only in a product with the identity.
        name, form = next(iter(forms.items()))
        implementation = self.reachable[name]
        weight = adopted.new_empty(adopted.shape)
        num_inputs = adopted.shape[1]
        for columns in torch.arange(num_inputs, device=adopted.device).split(_IDENTITY_ROWS):
            identity = torch.nn.functional.one_hot(columns, num_inputs).to(adopted.dtype)
            config = [implementation.configure(self.target, identity, adopted, None)] if implementation.space else []
            weight[:, columns] = self.functions[name](identity, form, None, *config).t()
        return weight

    def _prepare(self, layout: Any) -> None:
        """Let the implementation that will run a step plan for it. Without a layout, any of them may run."""
        choice = layout and (self.choices.get(layout.key) or self.choose(layout.key))
        names = [choice.implementation.name] if choice else self.functions
        for name in names:
            if prepare := getattr(self.functions[name], "prepare", None):
                prepare(layout)

    def _reachable_implementations(self) -> dict[str, Implementation]:
        """Return the implementations that some call could choose, by name. Only those are built and packed for."""
        if self.family:
            keys = [Key(self.family, 1 << power) for power in range(22)]
            reachable = [self.choose(key).implementation for key in keys]
        else:
            reachable = [self.default, *(choice.implementation for choice in self.tabled.values())]
            reachable += [self.choose(key).implementation for key in self.predicted]
            reachable += [candidate for candidate in self.candidates.values() if candidate.displaces]
        return {implementation.name: implementation for implementation in reachable}

    def _choices_in(self, tables: Mapping[str, Table]) -> dict[Key, Choice]:
        """Return a choice for each key in the tables: the first usable entry's, or else the default."""
        usable: dict[Key, Choice] = {}
        fallbacks: dict[Key, Choice] = {}
        for origin, table in tables.items():
            for key, entry in table.items():
                if self.family not in (None, key.family):
                    continue
                winner = self.op.implementations.get(entry.implementation)
                default_names = {self.default.name, self.default_for(key).name}
                if not winner or entry.source != winner.source.digest:
                    fallbacks[key] = Choice(self.default, None, "stale")
                elif winner.name not in self.candidates or not default_names & {entry.default, winner.name}:
                    # The winner is not a candidate here, or it was never timed against this default.
                    fallbacks.setdefault(key, Choice(self.default, None, "default"))
                elif entry.config in (winner.space or Space()):
                    usable.setdefault(key, Choice(winner, entry.config, origin))
                elif winner.default and (winner is not self.default or entry.time_us == entry.default_time_us):
                    # The configuration is outside the space because the winner's default rule gave it.
                    usable.setdefault(key, Choice(winner, None, origin))
                else:
                    fallbacks[key] = Choice(self.default, None, "stale")
        return fallbacks | usable

    def _predicted_choices_in(self, table: Table) -> dict[Key, Choice]:
        """Return a choice for each key whose prediction applies to this binding, or has gone stale."""
        choices = {}
        for key, choice in self._choices_in({PREDICTED: table}).items():
            entry = table[key]
            if choice.origin == "default":
                continue
            if choice.origin == "stale":
                choices[key] = choice
            elif entry.default != self.default_for(key).name:
                continue  # its gain was over a default that does not run here
            elif entry.time_us == entry.default_time_us:  # the default stayed, so its own rule configures it
                choices[key] = Choice(self.default_for(key), None, PREDICTED)
            elif choice.config is None:  # the winner's own rule may give a configuration that passed no gate
                choices[key] = Choice(self.default, None, "stale")
            else:
                choices[key] = choice
        return choices
