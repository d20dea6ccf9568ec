"""The CPU's C++ kernels at sizes that reach every tile, at both vector widths, and the machines that lack them."""

import pytest
import torch
from native_builds import TESTED_SETS, force_instructions

import tritium
from support import assert_oracle, fixed, prompt_of
from tritium.kernels.catalog import ops
from tritium.kernels.linear.op import linear, linear_sample
from tritium.kernels.native import library
from tritium.kernels.native.instruction_sets import AVX2, AVX512_BF16
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import INTERPRETER
from tritium.perf.check.ops import assert_matches, bound_call, on_poisoned_memory

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(bool(library.unsupported(CPU, torch.float32)), reason="no native kernels here")


@pytest.fixture(params=TESTED_SETS, ids=lambda instructions: instructions.name)
def width(request, monkeypatch):
    force_instructions(monkeypatch, request.param)


def run(op, sample):
    return on_poisoned_memory(bound_call(Binding(op, op.implementations["native"], INTERPRETER), sample))


@pytest.mark.parametrize("dtype", library.DTYPES, ids=str)
def test_every_ops_samples(width, dtype):
    for op in (op for op in ops.values() if "native" in op.implementations):
        for sample, same in zip(*(op.samples(Inputs(CPU, dtype, False)) for _ in "ab"), strict=True):
            assert_matches(op, dtype, run(op, sample), sample, same)


@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh", "relu", "relu2"])
def test_activations_hold_far_from_zero_and_keep_a_nan(kind):
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e9, -200, -85, 85, 200, 1e9, torch.nan])])[None]
    got = ops["activation"].implementations["native"].function(x, kind, False)
    torch.testing.assert_close(
        got, ops["activation"](x.double(), kind, False).float(), equal_nan=True, atol=1e-6, rtol=1e-6
    )


def test_rows_of_the_wrong_width_or_dtype_are_refused():
    sample = linear_sample(Inputs(CPU, torch.float32, False), 2, 8, 8, bias=False)
    for x in torch.ones(2, 4), torch.ones(2, 8).half():
        with pytest.raises(ValueError, match="float32 rows of 8"):
            run(linear, sample._replace(args=(x, *sample.args[1:])))


def test_a_large_output_is_used_again_but_not_while_a_view_of_it_lives():
    first = library.empty(600, 600, dtype=torch.float32)
    address, view = first.data_ptr(), first[5:].T
    del first
    second = library.empty(600, 600, dtype=torch.float32)
    assert second.data_ptr() != address
    del second, view
    assert library.empty(700, 700, dtype=torch.float32).data_ptr() == address


def test_a_weight_may_have_any_strides():
    x, norm = torch.randn(3, 40), ops["add_layer_norm"]
    args = x, x, torch.randn(40, 2)[:, 0], torch.arange(99.0)[1:2].expand(40), 1e-6
    torch.testing.assert_close(norm.implementations["native"].function(*args), norm(*args))


@pytest.mark.slow
def test_the_build_for_avx_512_compiles_even_without_a_writable_cache(tmp_path, monkeypatch):
    (tmp_path / "tritium").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert library.build(torch.bfloat16, AVX512_BF16).panel == 32


@pytest.mark.slow
def test_a_cut_library_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    library.build(torch.float32, AVX2)
    (whole,) = tmp_path.glob("first/tritium/*.so")
    (cut := tmp_path / "tritium" / whole.name).parent.mkdir()
    cut.write_bytes(whole.read_bytes()[:20000])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert library.build(torch.float32, AVX2).panel == 16 and cut.stat().st_size == whole.stat().st_size


def test_without_a_compiler_torch_runs_and_the_log_says_why(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    reason = library.library.__wrapped__(torch.float32)
    monkeypatch.setattr(library, "library", lambda dtype: reason)
    with tritium.Engine(tiny, device="cpu") as engine:
        assert_oracle(tiny, prompt_of(9), engine.generate(None, fixed(5), input_ids=prompt_of(9), return_logprob=True))
        assert "native" not in engine.stats()["kernels"].values() and "C++ compiler" in caplog.text
    with pytest.raises(tritium.InputError, match="compiler"):
        tritium.Engine(tiny, device="cpu", enable_deterministic_inference=True)
