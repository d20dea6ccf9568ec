"""Counters of distributed inference: the weights that the first rank holds, and what it sends in a step.

The real runner runs on the counting device, in a few fixed layouts.
"""

from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from tritium.batch.request import Plan
from tritium.batch.tables import Shape
from tritium.engine.config.options import Options
from tritium.engine.distributed.plans import idle_plan
from tritium.kernels.distributed.collectives import Group
from tritium.kernels.runtime.target import Target
from tritium.perf.bench.workloads import with_model
from tritium.perf.counters.device import CountingDevice, CountingStream
from tritium.perf.counters.metric import counter, plain_counter
from tritium.perf.model_spec import ModelSpec
from tritium.perf.results import Metric

# The tokens of the rank's attention group in each kind of step.
DECODE_TOKENS = 32
PREFILL_TOKENS = 2048

_DP_ATTENTION = {"model_path": "qwen3-30b-a3b", "tp_size": 8, "enable_dp_attention": True}
LAYOUTS: dict[str, dict[str, Any]] = {
    "llama_tp8": {"model_path": "llama-3.1-8b", "tp_size": 8},
    "llama_tp4_pp2": {"model_path": "llama-3.1-8b", "tp_size": 4, "pp_size": 2},
    "moe_tp8_dp8": _DP_ATTENTION | {"dp_size": 8},
    "moe_tp8_dp2_ep8": _DP_ATTENTION | {"dp_size": 2, "ep_size": 8},
}


def rank_counters(target: Target) -> Iterator[Metric]:
    """Yield `ranks.*`: the collectives, bytes sent and weight bytes of each of LAYOUTS."""
    device = CountingDevice()

    def send(tensors: list[Tensor], *_: int) -> SimpleNamespace:
        device.note_collective("send", tensors[0].nbytes)
        return SimpleNamespace(wait=lambda: None)

    for layout, options in LAYOUTS.items():
        pipeline = Group(0, options.get("pp_size", 1), SimpleNamespace(send=send))
        model_spec = ModelSpec(with_model(options | {"context_length": PREFILL_TOKENS}), target, pipeline)
        with device.installed():
            runner = model_spec.runner(CountingStream(device))
            for kind, plan in _plans(model_spec.options).items():
                with device.counting() as counts:
                    runner.finish(runner.launch(plan, []))
                yield counter(f"ranks.{layout}.{kind}.collectives", "collectives", counts["collectives"])
                yield counter(f"ranks.{layout}.{kind}.bytes_sent", "bytes", counts["bytes_sent"])
        if pipeline.size == 1:  # on the meta device, a stage cannot tell its own weights from the others'
            yield plain_counter(f"ranks.{layout}.weight_bytes", "bytes", runner.models.weight_bytes)


def _plans(options: Options) -> dict[str, Plan]:
    """Return a decode step and, where it can be counted, a step in which only this rank's group prefills."""
    decode_shape = Shape(DECODE_TOKENS, DECODE_TOKENS, uniform=True)
    plans = {"decode": replace(idle_plan(), size=decode_shape, is_eager=True, group_tokens=None)}
    if options.ep_size == 1:  # with expert parallelism, the exact exchange depends on the router's choices
        prefill_shape = Shape(PREFILL_TOKENS, 1, uniform=False)
        group_tokens = (PREFILL_TOKENS,) + (DECODE_TOKENS,) * (options.dp_size - 1)
        plans["prefill"] = replace(idle_plan(), size=prefill_shape, is_eager=True, group_tokens=group_tokens)
    return plans
