"""What the first rank of some layouts holds, and what it sends in a step: the real runner, on the counting device."""

from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from tritium.batch.tables import Shape
from tritium.engine.distributed.plans import idle_plan
from tritium.engine.worker.runner import Runner
from tritium.kernels.distributed.collectives import Group
from tritium.kernels.runtime.target import Target
from tritium.perf.bench.workloads import with_model
from tritium.perf.counters.device import CountingDevice, CountingStream
from tritium.perf.counters.steps import counter
from tritium.perf.model_spec import ModelSpec
from tritium.perf.results import Metric

DECODED, PREFILLED = 32, 2048  # the tokens of the rank's attention group
_GROUPS = {"model_path": "qwen3-30b-a3b", "tp_size": 8, "enable_dp_attention": True}
LAYOUTS: dict[str, dict[str, Any]] = {
    "llama_tp8": {"model_path": "llama-3.1-8b", "tp_size": 8},
    "llama_tp4_pp2": {"model_path": "llama-3.1-8b", "tp_size": 4, "pp_size": 2},
    "moe_tp8_dp8": _GROUPS | {"dp_size": 8},
    "moe_tp8_dp2_ep8": _GROUPS | {"dp_size": 2, "ep_size": 8},
}


def rank_counters(target: Target) -> Iterator[Metric]:
    device = CountingDevice()

    def send(tensors: list[Tensor], *_: int) -> Any:
        device.note_collective("send", tensors[0].nbytes)
        return SimpleNamespace(wait=lambda: None)

    for name, options in LAYOUTS.items():
        pipeline = Group(0, options.get("pp_size", 1), SimpleNamespace(send=send))
        model_spec = ModelSpec(with_model(options | {"context_length": PREFILLED}), target, pipeline)
        steps: dict[str, Any] = {"decode": (Shape(DECODED, DECODED, True), None)}
        if model_spec.options.ep_size == 1:  # the exact exchange depends on the router's choices
            counts = (PREFILLED, *[DECODED] * (model_spec.options.dp_size - 1))
            steps["prefill"] = Shape(PREFILLED, 1, False), counts
        with device.installed():
            runner = model_spec.runner(CountingStream(device))
            for kind, step in steps.items():
                with device.counting() as found:
                    _run(runner, *step)
                yield counter(f"ranks.{name}.{kind}.collectives", "collectives", found["collectives"])
                yield counter(f"ranks.{name}.{kind}.bytes_sent", "bytes", found["bytes_sent"])
        if pipeline.size == 1:  # on the meta device, a stage cannot tell its own weights from the others'
            yield Metric(f"ranks.{name}.weight_bytes", "bytes", "lower", [runner.models.weight_bytes], True)


def _run(runner: Runner, size: Shape, counts: tuple[int, ...] | None) -> None:
    runner.finish(runner.launch(replace(idle_plan(), size=size, is_eager=True, group_tokens=counts), []))
