"""Builds a model and fills it from safetensors. Every parameter must be filled and every tensor used."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.dispatch import Kernels
from tritium.models.checkpoint import Checkpoint, reading
from tritium.models.decoder import Decoder
from tritium.models.layers import Linear, RMSNorm

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def load_model(
    family: type[Decoder], checkpoint: Checkpoint, config: Any, kernels: Kernels, context_length: int
) -> Decoder:
    files: dict[str, Path] = {}
    for path in checkpoint.weight_files():
        with reading(f"{path}, which may be cut short"), safe_open(path, "pt") as file:
            # Older checkpoints store the rotary frequencies, which follow from the config.
            files |= {name: path for name in file.keys() if not name.endswith("rotary_emb.inv_freq")}  # noqa: SIM118
    if config.tie_word_embeddings and {_EMBEDDING, _HEAD} <= files.keys():
        # A stored head is a copy, or it was trained apart; transformers then unties it too.
        if torch.equal(_read(files[_HEAD], _HEAD), _read(files[_EMBEDDING], _EMBEDDING)):
            del files[_HEAD]
        else:
            config.tie_word_embeddings = False

    model = family(config, kernels, context_length)
    targets = _targets(model)
    if config.tie_word_embeddings and _HEAD in files:
        targets[_HEAD] = targets.pop(_EMBEDDING)
    problems = [
        f"{problem}: {_some(names)}"
        for problem, names in (("missing", targets.keys() - files.keys()), ("unused", files.keys() - targets.keys()))
        if names
    ]
    if problems:
        raise InputError(
            f"the tensors of {checkpoint.name} do not fit {checkpoint.architecture}; {'; '.join(problems)}"
        )
    for name, target in targets.items():
        tensor = _read(files[name], name)
        if tensor.shape != target.shape:
            raise InputError(f"tensor {name} has shape {list(tensor.shape)}, but the config gives {list(target.shape)}")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise InputError(f"tensor {name} is {tensor.dtype}; quantised weights are not supported")
        target.copy_(tensor)
    return model


def pack_weights(model: Decoder, kernels: Kernels) -> None:
    for module in model.modules():
        if isinstance(module, Linear):
            module.pack(kernels)


def randomise(model: Decoder, seed: int, stored_dtype: torch.dtype) -> Decoder:
    """Random weights that keep activations in range, rounded as a checkpoint's are, for benchmarks and checks."""
    generator = torch.Generator(model.cos_sin.device).manual_seed(seed)
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if isinstance(module, RMSNorm):
                weight.fill_(1)
            else:
                weight.copy_(weight.normal_(std=weight.shape[-1] ** -0.5, generator=generator).to(stored_dtype))
    return model


def _targets(model: Decoder) -> dict[str, Tensor]:
    """Where each checkpoint tensor goes: a parameter, or a slice of a fused one. A tied parameter comes once."""
    targets: dict[str, Tensor] = {}
    for name, weight in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner)
        if isinstance(module, Linear) and module.parts:
            for part, rows in zip(module.parts, weight.split(list(module.parts.values())), strict=True):
                targets[model.checkpoint_name(f"{owner.rpartition('.')[0]}.{part}.{leaf}")] = rows
        else:
            targets[model.checkpoint_name(name)] = weight
    return targets


def _read(path: Path, name: str) -> Tensor:
    # Opened for each tensor, so that the file's mapped pages never pile up in the process beside the weights.
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def _some(names: Iterable[str]) -> str:
    first, *rest = sorted(names)
    return ", ".join([first, *rest[:4]]) + (f" and {len(rest) - 4} more" if len(rest) > 4 else "")
