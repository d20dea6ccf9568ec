"""Builds a model and fills it from safetensors. Every parameter must be filled and every tensor used."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.decoder import Decoder, is_elsewhere
from tritium.models.layers.linear import Linear
from tritium.models.layers.moe import Experts, MoE
from tritium.models.layers.norm import LayerNorm, RMSNorm
from tritium.models.loading.checkpoint import Checkpoint, some
from tritium.models.loading.kv_scales import is_kv_scale, load_kv_scales
from tritium.models.loading.quantised.formats import joined
from tritium.models.loading.quantised.placing import place_random_weights, place_weights
from tritium.models.loading.quantised.products import Quantised
from tritium.models.loading.quantised.schemes import Scheme
from tritium.models.loading.stored import Stored, stored_tensors
from tritium.models.model import Model
from tritium.models.setup import Setup
from tritium.models.weights.shard import Share
from tritium.models.weights.slots import Slot

_log = logging.getLogger("tritium")
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


class Fit(NamedTuple):
    """What keeps a checkpoint's tensors from filling a model."""

    missing: list[str]
    unused: list[str]
    misshapen: dict[str, str]

    @property
    def problems(self) -> int:
        return sum(map(len, self))

    def __str__(self) -> str:
        named = ("missing", self.missing), ("unused", self.unused)
        shapes = [f"tensor {name} {problem}" for name, problem in self.misshapen.items()][:2]
        return "; ".join([*(f"{kind}: {some(names)}" for kind, names in named if names), *shapes])


class Misfit(InputError):
    def __init__(self, checkpoint: Checkpoint, fit: Fit) -> None:
        super().__init__(f"the tensors of {checkpoint.name} do not fit {checkpoint.architecture}; {fit}")
        self.fit = fit


def checkpoint_tensors(checkpoint: Checkpoint) -> list[Stored]:
    """A quantised weight's are one."""
    tensors, scheme = list(stored_tensors(checkpoint.weight_files())), checkpoint.scheme
    if scheme and scheme.method != "at_load":
        tensors = joined(scheme, tensors)
        if (scheme.dense or scheme.experts) and not any(each.matrix for each in tensors):
            _log.warning("the config of %s says %s, but none of its weights is quantised", checkpoint.name, scheme)
    elif packed := [each.name for each in tensors if each.name.endswith((".qweight", ".weight_packed"))]:
        raise InputError(f"{checkpoint.name} has quantised tensors ({packed[0]}), but no quantization_config")
    return tensors


@contextmanager
def building(kernels: Kernels, scheme: Scheme | None, stored: Mapping[str, Stored]) -> Iterator[None]:
    """For making a model that `load_tensors` or `load_random` will fill."""
    fuses, kernels.defers_weights = kernels.fuses_shared_experts, scheme is not None
    if scheme and scheme.method != "at_load":
        kernels.fuses_shared_experts = fuses and _experts_are_alike(scheme, stored)
    try:
        yield
    finally:
        kernels.fuses_shared_experts, kernels.defers_weights = fuses, False


def _experts_are_alike(scheme: Scheme, stored: Mapping[str, Stored]) -> bool:
    """Whether shared experts have the form of the routed ones."""
    if not stored:
        routed = scheme.form("layers.9.mlp.experts.0.up_proj", 1 << 20, True)
        return all(routed == scheme.form(f"layers.9.mlp.shared_expert{s}.up_proj", 1 << 20, False) for s in ("", "s"))
    routed_forms, shared_forms = (
        {each.matrix and each.dtype for name, each in stored.items() if re.search(rf"\.{kind}\..*proj", name)}
        for kind in ("experts", "shared_experts")
    )
    return routed_forms == shared_forms


def load_tensors(model: Decoder, checkpoint: Checkpoint, kernels: Kernels, stored: Mapping[str, Stored]) -> None:
    scheme = checkpoint.scheme
    pairs, fit = match_tensors(model, without_kv_scales(scheme, stored))
    if scheme and scheme.method == "gptq":  # its tools give every layer a bias
        biases = {each.name: each for each in stored.values() if each.name.endswith(".bias")}
        fit.unused[:] = [name for name in fit.unused if name not in biases or biases[name].raw().any()]
    if fit.problems:
        raise Misfit(checkpoint, fit)
    fill(place_weights(model, kernels, scheme, pairs) if scheme else pairs)
    if kernels.fp8_cache:
        load_kv_scales(model, stored)


def without_kv_scales(scheme: Scheme | None, stored: Mapping[str, Stored]) -> Mapping[str, Stored]:
    """Return the tensors that fill parameters. Only a quantised checkpoint may also have scales for its cache."""
    if scheme is None or scheme.method == "at_load":
        return stored
    return {name: tensor for name, tensor in stored.items() if not is_kv_scale(name)}


def load_random(model: Model, scheme: Scheme | None, kernels: Kernels, seed: int, dtype: torch.dtype | None) -> None:
    """On the meta device, only the weights' forms are settled."""
    if scheme and isinstance(model, Decoder):
        place_random_weights(model, kernels, scheme, seed)
    if kernels.device.type != "meta":
        randomise(model, kernels.device, seed, dtype)


def load_model(family: type[Decoder], checkpoint: Checkpoint, config: Any, kernels: Kernels, setup: Setup) -> Decoder:
    stored = {family.own_name(each.name): each for each in checkpoint_tensors(checkpoint)}
    # A stored head is a copy, or it was trained apart; transformers then unties it too.
    if setup.task == "generate" and family.text_config(config).tie_word_embeddings and {_EMBEDDING, _HEAD} <= {*stored}:
        rows = (Share.padded(kernels.ranks.attention, stored[_HEAD].shape[0]).stored,)
        is_copy = torch.equal(stored[_HEAD].read(rows), stored[_EMBEDDING].read(rows))
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = is_copy
    with building(kernels, checkpoint.scheme, stored):
        model = family(config, kernels, setup)
    load_tensors(model, checkpoint, kernels, stored)
    return model


def head_prefixes(names: Iterable[str]) -> list[str]:
    """How the names of a checkpoint's multi-token-prediction heads begin. Only NEXTN reads those tensors."""
    found = (re.match(r"mtp\.|layers\.\d+\.(?=eh_proj\.)", name) for name in names)
    return sorted({match[0] for match in found if match}, key=lambda prefix: (len(prefix), prefix))


def match_tensors(model: Decoder, stored: Mapping[str, Stored]) -> tuple[list[tuple[Slot, Stored]], Fit]:
    """`stored` goes by the model's own names."""
    # Older checkpoints store the rotary frequencies, which follow from the config.
    ignored = [*model.ignores, r"rotary_emb\.inv_freq$", *[r"^score\."] * (model.task == "embed")]
    ignored += [r"^lm_head\."] * (model.task != "generate")
    ignored += [f"^{re.escape(prefix)}" for prefix in head_prefixes(stored)]
    left = {name: each for name, each in stored.items() if not re.search("|".join(ignored), name)}
    if model.task == "generate" and model.lm_head.weight is model.embed_tokens.weight and _HEAD in left:
        left.setdefault(_EMBEDDING, left.pop(_HEAD))
    for name, module in model.named_modules():
        if isinstance(module, Experts):
            module.stacked = f"{name}.gate_up_proj" in left
    prefix = "model." * any(each.name.startswith("model.") for each in stored.values())
    pairs, fit, slots = [], Fit([], [], {}), list(_slots(model))
    for slot in slots:
        if (tensor := left.get(slot.name)) is None:
            fit.missing.append(slot.name if slot.name.startswith(("lm_head.", "score.")) else prefix + slot.name)
        elif tensor.shape != tuple(slot.shape):
            fit.misshapen[tensor.name] = f"has shape {list(tensor.shape)}, but the config gives {list(slot.shape)}"
        else:
            pairs.append((slot, tensor))
    used, fit.missing[:] = {slot.name for slot in slots}, dict.fromkeys(fit.missing)
    fit.unused.extend(each.name for name, each in left.items() if name not in used)
    return pairs, fit


def load_embedder(model: Model, checkpoint: Checkpoint) -> None:
    """sentence-transformers keeps each Dense module's weights in a folder of its own."""
    stages = [stage for stage in model.pooling.stages if stage]
    for stage, linear in zip(stages, model.embedder.dense if model.embedder else (), strict=False):
        stored = {each.name: each for each in stored_tensors(checkpoint.weight_files(stage.folder))}
        slots = list(linear.slots("linear"))  # type: ignore[operator]
        if {slot.name: tuple(slot.shape) for slot in slots} != {name: each.shape for name, each in stored.items()}:
            raise InputError(f"the tensors of {stage.folder} in {checkpoint.name} do not fit its config.json")
        fill((slot, stored[slot.name]) for slot in slots)


def pack_weights(model: Model, kernels: Kernels) -> None:
    for module in model.modules():
        if isinstance(module, Linear | MoE) and not is_elsewhere(module, kernels):
            module.pack(kernels)


def randomise(model: Model, device: torch.device, seed: int, stored_dtype: torch.dtype | None) -> None:
    """Random weights that keep activations in range, rounded as a checkpoint's are, for benchmarks and checks."""
    generator = torch.Generator(device).manual_seed(seed)
    for name, module in model.named_modules():
        is_filled = name.startswith("network") or isinstance(module, Quantised)  # transformers fills its own
        for weight in () if is_filled else module.parameters(recurse=False):
            if isinstance(module, RMSNorm | LayerNorm):
                weight.fill_(weight is module.weight)
            elif isinstance(module, MoE) and not weight.is_floating_point():
                weight.random_(module.count, generator=generator)
            elif not weight.is_meta:
                weight.normal_(std=weight.shape[-1] ** -0.5, generator=generator)
                weight.copy_(weight.to(stored_dtype or torch.bfloat16))


def _slots(model: nn.Module) -> Iterator[Slot]:
    """A tied parameter comes once."""
    seen: set[Tensor] = set()
    for name, module in model.named_modules():
        own = dict(module.named_parameters(prefix=name, recurse=False))
        if own and not seen.issuperset(own.values()) and not name.startswith("embedder."):
            custom: Any = getattr(module, "slots", None)
            yield from custom(name) if custom else (Slot(leaf, weight, weight.shape) for leaf, weight in own.items())
            seen.update(own.values())


def fill(pairs: Iterable[tuple[Slot, Stored]]) -> None:
    """A target on the meta device is another rank's, and is not read."""
    for slot, tensor in pairs:
        if not slot.target.is_meta and slot.target.numel():
            read = tensor.read if slot.target.is_floating_point() else tensor.raw
            slot.target.copy_(slot.convert(read(slot.region)).reshape(slot.target.shape))
