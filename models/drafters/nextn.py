"""A model's own multi-token-prediction head: one more of its layers, which drafts as an EAGLE head does.

It takes the normalised embedding of a token, then the target's final hidden state before that token. Its own output,
after its norm, stands in for that state at later levels of a draft. Of several stored heads, only the first runs.
"""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tritium.batch.tables import Step
from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.decoder import Decoder
from tritium.models.drafters.eagle import Eagle
from tritium.models.layers.linear import Linear
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.loader import checkpoint_tensors
from tritium.models.loading.matching import head_prefixes
from tritium.models.loading.stored import Stored
from tritium.models.model import Carry, Model

_MODEL_TYPES = "deepseek_v3", "deepseek_v32", "glm_moe_dsa", "qwen3_next", "qwen3_5", "qwen3_5_moe"


class NextN(Eagle):
    # For names within the head. DeepSeek and GLM store it as the layer after the last, and Qwen as `mtp`.
    renames: ClassVar[Mapping[str, str]] = {
        r"^shared_head\.norm\.": "norm.",
        r"^pre_fc_norm_embedding\.": "enorm.",
        r"^pre_fc_norm_hidden\.": "hnorm.",
        r"^fc\.": "eh_proj.",
        r"^(?=self_attn\.|mlp\.|\w+_layernorm\.)": "layers.0.",
    }
    ignores: tuple[str, ...] = (r"^shared_head\.head\.", r"^layers\.[1-9]")  # the first is a copy of lm_head

    @staticmethod
    def config_for(family: type[Model], config: Any) -> Any:
        """The target's, for one layer of its last kind, with experts if it has any and with an indexer of its own."""
        if family.model_type.removesuffix("_text") not in _MODEL_TYPES:
            raise InputError(
                f"NEXTN runs the prediction heads of {', '.join(_MODEL_TYPES)}, and this model is {config.model_type}"
            )
        config = copy.deepcopy(family.text_config(config))
        kinds = getattr(config, "layer_types", None) or ()
        changes = {
            "num_hidden_layers": 1, "first_k_dense_replace": 0, "mlp_only_layers": [], "decoder_sparse_step": 1,
            "layer_types": ["full_attention"] if "linear_attention" in kinds else kinds[-1:],
            "mlp_layer_types": ["sparse"], "indexer_types": ["full"],
        }  # fmt: skip
        for name, value in changes.items():
            if getattr(config, name, None) is not None:
                setattr(config, name, value)
        return config

    @staticmethod
    def prefix_in(checkpoint: Checkpoint, names: Iterable[str]) -> str:
        if not (prefixes := head_prefixes(name.removeprefix("model.") for name in names)):
            raise InputError(
                f"{checkpoint.name} has no prediction head for NEXTN: none of its tensors is named layers.N.eh_proj or "
                "mtp. transformers drops the head when it saves a model, so give the original checkpoint, or a folder "
                "with the head alone, as speculative_draft_model_path"
            )
        return prefixes[0]

    @classmethod
    def tensors(cls, checkpoint: Checkpoint, target: Decoder) -> dict[str, Stored]:
        stored = {each.name.removeprefix("model."): each for each in checkpoint_tensors(checkpoint)}
        prefix = cls.prefix_in(checkpoint, stored)
        own = {cls.own_name(n.removeprefix(prefix)): each for n, each in stored.items() if n.startswith(prefix)}
        return {target.own_name(name) if name.startswith("layers.") else name: each for name, each in own.items()}

    def build(self, config: Any, kernels: Kernels) -> None:
        self.build_embedding(config, kernels)
        self.enorm, self.hnorm, self.norm = (self.target.make_norm(config, kernels, self.hidden_size) for _ in range(3))
        self.eh_proj = Linear(kernels, 2 * self.hidden_size, self.hidden_size)

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        return self.target.make_layer(config, kernels, index)

    def embed(self, step: Step) -> Carry:
        embedded = self.embed_tokens(step.input_ids, step.inputs["input_embeds"])
        hidden = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(step.inputs["features"])], 1))
        return hidden, torch.zeros_like(hidden)

    def finish(self, carry: Carry) -> Tensor:
        return self.norm(*carry[:2])[0]
