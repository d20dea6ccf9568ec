"""SmolLM3."""

from typing import Any

from tritium import register_model
from tritium.layers import Attention, Kernels, Rotary, layer_window
from tritium.models.families.dense.llama import Llama


@register_model("SmolLM3ForCausalLM")
class SmolLM3(Llama):
    """SmolLM3: Llama with some layers that have no rotary embedding."""

    model_type = "smollm3"

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        """Build attention with or without the rotary embedding, as the config says for this layer."""
        has_rotary = config.no_rope_layers[index]  # despite the field's name, 1 marks a layer that has it
        return Attention(
            config,
            kernels,
            rotary=Rotary() if has_rotary else None,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            window=layer_window(config, index),
        )
