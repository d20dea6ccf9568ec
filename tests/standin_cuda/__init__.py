"""Stand-in CUDA: a CUDA build of torch and Triton, running with values on a machine that has no GPU.

`python -m standin_cuda COMMAND...` builds it and runs a command on it. docs/check-kernels.md says what it proves.

| File | Stands in for |
| --- | --- |
| native/memory.cpp, native/streams.cpp | device memory, pinned memory, streams, events and graphs |
| native/launches.cpp | an H100's properties and limits, the driver's launches, and cuBLAS |
| native/nccl.cpp | NCCL |
| symmetric_memory.py | the allocator and the all-reduce kernels of torch's symmetric memory |
| native/aten.cpp | the values of torch's kernels |
| triton_launches.py | the values of Triton's kernels |
| inductor_launches.py | the values of the Triton kernels that torch.compile generates |
"""

import atexit
import ctypes
import os
from contextlib import contextmanager

# The folder of the built libraries. It is set only in processes that run on the stand-in.
FOLDER_VARIABLE = "STANDIN_CUDA"
TOTAL_BYTES = 6 << 30


def is_active():
    return FOLDER_VARIABLE in os.environ


def sized(on_a_gpu, on_the_stand_in):
    """Choose a test's sizes, since the interpreter takes milliseconds for each program of a kernel."""
    return on_the_stand_in if is_active() else on_a_gpu


def library(name="libcuda.so.1"):
    return ctypes.CDLL(os.path.join(os.environ[FOLDER_VARIABLE], name), ctypes.RTLD_GLOBAL)


def install():
    """Put the stand-in in place. It must come before torch is imported, so that torch's libraries link to it."""
    driver = library()
    driver.standin_set_total_bytes(ctypes.c_size_t(TOTAL_BYTES))
    atexit.register(driver.standin_stop)

    import torch

    from standin_cuda import symmetric_memory, triton_launches

    # torch's other kernels for convolutions and attention stand in for cuDNN's.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    library("aten.so").standin_install_aten()
    triton_launches.install()
    symmetric_memory.install()


def take_faults():
    """Return what a driver would have refused since the last call, even where the program swallowed the error."""
    take = library().standin_take_faults
    take.restype = ctypes.c_char_p
    return take().decode().splitlines()


def seed(value):
    """Choose the order in which streams run from here on."""
    library().standin_seed(value)


@contextmanager
def device_memory(total_bytes):
    """Give each device this much memory for a while."""
    library().standin_set_total_bytes(ctypes.c_size_t(total_bytes))
    try:
        yield
    finally:
        library().standin_set_total_bytes(ctypes.c_size_t(TOTAL_BYTES))
