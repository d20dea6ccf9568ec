"""The two sides of the `pictures` workload. A request is a seed, from which both make the same JPEG file."""

import io
import json
import time
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from PIL import Image

SIZE, REQUESTS, OUTPUT_TOKENS = (640, 480), 8, 32
_QUESTIONS = "Describe this picture.", "Which colours does it have?"


def _jpeg(seed: int) -> bytes:
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    Image.fromarray(coarse).resize(SIZE, Image.Resampling.BICUBIC).save(data := io.BytesIO(), "JPEG")
    return data.getvalue()


def _conversation(image: Any, question: str = _QUESTIONS[0]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": question}]}]


class Tritium:
    def __init__(self, task: dict[str, Any]) -> None:
        from tritium import Engine

        self.engine = Engine(**task["options"])

    def warm_up(self) -> None:
        self.engine.generate("Hello", {"max_new_tokens": 1})

    def run(self, seeds: list[int], count: int) -> dict[str, Any]:
        from tritium.perf.driver import fixed_length

        def timed(conversations: Any, count: int) -> tuple[float, Any]:
            start, outputs = time.perf_counter(), self.engine.chat(conversations, fixed_length(count))
            return time.perf_counter() - start, outputs

        conversations, other = [_conversation(_jpeg(seed)) for seed in seeds], _jpeg(max(seeds) + 1)
        timed(_conversation(other), 2)
        self.engine.flush_cache()
        first, runs = timed(_conversation(other), 1)[0], self.engine.stats()["encoder_runs"]
        again, runs = timed(_conversation(other, _QUESTIONS[1]), 1)[0], self.engine.stats()["encoder_runs"] - runs
        self.engine.flush_cache()
        seconds, outputs = timed(conversations, count)
        ids = [output["output_ids"] for output in outputs]
        return {
            "seconds": seconds,
            "tokens": sum(map(len, ids)),
            "first_token": first,
            "first_token_again": again,
            "encoder_runs_again": runs,
            "failures": sum(len(own) != count for own in ids),
            "digest": sha256(json.dumps(ids).encode()).hexdigest()[:16],
        }


class Generate:
    """transformers' processor and `generate`, on one padded batch."""

    def __init__(self, task: dict[str, Any]) -> None:
        from transformers import AutoModelForImageTextToText, AutoProcessor

        name, revision = task["options"]["model_path"], task["options"].get("revision")
        self.processor = AutoProcessor.from_pretrained(name, revision=revision)
        model: Any = AutoModelForImageTextToText.from_pretrained(
            name, revision=revision, dtype=getattr(torch, task["dtype"])
        )
        self.model = model.to(task["device"]).eval()

    def warm_up(self) -> None:
        self.model.generate(torch.tensor([[1]], device=self.model.device), max_new_tokens=1)

    def run(self, seeds: list[int], count: int) -> dict[str, Any]:
        files = list(map(_jpeg, seeds))
        self._answer([_jpeg(max(seeds) + 1)], 2)
        start, tokens = time.perf_counter(), self._answer(files, count)
        return {"seconds": time.perf_counter() - start, "tokens": tokens}

    def _answer(self, files: list[bytes], count: int) -> int:
        text = self.processor.apply_chat_template(_conversation(None), add_generation_prompt=True)
        images = [[Image.open(io.BytesIO(each))] for each in files]
        inputs = self.processor(text=[text] * len(files), images=images, return_tensors="pt").to(self.model.device)
        out = self.model.generate(**inputs, max_new_tokens=count, min_new_tokens=count, do_sample=False)
        return out.cpu()[:, inputs["input_ids"].shape[1] :].numel()
