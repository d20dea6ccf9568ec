"""A model as an engine with given options would build it, but on the meta device: shapes without weights."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from tritium.compiler.streams import Stream
from tritium.engine.options import Options
from tritium.engine.prompts import Encoder
from tritium.engine.runner import Runner
from tritium.engine.startup import choose_device, choose_dtype, choose_limits, open_checkpoint
from tritium.errors import InputError, located
from tritium.kernels.dispatch import Kernels
from tritium.models.registry import find_family
from tritium.perf.workloads import Workload


class Blueprint:
    def __init__(self, options: dict[str, Any], device: torch.device | None = None) -> None:
        """`device` stands in for the options' own, and need not be present."""
        self.options = Options.parse(options)
        self.checkpoint = open_checkpoint(self.options)
        self.config, self.device = self.checkpoint.config(), device or choose_device(self.options.device)
        self.dtype = choose_dtype(self.options, self.config, self.device)
        self.kernels = Kernels(torch.device("meta"), self.dtype)
        limits = choose_limits(self.options, self.config, self.device)
        self.model = find_family(self.checkpoint.architecture)(self.config, self.kernels, limits.max_len)
        self.limits = replace(limits, groups=len(self.model.groups))

    def runner(self) -> Runner:
        runner = Runner(self.model, self.kernels, self.limits, Stream())
        runner.allocate(1)
        return runner

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.checkpoint.tokenizer(), self.limits.vocab_size, self.limits.max_len)

    def requests(self, workload: Workload) -> list[tuple[list[int], int]]:
        """Each request's prompt ids and output length."""
        requests = []
        for line in workload.lines:
            with located(line.place):
                ids, count = self.encoder.encode(**line.source), line.max_new_tokens
                if not ids or not count or len(ids) + count > self.limits.max_len:
                    raise InputError(
                        f"a timed request needs a prompt and an output that fit in {self.limits.max_len} tokens, "
                        f"got {len(ids)} and {count}"
                    )
                requests.append((ids, count))
        return requests
