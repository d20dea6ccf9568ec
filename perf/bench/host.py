"""`bench host` times the scheduler without a model: planning, packing and settling steps, under growing loads."""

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
    """The work for one measurement. Result files store these fields under these names."""

    requests: int
    prompt: int  # tokens of each request
    output: int
    cached_pages: int = 0  # these fill the whole pool beforehand, so that the requests must evict


# A small and a large load, which differ in one thing.
_LOADS = {
    "running": (Load(8, 16, 1024), Load(256, 16, 1024)),
    "waiting": (Load(256, 64, 32), Load(2560, 64, 32)),
    "prompt": (Load(1, 3277, 64), Load(1, 32768, 64)),
    "cached": (Load(256, 64, 32, 10_000), Load(256, 64, 32, 100_000)),
}
_PAGES_PER_CACHED_PROMPT = 100


class _Host:
    """The host's side of an engine, for one measurement. Every sampled token is 0."""

    def __init__(self, load: Load, lowering: Lowering) -> None:
        self.load = load
        self.lowering = lowering
        self.rng = np.random.default_rng(0)
        self.scheduler = Scheduler(_LIMITS, [load.cached_pages or 100_000])

    def seconds(self) -> float:
        """Fill the prefix cache, and then return the time that the load takes."""
        num_cached_prompts = self.load.cached_pages // _PAGES_PER_CACHED_PROMPT
        self._run(Load(num_cached_prompts, _PAGES_PER_CACHED_PROMPT * _LIMITS.page_size, output=1))
        gc.collect()
        return self._run(self.load)

    def peak_mebibytes(self) -> float:
        """Return the peak memory for the same work, beyond the tables that are allocated at start."""
        tracemalloc.start()
        try:
            self.seconds()
            _, peak_bytes = tracemalloc.get_traced_memory()
            return peak_bytes / 2**20
        finally:
            tracemalloc.stop()

    def _run(self, load: Load) -> float:
        """Run random prompts to their end, and return the seconds from the first plan to the last result."""
        prompts = self.rng.integers(_LIMITS.vocab_size, size=(load.requests, load.prompt), dtype=np.int32)
        for prompt_ids in prompts:
            self.scheduler.add(Request(prompt_ids, SamplingParams(max_new_tokens=load.output)))
        packet = self.lowering.packet.numpy()
        start = time.perf_counter()
        while plan := self.scheduler.plan():
            self.lowering.pack(plan, packet)
            self.scheduler.settle(plan, np.zeros(len(plan.rows), np.int32))
        return time.perf_counter() - start


def bench_host(repeats: int, log: Callable[[str], None]) -> Results:
    """Measure the time and memory of each large load, and how much more that is than the small one's."""
    lowering = Lowering(_LIMITS, Kernels(_CPU, torch.float32, "torch"), [])
    metrics = []
    for name, (small, large) in _LOADS.items():
        log(f"timing {name}")
        small_seconds = []
        large_seconds = []
        for _ in range(repeats):
            small_seconds.append(_Host(small, lowering).seconds())
            large_seconds.append(_Host(large, lowering).seconds())
        metrics += _growth_metrics(f"{name}.time", "s", small_seconds, large_seconds)
        if name != "running":  # running requests live in the tables that are allocated at start
            small_memory = _Host(small, lowering).peak_mebibytes()
            large_memory = _Host(large, lowering).peak_mebibytes()
            metrics += _growth_metrics(f"{name}.memory", "MiB", [small_memory], [large_memory])
    descriptions = {name: [load._asdict() for load in loads] for name, loads in _LOADS.items()}
    return Results("host", hardware(device_name(_CPU)) | library_versions(), {}, descriptions, metrics)


def _growth_metrics(name: str, unit: str, small_samples: list[float], large_samples: list[float]) -> list[Metric]:
    growth = [large / small for small, large in zip(small_samples, large_samples, strict=True)]
    return [Metric(name, unit, "lower", large_samples), Metric(f"{name}_growth", "x", "lower", growth)]
