"""Xiaomi's MiMo-7B and MiMo-V2-Flash."""

from typing import Any

from tritium import register_model
from tritium.layers import Attention, Experts, Kernels, Rotary, layer_window
from tritium.models.families.dense.qwen import Qwen2
from tritium.models.families.mixtures.deepseek import DeepseekV3


@register_model("MiMoForCausalLM")
class MiMo(Qwen2):
    """MiMo-7B: Qwen2 under another name, whose checkpoint also holds a prediction head."""

    ignores = (r"^mtp_layers\.",)


@register_model("MiMoV2FlashForCausalLM")
class MiMoV2Flash(DeepseekV3):
    """MiMo-V2-Flash: DeepSeek V3's router, values narrower than keys, and five window layers to each full one."""

    model_type = "mimo_v2_flash"
    renames = {"attention_sink_bias": "sinks"}

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        """Build attention. A layer with a window has sinks, twice the KV heads, and rotary settings of its own."""
        window = layer_window(config, index)
        value_scale = config.attention_value_scale
        return Attention(
            config,
            kernels,
            rotary=Rotary(partial=True, layer_type=config.layer_types[index]),
            qkv_bias=config.attention_bias,
            num_kv_heads=config.num_key_value_heads * (1 if window is None else 2),
            value_dim=config.v_head_dim,
            value_scale=1.0 if value_scale is None else value_scale,
            window=window,
            sinks=window is not None,
        )

    def has_experts(self, config: Any, index: int) -> bool:
        """Return whether `mlp_layer_types` gives layer `index` experts."""
        return config.mlp_layer_types[index] == "sparse"

    def make_experts(self, config: Any, kernels: Kernels) -> Experts:
        """Build the routed experts. There are no shared ones."""
        width = config.moe_intermediate_size
        return Experts(kernels, config.n_routed_experts, config.hidden_size, width, config.hidden_act)
