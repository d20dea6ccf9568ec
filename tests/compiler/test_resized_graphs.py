"""A CPU's decode graphs that are derived from the recordings of larger steps."""

from functools import partial

import pytest
import torch

from support import Bench, fixed, prompt_of, save_tiny
from support.hybrids import save_hybrid
from support.latent import save_deepseek
from tritium.compiler.native_graphs import native_capturer
from tritium.compiler.resized_graphs import ResizedGraphs
from tritium.kernels.catalog import ops
from tritium.kernels.native import library
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.registry import Key
from tritium.kernels.runtime.tuning import Entry, device_name, table_path, write_table

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(bool(library.unsupported(CPU, torch.float32)), reason="no native kernels here")

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
# Each case's maker of a checkpoint, and its engine's options.
CASES = {
    "experts": (partial(save_tiny, family="Qwen3Moe", **EXPERTS), {}),
    "windows": (partial(save_tiny, family="Mistral", sliding_window=5), {}),
    "latents": (save_deepseek, {}),
    "delta rule": (partial(save_hybrid, family="Qwen3_5"), {}),
    "Mamba": (partial(save_hybrid, family="Mamba2"), {}),
    "integers": (partial(save_tiny, **WHOLE_BLOCKS), {"quantization": "int8"}),
    "bfloat16 and FP8 pages": (save_tiny, {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}),
}


def sizes_recorded_by_a_shrinking_batch(path, **options):
    """Check that decode steps of 8 tokens down to 1 give eager steps' bits. Return the sizes that ran in Python."""
    prompts = [prompt_of(3 + i, i) for i in range(8)]
    params = [fixed(4 + 2 * i, temperature=i % 2, seed=i) for i in range(8)]
    results = []
    for is_eager in True, False:
        bench = Bench(path, disable_cuda_graph=is_eager, chunked_prefill_size=128, **options)
        sizes_in_python = []
        layer = bench.core.runner.model.layers[0]
        layer.register_forward_hook(lambda _, args, out, sizes=sizes_in_python: sizes.append(len(args[0])))
        results.append([output["meta_info"]["output_token_logprobs"] for output in bench.run(prompts, params)])
    assert results[1] == results[0]
    return sizes_in_python[1:]  # after the prefill


def test_a_shrinking_batch_is_recorded_at_three_sizes_whatever_other_engines_have_loaded(tiny):
    library.loaded(torch.float32)
    library.loaded(torch.bfloat16)
    assert sizes_recorded_by_a_shrinking_batch(tiny) == [8, 7, 1]


@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize("case", CASES)
def test_other_kinds_of_layer_are_resized_too(tmp_path, case):
    save, options = CASES[case]
    assert sizes_recorded_by_a_shrinking_batch(save(tmp_path), **options) == [8, 7, 1]


@pytest.mark.parametrize(
    ("rows_of", "sizes", "num_recorded"),
    [
        (lambda n: slice(2 * n), [8, 7, 6, 2], 2),
        (lambda n: slice(2 * n), [7, 8, 6, 2], 2),
        (lambda n: slice(n), [7, 6, 8], 3),  # the buffers are too small
        (lambda n: slice(-n, None), [8, 7, 6, 5], 4),  # an address moves
        (lambda n: slice(n + 8), [8, 7, 6, 5], 4),
        (lambda n: slice((n + 1) // 2 * 2), [8, 6, 5], 3),
    ],
)
def test_a_step_is_derived_only_if_its_sizes_are_proportional_to_its_tokens(rows_of, sizes, num_recorded):
    x = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
    activate = Kernels(CPU, torch.float32).bind(ops["activation"])
    recorded = []

    def step(num_tokens):
        recorded.append(num_tokens)
        return activate(x[rows_of(num_tokens)], "relu", False)

    family = ResizedGraphs(native_capturer(torch.float32))
    graphs = {size: family.graph(size, lambda size=size: step(size)) for size in sizes}
    for size in sizes * 2:
        x.neg_()
        assert torch.equal(graphs[size].replay(), x[rows_of(size)].relu())
    assert len(recorded) == num_recorded


def test_a_size_for_which_a_table_names_another_kernel_is_recorded(tiny, tmp_path):
    entry = Entry("torch", {}, ops["linear"].implementations["torch"].source.digest, 1.0, "native", 2.0)
    write_table(table_path(tmp_path, device_name(CPU), "linear"), {Key("float32 80->48", 2): entry}, {})
    bench = Bench(tiny, tuning_dir=tmp_path, chunked_prefill_size=128)
    bench.run([prompt_of(3, i) for i in range(4)], [fixed(4 + 2 * i) for i in range(4)])
    assert bench.core.runner.kernels.chosen()["linear"] == "native+torch"
