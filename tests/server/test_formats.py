"""Reasoning and tool calls on a server: grammars that force them, and the budget for reasoning."""

import json

import numpy as np
import pytest

from support import TEMPLATE, byte_tokenizer, save_tiny
from support.server import HELLO, LONG, serving
from tritium.engine.frontend.grammars import MaskRequest, fill_masks
from tritium.server.chat.formats.description import Stage
from tritium.server.chat.handler import ChatHandler

SIGNS = {
    "qwen": "<tool_call> </tool_call> <think> </think>",
    "llama3": "ipython <|python_tag|>",
    "mistral": "[TOOL_CALLS] [THINK] [/THINK]",
    "kimi": "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|> "
    "<|tool_call_end|>",
    "gpt-oss": "<|channel|> <|message|> <|end|> <|start|> <|constrain|>",
}


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("are_tokens", [True, False])
@pytest.mark.parametrize("form", SIGNS)
def test_a_forced_call_or_schema_comes_back_parsed(tmp_path, form, are_tokens):
    path, tokenizer, marks = (
        save_tiny(tmp_path, vocab_size=320, eos_token_id=300, **LONG),
        byte_tokenizer(),
        SIGNS[form].split(),
    )
    tokenizer.add_tokens(marks * are_tokens, special_tokens=form not in ("qwen", "kimi"))
    tokenizer.add_tokens([f"<|{i}|>" for i in range(320 - len(tokenizer) - len(marks))], special_tokens=True)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(300)  # in GPT-OSS, <|end|> ends only one message of a turn
    thinks, opens = form in ("qwen", "mistral") and are_tokens, marks[-2]
    tokenizer.chat_template = f"{{# {SIGNS[form]} #}}{{{{ tools | length if tools }}}}{TEMPLATE}" + opens * thinks
    if form == "gpt-oss" and not are_tokens:
        pytest.skip("its end marker is one of the tokenizer's own")
    tokenizer.save_pretrained(path)
    schema = {"$defs": {"n": {"enum": [1, 2]}}, "properties": {"x": {"$ref": "#/$defs/n"}}, "required": ["x"]}
    schema |= {"additionalProperties": False, "type": "object"}
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name in ("first", "second")]
    # Random weights need a push to stop reasoning and calling, and where a marker is plain text, not to start one.
    closers = [
        tokenizer.convert_tokens_to_ids(e) for e in ("</think>", "[/THINK]", "<|end|>") if e in marks * are_tokens
    ]
    bias = {300: 50} | dict.fromkeys(closers, 4)
    bias |= dict.fromkeys(tokenizer.encode({"qwen": "<h", "mistral": "[H"}.get(form, "") * (not are_tokens)), -99)
    given = {"model": "m", "messages": HELLO, "max_tokens": 900, "logit_bias": bias, "seed": 1, "n": 4}
    with serving(path) as site:
        create = site.openai.chat.completions.create
        named = create(**given, tools=tools, tool_choice={"type": "function", "function": {"name": "second"}}).choices
        for choice in *named, *create(**given, tools=tools, tool_choice="required").choices:
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
            assert {call.function.arguments for call in choice.message.tool_calls} <= {'{"x": 1}', '{"x": 2}'}
        assert [call.function.name for choice in named for call in choice.message.tool_calls] == ["second"] * 4
        if form == "qwen":
            grammar = ChatHandler(site.service).chat_format.grammar(Stage.BEFORE_REASONING).answer("regex", "a")
            for text, is_valid in ("<think>b </ c</think>\na", True), ("<think>b</think>b", False):
                matcher = site.service.input_processor.grammars.new_matcher("ebnf", grammar)
                output = np.array([*tokenizer.encode(text), 300])
                failures = fill_masks([MaskRequest(matcher, output, np.zeros((1, 1), np.int32))])
                assert bool(failures) != is_valid
        answers = create(
            **given, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        )
        assert all(json.loads(each.message.content)["x"] in (1, 2) for each in answers.choices)
        assert not thinks or any(getattr(each.message, "reasoning_content", "") for each in answers.choices)
        assert {each.message.content for each in create(**given, extra_body={"regex": r"a/\/\d{0}b"}).choices} == {
            "a//b"
        }


@pytest.fixture(scope="module")
def reasoner(tmp_path_factory):
    """A server whose template opens the reasoning, which its model never closes."""
    folder = tmp_path_factory.mktemp("reasoner")
    template = "{% for m in messages %}{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}<think>{% endif %}"
    (folder / "template.jinja").write_text(template)
    with serving(save_tiny(folder, **LONG), chat_template=str(folder / "template.jinja")) as site:
        yield site
        site.assert_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_ends_at_its_budget_and_the_answer_follows(reasoner, stream):
    engine = reasoner.service.engine
    letters = dict.fromkeys(map(str, byte_tokenizer().encode("abcdefgh", add_special_tokens=False)), 50)
    thought = engine.generate("Hello\n<think>", {"max_new_tokens": 12, "logit_bias": letters})
    answer = engine.generate(f"Hello\n<think>{thought['text']}</think>", {"max_new_tokens": 10, "logit_bias": letters})

    request = {"model": "m", "messages": HELLO, "max_tokens": 30, "extra_body": {"logit_bias": letters}}
    request["thinking"] = {"type": "enabled", "budget_tokens": 12}
    if stream:
        with reasoner.anthropic.messages.stream(**request) as events:
            message = events.get_final_message()
    else:
        message = reasoner.anthropic.messages.create(**request)
    assert (message.content[0].thinking, message.content[1].text) == (thought["text"], answer["text"])
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 30)
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == thought["meta_info"]["prompt_tokens"]


def test_a_forced_call_follows_reasoning_that_was_cut_and_must_match_its_one_of(reasoner):
    def call_with(*alternatives):
        schema = {"type": "object", "properties": {"x": {"oneOf": alternatives}}, "required": ["x"]}
        body = {"messages": HELLO, "max_tokens": 120, "thinking": {"type": "enabled", "budget_tokens": 5}}
        body |= {"tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "tool", "name": "f"}}
        return reasoner.ask("/v1/messages", body)

    assert call_with({"const": "a"})[1]["content"][-1]["input"] == {"x": "a"}
    status, refusal = call_with({"const": "a"}, {"enum": ["a"]})
    assert status != 200 and "oneOf" in refusal["error"]["message"]


@pytest.mark.parametrize("content", ["no such file", [{"type": "text", "text": "no such file"}]])
def test_the_model_reads_that_a_tool_result_is_an_error(reasoner, content):
    def answer(**fields):
        messages = [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", **fields}]}]
        message = reasoner.anthropic.messages.create(model="m", messages=messages, max_tokens=8)
        return message.content, message.usage.input_tokens + message.usage.cache_read_input_tokens

    assert answer(content=content, is_error=True) == answer(content="Error: no such file")
    assert answer(content=content, is_error=False) == answer(content="no such file")


def test_a_budget_leaves_an_answer_without_reasoning_whole(reasoner):
    messages = [*HELLO, {"role": "assistant", "content": "<think>Hm</think>So"}]
    body = {"messages": messages, "max_tokens": 30, "ignore_eos": True}
    bounded = reasoner.ask("/v1/messages", body | {"thinking": {"type": "enabled", "budget_tokens": 5}})[1]
    assert bounded["content"] == reasoner.ask("/v1/messages", body)[1]["content"]
