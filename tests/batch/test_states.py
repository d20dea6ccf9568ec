"""The books of recurrent states, on a device whose state is simply the tokens that it has seen."""

import random
from collections import Counter, deque

import numpy as np
import pytest

from support import prompt_of
from tritium.batch.limits import DraftShape, Limits
from tritium.batch.params import SamplingParams
from tritium.batch.request import Request
from tritium.batch.scheduler import Scheduler
from tritium.batch.speculative.draft_length import DraftLengthPolicy
from tritium.batch.speculative.passes import PassPlanner
from tritium.kernels.speculative.accept import NOT_REACHED


def next_token(seen):
    return hash(seen) % 256


class Device:
    """Runs a step only when it must settle. Within one, every row reads before any writes."""

    def __init__(self, states=12, page_size=4, chunk=32, depth=0, pages=64, seed=0):
        draft, self.rng = DraftShape(depth, depth + 1, 1) if depth else None, random.Random(seed)
        self.limits = Limits(4, 64, chunk, page_size, 256, windows=(0, 2), recurrent=(1,), draft=draft)
        draft_policy = draft and DraftLengthPolicy(self.limits, [draft], [0.5], 1.0, 0.0)
        if draft_policy:
            draft_policy.choose = lambda candidates: draft if self.rng.random() < 0.7 else None
        self.scheduler = Scheduler(self.limits, [pages, states], draft_policy or None)
        self.next_pass = PassPlanner(self.scheduler.plan)
        self.allocator, self.queue = self.scheduler.allocators[1], deque()
        self.table, self.states, self.tokens, self.lengths = {}, {}, {}, {}

    def submit(self, prompt, count, **params):
        self.scheduler.add(request := Request(np.array(prompt, np.int32), SamplingParams(count, **params)))
        return request

    def step(self):
        if plan := self.next_pass():
            self.queue.append(plan)
        if self.queue and (len(self.queue) == 2 or not plan):
            self.settle()
        self.allocator.audit()
        for page in self.allocator.free[: self.allocator.num_free].tolist():
            self.states.pop(page, None)

    def settle(self):
        plan, size, writes, runs = self.queue.popleft(), self.limits.page_size, {}, []
        for row, _, tokens, length, _ in plan.admissions:
            self.tokens[row], self.lengths[row] = tuple(tokens.tolist()), length
            self.table = {place: page for place, page in self.table.items() if place[0] != row}
        for rows, columns, pages in plan.page_writes[1]:
            self.table.update(zip(zip(rows.tolist(), columns.tolist(), strict=True), pages.tolist(), strict=True))
        for row, count, samples in zip(plan.rows.tolist(), plan.query_lens, plan.logit_lens, strict=True):
            start, run = self.lengths[row], []
            assert not start or self.states[self.table[row, (start - 1) // size]] == self.tokens[row][:start]
            accepted = self.rng.randint(0, plan.draft.depth) if plan.draft else 0
            self.lengths[row] = stop = int(start + count + accepted)
            for _ in range(samples * (1 + accepted)):
                run.append(next_token(self.tokens[row]))
                self.tokens[row] += (run[-1],)
            writes[self.table[row, (last := (stop - 1) // size)]] = self.tokens[row][:stop]
            if last * size > start:
                writes[self.table[row, last - 1]] = self.tokens[row][: last * size]
            runs.append(run + [NOT_REACHED] * (plan.draft.depth - accepted) if plan.draft else [*run, 0][0])
        self.states |= writes
        self.scheduler.settle(plan, np.array(runs))

    def run(self, *prompts, count=3):
        requests = [self.submit(prompt, count) for prompt in prompts]
        for _ in range(2000):
            if self.scheduler.idle:
                self.scheduler.check_idle()
                return requests
            self.step()
        raise AssertionError("no progress")

    def hits(self, *prompts):
        return [request.cached_tokens for request in self.run(*prompts)]


@pytest.mark.parametrize(("length", "hit"), [(4, 0), (5, 4), (8, 4), (9, 8), (23, 20), (24, 20)])
def test_the_same_prompt_resumes_at_its_last_edge_even_in_one_batch(length, hit):
    assert Device().hits(*[prompt_of(length)] * 3) == [0, hit, hit]


def test_a_later_turn_resumes_in_the_earlier_answer():
    (first,) = (device := Device()).run(prompt_of(6), count=12)
    assert device.hits([*first.tokens, 1, 2, 3]) == [16]


def test_the_second_prompt_with_a_shared_beginning_leaves_a_snapshot_for_the_rest():
    prompts = [prompt_of(13) + prompt_of(9, seed) for seed in range(1, 5)]
    device = Device()
    assert [device.hits(prompt)[0] for prompt in prompts] == [0, 0, 12, 12]
    assert Device().hits(*prompts) == [0, 0, 12, 12]


def test_a_long_prompt_takes_no_state_for_the_pages_inside_a_chunk():
    (device := Device(states=64)).run(prompt_of(58), count=1)
    assert device.allocator.num_pages - device.allocator.num_free == 3  # at 28, 32 and 56


def test_two_states_a_request_are_enough_to_decode_side_by_side():
    device = Device(states=2 * 4 + 2)
    requests = device.run(*(prompt_of(3, seed) for seed in range(4)), count=40)
    assert not device.scheduler.retractions and all(len(request.tokens) == 43 for request in requests)


def test_any_load_finishes_and_every_step_starts_from_the_right_state():
    happened = Counter()
    for seed in range(60):
        pick = (rng := random.Random(seed)).choice
        size = pick([1, 3, 4])
        device = Device(pick([4, 5, 9, 30]), size, pick([1, 7, 32]), pick([0, 0, 1, 4]), 64 // size + 1, seed)
        requests = []
        for _ in range(14):
            stem = pick([prompt_of(30), *(each.tokens.tolist() for each in requests[-3:])])
            prompt = stem[: pick([40, rng.randint(1, 30)])] + prompt_of(rng.randint(0, 3), seed)
            stops = frozenset(range(0, 256, 9) if rng.random() < 0.5 else ())
            requests.append(device.submit(prompt, pick([0, 1, 6, 15]), stop_token_ids=stops))
            for _ in range(pick([0, 1, 2, 12])):
                device.step()
            if rng.random() < 0.2 and not (victim := pick(requests)).finish_reason:
                device.scheduler.finish(victim, {"type": "abort"})
            if rng.random() < 0.2:
                while device.queue:
                    device.settle()
                if device.scheduler.live.any() and not device.next_pass.passes:
                    device.scheduler.retract()
        device.run()
        for request in requests:
            ids = tuple(request.tokens.tolist())
            assert all(ids[i] == next_token(ids[:i]) for i in range(request.prompt_len, len(ids)))
        happened.update(hits=sum(bool(each.cached_tokens) for each in requests), back=device.scheduler.retractions)
    assert min(happened.values()) > 50, happened
