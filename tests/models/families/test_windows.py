"""Sliding windows and LongRoPE under everything that the scheduler does."""

import random

import pytest
import torch

from support import TOLERANCE, Bench, assert_oracle, fixed, oracle, prompt_of, save_tiny


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("mistral"), "Mistral", sliding_window=9)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return save_tiny(
        tmp_path_factory.mktemp("gemma"),
        "Gemma3",
        sliding_window=6,
        layer_types=["sliding_attention", "full_attention"],
    )


@pytest.mark.parametrize("pool", [12, 16, 40])
def test_a_sequence_far_longer_than_the_pool_runs_in_one_window(local, pool):
    bench = Bench(local, max_total_tokens=pool, chunked_prefill_size=16)
    prompts = [prompt_of(70), prompt_of(30, 1)]
    for prompt, result in zip(prompts, bench.run(prompts, fixed(60), logprob_start_len=0), strict=True):
        assert len(result["output_ids"]) == 60
        assert_oracle(local, prompt, result)


def test_a_pool_smaller_than_a_window_bounds_the_context(local):
    with pytest.raises(ValueError, match="max_total_tokens"):
        Bench(local, max_total_tokens=8).submit(prompt_of(9), fixed(1))


def test_local_layers_hold_a_window_while_global_ones_hold_all(mixed):
    bench = Bench(mixed, disable_radix_cache=True)
    bench.submit(prompt_of(50), fixed(40))
    for _ in range(31):
        bench.step()
    held = {allocator.window: allocator.num_pages - allocator.num_free for allocator in bench.scheduler.allocators}
    assert held[0] == 20 and held[6] <= 4


@pytest.mark.parametrize("length", [22, 23, 24, 25])
def test_a_conversation_resumes_from_the_last_window_of_its_answer(mixed, length):
    bench, prompt = Bench(mixed), prompt_of(13)
    prompt += bench.run([prompt], fixed(length))[0]["output_ids"] + prompt_of(5, 1)
    (result,) = bench.run([prompt], fixed(4))
    assert result["meta_info"]["cached_tokens"] == (13 + length - 1) // 4 * 4
    assert_oracle(mixed, prompt, result)


def test_a_hit_stops_where_a_window_is_no_longer_cached(mixed):
    bench, prompt = Bench(mixed), prompt_of(13)
    prompt += bench.run([prompt], fixed(40))[0]["output_ids"][:20]
    (result,) = bench.run([prompt], fixed(4))
    assert result["meta_info"]["cached_tokens"] == 12  # the answer's early pages were freed; the prompt's are cached
    assert_oracle(mixed, prompt, result)


@pytest.mark.parametrize("seed", range(16))
def test_any_mix_of_requests_matches_the_oracle_and_balances(local, mixed, seed):
    rng, path = random.Random(seed), (local, mixed)[seed % 2]
    sizes = {"page_size": rng.choice([1, 4, 16]), "chunked_prefill_size": rng.choice([5, 16, 64])}
    bench, shared, jobs = (
        Bench(path, seed, seed % 4 > 1, max_total_tokens=rng.choice([80, 96]), **sizes),
        prompt_of(40),
        {},
    )
    for _ in range(60):
        if (action := rng.random()) < 0.2:
            prompt = shared[: rng.randint(0, 40)] + prompt_of(rng.randint(1, 12), rng.random())
            jobs[bench.submit(prompt, fixed(rng.randint(1, 25)), logprob_start_len=rng.choice([-1, -1, 0]))] = prompt
        elif action < 0.24 and jobs:
            bench.core.abort([rng.choice(list(jobs))], "")
        elif action < 0.26:
            with torch.inference_mode():
                bench.core.flush()
        bench.step()
    bench.finish()
    for job, prompt in jobs.items():
        assert_oracle(path, prompt, bench.results[job])
    stats = bench.core.stats()
    assert stats["pages_free"] + stats["pages_cached"] == stats["pages_total"]


@pytest.mark.parametrize("length", [20, 31, 32, 33])
def test_longrope_switches_where_transformers_does(tmp_path, length):
    factors = {"short_factor": [1.0 + i / 8 for i in range(6)], "long_factor": [2.0 + i for i in range(6)]}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.75, **factors}
    sizes = {"hidden_size": 96, "pad_token_id": None, "original_max_position_embeddings": 32}
    path = save_tiny(tmp_path, "Phi3", rope_parameters=rope, **sizes)
    bench, prompts = Bench(path, chunked_prefill_size=8), [prompt_of(length), prompt_of(length)[:17], prompt_of(60)]
    for prompt, result in zip(prompts, bench.run(prompts, [fixed(15), fixed(3), fixed(2)]), strict=True):
        for i, (logprob, token, _) in enumerate(result["meta_info"]["output_token_logprobs"]):
            expected = oracle(path, prompt + result["output_ids"][:i])[-1]
            assert abs(logprob - expected[token]) < TOLERANCE and logprob > expected.max() - TOLERANCE
        assert len(result["meta_info"]["output_token_logprobs"]) == len(result["output_ids"]) > 1
