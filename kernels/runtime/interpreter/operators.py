"""A short cut for the commonest operators on tiles, which take most of the interpreter's time.

Triton's front end checks and converts both operands at every operation. For 32-bit and 64-bit operands the outcome
depends on their types alone, so the front end decides the first time, and after that the builder is called directly.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

# The builder's method for signed integers, and the one for float32.
OPERATORS = {
    "__add__": ("create_add", "create_fadd"),
    "__sub__": ("create_sub", "create_fsub"),
    "__mul__": ("create_mul", "create_fmul"),
    "__floordiv__": ("create_sdiv", None),
    "__mod__": ("create_srem", None),
    "__and__": ("create_and", None),
    "__or__": ("create_or", None),
    "__lt__": ("create_icmpSLT", "create_fcmpOLT"),
    "__le__": ("create_icmpSLE", "create_fcmpOLE"),
    "__gt__": ("create_icmpSGT", "create_fcmpOGT"),
    "__ge__": ("create_icmpSGE", "create_fcmpOGE"),
    "__eq__": ("create_icmpEQ", "create_fcmpOEQ"),
}
_NUMPY_TYPES = {"int1": np.bool_, "int32": np.int32, "int64": np.int64, "fp32": np.float32}


class Plan(NamedTuple):
    """How to apply an operator to operands of two particular types."""

    method: str
    common: Any  # the scalar type that both operands are converted to; None for a pointer and its offset
    result: Any  # the result's type


def shortened(operator: str, original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Return a faster equivalent of `original`, which is the tile's method for one of the `OPERATORS`."""
    plans: dict[tuple[str, str], Plan | None] = {}

    def apply(left: Any, right: Any) -> Any:
        """Apply the operator by the cached plan for these operand types, or else by the original method."""
        operand = right.value if type(right) is tl.constexpr else right
        is_tile = type(operand) is tl.tensor
        if not is_tile and not (type(operand) is int and -(2**31) <= operand < 2**31):
            return original(left, right)
        key = (left.type.name, operand.type.name if is_tile else "number")
        plan = plans.get(key)
        if plan is None:
            result = original(left, right)
            if key not in plans:
                plans[key] = _plan(operator, left.dtype, operand.dtype if is_tile else tl.int32, result.type)
            return result

        builder = interpreter_semantic.builder
        common = plan.common
        first = left.handle
        if common is not None and left.dtype.name != common.name:
            first = builder.cast_impl(first, common)
        if not is_tile:
            kind = tl.int32 if common is None else common
            second = TensorHandle(np.array([operand], _NUMPY_TYPES[kind.name]), kind)
        elif common is not None and operand.dtype.name != common.name:
            second = builder.cast_impl(operand.handle, common)
        else:
            second = operand.handle
        return tl.tensor(getattr(builder, plan.method)(first, second), plan.result)

    return apply


def _plan(operator: str, left: Any, right: Any, result: Any) -> Plan | None:
    """Return how to apply an operator to these scalar types, or None to leave it to Triton."""
    on_integers, on_floats = OPERATORS[operator]
    names = {left.name, right.name}
    if left.is_ptr() and operator == "__add__" and right.name in ("int32", "int64"):
        return Plan("create_addptr", None, result)
    if names <= {"int32", "int64"}:
        return Plan(on_integers, tl.int64 if "int64" in names else tl.int32, result)
    if names == {"int1"} and operator in ("__and__", "__or__"):
        return Plan(on_integers, tl.int1, result)
    if "fp32" in names and names <= {"fp32", "int32"} and on_floats:
        return Plan(on_floats, tl.float32, result)
    return None


def shortened_indexing(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Return a faster equivalent of `original`, which adds axes to a tile, as in `tile[:, None]`."""
    results: dict[tuple[str, str], tuple[Any, tuple[int, ...]]] = {}

    def index(tile: Any, slices: Any) -> Any:
        """Index a tile. After the first time for a type and slices, that is only a reshape."""
        key = (tile.type.name, repr(slices))
        if key not in results:
            result = original(tile, slices)
            results[key] = (result.type, result.handle.data.shape)
            return result
        kind, shape = results[key]
        return tl.tensor(interpreter_semantic.builder.create_reshape(tile.handle, shape, False), kind)

    return index
