"""Opens a checkpoint that is to replace the running one, and checks that only its weights differ.

The new checkpoint is called the *successor*.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tritium.errors import InputError
from tritium.models.choice import ModelChoice
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.kv_scales import is_kv_scale
from tritium.models.loading.quantised.schemes import Scheme
from tritium.models.loading.stored import Stored
from tritium.models.lora.peft_config import CONFIG as ADAPTER_CONFIG

KV_SCALES_REFUSAL = (
    "weight updates exclude a checkpoint's scales for kv_cache_dtype='fp8', which are folded into the norms and the "
    "graphs at start; restart the engine"
)
# Fields of a config that training changes, and that the weights' meaning does not depend on. The tensors show a tie.
_INERT_FIELDS = re.compile(
    r"_name_or_path|transformers_version|(torch_)?dtype|use_cache|(bos|eos|pad)_token_id|tie_word_embeddings"
    r"|initializer_range|.*dropout.*|.*_pdrop|output_router_logits|router_aux_loss_coef|gradient_checkpointing"
)


def open_successor(choice: ModelChoice, model_path: str) -> Checkpoint:
    """Return the checkpoint at `model_path`, or raise `InputError` if it is not the running model with new weights."""
    folder = Path(model_path).expanduser()
    if (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file():
        raise InputError(f"{model_path} is an adapter; load it with load_lora_adapter, or merge it into its model")
    running = choice.checkpoint
    successor = Checkpoint(model_path, None, running.overrides)
    _check_quantisation(running, successor)
    if successor.architecture != running.architecture:
        raise InputError(
            f"{model_path} is a {successor.architecture}, and the model that is running a {running.architecture}"
        )

    running_fields = _config_fields(choice, running)
    new_fields = _config_fields(choice, successor)
    for name in sorted(running_fields.keys() | new_fields.keys()):
        if running_fields.get(name) != new_fields.get(name):
            raise InputError(
                f"{model_path} has {name}={new_fields.get(name)!r}, and the model that is running "
                f"{running_fields.get(name)!r}; only weights can be updated"
            )
    return successor


def successor_tensors(
    choice: ModelChoice, successor: Checkpoint, dtype: torch.dtype, has_fp8_cache: bool
) -> list[Stored]:
    """Return the tensors with which a checkpoint replaces the running model's."""
    tensors = choice.tensors(dtype, successor)
    if _stored_scheme(successor) is None:
        return tensors
    kv_scales = [tensor for tensor in tensors if is_kv_scale(tensor.name)]
    if has_fp8_cache and any((scale.read() != 1).any() for scale in kv_scales):
        raise InputError(KV_SCALES_REFUSAL)
    return [tensor for tensor in tensors if not is_kv_scale(tensor.name)]


def _check_quantisation(running: Checkpoint, successor: Checkpoint) -> None:
    """Raise unless both checkpoints are stored quantised, or neither. Each weight later checks its own format."""
    running_scheme = _stored_scheme(running)
    new_scheme = _stored_scheme(successor)
    if new_scheme and not running_scheme:
        raise InputError(
            f"{successor.name} is quantised ({new_scheme}), and the model that is running was loaded from unquantised "
            "weights; an update cannot change a weight's format"
        )
    if running_scheme and not new_scheme:
        raise InputError(
            f"{successor.name} is not quantised, and the model that is running is ({running_scheme}); only a model "
            "that was quantised at load can quantise its updates"
        )


def _stored_scheme(checkpoint: Checkpoint) -> Scheme | None:
    """Return how a checkpoint's files are quantised, or None if they hold floats."""
    scheme = checkpoint.scheme
    return None if scheme is None or scheme.is_at_load else scheme


def _config_fields(choice: ModelChoice, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the fields that matter, read with the running checkpoint's class so that no code of the new one runs."""
    config = choice.checkpoint.with_settings(checkpoint.settings).config(like=choice.family.model_type)
    return dict(_flatten(config.to_dict()))


def _flatten(config: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        elif not _INERT_FIELDS.fullmatch(str(name)):
            yield f"{prefix}{name}", value
