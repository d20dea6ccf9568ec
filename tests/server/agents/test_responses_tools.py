"""Codex's kinds of tools in the Responses API, through OpenAI's SDK."""

import itertools
import json
import re

import llguidance
import openai
import pytest

from support.agents import PATH_SCHEMA, call_text, listed_tools, text_of
from support.templates import forced_replies
from tritium.server.chat.request import warn_once
from tritium.server.routes.responses.lark_regex import NotRegularError, lark_to_regex
from tritium.server.routes.responses.tools import CustomInputReader

pytestmark = pytest.mark.in_process  # replies are forced

EDIT_GRAMMAR = """start: "@edit " path LF change+ "@end" LF?
path: /[a-z.\\/]{1,3}/
change: ("+" | "-") /[a"<]{0,2}/ LF -> line
%import common.LF
"""
EDIT = {"type": "custom", "name": "edit", "format": {"type": "grammar", "syntax": "lark", "definition": EDIT_GRAMMAR}}
READ = {"type": "function", "name": "read", "strict": False, "parameters": PATH_SCHEMA}
NOTE = {"type": "custom", "name": "note", "description": "Keeps a text."}
FILES = {"type": "namespace", "name": "files", "description": "They work on disk.", "tools": [READ, NOTE]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": {"type": "string"}}}}
WEB = {"type": "web_search", "external_web_access": False}
ALPHABET = "ab01,."
MAX_LEN = 4
# The other fields that Codex sends.
CODEX = {
    "model": "tiny",
    "store": False,
    "parallel_tool_calls": True,
    "reasoning": {"summary": "auto"},
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "a-session",
    "text": {"verbosity": "low"},
    "extra_body": {"client_metadata": {"session_id": "a-session"}},
}


def said(role, *texts):
    return {
        "type": "message",
        "id": "msg_1",
        "role": role,
        "content": [{"type": "input_text", "text": t} for t in texts],
    }


def without_ids(items):
    return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in items]


def test_codex_s_turn_with_every_kind_of_tool(agent_site, caplog):
    note = '  "two"\n\nlines \\ é 🙂'
    calls = [call_text("read", path="a"), call_text("files__read", path="b"), call_text("files__note", input=note)]
    history = [said("developer", "Work well."), said("developer", "Rule one.", "Rule two."), said("user", "Go")]
    request = CODEX | {"tools": [READ, FILES, WEB]}
    reply = "<think>\nHm\n</think>\n\n" + "\n".join(calls)
    warn_once.cache_clear()
    with forced_replies(agent_site, reply, reply, "Done") as prompts:
        whole = agent_site.openai.responses.create(**request, input=history)
        events = list(agent_site.openai.responses.create(**request, input=history, stream=True))
        history += [event.item for event in events if event.type == "response.output_item.done"]
        history += [
            {"type": f"{call.type}_output", "call_id": call.call_id, "output": f"result {index}"}
            for index, call in enumerate(history[-3:])
        ]
        second = agent_site.openai.responses.create(**request, input=history)

    assert without_ids(whole.output) == without_ids(events[-1].response.output) == without_ids(history[3:7])
    assert [(item.type, item.namespace, item.name) for item in whole.output[1:]] == [
        ("function_call", None, "read"),
        ("function_call", "files", "read"),
        ("custom_tool_call", "files", "note"),
    ]
    assert json.loads(whole.output[2].arguments) == {"path": "b"}
    deltas = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == whole.output[3].input == note
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert {event.item.status for event in events if event.type == "response.output_item.added"} == {"in_progress"}
    assert [tool.type for tool in whole.tools] == ["function", "namespace", "web_search"]

    tools = listed_tools(agent_site, prompts[0])
    assert list(tools) == ["read", "files__read", "files__note"]
    assert "They work on disk." in tools["files__read"]["description"]
    assert ["web_search" in record.message for record in caplog.records] == [True]

    prompt = text_of(agent_site, prompts[2])
    earlier_calls = [json.loads(call) for call in re.findall(r'<tool_call>\n({"name": "\w.*)', prompt)]
    assert earlier_calls == [json.loads(call.split("\n")[1]) for call in calls]
    assert all(text in prompt for text in ("Work well.", "Rule two.", "Hm", "result 0", "result 2"))
    assert second.output_text == "Done"
    assert second.usage.input_tokens_details.cached_tokens >= whole.usage.input_tokens - 4


def test_a_search_and_an_item_add_tools(agent_site):
    added = [SEARCH, {"type": "namespace", "name": "functions", "tools": [NOTE]}]
    history = [{"type": "additional_tools", "role": "developer", "tools": added}, said("user", "Go")]
    with forced_replies(agent_site, call_text("tool_search", query="disk"), call_text("files__read", path="a")) as seen:
        (search,) = agent_site.openai.responses.create(**CODEX, input=history).output
        found = {"type": "tool_search_output", "call_id": search.call_id, "execution": "client", "tools": [FILES]}
        (call,) = agent_site.openai.responses.create(**CODEX, input=[*history, search, found]).output
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "disk"})
    assert (call.namespace, call.name) == ("files", "read")
    assert list(listed_tools(agent_site, seen[0])) == ["tool_search", "note"]
    assert list(listed_tools(agent_site, seen[1])) == ["tool_search", "note", "files__read", "files__note"]


@pytest.mark.parametrize(
    ("input_format", "pattern"),
    [
        ({"syntax": "regex", "definition": r'\d{3}"\n[xy]'}, r'\d{3}"\n[xy]'),
        ({"syntax": "lark", "definition": EDIT_GRAMMAR.replace("change+", "change")}, r'@edit .+\n[+-][a"<]*\n@end\n?'),
    ],
    ids=["regex", "lark"],
)
@pytest.mark.parametrize("choice", [{"type": "custom", "name": "edit"}, "auto"], ids=["forced", "auto"])
def test_a_custom_tool_s_input_follows_its_grammar(agent_site, input_format, pattern, choice):
    tool = EDIT | {"format": {"type": "grammar", **input_format}}
    request = {"model": "tiny", "input": "Go", "tools": [tool], "reasoning": {"effort": "none"}}
    request |= {"tool_choice": choice, "parallel_tool_calls": False, "max_output_tokens": 200}
    tokenizer = agent_site.service.input_processor.tokenizer
    # The random model begins a call at once, and ends when it may.
    bias = {tokenizer.convert_tokens_to_ids("<tool_call>"): 50, tokenizer.eos_token_id: 25}
    request["extra_body"] = {"logit_bias": bias}
    (call,) = agent_site.openai.responses.create(**request).output
    assert call.type == "custom_tool_call" and re.fullmatch(pattern, call.input)


def test_allowed_tools_narrow_the_tools_down(agent_site):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "note"}]}
    with forced_replies(agent_site, "No") as prompts:
        agent_site.openai.responses.create(model="tiny", input="Go", tools=[READ, FILES], tool_choice=choice)
    assert list(listed_tools(agent_site, prompts[0])) == ["files__note"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [READ, WEB], "tool_choice": {"type": "web_search"}}, "'web_search', which only OpenAI has"),
        ({"tools": [WEB], "tool_choice": "required"}, "'web_search', which only OpenAI has"),
        ({"tools": [READ], "tool_choice": {"type": "function", "name": "write"}}, "no such function"),
        ({"tools": [READ | {"type": "functon"}]}, "must be of type function or"),
        ({"tools": [{"type": "function", "function": READ}]}, "needs a name beside its type"),
        ({"tools": [FILES, READ | {"name": "files__read"}]}, "two different tools"),
        ({"tools": [FILES | {"tools": [FILES]}]}, "cannot hold another"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tools_that_cannot_work_are_refused(agent_site, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        agent_site.openai.responses.create(model="tiny", input="Go", **fields)


@pytest.mark.parametrize("ensure_ascii", [True, False])
@pytest.mark.parametrize("step", [1, 2, 5, 999])
def test_a_custom_input_is_read_however_its_arguments_are_cut(step, ensure_ascii):
    text = ' a"\\n\n\t/é🙂\\u0041"}'
    arguments = json.dumps({"input": text}, ensure_ascii=ensure_ascii)
    reader = CustomInputReader()
    pieces = [reader.feed(arguments[start : start + step]) for start in range(0, len(arguments), step)]
    assert "".join(pieces) == reader.whole_input(arguments) == text
    assert CustomInputReader().whole_input(json.dumps({"patch": text})) == text


@pytest.mark.parametrize(
    "grammar",
    [
        'start: "a" ["b" | x]+ ","?\n  | "0".."1"~2..3 // a comment\n\nx: "." /0|1/{1,2}',
        'start: A ("," A)*\nA: "A"i | INT\n%import common (INT, WS)',
        'start: /[^a]/ -> other\n| "a\\u0062" ("\\n" | "."){,2}',
        'start: "a" N "b"\nN: "0" "1"?\n%ignore ","',
    ],
)
def test_a_grammar_s_regex_allows_what_llguidance_allows(grammar):
    tokenizer = llguidance.LLTokenizer("byte")
    start = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
    assert not start.is_error(), start.get_error()
    regex = re.compile(lark_to_regex(grammar))
    allowed = set()
    prefixes = [("", start)]
    for text, matcher in prefixes:  # it grows by each prefix that llguidance allows
        if matcher.is_accepting():
            allowed.add(text)
        for letter in ALPHABET if len(text) < MAX_LEN else "":
            if matcher.validate_tokens([ord(letter)]):
                longer = matcher.deep_copy()
                longer.consume_token(ord(letter))
                prefixes.append((text + letter, longer))
    texts = {"".join(letters) for n in range(MAX_LEN + 1) for letters in itertools.product(ALPHABET, repeat=n)}
    if "%ignore" in grammar:  # Lark lets ignored text stand at both ends too, where llguidance does not
        texts = {text for text in texts if text == text.strip(",")}
    assert set(filter(regex.fullmatch, texts)) == allowed & texts
    assert len(allowed) > 2


@pytest.mark.parametrize(
    ("grammar", "why"),
    [
        ('start: "(" start ")" | "a"', "recursive"),
        ("start: missing", "not defined"),
        ('start: ("a"', "brackets"),
        ('start: "a', "not closed"),
        ('start: "a" & "b"', "not supported"),
        ("start: r0\n" + "".join(f"r{i}: r{i + 1} r{i + 1}\n" for i in range(40)) + 'r40: "a"', "too large"),
    ],
    ids=lambda value: value[:14],
)
def test_a_grammar_that_is_no_regex_says_why(grammar, why):
    with pytest.raises(NotRegularError, match=why):
        lark_to_regex(grammar)


def test_a_recursive_grammar_is_shown_and_logged(agent_site, caplog):
    nested = 'start: "(" start ")" | "a"'
    tool = EDIT | {"format": EDIT["format"] | {"definition": nested}}
    warn_once.cache_clear()
    with forced_replies(agent_site, call_text("edit", input="((a))")) as prompts:
        (call,) = agent_site.openai.responses.create(model="tiny", input="Go", tools=[tool]).output
    assert call.input == "((a))" and "not enforced" in caplog.text
    assert nested in listed_tools(agent_site, prompts[0])["edit"]["parameters"]["properties"]["input"]["description"]
