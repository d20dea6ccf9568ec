"""Random LoRA adapters for the workload `adapters`, in PEFT's format."""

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

COUNT, RANK = 4, 16


def write_adapters(model: Model, parent: Path) -> list[str]:
    """The `lora_paths` of adapters that change every linear layer that can take one."""
    if not isinstance(model, Decoder) or model.task != "generate":
        raise InputError("the workload adapters needs a native model that generates")
    generator, folders = torch.Generator().manual_seed(0), [parent / f"adapter{i}" for i in range(COUNT)]
    for folder in folders:
        tensors = {}
        for name, target in targets_of(model).items():
            if target.kind != "linear":
                continue
            inputs = target.inputs
            outputs = target.outputs
            tensors[f"{name}.lora_A.weight"] = torch.randn(RANK, inputs, generator=generator) * inputs**-0.5
            tensors[f"{name}.lora_B.weight"] = torch.randn(outputs, RANK, generator=generator) * 0.01
        folder.mkdir()
        save_file(tensors, folder / WEIGHTS)
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": "all-linear"}
        (folder / CONFIG).write_text(json.dumps(config))
    return [f"{folder.name}={folder}" for folder in folders]
