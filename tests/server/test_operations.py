"""Limits, keys, media rules, queues, hang-ups, metrics, signals, and a soak."""

import asyncio
import gc
import json
import random
import re
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import aiohttp
import pytest
from openai.types.responses import Response
from prometheus_client.parser import text_string_to_metric_families

from support import prompt_of
from support.media import picture
from support.server import HELLO, process, serving, until
from tritium.cli.main import run
from tritium.errors import InputError
from tritium.media.access import is_public
from tritium.server import guard
from tritium.server.options import ServerOptions
from tritium.server.run import bind, listen

ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/completions", b"{", 400, "not JSON"),
        ("/v1/completions", b'{"prompt": "a", "x": ' + b"[" * 100000, 400, "200 levels"),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400, "not JSON"),
        ("/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400, "not JSON"),
        ("/v1/completions", {"prompt": [1, 999]}, 400, "vocabulary"),
        ("/v1/completions", {"prompt": []}, 400, "no prompt"),
        ("/v1/completions", {"prompt": "a" * 5000}, 400, "5000 tokens"),
        ("/v1/completions", {"prompt": ["a"] * 3000}, 400, "the limit is 2048"),
        ("/v1/completions", {"prompt": "a", "n": 1025}, 400, "n must be"),
        ("/v1/completions", {"prompt": "a", "stop": ["a"] * 300}, 400, "the limit is 256"),
        ("/v1/completions", {"prompt": "a", "temprature": 1}, 400, "did you mean 'temperature'"),
        ("/v1/completions", {"prompt": "a", "best_of": 2}, 400, "best_of is not supported"),
        ("/v1/chat/completions", {}, 400, "messages: Field required"),
        ("/v1/chat/completions", {"messages": HELLO, "tool_choice": "required"}, 400, "no such function"),
        ("/v1/chat/completions", {"messages": HELLO, "chat_template_kwargs": {"chat_template": "a"}}, 400, "cannot"),
        ("/v1/responses", {"input": "a", "previous_response_id": "resp_1"}, 400, "not found"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, 400, "cross-encoder"),
        ("/generate", {"text": "a", "sampling_params": {"max_tokens": 1}}, 400, "did you mean 'max_new_tokens'"),
        ("/generate", {"text": "a", "temperature": 1}, 400, "belongs in sampling_params"),
        ("/nowhere", None, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_is_told_why(site, path, body, status, message):
    got, answer = site.ask(path, body)
    assert got == status and message in answer["error"]["message"]


def test_a_large_body_is_refused_unread_and_a_form_is_not_json(site, monkeypatch):
    assert site.ask("/generate", b"", Content_Length=str(1 << 30))[0] == 413
    assert site.ask("/generate", {"text": "a"}, **{"Content-Type": "text/plain"})[0] == 415
    monkeypatch.setattr(guard, "MAX_BODY_BYTES", 10)
    assert site.ask("/generate", b"b\r\n12345678901\r\n0\r\n\r\n", Transfer_Encoding="chunked")[0] == 413


def test_a_key_guards_all_but_health_and_metrics(tiny):
    with serving(tiny, is_local=False, api_key="key", enable_metrics=True) as site:
        paths = site.ask("/openapi.json", Authorization="Bearer key")[1]["paths"]
        is_open = {path for path in paths for body in (None, {}) if site.ask(path, body, x_api_key="kéy")[0] != 401}
        assert is_open == {"/health", "/health_generate", "/metrics"} and len(paths) > 20
        assert site.openai.models.list().data and site.anthropic.messages.count_tokens(model="m", messages=HELLO)
        assert site.ask("/flush_cache", x_api_key="key")[0] == 200
        assert "api_key" not in site.ask("/server_info", x_api_key="key")[1]
    with serving(tiny, is_local=False) as site:
        assert [site.ask(path, {})[0] for path in ("/flush_cache", "/abort_request")] == [403, 403]


@contextmanager
def picture_host(data):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", f"http://localhost:{self.server.server_port}/hidden")
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_media_comes_only_from_where_it_is_allowed(tiny_family, tmp_path):
    (folder := tmp_path / "open").mkdir()
    for path in (inside := folder / "a.png", outside := tmp_path / "open.png"):
        picture(0).save(path)
    (folder / "link.png").symlink_to(outside)

    def outcome(site, source):
        body = {"text": "<image>", "image_data": str(source), "sampling_params": {"max_new_tokens": 1}}
        status, answer = site.ask("/generate", body)
        return status == 200 or re.search("--allowed-[a-z-]+", answer["error"]["message"])[0]

    local, remote = "--allowed-local-media-path", "--allowed-media-domains"
    with picture_host(inside.read_bytes()) as (url, asked):
        with serving(tiny_family("Idefics3")) as site:
            sources = inside, inside.as_uri(), tmp_path / "absent.png", url, url.replace("127.0.0.1", "localhost")
            assert [outcome(site, each) for each in sources] == [local] * 3 + [remote] * 2 and not asked
        allowed = {"allowed_local_media_path": str(folder), "allowed_media_domains": ("127.0.0.1",)}
        with serving(tiny_family("Idefics3"), **allowed) as site:
            sources = inside, f"{url}/a", outside, folder / ".." / "open.png", folder / "link.png", f"{url}/moved"
            assert [outcome(site, each) for each in sources] == [True, True, local, local, local, remote]
            assert asked == ["/a", "/moved"]


def test_stalled_downloads_hold_up_no_text_and_end_when_their_clients_hang_up(tiny_family):
    allowed = {"allowed_media_domains": ("127.0.0.1",)}
    with (
        socket.create_server(("127.0.0.1", 0), backlog=64) as silent,
        serving(tiny_family("Idefics3"), **allowed) as site,
    ):
        body = {"text": "<image>", "image_data": f"http://127.0.0.1:{silent.getsockname()[1]}/a"}
        clients = [site.send("/generate", body) for _ in range(32)]
        silent.settimeout(60)
        downloads = [silent.accept()[0] for _ in clients]
        assert site.ask("/v1/responses", {"input": "a", "max_output_tokens": 1})[0] == 200
        until(lambda: site.service.num_reserved == 32)  # a place is freed just after its answer is sent
        for client in clients:
            client.close()
        for download in downloads:
            with download:
                download.settimeout(20)  # less than a download's own patience
                assert download.makefile("rb").read().startswith(b"GET /a")


def test_names_bytes_and_usage_are_those_that_clients_expect(site):
    body = {"prompt": "a", "sampling_seed": 3, "temperature": 2, "max_new_tokens": 9, "ignore_eos": True}
    first, second = (site.ask("/v1/completions", body)[1] for _ in range(2))
    assert first["choices"] == second["choices"] and first["usage"]["completion_tokens"] == 9
    chat = site.openai.chat.completions.create(model="m", messages=HELLO, logprobs=True, extra_body={"regex": "東"})
    assert bytes(each.bytes[0] for each in chat.choices[0].logprobs.content[:3]).decode() == "東"
    Response.model_validate(site.ask("/v1/responses", {"input": "a", "max_output_tokens": 3})[1])
    forced = {"tools": [{"function": {"name": "now"}}], "tool_choice": "required", "parallel_tool_calls": False}
    answer = site.ask("/v1/chat/completions", {"messages": HELLO, "stop": "\n", **forced})[1]
    assert answer["choices"][0]["message"]["tool_calls"][0]["function"] == {"name": "now", "arguments": "{}"}
    assert site.ask("/flush_cache", Sec_Fetch_Site="cross-site")[0] == 403


@pytest.mark.slow
def test_a_drain_that_is_cut_short_tells_open_requests(roomy):
    with process("--model", roomy, "--max-running-requests", 1) as (server, site):
        stream = site.send("/v1/completions", ENDLESS | {"stream": True, "n": 100}).getresponse()
        server.send_signal(signal.SIGTERM)
        until(lambda: site.ask("/health")[0] == 503)
        server.send_signal(signal.SIGTERM)
        assert b"shutting down" in stream.read().split(b"\n\n")[-3]
        assert server.wait(60) == 0 and "Traceback" not in server.stderr.read()


def test_which_addresses_are_public():
    """Only their text is looked at: nothing connects to them."""
    private = (
        "127.0.0.1 10.1.2.3 169.254.0.1 100.64.0.1 0.0.0.0 ::1 fd00::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1::"
    )
    assert not any(map(is_public, private.split())) and is_public("1.2.3.4") and is_public("64:ff9b::102:304")


def test_a_full_queue_answers_at_once_and_a_hang_up_frees_its_place(roomy):
    with serving(roomy, max_running_requests=1, max_queued_requests=2) as site:
        held = [site.send("/v1/completions", ENDLESS | {"stream": stream}) for stream in (True, False, True)]
        until(lambda: site.stats()["waiting_requests"] == 2)
        status, answer = site.ask("/v1/messages", {"messages": HELLO})
        assert (status, answer["error"]["type"]) == (429, "rate_limit_error")
        for connection in held:
            connection.close()
        site.assert_idle()
        assert site.stats()["steps"] < 4000 and site.ask("/v1/completions", {"prompt": "a"})[0] == 200


def test_abort_request_ends_a_request_by_its_id(site):
    connection = site.send("/v1/completions", ENDLESS | {"rid": "mine"})
    until(lambda: site.stats()["running_requests"])
    assert site.ask("/v1/completions", {"prompt": "a", "rid": "mine"})[0] == 400
    assert site.ask("/abort_request", {"rid": "mine"})[0] == 200
    assert json.load(connection.getresponse())["choices"][0]["finish_reason"] == "abort"


def test_metrics_count_requests_and_not_health_checks(site):
    def read():
        families = text_string_to_metric_families(site.ask("/metrics")[1])
        return Counter({each.name: each.value for family in families for each in family.samples})

    before, steps = read(), site.stats()["steps"]
    assert site.ask("/health_generate")[0] == 200 and site.stats()["steps"] > steps and read() == before
    site.ask("/v1/completions", ENDLESS | {"prompt": "abc", "max_tokens": 5, "stream": True})
    grown = read() - before
    names = "num_requests_total", "prompt_tokens_total", "generation_tokens_total", "inter_token_latency_seconds_count"
    assert [grown[f"sglang:{name}"] for name in names] == [1, 3, 5, 4]
    connection = site.send("/v1/completions", ENDLESS)
    until(lambda: read()["sglang:num_running_reqs"] == 1)
    assert 0 < read()["sglang:token_usage"] < 1 and "sglang:num_queue_reqs" in read()
    connection.close()


def test_accepted_drafts_are_in_the_metrics_and_the_reply(tiny):
    with serving(tiny, enable_metrics=True, speculative_algorithm="NGRAM") as site:
        params = {"max_new_tokens": 40, "logit_bias": {"40": 100}}
        meta = site.ask("/generate", {"text": "abc", "sampling_params": params})[1]["meta_info"]
        families = text_string_to_metric_families(site.ask("/metrics")[1])
        values = {each.name: each.value for family in families for each in family.samples}
    assert values["sglang:spec_accepted_tokens_total"] == meta["spec_accept_token_num"] > 20
    assert values["sglang:spec_drafted_tokens_total"] == meta["spec_draft_token_num"]
    assert values["sglang:spec_accept_length"] == pytest.approx(meta["spec_accept_length"])
    assert values["sglang:generation_tokens_total"] == 40


@pytest.mark.slow
def test_sigterm_fails_health_first_and_drains(roomy, tmp_path):
    (tmp_path / "a.yaml").write_text(f"model-path: {roomy}\nserved_model_name: named\nlog_requests: true\n")
    with process("--config", tmp_path / "a.yaml") as (server, site):
        response = site.send("/v1/completions", ENDLESS | {"max_tokens": 1500, "stream": True}).getresponse()
        server.send_signal(signal.SIGTERM)
        until(lambda: site.ask("/health")[0] == 503)
        *chunks, end = response.read().split(b"\n\n")[:-1]
        last = json.loads(chunks[-1][5:])
        assert (last["choices"][0]["finish_reason"], end, last["model"]) == ("length", b"data: [DONE]", "named")
        assert server.wait(60) == 0 and "1500 new, length" in server.stderr.read()


@pytest.mark.slow
def test_if_the_engine_dies_open_requests_are_told_and_the_process_fails(roomy, tmp_path):
    (tmp_path / "fault.py").write_text(
        "from tritium.engine.core.engine_core import EngineCore\nstep = EngineCore.step\n"
        "EngineCore.step = lambda core: step(core) if len(core.jobs) < 2 else 1 / 0\n"
    )
    with process("--model", roomy, "--plugin", tmp_path / "fault.py") as (server, site):
        stream = site.send("/v1/completions", ENDLESS | {"stream": True}).getresponse()
        status, answer = site.ask("/v1/completions", ENDLESS)
        assert status == 503 and "ZeroDivisionError" in answer["error"]["message"]
        assert b"ZeroDivisionError" in stream.read().split(b"\n\n")[-3]
        assert server.wait(60) == 1 and "error: the engine failed" in server.stderr.read()


def test_a_taken_port_is_one_line(site, roomy, capsys):
    assert run(["serve", "--model", roomy, "--port", str(site.port)]) == 2
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err


def test_a_port_that_is_taken_while_the_model_loads_is_named():
    with bind(ServerOptions(port=0)) as quicker, bind(ServerOptions(port=quicker.getsockname()[1])) as slower:
        listen(quicker)
        with pytest.raises(InputError, match=f"cannot listen on 127.0.0.1, port {quicker.getsockname()[1]}"):
            listen(slower)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(roomy, tmp_path):
    pytest.importorskip("schemathesis")
    with serving(roomy, context_length=300, enable_metrics=True) as site:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{site.url}/openapi.json", "--seed", "1"]
        command += ["--checks", "not_a_server_error", "--max-examples", "12", "--phases", "coverage,fuzzing"]
        # After a pause every later request would wait, and after a profile's start every later step be recorded.
        command += ["--exclude-path", "/pause_generation", "--exclude-path", "/start_profile"]
        done = subprocess.run(
            [*command, "--suppress-health-check", "all"], capture_output=True, text=True, cwd=tmp_path
        )
        assert done.returncode == 0, done.stdout[-6000:]
        site.assert_idle()


@pytest.mark.slow
@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("processes", [{}, {"tokenizer_worker_num": 2}], ids=["in process", "two workers"])
def test_a_soak_loses_nothing_and_leaks_nothing(roomy, processes):
    rng, outcomes = random.Random(0), Counter()
    prompts = [prompt_of(20) + prompt_of(rng.randrange(1, 30), seed) for seed in range(20)]

    async def one(session, url, expected):
        fate, stream, index = rng.random(), rng.random() < 0.5, rng.randrange(len(prompts))
        body = {"prompt": prompts[index], "max_tokens": 12, "ignore_eos": True, "stream": stream}
        if fate < 0.1:
            async with session.post(f"{url}/v1/completions", json=body | {"prompt": [[-1]]}) as response:
                return "refused" if response.status == 400 else f"status {response.status}"
        if fate < 0.2:
            try:
                async with (
                    asyncio.timeout(rng.random()),
                    session.post(f"{url}/v1/completions", json=body | ENDLESS) as response,
                ):
                    await response.read()
            except TimeoutError:
                return "hung up"
        routes = [
            ("completions", body),
            ("completions", body | {"regex": "[0-9]{7}"}),
            ("score", {"query": "ab", "items": ["c"], "label_token_ids": [5]}),
        ]
        routes += [
            (route, {"messages": HELLO, "max_tokens": 5, "stream": stream})
            for route in ("chat/completions", "messages")
        ]
        route, sent = rng.choice(routes)
        async with session.post(f"{url}/v1/{route}", json=sent) as response:
            text = await response.text()
        if route == "completions":
            chunks = [json.loads(line[6:]) for line in text.split("\n\n")[:-2]] if stream else [json.loads(text)]
            text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
            return (
                "right" if (re.fullmatch(r"\d{7}", text) if "regex" in sent else text == expected[index]) else "wrong"
            )
        return "right" if response.status == 200 and '"error"' not in text else "wrong"

    async def wave(url, expected, count):
        left = iter(range(count))

        async def connection():
            async with aiohttp.ClientSession() as session:
                for _ in left:
                    outcome = await one(session, url, expected)
                    outcomes[outcome] += 1

        await asyncio.gather(*(connection() for _ in range(256)))

    with serving(roomy, max_running_requests=64, max_total_tokens=4096, **processes) as site:
        expected = [
            each["text"]
            for each in site.service.engine.generate(
                None, {"max_new_tokens": 12, "ignore_eos": True}, input_ids=prompts
            )
        ]
        blocks = []
        for count in (600, 700, 700):
            asyncio.run(wave(site.url, expected, count))
            site.assert_idle()
            site.service.engine.flush_cache()
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert outcomes.keys() == {"right", "refused", "hung up"} and outcomes.total() == 2000, outcomes
    assert blocks[2] - blocks[1] < 7000, blocks  # ten objects a request; the step records take about three


def test_bench_serving_against_a_url(site, tmp_path):
    lines = [{"prompt": "abc", "max_new_tokens": 4}, {"messages": HELLO, "max_new_tokens": 6, "arrival_s": 0.2}]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["bench", "serving", "--url", f"{site.url}/v1", "--workload", str(trace), "--repeats", "2"]
    files = ["--output", str(tmp_path / "a.json"), "--plot", str(tmp_path / "a.png")]
    assert run([*flags, *files, "--rate", "50", "--rate", "inf"]) == 0
    metrics = {each["name"]: each["samples"] for each in json.loads((tmp_path / "a.json").read_text())["metrics"]}
    assert metrics["trace.failures"] == [0, 0] and max(metrics["trace.throughput"]) < 10 / 0.2
    assert len(metrics["trace@50.itl_p99"]) == 2 and (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    trace.write_text("\n".join(map(json.dumps, [*lines, {"input_ids": [999]}])))
    assert run(flags) == 1


@pytest.mark.slow
def test_bench_serving_starts_a_server_and_compares_it_with_the_engine(roomy, tmp_path):
    flags = ["--model", roomy, "--device", "cpu", "--workload", "short", "--repeats", "1"]
    assert run(["bench", "serving", *flags, "--output", str(tmp_path / "a.json")]) == 0
    metrics = {each["name"]: each["samples"] for each in json.loads((tmp_path / "a.json").read_text())["metrics"]}
    assert metrics["short.offline_share"][0] > 0 and metrics["short.constrained_share"][0] > 0
