"""The registry of ops. An op is declared once, with its meaning in plain torch, sample inputs and a cost.

`@op(...)` declares an op, and `@my_op.implementation(...)` adds a way to run it. Which one runs is decided elsewhere:
`dispatch.py` lists the candidates for an engine, and `binding.py` picks among them for each call.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.native import library
from tritium.kernels.runtime.language import next_power_of_2
from tritium.kernels.runtime.source import Source, read_source
from tritium.kernels.runtime.target import Target

Config = Mapping[str, int]
Function = TypeVar("Function", bound=Callable[..., Any])

# Absolute and relative error that an implementation may have against the reference, by the model's dtype.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# A floating-point tensor up to this size may hold settings that a kernel branches on, so it is never left unfilled.
MAX_SETTINGS = 1 << 15


class Cost(NamedTuple):
    """The least memory traffic and arithmetic that a call needs."""

    bytes: int
    flops: int


class Key(NamedTuple):
    """A shape class, the unit of tuning. A configuration must be valid for every size of its family."""

    family: str  # everything that matters but the number of tokens, such as the dtype and the widths
    tokens: int  # rounded up to a power of two

    @staticmethod
    def of(family: str, tokens: int) -> "Key":
        """Return the key of a call with this many tokens."""
        return Key(family, next_power_of_2(tokens))

    @staticmethod
    def parse(text: str) -> "Key":
        """Return the key that `str` turned into this text."""
        family, tokens = text.rsplit(" tokens=", 1)
        return Key.of(family, int(tokens))

    def __str__(self) -> str:
        return f"{self.family} tokens={self.tokens}"


class Space:
    """The configurations that an implementation can run with: every combination of the given values.

    `where` leaves out the combinations that break a constraint between the axes.
    """

    def __init__(self, **axes: Sequence[int]) -> None:
        self.axes = axes
        self.constraints: tuple[Callable[[Config], bool], ...] = ()

    def where(self, constraint: Callable[[Config], bool]) -> "Space":
        """Return the part of this space in which `constraint(config)` is true. This space stays as it is."""
        narrowed = Space(**self.axes)
        narrowed.constraints = (*self.constraints, constraint)
        try:
            first_config = next(iter(narrowed), None)
        except KeyError as error:
            raise InputError(f"a constraint reads {error}, and the space's axes are {', '.join(self.axes)}") from None
        if first_config is None:
            raise InputError(f"no combination of {', '.join(self.axes)} meets the space's constraints")
        return narrowed

    def __contains__(self, config: Config) -> bool:
        if config.keys() != self.axes.keys():
            return False
        return all(value in self.axes[name] for name, value in config.items()) and self.allows(config)

    def __iter__(self) -> Iterator[Config]:
        combinations = (dict(zip(self.axes, values, strict=True)) for values in product(*self.axes.values()))
        return filter(self.allows, combinations)

    def allows(self, config: Config) -> bool:
        """Return whether a configuration meets every constraint. Its values need not be those of the axes."""
        return all(constraint(config) for constraint in self.constraints)


@dataclass
class Inputs:
    """A maker of sample tensors, which op files call `make`. The same seed and device give the same tensors."""

    device: torch.device
    dtype: torch.dtype
    full_size: bool  # shapes of real models, too slow for the interpreter
    seed: int = 0
    shapes_only: bool = False  # only shapes and integers matter, so large floating-point tensors are left unfilled
    context: int = 1024  # tokens of a typical request
    shared: int = 0  # tokens that all requests begin with
    mixed: bool = False  # `realize` should make a step with requests of different lengths, and with padding
    stored_dtype: torch.dtype = torch.bfloat16  # the checkpoint's, which weights were rounded to
    # Asks for samples that span several blocks, where `check` cannot enlarge the small ones. They run only once.
    long: bool = False

    def __post_init__(self) -> None:
        self.generator = torch.Generator(self.device).manual_seed(self.seed)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return standard normal values, by default in the model's dtype."""
        empty = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        if not self.shapes_only:
            return empty.normal_(generator=self.generator)
        return empty.fill_(1) if empty.numel() <= MAX_SETTINGS else empty

    def below(self, high: int, *shape: int) -> Tensor:
        """Return random int32 values from 0 up to, but not including, `high`."""
        return torch.randint(high, shape, generator=self.generator, dtype=torch.int32, device=self.device)

    def shuffled(self, count: int) -> Tensor:
        """Return a random permutation of `range(count)` in int32."""
        return torch.randperm(count, generator=self.generator, dtype=torch.int32, device=self.device)

    def ints(self, values: Any) -> Tensor:
        """Return `values` as an int32 tensor on the device."""
        return torch.as_tensor(values, dtype=torch.int32).to(self.device)


class Sample(NamedTuple):
    """The arguments of one call of an op, on which implementations are checked and timed."""

    name: str
    args: tuple[Any, ...]
    layout: Any = None  # what the implementation's `prepare` gets, if it has one

    @property
    def kind(self) -> str:
        """The kind of step that the sample stands for, as `Implementation.captures` names them."""
        return "ragged" if self.layout and not self.layout.uniform else "uniform"


def _runs_anywhere(device: torch.device, dtype: torch.dtype) -> str | None:
    return None


@dataclass(frozen=True)
class Implementation:
    """One way to run an op.

    `function` takes the op's arguments, then a `Config` if there is a `space`. A class instead of a function is
    built once for each binding, and its `prepare(layout)` is called once a step, outside graphs.
    """

    name: str
    function: Callable[..., Any]
    space: Space | None = None
    # The rule that picks a configuration from (target, *args). Without one, the space's first configuration is used.
    default: Callable[..., Config] | None = None
    unsupported: Callable[[torch.device, torch.dtype], str | None] = _runs_anywhere  # returns why it cannot run
    traceable: bool = False  # plain torch with static shapes: inlined by torch.compile
    captures: tuple[str, ...] = ("uniform", "ragged")  # the kinds of step whose CUDA graph may hold it
    external: bool = False  # it comes from another library: slow to import, and built for real models' sizes only
    # The next three are for an op whose second argument is a weight.
    pack: Callable[[Tensor], Any] | None = None  # converts the weight to the form that `function` gets instead
    accepts: Callable[[Tensor], bool] = lambda weight: True  # whether that form can hold a weight
    preferred: bool = False  # it is the default for the weights that it accepts
    native: bool = False  # it calls the CPU's C++ library, and is the default wherever that runs
    # Replaces `default` under deterministic inference: a configuration whose sums do not depend on the batch.
    invariant: Callable[..., Config] | None = None
    serves: Callable[[Target, Key], bool] = lambda target, key: True  # the keys that it can run, or is worth timing on
    # A size rule: the keys for which it takes the default's place, because its predicted gain exceeds the error.
    displaces: Callable[[Target, Key], bool] | None = None

    @property
    def axes(self) -> Mapping[str, Sequence[int]]:
        """The values of each tuning axis, by the axis's name."""
        return self.space.axes if self.space else {}

    @cached_property
    def source(self) -> Source:
        """The digest and the Triton kernels. They are read on first use, when the whole file has been imported."""
        source = read_source(self.function)
        if self.native:
            return source._replace(digest=source.digest[:8] + library.digest()[:8])
        if self.pack:
            return source._replace(digest=source.digest[:8] + read_source(self.pack).digest[:8])
        return source

    def lacks(self, optional: Iterable[str]) -> list[str]:
        """Return those of the named optional arguments that this implementation has no keyword for."""
        call = self.function.__call__ if isinstance(self.function, type) else self.function
        parameters = inspect.signature(call).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return []
        return [name for name in optional if name not in parameters]

    def interpreted_on(self, device: torch.device) -> bool:
        """Return whether this implementation would run in the Triton interpreter on the device."""
        return device.type == "cpu" and (self.name == "triton" or bool(self.source.kernels))

    def configure(self, target: Target, *args: Any) -> Config:
        """Return the configuration for these arguments when no tuning table gives one."""
        if self.default:
            return self.default(target, *args)
        return next(iter(self.space or Space()))


@dataclass
class Op:
    """A declared op and its implementations. Calling it runs the reference. `op` describes the fields."""

    reference: Callable[..., Any]
    samples: Callable[[Inputs], Iterator[Sample]]
    cost: Callable[..., Cost]
    mutates: tuple[str, ...]
    fake: Callable[..., Any]
    key: Callable[..., Key]
    realize: Callable[..., Sample]
    tolerances: Mapping[torch.dtype, float]
    optional: tuple[str, ...] = ()
    implementations: dict[str, Implementation] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.name = self.reference.__name__
        parameters = inspect.signature(self.reference).parameters
        self.required = len(parameters) - len(self.optional)  # the number of arguments that every call has
        self.neutral = tuple(parameters[name].default for name in self.optional)  # the others' defaults

        # Tracers see the op as a custom op with no defaults and one more argument, its binding's handle.
        schema = re.sub(r"=[^,)]+", "", torch.library.infer_schema(self.reference, mutates_args=self.mutates))
        self.opaque = torch.library.custom_op(
            f"tritium::{self.name}",
            lambda *args: bindings[args[-1]].run(*args[:-1]),
            mutates_args=self.mutates,
            schema=schema.replace(") -> ", ", int binding) -> "),
        )
        self.opaque.register_fake(lambda *args: self.fake(*args[:-1]))

    def __call__(self, *args: Any) -> Any:
        return self.reference(*args)

    def used(self, args: Sequence[Any]) -> dict[str, Any]:
        """Return the optional arguments of a call that differ from their defaults, by name."""
        triples = zip(self.optional, args[self.required :], self.neutral, strict=False)
        return {name: value for name, value, default in triples if isinstance(value, Tensor) or value != default}

    def implementation(self, name: str, **traits: Any) -> Callable[[Function], Function]:
        """Return a decorator that adds an implementation. `traits` are the fields of `Implementation`."""

        def add(function: Function) -> Function:
            self.implementations[name] = Implementation(name, function, **traits)
            return function

        return add


ops: dict[str, Op] = {}  # every declared op, by name
# A custom op takes only tensors and numbers, so it gets its binding as a handle into this table.
bindings: WeakValueDictionary[int, Any] = WeakValueDictionary()


def shape_key(*args: Any) -> Key:
    """Return the default shape class: the first tensor's dtype and rows, and every tensor's other axes."""
    widths = ("x".join(map(str, arg.shape[1:])) for arg in args if isinstance(arg, Tensor))
    family = " ".join([dtype_name(args[0].dtype), *filter(None, widths)])
    return Key.of(family, len(args[0]))


def random_like(make: Inputs, *args: Any) -> Sample:
    """Return a sample shaped like `args`: normal values for floats, and zeros, which are valid indices, for others."""

    def like(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return make.normal(*tensor.shape, dtype=tensor.dtype)
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=make.device)

    return Sample("traced", tuple(like(arg) if isinstance(arg, Tensor) else arg for arg in args))


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name as keys spell it, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def op(
    *,
    samples: Callable[[Inputs], Iterator[Sample]],
    cost: Callable[..., Cost],
    mutates: tuple[str, ...] = (),
    fake: Callable[..., Any] | None = None,
    key: Callable[..., Key] = shape_key,
    realize: Callable[..., Sample] = random_like,
    tolerances: Mapping[torch.dtype, float] = TOLERANCES,
    optional: tuple[str, ...] = (),
) -> Callable[[Callable[..., Any]], Op]:
    """Declare an op by its reference, which also becomes its "torch" implementation.

    A reference that reads tensor values on the host cannot be traced or captured, and needs `fake`: a function
    that makes empty outputs of the right shapes. `key` gives a call's shape class. `realize` gets an `Inputs` and the
    arguments of a traced call, whose tensors have no values, and makes a sample of that class to tune on.

    `optional` names the reference's last arguments, which have defaults. An implementation gets one as a keyword, and
    only when it is used; an implementation without that keyword is passed over. So an op can gain an argument without
    breaking any implementation.
    """

    def declare(reference: Callable[..., Any]) -> Op:
        """Register an op whose definition, and `torch` implementation, is `reference`."""
        if reference.__name__ in ops:
            raise InputError(f"an op named {reference.__name__!r} exists; add an implementation to it instead")
        declared = Op(reference, samples, cost, mutates, fake or reference, key, realize, tolerances, optional)
        traits: dict[str, Any] = {"captures": ()} if fake else {"traceable": True}
        declared.implementation("torch", **traits)(reference)
        ops[declared.name] = declared
        return declared

    return declare
