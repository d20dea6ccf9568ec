"""The workload `restore`: the first token after a long prefix that is computed, in host memory, or only in storage."""

import random
import tempfile
import time
import uuid
from collections.abc import Callable
from typing import Any

import torch

from tritium.compiler.streams import stream_for
from tritium.engine.api import Engine
from tritium.engine.config.resolve import choose_device
from tritium.errors import InputError
from tritium.perf.driver import fixed_length
from tritium.perf.model_spec import ModelSpec
from tritium.perf.results import Metric

_PREFIX_TOKENS, _QUESTION_TOKENS = {"cpu": 4096, "cuda": 32768}, 8
_COPY_BYTES = 256 << 20
_TIERS = "host", "storage"

Report = dict[str, Any]


def measure_restore(
    model_spec: ModelSpec, options: Report, repeats: int, run_fresh: Callable[[str, Report], Report]
) -> tuple[list[Metric], Report]:
    """The metrics, and what describes the work. A repeat is two processes: one writes the prefix, one reads it."""
    length, rng = _PREFIX_TOKENS[model_spec.device.type], random.Random(0)
    if length + _QUESTION_TOKENS >= model_spec.limits.max_len:
        raise InputError(f"the workload restore needs a context of more than {length + _QUESTION_TOKENS} tokens")
    ids = [rng.randrange(10, min(model_spec.limits.vocab_size, 10000)) for _ in range(length + _QUESTION_TOKENS)]
    runs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            tiers = {"hicache_storage_url": folder} | options | {"enable_hierarchical_cache": True}
            task = {"options": tiers, "ids": ids, "salt": uuid.uuid4().hex}
            runs.append(run_fresh("restore", task | {"writes": True}) | run_fresh("restore", task | {"writes": False}))

    def metric(name: str, unit: str, better: Any, figure: Callable[[Report], float], exact: bool = False) -> Metric:
        return Metric(f"restore.{name}", unit, better, list(map(figure, runs)), exact)

    def failures(run: Report) -> int:
        hit = len(ids) - model_spec.limits.page_size
        return sum(run[tier]["cached_tokens"] < hit or run[tier]["ids"] != run["computed"]["ids"] for tier in _TIERS)

    metrics = [
        Metric(f"restore.{way}_ttft", "ms", "lower", [1000 * run[way]["seconds"] for run in runs])
        for way in ("computed", *_TIERS)
    ]
    metrics += [
        metric("storage_speedup", "x", "higher", lambda run: run["computed"]["seconds"] / run["storage"]["seconds"]),
        metric("host_share", "ratio", "higher", lambda run: run["bytes"] / run["host"]["seconds"] / run["copy_rate"]),
        metric("failures", "requests", "lower", failures, exact=True),
    ]
    return metrics, {"model": model_spec.description, "prefix_tokens": length}


def run_once(task: Report) -> Report:
    with Engine(**task["options"]) as engine:

        def first_token(ids: list[int]) -> Report:
            start = time.perf_counter()
            result = engine.generate(None, fixed_length(1), input_ids=ids, cache_salt=task["salt"])
            seconds = time.perf_counter() - start
            return {
                "seconds": seconds,
                "ids": result["output_ids"],
                "cached_tokens": result["meta_info"]["cached_tokens"],
            }

        first_token([1] * _QUESTION_TOKENS)
        if not task["writes"]:
            return {"storage": first_token(task["ids"])}
        computed = first_token(task["ids"])
        engine.offload_cache()
        host = first_token(task["ids"])
        rate = _copy_rate(choose_device(engine.options.device))
        moved = engine.stats()["cache_tiers"]["host"]["bytes_read"]
        return {"computed": computed, "host": host, "copy_rate": rate, "bytes": moved}


def _copy_rate(device: torch.device) -> float:
    """Bytes a second from pinned memory to the device: the best of a few large copies."""
    stream, seconds = stream_for(device), []
    source = stream.staging(_COPY_BYTES // 4)
    target = torch.zeros_like(source, device=device)
    for _ in range(5):
        start = stream.record()
        stream.copy(target, source)
        (end := stream.record()).synchronize()
        seconds.append(start.elapsed_time(end) / 1000)
    return _COPY_BYTES / min(seconds)
