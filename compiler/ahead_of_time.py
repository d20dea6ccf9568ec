"""Builds kernels for a GPU that need not be present, and reports what their machine code uses."""

import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from tritium.kernels.runtime.interpreter import LANGUAGE_LOCK
from tritium.kernels.runtime.launch import Launch
from tritium.kernels.runtime.target import Target


@dataclass(frozen=True)
class Build:
    """One compiled kernel, and the resources that it uses."""

    kernel: str
    registers: int
    spilled_bytes: int  # a thread's stack frame
    shared_bytes: int
    cubin: bytes
    compiled: Any = field(default=None, compare=False, repr=False)  # Triton's kernel, with its IR and its metadata

    def instructions(self) -> set[str]:
        """Return the machine code's instruction names, with their suffixes, such as LDG.E.128."""
        listing = _inspect(triton.knobs.nvidia.nvdisasm.path, "-c", self.cubin)
        return set(re.findall(r"\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]+)", listing))


class _AbsentDriver:
    """Stands in for Triton's GPU driver, and answers what Triton asks it while compiling."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.target.capability, 32)

    def get_current_device(self) -> str:
        return self.target.name  # kernels cache their builds by device, so this must not be a real one's number

    def get_current_stream(self, device: str) -> int:
        return 0


def build(launch: Launch, target: Target) -> Build:
    """Compile exactly the variant that a launch would run, with its specialisations for alignment."""
    with LANGUAGE_LOCK, patch.object(triton.runtime.driver, "_active", _AbsentDriver(target)):
        kernel = launch.kernel.warmup(*launch.args, grid=launch.grid, **launch.constants)
    cubin = kernel.asm["cubin"]
    report = _inspect(triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin)
    usage = dict(re.findall(r"(REG|STACK):(\d+)", report))
    return Build(launch.name, int(usage["REG"]), int(usage["STACK"]), kernel.metadata.shared, cubin, kernel)


@lru_cache(maxsize=256)
def _inspect(tool: str, flag: str, cubin: bytes) -> str:
    """Run one of CUDA's binary tools on a cubin, and return what it prints."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run([tool, flag, file.name], capture_output=True, text=True, check=True).stdout
