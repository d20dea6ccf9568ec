"""Loads, stores and atomics: each must stay inside one of the kernel's arguments, and its bytes are counted."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from triton._C.libtriton import interpreter as native
from triton._C.libtriton import ir
from triton.runtime.interpreter import TensorHandle

from tritium.kernels.runtime.interpreter.arithmetic import Arithmetic
from tritium.kernels.runtime.interpreter.call import KernelCall
from tritium.kernels.runtime.interpreter.floats import BITS, Array, decode, encode, round_to


@dataclass
class Traffic:
    """Bytes that one launch moved, by the name of the kernel's argument."""

    loaded: Counter[str] = field(default_factory=Counter)
    stored: Counter[str] = field(default_factory=Counter)


class OutOfBounds(IndexError):
    """A kernel touched memory that belongs to none of its arguments."""


class Span(NamedTuple):
    """The addresses of one of a kernel's tensor arguments."""

    name: str
    start: int
    stop: int

    @staticmethod
    def of(name: str, tensor: Tensor) -> "Span":
        """Return the addresses from a tensor's first element to just past its last."""
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        elements = last + 1 if tensor.numel() else 0
        return Span(name, tensor.data_ptr(), tensor.data_ptr() + elements * tensor.element_size())


class Access(NamedTuple):
    """The lanes of a load, store or atomic that its mask lets through. A lane is one element of the tile."""

    span: Span
    tile: Array  # every lane's address
    addresses: Array  # [active lanes]
    active: Array  # bool, in the tile's shape
    width: int  # bytes of one element


class Memory(Arithmetic):
    """The interpreter's builder for one launch. It adds checked and counted memory accesses to the arithmetic."""

    def __init__(self, launch: KernelCall) -> None:
        super().__init__()
        self.launch = launch
        self.traffic = Traffic()
        self.arguments = dict(zip(launch.kernel.arg_names, launch.args, strict=False)) | launch.constants
        self.spans = [Span.of(name, value) for name, value in self.arguments.items() if isinstance(value, Tensor)]

    def address_of(self, name: str) -> int:
        """Return the address of the tensor argument with this name."""
        return int(self.arguments[name].data_ptr())

    def locate(self, pointers: Any, mask: Any) -> Access | None:
        """Find the argument that holds every active lane. Return None if no lane is active."""
        active = np.asarray(mask.data, bool)
        if active.shape != pointers.data.shape:
            active = np.broadcast_to(active, pointers.data.shape)
        addresses = pointers.data[active]
        if not addresses.size:
            return None
        width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        low = int(addresses.min())
        high = int(addresses.max()) + width
        for span in self.spans:
            if span.start <= low and high <= span.stop:
                return Access(span, pointers.data, addresses, active, width)
        raise OutOfBounds(f"{self.launch.name} reached outside its arguments")

    def on_load(self, access: Access, is_volatile: bool) -> None:
        """Count the bytes of a load. Subclasses override the `on_*` hooks to watch accesses."""
        self.traffic.loaded[access.span.name] += access.addresses.size * access.width

    def on_store(self, access: Access, bits: Array) -> None:
        """Count the bytes of a store. `bits` are the values as memory will hold them."""
        self.traffic.stored[access.span.name] += access.addresses.size * access.width

    def on_atomic(self, access: Access, ordering: Any) -> None:
        """Do nothing, since atomics are not counted as traffic."""

    def create_masked_load(
        self, pointers: Any, mask: Any, other: Any, cache_modifier: Any, eviction_policy: Any, is_volatile: bool
    ) -> Any:
        """Check and report a load, and return the loaded tile. Narrow floats are decoded from their bits."""
        if access := self.locate(pointers, mask):
            self.on_load(access, is_volatile)
        kind = pointers.get_element_ty()
        if kind.name not in BITS:
            return super().create_masked_load(pointers, mask, other, cache_modifier, eviction_policy, is_volatile)
        dtype = BITS[kind.name]
        fallback = np.zeros(pointers.data.shape, dtype) if other is None else encode(other.data, kind.name)
        return TensorHandle(decode(native.load(pointers.data, mask.data, fallback, dtype), kind.name), kind)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *hints: Any) -> None:
        """Check, report and apply a store. Narrow floats are encoded to their bits."""
        name = pointers.get_element_ty().name
        bits = encode(value.data, name) if name in BITS else value.data
        if access := self.locate(pointers, mask):
            self.on_store(access, bits)
            native.store(pointers.data, bits, mask.data)

    def create_atomic_rmw(self, operation: Any, pointers: Any, value: Any, mask: Any, ordering: Any, scope: Any) -> Any:
        """Check, report and apply an atomic read-modify-write. Return the values from before it."""
        if access := self.locate(pointers, mask):
            self.on_atomic(access, ordering)
        if value.dtype.scalar.name not in ("bf16", "fp16") or operation != ir.ATOMIC_OP.FADD:
            return super().create_atomic_rmw(operation, pointers, value, mask, ordering, scope)
        before = np.zeros(pointers.data.shape, value.data.dtype)
        if access:
            before[access.active] = _atomic_add_16_bit(
                access.addresses, value.data[access.active], value.dtype.scalar.name
            )
        return TensorHandle(before, value.dtype.scalar)

    def create_atomic_cas(self, pointers: Any, expected: Any, value: Any, ordering: Any, scope: Any) -> Any:
        """Check, report and apply an atomic compare-and-swap. Return the values from before it."""
        if access := self.locate(pointers, self.get_int1(True)):
            self.on_atomic(access, ordering)
        kind = value.dtype.scalar
        if kind.name not in BITS:
            return super().create_atomic_cas(pointers, expected, value, ordering, scope)
        operands = [TensorHandle(encode(tile.data, kind.name), kind) for tile in (expected, value)]
        before = super().create_atomic_cas(pointers, *operands, ordering, scope)
        return TensorHandle(decode(before.data, kind.name), kind)


def _atomic_add_16_bit(addresses: Array, addends: Array, name: str) -> Array:
    """Add 16-bit floats to memory, and return what each lane found. Lanes that share an address take turns."""
    before = np.empty(len(addresses), np.float32)
    waiting = np.arange(len(addresses))
    while waiting.size:
        targets, first_indices = np.unique(addresses[waiting], return_index=True)
        lanes = waiting[first_indices]
        full_mask = np.ones(len(lanes), bool)
        bits = native.load(targets, full_mask, np.zeros(len(lanes), np.uint16), np.dtype(np.uint16))
        before[lanes] = decode(bits, name) if name == "bf16" else bits.view(np.float16)
        sums = round_to(before[lanes] + addends[lanes], name)
        native.store(targets, encode(sums, name) if name == "bf16" else sums.astype(np.float16), full_mask)
        waiting = np.delete(waiting, first_indices)
    return before
