"""The one place where Triton kernels start: compiled on a GPU, interpreted on a CPU, or diverted to a tool."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Launch:
    """One call of a Triton kernel, as a value that can be run, compiled or inspected."""

    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    constants: dict[str, Any]

    @property
    def name(self) -> str:
        """The name of the kernel's function."""
        return str(self.kernel.fn.__name__)

    def variant(self) -> Hashable:
        """Return the facts that Triton specialises a kernel on. Each distinct variant needs its own compilation."""
        facts: list[Hashable] = []
        for parameter, value in zip(self.kernel.params, self.args, strict=False):
            if isinstance(value, Tensor):
                facts.append((value.dtype, value.data_ptr() % 16 == 0))
            elif parameter.is_constexpr:
                facts.append(value)
            elif isinstance(value, int):
                needs_int64 = value >= 2**31
                specialisation = parameter.do_not_specialize or (value == 1, value % 16 == 0)
                facts.append((needs_int64, specialisation))
            else:
                facts.append(type(value).__name__)
        return self.name, tuple(facts), tuple(self.constants.items())

    def on_gpu(self, only_compile: bool = False) -> Any:
        """Pass the launch to Triton itself, bypassing `route`, and return the compiled kernel."""
        return type(self.kernel).run(self.kernel, *self.args, grid=self.grid, warmup=only_compile, **self.constants)

    def run(self) -> Hashable:
        """Run the kernel, and return the identity of the variant that ran."""
        if self.args[0].is_cuda:
            return id(self.on_gpu())
        from tritium.kernels.runtime.interpreter import interpret

        interpret(self)
        return self.variant()


_launcher: ContextVar[Callable[[Launch], object]] = ContextVar("launcher", default=Launch.run)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Start `kernel`. Its first argument is a tensor; `constants` are its constexprs and Triton's options."""
    if all(grid):
        _launcher.get()(Launch(kernel, grid, args, constants))


def route(kernel: Any) -> None:
    """Send the plain `kernel[grid](...)` launches of a user's kernel through `launch` as well."""

    def run(*args: Any, grid: Any, warmup: bool, **constants: Any) -> Any:
        if warmup:
            return type(kernel).run(kernel, *args, grid=grid, warmup=True, **constants)
        named_args = dict(zip(kernel.arg_names, args, strict=False)) | constants
        sizes = grid(named_args) if callable(grid) else grid
        launch(kernel, tuple(sizes), *args, **constants)

    kernel.run = run


@contextmanager
def divert(launcher: Callable[[Launch], object]) -> Iterator[None]:
    """Hand this thread's launches to `launcher`, which decides whether and how they run."""
    token = _launcher.set(launcher)
    try:
        yield
    finally:
        _launcher.reset(token)


def observe(observer: Callable[[Launch, object], None]) -> AbstractContextManager[None]:
    """Call `observer` after each of this thread's launches, with the launch and what its launcher returned."""
    launcher = _launcher.get()

    def observed(launch: Launch) -> object:
        outcome = launcher(launch)
        observer(launch, outcome)
        return outcome

    return divert(observed)
