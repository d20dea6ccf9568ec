import asyncio
import gc
import os
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import tritium
from support import assert_oracle, byte_tokenizer, fixed, prompt_of
from tritium.engine.frontend.detokenizer import Detokenizer
from tritium.engine.worker.runner import Runner

TOKENIZER = byte_tokenizer()


def drawn_from(text, count, seed, **params):
    """Parameters that draw from the bytes of `text` alone."""
    return fixed(count, temperature=30, seed=seed, logit_bias=dict.fromkeys(TOKENIZER.encode(text), 1e4), **params)


@pytest.fixture
def slow_steps(monkeypatch):
    """A tiny model would otherwise finish before the test can interrupt it."""
    launch = Runner.launch
    monkeypatch.setattr(Runner, "launch", lambda *args: (time.sleep(0.02), launch(*args))[1])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("stop", [None, ["aéa", "éé", "bab"]])
def test_streamed_equals_unstreamed_with_characters_and_stop_strings_across_tokens(engine, seed, stop):
    params = drawn_from("aéb", 120, seed, stop=stop)
    whole = engine.generate("x", params, return_logprob=True, rid="r")
    chunks = list(engine.generate("x", params, return_logprob=True, rid="r", stream=True))
    assert chunks[-1] == whole
    assert [len(chunk["output_ids"]) for chunk in chunks] == list(range(1, len(chunks) + 1))
    assert all(whole["text"].startswith(chunk["text"]) for chunk in chunks)
    assert not any(chunk["meta_info"]["finish_reason"] for chunk in chunks[:-1])

    ids = engine.generate("x", params | {"stop": None})["output_ids"]
    texts = [TOKENIZER.decode(ids[:count]) for count in range(121)]
    count, matched = next(
        ((i, each) for i, text in enumerate(texts) for each in stop or () if each in text), (120, None)
    )
    assert "é" in texts[-1] and bool(matched) == bool(stop)
    assert whole["output_ids"] == ids[:count]
    assert whole["text"] == (texts[count].partition(matched)[0] if matched else texts[count])
    assert whole["meta_info"]["finish_reason"].get("matched") == matched


@pytest.mark.parametrize("stream", [False, True])
def test_no_stop_trim_keeps_what_ended_the_text(engine, stream):
    def text_of(params, **more):
        result = engine.generate("x", params | {"no_stop_trim": True} | more, stream=stream)
        chunks = list(result) if stream else [result]
        assert all(chunks[-1]["text"].startswith(chunk["text"]) for chunk in chunks)
        return chunks[-1]["text"]

    params = drawn_from("abc", 120, 0)
    whole = text_of(params)
    assert text_of(params, stop="cab") == whole[: whole.index("cab") + 3]
    assert text_of(params, stop_token_ids=TOKENIZER.encode("c")) == whole[: whole.index("c") + 1]
    ends_at_once = {"logit_bias": {TOKENIZER.eos_token_id: 1e4}}
    assert text_of(ends_at_once) == ""
    assert text_of(ends_at_once, skip_special_tokens=False, spaces_between_special_tokens=False) == TOKENIZER.eos_token


@pytest.mark.parametrize(("spaces", "expected"), [(True, " 1 2"), (False, "12")])
def test_a_tokenizer_with_its_own_decoding_is_told_about_spaces(spaces, expected):
    class Digits:
        def decode(self, ids, spaces_between_special_tokens=False, **options):
            return (" " if spaces_between_special_tokens else "").join(map(str, ids))

    assert Detokenizer(Digits(), np.array([0]), False, spaces).finish([1, 2]) == expected


def test_a_stop_string_on_the_last_token_wins_and_one_before_min_new_tokens_does_not(engine):
    result = engine.generate("x", drawn_from("a", 2, 0, stop="aa"))
    assert (result["text"], result["meta_info"]["finish_reason"]) == ("", {"type": "stop", "matched": "aa"})
    assert engine.generate("x", drawn_from("a", 9, 0, stop="a", min_new_tokens=4))["text"] == "aaa"


def test_text_keeps_the_space_that_sentencepiece_drops_at_the_start():
    tokenizer = Tokenizer(models.WordLevel({"▁is": 0, "▁Par": 1, "is": 2}, "is"))
    tokenizer.decoder = decoders.Metaspace()
    detokenizer = Detokenizer(PreTrainedTokenizerFast(tokenizer_object=tokenizer), np.array([0]), True)
    assert [detokenizer.extend([1]), detokenizer.extend([2]), detokenizer.finish([0])] == [
        " Par",
        " Paris",
        " Paris is",
    ]


def test_a_streamed_batch_tells_its_results_apart(engine):
    params = fixed(4, temperature=1, n=2, seed=1)
    last = {chunk["index"]: chunk["output_ids"] for chunk in engine.generate(["a", "b"], params, stream=True)}
    assert last == dict(enumerate(result["output_ids"] for result in engine.generate(["a", "b"], params)))


def test_abort_request_ends_every_sample_with_what_it_has(engine, slow_steps):
    chunks = engine.generate("a", fixed(150, n=2), rid="r", stream=True)
    next(chunks)
    with pytest.raises(ValueError, match="'r' belongs to a request that has not finished"):
        engine.generate("b", rid="r")
    assert engine.flush_cache() is False
    engine.abort_request("unknown")
    engine.abort_request("r")
    ended = [chunk for chunk in chunks if chunk["meta_info"]["finish_reason"]]
    assert sorted(chunk["meta_info"]["id"] for chunk in ended) == ["r_0", "r_1"]
    assert all(
        chunk["meta_info"]["finish_reason"]["type"] == "abort" and 0 < len(chunk["output_ids"]) < 150 for chunk in ended
    )


def test_a_caller_that_goes_away_frees_its_request(engine, slow_steps):
    async def cancelled():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.async_generate("a", fixed(150)), 0.1)

    for leave in (lambda: engine.generate("a", fixed(150), stream=True).close(), lambda: asyncio.run(cancelled())):
        leave()
        assert engine.stats()["running_requests"] == engine.stats()["waiting_requests"] == 0


def test_async_calls_equal_blocking_ones(engine):
    async def both():
        chunks = await engine.async_generate("b", fixed(5), stream=True, rid="b")
        return await engine.async_generate(["a"], fixed(7), rid=["a"]), [chunk async for chunk in chunks][-1]

    assert asyncio.run(both()) == (engine.generate(["a"], fixed(7), rid=["a"]), engine.generate("b", fixed(5), rid="b"))


def test_threads_and_a_second_engine_each_get_their_own_answers(engine, tiny, tiny_qwen3):
    def ask(i):
        target, path = ((engine, tiny), (other, tiny_qwen3))[i % 2]
        prompt = prompt_of(5 + i, i % 3)
        return path, prompt, target.generate(input_ids=prompt, sampling_params=fixed(9), return_logprob=True)

    with tritium.Engine(tiny_qwen3, device="cpu") as other, ThreadPoolExecutor(8) as pool:
        for answer in list(pool.map(ask, range(24))):
            assert_oracle(*answer)


def test_shutdown_aborts_open_requests_and_frees_the_thread_and_the_pool(tiny, slow_steps):
    threads, engine = threading.active_count(), tritium.Engine(tiny, device="cpu")
    pool = engine._loop.call(lambda core: weakref.ref(core.runner.kv_cache.caches[0][0].keys)).result()
    chunks = engine.generate("a", fixed(150), stream=True)
    engine.shutdown()
    engine.shutdown()
    assert list(chunks)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    assert pool() is None and threading.active_count() == threads
    with pytest.raises(tritium.EngineError, match="shut down"):
        engine.generate("a")


def test_a_forgotten_engine_stops_but_not_while_its_stream_is_open(tiny):
    threads = threading.active_count()
    chunks = tritium.Engine(tiny, device="cpu").generate("a", fixed(30), stream=True)
    gc.collect()
    assert len(list(chunks)[-1]["output_ids"]) == 30
    gc.collect()
    assert threading.active_count() == threads


def test_a_failure_in_the_loop_reaches_every_caller(tiny, monkeypatch):
    with tritium.Engine(tiny, device="cpu") as engine:
        monkeypatch.setattr(Runner, "launch", lambda *args: 1 / 0)
        for call in (lambda: engine.generate(["a", "b"]), engine.stats):
            with pytest.raises(tritium.EngineError, match="ZeroDivisionError"):
                call()


def test_one_rid_aborts_every_prompt_of_its_list(engine, slow_steps):
    chunks = engine.generate(["a", "b"], fixed(150), rid="both", stream=True)
    engine.abort_request("both")
    assert [reason["type"] for chunk in chunks if (reason := chunk["meta_info"]["finish_reason"])] == ["abort"] * 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_engine_in_a_forked_child_refuses_instead_of_hanging(engine):
    if not (child := os.fork()):
        signal.alarm(10)
        try:
            engine.stats()
        except tritium.EngineError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_stream_interval_spaces_the_results_between_the_first_and_the_last(tiny):
    with tritium.Engine(tiny, device="cpu", stream_interval=4) as engine:
        chunks = list(engine.generate("a", fixed(11), stream=True, rid="r"))
        assert [len(chunk["output_ids"]) for chunk in chunks] == [1, 5, 9, 11]
        assert chunks[-1]["text"] == engine.generate("a", fixed(11))["text"]
