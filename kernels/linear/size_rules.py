"""The sizes at which the kernels of gemv.py run on an H100 without a tuning table.

They are predicted to save a few microseconds whatever the size. A prediction may displace cuBLAS only by more than the
time model's error, which is a share of the time, and so only up to some size. A test holds these limits to that rule.
"""

from collections.abc import Iterable
from typing import NamedTuple

from tritium.kernels.linear.op import WeightSize
from tritium.kernels.runtime.language import next_power_of_2
from tritium.kernels.runtime.registry import Key
from tritium.kernels.runtime.target import Target


class Limit(NamedTuple):
    """A range of products that gain."""

    tokens: int  # rounded up to a power of two
    max_inputs: int
    max_megabytes: float  # of the weight, with its rows padded to a power of two as a program holds them
    min_inputs: int = 0


PLAIN = (
    Limit(tokens=1, max_inputs=8192, max_megabytes=9),
    Limit(tokens=1, min_inputs=1024, max_inputs=4096, max_megabytes=21),
    Limit(tokens=2, min_inputs=768, max_inputs=4096, max_megabytes=9),
    Limit(tokens=4, min_inputs=1024, max_inputs=2048, max_megabytes=9),
)
_NORMED_UP_TO_TWO_TOKENS = (
    Limit(tokens=1, max_inputs=5120, max_megabytes=34),
    Limit(tokens=1, min_inputs=1536, max_inputs=5120, max_megabytes=51),
    Limit(tokens=2, min_inputs=768, max_inputs=2048, max_megabytes=26),
)
NORMED = (*_NORMED_UP_TO_TWO_TOKENS, Limit(tokens=4, min_inputs=768, max_inputs=1024, max_megabytes=13))
# A gate, or a rotary embedding, is one more launch to save.
NORMED_AND_GATED = (*NORMED, Limit(tokens=1, min_inputs=1536, max_inputs=2048, max_megabytes=68))
QKV = (
    *_NORMED_UP_TO_TWO_TOKENS,
    Limit(tokens=1, min_inputs=1536, max_inputs=5120, max_megabytes=68),
    Limit(tokens=4, min_inputs=768, max_inputs=1024, max_megabytes=7),
)


def plain_gains(target: Target, key: Key) -> bool:
    """Return whether `rows` is the default for a key of `linear` or `gated_linear`."""
    return _is_within(PLAIN, target, key)


def normed_gains(target: Target, key: Key) -> bool:
    """Return whether `rows` is the default for a key of `normed_linear`."""
    return _is_within(NORMED_AND_GATED if key.family.endswith(" gated") else NORMED, target, key)


def qkv_gains(target: Target, key: Key) -> bool:
    """Return whether `rows` is the default for a key of `normed_qkv`."""
    return _is_within(QKV, target, key)


def _is_within(limits: Iterable[Limit], target: Target, key: Key) -> bool:
    if target.capability != 90:  # no other GPU has a time model
        return False
    size = WeightSize.of(key)
    padded = size._replace(inputs=next_power_of_2(size.inputs))
    for limit in limits:
        has_inputs = limit.min_inputs <= size.inputs <= limit.max_inputs
        if key.tokens == limit.tokens and has_inputs and padded.megabytes <= limit.max_megabytes:
            return True
    return False
