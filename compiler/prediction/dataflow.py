"""Which values of a kernel's IR depend on which: what decides its addresses and its control flow."""

from collections import defaultdict
from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from tritium.compiler.prediction.ir import Operation, Region, element_bytes
from tritium.compiler.prediction.tiles import ARITHMETIC

LOOPS = ("scf.for", "scf.while")
DOTS = ("tt.dot", "tt.dot_scaled", "ttng.warp_group_dot")
_DESCRIPTOR_LOADS = ("tt.descriptor_load", "ttng.async_tma_copy_global_to_local")
_DESCRIPTOR_STORES = ("tt.descriptor_store", "tt.descriptor_reduce", "ttng.async_tma_copy_local_to_global")
# For each access through pointers: whether it stores, and the position of its mask among the operands.
_POINTER_ACCESSES = {
    "tt.load": (False, 1),
    "ttg.async_copy_global_to_local": (False, 2),
    "tt.store": (True, 2),
    "tt.atomic_rmw": (True, 2),
    "tt.atomic_cas": (True, 3),
}


class Access(NamedTuple):
    """A load or store of global memory."""

    is_store: bool
    address: str  # a tile of pointers, or a tensor descriptor
    indices: list[str] | None  # into the descriptor
    mask: str | None
    shape: tuple[int, ...]
    element: str

    @property
    def num_bytes(self) -> int:
        return prod(self.shape) * element_bytes(self.element)


def access_of(operation: Operation) -> Access | None:
    """Return the access that an operation makes, if it makes one."""
    operands = operation.operands
    shape = operation.types[0].shape if operation.types else ()
    if operation.name in _POINTER_ACCESSES:
        is_store, mask_position = _POINTER_ACCESSES[operation.name]
        mask = operands[mask_position] if mask_position < len(operands) else None
        return Access(is_store, operands[0], None, mask, shape, operation.pointee)
    if operation.name in _DESCRIPTOR_LOADS + _DESCRIPTOR_STORES:
        indices = operands[1 : 1 + operation.text.partition("[")[2].partition("]")[0].count("%")]
        return Access(operation.name in _DESCRIPTOR_STORES, operands[0], indices, None, shape, operation.pointee)
    return None


def dot_flops(operation: Operation) -> int:
    """Return the floating-point operations of a matrix product, or 0 for any other operation."""
    if operation.name not in DOTS:
        return 0
    return 2 * operation.size * operation.types[0].shape[-1]


def is_readable_load(operation: Operation) -> bool:
    """Return whether this loads integers, or a single float32, which is a setting such as a temperature."""
    if operation.name != "tt.load":
        return False
    return operation.pointee.startswith("i") or (operation.pointee == "f32" and not operation.shape)


def is_opaque_copy(operation: Operation) -> bool:
    """Return whether this is inline assembly that only moves its operand, to hide the value from the compiler."""
    return operation.name == "tt.elementwise_inline_asm" and operation.text.startswith(' "mov.b32 $0, $1;"')


class Step(NamedTuple):
    """One addend of a value that a loop advances by the same amount on every trip."""

    value: str
    factor: int


class Dataflow:
    """The dependencies between the integer values of one kernel."""

    def __init__(self, body: Region) -> None:
        self.sources: defaultdict[str, list[str]] = defaultdict(list)
        self.definitions: dict[str, Operation] = {}
        self._blocks = {block.label: block for block in body.blocks}
        roots = []
        for operation in body.walk():
            self.definitions.update(dict.fromkeys(operation.results, operation))
            self._add_sources(operation)
            roots += _deciding_operands(operation)
        self.needed = self.ancestors(roots)  # all that addresses, masks and control flow depend on

    def ancestors(self, values: Iterable[str]) -> set[str]:
        """Return these values, and all that they are computed from."""
        reached = set(values)
        pending = list(reached)
        while pending:
            fresh = set(self.sources[pending.pop()]) - reached
            reached |= fresh
            pending += fresh
        return reached

    def is_gathered(self, access: Access) -> bool:
        """Return whether an access's address depends on integers that the kernel has loaded."""
        values = self.ancestors([access.address, *(access.indices or ())])
        return any(self.definitions[value].name == "tt.load" for value in values if value in self.definitions)

    def steps(self, loop: Operation, position: int) -> list[Step] | None:
        """Return what each trip adds to a value that a `for` loop carries, or None if that differs between trips."""
        body = loop.regions[0]
        argument = body.arguments[position + 1]
        value = body.yielded[position]
        steps = []
        while value != argument:
            operation = self.definitions.get(value)
            if operation is None or operation.name not in ("arith.addi", "arith.subi", "tt.addptr"):
                return None
            value, addend = operation.operands
            if not self.ancestors([addend]).isdisjoint(body.arguments):
                return None
            factors = {"arith.addi": 1, "arith.subi": -1, "tt.addptr": element_bytes(operation.pointee)}
            steps.append(Step(addend, factors[operation.name]))
        return steps

    def _add_sources(self, operation: Operation) -> None:
        name = operation.name
        regions = operation.regions
        if (
            name in ARITHMETIC
            or name == "tt.make_tensor_descriptor"
            or is_readable_load(operation)
            or is_opaque_copy(operation)
        ):
            for result in operation.results:
                self.sources[result] += operation.operands
        elif name == "scf.for":
            counter, *carried = regions[0].arguments
            self.sources[counter] += [operation.operands[0], operation.operands[2]]
            self._link(carried, operation.operands[3:])
            self._link(carried, regions[0].yielded)
            self._link(operation.results, carried)
        elif name == "scf.while":
            self._link(regions[0].arguments, operation.operands)
            self._link(regions[0].arguments, regions[1].yielded)
            self._link(regions[1].arguments, regions[0].yielded[1:])
            self._link(operation.results, regions[0].yielded[1:])
        elif name == "scf.if":
            for region in regions:
                self._link(operation.results, region.yielded)
        elif name == "ttg.warp_specialize":
            for region in regions:
                self._link(region.arguments, operation.operands)
        elif name.startswith("cf."):
            for label, passed in operation.branch_targets():
                if label in self._blocks:
                    self._link(self._blocks[label].arguments, passed)

    def _link(self, values: list[str], sources: list[str]) -> None:
        for value, source in zip(values, sources, strict=False):
            self.sources[value].append(source)


def _deciding_operands(operation: Operation) -> list[str]:
    """Return the operands that decide what memory an operation touches, or how often its regions run."""
    if access := access_of(operation):
        return [access.address, *(access.indices or ()), *filter(None, [access.mask])]
    if operation.name == "scf.for":
        return operation.operands[:3]
    if operation.name in ("scf.if", "scf.condition", "cf.cond_br"):
        return operation.operands[:1]
    return []
