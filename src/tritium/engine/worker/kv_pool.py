"""How many pages the KV pool gets."""

import os
from bisect import bisect_right

import torch

from tritium.batch.tables import Shape
from tritium.engine.config.layout import Layout
from tritium.engine.config.options import LEAST_STATES, Options
from tritium.engine.worker.layer_runner import EAGER
from tritium.engine.worker.readout import SLICE_LOGITS
from tritium.engine.worker.runner import Runner
from tritium.engine.worker.warm_up import WarmUp
from tritium.errors import InputError
from tritium.kernels.runtime.language import cdiv

_GIB = 1 << 30
_CPU_POOL_BYTES = 2 * _GIB
# For what no rehearsal shows: graph executables, kernels that load later, and the allocator's fragments.
_GPU_MARGIN_BYTES = _GIB
# For an encoder's activations, which grow with a picture's size; at most a tenth of the device.
_TOWER_BYTES = 4 * _GIB


def pool_pages(options: Options, runner: Runner) -> list[int]:
    """For each cache group. They get the same number, except that one with a window gets no more than it can use,
    and recurrent states by default no more than half the memory."""
    return runner.kernels.ranks.least(_own_pages(options, runner))


def _own_pages(options: Options, runner: Runner) -> list[int]:
    limits, weights = runner.limits, runner.models.weight_bytes
    if runner.kernels.device.type == "cuda":
        room, total = _gpu_room(runner)
        if runner.model.features:
            room -= (options.encoder_cache_size << 20) + min(_TOWER_BYTES, total // 10)
        default = room
    else:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // Layout.of(options).ranks_on_a_machine
        room, default = total - weights, min(_CPU_POOL_BYTES, total // 4)
    if options.mem_fraction_static:
        default = min(int(options.mem_fraction_static * total) - weights, room)

    # Room for every row at full length, and as much again for cached prefixes, is all that can be used well.
    steps = 2 * cdiv(limits.step_tokens, limits.page_size)
    useful = [
        2 * limits.rows * (cdiv(min(window or limits.max_len, limits.max_len), limits.page_size) + bool(window))
        + steps * bool(window)
        for window in limits.windows
    ]
    # An encoder's group holds at least its longest input.
    least = [0] * limits.own_groups + [cdiv(limits.source_len, limits.page_size)] * bool(limits.source_len)
    useful[limits.own_groups :] = [2 * limits.rows * pages for pages in least[limits.own_groups :]]

    def pool_bytes(pages: list[int]) -> int:
        return sum(count * size for count, size in zip(pages, runner.kv_cache.page_bytes, strict=True))

    asked = (options.max_total_tokens or 0) // limits.page_size
    left = room - pool_bytes([asked * (group not in limits.recurrent) for group in range(limits.groups)])
    for group in limits.recurrent:
        least[group] = useful[group] = _states(options, runner, min(default // 2, left), asked or limits.rows)

    if options.max_total_tokens:
        pages = [min(asked, most) if window else asked for most, window in zip(useful, limits.windows, strict=True)]
        pages = list(map(max, pages, least))
        if pool_bytes(pages) > room:
            raise InputError(
                f"max_total_tokens={options.max_total_tokens} needs {pool_bytes(pages) / _GIB:.1f} GiB, "
                f"but only {max(room, 0) / _GIB:.1f} GiB are left beside the weights"
            )
        return pages
    if default < pool_bytes([max(fewest, 1) for fewest in least]):
        raise InputError(
            f"no memory is left for the KV pool beside {weights / _GIB:.1f} GiB of weights; "
            "raise mem_fraction_static, or lower chunked_prefill_size or "
            + ("max_mamba_cache_size" if options.max_mamba_cache_size else "max_running_requests")
        )
    counts = range(1, 2**30 // limits.page_size + 1)

    def pages_at(count: int) -> list[int]:
        return [max(min(count, most), fewest) for most, fewest in zip(useful, least, strict=True)]

    return pages_at(bisect_right(counts, default, key=lambda count: pool_bytes(pages_at(count))))


def _states(options: Options, runner: Runner, memory: int, requests: int) -> int:
    """Two for each running request, and as many again for snapshots."""
    state_bytes = sum(runner.kv_cache.page_bytes[group] for group in runner.limits.recurrent)
    fitting = min(memory // max(state_bytes, 1), 4 * min(requests, runner.limits.rows) + LEAST_STATES)
    return options.max_mamba_cache_size or max(fitting, LEAST_STATES)


def _gpu_room(runner: Runner) -> tuple[int, int]:
    """The bytes that are free once the largest step, the graphs and a slice of logprobs have theirs; and all bytes."""
    limits, device = runner.limits, runner.kernels.device
    warm_up = WarmUp(runner, mode=EAGER)
    warm_up.reserve_workspaces()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(device)
    warm_up.dry_run(Shape(limits.step_tokens, limits.rows, uniform=False))
    torch.cuda.synchronize(device)
    step = torch.cuda.memory_reserved(device) - before
    torch.cuda.empty_cache()
    # Graphs have a pool of their own, no larger than a step, and each keeps its outputs.
    hidden = runner.model.hidden_size
    outputs = sum(shape.tokens * (hidden + shape.uniform * limits.vocab_size) for shape in runner.buckets.shapes())
    graphs = step + outputs * runner.kernels.dtype.itemsize if outputs else 0
    logprobs = 12 * max(SLICE_LOGITS, limits.rows * limits.vocab_size)
    free, total = torch.cuda.mem_get_info(device)
    return free - step - graphs - logprobs - _GPU_MARGIN_BYTES, total
