"""Reads and writes files with direct I/O, which bypasses the operating system's page cache.

The host pool already caches these bytes, and filling a second cache would take CPU time from the steps.
"""

import errno
import mmap
import os
import threading
from pathlib import Path

from tritium.files import PRIVATE_FILE_MODE
from tritium.kernels.runtime.language import cdiv

_BLOCK_BYTES = 4096
_thread_state = threading.local()


def write_file(path: Path, contents: bytes) -> None:
    """Write a private file in whole blocks, and then truncate it to the length of `contents`."""
    with open(path, "wb", buffering=0, opener=_open_direct) as file:
        buffer = _aligned_buffer(len(contents))
        buffer[: len(contents)] = contents
        if file.write(buffer) < len(contents):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        file.truncate(len(contents))


def read_file(path: Path) -> bytes:
    """Return the contents of a file."""
    with open(path, "rb", buffering=0, opener=_open_direct) as file:
        buffer = _aligned_buffer(os.fstat(file.fileno()).st_size)
        num_bytes = file.readinto(buffer)
        return bytes(buffer[:num_bytes])


def _aligned_buffer(min_bytes: int) -> memoryview:
    """Return this thread's buffer. Direct I/O needs whole blocks, in aligned memory."""
    num_bytes = max(cdiv(min_bytes, _BLOCK_BYTES), 1) * _BLOCK_BYTES
    if len(getattr(_thread_state, "memory", b"")) < num_bytes:
        _thread_state.memory = mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return memoryview(_thread_state.memory)[:num_bytes]


def _open_direct(path: str, flags: int) -> int:
    """Open a file for direct I/O, or in the usual way if its file system has none."""
    try:
        return os.open(path, flags | getattr(os, "O_DIRECT", 0), PRIVATE_FILE_MODE)
    except OSError as error:
        if error.errno != errno.EINVAL:  # this is how a file system declines O_DIRECT
            raise
        return os.open(path, flags, PRIVATE_FILE_MODE)
