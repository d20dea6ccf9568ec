"""The two contenders of the image workload, `pictures`. A request is a seed, from which both make the same JPEG."""

import io
import time
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from tritium.perf.bench.contenders import output_digest
from tritium.perf.bench.fresh_process import Run, Task

IMAGE_SIZE = (640, 480)
NUM_REQUESTS = 8
OUTPUT_LEN = 32
_FIRST_QUESTION = "Describe this picture."
_SECOND_QUESTION = "Which colours does it have?"


class ImageWorkload(NamedTuple):
    """One request for each seed."""

    seeds: list[int]
    output_len: int

    def jpegs(self) -> list[bytes]:
        return [_random_jpeg(seed) for seed in self.seeds]

    def spare_jpeg(self) -> bytes:
        """Return an image that no request has, for what runs before the workload."""
        return _random_jpeg(max(self.seeds) + 1)


class TritiumImages:
    """tritium's offline engine."""

    def __init__(self, task: Task) -> None:
        from tritium import Engine

        self.engine = Engine(**task["options"])

    def warm_up(self) -> None:
        self.engine.generate("Hello", {"max_new_tokens": 1})

    def time_workload(self, stored: Any) -> Run:
        """Time the first token for a new image, then for a second question about it, and then the whole workload."""
        workload = ImageWorkload(*stored)
        conversations = [_conversation(jpeg) for jpeg in workload.jpegs()]
        spare_jpeg = workload.spare_jpeg()
        self._timed_chat(_conversation(spare_jpeg), 2)  # a warm-up

        self.engine.flush_cache()
        first_seconds, _ = self._timed_chat(_conversation(spare_jpeg), 1)
        encoder_runs_before = self.engine.stats()["encoder_runs"]
        second_seconds, _ = self._timed_chat(_conversation(spare_jpeg, _SECOND_QUESTION), 1)
        second_encoder_runs = self.engine.stats()["encoder_runs"] - encoder_runs_before

        self.engine.flush_cache()
        seconds, outputs = self._timed_chat(conversations, workload.output_len)
        output_ids = [output["output_ids"] for output in outputs]
        return {
            "seconds": seconds,
            "tokens": sum(map(len, output_ids)),
            "first_token": first_seconds,
            "first_token_again": second_seconds,
            "encoder_runs_again": second_encoder_runs,
            "failures": sum(len(ids) != workload.output_len for ids in output_ids),
            "digest": output_digest(output_ids),
        }

    def _timed_chat(self, conversations: Any, output_len: int) -> tuple[float, Any]:
        from tritium.perf.driver import fixed_length

        start = time.perf_counter()
        outputs = self.engine.chat(conversations, fixed_length(output_len))
        return time.perf_counter() - start, outputs


class TransformersImages:
    """transformers' processor and `generate`, on one padded batch."""

    def __init__(self, task: Task) -> None:
        from transformers import AutoModelForImageTextToText, AutoProcessor

        model_path = task["options"]["model_path"]
        revision = task["options"].get("revision")
        dtype = getattr(torch, task["dtype"])
        self.processor = AutoProcessor.from_pretrained(model_path, revision=revision)
        model: Any = AutoModelForImageTextToText.from_pretrained(model_path, revision=revision, dtype=dtype)
        self.model = model.to(task["device"]).eval()

    def warm_up(self) -> None:
        self.model.generate(torch.tensor([[1]], device=self.model.device), max_new_tokens=1)

    def time_workload(self, stored: Any) -> Run:
        """Time the workload, from JPEG bytes to output tokens."""
        workload = ImageWorkload(*stored)
        jpegs = workload.jpegs()
        self._generate([workload.spare_jpeg()], 2)  # a warm-up
        start = time.perf_counter()
        num_tokens = self._generate(jpegs, workload.output_len)
        return {"seconds": time.perf_counter() - start, "tokens": num_tokens}

    def _generate(self, jpegs: list[bytes], output_len: int) -> int:
        """Describe each image, and return the total number of output tokens."""
        text = self.processor.apply_chat_template(_conversation(None), add_generation_prompt=True)
        images = [[Image.open(io.BytesIO(jpeg))] for jpeg in jpegs]
        inputs = self.processor(text=[text] * len(jpegs), images=images, return_tensors="pt").to(self.model.device)
        sequences = self.model.generate(**inputs, max_new_tokens=output_len, min_new_tokens=output_len, do_sample=False)
        prompt_len = inputs["input_ids"].shape[1]
        return sequences.cpu()[:, prompt_len:].numel()


def _random_jpeg(seed: int) -> bytes:
    """Return a JPEG file of smooth random colours."""
    coarse_pixels = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse_pixels).resize(IMAGE_SIZE, Image.Resampling.BICUBIC).save(file, "JPEG")
    return file.getvalue()


def _conversation(jpeg: bytes | None, question: str = _FIRST_QUESTION) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image", "image": jpeg}, {"type": "text", "text": question}]}]
