"""Builds the models of one device from the options: the target, any drafter, and the limits that follow from them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tritium.batch.limits import MAX_DEFAULT_CONTEXT, Limits
from tritium.batch.tables import aligned
from tritium.compatibility import Feature
from tritium.engine.config.features import check_features
from tritium.engine.config.options import Options
from tritium.engine.worker.lora_setup import LoRASetup
from tritium.engine.worker.speculative.settings import Speculation
from tritium.errors import InputError
from tritium.kernels.distributed.collectives import Ranks
from tritium.kernels.fp8.quantise import has_fp8_products
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.choice import ModelChoice
from tritium.models.layers.attention.indexer import declare_selections
from tritium.models.layers.caches import CacheGroup, States
from tritium.models.model import Model

# The default `chunked_prefill_size`.
_CPU_CHUNK = 1024
_GPU_CHUNK = 8192


class Models(NamedTuple):
    """The models that one device runs."""

    target: Model
    limits: Limits  # with the cache groups of all the models
    speculation: Speculation | None
    drafter: Model | None
    kernels: Kernels  # with the settings that the target was built with

    @property
    def all(self) -> list[Model]:
        """The target, then any drafter. Cache groups are numbered in this order."""
        return [self.target] if self.drafter is None else [self.target, self.drafter]

    @property
    def weight_bytes(self) -> int:
        return sum(model.weight_bytes for model in self.all)

    @property
    def capturable(self) -> bool:
        """Whether graphs can hold all the models."""
        return all(model.capturable for model in self.all)

    def weight_tensors(self) -> Iterator[Tensor]:
        """Yield the parameters of all the models, and the packed layouts that bindings hold."""
        for model in self.all:
            yield from model.parameters()
        layouts = [layouts for binding in self.kernels.bound.values() for _, layouts in binding.packed.values()]
        for leaf in tree_leaves(layouts):
            if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
                yield leaf

    def stats(self) -> dict[str, Any]:
        """Return the models' part of the engine's statistics."""
        expert_load = self.target.expert_load
        return {"weight_bytes": self.weight_bytes, "expert_load": [] if expert_load is None else expert_load.tolist()}


def _choose_context(options: Options, choice: ModelChoice) -> int:
    """Return the most tokens of one request, unless the KV pool turns out to hold fewer."""
    model_max_len = choice.family.longest(choice.config)
    if not options.context_length:
        return min(model_max_len, choice.pooling.max_tokens or MAX_DEFAULT_CONTEXT)
    if options.context_length > model_max_len:
        raise InputError(f"context_length={options.context_length} is more than the model's {model_max_len}")
    return options.context_length


def choose_limits(options: Options, choice: ModelChoice, device: torch.device) -> Limits:
    """Return the sizes of tables and steps, as far as they are known before a model is built."""
    family = choice.family
    config = choice.config
    max_len = _choose_context(options, choice)

    num_rows = options.max_running_requests
    chunk = options.chunked_prefill_size or (_CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK)
    if chunk < 0:  # chunked prefill is off
        chunk = max_len
    elif choice.whole_prompts:
        chunk = max(chunk, max_len)
    chunk = min(chunk, num_rows * max_len)
    two_way_span = family.two_way_span(config)  # tokens that attend both ways are never cut into chunks

    return Limits(
        num_rows,
        max_len,
        max(chunk, two_way_span),
        options.page_size,
        config.get_text_config().vocab_size,
        whole_prompts=choice.whole_prompts,
        spans=family.spans,
        two_way_span=two_way_span,
        source_len=family.longest_source(config),
    )


def _uses_fp8_activations(options: Options, kernels: Kernels) -> bool:
    """Return whether weights that declare FP8 activations get them. A CPU has them only on request, to measure them."""
    is_fast = has_fp8_products(kernels.target)
    if options.activation_dtype != "fp8":
        return options.activation_dtype == "auto" and is_fast
    is_gpu = kernels.runs_on.type == "cuda"
    if is_gpu and not is_fast:
        raise InputError(f"activation_dtype='fp8' needs sm_89 or later, and this GPU is {kernels.target.name}")
    if not is_gpu and kernels.deterministic and kernels.backend == "auto":
        raise InputError(
            "enable_deterministic_inference cannot be honoured: on a CPU, activation_dtype='fp8' runs on torch's "
            "products, whose sums depend on the batch"
        )
    return True


def _uses_int8_activations(options: Options, kernels: Kernels) -> bool:
    """Return whether integer weights get int8 inputs. They do by default wherever the CPU's C++ kernels run."""
    if options.activation_dtype != "int8":
        return options.activation_dtype == "auto" and kernels.is_native
    if kernels.runs_on.type != "cpu":
        raise InputError("activation_dtype='int8' needs a CPU; a GPU has fp8")
    return True


def build_models(options: Options, choice: ModelChoice, kernels: Kernels, seed: int | None) -> Models:
    """Build and load this rank's share of the target and of any drafter. With a `seed`, the weights are random."""
    limits = choose_limits(options, choice, kernels.runs_on)
    speculation = Speculation.of(options, choice)
    if speculation:
        limits = replace(limits, draft=speculation.drafts[-1], lookahead=int(speculation.reads_hidden))
    kernels = kernels.with_settings(
        drafts=speculation is not None,
        fuses_shared_experts=not options.disable_shared_experts_fusion,
        fp8_cache=options.kv_cache_dtype == "fp8",
        fp8_activations=_uses_fp8_activations(options, kernels),
        int8_activations=_uses_int8_activations(options, kernels),
    )

    lora = LoRASetup(options, choice) if options.has_lora else None
    if lora and lora.adapts_shared_experts:
        kernels = kernels.with_settings(fuses_shared_experts=False)
    model = choice.build(kernels, limits, seed)
    if lora:
        lora.add_slots(model, kernels, limits)
    declare_selections(model, aligned(limits.step_tokens), kernels.device, options.enable_return_indexer_topk)

    drafter = None
    if speculation:
        # A drafter stays within its attention group, so groups need not draft alike. It is on the last stage.
        group = kernels.ranks.attention
        ranks = Ranks(attention=group, stage=group, has_layers=model.is_last)
        drafter = speculation.load(model, kernels.with_settings(ranks=ranks), limits, seed)

    groups = model.groups + (drafter.groups if drafter else [])
    _check_groups(options, limits, groups)
    limits = replace(
        limits,
        windows=tuple(group.window for group in groups),
        chunked=tuple(number for number, group in enumerate(groups) if group.is_chunked),
        recurrent=tuple(number for number, group in enumerate(groups) if isinstance(group, States)),
        switch_len=model.switch_len,
    )
    if options.max_total_tokens:
        limits = limits.within([options.max_total_tokens // limits.page_size] * limits.groups)
    return Models(model, limits, speculation, drafter, kernels)


def _check_groups(options: Options, limits: Limits, groups: list[CacheGroup]) -> None:
    """Refuse the options that these kinds of cache cannot serve."""
    has_states = any(isinstance(group, States) for group in groups)
    for group in groups:
        max_nodes = group.max_draft_nodes
        if limits.draft and 0 < max_nodes < limits.draft.nodes:
            raise InputError(f"with this model's cache, speculative_num_draft_tokens must be at most {max_nodes}")
    if options.max_mamba_cache_size and not has_states:
        raise InputError("max_mamba_cache_size needs a model with recurrent layers, and this one has none")
    has_trait = {
        Feature.RECURRENT: has_states,
        Feature.SPARSE_ATTENTION: not all(group.takes_trees for group in groups),
    }
    check_features(options, [trait for trait in has_trait if has_trait[trait]])
