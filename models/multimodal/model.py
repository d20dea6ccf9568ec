"""The base classes of models that have an encoder.

The encoder's modules, its *towers*, are transformers' own, and run apart from the steps. In a multimodal model their
features become the embeddings of media tokens. In an encoder-decoder they become cross-attention's keys and values.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel
from transformers.initialization import no_init_weights

from tritium.batch.tables import Step
from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.decoder import Decoder
from tritium.models.fallback.transformers_model import quietly
from tritium.models.layers.attention.standard import Cache, CrossAttention
from tritium.models.layers.caches import Pools
from tritium.models.layers.linear import Linear
from tritium.models.loading.files import reading
from tritium.models.model import Carry, RunLayer
from tritium.models.multimodal.processors import Processor
from tritium.models.setup import ModelSetup, Task
from tritium.models.weights.slots import frozen


class Multimodal(Decoder):
    """A text model with an encoder for images, video or audio.

    A family lists this class before a text family among its bases. That family is built from the config's text part.
    """

    tasks: ClassVar[tuple[Task, ...]] = ("generate", "embed")
    processor: ClassVar[type[Processor] | None] = None
    text_type: ClassVar[str] = ""  # the model_type that the text part must have, if the config allows others

    def __init__(self, config: Any, kernels: Kernels, setup: ModelSetup) -> None:
        text_config = self.text_config(config)
        if self.text_type and text_config.model_type != self.text_type:
            raise InputError(f"its language model is {text_config.model_type!r}; only {self.text_type!r} is supported")
        super().__init__(text_config, kernels, setup)
        self.config = config
        self.features = ["input_embeds"]
        self.encodes = self.reads_features(config)  # in a pipeline, only such stages run the encoder
        self._build_towers(config, kernels)
        self.count_weights(kernels)
        if self.switch_len and self.spans:
            raise InputError("LongRoPE is not supported in this multimodal model")

    @classmethod
    def text_config(cls, config: Any) -> Any:
        """Return a copy of the config's text part. Its embeddings are tied if either level of the config says so."""
        text_config = copy.copy(config.text_config)
        levels = (config, text_config)
        text_config.tie_word_embeddings = any(getattr(level, "tie_word_embeddings", False) for level in levels)
        return text_config

    def reads_features(self, config: Any) -> bool:
        """Return whether the layers of this pipeline stage read the encoder's features."""
        return self.own_layers.start < max(self.num_deepstack_layers(config), 1)

    def num_deepstack_layers(self, config: Any) -> int:
        """Return how many of the first text layers get the encoder's features added to their output."""
        return 0

    def drop_text_layers(self, config: Any) -> None:
        """Change the config so that transformers builds no text layers."""
        config.text_config = without_text_layers(config).text_config

    def tower(self, base: nn.Module, name: str) -> nn.Module:
        """Return the tower with this name from transformers' model."""
        return base.get_submodule(name)

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        """Run the encoder on the concatenated inputs of some parts. Return [tokens, hidden] for each of `features`."""
        raise NotImplementedError

    def features_for(self, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """Return what `encode` gives, under the LoRA adapter that came with the inputs, if one did."""
        if self.lora_slots is None:
            return self.encode(**inputs)
        with self.lora_slots.adapting_encoder(inputs):
            return self.encode(**inputs)

    def _build_towers(self, config: Any, kernels: Kernels) -> None:
        """Take the towers from transformers' model, which without its text layers is little more than them."""
        towers_config = copy.deepcopy(config)
        self.drop_text_layers(towers_config)
        base = build_base_model(towers_config, kernels.dtype, kernels.device)
        for name in self.towers:
            tower = self.tower(base, name)
            adopt_tower(tower, kernels)
            self.add_module(name, tower if self.encodes else tower.to("meta"))


class EncoderDecoder(Multimodal):
    """A decoder in which each layer has an `Attention` and a `CrossAttention`.

    The model's caches are those of all self-attention blocks, followed by those of all cross-attention blocks.
    """

    tasks = ("generate",)

    def __init__(self, config: Any, kernels: Kernels, setup: ModelSetup) -> None:
        super().__init__(config, kernels, setup)
        self.features = ["encoded"]
        self.values = ["encoder_lens"]
        stage_modules = [module for index in self.own_layers for module in self.layers[index].modules()]
        self.cross_attentions = [module for module in stage_modules if isinstance(module, CrossAttention)]
        self.layer_groups = [*self.layer_groups, *(attention.group for attention in self.cross_attentions)]

    def reads_features(self, config: Any) -> bool:
        """Return True: every layer attends to the encoder's output."""
        return True

    def cache_encoder_output(self, encoded: Tensor, slots: Tensor, caches: Sequence[Pools]) -> None:
        """Write every layer's keys and values for the encoder's output [tokens, hidden] to KV `slots` [tokens]."""
        cross_caches = caches[len(self.own_layers) :]
        for attention, cache in zip(self.cross_attentions, cross_caches, strict=True):
            attention.cache_encoder_output(encoded, slots, Cache(*cache))

    def shared_context(self, step: Step) -> dict[str, Any]:
        """Return the fields of `Context` that cross-attention reads: the encoder's page table and lengths."""
        return {"encoder_page_ids": step.page_ids[-1], "encoder_lens": step.inputs["encoder_lens"]}

    def run_layers(self, step: Step, caches: Sequence[Any], run: RunLayer, carry: Carry | None, layers: range) -> Carry:
        """Run the decoder, giving each layer its two caches as a pair."""
        num_layers = len(self.own_layers)
        cache_pairs: Any = list(zip(caches[:num_layers], caches[num_layers:], strict=True))
        return super().run_layers(step, cache_pairs, run, carry, layers)


def without_text_layers(config: Any) -> Any:
    """Return a copy of a multimodal config from which transformers builds no text layers."""
    config = copy.deepcopy(config)
    config.text_config.num_hidden_layers = 0
    config.text_config.pad_token_id = None  # SmolVLM's default lies beyond its vocabulary in transformers 5.17
    return config


def build_base_model(config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Build transformers' model without its head. Its weights are left unfilled."""
    with reading("the encoder's config"), quietly(), no_init_weights(), device:
        return AutoModel.from_config(config, dtype=dtype).eval().requires_grad_(False)


def adopt_tower(tower: nn.Module, kernels: Kernels) -> None:
    """Change one of transformers' modules so that it runs on our linear layers, and our loader can fill it."""
    _replace_linear_layers(tower, kernels)
    _make_stored_buffers_parameters(tower)


class _BatchedLinear(Linear):
    """A `Linear` that takes any number of leading axes, as `nn.Linear` does."""

    def forward(self, x: Tensor) -> Tensor:
        # No warm-up runs a tower, so a GPU's kernels for a few rows would be compiled while a request waits.
        if self.matrix.kernels.fuses_products and self.matrix.is_plain:
            return F.linear(x, self.weight, self.bias)
        rows = x.reshape(-1, x.shape[-1])
        return super().forward(rows).unflatten(0, x.shape[:-1])


def _replace_linear_layers(tower: nn.Module, kernels: Kernels) -> None:
    """Put our `Linear` in place of torch's. Dispatch then packs the weights, which can double a CPU's speed."""
    for name, module in list(tower.named_modules()):
        if name and type(module) is nn.Linear:
            has_bias = module.bias is not None
            tower.set_submodule(name, _BatchedLinear(kernels, module.in_features, module.out_features, has_bias))


def _make_stored_buffers_parameters(tower: nn.Module) -> None:
    """Turn the buffers that checkpoints store into parameters, since the loader fills only those."""
    stored_names = tower.state_dict().keys()
    for name, buffer in list(tower.named_buffers()):
        if name in stored_names:
            owner, _, leaf = name.rpartition(".")
            setattr(tower.get_submodule(owner), leaf, frozen(buffer))


def padding_mask(is_valid: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the mask [batch, 1, 1, keys] that transformers adds to attention scores, for is_valid [batch, keys]."""
    return torch.where(is_valid, 0, torch.finfo(dtype).min).to(dtype)[:, None, None]
