"""Runs inline assembly, for the few PTX instructions that kernels here use.

Every operand is a 32-bit register (the constraint "r"), and `pack` elements of a tile fill one. Which elements share a
register is the compiler's choice on a GPU. Here they are neighbours.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from tritium.kernels.runtime.interpreter.floats import Array, decode, encode


class Instruction(NamedTuple):
    function: Callable[..., Array]
    destination: str
    sources: list[str | np.uint32]  # registers by name, and constants


def _lop3(a: Array, b: Array, c: Array, table: np.uint32) -> Array:
    """Return the logical function of three bits whose truth table is `table`, for each bit of the registers."""
    result = np.zeros_like(a)
    for row in range(8):
        if table >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def _fma_pairs(name: str, *registers: Array) -> Array:
    """Return `a * b + c`, rounded once, for both 16-bit floats in each register."""
    halves = [np.ascontiguousarray(register).view(np.uint16) for register in np.broadcast_arrays(*registers)]
    a, b, c = [(decode(bits, name) if name == "bf16" else bits.view(np.float16)).astype(np.float64) for bits in halves]
    exact = a * b + c
    if name == "fp16":
        return exact.astype(np.float16).view(np.uint32)
    # By way of float32 the result would be rounded twice.
    spacing = np.ldexp(1.0, np.maximum(np.frexp(exact)[1] - 1, -126) - 7)
    return encode((np.rint(exact / spacing) * spacing).astype(np.float32), name).view(np.uint32)


_INSTRUCTIONS: dict[str, Callable[..., Array]] = {
    "mov.b32": lambda a: a,
    "and.b32": np.bitwise_and,
    "shl.b32": np.left_shift,
    "shr.u32": np.right_shift,
    "mad.lo.u32": lambda a, b, c: a * b + c,
    "lop3.b32": _lop3,
    "fma.rn.bf16x2": partial(_fma_pairs, "bf16"),
    "fma.rn.f16x2": partial(_fma_pairs, "fp16"),
}


@cache
def _parse(text: str) -> list[Instruction]:
    instructions = []
    for statement in re.split(r"[;{}]", text):
        if not statement.strip() or statement.split()[0] == ".reg":
            continue
        name, *operands = statement.replace(",", " ").split()
        if name not in _INSTRUCTIONS:
            raise NotImplementedError(f"the interpreter has no PTX instruction {name}, only {', '.join(_INSTRUCTIONS)}")
        destination, *sources = operands
        values = [np.uint32(int(source, 0)) if source[0].isdigit() else source for source in sources]
        instructions.append(Instruction(_INSTRUCTIONS[name], destination, values))
    return instructions


def run_assembly(text: str, constraints: str, inputs: Sequence[Array], pack: int) -> list[Array]:
    """Run assembly on the bits of some tiles, and return the contents of each output register as a flat array."""
    kinds = [constraint.strip() for constraint in constraints.split(",")]
    num_outputs = kinds.count("=r")
    fills_registers = all(pack * tile.itemsize == 4 for tile in inputs)
    if kinds[num_outputs:] != ["r"] * len(inputs) or not fills_registers:
        raise NotImplementedError("the interpreter runs inline assembly only if each operand is one 32-bit register")

    registers = {}
    for number, tile in enumerate(inputs, start=num_outputs):
        registers[f"${number}"] = np.ascontiguousarray(tile).reshape(-1).view(np.uint32)
    for function, destination, sources in _parse(text):
        operands = [registers[source] if isinstance(source, str) else source for source in sources]
        registers[destination] = function(*operands)
    return [registers[f"${number}"] for number in range(num_outputs)]
