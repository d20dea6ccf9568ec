"""Qwen4: Qwen3.5's blocks on several gated residual streams, with sparse attention and per-layer n-gram embeddings."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from tritium import register_model
from tritium.layers import (
    BlockSparseAttention,
    Embedding,
    GatedDeltaNet,
    GatedResidual,
    GatedResidualLayer,
    Kernels,
    PerLayerNgrams,
    Step,
    streams_carry,
)
from tritium.models.families.hybrids.qwen3_next import Qwen35, Qwen35Moe


@register_model("Qwen4ForCausalLM")
class Qwen4(Qwen35):
    """The text model of Qwen4, with dense MLPs."""

    model_type = "qwen4_text"

    def build(self, config: Any, kernels: Kernels) -> None:
        """Build the embeddings, and the gate that merges the streams in place of a final norm."""
        self.embed_tokens = Embedding(kernels, config.vocab_size, config.hidden_size)
        self.hyper_connection_mixer = GatedResidual(config, kernels, is_last=True)
        self.num_streams = config.hc_count
        self.ngram_layers = self.layers_with_ngrams(config)
        if self.ngram_layers and not self.towers:
            self.inputs.clear()  # it takes no `input_embeds`: a supplied embedding has no id for the n-grams

    def layers_with_ngrams(self, config: Any) -> list[int]:
        """Return the indices of the layers that have a per-layer embedding."""
        return []

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build layer `index`, with the token mixer that `layer_types` names."""
        mlp = self.make_mlp(config, kernels, index)
        ngrams = PerLayerNgrams(config, kernels, index) if index in self.ngram_layers else None
        if config.layer_types[index] == "linear_attention":
            delta_net = GatedDeltaNet(config, kernels, sigmoid_gate=config.output_gate_type == "sigmoid")
            return GatedResidualLayer(config, kernels, "linear_attn", delta_net, mlp, ngrams)
        attention = BlockSparseAttention(
            config,
            kernels,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            rotary=self.make_rotary(config),
            qk_norm=partial(self.make_norm, config, kernels),
        )
        return GatedResidualLayer(config, kernels, "self_attn", attention, mlp, ngrams)

    def embed(self, step: Step) -> tuple[Tensor, ...]:
        """Return the first carry, in which every stream starts as the token's embedding."""
        hidden = self.embed_tokens(step.input_ids, step.inputs.get("input_embeds"))
        carry = streams_carry(hidden.repeat(1, self.num_streams), self.num_streams)
        return (*carry, self.ngram_ids(step)) if self.ngram_layers else carry

    def ngram_ids(self, step: Step) -> Tensor:
        """Return the ids [tokens] that n-grams are made of."""
        return step.input_ids.clamp(min=0)

    def finish(self, carry: tuple[Tensor, ...]) -> Tensor:
        """Merge the streams into the final hidden states [tokens, hidden]."""
        return self.hyper_connection_mixer(carry)[0]


@register_model("Qwen4MoeForCausalLM")
class Qwen4Moe(Qwen4, Qwen35Moe):
    """The text model of Qwen4, with a mixture of experts in every layer and n-gram embeddings in some."""

    model_type = "qwen4_moe_text"

    def layers_with_ngrams(self, config: Any) -> list[int]:
        """Return the layers of `ple_layer_ids`, which counts from 1."""
        return [number - 1 for number in config.ple_layer_ids]

    def normalises_top_k(self, config: Any) -> bool:
        """Return whether the weights of a token's experts are scaled to sum to one."""
        return config.norm_topk_prob


@register_model("Qwen4ExpForCausalLM")
class Qwen4Exp(Qwen4Moe):
    """The experimental release of Qwen4, which differs only in its config's name and defaults."""

    model_type = "qwen4_exp_text"
