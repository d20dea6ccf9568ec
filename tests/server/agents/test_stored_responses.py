"""Responses that are kept for `previous_response_id`."""

import asyncio
import json
import re

import openai
import pytest

from support.agents import PATH_SCHEMA, call_text, text_of
from support.templates import forced_replies
from tritium.server.response_store import ResponseStore

TOOLS = [{"type": "function", "name": "read", "parameters": PATH_SCHEMA}]
BRIEF = {"model": "tiny", "input": "Hello", "max_output_tokens": 2}


@pytest.mark.in_process
def test_a_chain_of_responses_has_the_prompt_of_its_whole_history(agent_site):
    responses = agent_site.openai.responses
    common = {"model": "tiny", "tools": TOOLS}
    question = {"role": "user", "content": "Go"}
    thanks = {"role": "user", "content": "Thanks"}
    with forced_replies(agent_site, "<think>\nHm\n</think>\n\n" + call_text("read", path="a"), "Done") as prompts:
        *_, last_event = responses.create(**common, input="Go", instructions="Only at first", stream=True)
        first = last_event.response
        result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Rain"}
        second = responses.create(**common, input=[result], previous_response_id=first.id)
        references = [{"type": "item_reference", "id": first.output[0].id}, {"id": first.output[1].id}]
        responses.create(**common, input=[question, *references, result])
        responses.create(**common, input=[question, *first.output, result])
        responses.delete(first.id)  # the second holds all that it needs
        responses.create(**common, input=[thanks], previous_response_id=second.id)
        responses.create(**common, input=[question, *first.output, result, *second.output, thanks])
    assert prompts[1] == prompts[2] == prompts[3] and prompts[4] == prompts[5]
    assert "Rain" in text_of(agent_site, prompts[4]) and "Only at first" not in text_of(agent_site, prompts[4])
    assert second.previous_response_id == first.id
    with pytest.raises(openai.BadRequestError, match="not found"):
        responses.create(**common, input=references)


def test_a_response_is_read_until_it_is_deleted(agent_site):
    responses = agent_site.openai.responses
    response = responses.create(**BRIEF, metadata={"job": "7"})
    assert re.fullmatch("resp_[0-9a-f]{32}", response.id) and response.store and response.metadata == {"job": "7"}
    assert responses.retrieve(response.id) == response
    responses.delete(response.id)
    for ask in responses.retrieve, responses.delete:
        with pytest.raises(openai.NotFoundError):
            ask(response.id)
    with pytest.raises(openai.BadRequestError) as caught:
        responses.create(**BRIEF, previous_response_id=response.id, stream=True)
    assert (caught.value.code, caught.value.param) == ("previous_response_not_found", "previous_response_id")


@pytest.mark.parametrize("fields", [{"store": False}, {"extra_body": {"rid": "mine"}}])
def test_nothing_is_stored_on_request_or_under_an_id_that_the_client_chose(agent_site, fields):
    response = agent_site.openai.responses.create(**BRIEF, **fields)
    assert response.store is False
    with pytest.raises(openai.NotFoundError):
        agent_site.openai.responses.retrieve(response.id)
    with pytest.raises(openai.BadRequestError, match="store cannot go with rid"):
        agent_site.openai.responses.create(**BRIEF, store=True, extra_body={"rid": "mine"})


@pytest.mark.in_process
def test_a_response_that_does_not_fit_says_that_it_is_not_stored(agent_site, monkeypatch):
    monkeypatch.setattr(agent_site.service.shared.responses, "_max_bytes", 0)
    *_, last_event = agent_site.openai.responses.create(**BRIEF, stream=True)
    assert last_event.response.store is False


def test_a_stream_that_is_aborted_fails_and_is_not_stored(agent_site):
    request = {"model": "tiny", "input": "Hello", "extra_body": {"ignore_eos": True}}
    with agent_site.openai.responses.with_streaming_response.create(**request, stream=True) as stream:
        events = (json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: "))
        response_id = next(events)["response"]["id"]
        agent_site.ask("/abort_request", {"rid": response_id})
        *_, error, failure = events
    assert (error["type"], failure["type"]) == ("error", "response.failed")
    assert (failure["response"]["status"], failure["response"]["error"]["code"]) == ("failed", "server_error")
    assert agent_site.ask(f"/v1/responses/{response_id}")[0] == 404


def test_the_store_drops_what_was_used_longest_ago_and_what_has_expired():
    async def check():
        store = ResponseStore(max_bytes=35_000, ttl=0.05)

        async def kept():
            return "".join([name for name in "abcde" if await store.get(name)])

        for name in "abc":
            assert await store.put(name, bytes(10_000))
        await store.get("a")
        assert await store.put("d", bytes(10_000))
        assert not await store.put("e", bytes(35_000))
        assert await kept() == "acd"
        await asyncio.sleep(0.1)
        assert await kept() == ""
        assert await store.put("e", bytes(34_000))

    asyncio.run(check())
