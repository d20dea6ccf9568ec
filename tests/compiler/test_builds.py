import copy
import math
from itertools import islice

import pytest
import torch

from tritium.compiler.ahead_of_time import build
from tritium.kernels.attention import attention, attention_sample
from tritium.kernels.binding import Binding
from tritium.kernels.catalog import ops
from tritium.kernels.registry import Inputs
from tritium.kernels.target import TARGETS, Target
from tritium.perf.check_ops import build_checks, launches

SLOW_TARGETS = [pytest.param(name, marks=pytest.mark.slow) for name in ("sm_80", "sm_89", "sm_100")]


@pytest.mark.parametrize("target", ["sm_90", *SLOW_TARGETS])
@pytest.mark.parametrize(
    "name", [name for name, op in ops.items() if name == "linear" or "triton" in op.implementations]
)
def test_each_kernel_builds_within_shared_memory_and_without_spills_on_sm_90(name, target):
    op = copy.copy(ops[name])
    # Its variants take minutes. They are built for sm_90 and for sm_89, which has the least shared memory.
    if name == "attention" and target in ("sm_80", "sm_100"):
        op.samples = lambda make: islice(ops[name].samples(make), 4)
    assert {"builds" in check.run() for check in build_checks(op, TARGETS[target])} == {True}


def test_too_much_shared_memory_fails_the_check():
    with pytest.raises(AssertionError, match="bytes of shared memory"):
        next(build_checks(ops["sample"], Target("sm_90", 90, 132, 64))).run()


def first_launch(query_lens, seq_lens, dtype=torch.bfloat16, target="sm_90"):
    sample = attention_sample(
        Inputs(torch.device("cpu"), dtype, full_size=True), query_lens, seq_lens, (32, 8, 128, 16)
    )
    return launches(Binding(attention, attention.implementations["triton"], TARGETS[target]), sample)[0]


@pytest.mark.parametrize(("query_len", "product"), [(1, "HMMA"), (1024, "HGMMA")])
def test_attention_uses_tensor_cores_and_16_byte_loads_and_fills_an_h100(query_len, product):
    launch = first_launch([query_len], [1024])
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
    ],
)
def test_products_use_tensor_cores_and_wide_loads_and_fill_an_h100(name, implementation, number, wanted):
    samples = ops[name].samples(Inputs(torch.device("cpu"), torch.bfloat16, full_size=True, hollow=True))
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
