"""Qwen2-Audio: a Whisper encoder whose features are a Qwen2's embeddings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritium import register_model
from tritium.models.families.qwen import Qwen2
from tritium.models.multimodal.model import Multimodal, padding_mask
from tritium.models.multimodal.processors import Clips


@register_model("Qwen2AudioForConditionalGeneration")
class Qwen2Audio(Multimodal, Qwen2):
    model_type, text_type, towers, processor = "qwen2_audio", "qwen2", ("audio_tower", "multi_modal_projector"), Clips
    renames = {r"^language_model\.(model\.)*": ""}
    audio_tower: Any
    multi_modal_projector: Any

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        """The features of the padding come last, and the caller leaves them out."""
        frames = inputs["feature_attention_mask"]
        valid = torch.arange(frames.shape[1] // 2, device=frames.device) < (frames.sum(1, keepdim=True) + 1) // 2
        mask = padding_mask(valid, self.dtype).expand(-1, -1, valid.shape[1], -1)
        hidden = self.audio_tower(inputs["input_features"], attention_mask=mask).last_hidden_state
        return [self.multi_modal_projector(hidden[0])]
