"""A prompt that is too long is refused in the words on which agents and proxies shorten their history."""

import re

import anthropic
import openai
import pytest

CONTEXT = 4096
# LiteLLM looks for the first words, opencode for them with the number, and Qwen Code reads both numbers.
OPENAI_WORDS = r"This model's maximum context length is (\d+) tokens\. .*(?:resulted in|requested) (\d+) tokens"
# Claude Code reads both numbers, and in one place allows nothing around them.
ANTHROPIC_WORDS = r"prompt is too long: (\d+) tokens > (\d+) maximum"
# One text is counted, and the other is so long that it is refused at sight.
LENGTHS = pytest.mark.parametrize("length", [5000, 100 * CONTEXT])
STREAMS = pytest.mark.parametrize("stream", [False, True])


def user_says(length):
    return [{"role": "user", "content": "a" * length}]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK says so of completions
@LENGTHS
@STREAMS
@pytest.mark.parametrize("route", ["chat", "completions", "batch", "responses"])
def test_openai_s_routes_give_its_words_and_code(site, route, stream, length):
    create, prompt = {
        "chat": (site.openai.chat.completions.create, {"messages": user_says(length)}),
        "completions": (site.openai.completions.create, {"prompt": "a" * length}),
        "batch": (site.openai.completions.create, {"prompt": ["a", "a" * length]}),
        "responses": (site.openai.responses.create, {"input": user_says(length)}),
    }[route]
    with pytest.raises(openai.BadRequestError) as caught:
        create(model="tiny", stream=stream, **prompt)
    assert (caught.value.code, caught.value.type) == ("context_length_exceeded", "invalid_request_error")
    limit, num_tokens = map(int, re.search(OPENAI_WORDS, caught.value.body["message"]).groups())
    assert limit == CONTEXT < num_tokens <= length + 30


@pytest.mark.parametrize(("path", "field"), [("/generate", "text"), ("/encode", "text")])
def test_sglang_s_routes_give_openai_s_code(site, path, field):
    status, answer = site.ask(path, {field: "a" * 5000})
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")


@LENGTHS
@STREAMS
def test_anthropic_s_route_gives_its_words(site, stream, length):
    with pytest.raises(anthropic.BadRequestError) as caught:
        site.anthropic.messages.create(model="tiny", messages=user_says(length), max_tokens=9, stream=stream)
    error = caught.value.body["error"]
    num_tokens, limit = map(int, re.fullmatch(ANTHROPIC_WORDS, error["message"]).groups())
    assert error["type"] == "invalid_request_error" and limit == CONTEXT < num_tokens <= length + 30


def test_a_reply_that_fills_the_context_says_so(agent_site):
    messages = agent_site.anthropic.messages
    free_len = CONTEXT - messages.count_tokens(model="tiny", messages=user_says(0)).input_tokens
    request = {"model": "tiny", "max_tokens": 9, "extra_body": {"ignore_eos": True}}
    message = messages.create(**request, messages=user_says(free_len - 2))
    assert (message.stop_reason, message.usage.output_tokens) == ("model_context_window_exceeded", 2)
    with pytest.raises(anthropic.BadRequestError, match=f"{CONTEXT} tokens > {CONTEXT - 1} maximum"):
        messages.create(**request, messages=user_says(free_len))
