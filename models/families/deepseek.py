"""DeepSeek V2 and V3, and the models that share their architecture names, such as R1 and Kimi K2."""

from typing import Any

from torch import nn

from tritium import InputError, register_model
from tritium.layers import Experts, GatedMLP, Kernels, LatentAttention, MoE, Rotary
from tritium.models.families.llama import PreNormDecoder


@register_model("DeepseekV3ForCausalLM")
class DeepseekV3(PreNormDecoder):
    model_type = "deepseek_v3"

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Any:
        return LatentAttention(config, kernels, rotary=Rotary(interleaved=bool(config.rope_interleave)))

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        if index >= config.first_k_dense_replace:
            return self.make_moe(config, kernels)
        return GatedMLP(kernels, config.hidden_size, config.intermediate_size, config.hidden_act)

    def make_moe(self, config: Any, kernels: Kernels) -> MoE:
        return MoE(
            kernels, self.make_experts(config, kernels), config.num_experts_per_tok,
            normalise=bool(config.norm_topk_prob), score="sigmoid", scale=config.routed_scaling_factor, float32=True,
            corrected=True, groups=(config.n_group, config.topk_group, 2),
        )  # fmt: skip

    def make_experts(self, config: Any, kernels: Kernels) -> Experts:
        count, width = config.n_routed_experts, config.moe_intermediate_size
        shared = width * (config.n_shared_experts or 0)
        return Experts(kernels, count, config.hidden_size, width, config.hidden_act, shared=shared)


@register_model("DeepseekV2ForCausalLM")
class DeepseekV2(DeepseekV3):
    model_type = "deepseek_v2"

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Any:
        return LatentAttention(config, kernels)

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        if config.mlp_bias:
            raise InputError("mlp_bias is not supported in deepseek_v2")
        return super().make_mlp(config, kernels, index)

    def make_moe(self, config: Any, kernels: Kernels) -> MoE:
        groups = {"greedy": None, "group_limited_greedy": (config.n_group, config.topk_group, 1)}
        if config.topk_method not in groups:
            raise InputError(f"topk_method must be {' or '.join(groups)}, got {config.topk_method!r}")
        return MoE(
            kernels, self.make_experts(config, kernels), config.num_experts_per_tok, normalise=False,
            scale=config.routed_scaling_factor, float32=True, groups=groups[config.topk_method],
        )  # fmt: skip
