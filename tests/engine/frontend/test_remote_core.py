"""A frontend that reaches its core through messages gives what the core's own frontend gives.

Both ends are in this process. tests/server/test_workers.py has real processes.
"""

import asyncio
import gc
import socket
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import tritium
from support import HIDDEN, assert_same, fixed, prompt_of
from support.lora import save_adapter
from support.media import marks, picture, sound
from support.server import until
from tritium.engine.core.job import Job
from tritium.engine.frontend.arguments import Arguments
from tritium.engine.frontend.core_client import CoreClient
from tritium.engine.remote.client import RemoteCore
from tritium.errors import EngineError, InputError
from tritium.layers import TokenInput
from tritium.messaging import Channel
from tritium.messaging.peer import Peer, forwarded_methods
from tritium.models import registry
from tritium.models.families.dense.llama import Llama

PROMPTS = [prompt_of(length, length) for length in (5, 17, 9, 26, 3, 12)]


@contextmanager
def frontend_of(engine, number=0):
    core_end, frontend_end = (Peer(Channel(end), "the other end has gone") for end in socket.socketpair())
    engine.serve_frontend(core_end)
    core_end.start()
    event_loop = asyncio.new_event_loop()
    thread = threading.Thread(target=event_loop.run_forever)
    thread.start()
    try:
        with tritium.Engine.connect(frontend_end, engine.options, number, event_loop) as frontend:
            yield frontend
        core_end.closed.result(60)
    finally:
        event_loop.call_soon_threadsafe(event_loop.stop)
        thread.join()
        event_loop.close()


@pytest.fixture
def frontend(engine):
    with frontend_of(engine) as frontend:
        yield frontend


def assert_streams_are_whole(frontend, engine, params):
    """Every chunk continues the one before it, and the last is the result of a request that is not streamed."""
    chunks = list(frontend.generate(None, params, input_ids=PROMPTS, stream=True))
    expected = engine.generate(None, params, input_ids=PROMPTS)
    for index, result in enumerate(expected):
        own = [chunk for chunk in chunks if chunk["index"] == index]
        lengths = [len(chunk["output_ids"]) for chunk in own]
        assert lengths == sorted(set(lengths)) and len(own) > 2
        assert all(chunk["output_ids"] == result["output_ids"][: len(chunk["output_ids"])] for chunk in own)
        assert (own[-1]["text"], own[-1]["output_ids"]) == (result["text"], result["output_ids"])
    return chunks


def test_a_step_is_one_message_and_runs_no_python_for_each_stream(engine, monkeypatch):
    messages = []
    take_step = RemoteCore.take_step

    def record_step(core, updates, job_numbers, token_ids):
        messages.append(token_ids)
        take_step(core, updates, job_numbers, token_ids)

    monkeypatch.setattr(RemoteCore, "take_step", record_step)
    sends = []
    send = Job.send
    monkeypatch.setattr(Job, "send", lambda job: (sends.append(job), send(job)))
    with frontend_of(engine) as frontend:
        steps_before = engine.stats()["steps"]
        chunks = list(frontend.generate(None, fixed(30), input_ids=PROMPTS, stream=True))
        assert len(messages) <= engine.stats()["steps"] - steps_before
    assert len(sends) == 2 * len(PROMPTS)  # the first token and the last
    assert sum(map(len, messages)) == 28 * len(PROMPTS)
    assert sum(len(chunk["output_ids"]) == 30 for chunk in chunks) == len(PROMPTS)


def test_two_frontends_get_only_their_own_tokens_through_retractions(tiny):
    options = {"device": "cpu", "page_size": 4, "max_total_tokens": 96, "max_running_requests": 4}
    with tritium.Engine(tiny, **options) as engine, frontend_of(engine) as first, frontend_of(engine, 1) as second:
        other_prompts = [prompt[::-1] for prompt in PROMPTS]
        other_stream = second.generate(None, fixed(30), input_ids=other_prompts, stream=True)
        assert_streams_are_whole(first, engine, fixed(40))
        last_chunks = {chunk["index"]: chunk["output_ids"] for chunk in other_stream}
        assert engine.stats()["retractions"] > 0
        for result in engine.generate(None, fixed(30), input_ids=other_prompts):
            assert last_chunks[result["index"]] == result["output_ids"]


def test_streams_with_drafts_get_several_tokens_a_step_and_their_counts(tiny):
    with tritium.Engine(tiny, device="cpu", speculative_algorithm="NGRAM") as engine, frontend_of(engine) as frontend:
        chunks = assert_streams_are_whole(frontend, engine, fixed(40, logit_bias={40: 100}))
        assert len(chunks) < 40 * len(PROMPTS) and chunks[-1]["meta_info"]["spec_verify_ct"] > 0


CALLS = {
    "logprobs": {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2, "token_ids_logprob": [3]},
    "hidden states": {"return_hidden_states": True},
    "samples": {"sampling_params": fixed(6, n=3, temperature=1, sampling_seed=7)},
    "a grammar": {"sampling_params": {"regex": "[0-9]{5}", "n": 2, "sampling_seed": 1}},
    "a stop string": {"sampling_params": fixed(9, logit_bias={64: 100}, stop="aaa")},
    "embeddings": {
        "input_ids": None,
        "input_embeds": np.random.default_rng(0).normal(size=(7, HIDDEN)),
        "sampling_params": fixed(4, n=2),
    },
}


@pytest.mark.parametrize("name", CALLS)
def test_a_result_is_that_of_the_engine_itself(frontend, engine, name):
    arguments = {"sampling_params": fixed(6), "input_ids": PROMPTS[:2]} | CALLS[name]
    expected = engine.generate(**arguments)
    assert_same(frontend.generate(**arguments), expected)
    last_chunks = {chunk["index"]: chunk for chunk in frontend.generate(**arguments, stream=True)}
    assert_same([last_chunks[index] for index in range(len(expected))], expected)


def test_embeddings_cache_hits_and_refusals_cross(frontend, engine):
    assert_same(frontend.encode(["one", "three"]), engine.encode(["one", "three"]))
    assert frontend.generate(None, fixed(1), input_ids=PROMPTS[3])["meta_info"]["cached_tokens"] == 0
    chunks = frontend.generate(None, fixed(5), input_ids=PROMPTS[3], stream=True)
    assert {chunk["meta_info"]["cached_tokens"] for chunk in chunks} == {24}
    with pytest.raises(InputError, match="regex is not valid"):
        frontend.generate("a", {"regex": "("})
    with pytest.raises(InputError, match="needs an engine with lora_paths"):
        frontend.generate("a", lora_path="absent")
    assert frontend.step_records()[-1] == engine.step_records()[-1]
    assert frontend.flush_cache() and frontend.stats()["pages_cached"] == 0


def test_a_plugins_prepare_runs_on_the_built_model_for_every_frontend(tiny, engine, monkeypatch):
    class Shifted(Llama):
        """Drops a prompt's first token, and embeds the others by an input that `prepare` gives."""

        def build(self, config, kernels):
            super().build(config, kernels)
            self.inputs.append(TokenInput("shifted", (), torch.int32))
            self.shift = 1

        def prepare(self, ids):
            ids, inputs = super().prepare(ids[1:])
            return ids, inputs | {"shifted": torch.from_numpy(ids + self.shift).int()}

        def embed(self, step):
            return super().embed(step._replace(input_ids=step.inputs["shifted"].to(step.input_ids.dtype)))

    expected = engine.encode(input_ids=[7, 8, 9])["embedding"]
    monkeypatch.setitem(registry._registered[False], "LlamaForCausalLM", Shifted)
    with tritium.Engine(tiny, device="cpu") as plugged, frontend_of(plugged) as frontend:
        for asked in (plugged, frontend):
            assert asked.encode(input_ids=[5, 6, 7, 8])["embedding"] == pytest.approx(expected, abs=1e-5)


def test_frontends_do_not_repeat_each_others_seeds(tiny):
    with tritium.Engine(tiny, device="cpu", random_seed=3) as engine:
        with frontend_of(engine) as first, frontend_of(engine, 1) as second:
            own, *others = (asked.generate("a", fixed(12, temperature=5)) for asked in (engine, first, second))
        assert own["output_ids"] == others[0]["output_ids"] != others[1]["output_ids"]


def test_pictures_are_preprocessed_by_the_frontend_and_only_when_needed(tiny_family):
    arguments = {"prompt": f"a{marks('Qwen2VL')['image']}b", "image_data": picture(0), "return_logprob": True}
    with tritium.Engine(tiny_family("Qwen2VL"), device="cpu") as engine:
        with frontend_of(engine) as first, frontend_of(engine, 1) as second:
            results = [frontend.generate(sampling_params=fixed(4), **arguments) for frontend in (first, second)]
            assert engine.stats()["encoder_runs"] == 1
            assert not engine.input_processor.reader.media_loader.cache.entries
            assert first.flush_cache()
            until(lambda: not second.input_processor.reader.media_loader.cache.entries)
        assert_same(results, [engine.generate(sampling_params=fixed(4), **arguments)] * 2)


def test_a_transcription_runs_its_windows_in_the_core(tiny_family):
    arguments = {"audio_data": sound(0, 1.6), "return_logprob": True}
    with tritium.Engine(tiny_family("Whisper"), device="cpu", context_length=16) as engine:
        with frontend_of(engine) as frontend:
            *_, last_chunk = frontend.generate(**arguments, stream=True)
        assert engine.flush_cache() and engine.stats()["encoder_runs"] > 1
        assert_same(last_chunk, engine.generate(**arguments))


def test_an_encoders_adapter_applies_and_outlives_its_name(tiny_family, tmp_path):
    base = tiny_family("T5")
    folder = save_adapter(tmp_path, base, kind="T5ForConditionalGeneration")
    arguments = {"sampling_params": fixed(4), "input_ids": PROMPTS[1], "return_logprob": True, "lora_path": "a"}
    with tritium.Engine(base, device="cpu", lora_paths={"a": folder}) as engine, frontend_of(engine) as frontend:
        expected = engine.generate(**arguments)
        assert engine.flush_cache()
        call = frontend.prepare([Arguments(**arguments)])
        assert frontend.unload_lora_adapter("a")["loaded_adapters"] == engine.lora_adapters == {}
        assert_same(list(call.outputs()), [expected])

        (session,) = engine._frontend_host.sessions
        assert session.leases
        del call
        gc.collect()
        until(lambda: not session.leases and not session.jobs)


def test_each_end_learns_that_the_other_has_gone(tiny):
    with tritium.Engine(tiny, device="cpu") as engine, frontend_of(engine) as staying:
        with frontend_of(engine, 1) as leaving:
            lost = leaving.generate("a", fixed(150, n=64), rid="mine", stream=True)
            leaving.shutdown()
            with pytest.raises(EngineError, match="the other end has gone"):
                list(lost)
        until(lambda: not engine.stats()["running_requests"])
        assert len(staying.generate("a", fixed(2), rid="mine")["output_ids"]) == 2
        assert engine.stats()["steps"] < 150

        engine.shutdown()
        until(lambda: staying.stop_reason == "the engine has been shut down")
        with pytest.raises(EngineError, match="shut down"):
            staying.generate("a")


def test_every_call_to_the_core_can_be_sent():
    assert {"stats", "flush", "abort_by_id"} <= forwarded_methods(CoreClient).keys()
