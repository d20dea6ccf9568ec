"""What an operator sees: errors in the log, metrics, the dashboard, and profiles."""

import gzip
import json
import logging
import re
import signal
import time
from collections import Counter
from pathlib import Path

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.server import HELLO, process, serving, until

ROOT = Path(__file__).parents[2]
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}
SHORT = ENDLESS | {"max_tokens": 3}


def read_metrics(site):
    """Return each sample by its name without the prefix, followed by the values of its labels but the model's."""
    samples = Counter()
    for family in text_string_to_metric_families(site.ask("/metrics")[1]):
        for sample in family.samples:
            labels = [value for name, value in sorted(sample.labels.items()) if name != "model_name"]
            samples[" ".join([sample.name.removeprefix("sglang:"), *labels])] = sample.value
    return samples


def test_every_request_has_a_queue_time_and_a_time_to_first_token(roomy):
    with serving(roomy, enable_metrics=True, max_running_requests=1, chunked_prefill_size=8) as site:
        started = time.perf_counter()
        site.ask("/v1/completions", ENDLESS | {"prompt": "a" * 30, "max_tokens": 200})
        seconds = time.perf_counter() - started
        first = read_metrics(site)
        assert first["queue_time_seconds_count"] == first["time_to_first_token_seconds_count"] == 1
        assert 0 < first["queue_time_seconds_sum"] < first["time_to_first_token_seconds_sum"] < seconds / 2

        # The second sample never gets the one row.
        endless = site.send("/v1/completions", ENDLESS | {"n": 2})
        until(lambda: read_metrics(site)["time_to_first_token_seconds_count"] == 2)  # long before it ends
        until(lambda: read_metrics(site)["gen_throughput"] > 0)
        endless.close()
        site.assert_idle()
        site.ask("/v1/completions", ENDLESS | {"prompt": "a" * 30, "max_tokens": 50, "n": 2, "stream": True})
        grown = read_metrics(site) - first
        assert grown["time_to_first_token_seconds_count"] == grown["queue_time_seconds_bucket +Inf"] == 3
        assert grown["num_aborted_requests_total"] == 2
        assert grown["cache_hit_rate"] == pytest.approx(2 * 28 / (3 * 30 + 1))


def test_aborts_errors_and_responses_are_counted(site):
    before = read_metrics(site)
    connection = site.send("/v1/completions", ENDLESS | {"rid": "mine"})
    until(lambda: site.stats()["running_requests"])
    site.ask("/abort_request", {"rid": "mine"})
    connection.getresponse().read()
    site.ask("/v1/completions", SHORT | {"stream": True})
    site.ask("/v1/completions", SHORT | {"temperature": -1})
    site.ask("/v1/models/absent")
    site.ask("/made/up/by/a/client")
    site.assert_idle()

    grown = read_metrics(site) - before
    responses = {name.partition(" ")[2]: count for name, count in grown.items() if "http_responses_total" in name}
    assert responses == {
        "/v1/completions POST 200": 2,
        "/abort_request POST 200": 1,
        "/v1/completions POST 400": 1,
        "/v1/models/{name:path} GET 404": 1,
        "other GET 404": 1,
    }
    assert (grown["num_errors_total client"], grown["num_errors_total server"]) == (3, 0)
    assert grown["num_aborted_requests_total"] == 1


@pytest.mark.in_process
def test_an_error_is_logged_under_the_id_that_its_client_sees(site, caplog):
    with pytest.raises(openai.BadRequestError) as openai_error:
        site.openai.chat.completions.create(model="m", messages=HELLO, temperature=-1)
    with pytest.raises(anthropic.BadRequestError) as anthropic_error:
        site.anthropic.messages.create(model="m", messages=HELLO, max_tokens=-1)
    site.ask("/v1/completions", SHORT | {"top_p": 7, "rid": "a\nb\x1b"}, x_request_id="from-router")
    site.ask("/no%0Aline%1B")
    site.assert_idle()

    first, second, third, fourth = caplog.messages
    assert first.startswith(f"request {openai_error.value.request_id} failed with 400: POST '/v1/chat/completions'")
    assert "temperature" in first and "Hello" not in first
    assert second.startswith(f"request {anthropic_error.value.request_id} failed with 400")
    assert third.startswith("request from-router (rid a%0Ab%1B) failed")
    assert fourth.endswith(r"404: GET '/no\nline\x1b': 'Not Found'")


@pytest.mark.in_process
def test_a_stream_that_fails_and_a_fault_in_a_route_are_the_server_s_errors(site, caplog, monkeypatch):
    before = read_metrics(site)
    response = site.send("/v1/completions", ENDLESS | {"stream": True, "rid": "cut"}).getresponse()
    site.service.engine.fail_open_requests("gone")
    response.read()
    site.assert_idle()
    monkeypatch.setattr(site.service, "reserve", lambda num_places: 1 / 0)
    assert site.ask("/v1/completions", SHORT | {"rid": "bug"})[0] == 500
    site.assert_idle()

    errors = [record.message for record in caplog.records if record.levelno == logging.ERROR]
    assert errors[0] == "request cut failed with 503: POST '/v1/completions': 'gone'"
    assert errors[1].startswith("request bug failed with 500") and "ZeroDivisionError" in errors[1]
    assert (read_metrics(site) - before)["num_errors_total server"] == 2


def test_the_dashboard_and_the_docs_name_what_a_server_exports(site):
    site.ask("/v1/completions", SHORT | {"stream": True})
    site.assert_idle()
    families = list(text_string_to_metric_families(site.ask("/metrics")[1]))
    labels = {sample.name: {"instance", *sample.labels} for family in families for sample in family.samples}

    dashboard = json.loads((ROOT / "deploy" / "grafana-dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [variable["query"] for variable in dashboard["templating"]["list"] if variable["type"] == "query"]
    assert len(queries) > 20
    for query in queries:
        names = re.findall(r"sglang:\w+", query)
        used_labels = set(re.findall(r"(\w+)=~", query))
        for grouping in re.findall(r"by \((.*?)\)", query):
            used_labels.update(grouping.split(", "))
        assert names and all(name in labels and used_labels <= labels[name] for name in names), query

    page = (ROOT / "docs" / "deployment.md").read_text()
    for family in families:
        name = family.name.removeprefix("sglang:")
        assert name.endswith("_created") or f"`{name}`" in page or f"`{name}_total`" in page


def test_a_profile_stays_in_profile_dir(tiny, tmp_path):
    root = tmp_path / "profiles"
    root.mkdir()
    (root / "link").symlink_to(tmp_path)
    with serving(tiny, profile_dir=str(root), admin_api_key="admin") as site:

        def ask(path, body=None):
            return site.ask(path, body, Authorization="Bearer admin")

        assert site.ask("/start_profile", {})[0] == site.ask("/stop_profile", {})[0] == 401
        for output_dir in ("..", "a/../../b", str(tmp_path / "other"), f"{root}2", "link/a", "a\0", "a" * 5000):
            assert ask("/start_profile", {"output_dir": output_dir})[0] == 400, output_dir
        for body in ({"profile_prefix": "../a"}, {"profile_by_stage": True}, {"activities": ["RPD"]}, {"num_steps": 0}):
            assert ask("/start_profile", body)[0] == 400, body
        assert ask("/stop_profile")[0] == 400
        assert sorted(tmp_path.rglob("*")) == [root, root / "link"]

        # SGLang's benchmark client sends these fields, and its counts as strings.
        body = {"activities": ["CPU", "GPU"], "num_steps": "2", "profile_by_stage": False, "profile_stages": None}
        assert ask("/start_profile", body | {"output_dir": str(root / "run"), "profile_prefix": "x"})[0] == 200
        site.ask("/v1/completions", SHORT)
        (path,) = map(Path, ask("/stop_profile", {})[1]["files"])
        assert path.parent == root / "run" and path.name.startswith("x-")
        assert json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]

        assert ask("/start_profile")[0] == 200
        assert Path(ask("/stop_profile")[1]["files"][0]).parent == root


@pytest.mark.slow
def test_the_log_and_the_metrics_of_a_server_with_two_workers(roomy, tmp_path):
    flags = ["--model", roomy, "--admin-api-key", "hunter2", "--enable-metrics", "--tokenizer-worker-num", 2]
    with process(*flags, "--decode-log-interval", 10, "--profile-dir", tmp_path) as (server, site):
        assert site.ask("/start_profile", {"num_steps": 1}, x_api_key="hunter2")[0] == 200
        connections = [site.send("/v1/completions", SHORT | {"max_tokens": 30}) for _ in range(12)]
        connections += [site.send("/v1/completions", SHORT | {"top_p": 7, "rid": f"bad{n}"}) for n in range(12)]
        for connection in connections:
            connection.getresponse().read()
        until(lambda: read_metrics(site)["num_errors_total client"] == 12)
        metrics = read_metrics(site)
        assert metrics["time_to_first_token_seconds_count"] == metrics["num_requests_total"] == 12
        assert 0 < metrics["time_to_first_token_seconds_sum"] < metrics["e2e_request_latency_seconds_sum"]
        assert site.ask("/stop_profile", {}, x_api_key="hunter2")[1]["files"] == list(map(str, tmp_path.iterdir()))
        server.send_signal(signal.SIGTERM)
        log = site.startup_log + server.stderr.read()

    assert "admin_api_key=***" in log and "hunter2" not in log
    for expected in ("LlamaForCausalLM (native)", "of weights in", "KV pool:", "kernels:", "tokens/s", "draining"):
        assert expected in log
    assert all(log.count(f"WARNING request bad{n} failed") == 1 for n in range(12))
