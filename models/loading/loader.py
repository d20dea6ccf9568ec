"""Builds a model and fills it from safetensors. Every parameter must be filled and every tensor used.

A *slot* is the rule for filling a part of a parameter from one tensor. A `Scheme` is the checkpoint's parsed
`quantization_config`, and a quantised weight's *codes* are its stored low-bit values.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.decoder import Decoder
from tritium.models.layers.linear import Linear
from tritium.models.layers.moe.mixture import MoE
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.kv_scales import is_kv_scale, load_kv_scales
from tritium.models.loading.matching import EMBEDDING, HEAD, Assignment, Fit, match_tensors
from tritium.models.loading.quantised.declared import quantise_at_load
from tritium.models.loading.quantised.head_blocks import with_row_scales
from tritium.models.loading.quantised.joining import join_quantised
from tritium.models.loading.quantised.schemes import Scheme
from tritium.models.loading.read_ahead import ReadAhead
from tritium.models.loading.stored import Stored, stored_tensors
from tritium.models.loading.tensor_file import Extent
from tritium.models.model import Model
from tritium.models.setup import ModelSetup
from tritium.models.weights.blocks import Placement, float_regions, matrix_parts
from tritium.models.weights.shard import Share
from tritium.models.weights.slots import Slot
from tritium.models.weights.weight import Weight

_log = logging.getLogger("tritium")
_ROWS_COMPARED_AT_ONCE = 1024


class Misfit(InputError):
    """Raised when a checkpoint's tensors do not fit the model that its config describes."""

    def __init__(self, checkpoint: Checkpoint, fit: Fit) -> None:
        super().__init__(f"the tensors of {checkpoint.name} do not fit {checkpoint.architecture}; {fit}")
        self.fit = fit


def load_model(
    family: type[Decoder],
    checkpoint: Checkpoint,
    config: Any,
    kernels: Kernels,
    setup: ModelSetup,
    tensors: list[Stored] | None = None,
) -> Decoder:
    """Build a family's model and fill it from a checkpoint, or from these of its tensors."""
    if tensors is None:
        tensors = checkpoint_tensors(checkpoint)
    stored = {family.own_name(tensor.name): tensor for tensor in tensors}
    declares_tie = setup.task == "generate" and family.text_config(config).tie_word_embeddings
    if declares_tie and EMBEDDING in stored and HEAD in stored:
        # A stored head is a copy, or it was trained apart; transformers then unties it too.
        rows = Share.padded(kernels.ranks.attention, stored[HEAD].shape[0]).stored
        is_copy = _have_equal_rows(stored[HEAD], stored[EMBEDDING], rows)
        config.tie_word_embeddings = is_copy
        config.get_text_config().tie_word_embeddings = is_copy
    model = family(config, kernels_for_scheme(kernels, checkpoint.scheme, stored), setup)
    load_tensors(model, checkpoint, kernels, stored)
    return model


def checkpoint_tensors(checkpoint: Checkpoint) -> list[Stored]:
    """Return a checkpoint's tensors, with the codes, scales and zeros of each quantised weight joined into one."""
    tensors = list(stored_tensors(checkpoint.weight_files()))
    scheme = checkpoint.scheme
    if scheme is None or scheme.is_at_load:
        for tensor in tensors:
            if tensor.name.endswith((".qweight", ".weight_packed")):
                raise InputError(f"{checkpoint.name} has quantised tensors ({tensor.name}), but no quantization_config")
        return tensors

    tensors = join_quantised(scheme, with_row_scales(checkpoint.settings, scheme, tensors))
    if scheme.forms and not any(tensor.read_matrix for tensor in tensors):
        _log.warning("the config of %s says %s, but none of its weights is quantised", checkpoint.name, scheme)
    return tensors


def kernels_for_scheme(kernels: Kernels, scheme: Scheme | None, stored: Mapping[str, Stored]) -> Kernels:
    """Return the kernels that build layers as a scheme needs them, for `load_tensors` or `load_random` to fill."""
    fuses_shared_experts = kernels.fuses_shared_experts
    if fuses_shared_experts and scheme and not scheme.is_at_load:
        fuses_shared_experts = _shared_experts_are_like_routed(scheme, stored)
    return kernels.with_settings(defers_weights=scheme is not None, fuses_shared_experts=fuses_shared_experts)


def load_tensors(model: Decoder, checkpoint: Checkpoint, kernels: Kernels, stored: Mapping[str, Stored]) -> None:
    """Fill a model from a checkpoint's tensors, which `stored` has by the model's own names."""
    scheme = checkpoint.scheme
    assignments, fit = match_tensors(model, without_kv_scales(scheme, stored))
    fit = fit._replace(unused=without_zero_biases(scheme, fit.unused, stored.values()))
    if fit.problems:
        raise Misfit(checkpoint, fit)
    if scheme:
        quantise_at_load(model, scheme)
    fill(assignments)
    if kernels.fp8_cache:
        load_kv_scales(model, stored)
    checkpoint.files.require_unchanged()


def load_embedder(model: Model, checkpoint: Checkpoint) -> None:
    """Fill an embedder's Dense modules. sentence-transformers keeps each one's weights in a folder of its own."""
    if model.embedder is None:
        return
    stages = [stage for stage in model.pooling.stages if stage]  # the Dense modules after pooling
    for stage, linear in zip(stages, model.embedder.dense, strict=False):
        assert isinstance(linear, Linear)
        assignments = match_dense_module(linear, stored_tensors(checkpoint.weight_files(stage.folder)))
        if assignments is None:
            raise InputError(f"the tensors of {stage.folder} in {checkpoint.name} do not fit its config.json")
        fill(assignments)


def match_dense_module(linear: Linear, tensors: Iterable[Stored]) -> list[Assignment] | None:
    """Match the tensors of a sentence-transformers Dense module to its layer. Return None if they do not fit."""
    stored = {tensor.name: tensor for tensor in tensors}
    slots = list(linear.slots("linear"))
    if {slot.name: tuple(slot.shape) for slot in slots} != {name: tensor.shape for name, tensor in stored.items()}:
        return None
    return [Assignment(slot, stored[slot.name]) for slot in slots]


def fill(assignments: Iterable[Assignment]) -> None:
    """Read this rank's part of each tensor into its slot, while other threads read the parts that come next."""
    parameters: list[tuple[Slot, Stored]] = []
    sources: defaultdict[Weight, list[tuple[Stored, Placement]]] = defaultdict(list)
    for slot, tensor in assignments:
        if isinstance(slot, Slot):
            if slot.is_local:
                parameters.append((slot, tensor))
        elif slot.weight.tied_name is None and not slot.weight.is_elsewhere:
            # A weight is loaded even if this rank has nothing to read for it, since that gives it its format.
            weight_sources = sources[slot.weight]
            if slot.placement is not None and slot.is_local:
                weight_sources.append((tensor, slot.placement))

    devices = [slot.target.device for slot, _ in parameters] + [weight.kernels.device for weight in sources]
    if not devices:  # the model is wholly on another pipeline stage
        return
    with ReadAhead(_planned_reads(parameters, sources), devices[0]) as reader:
        for slot, tensor in parameters:
            _fill_parameter(slot, tensor._replace(fetch=reader.take))
        for weight, weight_sources in sources.items():
            weight.load([(tensor._replace(fetch=reader.take), placement) for tensor, placement in weight_sources])


def pack_weights(model: Model) -> None:
    """Let every loaded weight of this rank take the layout that its kernels are fastest on."""
    for module in list(model.modules()):
        if not isinstance(module, Linear | MoE):
            continue
        weight = module.matrix if isinstance(module, Linear) else module.experts.down_proj
        if not weight.is_elsewhere:
            module.pack()


def without_kv_scales(scheme: Scheme | None, stored: Mapping[str, Stored]) -> Mapping[str, Stored]:
    """Return the tensors that fill parameters. Only a quantised checkpoint may also have scales for its cache."""
    if scheme is None or scheme.is_at_load:
        return stored
    return {name: tensor for name, tensor in stored.items() if not is_kv_scale(name)}


def without_zero_biases(scheme: Scheme | None, unused: list[str], tensors: Iterable[Stored]) -> list[str]:
    """Return the names of unused tensors, less the biases of zeros that GPTQ's tools give every layer."""
    if scheme is None or scheme.method != "gptq":
        return unused
    biases = {tensor.name: tensor for tensor in tensors if tensor.name.endswith(".bias")}
    return [name for name in unused if name not in biases or biases[name].raw().any()]


def _planned_reads(
    parameters: list[tuple[Slot, Stored]], sources: Mapping[Weight, list[tuple[Stored, Placement]]]
) -> Iterator[Extent]:
    """Yield the extents of files that `fill` will ask for, in its order."""
    for slot, tensor in parameters:
        yield from tensor.extents(slot.region)
    for weight, weight_sources in sources.items():
        for tensor, placement in weight_sources:
            if tensor.quantised is None:
                for region in float_regions(placement, has_whole_rows=weight.quantise_to is not None):
                    yield from tensor.extents(region)
            elif weight.is_quantisable:  # the few that are dequantised are read on the spot
                for part in matrix_parts(placement):
                    yield from tensor.quantised.extents(part)


def _have_equal_rows(first: Stored, second: Stored, rows: slice) -> bool:
    """Compare some rows of two tensors, a few at a time, and read no further than the first that differ."""
    for start in range(rows.start, rows.stop, _ROWS_COMPARED_AT_ONCE):
        region = (slice(start, min(start + _ROWS_COMPARED_AT_ONCE, rows.stop)),)
        if not torch.equal(first.read(region), second.read(region)):
            return False
    return True


def _fill_parameter(slot: Slot, tensor: Stored) -> None:
    """Copy this rank's part of a tensor into a plain parameter, such as a norm's weight."""
    read = tensor.read if slot.target.is_floating_point() else tensor.raw
    slot.target.copy_(slot.convert(read(slot.region)).reshape(slot.target.shape))


def _shared_experts_are_like_routed(scheme: Scheme, stored: Mapping[str, Stored]) -> bool:
    """Return whether shared experts are quantised as the routed ones are, so that one product can have both."""
    if stored:
        return _stored_quant_types(stored, "experts") == _stored_quant_types(stored, "shared_experts")
    return scheme.shared_experts_are_like_routed()


def _stored_quant_types(stored: Mapping[str, Stored], module: str) -> set[str | None]:
    """Return how the projections in modules of this name are quantised. An unquantised one gives None."""
    projections = [tensor for name, tensor in stored.items() if re.search(rf"\.{module}\..*proj", name)]
    return {tensor.dtype if tensor.read_matrix else None for tensor in projections}
