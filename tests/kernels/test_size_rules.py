"""The row kernels are defaults only where their predicted gain over cuBLAS exceeds the time model's error."""

import pytest
import torch

from tritium.kernels.catalog import ops
from tritium.kernels.linear import size_rules
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Key
from tritium.kernels.runtime.target import TARGETS
from tritium.kernels.runtime.tuning import Entry
from tritium.perf.explain.calls import predict_call
from tritium.perf.predicted.cases import Step
from tritium.perf.predicted.suite import shapes_only
from tritium.perf.predicted.work import WorkFinder
from tritium.perf.tune.predicted_run import gains_beyond_error

H100 = TARGETS["sm_90"]
CUDA = torch.device("cuda")
LIMITS = {
    "linear": size_rules.PLAIN,
    "gated_linear": size_rules.PLAIN,
    "normed_linear": size_rules.NORMED,
    "normed_linear gated": size_rules.NORMED_AND_GATED,
    "normed_qkv": size_rules.QKV,
}


def largest_products():
    """Yield the largest weight within each limit, with its fewest inputs and with its most."""
    for name, limits in LIMITS.items():
        for limit in limits:
            for inputs in (max(limit.min_inputs, 512), limit.max_inputs):
                padded_row_bytes = 2 << (inputs - 1).bit_length()
                outputs = int(limit.max_megabytes * 1e6 / padded_row_bytes) // 128 * 128
                yield name, limit.tokens, inputs, outputs


def sample_of(name, tokens, inputs, outputs):
    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    x = empty(tokens, inputs)
    args = [empty(outputs, inputs), None]
    if name.startswith("normed"):
        args = [x, empty(inputs), 1e-5, *args]
    if name.startswith("normed_linear"):
        args.append(name.endswith("gated"))
    if name == "normed_qkv":
        cache = empty(4, 16, 4, 128)
        args += [empty(tokens, 128), empty(tokens), cache, cache]
    return ops[name.split()[0]].realize(shapes_only(), x, *args)


def chosen_and_gains(name, tokens, inputs, outputs):
    """Return whether the row kernel is the default for a product, and whether its gain exceeds the error."""
    op = ops[name.split()[0]]
    sample = sample_of(name, tokens, inputs, outputs)
    binding = Kernels(CUDA, torch.bfloat16, target=H100).bind(op)
    rows = op.implementations["rows"]
    predictions = [predict_call(op, implementation, sample, H100) for implementation in (rows, binding.default)]
    fused, unfused = ({"time_us": prediction.us, "kernel_kind": prediction.kind} for prediction in predictions)
    return binding.choose(op.key(*sample.args)).implementation is rows, gains_beyond_error(fused, unfused)


@pytest.mark.slow
@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize("product", list(dict.fromkeys(largest_products())), ids=str)
def test_the_largest_products_within_the_limits_gain_beyond_the_error(product):
    assert chosen_and_gains(*product) == (True, True)


@pytest.mark.slow
@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize(
    "product",
    [("linear", 1, 4096, 4096), ("linear", 1, 14336, 4096), ("normed_linear gated", 1, 4096, 28672)],
    ids=str,
)
def test_llama_8b_keeps_cublas_where_the_gain_is_within_the_error(product):
    assert chosen_and_gains(*product) == (False, False)


@pytest.mark.slow
def test_a_layer_of_llama_1b_is_attention_and_four_products():
    chosen = []
    for call in WorkFinder(H100, {}).find(Step("llama-3.2-1b", (96,))).op_calls:
        if call.count >= 16:  # the number of layers
            op = call.binding.op
            key = op.key(*call.make_sample(shapes_only()).args)
            chosen.append(f"{op.name}/{call.binding.choose(key).implementation.name}")
    assert chosen == ["normed_qkv/rows", "attention/triton", "linear/rows", "normed_linear/rows", "linear/torch"]


def test_a_size_rule_gives_way_to_a_table_and_returns_when_that_is_stale():
    op = ops["linear"]
    cublas = op.implementations["torch"]
    key = Key("bfloat16 1024->1024", 1)

    def chosen(tables):
        return Binding(op, cublas, H100, [op.implementations["rows"]], tables).choose(key).implementation.name

    measured = Entry("torch", {}, cublas.source.digest, 1.0, "rows", 2.0)
    assert chosen({}) == "rows"
    assert chosen({"user": {key: measured}}) == "torch"
    assert chosen({"user": {key: measured._replace(default="torch")}}) == "torch"
    assert chosen({"user": {key: measured._replace(source="edited")}}) == "rows"


@pytest.mark.parametrize(
    "settings", [{"target": TARGETS["sm_80"]}, {"deterministic": True}, {"backend": "torch"}], ids=str
)
def test_no_size_rule_applies_on_another_gpu_under_deterministic_inference_or_with_a_named_backend(settings):
    kernels = Kernels(CUDA, torch.bfloat16, **{"target": H100} | settings)
    assert kernels.bind(ops["linear"]).choose(Key("bfloat16 1024->1024", 1)).implementation.name != "rows"
