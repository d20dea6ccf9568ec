"""Runs transformers' own model object as one piece, on tritium's paged attention. It serves what cannot be traced."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from tritium.batch.tables import Step
from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.fallback.attention import (
    PROBING,
    RUNNING,
    AttentionCall,
    PagedAttention,
    attending,
    cache_groups,
    longest_independent_context,
)
from tritium.models.fallback.transformers_model import quietly
from tritium.models.layers.caches import Context, Pools
from tritium.models.model import Model, RunLayer, run_layer
from tritium.models.setup import ModelSetup


class _Finished(Exception):
    """Raised to return the backbone's output early, since the head would compute logits for every token."""


class WholeModel(Model):
    """Wraps a transformers model, with its own weights, so that the engine can run it as a single layer."""

    tasks = ("generate", "embed")
    is_fallback = True
    capturable = False  # transformers' code may read tensors on the host
    backbone: nn.Module  # the module that gives the final hidden states

    def __init__(self, config: Any, kernels: Kernels, setup: ModelSetup, network: Any) -> None:
        super().__init__(config, kernels, setup)
        self.network = network.requires_grad_(False)
        self.weight_bytes = sum(weight.nbytes for weight in self.parameters())
        self._probe(kernels, setup.max_len)
        self.attentions = [PagedAttention(kernels, group) for group in self.layer_groups]  # type: ignore[arg-type]
        self.group_numbers = [self.groups.index(group) for group in self.layer_groups]

    @classmethod
    def longest(cls, config: Any) -> int:
        return longest_independent_context(config)

    def forward(self, step: Step, caches: Sequence[Pools], run: RunLayer = run_layer) -> Tensor:
        """Run transformers' backbone on a step, and return the hidden states [tokens, hidden]."""
        layers = zip(self.attentions, self.group_numbers, caches, strict=True)

        def attend(call: AttentionCall) -> Tensor:
            attention, group_number, cache = next(layers)
            return attention(call.query, call.key, call.value, call.sinks, _context(step, group_number), cache)

        def stop(module: nn.Module, args: Any, output: Any) -> None:
            raise _Finished(output[0])

        try:
            with attending(attend), self.backbone.register_forward_hook(stop):
                self._call(step.input_ids.long(), step.positions[0].long())
        except _Finished as finished:
            hidden = finished.args[0]
            return hidden[0]
        raise AssertionError("the backbone did not run")

    def head(self, hidden: Tensor) -> Tensor:
        """Return the logits of hidden states, by all that the model does after its backbone, scales and caps too."""
        output = replace(self.backbone_output, last_hidden_state=hidden[None])
        with patch.object(self.backbone, "forward", lambda *args, **kwargs: output):
            ids = torch.zeros(len(hidden), dtype=torch.long, device=hidden.device)
            return self._call(ids, ids).logits[0].to(self.dtype).contiguous()

    def _call(self, ids: Tensor, positions: Tensor, **more: Any) -> Any:
        return self.network(input_ids=ids[None], position_ids=positions[None], use_cache=False, **more)

    def _probe(self, kernels: Kernels, max_len: int) -> None:
        """Run a few tokens, to find the calls to attention and the backbone module that makes them."""
        outputs: dict[nn.Module, Any] = {}
        calls: list[AttentionCall] = []
        ids = torch.arange(3, device=kernels.device)

        def attend(call: AttentionCall) -> Tensor:
            calls.append(call)
            return call.query.new_zeros(call.result_shape)

        def keep_output(module: nn.Module, args: Any, output: Any) -> None:
            outputs[module] = output

        with quietly(), attending(attend), ExitStack() as hooks, torch.no_grad():
            for module in list(self.network.modules())[1:]:
                hooks.enter_context(module.register_forward_hook(keep_output))
            self.network.set_attn_implementation(PROBING)
            self._call(ids + 5, ids, attention_mask=torch.ones_like(ids)[None])
            self.network.set_attn_implementation(RUNNING)
        self.layer_groups = cache_groups(calls, kernels, len(ids), max_len)
        self.attention_modules = [call.module for call in calls]

        backbones = [module for module, output in outputs.items() if hasattr(output, "last_hidden_state")]
        if not backbones:
            raise InputError("it has no backbone that gives hidden states")
        # Outer modules finish last. This bypasses `Module.__setattr__`, since it is a part of the network already.
        vars(self)["backbone"] = backbones[-1]
        self.backbone_output = outputs[backbones[-1]]
        self.hidden_size = self.backbone_output.last_hidden_state.shape[-1]


def _context(step: Step, group_number: int) -> Context:
    """Return a step as the caches of one group see it."""
    return Context(
        cos_sin=None,
        slots=step.slots[group_number],
        page_ids=step.page_ids[group_number],
        rows=step.rows,
        query_starts=step.query_starts,
        seq_lens=step.seq_lens,
        uniform=step.uniform,
        positions=step.positions[0],
        tree=step.tree,
    )
