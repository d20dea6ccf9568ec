"""Launches every default Triton kernel on its op's small samples, for compute-sanitizer to watch.

`tritium check` does not suit that tool: it captures graphs, which need torch's caching allocator, and the large blocks
of that allocator hide an access just beyond a tensor.
"""

import argparse
import sys
from contextlib import suppress
from fnmatch import fnmatch

import torch

from tritium.compiler.parallel_builds import only_compiling
from tritium.engine.config.resolve import choose_device
from tritium.kernels.catalog import ops
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Inputs
from tritium.perf.check.ops import bound_call, takes


def launch_samples(binding: Binding, device: torch.device) -> int:
    """Run the binding on each small sample that it takes, and return how many those are."""
    count = 0
    for sample in binding.op.samples(Inputs(device, torch.bfloat16, full_size=False)):
        if takes(binding, sample):
            bound_call(binding, sample)()
            count += 1
    return count


def launch_defaults(device: torch.device, pattern: str) -> bool:
    """Print a verdict for each op that matches the glob, and return whether none failed."""
    kernels = Kernels(device, torch.bfloat16, backend="triton")
    bindings = [kernels.bind(op) for name, op in ops.items() if fnmatch(name, pattern)]
    bindings = [binding for binding in bindings if binding.default.source.kernels]
    if device.type == "cuda":
        with only_compiling():
            for binding in bindings:
                with suppress(Exception):  # a failure is reported below
                    launch_samples(binding, device)
    all_passed = bool(bindings)
    for binding in bindings:
        try:
            count = launch_samples(binding, device)
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            print(f"ok   {binding.op.name} launched on {count} samples")
        except Exception as error:
            print(f"FAIL {binding.op.name} {' '.join(str(error).split())}")
            all_passed = False
    return all_passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", required=True)
    parser.add_argument("--op", default="*")
    arguments = parser.parse_args()
    sys.exit(0 if launch_defaults(choose_device(arguments.device), arguments.op) else 1)
