"""The base class of every native model: `embed`, `layers` and `head`.

The *carry* is the tuple of tensors that passes from layer to layer, with a row for each token: usually the hidden
states and the residual.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from tritium.batch.tables import Step, TokenInput, aligned
from tritium.errors import InputError
from tritium.kernels.distributed.collectives import Ranks
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.step.gather import gather_rows
from tritium.kernels.step.mrope import mrope_angles
from tritium.models.layers.attention.rope import Rotary, column_axes, cos_sin_table, switch_length
from tritium.models.layers.caches import CachedLayer, CacheGroup, Context, Pools
from tritium.models.layers.embedding import Embedding
from tritium.models.layers.linear import Linear
from tritium.models.layers.moe.mixture import MoE
from tritium.models.layers.norm import RMSNorm
from tritium.models.layers.pre_norm import defers_combine
from tritium.models.layers.running_step import running
from tritium.models.model import Carry, Model, RunLayer, run_layer
from tritium.models.setup import ModelSetup
from tritium.models.weights.shard import Indivisible, Share


class _CacheView(NamedTuple):
    """The cache group and rotary embedding that decide a layer's `Context`. Layers with equal views share one."""

    group: int  # the number of its cache group
    rotary: Rotary | None


# What a layer without a cache sees. Any group serves, since the slots of each tell which tokens are padding.
_VIEW_WITHOUT_CACHE = _CacheView(0, None)


def is_elsewhere(module: nn.Module, kernels: Kernels) -> bool:
    """Return whether a module belongs to another pipeline stage.

    Such a module is on the meta device: it has names and shapes, so that a checkpoint is checked whole, but no weights.
    """
    return any(weight.device.type != kernels.device.type for weight in module.parameters())


class Decoder(Model):
    """A stack of layers between an embedding and a head. A family supplies `make_layer`.

    Modules have the names that they have in the checkpoint, after `renames`.
    """

    # Regular expressions and their replacements, applied in order to the names of transformers' tensors and modules.
    renames: ClassVar[Mapping[str, str]] = {}
    # Regular expressions for the tensors, by their new names, that are right to leave unread.
    ignores: tuple[str, ...] = ()
    # Whether something besides `embed` reads the embedding table, so that every pipeline stage needs it.
    embeds_on_every_stage: ClassVar[bool] = False

    def __init__(self, config: Any, kernels: Kernels, setup: ModelSetup) -> None:
        super().__init__(config, kernels, setup)
        if type(self).forward is not Decoder.forward:
            raise InputError(f"{type(self).__name__} overrides forward, which is never called: use embed and finish")
        self.inputs.append(TokenInput("input_embeds", (config.hidden_size,), kernels.dtype))
        self.logit_scale = 1.0
        self.logit_cap: float | None = None
        self.build(config, kernels)

        self.ranks = kernels.ranks.attention  # the tensor-parallel ranks, which split the vocabulary
        self._choose_stage(kernels.ranks, self.layer_count(config))
        is_tied = self.task == "generate" and config.tie_word_embeddings
        last_stage_embeds = self.is_last and (is_tied or setup.drafter_reads_embeddings)
        self._place_embedding(kernels, self.is_first or last_stage_embeds or self.embeds_on_every_stage)
        self._build_layers(config, kernels)
        self._build_head(config, kernels, is_tied)

        cached_layers = self._find_cached_layers()
        self._index_caches(cached_layers)
        self._build_rotary_tables(config, kernels, setup.max_len, cached_layers)
        self.added_inputs: dict[int, str] = {}  # by layer: the `step.inputs` entry to add to its output
        if not self.own_layers:
            self.to("meta")
        self.count_weights(kernels)
        self._declare_routing(kernels.device, aligned(setup.step_tokens))

    # The methods that a family overrides.

    @classmethod
    def layer_count(cls, config: Any) -> int:
        """Return the number of layers."""
        return config.num_hidden_layers

    def build(self, config: Any, kernels: Kernels) -> None:
        """Build the modules outside the layers and the head: the embedding and the final norm."""
        self.embed_tokens = Embedding(kernels, config.vocab_size, config.hidden_size)
        self.norm = self.make_norm(config, kernels, config.hidden_size)

    def make_norm(self, config: Any, kernels: Kernels, width: int) -> Any:
        """Build one of the family's norms."""
        return RMSNorm(kernels, width, config.rms_norm_eps)

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build a layer, which maps (*carry, context, cache) to the next carry."""
        raise NotImplementedError

    def make_classifier(self, config: Any, kernels: Kernels) -> nn.Module:
        """Build the head that maps pooled hidden states to the labels' logits."""
        return Linear(kernels, config.hidden_size, config.num_labels)

    def embed(self, step: Step) -> Carry:
        """Return the first carry: by default two tensors [tokens, hidden], whose sum is the residual stream."""
        hidden = self.embed_tokens(step.input_ids, step.inputs["input_embeds"])
        return hidden, torch.zeros_like(hidden)

    def finish(self, carry: Carry) -> Tensor:
        """Return the final hidden states [tokens, hidden] for the carry after the last layer."""
        return self.norm(*carry)[0]

    def head(self, hidden: Tensor) -> Tensor:
        """Return logits [count, vocab or labels] for final hidden states [count, hidden]."""
        if self.task == "classify":
            return self.score(hidden)
        logits = self.lm_head(hidden)
        if self.ranks.size > 1:
            shards = self.ranks.all_gather(logits).view(self.ranks.size, *logits.shape)
            padded_logits = shards.transpose(0, 1).flatten(1)
            logits = padded_logits[:, : self.vocabulary_share.whole].contiguous()
        if self.logit_scale != 1:
            logits.mul_(self.logit_scale)
        if self.logit_cap:
            logits.div_(self.logit_cap).tanh_().mul_(self.logit_cap)
        return logits

    def shared_context(self, step: Step) -> dict[str, Any]:
        """Return the optional fields of `Context` that this family's layers read."""
        return {"ahead": step.ahead}

    # Running.

    def forward(self, step: Step, caches: Sequence[Pools], run: RunLayer = run_layer) -> Tensor:
        """Run the whole model at once. The engine calls `run_layers` and `finish` instead."""
        return self.finish(self.run_layers(step, caches, run, None, self.own_layers))

    def run_layers(self, step: Step, caches: Sequence[Any], run: RunLayer, carry: Carry | None, layers: range) -> Carry:
        """Return the carry after some of this stage's layers, from the one before them or else from the embeddings."""
        with running(step):
            if self.lora_slots:
                self.lora_slots.begin(step)
            contexts = self._contexts(step)
            carry = carry or self.embed(step)
            modules = list(self.layers)
            for index in layers:
                views = self.cache_views[index]
                first = self.first_caches[index]
                cache = caches[first] if len(views) == 1 else tuple(caches[first : first + len(views)])
                context = contexts[views]
                # Any other `run` may read or compile the carry, as may whatever follows the last of these layers.
                is_unseen = run is run_layer and index + 1 in layers and index not in self.added_inputs
                if is_unseen and defers_combine(modules[index], modules[index + 1]):
                    context = context._replace(defers_combine=True)
                carry = run(modules[index], carry, context, cache)
                if index in self.added_inputs:
                    carry = carry[0] + step.inputs[self.added_inputs[index]], *carry[1:]
        return carry

    def _contexts(self, step: Step) -> dict[tuple[_CacheView, ...], Context]:
        """Return the `Context` of each kind of layer. One with several caches has the later ones' in `others`."""
        positions = step.positions[0]
        angles: dict[Rotary | None, Tensor | None] = {None: None}
        for rotary, table in self.tables.items():
            if rotary.axes:
                angles[rotary] = self.gather_mrope_angles(table, step.positions, self.axes[rotary])
            else:
                angles[rotary] = self.gather_angles(table, positions, None)
        optional_fields = self.shared_context(step)

        def context_of(view: _CacheView) -> Context:
            """Return the step as a cache with this view sees it."""
            return Context(
                cos_sin=angles[view.rotary],
                slots=step.slots[view.group],
                page_ids=step.page_ids[view.group],
                rows=step.rows,
                query_starts=step.query_starts,
                seq_lens=step.seq_lens,
                uniform=step.uniform,
                positions=positions,
                tree=step.tree,
                offset=step.offset,
                hint=step.hints[view.group] if step.hints else None,
                input_ids=step.input_ids,
                **optional_fields,
            )

        contexts = {}
        for views in set(self.cache_views):
            first, *others = map(context_of, views or [_VIEW_WITHOUT_CACHE])
            contexts[views] = first._replace(others=tuple(others))
        return contexts

    # Loading.

    @classmethod
    def own_name(cls, name: str) -> str:
        """Return our name for a tensor or module of transformers, with or without the base model's prefix."""
        name = name.removeprefix("model.")
        for pattern, replacement in cls.renames.items():
            name = re.sub(pattern, replacement, name)
        return name

    def count_weights(self, kernels: Kernels) -> None:
        """Set `weight_bytes` to the size of this stage's weights as they are loaded, before any packing."""
        on_device = (weight for weight in self.parameters() if weight.device.type == kernels.device.type)
        self.weight_bytes = sum(weight.nbytes for weight in on_device)

    def drop_other_stages(self, kernels: Kernels) -> None:
        """Drop the head on all but the last stage. A tied one would otherwise be packed, in a copy of its own."""
        if not self.is_last and self.task == "generate":
            self.lm_head.to("meta")

    # The phases of `__init__`.

    def _choose_stage(self, ranks: Ranks, num_layers: int) -> None:
        """Work out which layers this rank runs."""
        if ranks.pipeline.size > num_layers:
            raise Indivisible(f"{ranks.pipeline.size} stages cannot split {num_layers} layers")
        self.num_layers = num_layers
        self.own_layers = ranks.layers(num_layers)  # the indices of this pipeline stage's layers
        self.is_first = ranks.pipeline.rank == 0
        self.is_last = ranks.pipeline.is_last

    def _place_embedding(self, kernels: Kernels, is_used: bool) -> None:
        """Split the embedding tables among the ranks, and drop them if this stage does not use them."""
        per_layer_embedding = getattr(self, "embed_tokens_per_layer", None)
        if isinstance(per_layer_embedding, Embedding):
            per_layer_embedding.shard(kernels)
            if not self.is_first:
                per_layer_embedding.to("meta")

        embedding = getattr(self, "embed_tokens", None)
        if isinstance(embedding, Embedding):
            embedding.shard(kernels)
            if not is_used:
                embedding.to("meta")
        elif self.ranks.size > 1:
            raise InputError(f"ranks can split the embed_tokens of {type(self).__name__} only if it is an Embedding")

    def _build_layers(self, config: Any, kernels: Kernels) -> None:
        layers = []
        for index in range(self.num_layers):
            layer = self.make_layer(config, kernels, index)
            layers.append(layer if index in self.own_layers else layer.to("meta"))
        self.layers = nn.ModuleList(layers)

    def _build_head(self, config: Any, kernels: Kernels, is_tied: bool) -> None:
        if self.task == "classify":
            self.score = self.make_classifier(config, kernels)
        elif self.task == "generate":
            self.vocabulary_share = Share.padded(self.ranks, config.vocab_size)
            tied_to = self.embed_tokens.weight if is_tied else None
            self.lm_head = Linear(kernels, config.hidden_size, [self.vocabulary_share], tied_to=tied_to)
            if not self.is_last and not is_tied:
                self.lm_head.to("meta")

    def _find_cached_layers(self) -> list[list[CachedLayer]]:
        """Return, for each layer, its modules that have a cache. A layer that is only an MLP has none."""
        cached_layers = []
        for layer in self.layers:
            cached_layers.append([module for module in layer.modules() if isinstance(module, CachedLayer)])
        if not any(cached_layers):
            raise InputError(f"some layer of {type(self).__name__} needs a cache, as tritium.layers.Attention has")
        if self.own_layers and not any(cached_layers[index] for index in self.own_layers):
            raise Indivisible(
                f"each pipeline stage needs a layer with a cache, and the one that begins at layer "
                f"{self.own_layers.start} has none"
            )
        return cached_layers

    def _index_caches(self, cached_layers: list[list[CachedLayer]]) -> None:
        """List the cache groups, and note for each layer its views and where its caches begin in this stage's list."""
        self.all_stage_groups = [module.group for module in chain.from_iterable(cached_layers)]
        layer_groups: list[CacheGroup] = []
        self.first_caches: dict[int, int] = {}
        for index in self.own_layers:
            if any(module.cache_of is not None for module in cached_layers[index]):
                self.first_caches[index] = self._shared_cache(index, cached_layers)
                continue
            self.first_caches[index] = len(layer_groups)
            layer_groups += [module.group for module in cached_layers[index]]
        self.layer_groups = layer_groups

        groups = self.groups
        self.cache_views = [
            tuple(_CacheView(groups.index(module.group), module.rotary) for module in modules)
            for modules in cached_layers
        ]

    def _shared_cache(self, index: int, cached_layers: list[list[CachedLayer]]) -> int:
        """Return where the cache that layer `index` reads, which is an earlier layer's, is in this stage's list."""
        reader, *others = cached_layers[index]
        source = reader.cache_of
        is_earlier = source is not None and 0 <= source < index
        if source is None or others or not is_earlier or [reader.group] != [own.group for own in cached_layers[source]]:
            raise InputError(f"cache_of={source} in layer {index} must name an earlier layer with the same one cache")
        if source not in self.own_layers:
            raise Indivisible(f"layer {index} reads the KV cache of layer {source}, so both must be on one stage")
        return self.first_caches[source]

    def _build_rotary_tables(
        self, config: Any, kernels: Kernels, max_len: int, cached_layers: list[list[CachedLayer]]
    ) -> None:
        """Build one table of cosines and sines for each kind of rotary embedding that a layer has."""
        self.tables: dict[Rotary, Tensor] = {}
        self.axes: dict[Rotary, Tensor] = {}  # for M-RoPE: the axis of the position that each column follows
        for module in chain.from_iterable(cached_layers):
            rotary = module.rotary
            if rotary is None:
                continue
            if rotary not in self.tables:
                self.tables[rotary] = cos_sin_table(config, rotary, max_len, kernels.device)
                if rotary.axes:
                    self.axes[rotary] = column_axes(rotary, kernels.device)
            module.angles = self.tables[rotary]

        self.switch_len = switch_length(config) if self.tables else 0
        self.gather_angles = kernels.bind(gather_rows)
        if self.axes:
            self.gather_mrope_angles = kernels.bind(mrope_angles)

    def _declare_routing(self, device: torch.device, max_tokens: int) -> None:
        """Give the mixtures of experts the buffers in which they count their load and log their choices."""
        mixtures = [module for module in self.modules() if isinstance(module, MoE)]
        if not mixtures:
            return
        if len({(mixture.count, mixture.top_k) for mixture in mixtures}) > 1:
            raise InputError("all mixtures of a model must have the same numbers of experts")
        num_experts = mixtures[0].count
        top_k = mixtures[0].top_k

        load = torch.zeros(len(mixtures), aligned(num_experts), dtype=torch.int64, device=device)[:, :num_experts]
        log = torch.zeros(len(mixtures), max_tokens, top_k, dtype=torch.int32, device=device)
        for index, mixture in enumerate(mixtures):
            mixture.load = load[index]
            mixture.log = log[index]
        self.expert_load = load
        self.outputs["routed_experts"] = log.transpose(0, 1)
