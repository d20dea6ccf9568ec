"""How one model writes reasoning and tool calls: which parser reads them, and the grammar that forces them."""

import json
import re
from collections.abc import Callable
from typing import Any

from tritium.engine.frontend.input_processor import InputProcessor
from tritium.engine.frontend.json_schemas import json_rule
from tritium.server.chat import replies
from tritium.server.chat.replies import Reply, Schemas
from tritium.server.options import ServerOptions

# What gives a format away in a chat template. The first that is found counts.
_TOOL_SIGNS = {
    "<|channel|>": "gpt-oss",
    "[TOOL_CALLS]": "mistral",
    "<|tool_calls_section_begin|>": "kimi_k2",
    "<tool_call>": "qwen",
    "ipython": "llama3",
}
_REASONING_SIGNS = {"<|channel|>": "gpt-oss", "[THINK]": "mistral", "<think>": "qwen3"}
_THINKING = {
    "qwen3": ("<think>", "</think>"),
    "deepseek-r1": ("<think>", "</think>"),
    "mistral": ("[THINK]", "[/THINK]"),
}
_PARSERS = {
    "llama3": replies.parse_llama,
    "mistral": replies.parse_mistral,
    "gpt-oss": replies.parse_harmony,
    "kimi_k2": replies.parse_kimi,
}


class ChatFormat:
    def __init__(self, input_processor: InputProcessor, options: ServerOptions) -> None:
        self.input_processor, tokenizer = input_processor, input_processor.tokenizer
        self.template = str(input_processor.reader.template or getattr(tokenizer, "chat_template", None) or "")
        self.tools, self.reasoning = (
            next((name for sign, name in signs.items() if sign in self.template), "") if asked == "auto" else asked
            for asked, signs in ((options.tool_call_parser, _TOOL_SIGNS), (options.reasoning_parser, _REASONING_SIGNS))
        )
        self.is_harmony, self.thinking = "gpt-oss" in (self.tools, self.reasoning), _THINKING.get(self.reasoning)
        self.declared = None if self.tools or self.reasoning else getattr(tokenizer, "response_template", None)
        self.added: dict[str, int] = tokenizer.get_added_vocab() if tokenizer else {}
        self.specials = re.compile("|".join(map(re.escape, input_processor.special_ids)) or "(?!)")

    def parser(
        self, opening: str, tools: Schemas, listed: Any, hides_special: bool = True, continues: bool = False
    ) -> Callable[[str, bool], Reply] | None:
        """For one reply to a prompt that ends with `opening`. None if the text is all content."""
        if not (tools or self.thinking or self.is_harmony or self.declared):
            return None
        declared = replies.DeclaredParser(self.declared, opening, listed) if self.declared else None
        is_open = bool(self.thinking and opening.rstrip().endswith(self.thinking[0]))

        def parse(text: str, done: bool) -> Reply:
            reasoning = ""
            if self.thinking:
                reasoning, text = replies.split_thinking(text, done, self.thinking, is_open)
            if declared:
                reply = declared(text, done)
            elif self.is_harmony:
                reply = replies.parse_harmony(text, done, tools)
            else:
                reply = _PARSERS.get(self.tools, replies.parse_tagged)(text, done, tools) if tools else Reply("", text)
            # A marker may be a special token, so the text keeps them all until here.
            reasoning, content = reasoning + reply.reasoning, reply.content
            if hides_special:
                reasoning, content = self.specials.sub("", reasoning), self.specials.sub("", content)
            if tools:  # space around calls is no content
                content = content.rstrip() if continues else content.strip()
            return Reply(reasoning, content, reply.calls)

        return parse

    def opening_after(self, prefill: str) -> str:
        """The mark that stands for where an answer that begins with this text has got to."""
        opener, closer = self.thinking or ("", "")
        return opener if prefill.rfind(opener) > prefill.rfind(closer) else closer

    def reasoning_end(self, then_answers: bool = False) -> str:
        """Return the text that ends reasoning, or nothing if the model has none. `then_answers` rules out a call."""
        if self.is_harmony:
            return "<|end|><|start|>assistant" + ("<|channel|>final<|message|>" if then_answers else "")
        if self.thinking:
            return self.thinking[1]
        fields = self.declared.get("fields", {}) if self.declared else {}
        closing = (fields.get("thinking") or fields.get("reasoning_content") or {}).get("close", "")
        return closing if isinstance(closing, str) else closing[0]

    @property
    def reasons(self) -> bool:
        return bool(self.thinking or self.is_harmony)

    def calls_grammar(self, opening: str, tools: Schemas, several: bool) -> str:
        """Lark for calls to these tools, in the model's own format."""
        form = "gpt-oss" if self.is_harmony else self.tools
        begin, before, after, between, end = (
            "",
            '<tool_call>\n{"name": "%s", "arguments": ',
            "}\n</tool_call>",
            "\n",
            "",
        )
        if form == "gpt-oss":
            before, after, several = "<|channel|>commentary to=functions.%s <|constrain|>json<|message|>", "", False
        elif form == "llama3":
            before, after, several = '{"name": "%s", "parameters": ', "}", False
        elif form == "mistral" and "[ARGS]" in self.template:
            before, after, between = "[TOOL_CALLS]%s[ARGS]", "", ""
        elif form == "mistral":
            begin, before, after, between, end = "[TOOL_CALLS][", '{"name": "%s", "arguments": ', "}", ", ", "]"
        elif form == "kimi_k2":
            begin, end = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
            before, after, between = "<|tool_call_begin|>functions.%s:", "<|tool_call_end|>", ""
        headers = [self._literal(before % name) for name in tools]
        if form == "kimi_k2":  # the name is followed by the call's number in the conversation
            headers = [f"{header} /[0-9]{{1,4}}/ {self._literal('<|tool_call_argument_begin|>')}" for header in headers]
        calls = [f"{header} arguments_{i} {self._literal(after)}" for i, header in enumerate(headers)]
        rules = [json_rule(f"arguments_{i}", schema) for i, schema in enumerate(tools.values())]
        more = f"({self._literal(between)} call)*" * several
        answer = f"{self._literal(begin)} call {more} {self._literal(end)}"
        return self._after_reasoning(opening, answer, [f"call: {' | '.join(calls)}", *rules])

    def answer_grammar(self, opening: str, kind: str, given: Any) -> str:
        """Lark that lets a model reason first, and then holds it to a JSON schema or a regular expression."""
        if kind == "json_schema":
            rule = json_rule("answer", given)
        else:
            rule = "answer: /" + re.sub(r"(\\.)|(/)|\n", _escaped, given) + "/"
        channel = self._literal("<|channel|>final<|message|>" * self.is_harmony)
        return self._after_reasoning(opening, f"{channel} answer", [rule])

    def _after_reasoning(self, opening: str, answer: str, rules: list[str]) -> str:
        marks: Any = (
            ("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant") if self.is_harmony else self.thinking
        )
        if not marks or opening.rstrip().endswith(marks[1]):
            return "\n".join([f"start: {answer}", *rules])
        closing, then = self._literal(marks[1]), self._literal(marks[2]) if self.is_harmony else r"/\n{0,2}/"
        thought = f"thought{'[lazy]' * closing.startswith(chr(34))}: /(?s:.*)/ {closing}"
        is_open = opening.rstrip().endswith(marks[0])
        reasoning = f"thought {then}" if is_open else f"({self._literal(marks[0])} thought {then})?"
        return "\n".join([f"start: {reasoning} {answer}", thought, *rules])

    def _literal(self, text: str) -> str:
        """llguidance matches a special token only by its id."""
        tokenizer, pieces = self.input_processor.grammars.tokenizer, re.split(r"(<[^<> ]+>|\[/?[A-Z_]+\])", text)
        is_special = {each for each in pieces if each in self.added and tokenizer.is_special_token(self.added[each])}
        return " ".join(
            f"<[{self.added[each]}]>" if each in is_special else json.dumps(each) for each in pieces if each
        )


def _escaped(found: re.Match[str]) -> str:
    return found[1] or (r"\/" if found[2] else r"\n")
