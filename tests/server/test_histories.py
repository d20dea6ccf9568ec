"""An agent's turn goes through each chat API with templates that would refuse it, or drop parts of it."""

import json
from pathlib import Path

import pydantic
import pytest

from support.server import serving
from support.templates import forced_replies, save_with_template, template_source

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Tells the weather.", "parameters": SCHEMA}
CITIES = ("Oslo", "Lima")
SENT = ["Be brief.", "Which is warmer?", "rain in Oslo", "rain in Lima", "Use Celsius.", "And tomorrow?"]
QUESTION = {"role": "user", "content": "Which is warmer?"}
ENDING = [{"role": "system", "content": "Use Celsius."}, {"role": "user", "content": "And tomorrow?"}]


def chat_body():
    functions = {city: {"name": "get_weather", "arguments": json.dumps({"city": city})} for city in CITIES}
    calls = [{"id": f"call_{city}", "type": "function", "function": functions[city]} for city in CITIES]
    answer = {"role": "assistant", "content": "Let me look.", "reasoning_content": "Hm.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": f"call_{city}", "content": f"rain in {city}"} for city in CITIES]
    messages = [{"role": "developer", "content": "Be brief."}, QUESTION, answer, *results, *ENDING]
    return "/v1/chat/completions", {"messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}


def responses_body():
    call = {"type": "function_call", "name": "get_weather"}
    calls = [call | {"call_id": city, "arguments": json.dumps({"city": city})} for city in CITIES]
    results = [{"type": "function_call_output", "call_id": city, "output": f"rain in {city}"} for city in CITIES]
    items = [QUESTION, {"role": "assistant", "content": "Let me look."}, *calls, *results, *ENDING]
    return "/v1/responses", {"instructions": "Be brief.", "input": items, "tools": [{"type": "function"} | FUNCTION]}


def messages_body():
    blocks = [{"type": "thinking", "thinking": "Hm.", "signature": ""}, {"type": "text", "text": "Let me look."}]
    blocks += [{"type": "tool_use", "id": city, "name": "get_weather", "input": {"city": city}} for city in CITIES]
    results = [{"type": "tool_result", "tool_use_id": city, "content": f"rain in {city}"} for city in CITIES]
    messages = [QUESTION, {"role": "assistant", "content": blocks}, {"role": "user", "content": results}, *ENDING]
    tool = {"name": "get_weather", "description": "Tells the weather.", "input_schema": SCHEMA}
    return "/v1/messages", {"system": "Be brief.", "messages": messages, "tools": [tool], "max_tokens": 200}


SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3_5_think", "deepseekv3", "gptoss", "llama3_1")]


@pytest.fixture(scope="module", params=["gemma3", *SLOW])
def site(request, tmp_path_factory):
    with serving(save_with_template(tmp_path_factory.mktemp("model"), template_source(request.param))) as site:
        yield site


@pytest.mark.parametrize("make_body", [chat_body, responses_body, messages_body])
@pytest.mark.in_process  # the reply is forced
def test_all_of_an_agents_turn_reaches_the_model(site, make_body):
    with forced_replies(site, "Fine.") as prompts:
        status, reply = site.ask(*make_body())
    assert status == 200, reply
    prompt = site.service.input_processor.tokenizer.decode(prompts[0])
    positions = [prompt.index(text) for text in SENT]
    assert positions == sorted(positions)
    assert "Tells the weather." in prompt and "Let me look." in prompt
    assert [prompt.count(city) for city in CITIES] == [2, 2]


class Files(pydantic.BaseModel):
    modes: set[bool]
    paths: set[Path] = pydantic.Field(max_length=0)


@pytest.mark.parametrize("site", ["gemma3"], indirect=True)  # a random model that may reason never stops
def test_a_forced_call_takes_pydantics_sets_and_paths(site):
    tools = [{"type": "function", "function": {"name": "f", "parameters": Files.model_json_schema()}}]
    body = {"messages": [QUESTION], "tools": tools, "tool_choice": tools[0], "max_tokens": 200, "seed": 0}
    status, reply = site.ask("/v1/chat/completions", body)
    assert status == 200, reply
    Files.model_validate_json(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])
