"""GLM-4.5, GLM-4.6 and GLM-4.7, with their Air and Flash versions."""

from functools import partial
from typing import Any

from tritium import register_model
from tritium.layers import Attention, Kernels, LatentAttention, Rotary
from tritium.models.families.mixtures.deepseek import DeepseekV3


@register_model("Glm4MoeForCausalLM")
class Glm4Moe(DeepseekV3):
    """GLM-4.5 to 4.7: DeepSeek V3's experts, with grouped-query attention that rotates a part of each head."""

    model_type = "glm4_moe"

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        """Build attention with the config's QKV bias and QK-norm. The output projection never has a bias."""
        return Attention(
            config,
            kernels,
            rotary=Rotary(partial=True),
            qkv_bias=config.attention_bias,
            qk_norm=partial(self.make_norm, config, kernels) if config.use_qk_norm else None,
        )


@register_model("Glm4MoeLiteForCausalLM")
class Glm4MoeLite(DeepseekV3):
    """GLM-4.7-Flash: DeepSeek V3 with a list of the layers that have experts."""

    model_type = "glm4_moe_lite"

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Any:
        """Build latent attention."""
        rotary = Rotary(interleaved=bool(config.rope_interleave))
        # SGLang and vLLM give the latents' norms the config's epsilon. transformers leaves them at DeepSeek's.
        return LatentAttention(config, kernels, rotary=rotary, eps=config.rms_norm_eps)

    def has_experts(self, config: Any, index: int) -> bool:
        """Return whether `mlp_layer_types` gives layer `index` experts."""
        return config.mlp_layer_types[index] == "sparse"
