"""Files that bypass the system's cache. The host's pool is that cache already, and filling a second one takes the
processor from the steps."""

import errno
import mmap
import os
import threading
from pathlib import Path

from tritium.files import PRIVATE_FILE_MODE
from tritium.kernels.runtime.language import cdiv

_BLOCK = 4096
_own = threading.local()


def write_file(path: Path, contents: bytes) -> None:
    with open(path, "wb", buffering=0, opener=_open) as file:
        (buffer := _blocks(len(contents)))[: len(contents)] = contents
        if file.write(buffer) < len(contents):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        file.truncate(len(contents))


def read_file(path: Path) -> bytes:
    with open(path, "rb", buffering=0, opener=_open) as file:
        buffer = _blocks(os.fstat(file.fileno()).st_size)
        return bytes(buffer[: file.readinto(buffer)])


def _blocks(size: int) -> memoryview:
    """Such a transfer needs whole blocks, in aligned memory. A thread keeps its own."""
    size = max(cdiv(size, _BLOCK), 1) * _BLOCK
    if len(getattr(_own, "memory", b"")) < size:
        _own.memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return memoryview(_own.memory)[:size]


def _open(path: str, flags: int) -> int:
    try:
        return os.open(path, flags | getattr(os, "O_DIRECT", 0), PRIVATE_FILE_MODE)
    except OSError as error:
        if error.errno != errno.EINVAL:  # which is how a file system declines
            raise
        return os.open(path, flags, PRIVATE_FILE_MODE)
