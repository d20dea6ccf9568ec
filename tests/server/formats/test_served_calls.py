"""A served model that writes a call as its template does gets it to the client, on each API, streamed and not."""

import json

import pytest

from support.replies import (
    ANSWER,
    ARGUMENTS,
    QUESTION,
    THINKING,
    TOOLS,
    Reply,
    assert_same_json,
    published,
    tool_template_names,
)
from support.server import serving
from support.templates import forced_replies, save_with_template, template_source
from tritium.cli.models import _explain

pytestmark = pytest.mark.in_process  # replies are forced

CALLS = [("edit", {key: ARGUMENTS[key] for key in ("agent", "code", "count", "range", "tags")}), ("edit.all-2", {})]
RESULT = "All 3 done."
SETTINGS = {"model": "m", "extra_body": {"chat_template_kwargs": THINKING}}


def chat_turn(site, history, stream):
    """Return the reply to a history, and that history with the reply and the results of its calls."""
    settings = SETTINGS | {"messages": history, "tools": TOOLS}
    if stream:
        with site.openai.chat.completions.stream(**settings) as events:
            (choice,) = events.get_final_completion().choices
    else:
        (choice,) = site.openai.chat.completions.create(**settings).choices
    message = choice.message
    calls = message.tool_calls or []
    assert choice.finish_reason == ("tool_calls" if calls else "stop")
    parsed = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
    results = [{"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in calls]
    reply = Reply(getattr(message, "reasoning_content", ""), message.content or "", parsed)
    return reply, [*history, message.model_dump(exclude_none=True), *results]


def responses_turn(site, history, stream):
    tools = [{"type": "function", **tool["function"], "strict": False} for tool in TOOLS]
    settings = SETTINGS | {"input": history, "tools": tools}
    if stream:
        *events, last = site.openai.responses.create(**settings, stream=True)
        response = last.response
    else:
        response = site.openai.responses.create(**settings)
    calls = [item for item in response.output if item.type == "function_call"]
    if stream:
        deltas = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
        assert "".join(deltas) == "".join(call.arguments for call in calls)
    reasoning = "".join(part.text for item in response.output if item.type == "reasoning" for part in item.content)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": RESULT} for call in calls]
    reply = Reply(reasoning, response.output_text, [(call.name, json.loads(call.arguments)) for call in calls])
    return reply, [*history, *(item.model_dump(exclude_none=True) for item in response.output), *results]


def messages_turn(site, history, stream):
    functions = [tool["function"] for tool in TOOLS]
    tools = [{"name": tool["name"], "description": "Edits.", "input_schema": tool["parameters"]} for tool in functions]
    settings = SETTINGS | {"messages": history, "tools": tools, "max_tokens": 2000}
    if stream:
        with site.anthropic.messages.stream(**settings) as events:
            message = events.get_final_message()
    else:
        message = site.anthropic.messages.create(**settings)
    calls = [block for block in message.content if block.type == "tool_use"]
    assert message.stop_reason == ("tool_use" if calls else "end_turn")
    reasoning, text = (
        "".join(getattr(block, field, "") for block in message.content) for field in ("thinking", "text")
    )
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT} for call in calls]
    answer = {"role": "assistant", "content": [block.model_dump(exclude_none=True) for block in message.content]}
    reply = Reply(reasoning, text, [(call.name, call.input) for call in calls])
    return reply, [*history, answer, {"role": "user", "content": results}]


def serving_template(folder, name):
    """Serve a tiny model with a published template, whose replies end where the published model's do."""
    path = save_with_template(folder, template_source(name))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": published(name).eos_ids}))
    return serving(path)


@pytest.mark.slow
@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("name", tool_template_names())
def test_a_call_reaches_every_client_and_goes_back_as_history(tmp_path, name):
    model = published(name)
    text, expected = model.written(CALLS, ANSWER)
    with serving_template(tmp_path, name) as site:
        for turn in chat_turn, responses_turn, messages_turn:
            for stream in False, True:
                with forced_replies(site, model.encode(text)):
                    reply, history = turn(site, [QUESTION], stream)
                assert_same_json(reply, expected)
            with forced_replies(site, "") as prompts:
                turn(site, history, stream=False)
            prompt = model.tokenizer.decode(prompts[0]).rpartition(QUESTION["content"])[2]
            assert prompt.count(RESULT) == len(expected.calls)
            assert "007" in prompt and "a < b && c > d" in prompt


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    with serving_template(tmp_path_factory.mktemp("qwen"), "qwen3_coder") as site:
        yield site


def test_a_strict_tool_is_enforced_without_being_forced(qwen):
    schema = {"type": "object", "properties": {"x": {"enum": ["007"]}}, "required": ["x"]}
    tokenizer = published("qwen3_coder").tokenizer

    def message(strict, favoured):
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}]
        bias = {str(tokenizer.convert_tokens_to_ids(favoured)): 100}
        body = {"messages": [QUESTION], "tools": tools, "logit_bias": bias, "parallel_tool_calls": False}
        return qwen.ask("/v1/chat/completions", body | {"max_tokens": 90})[1]["choices"][0]["message"]

    assert message(True, "<tool_call>")["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"x": "007"}'}
    assert message(True, "a")["content"] == "a" * 90
    assert message(False, "<tool_call>")["content"] == "<tool_call>" * 90


def test_a_call_that_is_cut_off_is_not_whole_on_any_api(qwen):
    text, _ = published("qwen3_coder").written([("edit", {"code": "x" * 200})])
    tools = [{"name": "edit", "input_schema": TOOLS[0]["function"]["parameters"]}]
    body = {"messages": [QUESTION], "max_tokens": 100}
    with forced_replies(qwen, text):
        choice = qwen.ask("/v1/chat/completions", body | {"tools": TOOLS})[1]["choices"][0]
        events = qwen.ask("/v1/messages", body | {"tools": tools, "stream": True})[1]
    assert choice["finish_reason"] == "length" and "tool_calls" not in choice["message"]
    assert events[-2]["delta"]["stop_reason"] == "max_tokens"
    streamed = "".join(event.get("delta", {}).get("partial_json", "") for event in events)
    assert streamed != '{"code": "' + "x" * 200 and ('{"code": "' + "x" * 200).startswith(streamed)


def test_a_streamed_call_that_the_model_abandons_is_not_offered_to_be_run(qwen):
    text, _ = published("qwen3_coder").written([("edit", {"agent": "a", "code": "Ends here"})])
    function = TOOLS[0]["function"]
    tools = [{"name": "edit", "input_schema": function["parameters"]}]
    with forced_replies(qwen, text.partition(" here")[0]):
        with qwen.anthropic.messages.stream(model="m", messages=[QUESTION], tools=tools, max_tokens=999) as events:
            assert events.get_final_message().stop_reason == "max_tokens"
        body = {"input": [QUESTION], "tools": [{"type": "function", **function}], "stream": True}
        assert qwen.ask("/v1/responses", body)[1][-1]["response"]["output"][-1]["status"] == "incomplete"


def test_only_the_first_call_comes_back_without_parallel_calls(qwen):
    text, _ = published("qwen3_coder").written([("edit", {"agent": "1"}), ("edit", {"agent": "2"})])
    settings = {"model": "m", "messages": [QUESTION], "tools": TOOLS, "parallel_tool_calls": False}
    with forced_replies(qwen, text), qwen.openai.chat.completions.stream(**settings) as events:
        (call,) = events.get_final_completion().choices[0].message.tool_calls
    assert call.function.arguments == '{"agent": "1"}'


def test_a_reply_to_a_result_is_no_reasoning_where_the_template_opens_none(tmp_path):
    call = {"id": "a", "type": "function", "function": {"name": "edit", "arguments": "{}"}}
    history = [QUESTION, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": RESULT}]
    with serving_template(tmp_path, "deepseekv3") as site, forced_replies(site, "Done."):
        assert chat_turn(site, history, stream=False)[0] == ("", "Done.", [])
        assert chat_turn(site, [QUESTION], stream=False)[0] == ("Done.", "", [])


def test_the_models_command_names_the_format(tmp_path, capsys):
    assert _explain({"model_path": save_with_template(tmp_path, template_source("glm5"))}) == 0
    assert capsys.readouterr().out.splitlines()[-1] == (
        "Tool calls: <tool_call>NAME...</tool_call> with tagged arguments, from its chat template. "
        "Reasoning: <think>...</think>."
    )
