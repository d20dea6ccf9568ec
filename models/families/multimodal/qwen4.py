"""Qwen4 with Qwen3.5's vision encoder and M-RoPE."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritium import register_model
from tritium.layers import Kernels, ModelSetup, Step, TokenInput
from tritium.models.families.hybrids.qwen4 import Qwen4, Qwen4Moe
from tritium.models.families.multimodal.qwen_vl import Qwen35VL


@register_model("Qwen4ForConditionalGeneration")
class Qwen4VL(Qwen35VL, Qwen4):
    """Qwen4 with its vision encoder, and dense MLPs."""

    model_type = "qwen4"


@register_model("Qwen4MoeForConditionalGeneration")
class Qwen4MoeVL(Qwen35VL, Qwen4Moe):
    """Qwen4 with its vision encoder, mixtures of experts and n-gram embeddings.

    In an n-gram, a media token has its placeholder's id. So a second feature says which media tokens are a video's.
    """

    model_type = "qwen4_moe"

    def __init__(self, config: Any, kernels: Kernels, setup: ModelSetup) -> None:
        super().__init__(config, kernels, setup)
        if self.ngram_layers:
            self.inputs.append(TokenInput("is_video", (self.hidden_size,), kernels.dtype))
            self.features.append("is_video")

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        """Return the embeddings and, for n-grams, ones or zeros of the same shape [tokens, hidden]."""
        (embeddings,) = super().encode(**inputs)
        if not self.ngram_layers:
            return [embeddings]
        return [embeddings, inputs["is_video"][:, None].expand_as(embeddings).to(embeddings.dtype)]

    def ngram_ids(self, step: Step) -> Tensor:
        """Return the ids [tokens], with the image's or the video's placeholder where the embedding is supplied."""
        is_video = step.inputs["is_video"][:, 0] > 0
        placeholders = torch.where(is_video, self.config.video_token_id, self.config.image_token_id)
        return step.input_ids.where(step.input_ids >= 0, placeholders.int())


@register_model("Qwen4ExpForConditionalGeneration")
class Qwen4ExpVL(Qwen4MoeVL):
    """The experimental release of Qwen4, with its vision encoder."""

    model_type = "qwen4_exp"
