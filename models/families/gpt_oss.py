"""GPT-OSS: attention sinks, local layers between global ones, and experts with a clamped gate."""

from typing import Any

from torch import nn

from tritium import register_model
from tritium.layers import Attention, Experts, Kernels, MoE, layer_window
from tritium.models.families.llama import PreNormDecoder


@register_model("GptOssForCausalLM")
class GptOss(PreNormDecoder):
    model_type = "gpt_oss"
    renames = {r"mlp\.router": "mlp.gate"}

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        bias = config.attention_bias
        return Attention(config, kernels, qkv_bias=bias, out_bias=bias, sinks=True, window=layer_window(config, index))

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        clamp = getattr(config, "swiglu_limit", 7.0), getattr(config, "swiglu_alpha", 1.702)
        experts = Experts(
            kernels, config.num_local_experts, config.hidden_size, config.intermediate_size, "silu", clamp
        )
        return MoE(kernels, experts, config.num_experts_per_tok, bias=True)
