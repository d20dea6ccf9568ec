"""The native half of torch's symmetric memory: its allocator, its search for NVLink, and two all-reduce kernels.

torch's Python module and the ops' schemas are the real ones. A buffer is ordinary device memory, and the stand-in for
NCCL carries it to the peers. The ops refuse the arguments that torch's kernels refuse.
"""

import os
import warnings
from types import SimpleNamespace

import torch

c10d = torch._C._distributed_c10d
_buffers = {}  # by the address of a buffer, the names of the groups that share it
_library = torch.library.Library("symm_mem", "IMPL")


class SymmetricMemory:
    @staticmethod
    def empty_strided_p2p(size, stride, dtype, device):
        buffer = torch.empty_strided(size, stride, dtype=dtype, device=device)
        _buffers[buffer.data_ptr()] = set()
        return buffer

    @staticmethod
    def rendezvous(buffer, group_name):
        c10d._resolve_process_group(group_name)
        _buffers[buffer.data_ptr()].add(group_name)


def _require(condition, message):
    if not condition:
        raise RuntimeError(f"symmetric memory: {message}")


def _sum_buffers(shared, reduce_op, group_name, out):
    """Add the ranks' buffers in the order of the ranks, and round after each, as torch's kernels do."""
    _require(group_name in _buffers.get(shared.untyped_storage().data_ptr(), ()), "the input is not shared")
    _require(reduce_op == "sum" and shared.dtype in (torch.float32, torch.bfloat16), "not a sum of these floats")
    _require(shared.is_contiguous() and out.is_contiguous(), "a tensor is not contiguous")
    _require(out.shape == shared.shape and out.dtype == shared.dtype, "the input and the output differ")
    _require(shared.nbytes % 4 == 0 and out.data_ptr() % 16 == shared.data_ptr() % 16, "a tensor is misaligned")
    group = c10d._resolve_process_group(group_name)
    terms = shared.new_empty(group.size() * shared.numel())
    group._get_backend(shared.device)._allgather_base(terms, shared).wait()
    first, *others = terms.view(group.size(), *shared.shape)
    out.copy_(first)
    for term in others:
        out += term
    return out


def _one_shot(shared, local, reduce_op, group_name, out):
    _require(local.is_contiguous(), "a tensor is not contiguous")
    return _sum_buffers(shared.copy_(local), reduce_op, group_name, out)


def _two_shot(shared, reduce_op, group_name, out):
    _require(c10d._resolve_process_group(group_name).size() in (2, 4, 8), "no kernel for so many ranks")
    _sum_buffers(shared, reduce_op, group_name, out)
    shared.fill_(torch.nan)  # the kernel leaves a slice of the sums there
    return out


def install():
    """It must come before torch's Python module is imported, which takes the allocator by its name."""
    os.environ["TORCH_SYMMMEM_IMPLICIT_POOL"] = "0"
    c10d._SymmetricMemory = SymmetricMemory
    c10d._detect_dma_connectivity = lambda *_: SimpleNamespace(matrix=[[0, 18], [18, 0]])
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is overridden
        _library.impl("one_shot_all_reduce_copy_out", _one_shot, "CUDA")
        _library.impl("two_shot_all_reduce_out", _two_shot, "CUDA")
