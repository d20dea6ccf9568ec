"""Chooses the format of a deferred weight from the blocks that a checkpoint gives it.

A *format* is the way in which a weight lies in memory, and a *deferred* weight has none yet. A `Block` is a run of a
weight's rows.
"""

from collections.abc import Iterable

from torch import Tensor

from tritium.errors import InputError, located
from tritium.kernels.linear.quantised import Form, PackedMatrix
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.weights.blocks import Block
from tritium.models.weights.formats.base import WeightFormat
from tritium.models.weights.formats.mixed import Mixed
from tritium.models.weights.formats.quantised import Quantised
from tritium.models.weights.formats.unquantised import Unquantised
from tritium.models.weights.formats.w8a8 import W8A8
from tritium.models.weights.quantised_matrix import FP8Activations
from tritium.models.weights.shard import Shard
from tritium.models.weights.slots import parameter


def allocate_format(kernels: Kernels, shape: tuple[int, ...], block: Block | None) -> WeightFormat:
    """Return a weight of zeros in the format for blocks like this one. Each format that can be loaded has a case."""
    if block is None or isinstance(block.values, Tensor):
        return Unquantised(kernels, parameter(kernels, *shape).zero_())
    with located(block.name):
        weight = Quantised.allocate(kernels, shape, block.values)
    activations = block.values.activations
    if activations and block.values.input_order is None and _rounds_activations(kernels, weight.form, shape[-1]):
        return W8A8(kernels, weight.form, PackedMatrix(weight.codes, weight.scales, None), activations)
    return weight


def random_format(
    kernels: Kernels, shard: Shard, form: Form, tensors: PackedMatrix, activations: FP8Activations | None
) -> WeightFormat:
    """Return random quantised values in the format that a checkpoint's would get."""
    if activations and _rounds_activations(kernels, form, shard.columns.size):
        return W8A8.of_random(kernels, form, tensors, activations, shard)
    return Quantised(kernels, form, tensors)


def _rounds_activations(kernels: Kernels, form: Form, num_inputs: int) -> bool:
    """Return whether a weight that declares FP8 activations gets them."""
    return kernels.fp8_activations and W8A8.can_hold(form, num_inputs)


def load_experts(kernels: Kernels, shape: tuple[int, ...], blocks: Iterable[Block]) -> WeightFormat:
    """Return a format that holds the blocks of a layer's experts. They are written one by one, as they are read."""
    loaded: WeightFormat | None = None
    for block in blocks:
        if loaded is None:
            loaded = allocate_format(kernels, shape, block)
        if not loaded.holds(block):
            raise InputError(
                f"{block.name}: some experts of its layer are quantised in another form; if those are the shared ones, "
                "set disable_shared_experts_fusion"
            )
        loaded.write(block)
    return allocate_format(kernels, shape, None) if loaded is None else loaded


def load_dense(kernels: Kernels, shape: tuple[int, ...], blocks: Iterable[Block]) -> WeightFormat:
    """Return a format that holds the blocks of a dense weight, which come in the order of their rows."""
    num_outputs, num_inputs = shape
    runs = _runs_of_one_format(kernels, num_inputs, blocks)
    if not runs:  # this rank's share is all padding
        return allocate_format(kernels, shape, None)

    edges = [0, *(run[0].first_row for run in runs[1:]), num_outputs]
    parts = []
    for run, start, stop in zip(runs, edges, edges[1:], strict=False):
        part = allocate_format(kernels, (stop - start, num_inputs), run[0])
        for block in run:
            part.write(block._replace(first_row=block.first_row - start))
        parts.append(part)
    return parts[0] if len(parts) == 1 else Mixed(kernels, parts)


def _runs_of_one_format(kernels: Kernels, num_inputs: int, blocks: Iterable[Block]) -> list[list[Block]]:
    """Group consecutive blocks that one format can hold."""
    runs: list[list[Block]] = []
    run_format: WeightFormat | None = None  # without rows, since it only says which blocks it would hold
    for block in blocks:
        if run_format is None or not run_format.holds(block):
            run_format = allocate_format(kernels, (0, num_inputs), block)
            runs.append([])
        runs[-1].append(block)
    return runs
