"""An engine without its thread, for tools that step it themselves."""

from typing import Any, cast

import torch

from tritium.compiler.streams import Stream
from tritium.engine.builder import build_engine
from tritium.engine.config.resolve import open_model
from tritium.engine.config.validation import parse_options
from tritium.engine.core.job import Job, Update
from tritium.engine.distributed.launch import follow
from tritium.engine.frontend.arguments import Arguments, EncodeArguments
from tritium.engine.frontend.input_processor import InputProcessor
from tritium.engine.frontend.output_processor import Output, OutputProcessor
from tritium.models.choice import ModelChoice


def fixed_length(count: int, temperature: float = 0.0) -> dict[str, Any]:
    """Sampling parameters for exactly `count` tokens, whatever the checkpoint recommends."""
    neutral = {"top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "min_new_tokens": 0}
    return {"max_new_tokens": count, "temperature": temperature, "ignore_eos": True, **neutral}


class Driver:
    def __init__(
        self,
        given: dict[str, Any],
        stream: Stream | None = None,
        record: bool = False,
        choice: ModelChoice | None = None,
    ) -> None:
        """`stream` and `record` put the twins of CUDA's streams and graphs in place on a CPU."""
        options = parse_options(given)
        choice = choice or open_model(options)
        follow(options, choice)
        with torch.inference_mode():
            self.core = build_engine(options, choice, stream, record).core
        self.replica = self.core.replicas[0]
        self.input_processor, self.scheduler = InputProcessor(options, choice, self.core), self.core.scheduler
        self.results: dict[Job, Output] = {}

    def submit(self, ids: Any, params: dict[str, Any] | None, **arguments: Any) -> Job:
        """Without `params`, the prompt is encoded."""
        share = (
            EncodeArguments(input_ids=ids, **arguments) if params is None else Arguments(None, params, ids, **arguments)
        )
        (job,) = self.input_processor.jobs(share, stream=False)
        return self.start(job)

    def start(self, job: Job) -> Job:
        assembly = OutputProcessor(job, 0, self.input_processor.tokenizer, self.input_processor.token_text)
        job.deliver = lambda update: self.results.__setitem__(job, assembly.add(cast(Update, update)))
        self.core.submit([job])
        return job

    @torch.inference_mode()
    def step(self) -> None:
        self.core.step()

    def finish(self) -> None:
        while not self.core.idle:
            self.step()
