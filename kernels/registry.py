"""An op is declared once: its meaning in plain torch, its inputs, its cost and its implementations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tritium.kernels.language import next_power_of_2
from tritium.kernels.target import Target

Config = Mapping[str, int]
Function = TypeVar("Function", bound=Callable[..., Any])

# Absolute and relative error that an implementation may have against the reference, by the model's dtype.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


class Cost(NamedTuple):
    """The least work that a call needs."""

    bytes: int
    flops: int


class Space:
    """The configurations that an implementation can run with: every combination of the given values."""

    def __init__(self, **axes: Sequence[int]) -> None:
        self.axes = axes

    def __iter__(self) -> Iterator[Config]:
        return (dict(zip(self.axes, values, strict=True)) for values in product(*self.axes.values()))


class Inputs:
    """Makes an op's sample tensors, the same ones for the same seed on every device."""

    def __init__(self, device: torch.device, dtype: torch.dtype, *, full_size: bool, seed: int = 0) -> None:
        self.device, self.dtype = device, dtype
        self.full_size = full_size  # shapes of real models, too slow for the interpreter
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, dtype or self.dtype)

    def below(self, high: int, *shape: int) -> Tensor:
        return self.ints(torch.randint(high, shape, generator=self.generator))

    def shuffled(self, count: int) -> Tensor:
        return self.ints(torch.randperm(count, generator=self.generator))

    def ints(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int32).to(self.device)


class Sample(NamedTuple):
    name: str
    args: tuple[Any, ...]
    layout: Any = None  # what the implementation's `prepare` gets, if it has one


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
    # Turns the op's second argument, a weight, into the form that `function` gets instead; None if it cannot.
    pack: Callable[[Tensor], Any] | None = None

    def configure(self, target: Target, *args: Any) -> Config:
        return self.default(target, *args) if self.default else next(iter(self.space or Space()))


@dataclass
class Op:
    reference: Callable[..., Any]
    samples: Callable[[Inputs], Iterator[Sample]]
    cost: Callable[..., Cost]
    mutates: tuple[str, ...]
    fake: Callable[..., Any]
    key: Callable[..., str]
    tolerances: Mapping[torch.dtype, float]
    implementations: dict[str, Implementation] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.name = self.reference.__name__
        schema = torch.library.infer_schema(self.reference, mutates_args=self.mutates)
        self.opaque = torch.library.custom_op(
            f"tritium::{self.name}",
            lambda *args: bindings[args[-1]].run(*args[:-1]),
            mutates_args=self.mutates,
            schema=schema.replace(") -> ", ", int binding) -> "),
        )
        self.opaque.register_fake(lambda *args: self.fake(*args[:-1]))

    def __call__(self, *args: Any) -> Any:
        return self.reference(*args)

    def implementation(self, name: str, **traits: Any) -> Callable[[Function], Function]:
        """Add an implementation; `traits` are the fields of `Implementation`."""

        def add(function: Function) -> Function:
            self.implementations[name] = Implementation(name, function, **traits)
            return function

        return add


ops: dict[str, Op] = {}
# A custom op takes only tensors and numbers, so it gets its binding as a handle into this table.
bindings: WeakValueDictionary[int, Any] = WeakValueDictionary()


def shape_key(first: Tensor, *rest: Any) -> str:
    """The default shape class: dtype, rows rounded up to a power of two, and width."""
    sizes = [next_power_of_2(first.shape[0]), *first.shape[1:]]
    return f"{dtype_name(first.dtype)} {'x'.join(map(str, sizes))}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def op(
    *,
    samples: Callable[[Inputs], Iterator[Sample]],
    cost: Callable[..., Cost],
    mutates: tuple[str, ...] = (),
    fake: Callable[..., Any] | None = None,
    key: Callable[..., str] = shape_key,
    tolerances: Mapping[torch.dtype, float] = TOLERANCES,
) -> Callable[[Callable[..., Any]], Op]:
    """Declare an op by its reference, which also becomes its "torch" implementation.

    A reference that reads tensor values on the host cannot be traced or captured, and needs `fake`: a function
    that makes empty outputs of the right shapes.
    """

    def declare(reference: Callable[..., Any]) -> Op:
        declared = Op(reference, samples, cost, mutates, fake or reference, key, tolerances)
        traits: dict[str, Any] = {"captures": ()} if fake else {"traceable": True}
        declared.implementation("torch", **traits)(reference)
        ops[declared.name] = declared
        return declared

    return declare
