"""Recurrent hybrids, against transformers."""

import pytest

import tritium
from support import Bench, assert_oracle, fixed, prompt_of
from support.drafts import draft_at_random
from support.hybrids import HYBRIDS, save_hybrid
from support.ranks import SMALL, ranked
from tritium.perf.driver import Driver

FEW = dict.fromkeys(range(40, 43), 9.0)  # so that tokens recur, and guesses are often right


@pytest.fixture(scope="module")
def hybrids(tmp_path_factory):
    return {family: save_hybrid(tmp_path_factory.mktemp(family), family) for family in HYBRIDS}


def tree_drafter(tiny):
    """The drafter is another model, but a tree with all three likely tokens still has the right one."""
    shape = {"speculative_num_steps": 3, "speculative_eagle_topk": 3, "speculative_num_draft_tokens": 12}
    return {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": tiny, **shape}


def assert_all(path, prompts, results, greedy=True):
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(path, prompt, result, greedy)


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_matches_transformers_under_chunks_retraction_and_prefix_hits(hybrids, family):
    path, prompts = hybrids[family], [prompt_of(length, length) for length in (45, 1, 12, 23)]
    bench = Bench(path, chunked_prefill_size=18, max_total_tokens=112)
    assert_all(path, prompts, bench.run(prompts, fixed(20), logprob_start_len=0))
    assert bench.core.stats()["retractions"] or family == "Mamba2"  # without attention, no cache grows
    bench.run([prompts[0]], fixed(1))
    siblings = [[*prompts[0], 7, 8], [*prompts[0][:44], 9]]
    results = bench.run(siblings, fixed(5))
    assert_all(path, siblings, results)
    assert [each["meta_info"]["cached_tokens"] for each in results] == [44, 44]


@pytest.mark.parametrize(
    ("family", "is_tree", "page_size"), [("Qwen3Next", True, 4), ("FalconH1", False, 1), ("Lfm2", True, 4)]
)
def test_only_accepted_drafts_reach_the_state(hybrids, tiny, family, is_tree, page_size):
    path, prompts = hybrids[family], [prompt_of(length, length) for length in (9, 2, 20)]
    drafter = tree_drafter(tiny) if is_tree else {"speculative_algorithm": "NGRAM"}
    bench = draft_at_random(Bench(path, page_size=page_size, **drafter))
    results = bench.run(prompts, fixed(30, logit_bias=FEW))
    assert_all(path, prompts, results, greedy=False)
    assert 0 < bench.core.stats()["accepted_tokens"] < bench.core.stats()["drafted_tokens"]
    follow_ups = [[*prompt, *result["output_ids"], 5] for prompt, result in zip(prompts, results, strict=True)]
    assert_all(path, follow_ups, bench.run(follow_ups, fixed(2)))


@pytest.mark.parametrize("family", ["Qwen3_5", "FalconH1"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_triton_kernels_run_and_commit_in_graphs_and_compile_nothing_late(tmp_path, family, device):
    path = save_hybrid(tmp_path, family, **{"num_hidden_layers": 1} if family == "FalconH1" else {})
    options = {"kernel_backend": "triton", "max_running_requests": 2, "chunked_prefill_size": 6, "page_size": 4}
    options |= {"speculative_algorithm": "NGRAM", "speculative_num_steps": 2} if family == "Qwen3_5" else {}
    prompts = [[40, 41, 42] * 3, [40]]
    with tritium.Engine(
        path, device=device, dtype="float32", max_total_tokens=128, logprobs_mode="raw", **options
    ) as engine:
        if family == "Qwen3_5":
            engine._loop.call(lambda core: draft_at_random(core, none=0)).result()
        results = engine.generate(None, fixed(4, logit_bias={40: 30.0}), input_ids=prompts, return_logprob=True)
        stats = engine.stats()
    assert_all(path, prompts, results, greedy=False)
    assert stats["graph_replays"] == stats["steps"] and stats["compiles_after_start"] == 0
    assert {stats["kernels"][name] for name in ("recurrence", "causal_convolution", "gated_rms_norm")} == {"triton"}
    assert family != "Qwen3_5" or stats["accepted_tokens"]


@pytest.mark.slow
def test_every_stage_of_a_pipeline_commits_the_accepted_drafts_in_graphs(hybrids):
    path, prompts = hybrids["FalconH1"], [prompt_of(length, length) for length in (9, 2, 20)]
    options = {"pp_size": 2, "speculative_algorithm": "NGRAM", "speculative_num_steps": 2, "max_running_requests": 3}
    driver = Driver({"model_path": path, **SMALL, **options, "logprobs_mode": "raw"}, record=True)
    try:
        draft_at_random(driver)
        jobs = [driver.submit(ids, fixed(30, logit_bias=FEW), return_logprob=True) for ids in prompts]
        driver.finish()
        stats = driver.core.stats()
    finally:
        driver.core.close()
    assert_all(path, prompts, [driver.results[job] for job in jobs], greedy=False)
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
    assert stats["graph_replays"] == stats["steps"] and not stats["compiles_after_start"]


@pytest.mark.slow
def test_ranks_split_the_heads_and_a_norm_that_spans_them(tmp_path):
    path, prompts = save_hybrid(tmp_path, "Bamba"), [prompt_of(70), prompt_of(3, 1)]
    with ranked(path, tp_size=2, pp_size=2) as engine:
        assert_all(path, prompts, engine.generate(None, fixed(6), input_ids=prompts, return_logprob=True))


@pytest.mark.slow
def test_ranks_split_the_channels_of_a_short_convolution(hybrids):
    path, prompts = hybrids["Lfm2"], [prompt_of(70), prompt_of(3, 1)]
    with ranked(path, tp_size=2) as engine:
        assert_all(path, prompts, engine.generate(None, fixed(6), input_ids=prompts, return_logprob=True))


def test_a_short_convolution_runs_on_its_triton_kernel(hybrids):
    path, prompts = hybrids["Lfm2"], [prompt_of(7), prompt_of(1)]
    bench = Bench(path, kernel_backend="triton", chunked_prefill_size=6, disable_cuda_graph=True)
    assert_all(path, prompts, bench.run(prompts, fixed(2)))
    assert bench.core.stats()["kernels"]["causal_convolution"] == "triton"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_deterministic_inference": True, "kernel_backend": "triton"}, "excludes recurrent layers"),
        ({"speculative_num_draft_tokens": 65, "speculative_eagle_topk": 8}, "must be at most 64"),
        ({"json_model_override_args": {"hidden_act": "gelu"}}, "need hidden_act='silu'"),
        ({"json_model_override_args": {"mamba_n_groups": 3}}, "4 heads, 3 key heads"),
    ],
)
def test_what_cannot_work_is_refused_by_name(hybrids, tiny, options, message):
    with pytest.raises(tritium.InputError, match=message):
        Bench(hybrids["Bamba"], **(tree_drafter(tiny) if "speculative_eagle_topk" in options else {}) | options)


def test_a_recurrent_model_cannot_draft(hybrids, tiny):
    with pytest.raises(tritium.InputError, match="recurrent layers cannot draft"):
        Bench(tiny, speculative_algorithm="STANDALONE", speculative_draft_model_path=hybrids["Bamba"])
