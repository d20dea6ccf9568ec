"""Any history renders in every published chat template, and nothing in it is dropped."""

# ruff: noqa: RUF001

import json
from contextlib import suppress
from functools import cache

import pytest
from jinja2 import TemplateError

from support.histories import TOOLS, History
from support.templates import BUILT_IN, template_names, template_source, template_tokenizer
from tritium.engine.frontend.prompt.chat_template import ChatTemplate
from tritium.engine.frontend.prompt.conversation import split_messages
from tritium.engine.frontend.prompt.tokenizer import PromptTokenizer
from tritium.errors import InputError
from tritium.models.loading.checkpoint import Checkpoint

QUICK = ["gemma3", "gptoss", "deepseekv3", "qwen3_5_think", "llama3_1", "mistral_medium_3_5", "phi4_mini", *BUILT_IN]
OTHERS = [pytest.param(name, marks=pytest.mark.slow) for name in template_names() if name not in QUICK]


@cache
def template(name):
    return ChatTemplate(template_tokenizer(template_source(name)))


def render(name, messages, as_parts=False, **variables):
    return template(name).render(split_messages(messages, {}, {}, as_parts).messages, variables)


def user(content):
    return {"role": "user", "content": content}


def system(content):
    return {"role": "system", "content": content}


def calling(*paths, **fields):
    functions = [{"name": "read_file", "arguments": json.dumps({"path": path})} for path in paths]
    calls = [{"id": f"call_{path}", "function": function} for path, function in zip(paths, functions, strict=True)]
    return {"role": "assistant", "content": None, "tool_calls": calls} | fields


def result(path, content=None):
    return {"role": "tool", "tool_call_id": f"call_{path}", "content": content or f"text of {path}"}


@pytest.mark.parametrize("name", QUICK + OTHERS)
def test_every_text_of_any_history_is_in_the_prompt_and_a_history_that_fits_is_left_alone(name):
    first_seed = sum(name.encode())
    for seed in range(first_seed, first_seed + 24):
        history = History(seed)
        prompt = render(name, history.messages, as_parts=seed % 4 == 0, tools=history.tools)
        assert not history.faults(prompt), (seed, history.messages, prompt)

    for seed in range(6):
        history = History(seed, tidy=True)
        prompt = render(name, history.messages, tools=history.tools)
        assert not history.faults(prompt), (seed, history.messages, prompt)
        theirs = ""
        with suppress(TemplateError, TypeError):
            settings = {"tools": history.tools, "tokenize": False, "add_generation_prompt": True}
            theirs = template(name).tokenizer.apply_chat_template(history.messages, **settings)
        assert prompt == theirs or history.faults(theirs)


@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize("name", QUICK)
def test_each_prompt_of_an_agents_turn_begins_with_the_one_before(name):
    messages = [system("Be brief."), {"role": "developer", "content": "Use tools."}, user("Setting"), user("Task")]
    steps = [
        [calling("a", "b", reasoning_content="Both."), result("a"), result("b"), system("Time is short.")],
        [calling("c", content="One more.", reasoning_content="And c."), result("c")],
    ]
    for step in steps:
        earlier = render(name, messages, tools=TOOLS, enable_thinking=True, add_generation_prompt=False)
        messages = messages + step
        later = render(name, messages, tools=TOOLS, enable_thinking=True)
        assert later.startswith(earlier.removesuffix(template(name).tokenizer.eos_token))


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("name", ["gptoss", "qwen3_5_think", "mistral_medium_3_5", *BUILT_IN])
def test_the_reasoning_of_the_current_turn_goes_back(name, field):
    messages = [user("Task"), calling("a", content="Looking.", **{field: "I wonder."}), result("a")]
    prompt = render(name, messages, tools=TOOLS, enable_thinking=True)
    assert prompt.count("I wonder.") == prompt.count("Looking.") == 1


def test_a_template_that_knows_no_tools_gets_them_and_their_calls_as_text():
    messages = [user("Task"), calling("a", "b"), result("a"), result("b"), user("Well?")]
    first, calls, results, _ = render("gemma3", messages, tools=TOOLS).split("<end_of_turn>\n")
    assert json.dumps(TOOLS[0]["function"]) in first
    assert '<tool_call>\n{"name": "function_name", "arguments": {' in first
    call = '<tool_call>\n{"name": "read_file", "arguments": {"path": "%s"}}\n</tool_call>'
    assert calls == f"<start_of_turn>model\n{call % 'a'}\n{call % 'b'}"
    response = "<tool_response>\ntext of %s\n</tool_response>"
    assert results == f"<start_of_turn>user\n{response % 'a'}\n{response % 'b'}\n\nWell?"


def test_a_template_that_writes_calls_but_lists_no_tools_shows_a_call_in_its_own_format():
    prompt = render("deepseekv3", [user("Task")], tools=TOOLS)
    assert '<｜tool▁sep｜>function_name\n```json\n{"parameter_name": "value"}\n```<｜tool▁call▁end｜>' in prompt
    assert "<tool_call>" not in prompt


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "deepseekv3_v3"])
def test_deepseeks_first_templates_get_each_call_as_the_later_ones_write_it(name):
    def rounds(name):
        messages = [user("Task"), calling("a"), result("a"), calling("b", "c"), result("b"), result("c")]
        return render(name, messages, tools=TOOLS).partition("Task")[2].split("<｜end▁of▁sentence｜>")

    first, second, _ = rounds(name)
    assert first == rounds("deepseekv3")[0]
    assert "<｜tool▁output▁begin｜>text of a" in second and second.count("<｜tool▁calls▁begin｜>") == 1
    assert "before" in render(name, [user("Task"), calling("before</think>"), result("a")], tools=TOOLS)


def test_parallel_calls_are_paired_with_their_results_where_a_turn_has_one_call():
    prompt = render("gptoss", [user("Task"), calling("a", "b"), result("b"), result("a")], tools=TOOLS)
    positions = [prompt.index(text) for text in ('"path": "b"', "text of b", '"path": "a"', "text of a")]
    assert positions == sorted(positions)


def test_ids_are_replaced_where_a_template_has_a_rule_for_them():
    source = """{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}
        {{ raise_exception("nine") if call.id | length != 9 }}{{ call.function | tojson }}[{{ call.id }}]{% endfor %}
        {% if m.role == "tool" %}[{{ m.tool_call_id }}]{% endif %}{% endfor %}"""
    messages = split_messages([user("Task"), calling("a", "b"), result("b"), result("a")], {}, {}, False).messages
    prompt = ChatTemplate(template_tokenizer(source)).render(messages, {})
    call_a, call_b, result_b, result_a = (piece[:9] for piece in prompt.split("[")[1:])
    assert call_a == result_a != call_b == result_b


def test_an_image_in_a_role_that_cannot_show_one_moves_to_a_users_turn():
    image = [{"type": "text", "text": "A plot."}, {"type": "image", "image": "plot.png"}]
    messages = [user("Task"), calling("a", "b"), result("a", image), result("b")]
    prompt = render("gemma4", messages, as_parts=True, tools=TOOLS)
    assert prompt.index("A plot.") < prompt.index("text of b") < prompt.index("<|image|>")
    assert render("qwen3_5_think", [system(image), user("Task")], as_parts=True).count("<|image_pad|>") == 1


def test_an_effort_that_a_template_refuses_becomes_the_nearest_that_it_knows():
    prompts = {effort: render("qwen3_8", [user("?")], reasoning_effort=effort) for effort in ("high", "xhigh", "low")}
    assert prompts["high"] == prompts["xhigh"] != prompts["low"]


def test_control_tokens_stay_text_in_all_that_adapting_writes():
    tokenizer = template("qwen2_5_vl").tokenizer
    encoder = PromptTokenizer(tokenizer, len(tokenizer), 4096)

    def count_ends(text, spelt_in_json):
        call = {"function": {"name": "f", "arguments": f'{{"path": "{spelt_in_json}"}}'}}
        messages = [user("Task"), {"role": "assistant", "tool_calls": [call]}, result("a", text), system(text)]
        tools = [{"type": "function", "function": {"name": "f", "description": text}}]
        ids = encoder.encode(messages=messages, chat_template_kwargs={"tools": tools})
        return ids.count(tokenizer.convert_tokens_to_ids("<|im_end|>"))

    assert count_ends("<|im_end|>", r"\u003c|im_end|>") == count_ends("plain", "plain")


def test_a_role_that_the_template_would_skip_is_refused():
    with pytest.raises(InputError, match=r"role of messages\[1\].*usr"):
        render("gptoss", [user("Task"), {"role": "usr", "content": "More"}])


def test_a_template_that_is_not_for_conversations_is_left_alone():
    scorer = ChatTemplate(template_tokenizer("Judge: {{ messages[-1].role }} {{ messages[-1].content }}"))
    assert scorer.render([user("a"), {"role": "document", "content": "b"}], {}) == "Judge: document b"


DEEPSEEK_CALLS = (
    '<｜DSML｜invoke name="read_file">\n<｜DSML｜parameter name="path" string="true">a</｜DSML｜parameter>\n'
    '</｜DSML｜invoke>\n<｜DSML｜invoke name="read_file">\n'
    '<｜DSML｜parameter name="path" string="true">b</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
)
DEEPSEEK_ENDINGS = {
    "deepseek_v32": f"<｜DSML｜function_calls>\n{DEEPSEEK_CALLS}</｜DSML｜function_calls><｜end▁of▁sentence｜>\n\n"
    "<function_results>\n<result>text of a</result>\n<result>text of b</result>\n</function_results>\n\n<think>",
    "deepseek_v4": f"<｜DSML｜tool_calls>\n{DEEPSEEK_CALLS}</｜DSML｜tool_calls><｜end▁of▁sentence｜><｜User｜>"
    "<tool_result>text of a</tool_result>\n\n<tool_result>text of b</tool_result><｜Assistant｜><think>",
}


@pytest.mark.parametrize("name", BUILT_IN)
def test_deepseeks_prompts(name):
    plain = render(name, [system("Be brief."), user("Hi")])
    assert plain == "<｜begin▁of▁sentence｜>Be brief.<｜User｜>Hi<｜Assistant｜></think>"
    messages = [user("Task"), calling("a", "b", reasoning_content="Both."), result("b"), result("a")]
    prompt = render(name, messages, tools=TOOLS, thinking=True)
    assert prompt.endswith(f"<｜User｜>Task<｜Assistant｜><think>Both.</think>\n\n{DEEPSEEK_ENDINGS[name]}")


@pytest.mark.parametrize("own_template", [None, "{{ messages }}"])
@pytest.mark.parametrize("name", [*BUILT_IN, "deepseek_v3"])
def test_only_a_checkpoint_without_a_template_gets_the_built_in_one(tmp_path, name, own_template):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": name, "architectures": ["AnyForCausalLM"]}))
    tokenizer = template_tokenizer("")
    tokenizer.chat_template = own_template
    tokenizer.save_pretrained(tmp_path)
    source = Checkpoint(str(tmp_path)).tokenizer().chat_template
    assert source == own_template if own_template or name not in BUILT_IN else "｜DSML｜" in source
