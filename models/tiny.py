"""A model at toy size that still has every kind of layer, and whose thresholds a short sequence crosses."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig

from tritium.errors import InputError
from tritium.models.fallback.transformers_model import Kind, build_network, quietly
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.files import reading

Adjust = Callable[[dict[str, Any]], None]
WINDOW, ROPE_THRESHOLD, VOCAB = 11, 64, 384
_MOST_PARAMETERS = 300_000_000
_HEADS = 4

# The most that a field may be, by its name.
_THRESHOLDS = {
    "sliding_window(_size)?": WINDOW,
    "original_max_position_embeddings": ROPE_THRESHOLD,
    "floor_scale": 16,
    "index_topk": 8,
}
_COUNTS = {
    "ngram_vocab_size_ratio": 2,
    r"(\w+_)?vocab_size\w*": VOCAB,
    r"(num|n|moe_num)_(local_|routed_)?experts": 8,
    "num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|experts_per_token": 3,  # few models have 3
    "n_group|zero_expert_num|o_groups": 2,
    "heavily_compressed_attention": 10,  # tokens to an entry
    "topk_group": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_kv_shared_layers": 2,
}
_WIDTHS = {
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|n_inner|dff|d_ff": 96,
    "(q|kv|o)_lora_rank|hidden_size_per_layer_input": 32,
}
# With random weights these must be low to have any effect.
_CAPS = {"final_logit_softcapping": 2.5, r"\w+_softcapping|\w*soft_?cap|swiglu_limit|clip_qkv": 1.5}
# A narrow MLP that keeps 5% of its units is left with two or three, and rounding then decides its output.
_CAPS["activation_sparsity_pattern"] = 0.6


def with_low_thresholds(config: Any) -> Any:
    return _rebuilt(config, _lowered(config.to_dict(), _THRESHOLDS))


def tiny_network(checkpoint: Checkpoint, config: Any, task: Kind, adjust: Adjust | None = None) -> tuple[Any, Any]:
    """The tiny config, and transformers' model for it with random weights in float32.

    `adjust` may change the settings further, before layers are dropped.
    """
    failure = None
    for narrow in (True, False):
        try:
            with reading("the config at a tiny size"), quietly():
                small = _fewer_layers(checkpoint, _shrunk(config, narrow, adjust), task)
                with _Undrawn():
                    network = build_network(checkpoint, small, task, torch.float32, torch.device("cpu"))
                _randomised(network)
                with torch.no_grad():
                    if not small.is_encoder_decoder:
                        network(input_ids=torch.arange(5, 8)[None], use_cache=False)
            return small, network
        except InputError as error:
            failure = failure or error
    raise InputError(f"no tiny version of it could be made ({failure})")


def _rebuilt(config: Any, settings: dict[str, Any]) -> Any:
    with quietly():
        rebuilt = type(config).from_dict(copy.deepcopy(settings))
    rebuilt.name_or_path = config.name_or_path
    return rebuilt


def _lowered(settings: Any, limits: dict[str, Any]) -> Any:
    def lower(name: Any, value: Any) -> Any:
        most = next((most for pattern, most in limits.items() if re.fullmatch(pattern, str(name))), None)
        if isinstance(value, list) and most:
            return [lower(name, each) for each in value]
        return min(value, most) if most and type(value) in (int, float) else _lowered(value, limits)

    return {name: lower(name, value) for name, value in settings.items()} if isinstance(settings, dict) else settings


def _parts(config: Any, settings: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The config and each config within it, with its part of the settings."""
    yield config, settings
    for name, own in list(settings.items()):
        if isinstance(own, dict) and isinstance(inner := getattr(config, name, None), PreTrainedConfig):
            yield from _parts(inner, own)


def _field(config: Any, settings: dict[str, Any], name: str) -> str | None:
    """The config's own name for one of the usual fields, if it holds a number."""
    name = config.attribute_map.get(name, name)
    return name if type(settings.get(name)) is int else None


def _shrunk(config: Any, narrow: bool, adjust: Adjust | None) -> Any:
    """Heads keep their size, on which the rotary settings depend, and become fewer."""
    settings = _lowered(config.to_dict(), _THRESHOLDS | _COUNTS | _CAPS | (_WIDTHS if narrow else {}))
    text = config.get_text_config()
    for part, own in _parts(config, settings):
        for name, value in own.items():
            if (
                re.search(r"token_(ids?|index)$", name)
                and value is not None
                and max(torch.tensor(value).flatten().tolist(), default=0) >= VOCAB
            ):
                own[name] = VOCAB - 1 - sum(name.encode()) % 61
        if part not in (text, config):  # a tower, which text never reaches
            own |= {name: 1 for name in ("num_hidden_layers", "depth") if type(own.get(name)) is int}
        names = ("hidden_size", "num_attention_heads", "num_key_value_heads")
        hidden, heads, kv_heads = (_field(part, own, name) for name in names)
        if narrow and part is text and hidden and heads and own[heads] > _HEADS:
            if kv_heads:
                own[kv_heads] = _HEADS if own[kv_heads] == own[heads] else min(own[kv_heads], 2)
            own[hidden], own[heads] = own[hidden] // own[heads] * _HEADS, _HEADS
        if "zero_expert_num" in own:  # LongCat's num_hidden_layers counts the two attentions of each layer
            own["num_layers"] = min(own["num_layers"], 2)
            own.pop("num_hidden_layers", None)
        if "mamba_n_heads" in own:
            _fewer_mamba_heads(own)
    if adjust:
        adjust(settings)
    return _rebuilt(config, settings)


def _fewer_mamba_heads(own: dict[str, Any]) -> None:
    if own.get("mamba_d_ssm"):
        own["mamba_d_ssm"] = min(own["mamba_d_ssm"], _HEADS * own["mamba_n_groups"] * own["mamba_d_head"])
    own["mamba_n_heads"] = (own.get("mamba_d_ssm") or own["mamba_expand"] * own["hidden_size"]) // own["mamba_d_head"]
    if own.get("attn_layer_indices"):
        own["attn_layer_indices"] = [1]


def _fewer_layers(checkpoint: Checkpoint, config: Any, task: Kind) -> Any:
    """Few first layers, at least two, that have every kind. Settings that go by index keep their sense."""
    kinds, size = _layer_kinds(checkpoint, config, task)
    layers, text = len(kinds), config.get_text_config()
    # Kinds that are counted from the end, such as layers that share keys, come along with any number of layers.
    firsts = sorted({max(kinds.index(kind) + 1, 2) for kind in kinds})
    early = max((first for first in firsts if first <= layers // 2), default=2)
    for needed in sorted(
        {count for count in (early, *(early + first for first in firsts[:3]), *firsts[-1:]) if count < layers}
    ):
        settings = config.to_dict()
        own = next(own for part, own in _parts(config, settings) if part is text)
        own |= {name: value[:needed] for name, value in own.items() if _is_per_layer(value, layers)}
        own[text.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = needed
        with suppress(Exception):
            fewer, fewer_size = _layer_kinds(checkpoint, shorter := _rebuilt(config, settings), task)
            if set(fewer) == set(kinds):
                config, size = shorter, fewer_size
                break
    if size > _MOST_PARAMETERS:
        raise InputError(f"it still has {size:,} parameters")
    return config


def _is_per_layer(value: Any, layers: int) -> bool:
    return isinstance(value, list) and len(value) == layers


def _layer_kinds(checkpoint: Checkpoint, config: Any, task: Kind) -> tuple[list[str], int]:
    """What tells each layer from the others, and the model's number of parameters."""
    with _Undrawn():
        network = build_network(checkpoint, config, task, torch.float32, torch.device("meta"))
    text = config.get_text_config()
    count = getattr(text, "num_hidden_layers", 0)
    stacks = (each for each in network.modules() if isinstance(each, nn.ModuleList) and len(each) == count)
    lists = [value for value in text.to_dict().values() if _is_per_layer(value, count)]
    kinds = [
        repr([[each[i] for each in lists], [(name, weight.shape) for name, weight in layer.named_parameters()]])
        for i, layer in enumerate(next(stacks, ()))
    ]
    return kinds, sum(weight.numel() for weight in network.parameters())


class _Undrawn(TorchFunctionMode):
    """Matrices start as zeros. torch and transformers would each draw values that `_randomised` only replaces."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if getattr(function, "__name__", "").endswith(("uniform_", "normal_")):
            weight = args[0] if args else keywords["tensor"]
            if isinstance(weight, nn.Parameter) and weight.ndim > 1:
                weight.detach().zero_()
                return weight
        return function(*args, **keywords)


@torch.no_grad()
def _randomised(network: Any) -> None:
    """Large enough for attention to matter. Norms and biases move too, or a port could leave them out unseen."""
    generator = torch.Generator().manual_seed(0)
    biases = [(name, each) for name, each in network.named_buffers() if name.endswith("correction_bias")]
    for name, weight in [*network.named_parameters(), *biases]:
        if not weight.is_floating_point():
            continue
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim > 1 and not re.search("norm|bias", name, re.IGNORECASE):
            weight.copy_(noise * max(*weight.shape[-2:], 64) ** -0.5)
        elif name.endswith(("A_log", "dt_bias")):  # transformers' own values make a state forget within one token
            weight.copy_(noise * 0.5 - 1.5)
        else:
            weight.add_(noise * 0.2)
    for table in (each for name, each in network.named_buffers() if name.endswith("tid2eid")):  # each id's experts
        count = network.config.n_routed_experts
        table.copy_(torch.rand(len(table), count, generator=generator).argsort()[:, : table.shape[1]])
    # A model that scales its scores by less than usual has small queries. Random ones would make it chaotic.
    for module in network.modules():
        holders = (getattr(module, name, None) for name in ("q_norm", "q_proj"))
        weights = (getattr(each, "weight", None) for each in holders)
        weight = next((each for each in weights if each is not None), None)
        scale, dim = getattr(module, "scaling", None), getattr(module, "head_dim", None)
        if weight is not None and isinstance(scale, float) and isinstance(dim, int) and scale * dim**0.5 > 2:
            weight.div_(scale * dim**0.5)
