"""A stream's chunks add up to the unstreamed answer, whichever way each is sent, and a connection has its limits."""

import asyncio
import json
import socket
import time
from contextlib import contextmanager
from itertools import pairwise
from unittest.mock import patch

import pytest

from support import fixed
from support.replies import ANSWER, ARGUMENTS, SCHEMAS, published, tool_template_names
from support.server import HELLO, serving, until
from support.templates import forced_replies, save_with_template, template_source
from tritium.engine.frontend.arguments import Arguments
from tritium.engine.worker.runner import Runner
from tritium.server import wire

pytestmark = pytest.mark.in_process
TEXT = 'Say "a\\b" \n\nif 1 < 2: é🙂\t[x] 100%s. '
CALLED = {"text": TEXT}
CALL = json.dumps({"name": "f", "arguments": CALLED})
REPLY = f"<think>\n{TEXT}\n</think>\n\n{TEXT}\n<tool_call>\n{CALL}\n</tool_call>"
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    with serving(save_with_template(tmp_path_factory.mktemp("qwen"), template_source("qwen3"))) as site:
        yield site


@contextmanager
def shortcut_texts(seconds=0.001):
    """Slow the steps so that the server keeps up, and yield a list that gets each text that is given to a shortcut."""
    launch, send, texts = Runner.launch, wire.Shortcut._send, []
    with (
        patch.object(Runner, "launch", lambda *args: (time.sleep(seconds), launch(*args))[1]),
        patch.object(wire.Shortcut, "_send", lambda self, text: texts.append(text) or send(self, text)),
    ):
        yield texts


def streamed(site, path, **body):
    with forced_replies(site, REPLY), shortcut_texts() as texts:
        status, events = site.ask(path, {"stream": True, **body})
    assert status == 200 and texts
    return [event for event in events if event != "[DONE]"]


def test_chat_chunks_add_up_for_each_choice(qwen):
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    chunks = streamed(qwen, "/v1/chat/completions", messages=HELLO, tools=tools, n=2, rid='a"%s')
    assert {chunk["id"] for chunk in chunks} == {'a"%s'}
    for index in range(2):
        choices = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["tool_calls"]
        deltas = [choice["delta"] for choice in choices]
        for field in "reasoning_content", "content":
            assert "".join(delta.get(field, "") for delta in deltas) == TEXT.strip()
        calls = [call for delta in deltas for call in delta.get("tool_calls", [])]
        assert json.loads("".join(call["function"]["arguments"] for call in calls)) == CALLED


def test_messages_deltas_add_up_within_their_blocks(qwen):
    events = streamed(qwen, "/v1/messages", messages=HELLO, tools=[{"name": "f", "input_schema": SCHEMA}])
    deltas = [event for event in events if event["type"] == "content_block_delta"]
    thinking, text, arguments = (
        "".join(event["delta"][field] for event in deltas if event["index"] == index)
        for index, field in enumerate(["thinking", "text", "partial_json"])
    )
    assert (thinking, text, json.loads(arguments)) == (TEXT.strip(), TEXT.strip(), CALLED)


def test_responses_events_are_numbered_and_their_deltas_add_up(qwen):
    tools = [{"type": "function", "name": "f", "parameters": SCHEMA}]
    events = streamed(qwen, "/v1/responses", input="Hello", tools=tools)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    reasoning, message, call = items = events[-1]["response"]["output"]
    added = [
        "".join(event.get("delta", "") for event in events if event.get("item_id") == item["id"]) for item in items
    ]
    assert added == [reasoning["content"][0]["text"], message["content"][0]["text"], call["arguments"]]
    assert (added[0], added[1], json.loads(added[2])) == (TEXT.strip(), TEXT.strip(), CALLED)


def test_completions_chunks_add_up(qwen):
    chunks = streamed(qwen, "/v1/completions", prompt="a", max_tokens=999, echo=True, stop="1 < 3")
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "a" + REPLY


def test_each_generate_chunk_is_what_the_engine_streams(qwen):
    params = {"max_new_tokens": 999}
    chunks = streamed(qwen, "/generate", text="a", sampling_params=params, rid="r")
    with forced_replies(qwen, REPLY):
        results = list(qwen.service.engine.generate("a", params, stream=True, rid="r"))
    by_length = {len(result["output_ids"]): result for result in results}
    assert chunks == [by_length[len(chunk["output_ids"])] for chunk in chunks]
    assert chunks[-1]["text"] == REPLY


@pytest.mark.sweep(sample=6)
@pytest.mark.parametrize("name", tool_template_names())
def test_plain_text_gives_what_a_whole_feed_gives(name):
    model = published(name)
    ids = model.encode(model.written([("edit", ARGUMENTS), ("edit.all-2", {})], ANSWER)[0])
    expected = model.pieces(ids, range(1, len(ids)))
    parser = model.parser(SCHEMAS)
    num_characters = num_fed_ids = num_plain = 0
    latest_kind = None
    for count, pieces in enumerate(expected, 1):
        text = model.tokenizer.backend_tokenizer.decode(ids[:count], skip_special_tokens=False).rstrip("\ufffd")
        new_text = text[num_characters:]
        num_characters = len(text)
        added = parser.feed_plain(new_text) if count < len(ids) else None
        if added is None:
            assert parser.feed(new_text, ids[num_fed_ids:count], count == len(ids)) == pieces
            num_fed_ids = count
        else:
            assert pieces == ([(latest_kind, added)] if added else [])
            num_plain += 1
        latest_kind = pieces[-1].kind if pieces else latest_kind
    assert num_plain > 20


def test_a_reader_that_is_behind_gets_all_tokens_as_one(site):
    engine = site.service.engine

    async def read_late():
        news = await engine.prepare([Arguments("a", fixed(10))], stream=True).async_progress()
        until(lambda: not engine.stats()["running_requests"] and not engine.stats()["waiting_requests"])
        await asyncio.sleep(0)
        return [(progress.new_text, list(progress.output_ids)) async for progress in news]

    whole = engine.generate("a", fixed(10))
    assert asyncio.run(read_late()) == [(whole["text"], whole["output_ids"])]


def test_stream_interval_spaces_a_servers_chunks(tiny):
    with serving(tiny, stream_interval=4) as site, shortcut_texts(0.005):
        chunks = site.ask("/generate", {"text": "a", "sampling_params": fixed(30), "stream": True})[1][:-1]
    counts = [len(chunk["output_ids"]) for chunk in chunks]
    assert len(counts) > 2 and counts[-1] == 30
    assert all(later - earlier >= 4 for earlier, later in pairwise(counts[:-1]))


def answer_to(site, *parts):
    """Return all that the server sends until it hangs up."""
    with socket.create_connection(("127.0.0.1", site.port), timeout=30) as client:
        received = b""
        try:
            for part in parts:
                client.sendall(part)
            while data := client.recv(1 << 16):
                received += data
        except ConnectionError:
            pass
        return received


@pytest.mark.parametrize(
    "beginning",
    [
        b"GET /",
        b"GET /health HTTP/1.1\r\nHost: localhost\r\nX: ",
        b"POST /generate HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: ",
    ],
    ids=["path", "header", "trailer"],
)
def test_headers_that_never_end_lose_their_connection(site, beginning):
    assert answer_to(site, beginning, *[b"a" * 4096] * 256)[:12] in (b"HTTP/1.1 400", b"")
    assert site.ask("/health", x_large="a" * 60000)[0] == 200
    site.assert_idle()


def test_a_flood_of_requests_ahead_of_their_answers_loses_its_connection(site):
    assert answer_to(site, b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n" * 500).count(b" 200 OK") < 100
    site.assert_idle()


def test_a_request_that_offers_an_upgrade_is_answered_with_its_body(site):
    body = b'{"prompt": "abc"}'
    head = b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 17\r\n"
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n\r\n"
    answers = answer_to(site, head + offer + body[:5], body[5:], head + b"Connection: close\r\n\r\n" + body)
    assert answers.count(b'"count":3') == 2
