"""Kimi Linear, in which most layers have Kimi Delta Attention and the others have MLA without positions."""

from typing import Any

from tritium import InputError, register_model
from tritium.layers import Experts, Kernels, KimiDeltaAttention, LatentAttention
from tritium.models.families.mixtures.deepseek import DeepseekV3


@register_model("KimiLinearForCausalLM")
class KimiLinear(DeepseekV3):
    """Kimi Linear, whose MLPs and router are those of DeepSeek V3."""

    model_type = "kimi_linear"
    renames = {
        r"\.block_sparse_moe\b": ".mlp",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
        r"\.forget_gate\.": ".",
    }

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Any:
        """Build the token mixer that `layer_types` names."""
        layer_type = config.layer_types[index]
        if layer_type == "linear_attention":
            return KimiDeltaAttention(config, kernels)
        if layer_type != "full_attention":
            raise InputError(f"layer_types has {layer_type!r}, which this family does not")
        return LatentAttention(config, kernels, rotary=None)

    def has_experts(self, config: Any, index: int) -> bool:
        """Return whether `mlp_layer_types` gives layer `index` experts."""
        return config.mlp_layer_types[index] == "sparse"

    def make_experts(self, config: Any, kernels: Kernels) -> Experts:
        """Build the routed experts. The shared experts count as one MLP of their combined width."""
        width = config.moe_intermediate_size
        shared_width = width * (config.n_shared_experts or 0)
        num_experts = config.num_local_experts
        return Experts(kernels, num_experts, config.hidden_size, width, config.hidden_act, shared=shared_width)
