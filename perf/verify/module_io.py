"""Records the inputs and outputs of transformers' modules, with tokens as their first axis."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Routing(NamedTuple):
    """The experts that a router has chosen for each token, and their weights."""

    experts: Tensor  # [tokens, k]
    weights: Tensor  # [tokens, k]


def by_token(value: Any, num_tokens: int) -> Tensor | None:
    """Return the first tensor of a module's inputs or outputs as [tokens, ...], or None if it has no such form."""
    while isinstance(value, tuple | list) and value:
        value = value[0]
    if not isinstance(value, Tensor):
        return None
    has_batch_axis = value.shape[:2] == (1, num_tokens) and (num_tokens > 1 or value.ndim > 2)
    if has_batch_axis:
        return value[0]
    return value if value.shape[:1] == (num_tokens,) else None


def routing_of(args: tuple[Any, ...]) -> Routing | None:
    """Return the routing, if `args` are those of a module of experts: hidden states, experts and their weights."""
    if len(args) < 3 or not all(isinstance(arg, Tensor) and arg.ndim == 2 for arg in args[:3]):
        return None
    _, experts, weights = args[:3]
    if experts.shape != weights.shape or experts.is_floating_point():
        return None
    return Routing(experts, weights)


class ModuleRecorder:
    """Forward hooks that keep a copy of what enters and leaves each module, in one pass over `num_tokens` tokens."""

    def __init__(self, num_tokens: int) -> None:
        self.num_tokens = num_tokens
        self.num_calls = Counter[str]()
        self.tensors: dict[str, Tensor] = {}
        # One module's output is the next one's input, so a tensor is copied once, and known again by its address.
        self.copies: dict[tuple[Any, ...], Tensor] = {}
        self.originals: list[Tensor] = []  # held so that no other tensor gets the same address

    def enter(self, path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Keep a module's input, and its routing if it has one."""
        self.num_calls[path] += 1
        self._keep(f"{path}/in", self._with_heads_joined(module, args or kwargs.get("hidden_states")))
        if routing := routing_of(args):
            self._keep(f"{path}/experts", routing.experts)
            self._keep(f"{path}/weights", routing.weights)

    def leave(self, path: str, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        """Keep a module's output."""
        output = _as_in_later_releases(module, args, output)
        kind = type(module).__name__
        if kind == "Llama4Router":  # its experts get no routing: each runs on every token, times a score that may be 0
            scores, output = output[:2]
            experts = output.topk(module.top_k).indices
            experts_path = f"{path.removesuffix('router')}experts"
            self._keep(f"{experts_path}/experts", experts)
            self._keep(f"{experts_path}/weights", scores.gather(1, experts))
        elif kind == "Llama4TextExperts":
            output = output.unflatten(0, (-1, self.num_tokens)).sum(0)
        self._keep(f"{path}/out", self._with_heads_joined(module, output))

    def recorded(self) -> dict[str, Tensor]:
        """Return the tensors of the modules that ran once. A module that ran twice has no single input."""
        return {key: tensor for key, tensor in self.tensors.items() if self.num_calls[key.partition("/")[0]] == 1}

    def _with_heads_joined(self, module: nn.Module, value: Any) -> Any:
        """Turn a gated norm's [tokens * heads, dim] into [tokens, heads * dim]. Leave any other value as it is."""
        if not type(module).__name__.endswith("NormGated"):
            return value
        first = value[0] if isinstance(value, tuple) else value
        if first.ndim == 2 and len(first) % self.num_tokens == 0:
            return first.reshape(self.num_tokens, -1)
        return value

    def _keep(self, key: str, value: Any) -> None:
        """Store a copy of a value under `key`, if it is a tensor with a row for each token."""
        tensor = by_token(value, self.num_tokens)
        if tensor is None:
            return
        identity = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor._version)
        if identity not in self.copies:
            self.originals.append(tensor)
            self.copies[identity] = tensor.clone(memory_format=torch.contiguous_format)
        self.tensors[key] = self.copies[identity]


def _as_in_later_releases(module: Any, args: tuple[Any, ...], output: Any) -> Any:
    """Return a module's output, with the differences of transformers 5.17 undone.

    There LongCat's router gives no logits, and its experts module also adds the identity experts, which return their
    input. Granite's router gives its logits last.
    """
    kind = type(module).__name__
    if kind == "LongcatFlashTopkRouter" and len(output) == 2:
        return nn.functional.linear(args[0].flatten(0, -2).float(), module.classifier.weight.float())
    if kind == "GraniteMoeHybridTopKRouter" and not output[0].is_floating_point():
        return output[-1]
    if kind == "LongcatFlashExperts" and hasattr(module, "identity_expert"):
        hidden, experts, weights = args
        return module.forward(hidden, experts, weights.where(experts < module.num_routed_experts, 0))
    return output
