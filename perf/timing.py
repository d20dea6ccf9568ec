"""Times one call of an op: on inputs that are not in the cache, and on a GPU by events around a graph replay."""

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

_MAX_COPIES, _MAX_BYTES = 64, 2 << 30
_CPU_SAMPLE_SECONDS = 0.004


def cloned(sample: Sample) -> Sample:
    return sample._replace(args=tuple(each.clone() if isinstance(each, Tensor) else each for each in sample.args))


def cache_bytes(device: torch.device) -> int:
    """The size of the last cache before memory."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).L2_cache_size
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(path.read_text().strip().removesuffix("K")) << 10 for path in sizes), default=32 << 20)


class Rotation:
    """Enough copies of a sample that each has left the cache when its turn comes again, as a model's layers have."""

    def __init__(self, op: Op, sample: Sample, device: torch.device) -> None:
        self.sample, self.device = sample, device
        held = sum(each.nbytes for each in sample.args if isinstance(each, Tensor))
        wanted = cdiv(4 * cache_bytes(device), max(op.cost(*sample.args).bytes, 1))
        self.copies = [cloned(sample) for _ in range(max(min(wanted, _MAX_COPIES, _MAX_BYTES // held), 1))]
        given = enumerate(zip(inspect.signature(op.reference).parameters, sample.args, strict=False))
        self.mutated = [i for i, (name, value) in given if name in op.mutates and value is not None]
        # Small inputs cannot fill the cache, so a GPU's is also overwritten; the launch hides behind that.
        self.filler = (
            torch.empty(2 * cache_bytes(device), dtype=torch.uint8, device=device) if device.type == "cuda" else None
        )

    def restore(self) -> None:
        """Undo what an in-place op did, so that every call does the same work."""
        for copy in self.copies:
            for i in self.mutated:
                copy.args[i].copy_(self.sample.args[i])


class Timer:
    def __init__(self, rotation: Rotation, bind: Callable[[Sample], Callable[[], Any]], capture: bool) -> None:
        self.rotation, self.calls = rotation, [bind(copy) for copy in rotation.copies]
        self.turns = cycle(self.calls)
        rotation.restore()
        next(self.turns)()
        on_gpu = rotation.device.type == "cuda"
        self.run_all = capturer(rotation.device)(self._call_all).replay if capture and on_gpu else self._call_all

    def seconds(self) -> float:
        """One sample: the mean time of some consecutive calls."""
        self.rotation.restore()
        if self.rotation.filler is not None:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self.rotation.filler.zero_()
            start.record()
            self.run_all()
            end.record()
            end.synchronize()
            return start.elapsed_time(end) / 1000 / len(self.calls)
        began, count = time.perf_counter(), 0
        while not count or (count < len(self.calls) and time.perf_counter() - began < _CPU_SAMPLE_SECONDS):
            next(self.turns)()
            count += 1
        return (time.perf_counter() - began) / count

    def median(self, samples: int = 5) -> float:
        return median(self.seconds() for _ in range(samples))

    def _call_all(self) -> None:
        for call in self.calls:
            call()


def interleaved(timers: Sequence[Timer], rounds: int) -> list[list[float]]:
    """Each timer's samples. They take turns, in an order that rotates, so that drift falls on all alike."""
    samples: list[list[float]] = [[] for _ in timers]
    for first in range(rounds):
        for place in range(first, first + len(timers)):
            samples[place % len(timers)].append(timers[place % len(timers)].seconds())
    return samples
