"""The end-to-end gain of a folder of tables."""

import time
from typing import Any

import torch

from tritium.compiler.streams import stream_for
from tritium.perf.driver import Driver, fixed_length

_GPU_SHARE = 0.42  # of the device's memory, for each of the two engines
_GPU_STEPS_A_TURN = 16  # enough for steps to overlap as they do when serving


def seconds_without_and_with(
    options: dict[str, Any], folder: str, device: torch.device, requests: list[tuple[list[int], int]]
) -> list[float]:
    """The workload's time on two engines with random weights, the second with the folder's tables.

    They take turns step by step. Whole runs on a shared machine differ by more than tuning gains.
    """
    on_gpu, stream = device.type == "cuda", stream_for(device)
    options = options | {"load_format": "dummy", "skip_tokenizer_init": True}
    options |= {"max_total_tokens": None, "mem_fraction_static": _GPU_SHARE} if on_gpu else {}
    drivers = [Driver(options | {"tuning_dir": tuning_dir}, stream) for tuning_dir in (None, folder)]

    for work in ([([1], 2)], requests):  # a warm-up first
        seconds, order = [0.0, 0.0], [0, 1]
        for driver in drivers:
            for ids, count in work:
                driver.submit(ids, fixed_length(count))
        while not all(driver.core.idle for driver in drivers):
            order.reverse()
            for side in order:
                driver, start = drivers[side], time.perf_counter()
                for _ in range(_GPU_STEPS_A_TURN if on_gpu else 1):
                    driver.step()
                driver.core.drain()
                seconds[side] += time.perf_counter() - start
    for driver in drivers:
        driver.core.close()
    return seconds
