"""Adapters on the server and on the command line."""

import json

import pytest

from support import fixed
from support.lora import PROMPTS, assert_peft
from support.server import HELLO, serving
from tritium.cli.main import run
from tritium.perf.bench import engine as bench_engine
from tritium.perf.bench.child import measure
from tritium.perf.results import read_results


@pytest.fixture(scope="module")
def site(tiny, folders):
    with serving(tiny, served_model_name="tiny:1b", lora_paths={"all": folders["all"]}, max_lora_rank=8) as site:
        yield site


def test_loading_using_and_unloading(site, tiny, folders):
    status, answer = site.ask("/load_lora_adapter", {"lora_name": "late", "lora_path": folders["late"]})
    assert (status, answer["success"], [*answer["loaded_adapters"]]) == (200, True, ["all", "late"])
    assert [each.id for each in site.openai.models.list()] == ["tiny:1b", "tiny:1b:all", "tiny:1b:late"]
    names = ["late", None, "all"]
    body = {"input_ids": PROMPTS[:3], "sampling_params": fixed(4), "lora_path": names, "return_logprob": True}
    for prompt, name, result in zip(PROMPTS, names, site.ask("/generate", body)[1], strict=False):
        assert_peft(tiny, folders.get(name), prompt, result)
    assert site.ask("/unload_lora_adapter", {"lora_name": "late"})[0] == 200
    assert site.ask("/generate", body)[0] == site.ask("/unload_lora_adapter", {"lora_name": "late"})[0] == 400
    status, answer = site.ask("/load_lora_adapter", {"lora_name": "wide", "lora_path": folders["patterns"]})
    assert status == 400 and "max_lora_rank=8" in answer["error"]["message"]
    site.assert_idle()


GREEDY = {"temperature": 0, "max_tokens": 8}
ROUTES = {
    "/v1/completions": ({"prompt": "Hello", **GREEDY}, "choices"),
    "/v1/chat/completions": ({"messages": HELLO, **GREEDY}, "choices"),
    "/v1/messages": ({"messages": HELLO, **GREEDY}, "content"),
    "/v1/responses": ({"input": "Hello", "temperature": 0, "max_output_tokens": 16}, "output"),
    "/v1/score": ({"query": "a", "items": ["b"], "label_token_ids": [5]}, "scores"),
}


@pytest.mark.parametrize("path", ROUTES)
def test_a_models_name_selects_its_adapter(site, path):
    body, field = ROUTES[path]

    def ask(**more):
        site.ask("/flush_cache", {})
        status, answer = site.ask(path, body | more)
        if status != 200:
            return status
        return answer[field][0]["content"] if field == "output" else answer[field]

    own = ask(lora_path="all")
    assert 400 != own == ask(model="tiny:1b:all") == ask(model="any:all") != ask(model="tiny:1b") == ask() != 400
    assert ask(model="tiny:1b:absent") == ask(model="all") == ask(model="any:all", lora_path="other") == 400


def test_a_models_name_selects_its_adapter_for_embeddings(tiny, folders):
    with serving(tiny, is_embedding=True, lora_paths={"all": folders["all"]}) as embedder:
        named, given, plain = (
            embedder.ask("/v1/embeddings", {"input": "Hi", **more})[1]["data"]
            for more in ({"model": "any:all"}, {"lora_path": "all"}, {})
        )
    assert named == given != plain


@pytest.mark.parametrize("path", ["/load_lora_adapter", "/unload_lora_adapter"])
def test_the_routes_need_a_key_on_an_address_that_others_reach(site, folders, path, monkeypatch):
    monkeypatch.setattr(site.service, "may_administer", False)
    assert site.ask(path, {"lora_name": "all", "lora_path": folders["all"]})[0] == 403


def test_the_command_line(site, tiny, folders, tmp_path):
    flags = ["--model", tiny, "--device", "cpu", "--no-chat", "--temperature", "0", "--max-new-tokens", "8"]
    adapters = [f"--lora-paths={name}={folder}" for name, folder in folders.items()]
    assert run(["generate", "Hello", *flags, *adapters, "--lora-path", "all", "--output", str(tmp_path / "out")]) == 0
    own, plain = site.service.engine.generate(
        ["Hello"] * 2, {"temperature": 0, "max_new_tokens": 8}, lora_path=["all", None]
    )
    assert json.loads((tmp_path / "out").read_text())["output_ids"] == own["output_ids"] != plain["output_ids"]


def test_the_workload_adapters_is_batch_beside_the_same_engine_without_them(tmp_path, monkeypatch):
    monkeypatch.setattr(
        bench_engine, "run_fresh", lambda name, task: measure(task | {"contender": name, "launched_at": 0})
    )
    arguments = ["--workload", "adapters", "--repeats", "1", "--output", str(tmp_path / "out.json")]
    assert run(["bench", "engine", "--model", "tiny", "--disable-cuda-graph", *arguments]) == 0
    results = read_results(tmp_path / "out.json")
    samples = {metric.name: metric.samples[0] for metric in results.metrics}
    assert samples["batch.speedup"] == samples["batch.throughput"] / samples["batch.plain.throughput"]
    assert results.observed["output_digests"] != results.observed["plain_digests"]
