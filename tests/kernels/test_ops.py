import random
from dataclasses import replace

import pytest
import torch

import standin_cuda
from tritium import InputError
from tritium.kernels.attention.op import Variant, attention, attention_sample
from tritium.kernels.catalog import ops
from tritium.kernels.linear.op import linear
from tritium.kernels.native import library
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.interpreter import interpret
from tritium.kernels.runtime.launch import Launch, divert
from tritium.kernels.runtime.registry import Inputs, Key, Sample
from tritium.kernels.runtime.target import INTERPRETER
from tritium.kernels.step.gather import gather_rows
from tritium.perf.check.ops import assert_matches, bound_call, launches, sample_checks, stress_checks, value_checks

CPU = torch.device("cpu")


def is_in_the_dtype_that_serves(check):
    """Triton kernels serve in bfloat16, and the others on a CPU in float32."""
    op, name, dtype = check.name.split()
    return dtype == ("bfloat16" if ops[op].implementations[name].source.kernels else "float32")


def in_other_dtype(dtype):
    """Return the checks in this dtype of the implementations that serve in another."""
    return [check for check in OTHER_DTYPE_CHECKS if check.name.split()[2] == dtype]


SAMPLE_CHECKS = [check for op in ops.values() for check in sample_checks(op, CPU) if check.run]
SERVING_CHECKS = [check for check in SAMPLE_CHECKS if is_in_the_dtype_that_serves(check)]
OTHER_DTYPE_CHECKS = [check for check in SAMPLE_CHECKS if not is_in_the_dtype_that_serves(check)]
STRESS_CHECKS = [check for op in ops.values() for check in stress_checks(op)]


def small(seed=0):
    return Inputs(CPU, torch.float32, full_size=False, seed=seed)


def triton(op, **config):
    implementation = op.implementations["triton"]
    if config:
        implementation = replace(implementation, default=lambda *_: config)
    return Binding(op, implementation, INTERPRETER)


@pytest.mark.parametrize("check", SERVING_CHECKS, ids=lambda check: check.name)
def test_each_implementation_equals_its_reference(check):
    assert int(check.run().split()[0]) >= 2


@pytest.mark.parametrize("check", in_other_dtype("float32"), ids=lambda check: check.name)
def test_each_triton_kernel_equals_its_reference_within_float32s_tight_tolerance(check):
    assert int(check.run().split()[0]) >= 2


@pytest.mark.parametrize("check", in_other_dtype("bfloat16"), ids=lambda check: check.name)
def test_each_implementation_without_a_triton_kernel_equals_its_reference_in_bfloat16(check):
    assert int(check.run().split()[0]) >= 2


@pytest.mark.sweep(sample=8)
@pytest.mark.parametrize("check", in_other_dtype("float16"), ids=lambda check: check.name)
def test_each_implementation_equals_its_reference_in_float16(check):
    assert int(check.run().split()[0]) >= 2


@pytest.mark.slow
@pytest.mark.sweep(sample=24)
@pytest.mark.parametrize("check", STRESS_CHECKS, ids=lambda check: check.name)
def test_each_implementation_is_right_beyond_its_samples_and_its_default_configuration(check):
    assert check.run()


@pytest.mark.gpu
@pytest.mark.sweep(sample=4)
@pytest.mark.parametrize("name", ops)
def test_each_implementation_equals_its_reference_on_a_gpu(name):
    checks = list(value_checks(ops[name], torch.device("cuda", 0), full_size=not standin_cuda.is_active()))
    if standin_cuda.is_active():  # the interpreter cannot run Gluon, and the tests above have it run the other dtypes
        checks = [check for check in checks if check.name.endswith("bfloat16") and "hopper" not in check.name]
    with torch.cuda.stream(torch.cuda.Stream()):
        notes = [check.run() for check in checks if check.run]
    assert notes and all(notes)


@pytest.mark.parametrize("name", ops)
def test_each_op_states_its_cost_and_key(name):
    samples = list(ops[name].samples(small()))
    assert max(ops[name].cost(*sample.args).bytes for sample in samples) > 0
    assert all(Key.parse(str(key := ops[name].key(*sample.args))) == key for sample in samples)


def test_the_check_fails_a_wrong_implementation(monkeypatch):
    wrong = replace(linear.implementations["torch"], function=lambda x, weight, bias: x @ weight.T)
    monkeypatch.setitem(linear.implementations, "torch", wrong)
    with pytest.raises(AssertionError, match="5x40x24: output"):
        next(value_checks(linear, CPU)).run()


@pytest.mark.parametrize("seed", range(30))
def test_attention_is_right_for_any_layout_and_configuration(seed):
    rng = random.Random(seed)
    query_lens = [rng.choice([1, 1, rng.randint(2, 40)]) if seed % 3 else 1 for _ in range(rng.randint(1, 4))]
    seq_lens = [length + rng.choice([0, 31, 32, 33, rng.randint(0, 150)]) for length in query_lens]
    kv_heads, padding = rng.randint(1, 2), rng.randint(0, 3)
    shape = kv_heads * rng.choice([1, 3, 7, 8]), kv_heads, rng.choice([16, 40]), rng.choice([1, 3, 16, 64])
    binding = triton(attention, BLOCK_M=rng.choice([16, 64]), BLOCK_N=32, programs=rng.choice([1, 24, 40]))
    variant = Variant()
    if seed >= 12:
        window = rng.choice([0, 1, 5, 32, 33, 70, 100])
        variant = Variant(window, rng.choice([0.0, 2.0]), rng.random() < 0.5, not window)
    others = ["torch", *["native"] * Kernels(CPU, torch.float32).is_native]
    others += ["tma" if seed % 3 else "shared_prefix"] * (seed < 12)
    layout = query_lens, seq_lens, shape, padding, variant, rng.choice([0, 64, 100])
    for each in binding, *(Binding(attention, attention.implementations[name], INTERPRETER) for name in others):
        sample, same = (attention_sample(small(seed), *layout) for _ in range(2))
        assert_matches(attention, torch.float32, bound_call(each, sample)(), sample, same)


@pytest.mark.parametrize("seed", range(12))
def test_a_node_of_a_tree_attends_as_the_end_of_its_path_would(seed):
    rng = random.Random(seed)
    queries, page_size = rng.choice([2, 7, 40]), rng.choice([1, 3, 16])
    seq_lens = [queries + rng.choice([0, 30, 33, rng.randint(0, 100)]) for _ in range(rng.randint(1, 2))]
    variant = Variant(rng.choice([0, 0, 2, 33]), rng.choice([0.0, 2.0]), rng.random() < 0.5, tree=True)
    layout = [queries] * len(seq_lens), seq_lens, (4, 2, 16, page_size), rng.randint(0, 2), variant
    bindings = [triton(attention, BLOCK_M=16, BLOCK_N=32, programs=rng.choice([1, 40]))]
    for each in [*bindings, Kernels(CPU, torch.float32).bind(attention)]:
        sample, same = (attention_sample(small(seed), *layout) for _ in range(2))
        assert_matches(attention, torch.float32, out := bound_call(each, sample)(), sample, same)

    q, k_cache, v_cache, page_ids, rows, *_, scale, window, cap, sinks, _, _, _, tree = sample.args
    node, root = rng.randrange(queries), seq_lens[0] - tree.shape[1]
    path = torch.cat([torch.arange(root), root + (tree[node] >= 0).nonzero()[:, 0]])
    caches = (each[page_ids[rows[0], path // page_size], path % page_size][None] for each in (k_cache, v_cache))
    alone = (torch.tensor(each) for each in ([[0]], [0], [0, 1], [len(path)]))
    torch.testing.assert_close(out[node], attention(q[None, node], *caches, *alone, True, scale, window, cap, sinks)[0])


def test_attention_finds_requests_past_its_first_search_block():
    sample = attention_sample(small(), [2] + [1] * 259, [3] * 260, (1, 1, 16, 4))
    torch.testing.assert_close(triton(attention)(*sample.args), attention(*sample.args))


@pytest.mark.parametrize("splits", [1, 4])
def test_decode_attention_loads_each_key_and_value_once(splits):
    lengths = [70, 129, 300]
    sample = attention_sample(small(), [1, 1, 1], lengths, (8, 2, 16, 16), padding=1)
    launch = launches(triton(attention, BLOCK_M=16, BLOCK_N=64, programs=8 * splits), sample)[0]
    loaded = interpret(launch).loaded
    assert loaded["k_cache"] + loaded["v_cache"] == 2 * sum(lengths) * 2 * 16 * 4


def test_a_shared_prefix_is_loaded_once_for_a_team():
    sample = attention_sample(small(), [1] * 4, [130, 140, 150, 200], (4, 1, 16, 16), shared=128)
    found = launches(Binding(attention, attention.implementations["shared_prefix"], INTERPRETER), sample)
    assert sum(interpret(launch).loaded["k_cache"] for launch in found) == (128 + 2 + 12 + 22 + 72) * 16 * 4


def test_offsets_into_the_pool_pass_2_to_the_31():
    """The pool is never touched but for its last pages, so it takes no memory."""
    pages = 2**31 // (16 * 32) + 4
    pool = torch.empty(pages + 1, 16, 2, 16, dtype=torch.float16)
    slots = torch.arange(3, dtype=torch.int32) + (pages - 1) * 16
    qkv, cos_sin = torch.randn(3, 96).half(), torch.cat([torch.ones(3, 8), torch.zeros(3, 8)], 1)
    qkv[:, 64:] = qkv[:, 32:64]  # keys and values share the pool here
    q = triton(ops["rotary_cache"])(qkv, cos_sin, slots, pool, pool, None, None, 0.0)
    torch.testing.assert_close(pool[pages - 1, :3].flatten(1), qkv[:, 32:64])
    layout = [torch.tensor(each, dtype=torch.int32) for each in ([[pages - 1]], [0], [0, 3], [3])]
    args = q, pool, pool, *layout, False, 0.25
    torch.testing.assert_close(triton(attention)(*args), attention(*args), atol=2e-3, rtol=2e-3)


def test_the_interpreter_refuses_an_access_outside_the_arguments():
    stray = Sample("", (torch.ones(4, 16), torch.tensor([1 << 20], dtype=torch.int32), None))
    with pytest.raises(Exception, match="outside its arguments"):
        bound_call(triton(gather_rows), stray)()


def test_a_misaligned_argument_is_another_variant():
    found, index = [], torch.zeros(9, dtype=torch.int32)
    with divert(lambda launch: found.append(Launch.variant(launch))):
        for part in index[:1], index[:7], index[1:8]:
            triton(gather_rows)(torch.ones(4, 16), part, None)
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [((torch.float16, "auto", "flashinfer"), "needs a CUDA device")],
)
def test_a_choice_that_cannot_be_honoured_says_why(arguments, reason):
    with pytest.raises(InputError, match=reason):
        Kernels(CPU, *arguments).bind(attention)


def test_triton_can_be_chosen_in_bfloat16_on_a_cpu():
    assert Kernels(CPU, torch.bfloat16, "triton").bind(attention).default.name == "triton"


@pytest.mark.skipif(linear.implementations["fbgemm"].unsupported(CPU, torch.float32) is not None, reason="no FBGEMM")
@pytest.mark.parametrize(("scale", "packs"), [(0.02, True), (1e-7, False), (1e6, False)])
def test_without_a_compiler_weights_are_packed_only_when_float16_holds_them(scale, packs, monkeypatch):
    monkeypatch.setattr(library, "library", lambda dtype: "there is no compiler")
    weight = (small().normal(64, 32) * scale).bfloat16().float()
    assert (Kernels(CPU, torch.float32).adopt(linear, weight, "f")[0].default.name == "fbgemm") == packs
    assert Kernels(CPU, torch.float32).adopt(linear, small().normal(64, 32), "f")[0].default.name == "onednn"
    assert Kernels(CPU, torch.float32, "torch").adopt(linear, weight, "f")[1] is weight
