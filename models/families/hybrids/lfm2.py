"""LFM2 and LFM2-MoE, in which most layers have a short convolution in place of attention."""

import math
from functools import partial
from typing import Any

from torch import nn

from tritium import InputError, register_model
from tritium.layers import Attention, Experts, GatedMLP, Kernels, MoE, RMSNorm, ShortConvolution
from tritium.models.families.dense.llama import PreNormDecoder


@register_model("Lfm2ForCausalLM")
class Lfm2(PreNormDecoder):
    """LFM2: `layer_types` gives each layer a convolution, or attention with norms of its queries and keys."""

    model_type = "lfm2"
    renames = {
        r"\.self_attn\.out_proj\b": ".self_attn.o_proj",
        r"(?<=\d)\.conv\b": ".self_attn",  # a convolution takes the place of attention, and keeps its `out_proj`
        r"\.([qk])_layernorm\b": r".\1_norm",
        r"\.operator_norm\b": ".input_layernorm",
        r"\.ffn_norm\b": ".post_attention_layernorm",
        r"\.feed_forward\b": ".mlp",
        r"\.w1\b": ".gate_proj",
        r"\.w3\b": ".up_proj",
        r"\.w2\b": ".down_proj",
        r"\.expert_bias$": ".gate.e_score_correction_bias",
        r"^embedding_norm\b": "norm",
    }

    def make_norm(self, config: Any, kernels: Kernels, width: int) -> RMSNorm:
        return RMSNorm(kernels, width, config.norm_eps)

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Any:
        """Build the token mixer of layer `index`."""
        if config.layer_types is None:
            raise InputError("the config has no layer_types, which must say which layers have attention")
        if config.layer_types[index] == "conv":
            return ShortConvolution(kernels, config.hidden_size, config.conv_L_cache, bias=config.conv_bias)
        return Attention(config, kernels, qk_norm=partial(self.make_norm, config, kernels))

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build a gated MLP. The config may give its width as the first Llama's code did, before it is adjusted."""
        width = config.intermediate_size
        if config.block_auto_adjust_ff_dim:
            width = 2 * width // 3
            if config.block_ffn_dim_multiplier is not None:
                width = int(config.block_ffn_dim_multiplier * width)
                width = math.ceil(width / config.block_multiple_of) * config.block_multiple_of
        return GatedMLP(kernels, config.hidden_size, width, "silu")


@register_model("Lfm2MoeForCausalLM")
class Lfm2Moe(Lfm2):
    """LFM2 with a mixture of experts in all but the first `num_dense_layers` layers."""

    model_type = "lfm2_moe"

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build a gated MLP, or a mixture with sigmoid scores."""
        if index < config.num_dense_layers:
            return GatedMLP(kernels, config.hidden_size, config.intermediate_size, "silu")
        return MoE(
            kernels,
            Experts(kernels, config.num_experts, config.hidden_size, config.moe_intermediate_size, "silu"),
            config.num_experts_per_tok,
            normalise=config.norm_topk_prob,
            score="sigmoid",
            scale=config.routed_scaling_factor,
            corrected=config.use_expert_bias,
        )
