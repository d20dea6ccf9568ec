"""What a recurrent layer's kernels do for one decoded token, after a short context and after a long one."""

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
from tritium.perf.counters.steps import counter
from tritium.perf.results import Metric

# Two heads of Qwen3-Next, and one of Bamba.
LAYERS = {"delta_rule": Heads(2, 1, 128, 128, True), "mamba": Heads(1, 1, 128, 64, False)}
CONTEXTS, TAPS = (100, 10_000), 4


def decode_work(heads: Heads, context: int) -> dict[str, Counter[str]]:
    """By kernel, or for bytes by argument. `flops` are the elementwise ones that the interpreter carries out."""
    make, batch = Inputs(torch.device("cpu"), torch.float32, False), SampleBatch("decode", [1], [context], padding=0)
    work: dict[str, Counter[str]] = {name: Counter() for name in ("bytes", "flops", "launches", "programs")}
    arithmetic, calls = Arithmetic.binary_op, (
        (causal_convolution, convolution_sample(make, batch, TAPS, sum(heads.widths), not heads.delta)),
        (recurrence, recurrence_sample(make, batch, heads)),
    )  # fmt: skip

    def counted(builder: Any, left: Any, right: Any, function: Any) -> Any:
        result = arithmetic(builder, left, right, function)
        work["flops"][launch.name] += result.data.size * (result.data.dtype.kind == "f")
        return result

    for op, sample in calls:
        for launch in launches(Binding(op, op.implementations["triton"], TARGETS["sm_90"]), sample):
            with patch.object(Arithmetic, "binary_op", counted):
                traffic = interpret(launch)
            work["bytes"] += traffic.loaded + traffic.stored
            work["launches"][launch.name] += 1
            work["programs"][launch.name] += prod(launch.grid)
    return work


def recurrent_counters() -> Iterator[Metric]:
    for name, heads in LAYERS.items():
        for context in CONTEXTS:
            for unit, parts in decode_work(heads, context).items():
                yield counter(f"recurrent.{name}.decode_at_{context}.{unit}", unit, parts)
