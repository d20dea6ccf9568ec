"""A prompt far over the context is refused or cut after a bounded amount of tokenizing, which holds up no other."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tritium
from support import VOCAB, byte_tokenizer, fixed, save_tiny
from tritium.engine.frontend.prompt.long_texts import LONG_TEXT, LongTexts
from tritium.engine.frontend.prompt.tokenizer import PromptTokenizer

CONTEXT = 16384
FAR_TOO_LONG = "word " * (12 * CONTEXT)


@pytest.fixture(scope="module")
def long_engine(tmp_path_factory):
    path = save_tiny(tmp_path_factory.mktemp("long"), max_position_embeddings=CONTEXT)
    with tritium.Engine(path, device="cpu", max_running_requests=2) as engine:
        yield engine


@pytest.mark.parametrize("route", ["generate", "chat", "encode"])
def test_it_is_refused_early_while_a_neighbour_finishes(long_engine, monkeypatch, route):
    encode, lengths = LongTexts.encode, []
    has_begun, may_go_on = threading.Event(), threading.Event()

    def paused_encode(self, text, adds_special):
        lengths.append(len(text))
        has_begun.set()
        assert may_go_on.wait(120)
        return encode(self, text, adds_special)

    monkeypatch.setattr(LongTexts, "encode", paused_encode)
    prompt = [{"role": "user", "content": FAR_TOO_LONG}] if route == "chat" else FAR_TOO_LONG
    with ThreadPoolExecutor(1) as thread:
        refused = thread.submit(getattr(long_engine, route), prompt)
        assert has_begun.wait(120), refused.exception()
        assert len(long_engine.generate("Hello", fixed(4))["output_ids"]) == 4
        may_go_on.set()
        with pytest.raises(tritium.InputError, match=f"too many for the {CONTEXT} tokens"):
            refused.result()
    assert sum(lengths) <= 2 * CONTEXT + LONG_TEXT


def test_cutting_it_early_keeps_the_tokens_that_fit():
    tokenizer = byte_tokenizer()
    encoder = PromptTokenizer(tokenizer, VOCAB, CONTEXT, truncates=True)
    ids = encoder.tokenize(encoder.fitting(FAR_TOO_LONG), adds_special=True)
    assert len(ids) <= 2 * CONTEXT + LONG_TEXT
    assert ids[:CONTEXT] == tokenizer.encode(FAR_TOO_LONG[:CONTEXT])


def test_a_long_text_with_few_tokens_is_kept_whole():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["x" * 50])
    text = "x" * 50 * (CONTEXT - 1)
    encoder = PromptTokenizer(tokenizer, len(tokenizer), CONTEXT)
    assert encoder.tokenize(encoder.fitting(text), adds_special=True) == [len(tokenizer) - 1] * (CONTEXT - 1)
