"""Runs the Gluon that the kernels in hopper.py files use on a CPU, with a thread for each warp group.

It shows wrong maths, masks and indices, a tile that is given back too early, and a deadlock. It knows nothing of
layouts, registers or the order of accesses within a group.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import numpy as np
import torch

from tritium.kernels.runtime.language import is_kernel, tl


class Block(np.ndarray):
    type = MagicMock()

    def to(self, dtype):
        return self.astype(dtype)


def block(values, dtype=None):
    return np.asarray(values, dtype).view(Block)


class Pointer:
    def __init__(self, memory, offsets=0):
        self.memory, self.offsets, self.dtype = memory, offsets, SimpleNamespace(element_ty=memory.dtype)

    def __add__(self, offsets):
        return Pointer(self.memory, self.offsets + offsets)

    def places(self, mask):
        offsets, mask = np.broadcast_arrays(self.offsets, mask)
        assert ((offsets[mask] >= 0) & (offsets[mask] < len(self.memory))).all(), "outside the argument"
        return offsets[mask], mask

    def load(self, mask=True, other=0):
        places, mask = self.places(mask)
        values = np.full(mask.shape, other, self.memory.dtype)
        values[mask] = self.memory[places]
        return block(values)

    def store(self, values, mask=True):
        places, mask = self.places(mask)
        self.memory[places] = values[mask]


class Shared:
    """As a barrier, it holds the arrivals so far, and `count` of them end a phase."""

    changed = threading.Condition()

    def __init__(self, values):
        self.values, self.shape, self.dtype, self.parts = values, values.shape, values.dtype, {}

    def index(self, place):
        return self.parts.setdefault(int(place), Shared(self.values[int(place)]))

    def permute(self, order):
        return Shared(self.values.transpose(order))

    def load(self, layout=None):
        return block(self.values.copy())

    def store(self, values):
        self.values[...] = values

    def init(self, count):
        self.values[...], self.count = 0, count

    def arrive(self, threads=1):
        with self.changed:
            self.values += threads
            self.changed.notify_all()

    def wait(self, parity):
        with self.changed:
            assert self.changed.wait_for(lambda: self.values[0] // self.count % 2 != parity, 10), "deadlock"


_group = threading.local()


def _multiply(a, b, acc, use_acc=True, is_async=False):
    """An asynchronous product reads its operands only when a wait needs it, after the other groups have had a turn."""

    def product():
        a_values = a.values if isinstance(a, Shared) else a
        earlier = acc.result if isinstance(acc, SimpleNamespace) else acc
        return block(a_values.astype(np.float32) @ b.values.astype(np.float32) + (earlier if use_acc else 0))

    if not is_async:
        return product()
    _group.pending.append(token := SimpleNamespace(product=product))
    return token


def _wait_for_products(left, deps):
    time.sleep(0.002)
    while len(_group.pending) > left:
        token = _group.pending.pop(0)
        token.result = token.product()
    results = [each.result if isinstance(each, SimpleNamespace) else each for each in deps]
    return results if len(results) > 1 else results[0]


def _specialise(roles, warps, registers):
    def play(role):
        _group.pending = []
        with np.errstate(divide="ignore"):  # a row that sees nothing has the logarithm of 0
            role[0](*role[1])

    with ThreadPoolExecutor(len(roles)) as pool:
        list(pool.map(play, roles))


def _python_twins(module):
    """Return the plain functions and numbers behind a module's kernels and constants."""
    twins = {name: value.fn for name, value in vars(module).items() if is_kernel(value)}
    return twins | {name: value.value for name, value in vars(module).items() if isinstance(value, tl.constexpr)}


def emulate(module, launch, shared_module=None):
    """Run a launch of a Gluon kernel of `module`, which may call the Triton functions of `shared_module`."""
    gl = MagicMock(int32=np.int32, uint32=np.uint32, int64=np.int64, float32=np.float32)
    gl.static_range, gl.warp_specialize = range, _specialise
    gl.load, gl.store, gl.num_programs = Pointer.load, Pointer.store, lambda axis: launch.grid[axis]
    for name in "maximum", "minimum", "where", "exp2", "log2", "max", "sum", "cumsum", "zeros_like":
        setattr(gl, name, lambda *args, name=name: block(getattr(np, name)(*args)))
    gl.arange, gl.cdiv = lambda start, stop, layout: block(range(start, stop)), lambda a, b: (a + b - 1) // b
    gl.full = lambda shape, value, dtype, layout: block(np.full(shape, value, dtype))
    gl.zeros = lambda shape, dtype, layout: gl.full(shape, 0, dtype, layout)
    gl.convert_layout, gl.inline_asm_elementwise = lambda x, layout: x, lambda text, kinds, args, *_, **__: args[0]
    gl.allocate_shared_memory = lambda dtype, shape, layout: Shared(
        np.full(shape, 0 if dtype is np.int64 else np.nan, dtype)
    )
    copies = MagicMock(mbarrier_arrive=lambda barrier, increment_count: barrier.arrive(128))
    copies.async_copy_global_to_shared = lambda tile, sources, mask, **_: tile.store(sources.load(mask))
    twins = _python_twins(module)
    twins |= dict.fromkeys(("_sync_threads", "fence_async_shared", "_copy_layout"), lambda *_: None)
    twins |= {"gl": gl, "async_copy": copies}
    twins["mbarrier"] = MagicMock(init=Shared.init, arrive=Shared.arrive, wait=Shared.wait)
    twins |= {"warpgroup_mma": _multiply, "warpgroup_mma_wait": _wait_for_products}
    args = [Pointer(each.view(-1).numpy()) if isinstance(each, torch.Tensor) else each for each in launch.args]
    constants = {name: value for name, value in launch.constants.items() if name.isupper()}
    with ExitStack() as patches:
        patches.enter_context(patch.multiple(module, **twins))
        if shared_module:
            patches.enter_context(patch.multiple(shared_module, tl=gl, **_python_twins(shared_module)))
        for program in range(launch.grid[0]):
            gl.program_id = lambda axis, program=program: block(program)
            launch.kernel.fn(*args, **constants)
