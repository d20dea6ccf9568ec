"""The changes that bring a family's copied code nearer to a checkpoint.

Some follow from the config or from transformers' code, and are always made. The others are guesses, which `draft.py`
keeps if more tensors then fit.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from transformers import CONFIG_MAPPING

from tritium.models.port.fit import Subject, Trial, in_any_layer
from tritium.models.port.source import Source

# The names that configs have for one thing.
_SYNONYMS = (
    ("rms_norm_eps", "norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon", "layernorm_epsilon"),
    ("hidden_act", "hidden_activation", "activation_function", "mlp_hidden_act"),
    ("intermediate_size", "ffn_dim", "ffn_hidden_size", "dense_intermediate_size"),
    ("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size", "intermediate_size"),
    ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_top_k", "moe_k", "top_k_experts"),
    ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"),
    ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"),
    ("routed_scaling_factor", "route_scale", "router_scaling_factor", "moe_routed_scaling_factor"),
    ("attention_bias", "use_bias", "qkv_bias"),
)
_QK_NORM = "partial(self.make_norm, config, kernels)"
_SHARED_WIDTHS = (
    "config.shared_expert_intermediate_size",
    "config.shared_intermediate_size",
    "config.moe_intermediate_size * config.n_shared_experts",
)
# The keywords that show in a checkpoint: the block, the keyword, a part of the tensors' names, and the values to try.
_KEYWORDS = (
    ("Attention", "qkv_bias", "q_proj.bias", ("True", "False")),
    ("Attention", "out_bias", "o_proj.bias", ("True", "False")),
    ("Attention", "qk_norm", "q_norm", (_QK_NORM, "None")),
    ("Attention", "sinks", "sinks", ("True", "False")),
    ("Attention", "fused", "qkv_proj", ("True", "False")),
    ("GatedMLP", "bias", "down_proj.bias", ("True", "False")),
    ("GatedMLP", "fused", "gate_up_proj", ("True", "False")),
    ("Experts", "shared", "shared_experts", _SHARED_WIDTHS),
    ("MoE", "shared_gate", "shared_expert_gate", ("True",)),
    ("MoE", "corrected", "correction_bias", ("True", "False")),
)
_MAKE_NORM = '''    def make_norm(self, config: Any, kernels: Kernels, width: int) -> {norm}:
        """Build one of the model's norms."""
        return {norm}(kernels, width, config.rms_norm_eps{keywords})
'''
_POST_NORM_LAYER = '''class PostNormLayer(nn.Module):
    """A transformer layer that normalises the outputs of its attention and its MLP, and not their inputs."""

    def __init__(self, norms: list[nn.Module], attention: Attention, mlp: nn.Module) -> None:
        super().__init__()
        self.post_attention_layernorm, self.post_feedforward_layernorm = norms
        self.self_attn = attention
        self.mlp = mlp

    def forward(self, hidden: Tensor, residual: Tensor, context: Context, cache: Cache) -> tuple[Tensor, Tensor]:
        """Return the MLP's normalised output and the residual stream, each [tokens, hidden]."""
        stream = hidden + residual
        stream = stream + self.post_attention_layernorm(self.self_attn(stream, context, cache))
        return self.post_feedforward_layernorm(self.mlp(stream, context)), stream
'''
# Our names for the parts of a layer, and those that other checkpoints have for them.
_PART_NAMES = {
    "self_attn": "attention|attn",
    "mlp": "feed_forward|block_sparse_moe|ffn",
    "o_proj": "out_proj|dense",
    "q_norm": "q_layernorm|query_layernorm",
    "k_norm": "k_layernorm|key_layernorm",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    "gate": "router",
    "shared_experts": "shared_expert|shared_mlp",
    "input_layernorm": "attention_layernorm|operator_norm",
    "post_attention_layernorm": "feedforward_layernorm|ffn_norm",
    "norm": "final_layernorm|final_layer_norm",
}


class Edit(NamedTuple):
    """One change to a draft, and what the summary says about it."""

    description: str
    apply: Callable[[Source], Source]
    prepares_others: bool = False  # it is kept even if no more tensors fit until a later edit


def transformers_code(subject: Subject, prefix: str) -> str:
    """Return the text of the model's file in transformers whose name begins with `prefix`, or nothing."""
    model_type = subject.checkpoint.settings["model_type"]
    if model_type not in CONFIG_MAPPING:
        return ""
    folder = Path(inspect.getfile(CONFIG_MAPPING[model_type])).parent
    return "".join(path.read_text(encoding="utf-8") for path in folder.glob(f"{prefix}_*.py"))


def with_own_field_names(source: Source, subject: Subject) -> Source:
    """Return the source that reads each field under the name that this config has for it."""
    for names in _SYNONYMS:
        present = [name for name in names if subject.fields.get(name) is not None]
        for name in names:
            if present and name not in subject.fields:
                source = source.with_field(name, present[0])
    if subject.fields.get("sliding_window") == 0:  # some configs spell "no window" so
        source = source._replace(body=source.body.replace("config.sliding_window", "None"))
    return source


def certain_edits(source: Source, subject: Subject) -> Iterator[Edit]:
    """Yield the edits that no tensor shows, and that follow from the config or from transformers' code."""
    code = transformers_code(subject, "modeling")
    has_own_rotary = "layer_type=" in source.body or "rotary=None" in source.body
    rope: dict[str, Any] = subject.fields.get("rope_parameters") or {}
    if rope and code and not has_own_rotary:
        keywords = []
        if re.search(r"\[\.\.\., ?0?::2\]", code):
            keywords.append("interleaved=True")
        if rope.get("partial_rotary_factor", 1) != 1:
            keywords.append("partial=True")
        if "rope_type" not in rope:
            keywords.append("layer_type=config.layer_types[index]")
        if keywords:
            yield _keyword_edit("Attention", "rotary", f"Rotary({', '.join(keywords)})", "tritium.layers", "Rotary")

    if "sliding_attention" in (subject.fields.get("layer_types") or ()):
        if "layer_window" not in source.body:
            yield _keyword_edit("Attention", "window", "layer_window(config, index)", "tritium.layers", "layer_window")
    elif subject.fields.get("sliding_window") and not subject.fields.get("layer_types") and "sliding_window" in code:
        yield _keyword_edit("Attention", "window", "config.sliding_window")
    if "attention_multiplier" in subject.fields:
        yield _keyword_edit("Attention", "scale", "config.attention_multiplier")

    if "def make_norm" in source.body or "self.make_norm" not in source.body:
        return
    if "LayerNorm(" in code and "RMSNorm" not in code:
        has_bias = any(tensor.name.endswith("norm.bias") for tensor in subject.tensors or ())
        yield _norm_edit("LayerNorm", f", bias={has_bias}")
    elif re.search(r"\(1(\.0)? \+ self\.weight", code):
        yield _norm_edit("RMSNorm", ", offset=1.0")
    elif "rms_norm_eps" not in subject.fields:
        yield _norm_edit("RMSNorm", "")


def guesses(trial: Trial) -> Iterator[Edit]:
    """Yield the edits that may make more tensors fit."""
    assert trial.fit is not None
    problems = {in_any_layer(name) for name in trial.fit.missing}
    problems |= {trial.model.own_name(in_any_layer(name)) for name in trial.fit.unused}
    parts = {part for name in problems for part in name.split(".")}
    for own_name, other_names in _PART_NAMES.items():
        for other_name in sorted(parts.intersection(other_names.split("|"))):
            yield _rename_edit(rf"\b{other_name}\b", own_name)

    for block, keyword, sign, values in _KEYWORDS:
        if any(sign in name for name in problems):
            for value in values:
                needs = ("functools", "partial") if value == _QK_NORM else ()
                yield _keyword_edit(block, keyword, value, *needs)

    if any("q_norm" in name for name in [*problems, *trial.fit.misshapen]):
        yield Edit("Attention(qk_norm=..., norm_across_heads=True)", _with_norm_across_heads)
    if {"input_layernorm", "post_feedforward_layernorm"} <= parts:
        yield Edit("the norms follow the attention and the MLP", _with_norms_after_blocks)


def _with_norm_across_heads(source: Source) -> Source:
    source = source.with_keyword("Attention", "qk_norm", _QK_NORM).importing("functools", "partial")
    return source.with_keyword("Attention", "norm_across_heads", "True")


def _with_norms_after_blocks(source: Source) -> Source:
    source = source.with_class("PreNormLayer", "PostNormLayer", _POST_NORM_LAYER).without_unused_imports()
    body = source.body.replace("PreNormDecoder", "PostNormDecoder").replace("pre-norm", "post-norm")
    return source._replace(body=body)


def _keyword_edit(block: str, keyword: str, value: str, *needed_import: str) -> Edit:
    """Return the edit that gives every such block a keyword. `needed_import` is a module and a name."""

    def apply(source: Source) -> Source:
        edited = source.with_keyword(block, keyword, value)
        return edited.importing(*needed_import) if needed_import and edited != source else edited

    return Edit(f"{block}({keyword}={value})", apply)


def _rename_edit(pattern: str, replacement: str) -> Edit:
    """Return the edit that adds one entry to the family's `renames`."""

    def apply(source: Source) -> Source:
        renames = {**source.load().renames, pattern: replacement}
        entries = "".join(f'        r"{old}": r"{new}",\n' for old, new in renames.items())
        return source.with_member("renames", f"{{\n{entries}    }}")

    return Edit(f"renames {pattern} to {replacement}", apply, prepares_others=True)


def _norm_edit(norm: str, keywords: str) -> Edit:
    """Return the edit that gives the family's class a `make_norm` of its own."""
    method = _MAKE_NORM.format(norm=norm, keywords=keywords)
    return Edit(f"make_norm builds {norm}", lambda source: source.importing("tritium.layers", norm).with_method(method))
