"""Builds the CPU's C++ kernels on first use, loads them and calls them.

They include no header of torch's, so a build takes seconds and serves every version of torch. They run on the OpenMP
threads that torch already has. Each dtype has a library of its own, for the best instructions that the processor has.
"""

import ctypes
import logging
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from tritium.kernels.native.instruction_sets import InstructionSet, preferred_sets
from tritium.kernels.native.memory import scratch

_log = logging.getLogger("tritium")
_FOLDER = Path(__file__).parent
_FLAGS = (
    "-std=c++17 -O2 -mavx2 -mfma -mf16c -ffp-contract=off -fno-strict-aliasing -fno-math-errno -fopenmp -fPIC -shared"
)
# The dtypes in which an engine can run on these kernels.
DTYPES = (torch.float32, torch.bfloat16)
_BUILD_SECONDS = 300
_CHECKSUM_BYTES = 32
# Below this many operations, a second thread costs more than it gains.
_SMALL_WORK = 1 << 17
# The tokens of the largest decode step that gets a native graph. In larger steps, the time in Python does not matter.
GRAPH_TOKENS = 64
_built_dtypes: list[torch.dtype] = []  # those whose library this process has loaded


class Library:
    """The loaded shared library. `address(name)` returns the address of one of its kernels."""

    def __init__(self, path: Path, instructions: InstructionSet) -> None:
        self.instructions = instructions
        self.loaded = ctypes.CDLL(str(path))
        self.loaded.run.argtypes = (ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
        self.loaded.run.restype = ctypes.c_bool
        self.panel: int = self.loaded.panel_outputs()  # the outputs in one panel of a packed weight
        self.address = cache(lambda kernel: ctypes.cast(self.loaded[kernel], ctypes.c_void_p).value)

    def run(self, words: bytes, is_small: bool, name: str = "graph") -> None:
        """Run the launches that are encoded in `words`: on one thread if `is_small`, and otherwise on all."""
        # Not `record_function`: that is an op, which a native graph would record.
        with torch._C._profiler._RecordFunctionFast(f"native::{name}"):
            has_failed = self.loaded.run(words, len(words), 1 if is_small else torch.get_num_threads())
        if has_failed:
            raise RuntimeError("compiled code has indexed a tensor out of bounds, or divided an integer by zero")


@cache
def digest() -> str:
    """Return a hash of the C++ sources and the compiler flags."""
    sources = sorted(path for pattern in ("*.h", "*.cpp") for path in _FOLDER.rglob(pattern))
    return sha256(_FLAGS.encode() + b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


class LoadError(OSError):
    """The kernels were compiled, but the system will not load them."""


def _load(path: Path, instructions: InstructionSet) -> Library:
    """Load a library, from a copy in the temporary folder if its own folder cannot hold running code."""
    with suppress(OSError):
        return Library(path, instructions)
    try:
        with tempfile.TemporaryDirectory() as folder:
            return Library(Path(shutil.copy(path, folder)), instructions)
    except OSError as error:
        raise LoadError(
            f"the native kernels were built, but cannot be loaded from {path.parent} or the temporary folder; "
            f"if those are mounted noexec, set XDG_CACHE_HOME to a folder that is not ({error})"
        ) from None


def build(dtype: torch.dtype, instructions: InstructionSet) -> Library:
    """Return the library from the user's cache, or compile it. If the cache is not writable, each process compiles."""
    flags = [*instructions.flags(), f"-DIS_BFLOAT16={int(dtype == torch.bfloat16)}"]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tritium")
    cached_path = folder / f"kernels-{digest()}-{sha256(' '.join(flags).encode()).hexdigest()[:8]}.so"
    with suppress(OSError):
        # A truncated library would kill the process that loads it, so each ends with its checksum.
        stored = cached_path.read_bytes()
        if stored[-_CHECKSUM_BYTES:] == sha256(stored[:-_CHECKSUM_BYTES]).digest():
            return _load(cached_path, instructions)

    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    can_cache = os.access(f"{folder}/", os.W_OK)
    with tempfile.TemporaryDirectory(dir=folder if can_cache else None) as build_folder:
        built_path = Path(build_folder, cached_path.name)
        command = ["c++", *_FLAGS.split(), *flags, str(_FOLDER / "library.cpp"), "-o", str(built_path)]
        subprocess.run(command, check=True, capture_output=True, timeout=_BUILD_SECONDS)
        code = built_path.read_bytes()
        built_path.write_bytes(code + sha256(code).digest())
        built = _load(built_path, instructions)
        with suppress(OSError):
            built_path.replace(cached_path)
    return built


def _build_best(dtype: torch.dtype, candidates: Sequence[InstructionSet]) -> Library:
    """Return the library for the first set that the compiler can build. An old compiler lacks the newer ones."""
    for instructions in candidates[:-1]:
        try:
            return build(dtype, instructions)
        except subprocess.CalledProcessError as error:
            _log.warning("the C++ compiler cannot build the native kernels for %s (%s)", instructions.name, _why(error))
    return build(dtype, candidates[-1])


def _why(error: Exception) -> str:
    """Return the end of what the compiler printed, or else the error's own message."""
    stderr = getattr(error, "stderr", None) or b""
    return stderr.decode(errors="replace").strip()[-300:] or str(error)


@cache
def library(dtype: torch.dtype) -> Library | str:
    """Return the dtype's library for this processor, or the reason that there is none."""
    candidates = preferred_sets()
    if sys.platform != "linux" or not candidates:
        return "the native kernels need Linux and a processor with AVX2"
    try:
        built = _build_best(dtype, candidates)
        _built_dtypes.append(dtype)
        return built
    except LoadError as error:
        reason = str(error)
    except (OSError, subprocess.SubprocessError) as error:
        reason = f"the native kernels need a C++ compiler with OpenMP, such as g++ ({_why(error)})"
    _log.warning("torch's slower kernels will run: %s", reason)
    return reason


def unsupported(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return the reason that the C++ kernels cannot run with this device and dtype, or None if they can."""
    if device.type != "cpu" or dtype not in DTYPES:
        return "the native kernels need a CPU, and float32 or bfloat16"
    library_or_reason = library(dtype)
    return library_or_reason if isinstance(library_or_reason, str) else None


def loaded(dtype: torch.dtype) -> Library:
    """Return the dtype's library, or raise if there is none."""
    if dtype not in DTYPES:
        raise ValueError(f"the native kernels take float32 or bfloat16, not {dtype}")
    library_or_reason = library(dtype)
    if isinstance(library_or_reason, str):
        raise RuntimeError(library_or_reason)
    return library_or_reason


def any_dtype() -> torch.dtype:
    """Return the dtype with which to call a kernel that has no `Value`: one that needs no further build.

    In a graph it is the model's, so that all of a step's launches are one call into one library.
    """
    if recorder := recording.get():
        return recorder.dtype
    return _built_dtypes[-1] if _built_dtypes else torch.float32


class Recording(Protocol):
    """A native graph that is being recorded: a list of kernel calls that can be replayed without Python."""

    dtype: torch.dtype  # the model's

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a tensor whose memory stays allocated for as long as the recording lives."""

    def add(self, native: Library, words: bytes, is_small: bool) -> None:
        """Record a call. `words` are a kernel's address and its arguments; those of several calls may be joined."""


# The native graph that this thread is recording, if any.
recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


def empty(*shape: int, dtype: torch.dtype) -> Tensor:
    """Return an uninitialised tensor for a kernel's output, which a recording keeps alive if there is one."""
    recorder = recording.get()
    return recorder.empty(shape, dtype) if recorder else scratch(shape, dtype)


def call(
    kernel: str,
    dtype: torch.dtype,
    work: int,
    tensors: Sequence[Tensor | None],
    integers: Sequence[int],
    floats: Sequence[float] = (),
) -> None:
    """Run a kernel of the library whose `Value` is `dtype`, and record the call if a native graph is being recorded.

    The tensors, integers and floats are the fields of the kernel's C++ argument struct, in that order. `work` is about
    how many operations the call takes.
    """
    native = loaded(dtype)
    words = encode_launch(native, kernel, tensors, integers, floats)
    is_small = work < _SMALL_WORK
    native.run(words, is_small, kernel)
    if recorder := recording.get():
        recorder.add(native, words, is_small)


def encode_launch(
    native: Library,
    kernel: str,
    tensors: Sequence[Tensor | None],
    integers: Sequence[int],
    floats: Sequence[float] = (),
) -> bytes:
    """Return the words from which `Library.run` calls a kernel with these fields in its argument struct."""
    pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    # library.cpp's `Launch`, and then the kernel's arguments. Every field takes 8 bytes.
    num_integers = len(pointers) + len(integers)
    argument_bytes = 8 * (num_integers + len(floats))
    layout = f"{2 + num_integers}q{len(floats)}d"
    return struct.pack(layout, native.address(kernel), argument_bytes, *pointers, *integers, *floats)
