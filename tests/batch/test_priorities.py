"""Priorities, preemption and longest-prefix-first change the order of requests, and never their answers."""

import numpy as np
import pytest

from support import Bench, assert_oracle, assert_same, fixed, prompt_of
from tritium.batch.limits import Limits
from tritium.batch.longest_prefix import MAX_OVERTAKES, WINDOW
from tritium.batch.params import SamplingParams
from tritium.batch.request import Request
from tritium.batch.scheduler import Scheduler
from tritium.errors import InputError

ON = {"enable_priority_scheduling": True}


def run_steps(bench, count):
    for _ in range(count):
        bench.step()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1, 2, 3, 4]),
        (ON, [2, 4, 1, 3, 0]),
        (ON | {"schedule_low_priority_values_first": True}, [3, 1, 2, 4, 0]),
        (ON | {"default_priority_value": 2, "schedule_policy": "lpm"}, [2, 4, 0, 1, 3]),
    ],
)
def test_the_most_urgent_starts_first_and_equals_keep_their_order(tiny, options, expected):
    bench = Bench(tiny, max_running_requests=1, **options)
    priorities = [None, 1, 5, -3, 5]
    jobs = [bench.submit(prompt_of(5, seed), fixed(2), priority=value) for seed, value in enumerate(priorities)]
    bench.finish()
    assert [jobs.index(job) for job in bench.results] == expected


@pytest.mark.parametrize(
    "shortage",
    [{"max_running_requests": 2}, {"max_total_tokens": 96}, {"max_running_requests": 2, "enable_pdmux": True}],
    ids=["rows", "pages", "rows with split prefill"],
)
def test_the_lowest_priority_is_preempted_and_resumes_with_the_same_tokens_and_logprobs(tiny, shortage):
    bench = Bench(tiny, **ON, **shortage)
    params = fixed(16, temperature=1, seed=3)
    (undisturbed,) = bench.run([prompt_of(30)], params, logprob_start_len=0)
    low = bench.submit(prompt_of(30), params, logprob_start_len=0, priority=0)
    middle = bench.submit(prompt_of(20, 1), fixed(16), priority=1)
    run_steps(bench, 4)
    urgent = bench.submit(prompt_of(40, 2), fixed(3), priority=50)
    run_steps(bench, 4)
    assert low.request.row is None and middle.request.row is not None and bench.scheduler.retractions == 1

    bench.finish()
    assert list(bench.results)[1] is urgent
    assert_same(bench.results[low], undisturbed)
    assert_oracle(tiny, prompt_of(20, 1), bench.results[middle])
    assert_oracle(tiny, prompt_of(40, 2), bench.results[urgent])


@pytest.mark.parametrize(
    ("options", "priority", "preempted"), [({}, 10, 0), ({}, 11, 3), ({"disable_priority_preemption": True}, 99, 0)]
)
def test_a_burst_preempts_in_one_step_if_the_difference_exceeds_the_threshold(tiny, options, priority, preempted):
    bench = Bench(tiny, max_running_requests=4, disable_overlap_schedule=True, **ON, **options)
    for count, value in (4, 0), (3, priority):
        for seed in range(count):
            bench.submit(prompt_of(5, seed), fixed(9), priority=value)
        bench.step()
    assert bench.scheduler.retractions == preempted


def test_nothing_is_preempted_if_that_would_not_free_enough_pages(tiny):
    bench = Bench(tiny, max_total_tokens=96, **ON)
    bench.submit(prompt_of(50), fixed(12), priority=50)
    bench.submit(prompt_of(4, 1), fixed(12), priority=0)
    run_steps(bench, 3)
    bench.submit(prompt_of(60, 2), fixed(2), priority=50)
    bench.finish()
    assert bench.scheduler.retractions == 0


def test_when_pages_run_out_the_lowest_priority_yields_even_if_it_is_the_oldest(tiny):
    bench = Bench(tiny, max_total_tokens=48, disable_priority_preemption=True, **ON)
    old = bench.submit(prompt_of(12), fixed(20), priority=0)
    bench.step()
    new = bench.submit(prompt_of(12, 1), fixed(20), priority=1)
    bench.finish()
    assert list(bench.results) == [new, old] and bench.scheduler.retractions == 1


def test_a_bad_or_unwanted_priority_is_refused(tiny):
    bench = Bench(tiny, abort_on_priority_when_disabled=True)
    for priority, cause in ("high", "priority must be"), (2**63, "priority must be"), (1, "enable_priority_scheduling"):
        with pytest.raises(InputError, match=cause):
            bench.submit([1], fixed(1), priority=priority)


def test_longest_prefix_first_keeps_the_prefixes_that_first_come_first_served_evicts(tiny):
    prompts = [prompt_of(40, index % 3) + prompt_of(3, 10 + index) for index in range(9)]
    cached_tokens = {}
    for policy in "fcfs", "lpm":
        bench = Bench(tiny, max_running_requests=1, max_total_tokens=48, schedule_policy=policy)
        results = bench.run(prompts, fixed(2))
        cached_tokens[policy] = sum(result["meta_info"]["cached_tokens"] for result in results)
        for prompt, result in zip(prompts, results, strict=True):
            assert_oracle(tiny, prompt, result)
    assert cached_tokens == {"fcfs": 0, "lpm": 6 * 40}


def lpm_scheduler(rows=1):
    return Scheduler(
        Limits(rows, max_len=32, chunk_size=32, page_size=4, vocab_size=9), [64], longest_prefix_first=True
    )


def add_request(scheduler, token, max_new_tokens=1, **fields):
    request = Request(np.full(9, token, np.int32), SamplingParams(max_new_tokens=max_new_tokens), **fields)
    scheduler.add(request)
    return request


def run_plan(scheduler):
    plan = scheduler.plan()
    scheduler.settle(plan, np.zeros(len(plan.rows), np.int64))


def test_a_request_without_a_cached_prefix_is_overtaken_a_bounded_number_of_times():
    scheduler = lpm_scheduler()
    add_request(scheduler, 1)
    run_plan(scheduler)
    stranger = add_request(scheduler, 2)
    for _ in range(MAX_OVERTAKES + 1):
        assert not stranger.finish_reason
        add_request(scheduler, 1)
        run_plan(scheduler)
    assert stranger.finish_reason


def test_only_the_head_of_a_long_queue_is_looked_at():
    scheduler = lpm_scheduler()
    requests = [add_request(scheduler, 1) for _ in range(3000)]
    run_plan(scheduler)
    assert sum(bool(request.page_keys) for request in requests) == WINDOW


@pytest.mark.parametrize(("priority", "gets_row"), [(0, True), (1, True), (-1, False)])
def test_a_batch_with_cached_prefixes_gives_a_row_to_a_later_call_unless_that_is_less_urgent(priority, gets_row):
    scheduler = lpm_scheduler(rows=2)
    for _ in range(5):
        add_request(scheduler, 1, max_new_tokens=9, group="batch")
    run_plan(scheduler)
    later = add_request(scheduler, 2, max_new_tokens=9, priority=priority)
    for _ in range(3):
        run_plan(scheduler)
    assert (later.row is not None) == gets_row == scheduler.retractions
