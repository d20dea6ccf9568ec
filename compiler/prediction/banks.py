"""Finds conflicts between the banks of shared memory, by working out the addresses of the first warp's threads.

Those addresses come from the thread's number through a few kinds of integer instruction. What is the same for all
threads is taken to be zero. An address that comes from anything else is taken to have no conflict.
"""

import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Lanes = NDArray[Any]  # a value for each thread of a warp
_WARP_SIZE = 32
_BANKS = 32  # of four bytes each
_WORD_MASK = 0xFFFFFFFF
_ZEROS = np.zeros(_WARP_SIZE, np.int64)
_SHARED_ACCESSES = ("LDS", "STS", "LDSM", "STSM")
_ADDRESS = re.compile(r"\[(R\d+|RZ)?(?:\.X(\d+))?\+?(?:UR\w+)?\+?(-?0x[0-9a-f]+)?\]")
_COMPARISONS = {name: getattr(operator, name.lower()) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")}


def _logic(first: Lanes, second: Lanes, third: Lanes, table: Lanes) -> Lanes:
    """Return LOP3's result: bit i of the table is the output for the three input bits that spell i."""
    result = _ZEROS
    for index in range(8):
        if table[0] >> index & 1:
            first_bits = first if index & 4 else ~first
            second_bits = second if index & 2 else ~second
            third_bits = third if index & 1 else ~third
            result = result | first_bits & second_bits & third_bits
    return result


def _select(if_true: Lanes, if_false: Lanes, condition: Lanes) -> Lanes:
    return np.where(condition, if_true, if_false)


def _signed(value: Lanes, bits: Lanes | int = 32) -> Lanes:
    sign = np.left_shift(1, bits - 1)
    return ((value & 2 * sign - 1) ^ sign) - sign


_ARITHMETIC: dict[str, Callable[..., Lanes]] = {
    **dict.fromkeys(("MOV", "S2R"), lambda value: value),
    "VIADD": lambda left, right: left + right,
    "IADD3": lambda first, second, third: first + second + third,
    **dict.fromkeys(
        ("IMAD", "IMAD.U32", "IMAD.MOV", "IMAD.MOV.U32", "IMAD.SHL.U32", "IMAD.IADD"),
        lambda left, right, addend: left * right + addend,
    ),
    "LEA": lambda value, addend, shift: (value << shift) + addend,
    "LEA.HI": lambda low, addend, high, shift: (low >> 32 - shift) + (high << shift) + addend,
    "SHF.L.U32": lambda low, shift, high: low << shift,
    "SHF.R.U32.HI": lambda low, shift, high: high >> shift,
    "SHF.R.S32.HI": lambda low, shift, high: _signed(high) >> shift,
    "SGXT": _signed,
    "SGXT.U32": lambda value, bits: value & (1 << bits) - 1,
    "SEL": _select,
    "LOP3.LUT": lambda first, second, third, table, _: _logic(first, second, third, table),
}


class FirstWarp:
    """The registers of a kernel's first warp, as far as they are known. Give it the instructions in order."""

    def __init__(self) -> None:
        # Registers, predicates, and the places in the stack frame to which registers were spilled.
        self.known: dict[str, Lanes] = {"RZ": _ZEROS, "PT": _ZEROS + 1}
        self.known.update(dict.fromkeys(("SR_TID.X", "SR_LANEID"), np.arange(_WARP_SIZE)))

    def execute(self, name: str, operand_text: str, is_predicated: bool, thread_bytes: int) -> float:
        """Execute an instruction, and return by what factor conflicts lengthen it. A thread moves `thread_bytes`."""
        opcode = name.partition(".")[0]
        operands = [operand.strip() for operand in operand_text.replace(".reuse", "").split(",")]
        factor = 1.0
        if opcode in _SHARED_ACCESSES and not is_predicated:
            factor = self._conflict_factor(opcode, operand_text, thread_bytes)

        if opcode in ("STL", "LDL"):
            self._set(operands[0], self.known.get(operands[1]))
        elif opcode == "R2P":
            bits = self._read(operands[1]) if "." not in operands[1] else None
            chosen = int(operands[2], 16) if len(operands) > 2 else 0xFF
            for index in range(7):
                if chosen >> index & 1:
                    self._set(f"P{index}", None if bits is None else bits >> index & 1)
        elif is_predicated:
            self._set(operands[0], None)
        elif opcode == "ISETP":
            self._set(operands[0], self._compare(name, operands))
        elif opcode == "LOP3" and operands[0].startswith("P"):
            result = self._compute(name, operands[2:])
            self._set(operands[0], None if result is None else result != 0)
            self._set(operands[1], result)
        else:
            self._set(operands[0], self._compute(name, operands[1:]))
        return factor

    def _set(self, place: str, value: Lanes | None) -> None:
        if place in ("RZ", "PT"):
            return
        if value is None:
            self.known.pop(place, None)
        else:
            self.known[place] = value.astype(np.int64) & _WORD_MASK

    def _read(self, operand: str) -> Lanes | None:
        if re.fullmatch(r"-?0x[0-9a-f]+", operand):
            return _ZEROS + (int(operand, 16) & _WORD_MASK)
        name = operand.lstrip("-~!")
        value = _ZEROS if name.startswith(("UR", "c[", "SR_Cga")) else self.known.get(name)
        if value is None or name == operand:
            return value
        return {"-": -value, "~": ~value, "!": 1 - value}[operand[0]] & _WORD_MASK

    def _compute(self, name: str, sources: list[str]) -> Lanes | None:
        if name not in _ARITHMETIC or sources[0].startswith("P"):  # an addition with a carry is half of 64 bits
            return None
        values = [self._read(source) for source in sources]
        function = _ARITHMETIC[name]
        if len(values) != function.__code__.co_argcount or any(value is None for value in values):
            return None
        return function(*values)

    def _compare(self, name: str, operands: list[str]) -> Lanes | None:
        left, right, condition = map(self._read, operands[2:5])
        if left is None or right is None or condition is None or not name.endswith(".AND"):
            return None
        compare = _COMPARISONS.get(name.split(".")[1])
        return compare(left, right) & condition if compare else None

    def _conflict_factor(self, opcode: str, operand_text: str, thread_bytes: int) -> float:
        match = _ADDRESS.search(operand_text)
        base = self.known.get(match[1] or "RZ") if match else None
        if match is None or base is None:
            return 1
        words = (base * int(match[2] or 1) + int(match[3] or "0", 16)) // 4
        if opcode.endswith("M"):  # eight threads give the addresses of each matrix's 16-byte rows
            groups = words[: 2 * thread_bytes].reshape(-1, 8)
        else:  # wide accesses are served half or a quarter of a warp at a time
            groups = words.reshape(max(thread_bytes // 4, 1), -1)
        return float(np.mean([np.bincount(np.unique(group) % _BANKS).max() for group in groups]))
