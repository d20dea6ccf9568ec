"""Shrinks a model to a tiny size, for `verify --tiny` and for the fallback's check.

The tiny model still has every kind of layer, and a short sequence crosses its windows and thresholds.
"""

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
WINDOW = 11
ROPE_THRESHOLD = 64
VOCAB = 384
_MAX_PARAMETERS = 300_000_000
_HEADS = 4
_LEARNED_BUFFERS = ("correction_bias", "expert_bias", "layer_scalar", "std_bias", "std_scale")

# Upper limits for config fields, by a regular expression for the field's name.
_THRESHOLDS = {
    "sliding_window(_size)?": WINDOW,
    "attention_chunk_size": WINDOW,
    "original_max_position_embeddings": ROPE_THRESHOLD,
    "floor_scale": 16,
    "index_topk": 8,
    "time_step_limit": 1e38,  # transformers fails on Nemotron 3 Ultra's 1e308, which is beyond float32
    "indexer_budget": 12,  # a multiple of every ratio that is left
    "indexer_compress_ratio": 4,
}
_COUNTS = {
    "ngram_vocab_size_ratio": 2,
    r"(\w+_)?vocab_size\w*": VOCAB,
    r"(num|n|moe_num)_(local_|routed_)?experts": 8,
    "num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|experts_per_token": 3,  # few models have 3
    "n_group|zero_expert_num|o_groups": 2,
    "heavily_compressed_attention": 10,  # tokens to an entry
    "topk_group": 1,
    "split_ngram_parts": 5,
    "mamba_num_heads": 8,
    "n_groups": 2,  # of Mamba heads
    "linear_num_key_heads": 2,
    "linear_num_(value_)?heads": 4,
    "num_kv_shared_layers": 2,
}
_WIDTHS = {
    "moe_latent_size": 48,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|n_inner|dff|d_ff": 96,
    "(q|kv|o)_lora_rank|hidden_size_per_layer_input": 32,
}
# With random weights these must be low to have any effect.
_CAPS = {"final_logit_softcapping": 2.5, r"\w+_softcapping|\w*soft_?cap|swiglu_limit|clip_qkv": 1.5}
# A narrow MLP that keeps 5% of its units is left with two or three, and rounding then decides its output.
_CAPS["activation_sparsity_pattern"] = 0.6


def with_low_thresholds(config: Any) -> Any:
    """Return a copy of a config with windows and thresholds that a short sequence crosses. Weights still fit it."""
    return _rebuilt(config, _lowered(config.to_dict(), _THRESHOLDS))


def tiny_network(checkpoint: Checkpoint, config: Any, task: Kind, adjust: Adjust | None = None) -> tuple[Any, Any]:
    """Return the tiny config, and transformers' model for it with random weights in float32.

    `adjust` may change the settings further, before layers are dropped.
    """
    failure = None
    for narrow in (True, False):  # some models cannot be built with fewer heads or narrower MLPs
        try:
            with reading("the config at a tiny size"), quietly():
                small = _fewer_layers(checkpoint, _shrunk(config, narrow, adjust), task)
                with _SkipRandomInit():
                    network = build_network(checkpoint, small, task, torch.float32, torch.device("cpu"))
                _randomise(network)
                with torch.no_grad():
                    if not small.is_encoder_decoder:
                        network(input_ids=torch.arange(5, 8)[None], use_cache=False)
            return small, network
        except InputError as error:
            failure = failure or error
    raise InputError(f"no tiny version of it could be made ({failure})")


def _rebuilt(config: Any, settings: dict[str, Any]) -> Any:
    """Return a config of the same class and name, made from these settings."""
    with quietly():
        rebuilt = type(config).from_dict(copy.deepcopy(settings))
    rebuilt.name_or_path = config.name_or_path
    return rebuilt


def _lowered(settings: Any, limits: dict[str, Any]) -> Any:
    """Return a copy of nested settings in which no number is above the limit for its field's name."""
    if not isinstance(settings, dict):
        return settings

    def lower(value: Any, limit: float | None) -> Any:
        if limit and isinstance(value, list):
            return [lower(element, limit) for element in value]
        if limit and type(value) in (int, float):
            return min(value, limit)
        return _lowered(value, limits)

    lowered = {}
    for name, value in settings.items():
        matching_limits = (limit for pattern, limit in limits.items() if re.fullmatch(pattern, str(name)))
        lowered[name] = lower(value, next(matching_limits, None))
    return lowered


def _sub_configs(config: Any, settings: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield the config and each config nested in it, with its part of the settings."""
    yield config, settings
    for name, value in list(settings.items()):
        if isinstance(value, dict) and isinstance(getattr(config, name, None), PreTrainedConfig):
            yield from _sub_configs(getattr(config, name), value)


def _int_field(config: Any, settings: dict[str, Any], name: str) -> str | None:
    """Return the config's own name for a standard field, or None unless that field holds an integer."""
    name = config.attribute_map.get(name, name)
    return name if type(settings.get(name)) is int else None


def _shrunk(config: Any, narrow: bool, adjust: Adjust | None) -> Any:
    """Return a config with a small vocabulary and few experts. With `narrow`, it also has few heads and narrow MLPs.

    Heads keep their size, since the rotary settings depend on it.
    """
    limits = _THRESHOLDS | _COUNTS | _CAPS | (_WIDTHS if narrow else {})
    settings = _lowered(config.to_dict(), limits)
    text_config = config.get_text_config()
    for sub_config, sub_settings in _sub_configs(config, settings):
        _move_token_ids_into_vocabulary(sub_settings)
        if sub_config not in (text_config, config):  # a vision or audio encoder, which text never reaches
            for name in ("num_hidden_layers", "depth"):
                if type(sub_settings.get(name)) is int:
                    sub_settings[name] = 1
        if narrow and sub_config is text_config:
            _fewer_attention_heads(sub_config, sub_settings)
        if "zero_expert_num" in sub_settings:  # LongCat's num_hidden_layers counts the two attentions of each layer
            sub_settings["num_layers"] = min(sub_settings["num_layers"], 2)
            sub_settings.pop("num_hidden_layers", None)
        if "mamba_n_heads" in sub_settings:
            _fewer_mamba_heads(sub_settings)
        if sub_config.model_type == "mamba2":  # its heads must span `expand` times the hidden size
            sub_settings["num_heads"] = _HEADS * sub_settings["expand"]
            sub_settings["hidden_size"] = _HEADS * sub_settings["head_dim"]
    if adjust:
        adjust(settings)
    return _rebuilt(config, settings)


def _move_token_ids_into_vocabulary(settings: dict[str, Any]) -> None:
    """Give special tokens that lie past the tiny vocabulary an id near its end, which follows from the field's name."""
    for name, value in settings.items():
        if not re.search(r"token_(ids?|index)$", name) or value is None:
            continue
        token_ids = torch.tensor(value).flatten().tolist()
        if max(token_ids, default=0) >= VOCAB:
            settings[name] = VOCAB - 1 - sum(name.encode()) % 61


def _fewer_attention_heads(config: Any, settings: dict[str, Any]) -> None:
    """Keep `_HEADS` heads, and shrink the hidden size with them. Grouped-query attention stays grouped."""
    hidden_field = _int_field(config, settings, "hidden_size")
    heads_field = _int_field(config, settings, "num_attention_heads")
    kv_heads_field = _int_field(config, settings, "num_key_value_heads")
    if not hidden_field or not heads_field or settings[heads_field] <= _HEADS:
        return
    num_heads = settings[heads_field]
    if kv_heads_field:
        num_kv_heads = settings[kv_heads_field]
        settings[kv_heads_field] = _HEADS if num_kv_heads == num_heads else min(num_kv_heads, 2)
    hidden_size = settings[hidden_field] // num_heads * _HEADS
    if settings.get("word_embed_proj_dim") == settings[hidden_field]:  # or OPT would gain two projections
        settings["word_embed_proj_dim"] = hidden_size
    settings[hidden_field] = hidden_size
    settings[heads_field] = _HEADS


def _fewer_mamba_heads(settings: dict[str, Any]) -> None:
    """Fit the number of Mamba heads to the smaller width, and move a hybrid's attention to its second layer."""
    head_dim = settings["mamba_d_head"]
    if settings.get("mamba_d_ssm"):
        settings["mamba_d_ssm"] = min(settings["mamba_d_ssm"], _HEADS * settings["mamba_n_groups"] * head_dim)
    inner_width = settings.get("mamba_d_ssm") or settings["mamba_expand"] * settings["hidden_size"]
    settings["mamba_n_heads"] = inner_width // head_dim
    if settings.get("attn_layer_indices"):
        settings["attn_layer_indices"] = [1]


def _fewer_layers(checkpoint: Checkpoint, config: Any, task: Kind) -> Any:
    """Return a config with only a few of the first layers: at least two, and at least one of every kind.

    Only later layers are dropped, so settings that go by a layer's index keep their meaning.
    """
    kinds, num_parameters = _layer_kinds(checkpoint, config, task)
    text_config = config.get_text_config()
    for num_layers in _depths_to_try(kinds):
        settings = config.to_dict()
        text_settings = next(part for sub_config, part in _sub_configs(config, settings) if sub_config is text_config)
        for name, value in text_settings.items():
            if _is_per_layer(value, len(kinds)):
                text_settings[name] = value[:num_layers]
        text_settings[text_config.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = num_layers
        for index in list(text_settings.get("per_layer_config") or ()):
            if int(index) >= num_layers:
                del text_settings["per_layer_config"][index]

        with suppress(Exception):
            shorter = _rebuilt(config, settings)
            shorter_kinds, shorter_parameters = _layer_kinds(checkpoint, shorter, task)
            if set(shorter_kinds) == set(kinds):
                config = shorter
                num_parameters = shorter_parameters
                break
    if num_parameters > _MAX_PARAMETERS:
        raise InputError(f"it still has {num_parameters:,} parameters")
    return config


def _depths_to_try(kinds: list[str]) -> list[int]:
    """Return the numbers of layers that may be enough to have every one of the layers' `kinds`, smallest first."""
    first_depths = sorted({max(kinds.index(kind) + 1, 2) for kind in kinds})  # at which each kind first appears
    # Kinds that are counted from the end, such as layers that share keys, come along with any number of layers.
    early_depth = max((depth for depth in first_depths if depth <= len(kinds) // 2), default=2)
    depths = {early_depth, *first_depths[-1:]}
    depths.update(early_depth + depth for depth in first_depths[:3])
    return sorted(depth for depth in depths if depth < len(kinds))


def _is_per_layer(value: Any, num_layers: int) -> bool:
    return isinstance(value, list) and len(value) == num_layers


def _layer_kinds(checkpoint: Checkpoint, config: Any, task: Kind) -> tuple[list[str], int]:
    """Return a signature of each layer's settings and weight shapes, and the model's number of parameters."""
    with _SkipRandomInit():
        network = build_network(checkpoint, config, task, torch.float32, torch.device("meta"))
    text_config = config.get_text_config()
    num_layers = getattr(text_config, "num_hidden_layers", 0)
    module_lists = (module for module in network.modules() if isinstance(module, nn.ModuleList))
    layers = next((modules for modules in module_lists if len(modules) == num_layers), ())
    per_layer_settings = [value for value in text_config.to_dict().values() if _is_per_layer(value, num_layers)]
    all_layers = list(range(num_layers))  # such a list names layers, as Llama 4's `moe_layers` does
    per_layer_settings = [values for values in per_layer_settings if values != all_layers]

    kinds = []
    for index, layer in enumerate(layers):
        settings = [values[index] for values in per_layer_settings]
        shapes = [(name, weight.shape) for name, weight in layer.named_parameters()]
        kinds.append(repr([settings, shapes]))
    return kinds, sum(weight.numel() for weight in network.parameters())


class _SkipRandomInit(TorchFunctionMode):
    """Makes matrices start as zeros. torch and transformers would each fill in values that `_randomise` replaces."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if getattr(function, "__name__", "").endswith(("uniform_", "normal_")):
            weight = args[0] if args else keywords["tensor"]
            if isinstance(weight, nn.Parameter) and weight.ndim > 1:
                weight.detach().zero_()
                return weight
        return function(*args, **keywords)


@torch.no_grad()
def _randomise(network: Any) -> None:
    """Give a model seeded random weights that are large enough for attention to matter.

    Norms and biases change too. Otherwise a port could leave them out unnoticed.
    """
    generator = torch.Generator().manual_seed(0)
    biases = [(name, buffer) for name, buffer in network.named_buffers() if name.endswith(_LEARNED_BUFFERS)]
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

    for name, table in network.named_buffers():
        if name.endswith("tid2eid"):  # the experts of each token id
            scores = torch.rand(len(table), network.config.n_routed_experts, generator=generator)
            table.copy_(scores.argsort()[:, : table.shape[1]])
    for module in network.modules():
        _shrink_queries(module)


def _shrink_queries(module: nn.Module) -> None:
    """Scale down the queries of an attention module whose softmax scale is well above the usual one.

    Such a model is trained to have small queries, and random ones would make it chaotic.
    """
    scale = getattr(module, "scaling", None)
    head_dim = getattr(module, "head_dim", None)
    if not isinstance(scale, float) or not isinstance(head_dim, int):
        return
    excess = scale * head_dim**0.5
    for name in ("q_norm", "q_proj"):
        weight = getattr(getattr(module, name, None), "weight", None)
        if weight is not None and excess > 2:
            weight.div_(excess)
            return
