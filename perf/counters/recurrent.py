"""Counters of recurrent layers: the work for one decoded token, after a short context and after a long one."""

from collections import Counter
from collections.abc import Iterator
from math import prod
from typing import Any
from unittest.mock import patch

import torch

from tritium.kernels.recurrent.convolution import causal_convolution, convolution_sample
from tritium.kernels.recurrent.op import Heads, recurrence, recurrence_sample
from tritium.kernels.recurrent.states import SampleBatch
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.interpreter import interpret
from tritium.kernels.runtime.interpreter.arithmetic import Arithmetic
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import TARGETS
from tritium.perf.check.ops import launches
from tritium.perf.counters.metric import counter
from tritium.perf.results import Metric

# Two heads of Qwen3-Next, and one of Bamba.
LAYERS = {"delta_rule": Heads(2, 1, 128, 128, True), "mamba": Heads(1, 1, 128, 64, False)}
CONTEXTS = (100, 10_000)
TAPS = 4  # of the convolution


def recurrent_counters() -> Iterator[Metric]:
    """Yield `recurrent.*`: the decode work of each of LAYERS after each of CONTEXTS."""
    for layer, heads in LAYERS.items():
        for context_len in CONTEXTS:
            for unit, parts in decode_work(heads, context_len).items():
                yield counter(f"recurrent.{layer}.decode_at_{context_len}.{unit}", unit, parts)


def decode_work(heads: Heads, context_len: int) -> dict[str, Counter[str]]:
    """Return the bytes, FLOPs, launches and programs with which a layer decodes one token.

    Bytes are counted by argument and the others by kernel. The FLOPs are the interpreter's elementwise operations.
    """
    make = Inputs(torch.device("cpu"), torch.float32, full_size=False)
    batch = SampleBatch("decode", [1], [context_len], padding=0)
    calls = (
        (causal_convolution, convolution_sample(make, batch, TAPS, sum(heads.widths), not heads.delta)),
        (recurrence, recurrence_sample(make, batch, heads)),
    )
    work = {unit: Counter[str]() for unit in ("bytes", "flops", "launches", "programs")}
    binary_op = Arithmetic.binary_op

    def counted_binary_op(builder: Arithmetic, left: Any, right: Any, function: Any) -> Any:
        result = binary_op(builder, left, right, function)
        if result.data.dtype.kind == "f":
            work["flops"][launch.name] += result.data.size
        return result

    for op, sample in calls:
        binding = Binding(op, op.implementations["triton"], TARGETS["sm_90"])
        for launch in launches(binding, sample):
            with patch.object(Arithmetic, "binary_op", counted_binary_op):
                traffic = interpret(launch)
            work["bytes"] += traffic.loaded + traffic.stored
            work["launches"][launch.name] += 1
            work["programs"][launch.name] += prod(launch.grid)
    return work
