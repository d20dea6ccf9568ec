"""Qwen2-Audio."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tritium import register_model
from tritium.layers import Multimodal
from tritium.models.families.dense.qwen import Qwen2
from tritium.models.multimodal.model import padding_mask
from tritium.models.multimodal.processors import Qwen2AudioProcessor


@register_model("Qwen2AudioForConditionalGeneration")
class Qwen2Audio(Multimodal, Qwen2):
    """Qwen2-Audio: a Whisper encoder, whose features are the embeddings of a Qwen2 model's audio tokens."""

    model_type = "qwen2_audio"
    text_type = "qwen2"
    towers = ("audio_tower", "multi_modal_projector")
    processor = Qwen2AudioProcessor
    renames = {r"^language_model\.(model\.)*": ""}
    audio_tower: nn.Module
    multi_modal_projector: nn.Module

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        """Return the embeddings [tokens, hidden] of one clip. The caller drops the padding's rows at the end."""
        frame_mask = inputs["feature_attention_mask"]  # [1, mel frames]
        # The encoder's convolutions halve the number of frames.
        num_positions = frame_mask.shape[1] // 2
        num_valid = (frame_mask.sum(1, keepdim=True) + 1) // 2
        is_valid = torch.arange(num_positions, device=frame_mask.device) < num_valid
        mask = padding_mask(is_valid, self.dtype).expand(-1, -1, num_positions, -1)
        hidden = self.audio_tower(inputs["input_features"], attention_mask=mask).last_hidden_state
        return [self.multi_modal_projector(hidden[0])]
