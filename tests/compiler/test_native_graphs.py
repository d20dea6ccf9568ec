"""A CPU's graphs, with the torch code that a model file may put between the C++ kernels."""

import pytest
import torch
import torch.nn.functional as F

from support import Bench, assert_oracle, fixed, prompt_of, save_tiny
from tritium.compiler.inductor import fits_any_decode_size, inductor
from tritium.compiler.native_graphs import native_capturer, paused_recording, within_recording
from tritium.kernels.catalog import ops
from tritium.kernels.native import library
from tritium.kernels.runtime.registry import Key
from tritium.kernels.runtime.tuning import Entry, device_name, table_path, write_table

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(bool(library.unsupported(CPU, torch.float32)), reason="no native kernels here")


def in_place(h):
    scale, total = torch.tensor(1.0), torch.zeros_like(h)
    scale *= 0.5
    total[:, ::2] += h[:, ::2]
    return torch.add(h * scale, total, out=torch.empty_like(h))


def views(h):
    wide, mean = torch.broadcast_tensors(h.T.contiguous().T, h.mean(-1, keepdim=True))
    swapped = (wide - mean).unflatten(1, (2, -1)).transpose(1, 2).flatten(1)
    return swapped + (h.abs().view(torch.int32) & 0x7FFF0000).view(torch.float32)


def composites(h):
    return F.layer_norm(h, h.shape[1:]) + torch.einsum("ta,tb->ta", h, h.sigmoid()) / 99 + h.topk(2).values[:, 1:]


def by_value(h):
    (rows,) = torch.where(h[:, 0] > 0)
    return h.index_add(0, rows, h.index_select(0, rows) * 3)


REPLAYED = [in_place, views, composites]
CALLED = [
    by_value,
    lambda h: h - h.mean(-1).unsqueeze_(-1),
    lambda h: h + h[0, 0].item(),
    lambda h: h + h[0].tolist()[0],
]


@pytest.mark.parametrize("change", REPLAYED + CALLED)
def test_decode_steps_equal_eager_ones_and_run_no_python_unless_they_must(tiny, change):
    results, calls = [], []
    for eager in True, False:
        bench = Bench(tiny, disable_cuda_graph=eager)
        calls.clear()
        for layer in (layers := bench.core.runner.model.layers):
            layer.register_forward_hook(lambda _, args, out: calls.append(1) or (change(out[0]), out[1]))
        outputs = bench.run([prompt_of(9, 1), prompt_of(5, 2)], fixed(12))
        results.append([[each[:2] for each in out["meta_info"]["output_token_logprobs"]] for out in outputs])
    torch.testing.assert_close(results[1], results[0], atol=1e-5, rtol=0)
    assert len(calls) == len(layers) * (2 if change in REPLAYED else 12)


def test_graphs_hold_no_more_memory_for_more_layers(tmp_path):
    sizes = []
    for layers in 3, 6:
        experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 8, "hidden_size": 256}
        bench = Bench(save_tiny(tmp_path / str(layers), "Qwen3Moe", num_hidden_layers=layers, **experts))
        for layer in bench.core.runner.model.layers:
            layer.register_forward_hook(lambda _, args, out: (out[0].repeat(1, 64).mul(2)[:, :256], out[1]))
        with torch.profiler.profile(profile_memory=True) as profile:
            bench.run([prompt_of(2, i) for i in range(4)], [fixed(3 + i) for i in range(4)])
        sizes.append(sum(each.self_cpu_memory_usage for each in profile.key_averages()))
    assert 0 < sizes[1] < 1.1 * sizes[0]


def test_a_tables_torch_kernel_runs_between_native_ones(tiny, tmp_path):
    entry = Entry("torch", {}, ops["linear"].implementations["torch"].source.digest, 1.0, "native", 2.0)
    write_table(table_path(tmp_path, device_name(CPU), "linear"), {Key("float32 80->48", 1): entry}, {})
    bench = Bench(tiny, tuning_dir=tmp_path)
    assert_oracle(tiny, prompt_of(9), bench.run([prompt_of(9)], fixed(12))[0])
    assert bench.core.runner.kernels.chosen()["linear"] == "native+torch" and bench.core.runner.replays == 11


@pytest.mark.slow
@pytest.mark.parametrize(("num_rows", "is_launched"), [(3, True), (5000, False)])
def test_inductors_kernels_are_replayed_and_raise_their_errors(num_rows, is_launched):
    def look_up(table, ids):
        return table[ids] * 2

    table = torch.arange(320.0).view(10, 32)
    ids = torch.zeros(num_rows, dtype=torch.int64)
    compiled = torch.compile(look_up, backend=lambda *traced: within_recording(inductor(*traced)), dynamic=True)
    compiled(table, ids[:3].clone())  # for so few rows it has no threads, from which an error could not return

    def step():
        with paused_recording():
            return compiled(table, ids)

    graph = native_capturer(torch.float32)(step)
    graph.replay()
    parts, _ = graph.replay.args
    assert (parts[0].func == library.loaded(torch.float32).run) == is_launched

    ids[1] = 10
    with pytest.raises(RuntimeError, match="out of bounds"):
        graph.replay()
    ids.copy_(torch.arange(num_rows) % 10)
    assert torch.equal(graph.replay(), look_up(table, ids))


@pytest.mark.slow
@pytest.mark.parametrize(("special_size", "fits"), [(100, True), (5, False)])
def test_compiled_code_that_treats_a_decode_size_apart_serves_no_other_size(special_size, fits):
    verdicts = []

    def backend(graph, inputs):
        verdicts.append(fits_any_decode_size(inputs))
        return graph

    torch._dynamo.reset()
    x = torch.ones(9, 4)
    torch._dynamo.mark_dynamic(x, 0)
    torch.compile(lambda x: x + 1 if len(x) == special_size else x * 2, backend=backend, dynamic=False)(x)
    assert verdicts == [fits]
