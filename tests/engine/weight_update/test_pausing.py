"""Pausing, versions of the weights, and the sequence of calls that slime makes between two rollouts."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import tritium
from support import assert_oracle, fixed, oracle, prompt_of
from support.lora import save_adapter
from support.server import HELLO, serving, until
from tritium.errors import InputError

PROMPT = prompt_of(21)


def start(path, **options):
    return tritium.Engine(path, device="cpu", page_size=4, max_total_tokens=512, **options)


def stall_after(engine, num_steps):
    """Let the engine run this many more steps, and then none until it is paused. A tiny model would finish first."""

    def install(core):
        replica = core.replicas[0]
        last_step = core.steps + num_steps
        plan = replica.plan

        def stalling_plan():
            return plan() if core.steps < last_step else None

        def pause(mode):
            del replica.plan, core.pause
            core.pause(mode)

        replica.plan = stalling_plan
        core.pause = pause
        return last_step

    last_step = engine._loop.call(install).result()
    return lambda: until(lambda: engine.stats()["steps"] == last_step)


def ask(engine, **arguments):
    return engine.generate(None, fixed(12), input_ids=PROMPT, return_logprob=True, stream=True, **arguments)


def paused_mid_request(engine, mode, **arguments):
    """Return the stream of a request that has five tokens, on an engine that has been paused."""
    wait = stall_after(engine, 5)
    chunks = ask(engine, **arguments)
    wait()
    engine.pause_generation(mode)
    return chunks


@pytest.mark.parametrize("mode", ["abort", "retract", "in_place"])
def test_nothing_runs_during_a_pause_and_each_mode_treats_open_requests_its_way(tiny, mode):
    with start(tiny) as engine:
        early = paused_mid_request(engine, mode)
        late = ask(engine)
        assert engine.flush_cache() == (mode != "in_place")
        stats = engine.stats()
        assert stats["paused"] and stats["steps"] == 5 and bool(stats["pages_held"]) == (mode == "in_place")

        engine.continue_generation()
        results = [list(chunks)[-1] for chunks in (early, late)]
        assert [len(result["output_ids"]) for result in results] == [5 if mode == "abort" else 12, 12]
        for result in results:
            assert_oracle(tiny, PROMPT, result)
        with pytest.raises(InputError, match="did you mean 'in_place'"):
            engine.pause_generation("inplace")


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_request_that_waits_through_an_update_goes_on_with_the_new_weights_alone(tiny, newer, mode):
    with start(tiny, weight_version="1", enable_hierarchical_cache=True) as engine:
        chunks = paused_mid_request(engine, mode)
        engine.update_weights_from_disk(newer, weight_version="2")
        engine.continue_generation()
        chunks = list(chunks)

    assert [chunk["meta_info"]["weight_version"] for chunk in chunks] == ["1"] * 5 + ["2"] * 7
    ids = PROMPT + chunks[-1]["output_ids"]
    old, new = oracle(tiny, ids), oracle(newer, ids)
    for index, (logprob, token, _) in enumerate(chunks[-1]["meta_info"]["output_token_logprobs"]):
        expected = (old if index < 5 else new)[len(PROMPT) + index - 1]
        assert token == expected.argmax() and logprob == pytest.approx(float(expected[token]), abs=1e-4)


def test_paused_requests_outlast_a_release_of_memory_and_keep_their_adapters(tmp_path, tiny):
    adapters = {name: save_adapter(tmp_path / name, tiny, seed=seed) for seed, name in enumerate("ab")}
    with start(tiny, lora_paths=adapters, max_loras_per_batch=1) as engine:
        expected = [list(ask(engine, lora_path=name))[-1]["output_ids"] for name in "ab"]
        wait = stall_after(engine, 5)
        streams = [ask(engine, lora_path=name) for name in "ab"]
        wait()
        engine.pause_generation("in_place")
        engine.release_memory_occupation()
        engine.continue_generation()
        assert engine.stats()["waiting_requests"] == 2
        engine.resume_memory_occupation()
        assert [list(chunks)[-1]["output_ids"] for chunks in streams] == expected


def test_only_a_successful_update_that_names_a_version_changes_it(tiny, newer):
    with start(tiny) as engine:

        def version():
            return engine.encode("a")["meta_info"]["weight_version"]

        with pytest.raises(InputError, match="no_such"):
            engine.update_weights_from_tensor({"no_such": oracle(tiny, [1])}, weight_version="bad")
        with pytest.raises(InputError, match="weight_version"):
            engine.update_weights_from_disk(newer, weight_version=3)
        assert version() == "default"
        engine.update_weight_version("renamed")
        engine.update_weights_from_disk(newer)
        assert version() == "renamed"


def test_the_calls_that_slime_makes_between_two_rollouts(tiny, newer, pusher):
    params = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "max_new_tokens": 12, "stop": None, "stop_token_ids": None}
    params |= {"skip_special_tokens": False, "no_stop_trim": True, "spaces_between_special_tokens": False}
    rollout = {"input_ids": PROMPT, "sampling_params": params | {"sampling_seed": 0}, "return_logprob": True}

    def call(path, body=None):
        status, answer = site.ask(path, body)
        assert status == 200, answer
        return answer

    def num_open():
        (load,) = call("/v1/loads?include=core,disagg,queues")["loads"]
        return load["num_running_reqs"] + load["num_waiting_reqs"]

    with serving(tiny, enable_weight_updates=True) as site, ThreadPoolExecutor(1) as thread:
        call("/init_weights_update_group", pusher.open_group() | {"group_name": "weight_update_group"})
        wait = stall_after(site.service.engine, 5)
        unfinished = thread.submit(call, "/generate", rollout)
        wait()
        assert num_open() == call("/get_load")[0]["num_reqs"] == 1
        call("/abort_request", {"abort_all": True})
        assert num_open() == 0
        assert unfinished.result()["meta_info"]["finish_reason"]["type"] == "abort"
        assert_oracle(tiny, PROMPT, unfinished.result(), greedy=False)

        call("/pause_generation", {})
        waiting = thread.submit(call, "/generate", rollout)
        until(num_open)
        call("/health_generate")
        assert call("/flush_cache")["success"]
        tensors = pusher.push(newer)
        for half in slice(0, 7), slice(7, None):  # it sends the model in buckets
            bucket = {name: entries[half] for name, entries in tensors.items()}
            call("/update_weights_from_distributed", bucket | {"flush_cache": False, "weight_version": "1"})
        pusher.wait()
        assert not waiting.done()
        call("/continue_generation", {})

        assert_oracle(newer, PROMPT, waiting.result(), greedy=False)
        completion = call("/v1/completions", {"prompt": "a", "max_tokens": 1})
        labelled = [waiting.result()["meta_info"], completion["metadata"]]
        labelled += [call(path) for path in ("/get_weight_version", "/model_info", "/server_info")]
        assert {each["weight_version"] for each in labelled} == {"1"}
        assert call("/update_weight_version", {"new_version": "final"})["new_version"] == "final"
        assert call("/weight_version") == {"weight_version": "final"}
        call("/destroy_weights_update_group", {"group_name": "weight_update_group"})
        assert site.ask("/destroy_weights_update_group", {})[0] == 400
        site.assert_idle()


def test_a_paused_server_that_must_shut_down_fails_its_requests_at_once(tiny):
    with serving(tiny) as site, ThreadPoolExecutor(1) as thread:
        site.ask("/pause_generation", {"mode": "retract"})
        waiting = thread.submit(site.ask, "/generate", {"text": "a"})
        until(lambda: site.stats()["waiting_requests"])
        site.service.counts.drain(300)
        status, body = waiting.result(timeout=20)
        assert status == 503 and "shutting down" in body["error"]["message"]


def test_every_route_passes_its_priority_on(tiny):
    short = {"max_tokens": 1}
    bodies = {
        "/generate": {"text": "a", "sampling_params": fixed(1)},
        "/encode": {"text": "a"},
        "/v1/completions": {"prompt": "a", **short},
        "/v1/chat/completions": {"messages": HELLO, **short},
        "/v1/messages": {"messages": HELLO, **short},
        "/v1/responses": {"input": "a", "max_output_tokens": 1},
    }
    with serving(tiny, enable_priority_scheduling=True) as site, ThreadPoolExecutor(len(bodies)) as threads:
        site.ask("/pause_generation", {})
        answers = [
            threads.submit(site.ask, path, body | {"priority": index})
            for index, (path, body) in enumerate(bodies.items())
        ]
        until(lambda: site.stats()["waiting_requests"] + sum(answer.done() for answer in answers) == len(bodies))
        priorities = site.service.engine._loop.call(lambda core: [request.priority for request in core.jobs]).result()
        site.ask("/continue_generation", {})
        assert sorted(priorities) == list(range(len(bodies)))
        assert {answer.result()[0] for answer in answers} == {200}
