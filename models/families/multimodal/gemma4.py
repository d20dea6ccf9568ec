"""Gemma 4 with images."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tritium import register_model
from tritium.layers import MAX_SPANS, Kernels, ModelSetup, Multimodal, Step
from tritium.models.families.mixtures.gemma4 import Gemma4
from tritium.models.multimodal.processors import Gemma4Processor


@register_model("Gemma4ForConditionalGeneration")
class Gemma4Vision(Multimodal, Gemma4):
    """Gemma 4's text model behind its vision encoder. The small models' audio encoder is left unread."""

    model_type = "gemma4"
    towers = ("vision_tower", "embed_vision")
    processor = Gemma4Processor
    spans = MAX_SPANS
    renames = {r"^language_model\.": "", **Gemma4.renames}
    ignores = (r"^(audio_tower|embed_audio)\.",)
    vision_tower: nn.Module
    embed_vision: nn.Module

    def __init__(self, config: Any, kernels: Kernels, setup: ModelSetup) -> None:
        super().__init__(config, kernels, setup)
        media_ids = config.image_token_id, config.video_token_id, config.audio_token_id
        self.media_ids = torch.tensor([token for token in media_ids if token is not None], device=kernels.device)

    @classmethod
    def two_way_span(cls, config: Any) -> int:
        """Return the most tokens of one image, if they attend to each other in both directions."""
        if config.vision_config is None or config.text_config.use_bidirectional_attention != "vision":
            return 0
        return getattr(config, "vision_soft_tokens_per_image", 280)

    def embedded_ids(self, step: Step) -> Tensor:
        """Return the step's ids [tokens]. As in transformers, a media token that has no features counts as padding."""
        is_media = (step.input_ids[:, None] == self.media_ids).any(1)
        return step.input_ids.masked_fill(is_media, self.padding_id)

    def drop_text_layers(self, config: Any) -> None:
        """Leave transformers only the least text model that it can build, and no audio encoder."""
        text_config = config.text_config
        config.audio_config = None
        config.text_config = type(text_config)(
            hidden_size=text_config.hidden_size,
            hidden_size_per_layer_input=0,
            intermediate_size=1,
            num_attention_heads=1,
            num_key_value_heads=1,
            num_hidden_layers=1,
            layer_types=["full_attention"],
            vocab_size=3,
        )

    def tower(self, base: nn.Module, name: str) -> nn.Module:
        """Return the tower, or an empty module if the config has no vision encoder."""
        return getattr(base, name) or nn.Module()

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        """Return the embeddings [tokens, hidden] of one image."""
        return [self.embed_vision(self.vision_tower(**inputs).last_hidden_state)]
