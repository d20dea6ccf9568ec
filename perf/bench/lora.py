"""Writes random LoRA adapters in PEFT's format, for the workload `adapters`."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from tritium.errors import InputError
from tritium.models.decoder import Decoder
from tritium.models.lora.peft_config import CONFIG
from tritium.models.lora.peft_files import WEIGHTS
from tritium.models.lora.targets import targets_of
from tritium.models.model import Model

NUM_ADAPTERS = 4
RANK = 16


def write_adapters(model: Model, parent: Path) -> list[str]:
    """Write adapters that change every linear layer that can take one, and return them as `lora_paths`."""
    if not isinstance(model, Decoder) or model.task != "generate":
        raise InputError("the workload adapters needs a native model that generates")
    generator = torch.Generator().manual_seed(0)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": "all-linear"}
    lora_paths = []
    for index in range(NUM_ADAPTERS):
        folder = parent / f"adapter{index}"
        folder.mkdir()
        save_file(_random_weights(model, generator), folder / WEIGHTS)
        (folder / CONFIG).write_text(json.dumps(config))
        lora_paths.append(f"{folder.name}={folder}")
    return lora_paths


def _random_weights(model: Decoder, generator: torch.Generator) -> dict[str, torch.Tensor]:
    weights = {}
    for name, target in targets_of(model).items():
        if target.kind != "linear":
            continue
        weights[f"{name}.lora_A.weight"] = torch.randn(RANK, target.inputs, generator=generator) * target.inputs**-0.5
        weights[f"{name}.lora_B.weight"] = torch.randn(target.outputs, RANK, generator=generator) * 0.01
    return weights
