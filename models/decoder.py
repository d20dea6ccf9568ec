"""The shape of a native model: `embed`, `layers` and `head`, over a carry of token-axis tensors."""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tritium.batch.tables import Step, TokenInput, aligned
from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.step.gather import gather_rows
from tritium.kernels.step.mrope import mrope_angles
from tritium.models.layers.caches import CachedLayer, Context, Pools
from tritium.models.layers.embedding import Embedding
from tritium.models.layers.linear import Linear
from tritium.models.layers.moe import MoE
from tritium.models.layers.norm import RMSNorm
from tritium.models.layers.rope import column_axes, cos_sin_table, switch_length
from tritium.models.layers.running_step import running
from tritium.models.model import Carry, Model, RunLayer, run_layer
from tritium.models.setup import Setup
from tritium.models.weights.shard import Indivisible, Share


def is_elsewhere(module: nn.Module, kernels: Kernels) -> bool:
    """Whether it is another stage's. It then has shapes and names, so a checkpoint is checked whole, but no weights."""
    return any(weight.device.type != kernels.device.type for weight in module.parameters())


class Decoder(Model):
    """A family supplies `make_layer`. Its modules bear their names in the checkpoint, after `renames`."""

    # Regular expressions and their replacements, applied in order to the names of transformers' tensors and modules.
    renames: ClassVar[Mapping[str, str]] = {}
    # Tensors, by their new names, that are right to leave unread.
    ignores: tuple[str, ...] = ()
    embeds_on_every_stage: ClassVar[bool] = False

    def __init__(self, config: Any, kernels: Kernels, setup: Setup) -> None:
        super().__init__(config, kernels, setup)
        self.inputs.append(TokenInput("input_embeds", (config.hidden_size,), kernels.dtype))
        self.logit_scale, self.logit_cap = 1.0, None
        self.build(config, kernels)
        ranks, count = kernels.ranks, self.layer_count(config)
        if (pipeline := ranks.pipeline).size > count:
            raise Indivisible(f"{pipeline.size} stages cannot split {count} layers")
        self.own_layers, self.ranks = ranks.layers(count), ranks.attention
        self.num_layers = count
        self.is_first, self.is_last = pipeline.rank == 0, pipeline.rank == pipeline.size - 1
        is_tied = self.task == "generate" and config.tie_word_embeddings
        self._place_embedding(kernels, self.is_first or (self.is_last and is_tied) or self.embeds_on_every_stage)
        made = (self.make_layer(config, kernels, i) for i in range(count))
        self.layers = nn.ModuleList(each if i in self.own_layers else each.to("meta") for i, each in enumerate(made))
        if self.task == "generate":
            self.vocabulary_share = rows = Share.padded(self.ranks, config.vocab_size)
            tied_to = self.embed_tokens.weight if is_tied else None
            self.lm_head = Linear(kernels, config.hidden_size, [rows], tied_to=tied_to)
            if not self.is_last and not is_tied:
                self.lm_head.to("meta")
        elif self.task == "classify":
            self.score = self.make_classifier(config, kernels)

        cached_layers = [[each for each in layer.modules() if isinstance(each, CachedLayer)] for layer in self.layers]
        if not all(cached_layers):
            raise InputError(f"each layer of {type(self).__name__} needs a cache, as tritium.layers.Attention has")
        self.staged_groups = [each.group for own in cached_layers for each in own]
        self.layer_groups = [each.group for i in self.own_layers for each in cached_layers[i]]
        self.views = [tuple((self.groups.index(each.group), each.rotary) for each in own) for own in cached_layers]
        firsts = accumulate((len(cached_layers[i]) for i in self.own_layers), initial=0)
        self.first_caches = dict(zip(self.own_layers, firsts, strict=False))
        rotaries = dict.fromkeys(each.rotary for own in cached_layers for each in own if each.rotary)
        self.tables = {rotary: cos_sin_table(config, rotary, setup.max_len, kernels.device) for rotary in rotaries}
        for cached_layer in (each for own in cached_layers for each in own if each.rotary):
            cached_layer.angles = self.tables[cached_layer.rotary]  # type: ignore[index]
        self.switch_len, self.gather = switch_length(config) if rotaries else 0, kernels.bind(gather_rows)
        self.axes = {rotary: column_axes(rotary, kernels.device) for rotary in rotaries if rotary.axes}
        self.select = kernels.bind(mrope_angles) if self.axes else None
        self.added: dict[int, str] = {}  # declared buffers that join the stream after these layers
        self.count_weights(kernels)
        self._declare_routing(kernels.device, aligned(setup.step_tokens))

    @classmethod
    def layer_count(cls, config: Any) -> int:
        return config.num_hidden_layers

    def build(self, config: Any, kernels: Kernels) -> None:
        """Make what lies outside the layers and the head."""
        self.embed_tokens = Embedding(kernels, config.vocab_size, config.hidden_size)
        self.norm = self.make_norm(config, kernels, config.hidden_size)

    def count_weights(self, kernels: Kernels) -> None:
        """As loaded, before any packing."""
        self.weight_bytes = sum(each.nbytes for each in self.parameters() if each.device.type == kernels.device.type)

    def keep_stage(self, kernels: Kernels) -> None:
        if not self.is_last and self.task == "generate":  # a tied head would be packed, in a copy of its own
            self.lm_head.to("meta")

    def make_norm(self, config: Any, kernels: Kernels, width: int) -> Any:
        return RMSNorm(kernels, width, config.rms_norm_eps)

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """A layer, which maps (*carry, context, cache) to the next carry."""
        raise NotImplementedError

    def make_classifier(self, config: Any, kernels: Kernels) -> nn.Module:
        return Linear(kernels, config.hidden_size, config.num_labels)

    def embed(self, step: Step) -> Carry:
        """The first carry: by default two tensors, whose sum is the residual stream."""
        hidden = self.embed_tokens(step.input_ids, step.inputs["input_embeds"])
        return hidden, torch.zeros_like(hidden)

    def finish(self, carry: Carry) -> Tensor:
        return self.norm(*carry)[0]

    def head(self, hidden: Tensor) -> Tensor:
        if self.task == "classify":
            return self.score(hidden)
        logits = self.lm_head(hidden)
        if self.ranks.size > 1:
            shards = self.ranks.all_gather(logits).view(self.ranks.size, *logits.shape)
            logits = shards.transpose(0, 1).flatten(1)[:, : self.vocabulary_share.whole].contiguous()
        logits = logits if self.logit_scale == 1 else logits.mul_(self.logit_scale)
        return logits.div_(self.logit_cap).tanh_().mul_(self.logit_cap) if self.logit_cap else logits

    def forward(self, step: Step, caches: Sequence[Pools], run: RunLayer = run_layer) -> Tensor:
        return self.finish(self.run_layers(step, caches, run, None, self.own_layers))

    def run_layers(
        self, step: Step, caches: Sequence[Pools], run: RunLayer, carry: Carry | None, layers: range
    ) -> Carry:
        """The carry after some of this stage's layers, from the one before them or else from the embeddings."""
        with running(step):
            return self._run_layers(step, caches, run, carry, layers)

    def _run_layers(
        self, step: Step, caches: Sequence[Pools], run: RunLayer, carry: Carry | None, layers: range
    ) -> Carry:
        if self.lora_slots:
            self.lora_slots.begin(step)
        angles = {
            rotary: self.select(table, step.positions, self.axes[rotary])
            if self.select and rotary.axes
            else self.gather(table, step.positions[0], None)
            for rotary, table in self.tables.items()
        }
        layout = step.rows, step.query_starts, step.seq_lens, step.uniform, step.positions[0]
        shared, contexts = self.shared_context(step), {}
        for views in set(self.views):
            first, *others = (
                Context(angles[r] if r else None, step.slots[i], step.page_ids[i], *layout, *shared)._replace(
                    tree=step.tree,
                    offset=step.offset,
                    hint=step.hints[i] if step.hints else None,
                    input_ids=step.input_ids,
                )
                for i, r in views
            )
            contexts[views] = first._replace(others=tuple(others))
        carry, modules = carry or self.embed(step), list(self.layers)
        for index in layers:
            context, place = contexts[self.views[index]], self.first_caches[index]
            cache = tuple(caches[place : place + len(self.views[index])]) if context.others else caches[place]
            carry = run(modules[index], carry, context, cache)
            if index in self.added:
                carry = carry[0] + step.inputs[self.added[index]], *carry[1:]
        return carry

    def shared_context(self, step: Step) -> tuple[Any, ...]:
        """The optional fields of every layer's `Context`."""
        return (step.ahead,)

    @classmethod
    def own_name(cls, name: str) -> str:
        """Our name for a tensor or module of transformers. A checkpoint may or may not have the base model's prefix."""
        name = name.removeprefix("model.")
        for pattern, replacement in cls.renames.items():
            name = re.sub(pattern, replacement, name)
        return name

    def _place_embedding(self, kernels: Kernels, is_used: bool) -> None:
        if isinstance(embedding := getattr(self, "embed_tokens", None), Embedding):
            embedding.shard(kernels)
            if not is_used:
                embedding.to("meta")
        elif self.ranks.size > 1:
            raise InputError(f"ranks can split the embed_tokens of {type(self).__name__} only if it is an Embedding")

    def _declare_routing(self, device: torch.device, tokens: int) -> None:
        if mixtures := [module for module in self.modules() if isinstance(module, MoE)]:
            if len({(each.count, each.top_k) for each in mixtures}) > 1:
                raise InputError("all mixtures of a model must have the same numbers of experts")
            count, top_k = mixtures[0].count, mixtures[0].top_k
            load = torch.zeros(len(mixtures), aligned(count), dtype=torch.int64, device=device)[:, :count]
            log = torch.zeros(len(mixtures), tokens, top_k, dtype=torch.int32, device=device)
            for i, mixture in enumerate(mixtures):
                mixture.load, mixture.log = load[i], log[i]
            self.expert_load, self.outputs["routed_experts"] = load, log.transpose(0, 1)
