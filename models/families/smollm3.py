"""SmolLM3: Llama with some layers that do not rotate."""

from typing import Any

from tritium import register_model
from tritium.layers import Attention, Kernels, Rotary, layer_window
from tritium.models.families.llama import Llama


@register_model("SmolLM3ForCausalLM")
class SmolLM3(Llama):
    model_type = "smollm3"

    def make_attention(self, config: Any, kernels: Kernels, index: int) -> Attention:
        bias, rotary = config.attention_bias, Rotary() if config.no_rope_layers[index] else None  # 1 means it rotates
        return Attention(
            config, kernels, rotary=rotary, qkv_bias=bias, out_bias=bias, window=layer_window(config, index)
        )
