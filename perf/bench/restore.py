"""The workload `restore`: the time to the first token after a long prefix that is computed, or loaded from a tier."""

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
from tritium.perf.bench.fresh_process import Report, Task
from tritium.perf.driver import fixed_length
from tritium.perf.model_spec import ModelSpec
from tritium.perf.results import Metric

_PREFIX_TOKENS = {"cpu": 4096, "cuda": 32768}
_QUESTION_TOKENS = 8
_COPY_BYTES = 256 << 20
_TIERS = ("host", "storage")


def measure_restore(
    model_spec: ModelSpec, options: dict[str, Any], repeats: int, run_fresh: Callable[[str, Task], Report]
) -> tuple[list[Metric], dict[str, Any]]:
    """Return the metrics and the workload's description.

    A repeat is two processes. The first computes the prefix and loads it from host memory. The second finds it only
    in storage.
    """
    prefix_len = _PREFIX_TOKENS[model_spec.device.type]
    prompt_len = prefix_len + _QUESTION_TOKENS
    if prompt_len >= model_spec.limits.max_len:
        raise InputError(f"the workload restore needs a context of more than {prompt_len} tokens")
    rng = random.Random(0)
    prompt_ids = [rng.randrange(10, min(model_spec.limits.vocab_size, 10000)) for _ in range(prompt_len)]

    reports = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            with_tiers = {"hicache_storage_url": folder} | options | {"enable_hierarchical_cache": True}
            task = {"options": with_tiers, "ids": prompt_ids, "salt": uuid.uuid4().hex}
            writer_report = run_fresh("restore", task | {"writes": True})
            reader_report = run_fresh("restore", task | {"writes": False})
            reports.append(writer_report | reader_report)
    metrics = _metrics(reports, min_cached_tokens=prompt_len - model_spec.limits.page_size)
    return metrics, {"model": model_spec.description, "prefix_tokens": prefix_len}


def _metrics(reports: list[Report], min_cached_tokens: int) -> list[Metric]:
    """Return the metrics, with a sample for each repeat."""
    metrics = []
    for source in ("computed", *_TIERS):
        milliseconds = [1000 * report[source]["seconds"] for report in reports]
        metrics.append(Metric(f"restore.{source}_ttft", "ms", "lower", milliseconds))
    storage_speedups = [report["computed"]["seconds"] / report["storage"]["seconds"] for report in reports]
    copy_rate_shares = [report["bytes"] / report["host"]["seconds"] / report["copy_rate"] for report in reports]
    failures = [_count_failures(report, min_cached_tokens) for report in reports]
    return [
        *metrics,
        Metric("restore.storage_speedup", "x", "higher", storage_speedups),
        Metric("restore.host_share", "ratio", "higher", copy_rate_shares),
        Metric("restore.failures", "requests", "lower", failures, exact=True),
    ]


def _count_failures(report: Report, min_cached_tokens: int) -> int:
    """Count the tiers that missed the prefix, or gave another token than computing it did."""
    num_failures = 0
    for tier in _TIERS:
        if report[tier]["cached_tokens"] < min_cached_tokens or report[tier]["ids"] != report["computed"]["ids"]:
            num_failures += 1
    return num_failures


def run_once(task: Task) -> Report:
    """Be the writing or the reading process of one repeat."""
    prompt_ids = task["ids"]
    salt = task["salt"]
    with Engine(**task["options"]) as engine:
        _time_first_token(engine, [1] * _QUESTION_TOKENS, salt)  # a warm-up
        if not task["writes"]:
            return {"storage": _time_first_token(engine, prompt_ids, salt)}
        computed = _time_first_token(engine, prompt_ids, salt)
        engine.offload_cache()
        from_host = _time_first_token(engine, prompt_ids, salt)
        return {
            "computed": computed,
            "host": from_host,
            "copy_rate": _copy_rate(choose_device(engine.options.device)),
            "bytes": engine.stats()["cache_tiers"]["host"]["bytes_read"],
        }


def _time_first_token(engine: Engine, prompt_ids: list[int], salt: str) -> dict[str, Any]:
    start = time.perf_counter()
    output = engine.generate(None, fixed_length(1), input_ids=prompt_ids, cache_salt=salt)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "ids": output["output_ids"], "cached_tokens": output["meta_info"]["cached_tokens"]}


def _copy_rate(device: torch.device) -> float:
    """Return the bytes a second from pinned memory to the device, in the fastest of a few large copies."""
    stream = stream_for(device)
    source = stream.staging(_COPY_BYTES // 4)
    target = torch.zeros_like(source, device=device)
    seconds = []
    for _ in range(5):
        start = stream.record()
        stream.copy(target, source)
        end = stream.record()
        end.synchronize()
        seconds.append(start.elapsed_time(end) / 1000)
    return _COPY_BYTES / min(seconds)
