import copy
import math
import subprocess
import sys
from itertools import islice
from pathlib import Path
from threading import get_ident
from unittest.mock import Mock

import pytest
import torch
import triton

from tritium.compiler.ahead_of_time import Build, _AbsentDriver, build
from tritium.compiler.parallel_builds import only_compiling
from tritium.kernels.attention.op import attention, attention_sample
from tritium.kernels.catalog import ops
from tritium.kernels.linear.quantised.layout import Form, random_weight
from tritium.kernels.mla.op import Mask, latent_attention, latent_sample
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.registry import Inputs, Sample
from tritium.kernels.runtime.target import MAX_SPILLED_BYTES, TARGETS, Target
from tritium.perf.check.ops import build_checks, launches

WITH_KERNELS = [name for name, op in ops.items() if name == "linear" or "triton" in op.implementations]
QUICK = ("add_rms_norm", "rotary_cache", "sample", "silu_gate")
# CI builds every op for sm_90, and a sample of them for the other targets.
BUILDS = [
    *(pytest.param(name, "sm_90", marks=() if name in QUICK else pytest.mark.slow) for name in WITH_KERNELS),
    *(
        pytest.param(name, target, marks=[pytest.mark.slow, pytest.mark.sweep(sample=15)])
        for name in WITH_KERNELS
        for target in ("sm_80", "sm_89", "sm_100")
    ),
]


@pytest.mark.parametrize(("name", "target"), BUILDS)
def test_each_kernel_builds_within_shared_memory_and_the_limit_on_spills(name, target):
    op = copy.copy(ops[name])
    # Its variants take minutes. They are built for sm_90 and for sm_89, which has the least shared memory.
    if name == "attention" and target in ("sm_80", "sm_100"):
        op.samples = lambda make: islice(ops[name].samples(make), 4)
    assert {"builds" in check.run() for check in build_checks(op, TARGETS[target])} == {True}


def test_too_much_shared_memory_fails_the_check():
    with pytest.raises(AssertionError, match="bytes of shared memory"):
        next(build_checks(ops["sample"], Target("sm_90", 90, 132, 64))).run()


def test_only_a_spill_over_the_limit_fails_the_check(monkeypatch):
    def check_with(spilled_bytes):
        monkeypatch.setattr("tritium.compiler.ahead_of_time.build", lambda *_: Build("k", 255, spilled_bytes, 0, b""))
        return next(build_checks(ops["silu_gate"], TARGETS["sm_90"])).run()

    assert f"{MAX_SPILLED_BYTES} spilled" in check_with(MAX_SPILLED_BYTES)
    with pytest.raises(AssertionError, match=f"spills {MAX_SPILLED_BYTES + 8} bytes"):
        check_with(MAX_SPILLED_BYTES + 8)


def first_launch(query_lens, seq_lens, dtype=torch.bfloat16, target="sm_90"):
    sample = attention_sample(
        Inputs(torch.device("cpu"), dtype, full_size=True), query_lens, seq_lens, (32, 8, 128, 16)
    )
    return launches(Binding(attention, attention.implementations["triton"], TARGETS[target]), sample)[0]


@pytest.mark.parametrize(("query_len", "product"), [(1, "HMMA"), (1024, "HGMMA")])
def test_attention_uses_tensor_cores_and_16_byte_loads_and_fills_an_h100(query_len, product):
    launch = first_launch([query_len], [2048])
    instructions = build(launch, TARGETS["sm_90"]).instructions()
    assert any(name.startswith(product) for name in instructions)
    assert "LDGSTS.E.BYPASS.128" in instructions
    assert launch.grid[0] * launch.grid[1] >= 132


@pytest.mark.parametrize(
    ("name", "implementation", "number", "wanted"),
    [
        ("expert_linear", "triton", 0, ["HMMA", "LDGSTS.E.BYPASS.128"]),
        ("expert_linear", "triton", 1, ["HGMMA", "LDGSTS.E.BYPASS.128"]),
        ("linear", "tiled", 0, ["HMMA", "LDGSTS.E.BYPASS.128", "ACQBULK"]),  # the last is a dependent launch's wait
        ("gated_linear", "fused", 0, ["HMMA", "LDGSTS.E.BYPASS.128"]),
        ("attention", "tma", 2, ["HGMMA", "UTMALDG"]),
        ("attention", "hopper", 3, ["HGMMA", "LDGSTS.E.BYPASS.128", "USETMAXREG"]),
        ("latent_attention", "hopper", 1, ["HGMMA", "LDGSTS.E.BYPASS.128", "USETMAXREG"]),
        ("linear", "rows", 0, ["LDG.E.EF.128"]),
        ("normed_qkv", "rows", 0, ["LDG.E.EF.128"]),
    ],
)
def test_products_use_the_instructions_that_they_are_meant_to_and_fill_an_h100(name, implementation, number, wanted):
    samples = ops[name].samples(Inputs(torch.device("cpu"), torch.bfloat16, full_size=True, shapes_only=True))
    binding = Binding(ops[name], ops[name].implementations[implementation], TARGETS["sm_90"])
    launch = launches(binding, next(islice(samples, number, None)))[0]
    instructions = build(launch, TARGETS["sm_90"]).instructions()
    assert [each for each in wanted if not any(found.startswith(each) for found in instructions)] == []
    assert math.prod(launch.grid) >= 132


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("query_len", [1, 1024])
def test_attention_builds_in_the_other_dtypes_for_the_smallest_shared_memory(dtype, query_len):
    built = build(first_launch([query_len], [1024], dtype, "sm_89"), TARGETS["sm_89"])
    assert built.shared_bytes <= TARGETS["sm_89"].shared_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "mask"),
    [(Target("sm_120", 120, 170, 99 * 1024), Mask()), (TARGETS["sm_90"], Mask(selected=2048, fp8=True))],
    ids=["little shared memory", "few spare registers"],
)
def test_latent_attention_with_many_heads_fits(target, mask):
    make = Inputs(torch.device("cpu"), torch.bfloat16, full_size=True, shapes_only=True)
    sample = latent_sample(make, [1] * 16, [70] * 16, (128, 576, 512, 16), mask=mask)
    binding = Binding(latent_attention, latent_attention.implementations["triton"], target)
    built = build(launches(binding, sample)[0], target)
    assert built.shared_bytes <= target.shared_bytes
    assert built.spilled_bytes <= MAX_SPILLED_BYTES


@pytest.mark.slow
def test_a_4_bit_product_in_slices_fits_the_smallest_shared_memory():
    make = Inputs(torch.device("cpu"), torch.bfloat16, full_size=True, shapes_only=True)
    codes, scales, zeros, _ = random_weight(make, Form("int4", 32, has_zeros=True), 4096, 4096)
    sample = Sample("8 tokens", (make.normal(8, 4096), codes, scales, zeros, None, "int4", 32))
    op = ops["quantised_linear"]
    target = TARGETS["sm_89"]
    launch = launches(Binding(op, op.implementations["triton"], target), sample)[0]
    assert build(launch, target).shared_bytes <= target.shared_bytes


def test_kernels_compile_on_other_threads_and_do_not_run(monkeypatch):
    driver, threads, compile_kernel = _AbsentDriver(Target("apart", 90, 132, 1 << 17)), [], triton.compiler.compile
    driver.launcher_cls = launcher = Mock()
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(
        triton.compiler, "compile", lambda *args, **more: threads.append(get_ident()) or compile_kernel(*args, **more)
    )
    gate = Binding(ops["silu_gate"], ops["silu_gate"].implementations["triton"], driver.target)
    with only_compiling():
        for tokens, width in (1, 64), (3, 64), (1, 128):
            gate(torch.zeros(tokens, width))
    assert len(threads) == 2 and get_ident() not in threads
    assert launcher.call_count == 1  # both have one signature


@pytest.mark.slow
def test_a_bare_gpu_image_can_import_every_file_with_gpu_tests():
    files = [str(path) for path in Path(__file__).parents[1].rglob("test_*.py") if "mark." + "gpu" in path.read_text()]
    absent = "av fastapi pydantic uvicorn redis llguidance openai anthropic jsonschema schemathesis peft".split()  # noqa: SIM905
    code = f"import sys, pytest; sys.modules.update(dict.fromkeys({absent})); sys.exit(pytest.main(sys.argv[1:]))"
    command = [sys.executable, "-c", code, "--disable-plugin-autoload", "--collect-only", "-qm", "gpu", *files]
    done = subprocess.run(command, capture_output=True, text=True)
    assert len(files) >= 5 and done.returncode == 0, done.stdout
