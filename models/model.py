"""The interface between the engine and a model, whether that is native or runs through transformers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

import numpy as np
from torch import Tensor, nn

from tritium.batch.request import LoRAWeights
from tritium.batch.tables import Step, TokenInput
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.attention.rope import longest_context
from tritium.models.layers.caches import CacheGroup, Context, Pools
from tritium.models.losses import Losses
from tritium.models.pooling import Embedder, PoolingConfig, pool
from tritium.models.setup import ModelSetup, Task

Carry = tuple[Tensor, ...]  # the tensors that pass from layer to layer, usually (hidden, residual), each [tokens, ...]
MAX_CARRY_LEN = 64  # the most tensors that a pipeline stage can send
# Calls one layer with (carry, context, cache). Alternatives to `run_layer` compile it, or record its output.
RunLayer = Callable[[nn.Module, Carry, Context, Any], Carry]


def run_layer(layer: nn.Module, carry: Carry, context: Context, cache: Any) -> Carry:
    """Call a layer as it is, and return the next carry."""
    return layer(*carry, context, cache)


class LayerStack(Protocol):
    """A model's layers as the runner sees them. A `Model` is one, and so is whatever wraps a model's layers."""

    def run_layers(self, step: Step, caches: Sequence[Any], run: RunLayer, carry: Carry | None, layers: range) -> Carry:
        """Return the carry after `layers`, given the one before them. Without one, begin at the embeddings."""

    def finish(self, carry: Carry) -> Tensor:
        """Return the final hidden states [tokens, hidden] for the carry after the last layer."""


class LoRASlots(Protocol):
    """The slots for LoRA adapters on the device. They are numbered from 1, and 0 means no adapter."""

    def begin(self, step: Step) -> None:
        """Group a step's tokens by slot, before any of its layers run."""

    def begin_encoded(self, slot: int, num_tokens: int) -> None:
        """Choose the slot for the next call of `Model.cache_encoder_output`."""

    def adapting_encoder(self, inputs: Mapping[str, Tensor]) -> AbstractContextManager[None]:
        """Return a context in which the encoder applies any adapter that came with its inputs."""

    def uploads(self, slot: int, lora_weights: LoRAWeights) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the (device, host) copies that put an adapter in a slot."""


class Model(nn.Module):
    """The base class of all models. Nearly all derive from `Decoder`.

    A *declared buffer* is a static tensor on the device that a model asks for by name. The engine allocates it, fills
    it from the requests or reads it out for them, and pads it.
    """

    model_type: ClassVar[str] = ""  # the config class of transformers that supplies defaults
    tasks: ClassVar[tuple[Task, ...]] = ("generate", "embed", "classify")
    default_pooling: ClassVar[PoolingConfig] = PoolingConfig()
    two_way: ClassVar[bool] = False  # whether its tokens attend to later ones
    capturable: ClassVar[bool] = True  # whether CUDA graphs and torch.compile can hold its layers
    is_fallback: ClassVar[bool] = False  # whether its code is transformers'
    losses: ClassVar[Losses] = Losses()
    towers: ClassVar[tuple[str, ...]] = ()  # the names of its encoder's modules, which run apart from steps
    spans: ClassVar[int] = 0  # the most runs of media tokens in a prompt, if positions or the mask depend on them

    layer_groups: Sequence[CacheGroup]  # one for each cache on this pipeline stage
    all_stage_groups: Sequence[CacheGroup] = ()  # the groups of all pipeline stages, which share the page tables
    # A model that is not a `Decoder` counts as one layer.
    num_layers = 1
    own_layers = range(1)  # the indices of the layers on this pipeline stage
    reads_token_ids = False  # whether a token needs its id besides its embedding, so that users cannot supply those
    is_last = True  # whether this stage has the last layer and the head

    def __init__(self, config: Any, kernels: Kernels, setup: ModelSetup) -> None:
        super().__init__()
        self.task = setup.task
        self.pooling = setup.pooling
        self.dtype = kernels.dtype
        self.hidden_size: int = config.get_text_config().hidden_size
        self.vocab_size: int = config.get_text_config().vocab_size
        self.pad_token_id: Any = getattr(config, "pad_token_id", None)
        self.generates = self.task == "generate" and kernels.ranks.pipeline.is_last  # whether it has logits to sample

        self.inputs: list[TokenInput] = []  # declared buffers with a value for each token
        self.values: list[str] = []  # declared buffers with an integer for each request
        self.features: list[str] = []  # the names of its encoder's outputs
        self.outputs: dict[str, Tensor] = {}  # declared buffers [step tokens, ...] that requests may ask for

        self.expert_load: Tensor | None = None  # [mixtures, experts]: the tokens that each expert has got
        self.switch_len = 0  # the length past which LongRoPE uses other angles, if it has that
        self.weight_bytes = 0
        self.quantisation = ""  # the quantisation method and type, if its weights are quantised
        self.lora_slots: LoRASlots | None = None
        # A model whose *ends*, the code before and after its layers, are many torch ops calls each through this, as it
        # would a layer without a context or a cache. An engine may put its compiler here.
        self.run_end: Callable[[Any, Any, Any, Any], Carry] = run_layer
        self.embedder = None if self.task == "classify" else Embedder(kernels, setup.pooling)

    @classmethod
    def longest(cls, config: Any) -> int:
        """Return the most tokens that a request can have."""
        return longest_context(cls.text_config(config))

    @classmethod
    def longest_source(cls, config: Any) -> int:
        """Return the most tokens that an encoder-decoder's encoder gives, or 0 for any other model."""
        return 0

    @classmethod
    def two_way_span(cls, config: Any) -> int:
        """Return the length of an image whose tokens all attend to each other, or 0 if there is no such thing."""
        return 0

    @classmethod
    def text_config(cls, config: Any) -> Any:
        """Return the part of the config that describes the language model."""
        return config

    @property
    def groups(self) -> list[CacheGroup]:
        """The distinct cache groups, in the order of their page tables."""
        return list(dict.fromkeys([*self.all_stage_groups, *self.layer_groups]))

    def drop_other_stages(self, kernels: Kernels) -> None:
        """Once loaded, drop what only other stages of a pipeline use."""

    def after_loading(self, has_random_weights: bool) -> None:
        """Finish the modules that the loader does not know."""

    def prepare(self, ids: np.ndarray) -> tuple[np.ndarray, dict[str, Tensor]]:
        """Return the ids that run for a prompt to encode, and the declared inputs that follow from them."""
        return self.prepare_unbuilt(ids, self.task, self.pad_token_id)

    @classmethod
    def prepare_unbuilt(cls, ids: np.ndarray, task: str, pad_token_id: Any) -> tuple[np.ndarray, dict[str, Tensor]]:
        """Do the work of `prepare` without a model, so that a frontend worker need not ask the core's process."""
        if task == "classify" and not cls.two_way:
            # transformers classifies by the last token that is not padding, which may be the end-of-sequence token.
            last_real = np.flatnonzero(ids != pad_token_id).max(initial=0)
            ids = ids[: last_real + 1]
        return ids, {}

    def forward(self, step: Step, caches: Sequence[Pools], run: RunLayer = run_layer) -> Tensor:
        """Return the final hidden states [tokens, hidden]."""
        raise NotImplementedError

    def run_layers(self, step: Step, caches: Sequence[Any], run: RunLayer, carry: Carry | None, layers: range) -> Carry:
        """Run the whole model as one layer, whose carry is the final hidden states."""
        return (self(step, caches, run),)

    def finish(self, carry: Carry) -> Tensor:
        """Return the final hidden states [tokens, hidden] for the carry after the last layer."""
        return carry[0]

    def cache_encoder_output(self, encoded: Tensor, slots: Tensor, caches: Sequence[Pools]) -> None:
        """Store an encoder-decoder's cross-attention keys and values for its encoder's output [tokens, hidden]."""
        raise NotImplementedError

    def head(self, hidden: Tensor) -> Tensor:
        """Return logits [count, vocab or labels] for final hidden states [count, hidden]."""
        raise NotImplementedError

    def pool(self, hidden: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Pool hidden [tokens, hidden] over consecutive runs of lengths [requests].

        Return the pooled hidden states, and the embeddings or the labels' logits.
        """
        pooled = pool(self.pooling.modes, hidden, lengths)
        if self.embedder is None:
            return pooled, self.head(pooled.to(self.dtype))
        return pooled, self.embedder(pooled)
