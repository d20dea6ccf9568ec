"""Checks what a caller passes to the engine's update methods. It may come from JSON, so it can be of any type."""

from collections.abc import Iterable, Mapping, Sequence
from reprlib import repr as brief
from typing import Any

import torch
from torch import Tensor, nn

from tritium import values
from tritium.engine.weight_update.commands import TensorSpec
from tritium.engine.weight_update.updater import TAGS, Switch
from tritium.errors import InputError, unknown_name

_DTYPES = "float16", "bfloat16", "float32", "float64", "uint8", "int8", "int16", "int32", "int64", "bool"
_MAX_AXIS_SIZE = 1 << 40


def check_options(abort_all_requests: Any, load_format: Any = None, flush_cache: Any = True) -> bool:
    """Check the options that the methods share, and return whether open requests are to be aborted."""
    if load_format not in (None, "auto", "safetensors"):
        raise InputError(f"load_format={brief(load_format)} is not supported in a weight update; leave it out")
    values.flag("flush_cache", flush_cache)
    return values.flag("abort_all_requests", abort_all_requests)


def check_switch(abort_all_requests: Any, weight_version: Any, load_format: Any, flush_cache: Any = True) -> Switch:
    """Check the options that the three kinds of update share."""
    abort_requests = check_options(abort_all_requests, load_format, flush_cache)
    return Switch(abort_requests, None if weight_version is None else values.text("weight_version", weight_version))


def check_named_tensors(named_tensors: Any) -> dict[str, Tensor]:
    """Return the tensors of a dict, or of pairs of a name and a tensor, by name and without their gradients."""
    if isinstance(named_tensors, Mapping):
        pairs = list(named_tensors.items())
    elif isinstance(named_tensors, Iterable):
        pairs = list(named_tensors)
    else:
        pairs = [named_tensors]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise InputError("named_tensors must be pairs of a name and a tensor, or a dict")
    _check_names("named_tensors", [name for name, _ in pairs])
    for name, tensor in pairs:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_meta:
            raise InputError(f"{name} must be a whole, dense tensor with values, got a {type(tensor).__name__}")
        _check_dtype(f"the dtype of {name}", tensor.dtype)
    return {name: tensor.detach() for name, tensor in pairs}


def check_tensor_specs(names: Any, dtypes: Any, shapes: Any) -> list[TensorSpec]:
    """Return the tensors that a trainer declares in three lists."""
    _check_list("names", names)
    _check_list("dtypes", dtypes)
    _check_list("shapes", shapes)
    if not len(names) == len(dtypes) == len(shapes):
        raise InputError(f"there are {len(names)} names, {len(dtypes)} dtypes and {len(shapes)} shapes")
    _check_names("names", names)
    specs = []
    for index, (name, dtype, shape) in enumerate(zip(names, dtypes, shapes, strict=True)):
        dtype_name = _check_dtype(f"dtypes[{index}]", dtype)
        _check_list(f"shapes[{index}]", shape)
        sizes = tuple(values.integer(f"a size in shapes[{index}]", size, 0, _MAX_AXIS_SIZE) for size in shape)
        specs.append(TensorSpec(name, dtype_name, sizes))
    return specs


def check_tags(tags: Any) -> list[str]:
    """Return the kinds of memory that `tags` names, in the order of `TAGS`. None or an empty list means all."""
    if tags is not None:
        _check_list("tags", tags)
    if not tags:
        return list(TAGS)
    for tag in tags:
        if tag not in TAGS:
            raise unknown_name("tag", tag, TAGS)
    return [tag for tag in TAGS if tag in tags]


def _check_names(field: str, names: Sequence[Any]) -> None:
    """Require at least one name, and each only once."""
    if not names:
        raise InputError(f"{field} is empty")
    seen = set()
    for name in names:
        if values.text(f"a name in {field}", name) in seen:
            raise InputError(f"{field} has {name} twice")
        seen.add(name)


def _check_dtype(field: str, dtype: Any) -> str:
    """Return the name of a dtype that is given as torch's object or as text."""
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise InputError(f"{field} must be one of {', '.join(_DTYPES)}, got {brief(dtype)}")
    return name


def _check_list(field: str, value: Any) -> None:
    if not isinstance(value, list | tuple):
        raise InputError(f"{field} must be a list, got {brief(value)}")
