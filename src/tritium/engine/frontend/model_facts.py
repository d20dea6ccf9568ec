"""What a frontend must know of a model that has been built, as plain values that can go to another process."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from tritium.engine.core.engine_core import EngineCore
from tritium.models.model import Model


class InputFacts(NamedTuple):
    """A tensor that a model takes besides token ids, such as `input_embeds`. See `TokenInput`."""

    shape: tuple[int, ...]  # of one token's value
    dtype: str  # torch's name for it, without "torch."
    below: int | None  # an integer value must be less than this


class ModelFacts(NamedTuple):
    """The sizes and limits that follow from a model's weights and its KV pool, and not from its config alone."""

    task: str
    vocab_size: int
    max_len: int
    hidden_size: int
    is_limited_by_pool: bool = False  # the KV pool, and not the context, decides `max_len`
    max_spans: int = 0  # the most runs of media tokens in a prompt, or 0 if the model does not count them
    pad_token_id: Any = None
    reads_token_ids: bool = False
    inputs: Mapping[str, InputFacts] = MappingProxyType({})
    # The values that one token gives, in each output that the model offers besides its logits.
    output_widths: Mapping[str, int] = MappingProxyType({})
    has_lora_slots: bool = False
    has_own_prepare: bool = False  # it overrides `Model.prepare`, which only the built model can then answer

    @staticmethod
    def of(core: EngineCore) -> "ModelFacts":
        """Return the facts about a core's model. Call it on the core's thread."""
        limits = core.scheduler.limits
        model = core.runner.model
        pool_lens = [allocator.num_pages * allocator.page_size for allocator in core.scheduler.growing]
        inputs = {}
        for declared in model.inputs:
            dtype_name = str(declared.dtype).removeprefix("torch.")
            inputs[declared.name] = InputFacts(tuple(declared.shape), dtype_name, declared.below)
        return ModelFacts(
            task=model.task,
            vocab_size=limits.vocab_size,
            max_len=limits.max_len,
            hidden_size=model.hidden_size,
            is_limited_by_pool=limits.max_len in pool_lens,
            max_spans=limits.spans,
            pad_token_id=model.pad_token_id,
            reads_token_ids=model.reads_token_ids,
            inputs=inputs,
            output_widths={name: buffer.shape[1:].numel() for name, buffer in model.outputs.items()},
            has_lora_slots=model.lora_slots is not None,
            has_own_prepare=type(model).prepare is not Model.prepare,
        )
