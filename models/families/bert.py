"""BERT, RoBERTa and XLM-RoBERTa, as embedders and classifiers: attention both ways, and a norm after each block."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tritium import InputError, register_model
from tritium.layers import (
    MLP,
    Attention,
    Cache,
    Context,
    Decoder,
    Embedding,
    Kernels,
    LayerNorm,
    Linear,
    PoolingConfig,
    Step,
    TokenInput,
)  # fmt: skip


class PostNormLayer(nn.Module):
    def __init__(self, config: Any, kernels: Kernels) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.self_attn = Attention(config, kernels, rotary=None, qkv_bias=True, out_bias=True, two_way=True)
        self.mlp = MLP(kernels, hidden, config.intermediate_size, config.hidden_act, bias=True)
        self.attn_norm, self.mlp_norm = (LayerNorm(kernels, hidden, config.layer_norm_eps) for _ in range(2))

    def forward(self, hidden: Tensor, context: Context, cache: Cache) -> tuple[Tensor]:
        hidden = self.attn_norm(self.self_attn(hidden, context, cache), hidden)[0]
        return (self.mlp_norm(self.mlp(hidden), hidden)[0],)


class Classifier(nn.Module):
    def __init__(self, config: Any, kernels: Kernels) -> None:
        super().__init__()
        self.dense = Linear(kernels, config.hidden_size, config.hidden_size, True)
        self.out_proj = Linear(kernels, config.hidden_size, config.num_labels, True)

    def forward(self, first: Tensor) -> Tensor:
        return self.out_proj(self.dense(first).tanh())


@register_model("BertModel")
class Bert(Decoder):
    model_type, tasks, two_way = "bert", ("embed", "classify"), True
    default_pooling = PoolingConfig(("cls",))
    renames = {
        r"^(bert|roberta)\.": "",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
        r"^embeddings\.word_embeddings": "embed_tokens",
        r"^embeddings\.LayerNorm": "norm",
        r"^embeddings\.": "",
        r"^encoder\.layer\.": "layers.",
        r"attention\.self\.([qkv])[a-z]+": r"self_attn.\1_proj",
        r"attention\.output\.dense": "self_attn.o_proj",
        r"attention\.output\.LayerNorm": "attn_norm",
        r"intermediate\.dense": "mlp.up_proj",
        r"output\.dense": "mlp.down_proj",
        r"output\.LayerNorm": "mlp_norm",
        r"^classifier\.(weight|bias)": r"score.out_proj.\1",
        r"^(classifier|pooler)\.": "score.",
    }
    ignores = (r"^(position|token_type)_ids$", r"^cls\.")

    def build(self, config: Any, kernels: Kernels) -> None:
        if config.is_decoder or getattr(config, "position_embedding_type", "absolute") != "absolute":
            raise InputError("BERT as a decoder, or with relative positions, is not supported")
        hidden = config.hidden_size
        self.embed_tokens = Embedding(kernels, config.vocab_size, hidden)
        self.position_embeddings = Embedding(kernels, config.max_position_embeddings, hidden)
        self.token_type_embeddings = Embedding(kernels, config.type_vocab_size, hidden)
        self.norm = LayerNorm(kernels, hidden, config.layer_norm_eps)
        self.inputs.append(TokenInput("token_type_ids", (), torch.int32, below=config.type_vocab_size))

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        return PostNormLayer(config, kernels)

    def make_classifier(self, config: Any, kernels: Kernels) -> nn.Module:
        return Classifier(config, kernels)

    def positions(self, step: Step) -> Tensor:
        return step.positions[0]

    def embed(self, step: Step) -> tuple[Tensor, ...]:
        words = self.embed_tokens(step.input_ids, step.inputs["input_embeds"])
        words = words + self.token_type_embeddings(step.inputs["token_type_ids"])
        return (self.norm(words, self.position_embeddings(self.positions(step)))[0],)

    def finish(self, carry: tuple[Tensor, ...]) -> Tensor:
        return carry[0]


@register_model("XLMRobertaModel", "RobertaModel")
class Roberta(Bert):
    """Positions begin after the padding token's id. That token has its id for a position, and is not counted."""

    model_type = "xlm-roberta"
    renames = {r"^(roberta\.)?pooler\.": "cls.", **Bert.renames}  # its classifier does not use the pooler

    @classmethod
    def longest(cls, config: Any) -> int:
        return config.max_position_embeddings - config.pad_token_id - 1

    def build(self, config: Any, kernels: Kernels) -> None:
        super().build(config, kernels)
        self.inputs.append(TokenInput("uncounted", (), torch.int32))

    def prepare(self, ids: np.ndarray) -> tuple[np.ndarray, dict[str, Tensor]]:
        if not (is_padding := ids == self.pad_token_id).any():
            return ids, {}
        uncounted = np.where(is_padding, np.arange(len(ids)) + 1, is_padding.cumsum())
        return ids, {"uncounted": torch.from_numpy(uncounted).int()}

    def positions(self, step: Step) -> Tensor:
        return step.positions[0] - step.inputs["uncounted"] + (self.pad_token_id + 1)
