"""The reference: what transformers computes for a few sequences, at every module.

A reference can be saved, and used on another machine.
"""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from tritium.errors import InputError
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.files import reading
from tritium.models.setup import Task

FORMAT = 1
_METADATA_KEY = "tritium_reference"
# These fields of a config say where it came from, not what the model is.
_ORIGIN_FIELDS = {"transformers_version", "_name_or_path"}


@dataclass
class Reference:
    """The recorded tensors, and the model that they came from. The fields' names are part of the file format.

    The keys of `tensors` are:
    - "SEQUENCE/ids": the sequence's tokens. "SEQUENCE/types" has their token types, if the model takes those.
    - "SEQUENCE/media": the variant of `media_example` that the sequence contains, if any.
    - "SEQUENCE/result": its logprobs, logits or hidden states, by the task.
    - "SEQUENCE/MODULE/in" and "SEQUENCE/MODULE/out": a module's input and output, with tokens as the first axis.
    - "SEQUENCE/MODULE/experts" and "SEQUENCE/MODULE/weights": the routing that a module of experts was given.
    - "scored": the token ids whose logprobs are kept.
    - "weights/NAME": a tiny model's weights.
    """

    source: str  # the code that computed it, in words
    task: Task
    tiny: bool  # made with `--tiny`, from a shrunken config and random weights
    original: dict[str, Any]  # the checkpoint's config
    settings: dict[str, Any]  # the config as it ran
    modules: list[str]
    tensors: dict[str, Tensor]
    layer_settings: dict[str, Any] | None = None  # from `record_attributes`; a saved reference may lack them

    def save(self, path: Path) -> None:
        """Write a safetensors file. A tensor that has several keys is stored once, under the first."""
        first_keys: dict[int, str] = {}
        aliases = {}
        for key, tensor in self.tensors.items():
            first_key = first_keys.setdefault(id(tensor), key)
            if key != first_key:
                aliases[key] = first_key

        metadata = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "tensors"}
        metadata |= {"format": FORMAT, "twins": aliases}  # the file format calls aliases twins
        distinct_tensors = {key: self.tensors[key] for key in first_keys.values()}
        save_file(distinct_tensors, path, {_METADATA_KEY: json.dumps(metadata)})

    @staticmethod
    def load(path: Path) -> "Reference":
        """Read a file that `save` wrote."""
        with reading(f"{path} as a reference that `tritium verify --save-reference` wrote"):
            with safe_open(path, "pt") as file:
                metadata = json.loads((file.metadata() or {})[_METADATA_KEY])
            file_format = metadata.pop("format")
            if file_format != FORMAT:
                raise InputError(f"{path} has format {file_format!r}; this tritium reads references of format {FORMAT}")
            tensors = load_file(path)
            aliases = metadata.pop("twins")
            tensors |= {key: tensors[first_key] for key, first_key in aliases.items()}
            return Reference(**metadata, tensors=tensors)

    def check_origin(self, checkpoint: Checkpoint, tiny: bool) -> None:
        """Refuse a reference that was made from another config, or from real weights when `tiny` is asked for."""
        # A saved config has been through JSON, which changes tuples and integer keys, so both go through it.
        current = json.loads(json.dumps(checkpoint.settings))
        recorded = json.loads(json.dumps(self.original))
        for name in sorted((current.keys() | recorded.keys()) - _ORIGIN_FIELDS):
            if current.get(name) != recorded.get(name):
                raise InputError(
                    f"the reference is of another model: "
                    f"its {name} is {recorded.get(name)!r:.80}, not {current.get(name)!r:.80}"
                )
        if tiny and not self.tiny:
            raise InputError("the reference was made from the real weights; leave --tiny out")

    def write_weights(self, folder: Path) -> Path:
        """Write the tiny model into `folder` as a checkpoint, and return the folder."""
        weights = {
            key.removeprefix("weights/"): tensor for key, tensor in self.tensors.items() if key.startswith("weights/")
        }
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(self.settings))
        return folder
