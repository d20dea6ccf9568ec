"""The parser gives back what a model wrote, however the text arrives."""

import json
import time
from itertools import pairwise

import pytest

from support import TEMPLATE
from support.replies import (
    ANSWER,
    ARGUMENTS,
    Model,
    Reply,
    assert_same_json,
    published,
    tool_template_names,
)
from support.templates import template_source
from tritium.server.chat.formats.description import Stage
from tritium.server.chat.formats.known import CALL_FORMATS, REASONING_FORMATS

CALLS = [("edit", ARGUMENTS), ("edit.all-2", {})]
# One template for each way to write a call.
FAMILIES = (
    "qwen3", "qwen3_6", "qwen3_coder_v2", "glm4moe", "glm5", "deepseekv3", "deepseekv4_1_flash", "gemma4_v10", "gptoss",
    "inkling", "lfm2_v2", "llama3_1", "mistral_large_4", "muse_spark", "olmo3_instruct",
    "lfm2_2_5", "deepseek_r1_distill", "deepseek_v4",
)  # fmt: skip


def assert_round_trip(model, calls):
    for content in "", ANSWER:
        text, reply = model.written(calls, content)
        assert_same_json(model.parse(model.encode(text)), reply)
    text, reply = model.written([], ANSWER)
    assert model.parse(model.encode(text)) == reply


@pytest.mark.slow
@pytest.mark.parametrize("name", tool_template_names())
def test_every_published_template_gets_its_calls_back(name):
    model = published(name)
    assert model.format.is_derived or name == "gptoss"
    assert_round_trip(model, CALLS)


@pytest.mark.parametrize("name", ["phi4_mini", "olmo3_think"])
def test_a_template_that_writes_no_calls_gets_those_back_that_its_prompt_asks_for(name):
    model = published(name)
    assert model.format.form.calls[0].start in model.opening
    text = f"<tool_call>\n{json.dumps({'name': 'edit', 'arguments': ARGUMENTS})}\n</tool_call>"
    assert_same_json(model.parse(model.encode(text), stage=Stage.AFTER_REASONING).calls, CALLS[:1])


@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize("has_marker_tokens", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_is_the_same_if_it_is_cut_at_every_token(name, has_marker_tokens):
    model = published(name, has_marker_tokens)
    if model.format.form.content_headers and not has_marker_tokens:
        pytest.skip("only its tokens tell where a turn ends")
    # Without tokens, nothing tells a value that holds all of a call's closing tags from the call's end.
    tags = ARGUMENTS["tags"] if has_marker_tokens else ARGUMENTS["tags"].replace("> <", ">, <")
    text, reply = model.written([("edit", ARGUMENTS | {"tags": tags}), CALLS[1]], ANSWER)
    ids = model.encode(text)
    got = model.parse(ids, range(1, len(ids)))
    assert_same_json(got.calls, reply.calls)
    assert got == model.parse(ids)


@pytest.mark.sweep(sample=4)
@pytest.mark.parametrize("name", FAMILIES)
def test_arguments_stream_as_they_are_written_and_a_cut_call_is_never_whole(name):
    model = published(name)
    arguments = {"code": "x" * 90, "maybe": "y" * 150, "rows": [{"z": "z" * 90}]}
    text, _ = model.written([("edit", arguments)])
    for letter in "xyz":
        ids = model.encode(text[: text.rindex(letter * 9)])
        *streamed, last = model.pieces(ids, [len(ids)])
        written = "".join(piece.text for piece in streamed[0] + last if piece.kind == "arguments")
        assert written.endswith(letter * 80) and not last
        with pytest.raises(ValueError):
            json.loads(written)
        unstreamed = model.parse(ids)
        assert not unstreamed.calls and unstreamed.content.endswith(letter * 80)


@pytest.mark.parametrize("name", ["qwen3_6", "gptoss", "mistral_large_4"])
def test_text_that_only_spells_markers_stays_text(name):
    model = published(name)
    quoted, _ = model.written([("edit", {"agent": "a"})])
    quoted = quoted.strip()
    text, _ = model.written([], "PLACE", "Think of PLACE")
    ids = model.encode(text.replace("PLACE", quoted), spelled=quoted)
    for cuts in (), range(1, len(ids)):
        assert model.parse(ids, cuts) == Reply(f"Think of {quoted}", quoted, [])


def test_a_control_token_inside_a_value_is_part_of_it():
    model = published("glm5")
    value = "a</arg_value>b</tool_call><|user|>"
    text, reply = model.written([("edit", {"agent": value})])
    assert model.parse(model.encode(text)) == reply


def test_a_backslash_is_an_escape_only_where_the_template_the_grammar_or_the_named_parser_writes_escapes():
    def path(model, **settings):
        ids = model.encode('<|tool_call_start|>[edit(path="C:\\new")]<|tool_call_end|>')
        return model.parse(ids, stage=Stage.AFTER_REASONING, **settings).calls[0][1]["path"]

    assert path(published("lfm2_2_5_vl_v2")) == "C:\\new"
    assert path(published("lfm2_2_5_vl_v2"), has_call_grammar=True) == "C:\new"
    assert path(Model(template_source("lfm2_2_5_vl_v2"), tool_call_parser="lfm2")) == "C:\new"
    assert path(published("lfm2_v2")) == "C:\new"


@pytest.mark.parametrize("spelling", ["STRING", "str"])
def test_a_string_stays_one_under_another_spelling_of_its_type(spelling):
    model = published("qwen3_6")
    text, reply = model.written([("edit", {"agent": "1.10"})])
    assert model.parse(model.encode(text), tools={"edit": {"properties": {"agent": {"type": spelling}}}}) == reply


def test_a_token_whose_text_is_held_back_is_still_a_marker():
    model = published("qwen3")
    parser = model.parser(stage=Stage.IN_REASONING)
    pieces = parser.feed("a</th", model.encode("a</think>"), False) + parser.feed("ink>b", model.encode("b"), True)
    assert pieces == [("reasoning", "a"), ("content", "b")]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6"])
def test_a_token_costs_no_more_late_in_a_reply(name):
    model = published(name)
    line = 'if (a < b) { "x" }\n'
    text, _ = model.written([("edit", {"code": line * 1000})], line * 500, line * 500)
    ids = model.encode(text)
    texts = [model.tokenizer.backend_tokenizer.decode([token], skip_special_tokens=False) for token in ids]
    parser = model.parser()
    longest = 0
    started = time.process_time()
    for start, stop in pairwise(range(0, len(ids) + 4, 4)):
        parser.feed("".join(texts[start:stop]), ids[start:stop], False)
        longest = max(longest, len(parser.scanner.text))
    assert longest < 100  # it never has more than this to look at
    assert time.process_time() - started < 5


EDIT = ("edit", {"agent": "1"})
OTHER = ("other", {"y": [2]})
AGENT = '{"agent": "1"}'
ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen3", "<think>\nHm <b\n</think>\n\nSo < <tool", ("Hm <b", "So < <tool", [])),
        ("qwen3_6", "Cut off </th", ("Cut off </th", "", [])),
        ("qwen3", f'A\n<tool_call>{{"name":"edit","arguments":{AGENT}}}</tool_call>B<tool_call>{{"name": "other", "arguments": {{"y": [2]}}}}', ("", "A\nB", [EDIT, OTHER])),  # noqa: E501
        ("qwen3", f'<tool_call>{{"arguments": {AGENT}, "name": "edit"}}</tool_call><tool_call>{{"name": "other"}}</tool_call>', ("", "", [EDIT, ("other", {})])),  # noqa: E501
        ("qwen3", f'<tool_call>{{"name": "edit", "arguments": {json.dumps(AGENT)}}}</tool_call>', ("", "", [EDIT])),
        ("qwen3", '<tool_call>{"name": "edit", "arguments": {"code": "a\nb\\d\\ud83d\\ude00"}}</tool_call>', ("", "", [("edit", {"code": "a\nb\\d😀"})])),  # noqa: E501
        ("qwen3", "<tool_call><function=edit><parameter=agent>1</parameter></function></tool_call><tool_call><function=other><parameter=y>[2]</parameter></function>", ("", "", [EDIT, OTHER])),  # noqa: E501
        ("qwen3", "<tool_call><function=edit><parameter=either>007</parameter><parameter=count>many</parameter></function></tool_call>", ("", "", [("edit", {"either": "007", "count": "many"})])),  # noqa: E501
        ("qwen3", '<tool_call>{"name": 3}</tool_call> B', ("", '<tool_call>{"name": 3}</tool_call> B', [])),
        ("qwen3", "Write <tool_call> to call.", ("", "Write <tool_call> to call.", [])),
        ("llama3_1", f'{{"name": "edit", "parameters": {AGENT}}}; {{"name": "edit", "parameters": {AGENT}}}', ("", "", [EDIT, EDIT])),  # noqa: E501
        ("llama3_1", f'A<|python_tag|>{{"type": "function", "name": "edit", "parameters": {AGENT}}}', ("", "A", [EDIT])),  # noqa: E501
        ("llama3_1", '{"name": "Ann", "parameters": {}}', ("", '{"name": "Ann", "parameters": {}}', [])),
        ("mistral_large_4", f'[THINK]Hm[/THINK][TOOL_CALLS] [{{"name": "edit", "arguments": {AGENT}, "id": "a"}}] Wait.', ("Hm", "Wait.", [EDIT])),  # noqa: E501
        ("mistral_large_4", f'A [1][TOOL_CALLS]edit{AGENT}[TOOL_CALLS]other[CALL_ID]a[ARGS]{{"y": [2]}}', ("", "A [1]", [EDIT, OTHER])),  # noqa: E501
        ("gptoss", f"{ANALYSIS}<|channel|>commentary<|message|>So<|end|><|start|>assistant<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{AGENT}", ("Hm", "So", [EDIT])),  # noqa: E501
        ("gptoss", f"{ANALYSIS}<|channel|>final <|constrain|>json<|message|>{{}}", ("Hm", "{}", [])),
        ("inkling", f'<|content_thinking|>Hm<|end_message|><|message_model|>edit<|content_invoke_tool_json|>{{"name":"edit","args":{AGENT}}}<|end_message|>', ("Hm", "", [EDIT])),  # noqa: E501
        ("gemma3", f'<tool_call>\n{{"name": "edit", "arguments": {AGENT}}}\n</tool_call>', ("", "", [EDIT])),
    ],
)  # fmt: skip
def test_the_variants_that_models_write_are_read(name, text, expected):
    model = published(name)
    ids = model.encode(text)
    for cuts in (), range(1, len(ids)):
        assert model.parse(ids, cuts) == expected


@pytest.mark.parametrize("arguments", ['{"a": NaN}', '{"a": 1e999}', '{"a": ' + "[" * 5000, '{"a": 1 2}'])
def test_a_call_that_does_not_parse_stays_content(arguments):
    model = published("qwen3")
    text = f'<tool_call>{{"name": "edit", "arguments": {arguments}}}</tool_call>'
    assert model.parse(model.encode(text)) == ("", text, [])


# ruff: noqa: RUF001
DSML_CALL = '<｜DSML｜invoke name="edit">\n<｜DSML｜parameter name="agent" string="true">1</｜DSML｜parameter>\n</｜DSML｜invoke>'  # noqa: E501
NAMED_CALLS = {
    "apertus2509": f'<|tools_prefix|>[{{"edit": {AGENT}}}]<|tools_suffix|>',
    "cohere_command4": f'<|START_ACTION|>[{{"tool_call_id": "0", "tool_name": "edit", "parameters": {AGENT}}}]<|END_ACTION|>',  # noqa: E501
    "deepseekv3": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>edit\n```json\n{AGENT}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",  # noqa: E501
    "deepseekv31": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>edit<｜tool▁sep｜>{AGENT}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",  # noqa: E501
    "deepseekv32": f'<｜DSML｜function_calls>\n<｜DSML｜invoke name="edit">\n{AGENT}\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',  # noqa: E501
    "deepseekv4": f"<｜DSML｜tool_calls>\n{DSML_CALL}\n</｜DSML｜tool_calls>",
    "gemma4": '<|tool_call>call:edit{agent:<|"|>1<|"|>}<tool_call|>',
    "gigachat3": f'<|function_call|>{{"name": "edit", "arguments": {AGENT}}}',
    "glm glm45 glm47 poolside_v1": "<tool_call>edit\n<arg_key>agent</arg_key><arg_value>1</arg_value></tool_call>",
    "gpt-oss": f"<|channel|>commentary to=functions.edit<|constrain|>json<|message|>{AGENT}",
    "hermes qwen qwen25 trinity": f'<tool_call>\n{{"name": "edit", "arguments": {AGENT}}}\n</tool_call>',
    "hunyuan": "<tool_calls><tool_call>edit<tool_sep><arg_key>agent</arg_key><arg_value>1</arg_value></tool_call></tool_calls>",  # noqa: E501
    "interns1": f'<|action_start|> <|plugin|>\n{{"name": "edit", "arguments": {AGENT}}}<|action_end|>',
    "kimi_k2": f"<|tool_calls_section_begin|><|tool_call_begin|>functions.edit:3<|tool_call_argument_begin|>{AGENT}<|tool_call_end|><|tool_calls_section_end|>",  # noqa: E501
    "lfm2": "<|tool_call_start|>[edit(agent='1')]<|tool_call_end|>",
    "llama3": f'<|python_tag|>{{"name": "edit", "parameters": {AGENT}}}',
    "mimo qwen3_coder step3p5": "<tool_call>\n<function=edit>\n<parameter=agent>1</parameter>\n</function>\n</tool_call>",  # noqa: E501
    "minicpm5": '<function name="edit"><param name="agent"><![CDATA[1]]></param></function>',
    "minimax-m2": '<minimax:tool_call>\n<invoke name="edit">\n<parameter name="agent">1</parameter>\n</invoke>\n</minimax:tool_call>',  # noqa: E501
    "mistral": f"[TOOL_CALLS]edit[ARGS]{AGENT}",
    "pythonic": '[edit(agent="1")]',
    "step3": '<｜tool_calls_begin｜><｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="edit"><steptml:parameter name="agent">1</steptml:parameter></steptml:invoke><｜tool_call_end｜><｜tool_calls_end｜>',  # noqa: E501
}  # fmt: skip


def test_each_of_sglangs_parser_names_reads_its_format():
    assert sorted(" ".join(NAMED_CALLS).split()) == sorted(CALL_FORMATS)
    for names, text in NAMED_CALLS.items():
        model = Model(TEMPLATE, tool_call_parser=names.split()[-1])
        assert model.parse(model.encode(text)) == ("", "", [EDIT]), names


def test_a_named_parser_still_reads_the_format_that_the_prompt_asks_for():
    model = Model(template_source("gemma3"), tool_call_parser="pythonic")
    for text in '[edit(agent="1")]', f'<tool_call>{{"name": "edit", "arguments": {AGENT}}}</tool_call>':
        assert model.parse(model.encode(text)) == ("", "", [EDIT])


def test_a_named_reasoning_format_replaces_the_templates():
    text = "<think>a</think>b"
    for name, expected in {"deepseek-r1": ("a", "b", []), "mistral": ("", text, []), "none": ("", text, [])}.items():
        model = Model(template_source("qwen3"), reasoning_parser=name)
        assert model.parse(model.encode(text)) == expected
    assert len(REASONING_FORMATS) == 22 + 1  # SGLang's, and `none`


# Templates of our own, in formats that no published template at hand has. The last is nobody's.
UNSEEN_CALLS = {
    "an id in place of the name": "<|tool_calls_section_begin|>{% for call in m.tool_calls %}<|tool_call_begin|>"
    "{{ call.id }}<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>",
    "elements in a section": "\n<minimax:tool_call>\n{% for call in m.tool_calls %}"
    '<invoke name="{{ call.function.name }}">\n{% for key, value in call.function.arguments.items() %}'
    '<parameter name="{{ key }}">{{ value if value is string else value | tojson }}</parameter>\n{% endfor %}'
    "</invoke>\n{% endfor %}</minimax:tool_call>",
    "a JSON list with ids": "[TOOL_CALLS] [{% for call in m.tool_calls %}{{ (call.function | tojson)[:-1] }}, "
    '"id": "{{ call.id }}"}{{ ", " if not loop.last }}{% endfor %}]',
    "a Python list": "<|python_start|>[{% for call in m.tool_calls %}{{ call.function.name }}("
    "{% for key, value in call.function.arguments.items() %}{{ key }}={{ value | tojson }}{{ ', ' if not loop.last }}"
    "{% endfor %}){{ ', ' if not loop.last }}{% endfor %}]<|python_end|>",
    "lines": "{% for call in m.tool_calls %}\n\n@@run #{{ loop.index }} {{ call.function.name }}\n"
    "{% for key, value in call.function.arguments.items() %}<in {{ key }}>"
    "{{ value if value is string else value | tojson }}</in>\n{% endfor %}@@done{% endfor %}",
}


@pytest.mark.parametrize("calls", UNSEEN_CALLS.values(), ids=UNSEEN_CALLS)
def test_a_format_needs_no_name(calls):
    model = Model(
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<muse>{{ m.reasoning_content }}</muse>{% endif %}{{ m.content }}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}<|im_end|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    assert model.format.is_derived
    assert_round_trip(model, CALLS)


def test_a_tokenizers_response_template_reads_what_its_chat_template_does_not_show():
    fields = {
        "thinking": {"open": "<a>", "close": "</a>"},
        "tool_calls": {"open": "<b>", "close": "</b>", "content": "json", "repeats": True},
        "content": {},
    }
    model = Model(TEMPLATE, response_template={"start_anchor": "assistant: ", "fields": fields})
    ids = model.encode(f'<a>Hm</a>So<b>{{"name": "edit", "arguments": {AGENT}}}</b>')
    for cuts in (), range(1, len(ids)):
        assert model.parse(ids, cuts) == ("Hm", "So", [EDIT])
