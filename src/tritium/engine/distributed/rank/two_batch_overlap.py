"""`enable_two_batch_overlap`: a step runs as two micro-batches, and each computes while the other communicates.

The first micro-batch always leads, so a request that is cut in two finds the keys of its earlier tokens.

The *carry* is the tuple of tensors that passes from layer to layer, such as the hidden states and the residual.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritium.batch.tables import Step
from tritium.kernels.distributed.interleaver import Interleaver
from tritium.models.model import Carry, LayerStack, RunLayer

# The second micro-batch begins at a multiple of this, as a step's buffers do, so kernels need no other variant.
_ALIGNMENT = 16
MIN_SPLIT_TOKENS = _ALIGNMENT + 1  # of a step that has two micro-batches


class TwoBatchOverlap:
    """A `LayerStack` that runs another on two micro-batches, in the steps that ask for it."""

    def __init__(self, stack: LayerStack, interleaver: Interleaver, per_request_inputs: Collection[str]) -> None:
        self.stack = stack
        self.interleaver = interleaver
        self.per_request_inputs = per_request_inputs  # the model's extra inputs that have no token axis

    def run_layers(self, step: Step, caches: Sequence[Any], run: RunLayer, carry: Carry | None, layers: range) -> Carry:
        """Run the layers on each micro-batch, and join the two carries."""
        if step.num_micro_batches == 1:
            return self.stack.run_layers(step, caches, run, carry, layers)

        def run_micro_batch(micro_batch: Step) -> Carry:
            tokens = slice(micro_batch.offset, micro_batch.offset + len(micro_batch.input_ids))
            carry_rows = None if carry is None else tuple(tensor[tokens] for tensor in carry)
            return self.stack.run_layers(micro_batch, caches, run, carry_rows, layers)

        first, second = split_step(step, self.per_request_inputs)
        carries = self.interleaver.run(partial(run_micro_batch, first), partial(run_micro_batch, second))
        return tuple(torch.cat(pair) for pair in zip(*carries, strict=True))

    def finish(self, carry: Carry) -> Tensor:
        """Return the final hidden states, of both micro-batches at once."""
        return self.stack.finish(carry)


def split_step(step: Step, per_request_inputs: Collection[str]) -> tuple[Step, Step]:
    """Return a step's two micro-batches. Every attention group cuts its own step by the same rule."""
    num_tokens = len(step.input_ids)
    cut = _first_size(num_tokens)
    first = slice_step(step, 0, cut, per_request_inputs)
    second = slice_step(step, cut, num_tokens, per_request_inputs)._replace(micro_batch=1)
    if step.group_tokens is not None:
        first = first._replace(group_tokens=tuple(_first_size(count) for count in step.group_tokens))
        second = second._replace(group_tokens=tuple(count - _first_size(count) for count in step.group_tokens))
    return first, second


def slice_step(step: Step, start: int, stop: int, per_request_inputs: Collection[str]) -> Step:
    """Return the step of tokens [start, stop) alone. Requests that have none of them become padding."""
    query_starts = step.query_starts.clamp(start, stop) - start
    num_later_tokens = (step.query_starts[1:] - stop).clamp(min=0)
    seq_lens = (step.seq_lens - num_later_tokens).where(query_starts.diff() > 0, 0)
    token_inputs = {name: values[start:stop] for name, values in step.inputs.items() if name not in per_request_inputs}
    return step._replace(
        input_ids=step.input_ids[start:stop],
        positions=step.positions[:, start:stop],
        slots=step.slots[:, start:stop],
        query_starts=query_starts,
        seq_lens=seq_lens,
        inputs=step.inputs | token_inputs,
        ahead=None if step.ahead is None else step.ahead[start:stop],
        offset=start,
    )


def _first_size(num_tokens: int) -> int:
    """Return the number of tokens in the first micro-batch: about half."""
    return max(num_tokens // (2 * _ALIGNMENT), 1) * _ALIGNMENT
