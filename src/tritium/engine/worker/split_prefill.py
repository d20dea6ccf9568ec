"""A prefill in parts, for `enable_pdmux`: each part runs a few of the layers, and decode steps run between them."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tritium.batch.tables import Step

WHOLE = (1, 1)  # the `Plan.part` of a step that is not split


def layers_of_part(part: tuple[int, int], num_layers: int) -> range:
    """Return the layers of the whole model that a part runs."""
    number, num_parts = part
    return range((number - 1) * num_layers // num_parts, number * num_layers // num_parts)


def copy_step(step: Step) -> Step:
    """Return a copy of a step that outlasts the steps between its parts.

    Those rewrite the argument buffers, but not these rows' pages and tokens, so the two tables are not copied.
    """

    def copy(tensor: Tensor) -> Tensor:
        if tensor is step.page_ids or tensor is step.tokens:
            return tensor
        # The strides are kept, since kernels specialise on them.
        empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
        return empty.copy_(tensor)

    return tree_map_only(Tensor, copy, step)
