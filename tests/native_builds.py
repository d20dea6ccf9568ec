"""Lets a test run the CPU's C++ kernels with other instructions than the best that this processor has."""

from functools import cache

from tritium.kernels.native import library
from tritium.kernels.native.instruction_sets import AVX2, AVX512_BF16, available_sets


def real_or_emulated(instructions):
    """Return the set itself if this processor has it, and otherwise its emulation."""
    return instructions if instructions in available_sets() else instructions.emulated()


# The least set and the greatest. Each set that a test adds costs a build for each dtype.
TESTED_SETS = [AVX2, real_or_emulated(AVX512_BF16)]

_build_once = cache(library.build)


def force_instructions(monkeypatch, instructions):
    """Make the native kernels of every dtype use this set, on all threads however small their work is."""
    monkeypatch.setattr(library, "library", lambda dtype: _build_once(dtype, instructions))
    monkeypatch.setattr(library, "_SMALL_WORK", 0)
