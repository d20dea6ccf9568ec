"""A checkpoint that is to replace the running one."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tritium.errors import InputError
from tritium.models.choice import Choice
from tritium.models.loading.checkpoint import Checkpoint, reading
from tritium.models.lora.peft_files import CONFIG as ADAPTER_CONFIG

# Fields of a config that training changes, and that the weights' meaning does not depend on. The tensors show a tie.
_INERT = re.compile(
    r"_name_or_path|transformers_version|(torch_)?dtype|use_cache|(bos|eos|pad)_token_id|tie_word_embeddings"
    r"|initializer_range|.*dropout.*|.*_pdrop|output_router_logits|router_aux_loss_coef|gradient_checkpointing"
)


def open_successor(choice: Choice, model_path: str) -> Checkpoint:
    """Its config is read with the running checkpoint's class, so no code of its own runs."""
    old, folder = choice.checkpoint, Path(model_path).expanduser()
    if (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file():
        raise InputError(f"{model_path} is an adapter; load it with load_lora_adapter, or merge it into its model")
    new = Checkpoint(model_path, None, old.overrides)
    if new.scheme:
        raise InputError(f"{model_path} is quantised, and weight updates take unquantised tensors only")
    if new.architecture != old.architecture:
        raise InputError(f"{model_path} is a {new.architecture}, and the model that is running a {old.architecture}")
    configs = (old.changed(each.settings).config(like=choice.family.model_type) for each in (old, new))
    ours, theirs = (dict(_fields(each.to_dict())) for each in configs)
    for name in sorted(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)):
        raise InputError(
            f"{model_path} has {name}={theirs.get(name)!r}, and the model that is running {ours.get(name)!r}; "
            "only weights can be updated"
        )
    return new


def versions(paths: list[Path]) -> list[tuple[int, ...]]:
    """They change if a file is written."""
    with reading(paths[0].parent):
        return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in map(Path.stat, paths)]


def _fields(config: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _fields(value, f"{prefix}{name}.")
        elif not _INERT.fullmatch(str(name)):
            yield f"{prefix}{name}", value
