"""What `bench engine` times, each in a fresh process: tritium, and transformers in two ways.

The process reads its task from the file that its argument names, and overwrites it with the measurements.
"""

import asyncio
import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tritium.errors import InputError

# Prompt ids, tokens to generate, and seconds from the start to arrival.
Requests = list[tuple[list[int], int, float]]


class Tritium:
    def __init__(self, task: dict[str, Any]) -> None:
        from tritium import Engine

        self.engine = Engine(**task["options"])

    def reset(self) -> None:
        self.engine.flush_cache()

    def run(self, requests: Requests, temperature: float) -> list[int]:
        """The number of tokens that each request got."""

        async def arrive(group: list[int], delay: float) -> list[tuple[int, Any]]:
            await asyncio.sleep(delay)
            neutral = {"temperature": temperature, "ignore_eos": True, "top_k": -1, "top_p": 1, "repetition_penalty": 1}
            params = [{**neutral, "max_new_tokens": requests[i][1], "seed": i} for i in group]
            outputs = await self.engine.async_generate(None, params, input_ids=[requests[i][0] for i in group])
            return list(zip(group, outputs, strict=True))

        async def run_all() -> list[int]:
            groups: dict[float, list[int]] = {}
            for i, (_, _, delay) in enumerate(requests):
                groups.setdefault(delay, []).append(i)
            done = await asyncio.gather(*(arrive(group, delay) for delay, group in groups.items()))
            return [len(output["output_ids"]) for _, output in sorted(pair for pairs in done for pair in pairs)]

        return asyncio.run(run_all())

    def stats(self) -> dict[str, Any]:
        return self.engine.stats()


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

    def reset(self) -> None:
        """Nothing is kept between runs."""

    def run(self, requests: Requests, temperature: float) -> list[int]:
        time.sleep(max(delay for _, _, delay in requests))
        width = max(len(ids) for ids, _, _ in requests)
        ids = torch.tensor([[-1] * (width - len(ids)) + ids for ids, _, _ in requests], device=self.model.device)
        most = max(count for _, count, _ in requests)
        out = self.model.generate(
            ids.clamp(min=0), attention_mask=ids >= 0, max_new_tokens=most, **_sampling(temperature)
        )
        return [min(count, out.cpu().shape[1] - width) for _, count, _ in requests]

    def stats(self) -> dict[str, Any]:
        return {}


class Continuous(Generate):
    """transformers' continuous batching. Each run starts it anew, so that no prefix stays cached, and times itself."""

    def run(self, requests: Requests, temperature: float) -> list[int]:
        from transformers import GenerationConfig

        config = GenerationConfig(eos_token_id=-1, pad_token_id=0, **_sampling(temperature))
        with self.model.continuous_batching_context_manager(generation_config=config) as manager:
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
            self.seconds = time.perf_counter() - started
        return [counts[i] for i in range(len(requests))]


CONTENDERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "tritium": Tritium,
    "generate": Generate,
    "continuous": Continuous,
}


def _config(options: dict[str, Any]) -> Any:
    from tritium.engine.options import Options
    from tritium.models.checkpoint import Checkpoint

    parsed = Options.parse(options)
    return Checkpoint(parsed.model_path, parsed.revision, parsed.overrides()).config()


def _sampling(temperature: float) -> dict[str, Any]:
    return {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}


def measure(task: dict[str, Any]) -> dict[str, Any]:
    contender = CONTENDERS[task["contender"]](task)
    contender.run([([1] * 8, 1, 0)], 0)
    report: dict[str, Any] = {"first_token_at": time.time(), "seconds": {}, "device_seconds": {}}
    for name, (requests, temperature) in task["workloads"].items():
        contender.run([([2 + i] * 16, 4, 0) for i in range(min(len(requests), 4))], temperature)
        report["seconds"][name], report["device_seconds"][name] = [], []
        for _ in range(task["repeats"]):
            contender.reset()
            busy, start = contender.stats().get("device_seconds", 0), time.perf_counter()
            counts = contender.run(requests, temperature)
            report["seconds"][name].append(getattr(contender, "seconds", time.perf_counter() - start))
            report["device_seconds"][name].append(contender.stats().get("device_seconds", 0) - busy)
            if counts != [count for _, count, _ in requests]:
                raise InputError(
                    f"{task['contender']} gave fewer tokens than workload {name} asks for; is the context too short?"
                )
    if task["device"] == "cpu":
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    else:
        peak = torch.cuda.max_memory_allocated(task["device"])
    return report | {"peak_bytes": peak, "stats": contender.stats()}


if __name__ == "__main__":
    path = Path(sys.argv[1])
    try:
        outcome = measure(json.loads(path.read_text()))
    except InputError as error:
        outcome = {"error": str(error)}
    path.write_text(json.dumps(outcome))
