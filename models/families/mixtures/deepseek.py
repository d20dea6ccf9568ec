"""DeepSeek V2 and V3, and the models that share their architecture names, such as R1 and Kimi K2."""

from typing import Any

from torch import nn

from tritium import InputError, register_model
from tritium.layers import Experts, GatedMLP, Kernels, LatentAttention, MoE, Rotary
from tritium.models.families.dense.llama import PreNormDecoder


def grouped_sigmoid_moe(config: Any, kernels: Kernels, experts: Experts) -> MoE:
    """Build a mixture with DeepSeek V3's router, which has sigmoid scores and ranks groups by their best two."""
    return MoE(
        kernels,
        experts,
        config.num_experts_per_tok,
        normalise=bool(config.norm_topk_prob),
        score="sigmoid",
        scale=config.routed_scaling_factor,
        float32=True,
        corrected=True,
        groups=(config.n_group, config.topk_group, 2),
    )


@register_model("DeepseekV3ForCausalLM")
class DeepseekV3(PreNormDecoder):
    """DeepSeek V3: multi-head latent attention (MLA), and routed and shared experts after a few dense layers."""

    model_type = "deepseek_v3"

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Any:
        """Build latent attention."""
        rotary = Rotary(interleaved=bool(config.rope_interleave))
        return LatentAttention(config, kernels, rotary=rotary)

    def has_experts(self, config: Any, index: int) -> bool:
        """Return whether layer `index` has experts, as all do but the first `first_k_dense_replace`."""
        return index >= config.first_k_dense_replace

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build the mixture of experts or the dense MLP of layer `index`."""
        if self.has_experts(config, index):
            return self.make_moe(config, kernels)
        return GatedMLP(kernels, config.hidden_size, config.intermediate_size, config.hidden_act)

    def make_moe(self, config: Any, kernels: Kernels) -> MoE:
        """Build the mixture of experts."""
        return grouped_sigmoid_moe(config, kernels, self.make_experts(config, kernels))

    def make_experts(self, config: Any, kernels: Kernels) -> Experts:
        """Build the routed experts. The shared experts count as one MLP of their combined width."""
        width = config.moe_intermediate_size
        shared_width = width * (config.n_shared_experts or 0)
        num_experts = config.n_routed_experts
        return Experts(kernels, num_experts, config.hidden_size, width, config.hidden_act, shared=shared_width)


@register_model("DeepseekV2ForCausalLM")
class DeepseekV2(DeepseekV3):
    """DeepSeek V2, which differs from V3 in its router."""

    model_type = "deepseek_v2"

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Any:
        """Build latent attention, whose rotary embedding is always interleaved in V2."""
        return LatentAttention(config, kernels)

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build V3's MLP or mixture, neither of which has biases."""
        if config.mlp_bias:
            raise InputError("mlp_bias is not supported in deepseek_v2")
        return super().make_mlp(config, kernels, index)

    def make_moe(self, config: Any, kernels: Kernels) -> MoE:
        """Build a mixture with softmax scores, whose router may rank groups of experts by their best one."""
        groups_by_method = {
            "greedy": None,
            "group_limited_greedy": (config.n_group, config.topk_group, 1),
        }
        if config.topk_method not in groups_by_method:
            raise InputError(f"topk_method must be {' or '.join(groups_by_method)}, got {config.topk_method!r}")
        return MoE(
            kernels,
            self.make_experts(config, kernels),
            config.num_experts_per_tok,
            normalise=False,
            scale=config.routed_scaling_factor,
            float32=True,
            groups=groups_by_method[config.topk_method],
        )
