"""Fills a model with random weights, for `load_format="dummy"`, benchmarks and checks."""

import torch
from torch import Tensor, nn

from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Inputs
from tritium.models.decoder import Decoder
from tritium.models.layers.linear import Linear
from tritium.models.layers.moe.mixture import MoE
from tritium.models.layers.norm import LayerNorm, RMSNorm
from tritium.models.loading.matching import layers_of, record_ties
from tritium.models.loading.quantised.declared import declared_forms, quantise_at_load
from tritium.models.loading.quantised.schemes import Scheme
from tritium.models.model import Model
from tritium.models.weights.formats.unquantised import Unquantised
from tritium.models.weights.weight import Weight


def load_random(model: Model, scheme: Scheme | None, kernels: Kernels, seed: int, dtype: torch.dtype | None) -> None:
    """Give a model random values, rounded to the checkpoint's `dtype`. On the meta device, only set their types."""
    record_ties(model)
    if scheme and isinstance(model, Decoder):
        _load_random_codes(model, scheme, kernels, seed)
    if kernels.device.type != "meta":
        _randomise_floats(model, kernels.device, seed, dtype or torch.bfloat16)


def _load_random_codes(model: Decoder, scheme: Scheme, kernels: Kernels, seed: int) -> None:
    """Give each unallocated weight random quantised values, of the type (`Form`) that the config declares."""
    is_meta = kernels.device.type == "meta"
    # The meta device has no generator, so that is made on the CPU.
    inputs = Inputs(torch.device("cpu") if is_meta else kernels.device, kernels.dtype, True, seed, is_meta)
    inputs.device = kernels.device
    quantise_at_load(model, scheme)
    for weight, form, activations in declared_forms(model, scheme):
        weight.load_random(form, inputs, activations)


def _randomise_floats(model: Model, device: torch.device, seed: int, stored_dtype: torch.dtype) -> None:
    """Fill everything that is not quantised with values that keep activations in range."""
    generator = torch.Generator(device).manual_seed(seed)
    for name, module in layers_of(model):
        if name.startswith("network"):  # transformers fills its own
            continue
        for tensor in _unfilled_tensors(module):
            if isinstance(module, RMSNorm | LayerNorm):
                tensor.fill_(1 if tensor is module.weight else 0)
            elif isinstance(module, MoE) and not tensor.is_floating_point():
                tensor.random_(module.count, generator=generator)
            elif not tensor.is_floating_point():
                tensor.zero_()
            elif not tensor.is_meta and tensor.ndim:  # a lone number, such as a bound, keeps its initial value
                tensor.normal_(std=tensor.shape[-1] ** -0.5, generator=generator)
                tensor.copy_(tensor.to(stored_dtype))
        if isinstance(module, Linear):
            module.clear_unstored_bias(name)


def _unfilled_tensors(module: nn.Module) -> list[Tensor]:
    """Return the values of a module's unquantised weights, then its own parameters."""
    formats = [child.format for child in module.children() if isinstance(child, Weight)]
    matrices = [weight_format.values for weight_format in formats if isinstance(weight_format, Unquantised)]
    return [*matrices, *module.parameters(recurse=False)]
