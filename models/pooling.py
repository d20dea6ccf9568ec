"""One vector for a prompt, made as the checkpoint's sentence-transformers files say."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tritium.errors import InputError, unknown_name
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.linear import Linear

# In the order that their vectors are joined, with the flag that older files have for each.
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
    folder: str
    inputs: int
    outputs: int
    bias: bool
    activation: str
    residual: bool = False


class PoolingConfig(NamedTuple):
    modes: tuple[str, ...] = ("lasttoken",)
    stages: tuple[Dense | None, ...] = (None,)  # what follows; None scales to unit length
    declared: bool = False  # by the checkpoint, which is then an embedder
    max_tokens: int | None = None
    lower_case: bool = False
    prompt: str = ""  # goes before every text
    width: int | None = None  # only so many of an embedding's values are kept


def read_pooling(read: Callable[[str], Any]) -> PoolingConfig | None:
    """`read` gives a JSON file of the checkpoint, or None if it has no such file."""
    modules = [(each["type"].rpartition(".")[2], each["path"]) for each in read("modules.json") or ()]
    kinds = [kind for kind, _ in modules]
    if set(kinds) <= {"Transformer", "LogitScore"}:  # the model's own head gives its result
        return None
    if kinds[:2] != ["Transformer", "Pooling"]:
        raise InputError(f"sentence-transformers modules must begin with Transformer and Pooling, got {kinds}")
    if (own := read(f"{modules[1][1]}/config.json")) is None:
        raise InputError(f"modules.json names {modules[1][1]}, but there is no {modules[1][1]}/config.json")
    modes = own.get("pooling_mode") or [mode for mode, flag in _MODES.items() if own.get(f"pooling_mode_{flag}")]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    for mode in set(modes) - _MODES.keys():
        raise unknown_name("pooling mode", mode, _MODES)
    stages: list[Dense | None] = []
    for kind, path in modules[2:]:
        if kind == "Dense":
            dense = read(f"{path}/config.json")
            if (activation := dense.get("activation_function", "Tanh").rpartition(".")[2]) not in _ACTIVATIONS:
                raise unknown_name(f"activation of {path}", activation, _ACTIVATIONS)
            if {dense.get("module_input_name"), dense.get("module_output_name")} - {None, "sentence_embedding"}:
                raise InputError(f"{path} works on something other than the sentence's embedding")
            sizes = dense["in_features"], dense["out_features"]
            stages.append(Dense(path, *sizes, dense.get("bias", True), activation, dense.get("use_residual", False)))
        elif kind == "Normalize":
            stages.append(None)
        elif kind != "Dropout":
            raise InputError(f"the sentence-transformers module {kind} is not supported")
    text, general = read("sentence_bert_config.json") or {}, read("config_sentence_transformers.json") or {}
    prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name"), "")
    if prompt and not own.get("include_prompt", True):
        raise InputError("a default prompt that pooling leaves out (include_prompt) is not supported")
    most = text.get("max_seq_length") or (read("tokenizer_config.json") or {}).get("model_max_length")
    lower_case, width = bool(text.get("do_lower_case")), general.get("truncate_dim")
    return PoolingConfig(tuple(modes), tuple(stages), True, int(most) if most else None, lower_case, prompt, width)


def pool(modes: tuple[str, ...], hidden: Tensor, lengths: Tensor) -> Tensor:
    """[runs, len(modes) * hidden] in float32, for consecutive runs of hidden [tokens, hidden] with these lengths."""
    ends, vectors = lengths.cumsum(0), []

    def reduced(values: Tensor, how: str) -> Tensor:
        return torch.segment_reduce(values.float(), how, lengths=lengths, unsafe=True)

    for mode in modes:
        if mode in ("cls", "lasttoken"):
            vectors.append(hidden[ends - lengths if mode == "cls" else ends - 1].float())
        elif mode == "weightedmean":
            starts = (ends - lengths).repeat_interleave(lengths, output_size=len(hidden))
            weights = (torch.arange(len(hidden), device=hidden.device) - starts + 1).float()[:, None]
            vectors.append(reduced(hidden * weights, "sum") / reduced(weights, "sum"))
        elif mode == "mean_sqrt_len_tokens":
            vectors.append(reduced(hidden, "sum") / lengths[:, None].sqrt())
        else:
            vectors.append(reduced(hidden, mode))
    return torch.cat(vectors, -1)


class Embedder(nn.Module):
    """From pooled hidden states to embeddings."""

    def __init__(self, kernels: Kernels, config: PoolingConfig) -> None:
        super().__init__()
        self.stages, self.width, self.dtype = config.stages, config.width, kernels.dtype
        self.dense = nn.ModuleList(Linear(kernels, *each[1:4]) for each in config.stages if each)

    def forward(self, x: Tensor) -> Tensor:
        products = iter(self.dense)
        for stage in self.stages:
            out = (
                _ACTIVATIONS[stage.activation]()(next(products)(x.to(self.dtype))) if stage else F.normalize(x.float())
            )
            x = out + x if stage and stage.residual else out
        return x[:, : self.width]
