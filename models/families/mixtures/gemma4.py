"""The text model of Gemma 4: dense, with experts beside each MLP, or with per-layer inputs and shared KV caches."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tritium import InputError, register_model
from tritium.layers import (
    Cache,
    Context,
    Decoder,
    Embedding,
    Experts,
    GatedMLP,
    Kernels,
    Linear,
    NormedValueAttention,
    RMSNorm,
    Rotary,
    Step,
    StreamRoutedMoE,
    layer_window,
    parameter,
)


def make_norm(config: Any, kernels: Kernels, width: int | None = None) -> RMSNorm:
    """Build an RMS norm, by default of the hidden states."""
    return RMSNorm(kernels, width or config.hidden_size, config.rms_norm_eps, float32=True)


def shared_layers(config: Any) -> range:
    """Return the indices of the last layers, which have no keys and values of their own."""
    return range(config.num_hidden_layers - config.num_kv_shared_layers, config.num_hidden_layers)


def cache_source(config: Any, index: int) -> int | None:
    """Return the layer whose cache layer `index` reads, the last of its type that has one, or None if it is its own."""
    shared = shared_layers(config)
    if index not in shared:
        return None
    layer_type = config.layer_types[index]
    sources = [earlier for earlier in range(shared.start) if config.layer_types[earlier] == layer_type]
    if not sources:
        raise InputError(f"num_kv_shared_layers={len(shared)} leaves no {layer_type} layer with keys of its own")
    return sources[-1]


class Gemma4Layer(nn.Module):
    """A layer with a norm before and after each block. It scales the whole stream, so that is its only carry."""

    def __init__(self, config: Any, kernels: Kernels, index: int, two_way_images: bool) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        window = layer_window(config, index)
        source = cache_source(config, index)
        self.input_layernorm = make_norm(config, kernels)
        self.self_attn = NormedValueAttention(
            config.per_layer_config[index],  # full attention has fewer and wider heads
            kernels,
            rotary=Rotary(layer_type=config.layer_types[index]),
            qk_norm=partial(make_norm, config, kernels),
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            scale=1.0,
            window=window,
            two_way_spans=two_way_images and window is not None,
            keys_as_values=window is None and config.attention_k_eq_v,
            cache_of=source,
        )
        self.post_attention_layernorm = make_norm(config, kernels)

        is_double_wide = config.use_double_wide_mlp and source is not None
        mlp_width = config.intermediate_size * (2 if is_double_wide else 1)
        self.pre_feedforward_layernorm = make_norm(config, kernels)
        self.mlp = GatedMLP(kernels, hidden_size, mlp_width, config.hidden_activation)
        self.moe = None
        if config.enable_moe_block:
            expert_width = config.moe_intermediate_size
            experts = Experts(kernels, config.num_experts, hidden_size, expert_width, config.hidden_activation)
            self.post_feedforward_layernorm_1 = make_norm(config, kernels)
            self.pre_feedforward_layernorm_2 = make_norm(config, kernels)
            self.moe = StreamRoutedMoE(kernels, experts, config.top_k_experts, config.rms_norm_eps)
            self.post_feedforward_layernorm_2 = make_norm(config, kernels)
        self.post_feedforward_layernorm = make_norm(config, kernels)
        self.layer_scalar = parameter(kernels, 1)

    def forward(self, stream: Tensor, context: Context, cache: Cache) -> tuple[Tensor, ...]:
        """Return the next residual stream [tokens, hidden]."""
        return (self.add_blocks(stream, context, cache) * self.layer_scalar,)

    def add_blocks(self, stream: Tensor, context: Context, cache: Cache) -> Tensor:
        """Return the stream [tokens, hidden] after attention, and after the MLP with any experts beside it."""
        hidden = self.self_attn(self.input_layernorm(stream), context, cache)
        hidden, stream = self.pre_feedforward_layernorm(self.post_attention_layernorm(hidden), stream)
        hidden = self.mlp(hidden, context)
        if self.moe is None:
            return stream + self.post_feedforward_layernorm(hidden)

        dense = self.post_feedforward_layernorm_1(hidden)
        routed = self.moe(self.pre_feedforward_layernorm_2(stream), context, stream)
        hidden, _ = self.post_feedforward_layernorm(self.post_feedforward_layernorm_2(routed), dense)
        return stream + hidden


class PerLayerInputLayer(Gemma4Layer):
    """A layer of the small models, which ends with a gated block over an embedding that is its alone."""

    def __init__(self, config: Any, kernels: Kernels, index: int, two_way_images: bool) -> None:
        from transformers.activations import ACT2FN  # here, because it takes a second and every engine reads this file

        super().__init__(config, kernels, index, two_way_images)
        width = config.hidden_size_per_layer_input
        self.index = torch.tensor([index], device=kernels.device)  # a tensor, so that layers share compiled code
        self.activation = ACT2FN[config.hidden_activation]
        self.per_layer_input_gate = Linear(kernels, config.hidden_size, width)
        self.per_layer_projection = Linear(kernels, width, config.hidden_size)
        self.post_per_layer_input_norm = make_norm(config, kernels)

    def forward(  # type: ignore[override]
        self, stream: Tensor, layer_inputs: Tensor, context: Context, cache: Cache
    ) -> tuple[Tensor, ...]:
        """Return the next stream [tokens, hidden], and pass on layer_inputs [tokens, layers, width]."""
        stream = self.add_blocks(stream, context, cache)
        own_input = layer_inputs.index_select(1, self.index)[:, 0]
        gated = self.activation(self.per_layer_input_gate(stream)) * own_input
        stream = stream + self.post_per_layer_input_norm(self.per_layer_projection(gated))
        return stream * self.layer_scalar, layer_inputs


@register_model("Gemma4ForCausalLM", "Gemma4TextModel")
class Gemma4(Decoder):
    """Gemma 4's text model."""

    model_type = "gemma4_text"
    renames = {
        r"\.router\.proj\b": ".moe.gate",
        r"\.router\.": ".moe.gate.",
        r"(?<=\d)\.experts\b": ".moe.experts",
    }

    def build(self, config: Any, kernels: Kernels) -> None:
        """Build the embeddings, which are scaled by the square root of their width, and the final norm."""
        self.embed_tokens = Embedding(kernels, config.vocab_size, config.hidden_size, scale=config.hidden_size**0.5)
        self.norm = make_norm(config, kernels)
        self.logit_cap = config.final_logit_softcapping
        self.padding_id = config.pad_token_id or 0
        # The published checkpoints have keys and values in the layers that never use them.
        self.ignores += tuple(rf"^layers\.{index}\.self_attn\.[kv]_(proj|norm)\." for index in shared_layers(config))
        self.layer_input_width = config.hidden_size_per_layer_input
        if self.layer_input_width:
            self._build_layer_inputs(config, kernels)

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build layer `index`."""
        layer_class = PerLayerInputLayer if self.layer_input_width else Gemma4Layer
        two_way_images = self.spans > 0 and config.use_bidirectional_attention == "vision"
        return layer_class(config, kernels, index, two_way_images)

    def embedded_ids(self, step: Step) -> Tensor:
        """Return the ids [tokens] to look up. A negative one stands for a supplied embedding."""
        return step.input_ids

    def embed(self, step: Step) -> tuple[Tensor, ...]:
        """Return the residual stream [tokens, hidden] and, in the small models, the inputs [tokens, layers, width]."""
        ids = self.embedded_ids(step)
        stream = self.embed_tokens(ids, step.inputs["input_embeds"])
        if not self.layer_input_width:
            return (stream,)

        shape = self.num_layers, self.layer_input_width
        has_row = (ids >= 0) & (ids < self.layer_input_vocab_size)
        looked_up = self.embed_tokens_per_layer(ids.where(has_row, self.padding_id)).unflatten(1, shape)
        projected = self.per_layer_model_projection(stream) * self.hidden_size**-0.5
        projected = self.per_layer_projection_norm(projected.unflatten(1, shape))
        return stream, (projected + looked_up) * 0.5**0.5

    def finish(self, carry: tuple[Tensor, ...]) -> Tensor:
        """Return the normalised stream [tokens, hidden]."""
        return self.norm(carry[0])

    def _build_layer_inputs(self, config: Any, kernels: Kernels) -> None:
        """Build the table and the projection whose sum gives every layer an input of its own."""
        width = self.layer_input_width
        total_width = config.num_hidden_layers * width
        self.reads_token_ids = True
        self.layer_input_vocab_size = config.vocab_size_per_layer_input
        self.embed_tokens_per_layer = Embedding(kernels, self.layer_input_vocab_size, total_width, scale=width**0.5)
        self.per_layer_model_projection = Linear(kernels, config.hidden_size, total_width)
        self.per_layer_projection_norm = make_norm(config, kernels, width)
