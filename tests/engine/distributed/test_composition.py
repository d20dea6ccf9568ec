"""Pairs of the runner's parts: pipeline stages, split prefill, two-batch overlap, drafts and compiled layers."""

from itertools import pairwise

import pytest
import torch

from support import Bench, assert_oracle, fixed, prompt_of
from support.drafts import draft_at_random
from support.handover import paired
from support.media import WHISPER_BANNED, assert_matches, network, save_family, sound, whisper_inputs
from support.ranks import SMALL, assert_answers, ranked
from support.torch_layers import TorchLlama, plug_in, trace_only
from tritium.compiler.fused_layers import FusedLayers
from tritium.compiler.streams import DeferredStream, Stream
from tritium.engine.distributed.driver.remote_runner import RemoteRunner
from tritium.engine.frontend.arguments import Arguments
from tritium.engine.worker.runner import Runner
from tritium.perf.driver import Driver


@pytest.fixture
def plans(monkeypatch):
    """Every plan that an engine of this process launches."""
    launched = []
    for kind in Runner, RemoteRunner:

        def noting(runner, plan, allocators, launch=kind.launch):
            launched.append(plan)
            return launch(runner, plan, allocators)

        monkeypatch.setattr(kind, "launch", noting)
    return launched


def has_steps_between_parts(plans, is_such=lambda plan: True):
    """Whether some whole step ran in the middle of a split prefill."""
    return any(
        before.part[0] < before.part[1] and plan.part == (1, 1) and is_such(plan) for before, plan in pairwise(plans)
    )


@pytest.mark.slow
def test_split_prefill_and_two_batch_overlap_in_a_pipeline_with_expert_parallelism(moe, plans):
    """The first stage has two of the three layers, so a part may end exactly where the stage does."""
    with ranked(moe, tp_size=2, ep_size=2, pp_size=2, enable_two_batch_overlap=True, enable_pdmux=True) as engine:
        stats = assert_answers(engine, moe)
    assert stats["step_forms"]["halves"] and stats["step_forms"]["packed"] and has_steps_between_parts(plans)
    assert any(plan.part == (2, 3) and plan.tokens >= 32 for plan in plans)  # which is long enough for micro-batches


@pytest.mark.slow
def test_whisper_in_a_pipeline_with_split_prefill_and_two_batch_overlap(tiny_family, plans):
    path = tiny_family("Whisper")
    start = "<|startoftranscript|><|de|><|translate|><|notimestamps|>"
    prompts = [start, "<|startofprev|>" + "a b " * 9 + start]
    layout = {"tp_size": 2, "pp_size": 2, "enable_two_batch_overlap": True, "enable_pdmux": True}
    driver = Driver({"model_path": path, **SMALL, **layout, "max_total_tokens": 256, "logprobs_mode": "raw"})

    def submit(index, num_tokens):
        arguments = Arguments(prompts[index], fixed(num_tokens), audio_data=sound(index), return_logprob=True)
        (job,) = driver.input_processor.jobs(arguments, stream=False)
        return driver.start(job)

    try:
        jobs = [submit(0, 12)]
        while len(plans) < 3:  # until it decodes
            driver.step()
        jobs.append(submit(1, 3))
        with torch.inference_mode():
            while not driver.core.idle:
                driver.step()
                driver.core.drain()  # or the ranks' speed would decide whether a decode is ready between the parts
        stats = driver.core.stats()
    finally:
        driver.core.close()
    for index, job in enumerate(jobs):
        assert_matches(path, whisper_inputs(path, sound(index), prompts[index]), driver.results[job], WHISPER_BANNED)
    assert stats["step_forms"]["halves"] == 2 and has_steps_between_parts(plans)


@pytest.mark.slow
def test_every_stage_of_t5_has_the_embeddings_that_its_encoder_shares(tmp_path):
    path = save_family(tmp_path, "T5", feed_forward_proj="gated-gelu", tie_word_embeddings=False)
    with ranked(path, pp_size=2) as engine:
        result = engine.generate(None, fixed(6), input_ids=prompt_of(30), return_logprob=True)
    start = torch.tensor([[network(path).generation_config.decoder_start_token_id]])
    assert_matches(path, {"input_ids": torch.tensor([prompt_of(30)]), "decoder_input_ids": start}, result)


def test_the_host_tier_saves_no_page_of_a_prefill_that_has_layers_left(dense, plans, monkeypatch):
    """A request ends between the parts of a prefill whose prompt repeats its output, so both have the same keys."""
    options = {"enable_pdmux": True, "enable_hierarchical_cache": True, "chunked_prefill_size": 64}
    short = prompt_of(3)
    long = short + Bench(dense).run([short], fixed(12))[0]["output_ids"] + prompt_of(30, 1)
    monkeypatch.setattr(DeferredStream, "beside", lambda stream: Stream())  # copies run as early as they may
    bench = Bench(dense, **options)
    bench.submit(short, fixed(12))
    for _ in range(11):
        bench.step()
    job = bench.submit(long, fixed(2))
    bench.finish()
    assert_oracle(dense, long, bench.results[job])
    assert has_steps_between_parts(plans)

    bench.core.flush_device()
    (again,) = bench.run([[*long[:12], 7]], fixed(4))
    assert_oracle(dense, [*long[:12], 7], again)
    assert again["meta_info"]["cached_tokens"] == bench.core.stats()["cache_tiers"]["host"]["hit_tokens"] == 12


def test_a_decode_engine_splits_the_prefill_of_a_prompt_s_last_page(tiny, plans):
    with paired(tiny, enable_pdmux=True) as pair:
        prompts = [prompt_of(length, length) for length in (7, 43, 63, 83)]
        results, _ = pair.generate(None, [fixed(n) for n in (140, 5, 5, 5)], input_ids=prompts, return_logprob=True)
        assert pair.decode.stats()["cache_tiers"]["peer"]["hit_tokens"] == 4 + 40 + 60 + 80
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(tiny, prompt, result)
    assert has_steps_between_parts(plans)


@pytest.mark.slow
def test_drafts_are_verified_in_compiled_layers(tiny, drafters, monkeypatch):
    steps = []

    def noting(compiled, layer, carry, context, cache, call=FusedLayers.__call__):
        steps.append((len(carry[0]), context.tree is not None))
        return call(compiled, layer, carry, context, cache)

    monkeypatch.setattr(FusedLayers, "__call__", noting)
    plug_in(monkeypatch, TorchLlama)
    trace_only(monkeypatch, "aot_eager")
    options = {"enable_torch_compile": True, "disable_cuda_graph": True}
    bench = draft_at_random(Bench(tiny, **options, **drafters["eagle3 tree"]), none=0)
    steps.clear()
    prompts = [prompt_of(12, seed) for seed in range(3)]
    for prompt, result in zip(prompts, bench.run(prompts, [fixed(n) for n in (20, 30, 60)]), strict=True):
        assert_oracle(tiny, prompt, result)
    stats = bench.core.stats()
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"] and not stats["compiles_after_start"]
    # Each of the two layers ran compiled in every step, with chains and with trees.
    assert len(steps) == 2 * stats["steps"] and {has_tree for _, has_tree in steps} == {False, True}


def always_draft(replica):
    """Give every step that can have drafts the largest shape."""
    policy = replica.scheduler.draft_policy
    policy.choose = lambda candidates: policy.drafts[-1]


def accept_histogram_alone(path, prompt, num_tokens, options):
    """Wrong drafts change no token, so only their acceptance shows that a drafter has what it needs."""
    bench = Bench(path, **options)
    always_draft(bench)
    histogram = bench.run([prompt], fixed(num_tokens))[0]["meta_info"]["spec_accept_histogram"]
    assert sum(histogram[1:])
    return histogram


@pytest.mark.parametrize("kind", ["standalone", "eagle3 tree"])
def test_a_drafter_catches_up_with_a_split_prefill(tiny, drafters, plans, kind):
    prompts = [prompt_of(3), prompt_of(12, 1)]
    bench = Bench(tiny, enable_pdmux=True, chunked_prefill_size=16, record=True, **drafters[kind])
    always_draft(bench)
    jobs = [bench.submit(prompts[0], fixed(12))]
    bench.step()
    jobs.append(bench.submit(prompts[1], fixed(20)))
    bench.finish()
    assert has_steps_between_parts(plans, lambda plan: plan.draft)
    for prompt, job in zip(prompts, jobs, strict=True):
        assert_oracle(tiny, prompt, bench.results[job])
    histogram = bench.results[jobs[1]]["meta_info"]["spec_accept_histogram"]
    assert histogram == accept_histogram_alone(tiny, prompts[1], 20, drafters[kind])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("eagle3 tree", {"enable_pdmux": True}),
        ("standalone", {"tp_size": 2, "enable_two_batch_overlap": True}),
    ],
)
def test_speculation_in_a_pipeline(tiny, drafters, plans, kind, options):
    """The head reads hidden states from both stages, and only the last stage has a drafter."""
    prompt = prompt_of(12, 1)
    with ranked(tiny, pp_size=2, **drafters[kind], **options) as engine:
        engine._loop.call(lambda core: always_draft(core.replicas[0])).result()
        alone = engine.generate(None, fixed(20), input_ids=prompt)
        engine._loop.call(lambda core: draft_at_random(core.replicas[0])).result()
        stats = assert_answers(engine, tiny)
    assert alone["meta_info"]["spec_accept_histogram"] == accept_histogram_alone(tiny, prompt, 20, drafters[kind])
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]
    assert any(plan.draft and len(plan.grammar_entries) for plan in plans)
    assert stats["ranks"][0]["pool_bytes"] < stats["ranks"][-1]["pool_bytes"]
    assert any(plan.part[1] > 1 for plan in plans) if "enable_pdmux" in options else stats["step_forms"]["halves"]
