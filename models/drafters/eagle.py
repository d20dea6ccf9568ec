"""EAGLE and EAGLE3 heads. From the target's hidden state at a position and the token after it, a head predicts the
next hidden state, and from that the token after next."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tritium import values
from tritium.batch.tables import Step
from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.decoder import Decoder
from tritium.models.layers.attention import Attention, Cache
from tritium.models.layers.caches import Context
from tritium.models.layers.embedding import Embedding
from tritium.models.layers.linear import Linear
from tritium.models.layers.mlp import GatedMLP
from tritium.models.layers.norm import RMSNorm
from tritium.models.layers.rope import Rotary
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.files import reading
from tritium.models.loading.loader import building, checkpoint_tensors, load_tensors, pack_weights
from tritium.models.loading.random_weights import load_random
from tritium.models.loading.stored import Stored
from tritium.models.model import Carry
from tritium.models.setup import Setup


class EagleLayer(nn.Module):
    def __init__(self, norms: list[RMSNorm | None], attention: Attention, mlp: GatedMLP) -> None:
        super().__init__()
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm = norms
        self.self_attn, self.mlp = attention, mlp

    def forward(self, hidden: Tensor, residual: Tensor, context: Context, cache: Cache) -> Carry:
        assert self.post_attention_layernorm
        if self.input_layernorm and self.hidden_norm:  # EAGLE3's carry is the embedding and the hidden state
            hidden = torch.cat([self.input_layernorm(hidden), self.hidden_norm(residual)], 1)
        elif self.input_layernorm:
            hidden, residual = self.input_layernorm(hidden, residual)
        hidden, residual = self.post_attention_layernorm(self.self_attn(hidden, context, cache), residual)
        return self.mlp(hidden), residual


class Eagle(Decoder):
    """A step's `features` are its hidden states. What a checkpoint lacks, the head borrows from the target."""

    renames: ClassVar[Mapping[str, str]] = {r"^midlayer\.": "layers.0."}
    ignores: tuple[str, ...] = (r"^norm\.",)
    target: Decoder
    stored: set[str]
    taps: tuple[int, ...] = ()  # the target's layers whose outputs it reads; without any, the final hidden states
    vocabulary: Tensor | None = None  # the token of each logit, if it has fewer than the target

    def __init__(self, config: Any, kernels: Kernels, setup: Setup, target: Decoder, stored: set[str]) -> None:
        """`stored` names the checkpoint's tensors, which say more of its parts than published configs do."""
        # Set before `Module.__init__`, so that the target's weights do not count as the head's.
        vars(self).update(target=target, stored=stored)
        super().__init__(config, kernels, setup)

    @classmethod
    def tensors(cls, checkpoint: Checkpoint, target: Decoder) -> dict[str, Stored]:
        """The head's, by its own names."""
        stored = {cls.own_name(each.name): each for each in _tensors(checkpoint)}
        if ("layers.0.hidden_norm.weight" in stored) != (cls is Eagle3):
            raise InputError(f"it is not an {cls.__name__.upper()} head, which speculative_algorithm asks for")
        return stored

    def build(self, config: Any, kernels: Kernels) -> None:
        self.build_embedding(config, kernels)
        self.fc = Linear(kernels, 2 * config.hidden_size, config.hidden_size, "fc.bias" in self.stored)

    def build_embedding(self, config: Any, kernels: Kernels) -> None:
        if "embed_tokens.weight" in self.stored:
            self.embed_tokens = Embedding(kernels, config.vocab_size, config.hidden_size)
        else:
            self.borrow("embed_tokens", self.target.embed_tokens)

    def borrow(self, name: str, part: Any) -> None:
        if self.hidden_size != self.target.hidden_size:
            raise InputError(f"its hidden_size is {self.hidden_size}, and the target's {self.target.hidden_size}")
        vars(self)[name] = part

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        def has(name: str) -> bool:
            return f"layers.{index}.{name}" in self.stored

        def norm(width: int = config.hidden_size) -> RMSNorm:
            return RMSNorm(kernels, width, config.rms_norm_eps)

        axes = next(iter(self.target.axes), Rotary()).axes if "mrope_section" in config.rope_parameters else ()
        biases = {"qkv_bias": has("self_attn.q_proj.bias"), "out_bias": has("self_attn.o_proj.bias")}
        qk_norm = norm if has("self_attn.q_norm.weight") else None
        attention = Attention(config, kernels, rotary=Rotary(axes=axes), qk_norm=qk_norm, **biases)  # type: ignore[arg-type]
        if self.taps:
            parts = dict(zip(attention.qkv_proj.parts, attention.qkv_proj.rows, strict=True))
            attention.qkv_proj = Linear(kernels, 2 * config.hidden_size, parts, biases["qkv_bias"])
        mlp = GatedMLP(kernels, config.hidden_size, config.intermediate_size, config.hidden_act)
        norms = [norm() if index or self.taps else None, norm() if self.taps else None, norm()]
        return EagleLayer(norms, attention, mlp)

    def embed(self, step: Step) -> Carry:
        embedded = self.embed_tokens(step.input_ids, step.inputs["input_embeds"])
        return (hidden := self.fc(torch.cat([embedded, step.inputs["features"]], 1))), hidden

    def finish(self, carry: Carry) -> Tensor:
        return carry[0] + carry[1]

    def head(self, hidden: Tensor) -> Tensor:
        return self.target.head(hidden)

    @property
    def shares_head(self) -> bool:
        return "draft_head" not in self._modules

    def condense(self, hidden: Tensor, tapped: list[Tensor]) -> Tensor:
        """From the target's final hidden states and the outputs of `taps`."""
        return hidden


class Eagle3(Eagle):
    renames: ClassVar[Mapping[str, str]] = {**Eagle.renames, r"^lm_head\.": "draft_head."}
    ignores: tuple[str, ...] = ("^(d2t|t2d)$",)

    def build(self, config: Any, kernels: Kernels) -> None:
        if any(hasattr(each, "residual_of") for each in self.target.layers):
            raise InputError("EAGLE3 reads one residual stream, and the target has hyper-connections")
        layers = len(self.target.layers)
        named = (getattr(config, "eagle_config", None) or {}).get("eagle_aux_hidden_state_layer_ids")
        named = named or [1, layers // 2 - 1, layers - 4]
        field = "eagle_aux_hidden_state_layer_ids"
        self.taps = tuple(sorted(values.integer(field, each) for each in (named if type(named) is list else [named])))
        if self.taps[0] < 0 or self.taps[-1] >= layers:
            raise InputError(f"it reads the outputs of layers {list(self.taps)}, and the target has {layers} layers")
        if config.num_hidden_layers != 1:
            raise InputError(f"an EAGLE3 head has one layer, and its config says {config.num_hidden_layers}")
        self.build_embedding(config, kernels)
        self.fc = Linear(kernels, len(self.taps) * self.target.hidden_size, self.hidden_size, "fc.bias" in self.stored)
        self.norm = RMSNorm(kernels, config.hidden_size, config.rms_norm_eps)
        self.width = getattr(config, "draft_vocab_size", None) or config.vocab_size
        if "draft_head.weight" in self.stored or self.width != config.vocab_size:
            self.draft_head = Linear(kernels, config.hidden_size, self.width)
        else:
            self.borrow("draft_head", self.target.head)

    def embed(self, step: Step) -> Carry:
        return self.embed_tokens(step.input_ids, step.inputs["input_embeds"]), step.inputs["features"]

    def head(self, hidden: Tensor) -> Tensor:
        return self.draft_head(self.norm(hidden))

    def condense(self, hidden: Tensor, tapped: list[Tensor]) -> Tensor:
        return self.fc(torch.cat(tapped, 1))


def load_head(
    family: type[Eagle], checkpoint: Checkpoint, config: Any, target: Decoder, kernels: Kernels, setup: Setup,
    seed: int | None,
) -> Eagle:  # fmt: skip
    """With a `seed`, the weights are random. On the meta device there are none."""
    is_hollow = kernels.device.type == "meta"
    seed = 0 if is_hollow else seed
    stored = family.tensors(checkpoint, target) if seed is None else {}
    own, theirs = stored.get("embed_tokens.weight"), target.embed_tokens.weight
    if own and own.shape == ((rows := target.embed_tokens.rows).whole, theirs.shape[1]):
        part = own.read((rows.stored,)).to(theirs)
        if torch.equal(part, theirs[: len(part)]):
            del stored["embed_tokens.weight"]
    with building(kernels, scheme := checkpoint.scheme, stored):
        head = family(config, kernels, setup._replace(task="embed"), target, set(stored))
    if family is Eagle and head.hidden_size != target.hidden_size:
        raise InputError(f"its hidden_size is {head.hidden_size}, and the target's {target.hidden_size}")
    if isinstance(head, Eagle3) and (head.width != config.vocab_size or "d2t" in stored):
        offsets = torch.zeros(head.width) if seed is not None else stored["d2t"].raw() if "d2t" in stored else None
        head.vocabulary = _vocabulary(offsets, head.width, config.vocab_size).to(kernels.device)
    if seed is None:
        load_tensors(head, checkpoint, kernels, stored)
    else:
        load_random(head, scheme, kernels, seed, config.dtype)
    if scheme:
        head.count_weights(kernels)
    pack_weights(head)
    return head


def _tensors(checkpoint: Checkpoint) -> list[Stored]:
    if path := checkpoint.only_pickle():  # as the method's authors publish theirs. `weights_only` runs no code
        with reading(path):
            tensors = torch.load(path, "cpu", weights_only=True)
            return [Stored(name, tuple(each.shape), loaded=each) for name, each in tensors.items()]
    return checkpoint_tensors(checkpoint)


def _vocabulary(offsets: Tensor | None, width: int, vocab_size: int) -> Tensor:
    """d2t holds what each of the head's tokens is short of the target's id."""
    if offsets is not None and offsets.shape == (width,):
        ids = offsets.long() + torch.arange(width)
        if ids.min() >= 0 and ids.max() < vocab_size and len(ids.unique()) == width:
            return ids.int()
    raise InputError(f"its tensor d2t must map its {width} tokens to as many of the target's {vocab_size}")
