"""Finds the kernels that a model spends most time in at batch 1 and 64, and launches them for ncu to profile.

`rank` times both workloads under torch's profiler, and writes the five costliest kernels' names to a file. `launch`
runs one prefill and one decode step of each on a single layer, since ncu saves and restores all device memory for each
of its passes over a kernel.
"""

import argparse
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from tritium.perf.bench.workloads import load_workload, with_model
from tritium.perf.driver import Driver, fixed_length

NUM_KERNELS = 5
_WORKLOADS = ("single", "batch64")
# Without graphs the engine starts sooner, and launches the same kernels at these two batch sizes.
_OPTIONS = {"disable_cuda_graph": True, "max_running_requests": 64, "max_total_tokens": 32768}


def function_name(kernel: str) -> str:
    """Return a kernel's name as ncu matches it: without return type, namespaces, template arguments or parameters."""
    qualified = re.split(r"[<(]", kernel.replace("(anonymous namespace)", ""), maxsplit=1)[0]
    return re.split(r"::|\s", qualified.strip())[-1]


def time_shares(events: Iterable[dict[str, Any]], category: str) -> dict[str, float]:
    """Return each function's share of the time of a trace's events of one category, the largest first."""
    microseconds: dict[str, float] = defaultdict(float)
    for event in events:
        if event.get("cat") == category:
            microseconds[function_name(event["name"])] += event["dur"]
    total = sum(microseconds.values())
    ranked = sorted(microseconds, key=microseconds.__getitem__, reverse=True)
    return {name: microseconds[name] / total for name in ranked}


def run_workloads(driver: Driver, max_new_tokens: int | None = None) -> None:
    for name in _WORKLOADS:
        driver.core.flush()
        for line in load_workload(name, driver.core.runner.limits.vocab_size).lines:
            assert line.max_new_tokens
            driver.submit(line.source["input_ids"], fixed_length(max_new_tokens or line.max_new_tokens))
        driver.finish()


def rank(options: dict[str, Any], output: Path) -> None:
    """Profile the workloads, print each kernel's share of the time, and write the costliest to `output`."""
    on_gpu = options["device"] != "cpu"
    driver = Driver(options)
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        run_workloads(driver)
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(trace))
        events = json.loads(trace.read_text())["traceEvents"]
    shares = time_shares(events, "kernel" if on_gpu else "cpu_op")
    if not shares:
        raise SystemExit("error: torch's profiler saw no kernel")
    costliest = list(shares)[:NUM_KERNELS]
    for name, share in shares.items():
        label = "costly kernel" if name in costliest else "other kernel"
        print(f"{label} {name}: {share:.1%} of kernel time")
    output.write_text("\n".join(costliest) + "\n")


def launch(options: dict[str, Any]) -> None:
    driver = Driver(options | {"json_model_override_args": json.dumps({"num_hidden_layers": 1})})
    with nullcontext() if options["device"] == "cpu" else torch.cuda.profiler.profile():
        run_workloads(driver, max_new_tokens=2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["rank", "launch"])
    parser.add_argument("--model", required=True)
    parser.add_argument("--device", required=True)
    parser.add_argument("--output", type=Path, default=Path("costliest.txt"), help="The file that `rank` writes.")
    arguments = parser.parse_args()
    engine_options = with_model(_OPTIONS | {"model_path": arguments.model, "device": arguments.device})
    if arguments.action == "rank":
        rank(engine_options, arguments.output)
    else:
        launch(engine_options)
