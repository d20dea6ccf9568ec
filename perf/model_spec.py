"""Builds a model as an engine with the given options would, but on the meta device: shapes without weights."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tritium.compiler.buckets import Buckets
from tritium.compiler.fused_layers import FusedLayers, first_line
from tritium.compiler.regional import CompiledLayers
from tritium.compiler.streams import Stream
from tritium.engine.config.resolve import choose_device, open_model
from tritium.engine.config.validation import parse_options
from tritium.engine.distributed.driver.meta_model import meta_models
from tritium.engine.frontend.prompt.tokenizer import PromptTokenizer
from tritium.engine.worker.assembly import build_runner
from tritium.engine.worker.dtypes import choose_dtype, stored_dtype
from tritium.engine.worker.runner import Runner
from tritium.errors import InputError, located
from tritium.kernels.distributed.collectives import Group
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Op
from tritium.kernels.runtime.target import Target
from tritium.perf.bench.workloads import Requests, Workload


class _ShapeKernels(Kernels):
    """Chooses implementations as on the real device, for tensors that have no values."""

    offers_external = True
    stored_dtype: torch.dtype

    def adopt(self, op: Op, weight: Tensor, family: str) -> tuple[Binding, Tensor]:
        """Bind a meta weight. The choice may depend on values, so a stand-in of the checkpoint's precision decides."""
        stand_in = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).div_(8)
        stand_in = stand_in.to(self.stored_dtype).to(self.dtype)
        return self.bind_weight(op, stand_in, family), weight


class ModelSpec:
    """A model's structure, limits and kernel choices, for tools that need no weights.

    With a `target`, it is the model of an engine on that GPU, which need not be present. In a distributed layout it is
    the first rank's, with the layers of every stage unless it is given its `pipeline`.
    """

    def __init__(
        self,
        options: dict[str, Any],
        target: Target | None = None,
        pipeline: Group | None = None,
        device_name: str | None = None,
    ) -> None:
        """With a `target`, tuning tables are read only if there is a `device_name` to find them by."""
        self.options = parse_options(options)
        choice = open_model(self.options)
        self.checkpoint = choice.checkpoint
        self.config = choice.config
        self.device = torch.device("cuda") if target else choose_device(self.options.device)
        self.dtype = choose_dtype(self.options, choice, self.device).dtype
        kernels = _ShapeKernels(
            self.device,
            self.dtype,
            self.options.kernel_backend,
            self.options.attention_backend,
            self.options.tuning_dir,
            target,
            deterministic=self.options.enable_deterministic_inference,
        )
        kernels.device = torch.device("meta")
        kernels.device_name = device_name or kernels.device_name
        kernels.stored_dtype = stored_dtype(self.config)
        self.models = meta_models(self.options, choice, kernels, pipeline)
        self.kernels = self.models.kernels
        self.model = self.models.target
        self.limits = self.models.limits

    def runner(
        self, stream: Stream | None = None, buckets: Buckets | None = None, compiled: CompiledLayers | None = None
    ) -> Runner:
        """Return a runner with a KV cache of one page. By default it pads no step."""
        buckets = buckets or Buckets(self.limits, 0, 0)
        return build_runner(self.options, self.models, stream or Stream(), buckets, compiled)

    @torch.inference_mode()
    def compile_failures(self) -> list[str]:
        """Trace a step's layers as an engine would, and return why any kind of them cannot be compiled whole."""
        fused_layers = FusedLayers("eager")
        runner = self.runner(compiled=fused_layers)
        step = runner.lowering.expand(runner.buckets.shape(min(2, self.limits.step_tokens), uniform=False))
        try:
            self.model(step, runner.kv_cache.caches[0], fused_layers)
        except RuntimeError as error:
            return [f"its layers do not run without their tensors' values ({first_line(error)})"]
        return [f"{kind.name} cannot be compiled whole ({kind.failure})" for kind in fused_layers.failures]

    @property
    def description(self) -> str:
        """A name for the model that does not depend on where its files are."""
        num_params = sum(weight.numel() for weight in self.model.parameters())
        return f"{self.checkpoint.architecture}, {num_params:,} parameters"

    @cached_property
    def prompt_tokenizer(self) -> PromptTokenizer:
        return PromptTokenizer(self.checkpoint.tokenizer(), self.limits.vocab_size, self.limits.max_len)

    def requests(self, workload: Workload) -> Requests:
        """Return each request's prompt ids and output length. That length is 0 for a model that only encodes."""
        generates = self.model.task == "generate"
        requests = []
        for line in workload.lines:
            with located(line.place):
                prompt_ids = self.prompt_tokenizer.encode(**line.source)
                output_len = (line.max_new_tokens or 0) if generates else 0
                lacks_output = generates and not output_len
                if not prompt_ids or lacks_output or len(prompt_ids) + output_len > self.limits.max_len:
                    raise InputError(
                        f"a timed request needs a prompt and an output that fit in {self.limits.max_len} tokens, "
                        f"got {len(prompt_ids)} and {output_len}"
                    )
                requests.append((prompt_ids, output_len))
        return requests
