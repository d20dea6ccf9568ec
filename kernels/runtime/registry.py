"""An op is declared once: its meaning in plain torch, its inputs, its cost and its implementations."""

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


class Cost(NamedTuple):
    """The least work that a call needs."""

    bytes: int
    flops: int


class Key(NamedTuple):
    """A shape class, the unit of tuning. A configuration must be valid for every size of its family."""

    family: str  # all that matters but the number of tokens
    tokens: int  # rounded up to a power of two

    @staticmethod
    def of(family: str, tokens: int) -> "Key":
        return Key(family, next_power_of_2(tokens))

    @staticmethod
    def parse(text: str) -> "Key":
        family, tokens = text.rsplit(" tokens=", 1)
        return Key.of(family, int(tokens))

    def __str__(self) -> str:
        return f"{self.family} tokens={self.tokens}"


class Space:
    """The configurations that an implementation can run with: every combination of the given values."""

    def __init__(self, **axes: Sequence[int]) -> None:
        self.axes = axes

    def __contains__(self, config: Config) -> bool:
        return config.keys() == self.axes.keys() and all(value in self.axes[name] for name, value in config.items())

    def __iter__(self) -> Iterator[Config]:
        return (dict(zip(self.axes, values, strict=True)) for values in product(*self.axes.values()))


@dataclass
class Inputs:
    """Makes an op's sample tensors, the same ones for the same seed and device."""

    device: torch.device
    dtype: torch.dtype
    full_size: bool  # shapes of real models, too slow for the interpreter
    seed: int = 0
    hollow: bool = False  # only shapes and integers matter, so floating-point tensors are left unfilled
    context: int = 1024  # tokens of a typical request
    shared: int = 0  # tokens that all requests begin with
    mixed: bool = False  # a realized step should have unlike requests, and padding
    stored_dtype: torch.dtype = torch.bfloat16  # the checkpoint's, which weights were rounded to
    long: bool = False  # samples that reach past a block where `check` cannot grow the small ones; they run only once

    def __post_init__(self) -> None:
        self.generator = torch.Generator(self.device).manual_seed(self.seed)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        empty = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        return empty if self.hollow else empty.normal_(generator=self.generator)

    def below(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self.generator, dtype=torch.int32, device=self.device)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, dtype=torch.int32, device=self.device)

    def ints(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32).to(self.device)


class Sample(NamedTuple):
    name: str
    args: tuple[Any, ...]
    layout: Any = None  # what the implementation's `prepare` gets, if it has one

    @property
    def kind(self) -> str:
        """The kind of step that it stands for, as `Implementation.captures` names them."""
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
    default: Callable[..., Config] | None = None  # (target, *args) to a configuration; else the space's first
    unsupported: Callable[[torch.device, torch.dtype], str | None] = _runs_anywhere  # gives the reason
    traceable: bool = False  # plain torch with static shapes: inlined by torch.compile
    captures: tuple[str, ...] = ("uniform", "ragged")  # the kinds of step whose CUDA graph may hold it
    external: bool = False  # another library's: slow to import, and built for real models' sizes only
    # For an op whose second argument is a weight: the form that `function` gets instead, the weights that it can
    # hold, and whether it is the default for those.
    pack: Callable[[Tensor], Any] | None = None
    accepts: Callable[[Tensor], bool] = lambda weight: True
    preferred: bool = False
    native: bool = False  # it calls the CPU's C++ library, and is the default wherever that runs
    # Replaces `default` under deterministic inference: a configuration whose sums do not depend on the batch.
    invariant: Callable[..., Config] | None = None
    serves: Callable[[Target, Key], bool] = lambda target, key: True  # the keys that it can run, or is worth timing on

    @property
    def axes(self) -> Mapping[str, Sequence[int]]:
        return self.space.axes if self.space else {}

    @cached_property
    def source(self) -> Source:
        """Read on first use, when the whole of its file has been imported."""
        source = read_source(self.function)
        if self.native:
            return source._replace(digest=source.digest[:8] + library.digest()[:8])
        return source._replace(digest=source.digest[:8] + read_source(self.pack).digest[:8]) if self.pack else source

    def lacks(self, optional: Iterable[str]) -> list[str]:
        """Those of an op's optional arguments that it has no keyword for."""
        call = self.function.__call__ if isinstance(self.function, type) else self.function
        taken = inspect.signature(call).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in taken.values())
        return [name for name in optional if name not in taken and not takes_any]

    def interpreted_on(self, device: torch.device) -> bool:
        return device.type == "cpu" and (self.name == "triton" or bool(self.source.kernels))

    def configure(self, target: Target, *args: Any) -> Config:
        return self.default(target, *args) if self.default else next(iter(self.space or Space()))


@dataclass
class Op:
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
        self.required = len(parameters) - len(self.optional)
        self.neutral = tuple(parameters[name].default for name in self.optional)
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
        """The optional arguments of a call that differ from their defaults."""
        given = zip(self.optional, args[self.required :], self.neutral, strict=False)
        return {name: value for name, value, default in given if isinstance(value, Tensor) or value != default}

    def implementation(self, name: str, **traits: Any) -> Callable[[Function], Function]:
        """Add an implementation; `traits` are the fields of `Implementation`."""

        def add(function: Function) -> Function:
            self.implementations[name] = Implementation(name, function, **traits)
            return function

        return add


ops: dict[str, Op] = {}
# A custom op takes only tensors and numbers, so it gets its binding as a handle into this table.
bindings: WeakValueDictionary[int, Any] = WeakValueDictionary()


def shape_key(*args: Any) -> Key:
    """The default shape class: the first tensor's dtype and rows, and every tensor's other axes."""
    widths = ("x".join(map(str, each.shape[1:])) for each in args if isinstance(each, Tensor))
    return Key.of(" ".join([dtype_name(args[0].dtype), *filter(None, widths)]), len(args[0]))


def random_like(make: Inputs, *args: Any) -> Sample:
    """Normal values for floating-point tensors, and zeros, which are valid indices, for the others."""

    def like(each: Tensor) -> Tensor:
        if each.is_floating_point():
            return make.normal(*each.shape, dtype=each.dtype)
        return torch.zeros(each.shape, dtype=each.dtype, device=make.device)

    return Sample("traced", tuple(like(each) if isinstance(each, Tensor) else each for each in args))


def dtype_name(dtype: torch.dtype) -> str:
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
    only when it is used; one without that keyword is passed over. So an op can grow without breaking any.
    """

    def declare(reference: Callable[..., Any]) -> Op:
        if reference.__name__ in ops:
            raise InputError(f"an op named {reference.__name__!r} exists; add an implementation to it instead")
        declared = Op(reference, samples, cost, mutates, fake or reference, key, realize, tolerances, optional)
        traits: dict[str, Any] = {"captures": ()} if fake else {"traceable": True}
        declared.implementation("torch", **traits)(reference)
        ops[declared.name] = declared
        return declared

    return declare
