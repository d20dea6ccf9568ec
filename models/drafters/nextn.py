"""A model's own multi-token prediction (MTP) head: one more of its layers, which drafts as an EAGLE head does.

Its input is the normalised embedding of a token, followed by the target's final hidden state before that token. At the
later levels of a draft, its own normalised output stands in for that state. Of several stored heads, the first runs.
DeepSeek V4's head differs, since that model has several residual streams.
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
from tritium.models.layers.hyper_connections import HyperHead, HyperLayer
from tritium.models.layers.linear import Linear
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.loader import checkpoint_tensors
from tritium.models.loading.matching import head_prefixes
from tritium.models.loading.stored import Stored
from tritium.models.model import Carry, Model


class NextN(Eagle):
    """The head that `speculative_algorithm="NEXTN"` runs. The target's own class builds its layer."""

    # For names within the head. DeepSeek and GLM store the head as the layer after the last, and Qwen as `mtp`.
    renames: ClassVar[Mapping[str, str]] = {
        r"^shared_head\.norm\.": "norm.",
        r"^pre_fc_norm_embedding\.": "enorm.",
        r"^pre_fc_norm_hidden\.": "hnorm.",
        r"^fc\.": "eh_proj.",
        r"^(?=self_attn\.|mlp\.|\w+_layernorm\.)": "layers.0.",
    }
    ignores: tuple[str, ...] = (
        r"^shared_head\.head\.",  # a copy of lm_head
        r"^layers\.[1-9]",  # further heads
    )

    @classmethod
    def config_for(cls, family: type[Model], config: Any) -> Any:
        """Return the head's config: the target's, with one layer."""
        config = copy.deepcopy(family.text_config(config))
        for name, value in cls.layer_settings(config).items():
            if getattr(config, name, None) is not None:
                setattr(config, name, value)
        return config

    @staticmethod
    def layer_settings(config: Any) -> dict[str, Any]:
        """Return the config's fields for one layer that has attention, any experts and any indexer."""
        layer_types = getattr(config, "layer_types", None) or ()
        return {
            "num_hidden_layers": 1,
            "first_k_dense_replace": 0,
            "mlp_only_layers": [],
            "decoder_sparse_step": 1,
            "layer_types": ["full_attention"] if "linear_attention" in layer_types else layer_types[-1:],
            "mlp_layer_types": ["sparse"],
            "indexer_types": ["full"],
        }

    @staticmethod
    def prefix_in(checkpoint: Checkpoint, names: Iterable[str]) -> str:
        """Return the prefix of the first head's tensors among a checkpoint's `names`. Raise if it has no head."""
        prefixes = head_prefixes(name.removeprefix("model.") for name in names)
        if not prefixes:
            raise InputError(
                f"{checkpoint.name} has no prediction head for NEXTN: none of its tensors is named layers.N.eh_proj or "
                "mtp. transformers drops the head when it saves a model, so give the original checkpoint, or a folder "
                "with the head alone, as speculative_draft_model_path"
            )
        return prefixes[0]

    @classmethod
    def tensors(cls, checkpoint: Checkpoint, target: Decoder) -> dict[str, Stored]:
        """Return the first head's tensors, by the head's names for them."""
        stored = {tensor.name.removeprefix("model."): tensor for tensor in checkpoint_tensors(checkpoint)}
        prefix = cls.prefix_in(checkpoint, stored)
        head_tensors = {}
        for stored_name, tensor in stored.items():
            if not stored_name.startswith(prefix):
                continue
            name = cls.own_name(stored_name.removeprefix(prefix))
            if name.startswith("layers."):  # the layer is of the target's kind, and has the target's names
                name = target.own_name(name)
            head_tensors[name] = tensor
        return head_tensors

    def build(self, config: Any, kernels: Kernels) -> None:
        self.build_embedding(config, kernels)
        self.enorm = self.target.make_norm(config, kernels, self.hidden_size)
        self.hnorm = self.target.make_norm(config, kernels, self.hidden_size)
        self.norm = self.target.make_norm(config, kernels, self.hidden_size)
        self.eh_proj = Linear(kernels, 2 * self.hidden_size, self.hidden_size)

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        return self.target.make_layer(config, kernels, index)

    def embed(self, step: Step) -> Carry:
        embedded = self.embed_tokens(step.input_ids, step.inputs["input_embeds"])
        hidden = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(step.inputs["features"])], 1))
        return hidden, torch.zeros_like(hidden)

    def finish(self, carry: Carry) -> Tensor:
        """Return the normalised hidden states, given the tuple of tensors (the carry) that the layer returned."""
        hidden, residual, *_ = carry  # a layer with an indexer also carries its selection of keys
        normalised, _ = self.norm(hidden, residual)
        return normalised


class HyperNextN(NextN):
    """DeepSeek V4's head. Its features are all residual streams before they are merged, [tokens, streams * hidden].

    Each stream is normalised and projected on its own, and the projected embedding is added to each. The layer has the
    sliding window alone, and a learned router. The head merges its streams only for the logits.
    """

    # The checkpoint stores the first head as `mtp.0`.
    renames: ClassVar[Mapping[str, str]] = {
        r"^0\.emb\.tok_emb\.": "embed_tokens.",
        r"^0\.hc_head_": "hc_head.",
        r"^0\.(?=([eh]_proj|[eh]?norm|head)\.)": "",
        r"^0\.": "layers.0.",
    }
    ignores: tuple[str, ...] = (
        r"^head\.",  # a copy of lm_head
        r"^[1-9]",  # further heads
    )

    @staticmethod
    def layer_settings(config: Any) -> dict[str, Any]:
        return {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}

    def build(self, config: Any, kernels: Kernels) -> None:
        self.num_streams = config.hc_mult
        self.build_embedding(config, kernels)
        self.enorm = self.target.make_norm(config, kernels, self.hidden_size)
        self.hnorm = self.target.make_norm(config, kernels, self.hidden_size)
        self.e_proj = Linear(kernels, self.hidden_size, self.hidden_size)
        self.h_proj = Linear(kernels, self.hidden_size, self.hidden_size)
        self.hc_head = HyperHead(config, kernels)
        self.norm = self.target.make_norm(config, kernels, self.hidden_size)

    @property
    def feature_width(self) -> int:
        return self.num_streams * self.hidden_size

    def condense(self, carry: Carry, hidden: Tensor, tapped: list[Tensor]) -> Tensor:
        return self.finish(carry)

    def embed(self, step: Step) -> Carry:
        embedded = self.embed_tokens(step.input_ids, step.inputs["input_embeds"])
        from_token = self.e_proj(self.enorm(embedded))
        stream_rows = step.inputs["features"].reshape(-1, self.hidden_size)
        from_streams = self.h_proj(self.hnorm(stream_rows)).unflatten(0, (-1, self.num_streams))
        return HyperLayer.carry_of(from_streams + from_token[:, None])

    def finish(self, carry: Carry) -> Tensor:
        """Return the streams after the layer, side by side."""
        return HyperLayer.residual_of(carry).flatten(1)

    def head(self, hidden: Tensor) -> Tensor:
        """Return the logits for features [count, streams * hidden]."""
        carry = HyperLayer.carry_of(hidden.unflatten(1, (self.num_streams, -1)))
        return self.target.head(self.norm(self.hc_head(carry)))


class NemotronNextN(NextN):
    """Nemotron 3's head, which has a layer of attention and then a layer of experts.

    The checkpoint keeps the head's projection and input norms in the first layer, and its final norm in the last.
    """

    renames: ClassVar[Mapping[str, str]] = {
        r"^layers\.0\.(?=([eh]norm|eh_proj)\.)": "",
        r"^layers\.\d+\.final_layernorm\.": "norm.",
    }
    ignores: tuple[str, ...] = ()

    @staticmethod
    def layer_settings(config: Any) -> dict[str, Any]:
        if not {"mamba", "linear_attention"}.isdisjoint(config.mtp_layers_block_type):
            raise InputError("a head with Mamba layers cannot draft: its state cannot take a rejected token back")
        return {"layers_block_type": config.mtp_layers_block_type}


_HEADS: dict[str, type[NextN]] = {
    "deepseek_v3": NextN,
    "deepseek_v32": NextN,
    "deepseek_v4": HyperNextN,
    "glm4_moe": NextN,
    "glm4_moe_lite": NextN,
    "glm_moe_dsa": NextN,
    "nemotron_h": NemotronNextN,
    "qwen3_next": NextN,
    "qwen3_5": NextN,
    "qwen3_5_moe": NextN,
}


def prediction_head_of(family: type[Model], config: Any) -> type[NextN]:
    """Return the class of a model's prediction head. Raise if its family has none."""
    head = _HEADS.get(family.model_type.removesuffix("_text"))
    if head is None:
        raise InputError(
            f"NEXTN runs the prediction heads of {', '.join(_HEADS)}, and this model is {config.model_type}"
        )
    return head
