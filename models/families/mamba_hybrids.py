"""Bamba, in which most layers have Mamba-2 in place of attention, and Falcon-H1, in which every layer has both."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tritium import InputError, register_model
from tritium.layers import Attention, Context, GatedMLP, Kernels, Mamba2, Rotary, Step
from tritium.models.families.llama import PreNormDecoder


class MixerLayer(nn.Module):
    """A pre-norm layer whose attention, or what stands in for it, has this name."""

    def __init__(self, norms: Sequence[nn.Module], name: str, mixer: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = norms
        self.add_module(name, mixer)
        self.name, self.mlp = name, mlp

    def mix(self, x: Tensor, context: Context, cache: Any) -> Tensor:
        return getattr(self, self.name)(x, context, cache)

    def forward(self, hidden: Tensor, residual: Tensor, context: Context, cache: Any) -> tuple[Tensor, Tensor]:
        hidden, residual = self.input_layernorm(hidden, residual)
        hidden, residual = self.post_attention_layernorm(self.mix(hidden, context, cache), residual)
        return self.mlp(hidden, context), residual


@register_model("BambaForCausalLM")
class Bamba(PreNormDecoder):
    model_type = "bamba"
    renames = {"feed_forward": "mlp", "pre_ff_layernorm": "post_attention_layernorm", "^final_layernorm": "norm"}

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        norms, bias = [self.make_norm(config, kernels, config.hidden_size) for _ in range(2)], config.attention_bias
        mlp = GatedMLP(kernels, config.hidden_size, config.intermediate_size, config.hidden_act, bias=config.mlp_bias)
        if index not in (config.attn_layer_indices or ()):
            return MixerLayer(norms, "mamba", Mamba2(config, kernels, out_bias=config.mamba_proj_bias), mlp)
        attention = Attention(config, kernels, rotary=Rotary(partial=True), qkv_bias=bias, out_bias=bias)
        return MixerLayer(norms, "self_attn", attention, mlp)


class ScaledMLP(GatedMLP):
    """The gate and the output have multipliers."""

    def __init__(self, config: Any, kernels: Kernels) -> None:
        super().__init__(kernels, config.hidden_size, config.intermediate_size, config.hidden_act, bias=config.mlp_bias)
        self.gate_scale, self.down_scale = config.mlp_multipliers

    def _own_part(self, x: Tensor) -> Tensor:
        gate_up = self.gate_up_proj(x)
        gate_up[:, : gate_up.shape[1] // 2].mul_(self.gate_scale)
        return self.down_proj(self.gate(gate_up, *self.how)).mul_(self.down_scale)


class ParallelLayer(MixerLayer):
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
        self.scales = config.ssm_out_multiplier, config.attention_in_multiplier, config.attention_out_multiplier

    def mix(self, x: Tensor, context: Context, cache: Any) -> Tensor:
        mamba_out, attention_in, attention_out = self.scales
        recurred = super().mix(x, context, cache[0])
        attended = self.self_attn(x if attention_in == 1 else x * attention_in, context.others[0], cache[1])
        return torch.add(recurred * mamba_out, attended, alpha=attention_out)


@register_model("FalconH1ForCausalLM")
class FalconH1(Bamba):
    model_type = "falcon_h1"

    def build(self, config: Any, kernels: Kernels) -> None:
        for name, count in ("ssm_multipliers", 5), ("mlp_multipliers", 2):
            if len(getattr(config, name)) != count:
                raise InputError(f"{name} must be {count} numbers, got {len(getattr(config, name))}")
        super().build(config, kernels)
        self.embedding_scale, self.logit_scale = config.embedding_multiplier, config.lm_head_multiplier

    def embed(self, step: Step) -> tuple[Tensor, ...]:
        hidden, zeros = super().embed(step)
        return torch.where(step.input_ids[:, None] < 0, hidden, hidden * self.embedding_scale), zeros

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        return ParallelLayer(config, kernels, [self.make_norm(config, kernels, config.hidden_size) for _ in range(2)])
