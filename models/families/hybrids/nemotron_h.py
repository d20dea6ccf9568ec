"""Nemotron-H and Nemotron 3, in which each layer is a single block: Mamba-2, attention, an MLP or a mixture."""

from typing import Any

from torch import Tensor, nn

from tritium import InputError, register_model
from tritium.layers import MLP, Attention, Context, Decoder, Experts, Kernels, Mamba2, MoE, RMSNorm, norm_then
from tritium.models.families.mixtures.deepseek import grouped_sigmoid_moe


class SingleBlockLayer(nn.Module):
    """A norm and then attention or Mamba-2. It takes and returns the latest block's output and the residual stream."""

    def __init__(self, norm: nn.Module, mixer: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.mixer = mixer

    def forward(self, hidden: Tensor, residual: Tensor, context: Context, cache: Any) -> tuple[Tensor, Tensor]:
        return norm_then(self.norm, self.mixer, hidden, residual, context, cache)


class FeedForwardLayer(SingleBlockLayer):
    """A norm and then an MLP or a mixture of experts. Such a layer has no cache."""

    def forward(self, hidden: Tensor, residual: Tensor, context: Context, cache: Any) -> tuple[Tensor, Tensor]:
        return norm_then(self.norm, self.mixer, hidden, residual, context)


@register_model("NemotronHForCausalLM")
class NemotronH(Decoder):
    """Nemotron-H. Its attention has no rotary embedding, whatever `rope_theta` says, and its MLPs have no gate."""

    model_type = "nemotron_h"
    renames = {r"^backbone\.": "", r"^embeddings\b": "embed_tokens", r"^norm_f\b": "norm"}

    def make_norm(self, config: Any, kernels: Kernels, width: int) -> RMSNorm:
        return RMSNorm(kernels, width, config.layer_norm_epsilon)

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build the kind of layer that `layers_block_type` names. transformers derives that list from a pattern."""
        norm = self.make_norm(config, kernels, config.hidden_size)
        match config.layers_block_type[index]:
            case "mamba" | "linear_attention":
                return SingleBlockLayer(norm, self.make_mamba(config, kernels))
            case "attention" | "full_attention":
                return SingleBlockLayer(norm, Attention(config, kernels, rotary=None))
            case "mlp":
                width = config.intermediate_size
                mlp = MLP(kernels, config.hidden_size, width, config.mlp_hidden_act, bias=config.mlp_bias)
                return FeedForwardLayer(norm, mlp)
            case "moe":
                return FeedForwardLayer(norm, self.make_moe(config, kernels))
            case unknown:
                raise InputError(f"layers_block_type has the unknown kind of layer {unknown!r}")

    def make_mamba(self, config: Any, kernels: Kernels) -> Mamba2:
        """Build Mamba-2. Only `time_step_limit` bounds its time step: `time_step_min` is for initialising weights."""
        return Mamba2(
            config,
            kernels,
            heads=config.mamba_num_heads,
            head_dim=config.mamba_head_dim,
            groups=config.n_groups,
            state_size=config.ssm_state_size,
            conv_size=config.conv_kernel,
            act=config.mamba_hidden_act,
            eps=config.layer_norm_epsilon,
            dt_limits=config.time_step_limit,
            in_bias=config.use_bias,
            conv_bias=config.use_conv_bias,
            out_bias=config.use_bias,
        )

    def make_moe(self, config: Any, kernels: Kernels) -> MoE:
        """Build a mixture with DeepSeek V3's router. In the larger models its experts work in a latent space."""
        if config.mlp_bias:
            raise InputError("mlp_bias is not supported in a nemotron_h model with experts")
        experts = Experts(
            kernels,
            config.n_routed_experts,
            config.hidden_size,
            config.moe_intermediate_size,
            config.mlp_hidden_act,
            gated=False,
            shared=config.moe_shared_expert_intermediate_size,
            latent=config.moe_latent_size,
        )
        return grouped_sigmoid_moe(config, kernels, experts)
