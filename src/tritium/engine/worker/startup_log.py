"""The lines that a device logs while it starts."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence

import torch

from tritium.engine.worker.models import Models
from tritium.engine.worker.runner import Runner
from tritium.kernels.distributed.collectives import Ranks
from tritium.kernels.runtime.dispatch import Kernels
from tritium.logs import format_bytes
from tritium.models.choice import ModelChoice

_log = logging.getLogger("tritium")


class StartupLog:
    """Logs the phases of one rank's start. Each reports its memory, and only the first what all have in common."""

    def __init__(self, ranks: Ranks) -> None:
        self.is_first = ranks.world.rank == 0
        self.label = f"rank {ranks.world.rank}: " if ranks.world.size > 1 else ""
        self.phase_started_at = time.monotonic()

    def begin(self, activity: str) -> None:
        """Announce a phase that may take long."""
        self.phase_started_at = time.monotonic()
        self._log_once(activity)

    def begin_loading(self, choice: ModelChoice, kernels: Kernels, dtype_reason: str) -> None:
        """`dtype_reason` says why `auto` chose the dtype, and is empty if the user named it."""
        checkpoint = choice.checkpoint
        device = str(kernels.device)
        if kernels.device.type == "cuda":
            device += f" ({torch.cuda.get_device_name(kernels.device)})"
        facts = [
            f"{checkpoint.architecture} ({choice.origin})",
            f"task {choice.task}",
            f"device {device}",
            f"dtype {str(kernels.dtype).removeprefix('torch.')}" + (f" (auto: {dtype_reason})" if dtype_reason else ""),
        ]
        if checkpoint.scheme:
            facts.append(f"quantization {checkpoint.scheme}")
        self.begin(f"loading {checkpoint.name}: {', '.join(facts)}")

    def loaded(self, models: Models) -> None:
        _log.info("%sloaded %s of weights in %.1f s", self.label, format_bytes(models.weight_bytes), self._seconds)

    def allocated(self, runner: Runner, num_pages: Sequence[int]) -> None:
        """Log the size of the KV pool, and the limits as the model and that pool have settled them."""
        limits = runner.limits.within(num_pages)
        sizes = [
            f"{count:,} recurrent states" if group in limits.recurrent else f"{count * limits.page_size:,} tokens"
            for group, count in enumerate(num_pages)
        ]
        num_bytes = format_bytes(runner.kv_cache.num_bytes(num_pages))
        _log.info("%sKV pool: %s in %s", self.label, " + ".join(sizes) or "nothing", num_bytes)
        self._log_once(
            f"limits: context_length={limits.max_len}, max_running_requests={limits.rows}, "
            f"chunked_prefill_size={limits.chunk_size}, page_size={limits.page_size}"
        )

    def warmed_up(self, runner: Runner) -> None:
        """Log the graphs, the kernels that dispatch chose, and what is left of a GPU's memory."""
        if not _log.isEnabledFor(logging.INFO):
            return
        self._log_once(f"warmed up in {self._seconds:.1f} s")
        for implementation, op_names in _ops_by_implementation(runner.kernels).items():
            self._log_once(f"kernels: {implementation} for {', '.join(sorted(op_names))}")
        device = runner.kernels.device
        if device.type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            memory = f"{format_bytes(free)} free of {format_bytes(total)}"
            _log.info("%s%s has %d CUDA graphs, and %s", self.label, device, len(runner.graphs), memory)

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self.phase_started_at

    def _log_once(self, line: str) -> None:
        if self.is_first:
            _log.info("%s", line)


def _ops_by_implementation(kernels: Kernels) -> dict[str, set[str]]:
    """Group the bound ops by what the warm-up ran for them. An op that has not run yet stands under its default."""
    chosen = kernels.chosen()
    groups: dict[str, set[str]] = defaultdict(set)
    for binding in kernels.bound.values():
        takes_weights = any(implementation.pack for implementation in binding.op.implementations.values())
        if takes_weights and not binding.family and binding.op.name not in chosen:
            continue  # a weight has this binding only until it is packed or quantised
        groups[chosen.get(binding.op.name, binding.default.name)].add(binding.op.name)
    return dict(sorted(groups.items()))
