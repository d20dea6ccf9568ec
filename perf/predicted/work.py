"""Turns a case into the calls that an engine would make for it, with the engine's own layers and dispatch."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritium.compiler.prediction.chip import chip_for
from tritium.engine.worker.decoding import PlainDecoding
from tritium.engine.worker.runner import Runner
from tritium.engine.worker.startup import choose_buckets
from tritium.kernels.attention.op import Variant, attention, attention_sample
from tritium.kernels.mla.op import latent_attention, latent_sample
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import Target
from tritium.models.layers.caches import Context
from tritium.models.layers.linear import Linear
from tritium.models.layers.moe.experts import Experts
from tritium.models.layers.moe.mixture import MoE
from tritium.models.weights.formats.quantised import Quantised
from tritium.models.weights.slots import frozen
from tritium.models.weights.weight import Weight
from tritium.perf.bench.workloads import with_model
from tritium.perf.model_spec import ModelSpec
from tritium.perf.predicted.cases import (
    DEVICE_NAME,
    PAGE_SIZE,
    Attention,
    Gemm,
    LatentDecode,
    Mixture,
    Step,
    Subject,
    WeightFormat,
)
from tritium.perf.predicted.tracing import Lengths, OpCall, Work, trace
from tritium.perf.roofline import ideal_steps

DTYPE = torch.bfloat16
_META = torch.device("meta")


class _GivenLogits(nn.Module):
    """Takes the place of a router's matrix product, which the published times leave out."""

    def __init__(self, logits: Tensor) -> None:
        super().__init__()
        self.logits = logits

    def forward(self, x: Tensor) -> Tensor:
        return self.logits


class _Model(NamedTuple):
    """A model on the meta device, and the runner of its steps."""

    spec: ModelSpec
    runner: Runner


class WorkFinder:
    """Finds the work of each case on an H100. `options` are the engine's `plugins` and `tuning_dir`."""

    def __init__(self, target: Target, options: dict[str, Any]) -> None:
        self.target = target
        self.options = options
        self.kernels = Kernels(torch.device("cuda"), DTYPE, tuning_dir=options.get("tuning_dir"), target=target)
        self.kernels.device = _META
        self.kernels.device_name = DEVICE_NAME
        self.models: dict[tuple[str, bool], _Model] = {}  # by name, and by whether it is deterministic

    @torch.inference_mode()
    def find(self, subject: Subject) -> Work:
        """Return the calls that make up a subject."""
        match subject:
            case Gemm():
                return self._gemm(subject)
            case Attention():
                return self._attention(subject)
            case LatentDecode():
                return self._latent_decode(subject)
            case Mixture():
                return self._mixture(subject)
            case Step():
                return self._step(subject)

    def _gemm(self, gemm: Gemm) -> Work:
        layer = Linear(self._kernels_for(gemm.weights), gemm.num_inputs, gemm.num_outputs)
        _settle_formats(layer, gemm.weights)
        x = torch.empty(gemm.num_tokens, gemm.num_inputs, dtype=DTYPE, device=_META)
        return trace(partial(layer, x))

    def _attention(self, subject: Attention) -> Work:
        lengths = Lengths.of(subject.seq_lens, subject.is_prefill)
        shape = (subject.num_heads, subject.num_kv_heads, subject.head_dim, PAGE_SIZE)
        variant = Variant(fp8=subject.fp8_cache)
        binding = self.kernels.bind(attention, needs=variant.needs)
        return Work([OpCall(binding, lambda make: attention_sample(make, *lengths, shape, variant=variant))])

    def _latent_decode(self, subject: LatentDecode) -> Work:
        lengths = Lengths.of(subject.seq_lens, is_prefill=False)
        shape = (subject.num_heads, subject.entry_width, subject.value_width, PAGE_SIZE)
        return Work([OpCall(self.kernels.bind(latent_attention), lambda make: latent_sample(make, *lengths, shape))])

    def _mixture(self, mixture: Mixture) -> Work:
        """Trace a `MoE` layer whose router's logits are given."""
        num_tokens = mixture.num_tokens
        kernels = self._kernels_for(mixture.weights)
        experts = Experts(
            kernels, mixture.num_experts, mixture.hidden_size, mixture.expert_width, "silu", mixture.clamp
        )
        layer = MoE(kernels, experts, mixture.top_k)
        _settle_formats(layer, mixture.weights)
        layer.pack()

        with _META:
            layer.add_module("gate", _GivenLogits(torch.empty(num_tokens, mixture.num_experts, dtype=DTYPE)))
            layer.load = torch.empty(mixture.num_experts, dtype=torch.int64)
            layer.log = torch.empty(num_tokens, mixture.top_k, dtype=torch.int32)
            x = torch.empty(num_tokens, mixture.hidden_size, dtype=DTYPE)
            slots = torch.empty(num_tokens, dtype=torch.int32)
        unread = slots[:0]  # of a step's context, a mixture reads only the slots
        context = Context(None, slots, unread, unread, unread, unread, False, unread)
        return trace(partial(layer, x, context))

    def _step(self, step: Step) -> Work:
        runner = self._model(step).runner
        lengths = Lengths.of(step.seq_lens, step.is_prefill)
        num_requests = len(step.seq_lens)
        shape = runner.buckets.fit(sum(lengths.query_lens), num_requests)

        def run_step() -> None:
            outputs = runner.forward(shape)
            if outputs.samples is None:  # a ragged step samples after its forward pass
                assert isinstance(runner.decoding, PlainDecoding)
                runner.decoding.sample_rows(outputs.step, outputs.hidden, num_requests)

        return trace(run_step, lengths)

    def step_roofline_us(self, step: Step) -> float:
        """Return the least time for a step's weights, cache and FLOPs, at the rates of a large copy and product."""
        spec = self._model(step).spec
        # A decode step is the second of requests that share no prefix.
        num_steps = 1 if step.is_prefill else 2
        requests = [([number] * (length - num_steps + 1), num_steps) for number, length in enumerate(step.seq_lens)]
        cost = ideal_steps(spec.model, spec.config, requests, DTYPE.itemsize)[-1]
        chip = chip_for(self.target)
        return max(cost.bytes / chip.dram_bytes_per_us, cost.flops / chip.library_flops_per_us)

    def _model(self, step: Step) -> _Model:
        key = step.model, step.is_deterministic
        if key not in self.models:
            options = self.options | {"model_path": step.model, "enable_deterministic_inference": step.is_deterministic}
            spec = ModelSpec(with_model(options), self.target, device_name=DEVICE_NAME)
            runner = spec.runner(buckets=choose_buckets(spec.options, spec.limits, spec.device))
            self.models[key] = _Model(spec, runner)
        return self.models[key]

    def _kernels_for(self, weights: WeightFormat) -> Kernels:
        return self.kernels.with_settings(defers_weights=weights.form is not None, fp8_activations=True)


def _settle_formats(layer: nn.Module, weights: WeightFormat) -> None:
    """Give each weight that may be quantised the format that loading a checkpoint would."""
    inputs = Inputs(torch.device("cpu"), DTYPE, full_size=True, shapes_only=True)
    inputs.device = _META  # which has no generator, so that is made on the CPU
    for weight in list(layer.modules()):
        if isinstance(weight, Weight) and weight.is_deferred:
            weight.load_random(weights.form, inputs, weights.activations)
            assert isinstance(weight.format, Quantised)
            weight.format.scales = frozen(weight.format.scales.to(weights.scale_dtype))
