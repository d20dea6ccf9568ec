"""Values for Triton's launches.

Triton compiles, loads and launches each kernel as it does on an H100. When the launch's turn comes on its stream,
the interpreter runs it on CPU views of its arguments.
"""

import ctypes
import threading
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from typing import NamedTuple

import torch
import triton
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor

from standin_cuda import inductor_launches, library
from tritium.engine.worker.compilations import Compilations
from tritium.kernels.runtime.interpreter import LANGUAGE_LOCK, interpret
from tritium.kernels.runtime.interpreter.language import changed
from tritium.kernels.runtime.interpreter.memory import Span
from tritium.kernels.runtime.launch import Launch

DRIVER = library()
ATEN = library("aten.so")


class Range(ctypes.Structure):
    _fields_ = [("start", ctypes.c_void_p), ("num_bytes", ctypes.c_size_t)]


class Pointer:
    """A tensor as a kernel gets it: an address and a layout, which do not keep its memory alive."""

    def __init__(self, tensor):
        self.address = tensor.data_ptr()
        self.dtype = tensor.dtype
        self.shape = tensor.shape
        self.strides = tensor.stride()
        span = Span.of("", tensor)
        self.num_bytes = span.stop - span.start

    def view(self):
        storage = torch._C._construct_storage_from_data_pointer(self.address, torch.device("cpu"), self.num_bytes)
        return torch.empty(0, dtype=self.dtype).set_(storage, 0, self.shape, self.strides)


class Descriptor(NamedTuple):
    base: Pointer
    shape: list
    strides: list
    block_shape: list


class Counts:
    """How many Triton launches this process has interpreted."""

    interpreted = 0


launches = []  # a graph may replay any of them at any time
failures = []  # the driver reads these messages after the callback has returned
warming_up = threading.local()


def without_ownership(value):
    if isinstance(value, TensorDescriptor):
        return Descriptor(Pointer(value.base), value.shape, value.strides, value.block_shape)
    return Pointer(value) if isinstance(value, torch.Tensor) else value


def on_cpu(value):
    if isinstance(value, Descriptor):
        return TensorDescriptor(value.base.view(), value.shape, value.strides, value.block_shape)
    return value.view() if isinstance(value, Pointer) else value


def converted(launch, convert):
    constants = {name: convert(value) for name, value in launch.constants.items()}
    return replace(launch, args=tuple(map(convert, launch.args)), constants=constants)


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_long)
def run_launch(number):
    """Interpret a launch, on the device's thread. Return the address of a message if it fails."""
    try:
        with LANGUAGE_LOCK, changed(inductor_launches.LIBDEVICE):
            interpret(converted(launches[number], on_cpu))
    except BaseException as error:
        failures.append(ctypes.create_string_buffer(repr(error).encode()))
        return ctypes.addressof(failures[-1])
    Counts.interpreted += 1
    return None


def announce(launch):
    """Tell the driver which memory the coming launch touches, and how to compute it."""
    launch = converted(launch, without_ownership)
    values = [
        value.base if isinstance(value, Descriptor) else value for value in (*launch.args, *launch.constants.values())
    ]
    touches = [
        Range(value.address, value.num_bytes) for value in values if isinstance(value, Pointer) and value.num_bytes
    ]
    has_values = not getattr(warming_up, "depth", 0)
    if has_values:
        launches.append(launch)
    DRIVER.standin_next_launch(
        launch.name.encode(),
        (Range * len(touches))(*touches),
        len(touches),
        run_launch if has_values else None,
        ctypes.c_long(len(launches) - 1),
    )


@contextmanager
def announcing(launch):
    """Announce the launch that this block makes."""
    announce(launch)
    try:
        yield
    finally:
        DRIVER.standin_next_launch(None, None, 0, None, ctypes.c_long(0))


def with_values(run):
    @wraps(run)
    def run_with_values(kernel, *args, grid, warmup, **constants):
        # The interpreter replaces parts of Triton's language while it runs.
        with LANGUAGE_LOCK:
            if warmup:
                return run(kernel, *args, grid=grid, warmup=True, **constants)
            named = dict(zip(kernel.arg_names, args, strict=False)) | constants
            with announcing(Launch(kernel, tuple(grid(named) if callable(grid) else grid), args, constants)):
                return run(kernel, *args, grid=grid, warmup=False, **constants)

    return run_with_values


def holding_the_language(function):
    @wraps(function)
    def locked(*args, **keywords):
        with LANGUAGE_LOCK:
            return function(*args, **keywords)

    return locked


@contextmanager
def without_values():
    """Check and queue this thread's Triton launches and matrix products, but do not compute them."""
    depth = getattr(warming_up, "depth", 0)
    warming_up.depth = depth + 1
    ATEN.standin_skip_products(True)
    try:
        yield
    finally:
        warming_up.depth = depth
        ATEN.standin_skip_products(depth > 0)


def skipping_values(dry_running):
    """An engine's warm-up runs the largest steps on padding, which the interpreter would take hours for."""

    @contextmanager
    def dry_running_without_values(compilations):
        with dry_running(compilations), without_values():
            yield

    return dry_running_without_values


def install():
    triton.JITFunction.run = with_values(triton.JITFunction.run)
    ASTSource.make_ir = holding_the_language(ASTSource.make_ir)
    Compilations.dry_running = skipping_values(Compilations.dry_running)
    inductor_launches.install(announcing)
