"""Reads the folders that PEFT's `save_pretrained` writes for a LoRA adapter.

Each adapted weight has a pair of tensors, `lora_A` and `lora_B`. For routed experts there are two layouts:

- Where each expert is a module, as in transformers 4, each has its own pairs: `experts.3.up_proj.lora_A.weight`.
- transformers 5 stacks a layer's experts in the parameters `gate_up_proj` and `down_proj`. PEFT then writes one pair
  for all experts of a parameter, and names it only after the module: `experts.lora_A.weight`.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from einops import rearrange
from safetensors import safe_open
from torch import Tensor

from tritium.errors import InputError
from tritium.models.loading.files import reading
from tritium.models.lora.peft_config import CONFIG, AdapterConfig

WEIGHTS = "adapter_model.safetensors"
_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
# The parameters that transformers' stacked experts may have, in the order in which PEFT wraps them.
_EXPERT_PARAMETERS = ("gate_up_proj", "gate_up_proj_bias", "up_proj", "down_proj", "down_proj_bias")


class Pair(NamedTuple):
    """The two stored matrices that adapt one weight."""

    peft_name: str  # of the module, or of a stacked parameter
    down_tensor: str  # the name of lora_A, which is [rank, inputs], or [experts * rank, inputs]
    up_tensor: str  # the name of lora_B, which is [outputs, rank], or [outputs, rank * experts]
    rank: int
    inputs: int
    outputs: int
    scale: float
    num_stacked: int = 0  # the experts in a stacked pair; 0 for any other
    is_parameter: bool = False  # whether `target_parameters` selected the weight, and not `target_modules`


class Matrices(NamedTuple):
    """A pair's values: `x @ down.T @ up` is what the adapter adds. For experts, both have an expert axis in front."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [rank, outputs], with the scale multiplied in


class AdapterFolder:
    """An adapter on disk. Opening it checks the config against the tensors' names and shapes, and reads no weights."""

    def __init__(self, path: str, own_name: Callable[[str], str]) -> None:
        """`own_name` maps transformers' name for a tensor to the model's. The keys of `pairs` are such names."""
        self.folder = _checked_folder(path)
        with reading(self.folder / WEIGHTS), safe_open(self.folder / WEIGHTS, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        with reading(self.folder / CONFIG):
            config = AdapterConfig(self.folder / CONFIG)
            pairs = [_pair(config, module, names, shapes) for module, names in _names_by_module(shapes).items()]
        if not pairs:
            raise InputError(f"{WEIGHTS} has no tensors")

        self.pairs: dict[str, Pair] = {}
        for pair in pairs:
            name = own_name(f"{pair.peft_name}.weight").removesuffix(".weight")
            if name in self.pairs:
                raise InputError(f"{WEIGHTS} has a module under two names")
            self.pairs[name] = pair

    def read(self, dtype: torch.dtype) -> Iterator[tuple[str, Matrices]]:
        """Yield each of `pairs` by name, with its values in `dtype`."""
        with reading(self.folder / WEIGHTS), safe_open(self.folder / WEIGHTS, "pt") as file:
            for name, pair in self.pairs.items():
                lora_a = file.get_tensor(pair.down_tensor)
                lora_b = file.get_tensor(pair.up_tensor)
                yield name, _convert(pair, lora_a, lora_b, dtype)


def _checked_folder(path: str) -> Path:
    with reading(path):
        folder = Path(path).expanduser()
        if not folder.is_dir():
            raise InputError(f"there is no folder {path[:200]!r}")
        if not (folder / CONFIG).is_file():
            raise InputError(f"{path} has no {CONFIG}")
        if not (folder / WEIGHTS).is_file():
            raise InputError(f"{path} has no {WEIGHTS}; a pickle is not read, since it can run code")
    return folder


def _names_by_module(shapes: Mapping[str, list[int]]) -> dict[str, dict[str, str]]:
    """Return the names of each module's tensors, under the keys "A" and "B"."""
    modules: dict[str, dict[str, str]] = {}
    for name in sorted(shapes):
        match = _TENSOR_NAME.fullmatch(name)
        if match is None or len(shapes[name]) != 2:
            raise InputError(f"tensor {name[:200]} is not supported; only lora_A and lora_B of linear layers are")
        names_by_side = modules.setdefault(match["module"], {})
        if match["side"] in names_by_side:
            raise InputError(f"{WEIGHTS} has {match['module']} under two names")
        names_by_side[match["side"]] = name
    return modules


def _pair(config: AdapterConfig, module: str, names: Mapping[str, str], shapes: Mapping[str, list[int]]) -> Pair:
    """Describe a module's two tensors, after checking that they are what the config says."""
    for side in "AB":
        if side not in names:
            raise InputError(f"{module} has no lora_{side}")
    parameter = _targeted_parameter(config, module)
    if parameter is None and not config.targets_module(module):
        raise InputError(f"{module} has tensors, but {CONFIG} does not target it")

    targeted_name = parameter or module
    peft_name = targeted_name.removesuffix(".weight")
    is_stacked = parameter is not None and not parameter.endswith(".weight")
    rank = config.rank(targeted_name)
    down_rows, inputs = shapes[names["A"]]
    outputs, up_columns = shapes[names["B"]]
    num_matrices = max(down_rows // rank, 1) if is_stacked else 1
    if not down_rows == up_columns == num_matrices * rank:
        raise InputError(f"{peft_name} has tensors of rank {down_rows} and {up_columns}, but {CONFIG} gives it {rank}")
    return Pair(
        peft_name,
        names["A"],
        names["B"],
        rank,
        inputs,
        outputs,
        config.scale(targeted_name),
        num_stacked=num_matrices if is_stacked else 0,
        is_parameter=parameter is not None,
    )


def _targeted_parameter(config: AdapterConfig, module: str) -> str | None:
    """Return the parameter that a module's tensors adapt, if `target_parameters` selects one.

    PEFT wraps a module once for each targeted parameter. The last wrapper's tensors have the module's name, and each
    earlier wrapper's have one more `.base_layer`.
    """
    depth = 0
    while module.endswith(".base_layer"):
        module = module.removesuffix(".base_layer")
        depth += 1
    candidates = _EXPERT_PARAMETERS if module.endswith(".experts") else ("weight",)
    targeted = [f"{module}.{name}" for name in candidates if config.targets_parameter(f"{module}.{name}")]
    return targeted[-1 - depth] if depth < len(targeted) else None


def _convert(pair: Pair, lora_a: Tensor, lora_b: Tensor, dtype: torch.dtype) -> Matrices:
    """Check a pair's stored tensors, and return copies, since the file may be mapped and be overwritten later."""
    for tensor in (lora_a, lora_b):
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise InputError(f"{pair.peft_name} has {tensor.dtype} weights; quantised adapters are not supported")
    stored_rank = pair.rank * max(pair.num_stacked, 1)
    if lora_a.shape != (stored_rank, pair.inputs) or lora_b.shape != (pair.outputs, stored_rank):
        raise InputError(f"{WEIGHTS} changed while it was read")

    scaled_b = lora_b.float() * pair.scale
    if pair.num_stacked:
        down = rearrange(lora_a, "(experts rank) inputs -> experts rank inputs", rank=pair.rank)
        up = rearrange(scaled_b, "outputs (rank experts) -> experts rank outputs", rank=pair.rank)
    else:
        down = lora_a
        up = scaled_b.T
    matrices = Matrices(down.to(dtype, copy=True), up.to(dtype).contiguous())
    if not all(matrix.isfinite().all() for matrix in matrices):
        raise InputError(f"the weights of {pair.peft_name} are not finite in {dtype}")
    return matrices
