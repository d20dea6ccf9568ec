"""A costly request gets an answer or a quick 400, and others are served meanwhile."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tritium
from support import fixed, prompt_of
from support.memory import growing_by_less_than
from support.server import serving, until
from tritium.engine.frontend import result_sizes
from tritium.engine.frontend.prompt.long_texts import LongTexts
from tritium.server import wire

SCORED = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 128}


def assert_serves_others(site):
    assert site.ask("/health")[0] == 200
    status, answer = site.ask("/generate", {"text": "Hello", "sampling_params": fixed(4)})
    assert (status, len(answer["output_ids"])) == (200, 4)


@pytest.mark.parametrize(
    "body",
    [
        {"input_ids": prompt_of(1000), "sampling_params": fixed(1, n=1024)},
        {"input_ids": [prompt_of(1000)] * 100, "sampling_params": fixed(1)},
    ],
    ids=["samples", "prompts"],
)
def test_the_limit_on_logprobs_counts_every_sample_and_prompt(site, body):
    steps = site.stats()["steps"]
    with growing_by_less_than(200):
        status, answer = site.ask("/generate", body | SCORED)
    assert status == 400
    assert "the limit is 8388608" in answer["error"]["message"]
    assert site.stats()["steps"] == steps
    assert_serves_others(site)


def test_the_limit_on_hidden_states_counts_every_sample(site, monkeypatch):
    monkeypatch.setattr(
        result_sizes, "MAX_OUTPUTS", 3 * 10 * site.service.input_processor.result_widths["hidden_states"]
    )
    engine = site.service.engine
    assert len(engine.generate(None, fixed(1, n=3), input_ids=prompt_of(10), return_hidden_states=True)) == 3
    with pytest.raises(tritium.InputError, match="return_hidden_states"):
        engine.generate(None, fixed(1, n=4), input_ids=prompt_of(10), return_hidden_states=True)


def test_generated_logprobs_count_as_they_come(site, monkeypatch):
    monkeypatch.setattr(result_sizes, "MAX_LOGPROBS", 100)
    body = {"text": "a", "return_logprob": True, "top_logprobs_num": 5}
    assert site.ask("/generate", body | {"sampling_params": {"regex": "ab", "n": 4, "max_new_tokens": 99}})[0] == 200
    assert site.ask("/generate", body | {"sampling_params": fixed(6, n=4)})[0] == 400
    events = site.ask("/generate", body | {"sampling_params": fixed(6, n=4), "stream": True})[1]
    assert "the limit is 100" in events[-2]["error"]["message"]


def test_a_stream_with_the_most_and_longest_stop_strings_is_answered(site):
    stops = [f"{'a' * 4090}{i:06}" for i in range(256)]
    body = {"text": "a", "sampling_params": {"regex": "[ab]{100}", "max_new_tokens": 101, "stop": stops}}
    with ThreadPoolExecutor(1) as thread:
        streamed = thread.submit(site.ask, "/generate", body | {"stream": True})
        assert_serves_others(site)
        assert len(streamed.result(timeout=120)[1][-2]["text"]) == 100


def has_been_dropped(client):
    try:
        client.send(b" ")
    except ConnectionError:
        return True
    return False


@pytest.fixture
def impatient_site(roomy, monkeypatch):
    monkeypatch.setattr(wire, "UNREAD_SECONDS", 0.5)
    with serving(roomy) as site:
        yield site


def test_a_stream_that_is_never_read_loses_its_places_and_its_connection(impatient_site):
    site = impatient_site
    body = {"input_ids": prompt_of(100), "sampling_params": fixed(3900, n=2), "stream": True} | SCORED
    data = json.dumps(body).encode()
    head = f"POST /generate HTTP/1.1\r\nHost: 127.0.0.1:{site.port}\r\nContent-Type: application/json\r\n"
    steps = site.stats()["steps"]
    with socket.create_connection(("127.0.0.1", site.port)) as client:
        client.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        until(lambda: site.stats()["steps"] > steps)
        assert_serves_others(site)
        site.assert_idle()  # while the client is still connected
        until(lambda: has_been_dropped(client))


def test_a_listener_that_falls_behind_gets_its_backlog_at_once_and_lets_other_tasks_run(site):
    engine = site.service.engine

    async def read_late(count):
        stream = await engine.async_generate("a", fixed(count), stream=True, return_logprob=True)
        until(lambda: not engine._loop.call(lambda core: len(core.jobs)).result())
        await asyncio.sleep(0)
        results, turns = [], []
        async for result in stream:
            results.append(result)
            asyncio.get_running_loop().call_soon(lambda: turns.append(len(results)))
        return results, turns

    _, turns = asyncio.run(read_late(10))
    assert turns == list(range(1, 11))
    (merged,), _ = asyncio.run(read_late(100))
    whole = engine.generate("a", fixed(100))
    assert (merged["text"], merged["output_ids"]) == (whole["text"], whole["output_ids"])
    assert [token for _, token, _ in merged["meta_info"]["output_token_logprobs"]] == whole["output_ids"]


def test_long_prompts_leave_threads_for_short_ones(site, monkeypatch):
    encode, paused, may_go_on = LongTexts.encode, [], threading.Event()

    def paused_encode(self, text, adds_special):
        paused.append(None)
        assert may_go_on.wait(120)
        return encode(self, text, adds_special)

    monkeypatch.setattr(LongTexts, "encode", paused_encode)
    with ThreadPoolExecutor(6) as threads:
        answers = [threads.submit(site.ask, "/generate", {"text": "word " * 50000}) for _ in range(6)]
        until(lambda: len(paused) >= 4)
        assert_serves_others(site)
        may_go_on.set()
        assert [answer.result()[0] for answer in answers] == [400] * 6
