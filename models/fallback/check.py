"""Checks that the fallback computes a model correctly, by trying it at a tiny size before any weight is read."""

import re
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tritium.batch.tables import Step
from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.fallback.model import Fallback
from tritium.models.fallback.transformers_model import quietly
from tritium.models.layers.attention.standard import Cache
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.setup import ModelSetup
from tritium.models.tiny import tiny_network

_LENGTH = 24
# (sequence, start, stop) of each entry in each step: two prompts in chunks and in both orders, then a token each.
_STEPS = [[(0, 0, 14), (1, 0, 5)], [(1, 5, 23), (0, 14, 23)], [(0, 23, 24), (1, 23, 24)]]
_TOLERANCE = 1e-3


@torch.inference_mode()
def check_fallback(checkpoint: Checkpoint, config: Any) -> None:
    """Raise an error with the reason, unless two batched sequences get the logits that each gets alone."""
    if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not checkpoint.runs_code:
        raise InputError(f"transformers has no causal language model of type {config.model_type!r}")
    known = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type, ""), None)
    if known and not known._can_set_attn_implementation():
        raise InputError("it does not use transformers' attention interface")
    kinds = " ".join(map(str, getattr(config.get_text_config(), "layer_types", None) or ()))
    if re.search("mamba|linear_attention|conv|hybrid|recurrent", kinds):
        raise InputError("it has recurrent or convolutional layers")
    small, network = tiny_network(checkpoint, config, "generate")
    vocab = small.get_text_config().vocab_size
    ids = torch.randint(
        min(5, vocab - 1), max(vocab * 3 // 4, 6), (2, _LENGTH), generator=torch.Generator().manual_seed(0)
    )
    try:
        with quietly():
            expected = torch.cat([network(input_ids=each[None], use_cache=False).logits for each in ids])
            kernels = Kernels(torch.device("cpu"), torch.float32, "torch")
            model = Fallback(small, kernels, ModelSetup("generate", Fallback.longest(small), 2 * _LENGTH), network)
            got = _in_steps(model, kernels, ids)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"it fails on a packed step ({type(error).__name__}: {str(error)[:120]})") from error
    if got.shape[-1] != vocab:
        raise InputError(f"it gives {got.shape[-1]} logits for a vocabulary of {vocab}")
    if not (got - expected).abs().max() <= _TOLERANCE * expected.std():
        raise InputError("its tokens depend on each other, or on their place in a step, other than through attention")


def _in_steps(model: Fallback, kernels: Kernels, ids: torch.Tensor) -> torch.Tensor:
    """Return the logits [sequences, tokens, vocab] of `ids`, run as `_STEPS` says. Each sequence has one page."""
    caches = [Cache(*torch.zeros(2, 3, _LENGTH, group.kv_heads, group.head_dim)) for group in model.layer_groups]
    page_ids, logits = torch.arange(2).view(1, 2, 1).expand(len(model.groups), 2, 1), dict[int, torch.Tensor]()
    for entries in _STEPS:
        for group in dict.fromkeys(model.layer_groups):
            if prepare := group.bind(kernels).prepare:
                prepare(SimpleNamespace(key=None))  # the torch implementation plans from the tensors
        slots = torch.cat([row * _LENGTH + torch.arange(start, stop) for row, start, stop in entries])
        rows, starts, stops = torch.tensor(entries).T
        offsets = torch.tensor([0, *accumulate((stops - starts).tolist())])
        per_token = ids.flatten()[slots], (slots % _LENGTH)[None], slots.expand(len(model.groups), -1)
        step = Step(*per_token, offsets, stops, rows, offsets, rows, page_ids, {}, False)
        logits |= dict(zip(slots.tolist(), model.head(model(step, caches)), strict=True))
    return torch.stack([logits[slot] for slot in range(ids.numel())]).view(*ids.shape, -1)
