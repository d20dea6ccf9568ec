"""Gemma 3 with images."""

from collections.abc import Sequence
from typing import Any

from einops import rearrange
from torch import Tensor, nn

from tritium import register_model
from tritium.layers import MAX_SPANS, Kernels, Multimodal
from tritium.models.families.dense.gemma import Gemma3
from tritium.models.multimodal.processors import Gemma3Processor


@register_model("Gemma3ForConditionalGeneration")
class Gemma3Vision(Multimodal, Gemma3):
    """Gemma 3's text model behind a SigLIP encoder. The tokens of one image attend to each other in both directions."""

    model_type = "gemma3"
    towers = ("vision_tower", "multi_modal_projector")
    processor = Gemma3Processor
    spans = MAX_SPANS
    renames = {
        r"^language_model\.(model\.)?": "",
        r"^vision_tower\.vision_model\.": "vision_tower.",
    }
    vision_tower: nn.Module
    multi_modal_projector: nn.Module

    @classmethod
    def two_way_span(cls, config: Any) -> int:
        """Return the number of tokens of one image."""
        return config.mm_tokens_per_image

    def build(self, config: Any, kernels: Kernels) -> None:
        """Build the text model without its cap on logits, which transformers applies only in the text-only class."""
        super().build(config, kernels)
        self.logit_cap = None

    def attention_keywords(self, config: Any, kernels: Kernels, index: int) -> dict[str, Any]:
        """Add bidirectional attention within each image to the text model's arguments."""
        return super().attention_keywords(config, kernels, index) | {"two_way_spans": True}

    def tower(self, base: nn.Module, name: str) -> nn.Module:
        """Return the tower, without the `vision_model` wrapper that some releases of transformers put around it."""
        tower = base.get_submodule(name)
        return getattr(tower, "vision_model", tower)

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        """Return the embeddings [tokens, hidden] of a batch of image crops."""
        patches = self.vision_tower(**inputs).last_hidden_state
        features = self.multi_modal_projector(patches)
        return [rearrange(features, "crops tokens hidden -> (crops tokens) hidden")]
