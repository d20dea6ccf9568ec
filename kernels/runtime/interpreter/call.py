"""The interface through which the interpreter reads a kernel's launch."""

from typing import Any, Protocol


class KernelCall(Protocol):
    """The read-only part of a `Launch`. That class calls the interpreter, which therefore cannot import it."""

    @property
    def kernel(self) -> Any: ...

    @property
    def name(self) -> str: ...

    @property
    def grid(self) -> tuple[int, ...]: ...

    @property
    def args(self) -> tuple[Any, ...]: ...

    @property
    def constants(self) -> dict[str, Any]: ...
