"""Triton's interpreter, made to compute as a GPU does, with every address checked and every byte counted."""

from tritium.kernels.runtime.interpreter.memory import Traffic
from tritium.kernels.runtime.interpreter.run import LANGUAGE_LOCK, interpret

__all__ = ["LANGUAGE_LOCK", "Traffic", "interpret"]
