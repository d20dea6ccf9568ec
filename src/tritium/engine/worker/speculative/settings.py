"""From the options to the sizes of drafts and the drafter's model. What cannot work is refused before weights load."""

from dataclasses import dataclass
from typing import Any

from tritium.batch.limits import DRAFTED_TOKENS, Draft, Limits
from tritium.engine.config.options import Options
from tritium.engine.worker.speculative.relaxed_acceptance import Thresholds
from tritium.errors import InputError, located
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.choice import Choice, choose_model
from tritium.models.decoder import Decoder
from tritium.models.drafters.eagle import Eagle, Eagle3, load_head
from tritium.models.drafters.nextn import NextN
from tritium.models.layers.caches import States
from tritium.models.layers.rope import switch_length
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.model import Model
from tritium.models.setup import Setup

_HEADS = {"EAGLE": Eagle, "EAGLE3": Eagle3, "NEXTN": NextN}
_DRAFTER = "speculative_draft_model_path"


@dataclass(frozen=True)
class Speculation:
    algorithm: str
    drafts: list[Draft]  # the sizes that a step may have; the largest is last
    thresholds: Thresholds | None  # if acceptance is lossy
    source: Choice | Checkpoint | None  # a whole model, or a head
    config: Any = None  # a head's

    @staticmethod
    def of(options: Options, target: Choice) -> "Speculation | None":
        if (algorithm := options.speculative_algorithm) is None:
            return None
        drafts = _drafts(options)
        thresholds = Thresholds(options.speculative_accept_threshold_single, options.speculative_accept_threshold_acc)
        return Speculation(algorithm, drafts, thresholds if min(thresholds) < 1 else None, *_source(options, target))

    @property
    def reads_hidden(self) -> bool:
        return self.algorithm in _HEADS

    def load(self, target: Model, kernels: Kernels, limits: Limits, seed: int | None) -> Model | None:
        """The drafter's model, if it has one. With a `seed`, its weights are random."""
        if self.source is None:
            return None
        with located("the prediction head" if self.algorithm == "NEXTN" else _DRAFTER):
            if isinstance(self.source, Checkpoint):
                assert isinstance(target, Decoder)
                # Past LongRoPE's switch, positions are that much higher.
                setup = Setup("embed", limits.max_len + target.switch_len, limits.step_tokens)
                return load_head(_HEADS[self.algorithm], self.source, self.config, target, kernels, setup, seed)
            model = self.source.build(kernels, limits, seed)
            if any(isinstance(group, States) for group in model.groups):
                raise InputError("a model with recurrent layers cannot draft: its state cannot take a wrong guess back")
            longest = self.source.family.longest(self.source.config)
            if longest < limits.max_len and not getattr(model, "tables", None):
                raise InputError(f"its positions end at {longest}; lower context_length from {limits.max_len} to that")
            for name in model.towers:  # it gets the target's features
                delattr(model, name)
            return model


def _drafts(options: Options) -> list[Draft]:
    is_ngram, k = options.speculative_algorithm == "NGRAM", options.speculative_eagle_topk
    steps, nodes = options.speculative_num_steps, options.speculative_num_draft_tokens
    if is_ngram and k > 1:
        raise InputError(f"NGRAM drafts chains, so speculative_eagle_topk must be 1, got {k}")
    if steps is None and k == 1 and (nodes or 0) > 33:
        raise InputError(f"speculative_num_draft_tokens must be at most 33 for a chain, got {nodes}")
    if steps is None:
        steps = 8 if is_ngram else 4
        steps = steps if nodes is None else nodes - 1 if k == 1 else min(nodes - 1, steps)

    def most(depth: int) -> int:
        return min(1 + k + (depth - 1) * k * k, DRAFTED_TOKENS)

    nodes = nodes or min(1 + steps * k, DRAFTED_TOKENS)
    if not steps < nodes <= most(steps):
        allowed = f"{steps + 1}" if k == 1 else f"from {steps + 1} to {most(steps)}"
        raise InputError(
            f"with speculative_num_steps={steps} and speculative_eagle_topk={k}, "
            f"speculative_num_draft_tokens must be {allowed}, got {nodes}"
        )
    depths = sorted({min(1 << power, steps) for power in range(6)})
    trees = [Draft(depth, min(1 + (nodes - 1) * depth // steps, most(depth)), k) for depth in depths if k > 1]
    return [Draft(depth, depth + 1, 1) for depth in depths] + trees


def _source(options: Options, target: Choice) -> tuple[Choice | Checkpoint | None, Any]:
    algorithm, path = options.speculative_algorithm, options.speculative_draft_model_path
    if algorithm != "NEXTN" and (algorithm == "NGRAM") == bool(path):
        raise InputError(f"speculative_algorithm={algorithm} {'takes no' if path else 'needs'} {_DRAFTER}")
    if algorithm == "NGRAM":
        return None, None
    config = NextN.config_for(target.family, target.config) if algorithm == "NEXTN" else None
    with located(_DRAFTER if path else None):
        checkpoint = Checkpoint(path, trust_remote_code=options.trust_remote_code) if path else target.checkpoint
        if algorithm == "NEXTN":
            if options.load_format != "dummy" and (names := checkpoint.tensor_names()) is not None:
                NextN.prefix_in(checkpoint, names)
            return checkpoint, config
        if algorithm in _HEADS:
            _check_vocabulary(target, (config := checkpoint.config(like="llama")).vocab_size, None)
            return checkpoint, config
        choice = choose_model(checkpoint)
        if choice.task != "generate" or choice.family.longest_source(choice.config):
            raise InputError(f"{choice.checkpoint.architecture} is not a decoder that generates text")
        text = choice.config.get_text_config()
        if switch_length(text) != switch_length(target.config.get_text_config()):
            raise InputError("the drafter and the target must both have LongRoPE with one threshold, or neither")
        _check_vocabulary(target, text.vocab_size, None if options.skip_tokenizer_init else checkpoint.tokenizer())
        return choice, None


def _check_vocabulary(target: Choice, size: int, tokenizer: Any) -> None:
    wanted = target.config.get_text_config().vocab_size
    other = target.checkpoint.tokenizer() if tokenizer is not None else None
    # The sizes of one family may pad their tables differently.
    is_padding = other is not None and size % 64 == wanted % 64 == 0 and abs(size - wanted) < wanted / 100
    if size != wanted and not is_padding:
        raise InputError(f"its vocabulary has {size} tokens, and the target's {wanted}")
    if other is None:
        return
    own, theirs = ({i: token for token, i in each.get_vocab().items()} for each in (tokenizer, other))
    if differing := [i for i in own.keys() & theirs.keys() if own[i] != theirs[i]]:
        first = min(differing)
        raise InputError(f"its vocabulary differs: token {first} is {own[first]!r}, and the target's {theirs[first]!r}")
