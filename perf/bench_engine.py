"""`bench engine`: whole workloads on tritium and on transformers, in one run."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from hashlib import sha256
from pathlib import Path
from statistics import median
from typing import Any

import torch

from tritium.errors import EngineError, InputError
from tritium.kernels.registry import dtype_name
from tritium.perf.blueprint import Blueprint
from tritium.perf.results import Metric
from tritium.perf.roofline import ideal_steps, measure_ceilings
from tritium.perf.workloads import load_workload

_MIB = 1 << 20


def bench_engine(
    blueprint: Blueprint,
    options: dict[str, Any],
    names: Sequence[str],
    repeats: int,
    peer: str | None,
    report: Callable[[str], None],
) -> tuple[dict[str, Any], list[Metric]]:
    """A description of the workloads, and the metrics."""
    workloads = [load_workload(name, blueprint.limits.vocab_size) for name in names]
    requests = {workload.name: blueprint.requests(workload) for workload in workloads}
    timed = {
        each.name: (
            [(*pair, line.arrival_s) for pair, line in zip(requests[each.name], each.lines, strict=True)],
            each.temperature,
        )
        for each in workloads
    }
    task: dict[str, Any] = {"options": options, "device": str(blueprint.device), "dtype": dtype_name(blueprint.dtype)}
    task |= {"repeats": repeats, "workloads": timed}
    ceilings = measure_ceilings(blueprint.device, blueprint.dtype)
    torch.cuda.empty_cache()
    metrics = [
        Metric("ceiling.copy", "GB/s", "higher", [ceilings.bytes_per_second / 1e9]),
        Metric("ceiling.matmul", "TFLOP/s", "higher", [ceilings.flops_per_second / 1e12]),
    ]

    startups = {}
    if blueprint.device.type == "cuda":  # a CPU compiles nothing, so it has no cold start
        report("tritium, with empty kernel caches")
        with tempfile.TemporaryDirectory() as empty:
            caches = {"TRITON_CACHE_DIR": empty, "TORCHINDUCTOR_CACHE_DIR": empty}
            startups["startup_cold"] = _run("tritium", task | {"workloads": {}}, caches)["startup"]
        _run("tritium", task | {"workloads": {}})
    report("tritium")
    ours = _run("tritium", task)
    stats, startups["startup"] = ours["stats"], ours["startup"]
    metrics += [Metric(name, "s", "lower", [seconds]) for name, seconds in startups.items()]
    metrics += [
        Metric(name, "MiB", "lower", [size / _MIB])
        for name, size in (
            ("peak_memory", ours["peak_bytes"]),
            ("weights", stats["weight_bytes"]),
            ("pool", stats["pool_bytes"]),
        )
    ]
    if peer:
        report(f"transformers ({peer})")
        try:
            theirs = _run(peer, task)
        except EngineError as error:
            report(f"nothing for transformers: {error}")  # our own figures are still worth having
            peer = None
    if peer:
        metrics.append(Metric("transformers.startup", "s", "lower", [theirs["startup"]]))
        metrics += [Metric(f"{name}_ratio", "x", "lower", [own / theirs["startup"]]) for name, own in startups.items()]

    described = {}
    weight_size = 2 if "fbgemm" in stats["kernels"]["linear"] else blueprint.dtype.itemsize
    for name, pairs in requests.items():
        tokens, seconds = sum(count for _, count in pairs), ours["seconds"][name]
        least = sum(map(ceilings.seconds, ideal_steps(blueprint.model, pairs, weight_size)))
        busy = [device / wall for device, wall in zip(ours["device_seconds"][name], seconds, strict=True)]
        metrics += [
            Metric(f"{name}.throughput", "tokens/s", "higher", [tokens / each for each in seconds]),
            Metric(f"{name}.roofline_share", "ratio", "higher", [least / each for each in seconds]),
            Metric(f"{name}.busy_share", "ratio", "higher", busy),
        ]
        if peer:
            others = theirs["seconds"][name]
            metrics += [
                Metric(f"{name}.transformers.throughput", "tokens/s", "higher", [tokens / each for each in others]),
                Metric(f"{name}.speedup", "x", "higher", [median(others) / each for each in seconds]),
            ]
        described[name] = {
            "requests": len(pairs),
            "prompt_tokens": sum(len(ids) for ids, _ in pairs),
            "output_tokens": tokens,
            "digest": sha256(json.dumps(timed[name]).encode()).hexdigest(),
        }
    return described, metrics


def _run(contender: str, task: dict[str, Any], environment: dict[str, str] | None = None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "task.json")
        path.write_text(json.dumps(task | {"contender": contender}))
        launched = time.time()
        command = [sys.executable, "-m", "tritium.perf.contenders", str(path)]
        if code := subprocess.run(command, stdout=subprocess.DEVNULL, env=os.environ | (environment or {})).returncode:
            raise EngineError(f"the benchmark's {contender} process exited with status {code}")
        outcome = json.loads(path.read_text())
    if "error" in outcome:
        raise InputError(outcome["error"])
    return outcome | {"startup": outcome["first_token_at"] - launched}
