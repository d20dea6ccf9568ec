import subprocess
import sys

import pytest
import torch

import standin_cuda
import tritium
from support import Bench, assert_oracle, fixed, prompt_of, save_tiny
from support.torch_layers import TorchLlama, plug_in, trace_only
from tritium.batch.limits import Limits
from tritium.batch.tables import Shape
from tritium.compiler.buckets import Buckets
from tritium.compiler.graphs import RecordedGraph
from tritium.kernels.runtime.launch import Launch, divert
from tritium.models.layers.mlp import GatedMLP
from tritium.perf.check.engine import engine_checks


@pytest.mark.parametrize("check", list(engine_checks(torch.device("cpu"))), ids=lambda check: check.name)
def test_the_whole_model_passes_its_gates(check):
    assert check.run()


@pytest.mark.parametrize(
    "fault",
    [lambda x: x * x.sum().item(), lambda x: x + torch.ones(x.shape[1]), lambda x: (torch._dynamo.graph_break(), x)[1]],
    ids=["host read", "tensor left on the CPU", "graph break"],
)
def test_the_meta_gate_catches(fault, monkeypatch):
    monkeypatch.setattr(GatedMLP, "forward", lambda self, x, context: fault(x))
    with pytest.raises(Exception, match=r"meta|graph_break"):
        list(engine_checks(torch.device("cpu")))[-1].run()


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_recording_rereads_buffers_bakes_in_scalars_and_refuses_host_reads(mode):
    with mode():
        buffer, factor = torch.ones(3), [2]
        graph = RecordedGraph(lambda: buffer[:2] * factor[0])
        buffer += 4
        factor[0] = 100
        assert graph.replay().tolist() == [10, 10]
        for read in (lambda: buffer[0].item(), lambda: bool(buffer[0]), lambda: buffer.nonzero()):
            with pytest.raises(RuntimeError, match="waits for the device"):
                RecordedGraph(read)


def test_every_step_fits_a_bucket_with_little_padding():
    buckets = Buckets(Limits(200, 4096, 8192, 16, 9), 256, 2048)
    for tokens in range(1, 2049):
        for requests in {1, min(tokens, 200)}:
            shape = buckets.fit(tokens, requests)
            assert shape in buckets.shapes() and shape.requests >= requests
            assert tokens <= shape.tokens <= max(tokens * 1.25, tokens + 15)
    assert buckets.fit(2049, 3) == Shape(2049, 3, False)


def test_a_tiny_model_matches_transformers_on_the_triton_path_under_replay(tiny_qwen3):
    bench = Bench(
        tiny_qwen3, kernel_backend="triton", chunked_prefill_size=20, max_total_tokens=56, max_running_requests=4
    )
    prompts = [prompt_of(25), prompt_of(25)[:14], prompt_of(5, 1)]
    results = bench.run(prompts, fixed(12), logprob_start_len=5)
    with torch.inference_mode():  # a small batch after a large one, with garbage left in every buffer
        buffers = bench.core.runner.lowering.buffers
        per_token = buffers.input_ids, buffers.positions, buffers.slots
        per_request = buffers.query_starts, buffers.seq_lens, buffers.rows, buffers.logit_tokens, buffers.logit_rows
        for buffer in (*per_token, *per_request):
            buffer.fill_(1 << 28)
        buffers.inputs["input_embeds"].fill_(torch.nan)
    prompts.append(prompt_of(25)[:11])
    results += bench.run(prompts[-1:], fixed(3))
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(tiny_qwen3, prompt, result)
    stats = bench.core.stats()
    assert stats["retractions"] and results[-1]["meta_info"]["cached_tokens"]
    assert stats["graph_replays"] == stats["steps"] and stats["compiles_after_start"] == 0
    assert {name for name, chosen in stats["kernels"].items() if chosen != "triton"} == {"linear"}
    assert set(stats["tuning"].values()) == {"default"}


@pytest.mark.parametrize("graphs", [True, False])
def test_no_prompt_length_or_batch_size_needs_a_new_kernel_variant(tiny, graphs):
    """The kernels that do arithmetic are only noted, not run; the variants do not depend on values."""
    bench = Bench(
        tiny, kernel_backend="triton", disable_cuda_graph=not graphs, disable_radix_cache=True, max_running_requests=12
    )
    bench.core.runner.decoding.sampler.run = _then_zeros(bench.core.runner.decoding.sampler.run)
    with divert(Launch.variant):
        for length in range(1, 71):
            bench.run([prompt_of(length)] * (1 + length % 12), fixed(2), return_logprob=False)
    assert bench.core.runner.compilations.total > 8
    assert bench.core.stats()["compiles_after_start"] == 0
    bench.core.runner.compilations.variants.clear()
    bench.core.runner.compilations.at_start = 0
    bench.run([prompt_of(3)], fixed(1))
    assert bench.core.stats()["compiles_after_start"] > 0


def _then_zeros(run):
    return lambda *args: run(*args).zero_()


@pytest.mark.slow
def test_compiled_layers_on_the_triton_path_are_replayed_and_nothing_compiles_after_start(tiny, monkeypatch):
    plug_in(monkeypatch, TorchLlama)
    trace_only(monkeypatch)
    options = {"kernel_backend": "triton", "max_running_requests": 4, "chunked_prefill_size": 80}
    with tritium.Engine(tiny, device="cpu", enable_torch_compile=True, **options) as engine:
        for length in 1, 70:
            prompts = [prompt_of(length + i, i) for i in range(1 + length % 4)]
            results = engine.generate(input_ids=prompts, sampling_params=fixed(2), return_logprob=True)
            for prompt, result in zip(prompts, results, strict=True):
                assert_oracle(tiny, prompt, result)
        stats = engine.stats()
    assert stats["compiled_layers"] == 2 and stats["graph_replays"] and stats["compiles_after_start"] == 0


COMPILE_ON_A_THREAD_THEN_TRAIN = """
import threading, torch
from tritium.compiler.regional import CompiledLayers

def compile_something():
    CompiledLayers("eager")
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))

thread = threading.Thread(target=compile_something)
thread.start()
thread.join()
torch.ones(2, requires_grad=True).sum().backward()
"""


@pytest.mark.skipif(torch.version.cuda is None, reason="only a CUDA build has the fault")
def test_a_backward_pass_works_after_the_thread_that_compiled_has_ended():
    assert subprocess.run([sys.executable, "-c", COMPILE_ON_A_THREAD_THEN_TRAIN]).returncode == 0


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"disable_cuda_graph": True}, {"kernel_backend": "torch"}])
def test_a_gpu_matches_transformers(tiny_qwen3, options):
    prompts = [prompt_of(30)[: 9 + i] + prompt_of(7 * i, i) for i in range(standin_cuda.sized(6, 3))]
    params = fixed(standin_cuda.sized(40, 14))
    limits = standin_cuda.sized({"max_total_tokens": 160}, {"max_total_tokens": 56, "max_running_requests": 4})
    with tritium.Engine(
        tiny_qwen3, dtype="float32", page_size=4, chunked_prefill_size=24, **limits, **options
    ) as engine:
        results = engine.generate(input_ids=prompts, sampling_params=params, return_logprob=True, top_logprobs_num=2)
        stats = engine.stats()
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(tiny_qwen3, prompt, result)
    assert stats["retractions"] and stats["compiles_after_start"] == 0
    assert bool(stats["graph_replays"]) == (not options)


@pytest.mark.gpu
def test_the_default_pool_leaves_room_for_the_largest_step(tmp_path):
    from tritium.perf.bench.workloads import with_model

    options = with_model({}, "qwen3-0.6b")
    if standin_cuda.is_active():  # a context so long that here too the pool takes all the memory that it may
        path = save_tiny(tmp_path, max_position_embeddings=1 << 20)
        options = {"model_path": path, "page_size": 64, "max_running_requests": 4, "chunked_prefill_size": 32}
    lengths = standin_cuda.sized([4096] * 4 + [32] * 252, [40, 3, 3, 3])
    num_tokens = standin_cuda.sized(8, 2)
    with tritium.Engine(**options) as engine:
        prompts = [prompt_of(length, i) for i, length in enumerate(lengths)]
        params = fixed(num_tokens, temperature=1, top_k=20, top_p=0.9)
        results = engine.generate(input_ids=prompts, sampling_params=params, return_logprob=True, logprob_start_len=0)
        assert {len(result["output_ids"]) for result in results} == {num_tokens}
        assert engine.stats()["compiles_after_start"] == 0
