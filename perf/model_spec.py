"""A model as an engine with given options would build it, but on the meta device: shapes without weights."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tritium.compiler.buckets import Buckets
from tritium.compiler.regional import CompiledLayers
from tritium.compiler.streams import Stream
from tritium.engine.config.resolve import choose_device, open_model
from tritium.engine.config.validation import parse_options
from tritium.engine.distributed.driver.meta_model import meta_models
from tritium.engine.frontend.prompt.tokenizer import PromptTokenizer
from tritium.engine.worker.assembly import build_runner
from tritium.engine.worker.runner import Runner
from tritium.engine.worker.startup import choose_dtype, stored_dtype
from tritium.errors import InputError, located
from tritium.kernels.distributed.collectives import Group
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Op
from tritium.kernels.runtime.target import Target
from tritium.perf.bench.workloads import Workload

Requests = list[tuple[list[int], int]]  # each request's prompt ids and output length


class _ShapeKernels(Kernels):
    """Dispatches as on the real device, for tensors that have no values."""

    offers_external = True
    stored_dtype: torch.dtype

    def adopt(self, op: Op, weight: Tensor, family: str) -> tuple[Binding, Tensor]:
        typical = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).div_(8).to(self.stored_dtype)
        return self.bind_weight(op, typical.to(self.dtype), family), weight


class ModelSpec:
    def __init__(self, options: dict[str, Any], target: Target | None = None, pipeline: Group | None = None) -> None:
        """With a `target`, the engine is one on that GPU, which need not be present. Of several ranks, it is the
        first, with the layers of every stage unless it is given its `pipeline`."""
        self.options = parse_options(options)
        choice = open_model(self.options)
        self.checkpoint, self.config = choice.checkpoint, choice.config
        self.device = torch.device("cuda") if target else choose_device(self.options.device)
        self.dtype = choose_dtype(self.options, self.config, self.device)
        choices = self.options.kernel_backend, self.options.attention_backend, self.options.tuning_dir
        kernels = _ShapeKernels(self.device, self.dtype, *choices, target)
        kernels.device, kernels.stored_dtype = torch.device("meta"), stored_dtype(self.config)
        self.models = meta_models(self.options, choice, kernels, pipeline)
        self.kernels = self.models.kernels
        self.model, self.limits = self.models.target, self.models.limits

    def runner(
        self, stream: Stream | None = None, buckets: Buckets | None = None, compiled: CompiledLayers | None = None
    ) -> Runner:
        """Return a runner with a KV cache of one page. By default it pads no step."""
        buckets = buckets or Buckets(self.limits, 0, 0)
        return build_runner(self.options, self.models, stream or Stream(), buckets, compiled)

    @property
    def description(self) -> str:
        """The same wherever the model's files lie."""
        return f"{self.checkpoint.architecture}, {sum(each.numel() for each in self.model.parameters()):,} parameters"

    @cached_property
    def encoder(self) -> PromptTokenizer:
        return PromptTokenizer(self.checkpoint.tokenizer(), self.limits.vocab_size, self.limits.max_len)

    def requests(self, workload: Workload) -> list[tuple[list[int], int]]:
        """Each request's prompt ids and output length, which is 0 for a model that only encodes."""
        requests, generates = [], self.model.task == "generate"
        for line in workload.lines:
            with located(line.place):
                ids, count = self.encoder.encode(**line.source), (line.max_new_tokens or 0) * generates
                if not ids or (generates and not count) or len(ids) + count > self.limits.max_len:
                    raise InputError(
                        f"a timed request needs a prompt and an output that fit in {self.limits.max_len} tokens, "
                        f"got {len(ids)} and {count}"
                    )
                requests.append((ids, count))
        return requests
