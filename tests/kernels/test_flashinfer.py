"""The adapters over the real FlashInfer. On stand-in CUDA, both ends of its supported range run, without kernels."""

import gc
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import standin_cuda
import standin_flashinfer
from support import Bench, assert_oracle, fixed, prompt_of, save_tiny
from support.latent import save_deepseek
from tritium import InputError
from tritium.compiler.graphs import capturer
from tritium.kernels.attention import flashinfer_backend as attention_flashinfer
from tritium.kernels.attention.op import Layout, Variant, attention, attention_sample
from tritium.kernels.catalog import ops
from tritium.kernels.mla import flashinfer_backend as latent_flashinfer
from tritium.kernels.mla.op import Mask, latent_attention, latent_sample
from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.runtime.registry import Inputs
from tritium.kernels.runtime.target import Target
from tritium.perf.check.ops import bound_call
from tritium.perf.driver import Driver

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore:Synchronization debug mode"),
    # Release 0.7 deprecates the only way to call MLA that release 0.6 has.
    pytest.mark.filterwarnings("ignore:.*MLA:DeprecationWarning"),
]

CUDA = torch.device("cuda", 0)
DTYPE = torch.float16
LOGPROB_TOLERANCE = 0.03  # for float16 against transformers' float32
STEPS = {"decode": ([1, 1, 1], [1, 16, 17]), "ragged": ([1, 20, 5], [9, 20, 32])}
# The op, its sampler and the sampler's shape. FlashAttention-3 has no kernel for heads of 192.
CASES = {
    "paged": (attention, attention_sample, (4, 2, 64, 4)),
    "paged, heads of 192": (attention, attention_sample, (4, 2, 192, 4)),
    "mla": (latent_attention, latent_sample, (2, 576, 512, 4)),
}


@pytest.fixture(scope="module", params=["oldest", "newest"], autouse=True)
def release(request, tmp_path_factory):
    if standin_cuda.is_active():
        with standin_flashinfer.imported(request.param, tmp_path_factory.mktemp("flashinfer")):
            yield
    elif request.param == "newest":
        pytest.skip("a GPU runs only the release that is installed")
    elif reason := attention_flashinfer.unsupported(CUDA, DTYPE):
        pytest.skip(reason)
    else:
        yield


@pytest.fixture(autouse=True)
def own_stream():
    """Run each test on a stream of its own, since the default stream cannot be captured."""
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
        torch.cuda.synchronize()


@contextmanager
def no_syncs():
    """Make torch raise wherever it would wait for the device to read or write a tensor."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def bind(op):
    return Binding(op, ops[op.name].implementations["flashinfer"], Target.of(CUDA))


def to_device(sample):
    """Return a sample that was made on the CPU, on the device."""
    args = tuple(arg.to(CUDA) if isinstance(arg, torch.Tensor) else arg for arg in sample.args)
    return sample._replace(args=args, layout=sample.layout._replace(k_cache=args[1]))


def make_sample(case, query_lens, seq_lens, padding=2):
    _, sampler, shape = CASES[case]
    return sampler(Inputs(torch.device("cpu"), DTYPE, full_size=False), query_lens, seq_lens, shape, padding=padding)


def assert_reference(op, got, sample):
    tolerance = op.tolerances[DTYPE]
    torch.testing.assert_close(got, op(*sample.args), atol=tolerance, rtol=tolerance, check_device=False)


def layout_of(query_lens, seq_lens, cache_shape, heads, bucketed):
    """Return the layout of a step that is only planned. Every key of it is on page 0."""
    cache = torch.empty(2, *cache_shape, dtype=DTYPE, device=CUDA)
    max_pages = cdiv(max(seq_lens), cache_shape[0])
    page_ids = np.zeros((len(seq_lens), max_pages), np.int32)
    uniform = max(query_lens) == 1
    lens = (np.array(query_lens), np.array(seq_lens))
    return Layout(*lens, page_ids, len(seq_lens), uniform, bucketed, cache, max_pages, heads=heads)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("case", CASES)
def test_a_step_gives_the_reference_without_a_sync(case, step):
    op = CASES[case][0]
    sample = make_sample(case, *STEPS[step])
    on_device = to_device(sample)
    binding = bind(op)
    with no_syncs():
        got = bound_call(binding, on_device)()
    assert_reference(op, got, sample)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("case", "variant"), [("paged", Variant(fp8=True)), ("mla", Mask(fp8=True))], ids=str)
def test_an_fp8_cache_gives_the_reference(case, variant, step):
    if case == "mla" and not attention_flashinfer.is_hopper(CUDA):
        pytest.skip("FlashInfer reads FP8 latents only on sm_90")
    op, sampler, shape = CASES[case]
    sample = sampler(Inputs(torch.device("cpu"), torch.bfloat16, full_size=False), *STEPS[step], shape, 2, variant)
    got = bound_call(bind(op), to_device(sample))()
    tolerance = op.tolerances[torch.bfloat16]
    torch.testing.assert_close(got, op(*sample.args), atol=tolerance, rtol=tolerance, check_device=False)


def test_fp8_latents_in_float16_are_refused():
    make = Inputs(torch.device("cpu"), torch.float16, full_size=False)
    sample = latent_sample(make, [1], [9], (2, 576, 512, 4), mask=Mask(fp8=True))
    with pytest.raises(InputError, match="only in bfloat16"):
        latent_flashinfer.FlashInferLatentAttention().prepare(to_device(sample).layout)


@pytest.mark.parametrize("step", STEPS)
def test_mla_gives_the_reference_on_the_backend_of_other_gpus(step, monkeypatch):
    monkeypatch.setattr(latent_flashinfer, "is_hopper", lambda device: False)
    sample = make_sample("mla", *STEPS[step])
    assert_reference(latent_attention, bound_call(bind(latent_attention), to_device(sample))(), sample)


@pytest.mark.parametrize("case", ["paged", "mla"])
def test_steps_that_are_queued_together_keep_their_own_plans(case):
    op = CASES[case][0]
    samples = [make_sample(case, [2, length], [9 + length, 20]) for length in range(1, 7)]
    binding = bind(op)
    on_device = [to_device(sample) for sample in samples]
    outputs = [bound_call(binding, sample)() for sample in on_device]
    for got, sample in zip(outputs, samples, strict=True):
        assert_reference(op, got, sample)


@pytest.mark.parametrize("case", ["paged", "mla"])
def test_a_graph_replays_a_new_plan_after_a_larger_bucket_has_come(case):
    op, _, shape = CASES[case]
    captured = to_device(make_sample(case, [1, 1, 1], [1, 16, 17]))
    binding = bind(op)
    graph = capturer(CUDA)(bound_call(binding, captured))

    larger = layout_of([1] * 2048, [1] * 2048, captured.layout.k_cache.shape[1:], shape[0], bucketed=True)
    binding.prepare(larger._replace(key=captured.layout.key))
    torch.cuda.empty_cache()

    sample = make_sample(case, [1, 1, 1], [20, 3, 14])
    for buffer, fresh in zip(captured.args, sample.args, strict=True):
        if isinstance(buffer, torch.Tensor):
            buffer.copy_(fresh)
    with no_syncs():
        binding.prepare(sample.layout._replace(k_cache=captured.layout.k_cache))
        got = graph.replay()
    assert_reference(op, got, sample)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "query_lens", "seq_len", "bucketed"),
    [
        pytest.param(32, 8, 128, [1] * 1024, 64, True, id="a decode bucket of 1024"),
        pytest.param(64, 8, 128, [1] * 512, 64, True, id="a decode bucket of 512 with 64 heads"),
        pytest.param(32, 1, 64, [1] * 1024, 64, True, id="a decode bucket with 32 heads to a group"),
        pytest.param(71, 1, 64, [1] * 256, 64, True, id="a decode bucket with 71 heads to a group"),
        pytest.param(64, 4, 192, [8], 66 * 1024, False, id="few queries whose keys are split most"),
        pytest.param(128, 8, 128, [1] * 2999 + [128], 128, False, id="many ragged requests with 128 heads"),
    ],
)
def test_the_largest_steps_fit_the_workspaces(heads, kv_heads, head_dim, query_lens, seq_len, bucketed):
    """FlashInfer's planner raises if a buffer is too small."""
    layout = layout_of(query_lens, [seq_len] * len(query_lens), (16, kv_heads, head_dim), heads, bucketed)
    attention_flashinfer.FlashInferAttention().prepare(layout)


def test_mla_plans_a_step_with_more_work_than_one_plan_holds():
    layout = layout_of([100] * 200, [4000] * 199 + [200_000], (64, 576), heads=128, bucketed=False)
    latent_flashinfer.FlashInferLatentAttention().prepare(layout)


def test_mla_in_several_plans_gives_the_reference(monkeypatch):
    monkeypatch.setattr(latent_flashinfer, "_MAX_PLAN_TOKENS", 7)
    sample = make_sample("mla", *STEPS["ragged"])
    binding = bind(latent_attention)
    assert_reference(latent_attention, bound_call(binding, to_device(sample))(), sample)
    assert len(binding.functions["flashinfer"].parts) == 4


def test_mla_takes_a_number_of_heads_that_does_not_divide_a_tile():
    """With 20 heads the first tile ends inside query 6, whose last key is the first of a tile of keys."""
    make = Inputs(torch.device("cpu"), DTYPE, full_size=False)
    sample = latent_sample(make, [10], [68], (20, 576, 512, 4), padding=2)
    assert_reference(latent_attention, bound_call(bind(latent_attention), to_device(sample))(), sample)


class CudaBench(Bench):
    """An engine on the device with FlashInfer's attention, whose free pages hold NaN."""

    def __init__(self, path, **options):
        defaults = {"device": "cuda", "dtype": "float16", "attention_backend": "flashinfer", "page_size": 4}
        Driver.__init__(self, {"model_path": path, "max_running_requests": 8, **defaults, **options})

    def planner(self, op):
        (binding,) = (binding for binding in self.core.runner.kernels.bound.values() if binding.op is op)
        return binding.functions["flashinfer"]


def assert_generates_as_transformers(bench, path, prompt_lens, num_tokens):
    prompts = [prompt_of(length, length) for length in prompt_lens]
    for prompt, result in zip(prompts, bench.run(prompts, fixed(num_tokens)), strict=True):
        assert len(result["output_ids"]) == num_tokens
        assert_oracle(path, prompt, result, tolerance=LOGPROB_TOLERANCE)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), head_dim=64)


@pytest.mark.parametrize(("graphs", "num_wrappers"), [(True, 5), (False, 1)])
def test_an_engine_plans_each_step_from_the_hosts_tables(llama, graphs, num_wrappers):
    bench = CudaBench(llama, disable_cuda_graph=not graphs, chunked_prefill_size=16, max_total_tokens=64)
    assert_generates_as_transformers(bench, llama, (21, 4, 9), 14)
    stats = bench.core.stats()
    assert stats["kernels"]["attention"] == "flashinfer"
    assert (stats["graph_replays"] > 0) == graphs
    assert len(bench.planner(attention).wrappers) == num_wrappers


@pytest.mark.slow
def test_an_engine_with_an_fp8_cache_answers_as_with_the_triton_kernel(llama):
    """In float16 many keys lie near a tie of FP8, so transformers in float32 is no oracle for their rounding."""
    prompts = [prompt_of(21), prompt_of(4, 1)]
    logprobs = {}
    for backend in "flashinfer", "triton":
        options = {"attention_backend": backend, "chunked_prefill_size": 16, "cuda_graph_max_bs": 2}
        bench = CudaBench(llama, kv_cache_dtype="fp8", max_total_tokens=64, **options)
        results = bench.run(prompts, fixed(3))
        stats = bench.core.stats()
        assert stats["kernels"]["attention"] == backend
        assert stats["graph_replays"] > 0
        logprobs[backend] = [[entry[0] for entry in result["meta_info"]["output_token_logprobs"]] for result in results]
    torch.testing.assert_close(logprobs["flashinfer"], logprobs["triton"], atol=LOGPROB_TOLERANCE, rtol=0)


def test_each_part_of_a_split_prefill_is_planned_again(llama):
    bench = CudaBench(llama, enable_pdmux=True, chunked_prefill_size=16, max_total_tokens=64)
    assert_generates_as_transformers(bench, llama, (4, 21, 9), 6)
    stats = bench.core.stats()
    assert stats["kernels"]["attention"] == "flashinfer"
    assert stats["steps"] > len(bench.core.records)  # only a prefill's last part has a record


def test_the_pool_is_sized_after_flashinfer_has_its_buffers(llama, monkeypatch):
    """Each wrapper takes 8 MiB. What else the engine allocates later is far less, but for cuBLAS's workspaces."""

    def held_bytes():
        torch._C._cuda_clearCublasWorkspaces()
        return torch.cuda.memory_allocated()

    def noting_held_bytes(device):
        at_sizing.append(held_bytes())
        return mem_get_info(device)

    at_sizing = []
    mem_get_info = torch.cuda.mem_get_info
    monkeypatch.setattr(torch.cuda, "mem_get_info", noting_held_bytes)
    gc.collect()
    bench = CudaBench(llama, chunked_prefill_size=16, max_total_tokens=64)
    assert abs(held_bytes() - at_sizing[-1] - bench.core.stats()["pool_bytes"]) < 1 << 20


def test_an_engine_plans_mla_for_the_requests_that_it_does_not_expand(tmp_path):
    path = save_deepseek(tmp_path, kv_lora_rank=512, qk_rope_head_dim=64, head_dim=64)
    bench = CudaBench(path, chunked_prefill_size=24, max_total_tokens=96)
    assert_generates_as_transformers(bench, path, (4, 9, 60), 8)
    stats = bench.core.stats()
    assert stats["kernels"]["latent_attention"] == "flashinfer"
    assert stats["kernels"]["expanded_attention"] == "triton"
    assert stats["graph_replays"] > 0


def test_mla_of_other_sizes_is_refused_at_start(tmp_path):
    with pytest.raises(InputError, match=r"FlashInfer needs a latent .* got \(32, 8\)"):
        CudaBench(save_deepseek(tmp_path))


def test_heads_of_other_sizes_are_refused_at_start(tiny):
    with pytest.raises(InputError, match=r"FlashInfer needs a head size among .* got 16"):
        CudaBench(tiny)
