"""Measures the end-to-end gain of a folder of tuning tables."""

import time
from typing import Any

import torch

from tritium.compiler.streams import stream_for
from tritium.perf.bench.workloads import Requests
from tritium.perf.driver import Driver, fixed_length

_GPU_MEMORY_FRACTION = 0.42  # for each of the two engines
_GPU_STEPS_PER_SLICE = 16  # enough for steps to overlap as they do when serving


def seconds_without_and_with(
    options: dict[str, Any], folder: str, device: torch.device, requests: Requests
) -> list[float]:
    """Return the workload's time on two engines with random weights: without the folder's tables, and with them."""
    on_gpu = device.type == "cuda"
    stream = stream_for(device)
    options = options | {"load_format": "dummy", "skip_tokenizer_init": True}
    if on_gpu:
        options |= {"max_total_tokens": None, "mem_fraction_static": _GPU_MEMORY_FRACTION}
    drivers = [Driver(options | {"tuning_dir": tuning_dir}, stream) for tuning_dir in (None, folder)]

    steps_per_slice = _GPU_STEPS_PER_SLICE if on_gpu else 1
    _time_interleaved(drivers, [([1], 2)], steps_per_slice)  # a warm-up
    seconds = _time_interleaved(drivers, requests, steps_per_slice)
    for driver in drivers:
        driver.core.close()
    return seconds


def _time_interleaved(drivers: list[Driver], requests: Requests, steps_per_slice: int) -> list[float]:
    """Run the requests on both engines, and return the seconds that each took.

    The engines alternate every few steps, because whole runs on a shared machine differ by more than tuning gains.
    """
    for driver in drivers:
        for prompt_ids, output_len in requests:
            driver.submit(prompt_ids, fixed_length(output_len))
    seconds = [0.0, 0.0]
    order = [0, 1]
    while not all(driver.core.idle for driver in drivers):
        order.reverse()
        for index in order:
            driver = drivers[index]
            start = time.perf_counter()
            for _ in range(steps_per_slice):
                driver.step()
            driver.core.drain()
            seconds[index] += time.perf_counter() - start
    return seconds
