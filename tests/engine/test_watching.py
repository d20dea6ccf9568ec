"""An engine's log lines and its profiles."""

import gzip
import json
import logging
import re
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

import tritium
from tritium.logs import set_log_level
from tritium.models.loading import read_ahead


def generate(engine, num_tokens, prompt="abcdefghi", **params):
    return engine.generate(prompt, {"max_new_tokens": num_tokens, "ignore_eos": True, **params})


def count_events(path):
    events = json.loads(gzip.decompress(Path(path).read_bytes()))["traceEvents"]
    return Counter(event["name"] for event in events if event.get("cat") == "cpu_op")


def test_an_engine_in_a_script_is_quiet(tiny, caplog, capfd):
    with tritium.Engine(tiny, device="cpu", decode_log_interval=1) as engine:
        generate(engine, 5)
    assert not caplog.records and capfd.readouterr() == ("", "")


def test_the_start_is_logged(tiny, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "tritium")
    monkeypatch.setattr(read_ahead, "PROGRESS_SECONDS", 0)
    with tritium.Engine(tiny, device="cpu", max_total_tokens=64, page_size=4) as engine:
        generate(engine, 2)
        stats = engine.stats()
    percents = [int(percent) for percent in re.findall(r"read (\d+)%", caplog.text)]
    assert percents == sorted(percents) and percents[0] < 50 and percents[-1] == 100
    assert "KV pool: 64 tokens" in caplog.text and f"context_length={engine.model_info.max_len}," in caplog.text
    for op, implementation in stats["kernels"].items():
        assert re.search(rf"kernels: {implementation} for .*\b{op}\b", caplog.text)
    assert len(re.findall(r"kernels: .* linear\b", caplog.text)) == 1


def test_the_periodic_line_follows_the_requests_and_leaves_out_idle_time(tiny, caplog):
    caplog.set_level(logging.INFO, "tritium")
    with tritium.Engine(tiny, device="cpu", page_size=4, decode_log_interval=10) as engine:
        caplog.clear()
        started = time.perf_counter()
        generate(engine, 5)
        seconds = time.perf_counter() - started
        time.sleep(0.3)
        started = time.perf_counter()
        generate(engine, 20)
        seconds += time.perf_counter() - started
        assert engine.stats()["generated_tokens"] == 25

    first, second = caplog.messages
    assert f"cache hits {8 / 18:.1%}" in first and "running 1, queued 0" in first and "cache hits" not in second
    assert float(re.match(r"generated (\S+) tokens/s", first)[1]) > 10 / seconds


def test_the_periodic_line_has_the_accepted_drafts(tiny, caplog):
    caplog.set_level(logging.INFO, "tritium")
    with tritium.Engine(tiny, device="cpu", speculative_algorithm="NGRAM", decode_log_interval=2) as engine:
        generate(engine, 60, logit_bias={40: 100})
        assert engine.stats()["generated_tokens"] == 60
    assert "drafts accepted 100.0%, accept length" in caplog.messages[-1]


def test_a_message_cannot_forge_a_line_or_steer_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    set_log_level("error", "forging")
    logging.getLogger("forging").error("a\n[2026] INFO b\r\x1b[2J\u2028", exc_info=ValueError("c\nd"))
    first, *others = capsys.readouterr().err.splitlines()
    assert first.endswith("ERROR a") and others == [r"    [2026] INFO b\r\x1b[2J\u2028", "    ValueError: c", "    d"]


def test_a_profile_has_the_steps_that_it_was_asked_for(tiny, tmp_path):
    with tritium.Engine(tiny, device="cpu", kernel_backend="torch") as engine:
        expected = generate(engine, 12, temperature=0)["output_ids"]

        def count_layers(num_steps):
            engine.start_profile(tmp_path, start_step=engine.stats()["steps"] + 2, num_steps=num_steps)
            assert generate(engine, 12, temperature=0)["output_ids"] == expected
            (path,) = engine.stop_profile()
            return count_events(path)["aten::silu"]

        assert count_layers(3) == 3 * count_layers(1) > 0

        engine.start_profile(tmp_path, start_step=10**6)
        with pytest.raises(tritium.InputError, match="started already"):
            engine.start_profile(tmp_path)
        assert engine.stop_profile() == []

        engine.start_profile(tmp_path / "last", activities=["MEM"], with_stack=True, record_shapes=True)
        generate(engine, 1)
    (path,) = (tmp_path / "last").iterdir()  # shutting down has written it
    assert count_events(path)["aten::silu"]


def test_a_profile_that_fails_leaves_the_engine_serving(tiny, tmp_path):
    (tmp_path / "file").touch()
    with tritium.Engine(tiny, device="cpu") as engine:
        with pytest.raises(tritium.InputError, match="cannot start"):
            engine.start_profile(tmp_path / "file")
        with torch.profiler.profile(), pytest.raises(tritium.InputError, match="in use"):
            engine.start_profile(tmp_path)
        engine.start_profile(tmp_path / "gone")
        (tmp_path / "gone").rmdir()
        with pytest.raises(tritium.InputError, match="cannot be written"):
            engine.stop_profile()
        assert len(generate(engine, 2)["output_ids"]) == 2


@pytest.mark.slow
def test_every_rank_logs_its_memory_and_writes_a_trace(tiny, tmp_path, caplog, capfd):
    caplog.set_level(logging.INFO, "tritium")
    with tritium.Engine(tiny, device="cpu", tp_size=2, log_level="info") as engine:
        engine.start_profile(tmp_path, num_steps=2)
        generate(engine, 5)
        paths = engine.stop_profile()
    assert len(paths) == 2 and all(count_events(path) for path in paths)
    log = capfd.readouterr().err
    assert log.count("INFO loading") == 1 and "rank 0: KV pool" in log and "rank 1: KV pool" in log
