"""Traces of the engine's steps, in the Chrome format that Perfetto opens."""

from pathlib import Path
from typing import Any

from torch.profiler import profile, record_function

from tritium.engine.config.layout import Layout
from tritium.engine.config.validation import parse_options
from tritium.errors import InputError
from tritium.perf.driver import Driver, fixed_length

# A step of a real model has thousands of events.
PROFILED_STEPS = 64


def write_traces(options: dict[str, Any], workloads: dict[str, Any], folder: Path) -> list[str]:
    """The first steps of each workload, with all its requests there from the start."""
    if Layout.of(parse_options(options)).size > 1:
        raise InputError("--profile traces one process, so it does not work with tp_size, pp_size or dp_size")
    driver, paths = Driver(options), []

    def submit(prompt: Any, count: int, temperature: float = 0) -> Any:
        ids = driver.input_processor.prompt_tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        return driver.submit(ids, fixed_length(count, temperature) if driver.core.runner.model.generates else None)

    submit([1] * 8, 4)
    for name, (requests, temperature) in workloads.items():
        driver.finish()
        driver.core.flush()
        jobs = [submit(ids, count, temperature) for ids, count, _ in requests]
        with profile() as profiler:
            for step in range(PROFILED_STEPS):
                if not driver.scheduler.idle:
                    with record_function(f"step {step + 1}"):
                        driver.step()
            driver.core.drain()
        paths.append(str(folder / f"{name}.trace.json"))
        profiler.export_chrome_trace(paths[-1])
        driver.core.abort(jobs, "the trace is complete")
    return paths
