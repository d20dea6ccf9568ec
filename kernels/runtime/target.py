"""The facts about the hardware that a kernel's configuration may depend on."""

from dataclasses import dataclass
from typing import Any

import torch

from tritium.errors import InputError, unknown_name
from tritium.kernels.runtime.language import HAS_TRITON

# The most that a thread may spill: 128 registers, half as many as it can have. Up to here a spill is only a cost.
MAX_SPILLED_BYTES = 512


@dataclass(frozen=True)
class Target:
    """A GPU architecture that kernels are configured and compiled for, or the interpreter."""

    name: str
    capability: int  # 90 for sm_90; 0 for a CPU
    multiprocessors: int
    shared_bytes: int  # the shared memory that one program may use

    @staticmethod
    def of(device: torch.device) -> "Target":
        """Return the target of a device that is present."""
        if device.type != "cuda":
            return INTERPRETER
        gpu: Any = torch.cuda.get_device_properties(device)
        capability = gpu.major * 10 + gpu.minor
        return Target(f"sm_{capability}", capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


# Few multiprocessors: the interpreter runs programs one by one, but small batches should still split their keys.
INTERPRETER = Target("cpu", 0, 2, 227 * 1024)

TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", 80, 108, 163 * 1024),
        Target("sm_86", 86, 84, 99 * 1024),
        Target("sm_89", 89, 128, 99 * 1024),
        Target("sm_90", 90, 132, 227 * 1024),
        Target("sm_100", 100, 148, 227 * 1024),
    )
}


def find_target(name: str) -> Target:
    """Return the target with a name such as "sm_90", to build for a GPU that need not be present."""
    if name not in TARGETS:
        raise unknown_name("target", name, TARGETS, suggest=False)
    if not HAS_TRITON:
        raise InputError(f"building for {name} needs Triton, which is not installed (it needs Linux)")
    return TARGETS[name]
