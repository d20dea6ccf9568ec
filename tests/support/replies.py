"""Replies with tool calls as a chat template writes them, and the values that a parser is most likely to spoil."""

import json
import re
from functools import cache
from typing import NamedTuple

from support.templates import BUILT_IN, template_names, template_source, template_tokenizer
from tritium.engine.frontend.prompt.chat_template import ChatTemplate
from tritium.server.chat.formats.chat_format import ChatFormat
from tritium.server.chat.formats.parser import ReplySettings

QUESTION = {"role": "user", "content": "Fix it."}
THINKING = {"enable_thinking": True, "thinking": True}
THOUGHT = "Is 1 < 2?\n\nIt is."
ANSWER = "I will [edit] it: a <b> & {c}."

CODE = "  if (a < b && c > d) {\n\n\tprint(\"é😀\", 'x');\n  }\n\n"
LOOKALIKES = "</parameter> </function> </tool_call> </arg_value> </think> [TOOL_CALLS] <tool_call|> )] } end"
SCHEMAS = {
    "edit": {
        "type": "object",
        "$defs": {
            "Code": {"type": "string"},
            "Range": {"type": "object", "properties": {"first": {"type": "integer"}, "label": {"type": "string"}}},
        },
        "properties": {
            "agent": {"type": "string"},
            "code": {"$ref": "#/$defs/Code"},
            "count": {"type": "integer"},
            "either": {"anyOf": [{"type": "integer"}, {"type": "string"}]},
            "empty": {"type": "string"},
            "flag": {"type": "boolean"},
            "json": {"type": "string"},
            "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "nothing": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "path": {"type": "string"},
            "range": {"$ref": "#/$defs/Range"},
            "ratio": {"type": "number"},
            "rows": {"type": "array", "items": {"type": "object"}},
            "tags": {"type": "string"},
            "word": {"type": "string"},
        },
        "required": ["agent"],
    },
    "edit.all-2": {"type": "object", "properties": {}},
}
ARGUMENTS = {
    "agent": "007",
    "code": CODE,
    "count": -7,
    "either": 12,
    "empty": "",
    "flag": False,
    "json": '{"a": [1]}',
    "maybe": "42",
    "nothing": None,
    "path": "C:\\new\\d+",
    "range": {"first": 3, "label": "007"},
    "ratio": 0.5,
    "rows": [{"a": [True, None, 1.5e-07], "b": {"c": "it's <x>\n"}}, {}],
    "tags": LOOKALIKES,
    "word": "true",
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Edits.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
_WRITES_ARGUMENTS = re.compile(r"""\.arguments|["']arguments["'][\])]""")


class Reply(NamedTuple):
    reasoning: str
    content: str
    calls: list  # of (name, arguments)


def tool_template_names():
    """Return the names of the published and built-in templates that write calls, judged by their source alone."""
    return [name for name in template_names() + BUILT_IN if _WRITES_ARGUMENTS.search(template_source(name))]


class Model:
    """A template with a tokenizer, and the format that is found for them."""

    def __init__(self, source, has_marker_tokens=True, response_template=None, **parsers):
        self.tokenizer = template_tokenizer(source, has_marker_tokens)
        self.tokenizer.response_template = response_template
        self.template = ChatTemplate(self.tokenizer)
        self.opening = self.render([QUESTION], add_generation_prompt=True)
        # As in a published config, the tags with which a turn passes to the user or to a tool end a reply.
        self.stops = [tag for tag in _STOP_TAGS if tag in self.tokenizer.get_added_vocab()]
        self.eos_ids = self.tokenizer.convert_tokens_to_ids(self.stops)
        self.format = ChatFormat(self.tokenizer, self.template, self.eos_ids, **parsers)
        self.stage = self.format.stage_after_prompt(self.opening)

    def render(self, messages, add_generation_prompt=False):
        return self.template.render(
            messages, THINKING | {"tools": TOOLS, "add_generation_prompt": add_generation_prompt}
        )

    def written(self, calls, content="", reasoning=THOUGHT):
        """Return the text that the model generates for a reply, and those of its parts that the template keeps."""
        traits = self.template.traits(with_tools=True)
        if not traits.parallel_calls:
            calls = calls[:1]
        if calls and (traits.drops_text_beside_calls or not traits.takes_reasoning_with_text):
            content = ""
        message = {"role": "assistant", "content": content, "reasoning_content": reasoning}
        if calls:
            message["tool_calls"] = [
                {"id": f"call0000{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
                for index, (name, arguments) in enumerate(calls)
            ]
        opening = self.opening.rpartition(QUESTION["content"])[2]
        text = self.render([QUESTION, message]).rpartition(QUESTION["content"])[2]
        if text.startswith(opening):
            text = text.removeprefix(opening)
        else:  # the opening begins reasoning, which the template leaves out of the history
            header, _, rest = opening.partition("<think>")
            assert text.startswith(header) and not rest.strip(), (opening, text)
            text = f"{reasoning}</think>{text.removeprefix(header).removeprefix('</think>')}"
        for stop in self.stops:
            text = text.partition(stop)[0]
        return text, Reply(reasoning if reasoning in text else "", content if content in text else "", calls)

    def encode(self, text, spelled=LOOKALIKES):
        """Return a text's ids. What is `spelled` gets ordinary tokens, even where it looks like a control token."""
        first, *others = text.split(spelled)
        ids = self.tokenizer.encode(first, add_special_tokens=False)
        for other in others:
            ids += [token for letter in spelled for token in self.tokenizer.encode(letter, add_special_tokens=False)]
            ids += self.tokenizer.encode(other, add_special_tokens=False)
        return ids

    def parser(self, tools=SCHEMAS, stage=None, **settings):
        settings = ReplySettings(stage or self.stage, tools, self.format.special_tokens, **settings)
        return self.format.parser(settings, self.opening)

    def pieces(self, ids, cuts=(), **settings):
        """Return the pieces that each part of a reply gives, if it is cut before these tokens."""
        parser = self.parser(**settings)
        batches = []
        num_fed = 0
        for start, stop in zip([0, *cuts], [*cuts, len(ids)], strict=True):
            text = self.tokenizer.backend_tokenizer.decode(ids[:stop], skip_special_tokens=False).rstrip("\ufffd")
            batches.append(parser.feed(text[num_fed:], ids[start:stop], is_final=len(batches) == len(cuts)))
            num_fed = len(text)
        return batches

    def parse(self, ids, cuts=(), **settings):
        texts = {"reasoning": "", "content": ""}
        calls = []
        for kind, text in (piece for batch in self.pieces(ids, cuts, **settings) for piece in batch):
            if kind == "call":
                calls.append([text, ""])
            elif kind == "arguments":
                calls[-1][1] += text
            else:
                texts[kind] += text
        return Reply(**texts, calls=[(name, json.loads(arguments)) for name, arguments in calls])


_STOP_TAGS = (
    "<|eos|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|return|>", "<|call|>", "<turn|>", "</assistant>",
    "<|tool_response>", "<|content_model_end_sampling|>", "<\uff5cend\u2581of\u2581sentence\uff5c>",
)  # fmt: skip


@cache
def published(name, has_marker_tokens=True):
    """Return the `Model` of a published template."""
    return Model(template_source(name), has_marker_tokens)


def assert_same_json(got, want):
    """Compare as JSON, in which `False` is not `0`."""
    assert json.dumps(got, sort_keys=True) == json.dumps(want, sort_keys=True), f"{got} != {want}"
