"""EAGLE and EAGLE3 heads: small models that draft from the target's hidden states.

A head takes the target's *features* at a position and the token after it. It predicts the features at the next
position, and from those the token after next. For EAGLE the features are the final hidden states. For EAGLE3 they are a
projection of three layers' outputs.

A layer's *carry* is the pair (hidden states, residual) that it passes on. The *taps* are the target's layers whose
outputs EAGLE3 reads, which vLLM and SGLang call auxiliary hidden states.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tritium import values
from tritium.batch.tables import Step
from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.decoder import Decoder
from tritium.models.layers.attention.rope import Rotary
from tritium.models.layers.attention.standard import Attention, Cache
from tritium.models.layers.caches import Context
from tritium.models.layers.embedding import Embedding
from tritium.models.layers.linear import Linear
from tritium.models.layers.mlp import GatedMLP
from tritium.models.layers.norm import RMSNorm
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.files import reading
from tritium.models.loading.loader import checkpoint_tensors, kernels_for_scheme, load_tensors, pack_weights
from tritium.models.loading.random_weights import load_random
from tritium.models.loading.speculators import TAPS_FIELD, TYPE_FIELD
from tritium.models.loading.stored import Stored
from tritium.models.model import Carry
from tritium.models.setup import ModelSetup


class EagleLayer(nn.Module):
    """A Llama layer with other input norms: none in EAGLE's first layer, and one for each of EAGLE3's two inputs.

    With `norm_before_residual`, EAGLE3's residual starts from the normalised features.
    """

    def __init__(
        self,
        input_layernorm: RMSNorm | None,
        hidden_norm: RMSNorm | None,
        post_attention_layernorm: RMSNorm,
        attention: Attention,
        mlp: GatedMLP,
        norm_before_residual: bool = False,
    ) -> None:
        super().__init__()
        self.input_layernorm = input_layernorm
        self.hidden_norm = hidden_norm
        self.post_attention_layernorm = post_attention_layernorm
        self.self_attn = attention
        self.mlp = mlp
        self.norm_before_residual = norm_before_residual

    def forward(self, hidden: Tensor, residual: Tensor, context: Context, cache: Cache) -> Carry:
        """Return the next carry. EAGLE3's layer gets the embeddings as `hidden`, and the features as `residual`."""
        if self.input_layernorm and self.hidden_norm:
            features = self.hidden_norm(residual)
            hidden = torch.cat([self.input_layernorm(hidden), features], 1)
            if self.norm_before_residual:
                residual = features
        elif self.input_layernorm:
            hidden, residual = self.input_layernorm(hidden, residual)
        hidden = self.self_attn(hidden, context, cache)
        hidden, residual = self.post_attention_layernorm(hidden, residual)
        return self.mlp(hidden), residual


class Eagle(Decoder):
    """An EAGLE head, and the base class of the other heads. It reads its features from `step.inputs["features"]`.

    If its checkpoint lacks the embedding or the output layer, it borrows the target's.
    """

    renames: ClassVar[Mapping[str, str]] = {r"^midlayer\.": "layers.0."}
    ignores: tuple[str, ...] = (r"^norm\.",)
    target: Decoder
    stored_names: set[str]
    taps: tuple[int, ...] = ()  # the target's layers whose outputs it reads; without any, the final hidden states
    vocabulary: Tensor | None = None  # the token of each logit, if it has fewer tokens than the target

    def __init__(
        self, config: Any, kernels: Kernels, setup: ModelSetup, target: Decoder, stored_names: set[str]
    ) -> None:
        """`stored_names` are the checkpoint's tensors, which tell more of the head's parts than its config does."""
        # These bypass `Module.__setattr__`, so that the target's weights do not count as the head's.
        vars(self).update(target=target, stored_names=stored_names)
        super().__init__(config, kernels, setup)

    @classmethod
    def tensors(cls, checkpoint: Checkpoint, target: Decoder) -> dict[str, Stored]:
        """Return the checkpoint's tensors by the head's names for them. Raise if they are another kind of head's."""
        stored = {cls.own_name(tensor.name): tensor for tensor in _read_checkpoint(checkpoint)}
        is_eagle3 = "layers.0.hidden_norm.weight" in stored
        if is_eagle3 != (cls is Eagle3):
            raise InputError(f"it is not an {cls.__name__.upper()} head, which speculative_algorithm asks for")
        return stored

    def build(self, config: Any, kernels: Kernels) -> None:
        self.build_embedding(config, kernels)
        self.fc = Linear(kernels, 2 * config.hidden_size, config.hidden_size, "fc.bias" in self.stored_names)

    def build_embedding(self, config: Any, kernels: Kernels) -> None:
        """Build the head's embedding if the checkpoint has one, and otherwise use the target's."""
        if "embed_tokens.weight" in self.stored_names:
            self.embed_tokens = Embedding(kernels, config.vocab_size, config.hidden_size)
        else:
            self.borrow("embed_tokens", self.target.embed_tokens)

    def borrow(self, name: str, part: Any) -> None:
        """Use a part of the target under this name, without making it a submodule whose weights must be loaded."""
        self.check_hidden_size()
        vars(self)[name] = part

    def check_hidden_size(self) -> None:
        """Raise unless the head's hidden size equals the target's."""
        if self.hidden_size != self.target.hidden_size:
            raise InputError(f"its hidden_size is {self.hidden_size}, and the target's {self.target.hidden_size}")

    def make_layer(self, config: Any, kernels: Kernels, index: int) -> nn.Module:
        """Return a layer with the biases and norms that the checkpoint has."""

        def is_stored(name: str) -> bool:
            return f"layers.{index}.{name}" in self.stored_names

        def make_norm(width: int = config.hidden_size) -> RMSNorm:
            return RMSNorm(kernels, width, config.rms_norm_eps)

        rotary = Rotary()
        if "mrope_section" in config.rope_parameters:  # the axes of M-RoPE are laid out as the target's
            target_rotary = next(iter(self.target.axes), rotary)
            rotary = Rotary(partial=target_rotary.partial or _is_from_speculators(config), axes=target_rotary.axes)
        has_qkv_bias = is_stored("self_attn.q_proj.bias")
        attention = Attention(
            config,
            kernels,
            rotary=rotary,
            qk_norm=make_norm if is_stored("self_attn.q_norm.weight") else None,
            qkv_bias=has_qkv_bias,
            out_bias=is_stored("self_attn.o_proj.bias"),
            window=_layer_window(config, index),
        )

        has_two_inputs = bool(self.taps) and index == 0  # it attends over the embedding and the features, side by side
        if has_two_inputs:
            parts = dict(zip(attention.qkv_proj.parts, attention.qkv_proj.rows, strict=True))
            attention.qkv_proj = Linear(kernels, 2 * config.hidden_size, parts, has_qkv_bias)
        mlp = GatedMLP(kernels, config.hidden_size, config.intermediate_size, config.hidden_act)
        input_layernorm = make_norm() if index or has_two_inputs else None
        hidden_norm = make_norm() if has_two_inputs else None
        norm_before_residual = _is_set(config, "norm_before_residual")
        return EagleLayer(input_layernorm, hidden_norm, make_norm(), attention, mlp, norm_before_residual)

    def embed(self, step: Step) -> Carry:
        embedded = self.embed_tokens(step.input_ids, step.inputs["input_embeds"])
        hidden = self.fc(torch.cat([embedded, step.inputs["features"]], 1))
        return hidden, hidden  # the first layer has no input norm, so this is both its input and its residual

    def finish(self, carry: Carry) -> Tensor:
        return carry[0] + carry[1]

    def head(self, hidden: Tensor) -> Tensor:
        return self.target.head(hidden)

    @property
    def shares_head(self) -> bool:
        """Whether its logits come from the target's output layer."""
        return "draft_head" not in self._modules

    @property
    def feature_width(self) -> int:
        """The width of the features that it reads, and of those that `finish` returns."""
        return self.hidden_size

    def condense(self, carry: Carry, hidden: Tensor, tapped: list[Tensor]) -> Tensor:
        """Return the features, from the target's last carry, its final hidden states and the outputs of `taps`."""
        return hidden


class Eagle3(Eagle):
    """An EAGLE3 head: a layer over a projection of several target layers' outputs. Its vocabulary may be smaller.

    Its config may ask for a norm before the projection: of all tapped outputs together (`norm_before_fc`) or of each
    (`fc_norm`). With `norm_output`, the features that it predicts are those after its final norm.
    """

    renames: ClassVar[Mapping[str, str]] = {**Eagle.renames, r"^lm_head\.": "draft_head."}
    ignores: tuple[str, ...] = ("^(d2t|t2d)$",)

    def build(self, config: Any, kernels: Kernels) -> None:
        """Make the projection of the tapped layers, the final norm and the output layer."""
        if any(hasattr(layer, "residual_of") for layer in self.target.layers):
            raise InputError("EAGLE3 reads one residual stream, and the target has hyper-connections")
        self.taps = _tapped_layers(config, len(self.target.layers))
        if config.num_hidden_layers != 1 and not _is_from_speculators(config):
            raise InputError(f"an EAGLE3 head has one layer, and its config says {config.num_hidden_layers}")

        self.build_embedding(config, kernels)
        tapped_width = len(self.taps) * self.target.hidden_size
        self.fc = Linear(kernels, tapped_width, self.hidden_size, "fc.bias" in self.stored_names)
        self.input_norm = self.make_norm(config, kernels, tapped_width) if _is_set(config, "norm_before_fc") else None
        normed_taps = self.taps if _is_set(config, "fc_norm") else ()
        self.fc_norm = nn.ModuleList(self.make_norm(config, kernels, self.target.hidden_size) for _ in normed_taps)
        self.norm = self.make_norm(config, kernels, config.hidden_size)
        self.norms_output = _is_set(config, "norm_output")
        self.draft_vocab_size = getattr(config, "draft_vocab_size", None) or config.vocab_size
        if "draft_head.weight" in self.stored_names or self.draft_vocab_size != config.vocab_size:
            self.draft_head = Linear(kernels, config.hidden_size, self.draft_vocab_size)
        else:
            self.borrow("draft_head", self.target.head)

    def embed(self, step: Step) -> Carry:
        return self.embed_tokens(step.input_ids, step.inputs["input_embeds"]), step.inputs["features"]

    def finish(self, carry: Carry) -> Tensor:
        return self.norm(*carry)[0] if self.norms_output else carry[0] + carry[1]

    def head(self, hidden: Tensor) -> Tensor:
        return self.draft_head(hidden if self.norms_output else self.norm(hidden))

    def condense(self, carry: Carry, hidden: Tensor, tapped: list[Tensor]) -> Tensor:
        if self.fc_norm:
            tapped = [norm(output) for norm, output in zip(self.fc_norm, tapped, strict=True)]
        joined = torch.cat(tapped, 1)
        return self.fc(joined if self.input_norm is None else self.input_norm(joined))


def _is_from_speculators(config: Any) -> bool:
    return hasattr(config, TYPE_FIELD)


def _is_set(config: Any, name: str) -> bool:
    """Return one of a head's optional switches, which are off by default."""
    value = getattr(config, name, None)
    if value is not None and not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, got {value!r}")
    return bool(value)


def _layer_window(config: Any, index: int) -> int | None:
    """Return the sliding window of a head's layer. Only `speculators` trains heads by their `layer_types`."""
    layer_types = getattr(config, "layer_types", None) or []
    is_sliding = _is_from_speculators(config) and layer_types[index : index + 1] == ["sliding_attention"]
    return getattr(config, "sliding_window", None) if is_sliding else None


def _tapped_layers(config: Any, num_layers: int) -> tuple[int, ...]:
    """Return the indices of the target's layers whose outputs an EAGLE3 head reads, ascending."""
    eagle_config = getattr(config, "eagle_config", None) or {}
    indices = eagle_config.get(TAPS_FIELD) or [1, num_layers // 2 - 1, num_layers - 4]
    if not isinstance(indices, list):
        indices = [indices]
    taps = sorted(values.integer(TAPS_FIELD, index) for index in indices)
    if taps[0] < 0 or taps[-1] >= num_layers:
        raise InputError(f"it reads the outputs of layers {taps}, and the target has {num_layers} layers")
    return tuple(taps)


def load_head(
    family: type[Eagle],
    checkpoint: Checkpoint,
    config: Any,
    target: Decoder,
    kernels: Kernels,
    setup: ModelSetup,
    seed: int | None,
) -> Eagle:
    """Build a head for `target` and load it. With a `seed` the weights are random; on the meta device it has none."""
    if kernels.device.type == "meta":
        seed = 0
    stored = family.tensors(checkpoint, target) if seed is None else {}
    if _repeats_target_embedding(stored, target):
        del stored["embed_tokens.weight"]  # so the head borrows it

    scheme = checkpoint.scheme
    head_kernels = kernels_for_scheme(kernels, scheme, stored)
    head = family(config, head_kernels, setup._replace(task="embed"), target, set(stored))
    if family is Eagle:
        head.check_hidden_size()
    if isinstance(head, Eagle3) and (head.draft_vocab_size != config.vocab_size or "d2t" in stored):
        offsets = stored["d2t"].raw() if "d2t" in stored else None
        if seed is not None:
            offsets = torch.zeros(head.draft_vocab_size)
        head.vocabulary = _draft_vocabulary(offsets, head.draft_vocab_size, config.vocab_size).to(kernels.device)

    if seed is None:
        load_tensors(head, checkpoint, kernels, stored)
    else:
        load_random(head, scheme, kernels, seed, config.dtype)
    if scheme:
        head.count_weights(kernels)
    pack_weights(head)
    return head


def _repeats_target_embedding(stored: Mapping[str, Stored], target: Decoder) -> bool:
    """Return whether the checkpoint holds a copy of the target's embedding, as far as this rank's rows go."""
    embedding = stored.get("embed_tokens.weight")
    target_weight = target.embed_tokens.weight
    if not embedding or target_weight.is_meta:  # as it is on a middle stage of a pipeline
        return False
    target_rows = target.embed_tokens.rows
    if embedding.shape != (target_rows.whole, target_weight.shape[1]):
        return False
    shard = embedding.read((target_rows.stored,)).to(target_weight)
    return torch.equal(shard, target_weight[: len(shard)])


def _read_checkpoint(checkpoint: Checkpoint) -> list[Stored]:
    """Return a head's tensors, from safetensors or from the pickle in which EAGLE's authors publish theirs."""
    pickle_path = checkpoint.only_pickle()
    if not pickle_path:
        return checkpoint_tensors(checkpoint)
    with reading(pickle_path):
        tensors = torch.load(pickle_path, "cpu", weights_only=True)  # which runs no code
        return [Stored(name, tuple(tensor.shape), loaded=tensor) for name, tensor in tensors.items()]


def _draft_vocabulary(offsets: Tensor | None, draft_vocab_size: int, vocab_size: int) -> Tensor:
    """Return the target's id of each of the head's tokens. `offsets`, the tensor d2t, holds the differences."""
    if offsets is not None and offsets.shape == (draft_vocab_size,):
        ids = offsets.long() + torch.arange(draft_vocab_size)
        if ids.min() >= 0 and ids.max() < vocab_size and len(ids.unique()) == draft_vocab_size:
            return ids.int()
    raise InputError(f"its tensor d2t must map its {draft_vocab_size} tokens to as many of the target's {vocab_size}")
