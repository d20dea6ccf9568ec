"""Native graphs for decode steps of every size, of which only a few are recorded.

Recording a graph takes as long as several steps, and a batch passes through every size as its requests end. But a
step that is one call into C++ is only a list of integers: addresses, widths, and multiples of the number of tokens. Two
recordings show which are which, and the graph of any smaller step follows by writing its number of tokens there. It
runs in the larger step's buffers, and computes no padding.

Whatever does not fit that pattern exactly, such as a step with a torch op, is recorded at every size.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from tritium.compiler.native_graphs import NativeGraph, SingleCall
from tritium.kernels.runtime.language import next_power_of_2

Record = Callable[..., NativeGraph[Any]]  # what `native_capturer` returns


class _Recorded(NamedTuple):
    """The recording of a step that is one call into C++."""

    num_tokens: int
    call: SingleCall


class _NoPattern(Exception):
    """Two recordings differ by more than their numbers of tokens."""


class ResizedGraphs:
    """Makes the graphs of one function at its different numbers of tokens."""

    def __init__(self, record: Record, has_own_kernels: Callable[[int], bool] = lambda num_tokens: False) -> None:
        """`has_own_kernels` tells the sizes that must be recorded, because other implementations run them."""
        self.has_own_kernels = has_own_kernels
        self.record = record
        self.recorded: list[_Recorded] = []

    def graph(self, num_tokens: int, function: Callable[[], Any]) -> "ResizedGraph":
        """Return the graph of `function`, which runs a step of this many tokens."""
        # Steps of similar sizes then get the same buffers, so that their recordings can be compared.
        headroom = Fraction(next_power_of_2(num_tokens), num_tokens)
        return ResizedGraph(self, num_tokens, self.record(function, headroom=headroom))

    def derive(self, num_tokens: int) -> SingleCall | None:
        """Return a step's call if it follows from the recordings of two larger steps."""
        if self.has_own_kernels(num_tokens):
            return None
        larger_steps = [recorded for recorded in self.recorded if recorded.num_tokens > num_tokens]
        larger_steps.sort(key=lambda recorded: recorded.num_tokens)
        for smaller, larger in pairwise(larger_steps):
            # With a common factor, a size that is rounded up to it would pass for the number of tokens.
            if math.gcd(smaller.num_tokens, larger.num_tokens) == 1:
                with suppress(_NoPattern):
                    return _resize(smaller, larger, num_tokens)
        return None


class ResizedGraph:
    """A graph that is derived at its first use if it can be, and otherwise recorded."""

    def __init__(self, family: ResizedGraphs, num_tokens: int, recording: NativeGraph[Any]) -> None:
        self.replay: Callable[[], Any] = partial(self._first_step, family, num_tokens, recording)

    def _first_step(self, family: ResizedGraphs, num_tokens: int, recording: NativeGraph[Any]) -> Any:
        if call := family.derive(num_tokens):
            self.replay = call.run
            return call.run()
        outputs = recording.replay()
        self.recording = recording  # it keeps the buffers alive
        self.replay = recording.replay
        if recording.single_call:
            family.recorded.append(_Recorded(num_tokens, recording.single_call))
        return outputs


def _resize(smaller: _Recorded, larger: _Recorded, num_tokens: int) -> SingleCall:
    """Return the call of a step with fewer tokens than both recordings."""
    if smaller.call.library is not larger.call.library or len(smaller.call.words) != len(larger.call.words):
        raise _NoPattern
    smaller_words = np.frombuffer(smaller.call.words, np.int64)
    words = np.frombuffer(larger.call.words, np.int64).copy()
    varies = words != smaller_words
    per_token, remainders = np.divmod(words[varies], larger.num_tokens)
    if remainders.any() or (per_token * smaller.num_tokens != smaller_words[varies]).any():
        raise _NoPattern
    words[varies] = per_token * num_tokens

    smaller_leaves, smaller_structure = tree_flatten(smaller.call.outputs)
    larger_leaves, structure = tree_flatten(larger.call.outputs)
    if structure != smaller_structure:
        raise _NoPattern
    step_difference = larger.num_tokens - smaller.num_tokens
    fewer_tokens = larger.num_tokens - num_tokens
    leaves = [
        _resize_output(smaller_leaf, larger_leaf, step_difference, fewer_tokens)
        for smaller_leaf, larger_leaf in zip(smaller_leaves, larger_leaves, strict=True)
    ]
    return larger.call._replace(words=words.tobytes(), outputs=tree_unflatten(leaves, structure))


def _resize_output(smaller: Any, larger: Any, step_difference: int, fewer_tokens: int) -> Any:
    """Return the part of the larger step's output that a step with `fewer_tokens` less fills.

    The two recorded steps differ by `step_difference` tokens.
    """
    if not isinstance(smaller, Tensor) or not isinstance(larger, Tensor):
        if smaller is not larger:
            raise _NoPattern
        return larger
    if (smaller.data_ptr(), smaller.dtype, smaller.stride()) != (larger.data_ptr(), larger.dtype, larger.stride()):
        raise _NoPattern
    shape = []
    for smaller_size, larger_size in zip(smaller.shape, larger.shape, strict=True):
        per_token, remainder = divmod(larger_size - smaller_size, step_difference)
        if remainder or per_token < 0 or per_token * fewer_tokens > larger_size:
            raise _NoPattern
        shape.append(larger_size - per_token * fewer_tokens)
    return larger.as_strided(shape, larger.stride())
