"""Turns the `speculative_*` options into the shapes of drafts and the draft model.

Whatever can be checked without weights is checked here, before they load.
"""

from dataclasses import dataclass
from typing import Any

from tritium.batch.limits import DRAFTED_TOKENS, DraftShape, Limits
from tritium.engine.config.options import Options
from tritium.engine.worker.speculative.relaxed_acceptance import Thresholds
from tritium.errors import InputError, located
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.choice import ModelChoice, choose_model
from tritium.models.decoder import Decoder
from tritium.models.drafters.eagle import Eagle, Eagle3, load_head
from tritium.models.drafters.nextn import NextN, prediction_head_of
from tritium.models.layers.attention.rope import switch_length
from tritium.models.layers.caches import States
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.model import Model
from tritium.models.setup import ModelSetup

_HEADS = {"EAGLE": Eagle, "EAGLE3": Eagle3, "NEXTN": NextN}
_PATH_OPTION = "speculative_draft_model_path"
_DEFAULT_NGRAM_DEPTH = 8
_DEFAULT_MODEL_DEPTH = 4
_MAX_DEPTH = 32


@dataclass(frozen=True)
class Speculation:
    """An engine's checked settings of speculative decoding."""

    algorithm: str
    drafts: list[DraftShape]  # the shapes from which each step chooses; the largest is last
    thresholds: Thresholds | None  # None if acceptance is exact
    source: ModelChoice | Checkpoint | None  # a standalone model, a head's checkpoint, or None for NGRAM
    head_config: Any = None

    @staticmethod
    def of(options: Options, target: ModelChoice) -> "Speculation | None":
        """Return the settings that the options ask for, or None if they do not ask for speculation."""
        algorithm = options.speculative_algorithm
        if algorithm is None:
            return None
        drafts = _draft_shapes(options)
        thresholds = Thresholds(options.speculative_accept_threshold_single, options.speculative_accept_threshold_acc)
        source, head_config = _open_draft_model(options, target)
        return Speculation(algorithm, drafts, thresholds if min(thresholds) < 1 else None, source, head_config)

    @property
    def reads_hidden(self) -> bool:
        """Whether the drafter is a head on the target's hidden states."""
        return self.algorithm in _HEADS

    def load(self, target: Model, kernels: Kernels, limits: Limits, seed: int | None) -> Model | None:
        """Build and load the draft model, if there is one. With a `seed`, its weights are random."""
        if self.source is None:
            return None
        with located("the prediction head" if self.algorithm == "NEXTN" else _PATH_OPTION):
            if not isinstance(self.source, Checkpoint):
                return _load_standalone(self.source, kernels, limits, seed)
            assert isinstance(target, Decoder)
            # Past LongRoPE's threshold, positions are higher by that much.
            setup = ModelSetup("embed", limits.max_len + target.switch_len, limits.step_tokens)
            family = _HEADS[self.algorithm]
            if family is NextN:
                family = prediction_head_of(type(target), self.head_config)
            return load_head(family, self.source, self.head_config, target, kernels, setup, seed)


def _load_standalone(choice: ModelChoice, kernels: Kernels, limits: Limits, seed: int | None) -> Model:
    """Build and load a whole model as the drafter, without its encoders."""
    model = choice.build(kernels, limits, seed)
    if any(isinstance(group, States) for group in model.groups):
        raise InputError("a model with recurrent layers cannot draft: its state cannot take a rejected token back")
    max_positions = choice.family.longest(choice.config)
    has_rotary_tables = getattr(model, "tables", None)  # those are made for the engine's context
    if max_positions < limits.max_len and not has_rotary_tables:
        raise InputError(f"its positions end at {max_positions}; lower context_length from {limits.max_len} to that")
    for name in model.towers:  # it gets the features of the target's encoders
        delattr(model, name)
    return model


def _draft_shapes(options: Options) -> list[DraftShape]:
    """Return chains, and trees if the options allow them, of 1, 2, 4, ... levels up to the largest shape."""
    largest = _largest_draft(options)
    depths = sorted({min(2**power, largest.depth) for power in range(_MAX_DEPTH.bit_length())})
    shapes = [DraftShape(depth, depth + 1, 1) for depth in depths]
    if largest.branches > 1:
        for depth in depths:
            proportional_nodes = 1 + (largest.nodes - 1) * depth // largest.depth
            num_nodes = min(proportional_nodes, _max_nodes(depth, largest.branches))
            shapes.append(DraftShape(depth, num_nodes, largest.branches))
    return shapes


def _largest_draft(options: Options) -> DraftShape:
    """Return the shape that the options describe, with defaults for what they leave out."""
    is_ngram = options.speculative_algorithm == "NGRAM"
    top_k = options.speculative_eagle_topk
    depth = options.speculative_num_steps
    num_nodes = options.speculative_num_draft_tokens
    if is_ngram and top_k > 1:
        raise InputError(f"NGRAM drafts chains, so speculative_eagle_topk must be 1, got {top_k}")

    if depth is None:
        depth = _DEFAULT_NGRAM_DEPTH if is_ngram else _DEFAULT_MODEL_DEPTH
        if num_nodes is not None:
            depth = num_nodes - 1 if top_k == 1 else min(num_nodes - 1, depth)
        if depth > _MAX_DEPTH:
            raise InputError(
                f"speculative_num_draft_tokens must be at most {_MAX_DEPTH + 1} for a chain, got {num_nodes}"
            )

    num_nodes = num_nodes or min(1 + depth * top_k, DRAFTED_TOKENS)
    max_nodes = _max_nodes(depth, top_k)
    if not depth < num_nodes <= max_nodes:
        allowed = f"{depth + 1}" if top_k == 1 else f"from {depth + 1} to {max_nodes}"
        raise InputError(
            f"with speculative_num_steps={depth} and speculative_eagle_topk={top_k}, "
            f"speculative_num_draft_tokens must be {allowed}, got {num_nodes}"
        )
    return DraftShape(depth, num_nodes, top_k)


def _max_nodes(depth: int, top_k: int) -> int:
    """Return the size of the largest tree: the root, its k children, and k children of k nodes at each later level."""
    return min(1 + top_k + (depth - 1) * top_k * top_k, DRAFTED_TOKENS)


def _open_draft_model(options: Options, target: ModelChoice) -> tuple[ModelChoice | Checkpoint | None, Any]:
    """Open the draft model's checkpoint and check it against the target. Return it, and its config if it is a head."""
    algorithm = options.speculative_algorithm
    path = options.speculative_draft_model_path
    if algorithm == "NGRAM":
        if path:
            raise InputError(f"speculative_algorithm={algorithm} takes no {_PATH_OPTION}")
        return None, None
    if algorithm == "NEXTN":
        return _open_nextn(options, target)
    if not path:
        raise InputError(f"speculative_algorithm={algorithm} needs {_PATH_OPTION}")

    with located(_PATH_OPTION):
        checkpoint = Checkpoint(path, trust_remote_code=options.trust_remote_code)
        if algorithm not in _HEADS:
            return _open_standalone(options, checkpoint, target), None
        config = checkpoint.config(like="llama")
        _check_vocabulary(target, config.vocab_size, tokenizer=None)
        return checkpoint, config


def _open_nextn(options: Options, target: ModelChoice) -> tuple[Checkpoint, Any]:
    """Return the checkpoint that holds the target's own prediction head, and the head's config."""
    config = prediction_head_of(target.family, target.config).config_for(target.family, target.config)
    path = options.speculative_draft_model_path
    with located(_PATH_OPTION if path else None):
        checkpoint = Checkpoint(path, trust_remote_code=options.trust_remote_code) if path else target.checkpoint
        tensor_names = None if options.load_format == "dummy" else checkpoint.tensor_names()
        if tensor_names is not None:
            NextN.prefix_in(checkpoint, tensor_names)  # raises if there is no head
    return checkpoint, config


def _open_standalone(options: Options, checkpoint: Checkpoint, target: ModelChoice) -> ModelChoice:
    """Return the model of a checkpoint, if it can draft for the target."""
    choice = choose_model(checkpoint)
    if choice.task != "generate" or choice.family.longest_source(choice.config):
        raise InputError(f"{choice.checkpoint.architecture} is not a decoder that generates text")
    text_config = choice.config.get_text_config()
    if switch_length(text_config) != switch_length(target.config.get_text_config()):
        raise InputError("the drafter and the target must both have LongRoPE with one threshold, or neither")
    tokenizer = None if options.skip_tokenizer_init else checkpoint.tokenizer()
    _check_vocabulary(target, text_config.vocab_size, tokenizer)
    return choice


def _check_vocabulary(target: ModelChoice, vocab_size: int, tokenizer: Any) -> None:
    """Raise unless a draft model's vocabulary is the target's. Without a `tokenizer`, only its size is compared."""
    target_size = target.config.get_text_config().vocab_size
    target_tokenizer = None if tokenizer is None else target.checkpoint.tokenizer()
    # The sizes of one family may pad their tables differently. That is allowed if the tokens can be compared.
    are_both_padded = vocab_size % 64 == 0 and target_size % 64 == 0
    differs_by_padding = are_both_padded and abs(vocab_size - target_size) < target_size / 100
    if vocab_size != target_size and not (differs_by_padding and target_tokenizer is not None):
        raise InputError(f"its vocabulary has {vocab_size} tokens, and the target's {target_size}")
    if target_tokenizer is None:
        return

    tokens = _tokens_by_id(tokenizer)
    target_tokens = _tokens_by_id(target_tokenizer)
    for token_id in sorted(tokens.keys() & target_tokens.keys()):
        token = tokens[token_id]
        target_token = target_tokens[token_id]
        if token != target_token:
            raise InputError(
                f"its vocabulary differs: token {token_id} is {token!r}, and the target's {target_token!r}"
            )


def _tokens_by_id(tokenizer: Any) -> dict[int, str]:
    return {token_id: token for token, token_id in tokenizer.get_vocab().items()}
