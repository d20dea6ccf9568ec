"""Reads the LoRA folders that PEFT writes. Whatever would make PEFT compute something else is refused."""

import json
import math
import re
from collections.abc import Callable, Mapping
from hashlib import sha256
from pathlib import Path
from reprlib import repr as brief
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from tritium import values
from tritium.batch.request import LoRAWeights
from tritium.errors import InputError
from tritium.models.loading.checkpoint import reading

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MOST_CONFIG_BYTES = 4 << 20
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_READ = {
    "peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "target_modules", "exclude_modules",
    "layers_to_transform", "bias", "init_lora_weights",
}  # fmt: skip
# Labels, settings of training, and settings of what another field or a tensor switches on. `fan_in_fan_out` tells how
# the model's weight is stored; the adapter's are the same either way.
_INERT = {
    "task_type", "base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode",
    "runtime_config", "lora_dropout", "fan_in_fan_out", "layers_pattern", "megatron_core", "qalora_group_size",
    "eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config", "ensure_weight_tying",
    "merge_weights",
}  # fmt: skip
# The others, such as PiSSA's, also change the model's own weights.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal", "nora"


class Pair(NamedTuple):
    """One module's two matrices."""

    module: str  # as PEFT names it
    down: str  # the tensors' names
    up: str
    rank: int
    inputs: int
    outputs: int
    scale: float


class AdapterFolder:
    def __init__(self, path: str, own_name: Callable[[str], str]) -> None:
        """It reads no weights yet. `pairs` go by the names that `own_name` gives."""
        with reading(path):
            self.folder = folder = Path(path).expanduser()
            if not folder.is_dir():
                raise InputError(f"there is no folder {path[:200]!r}")
            if not (folder / CONFIG).is_file():
                raise InputError(f"{path} has no {CONFIG}")
            if not (folder / WEIGHTS).is_file():
                raise InputError(f"{path} has no {WEIGHTS}; a pickle is not read, since it can run code")
        with reading(folder / WEIGHTS), safe_open(folder / WEIGHTS, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        with reading(folder / CONFIG):
            config = _read_config(folder / CONFIG)
            pairs = [_pair(config, module, names, shapes) for module, names in _by_module(shapes).items()]
        self.pairs = {own_name(f"{pair.module}.weight").removesuffix(".weight"): pair for pair in pairs}
        if not pairs or len(self.pairs) < len(pairs):
            raise InputError(f"{WEIGHTS} has {'a module under two names' if pairs else 'no tensors'}")

    def read(self, dtype: torch.dtype) -> LoRAWeights:
        """The digest is of the numbers that steps use, so equal adapters share their slots and pages."""
        weights, digest = dict[str, tuple[Tensor, Tensor]](), sha256()
        with reading(self.folder / WEIGHTS), safe_open(self.folder / WEIGHTS, "pt") as file:
            for name, pair in sorted(self.pairs.items()):
                down, up = file.get_tensor(pair.down), file.get_tensor(pair.up)
                for each in down, up:
                    if not each.is_floating_point() or each.element_size() < 2:
                        raise InputError(
                            f"{pair.module} has {each.dtype} weights; quantised adapters are not supported"
                        )
                if (down.shape, up.shape) != ((pair.rank, pair.inputs), (pair.outputs, pair.rank)):
                    raise InputError(f"{WEIGHTS} changed while it was read")
                # Copies, since the file may be mapped, and be written anew.
                weights[name] = down.to(dtype, copy=True), (up.float() * pair.scale).T.to(dtype).contiguous()
                digest.update(repr((name, pair.rank)).encode())
                for each in weights[name]:
                    if not each.isfinite().all():
                        raise InputError(f"the weights of {pair.module} are not finite in {dtype}")
                    digest.update(each.view(-1).view(torch.uint8).numpy().data)
        return LoRAWeights(digest.digest(), weights)


def _read_config(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MOST_CONFIG_BYTES:
        raise InputError(f"{CONFIG} is larger than the limit of {_MOST_CONFIG_BYTES >> 20} MiB")
    if not isinstance(config := json.loads(path.read_bytes()), dict):
        raise InputError(f"{CONFIG} must be a JSON object")
    if config.get("peft_type") != "LORA":
        raise InputError(f"peft_type={brief(config.get('peft_type'))} is not supported; only LORA is")
    refused = [name for name in sorted(config.keys() - _READ - _INERT) if config[name] not in (None, False, [], {})]
    refused += ["bias"] * (config.get("bias", "none") != "none")
    for name in refused:
        raise InputError(f"{name[:80]}={brief(config[name])} in {CONFIG} is not supported")
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise InputError(
            f"init_lora_weights={brief(start)} is not supported, since it may change the model's own weights; "
            "PEFT can save such an adapter as a plain one, with path_initial_model_for_weight_conversion"
        )
    return config


def _by_module(shapes: Mapping[str, list[int]]) -> dict[str, dict[str, str]]:
    modules: dict[str, dict[str, str]] = {}
    for name in sorted(shapes):
        if not (found := _TENSOR.fullmatch(name)) or len(shapes[name]) != 2:
            raise InputError(f"tensor {name[:200]} is not supported; only lora_A and lora_B of linear layers are")
        if modules.setdefault(found[1], {}).setdefault(found[2], name) != name:
            raise InputError(f"{WEIGHTS} has {found[1]} under two names")
    return modules


def _pair(config: dict[str, Any], module: str, names: dict[str, str], shapes: Mapping[str, list[int]]) -> Pair:
    for side in {"A", "B"} - names.keys():
        raise InputError(f"{module} has no lora_{side}")
    if not _is_targeted(config, module):
        raise InputError(f"{module} has tensors, but {CONFIG} does not target it")
    rank = values.integer(f"the rank of {module}", _setting(config, "rank_pattern", "r", module), 1)
    alpha = values.number(f"the alpha of {module}", _setting(config, "alpha_pattern", "lora_alpha", module), -1e9, 1e9)
    (rows, inputs), (outputs, columns) = shapes[names["A"]], shapes[names["B"]]
    if {rows, columns} != {rank}:
        raise InputError(f"{module} has tensors of rank {rows} and {columns}, but {CONFIG} gives it {rank}")
    scale = alpha / (math.sqrt(rank) if values.flag("use_rslora", config.get("use_rslora") or False) else rank)
    return Pair(module, names["A"], names["B"], rank, inputs, outputs, scale)


def _setting(config: dict[str, Any], patterns: str, default: str, module: str) -> Any:
    """The first pattern counts that matches the last words of the name. PEFT's rank and alpha are 8 unless given."""
    listed = (config.get(patterns) or {}).items()
    return next((value for key, value in listed if re.match(rf"(.*\.)?({key})$", module)), config.get(default, 8))


def _is_targeted(config: dict[str, Any], module: str) -> bool:
    def matches(given: Any) -> bool:
        if isinstance(given, str):
            return given == "all-linear" or bool(re.fullmatch(given, module))
        return any(f".{module}".endswith(f".{each}") for each in given)

    targets, layers = config.get("target_modules"), config.get("layers_to_transform")
    if not targets:  # PEFT would take a default for the model, and it never saves a config without them
        raise InputError("its adapter_config.json has no target_modules")
    if layers not in (None, []) and not isinstance(targets, str) and module not in targets:
        index = re.search(r"\.(\d+)\.", module)
        if not index or int(index[1]) not in (layers if isinstance(layers, list) else [layers]):
            return False
    return matches(targets) and not matches(config.get("exclude_modules") or ())
