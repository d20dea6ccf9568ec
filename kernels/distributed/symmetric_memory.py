"""`enable_torch_symm_mem`: small all-reduces through torch's symmetric memory, in place of NCCL.

Each rank has a buffer that its peers read directly over NVLink. In a *one-shot* all-reduce, every rank adds up all the
buffers. In a *two-shot* one, every rank adds up its own slice and then collects the others', which moves fewer bytes
but waits once more. torch's kernels wait for the peers on the device, so a CUDA graph can hold them.
"""

import json
import socket
from collections.abc import Callable
from importlib import import_module
from itertools import combinations
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tritium.kernels.distributed.interleaver import Interleaver

ONE_SHOT_BYTES = 256 << 10
TWO_SHOT_BYTES = 8 << 20
_TWO_SHOT_GROUP_SIZES = 2, 4, 8  # torch builds that kernel for no others
_DTYPES = torch.bfloat16, torch.float32  # the only ones that torch's kernels add
_VECTOR_BYTES = 16  # the kernels load this much at a time

T = TypeVar("T")


class Unavailable(Exception):
    """Raised on every rank of a group alike, with the reason why the group cannot use symmetric memory."""


class SymmetricAllReduce:
    """One rank's buffer in a group's symmetric memory. All of its sums must be queued on one stream."""

    def __init__(self, buffer: Tensor, process_group: dist.ProcessGroup, interleaver: Interleaver) -> None:
        """buffer [elements] has the model's dtype, and has been through torch's rendezvous on `process_group`."""
        self.buffer = buffer
        self.process_group = process_group  # torch's kernels find it by its name, but do not keep it alive
        self.group_name = process_group.group_name
        self.interleaver = interleaver

    def accepts(self, x: Tensor) -> bool:
        """Return whether to sum x here. All ranks must answer alike, so its address and strides do not count."""
        if self.interleaver.is_taking_turns:  # NCCL has a stream of its own, so it can overlap the other micro-batch
            return False
        return x.dtype == self.buffer.dtype and x.nbytes <= self.buffer.nbytes and x.nbytes % _VECTOR_BYTES == 0

    def all_reduce(self, x: Tensor) -> None:
        """Replace x with its sum over the ranks. Every rank gets the same bits."""
        is_plain = x.is_contiguous() and x.storage_offset() * x.element_size() % _VECTOR_BYTES == 0
        values = (x if is_plain else x.clone(memory_format=torch.contiguous_format)).view(-1)
        shared = self.buffer[: len(values)]
        if x.nbytes <= ONE_SHOT_BYTES:
            # Each thread copies its elements to the buffer before it writes their sums, so `values` can be both.
            torch.ops.symm_mem.one_shot_all_reduce_copy_out(shared, values, "sum", self.group_name, values)
        else:
            shared.copy_(values)
            torch.ops.symm_mem.two_shot_all_reduce_out(shared, "sum", self.group_name, values)
        if not is_plain:
            x.copy_(values.view(x.shape))


def join_symmetric_memory(
    name: str, backend: Any, store: dist.Store, device: torch.device, dtype: torch.dtype, interleaver: Interleaver
) -> SymmetricAllReduce:
    """Share a buffer with the other ranks of an NCCL group, and test it. All of them must call this together.

    `name` must be new in this process, and `store` must serve this call alone. Raises `Unavailable`.
    """
    if device.type != "cuda":
        raise Unavailable("the ranks are not on GPUs")
    if dtype not in _DTYPES:
        raise Unavailable(f"torch's kernels do not add {dtype}")
    peers = _Peers(store, backend.rank(), backend.size())
    places = peers.exchange("place", [socket.gethostname(), device.index])
    if len({machine for machine, _ in places}) > 1:
        raise Unavailable("the ranks are on several machines")
    peers.attempt("looking for NVLink", lambda: _require_nvlink([index for _, index in places]))

    library = import_module("torch.distributed._symmetric_memory")
    num_bytes = TWO_SHOT_BYTES if peers.size in _TWO_SHOT_GROUP_SIZES else ONE_SHOT_BYTES
    num_elements = num_bytes // dtype.itemsize
    buffer = peers.attempt("allocating", lambda: library.empty(num_elements, dtype=dtype, device=device))
    process_group = peers.attempt("naming the group", lambda: _register_group(name, backend, peers))
    peers.attempt("sharing the buffers", lambda: library.rendezvous(buffer, name))
    symmetric = SymmetricAllReduce(buffer, process_group, interleaver)
    peers.attempt("testing", lambda: _check_sums(symmetric, peers))
    return symmetric


class _Peers:
    """Lets the ranks of a group agree through a store. If one fell back on NCCL alone, the others would hang."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.store = store
        self.rank = rank
        self.size = size

    def exchange(self, topic: str, value: Any) -> list[Any]:
        """Return every rank's value, which JSON must be able to hold."""
        self.store.set(f"{topic} {self.rank}", json.dumps(value))
        return [json.loads(self.store.get(f"{topic} {rank}")) for rank in range(self.size)]

    def attempt(self, phase: str, action: Callable[[], T]) -> T:
        """Return what `action` returns if it succeeds on every rank, and else raise `Unavailable` on all."""
        results = []
        problem = None
        try:
            results.append(action())
        except Exception as error:  # the interface is private to torch, and its errors are of many types
            problem = str(error).partition("\n")[0] or type(error).__name__
        for rank, problem_of_rank in enumerate(self.exchange(phase, problem)):
            if problem_of_rank is not None:
                raise Unavailable(f"{phase} failed on the group's rank {rank}: {problem_of_rank}")
        return results[0]


def _require_nvlink(device_indices: list[int]) -> None:
    """Raise unless NVLink joins every two of the GPUs. The kernels wait with atomics on their peers' memory."""
    c10d: Any = torch._C._distributed_c10d
    num_links = c10d._detect_dma_connectivity(torch.autograd.DeviceType.CUDA, "nvlink").matrix
    for first, second in combinations(device_indices, 2):
        if not num_links[first][second]:
            raise RuntimeError(f"GPUs {first} and {second} have none between them")


def _register_group(name: str, backend: Any, peers: _Peers) -> dist.ProcessGroup:
    """Wrap a backend in a process group that torch can find by name, without making a default group."""
    group: Any = dist.ProcessGroup(dist.PrefixStore("torch", peers.store), peers.rank, peers.size)
    group._register_backend(torch.device("cuda"), dist.ProcessGroup.BackendType.NCCL, backend)
    group._set_default_backend(dist.ProcessGroup.BackendType.NCCL)
    group._set_group_name(name)
    c10d: Any = torch._C._distributed_c10d
    c10d._register_process_group(name, group)
    return group


def _check_sums(symmetric: SymmetricAllReduce, peers: _Peers) -> None:
    """Raise unless both kinds of all-reduce give exact sums of small integers."""
    buffer = symmetric.buffer
    sizes = [size for size in (ONE_SHOT_BYTES, 2 * ONE_SHOT_BYTES) if size <= buffer.nbytes]
    are_right = []
    for num_bytes in sizes:
        positions = torch.arange(num_bytes // buffer.element_size(), device="cpu")
        terms = [(positions + rank) % 3 + rank % 2 for rank in range(peers.size)]
        x = terms[peers.rank].to(buffer.dtype).to(buffer.device)
        symmetric.all_reduce(x)
        are_right.append(torch.equal(x.cpu().long(), torch.stack(terms).sum(0)))
    if not all(are_right):  # only now, since the peers wait for this rank in every sum
        raise RuntimeError("a sum is wrong")
