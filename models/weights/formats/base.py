"""`WeightFormat`, the base class of the formats in which a weight can lie in memory.

A `Block` is a run of a weight's rows, as read from a checkpoint or an update.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.weights.blocks import Block


class Copy(NamedTuple):
    """A copy into a tensor of the running model that has not been made yet."""

    target: Tensor
    source: Tensor

    def run(self) -> None:
        self.target.copy_(self.source)


class StagedUpdate(NamedTuple):
    """A checked change to one weight, ready to be made between two steps."""

    copies: list[Copy]  # in place, so that graphs stay valid
    # For a change that cannot be made in place: returns the format that takes over. Only a CPU's formats may need
    # this, because only a CPU's graphs are recorded again after an update.
    replace: Callable[[], "WeightFormat"] | None = None


class NormInputs(NamedTuple):
    """The arguments of an `add_rms_norm` that has not run yet, for a product that does it on the way."""

    x: Tensor
    residual: Tensor
    weight: Tensor
    eps: float


class WeightFormat(nn.Module):
    """The tensors that hold one weight's values, and the op that multiplies by them.

    A subclass implements `multiply`, `holds`, `copies` and `describe`, and so can be both loaded and updated. Its
    tensors must be parameters, with the experts along the first axis: that is how memory release, expert rebalancing
    and `weight_bytes` find them.
    """

    def __init__(self, kernels: Kernels, shape: tuple[int, ...]) -> None:
        """`shape` is that of the weight that the tensors stand for: [outputs, inputs] or [experts, outputs, inputs]."""
        super().__init__()
        self.kernels = kernels
        self.shape = shape

    def multiply(self, x: Tensor, bias: Tensor | None, *routing: Any) -> Tensor:
        """Return x times the weight, plus the bias. `routing` is the rest of `expert_linear`'s arguments."""
        raise NotImplementedError

    def takes_norm(self, x: Tensor) -> bool:
        """Return whether `multiply_normed` should replace the norm of x [tokens, inputs] and `multiply`."""
        return False

    def multiply_normed(self, norm: NormInputs, bias: Tensor | None, gated: bool) -> tuple[Tensor, Tensor]:
        """Return the product with the normalised sum, through `silu_gate` if `gated`, and the sum itself."""
        raise NotImplementedError

    def takes_gate(self, gate_up: Tensor) -> bool:
        """Return whether `multiply_gated` should replace `silu_gate` and `multiply`. Only len(gate_up) may matter."""
        return False

    def multiply_gated(self, gate_up: Tensor, bias: Tensor | None) -> Tensor:
        """Return the product with `silu_gate` of gate_up [tokens, 2 * inputs]."""
        raise NotImplementedError

    def holds(self, block: Block) -> bool:
        """Return whether the block is encoded as this format's tensors are."""
        raise NotImplementedError

    def copies(self, block: Block) -> list[Copy]:
        """Return the copies that put a block, which the format `holds`, in its place."""
        raise NotImplementedError

    def describe(self) -> str:
        """Return how the values are encoded, for messages."""
        raise NotImplementedError

    def as_tensor(self) -> Tensor:
        """Return the weight as a tensor of floats or, if the format has none, a placeholder of its shape."""
        return placeholder(self.shape, self.kernels.dtype, next(self.parameters()).device)

    def pack(self, family: str) -> "WeightFormat":
        """Return the format to use once loading is over. `family` is the product's key in the tuning tables."""
        return self

    def write(self, block: Block) -> None:
        """Put a block in its place now, while the model is being loaded."""
        for copy in self.copies(block):
            copy.run()

    def stage_update(self, blocks: Sequence[Block]) -> StagedUpdate:
        """Prepare to replace some rows. This may fail, and must change nothing that a step reads."""
        self.check_holds(blocks)
        return StagedUpdate([copy for block in blocks for copy in self.copies(block)])

    def check_holds(self, blocks: Sequence[Block]) -> None:
        """Refuse an update whose blocks are in another format. Graphs and compiled kernels are made for this one."""
        for block in blocks:
            if not self.holds(block):
                raise InputError(
                    f"tensor {block.name} is {block.describe_format()}, and the model that is running has it "
                    f"{self.describe()}; an update cannot change a weight's format"
                )


def placeholder(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a tensor that has a shape but takes no memory. It is NaN, so that a product with it cannot go unseen."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)
