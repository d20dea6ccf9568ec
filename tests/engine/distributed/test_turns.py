"""What decides who runs when and where, with no other process: prefill in parts, micro-batches, balance."""

import random

import numpy as np
import pytest
import torch

from support import Bench, assert_oracle, fixed, prompt_of
from tritium.batch.limits import Limits
from tritium.batch.micro_batches import PipelinePlanner
from tritium.batch.params import SamplingParams
from tritium.batch.request import Request
from tritium.batch.scheduler import Scheduler
from tritium.engine.distributed.rank.expert_balancer import balanced_places


def recording(bench):
    plans, launch = [], bench.core.runner.launch
    bench.core.runner.launch = lambda plan, allocators: plans.append(plan) or launch(plan, allocators)
    return plans


def test_decoding_goes_on_between_the_layers_of_a_long_prefill(dense):
    bench = Bench(dense, enable_pdmux=True, chunked_prefill_size=64, record=True)
    prompts, plans = [prompt_of(3), prompt_of(60, 1)], recording(bench)
    jobs = [bench.submit(prompts[0], fixed(8))]
    bench.step()
    jobs.append(bench.submit(prompts[1], fixed(2), logprob_start_len=0))
    bench.finish()
    steps = [(plan.tokens, plan.part) for plan in plans[1:7]]
    assert steps[::2] == [(1, (1, 1))] * 3 and steps[1::2] == [(60, (part, 3)) for part in (1, 2, 3)]
    for prompt, job in zip(prompts, jobs, strict=True):
        assert_oracle(dense, prompt, bench.results[job])
    assert not bench.core.stats()["compiles_after_start"]


@pytest.mark.parametrize("seed", range(4))
def test_prefill_in_parts_survives_aborts_flushes_shared_prefixes_and_retraction(dense, seed):
    bench = Bench(dense, seed, enable_pdmux=True, chunked_prefill_size=16, max_total_tokens=64)
    rng, plans, jobs = random.Random(seed), recording(bench), {}
    for _ in range(100):
        if (draw := rng.random()) < 0.25:
            prompt = prompt_of(rng.randint(1, 35), rng.randrange(2))
            jobs[bench.submit(prompt, fixed(rng.randint(1, 25)))] = prompt
        elif draw < 0.3 and bench.scheduler.requests:
            newest = bench.core.jobs.get(next(reversed(bench.scheduler.requests.values())))
            bench.core.abort(filter(None, [newest]), "aborted")
        elif draw < 0.32:
            with torch.inference_mode():
                bench.core.flush()
        bench.step()
    bench.finish()
    for job, prompt in jobs.items():
        assert_oracle(dense, prompt, bench.results[job])
    assert bench.scheduler.retractions and any(plan.part[1] > 1 for plan in plans)


def test_a_pipeline_s_steps_share_the_rows_and_starve_none():
    scheduler = Scheduler(Limits(rows=8, max_len=64, chunk_size=64, page_size=4, vocab_size=16), [128])
    for i in range(7):
        scheduler.add(Request(np.array([i], np.int32), SamplingParams(max_new_tokens=50)))
    plan_next = PipelinePlanner(scheduler, num_stages=3)
    scheduler.settle(plan_next(), np.arange(7, dtype=np.int32) + 8)
    in_flight = [plan_next() for _ in range(3)]
    assert [plan.rows.tolist() for plan in in_flight] == [[0, 1, 2], [3, 4, 5], [6]] and plan_next() is None
    assert [each.tolist() for each in in_flight[1].token_writes] == [[3, 4, 5], [1, 1, 1], [11, 12, 13]]
    for plan in in_flight:
        scheduler.settle(plan, np.zeros(len(plan.rows), np.int32))
    for _ in range(14):  # every step lands at once, so the first rows are always ready
        scheduler.settle(plan := plan_next(), np.zeros(len(plan.rows), np.int32))
    assert scheduler.known[:7].tolist() == [9] * 7


def test_balancing_evens_a_skewed_load_and_then_leaves_it():
    load, places = (10_000 / np.arange(8, 136)).astype(np.int64), np.arange(128)

    def peak(places):
        return np.bincount(places // 16, load).max() / (load.sum() / 8)

    new = balanced_places(places, load, 8)
    assert peak(places) > 3 and peak(new) < 1.06 and sorted(new) == list(places) and (new != places).sum() < 48
    assert (balanced_places(new, load, 8) == new).all() and (balanced_places(places, load * 0, 8) == places).all()
