"""The end-to-end gain of a folder of tables."""

import time
from typing import Any

import torch

from tritium.compiler.streams import stream_for
from tritium.engine.core import Core
from tritium.engine.intake import Arguments, Intake
from tritium.engine.options import Options
from tritium.engine.startup import open_checkpoint, start_runner

_GPU_SHARE = 0.42  # of the device's memory, for each of the two engines
_GPU_STEPS_A_TURN = 16  # enough for steps to overlap as they do when serving


def seconds_without_and_with(
    options: dict[str, Any], folder: str, device: torch.device, requests: list[tuple[list[int], int]]
) -> list[float]:
    """The workload's time on two engines with random weights, the second with the folder's tables.

    They take turns step by step. Whole runs on a shared machine differ by more than tuning gains.
    """
    on_gpu, stream, cores = device.type == "cuda", stream_for(device), []
    options = options | {"load_format": "dummy", "skip_tokenizer_init": True}
    options |= {"max_total_tokens": None, "mem_fraction_static": _GPU_SHARE} if on_gpu else {}
    for tuning_dir in (None, folder):
        parsed = Options.parse(options | {"tuning_dir": tuning_dir})
        checkpoint = open_checkpoint(parsed)
        core = Core(parsed, *start_runner(parsed, checkpoint, stream))
        cores.append((core, Intake(parsed, checkpoint, core)))

    for work in ([([1], 2)], requests):  # a warm-up first
        seconds, order = [0.0, 0.0], [0, 1]
        for core, intake in cores:
            for ids, count in work:
                params = {"max_new_tokens": count, "min_new_tokens": 0, "ignore_eos": True, "temperature": 0}
                (job,) = intake.jobs(Arguments(sampling_params=params, input_ids=ids), stream=False)
                job.deliver = lambda update: None
                core.submit([job])
        while not all(core.scheduler.idle for core, _ in cores):
            order.reverse()
            for side in order:
                core, start = cores[side][0], time.perf_counter()
                for _ in range(_GPU_STEPS_A_TURN if on_gpu else 1):
                    core.step()
                core.drain()
                seconds[side] += time.perf_counter() - start
    return seconds
