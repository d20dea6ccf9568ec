"""Decides how many pages the KV cache gets, from the options and the memory that is left."""

import os
from bisect import bisect_right
from typing import NamedTuple

import torch

from tritium.batch.tables import Shape
from tritium.engine.config.layout import Layout
from tritium.engine.config.options import MIN_STATES, Options
from tritium.engine.worker.layer_runner import EAGER
from tritium.engine.worker.readout import SLICE_LOGITS
from tritium.engine.worker.runner import Runner
from tritium.engine.worker.warm_up import WarmUp
from tritium.errors import InputError
from tritium.kernels.runtime.language import cdiv

_GIB = 1 << 30
_CPU_POOL_BYTES = 2 * _GIB
# For what no dry run shows: graph executables, kernels that load later, and the allocator's fragments.
_GPU_MARGIN_BYTES = _GIB
# For an encoder's activations, which grow with an image's size. It gets at most a tenth of the device.
_ENCODER_BYTES = 4 * _GIB
_LOGPROB_BYTES_PER_LOGIT = 12  # three float32 copies
_MAX_POOL_TOKENS = 2**30


class _Memory(NamedTuple):
    """The bytes that the KV cache can have."""

    available: int
    budget: int  # what it takes unless `max_total_tokens` says otherwise


class _Bounds(NamedTuple):
    """The least and the most pages that it makes sense to give one cache group."""

    min_pages: int
    max_pages: int

    def clamp(self, num_pages: int) -> int:
        return max(min(num_pages, self.max_pages), self.min_pages)


def pool_pages(options: Options, runner: Runner) -> list[int]:
    """Return the number of pages for each cache group, which all ranks agree on.

    The groups get the same number, except that one with a sliding window gets no more than it can use, and recurrent
    states by default no more than half the memory.
    """
    memory = _measure_memory(options, runner)
    bounds = _page_bounds(options, runner, memory)
    if options.max_total_tokens:
        num_pages = _requested_pages(options.max_total_tokens, runner, memory, bounds)
    else:
        num_pages = _pages_in_budget(options, runner, memory, bounds)
    return runner.kernels.ranks.least(num_pages)


def _measure_memory(options: Options, runner: Runner) -> _Memory:
    """Return what this rank has left of a GPU, or of its share of the host's memory."""
    weight_bytes = runner.models.weight_bytes
    if runner.kernels.device.type == "cuda":
        available, total = _gpu_memory(runner)
        if runner.model.features:
            available -= (options.encoder_cache_size << 20) + min(_ENCODER_BYTES, total // 10)
        budget = available
    else:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // Layout.of(options).ranks_on_a_machine
        available = total - weight_bytes
        budget = min(_CPU_POOL_BYTES, total // 4)
    if options.mem_fraction_static:
        budget = min(int(options.mem_fraction_static * total) - weight_bytes, available)
    return _Memory(available, budget)


def _gpu_memory(runner: Runner) -> tuple[int, int]:
    """Return the GPU's free bytes after reserving for the largest step, graphs and logprobs, and its total bytes."""
    limits = runner.limits
    device = runner.kernels.device
    warm_up = WarmUp(runner, mode=EAGER)
    warm_up.reserve_workspaces()

    torch.cuda.empty_cache()
    reserved_before = torch.cuda.memory_reserved(device)
    warm_up.dry_run(Shape(limits.step_tokens, limits.rows, uniform=False))
    torch.cuda.synchronize(device)
    step_bytes = torch.cuda.memory_reserved(device) - reserved_before
    torch.cuda.empty_cache()

    # Graphs have a pool of their own, no larger than a step, and each keeps its hidden states and any logits.
    graph_bytes = step_bytes if runner.buckets.shapes() else 0
    for shape in runner.buckets.shapes():
        width = runner.model.hidden_size + (limits.vocab_size if shape.uniform else 0)
        graph_bytes += shape.tokens * width * runner.kernels.dtype.itemsize
    logprob_bytes = _LOGPROB_BYTES_PER_LOGIT * max(SLICE_LOGITS, limits.rows * limits.vocab_size)

    free, total = torch.cuda.mem_get_info(device)
    return free - step_bytes - graph_bytes - logprob_bytes - _GPU_MARGIN_BYTES, total


def _page_bounds(options: Options, runner: Runner, memory: _Memory) -> list[_Bounds]:
    """Return each group's bounds. The upper one holds every row at full length, and as much again for prefixes."""
    limits = runner.limits
    bounds = []
    for group, window in enumerate(limits.windows):
        if group in limits.recurrent:
            num_states = _count_states(options, runner, memory)
            bounds.append(_Bounds(num_states, num_states))
        elif group >= limits.growing_groups:  # a cross-attention cache holds at least the encoder's longest output
            source_pages = cdiv(limits.source_len, limits.page_size)
            bounds.append(_Bounds(source_pages, 2 * limits.rows * source_pages))
        elif window:  # a window straddles one more page, and two steps' tokens are in flight
            row_pages = cdiv(min(window, limits.max_len), limits.page_size) + 1
            step_pages = cdiv(limits.step_tokens, limits.page_size)
            bounds.append(_Bounds(0, 2 * limits.rows * row_pages + 2 * step_pages))
        else:
            bounds.append(_Bounds(0, 2 * limits.rows * cdiv(limits.max_len, limits.page_size)))
    return bounds


def _count_states(options: Options, runner: Runner, memory: _Memory) -> int:
    """Return the pages of a recurrent group: two for each running request, and as many again for snapshots."""
    if options.max_mamba_cache_size:
        return options.max_mamba_cache_size
    limits = runner.limits
    page_bytes = runner.kv_cache.page_bytes
    state_bytes = sum(page_bytes[group] for group in limits.recurrent)

    requested_pages = (options.max_total_tokens or 0) // limits.page_size
    other_groups_bytes = requested_pages * (sum(page_bytes) - state_bytes)
    max_bytes = min(memory.budget // 2, memory.available - other_groups_bytes)
    max_requests = min(requested_pages or limits.rows, limits.rows)
    num_states = min(max_bytes // max(state_bytes, 1), 4 * max_requests + MIN_STATES)
    return max(num_states, MIN_STATES)


def _requested_pages(max_total_tokens: int, runner: Runner, memory: _Memory, bounds: list[_Bounds]) -> list[int]:
    """Return the pages that `max_total_tokens` asks for, or raise if they do not fit."""
    requested = max_total_tokens // runner.limits.page_size
    num_pages = [
        group_bounds.clamp(requested) if window else max(requested, group_bounds.min_pages)
        for group_bounds, window in zip(bounds, runner.limits.windows, strict=True)
    ]
    num_bytes = runner.kv_cache.num_bytes(num_pages)
    if num_bytes > memory.available:
        raise InputError(
            f"max_total_tokens={max_total_tokens} needs {num_bytes / _GIB:.1f} GiB, "
            f"but only {max(memory.available, 0) / _GIB:.1f} GiB are left beside the weights"
        )
    return num_pages


def _pages_in_budget(options: Options, runner: Runner, memory: _Memory, bounds: list[_Bounds]) -> list[int]:
    """Return the most pages that fit the budget, or raise if not even one for each group does."""

    def pages_at(count: int) -> list[int]:
        return [group_bounds.clamp(count) for group_bounds in bounds]

    def bytes_at(count: int) -> int:
        return runner.kv_cache.num_bytes(pages_at(count))

    if bytes_at(1) > memory.budget:
        other_option = "max_mamba_cache_size" if options.max_mamba_cache_size else "max_running_requests"
        raise InputError(
            f"no memory is left for the KV pool beside {runner.models.weight_bytes / _GIB:.1f} GiB of weights; "
            f"raise mem_fraction_static, or lower chunked_prefill_size or {other_option}"
        )
    counts = range(1, _MAX_POOL_TOKENS // runner.limits.page_size + 1)
    return pages_at(bisect_right(counts, memory.budget, key=bytes_at))
