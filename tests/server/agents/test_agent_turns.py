"""Requests of the shapes that Claude Code, opencode and Qwen Code send, through Anthropic's and OpenAI's SDKs."""

import json

import anthropic
import pytest

from support.agents import PATH_SCHEMA, call_text, listed_tools, text_of
from support.templates import forced_replies
from tritium.server.chat.request import warn_once

pytestmark = pytest.mark.in_process  # replies are forced

CACHED = {"cache_control": {"type": "ephemeral"}}
READ = {"name": "Read", "description": "Reads a file.", "input_schema": PATH_SCHEMA}
WEB = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
GO = {"role": "user", "content": "Go"}
THOUGHT_AND_CALL = "<think>\nHm\n</think>\n\n" + call_text("Read", path="a")
PAGE_SIZE = 4


def text(words):
    return {"type": "text", "text": words}


def billing_line(number):
    return f"x-anthropic-billing-header: cc_version=2.1.0.{number}; cc_entrypoint=cli; cch={number};"


def prompt_for(site, messages, **fields):
    with forced_replies(site, "Ok") as prompts:
        site.anthropic.beta.messages.create(model="tiny", max_tokens=9, messages=messages, **fields)
    return prompts[0]


def test_claude_code_s_second_turn_hits_the_cache_for_its_first(agent_site):
    def turn(number, messages):
        with agent_site.anthropic.beta.messages.stream(
            model="tiny",
            system=[text(billing_line(number)), text("You write code.") | CACHED, text("Be brief.") | CACHED],
            messages=messages,
            tools=[READ],
            max_tokens=32000,
            metadata={"user_id": "someone"},
            thinking={"type": "adaptive", "display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "high"},
        ) as stream:
            return stream.get_final_message()

    history = [
        {"role": "user", "content": [text("A reminder."), text("Go")]},
        {"role": "system", "content": [text("The folder is /a.") | CACHED]},
    ]
    with forced_replies(agent_site, THOUGHT_AND_CALL, "Done") as prompts:
        first = turn(111, history)
        result = {"type": "tool_result", "tool_use_id": first.content[1].id, "content": "Rain", **CACHED}
        history += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        second = turn(222, history)
    assert (first.stop_reason, first.content[1].input) == ("tool_use", {"path": "a"})
    assert (second.stop_reason, second.content[0].text) == ("end_turn", "Done")
    prompt = text_of(agent_site, prompts[1])
    assert "billing" not in prompt and all(words in prompt for words in ("You write code.", "/a.", "Hm", "Rain"))
    assert first.usage.cache_read_input_tokens == 0
    # The reply too is cached, since it goes back as the model wrote it.
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens + first.usage.output_tokens - 2 * PAGE_SIZE


def test_the_billing_line_is_dropped_however_a_proxy_passes_it_on(agent_site):
    line = billing_line(1)
    plain = prompt_for(agent_site, [GO], system="Be brief.")
    assert prompt_for(agent_site, [GO], system=f"{line}\nBe brief.") == plain
    assert prompt_for(agent_site, [GO], system=[text(line)]) == prompt_for(agent_site, [GO])
    with forced_replies(agent_site, "Ok") as prompts:
        system = {"role": "system", "content": [text(line), text("Be brief.")]}
        agent_site.openai.chat.completions.create(model="tiny", messages=[system, GO])
        agent_site.openai.responses.create(model="tiny", instructions=f"{line}\n\nBe brief.", input="Go")
    assert prompts == [plain, plain]
    assert line in text_of(agent_site, prompt_for(agent_site, [{"role": "user", "content": line}]))


def test_a_deferred_tool_is_shown_once_it_is_referred_to(agent_site):
    tools = [READ | {"name": name, "defer_loading": True} for name in ("Plan", "Fetch")] + [READ]

    def shown(*later_messages, tools=tools):
        return list(listed_tools(agent_site, prompt_for(agent_site, [GO, *later_messages], tools=tools)))

    def found(name):
        call = {"type": "tool_use", "id": "1", "name": "Read", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": name}]}
        return {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}

    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": {"type": "tool_reference", **tool}}]}

    assert shown() == ["Read"]
    assert shown(*found("Fetch")) == ["Read", "Fetch"]
    assert shown(change("tool_addition", name="Plan"), change("tool_removal", name="Read")) == ["Plan"]
    assert shown(change("tool_addition", type="tool_definition", definition=READ | {"name": "New"})) == ["Read", "New"]
    hosted_search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert shown(tools=[*tools, hosted_search]) == ["Plan", "Fetch", "Read"]
    with pytest.raises(anthropic.BadRequestError, match=r"Missing.* not found"):
        shown(*found("Missing"))


def test_anthropic_s_own_tools_are_left_out_unless_forced(agent_site, caplog):
    warn_once.cache_clear()
    assert list(listed_tools(agent_site, prompt_for(agent_site, [GO], tools=[WEB, READ]))) == ["Read"]
    assert "web_search_20250305" in caplog.text
    for choice in {"type": "tool", "name": "web_search"}, {"type": "any"}:
        with pytest.raises(anthropic.BadRequestError, match="only Anthropic has"):
            prompt_for(agent_site, [GO], tools=[WEB], tool_choice=choice)
    with pytest.raises(anthropic.BadRequestError, match="input_schema"):
        prompt_for(agent_site, [GO], tools=[{"name": "Read"}])


def test_text_documents_reach_the_prompt_and_a_pdf_is_refused(agent_site):
    plain = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "One\n two"}}
    in_blocks = {"type": "document", "source": {"type": "content", "content": [text("Three")]}, "context": "Old"}
    found = {"type": "search_result", "source": "wiki", "title": "Hit", "content": [text("Four")]}
    messages = [
        {"role": "user", "content": [plain | {"title": "Notes"}, text("Go")]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "Read", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [in_blocks, found]}]},
    ]
    prompt = text_of(agent_site, prompt_for(agent_site, messages))
    assert "<document>\n<title>Notes</title>\nOne\n two\n</document>" in prompt
    assert all(words in prompt for words in ("Three", "Old", "wiki", "Hit", "Four"))
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="}}
    with pytest.raises(anthropic.BadRequestError, match="PDFs and files are not supported"):
        prompt_for(agent_site, [{"role": "user", "content": [pdf]}])


def test_a_system_message_is_cleared_when_it_asks_to_be(agent_site):
    messages = [GO, {"role": "system", "content": "For now", "clear_at": "next_user_message"}]
    assert "For now" in text_of(agent_site, prompt_for(agent_site, messages))
    messages += [{"role": "assistant", "content": "Ok"}, GO]
    assert "For now" not in text_of(agent_site, prompt_for(agent_site, messages))


@pytest.mark.parametrize("client", ["opencode", "qwen-code"])
def test_a_turn_of_an_agent_that_speaks_chat(agent_site, client):
    history = [{"role": "system", "content": "You write code."}, GO]
    output = "Rain"
    if client == "qwen-code":  # it opens with an exchange of its own, and sends lists of parts
        history[1:] = [GO | {"content": [text("Here is the folder.")]}, {"role": "assistant", "content": "Noted."}]
        history.append(GO | {"content": [text("Go")]})
        output = [text(output)]
    request = {"model": "tiny", "max_tokens": 32000, "stream_options": {"include_usage": True}}
    request["tools"] = [{"type": "function", "function": {"name": "Read", "parameters": PATH_SCHEMA}}]

    def turn():
        chunks = list(agent_site.openai.chat.completions.create(**request, messages=history, stream=True))
        return [chunk.choices[0].delta for chunk in chunks[:-1]], chunks[-1].usage

    with forced_replies(agent_site, THOUGHT_AND_CALL, "Done") as prompts:
        deltas, first_usage = turn()
        pieces = [call for delta in deltas for call in delta.tool_calls or ()]
        function = {"name": pieces[0].function.name, "arguments": "".join(p.function.arguments or "" for p in pieces)}
        reasoning = "".join(getattr(delta, "reasoning_content", "") for delta in deltas)
        call = {"id": pieces[0].id, "type": "function", "function": function}
        history.append({"role": "assistant", "content": "", "reasoning_content": reasoning, "tool_calls": [call]})
        history.append({"role": "tool", "tool_call_id": call["id"], "content": output})
        deltas, second_usage = turn()
    assert (function["name"], json.loads(function["arguments"])) == ("Read", {"path": "a"})
    assert "".join(delta.content or "" for delta in deltas) == "Done" and "Rain" in text_of(agent_site, prompts[1])
    assert second_usage.prompt_tokens_details.cached_tokens > first_usage.total_tokens - 2 * PAGE_SIZE
