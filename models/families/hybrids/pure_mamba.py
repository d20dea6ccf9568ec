"""Mamba-2 without any attention or MLP, as in Codestral Mamba."""

from typing import Any

from torch import nn

from tritium import register_model
from tritium.layers import Kernels, Mamba2
from tritium.models.families.hybrids.nemotron_h import NemotronH, SingleBlockLayer


@register_model("Mamba2ForCausalLM")
class PureMamba2(NemotronH):
    """A stack of Mamba-2 layers, with the tensor names that Nemotron-H took from it."""

    model_type = "mamba2"

    @classmethod
    def longest(cls, config: Any) -> int:
        """Return a default context length. The model has no positions, so its config gives none."""
        return getattr(config, "max_position_embeddings", None) or 262_144

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        mamba = Mamba2(
            config,
            kernels,
            heads=config.num_heads,
            head_dim=config.head_dim,
            groups=config.n_groups,
            state_size=config.state_size,
            conv_size=config.conv_kernel,
            eps=config.layer_norm_epsilon,
            in_bias=config.use_bias,
            conv_bias=config.use_conv_bias,
            out_bias=config.use_bias,
        )
        return SingleBlockLayer(self.make_norm(config, kernels, config.hidden_size), mamba)
