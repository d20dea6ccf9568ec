"""Any order of submit, step, abort, flush, pause and retraction keeps the books and gives the right answers."""

from collections import Counter
from concurrent.futures import Future

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from support import Bench, assert_oracle, fixed, prompt_of
from support.drafts import draft_at_random, save_head
from support.hybrids import save_hybrid
from tritium.batch.cache.tiers.store import _Threads
from tritium.batch.scheduler import Scheduler

STEMS = [prompt_of(40, seed) for seed in range(2)]
PREEMPTING = {"enable_priority_scheduling": True, "priority_scheduling_preemption_threshold": 0}
ORDERS = [{}, PREEMPTING, {"schedule_policy": "lpm"}, PREEMPTING | {"schedule_policy": "lpm"}]

TIERS = st.fixed_dictionaries(
    {
        "enable_hierarchical_cache": st.just(True),
        "hicache_write_policy": st.sampled_from(["write_through", "write_back", "write_through_selective"]),
        "hicache_ratio": st.sampled_from([3, 0.4, 1]),
        "hicache_prefetch_threshold": st.just(1),
        "hicache_prefetch_timeout": st.just(60),
        "enable_kv_canary": st.sampled_from([False, False, True]),
    }
)


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize(
    "feature", ["nothing", *(pytest.param(name, marks=pytest.mark.slow) for name in ("drafts", "tiers", "states"))]
)
def test_the_ledger_balances_and_the_oracle_holds(tiny, drafters, tmp_path, monkeypatch, feature):
    # Hypothesis also draws the literals of whichever modules are imported, so its examples would vary with other tests.
    monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)
    # Storage answers at once, so that an example always runs the same way.
    monkeypatch.setattr(_Threads, "submit", lambda _, work: (future := Future(), future.set_result(work()))[0])
    preempt = Scheduler._preempt

    def count_preemptions(scheduler, preemption):
        before = scheduler.retractions
        may_go_on = preempt(scheduler, preemption)
        happened["preemptions"] += scheduler.retractions - before
        return may_go_on

    monkeypatch.setattr(Scheduler, "_preempt", count_preemptions)
    often_right = [drafters["standalone tree"], drafters["standalone"]]
    kinds = {"drafts": [*often_right, *drafters.values()], "tiers": [{}, {}, drafters["eagle tree"]]}
    kinds["nothing"] = [{}, {"enable_pdmux": True}]
    happened, has_tiers = Counter(), feature in ("tiers", "states")
    below = TIERS if has_tiers else st.just({})
    if feature == "states":
        tiny, head = save_hybrid(tmp_path / "model", "Bamba"), tmp_path / "head"
        tree = drafters["eagle tree"] | {"speculative_draft_model_path": save_head(head, tiny, 1)}
        kinds["states"] = [{}, {"max_mamba_cache_size": 4}, drafters["ngram"], tree | {"max_mamba_cache_size": 9}]
        below = below.map(lambda options: options | {"enable_kv_canary": False})

    class Machine(RuleBasedStateMachine):
        @initialize(
            seed=st.integers(0, 99),
            page_size=st.sampled_from([4, 1, 3]),
            chunk=st.sampled_from([7, 32, 1]),
            rows=st.sampled_from([4, 2]),
            record=st.booleans(),
            drafter=st.sampled_from(kinds[feature]),
            tiers=below,
            order=st.sampled_from(ORDERS),
        )
        def start(self, seed, page_size, chunk, rows, record, drafter, tiers, order):
            options = {"page_size": page_size, "chunked_prefill_size": chunk, "max_running_requests": rows, **order}
            options |= tiers | ({"hicache_storage_url": tmp_path / "pages"} if tiers and seed % 4 != 3 else {})
            self.bench, self.prompts = Bench(tiny, seed, record, max_total_tokens=48, **options, **drafter), {}
            if self.bench.scheduler.draft_policy:
                draft_at_random(self.bench, seed)

        @rule(
            stem=st.sampled_from(STEMS),
            shared=st.integers(1, 24),
            tail=st.integers(0, 5),
            count=st.sampled_from([14, 0, 1, 5, 19]),
            stops=st.booleans(),
            scored=st.sampled_from([-1, -1, 0, 1]),
            priority=st.integers(0, 3),
        )
        def submit(self, stem, shared, tail, count, stops, scored, priority):
            prompt = stem[:shared] + prompt_of(tail, len(self.prompts))
            params = fixed(count, stop_token_ids=list(range(0, 256, 5)) if stops else [])
            self.prompts[self.bench.submit(prompt, params, logprob_start_len=scored, priority=priority)] = prompt

        @rule(count=st.integers(1, 5))
        def step(self, count):
            for _ in range(count):
                self.bench.step()

        @precondition(lambda self: self.bench.core.jobs)
        @rule(pick=st.integers(0, 9), steps=st.sampled_from([1, 0, 2]))
        def abort(self, pick, steps):
            self.step(steps)
            if jobs := list(self.bench.core.jobs.values()):
                self.bench.core.abort([jobs[pick % len(jobs)]], "test")
                happened["aborts in flight"] += bool(self.bench.scheduler.closing.any())

        @precondition(lambda self: has_tiers and self.prompts)
        @rule(evicts=st.booleans())
        def repeat(self, evicts):
            self.bench.finish()
            self.flush(evicts)
            prompt = max(self.prompts.values(), key=len)
            self.prompts[self.bench.submit(prompt, fixed(5), logprob_start_len=-1)] = prompt

        @rule(evicts=st.sampled_from([True, False, True] if has_tiers else [False]))
        def flush(self, evicts):
            for allocator in self.bench.scheduler.allocators if evicts else ():
                allocator.evict(len(allocator.tree.unlocked))
            if not evicts:
                with torch.inference_mode():
                    self.bench.core.flush()

        @precondition(lambda self: self.bench.scheduler.live.any())
        @rule()
        def retract(self):
            with torch.inference_mode():
                self.bench.core.drain()
            if self.bench.scheduler.live.any() and not self.bench.scheduler.in_flight.any():  # as a prefill's parts are
                self.bench.scheduler.retract()

        @precondition(lambda self: self.bench.scheduler.live.any())
        @rule(mode=st.sampled_from(["retract", "in_place"]), flushes=st.booleans())
        @torch.inference_mode()
        def pause(self, mode, flushes):
            core = self.bench.core
            core.pause(mode)
            steps = core.steps
            self.step(2)
            self.submit(STEMS[0], 9, 1, 5, stops=False, scored=-1, priority=4)
            if flushes:
                assert core.flush() or mode == "in_place"
            assert core.steps == steps
            core.resume()
            happened["pauses"] += 1

        @precondition(lambda self: self.bench.scheduler.preemption)
        @rule(length=st.sampled_from([24, 3]), steps=st.sampled_from([3, 1, 6]))
        def overtake(self, length, steps):
            """Each request is more urgent than the last, and the third finds too few rows or pages."""
            for priority, stem in enumerate([*STEMS, STEMS[0][::-1]]):
                self.submit(stem, length, 1, 9, stops=False, scored=0, priority=priority)
                self.step(steps)

        @invariant()
        def each_page_has_one_owner(self):
            self.bench.poison()

        def teardown(self):
            if not hasattr(self, "bench"):
                return
            self.bench.finish()
            stats = self.bench.core.stats()
            assert stats["pages_free"] + stats["pages_cached"] == stats["pages_total"]
            assert not self.bench.core.job_table.by_name and not self.bench.scheduler.stops.any()
            for job, prompt in self.prompts.items():
                result = self.bench.results[job]
                assert result["meta_info"]["finish_reason"].get("message", "test") == "test"
                assert_oracle(tiny, prompt, result)
                happened["hits"] += result["meta_info"]["cached_tokens"] > 0
            if tiers := stats["cache_tiers"]:
                self.bench.core.close()
                assert tiers["host"]["pages_free"] + tiers["host"]["pages_cached"] == tiers["host"]["pages_total"]
                assert not tiers["storage"]["errors"]
                happened.update({name: own["hit_tokens"] for name, own in tiers.items()})
            happened.update(retractions=stats["retractions"], replays=stats["graph_replays"])
            happened.update(
                accepted=stats["accepted_tokens"], rejected=stats["drafted_tokens"] - stats["accepted_tokens"]
            )

    limits = {"max_examples": 30 if feature == "states" else 60, "stateful_step_count": 40, "deadline": None}
    run_state_machine_as_test(
        Machine, settings=settings(**limits, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
    )
    assert min(happened[name] for name in ("aborts in flight", "hits", "retractions", "replays")) >= 5, happened
    assert happened["preemptions"] >= 3 and happened["pauses"] >= 3, happened
    wanted = {"drafts": ("accepted", "rejected"), "tiers": ("host", "storage"), "states": ("host",)}.get(feature, ())
    assert all(happened[name] > 50 for name in wanted), happened
