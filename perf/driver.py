"""An engine without its thread, for tools that step it themselves."""

from typing import Any, cast

import torch

from tritium.compiler.streams import Stream
from tritium.engine.core import Core
from tritium.engine.intake import Arguments, Intake
from tritium.engine.job import Job, Update
from tritium.engine.options import Options
from tritium.engine.results import Assembly, Output
from tritium.engine.startup import open_checkpoint, start_runner


def fixed_length(count: int, temperature: float = 0.0) -> dict[str, Any]:
    """Sampling parameters for exactly `count` tokens, whatever the checkpoint recommends."""
    neutral = {"top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "min_new_tokens": 0}
    return {"max_new_tokens": count, "temperature": temperature, "ignore_eos": True, **neutral}


class Driver:
    def __init__(self, given: dict[str, Any], stream: Stream | None = None, record: bool = False) -> None:
        """`stream` and `record` put the twins of CUDA's streams and graphs in place on a CPU."""
        options = Options.parse(given)
        checkpoint = open_checkpoint(options)
        with torch.inference_mode():
            self.core = Core(options, *start_runner(options, checkpoint, stream, record))
        self.intake, self.scheduler = Intake(options, checkpoint, self.core), self.core.scheduler
        self.results: dict[Job, Output] = {}

    def submit(self, ids: Any, params: dict[str, Any], **arguments: Any) -> Job:
        (job,) = self.intake.jobs(Arguments(input_ids=ids, sampling_params=params, **arguments), stream=False)
        assembly = Assembly(job, 0, self.intake.tokenizer, self.intake.token_text)
        job.deliver = lambda update: self.results.__setitem__(job, assembly.add(cast(Update, update)))
        self.core.submit([job])
        return job

    @torch.inference_mode()
    def step(self) -> None:
        self.core.step()

    def finish(self) -> None:
        while not self.scheduler.idle:
            self.step()
