"""`triton.language` as the interpreter needs it, set up once.

Left to itself, the interpreter searches the language for what to replace at each launch, and derives the same few types
anew for every operation. That takes several times as long as the kernel's arithmetic.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FunctionType
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.language.extra import cuda
from triton.runtime import interpreter

from tritium.kernels.runtime.interpreter.floats import BITS, round_to
from tritium.kernels.runtime.interpreter.operators import OPERATORS, shortened, shortened_indexing
from tritium.kernels.runtime.interpreter.reductions import Reduction, Scan

Change = tuple[Any, str, Any]  # an object, one of its attributes, and the value
_ABSENT = object()
_MAX_CACHE_ENTRIES = 1 << 16


@contextmanager
def changed(changes: list[Change]) -> Iterator[None]:
    """Set some attributes for the length of a `with` block, and then restore them."""
    before = [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in changes]
    try:
        for change in changes:
            setattr(*change)
        yield
    finally:
        for owner, name, value in before:
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)


@cache
def language() -> list[Change]:
    """Return the changes that make the language run on arrays. Device functions like `tl.sum` call into `tl.core`."""
    semantic = interpreter.interpreter_semantic
    with patch.object(interpreter, "_patch_attr", _patch_builtin):
        scope = interpreter._patch_lang(FunctionType((lambda: None).__code__, {"tl": tl, "core": tl.core}))
    values = {(owner, name): vars(owner)[name] for owner, name, _ in scope._changes}
    scope.restore()
    # Triton 3.6 calls int() on a one-element array for a loop's bound, which numpy 2.4 refuses.
    values[tl.tensor, "__index__"] = lambda self: int(self.handle.data.item())
    for operator in OPERATORS:
        values[tl.tensor, operator] = shortened(operator, values[tl.tensor, operator])
    values[tl.tensor, "__getitem__"] = shortened_indexing(values[tl.tensor, "__getitem__"])
    return [
        *((owner, name, value) for (owner, name), value in values.items()),
        (interpreter, "ReduceOps", Reduction),
        (interpreter, "ScanOps", Scan),
        # Triton's check would refuse a tile of bfloat16 that is held as float32.
        (interpreter.TensorHandle, "__post_init__", lambda self: None),
        # Launches run one after another here, so a dependent launch has nothing to wait for.
        (cuda, "gdc_wait", lambda: None),
        (cuda, "gdc_launch_dependents", lambda: None),
        (interpreter, "_get_np_dtype", array_dtype),
        (tl.block_type, "__init__", _init_block_type),
        (tl.tensor, "__init__", _init_tensor),
        (semantic, "binary_op_type_checking_impl", _with_cache(semantic.binary_op_type_checking_impl)),
        (semantic, "broadcast_impl_value", _with_cache(semantic.broadcast_impl_value)),
    ]


def _patch_builtin(owner: Any, name: str, member: Callable[..., Any], builder: Any, scope: Any) -> None:
    """Replace a builtin of the language by a function that passes it the interpreter's `_semantic`."""
    function = getattr(member, "__wrapped__", member)  # its wrapper only checks for this keyword

    def call(*args: Any, **keywords: Any) -> Any:
        keywords["_semantic"] = interpreter.interpreter_semantic
        return function(*args, **keywords)

    scope.set_attr(owner, name, call)


# Triton's own functions compute each result once. It is then cached by the type's name, which identifies the type.
_triton_array_dtype = interpreter._get_np_dtype
_triton_init_block_type = tl.block_type.__init__
_triton_init_tensor = tl.tensor.__init__
_array_dtypes: dict[str, Any] = {}
_block_types: dict[tuple[Any, ...], dict[str, Any]] = {}
_tensors: dict[str, dict[str, Any]] = {}


def array_dtype(kind: Any) -> Any:
    """Return the numpy type that holds a tile of a Triton type."""
    if kind.name not in _array_dtypes:
        _array_dtypes[kind.name] = np.dtype(np.float32) if kind.scalar.name in BITS else _triton_array_dtype(kind)
    return _array_dtypes[kind.name]


def _init_block_type(self: Any, element_ty: Any, shape: Any) -> None:
    """Stand in for `tl.block_type.__init__`. Equal types share the fields that Triton computed for the first."""
    sizes = [size.value if isinstance(size, tl.constexpr) else size for size in getattr(shape, "values", shape)]
    key = type(shape), element_ty.name, *(size if type(size) is int else None for size in sizes)
    if (fields := _block_types.get(key)) is None:
        _triton_init_block_type(self, element_ty, shape)
        fields = _block_types[key] = vars(self)
    self.__dict__ = fields


def _init_tensor(self: Any, handle: Any, type: Any) -> None:
    """Stand in for `tl.tensor.__init__`, copying the fields that Triton computed for the type's first tensor."""
    if (fields := _tensors.get(type.name)) is None:
        _triton_init_tensor(self, None, type)
        fields = _tensors[type.name] = dict(vars(self))
    self.__dict__.update(fields, handle=handle)


def _with_cache(original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a cached version of a function that brings two operands to a common type or shape."""
    known: dict[tuple[Any, ...], list[tuple[Any, tuple[int, ...], Any]]] = {}

    def convert(lhs: Any, rhs: Any, *flags: Any, **named: Any) -> Any:
        """Convert the operands as the last such pair was converted, or else by Triton's own rules."""
        key = _cache_key(lhs), _cache_key(rhs), *flags, *named.items()
        if targets := known.get(key):
            return _converted(lhs, *targets[0]), _converted(rhs, *targets[1])
        operands = original(lhs, rhs, *flags, **named)
        if len(known) < _MAX_CACHE_ENTRIES:
            known[key] = [(tile.type, tile.handle.data.shape, array_dtype(tile.dtype)) for tile in operands]
        return operands

    return convert


def _cache_key(operand: Any) -> Any:
    """Return a tile's type name, or a Python number with its class, since its Triton type depends on its value."""
    return operand.type.name if isinstance(operand, tl.tensor) else (type(operand), operand)


def _converted(operand: Any, kind: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """Return a tile or a number as a tile of the Triton type `kind`, held in a numpy array of `shape` and `dtype`."""
    is_tensor = isinstance(operand, tl.tensor)
    if is_tensor and operand.type.name == kind.name:
        return operand
    data = np.empty(shape, dtype)
    data[...] = operand.handle.data if is_tensor else operand
    if kind.scalar.name in BITS:
        data = round_to(data, kind.scalar.name)
    marks = operand.handle.attr if is_tensor else {}
    return tl.tensor(interpreter.TensorHandle(data, kind.scalar, marks), kind)
