"""Writes traces of the engine's steps, in the Chrome format that Perfetto opens."""

from pathlib import Path
from typing import Any

from torch.profiler import profile, record_function

from tritium.engine.config.layout import Layout
from tritium.engine.config.validation import parse_options
from tritium.engine.core.job import Job
from tritium.errors import InputError
from tritium.perf.bench.fresh_process import TimedRequest, TimedWorkload
from tritium.perf.driver import Driver, fixed_length

# A step of a real model has thousands of events, so a trace holds only the first steps.
PROFILED_STEPS = 64


def write_traces(options: dict[str, Any], workloads: dict[str, Any], folder: Path) -> list[str]:
    """Trace the first steps of each workload, with all its requests there from the start. Return the files' paths."""
    if Layout.of(parse_options(options)).size > 1:
        raise InputError("--profile traces one process, so it does not work with tp_size, pp_size or dp_size")
    driver = Driver(options)
    _submit(driver, TimedRequest([1] * 8, 4), temperature=0)  # a warm-up
    paths = []
    for name, stored in workloads.items():
        workload = TimedWorkload.from_json(stored)
        driver.finish()
        driver.core.flush()
        jobs = [_submit(driver, request, workload.temperature) for request in workload.requests]
        with profile() as profiler:
            for step in range(1, PROFILED_STEPS + 1):
                if not driver.scheduler.idle:
                    with record_function(f"step {step}"):
                        driver.step()
            driver.core.drain()
        path = str(folder / f"{name}.trace.json")
        profiler.export_chrome_trace(path)
        paths.append(path)
        driver.core.abort(jobs, "the trace is complete")
    return paths


def _submit(driver: Driver, request: TimedRequest, temperature: float) -> Job:
    prompt = request.prompt
    prompt_ids = driver.input_processor.prompt_tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    params = fixed_length(request.output_len, temperature) if driver.core.runner.model.generates else None
    return driver.submit(prompt_ids, params)
