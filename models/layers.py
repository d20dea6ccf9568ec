"""The building blocks of model files that know nothing of a step: embeddings, products, norms and MLPs."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritium.errors import unknown_name
from tritium.kernels.activation import ACTIVATIONS, activation
from tritium.kernels.dispatch import Kernels
from tritium.kernels.gated_activation import silu_gate
from tritium.kernels.gather import gather_rows
from tritium.kernels.linear import linear, linear_family
from tritium.kernels.linear_triton import gated_linear
from tritium.kernels.norm import add_layer_norm, add_rms_norm, rms_norm

# transformers' names for the activations that the kernels have.
_ACTIVATIONS = {name: name for name in ACTIVATIONS} | {"swish": "silu", "gelu_python": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh")
# Up to here a launch costs about as much as an activation, so a GPU's tables may fuse it into its product.
_FUSED_TOKENS = 16


class Slot(NamedTuple):
    """Where a checkpoint's tensor goes. A module with a method `slots(name)` yields its own; others get one for each
    parameter."""

    name: str
    target: Tensor  # a parameter or a view of one, with as many elements as the stored tensor
    shape: tuple[int, ...]  # as stored
    convert: Callable[[Tensor], Tensor] = lambda stored: stored


def parameter(kernels: Kernels, *shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    """An unfilled weight: the loader fills every one, or fails."""
    return nn.Parameter(torch.empty(shape, dtype=dtype or kernels.dtype, device=kernels.device), requires_grad=False)


def activation_kind(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise unknown_name("activation", name, _ACTIVATIONS, suggest=False)
    return _ACTIVATIONS[name]


class Embedding(nn.Module):
    """Rows of a table, times `scale`. A negative id takes its row of `supplied`, as it is."""

    def __init__(self, kernels: Kernels, count: int, width: int, scale: float = 1.0) -> None:
        super().__init__()
        self.weight, self.gather = parameter(kernels, count, width), kernels.bind(gather_rows)
        self.scale = torch.tensor(scale, dtype=kernels.dtype).item()  # transformers rounds it too

    def forward(self, ids: Tensor, supplied: Tensor | None = None) -> Tensor:
        rows = self.gather(self.weight, ids, supplied)
        return rows if self.scale == 1 else torch.where(ids[:, None] < 0, rows, rows * self.scale)


class Linear(nn.Module):
    """`outputs` may map the names of sibling modules in the checkpoint to their widths, to fuse them in that order.

    With `transposed`, the checkpoint has the weight as [inputs, outputs].
    """

    def __init__(
        self,
        kernels: Kernels,
        inputs: int,
        outputs: int | Mapping[str, int],
        bias: bool = False,
        *,
        transposed: bool = False,
        tied_to: nn.Parameter | None = None,
    ) -> None:
        super().__init__()
        self.parts, self.transposed = {} if isinstance(outputs, int) else dict(outputs), transposed
        width = outputs if isinstance(outputs, int) else sum(outputs.values())
        self.weight = parameter(kernels, width, inputs) if tied_to is None else tied_to
        self.bias = parameter(kernels, width) if bias else None
        self.multiply = kernels.bind(linear)
        self.unbiased: tuple[str, ...] = ()  # the parts for which the checkpoint has no bias

    def part_names(self, name: str) -> list[str]:
        """The modules of the checkpoint that this one stands for, given its own name."""
        return ["".join([*name.rpartition(".")[:2], part]) for part in self.parts] or [name]

    def slots(self, name: str) -> Iterator[Slot]:
        for leaf, whole in self.named_parameters():
            for part, rows in zip(
                self.part_names(name), whole.split([*self.parts.values()] or len(whole)), strict=True
            ):
                target = rows.t() if self.transposed else rows
                if leaf == "bias" and part.endswith(self.unbiased):
                    target.zero_()
                else:
                    yield Slot(f"{part}.{leaf}", target, target.shape)

    def pack(self, kernels: Kernels) -> None:
        """Once loaded, hand the weight to dispatch, which may keep it in a faster form and drop this one."""
        self.multiply, weight = kernels.adopt(linear, self.weight, linear_family(self.weight, self.bias))
        if weight is not self.weight:
            self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, self.weight, self.bias)


class RMSNorm(nn.Module):
    """`norm(x)` is x normalised. `norm(x, residual)` adds the two, and returns the sum normalised and the sum.

    The scale is the stored weight plus `offset`, and is then kept in float32.
    """

    def __init__(self, kernels: Kernels, width: int, eps: float, *, offset: float = 0.0) -> None:
        super().__init__()
        self.weight = parameter(kernels, width, dtype=torch.float32 if offset else None)
        self.eps, self.offset, self.norm, self.add_norm = (
            eps,
            offset,
            kernels.bind(rms_norm),
            kernels.bind(add_rms_norm),
        )

    def slots(self, name: str) -> Iterator[Slot]:
        yield Slot(f"{name}.weight", self.weight, self.weight.shape, lambda stored: stored.float() + self.offset)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None:
            return self.norm(x, self.weight, self.eps)
        return self.add_norm(x, residual, self.weight, self.eps)


class LayerNorm(nn.Module):
    """It is called as `RMSNorm` is."""

    def __init__(self, kernels: Kernels, width: int, eps: float, *, bias: bool = True) -> None:
        super().__init__()
        self.weight, self.eps, self.add_norm = parameter(kernels, width), eps, kernels.bind(add_layer_norm)
        self.bias = parameter(kernels, width) if bias else torch.zeros_like(self.weight)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None:
            return self.add_norm(x, torch.zeros_like(x), self.weight, self.bias, self.eps)[0]
        return self.add_norm(x, residual, self.weight, self.bias, self.eps)


class MLP(nn.Module):
    """`up_proj`, an activation, `down_proj`."""

    def __init__(
        self, kernels: Kernels, hidden: int, width: int, act: str, *, bias: bool = False, transposed: bool = False
    ) -> None:
        super().__init__()
        self.up_proj = Linear(kernels, hidden, width, bias, transposed=transposed)
        self.down_proj = Linear(kernels, width, hidden, bias, transposed=transposed)
        self.kind, self.activate = activation_kind(act), kernels.bind(activation)

    def forward(self, x: Tensor, context: Any = None) -> Tensor:
        """It takes a context only so that a layer can call it and a mixture of experts alike."""
        return self.down_proj(self.activate(self.up_proj(x), self.kind, False))


class GatedMLP(nn.Module):
    """`gate_proj` activated, times `up_proj`, then `down_proj`. With `fused` the checkpoint has `gate_up_proj`."""

    def __init__(
        self, kernels: Kernels, hidden: int, width: int, act: str, *, bias: bool = False, fused: bool = False
    ) -> None:
        super().__init__()
        self.gate_up_proj = Linear(
            kernels, hidden, 2 * width if fused else {"gate_proj": width, "up_proj": width}, bias
        )
        self.down_proj = Linear(kernels, width, hidden, bias)
        kind = activation_kind(act)
        self.gate = kernels.bind(silu_gate if kind == "silu" else activation)
        self.how = () if kind == "silu" else (kind, True)
        may_fuse = kind == "silu" and kernels.runs_on.type == "cuda" and kernels.backend == "auto"
        self.small = kernels.bind(gated_linear) if may_fuse and not kernels.deterministic else None

    def forward(self, x: Tensor, context: Any = None) -> Tensor:
        # Compiled layers take any number of tokens, so they do not branch on it.
        if self.small and not torch.compiler.is_compiling() and len(x) <= _FUSED_TOKENS:
            return self.down_proj(self.small(x, self.gate_up_proj.weight, self.gate_up_proj.bias))
        return self.down_proj(self.gate(self.gate_up_proj(x), *self.how))
