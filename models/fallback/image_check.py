"""Decides whether a model that runs through transformers can take images, by trying two of them at a tiny size.

tritium processes and encodes each image alone, and gives the language model nothing but embeddings. That is right if
the language model then gets the very arguments that it gets when transformers handles the whole prompt.
"""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tritium.errors import InputError
from tritium.models.fallback.images import AnyImageProcessor, image_features, named_arguments, with_only
from tritium.models.fallback.model import Architecture
from tritium.models.fallback.transformers_model import quietly
from tritium.models.multimodal.model import build_base_model, without_text_layers
from tritium.models.multimodal.processors import Processed
from tritium.models.tiny import VOCAB, tiny_network

_IMAGE_SIZES = (56, 56), (112, 56)
_ENCODER_HEADS = 2
# What it means if an argument of the language model differs. The first that differs is reported.
_DIFFERENCES = {
    "position_ids": "its tokens' positions depend on the images, as with M-RoPE",
    "attention_mask": "its attention mask depends on the images",
    "inputs_embeds": "an image's embeddings are not its features alone",
}


class _Reached(Exception):
    """Raised with the language model's keyword arguments, so that it need not run."""


def image_towers(architecture: Architecture, config: Any, network: Any) -> tuple[str, ...]:
    """Return the names of the modules and parameters that encode images. Raise with the reason if that cannot be done.

    `network` is transformers' model at a tiny size.
    """
    if not hasattr(network.base_model, "get_image_features"):
        raise InputError(f"{type(network).__name__} has no get_image_features")
    if not architecture.takes_embeddings:
        raise InputError("its language model needs token ids besides their embeddings")
    settings = config.to_dict()
    for part in settings, settings.get("vision_config"), settings.get("text_config"):
        for name, value in part.items() if isinstance(part, dict) else ():
            if "deepstack" in name and value:  # a tiny model lacks the layers that it names
                raise InputError(f"it adds deep-stacked features to later layers ({name})")

    text_model = architecture.parts.layers.removeprefix(architecture.names.prefix).partition(".")[0]
    members = [*network.base_model.named_children(), *network.base_model.named_parameters(recurse=False)]
    towers = tuple(name for name, _ in members if name != text_model and "audio" not in name)
    processor = AnyImageProcessor(architecture.checkpoint, config, max_len=0)
    try:
        with quietly():
            _try_images(architecture, config, processor, towers)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"its encoder fails on a trial image ({type(error).__name__}: {str(error)[:120]})") from error
    return towers


def _try_images(architecture: Architecture, config: Any, processor: AnyImageProcessor, towers: tuple[str, ...]) -> None:
    """Raise unless a prompt with two images reaches the language model as it does in transformers."""
    random = np.random.default_rng(0)
    images = [Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8)) for width, height in _IMAGE_SIZES]
    items = [processor.image(image) for image in images]
    inputs = _prompt_inputs(processor, images, items)

    small, network = tiny_network(architecture.checkpoint, config, "generate", _narrow_encoder)
    ids = _tiny_ids(inputs["input_ids"], config, small)
    embeddings = network.get_input_embeddings()(ids)
    base = build_base_model(without_text_layers(small), torch.float32, torch.device("cpu"))
    encoder = with_only(base, {name: getattr(network.base_model, name) for name in towers})
    features = [image_features(encoder, item.parts[0].inputs) for item in items]
    embeddings[ids == small.image_token_id] = torch.cat(features)

    text_model = network.get_submodule(architecture.parts.layers.rpartition(".")[0])
    ours = _text_model_arguments(network, text_model, {"inputs_embeds": embeddings})
    theirs = _text_model_arguments(network, text_model, inputs | {"input_ids": ids})
    for name in dict.fromkeys([*_DIFFERENCES, *theirs, *ours]):
        if not _are_close(ours.get(name), theirs.get(name)):
            raise InputError(_DIFFERENCES.get(name, f"its language model takes `{name}` with images"))


def _prompt_inputs(processor: AnyImageProcessor, images: list[Image.Image], items: list[Processed]) -> dict[str, Any]:
    """Return transformers' inputs for a prompt with these images. Raise if the items' own texts give other tokens."""
    placeholder = processor.placeholder("image")
    template = "Compare {} with {} now."
    prompt = template.format(placeholder, placeholder)
    inputs = dict(processor.wrapped(text=prompt, images=images, add_special_tokens=False, return_tensors="pt"))
    expanded = template.format(*(item.text for item in items))
    if processor.wrapped.tokenizer.encode(expanded, add_special_tokens=False) != inputs["input_ids"][0].tolist():
        raise InputError("the tokens that its processor gives an image depend on the rest of the prompt")
    inputs.pop("attention_mask", None)
    return inputs


def _narrow_encoder(settings: dict[str, Any]) -> None:
    """Give the encoder few heads, and take features from its one remaining layer. Its patches keep their size."""
    vision = settings["vision_config"]
    num_heads = vision.get("num_attention_heads", 0)
    if num_heads > _ENCODER_HEADS and "hidden_size" in vision and "num_key_value_heads" not in vision:
        vision["hidden_size"] = vision["hidden_size"] // num_heads * _ENCODER_HEADS
        vision["num_attention_heads"] = _ENCODER_HEADS
    for name in settings.keys() & {"vision_feature_layer", "vision_feature_layers"}:
        settings[name] = [-1] * len(settings[name]) if isinstance(settings[name], list) else -1


def _tiny_ids(ids: Tensor, config: Any, small: Any) -> Tensor:
    """Return a prompt's ids in the tiny vocabulary, where the special tokens that the config names have other ids."""
    tiny_ids = ids % (VOCAB // 2)  # the special tokens that were moved lie in the upper half
    tiny_ids[tiny_ids == small.image_token_id] += 1
    tiny_ids = tiny_ids.clamp(max=small.get_text_config().vocab_size - 1)
    for name, token in config.to_dict().items():
        if name.endswith(("_token_id", "_token_index")) and isinstance(token, int):
            tiny_ids[ids == token] = getattr(small, name)
    return tiny_ids


def _text_model_arguments(network: Any, text_model: nn.Module, inputs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with which transformers' model calls its language model for these inputs."""

    def stop(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _Reached(kwargs | {"arguments by position": args})

    # The base model hands on to the language model whatever it does not know.
    known_inputs = named_arguments(network.base_model.forward, inputs)
    try:
        with text_model.register_forward_pre_hook(stop, with_kwargs=True):
            network(**known_inputs, use_cache=False)
    except _Reached as reached:
        return reached.args[0]
    raise InputError("its layers do not run within one language model")


def _are_close(ours: Any, theirs: Any) -> bool:
    """Return whether two arguments hold the same tensors, up to rounding."""
    our_tensors = [leaf for leaf in tree_leaves(ours) if isinstance(leaf, Tensor)]
    their_tensors = [leaf for leaf in tree_leaves(theirs) if isinstance(leaf, Tensor)]
    if [tensor.shape for tensor in our_tensors] != [tensor.shape for tensor in their_tensors]:
        return False
    pairs = zip(our_tensors, their_tensors, strict=True)
    return all(torch.allclose(our.float(), their.float(), rtol=1e-4, atol=1e-4) for our, their in pairs)
