"""Times one call of an op, on inputs that are not in the cache. On a GPU it uses CUDA events around a graph replay."""

import inspect
import time
from collections.abc import Callable, Sequence
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

from tritium.compiler.graphs import capturer
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.runtime.registry import Op, Sample

# Limits on the copies of one sample.
_MAX_COPIES = 64
_MAX_BYTES = 2 << 30
# On a CPU, a measurement starts no further call after this long.
_CPU_MEASUREMENT_SECONDS = 0.004


def cloned(sample: Sample) -> Sample:
    """Return the sample with a copy of each of its tensors."""
    return sample._replace(args=tuple(arg.clone() if isinstance(arg, Tensor) else arg for arg in sample.args))


def cache_bytes(device: torch.device) -> int:
    """Return the size of the device's last-level cache."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).L2_cache_size
    size_files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    sizes = [int(path.read_text().strip().removesuffix("K")) << 10 for path in size_files]
    return max(sizes, default=32 << 20)


class Rotation:
    """Enough copies of a sample that each has left the cache before it is used again, as a model's layers have."""

    def __init__(self, op: Op, sample: Sample, device: torch.device) -> None:
        self.sample = sample
        self.device = device
        sample_bytes = sum(arg.nbytes for arg in sample.args if isinstance(arg, Tensor))
        bytes_per_call = max(op.cost(*sample.args).bytes, 1)
        copies_to_evict = cdiv(4 * cache_bytes(device), bytes_per_call)
        num_copies = max(min(copies_to_evict, _MAX_COPIES, _MAX_BYTES // sample_bytes), 1)
        self.copies = [cloned(sample) for _ in range(num_copies)]

        self.mutated_arg_indices = []
        arg_names = inspect.signature(op.reference).parameters
        for index, (name, arg) in enumerate(zip(arg_names, sample.args, strict=False)):
            if name in op.mutates and arg is not None:
                self.mutated_arg_indices.append(index)

        # Small inputs cannot fill the cache, so a GPU's is also overwritten. The launch's latency hides behind that.
        self.cache_filler: Tensor | None = None
        if device.type == "cuda":
            self.cache_filler = torch.empty(2 * cache_bytes(device), dtype=torch.uint8, device=device)

    def restore(self) -> None:
        """Undo what an in-place op did, so that every call does the same work."""
        for copy in self.copies:
            for index in self.mutated_arg_indices:
                copy.args[index].copy_(self.sample.args[index])


class Timer:
    """Times one implementation on a rotation's copies.

    `bind` makes a call of the implementation from a sample. With `capture`, a GPU replays the calls as a CUDA graph.
    """

    def __init__(self, rotation: Rotation, bind: Callable[[Sample], Callable[[], Any]], capture: bool) -> None:
        self.rotation = rotation
        self.calls = [bind(copy) for copy in rotation.copies]
        self.call_cycle = cycle(self.calls)
        rotation.restore()
        next(self.call_cycle)()  # a warm-up, which compiles
        self.run_all: Callable[[], object] = self._call_all
        if capture and rotation.device.type == "cuda":
            self.run_all = capturer(rotation.device)(self._call_all).replay

    def seconds(self) -> float:
        """Take one measurement: the mean time of some consecutive calls."""
        self.rotation.restore()
        if self.rotation.cache_filler is not None:
            return self._gpu_seconds(self.rotation.cache_filler)
        return self._cpu_seconds()

    def median(self, num_measurements: int = 5) -> float:
        """Return the median of several measurements."""
        return median(self.seconds() for _ in range(num_measurements))

    def _gpu_seconds(self, cache_filler: Tensor) -> float:
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        cache_filler.zero_()
        start.record()
        self.run_all()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / len(self.calls)

    def _cpu_seconds(self) -> float:
        num_calls = 0
        start = time.perf_counter()
        while True:
            next(self.call_cycle)()
            num_calls += 1
            elapsed = time.perf_counter() - start
            if num_calls == len(self.calls) or elapsed >= _CPU_MEASUREMENT_SECONDS:
                return elapsed / num_calls

    def _call_all(self) -> None:
        for call in self.calls:
            call()


def interleaved(timers: Sequence[Timer], rounds: int) -> list[list[float]]:
    """Return each timer's seconds in each round: [timers, rounds].

    Each round starts with the next timer, so that a drift of the machine falls on all alike.
    """
    seconds: list[list[float]] = [[] for _ in timers]
    for round_index in range(rounds):
        for offset in range(len(timers)):
            index = (round_index + offset) % len(timers)
            seconds[index].append(timers[index].seconds())
    return seconds
