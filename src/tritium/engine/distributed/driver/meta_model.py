"""Builds a rank's model on the meta device, without weights, to check a layout before any process starts."""

from dataclasses import replace

import torch

from tritium.engine.config.layout import Layout
from tritium.engine.config.options import Options
from tritium.engine.worker.models import Models, build_models
from tritium.errors import InputError
from tritium.kernels.distributed.collectives import Group, Ranks
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.choice import ModelChoice
from tritium.models.layers.attention.sparse import splits_tokens
from tritium.models.layers.moe.experts import Experts
from tritium.models.weights.shard import Indivisible

_MAX_SUGGESTED_TP_SIZE = 64


@torch.inference_mode()
def meta_models(options: Options, choice: ModelChoice, kernels: Kernels, pipeline: Group | None = None) -> Models:
    """Return the first rank's models, or raise `InputError` if the layout does not fit them.

    `kernels` must make its tensors on the meta device. Without a `pipeline`, the models have every stage's layers.
    """
    try:
        models = _build(options, choice, kernels, pipeline)
    except Indivisible as error:
        layout = f"tp_size={options.tp_size}"
        if options.ep_size > 1:
            layout += f" with ep_size={options.ep_size}"
        advice = _sizes_that_fit(options, choice, kernels)
        raise InputError(f"{layout} does not fit this model: {error}. {advice}") from None

    num_layers = len(getattr(models.target, "layers", ()))
    if options.pp_size > max(num_layers, 1):
        advice = f"pp_size can be 1 to its {num_layers} layers"
        raise InputError(f"pp_size={options.pp_size} does not fit this model: {advice}")
    if options.ep_size > 1 and not any(isinstance(module, Experts) for module in models.target.modules()):
        raise InputError(f"ep_size={options.ep_size} needs a mixture of experts, and this model has none")
    if options.enable_prefill_cp and not splits_tokens(models.target):
        raise InputError("enable_prefill_cp needs a model with sparse attention, as deepseek_v32 and glm_moe_dsa have")
    return models


def _build(options: Options, choice: ModelChoice, kernels: Kernels, pipeline: Group | None = None) -> Models:
    """Build the models for the first rank's groups, which have no backend."""
    layout = Layout.of(options)
    ranks = Ranks(
        attention=Group(0, layout.attention_size, deterministic=options.enable_deterministic_inference),
        stage=Group(0, layout.stage_size, deterministic=options.enable_deterministic_inference),
        pipeline=pipeline or Group(),
        expert_blocks=options.ep_size,
        splits_tokens=options.enable_prefill_cp,
    )
    return build_models(options, choice, kernels.with_settings(ranks=ranks), None)


def _sizes_that_fit(options: Options, choice: ModelChoice, kernels: Kernels) -> str:
    """Return a sentence that lists the values of `tp_size` that divide the model."""
    num_groups = options.dp_size if options.enable_dp_attention else 1
    splits_experts = options.ep_size > 1
    sizes = []
    for tp_size in range(num_groups, _MAX_SUGGESTED_TP_SIZE + 1, num_groups):
        ep_size = tp_size if splits_experts else 1
        try:
            _build(replace(options, tp_size=tp_size, ep_size=ep_size), choice, kernels)
        except Indivisible:
            continue
        sizes.append(str(tp_size))
    if not sizes:
        return f"No tp_size does with dp_size={num_groups}"
    names = "tp_size = ep_size" if splits_experts else "tp_size"
    return f"{names} can be {', '.join(sizes)}"
