"""MiniMax-M2, and its later releases up to M2.7."""

from functools import partial
from typing import Any

from torch import nn

from tritium import register_model
from tritium.layers import Attention, Experts, Kernels, MoE, Rotary
from tritium.models.families.dense.llama import PreNormDecoder


@register_model("MiniMaxM2ForCausalLM")
class MiniMaxM2(PreNormDecoder):
    """MiniMax-M2: a QK-norm across all heads, and a mixture of experts with sigmoid scores in every layer."""

    model_type = "minimax_m2"
    renames = {
        "block_sparse_moe": "mlp",
        r"mlp\.e_score_correction_bias": "mlp.gate.e_score_correction_bias",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    }

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        """Build attention that rotates a part of each head."""
        qk_norm = partial(self.make_norm, config, kernels)
        return Attention(config, kernels, rotary=Rotary(partial=True), qk_norm=qk_norm, norm_across_heads=True)

    def make_mlp(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build a mixture in which the weights of a token's experts sum to one."""
        num_experts = config.num_local_experts
        experts = Experts(kernels, num_experts, config.hidden_size, config.intermediate_size, config.hidden_act)
        return MoE(kernels, experts, config.num_experts_per_tok, score="sigmoid", float32=True, corrected=True)
