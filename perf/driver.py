"""An engine without its background thread, for tools and tests that step it themselves."""

from typing import Any, cast

import torch

from tritium.compiler.streams import Stream
from tritium.engine.builder import build_engine
from tritium.engine.config.resolve import open_model
from tritium.engine.config.validation import parse_options
from tritium.engine.core.job import Job, Update
from tritium.engine.distributed.launch import serve_if_secondary_node
from tritium.engine.frontend.arguments import Arguments, EncodeArguments
from tritium.engine.frontend.input_processor import InputProcessor
from tritium.engine.frontend.output_processor import Output, OutputProcessor
from tritium.models.choice import ModelChoice


def fixed_length(num_tokens: int, temperature: float = 0.0) -> dict[str, Any]:
    """Return sampling parameters that give exactly `num_tokens` tokens, whatever the checkpoint recommends."""
    neutral = {"top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "min_new_tokens": 0}
    return {"max_new_tokens": num_tokens, "temperature": temperature, "ignore_eos": True, **neutral}


class Driver:
    """Submits requests to an engine core, steps it in the caller's thread, and keeps each job's latest output.

    On a CPU, `stream` and `record` put stand-ins for CUDA's streams and graphs in place.
    """

    def __init__(
        self,
        options: dict[str, Any],
        stream: Stream | None = None,
        record: bool = False,
        choice: ModelChoice | None = None,
    ) -> None:
        parsed_options = parse_options(options)
        choice = choice or open_model(parsed_options)
        serve_if_secondary_node(parsed_options, choice)
        with torch.inference_mode():
            self.core = build_engine(parsed_options, choice, stream, record).core
        self.replica = self.core.replicas[0]
        self.scheduler = self.core.scheduler
        self.input_processor = InputProcessor.for_core(parsed_options, choice, self.core)
        self.results: dict[Job, Output] = {}

    def submit(self, input_ids: Any, params: dict[str, Any] | None, **arguments: Any) -> Job:
        """Submit one request to generate with these sampling parameters. If they are None, it is one to encode."""
        request: Arguments | EncodeArguments
        if params is None:
            request = EncodeArguments(input_ids=input_ids, **arguments)
        else:
            request = Arguments(None, params, input_ids, **arguments)
        (job,) = self.input_processor.jobs(request, stream=False)
        return self.start(job)

    def start(self, job: Job) -> Job:
        """Submit a job that is already made, and have its output delivered to `results`."""
        output_processor = OutputProcessor(job, 0, self.input_processor.tokenizer, self.input_processor.token_text)

        def deliver(update: object) -> None:
            self.results[job] = output_processor.add(cast(Update, update))

        job.deliver = deliver
        self.core.submit([job])
        return job

    @torch.inference_mode()
    def step(self) -> None:
        self.core.step()

    def finish(self) -> None:
        """Step until no request is left."""
        while not self.core.idle:
            self.step()
