"""The C++ implementations of the matrix products with unquantised weights. linear.h describes their packed form."""

from enum import IntEnum
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from tritium.kernels.linear.op import linear
from tritium.kernels.linear.triton_kernels import wide_linear
from tritium.kernels.moe.expert_linear import expert_linear
from tritium.kernels.native.arguments import optional_rows_of, rows_of
from tritium.kernels.native.huge_pages import empty_on_huge_pages
from tritium.kernels.native.library import call, empty, loaded
from tritium.kernels.native.ops import activate, implements
from tritium.kernels.runtime.language import cdiv


class Format(IntEnum):
    """What the lines of a panel hold, as linear.h numbers it."""

    BFLOAT16 = 0
    FLOAT16 = 1
    FLOAT32 = 2
    PAIRS = 3


class _LineLayout(NamedTuple):
    """The type of a line's values, and their order as axes for einops."""

    dtype: torch.dtype
    axes: str
    step_inputs: int = 1


_LINE_LAYOUTS = {
    Format.BFLOAT16: _LineLayout(torch.bfloat16, "input lane half"),
    Format.FLOAT16: _LineLayout(torch.float16, "input half lane"),
    Format.FLOAT32: _LineLayout(torch.float32, "input half lane"),
    Format.PAIRS: _LineLayout(torch.bfloat16, "half lane input", step_inputs=2),
}


class Panels(NamedTuple):
    """A packed weight. A panel holds the weights of a few neighbouring outputs, input by input."""

    words: Tensor  # the panels' bytes, as int32
    format: Format
    outputs: int
    inputs: int
    dtype: torch.dtype  # that of the weight before it was packed, and of the rows that it multiplies

    def plain(self) -> Tensor:
        """Return the weight [matrices, outputs, inputs], exactly as it was before it was packed."""
        panel = loaded(self.dtype).panel
        layout = _LINE_LAYOUTS[self.format]
        steps = cdiv(self.inputs, layout.step_inputs)
        pattern = f"(panel step {layout.axes}) -> panel half lane step input"
        sizes = {"step": steps, "input": layout.step_inputs, "half": 2, "lane": panel // 2}
        rows = rearrange(self.words.view(layout.dtype), pattern, **sizes)
        weight = torch.empty(rows.shape, dtype=self.dtype).copy_(rows)
        padded = weight.view(-1, cdiv(self.outputs, panel) * panel, steps * layout.step_inputs)
        return padded[:, : self.outputs, : self.inputs].contiguous()


def _choose_format(weight: Tensor) -> Format:
    """Return the narrowest format that holds every value of a contiguous weight exactly."""
    if weight.dtype == torch.bfloat16:
        return Format.PAIRS if loaded(weight.dtype).instructions.has_bf16 else Format.BFLOAT16
    misfits = torch.zeros(1, dtype=torch.int32)  # gets a bit for each format that would change a value
    call("survey", weight.dtype, weight.numel(), (weight, misfits), (weight.numel(),))
    for weight_format in (Format.BFLOAT16, Format.FLOAT16):
        if not int(misfits) & (1 << weight_format):
            return weight_format
    return Format.FLOAT32


def pack_panels(weight: Tensor) -> Panels:
    """Pack a weight [outputs, inputs], or one such matrix for each expert."""
    weight = weight.contiguous()
    outputs, inputs = weight.shape[-2:]
    matrices = weight.shape[:-2].numel()
    weight_format = _choose_format(weight)
    layout = _LINE_LAYOUTS[weight_format]
    panel = loaded(weight.dtype).panel
    padded_outputs = cdiv(outputs, panel) * panel
    padded_inputs = cdiv(inputs, layout.step_inputs) * layout.step_inputs
    num_bytes = matrices * padded_outputs * padded_inputs * layout.dtype.itemsize
    words = empty_on_huge_pages(num_bytes // 4, dtype=torch.int32)
    call("pack", weight.dtype, weight.numel(), (weight, words), (weight_format, matrices, outputs, inputs))
    return Panels(words, weight_format, outputs, inputs, weight.dtype)


def _multiply(
    x: Tensor, weight: Panels, bias: Tensor | None, out: Tensor,
    order: Tensor | None = None, starts: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Fill `out` with the products, and return it. Only experts have `order` and `starts`."""
    words, weight_format, outputs, inputs, dtype = weight
    num_rows = out.numel() // outputs
    num_matrices = 1 if starts is None else len(starts) - 2
    rows_per_input = 1 if starts is None else out.shape[1] // x.shape[1]
    tensors = (rows_of(x, inputs, dtype), words, optional_rows_of(bias, outputs, dtype), out, order, starts)
    sizes = (num_rows, num_matrices, rows_per_input, weight_format, outputs, inputs, out.dtype != dtype)
    call("linear", dtype, num_rows * outputs * inputs, tensors, sizes)
    return out


@implements(linear, pack=pack_panels)
def _linear(x: Tensor, weight: Panels, bias: Tensor | None) -> Tensor:
    return _multiply(x, weight, bias, empty(*x.shape[:-1], weight.outputs, dtype=weight.dtype))


@implements(expert_linear, pack=pack_panels)
def _expert_linear(
    x: Tensor, weight: Panels, bias: Tensor | None, order: Tensor, starts: Tensor, gate: str, limit: float, alpha: float
) -> Tensor:
    """Multiply each (token, choice) pair by its expert's matrix, and apply the gate, if any, in a second call."""
    out = empty(len(x), len(order) // len(x), weight.outputs, dtype=weight.dtype)
    _multiply(x, weight, bias, out, order, starts)
    return activate(out, gate, True, limit, alpha) if gate else out


@implements(wide_linear)
def _wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    dtype = weight.dtype
    out = empty(*x.shape[:-1], outputs, dtype=torch.float32)
    tensors = (rows_of(x, inputs, dtype), weight.contiguous(), optional_rows_of(bias, outputs, dtype), out)
    call("wide_linear", dtype, out.numel() * inputs, tensors, (x.numel() // inputs, outputs, inputs))
    return out


@implements(wide_linear, name="panels", pack=pack_panels, preferred=True)
def _packed_wide_linear(x: Tensor, weight: Panels, bias: Tensor | None) -> Tensor:
    """For a head, which is large enough to be worth packing."""
    return _multiply(x, weight, bias, empty(*x.shape[:-1], weight.outputs, dtype=torch.float32))
