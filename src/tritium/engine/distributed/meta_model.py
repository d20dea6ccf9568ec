"""A rank's model without weights. It shows whether a layout divides the model, before any process starts."""

from dataclasses import replace

import torch

from tritium.engine.config.layout import Layout
from tritium.engine.config.options import Options
from tritium.engine.worker.models import Models, build_models
from tritium.errors import InputError
from tritium.kernels.distributed.collectives import Group, Ranks
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.choice import Choice
from tritium.models.layers.sparse import splits_tokens
from tritium.models.weights.shard import Indivisible

_TRIED_RANKS = 64


@torch.inference_mode()
def meta_models(options: Options, choice: Choice, kernels: Kernels, pipeline: Group | None = None) -> Models:
    """The first rank's, by default with the layers of every stage. `kernels` makes tensors on the meta device."""
    try:
        models = _build(options, choice, kernels, pipeline)
    except Indivisible as error:
        asked = f"tp_size={options.tp_size}" + f" with ep_size={options.ep_size}" * (options.ep_size > 1)
        raise InputError(f"{asked} does not fit this model: {error}. {_advice(options, choice, kernels)}") from None
    if options.pp_size > max(layers := len(getattr(models.target, "layers", ())), 1):
        raise InputError(f"pp_size={options.pp_size} does not fit this model: pp_size can be 1 to its {layers} layers")
    if options.ep_size > 1 and models.target.expert_load is None:
        raise InputError(f"ep_size={options.ep_size} needs a mixture of experts, and this model has none")
    if options.enable_prefill_cp and not splits_tokens(models.target):
        raise InputError("enable_prefill_cp needs a model with sparse attention, as deepseek_v32 and glm_moe_dsa have")
    return models


def _build(options: Options, choice: Choice, kernels: Kernels, pipeline: Group | None = None) -> Models:
    layout = Layout.of(options)
    attention = Group(0, layout.attention, deterministic=options.enable_deterministic_inference)
    stage = Group(0, layout.width, deterministic=options.enable_deterministic_inference)
    kernels.ranks = Ranks(
        attention, stage, pipeline or Group(), expert_blocks=options.ep_size, splits_tokens=options.enable_prefill_cp
    )
    return build_models(options, choice, kernels, None)


def _advice(options: Options, choice: Choice, kernels: Kernels) -> str:
    def fits(tp_size: int, ep_size: int) -> bool:
        try:
            _build(replace(options, tp_size=tp_size, ep_size=ep_size), choice, kernels)
        except Indivisible:
            return False
        return True

    groups, spreads = options.dp_size if options.enable_dp_attention else 1, options.ep_size > 1
    sizes = [str(size) for size in range(groups, _TRIED_RANKS + 1, groups) if fits(size, size if spreads else 1)]
    if not sizes:
        return f"No tp_size does with dp_size={groups}"
    return f"tp_size{' = ep_size' * spreads} can be {', '.join(sizes)}"
