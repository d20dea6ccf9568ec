"""The formats of the embedding and the head on a CPU: small in a quantised model, and with precise logits."""

import torch
from torch import Tensor

from tritium.kernels.linear.integer import can_multiply
from tritium.kernels.linear.triton_kernels import wide_linear
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.decoder import Decoder
from tritium.models.layers.embedding import Embedding
from tritium.models.layers.linear import Linear
from tritium.models.loading.quantised.schemes import Scheme
from tritium.models.weights.formats.integer import HEAD_FORM, RoundedHead
from tritium.models.weights.formats.narrow import Narrow, is_exact_in
from tritium.models.weights.formats.unquantised import Unquantised
from tritium.models.weights.slots import frozen
from tritium.models.weights.weight import WeightLayer


def narrow_vocabulary(model: Decoder, kernels: Kernels, dtype: torch.dtype) -> None:
    """Put the embedding and the head back in the checkpoint's 16-bit `dtype`, where that changes no value.

    In float32, or with a packed copy for a tied head, these two could outweigh all the quantised layers.
    """
    embedding = getattr(model, "embed_tokens", None)
    if not kernels.is_native or dtype.itemsize != 2 or not isinstance(embedding, Embedding):
        return
    narrowed: dict[Tensor, Tensor] = {}  # by the float32 parameter, so that a tied head stays tied
    for layer in embedding, getattr(model, "lm_head", None):
        if not isinstance(layer, WeightLayer) or layer.matrix.is_elsewhere:
            continue
        if not isinstance(layer.matrix.format, Unquantised):
            continue
        values = layer.weight
        if values not in narrowed and (values.is_meta or is_exact_in(dtype, values)):
            narrowed[values] = frozen(values.to(dtype))
        if values in narrowed:
            layer.matrix.format = Narrow(kernels, narrowed[values])


def round_head(model: Decoder, kernels: Kernels, scheme: Scheme) -> None:
    """Round the head to int8, if the layers are rounded to integers at load and have int8 inputs.

    In 16 bits, a small model's head would take as long as all its layers. A tied embedding keeps its own values.
    """
    head = getattr(model, "lm_head", None)
    if not (kernels.int8_activations and scheme.is_at_load and scheme.has_integer_weights):
        return
    if not isinstance(head, Linear) or not model.is_last or not isinstance(head.matrix.format, Unquantised):
        return
    if can_multiply(HEAD_FORM, *head.matrix.shape):
        head.matrix.format = RoundedHead(kernels, head.weight)


def widen_logits(model: Decoder, kernels: Kernels) -> None:
    """Let a bfloat16 head give its sums in float32. Rounding them would add much to the logprobs' error."""
    head = getattr(model, "lm_head", None)
    if not kernels.is_native or kernels.dtype != torch.bfloat16 or not isinstance(head, Linear):
        return
    if type(head.matrix.format) is Unquantised and not head.matrix.is_elsewhere:
        head.matrix.format = Unquantised(kernels, head.weight, kernels.bind(wide_linear))
