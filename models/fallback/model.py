"""Runs any decoder that uses transformers' attention interface on tritium's paged attention.

transformers' code sees a step as one sequence with the tokens' own positions, and keeps no cache. Only attention may
look from one token to another. Each call to attention counts as a layer, and gets a paged KV cache.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from tritium.batch.tables import Step
from tritium.errors import InputError
from tritium.kernels.attention.op import Variant
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.fallback.transformers_model import quietly
from tritium.models.layers.attention.rope import longest_context, switch_length
from tritium.models.layers.attention.standard import KeysAndValues
from tritium.models.layers.caches import Pools
from tritium.models.model import Model, RunLayer, run_layer
from tritium.models.setup import ModelSetup

# transformers makes masks only for the second, which is used once, to learn what they would be.
_RUNNING, _PROBING = "tritium", "tritium_probe"
_UNDERSTOOD = {"scaling", "softcap", "s_aux", "sliding_window", "position_ids", "cache_position"}
_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


def _attention(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **more: Any) -> Any:
    """The attention function that transformers calls. It forwards to the running model's.

    query, key and value are [1, heads, tokens, dim], and the result is [1, tokens, heads, dim].
    """
    return _attend.get()(module, query, key, value, attention_mask, more), None


def _mask(q_length: int | None = None, *, kv_length: int, mask_function: Any, **more: Any) -> Tensor:
    """Return a placeholder mask that carries transformers' mask function, from which `_window` reads the window."""
    mask: Any = torch.zeros(1, 1, kv_length, kv_length, dtype=more.get("dtype"), device=more.get("device"))
    mask.rule = mask_function
    return mask


AttentionInterface.register(_RUNNING, _attention)
AttentionInterface.register(_PROBING, _attention)
AttentionMaskInterface.register(_PROBING, _mask)


class _Finished(Exception):
    """Raised to return the backbone's output early, since the head would compute logits for every token."""


class Fallback(Model):
    """Wraps a transformers model so that the engine can run it as it runs a native one."""

    tasks, capturable = ("generate", "embed"), False  # transformers' code may read tensors on the host

    layer_groups: list[KeysAndValues]

    def __init__(self, config: Any, kernels: Kernels, setup: ModelSetup, network: Any) -> None:
        super().__init__(config, kernels, setup)
        self.network, self.layer_groups = network.requires_grad_(False), []
        self.attention_modules: list[nn.Module] = []
        self.weight_bytes = sum(weight.nbytes for weight in self.parameters())
        self._probe(kernels, setup.max_len)
        self.store, self.style = self.layer_groups[0].bind_writer(kernels)
        self.readers = [(self.groups.index(group), group, group.bind(kernels)) for group in self.layer_groups]

    @classmethod
    def longest(cls, config: Any) -> int:
        """Return the context length. It ends where LongRoPE's long angles or chunked attention would begin.

        Past either, what transformers computes for a token depends on the other tokens in the step.
        """
        text = config.get_text_config()
        return min(filter(None, (longest_context(text), switch_length(text), getattr(text, "attention_chunk_size", 0))))

    def forward(self, step: Step, caches: Sequence[Pools], run: RunLayer = run_layer) -> Tensor:
        """Run transformers' backbone on a step, and return the hidden states [tokens, hidden]."""
        layers = zip(self.readers, caches, strict=True)

        def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, more: dict[str, Any]) -> Tensor:
            (index, group, read), cache = next(layers)
            heads = [F.pad(each[0].to(self.dtype), (0, group.head_dim - each.shape[-1])) for each in (q, k, v)]
            qkv = torch.cat([each.transpose(0, 1) for each in heads], 1).flatten(1)
            queries = self.store(qkv, None, step.slots[index], *cache, None, None, 0.0, *self.style)
            layout = step.page_ids[index], step.rows, step.query_starts, step.seq_lens, step.uniform
            out = read(queries, *cache, *layout, group.scale, *group.extras(more.get("s_aux"), tree=step.tree))
            return out[None, ..., : v.shape[-1]].to(q.dtype).contiguous()

        def stop(module: nn.Module, args: Any, output: Any) -> None:
            raise _Finished(output)

        try:
            with _attending(attend), self.backbone[0].register_forward_hook(stop):
                self._call(step.input_ids.long(), step.positions[0].long())
        except _Finished as finished:
            return finished.args[0][0][0]
        raise AssertionError("the backbone did not run")

    def head(self, hidden: Tensor) -> Tensor:
        """Return the logits of hidden states, by all that the model does after its backbone, scales and caps too."""
        output = replace(self.template, last_hidden_state=hidden[None])
        with patch.object(self.backbone[0], "forward", lambda *args, **kwargs: output):
            ids = torch.zeros(len(hidden), dtype=torch.long, device=hidden.device)
            return self._call(ids, ids).logits[0].to(self.dtype).contiguous()

    def _call(self, ids: Tensor, positions: Tensor, **more: Any) -> Any:
        return self.network(input_ids=ids[None], position_ids=positions[None], use_cache=False, **more)

    def _probe(self, kernels: Kernels, max_len: int) -> None:
        """Run a few tokens, to find the calls to attention and the backbone module that makes them."""
        outputs: dict[nn.Module, Any] = {}
        ids = torch.arange(3, device=kernels.device)

        def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, more: dict[str, Any]) -> Tensor:
            if (q.shape[0], q.shape[2], k.shape[2]) != (1, len(ids), len(ids)) or k.shape[1] != v.shape[1]:
                raise InputError("its keys are not one for each token")
            if extra := [name for name, value in more.items() if isinstance(value, Tensor) and name not in _UNDERSTOOD]:
                raise InputError(f"its attention takes `{extra[0]}`")
            variant = Variant.of(_window(mask, max_len), float(more.get("softcap") or 0), more.get("s_aux"))
            scale, dim = more.get("scaling"), max(k.shape[-1], v.shape[-1])
            scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
            self.layer_groups.append(KeysAndValues.of(kernels, q.shape[1], k.shape[1], dim + dim % 2, scale, variant))
            self.attention_modules.append(module)
            return q.new_zeros(1, len(ids), q.shape[1], v.shape[-1])

        with quietly(), _attending(attend), ExitStack() as hooks, torch.no_grad():
            for module in list(self.network.modules())[1:]:
                hooks.enter_context(module.register_forward_hook(lambda own, _, out: outputs.__setitem__(own, out)))
            self.network.set_attn_implementation(_PROBING)
            self._call(ids + 5, ids, attention_mask=torch.ones_like(ids)[None])
            self.network.set_attn_implementation(_RUNNING)
        if not self.layer_groups:
            raise InputError("it does not use transformers' attention interface")
        # Outer modules finish last. In a list, since it is a part of the network already.
        self.backbone = [module for module, output in outputs.items() if hasattr(output, "last_hidden_state")][-1:]
        if not self.backbone:
            raise InputError("it has no backbone that gives hidden states")
        self.template = outputs[self.backbone[0]]
        self.hidden_size = self.template.last_hidden_state.shape[-1]


@contextmanager
def _attending(attend: Callable[..., Tensor]) -> Iterator[None]:
    """Route transformers' calls to attention to `attend` within this block."""
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def _window(mask: Any, max_len: int) -> int:
    """Return the sliding window that a mask amounts to over the whole context, or 0 if it is plainly causal."""
    if not hasattr(mask, "rule"):
        raise InputError("it makes or changes its attention mask itself")
    keys = torch.arange(max_len, device="cpu" if mask.is_meta else mask.device)
    queries = keys[[0, *(min(3**power, max_len - 1) for power in range(14)), max_len - 1], None]
    seen = mask.rule(keys[0], keys[0], queries, keys[None]).expand(len(queries), -1)
    window = int(seen[-1].sum())
    if not seen.equal((keys <= queries) & (keys > queries - window)):
        raise InputError("its attention mask is neither causal nor a sliding window")
    return window if window < max_len else 0
