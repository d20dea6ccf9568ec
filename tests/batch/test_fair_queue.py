"""A call with many samples shares the rows with calls that come after it."""

import pytest

from support import Bench, assert_oracle, fixed, prompt_of
from tritium.engine.frontend.arguments import Arguments
from tritium.engine.frontend.call import Call


def start_call(bench, prompt, params):
    jobs = bench.input_processor.jobs(Arguments(None, params, prompt, return_logprob=True), stream=False)
    Call(None, None, bench.input_processor, jobs)
    for job in jobs:
        job.names = job.names[-1:]  # the bench submits them one by one, so they cannot share a name
        bench.start(job)
    return jobs


@pytest.mark.parametrize("options", [{}, {"disable_overlap_schedule": True}])
def test_a_small_request_finishes_before_any_of_1024_earlier_samples(tiny, options):
    bench = Bench(tiny, max_running_requests=4, **options)
    samples = start_call(bench, prompt_of(5), fixed(20, n=1024, temperature=1, seed=0))
    for _ in range(3):
        bench.step()
    (small,) = start_call(bench, prompt_of(6, 1), fixed(3))
    for _ in range(8):
        bench.step()
    assert list(bench.results) == [small]
    assert_oracle(tiny, prompt_of(6, 1), bench.results[small])
    assert bench.scheduler.retractions == 1

    bench.core.abort(samples[6:], "enough")
    bench.finish()
    for job in samples[:6]:
        assert len(bench.results[job]["output_ids"]) == 20
        assert_oracle(tiny, prompt_of(5), bench.results[job], greedy=False)
    assert not bench.scheduler.waiting.num_running


def test_single_requests_run_in_order_and_never_displace_each_other(tiny):
    bench = Bench(tiny, max_running_requests=1)
    jobs = [start_call(bench, prompt_of(5, seed), fixed(6 - seed))[0] for seed in range(4)]
    bench.finish()
    assert list(bench.results) == jobs
    assert bench.scheduler.retractions == 0
