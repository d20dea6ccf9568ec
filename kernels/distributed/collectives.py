"""Groups of ranks, and their collectives as ops, so that compiled layers and graphs can hold them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tritium.kernels.distributed.interleaver import Interleaver

NAMESPACE = "tritium_ranks"
# An op takes only tensors and numbers, so it gets its group as a handle into this table.
groups: "WeakValueDictionary[int, Group]" = WeakValueDictionary()
_handles = count()


class Group:
    """Every rank of a group makes the same calls in the same order. For one rank, each returns its argument.

    `backend` is gloo's or NCCL's. Without one, the group takes only meta tensors. `before_wait` is called
    between starting a collective and waiting for it.

    The order in which a backend adds the ranks' terms follows the size of the tensor, and so the batch. A
    `deterministic` group has the backend only move the terms, and adds them itself in the order of the ranks.
    """

    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        backend: Any = None,
        before_wait: Callable[[], None] | None = None,
        deterministic: bool = False,
    ) -> None:
        self.rank, self.size, self.backend, self.handle = rank, size, backend, next(_handles)
        self.before_wait = before_wait
        self.deterministic = deterministic
        groups[self.handle] = self

    @property
    def is_last(self) -> bool:
        return self.rank == self.size - 1

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over the ranks, in place."""
        if self.size == 1:
            return x
        if self.deterministic and x.is_floating_point():
            return x.copy_(self.sum_terms(self.all_gather(x)))
        _ops.all_reduce(x, self.handle)
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """The first rank's, in place."""
        if self.size > 1:
            _ops.broadcast(x, self.handle)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Each rank's x [rows, ...], one after another."""
        return _ops.all_gather(x, self.size, self.handle) if self.size > 1 else x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """This rank's rows of the sum of x [ranks * rows, ...]."""
        if self.size == 1:
            return x
        if self.deterministic:
            return self.sum_terms(self.all_to_all(x))
        return _ops.reduce_scatter(x, self.size, self.handle)

    def all_to_all(self, x: Tensor, sends: Sequence[int] = (), receives: Sequence[int] = ()) -> Tensor:
        """Send each rank its rows of x, and join what comes. Without counts, every rank has as many."""
        return _ops.all_to_all(x, list(sends), list(receives), self.handle) if self.size > 1 else x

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
    """One rank's place in a replica, as the layers need to know it."""

    attention: Group = field(default_factory=Group)  # they run the same requests, and split heads and vocabulary
    stage: Group = field(default_factory=Group)  # whole attention groups, which split MLPs and experts
    pipeline: Group = field(default_factory=Group)  # the ranks in this place of each stage
    world: Group = field(default_factory=Group)  # those of all replicas, for tensors on the host
    expert_blocks: int = 1  # the experts form so many blocks, and neighbouring ranks have a slice each of one
    moves_experts: bool = False
    splits_tokens: bool = False  # the layers that can do so split an attention group's tokens, not their heads
    interleaver: Interleaver = field(default_factory=Interleaver)  # its `switch` is the groups' `before_wait`

    def layers(self, count: int) -> range:
        """This stage's. The last has the head, so it is never among those with one more."""
        (each, more), stage = divmod(count, self.pipeline.size), self.pipeline.rank
        start = stage * each + min(stage, more)
        return range(start, start + each + (stage < more))

    def least(self, counts: Sequence[int]) -> list[int]:
        """For each count, the least that any rank has."""
        return self.world.all_gather(torch.tensor([counts])).amin(0).tolist()


def _finish(group: int, work: Any) -> None:
    if before_wait := groups[group].before_wait:
        before_wait()
    work.wait()


def _all_reduce(x: Tensor, group: int) -> None:
    if x.numel():
        _finish(group, groups[group].backend.allreduce([x]))


def _broadcast(x: Tensor, group: int) -> None:
    if x.numel():
        _finish(group, groups[group].backend.broadcast([x]))


def _gathered(x: Tensor, size: int, group: int) -> Tensor:
    return x.new_empty(size * x.shape[0], *x.shape[1:])


def _all_gather(x: Tensor, size: int, group: int) -> Tensor:
    if (out := _gathered(x, size, group)).numel():
        _finish(group, groups[group].backend._allgather_base(out, x.contiguous()))
    return out


def _scattered(x: Tensor, size: int, group: int) -> Tensor:
    return x.new_empty(x.shape[0] // size, *x.shape[1:])


def _reduce_scatter(x: Tensor, size: int, group: int) -> Tensor:
    _finish(group, groups[group].backend._reduce_scatter_base(out := _scattered(x, size, group), x.contiguous()))
    return out


def _received(x: Tensor, sends: list[int], receives: list[int], group: int) -> Tensor:
    return x.new_empty(sum(receives) if receives else x.shape[0], *x.shape[1:])


def _all_to_all(x: Tensor, sends: list[int], receives: list[int], group: int) -> Tensor:
    out = _received(x, sends, receives, group)
    _finish(group, groups[group].backend.alltoall_base(out, x.contiguous(), receives, sends))
    return out


# `torch.library.custom_op` would add tens of microseconds to each call.
_library = torch.library.Library(NAMESPACE, "DEF")


def _declare(schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = _library.define(schema)
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", fake, lib=_library)


_declare("all_reduce(Tensor(a!) x, int group) -> ()", _all_reduce, lambda x, group: None)
_declare("broadcast(Tensor(a!) x, int group) -> ()", _broadcast, lambda x, group: None)
_declare("all_gather(Tensor x, int size, int group) -> Tensor", _all_gather, _gathered)
_declare("reduce_scatter(Tensor x, int size, int group) -> Tensor", _reduce_scatter, _scattered)
_declare("all_to_all(Tensor x, int[] sends, int[] receives, int group) -> Tensor", _all_to_all, _received)
_ops = torch.ops.tritium_ranks
