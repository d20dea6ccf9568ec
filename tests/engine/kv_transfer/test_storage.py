"""Pages outlive an engine, and whatever happens to storage costs a recomputation and nothing else."""

import errno
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import redis

import tritium
from support import assert_oracle, fixed, prompt_of, save_tiny
from support.drafts import save_twin
from support.server import free_port, until
from tritium.batch.cache.tiers import storage, store
from tritium.batch.cache.tiers.storage import FileStorage

SAMPLE = Path(__file__).with_name("format-1")
PROMPT, PAGE_BYTES = prompt_of(41), 64 + 2 * 2 * 4 * 2 * 16 * 4


def start(path, url, **more):
    options = {"device": "cpu", "page_size": 4, "max_total_tokens": 256, "hicache_prefetch_threshold": 8}
    options |= {"enable_hierarchical_cache": True, "hicache_storage_url": url, "hicache_prefetch_timeout": 60}
    return tritium.Engine(path, **options | more)


def ask(engine, path, prompt=PROMPT):
    """Its cached tokens. Afterwards only storage has its pages."""
    result = engine.generate(None, fixed(3), input_ids=prompt, return_logprob=True)
    assert_oracle(path, prompt, result)
    assert engine.flush_cache() and len(result["output_ids"]) == 3
    assert_balanced(engine)
    return result["meta_info"]["cached_tokens"]


def assert_balanced(engine):
    until(lambda: engine._loop.call(lambda core: core.idle).result())
    for pool in (stats := engine.stats()), stats["cache_tiers"]["host"]:
        assert pool["pages_free"] + pool["pages_cached"] == pool["pages_total"]


def once(path, url, **more):
    with start(path, url, **more) as engine:
        return ask(engine, path)


def figures(engine):
    return engine.stats()["cache_tiers"]["storage"]


def in_order(folder):
    """A prefix's first page is the newest."""
    return sorted(folder.glob("*/*.kv"), key=lambda each: -each.stat().st_mtime_ns)


class Redis:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"redis://:hunter2@127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)

    def start(self):
        flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--requirepass", "hunter2"]
        self.process = subprocess.Popen(["redis-server", *flags], cwd=self.folder, stdout=subprocess.DEVNULL)
        until(self.listens)

    def listens(self):
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.port))

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def server(tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server")
    (server := Redis(tmp_path)).start()
    yield server
    server.stop()


@pytest.fixture(params=["file", "redis"])
def url(request, tmp_path):
    return request.getfixturevalue("server").url if request.param == "redis" else str(tmp_path / "kv")


def test_a_prefix_survives_a_restart_and_is_read_once_for_many(tiny, url):
    with start(tiny, url) as engine:
        engine.generate(None, fixed(3), input_ids=PROMPT)
    with start(tiny, url) as engine:
        prompts = [[*PROMPT[:40], token] for token in range(5)]
        results = engine.generate(None, fixed(3), input_ids=prompts, return_logprob=True)
        for prompt, result in zip(prompts, results, strict=True):
            assert_oracle(tiny, prompt, result)
        assert [each["meta_info"]["cached_tokens"] for each in results] == [40] * 5
        assert_balanced(engine)
        assert figures(engine) == {"hit_tokens": 40, "bytes_read": 10 * PAGE_BYTES, "bytes_written": 0, "errors": 0}
        assert sum(each["hit_tokens"] for each in engine.stats()["cache_tiers"].values()) == 200


def test_only_a_gain_of_the_threshold_is_read(tiny, tmp_path):
    assert [once(tiny, tmp_path, hicache_prefetch_threshold=each) for each in (1, 41, 40)] == [0, 0, 40]


def test_write_back_stores_what_the_device_evicts(tiny, tmp_path):
    with start(tiny, tmp_path, hicache_write_policy="write_back", max_total_tokens=44) as engine:
        for prompt in PROMPT, prompt_of(41, 1):
            engine.generate(None, fixed(3), input_ids=prompt)
    assert len(in_order(tmp_path)) == 10 and once(tiny, tmp_path) == 40


def test_windows_and_a_drafter_resume_from_storage(tmp_path):
    path = save_tiny(tmp_path / "m", "Gemma3", sliding_window=7, layer_types=["sliding_attention", "full_attention"])
    more = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": path, "enable_kv_canary": True}
    assert [once(path, tmp_path / "kv", **more) for _ in range(2)] == [0, 40]


def test_pages_of_other_cache_groups_never_hit(tmp_path):
    """A context within the window leaves the fallback one group, so the drafter's gets the second group's number."""
    path = save_tiny(tmp_path / "m", "Gemma3", sliding_window=64, layer_types=["sliding_attention", "full_attention"])
    more = {"model_impl": "transformers", "speculative_algorithm": "STANDALONE"}
    more["speculative_draft_model_path"] = save_tiny(tmp_path / "d", "Llama", num_hidden_layers=1)
    assert [once(path, tmp_path / "kv", context_length=each, **more) for each in (60, 160, 150)] == [0, 0, 40]
    assert len(in_order(tmp_path / "kv")) == 10 * (2 + 3)


def test_other_weights_settings_or_salt_never_hit(tiny, tmp_path):
    once(tiny, folder := tmp_path / "kv")
    shutil.copytree(tiny, path := tmp_path / "model")
    assert once(str(path), folder) == 40
    assert once(save_twin(tmp_path / "twin", tiny, noise=1e-3), folder) == 0
    dummies = [{"load_format": "dummy", "random_seed": seed} for seed in (1, 2)]
    for more in {"dtype": "float16"}, {"dtype": "bfloat16"}, {"json_model_override_args": {"rope_theta": 9}}, *dummies:
        with start(tiny, folder, **more) as engine:
            assert engine.generate(None, fixed(1), input_ids=PROMPT)["meta_info"]["cached_tokens"] == 0
    with start(tiny, folder) as engine:
        assert engine.generate(None, fixed(1), input_ids=PROMPT, cache_salt="a")["meta_info"]["cached_tokens"] == 0


def flip(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


def test_a_cut_or_altered_page_is_a_miss_and_is_written_again(tiny, tmp_path, caplog):
    with start(tiny, tmp_path) as engine:
        ask(engine, tiny)
        pages = in_order(tmp_path)
        whole, other = pages[6].read_bytes(), pages[2].read_bytes()
        harms = [whole[:-1], whole[:30], b"", whole + b"\0", other, *(flip(whole, i) for i in (0, 8, 50, 999))]
        for count, harmed in enumerate(harms, 1):
            pages[6].write_bytes(harmed)
            assert (ask(engine, tiny), figures(engine)["errors"], ask(engine, tiny)) == (24, count, 40)
    assert "is damaged" in caplog.text


def test_a_damaged_page_in_redis_is_replaced(tiny, server):
    with start(tiny, server.url) as engine:
        ask(engine, tiny)
        name = server.client.zrange("tritium:kv:used", 0, -1, desc=True)[6]
        server.client.setrange(b"tritium:kv:" + name, 99, b"harm")
        assert [ask(engine, tiny), ask(engine, tiny)] == [24, 40]
    assert int(server.client.get("tritium:kv:total")) == 10 * PAGE_BYTES


def test_a_full_disk_keeps_the_pages_that_fitted_and_is_logged_once(tiny, tmp_path, monkeypatch, caplog):
    write = storage.write_file

    def write_what_fits(path, data):
        if len(in_order(tmp_path)) >= 4:
            write(path, data[:100])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, data)

    with start(tiny, tmp_path) as engine:
        monkeypatch.setattr(storage, "write_file", write_what_fits)
        assert [ask(engine, tiny) for _ in range(3)] == [0, 16, 16] and figures(engine)["errors"] == 3
        assert caplog.text.count("No space left") == 1 and not list(tmp_path.glob("*/*.part"))
        monkeypatch.undo()
        assert [ask(engine, tiny) for _ in range(2)] == [16, 40]


KILLED = """
import json, os, sys, tritium
from tritium.batch.cache.tiers import storage
write, written = storage.write_file, []
def write_or_die(path, data):
    written.append(write(path, data if len(written) < 5 else data[:999]))
    if len(written) > 5:
        os.kill(os.getpid(), 9)
storage.write_file = write_or_die
options = {"enable_hierarchical_cache": True, "hicache_storage_url": sys.argv[2], "page_size": 4, "device": "cpu"}
engine = tritium.Engine(sys.argv[1], **options)
engine.generate(None, {"max_new_tokens": 1}, input_ids=json.loads(sys.argv[3]))
"""


@pytest.mark.slow
def test_kill_9_during_a_write_leaves_only_whole_pages(tiny, tmp_path, monkeypatch):
    assert subprocess.run([sys.executable, "-c", KILLED, tiny, tmp_path, json.dumps(PROMPT)]).returncode == -9
    assert len(list(tmp_path.glob("*/*.part"))) == 1
    monkeypatch.setattr(storage, "_ABANDONED_SECONDS", -1)
    with start(tiny, tmp_path) as engine:
        assert [ask(engine, tiny), ask(engine, tiny), figures(engine)["errors"]] == [20, 40, 0]
    assert not list(tmp_path.glob("*/*.part"))


def test_two_writers_share_a_store(tiny, url):
    prompts = [prompt_of(41, seed) for seed in range(8)]
    with start(tiny, url) as one, start(tiny, url) as two, ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda engine: engine.generate(None, fixed(1), input_ids=prompts), (one, two)))
        assert one.flush_cache() and two.flush_cache()
        assert {ask(engine, tiny, prompt) for engine in (one, two) for prompt in prompts} == {40}
        assert figures(one)["errors"] == figures(two)["errors"] == 0


def test_a_store_keeps_to_its_size_and_loses_old_ends_first(tiny, url):
    others = [prompt_of(41, seed) for seed in range(1, 4)]
    if not (is_redis := url.startswith("redis")):
        (Path(url) / "ab").mkdir(parents=True)
        (mine := Path(url, "ab", "notes.kv")).write_text("not a page")
    with start(tiny, url, hicache_storage_size=26 * PAGE_BYTES / 1e9) as engine:
        assert [ask(engine, tiny, each) for each in (PROMPT, others[0], PROMPT, others[1])] == [0, 0, 40, 0]
        held = len(redis.Redis.from_url(url).keys("*:" + "?" * 64)) if is_redis else len(in_order(Path(url))) - 1
        assert 20 < held <= 26 and ask(engine, tiny) == 40 and ask(engine, tiny, others[0]) == 4 * (held - 20)
    assert is_redis or mine.exists()


def test_redis_may_stop_and_start_again(tiny, server, caplog):
    with start(tiny, server.url) as engine:
        assert [ask(engine, tiny), ask(engine, tiny)] == [0, 40]
        server.stop()
        assert [ask(engine, tiny), ask(engine, tiny)] == [0, 0] and figures(engine)["errors"] == 4
        assert caplog.text.count("KV storage failed") == 1
        with pytest.raises(tritium.InputError, match="cannot use the Redis server") as raised:
            start(tiny, server.url)
        server.start()
        assert [ask(engine, tiny), ask(engine, tiny)] == [0, 40]
    assert "hunter2" not in caplog.text + str(raised.value)


def test_a_full_redis_still_serves_what_it_has(tiny, server, caplog):
    once(tiny, server.url)
    server.client.config_set("maxmemory", 1)
    with start(tiny, server.url) as engine:
        assert [ask(engine, tiny, prompt_of(41, 1)), ask(engine, tiny)] == [0, 40] and "maxmemory" in caplog.text


def test_a_folder_that_cannot_be_written_fails_at_start(tiny, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(tritium.InputError, match=r"cannot write the folder .*file/kv"):
        start(tiny, tmp_path / "file" / "kv")


@pytest.mark.parametrize(
    ("url", "more", "cause"),
    [
        *((each, {}, "a folder's path, or a URL") for each in ("", "127.0.0.1:6379", "localhost:1", "file:///kv")),
        ("~no-such-user/kv", {}, "cannot write the folder"),
        ("kv", {"hicache_storage_size": 1e-7}, "hicache_storage_size leaves no room"),
    ],
)
def test_options_that_cannot_be_meant_are_refused(tiny, tmp_path, monkeypatch, url, more, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tritium.InputError, match=cause):
        start(tiny, url, **more)


@pytest.fixture
def stall(monkeypatch):
    """Makes a method of the folder hang, for the names that are given or else for all, until it is set."""
    freed, stalled = threading.Event(), threading.Event()

    def stall(method, names=None):
        def stalling(folder, asked, *more):
            if names is None or names.intersection(asked):
                stalled.set()
                freed.wait(60)
            return original(folder, asked, *more)

        original = getattr(FileStorage, method)
        monkeypatch.setattr(FileStorage, method, stalling)
        return freed, stalled

    monkeypatch.setattr(store, "_BATCH_BYTES", 1)
    return stall


def test_at_the_deadline_a_request_uses_what_has_come_and_the_rest_is_kept(tiny, tmp_path, stall):
    once(tiny, tmp_path)
    freed, _ = stall("get", {in_order(tmp_path)[7].stem})
    with start(tiny, tmp_path, hicache_prefetch_timeout=1.5) as engine:
        result = engine.generate(None, fixed(3), input_ids=PROMPT, return_logprob=True)
        assert_oracle(tiny, PROMPT, result)
        assert result["meta_info"]["cached_tokens"] == 28 and figures(engine)["errors"] == 1
        freed.set()
        assert_balanced(engine)


@pytest.mark.parametrize("method", ["exists", "get", "set"])
def test_the_loop_never_waits_on_storage_and_a_request_can_be_aborted_in_a_transfer(tiny, tmp_path, stall, method):
    once(tiny, tmp_path)
    with start(tiny, tmp_path) as engine:
        freed, stalled = stall(method)
        stream = engine.generate(None, fixed(99), input_ids=PROMPT + prompt_of(9), rid="a", stream=True)
        assert stalled.wait(60)
        engine.abort_request("a")
        assert list(stream)[-1]["meta_info"]["finish_reason"]["type"] == ("length" if method == "set" else "abort")
        for seed in range(9):  # they reuse every page that is not held
            result = engine.generate(None, fixed(60), input_ids=prompt_of(5, seed + 1), return_logprob=True)
            assert_oracle(tiny, prompt_of(5, seed + 1), result)
        freed.set()
        assert ask(engine, tiny) == 40


def test_storage_that_does_not_answer_is_left_alone_for_a_while(tiny, tmp_path, stall, monkeypatch):
    monkeypatch.setattr(store, "_BACKOFF_SECONDS", 600)
    with start(tiny, tmp_path, hicache_prefetch_timeout=0.05) as engine:
        freed, stalled = stall("exists")
        engine.generate(None, fixed(1), input_ids=PROMPT)
        assert stalled.wait(60)
        stalled.clear()
        assert ask(engine, tiny, prompt_of(41, 1)) == 0 and not stalled.is_set()
        freed.set()


def test_requests_behind_a_late_read_do_not_wait_for_their_own(tiny, tmp_path, stall):
    prompts = [prompt_of(41, seed) for seed in range(3)]
    with start(tiny, tmp_path) as engine:
        engine.generate(None, fixed(1), input_ids=prompts)
    freed, _ = stall("get")
    with start(tiny, tmp_path, hicache_prefetch_timeout=1.5, hicache_write_policy="write_back") as engine:
        results = engine.generate(None, fixed(1), input_ids=prompts)
        assert [each["meta_info"]["cached_tokens"] for each in results] == [0] * 3 and figures(engine)["errors"] == 1
        freed.set()
        assert_balanced(engine)


def test_shutdown_gives_up_on_a_write_that_hangs(tiny, tmp_path, stall, monkeypatch, caplog):
    monkeypatch.setattr(store, "_SHUTDOWN_WAIT_SECONDS", 0.1)
    freed, stalled = stall("set")
    with start(tiny, tmp_path) as engine:
        engine.generate(None, fixed(1), input_ids=PROMPT)
        assert stalled.wait(60)
    assert "the last pages are not stored" in caplog.text and not in_order(tmp_path)
    freed.set()


def test_the_committed_sample_of_format_1_keeps_opening(tmp_path):
    shutil.copytree(SAMPLE / "pages", tmp_path / "kv")
    with start(path := str(SAMPLE / "model"), tmp_path / "kv") as engine:
        assert ask(engine, path, list(range(13))) == 12 and figures(engine)["errors"] == 0
