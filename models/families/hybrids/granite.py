"""Granite 4.0, which mixes Mamba-2 with attention, and may have experts beside each layer's MLP."""

from typing import Any

from torch import Tensor, nn

from tritium import register_model
from tritium.layers import Attention, Context, Decoder, Experts, GatedMLP, Kernels, Mamba2, MoE, RMSNorm, Rotary, Step


class GraniteLayer(nn.Module):
    """A pre-norm layer whose blocks' outputs are multiplied by `residual_multiplier`."""

    def __init__(self, config: Any, kernels: Kernels, index: int) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.residual_scale = config.residual_multiplier
        self.input_layernorm = RMSNorm(kernels, hidden, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(kernels, hidden, config.rms_norm_eps)

        self.has_mamba = config.layer_types[index] in ("mamba", "linear_attention")
        if self.has_mamba:
            self.mamba = Mamba2(config, kernels, out_bias=config.mamba_proj_bias)
        else:
            rotary = Rotary() if config.position_embedding_type == "rope" else None
            bias = config.attention_bias
            scale = config.attention_multiplier
            self.self_attn = Attention(config, kernels, rotary=rotary, qkv_bias=bias, out_bias=bias, scale=scale)

        self.shared_mlp = GatedMLP(kernels, hidden, config.shared_intermediate_size, config.hidden_act, fused=True)
        self.block_sparse_moe = None
        if config.num_local_experts:
            experts = Experts(kernels, config.num_local_experts, hidden, config.intermediate_size, config.hidden_act)
            self.block_sparse_moe = MoE(kernels, experts, config.num_experts_per_tok)

    def forward(self, hidden: Tensor, residual: Tensor, context: Context, cache: Any) -> tuple[Tensor, Tensor]:
        """Return the scaled output of the MLP and the experts, and the residual stream."""
        hidden, residual = self.input_layernorm(hidden, residual)
        mixer = self.mamba if self.has_mamba else self.self_attn
        mixed = mixer(hidden, context, cache) * self.residual_scale
        hidden, residual = self.post_attention_layernorm(mixed, residual)
        out = self.shared_mlp(hidden)
        if self.block_sparse_moe is not None:
            out = out + self.block_sparse_moe(hidden, context)
        return out * self.residual_scale, residual


@register_model("GraniteMoeHybridForCausalLM")
class GraniteMoeHybrid(Decoder):
    """Granite 4.0, with constant multipliers of its embeddings, attention scores, blocks and logits."""

    model_type = "granitemoehybrid"
    renames = {
        r"_moe\.input_linear\.weight$": "_moe.experts.gate_up_proj",
        r"_moe\.output_linear\.weight$": "_moe.experts.down_proj",
        r"\.router(\.layer)?\b": ".gate",
        r"\.input_linear\b": ".gate_up_proj",
        r"\.output_linear\b": ".down_proj",
    }

    def build(self, config: Any, kernels: Kernels) -> None:
        super().build(config, kernels)
        self.embedding_scale = config.embedding_multiplier
        self.logit_scale = 1 / config.logits_scaling

    def embed(self, step: Step) -> tuple[Tensor, ...]:
        """Return the scaled embeddings and an empty residual stream. Supplied `input_embeds` are scaled too."""
        hidden, residual = super().embed(step)
        return hidden * self.embedding_scale, residual

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        return GraniteLayer(config, kernels, index)
