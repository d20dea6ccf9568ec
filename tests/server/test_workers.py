"""`tritium serve` with two frontend workers behaves as one server. The last test that uses it drains it."""

import json
import os
import signal
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import fixed
from support.lora import PROMPTS, assert_peft, save_adapter
from support.ranks import assert_gone, descendants
from support.server import Site, process, serving, until
from tritium.errors import EngineError
from tritium.server.processes import metric_totals, pool

pytestmark = pytest.mark.slow

ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}
SHORT = {"prompt": "abc", "max_tokens": 5, "ignore_eos": True}
CAPACITY = 8


def workers_of(server):
    return [pid for pid in descendants(server.pid) if b"processes.worker" in Path(f"/proc/{pid}/cmdline").read_bytes()]


@contextmanager
def frozen(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        until(lambda: all(") T " in Path(f"/proc/{pid}/stat").read_text() for pid in pids))
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


class OneWorker(Site):
    """Talks to one worker: the others are stopped until it has accepted the connection."""

    def __init__(self, port, pid, all_pids):
        self.port = port
        self.pid = pid
        self.other_pids = [other for other in all_pids if other != pid]

    def connect(self):
        connection = super().connect()
        with frozen(*self.other_pids):
            connection.request("GET", "/health")
            connection.getresponse().read()
        return connection

    def stats(self):
        return self.ask("/server_info")[1]["internal_states"][0]

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        return Counter({sample.name: sample.value for family in families for sample in family.samples})

    def has_every_place(self):
        return self.ask("/v1/completions", SHORT | {"n": CAPACITY, "max_tokens": 1})[0] == 200

    def wait_until_idle(self):
        until(self.has_every_place)
        stats = self.stats()
        assert stats["pages_free"] + stats["pages_cached"] == stats["pages_total"]


@pytest.fixture(scope="module")
def running(roomy):
    flags = ["--tokenizer-worker-num", 2, "--max-running-requests", 4, "--max-queued-requests", CAPACITY - 4]
    flags += ["--enable-metrics", "--enable-weight-updates", "--enable-lora", "--max-lora-rank", 4]
    with process("--model", roomy, "--served-model-name", "tiny", *flags) as (server, site):
        yield server, site.port


def each_worker(server, port):
    pids = workers_of(server)
    return [OneWorker(port, pid, pids) for pid in pids]


@pytest.fixture
def workers(running):
    first, second = each_worker(*running)
    first.wait_until_idle()
    return first, second


def count_requests(site):
    (stats,) = site.ask("/server_info")[1]["internal_states"]
    return stats["running_requests"] + stats["waiting_requests"]


def last_choice(connection):
    with closing(connection):
        return json.load(connection.getresponse())["choices"][0]


def test_a_response_that_one_worker_stored_is_continued_and_deleted_by_the_other(workers):
    first, second = workers
    stored = first.ask("/v1/responses", {"input": "Hello", "max_output_tokens": 4})[1]
    path = f"/v1/responses/{stored['id']}"
    assert second.ask(path) == (200, stored)
    follow_up = {"input": "Hello", "max_output_tokens": 4, "previous_response_id": stored["id"]}
    continued = second.ask("/v1/responses", follow_up)[1]
    assert continued["usage"]["input_tokens"] > 2 * stored["usage"]["input_tokens"] - 5
    with closing(second.connect()) as connection:
        connection.request("DELETE", path)
        assert connection.getresponse().status == 200
    assert first.ask(path)[0] == 404


def test_the_queue_is_one(workers):
    first, second = workers
    held = [worker.send("/v1/completions", ENDLESS | {"n": CAPACITY // 2}) for worker in workers]
    until(lambda: first.stats()["waiting_requests"] == CAPACITY - 4)
    assert [worker.ask("/v1/completions", SHORT)[0] for worker in workers] == [429, 429]
    held[0].close()
    until(lambda: second.ask("/v1/completions", SHORT | {"n": CAPACITY // 2})[0] == 200)
    held[1].close()


def test_a_rid_is_taken_on_every_worker_and_any_can_abort(workers):
    first, second = workers
    named = first.send("/v1/completions", ENDLESS | {"rid": "mine"})
    until(lambda: second.stats()["running_requests"])
    status, answer = second.ask("/v1/completions", SHORT | {"rid": "mine"})
    assert status == 400 and "has not finished" in answer["error"]["message"]
    assert second.ask("/abort_request", {"rid": "mine"})[0] == 200
    assert last_choice(named)["finish_reason"] == "abort"

    both = [worker.send("/v1/completions", ENDLESS) for worker in workers]
    until(lambda: first.stats()["running_requests"] == 2)
    assert first.ask("/abort_request", {"abort_all": True})[0] == 200
    assert [last_choice(connection)["finish_reason"] for connection in both] == ["abort", "abort"]


def test_metrics_are_the_sum_over_workers(workers):
    first, second = workers
    before = first.metrics()
    for worker in (first, second, second):
        worker.ask("/v1/completions", SHORT | {"stream": True})
    names = "num_requests_total", "prompt_tokens_total", "generation_tokens_total", "e2e_request_latency_seconds_count"
    for worker in workers:
        grown = worker.metrics() - before
        assert [grown[f"sglang:{name}"] for name in names] == [3, 9, 15, 3]


def test_an_adapter_is_loaded_and_unloaded_for_every_worker(workers, roomy, tmp_path):
    first, second = workers
    folder = save_adapter(tmp_path, roomy)
    assert first.ask("/load_lora_adapter", {"lora_name": "a", "lora_path": folder})[0] == 200
    assert [card["id"] for card in second.ask("/v1/models")[1]["data"]] == ["tiny", "tiny:a"]
    body = {"input_ids": PROMPTS[0], "sampling_params": fixed(4), "lora_path": "a", "return_logprob": True}
    assert_peft(roomy, folder, PROMPTS[0], second.ask("/generate", body)[1])
    assert second.ask("/unload_lora_adapter", {"lora_name": "a"})[0] == 200
    assert first.ask("/generate", body)[0] == 400


def test_a_pause_and_new_weights_hold_for_every_worker(workers, roomy):
    first, second = workers
    expected = second.ask("/generate", {"text": "a", "sampling_params": fixed(300)})[1]["output_ids"]
    stream = second.send("/generate", {"text": "a", "sampling_params": fixed(300), "stream": True}).getresponse()
    stream.readline()
    assert first.ask("/pause_generation", {"mode": "retract"})[0] == 200
    waiting = second.send("/v1/completions", SHORT)
    steps = second.stats()["steps"]
    until(lambda: second.stats()["waiting_requests"])
    update = {"model_path": f"{roomy}/.", "weight_version": "2"}
    assert first.ask("/update_weights_from_disk", update)[0] == 200
    assert second.ask("/model_info")[1]["model_path"] == update["model_path"]
    assert second.stats()["steps"] == steps

    assert second.ask("/continue_generation", {})[0] == 200
    assert last_choice(waiting)["finish_reason"] == "length"
    assert json.loads(stream.read().split(b"\n\n")[-3][5:])["output_ids"] == expected
    assert second.ask("/generate", {"text": "a", "sampling_params": fixed(1)})[1]["meta_info"]["weight_version"] == "2"


def test_a_worker_that_hangs_holds_up_neither_the_core_nor_the_other(workers):
    first, second = workers
    # The hidden states fill the socket to the worker at once.
    large = {"input_ids": [7] * 1500, "sampling_params": fixed(100, n=2), "return_hidden_states": True}
    assert second.ask("/pause_generation", {"mode": "in_place"})[0] == 200
    connection = first.send("/generate", large)
    until(lambda: second.stats()["waiting_requests"])
    other = Site(second.port)
    with frozen(first.pid):
        assert other.ask("/continue_generation", {})[0] == 200
        until(lambda: not count_requests(other))
        assert other.ask("/v1/completions", SHORT)[0] == other.ask("/metrics")[0] == 200
    assert [len(result["output_ids"]) for result in json.load(connection.getresponse())] == [100, 100]


def test_a_killed_worker_loses_only_its_own_requests_and_is_replaced(running, workers):
    first, second = workers
    lost = first.send("/v1/completions", ENDLESS | {"n": CAPACITY - 1, "rid": "lost", "stream": True}).getresponse()
    lost.readline()
    assert second.ask("/pause_generation", {"mode": "in_place"})[0] == 200
    kept = second.send("/v1/completions", ENDLESS | {"max_tokens": 100})
    until(lambda: count_requests(second) == CAPACITY)
    assert second.stats()["pages_held"]
    before = second.metrics()
    os.kill(first.pid, signal.SIGKILL)
    with pytest.raises(Exception, match=r"IncompleteRead|reset"):
        lost.read()
    assert Site(second.port).ask("/continue_generation", {})[0] == 200
    assert last_choice(kept)["finish_reason"] == "length"

    until(lambda: len(set(workers_of(running[0])) - {first.pid}) == 2)
    for worker in each_worker(*running):
        worker.wait_until_idle()
        assert worker.ask("/v1/completions", SHORT | {"rid": "lost"})[0] == 200
        assert worker.metrics()["sglang:num_requests_total"] > before["sglang:num_requests_total"]


def test_all_workers_fail_health_until_the_last_request_has_drained(running, workers):
    server, _ = running
    first, second = workers
    assert first.ask("/v1/completions", {"prompt": "a", "regex": "[0-9]"})[0] == 200  # which starts more processes
    children = descendants(server.pid)
    stream = first.send("/v1/completions", ENDLESS | {"max_tokens": 800, "stream": True}).getresponse()
    with frozen(server.pid):  # so that the request is still open below
        for pid in (server.pid, first.pid, second.pid):  # as systemd does
            os.kill(pid, signal.SIGTERM)
    until(lambda: second.ask("/health")[0] == 503)
    with frozen(server.pid):
        assert [worker.ask("/v1/completions", SHORT)[0] for worker in workers] == [503, 503]
    *_, last_chunk, end, _ = stream.read().split(b"\n\n")
    assert (json.loads(last_chunk[5:])["choices"][0]["finish_reason"], end) == ("length", b"data: [DONE]")
    assert server.wait(60) == 0 and "Traceback" not in server.stderr.read()
    assert_gone(children)


def test_if_the_cores_process_is_killed_open_requests_are_told_and_nothing_is_left(roomy):
    with process("--model", roomy) as (server, site):
        stream = site.send("/v1/completions", ENDLESS | {"regex": "a{3000}", "stream": True}).getresponse()
        children = descendants(server.pid)
        server.kill()
        assert b"the engine's process has ended" in stream.read().split(b"\n\n")[-3]
        assert_gone(children, seconds=20)


def test_a_hung_worker_is_killed_and_the_server_ends_if_no_other_starts(roomy, monkeypatch, caplog):
    def count_finished():
        (worker, *_) = site.pool.shared.metrics._workers
        samples = [sample for family in worker.latest for sample in family.samples]
        return sum(sample.value for sample in samples if sample.name == "sglang:num_requests_total")

    monkeypatch.setattr(pool, "_POLL_SECONDS", 0.05)
    gives_up = pytest.raises(EngineError, match="cannot be replaced: it ended with status 1")
    with gives_up, serving(roomy, tokenizer_worker_num=1) as site:
        assert site.ask("/v1/completions", SHORT)[0] == 200
        until(count_finished)  # though nobody has scraped
        site.service.engine.pause_generation("in_place")
        held = site.send("/v1/completions", ENDLESS)
        until(lambda: site.stats()["waiting_requests"])

        monkeypatch.setattr(pool, "_WORKER_MODULE", "absent_module")
        os.kill(site.pool.pids[0], signal.SIGSTOP)
        monkeypatch.setattr(pool, "_MAX_MISSED_POLLS", 2)
        monkeypatch.setattr(metric_totals, "ANSWER_SECONDS", 0.05)
        with closing(held), pytest.raises(ConnectionError):
            held.getresponse()
        until(lambda: site.service.draining and not site.stats()["waiting_requests"])
        site.assert_idle()
        assert count_finished() == 1
    endings = [message for message in caplog.messages if "another starts" in message]
    assert len(endings) == 3 and "stopped answering" in endings[0]
