"""Finds how each weight is quantised from the config alone, for random weights and for quantising at load.

A `Scheme` is the parsed `quantization_config`. A `Form` is one weight's quantisation type, such as int4 in groups of
128. A *deferred* weight has no memory yet, because its type is still to be decided.
"""

from typing import NamedTuple

from tritium.kernels.linear.quantised import Form
from tritium.models.decoder import Decoder
from tritium.models.layers.linear import Linear
from tritium.models.layers.moe.experts import Experts
from tritium.models.loading.quantised.schemes import Scheme
from tritium.models.weights.quantised_matrix import FP8Activations
from tritium.models.weights.weight import Weight


class Declared(NamedTuple):
    """What a config says of one weight."""

    weight: Weight
    form: Form | None = None
    activations: FP8Activations | None = None


def declared_forms(model: Decoder, scheme: Scheme) -> list[Declared]:
    """Return each of this rank's deferred weights with its form, or with None if it stays unquantised.

    The decoder's layers get a form, and so does a head that the config names. Anything else is quantised only if a
    checkpoint's tensors are.
    """
    scheme = scheme.renamed(model.own_name)
    forms = []
    for name, module in model.named_modules():
        weights: list[Weight]
        if isinstance(module, Experts):
            stored_name = f"{name}.0.up_proj"
            weights = [module.gate_up_proj, module.down_proj]
        elif isinstance(module, Linear):
            stored_name = module.part_names(name)[0]
            weights = [module.matrix]
        else:
            continue
        for weight in weights:
            if not weight.is_deferred or weight.is_elsewhere:
                continue
            declared = Declared(weight)
            if name.startswith("layers.") or (name == "lm_head" and scheme.rule(name)):
                is_expert = isinstance(module, Experts)
                form = scheme.form(stored_name, weight.shard.columns.whole, is_expert)
                declared = Declared(weight, form, scheme.activations(stored_name, is_expert))
            forms.append(declared)
    return forms


def quantise_at_load(model: Decoder, scheme: Scheme) -> None:
    """If the scheme quantises at load, tell each weight what to round to, both when it is loaded and in updates."""
    if scheme.is_at_load:
        for declared in declared_forms(model, scheme):
            declared.weight.quantise_to = declared.form
