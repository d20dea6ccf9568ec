"""A prefill engine and a decode engine give one engine's answers, and neither waits for ever for the other."""

import asyncio
import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from itertools import count

import pytest
import torch

import tritium
from support import HIDDEN, assert_oracle, assert_same, fixed, prompt_of, save_tiny, tiers_of
from support.drafts import save_twin
from support.handover import ROOMS, THREADS, Pair, paired
from support.hybrids import save_hybrid
from support.media import WHISPER_BANNED, assert_matches, marks, network, picture, sound, whisper_inputs
from support.server import HELLO, Site, free_port, process, serving, until
from tritium.engine.kv_transfer import link, transfers
from tritium.engine.kv_transfer.protocol import Abort, Hello
from tritium.messaging import Codec

PROMPT = prompt_of(42)


@pytest.fixture
def pair(tiny):
    with paired(tiny, enable_kv_canary=True) as pair:
        yield pair


def message_of(result):
    return result["meta_info"]["finish_reason"]["message"]


def test_the_decode_side_computes_only_the_last_page_and_gets_each_page_once(tiny, pair):
    for cached in 0, 40:
        result, first = pair.generate(None, fixed(9), input_ids=PROMPT, return_logprob=True)
        assert_oracle(tiny, PROMPT, result)
        assert first["output_ids"] == result["output_ids"][:1] and result["meta_info"]["cached_tokens"] == cached
    assert [each["tokens"] for each in pair.decode.step_records()] == [3, *[1] * 7] * 2
    assert [each["tokens"] for each in pair.prefill.step_records()] == [16, 16, 10, 2]
    sent, got = (engine.stats()["cache_tiers"]["peer"] for engine in pair.engines)
    assert (got["hit_tokens"], got["bytes_read"], got["errors"]) == (40, sent["bytes_written"], 0)


@pytest.mark.parametrize("family", ["Llama", "Qwen3Next"])
def test_without_a_prefix_cache_pages_move_but_are_neither_shared_nor_kept(tiny, tmp_path, family):
    path = tiny if family == "Llama" else save_hybrid(tmp_path, family)
    with paired(path, disable_radix_cache=True) as pair:
        for _ in range(2):
            results, _ = pair.generate(None, fixed(9), input_ids=[PROMPT] * 2, return_logprob=True)
            for result in results:
                assert_oracle(path, PROMPT, result)
                assert result["meta_info"]["cached_tokens"] == 0
        pair.assert_free()
        for engine in pair.engines:
            stats = engine.stats()
            assert stats["pages_cached"] == stats["cache_tiers"]["host"]["pages_cached"] == 0
        assert sum(record["tokens"] for record in pair.prefill.step_records()) == 4 * len(PROMPT)
        assert pair.decode.stats()["cache_tiers"]["peer"]["hit_tokens"] == 4 * 40


def test_one_side_alone_may_be_without_a_prefix_cache(tiny, pair):
    options = {"device": "cpu", "page_size": 4, "max_total_tokens": 256, "enable_kv_canary": True}
    with tritium.Engine(tiny, disaggregation_mode="decode", disable_radix_cache=True, **options) as decode:
        mixed = Pair(pair.prefill, decode)
        for cached in 0, 40:
            result, _ = mixed.generate(None, fixed(9), input_ids=PROMPT, return_logprob=True)
            assert_oracle(tiny, PROMPT, result)
            assert result["meta_info"]["cached_tokens"] == cached
        assert decode.stats()["cache_tiers"]["peer"]["hit_tokens"] == 2 * 40


def test_an_encoder_decoder_goes_on_from_the_peers_first_token(tiny_family):
    path = tiny_family("T5")
    with paired(path, logprobs_mode="raw") as pair:
        result, first = pair.generate(None, fixed(6), input_ids=PROMPT, return_logprob=True)
        assert [record["tokens"] for record in pair.decode.step_records()] == [2, 1, 1, 1, 1]
    assert first["output_ids"] == result["output_ids"][:1]
    start = torch.tensor([[network(path).generation_config.decoder_start_token_id]])
    assert_matches(path, {"input_ids": torch.tensor([PROMPT]), "decoder_input_ids": start}, result)


@pytest.mark.parametrize("language", [None, "de"])
def test_a_transcription_hands_over_its_first_request(tiny_family, language):
    path = tiny_family("Whisper")
    params = fixed(6, language=language) if language else fixed(6)
    with paired(path, logprobs_mode="raw", max_total_tokens=2048) as pair:
        result, first = pair.generate(None, params, audio_data=sound(0), return_logprob=True)
        assert pair.prefill.stats()["steps"] == 1
        assert pair.decode.stats()["steps"] == (5 if language else 6)
    assert first["output_ids"] == (result["output_ids"][:1] if language else [])
    prompt = language and "<|startoftranscript|><|de|><|transcribe|><|notimestamps|>"
    assert_matches(path, whisper_inputs(path, sound(0), prompt), result, WHISPER_BANNED)


def test_every_kind_of_request_equals_one_engine_s(engine, pair):
    letters = fixed(12, temperature=1.0, seed=5, logit_bias=dict.fromkeys(range(64, 90), 30.0))
    whole = engine.generate(None, letters, input_ids=PROMPT)
    scored = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2, "token_ids_logprob": [3]}
    for params, more in [
        (letters, scored | {"return_hidden_states": True}),
        (letters | {"n": 3, "frequency_penalty": 1.0, "repetition_penalty": 1.3}, {}),
        (letters | {"stop_token_ids": whole["output_ids"][:1]}, scored),
        (letters | {"stop_token_ids": whole["output_ids"][:1], "min_new_tokens": 3}, {}),
        *((letters | {"stop": whole["text"][:length]}, {}) for length in (1, 2)),
        *((fixed(length), scored) for length in (0, 1, 2)),
        ({"regex": "[0-9]{4}x", "temperature": 1.0, "seed": 1}, {}),
        (letters, {"input_ids": [prompt_of(length) for length in (1, 4, 5, 148)]}),
        (letters, {"input_ids": None, "input_embeds": torch.ones(9, HIDDEN).cumsum(0).cumsum(1).sin()}),
    ]:
        given = {"input_ids": PROMPT} | more
        assert_same(pair.generate(None, params, **given)[0], engine.generate(None, params, **given))


@pytest.mark.parametrize("kind", ["windows", "eagle3 tree", "experts"])
def test_many_requests_pass_through_small_pools(tiny, drafters, tmp_path, kind):
    path, prompts = tiny, [prompt_of(20 + seed, seed % 9) for seed in range(24)]
    if kind == "windows":
        path = save_tiny(tmp_path, "Gemma3", sliding_window=7, layer_types=["sliding_attention", "full_attention"])
    elif kind == "experts":
        path = save_tiny(tmp_path, "Mixtral", num_local_experts=4)
    with paired(path, max_total_tokens=96, **drafters.get(kind, {})) as pair:
        asked = {"return_logprob": True, "return_routed_experts": kind == "experts"}
        for prompt, result in zip(prompts, pair.generate(None, fixed(9), input_ids=prompts, **asked)[0], strict=True):
            assert_oracle(path, prompt, result)
            assert len(result["output_ids"]) == 9
            assert kind != "experts" or len(result["meta_info"]["routed_experts"]) == len(prompt) + 8
        tiers = pair.decode.stats()["cache_tiers"]
        assert sum(each["hit_tokens"] for each in tiers.values()) >= sum(len(each) - 4 for each in prompts)
        assert not tiers["peer"]["errors"]


def test_a_picture_s_positions_survive_the_hand_over(tiny_family):
    given = {"image_data": picture(0, 90, 60), "return_logprob": True}
    prompt = f"a {marks('Qwen2VL')['image']} b"
    with paired(tiny_family("Qwen2VL")) as pair:
        result = pair.generate(prompt, fixed(9), **given)[0]
        assert pair.decode.stats()["cache_tiers"]["peer"]["hit_tokens"] and pair.decode.flush_cache()
        assert_same(result, pair.decode.generate(prompt, fixed(9), **given))


def test_a_peer_that_never_comes_or_differs_ends_the_request(tiny, tmp_path):
    with paired(tiny, disaggregation_timeout=0.3) as pair:
        assert "no decode server came" in message_of(pair.prefill.generate("abc", **pair.room()))
        assert "did not get this request" in message_of(pair.decode.generate("abc", **pair.room()))
        nowhere = pair.room() | {"bootstrap_port": free_port()}
        assert "no prefill server answers" in message_of(pair.decode.generate("abc", **nowhere))
    with paired(tiny, save_twin(tmp_path, tiny)) as pair:
        assert all("differ in weights" in message_of(each) for each in pair.generate("abc"))
    with paired(tiny) as pair:
        first = pair.prefill.generate("abd", stream=True, **(room := pair.room()))
        assert "another request is waiting" in message_of(pair.prefill.generate("abc", **room))
        assert all("differ in prompt" in message_of(each) for each in (pair.decode.generate("abc", **room), *first))


def test_a_peer_of_another_version_is_named(pair, monkeypatch):
    """Only the decode side's hello has the other version's types."""
    other_version = Codec(Hello | Abort)
    monkeypatch.setattr(link.Wire, "send", lambda wire, message: wire.socket.send_bytes(other_version.encode(message)))
    assert "run different versions of tritium" in message_of(pair.decode.generate("abc", **pair.room()))


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_an_abort_during_the_transfer_frees_both_sides(tiny, pair, monkeypatch, side):
    send, sent = link.Link.send, []

    async def send_a_few(self, message):
        sent.append(message)
        if len(sent) == 8:
            await asyncio.wait([self.wire.incoming])  # until the peer gives up
        await send(self, message)

    monkeypatch.setattr(link.Link, "send", send_a_few)
    both = THREADS.submit(pair.generate, None, fixed(9), input_ids=PROMPT, rid="a")
    until(lambda: len(sent) == 8 and pair.decode.stats()["cache_tiers"]["peer"]["bytes_read"])
    getattr(pair, side).abort_request("a")
    messages = dict(zip(("decode", "prefill"), map(message_of, both.result()), strict=True))
    assert messages.pop(side) == "aborted by abort_request" and "the peer " in messages.popitem()[1]
    pair.assert_free()
    monkeypatch.undo()
    assert_oracle(tiny, PROMPT, pair.generate(None, fixed(9), input_ids=PROMPT, return_logprob=True)[0])


def test_a_page_that_is_damaged_on_the_way_is_computed(tiny, pair, monkeypatch):
    encode, sent = transfers.encode_page, count()
    monkeypatch.setattr(transfers, "encode_page", lambda *args: encode(*args)[: -1 if next(sent) == 3 else None])
    assert_oracle(tiny, PROMPT, pair.generate(None, fixed(9), input_ids=PROMPT, return_logprob=True)[0])
    peer = pair.decode.stats()["cache_tiers"]["peer"]
    assert (peer["hit_tokens"], peer["errors"]) == (12, 1)


def test_bad_rooms_and_a_taken_port_are_refused(tiny, engine, pair):
    with pytest.raises(tritium.InputError, match="needs an engine with disaggregation_mode"):
        engine.generate("a", bootstrap_room=1)
    for name, value in ("room", -1), ("host", None), ("host", "a/b"), ("port", 0):
        with pytest.raises(tritium.InputError, match=f"bootstrap_{name} must be"):
            pair.decode.generate("a", **pair.room() | {f"bootstrap_{name}": value})
    with pytest.raises(tritium.InputError, match="cannot listen"):
        tritium.Engine(
            tiny, disaggregation_mode="prefill", disaggregation_bootstrap_port=pair.address["bootstrap_port"]
        )


@pytest.mark.slow
def test_a_peer_that_freezes_or_dies_ends_the_request(tiny):
    """The decode side waits for host pages that never come, so it has met its peer and has asked for nothing."""
    flags = "--model", tiny, "--page-size", 4, "--disaggregation-mode", "prefill", "--disaggregation-bootstrap-port", 0
    options = {"disaggregation_mode": "decode", "disaggregation_timeout": 4}
    with process(*flags) as (prefill, site), serving(tiny, **options) as decode:
        port = site.ask("/server_info")[1]["internal_states"][0]["bootstrap_port"]
        line = decode.service.engine._loop.call(lambda core: tiers_of(core).claim_queue).result()
        line.append("another request")
        for stop in signal.SIGSTOP, signal.SIGKILL:
            body = {"text": "abc", "bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": next(ROOMS)}
            connection, answer = site.send("/generate", body), THREADS.submit(decode.ask, "/generate", body)
            until(lambda: len(line) == 2)
            prefill.send_signal(stop)
            status, error = answer.result()
            assert status == 503 and "hung up or stopped answering" in error["error"]["message"]
            prefill.send_signal(signal.SIGCONT)
            connection.close()
            decode.assert_idle()


@contextmanager
def routing(workers, *flags):
    pytest.importorskip("sglang_router")
    ports = ["--port", port := free_port(), "--prometheus-port", free_port()]
    command = [sys.executable, "-m", "sglang_router.launch_router", "--host", "127.0.0.1", *ports, *flags]
    command += ["--prometheus-host", "127.0.0.1", "--worker-startup-check-interval", 1, "--log-level", "error"]
    with subprocess.Popen(list(map(str, command))) as router:

        def has_workers():
            assert router.poll() is None
            try:
                return sum(each["is_healthy"] for each in site.ask("/workers")[1]["workers"]) == workers
            except ConnectionError:
                return False

        try:
            site = Site(port)
            until(has_workers)
            yield site
        finally:
            router.kill()


def test_sglang_s_router_drives_the_pair(tiny):
    with (
        serving(tiny, disaggregation_mode="prefill", disaggregation_bootstrap_port=(port := free_port())) as prefill,
        serving(tiny, disaggregation_mode="decode", enable_metrics=True) as decode,
        routing(2, "--pd-disaggregation", "--prefill", prefill.url, port, "--decode", decode.url) as router,
    ):
        body = {"input_ids": PROMPT, "sampling_params": fixed(9), "return_logprob": True, "logprob_start_len": 0}
        whole = json.load(router.send("/generate", body).getresponse())  # merging logprobs, it drops the content type
        for result in whole, router.ask("/generate", body | {"stream": True})[1][-2]:
            assert_oracle(tiny, PROMPT, result)
            assert len(result["meta_info"]["input_token_logprobs"]) == 42 and len(result["output_ids"]) == 9
        sampled = {"model": tiny, "max_tokens": 7, "seed": 1, "n": 2, "temperature": 1}
        for path, asked in (
            ("/v1/chat/completions", sampled | {"messages": HELLO}),
            ("/v1/completions", sampled | {"prompt": ["one thing", "and another"], "echo": True, "logprobs": 1}),
        ):
            routed = json.load(router.send(path, asked).getresponse())
            assert_same(routed["choices"], decode.ask(path, asked)[1]["choices"])
        assert prefill.stats()["steps"] < decode.stats()["steps"]
        hits = decode.stats()["cache_tiers"]["peer"]["hit_tokens"]
        assert hits > 60 and f'tier="peer"}} {hits}.0' in decode.ask("/metrics")[1]
        prefill.assert_idle()
        decode.assert_idle()


def test_sglang_s_router_balances_two_replicas_that_share_storage(tiny, tmp_path):
    options = {"enable_hierarchical_cache": True, "hicache_storage_url": tmp_path, "hicache_prefetch_threshold": 4}
    options |= {"hicache_prefetch_timeout": 60}
    with (
        serving(tiny, **options) as one,
        serving(tiny, **options) as two,
        routing(2, "--policy", "round_robin", "--worker-urls", one.url, two.url) as router,
    ):
        for cached in 0, 40:
            result = router.ask("/generate", {"input_ids": PROMPT, "sampling_params": fixed(2), "return_logprob": True})
            assert_oracle(tiny, PROMPT, result[1])
            assert result[1]["meta_info"]["cached_tokens"] == cached
            until(lambda: len(list(tmp_path.glob("*/*.kv"))) == 10)
        assert one.stats()["steps"] and two.stats()["steps"]
        assert sum(each.stats()["cache_tiers"]["storage"]["hit_tokens"] for each in (one, two)) == 40
