"""Models with an encoder, which is transformers' own. Its features become embeddings, or keys and values."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoModel
from transformers.initialization import no_init_weights

from tritium.batch.tables import Step
from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.decoder import Decoder
from tritium.models.fallback.transformers_model import quietly
from tritium.models.layers.attention import Cache, CrossAttention
from tritium.models.layers.caches import Pools
from tritium.models.layers.linear import Linear
from tritium.models.loading.checkpoint import reading
from tritium.models.model import RunLayer, run_layer
from tritium.models.multimodal.processors import Processor
from tritium.models.setup import Setup, Task


class Multimodal(Decoder):
    """Goes before a text family among a class's bases. That family is built from the config's text part."""

    tasks: ClassVar[tuple[Task, ...]] = ("generate", "embed")
    processor: ClassVar[type[Processor] | None] = None
    text_type: ClassVar[str] = ""  # the model_type that the text part must have, where it could be another

    def __init__(self, config: Any, kernels: Kernels, setup: Setup) -> None:
        text = self.text_config(config)
        if self.text_type not in ("", text.model_type):
            raise InputError(f"its language model is {text.model_type!r}; only {self.text_type!r} is supported")
        super().__init__(text, kernels, setup)
        self.config, self.features = config, ["input_embeds"]
        self.encodes = self.own_layers.start < max(self.fed_layers(config), 1)  # in a pipeline, few stages do
        # Without its text layers, transformers' model is little more than the towers.
        hollow = copy.deepcopy(config)
        self.drop_layers(hollow)
        with reading("the encoder's config"), quietly(), no_init_weights(), kernels.device:
            base = AutoModel.from_config(hollow, dtype=kernels.dtype).eval().requires_grad_(False)
        for name in self.towers:
            tower = _with_our_products(self.tower(base, name), kernels)
            self.add_module(name, tower if self.encodes else tower.to("meta"))
        self.count_weights(kernels)
        if self.switch_len and self.spans:
            raise InputError("LongRoPE is not supported in this multimodal model")

    @classmethod
    def text_config(cls, config: Any) -> Any:
        text = copy.copy(config.text_config)
        text.tie_word_embeddings = any(getattr(each, "tie_word_embeddings", False) for each in (config, text))
        return text

    def fed_layers(self, config: Any) -> int:
        """How many of the first layers get features added to their output."""
        return 0

    def drop_layers(self, config: Any) -> None:
        config.text_config.num_hidden_layers = 0
        config.text_config.pad_token_id = None  # SmolVLM's default lies beyond its vocabulary in transformers 5.17

    def tower(self, base: nn.Module, name: str) -> nn.Module:
        return base.get_submodule(name)

    def encode(self, **inputs: Tensor) -> Sequence[Tensor]:
        """For the joined inputs of some parts, a tensor [tokens, hidden] for each of `features`."""
        raise NotImplementedError


class EncoderDecoder(Multimodal):
    """Each layer has an `Attention` and a `CrossAttention`, and gets a cache for each."""

    tasks = ("generate",)

    def __init__(self, config: Any, kernels: Kernels, setup: Setup) -> None:
        super().__init__(config, kernels, setup)
        self.features, self.values = ["encoded"], ["encoder_lens"]
        self.readers = [each for each in self.layers.modules() if isinstance(each, CrossAttention)]
        self.layer_groups = [*self.layer_groups, *(each.group for each in self.readers)]

    def remember(self, encoded: Tensor, slots: Tensor, caches: Sequence[Pools]) -> None:
        """Store every layer's keys and values for the encoder's output."""
        for reader, cache in zip(self.readers, caches[len(self.layers) :], strict=True):
            reader.remember(encoded, slots, Cache(*cache))

    def shared_context(self, step: Step) -> tuple[Any, ...]:
        return None, step.page_ids[-1], step.inputs["encoder_lens"]

    def forward(self, step: Step, caches: Sequence[Pools], run: RunLayer = run_layer) -> Tensor:
        pairs: Any = list(zip(caches[: len(self.layers)], caches[len(self.layers) :], strict=True))
        return super().forward(step, pairs, run)


class _BatchedLinear(Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.reshape(-1, x.shape[-1])).unflatten(0, x.shape[:-1])


def _with_our_products(tower: nn.Module, kernels: Kernels) -> nn.Module:
    """Dispatch then packs their weights, which on a CPU can double their speed."""
    for name, old in list(tower.named_modules()):
        if type(old) is nn.Linear:
            tower.set_submodule(name, _BatchedLinear(kernels, old.in_features, old.out_features, old.bias is not None))
    return tower


def padding_mask(valid: Tensor, dtype: torch.dtype) -> Tensor:
    """What transformers' attention adds to its scores, for valid [batch, keys]."""
    return torch.where(valid, 0, torch.finfo(dtype).min).to(dtype)[:, None, None]
