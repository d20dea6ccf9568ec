"""Pools a prompt's hidden states into one embedding, as the checkpoint's sentence-transformers files say."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tritium.errors import InputError, unknown_name
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.linear import Linear

# The pooling modes, in the order in which their vectors are concatenated, and the flag for each in older files.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = {"Tanh": nn.Tanh, "Identity": nn.Identity, "ReLU": nn.ReLU, "GELU": nn.GELU, "Sigmoid": nn.Sigmoid}


class Dense(NamedTuple):
    """A sentence-transformers Dense module: a linear layer and an activation after pooling."""

    folder: str  # in the checkpoint
    inputs: int
    outputs: int
    bias: bool
    activation: str
    residual: bool = False


class PoolingConfig(NamedTuple):
    """How a model turns a prompt into an embedding. The default normalises the last token's hidden state."""

    modes: tuple[str, ...] = ("lasttoken",)
    stages: tuple[Dense | None, ...] = (None,)  # what follows pooling; None normalises to unit length
    declared: bool = False  # whether the checkpoint declares this pooling, and so is an embedding model
    max_tokens: int | None = None
    lower_case: bool = False
    prompt: str = ""  # goes before every text
    width: int | None = None  # embeddings are truncated to so many dimensions


def read_pooling(read: Callable[[str], Any]) -> PoolingConfig | None:
    """Return the pooling that a checkpoint's sentence-transformers files declare, or None if they declare none.

    `read` returns a JSON file of the checkpoint, or None if there is no such file.
    """
    modules = read("modules.json") or ()
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    folders = [module["path"] for module in modules]
    if set(kinds) <= {"Transformer", "LogitScore"}:  # the model's own head gives its result
        return None
    if kinds[:2] != ["Transformer", "Pooling"]:
        raise InputError(f"sentence-transformers modules must begin with Transformer and Pooling, got {kinds}")
    pooling_settings = read(f"{folders[1]}/config.json")
    if pooling_settings is None:
        raise InputError(f"modules.json names {folders[1]}, but there is no {folders[1]}/config.json")
    modes = _pooling_modes(pooling_settings)

    stages: list[Dense | None] = []
    for kind, folder in zip(kinds[2:], folders[2:], strict=True):
        if kind == "Dense":
            stages.append(_dense_stage(folder, read(f"{folder}/config.json")))
        elif kind == "Normalize":
            stages.append(None)
        elif kind != "Dropout":
            raise InputError(f"the sentence-transformers module {kind} is not supported")

    text_settings = read("sentence_bert_config.json") or {}
    model_settings = read("config_sentence_transformers.json") or {}
    prompts = model_settings.get("prompts") or {}
    prompt = prompts.get(model_settings.get("default_prompt_name"), "")
    if prompt and not pooling_settings.get("include_prompt", True):
        raise InputError("a default prompt that pooling leaves out (include_prompt) is not supported")
    max_tokens = text_settings.get("max_seq_length") or (read("tokenizer_config.json") or {}).get("model_max_length")
    return PoolingConfig(
        modes=modes,
        stages=tuple(stages),
        declared=True,
        max_tokens=int(max_tokens) if max_tokens else None,
        lower_case=bool(text_settings.get("do_lower_case")),
        prompt=prompt,
        width=model_settings.get("truncate_dim"),
    )


def _pooling_modes(settings: dict[str, Any]) -> tuple[str, ...]:
    """Return the modes of a Pooling module's config, which names them or has a flag for each."""
    flagged_modes = [mode for mode, flag in _MODES.items() if settings.get(f"pooling_mode_{flag}")]
    modes = settings.get("pooling_mode") or flagged_modes or ["mean"]
    if isinstance(modes, str):
        modes = [modes]
    for mode in modes:
        if mode not in _MODES:
            raise unknown_name("pooling mode", mode, _MODES)
    return tuple(modes)


def _dense_stage(folder: str, settings: dict[str, Any]) -> Dense:
    """Return the stage that a Dense module's config describes."""
    activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise unknown_name(f"activation of {folder}", activation, _ACTIVATIONS)
    if {settings.get("module_input_name"), settings.get("module_output_name")} - {None, "sentence_embedding"}:
        raise InputError(f"{folder} works on something other than the sentence's embedding")
    return Dense(
        folder=folder,
        inputs=settings["in_features"],
        outputs=settings["out_features"],
        bias=settings.get("bias", True),
        activation=activation,
        residual=settings.get("use_residual", False),
    )


def pool(modes: tuple[str, ...], hidden: Tensor, lengths: Tensor) -> Tensor:
    """Pool hidden [tokens, hidden], which holds prompts of these `lengths` one after another.

    The result is [prompts, len(modes) * hidden], in float32.
    """
    ends = lengths.cumsum(0)
    vectors = []

    def per_prompt(values: Tensor, reduction: str) -> Tensor:
        return torch.segment_reduce(values.float(), reduction, lengths=lengths, unsafe=True)

    for mode in modes:
        if mode == "cls":
            vectors.append(hidden[ends - lengths].float())
        elif mode == "lasttoken":
            vectors.append(hidden[ends - 1].float())
        elif mode == "weightedmean":  # a token's weight is its position, counted from 1
            starts = (ends - lengths).repeat_interleave(lengths, output_size=len(hidden))
            weights = (torch.arange(len(hidden), device=hidden.device) - starts + 1).float()[:, None]
            vectors.append(per_prompt(hidden * weights, "sum") / per_prompt(weights, "sum"))
        elif mode == "mean_sqrt_len_tokens":
            vectors.append(per_prompt(hidden, "sum") / lengths[:, None].sqrt())
        else:
            vectors.append(per_prompt(hidden, mode))
    return torch.cat(vectors, -1)


class Embedder(nn.Module):
    """Applies the Dense and Normalize stages that follow pooling."""

    def __init__(self, kernels: Kernels, config: PoolingConfig) -> None:
        super().__init__()
        self.stages = config.stages
        self.width = config.width
        self.dtype = kernels.dtype
        self.dense = nn.ModuleList(
            Linear(kernels, stage.inputs, stage.outputs, stage.bias) for stage in config.stages if stage
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return the embeddings [prompts, width] of pooled hidden states x [prompts, features]."""
        linears = iter(self.dense)
        for stage in self.stages:
            if stage is None:
                x = F.normalize(x.float())
                continue
            activation = _ACTIVATIONS[stage.activation]()
            out = activation(next(linears)(x.to(self.dtype)))
            x = out + x if stage.residual else out
        return x[:, : self.width]
