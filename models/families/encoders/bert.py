"""BERT, RoBERTa and XLM-RoBERTa, as embedding models and classifiers."""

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
)


class PostNormLayer(nn.Module):
    """A transformer layer with bidirectional attention, and a norm after each block's residual add."""

    def __init__(self, config: Any, kernels: Kernels) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.self_attn = Attention(config, kernels, rotary=None, qkv_bias=True, out_bias=True, two_way=True)
        self.mlp = MLP(kernels, hidden_size, config.intermediate_size, config.hidden_act, bias=True)
        self.attn_norm = LayerNorm(kernels, hidden_size, config.layer_norm_eps)
        self.mlp_norm = LayerNorm(kernels, hidden_size, config.layer_norm_eps)

    def forward(self, hidden: Tensor, context: Context, cache: Cache) -> tuple[Tensor]:
        """Return the next hidden states [tokens, hidden], as a tuple of one: there is no separate residual."""
        attended = self.self_attn(hidden, context, cache)
        hidden, _ = self.attn_norm(attended, hidden)
        hidden, _ = self.mlp_norm(self.mlp(hidden, context), hidden)
        return (hidden,)


class Classifier(nn.Module):
    """The classification head: a linear layer with tanh, then a projection to the labels."""

    def __init__(self, config: Any, kernels: Kernels) -> None:
        super().__init__()
        self.dense = Linear(kernels, config.hidden_size, config.hidden_size, bias=True)
        self.out_proj = Linear(kernels, config.hidden_size, config.num_labels, bias=True)

    def forward(self, pooled: Tensor) -> Tensor:
        """Return logits [requests, labels] for the first tokens' hidden states [requests, hidden]."""
        return self.out_proj(self.dense(pooled).tanh())


@register_model("BertModel")
class Bert(Decoder):
    """BERT: learned position and token-type embeddings, then post-norm layers."""

    model_type = "bert"
    tasks = ("embed", "classify")
    two_way = True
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
        """Build the three embedding tables and the norm of their sum."""
        if config.is_decoder or getattr(config, "position_embedding_type", "absolute") != "absolute":
            raise InputError("BERT as a decoder, or with relative positions, is not supported")
        hidden_size = config.hidden_size
        self.embed_tokens = Embedding(kernels, config.vocab_size, hidden_size)
        self.position_embeddings = Embedding(kernels, config.max_position_embeddings, hidden_size)
        self.token_type_embeddings = Embedding(kernels, config.type_vocab_size, hidden_size)
        self.norm = LayerNorm(kernels, hidden_size, config.layer_norm_eps)
        self.inputs.append(TokenInput("token_type_ids", (), torch.int32, below=config.type_vocab_size))

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Build a post-norm layer."""
        return PostNormLayer(config, kernels)

    def make_classifier(self, config: Any, kernels: Kernels) -> nn.Module:
        """Build the head for sequence classification."""
        return Classifier(config, kernels)

    def position_ids(self, step: Step) -> Tensor:
        """Return each token's row [tokens] in the table of position embeddings."""
        return step.positions[0]

    def embed(self, step: Step) -> tuple[Tensor, ...]:
        """Return the normalised sum of the word, token-type and position embeddings."""
        words = self.embed_tokens(step.input_ids, step.inputs["input_embeds"])
        token_types = self.token_type_embeddings(step.inputs["token_type_ids"])
        positions = self.position_embeddings(self.position_ids(step))
        hidden, _ = self.norm(words + token_types, positions)
        return (hidden,)

    def finish(self, carry: tuple[Tensor, ...]) -> Tensor:
        """Return the last layer's output, which is already normalised."""
        return carry[0]


@register_model("XLMRobertaModel", "RobertaModel")
class Roberta(Bert):
    """RoBERTa: BERT with position ids that start at `pad_token_id + 1`.

    A padding token inside a prompt gets the position id `pad_token_id`, and the tokens after it do not count it.
    """

    model_type = "xlm-roberta"
    # RoBERTa's classifier does not use the pooler, so the pooler gets a name that `ignores` matches.
    renames = {r"^(roberta\.)?pooler\.": "cls.", **Bert.renames}

    @classmethod
    def longest(cls, config: Any) -> int:
        """Return the most tokens that the table of position embeddings has room for."""
        return config.max_position_embeddings - config.pad_token_id - 1

    def build(self, config: Any, kernels: Kernels) -> None:
        """Also declare the input `uncounted`: how much padding tokens lower each token's position."""
        super().build(config, kernels)
        self.inputs.append(TokenInput("uncounted", (), torch.int32))

    @classmethod
    def prepare_unbuilt(cls, ids: np.ndarray, task: str, pad_token_id: Any) -> tuple[np.ndarray, dict[str, Tensor]]:
        """Return the prompt unchanged, and its `uncounted` input if it contains padding tokens."""
        is_padding = ids == pad_token_id
        if not is_padding.any():
            return ids, {}
        tokens_so_far = np.arange(len(ids)) + 1
        padding_so_far = is_padding.cumsum()
        uncounted = np.where(is_padding, tokens_so_far, padding_so_far)
        return ids, {"uncounted": torch.from_numpy(uncounted).int()}

    def position_ids(self, step: Step) -> Tensor:
        """Return each token's row [tokens] in the table of position embeddings."""
        first_position = self.pad_token_id + 1
        return step.positions[0] - step.inputs["uncounted"] + first_position
