"""bfloat16 products of many tokens on Intel's matrix unit, AMX, which torch reaches through oneDNN.

The weight is the one that linear.py has packed, so it takes no more memory. Each call unpacks it, a slice at a time.
"""

import torch
from torch import Tensor

from tritium.kernels.linear.op import linear
from tritium.kernels.native import instruction_sets, library
from tritium.kernels.native.arguments import optional_rows_of, rows_of
from tritium.kernels.native.products.linear import Panels, pack_panels

# From this key on, which is above 128 tokens, unpacking a weight takes a small part of the time that AMX saves.
_FEWEST_TOKENS = 256
_SLICE_BYTES = 16 << 20


def _unsupported(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu" or dtype != torch.bfloat16 or not instruction_sets.has_amx():
        return "amx needs bfloat16 and a CPU with AMX"
    return library.unsupported(device, dtype)


def _unpack(weight: Panels, start: int, stop: int) -> Tensor:
    """Return the weights of the outputs from `start`, which begins a panel, to `stop`, as [inputs, outputs]."""
    columns = library.empty(weight.inputs, stop - start, dtype=weight.dtype)
    library.call("unpack", weight.dtype, columns.numel(), (weight.words, columns), (start, stop - start, weight.inputs))
    return columns


@linear.implementation(
    "amx", unsupported=_unsupported, pack=pack_panels, displaces=lambda target, key: key.tokens >= _FEWEST_TOKENS
)
def _amx(x: Tensor, weight: Panels, bias: Tensor | None) -> Tensor:
    """oneDNN's product. Its sums depend on the batch, so deterministic inference does without it."""
    rows = rows_of(x, weight.inputs, weight.dtype).view(-1, weight.inputs)
    bias = optional_rows_of(bias, weight.outputs, weight.dtype)
    panel = library.loaded(weight.dtype).panel
    slice_width = max(_SLICE_BYTES // (2 * weight.inputs * panel), 1) * panel
    products = []
    for start in range(0, weight.outputs, slice_width):
        stop = min(start + slice_width, weight.outputs)
        columns = _unpack(weight, start, stop)
        products.append(rows @ columns if bias is None else torch.addmm(bias[start:stop], rows, columns))
    out = products[0] if len(products) == 1 else torch.cat(products, dim=1)
    return out.view(*x.shape[:-1], weight.outputs)
