"""Images for a model that runs through transformers, by its own processor and its `get_image_features`.

The features of an image take the place of its tokens' embeddings, and reach the language model in no other way.
`image_check.py` admits only the models for which that is right.
"""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from tritium.batch.media import Part
from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.fallback.model import Fallback
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.multimodal.model import adopt_tower, build_base_model, without_text_layers
from tritium.models.multimodal.processors import Processed, Processor
from tritium.models.setup import ModelSetup

# SmolVLM's own processor gives the same for an image, and needs another package for its videos.
_OTHER_PROCESSORS = {"smolvlm": "Idefics3Processor"}
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


class AnyImageProcessor(Processor):
    """The processor that transformers has for a model's type."""

    def load(self, checkpoint: Checkpoint) -> Any:
        """Return transformers' processor."""
        model_type = self.config.model_type
        class_name = _OTHER_PROCESSORS.get(model_type) or PROCESSOR_MAPPING_NAMES.get(model_type)
        if not class_name:
            raise InputError(f"transformers has no processor for model_type {model_type!r}")
        return self.load_class(getattr(transformers, class_name), checkpoint)

    def placeholder(self, modality: str) -> str:
        """Return the token that marks an image's place in a prompt."""
        return str(self.wrapped.image_token)

    def image(self, image: Image.Image) -> Processed:
        """Process an image into one part. Only the model knows how its tiles, if it has any, are put together."""
        text, outputs = self._process("image", images=[image])
        num_tokens = int((outputs["input_ids"] == self.token_id("image")).sum())
        if not num_tokens:
            raise InputError("the model's processor gives it no image tokens")
        inputs = {"num_tokens": torch.tensor([num_tokens])}
        for name, value in outputs.items():
            if name not in _TEXT_INPUTS and isinstance(value, Tensor):
                inputs[name] = value
        return Processed(text, [Part(inputs, cost=num_tokens, tokens=num_tokens)])


class FallbackWithImages(Fallback):
    """A traced model with transformers' image encoder. `towers` names the parts of the base model that make it up."""

    processor = AnyImageProcessor

    def __init__(self, config: Any, kernels: Kernels, setup: ModelSetup) -> None:
        super().__init__(config, kernels, setup)
        self.features = ["input_embeds"]
        self.encodes = self.is_first
        base = build_base_model(without_text_layers(config), kernels.dtype, kernels.device)
        for name in self.towers:
            tower = getattr(base, name)
            if isinstance(tower, nn.Module):
                adopt_tower(tower, kernels)
            setattr(self, name, tower if self.encodes or isinstance(tower, Tensor) else tower.to("meta"))
        # It keeps only its code and its config. The tuple keeps torch from registering it.
        self._empty_base = (with_only(base, {}),)
        self.count_weights(kernels)

    def features_for(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """Return the embeddings [tokens, hidden] of one image."""
        towers = {name: getattr(self, name) for name in self.towers}
        return [image_features(with_only(self._empty_base[0], towers), inputs)]


def with_only(base: Any, towers: Mapping[str, nn.Module | nn.Parameter]) -> Any:
    """Return a view of transformers' base model that has these modules and parameters, and no others."""
    view = copy.copy(base)
    view._modules = {name: tower for name, tower in towers.items() if isinstance(tower, nn.Module)}
    view._parameters = {name: tower for name, tower in towers.items() if isinstance(tower, Tensor)}
    return view


def named_arguments(function: Callable[..., Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the inputs for which a function has a parameter of that name."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in inputs.items() if name in parameters}


def image_features(base: Any, inputs: Mapping[str, Tensor]) -> Tensor:
    """Return the features [tokens, hidden] that a base model makes of one image's inputs."""
    arguments = named_arguments(base.get_image_features, inputs)
    output = base.get_image_features(**arguments, return_dict=True).pooler_output
    pieces = [output] if isinstance(output, Tensor) else output
    features = torch.cat([piece.flatten(0, -2) for piece in pieces])
    num_tokens = int(inputs["num_tokens"])
    if len(features) != num_tokens:
        raise InputError(f"its processor gives an image {num_tokens} tokens, and its encoder {len(features)}")
    return features
