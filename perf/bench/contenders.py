"""One repeat of a benchmark, in a fresh process. `bench engine` runs on tritium, or on transformers in one of two ways.

The process reads its task from the file that its argument names, and overwrites it with the measurements.
"""

import asyncio
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tritium.engine.config.validation import parse_options
from tritium.errors import EngineError, InputError
from tritium.perf.bench import images as pictures

# Prompt ids, tokens to generate, and seconds from the start to arrival.
Requests = list[tuple[list[int], int, float]]
# Seconds and output tokens; for tritium, more.
Run = dict[str, Any]


class Tritium:
    def __init__(self, task: dict[str, Any]) -> None:
        from tritium import Engine

        self.engine, self.has_tiers = Engine(**task["options"]), task["options"].get("enable_hierarchical_cache")

    def run(self, requests: Requests, temperature: float, favoured: int = 0) -> Run:
        from tritium.perf.driver import fixed_length

        bias = {"logit_bias": dict.fromkeys(range(favoured), 100)} if favoured else {}
        salt = uuid.uuid4().hex if self.has_tiers else None  # a flush leaves storage as it is
        adapters = list(self.engine.lora_adapters)  # which requests take in turn
        groups, outputs = defaultdict(list), dict[int, Any]()
        for i, (_, _, delay) in enumerate(requests):
            groups[delay].append(i)

        async def arrive(group: list[int], delay: float) -> None:
            await asyncio.sleep(start + delay - time.perf_counter())
            params = [fixed_length(requests[i][1], temperature) | {"seed": i} | bias for i in group]
            prompts = [requests[i][0] for i in group]
            own = [adapters[i % len(adapters)] for i in group] if adapters else None
            done = await self.engine.async_generate(None, params, input_ids=prompts, cache_salt=salt, lora_path=own)
            outputs.update(zip(group, done, strict=True))

        async def run_all() -> None:
            await asyncio.gather(*(arrive(group, delay) for delay, group in groups.items()))

        self.engine.flush_cache()
        # Streaming each token to a caller would slow what is timed, so latencies come from the steps, afterwards.
        with self.engine.trace_tokens() as token_times:
            start = time.perf_counter()
            asyncio.run(run_all())
            seconds = time.perf_counter() - start
        times, device_seconds = token_times()
        ids = [outputs[i]["output_ids"] for i in range(len(requests))]
        metas = [output["meta_info"] for output in outputs.values()]
        verified, accepted = (
            sum(each.get(f"spec_{name}", 0) for each in metas) for name in ("verify_ct", "accept_token_num")
        )
        return {
            "seconds": seconds,
            "tokens": sum(map(len, ids)),
            "device_seconds": device_seconds,
            "ttft": _percentiles([own[0] - start - requests[i][2] for i, own in times.items()]),
            "itl": _percentiles(np.concatenate([np.diff(own) for own in times.values()])),
            "cached_tokens": sum(each["cached_tokens"] for each in metas),
            "accept_length": 1 + accepted / max(verified, 1),
            "failures": sum(len(own) != count for own, (_, count, _) in zip(ids, requests, strict=True)),
            "digest": sha256(json.dumps(ids).encode()).hexdigest()[:16],
        }


def _percentiles(seconds: Any) -> dict[str, float]:
    return {name: np.percentile(seconds, rank) for name, rank in (("median", 50), ("p99", 99)) if len(seconds)}


class Generate:
    """transformers' `generate`: one left-padded batch, run to the longest output once the last request has come."""

    def __init__(self, task: dict[str, Any]) -> None:
        from transformers import AutoModelForCausalLM, GenerationConfig

        options, dtype = task["options"], getattr(torch, task["dtype"])
        config = _config(options)
        model: Any
        if options.get("load_format") == "dummy":
            with torch.device(task["device"]):
                model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        else:
            source = {"revision": options.get("revision"), "config": config, "dtype": dtype}
            model = AutoModelForCausalLM.from_pretrained(options["model_path"], **source)
        model.generation_config = GenerationConfig(pad_token_id=0)
        self.model = model.to(task["device"]).eval()

    def run(self, requests: Requests, temperature: float) -> Run:
        start = time.perf_counter()
        time.sleep(max(delay for _, _, delay in requests))
        width = max(len(ids) for ids, _, _ in requests)
        ids = torch.tensor([[-1] * (width - len(ids)) + ids for ids, _, _ in requests], device=self.model.device)
        most = max(count for _, count, _ in requests)
        out = self.model.generate(
            ids.clamp(min=0), attention_mask=ids >= 0, max_new_tokens=most, **_sampling(temperature)
        )
        made = out.cpu().shape[1] - width
        return {"seconds": time.perf_counter() - start, "tokens": sum(min(count, made) for _, count, _ in requests)}


class Continuous(Generate):
    """transformers' continuous batching. Each run starts it anew, so that no prefix stays cached."""

    def run(self, requests: Requests, temperature: float) -> Run:
        from transformers import ContinuousBatchingConfig, GenerationConfig

        settings: dict[str, Any] = {
            "generation_config": GenerationConfig(eos_token_id=-1, pad_token_id=0, **_sampling(temperature))
        }
        if self.model.device.type == "cpu":
            # By itself it would fill most of the host's memory. This is twice what all requests need at once.
            # The size of a step is release 5.27's default; 5.17 would make it as large as the memory allows.
            blocks = 2 * sum((len(ids) + count) // 256 + 1 for ids, count, _ in requests)
            settings["continuous_batching_config"] = ContinuousBatchingConfig(num_blocks=blocks, max_batch_tokens=8192)
        with self.model.continuous_batching_context_manager(**settings) as manager:
            started, names = time.perf_counter(), {}
            counts: dict[int, int] = {}
            for i, (ids, count, delay) in sorted(enumerate(requests), key=lambda pair: pair[1][2]):
                time.sleep(max(started + delay - time.perf_counter(), 0))
                names[manager.add_request(ids, max_new_tokens=count)] = i
            while len(counts) < len(names):
                if result := manager.get_result(timeout=1):
                    counts[names[result.request_id]] = len(result.generated_tokens)
                elif not manager.is_running():
                    raise RuntimeError("transformers' batching thread has stopped")
            return {"seconds": time.perf_counter() - started, "tokens": sum(counts.values())}


class Encode(Tritium):
    """For a model that only encodes. Text is tokenized within the timed call, as its peer's is."""

    def run(self, requests: Any, temperature: float, favoured: int = 0) -> Run:
        prompts = [prompt for prompt, _, _ in requests]
        self.engine.flush_cache()
        busy, start = self.engine.stats()["device_seconds"], time.perf_counter()
        outputs = self.engine.encode(prompts) if isinstance(prompts[0], str) else self.engine.encode(input_ids=prompts)
        seconds, metas = time.perf_counter() - start, [output["meta_info"] for output in outputs]
        return {
            "seconds": seconds,
            "tokens": len(prompts),
            "device_seconds": self.engine.stats()["device_seconds"] - busy,
            "cached_tokens": sum(meta["cached_tokens"] for meta in metas),
            "failures": sum(output["embedding"] is None for output in outputs),
            "digest": sha256(np.round([output["embedding"] or 0 for output in outputs], 2).tobytes()).hexdigest()[:16],
        }


class SentenceTransformers:
    """With its default batches of 32, sorted by length."""

    def __init__(self, task: dict[str, Any]) -> None:
        from sentence_transformers import SentenceTransformer

        settings = {
            "revision": task["options"].get("revision"),
            "model_kwargs": {"dtype": getattr(torch, task["dtype"])},
        }
        self.model = SentenceTransformer(task["options"]["model_path"], device=task["device"], **settings)

    def run(self, requests: Any, temperature: float) -> Run:
        texts, start = (
            [each if isinstance(each, str) else "a " * len(each) for each, _, _ in requests],
            time.perf_counter(),
        )
        self.model.encode(texts)
        return {"seconds": time.perf_counter() - start, "tokens": len(texts)}


CONTENDERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "tritium": Tritium,
    "encode": Encode,
    "sentence-transformers": SentenceTransformers,
    "generate": Generate,
    "continuous": Continuous,
    "pictures": pictures.Tritium,
    "generate-pictures": pictures.Generate,
}


def _config(options: dict[str, Any]) -> Any:
    from tritium.models.loading.checkpoint import Checkpoint

    parsed = parse_options(options)
    return Checkpoint(parsed.model_path, parsed.revision, parsed.overrides(), parsed.trust_remote_code).config()


def _sampling(temperature: float) -> dict[str, Any]:
    return {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}


def run_fresh(contender: str, task: dict[str, Any], environment: dict[str, str] | None = None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "task.json")
        path.write_text(json.dumps(task | {"contender": contender, "launched_at": time.time()}))
        command = [sys.executable, "-m", "tritium.perf.bench.contenders", str(path)]
        if code := subprocess.run(command, stdout=subprocess.DEVNULL, env=os.environ | (environment or {})).returncode:
            raise EngineError(f"the benchmark's {contender} process exited with status {code}")
        outcome = json.loads(path.read_text())
    if "error" in outcome:
        raise InputError(outcome["error"])
    return outcome


def measure(task: dict[str, Any]) -> dict[str, Any]:
    if task["contender"] == "profile":
        from tritium.perf.bench.profile import write_traces

        return {"traces": write_traces(task["options"], task["workloads"], Path(task["folder"]))}
    if task["contender"] == "kernels":
        from tritium.perf.bench.kernels import time_once

        return {"metrics": time_once(task["options"], task["pattern"], lambda line: None).metrics}
    if task["contender"] == "restore":
        from tritium.perf.bench.restore import run_once

        return run_once(task)
    contender = CONTENDERS[task["contender"]](task)
    if is_text := not hasattr(contender, "warm_up"):
        contender.run([([1] * 8, 1, 0)], 0)
    else:
        contender.warm_up()
    report: dict[str, Any] = {"startup": time.time() - task["launched_at"], "runs": {}}
    for name, (requests, temperature, *more) in task["workloads"].items():
        if is_text:
            contender.run([([2 + i] * 16, 4, 0) for i in range(min(len(requests), 4))], temperature)
        report["runs"][name] = contender.run(requests, temperature, *more)
    if task["device"] == "cpu":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    else:
        peak = torch.cuda.max_memory_allocated(task["device"])
    return report | {"peak_bytes": peak, "stats": contender.engine.stats() if hasattr(contender, "engine") else {}}


if __name__ == "__main__":
    path = Path(sys.argv[1])
    try:
        outcome = measure(json.loads(path.read_text()))
    except InputError as error:
        outcome = {"error": str(error)}
    path.write_text(json.dumps(outcome))
