"""The grammars allow what a model's template writes, and nothing that breaks a tool's schema."""

import enum
import random
from pathlib import Path

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance.hf import from_tokenizer
from transformers import AutoTokenizer

from support import templates
from support.replies import ANSWER, ARGUMENTS, SCHEMAS, Model, assert_same_json, published, tool_template_names
from tritium.engine.frontend.grammar_worker import compile_grammar

STRICT = {
    "type": "object",
    "additionalProperties": False,
    "$defs": {
        "Tree": {
            "type": "object",
            "additionalProperties": False,
            "properties": {
                "leaf": {"enum": ["7", 7]},
                "more": {"type": "array", "items": {"$ref": "#/$defs/Tree"}, "maxItems": 1},
            },
        }
    },
    "properties": {
        "a": {"enum": ["007", "up"]},
        "b": {"type": "integer", "minimum": 3, "maximum": 12},
        "c": {"type": "string", "pattern": "^[a-c]{2}\\n\\d$"},
        "d": {"$ref": "#/$defs/Tree"},
        "e": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]},
        "f": {"type": "boolean"},
        "g": {"type": "array", "items": {"const": "x"}, "minItems": 2, "maxItems": 3},
    },
    "required": ["b", "c"],
}  # fmt: skip
VALID = {"a": "007", "b": 3, "c": "ab\n1"}


class Matcher:
    """llguidance's matcher of a grammar, as the engine compiles it."""

    def __init__(self, model, grammar):
        self.model = model
        self.eos = model.tokenizer.eos_token_id
        self.compiled = compile_grammar(from_tokenizer(model.tokenizer), "ebnf", grammar)

    def accepts(self, text):
        matcher = self.compiled.deep_copy()
        return matcher.consume_tokens(self.model.encode(text)) and matcher.is_accepting()

    def sample(self, rng, beginning):
        """Return the ids of a random reply that begins with this text."""
        matcher = self.compiled.deep_copy()
        ids = self.model.encode(beginning)
        assert matcher.consume_tokens(ids)
        while True:
            allowed = np.flatnonzero(
                np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            )
            assert not matcher.is_error(), matcher.get_error()
            token = int(rng.choice(allowed))
            if token == self.eos:
                return ids
            ids.append(token)
            matcher.consume_token(token)


def each_template(test):
    test = pytest.mark.parametrize("name", tool_template_names())(test)
    return pytest.mark.sweep(sample=3)(pytest.mark.parametrize("has_marker_tokens", [True, False])(test))


def model_of(name, has_marker_tokens):
    model = published(name, has_marker_tokens)
    if not has_marker_tokens and (model.format.form.content_headers or name.startswith(("gemma4", "diffusion"))):
        pytest.skip("only its tokens tell where a turn ends")
    return model


def written(model, name, calls, content=""):
    """Return a reply as the model writes it, where that is not quite as its template does."""
    text = model.written(calls, content)[0].strip("\n")
    if not model.stops[1:]:  # the end of its turn is plain text
        text = text.removesuffix(model.written([], "?")[0].rpartition("?")[2].rstrip("\n")).rstrip("\n")
    if name == "gptoss":
        for tool, _ in calls:
            template_header = f" to=functions.{tool}<|channel|>commentary json"
            text = text.replace(template_header, f"<|channel|>commentary to=functions.{tool} <|constrain|>json")
    return text.replace("<|content_text|><|end_message|><|message_model|>", "")


@each_template
def test_a_forced_call_is_written_as_the_template_writes_it(name, has_marker_tokens):
    model = model_of(name, has_marker_tokens)
    matcher = Matcher(model, model.format.grammar(model.stage).forced_calls(SCHEMAS, allows_several=True))
    # In the template's Python, nested values have other quotes and words than in the JSON that the grammar asks for.
    left_out = ("tags", "rows", "range", "code", "path") if name.startswith(("lfm2", "qwen3_coder_v2")) else ("tags",)
    arguments = {key: value for key, value in ARGUMENTS.items() if key not in left_out}
    if name.startswith("lfm2"):
        arguments = {"agent": "007", "count": -7, "flag": False}
    text = written(model, name, [("edit", arguments), ("edit", {"agent": "b"})])
    assert matcher.accepts(text.replace("'", '"') if name.startswith("lfm2") else text)
    assert not matcher.accepts(written(model, name, [], ANSWER))


@each_template
def test_whatever_the_grammar_allows_is_read_as_a_call_that_follows_its_schema(name, has_marker_tokens):
    model = model_of(name, has_marker_tokens)
    tools = {"f": STRICT, "first": STRICT}
    matcher = Matcher(model, model.format.grammar(model.stage).forced_calls(tools, allows_several=True))
    reasoning = model.format.form.reasoning
    thought = f"{reasoning.start * (model.stage.name == 'BEFORE_REASONING')}Hm{reasoning.end}" if reasoning else ""
    rng = random.Random(0)
    for _ in range(8):
        reply = model.parse(matcher.sample(rng, thought), tools=tools, has_call_grammar=True)
        assert reply.calls and not reply.content
        for _, arguments in reply.calls:
            jsonschema.validate(arguments, STRICT)


@each_template
def test_a_strict_tool_binds_its_own_calls_and_nothing_else(name, has_marker_tokens):
    model = model_of(name, has_marker_tokens)
    tools = {"edit": STRICT, "edit.all-2": {"type": "object"}}
    matcher = Matcher(model, model.format.grammar(model.stage).optional_calls(tools, allows_several=True))

    def accepts(calls, content=""):
        text = written(model, name, calls, content)
        return matcher.accepts(text.replace("'", '"').replace("ab\n", "ab\\n") if name.startswith("lfm2") else text)

    content_comes_last = name.startswith(("gemma4", "diffusion", "lfm2_2_5_vl_v2"))
    assert accepts([], ANSWER)
    assert accepts([("edit", VALID)])
    assert accepts([("edit", VALID)], ANSWER) or content_comes_last
    assert accepts([("edit.all-2", {"-i": True, "any": "thing", "count": 1})])
    for change in {"a": "down"}, {"b": 13}, {"c": "ab"}, {"z": 1}:
        assert not accepts([("edit", VALID | change)], ANSWER)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Paint(pydantic.BaseModel):
    blob: bytes = pydantic.Field(max_length=3)
    code: pydantic.UUID4
    colours: set[Colour]
    file: Path
    litres: dict[Colour, bool]
    sizes: set[int] = pydantic.Field(max_length=1)


@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize("name", ["qwen3_6", "glm5", "deepseekv4_1_flash", "gemma4_v10", "olmo3_instruct"])
def test_pydantics_everyday_types_are_enforced_outside_json(name):
    model = published(name)
    tools = {"paint": Paint.model_json_schema()}
    matcher = Matcher(model, model.format.grammar(model.stage).forced_calls(tools, allows_several=False))
    valid = {"blob": "ab", "code": "0f8fad5b-d9cb-469f-a165-70867728950e", "colours": ["blue", "red"], "file": "/a b"}
    valid |= {"litres": {"blue": True}, "sizes": [3]}
    Paint(**valid)
    text = written(model, name, [("paint", valid)])
    assert matcher.accepts(text)
    assert model.parse(model.encode(text), tools=tools).calls == [("paint", valid)]
    for change in {"blob": "abcd"}, {"code": "7"}, {"colours": ["red", "red"]}, {"litres": {"green": True}}:
        assert not matcher.accepts(written(model, name, [("paint", valid | change)])), change


def test_a_forced_python_call_may_have_the_quotes_and_escapes_of_its_template():
    model = published("lfm2_v2")
    matcher = Matcher(model, model.format.grammar(model.stage).forced_calls(SCHEMAS, allows_several=False))
    calls = [("edit", {key: ARGUMENTS[key] for key in ("agent", "code", "flag", "nothing", "path")})]
    text = written(model, "lfm2_v2", calls)
    assert "agent='007'" in text and matcher.accepts(text)
    assert model.parse(model.encode(text), has_call_grammar=True).calls == calls


@pytest.mark.hub
@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize("repository", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm5", "gemma4_v10", "deepseek_v4", "mistral_large_4"])
def test_a_call_is_allowed_and_read_where_tokens_straddle_its_tags(name, repository, monkeypatch):
    monkeypatch.setattr(templates, "byte_tokenizer", lambda: AutoTokenizer.from_pretrained(repository))
    model = Model(templates.template_source(name))
    matcher = Matcher(model, model.format.grammar(model.stage).forced_calls(SCHEMAS, allows_several=True))
    calls = [("edit", {key: value for key, value in ARGUMENTS.items() if key != "tags"}), ("edit", {"agent": "<"})]
    text = written(model, name, calls)
    assert matcher.accepts(text)
    ids = model.encode(text)
    assert_same_json(model.parse(ids, range(1, len(ids))).calls, calls)
