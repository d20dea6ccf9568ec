"""Chooses the dtype that an engine computes in."""

from typing import Any, NamedTuple

import torch

from tritium.engine.config.options import Options
from tritium.kernels.native import instruction_sets, library
from tritium.models.choice import ModelChoice


class DtypeChoice(NamedTuple):
    """A dtype, and for the log why `auto` chose it."""

    dtype: torch.dtype
    reason: str = ""  # empty if the user named the dtype


def choose_dtype(options: Options, choice: ModelChoice, device: torch.device) -> DtypeChoice:
    """Return the dtype to compute in. `auto` is the checkpoint's on a GPU, and on a CPU if it is a fast bfloat16."""
    if options.dtype != "auto":
        return DtypeChoice(getattr(torch, options.dtype))
    if device.type != "cpu":
        return DtypeChoice(stored_dtype(choice.config), "the checkpoint's")
    if reason := _why_not_bfloat16(options, choice):
        return DtypeChoice(torch.float32, reason)
    return DtypeChoice(torch.bfloat16, "the checkpoint's, for which this CPU has instructions")


def stored_dtype(config: Any) -> torch.dtype:
    """Return the dtype of a checkpoint's weights, according to its config."""
    return config.dtype or torch.bfloat16


def cpu_has_bfloat16() -> bool:
    """Return whether this processor has AVX-512 BF16. Those with AMX have it too."""
    return instruction_sets.AVX512_BF16 in instruction_sets.available_sets()


def _why_not_bfloat16(options: Options, choice: ModelChoice) -> str | None:
    """Return the reason that a CPU should compute in float32, or None if it should take the checkpoint's bfloat16."""
    if choice.config.dtype != torch.bfloat16:
        return "the checkpoint is not bfloat16"
    if not cpu_has_bfloat16():
        return "this CPU lacks AVX-512 BF16"
    if choice.task != "generate":  # users store these, and compare them by small differences
        return "embeddings and scores keep their precision"
    if choice.origin == "transformers":
        return "transformers' code runs the model"
    if options.kernel_backend != "auto" or options.attention_backend != "auto":
        return "the named backend replaces the C++ kernels"
    built = library.library(torch.bfloat16)
    if isinstance(built, str):
        return "the C++ kernels cannot be built"
    if not (built.instructions.has_bf16 or instruction_sets.has_amx()):
        return "the compiler or the system does not support this CPU's bfloat16 instructions"
    return None
