"""Bamba, in which most layers have Mamba-2 in place of attention, and Falcon-H1, in which every layer has both."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tritium import InputError, register_model
from tritium.layers import Attention, Context, GatedMLP, Kernels, Mamba2, Rotary, Step
from tritium.models.families.dense.llama import PreNormDecoder


class MixerLayer(nn.Module):
    """A pre-norm layer whose token mixer is attention or a recurrent block. The checkpoint calls it `mixer_name`."""

    def __init__(self, norms: Sequence[nn.Module], mixer_name: str, mixer: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = norms
        self.mixer_name = mixer_name
        self.add_module(mixer_name, mixer)
        self.mlp = mlp

    def mix(self, x: Tensor, context: Context, cache: Any) -> Tensor:
        """Run the token mixer on x [tokens, hidden]."""
        mixer = getattr(self, self.mixer_name)
        return mixer(x, context, cache)

    def forward(self, hidden: Tensor, residual: Tensor, context: Context, cache: Any) -> tuple[Tensor, Tensor]:
        """Return the MLP's output and the residual stream."""
        hidden, residual = self.input_layernorm(hidden, residual)
        hidden = self.mix(hidden, context, cache)
        hidden, residual = self.post_attention_layernorm(hidden, residual)
        return self.mlp(hidden, context), residual


@register_model("BambaForCausalLM")
class Bamba(PreNormDecoder):
    """Bamba: attention in the layers of `attn_layer_indices`, and Mamba-2 in the others."""

    model_type = "bamba"
    renames = {
        "feed_forward": "mlp",
        "pre_ff_layernorm": "post_attention_layernorm",
        "^final_layernorm": "norm",
    }

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build layer `index` from two norms, its token mixer and a gated MLP."""
        bias = config.attention_bias
        norms = [self.make_norm(config, kernels, config.hidden_size) for _ in range(2)]
        mlp = GatedMLP(kernels, config.hidden_size, config.intermediate_size, config.hidden_act, bias=config.mlp_bias)
        if index in (config.attn_layer_indices or ()):
            attention = Attention(config, kernels, rotary=Rotary(partial=True), qkv_bias=bias, out_bias=bias)
            return MixerLayer(norms, "self_attn", attention, mlp)
        mamba = Mamba2(config, kernels, out_bias=config.mamba_proj_bias)
        return MixerLayer(norms, "mamba", mamba, mlp)


class ScaledMLP(GatedMLP):
    """Falcon-H1's MLP, which multiplies its gate and its output by constants."""

    def __init__(self, config: Any, kernels: Kernels) -> None:
        super().__init__(kernels, config.hidden_size, config.intermediate_size, config.hidden_act, bias=config.mlp_bias)
        self.gate_scale, self.down_scale = config.mlp_multipliers

    def _own_part(self, x: Tensor) -> Tensor:
        gate_up = self.gate_up_proj(x)
        gate_up[:, : gate_up.shape[1] // 2].mul_(self.gate_scale)
        return self.down_proj(self.gate(gate_up, *self.gate_arguments)).mul_(self.down_scale)


class ParallelLayer(MixerLayer):
    """Falcon-H1's layer, whose token mixer is a weighted sum of Mamba-2 and attention over the same input."""

    def __init__(self, config: Any, kernels: Kernels, norms: list[nn.Module]) -> None:
        mamba = Mamba2(
            config,
            kernels,
            norm=config.mamba_rms_norm,
            gate_first=not config.mamba_norm_before_gate,
            out_bias=config.projectors_bias,
            in_scale=config.ssm_in_multiplier,
            scales=config.ssm_multipliers,
        )
        super().__init__(norms, "mamba", mamba, ScaledMLP(config, kernels))
        bias = config.attention_bias
        self.self_attn = Attention(config, kernels, qkv_bias=bias, out_bias=bias, key_scale=config.key_multiplier)
        self.mamba_out_scale = config.ssm_out_multiplier
        self.attention_in_scale = config.attention_in_multiplier
        self.attention_out_scale = config.attention_out_multiplier

    def mix(self, x: Tensor, context: Context, cache: Any) -> Tensor:
        """Run both mixers on x [tokens, hidden]. `cache` holds the recurrent state, then the KV cache."""
        state_cache, kv_cache = cache
        mamba_out = super().mix(x, context, state_cache)
        if self.attention_in_scale != 1:
            x = x * self.attention_in_scale
        attention_out = self.self_attn(x, context.others[0], kv_cache)
        return torch.add(mamba_out * self.mamba_out_scale, attention_out, alpha=self.attention_out_scale)


@register_model("FalconH1ForCausalLM")
class FalconH1(Bamba):
    """Falcon-H1: Mamba-2 and attention side by side in every layer, with constant multipliers throughout."""

    model_type = "falcon_h1"

    def build(self, config: Any, kernels: Kernels) -> None:
        """Check the config's multipliers, and set those of the embeddings and the logits."""
        for name, expected_len in {"ssm_multipliers": 5, "mlp_multipliers": 2}.items():
            multipliers = getattr(config, name)
            if len(multipliers) != expected_len:
                raise InputError(f"{name} must be {expected_len} numbers, got {len(multipliers)}")
        super().build(config, kernels)
        self.embedding_scale = config.embedding_multiplier
        self.logit_scale = config.lm_head_multiplier

    def embed(self, step: Step) -> tuple[Tensor, ...]:
        """Return the scaled embeddings and an empty residual stream. Supplied `input_embeds` are not scaled."""
        hidden, residual = super().embed(step)
        is_supplied = step.input_ids[:, None] < 0
        return torch.where(is_supplied, hidden, hidden * self.embedding_scale), residual

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build a layer with both token mixers."""
        norms = [self.make_norm(config, kernels, config.hidden_size) for _ in range(2)]
        return ParallelLayer(config, kernels, norms)
