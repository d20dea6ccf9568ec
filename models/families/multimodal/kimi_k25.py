"""Kimi K2.5 and its successors K2.6 and K2.7: DeepSeek V3's architecture behind the vision encoder MoonViT."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from tritium import register_model
from tritium.layers import Multimodal
from tritium.models.families.mixtures.deepseek import DeepseekV3
from tritium.models.multimodal.kimi_vision import KimiK25Processor, MoonViTAttention

_BLOCK = r"^vision_tower\.encoder\.blocks\.(\d+)\."
_LAYER = r"vision_tower.layers.\1."


@register_model("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration")
class KimiK25(Multimodal, DeepseekV3):
    """Kimi K2.5, under Moonshot's name for the architecture and under transformers'."""

    model_type = "kimi_k25"
    text_type = "deepseek_v3"
    towers = ("vision_tower", "mm_projector")
    processor = KimiK25Processor
    renames = {
        r"^language_model\.(model\.)?": "",
        r"^blocks\.": "layers.",  # as transformers saves the text layers
        _BLOCK + "norm0": _LAYER + "norm1",
        _BLOCK + "norm1": _LAYER + "norm2",
        _BLOCK + r"mlp\.fc0": _LAYER + "mlp.fc1",
        _BLOCK + r"mlp\.fc1": _LAYER + "mlp.fc2",
        _BLOCK + "(wqkv|wo)": _LAYER + r"attn.\2",
        r"^vision_tower\.encoder\.": "vision_tower.",
        r"\.pos_emb\.weight$": ".pos_emb.position_embeddings",
        r"^mm_projector\.proj\.0": "mm_projector.in_proj",
        r"^mm_projector\.proj\.2": "mm_projector.out_proj",
    }
    vision_tower: nn.Module
    mm_projector: nn.Module

    def tower(self, base: nn.Module, name: str) -> nn.Module:
        """Return one of transformers' towers, with attention that takes the checkpoint's weights as they are."""
        tower: Any = super().tower(base, name)
        vision = self.config.vision_config
        if name == "vision_tower":
            for layer in tower.layers:
                layer.attn = MoonViTAttention(vision.hidden_size, vision.num_attention_heads, layer.norm1.weight)
        return tower.requires_grad_(False)

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        """Return the embeddings [tokens, hidden] of some images."""
        merged = self.vision_tower(inputs["pixel_values"], grid_thw=inputs["grid"]).pooler_output
        return [self.mm_projector(merged).flatten(0, -2)]
