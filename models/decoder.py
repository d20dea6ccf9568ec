"""The shape of a language model: `embed`, `layers` and `head`, over a carry of token-axis tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tritium.batch.tables import Step, TokenInput
from tritium.errors import InputError
from tritium.kernels.dispatch import Kernels
from tritium.kernels.gather import gather_rows
from tritium.models.layers import Attention, Cache, Context, Embedding, Linear, RMSNorm
from tritium.models.rope import cos_sin_table

Carry = tuple[Tensor, ...]
RunLayer = Callable[[nn.Module, Carry, Context, Cache], Carry]


def run_layer(layer: nn.Module, carry: Carry, context: Context, cache: Cache) -> Carry:
    return layer(*carry, context, cache)


class Decoder(nn.Module):
    """A family supplies `make_layer`. Its modules bear their names in the checkpoint."""

    def __init__(self, config: Any, kernels: Kernels, context_length: int) -> None:
        super().__init__()
        if windowed := set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
            raise InputError(f"layer_types has {windowed.pop()!r}; only full attention is supported")
        hidden, vocab = config.hidden_size, config.vocab_size
        self.embed_tokens = Embedding(kernels, vocab, hidden)
        self.layers = nn.ModuleList(self.make_layer(config, kernels) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(kernels, hidden, config.rms_norm_eps)
        tied_to = self.embed_tokens.weight if config.tie_word_embeddings else None
        self.lm_head = Linear(kernels, hidden, vocab, tied_to=tied_to)

        self.weight_bytes = sum(weight.nbytes for weight in self.parameters())  # as loaded, before any packing
        self.layer_groups = [module.group for module in self.modules() if isinstance(module, Attention)]
        self.groups = list(dict.fromkeys(self.layer_groups))
        self.inputs = [TokenInput("input_embeds", (hidden,), kernels.dtype)]
        self.cos_sin = cos_sin_table(config, self.groups[0].head_dim, context_length, kernels.device)
        self.gather = kernels.bind(gather_rows)

    def make_layer(self, config: Any, kernels: Kernels) -> nn.Module:
        """A layer, which maps (*carry, context, cache) to the next carry."""
        raise NotImplementedError

    def checkpoint_name(self, name: str) -> str:
        return name if name.startswith("lm_head.") else f"model.{name}"

    def embed(self, step: Step) -> Carry:
        hidden = self.embed_tokens(step.input_ids, step.inputs["input_embeds"])
        return hidden, torch.zeros_like(hidden)

    def forward(self, step: Step, caches: Sequence[Cache], run: RunLayer = run_layer) -> Tensor:
        """The final hidden states [tokens, hidden]."""
        cos_sin = self.gather(self.cos_sin, step.positions[0], None)
        layout = step.rows, step.query_starts, step.seq_lens, step.uniform
        contexts = {
            group: Context(cos_sin, step.slots[i], step.page_ids[i], *layout) for i, group in enumerate(self.groups)
        }
        carry = self.embed(step)
        for layer, group, cache in zip(self.layers, self.layer_groups, caches, strict=True):
            carry = run(layer, carry, contexts[group], cache)
        return self.norm(*carry)[0]

    def head(self, hidden: Tensor) -> Tensor:
        """Logits [count, vocab] for final hidden states."""
        return self.lm_head(hidden)
