"""A rank's model without weights. It shows whether a layout divides the model, before any process starts."""

from dataclasses import replace

import torch

from tritium.engine.options import Options
from tritium.engine.ranks.layout import Layout
from tritium.engine.startup import Models, build_models
from tritium.errors import InputError
from tritium.kernels.collectives import Group, Ranks
from tritium.kernels.dispatch import Kernels
from tritium.models.choice import Choice
from tritium.models.sharding import Indivisible

_TRIED_RANKS = 64


@torch.inference_mode()
def hollow_models(options: Options, choice: Choice, kernels: Kernels) -> Models:
    """The first rank's, with the layers of every stage. `kernels` makes its tensors on the meta device."""
    try:
        models = _build(options, choice, kernels)
    except Indivisible as error:
        raise InputError(
            f"tp_size={options.tp_size} does not fit this model: {error}. {_advice(options, choice, kernels)}"
        ) from None
    if options.pp_size > (layers := len(models.target.layer_groups)):
        raise InputError(f"pp_size={options.pp_size} does not fit this model: pp_size can be 1 to its {layers} layers")
    if options.ep_size > 1 and models.target.expert_load is None:
        raise InputError(f"ep_size={options.ep_size} needs a mixture of experts, and this model has none")
    return models


def _build(options: Options, choice: Choice, kernels: Kernels) -> Models:
    layout = Layout.of(options)
    kernels.ranks = Ranks(Group(0, layout.attention), Group(0, layout.width), whole_experts=options.ep_size > 1)
    return build_models(options, choice, kernels, None)


def _advice(options: Options, choice: Choice, kernels: Kernels) -> str:
    step, fitting = options.dp_size if options.enable_dp_attention else 1, []
    for size in range(step, _TRIED_RANKS + 1, step):
        try:
            _build(replace(options, tp_size=size, ep_size=size if options.ep_size > 1 else 1), choice, kernels)
            fitting.append(str(size))
        except Indivisible:
            continue
    return f"tp_size can be {', '.join(fitting)}" if fitting else f"No tp_size does with dp_size={step}"
