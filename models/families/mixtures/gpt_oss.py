"""GPT-OSS."""

from typing import Any

from torch import nn

from tritium import register_model
from tritium.layers import Attention, Experts, Kernels, MoE, layer_window
from tritium.models.families.dense.llama import PreNormDecoder


@register_model("GptOssForCausalLM")
class GptOss(PreNormDecoder):
    """GPT-OSS: attention sinks, sliding-window layers between full-attention layers, and experts in every layer."""

    model_type = "gpt_oss"
    renames = {r"mlp\.router": "mlp.gate"}

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        """Build attention with a learned sink for each head."""
        bias = config.attention_bias
        return Attention(config, kernels, qkv_bias=bias, out_bias=bias, sinks=True, window=layer_window(config, index))

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build a mixture of experts that have biases and a clamped SwiGLU."""
        limit = getattr(config, "swiglu_limit", 7.0)
        alpha = getattr(config, "swiglu_alpha", 1.702)
        experts = Experts(
            kernels,
            config.num_local_experts,
            config.hidden_size,
            config.intermediate_size,
            "silu",
            clamp=(limit, alpha),
        )
        return MoE(kernels, experts, config.num_experts_per_tok, bias=True)
