"""The openai and anthropic SDKs, and SGLang's routes, against a real server."""

import base64
import io
import json

import anthropic
import numpy as np
import openai
import pydantic
import pytest

from support import EOS, TOLERANCE, byte_tokenizer, oracle, prompt_of, save_tiny
from support.media import RATE, picture, sound, sound_file
from support.server import HELLO, serving

WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Köln"]}},
    "required": ["city"],
    "additionalProperties": False,
}


class Answer(pydantic.BaseModel):
    is_right: bool


def test_chat_streams_what_it_answers(site):
    given = {
        "model": "any",
        "messages": HELLO,
        "max_tokens": 40,
        "n": 3,
        "seed": 5,
        "logprobs": True,
        "top_logprobs": 2,
    }
    given |= {"stop": ["ab", "e"], "user": "someone", "temperature": 0.9}
    whole = site.openai.chat.completions.create(**given)
    params = {"max_new_tokens": 40, "n": 3, "seed": 5, "stop": ["ab", "e"], "temperature": 0.9}
    assert [each.message.content for each in whole.choices] == [
        e["text"] for e in site.service.engine.chat(HELLO, params)
    ]
    *chunks, last = site.openai.chat.completions.create(**given, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [e.token for each in own for e in each.logprobs.content] == [e.token for e in choice.logprobs.content]
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)
    assert not last.choices and not any(chunk.usage for chunk in chunks) and whole.model == "tiny"
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (25, whole.usage.completion_tokens)
    assert (whole.usage.prompt_tokens_details.cached_tokens, last.usage.prompt_tokens_details.cached_tokens) == (0, 24)


@pytest.mark.parametrize("count", [0, 1])
def test_completions_score_prompts_as_lm_eval_asks(site, roomy, count):
    prompts, given = [prompt_of(9), prompt_of(14, 1)], {"model": "tiny", "echo": True, "logprobs": 1, "temperature": 0}
    answer = site.openai.completions.create(prompt=prompts, max_tokens=count, logit_bias={EOS: 100}, **given)
    for ids, choice in zip(prompts, answer.choices, strict=True):
        expected, scores = oracle(roomy, ids), choice.logprobs
        assert len(scores.token_logprobs) == len(ids) + count and scores.token_logprobs[0] is None
        for position, token in enumerate([*ids, EOS][1 : len(ids) + count]):
            assert abs(scores.token_logprobs[position + 1] - expected[position, token]) < TOLERANCE
            assert abs(max(scores.top_logprobs[position + 1].values()) - expected[position].max()) < TOLERANCE
    greedy = site.openai.completions.create(prompt=prompts[0], max_tokens=9, **given).choices[0].logprobs
    assert [dict([pair]) for pair in zip(greedy.tokens, greedy.token_logprobs, strict=True)][9:] == greedy.top_logprobs[
        9:
    ]


def test_echoed_offsets_point_into_the_text_with_or_without_a_stream(site):
    given = {"model": "tiny", "prompt": "a€b", "echo": True, "logprobs": 0, "extra_body": {"regex": "ü!"}}
    (whole,) = site.openai.completions.create(**given).choices
    assert (whole.text, whole.logprobs.text_offset) == ("a€bü!", [0, 1, 1, 1, 2, 3, 3, 4, 5])
    chunks = [chunk.choices[0] for chunk in site.openai.completions.create(**given, stream=True)]
    assert "".join(each.text for each in chunks) == whole.text
    assert [offset for each in chunks for offset in each.logprobs.text_offset] == whole.logprobs.text_offset
    cut = site.openai.completions.create(model="tiny", prompt="a" * 5000, extra_body={"truncate_prompt_tokens": -1})
    assert cut.usage.prompt_tokens == 4096 - 16


def test_structured_output_through_each_sdk(site):
    common = {"model": "tiny", "messages": HELLO}
    assert isinstance(
        site.openai.chat.completions.parse(**common, response_format=Answer).choices[0].message.parsed, Answer
    )
    assert isinstance(
        site.openai.responses.parse(model="tiny", input="Hello", text_format=Answer).output_parsed, Answer
    )
    assert isinstance(
        site.anthropic.messages.parse(**common, max_tokens=40, output_format=Answer).parsed_output, Answer
    )


def test_the_three_chat_routes_give_one_answer(site):
    messages = [{"role": "system", "content": "Be brief"}, *HELLO]
    expected = site.openai.chat.completions.create(model="tiny", messages=messages, max_tokens=20)
    text, tokens = expected.choices[0].message.content, expected.usage.prompt_tokens
    given = {"model": "tiny", "input": "Hello", "instructions": "Be brief", "max_output_tokens": 20}
    response, events = site.openai.responses.create(**given), list(site.openai.responses.create(**given, stream=True))
    assert response.output_text == events[-1].response.output_text == text
    assert "".join(each.delta for each in events if each.type == "response.output_text.delta") == text
    assert (response.status, response.usage.input_tokens) == ("incomplete", tokens)

    given = {"model": "tiny", "messages": HELLO, "system": [{"type": "text", "text": "Be brief"}]}
    assert site.anthropic.messages.count_tokens(**given).input_tokens == tokens
    with site.anthropic.messages.stream(**given, max_tokens=20) as stream:
        for message in site.anthropic.messages.create(**given, max_tokens=20), stream.get_final_message():
            assert (message.content[0].text, message.stop_reason, message.usage.output_tokens) == (
                text,
                "max_tokens",
                20,
            )
            assert message.usage.input_tokens + message.usage.cache_read_input_tokens == tokens
    stop = next(each for each in text[3:] if each.isalnum())
    stopped = site.anthropic.messages.create(**given, max_tokens=20, stop_sequences=[stop])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)


def test_a_tool_s_round_trip_through_each_sdk(site):
    function, sizes = {"name": "weather", "description": "Now", "parameters": WEATHER}, []
    given = {"model": "tiny", "tools": [{"type": "function", "function": function}], "max_tokens": 99}
    with site.openai.chat.completions.stream(
        **given | {"tools": [{"type": "function", "function": function | {"strict": True}}]},
        messages=HELLO, tool_choice="required", parallel_tool_calls=False,
    ) as stream:  # fmt: skip
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    sizes.append(
        site.openai.chat.completions.create(**given, messages=[*HELLO, choice.message, result]).usage.prompt_tokens
    )

    given = {"model": "tiny", "tools": [{"type": "function", **function}], "max_output_tokens": 99}
    with site.openai.responses.stream(
        **given, input=HELLO, tool_choice={"type": "function", "name": "weather"}
    ) as stream:
        (item,) = stream.get_final_response().output
    assert (item.name, item.arguments) == ("weather", call.function.arguments)
    result = {"type": "function_call_output", "call_id": item.call_id, "output": "Rain"}
    sizes.append(site.openai.responses.create(**given, input=[*HELLO, item, result]).usage.input_tokens)

    given = {"model": "tiny", "tools": [{"name": "weather", "description": "Now", "input_schema": WEATHER}]}
    with site.anthropic.messages.stream(
        **given, messages=HELLO, max_tokens=99, tool_choice={"type": "tool", "name": "weather"}
    ) as stream:
        message = stream.get_final_message()
    assert (message.stop_reason, message.content[0].input) == ("tool_use", json.loads(item.arguments))
    result = {"type": "tool_result", "tool_use_id": message.content[0].id, "content": "Rain"}
    history = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    assert sizes == [site.anthropic.messages.count_tokens(**given, messages=history).input_tokens] * 2


def test_errors_come_in_each_client_s_format(site):
    with pytest.raises(openai.BadRequestError) as caught:
        site.openai.chat.completions.create(model="tiny", messages=HELLO, temperature=-1, stream=True)
    assert "temperature must be" in caught.value.body["message"]
    with pytest.raises(anthropic.BadRequestError) as caught:
        site.anthropic.messages.create(model="tiny", messages=[{"role": "robot", "content": "a"}], max_tokens=1)
    assert caught.value.body["type"] == "error" and "messages.0.role" in caught.value.body["error"]["message"]


def test_embeddings_scores_and_models(site, roomy):
    expected = np.array([each["embedding"] for each in site.service.engine.encode(["one", "three"])])
    with serving(roomy, is_embedding=True) as embedder:
        for settings in {}, {"encoding_format": "float"}:
            answer = embedder.openai.embeddings.create(model="tiny", input=["one", "three"], **settings)
            assert np.allclose([each.embedding for each in answer.data], expected, atol=1e-5)
            assert answer.usage.total_tokens == 8
        short = embedder.openai.embeddings.create(model="tiny", input="one", dimensions=5).data[0].embedding
        assert np.allclose(short, expected[0, :5] / np.linalg.norm(expected[0, :5]), atol=1e-5)
        salted = {"input": "a text of several pages", "cache_salt": "a"}
        cached_pages = []
        for body in salted, salted, salted | {"cache_salt": "b"}:
            embedder.ask("/v1/embeddings", body)
            cached_pages.append(embedder.stats()["pages_cached"])
        assert cached_pages[0] == cached_pages[1] < cached_pages[2]
    assert np.allclose(site.ask("/encode", {"text": "one"})[1]["embedding"], expected[0], atol=1e-5)
    scores = site.ask("/v1/score", {"query": "a", "items": ["b", "c"], "label_token_ids": [3, 4]})[1]["scores"]
    assert np.allclose(scores, site.service.engine.score("a", ["b", "c"], [3, 4]))
    (card,) = site.openai.models.list().data
    assert site.openai.models.retrieve(card.id).root == site.ask("/get_model_info")[1]["model_path"]


def test_rerank_and_classify(tmp_path):
    import transformers

    config = transformers.AutoConfig.from_pretrained(save_tiny(tmp_path), num_labels=1)
    transformers.LlamaForSequenceClassification(config).save_pretrained(tmp_path)
    with serving(str(tmp_path)) as site:
        documents = ["one", "two", "three"]
        expected = sorted(zip(site.service.engine.rerank("q", documents), documents, strict=True), reverse=True)
        ranked = site.ask("/v1/rerank", {"query": "q", "documents": documents, "top_n": 2})[1]
        assert [(pytest.approx(e["score"], abs=1e-5), documents[e["index"]]) for e in ranked] == expected[:2]
        assert len(site.ask("/classify", {"text": ["a"]})[1][0]["embedding"]) == 1
        assert site.ask("/v1/embeddings", {"input": "a"})[0] == 400
        assert (site.ask("/health_generate")[0], site.ask("/generate", {"text": "a"})[0]) == (200, 400)


def test_sglang_s_generate_and_tokens(site):
    body = {"text": "Hello", "sampling_params": {"max_new_tokens": 9}, "lora_path": None, "logprob_start_len": -1}
    body |= {"return_routed_experts": False, "return_logprob": True}
    whole, (*chunks, end) = site.ask("/generate", body)[1], site.ask("/generate", body | {"stream": True})[1]
    counts = [chunk["meta_info"]["completion_tokens"] for chunk in chunks]  # a chunk may hold several tokens
    assert counts == sorted(set(counts)) and counts[-1] == 9 and end == "[DONE]"
    assert chunks[-1]["text"] == whole["text"] == site.service.engine.generate("Hello", {"max_new_tokens": 9})["text"]
    ids = site.ask("/tokenize", {"prompt": "Hé"})[1]["tokens"]
    assert ids == byte_tokenizer().encode("Hé") and site.ask("/detokenize", {"tokens": [ids]})[1] == {"text": ["Hé"]}


def test_pictures_through_each_sdk(tiny_family):
    picture(0).save(data := io.BytesIO(), "PNG")
    encoded, question = base64.b64encode(data.getvalue()).decode(), {"type": "text", "text": "Why?"}
    url = f"data:image/png;base64,{encoded}"

    def said(*content):
        return [{"role": "user", "content": list(content)}]

    with serving(tiny_family("Idefics3")) as site:
        expected = site.service.engine.chat(said(question), {"max_new_tokens": 9}, image_data=picture(0))["text"]
        assert expected
        parts = said({"type": "image_url", "image_url": {"url": url}}, question)
        assert (
            site.openai.chat.completions.create(model="m", messages=parts, max_tokens=9).choices[0].message.content
            == expected
        )
        parts = said({"type": "input_image", "image_url": url}, question | {"type": "input_text"})
        assert site.openai.responses.create(model="m", input=parts, max_output_tokens=9).output_text == expected
        parts = said(
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}}, question
        )
        assert site.anthropic.messages.create(model="m", messages=parts, max_tokens=9).content[0].text == expected
        assert site.stats()["encoder_runs"] == 1


def test_transcription(tiny_family):
    data = sound_file([sound(0, 1.6)], RATE, "flac", "flac")
    with serving(tiny_family("Whisper"), context_length=16) as site:
        expected = site.service.engine.generate(None, {"language": "de"}, audio_data=data)["text"].strip()
        given, create = (
            {"model": "m", "file": ("a.flac", data), "language": "de"},
            site.openai.audio.transcriptions.create,
        )
        assert create(**given).text == create(**given, response_format="text")[:-1] == expected != ""
        assert "".join(each.delta for each in list(create(**given, stream=True))[:-1]) == expected
        with pytest.raises(openai.BadRequestError, match="cut short"):
            create(model="m", file=("a.flac", data[:5000]))
        assert site.ask("/health_generate")[0] == 200
