"""Process groups and their collectives, which are torch ops so that compiled layers and graphs can hold them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tritium.kernels.distributed.interleaver import Interleaver
from tritium.kernels.distributed.symmetric_memory import SymmetricAllReduce

NAMESPACE = "tritium_ranks"
# An op takes only tensors and numbers, so it gets its group as a handle into this table.
groups: "WeakValueDictionary[int, Group]" = WeakValueDictionary()
_handles = count()


class Group:
    """A process group. All its ranks must call the same collectives in the same order.

    In a group of one rank, every collective returns its argument.
    """

    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        backend: Any = None,
        before_wait: Callable[[], None] | None = None,
        deterministic: bool = False,
    ) -> None:
        """`backend` is gloo's or NCCL's process group. Without one, the group takes only meta tensors.

        `before_wait` is called between starting a collective and waiting for it.

        The order in which a backend adds the ranks' terms follows the size of the tensor, and so the batch. A
        `deterministic` group has the backend only move the terms, and adds them itself in the order of the ranks.
        """
        self.rank = rank
        self.size = size
        self.backend = backend
        self.before_wait = before_wait
        self.deterministic = deterministic
        self.symmetric: SymmetricAllReduce | None = None  # takes the small all-reduces from the backend
        self.handle = next(_handles)
        groups[self.handle] = self

    @property
    def is_last(self) -> bool:
        return self.rank == self.size - 1

    def all_reduce(self, x: Tensor) -> Tensor:
        """Replace x with its sum over the ranks, and return it."""
        if self.size == 1:
            return x
        if self.deterministic and x.is_floating_point():
            return x.copy_(self.sum_terms(self.all_gather(x)))
        _ops.all_reduce(x, self.handle)
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """Replace x with the first rank's, and return it."""
        if self.size > 1:
            _ops.broadcast(x, self.handle)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Return every rank's x [rows, ...], one after another: [ranks * rows, ...]."""
        return _ops.all_gather(x, self.size, self.handle) if self.size > 1 else x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Return this rank's rows [rows, ...] of the sum of x [ranks * rows, ...] over the ranks."""
        if self.size == 1:
            return x
        if self.deterministic:
            return self.sum_terms(self.all_to_all(x))
        return _ops.reduce_scatter(x, self.size, self.handle)

    def all_to_all(self, x: Tensor, send_counts: Sequence[int] = (), receive_counts: Sequence[int] = ()) -> Tensor:
        """Send each rank its rows of x, and return the rows that arrive, in the order of their ranks.

        The counts give the number of rows for each rank. Without them, every rank sends and receives as many.
        """
        if self.size == 1:
            return x
        return _ops.all_to_all(x, list(send_counts), list(receive_counts), self.handle)

    def sum_terms(self, terms: Tensor) -> Tensor:
        """Return the sum [rows, ...] of terms [ranks * rows, ...], which has each rank's rows one after another."""
        by_rank = terms.view(self.size, terms.shape[0] // self.size, *terms.shape[1:])
        return sum_in_order(by_rank) if self.deterministic else by_rank.sum(0)


def sum_in_order(terms: Tensor) -> Tensor:
    """Add terms [count, ...] from first to last, in at least float32. The order of `Tensor.sum` follows the shape."""
    total = terms[0].to(torch.promote_types(terms.dtype, torch.float32))
    for term in terms[1:]:
        total = total + term
    return total.to(terms.dtype)


@dataclass(frozen=True)
class Ranks:
    """The process groups of one rank, and how the layers are split among them."""

    # The ranks that run the same requests. They split the attention heads and the vocabulary.
    attention: Group = field(default_factory=Group)
    # All attention groups of a pipeline stage (the tensor-parallel group). They split the MLPs and the experts.
    stage: Group = field(default_factory=Group)
    # The rank in this position of each pipeline stage.
    pipeline: Group = field(default_factory=Group)
    # The ranks of all replicas. It takes tensors on the host.
    world: Group = field(default_factory=Group)
    # `ep_size`: the experts form so many blocks. With more ranks than blocks, neighbours hold a slice each of one.
    expert_blocks: int = 1
    moves_experts: bool = False  # `enable_eplb`
    splits_tokens: bool = False  # `enable_prefill_cp`: layers that can do so split a step's tokens, not their heads
    has_layers: bool = True  # False for a model that is wholly on another stage, as a drafter is on all but the last
    interleaver: Interleaver = field(default_factory=Interleaver)  # its `switch` is the groups' `before_wait`

    def layers(self, num_layers: int) -> range:
        """Return the layers of this pipeline stage. Any left over go to the first stages, as the last has the head."""
        if not self.has_layers:
            return range(0)
        stage = self.pipeline.rank
        layers_per_stage, num_left_over = divmod(num_layers, self.pipeline.size)
        start = stage * layers_per_stage + min(stage, num_left_over)
        num_extra = 1 if stage < num_left_over else 0
        return range(start, start + layers_per_stage + num_extra)

    def least(self, counts: Sequence[int]) -> list[int]:
        """Return the minimum of each count over the ranks of all replicas."""
        return self.world.all_gather(torch.tensor([counts])).amin(0).tolist()


def _wait(group: int, work: Any) -> None:
    """Wait for a collective that has been started."""
    before_wait = groups[group].before_wait
    if before_wait:
        before_wait()
    work.wait()


def _all_reduce(x: Tensor, group: int) -> None:
    if not x.numel():
        return
    symmetric = groups[group].symmetric
    if symmetric is not None and symmetric.accepts(x):
        symmetric.all_reduce(x)
    else:
        _wait(group, groups[group].backend.allreduce([x]))


def _broadcast(x: Tensor, group: int) -> None:
    if x.numel():
        _wait(group, groups[group].backend.broadcast([x]))


def _all_gather_output(x: Tensor, size: int, group: int) -> Tensor:
    return x.new_empty(size * x.shape[0], *x.shape[1:])


def _all_gather(x: Tensor, size: int, group: int) -> Tensor:
    out = _all_gather_output(x, size, group)
    if out.numel():
        _wait(group, groups[group].backend._allgather_base(out, x.contiguous()))
    return out


def _reduce_scatter_output(x: Tensor, size: int, group: int) -> Tensor:
    return x.new_empty(x.shape[0] // size, *x.shape[1:])


def _reduce_scatter(x: Tensor, size: int, group: int) -> Tensor:
    out = _reduce_scatter_output(x, size, group)
    _wait(group, groups[group].backend._reduce_scatter_base(out, x.contiguous()))
    return out


def _all_to_all_output(x: Tensor, send_counts: list[int], receive_counts: list[int], group: int) -> Tensor:
    num_rows = sum(receive_counts) if receive_counts else x.shape[0]
    return x.new_empty(num_rows, *x.shape[1:])


def _all_to_all(x: Tensor, send_counts: list[int], receive_counts: list[int], group: int) -> Tensor:
    out = _all_to_all_output(x, send_counts, receive_counts, group)
    _wait(group, groups[group].backend.alltoall_base(out, x.contiguous(), receive_counts, send_counts))
    return out


# `torch.library.custom_op` would add tens of microseconds to each call.
_library = torch.library.Library(NAMESPACE, "DEF")


def _declare(schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Register a collective as a torch op. `fake` makes its empty output, for tracing and for the meta device."""
    name = _library.define(schema)
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)


_declare("all_reduce(Tensor(a!) x, int group) -> ()", _all_reduce, lambda x, group: None)
_declare("broadcast(Tensor(a!) x, int group) -> ()", _broadcast, lambda x, group: None)
_declare("all_gather(Tensor x, int size, int group) -> Tensor", _all_gather, _all_gather_output)
_declare("reduce_scatter(Tensor x, int size, int group) -> Tensor", _reduce_scatter, _reduce_scatter_output)
_declare(
    "all_to_all(Tensor x, int[] send_counts, int[] receive_counts, int group) -> Tensor",
    _all_to_all,
    _all_to_all_output,
)
_ops = torch.ops.tritium_ranks
