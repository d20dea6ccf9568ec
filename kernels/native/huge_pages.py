"""Asks Linux for pages of 2 MiB under the tensors that a step streams through.

On pages of 4 KiB, address translation slows the reading of weights, most of all in a virtual machine. These functions
only give advice: the tensors keep their addresses and values, and where the system declines, nothing changes.
"""

import ctypes
from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

HUGE_PAGE_BYTES = 2 << 20
_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MADV_HUGEPAGE = 14  # use huge pages for what is touched from now on
_MADV_COLLAPSE = 25  # move what has been touched to huge pages, from Linux 6.1 on
# All of a huge page is resident, so one is made only where the tensors fill most of it.
_MIN_FILLED_BYTES = HUGE_PAGE_BYTES * 3 // 4


def empty_on_huge_pages(*shape: int, dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """Return an uninitialised tensor. On a CPU it takes memory, in huge pages, only as it is written."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.is_cpu and tensor.nbytes >= HUGE_PAGE_BYTES:
        first_page = -(-tensor.data_ptr() // HUGE_PAGE_BYTES)
        stop_page = (tensor.data_ptr() + tensor.nbytes) // HUGE_PAGE_BYTES
        _advise(first_page, stop_page - first_page, _MADV_HUGEPAGE)
    return tensor


def move_to_huge_pages(tensors: Iterable[Tensor]) -> None:
    """Move tensors that are already filled to huge pages. Small ones that are neighbours in memory share a page."""
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.is_cpu)
    # A storage that cannot be resized maps a file, which should not be read in whole.
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages if storage.resizable()}
    filled_bytes: Counter[int] = Counter()  # by the page's number
    for start, size in sizes.items():
        stop = start + size
        for page in range(start // HUGE_PAGE_BYTES, stop // HUGE_PAGE_BYTES + 1):
            filled_bytes[page] += min(stop, (page + 1) * HUGE_PAGE_BYTES) - max(start, page * HUGE_PAGE_BYTES)
    for page, num_bytes in filled_bytes.items():
        if num_bytes >= _MIN_FILLED_BYTES:
            _advise(page, 1, _MADV_COLLAPSE)


@cache
def has_huge_pages() -> bool:
    """Return whether the system has transparent huge pages, and its administrator has not turned them off."""
    try:
        return "[never]" not in _SETTING.read_text()
    except OSError:
        return False


def _advise(first_page: int, num_pages: int, advice: int) -> None:
    """Call `madvise` on some huge pages, and ignore a refusal."""
    if num_pages > 0 and has_huge_pages():
        address = ctypes.c_void_p(first_page * HUGE_PAGE_BYTES)
        _libc().madvise(address, ctypes.c_size_t(num_pages * HUGE_PAGE_BYTES), advice)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
