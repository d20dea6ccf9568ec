"""Mistral, Ministral, Ministral 3 and Mixtral."""

from typing import Any

from torch import nn

from tritium import register_model
from tritium.layers import Attention, Experts, Kernels, MoE, Temperature
from tritium.models.families.dense.llama import PreNormDecoder


@register_model("MistralForCausalLM", "MinistralForCausalLM")
class Mistral(PreNormDecoder):
    """Mistral: Llama with a sliding window."""

    model_type = "mistral"

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        """Build sliding-window attention, unless the config lists this layer as full attention."""
        layer_types = getattr(config, "layer_types", None)  # only Ministral's config has them
        if layer_types and layer_types[index] == "full_attention":
            return Attention(config, kernels)
        return Attention(config, kernels, window=config.sliding_window)


@register_model("Ministral3ForCausalLM")
class Ministral3(PreNormDecoder):
    """Ministral 3 and Devstral 2: Mistral whose queries grow once a sequence is longer than it was trained on."""

    model_type = "ministral3"

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        """Build attention with the temperature that the RoPE settings give, if they give one."""
        rope = config.rope_parameters
        temperature = None
        if strength := rope.get("llama_4_scaling_beta"):
            temperature = Temperature(rope.get("original_max_position_embeddings"), strength)
        return Attention(config, kernels, window=config.sliding_window, temperature=temperature)


@register_model("MixtralForCausalLM")
class Mixtral(PreNormDecoder):
    """Mixtral: Mistral with a mixture of experts in every layer."""

    model_type = "mixtral"
    renames = {
        "block_sparse_moe": "mlp",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    }

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        """Build attention with the config's sliding window, if it has one."""
        return Attention(config, kernels, window=config.sliding_window)

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build a mixture in which the weights of a token's experts sum to one."""
        num_experts = config.num_local_experts
        experts = Experts(kernels, num_experts, config.hidden_size, config.intermediate_size, config.hidden_act)
        return MoE(kernels, experts, config.num_experts_per_tok, normalise=True)
