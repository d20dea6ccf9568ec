"""The choice of an instruction set, each set's build, and the instructions beside their portable twins.

A test that needs instructions which this processor lacks is skipped, and the reason names them.
"""

import ctypes
import subprocess

import pytest
import torch
from native_builds import force_instructions

from tritium.kernels.catalog import ops
from tritium.kernels.native import instruction_sets, library
from tritium.kernels.native.instruction_sets import AVX2, AVX2_VNNI, AVX512_BF16, AVX512_VNNI, INSTRUCTION_SETS
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import INTERPRETER
from tritium.perf.check.ops import assert_matches, bound_call, on_poisoned_memory

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(bool(library.unsupported(CPU, torch.float32)), reason="no native kernels here")
DOT_PRODUCTS = """
#include "dot_products.h"
extern "C" void dots(float *sums, float *a, float *b, float *of_pairs, float *of_bytes, Int count) {
    for (Int i = 0; i < count; i += LANES) {
        Ints x = (Ints)load(a + i), y = (Ints)load(b + i);
        store(of_pairs + i, dot_pairs(load(sums + i), x, y));
        store(of_bytes + i, (Floats)dot_bytes((Ints)load(sums + i), x, y));
    }
}
"""


def by_name(instructions):
    return instructions.name


def skip_unless_it_runs(instructions):
    if not instructions.is_emulated and instructions not in instruction_sets.available_sets():
        pytest.skip(f"this processor lacks {instructions.name}")


@pytest.mark.parametrize(
    ("capability", "features", "best"),
    [
        ("AVX2", "", "AVX2"),  # Zen 3
        ("AVX2", "avx_vnni", "AVX2 VNNI"),  # Alder Lake
        ("AVX512", "", "AVX-512"),  # Skylake
        ("AVX512", "avx512_vnni", "AVX-512 VNNI"),  # Ice Lake
        ("AVX512", "avx512_vnni avx512_bf16", "AVX-512 BF16"),  # Zen 4
        ("AVX512", "avx512_vnni avx512_bf16 avx_vnni amx_bf16", "AVX-512 VNNI"),  # Sapphire Rapids
        ("AVX2", "avx512_vnni avx512_bf16", "AVX2"),  # torch is held to AVX2
        ("DEFAULT", "", None),
    ],
)
def test_the_set_follows_the_processors_features(monkeypatch, capability, features, best):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features.split(), True))
    assert next(map(by_name, instruction_sets.preferred_sets()), None) == best


def test_a_compiler_that_lacks_a_flag_builds_a_lesser_set(monkeypatch, caplog):
    def build(dtype, instructions):
        if instructions.has_bf16:
            raise subprocess.CalledProcessError(1, "c++", stderr=b"unrecognized command-line option '-mavx512bf16'")
        return instructions

    monkeypatch.setattr(library, "build", build)
    assert library._build_best(torch.float32, INSTRUCTION_SETS) == AVX512_VNNI
    assert "AVX-512 BF16" in caplog.text and "-mavx512bf16" in caplog.text


def flushed(x):
    return torch.where(x.abs() < torch.finfo(torch.float32).tiny, x * 0, x)


@pytest.mark.parametrize("instructions", [AVX512_BF16.emulated(), AVX512_BF16, AVX2_VNNI], ids=by_name)
def test_the_dot_products_do_what_intels_manual_says(tmp_path, instructions):
    skip_unless_it_runs(instructions)
    flags = [*library._FLAGS.split(), *instructions.flags(), f"-I{library._FOLDER}", "-o", tmp_path / "dots.so"]
    command = ["c++", *flags, "-DIS_BFLOAT16=0", "-xc++", "-"]
    subprocess.run(command, input=DOT_PRODUCTS.encode(), check=True, capture_output=True)
    count = 4096
    generator = torch.Generator().manual_seed(0)
    sums, a, b = (torch.randn(count, width, generator=generator) for width in (1, 2, 2))
    a[:64] *= 1e-39  # subnormal inputs, whose products would be normal
    b[:64] *= 1e36
    sums[32:96] *= 1e-39
    a[64:80] = 0
    sums, a, b = sums.flatten(), a.bfloat16(), b.bfloat16()
    of_pairs = torch.empty(count)
    of_bytes = torch.empty(count, dtype=torch.int32)
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (sums, a, b, of_pairs, of_bytes)]
    ctypes.CDLL(str(tmp_path / "dots.so")).dots(*pointers, ctypes.c_int64(count))

    expected = flushed(sums)
    for product in (flushed(a.double()) * flushed(b.double())).flip(1).T:
        expected = flushed((expected + product).float())
    assert torch.equal(of_pairs, expected)
    byte_sums = (a.view(torch.uint8).long() * b.view(torch.int8)).sum(1)
    assert torch.equal(of_bytes, (sums.view(torch.int32) + byte_sums).int())


@pytest.mark.slow
@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize("dtype", library.DTYPES, ids=str)
@pytest.mark.parametrize("instructions", [each for each in INSTRUCTION_SETS if each != AVX2], ids=by_name)
def test_a_set_compiles_and_if_the_processor_has_it_passes_every_ops_samples(monkeypatch, instructions, dtype):
    force_instructions(monkeypatch, instructions)
    assert library.loaded(dtype).panel == 2 * instructions.lanes
    skip_unless_it_runs(instructions)
    for op in (op for op in ops.values() if "native" in op.implementations):
        for sample, same in zip(*(op.samples(Inputs(CPU, dtype, False)) for _ in range(2)), strict=True):
            call = bound_call(Binding(op, op.implementations["native"], INTERPRETER), sample)
            assert_matches(op, dtype, on_poisoned_memory(call), sample, same)
