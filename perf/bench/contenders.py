"""What `bench engine` times on text: tritium, and its peers transformers and sentence-transformers.

Each contender imports its own library, so that its startup time has that import and no other.
"""

import asyncio
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from hashlib import sha256
from typing import Any

import numpy as np
import torch

from tritium.engine.config.validation import parse_options
from tritium.perf.bench.fresh_process import Run, Task, TimedRequest, TimedWorkload


class TextContender(ABC):
    """The warm-ups that all contenders on text share."""

    def warm_up(self) -> None:
        """Answer a first tiny request."""
        self.run(TimedWorkload([TimedRequest([1] * 8, 1)]))

    def time_workload(self, stored: Any) -> Run:
        """Run a small batch at the workload's temperature as a warm-up, and then the workload."""
        workload = TimedWorkload.from_json(stored)
        batch_size = min(len(workload.requests), 4)
        small_batch = [TimedRequest([2 + index] * 16, 4) for index in range(batch_size)]
        self.run(TimedWorkload(small_batch, workload.temperature))
        return self.run(workload)

    @abstractmethod
    def run(self, workload: TimedWorkload) -> Run:
        """Run the workload, with no prefix cached from an earlier one, and return the measurements."""


class TritiumGenerate(TextContender):
    """tritium's offline engine. If it has LoRA adapters, the requests use them in rotation."""

    def __init__(self, task: Task) -> None:
        from tritium import Engine

        self.engine = Engine(**task["options"])
        self.has_cache_tiers = task["options"].get("enable_hierarchical_cache")

    def run(self, workload: TimedWorkload) -> Run:
        """Return the run's time and tokens, with its latencies, cache hits and a digest of its output."""
        from tritium.perf.driver import fixed_length

        requests = workload.requests
        logit_bias = dict.fromkeys(range(workload.num_allowed_tokens), 100)
        # A flush does not empty the storage tier, so a new salt keeps this run from hitting an earlier one's pages.
        cache_salt = uuid.uuid4().hex if self.has_cache_tiers else None
        arrivals = defaultdict(list)
        for index, request in enumerate(requests):
            arrivals[request.arrival_s].append(index)
        adapters = list(self.engine.lora_adapters)
        outputs: dict[int, Any] = {}

        def sampling_params(index: int) -> dict[str, Any]:
            params = fixed_length(requests[index].output_len, workload.temperature) | {"seed": index}
            if logit_bias:
                params["logit_bias"] = logit_bias
            return params

        async def arrive(indices: list[int], arrival_time: float) -> None:
            await asyncio.sleep(arrival_time - time.perf_counter())
            params = [sampling_params(index) for index in indices]
            prompts = [requests[index].prompt for index in indices]
            lora_paths = [adapters[index % len(adapters)] for index in indices] if adapters else None
            batch_outputs = await self.engine.async_generate(
                None, params, input_ids=prompts, cache_salt=cache_salt, lora_path=lora_paths
            )
            outputs.update(zip(indices, batch_outputs, strict=True))

        async def run_all(start: float) -> None:
            await asyncio.gather(*(arrive(indices, start + arrival_s) for arrival_s, indices in arrivals.items()))

        self.engine.flush_cache()
        # Streaming each token to a caller would slow what is timed, so latencies come from the steps, afterwards.
        with self.engine.trace_tokens() as read_trace:
            start = time.perf_counter()
            asyncio.run(run_all(start))
            seconds = time.perf_counter() - start
        token_times, device_seconds = read_trace()  # by seed, which is the request's index

        first_token_seconds = [times[0] - start - requests[index].arrival_s for index, times in token_times.items()]
        inter_token_seconds = np.concatenate([np.diff(times) for times in token_times.values()])
        output_ids = [outputs[index]["output_ids"] for index in range(len(requests))]
        meta_infos = [output["meta_info"] for output in outputs.values()]
        num_verify_steps = sum(meta_info.get("spec_verify_ct", 0) for meta_info in meta_infos)
        num_accepted = sum(meta_info.get("spec_accept_token_num", 0) for meta_info in meta_infos)
        return {
            "seconds": seconds,
            "tokens": sum(map(len, output_ids)),
            "device_seconds": device_seconds,
            "ttft": _percentiles(first_token_seconds),
            "itl": _percentiles(inter_token_seconds),
            "cached_tokens": sum(meta_info["cached_tokens"] for meta_info in meta_infos),
            "accept_length": 1 + num_accepted / max(num_verify_steps, 1),
            "failures": sum(len(ids) != request.output_len for ids, request in zip(output_ids, requests, strict=True)),
            "digest": output_digest(output_ids),
        }


class TritiumEncode(TritiumGenerate):
    """tritium on a model that only encodes. Text is tokenized within the timed call, as its peer's is."""

    def run(self, workload: TimedWorkload) -> Run:
        """Encode all prompts in one call. "tokens" counts prompts here."""
        prompts = [request.prompt for request in workload.requests]
        self.engine.flush_cache()
        device_seconds_before = self.engine.stats()["device_seconds"]
        start = time.perf_counter()
        outputs = self.engine.encode(prompts) if isinstance(prompts[0], str) else self.engine.encode(input_ids=prompts)
        seconds = time.perf_counter() - start
        rounded_embeddings = np.round([output["embedding"] or 0 for output in outputs], 2)
        return {
            "seconds": seconds,
            "tokens": len(prompts),
            "device_seconds": self.engine.stats()["device_seconds"] - device_seconds_before,
            "cached_tokens": sum(output["meta_info"]["cached_tokens"] for output in outputs),
            "failures": sum(output["embedding"] is None for output in outputs),
            "digest": sha256(rounded_embeddings.tobytes()).hexdigest()[:16],
        }


class TransformersGenerate(TextContender):
    """transformers' `generate`."""

    def __init__(self, task: Task) -> None:
        from transformers import AutoModelForCausalLM, GenerationConfig

        options = task["options"]
        dtype = getattr(torch, task["dtype"])
        config = _model_config(options)
        model: Any
        if options.get("load_format") == "dummy":
            with torch.device(task["device"]):
                model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        else:
            model = AutoModelForCausalLM.from_pretrained(
                options["model_path"], revision=options.get("revision"), config=config, dtype=dtype
            )
        model.generation_config = GenerationConfig(pad_token_id=0)
        self.model = model.to(task["device"]).eval()

    def run(self, workload: TimedWorkload) -> Run:
        """Wait for the last request to arrive, and run one left-padded batch to the longest output."""
        requests = workload.requests
        start = time.perf_counter()
        time.sleep(max(request.arrival_s for request in requests))
        width = max(len(request.prompt) for request in requests)
        padded_prompts = [[-1] * (width - len(request.prompt)) + request.prompt for request in requests]
        input_ids = torch.tensor(padded_prompts, device=self.model.device)
        sequences = self.model.generate(
            input_ids.clamp(min=0),
            attention_mask=input_ids >= 0,
            max_new_tokens=max(request.output_len for request in requests),
            **_transformers_sampling(workload.temperature),
        )
        num_generated = sequences.cpu().shape[1] - width  # the copy waits for the GPU
        seconds = time.perf_counter() - start
        return {"seconds": seconds, "tokens": sum(min(request.output_len, num_generated) for request in requests)}


class TransformersContinuous(TransformersGenerate):
    """transformers' continuous batching."""

    def run(self, workload: TimedWorkload) -> Run:
        """Start a new batching manager, so that no prefix stays cached, and add each request when it arrives."""
        with self.model.continuous_batching_context_manager(**self._manager_settings(workload)) as manager:
            start = time.perf_counter()
            for request in sorted(workload.requests, key=lambda request: request.arrival_s):
                time.sleep(max(start + request.arrival_s - time.perf_counter(), 0))
                manager.add_request(request.prompt, max_new_tokens=request.output_len)
            output_lens: dict[str, int] = {}
            while len(output_lens) < len(workload.requests):
                if result := manager.get_result(timeout=1):
                    output_lens[result.request_id] = len(result.generated_tokens)
                elif not manager.is_running():
                    raise RuntimeError("transformers' batching thread has stopped")
            return {"seconds": time.perf_counter() - start, "tokens": sum(output_lens.values())}

    def _manager_settings(self, workload: TimedWorkload) -> dict[str, Any]:
        from transformers import ContinuousBatchingConfig, GenerationConfig

        sampling = _transformers_sampling(workload.temperature)
        settings: dict[str, Any] = {"generation_config": GenerationConfig(eos_token_id=-1, pad_token_id=0, **sampling)}
        if self.model.device.type == "cpu":
            # By itself it would fill most of the host's memory. This is twice what all requests need at once.
            # The size of a step is release 5.27's default; 5.17 would make it as large as the memory allows.
            blocks = 2 * sum((len(request.prompt) + request.output_len) // 256 + 1 for request in workload.requests)
            settings["continuous_batching_config"] = ContinuousBatchingConfig(num_blocks=blocks, max_batch_tokens=8192)
        return settings


class SentenceTransformers(TextContender):
    """sentence-transformers, with its default batches of 32, sorted by length."""

    def __init__(self, task: Task) -> None:
        from sentence_transformers import SentenceTransformer

        self.model = SentenceTransformer(
            task["options"]["model_path"],
            device=task["device"],
            revision=task["options"].get("revision"),
            model_kwargs={"dtype": getattr(torch, task["dtype"])},
        )

    def run(self, workload: TimedWorkload) -> Run:
        """Encode all prompts in one call. It takes only text, so a warm-up's token ids become as many words."""
        prompts = [request.prompt for request in workload.requests]
        texts = [prompt if isinstance(prompt, str) else "a " * len(prompt) for prompt in prompts]
        start = time.perf_counter()
        self.model.encode(texts)
        return {"seconds": time.perf_counter() - start, "tokens": len(texts)}


def output_digest(output_ids: list[list[int]]) -> str:
    """Return a short hash of a run's output tokens, by which a comparison sees that they have changed."""
    return sha256(json.dumps(output_ids).encode()).hexdigest()[:16]


def _percentiles(seconds: list[float] | np.ndarray) -> dict[str, float]:
    if not len(seconds):
        return {}
    return {"median": np.percentile(seconds, 50), "p99": np.percentile(seconds, 99)}


def _model_config(options: dict[str, Any]) -> Any:
    """Return transformers' config of the model, with the same overrides as tritium applies."""
    from tritium.models.loading.checkpoint import Checkpoint

    parsed = parse_options(options)
    return Checkpoint(parsed.model_path, parsed.revision, parsed.overrides(), parsed.trust_remote_code).config()


def _transformers_sampling(temperature: float) -> dict[str, Any]:
    return {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
