"""Structured output: each token is transformers' likeliest among those that the grammar allows."""

import enum
import json
import re
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
import torch

import tritium
from support import EOS, Bench, assert_oracle, byte_tokenizer, fixed, oracle, prompt_of

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
    },
    "required": ["name", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["é", 7, None]}},
}


@pytest.mark.parametrize(
    "options", [{}, {"record": True}, {"kernel_backend": "triton"}, {"disable_overlap_schedule": True}]
)
def test_masks_hold_through_overlap_graphs_chunks_and_retraction(tiny, options):
    bench, prompts = (
        Bench(tiny, chunked_prefill_size=7, max_total_tokens=32, **options),
        [prompt_of(9, i) for i in range(4)],
    )
    letters, digits = (byte_tokenizer().encode(each) for each in ("abcdefgh", "0123456789"))
    guided = {"regex": "([a-h][0-9]){4}", "temperature": 0}
    results = bench.run(prompts, [guided, fixed(8), guided | {"frequency_penalty": 1.5}, guided])
    assert_oracle(tiny, prompts[1], results[1])
    for i in (0, 2, 3):
        assert_oracle(tiny, prompts[i], results[i], greedy=False)  # logprobs are those before the mask
        output, scores = results[i]["output_ids"], oracle(tiny, prompts[i] + results[i]["output_ids"])[8:]
        for place, allowed in enumerate([letters, digits] * 4 + [[EOS]]):
            penalties = torch.tensor([output[:place].count(token) * 1.5 * (i == 2) for token in allowed])
            assert output[place] == allowed[(scores[place, allowed] - penalties).argmax()]
    stats = bench.core.stats()
    assert stats["retractions"] and stats["compiles_after_start"] == 0
    assert stats["kernels"]["mask_logits"] == options.get("kernel_backend", "torch")


def test_the_next_forward_pass_is_queued_before_the_last_token_is_read(tiny):
    bench, ahead = Bench(tiny), []
    launch = bench.core.runner.launch
    bench.core.runner.launch = lambda *args: ahead.append(len(bench.replica.in_flight)) or launch(*args)
    bench.stream.random.choice = lambda _: 0  # nothing lands until the host waits
    bench.run([prompt_of(5)], {"regex": "a{9}"})
    assert ahead[1:9] == [1] * 8


def test_each_kind_of_grammar(engine):
    for result in engine.generate("a", {"json_schema": SCHEMA, "n": 20, "seed": 0, "temperature": 2}):
        jsonschema.validate(json.loads(result["text"]), SCHEMA)
        assert result["meta_info"]["finish_reason"] == {"type": "stop", "matched": EOS}
    for ebnf in ('root ::= "x" [0-9] ("+" [0-9])?', 'start: "x" /[0-9]/ ("+" /[0-9]/)?'):
        assert re.fullmatch(r"x\d(\+\d)?", engine.generate("a", {"ebnf": ebnf, "ignore_eos": True})["text"])


def test_fixed_text_may_spell_an_added_token(engine):
    assert engine.generate("a", {"json_schema": {"enum": ["a <|turn|> b"]}})["text"] == '"a <|turn|> b"'


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"regex": "(a"}, "regex is not valid"),
        ({"regex": "(" * 50000 + ")" * 50000}, "regex is not valid"),
        ({"regex": "a" * 600000}, "the limit is 524288"),
        ({"ebnf": "root ::= other"}, "ebnf is not valid"),
        ({"ebnf": "start: " + "(" * 50000 + '"a"' + ")" * 50000}, "ebnf is not valid"),
        ({"json_schema": "{"}, "must be a JSON object"),
        ({"json_schema": {"type": "strin"}}, "strin"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "json_schema is not valid"),
        ({"regex": "a", "ebnf": "b"}, "only one of"),
        ({"regex": "a", "min_new_tokens": 2}, "min_new_tokens cannot"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_grammar_is_refused_before_it_runs(engine, params, message):
    with pytest.raises(tritium.InputError, match=message):
        engine.generate("a", params)


def test_one_of_is_followed_and_on_request_refused_where_an_answer_could_match_twice(engine):
    def tagged(kind):
        return {
            "type": "object",
            "properties": {"kind": {"const": kind}},
            "required": ["kind"],
            "additionalProperties": False,
        }

    union = {"oneOf": [tagged("cat"), tagged("dog")]}
    text = engine.generate("a", {"json_schema": union, "max_new_tokens": 30})["text"]
    assert json.loads(text) in ({"kind": "cat"}, {"kind": "dog"})
    overlapping = {"oneOf": [{"type": "integer"}, {"type": "number"}]}
    assert engine.generate("a", {"json_schema": overlapping, "max_new_tokens": 1})["output_ids"]
    with pytest.raises(ValueError, match="oneOf"):
        engine.generate("a", {"json_schema": overlapping | {"x-guidance": {"coerce_one_of": False}}})


class Leaf(pydantic.BaseModel, extra="forbid"):
    kind: Literal["leaf"] = "leaf"


class Branch(pydantic.BaseModel, extra="forbid"):
    kind: Literal["branch"] = "branch"
    children: list[Annotated["Branch | Leaf", pydantic.Field(discriminator="kind")]] = pydantic.Field([], max_length=1)


def test_a_recursive_discriminated_union_writes_tags_that_have_defaults(engine):
    tree = pydantic.TypeAdapter(Annotated[Branch | Leaf, pydantic.Field(discriminator="kind")])
    closing = engine.input_processor.tokenizer.convert_tokens_to_ids("}")
    params = {"json_schema": tree.json_schema(), "n": 4, "seed": 0, "logit_bias": {closing: 100}, "max_new_tokens": 40}
    for result in engine.generate("a", params):
        assert result["meta_info"]["finish_reason"]["type"] == "stop"
        tree.validate_json(result["text"])


@pytest.mark.parametrize(
    "alternatives",
    [
        [{"enum": ["a", "b"]}, {"enum": ["b", "c"]}],
        [{"enum": [[1], [2]]}, {"enum": [[2], [3]]}],
        [{"enum": [1, 2]}, {"enum": [2, 3]}],
    ],
)
def test_an_answer_that_matches_two_alternatives_of_one_of_is_no_success(engine, alternatives):
    schema = {"oneOf": alternatives}
    results = engine.generate("a", {"json_schema": schema, "n": 24, "seed": 0, "temperature": 100})
    endings = [result["meta_info"]["finish_reason"]["type"] for result in results]
    assert set(endings) == {"stop", "abort"}
    for result, ending in zip(results, endings, strict=True):
        assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(result["text"])) == (ending == "stop")


def test_a_number_that_matches_two_alternatives_goes_on(engine):
    schema = {"oneOf": [{"enum": [4, 42]}, {"const": 4}]}
    assert engine.generate("a", {"json_schema": schema, "logit_bias": {EOS: 100}})["text"] == "42"


Colour = enum.Enum("Colour", {name: name for name in ("red", "green", "blue")})
Level = enum.IntEnum("Level", "low high")
ShortText = Annotated[str, pydantic.Field(max_length=2)]


class Everyday(pydantic.BaseModel):
    format: set[Colour]  # a field may have the name of a keyword
    uniqueItems: dict[Colour, set[bool]]
    path: Annotated[Path, pydantic.WithJsonSchema({"type": "string", "format": "path", "maxLength": 3})]
    data: Annotated[bytes, pydantic.Field(max_length=1)] | None = None


@pytest.mark.parametrize(
    "annotation",
    [
        Everyday,
        set[Literal[1, 2, 3, 4, 5]],
        frozenset[Literal[1, 2, 3, 4, 5, 6, 7, 8]],
        dict[Level, bool],
        dict[ShortText, bool],
        dict[uuid.UUID, bool],
        Path,
        pydantic.Base64Bytes,
        pydantic.UUID4,
        pydantic.IPvAnyAddress,
    ],
)
def test_answers_validate_for_the_types_whose_keywords_llguidance_lacks(engine, annotation):
    adapter = pydantic.TypeAdapter(annotation)
    schema = adapter.json_schema()
    closers = dict.fromkeys(byte_tokenizer().encode('"}'), 2)
    params = {"json_schema": schema, "n": 6, "seed": 0, "max_new_tokens": 200, "logit_bias": closers}
    results = engine.generate("a", params)
    endings = [result["meta_info"]["finish_reason"]["type"] for result in results]
    assert "abort" not in endings
    texts = [result["text"] for result, ending in zip(results, endings, strict=True) if ending == "stop"]
    assert len(set(texts)) > 1
    for text in texts:
        if "Level" not in schema.get("$defs", ()):  # pydantic asks for names that are numbers, which none can be
            jsonschema.validate(json.loads(text), schema)
        if annotation is not Everyday:  # a schema counts the characters of `bytes`, and pydantic their bytes
            adapter.validate_json(text)


def test_a_set_with_a_repeated_item_is_no_success(engine):
    item = Annotated[int, pydantic.Field(ge=0, le=1)]
    schema = pydantic.TypeAdapter(set[item]).json_schema() | {"minItems": 2, "maxItems": 2}
    results = engine.generate("a", {"json_schema": schema, "n": 16, "seed": 0, "temperature": 100})
    is_success = [result["meta_info"]["finish_reason"]["type"] == "stop" for result in results]
    assert is_success == [len(set(json.loads(result["text"]))) == 2 for result in results]
    assert any(is_success) and not all(is_success)
