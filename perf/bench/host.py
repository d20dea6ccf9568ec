"""`bench host`: what planning, packing and settling cost without a model, and how that grows with the load."""

import gc
import time
import tracemalloc
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from tritium.batch.limits import Limits
from tritium.batch.lowering import Lowering
from tritium.batch.params import SamplingParams
from tritium.batch.request import Request
from tritium.batch.scheduler import Scheduler
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.tuning import device_name
from tritium.perf.results import Metric, Results, hardware, library_versions

_LIMITS = Limits(rows=256, max_len=32768 + 64, chunk_size=8192, page_size=16, vocab_size=1024)
_CPU = torch.device("cpu")


class Load(NamedTuple):
    requests: int
    prompt: int
    output: int
    cached_pages: int = 0  # which fill the pool, so that the requests must evict


# Each pair differs in one thing.
_LOADS = {
    "running": (Load(8, 16, 1024), Load(256, 16, 1024)),
    "waiting": (Load(256, 64, 32), Load(2560, 64, 32)),
    "prompt": (Load(1, 3277, 64), Load(1, 32768, 64)),
    "cached": (Load(256, 64, 32, 10_000), Load(256, 64, 32, 100_000)),
}


class _Host:
    def __init__(self, load: Load, lowering: Lowering) -> None:
        self.load, self.lowering, self.random = load, lowering, np.random.default_rng(0)
        self.scheduler = Scheduler(_LIMITS, [load.cached_pages or 100_000])

    def fill(self) -> None:
        self.run(Load(self.load.cached_pages // 100, 100 * _LIMITS.page_size, 1))

    def run(self, load: Load) -> float:
        """Seconds, from the first plan to the last result."""
        for ids in self.random.integers(_LIMITS.vocab_size, size=(load.requests, load.prompt), dtype=np.int32):
            self.scheduler.add(Request(ids, SamplingParams(max_new_tokens=load.output)))
        packet, start = self.lowering.packet.numpy(), time.perf_counter()
        while plan := self.scheduler.plan():
            self.lowering.pack(plan, packet)
            self.scheduler.settle(plan, np.zeros(len(plan.rows), np.int32))
        return time.perf_counter() - start


def _seconds(host: _Host) -> float:
    host.fill()
    gc.collect()
    return host.run(host.load)


def _mebibytes(host: _Host) -> float:
    """The peak beyond the tables, which are fixed at start."""
    tracemalloc.start()
    try:
        _seconds(host)
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def bench_host(repeats: int, log: Callable[[str], None]) -> Results:
    lowering, metrics = Lowering(_LIMITS, Kernels(_CPU, torch.float32, "torch"), []), []
    for name, loads in _LOADS.items():
        log(f"timing {name}")
        measures = [("time", "s", _seconds, repeats)]
        if name != "running":  # running requests live in the fixed tables
            measures.append(("memory", "MiB", _mebibytes, 1))
        for what, unit, measure, count in measures:
            pairs = [[measure(_Host(load, lowering)) for load in loads] for _ in range(count)]
            metrics.append(Metric(f"{name}.{what}", unit, "lower", [large for _, large in pairs]))
            metrics.append(Metric(f"{name}.{what}_growth", "x", "lower", [large / small for small, large in pairs]))
    described = {name: [load._asdict() for load in loads] for name, loads in _LOADS.items()}
    return Results("host", hardware(device_name(_CPU)) | library_versions(), {}, described, metrics)
