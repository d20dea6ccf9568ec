import numpy as np
import pytest
import torch

from support import CONTEXT, Bench, assert_oracle, fixed, prompt_of, reference
from tritium.batch.cache.pages import LeakError
from tritium.batch.limits import Limits
from tritium.batch.params import SamplingParams
from tritium.batch.request import Request
from tritium.batch.scheduler import Scheduler


def cached(results):
    return [result["meta_info"]["cached_tokens"] for result in results]


def test_identical_prompts_in_one_batch_compute_their_prefix_once_and_free_it_once(tiny):
    bench, prompt = Bench(tiny, max_total_tokens=64), prompt_of(18)
    results = bench.run([prompt] * 4, fixed(5))
    assert cached(results) == [0, 16, 16, 16]
    assert bench.core.steps == 5
    others = [prompt_of(25, seed) for seed in (1, 2, 3)]
    for ids, result in zip([prompt] * 4 + others, results + bench.run(others, fixed(6)), strict=True):
        assert_oracle(tiny, ids, result)


@pytest.mark.parametrize(("length", "hit"), [(1, 0), (3, 0), (4, 0), (5, 4), (7, 4), (8, 4), (9, 8)])
def test_a_fully_cached_prompt_still_computes_its_last_token(tiny, length, hit):
    bench, prompt = Bench(tiny), prompt_of(length)
    bench.run([prompt], fixed(6))
    (again,) = bench.run([prompt], fixed(6))
    assert cached([again]) == [hit]
    assert_oracle(tiny, prompt, again)


def test_a_later_turn_hits_the_earlier_answer(tiny):
    bench, prompt = Bench(tiny), prompt_of(6)
    prompt += bench.run([prompt], fixed(11))[0]["output_ids"] + prompt_of(3, 1)
    (result,) = bench.run([prompt], fixed(3))
    assert cached([result]) == [16]
    assert_oracle(tiny, prompt, result)


def test_eviction_takes_the_least_recently_used_leaves(tiny):
    bench, (a, b, c) = Bench(tiny, max_total_tokens=40), (prompt_of(17, seed) for seed in range(3))
    hits = [cached(bench.run([prompt], fixed(1)))[0] for prompt in (a, b, a, c, a, b)]
    assert hits == [0, 0, 16, 0, 16, 4]


def test_a_hit_stops_before_the_first_position_that_was_asked_for(tiny):
    bench, prompt = Bench(tiny), prompt_of(30)
    bench.run([prompt], fixed(1))
    for start, hit in ((-1, 28), (30, 28), (13, 12), (12, 8), (0, 0)):
        (result,) = bench.run([prompt], fixed(2), logprob_start_len=start)
        assert cached([result]) == [hit]
        assert len(result["meta_info"]["input_token_logprobs"]) == (30 - start if start >= 0 else 0)
        assert_oracle(tiny, prompt, result)
    assert cached(bench.run([prompt], fixed(1), return_hidden_states=True)) == [0]


def test_salts_and_supplied_embeddings_are_part_of_the_key(tiny):
    bench, prompt = Bench(tiny, chunked_prefill_size=5), prompt_of(13)
    assert [cached(bench.run([prompt], fixed(1), cache_salt=salt))[0] for salt in (None, "a", "None", "", "a")] == [
        0,
        0,
        0,
        0,
        12,
    ]
    embeds = reference(tiny).get_input_embeddings()(torch.tensor(prompt))
    changed = embeds.clone()
    changed[5, 0] = changed[5, 0].nextafter(torch.tensor(9.0))
    results = [bench.run([None], fixed(4), input_embeds=each)[0] for each in (embeds, changed, embeds)]
    assert cached(results) == [0, 4, 12]
    assert_oracle(tiny, prompt, results[2])


@pytest.mark.parametrize("overlap", [True, False])
def test_retracted_and_chunked_requests_equal_undisturbed_ones(tiny, overlap):
    penalties = {"frequency_penalty": 0.7, "presence_penalty": 0.4, "repetition_penalty": 1.3, "logit_bias": {7: 2}}
    params = [fixed(30, temperature=1, top_p=0.9, seed=i, min_new_tokens=3, **penalties) for i in range(4)]
    prompts, asked = [prompt_of(9 + 4 * i, i) for i in range(4)], {"logprob_start_len": 0, "return_hidden_states": True}
    roomy = Bench(tiny)
    alone = [roomy.run([prompt], [own], **asked)[0] for prompt, own in zip(prompts, params, strict=True)]
    tight = Bench(tiny, max_total_tokens=72, chunked_prefill_size=5, disable_overlap_schedule=not overlap)
    for prompt, got, expected in zip(prompts, tight.run(prompts, params, **asked), alone, strict=True):
        assert got["output_ids"] == expected["output_ids"]
        assert cached([got]) == [0]
        assert_oracle(tiny, prompt, got, greedy=False)
        torch.testing.assert_close(
            got["meta_info"]["hidden_states"], expected["meta_info"]["hidden_states"], atol=1e-4, rtol=0
        )
    assert tight.scheduler.retractions >= 2


@pytest.mark.parametrize("steps", range(1, 8))
def test_an_abort_at_any_step_harms_no_neighbour_or_successor(tiny, steps):
    bench, prompt = (
        Bench(tiny, steps, chunked_prefill_size=6, max_total_tokens=48, max_running_requests=2),
        prompt_of(19),
    )
    victim, neighbour = bench.submit(prompt, fixed(9)), bench.submit(prompt[:13], fixed(9))
    for _ in range(steps):
        bench.step()
    bench.core.abort([victim], "test")
    bench.poison()
    (successor,) = bench.run([prompt], fixed(9))
    assert bench.results[victim]["meta_info"]["finish_reason"] == {"type": "abort", "message": "test"}
    assert_oracle(tiny, prompt, successor)
    assert_oracle(tiny, prompt[:13], bench.results[neighbour])


def test_steps_really_overlap_on_a_deferred_stream(tiny):
    bench, depths = Bench(tiny), []
    launch = bench.core.runner.launch
    bench.core.runner.launch = lambda *args: (depths.append(len(bench.replica.in_flight)), launch(*args))[1]
    bench.run([prompt_of(5)], fixed(20))
    assert max(depths) == 1 and sum(depths) > 10


def test_the_deferred_stream_exposes_a_packet_that_is_reused_too_early(tiny):
    bench = Bench(tiny)
    with torch.inference_mode():  # the lost packet leaves tables unwritten, and C++ would follow what they held
        bench.core.runner.lowering.tables.arena.zero_()
    bench.core.runner.uploader.host_packets = iter([next(bench.core.runner.uploader.host_packets)] * 99)
    with pytest.raises((AssertionError, IndexError)):
        assert_oracle(tiny, prompt_of(9), bench.run([prompt_of(9)], fixed(9))[0])


@pytest.mark.parametrize("pool", [32, 512])
def test_requests_that_fill_the_pool_or_the_context_finish(tiny, pool):
    bench, most = Bench(tiny, max_total_tokens=pool, chunked_prefill_size=16), min(pool, CONTEXT)
    prompts = [prompt_of(most - 1), prompt_of(most - 9, 1), prompt_of(most)]
    results = bench.run(prompts, [fixed(50), fixed(50), fixed(0)], logprob_start_len=0)
    assert [result["meta_info"]["finish_reason"] for result in results] == [
        {"type": "length", "length": n} for n in (1, 9, 0)
    ]
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(tiny, prompt, result)


def test_no_prefix_is_reused_with_the_radix_cache_off(tiny):
    bench = Bench(tiny, disable_radix_cache=True)
    assert cached(bench.run([prompt_of(20)] * 2, fixed(2))) == [0, 0]
    assert bench.core.stats()["pages_cached"] == 0


def test_pages_are_taken_in_every_group_or_rolled_back():
    scheduler = Scheduler(Limits(rows=2, max_len=32, chunk_size=32, page_size=4, vocab_size=9, windows=(0, 0)), [8, 8])
    scheduler.allocators[1].grow(np.array([1]), np.array([24]))
    scheduler.add(Request(np.zeros(12, np.int32), SamplingParams(max_new_tokens=1)))
    assert scheduler.plan() is None
    assert [allocator.num_free for allocator in scheduler.allocators] == [8, 2]
    scheduler.allocators[1].roll_back(np.array([1]), np.array([17]))
    assert scheduler.plan().query_lens.tolist() == [12]
    for allocator in scheduler.allocators:
        allocator.audit()


def test_a_lost_page_is_noticed(tiny):
    bench = Bench(tiny)
    bench.scheduler.allocators[0].num_free -= 1
    for check in bench.scheduler.check_idle, bench.scheduler.allocators[0].audit:
        with pytest.raises(LeakError):
            check()


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_positions_carry_the_delta_on_three_axes_and_slots_do_not(tiny, backend):
    bench = Bench(tiny, kernel_backend=backend, record=True)
    bench.submit(prompt_of(6), fixed(1)).request.switch_offset = 20
    bench.finish()
    positions = bench.core.runner.lowering.buffers.positions
    slots = bench.core.runner.lowering.buffers.slots
    assert positions[:, :16].tolist() == [[*range(20, 26), *[0] * 10]] * 3
    assert slots[0, :16].tolist() == [*range(6), *[-1] * 10]


@pytest.mark.parametrize("together", [True, False])
def test_an_overflow_does_not_reach_others_through_the_prefix_cache(tiny, together):
    bench, prompt = Bench(tiny, chunked_prefill_size=16), prompt_of(30)
    with torch.inference_mode():
        bench.core.runner.model.embed_tokens.weight[263] = torch.inf
    bad = bench.submit([*prompt[:9], 263], fixed(4))
    if not together:
        bench.finish()
        assert bench.core.stats()["pages_cached"] == 0
    asked = {"logprob_start_len": 9, "top_logprobs_num": 1}
    for result in (*bench.run([prompt] * 2, fixed(6), **asked), *bench.run([prompt] * 2, fixed(6), **asked)):
        assert len(result["output_ids"]) == len(result["meta_info"]["output_top_logprobs"]) == 6
        assert_oracle(tiny, prompt, result)
    assert cached([result]) == [8]
    assert bench.results[bad]["meta_info"]["finish_reason"]["type"] == "abort"
