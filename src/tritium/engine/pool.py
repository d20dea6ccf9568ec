"""How many pages the KV pool gets."""

import os

import torch

from tritium.batch.tables import Shape
from tritium.compiler.buckets import Buckets
from tritium.engine.options import Options
from tritium.engine.readout import SLICE_LOGITS
from tritium.engine.runner import Runner
from tritium.errors import InputError
from tritium.kernels.language import cdiv

_GIB = 1 << 30
_CPU_POOL_BYTES = 2 * _GIB
# For what no rehearsal shows: graph executables, kernels that load later, and the allocator's fragments.
_GPU_MARGIN_BYTES = _GIB


def pool_pages(options: Options, runner: Runner, buckets: Buckets) -> int:
    limits, weights = runner.limits, runner.model.weight_bytes
    if runner.kernels.device.type == "cuda":
        room, total = _gpu_room(runner, buckets)
        default = room
    else:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        room, default = total - weights, min(_CPU_POOL_BYTES, total // 4)
    if options.mem_fraction_static:
        default = min(int(options.mem_fraction_static * total) - weights, room)

    if options.max_total_tokens:
        pages = options.max_total_tokens // limits.page_size
        if pages * runner.page_bytes > room:
            raise InputError(
                f"max_total_tokens={options.max_total_tokens} needs {pages * runner.page_bytes / _GIB:.1f} GiB, "
                f"but only {max(room, 0) / _GIB:.1f} GiB are left beside the weights"
            )
        return pages
    if default < runner.page_bytes:
        raise InputError(
            f"no memory is left for the KV pool beside {weights / _GIB:.1f} GiB of weights; "
            "raise mem_fraction_static, or lower chunked_prefill_size or max_running_requests"
        )
    # Room for every row at full length, and as much again for cached prefixes, is all that can be used well.
    useful = 2 * limits.rows * cdiv(limits.max_len, limits.page_size)
    return min(default // runner.page_bytes, useful, 2**30 // limits.page_size)


def _gpu_room(runner: Runner, buckets: Buckets) -> tuple[int, int]:
    """The bytes that are free once the largest step, the graphs and a slice of logprobs have theirs; and all bytes."""
    limits, device = runner.limits, runner.kernels.device
    runner.allocate(1)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(device)
    runner.rehearse(Shape(limits.step_tokens, limits.rows, uniform=False))
    torch.cuda.synchronize(device)
    step = torch.cuda.memory_reserved(device) - before
    torch.cuda.empty_cache()
    # Graphs have a pool of their own, no larger than a step, and each keeps its outputs.
    hidden = runner.model.embed_tokens.weight.shape[1]
    outputs = sum(shape.tokens * (hidden + shape.uniform * limits.vocab_size) for shape in buckets.shapes())
    graphs = step + outputs * runner.kernels.dtype.itemsize if outputs else 0
    logprobs = 12 * max(SLICE_LOGITS, limits.rows * limits.vocab_size)
    free, total = torch.cuda.mem_get_info(device)
    return free - step - graphs - logprobs - _GPU_MARGIN_BYTES, total
