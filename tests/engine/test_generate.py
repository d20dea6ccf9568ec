import json
import shutil

import numpy as np
import pytest
import torch

import tritium
from support import EOS, HIDDEN, VOCAB, assert_oracle, byte_tokenizer, fixed, oracle, prompt_of, reference
from tritium.engine.worker import readout

TOKENIZER = byte_tokenizer()


def test_a_text_prompt_gives_transformers_tokens_and_their_text(engine, tiny):
    ids = TOKENIZER.encode("Grüß dich")
    expected = reference(tiny).generate(torch.tensor([ids]), max_new_tokens=9, do_sample=False)[0, len(ids) :].tolist()
    result = engine.generate("Grüß dich", {"max_new_tokens": 9}, rid="mine")
    assert (result["output_ids"], result["text"]) == (expected, TOKENIZER.decode(expected, skip_special_tokens=True))
    assert result["meta_info"] == {
        "id": "mine",
        "prompt_tokens": len(ids),
        "completion_tokens": 9,
        "cached_tokens": 0,
        "finish_reason": {"type": "length", "length": 9},
        "weight_version": "default",
    }


def test_lists_give_each_prompt_its_own_arguments_in_order(engine, tiny):
    prompts = [prompt_of(length, length) for length in (40, 2, 9)]
    results = engine.generate(
        input_ids=prompts, sampling_params=[fixed(9), fixed(0), fixed(3)], return_logprob=True,
        logprob_start_len=[0, 1, -1], token_ids_logprob=[None, [5], [6, 7]], rid="r",
    )  # fmt: skip
    assert [(result["meta_info"]["id"], len(result["output_ids"])) for result in results] == [
        ("r_0", 9),
        ("r_1", 0),
        ("r_2", 3),
    ]
    assert [token for _, token, _ in results[2]["meta_info"]["output_token_ids_logprobs"][0]] == [6, 7]
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(tiny, prompt, result)
    assert engine.generate([]) == []
    neutral = {"lora_path": None, "return_routed_experts": False, "token_ids_logprob": [None, None]}
    assert len(engine.generate(["a", "b"], fixed(1, logit_bias={1: -(10**400)}), **neutral)) == 2
    assert len(engine.generate(input_ids=np.array([prompts[1]]), sampling_params=fixed(1))) == 1


def test_every_kind_of_raw_logprob_comes_from_the_model_s_distribution(engine, tiny, monkeypatch):
    monkeypatch.setattr(readout, "SLICE_LOGITS", 7 * VOCAB)
    prompt, params = prompt_of(45), fixed(5, temperature=0.5, top_k=9, logit_bias={3: 5}, repetition_penalty=1.5)
    asked = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 3, "token_ids_logprob": [9, 0]}
    result = engine.generate(input_ids=prompt, sampling_params=params, raw_logprobs=True, **asked)
    meta, expected = result["meta_info"], oracle(tiny, prompt + result["output_ids"])[:-1]
    assert_oracle(tiny, prompt, result, greedy=False)
    for kind, ids in (("top", expected.topk(3).indices), ("token_ids", torch.tensor([9, 0]).expand(49, 2))):
        first, *rows = meta[f"input_{kind}_logprobs"] + meta[f"output_{kind}_logprobs"]
        assert first is None
        assert [[token for _, token, _ in row] for row in rows] == ids.tolist()
        got = torch.tensor([[logprob for logprob, _, _ in row] for row in rows])
        torch.testing.assert_close(got, expected.gather(1, ids), atol=1e-4, rtol=0)
    assert meta["input_token_logprobs"][1][2] == TOKENIZER.decode(prompt[1:2])


def test_a_greedy_tokens_logprob_is_exactly_its_top_entry(engine):
    meta = engine.generate("abc", fixed(9), return_logprob=True, top_logprobs_num=1)["meta_info"]
    assert [[triple] for triple in meta["output_token_logprobs"]] == meta["output_top_logprobs"]


def test_hidden_states_are_the_prompts_matrix_and_then_a_vector_a_step(engine, tiny):
    result = engine.generate(input_ids=(prompt := prompt_of(40)), sampling_params=fixed(4), return_hidden_states=True)
    first, *rest = result["meta_info"]["hidden_states"]
    expected = reference(tiny).model(torch.tensor([prompt + result["output_ids"][:-1]])).last_hidden_state[0]
    torch.testing.assert_close(torch.tensor(first + rest), expected, atol=1e-4, rtol=0)


def test_supplied_embeddings_equal_their_tokens_and_mix_in_a_batch(engine, tiny):
    prompts = [prompt_of(40), prompt_of(3, 1)]
    embeds = [reference(tiny).get_input_embeddings()(torch.tensor(prompt)) for prompt in prompts]
    neighbour = engine.generate(input_ids=prompts[1], sampling_params=fixed(60), return_logprob=True, stream=True)
    results = engine.generate(
        input_embeds=[embeds[0], embeds[1].tolist()], sampling_params=fixed(5), return_logprob=True
    )
    for prompt, result in zip([*prompts, prompts[1]], [*results, list(neighbour)[-1]], strict=True):
        assert_oracle(tiny, prompt, result)


def test_penalties_and_bias_follow_their_definitions(engine, tiny):
    ids, bias = (prompt := prompt_of(30)).copy(), torch.zeros(VOCAB)
    bias[:4] = 6
    for _ in range(25):
        logits = reference(tiny)(torch.tensor([ids])).logits[0, -1] + bias
        logits[ids] = torch.where(logits[ids] > 0, logits[ids] / 1.2, logits[ids] * 1.2)
        times = torch.tensor(ids[30:], dtype=torch.long).bincount(minlength=VOCAB)
        ids.append(int((logits - 0.3 * times + 0.5 * (times > 0)).argmax()))
    params = {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": -0.5}
    params["logit_bias"] = {str(token): 6 for token in range(4)}
    assert engine.generate(input_ids=prompt, sampling_params=fixed(25, **params))["output_ids"] == ids[30:]
    assert len(set(ids[30:])) < 25


def test_stop_tokens_end_a_request_unless_ignored_or_too_early(engine):
    def run(**params):
        result = engine.generate("a", {"max_new_tokens": 6, "logit_bias": {EOS: 100, 70: 50}, **params})
        return result["output_ids"], result["text"], result["meta_info"]["finish_reason"]

    letter, stopped = TOKENIZER.decode([70]), {"type": "stop", "matched": EOS}
    assert run() == ([EOS], "", stopped)
    assert run(min_new_tokens=3) == ([70, 70, 70, EOS], letter * 3, stopped)
    assert run(ignore_eos=True) == ([EOS] * 6, "", {"type": "length", "length": 6})
    assert run(ignore_eos=True, skip_special_tokens=False)[1] == "<|end|>" * 6
    assert run(ignore_eos=True, stop="<|end|>") == ([EOS], "", stopped)
    assert run(logit_bias={70: 100}, stop_token_ids=[70]) == ([70], "", {"type": "stop", "matched": 70})


def test_a_request_with_every_token_banned_ends_alone(engine):
    banned = fixed(3, logit_bias=dict.fromkeys(range(VOCAB), -np.inf))
    failed, neighbour = engine.generate(["a", "b"], [banned, fixed(3)])
    assert (failed["output_ids"], failed["meta_info"]["finish_reason"]["type"]) == ([], "abort")
    assert neighbour["output_ids"] == engine.generate("b", fixed(3))["output_ids"]


def test_seeded_samples_differ_from_each_other_and_repeat_in_any_batch(engine):
    def outputs(prompt, params):
        return [tuple(result["output_ids"]) for result in engine.generate(prompt, params)]

    params = fixed(8, temperature=1.0, n=3, seed=5)
    samples = outputs("a shared prompt", params)
    assert len(set(samples)) == 3
    assert outputs(["x" * 50, "a shared prompt"], [fixed(5, temperature=1.0), params])[1:] == samples
    assert outputs(["a shared prompt"], params | {"n": 1}) == samples[:1]
    assert not set(outputs("a shared prompt", params | {"seed": 6})) & set(samples)
    assert len(set(outputs(["same"] * 3, fixed(8, temperature=1.0)))) == 3


def test_chat_goes_through_the_template(engine):
    parts = [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]
    conversations = [[{"role": "user", "content": content}] for content in ("h i", parts)]
    results = engine.chat(conversations, fixed(5), chat_template_kwargs={"speaker": "bot"})
    expected = engine.generate("<|turn|>user: h i\n<|turn|>bot: ", fixed(5))
    assert [result["output_ids"] for result in results] == [expected["output_ids"]] * 2


@pytest.mark.parametrize(
    ("config", "given", "expected"),
    [
        ({}, {}, {"temperature": 0, "max_new_tokens": 128, "stop_token_ids": (EOS,)}),
        ({}, {"top_p": 0.5}, {"temperature": 1}),
        ({"do_sample": False, "temperature": 0.5}, {"seed": 1}, {"temperature": 0}),
        ({"do_sample": True, "eos_token_id": [3, 4]}, {}, {"temperature": 1, "stop_token_ids": (3, 4, EOS)}),
        (
            {
                "do_sample": True,
                "temperature": 0.6,
                "top_k": 20,
                "top_p": 0.9,
                "repetition_penalty": 1.1,
                "max_new_tokens": 7,
            },
            {"top_k": -1, "top_p": None},
            {"temperature": 0.6, "top_k": 0, "top_p": 0.9, "repetition_penalty": 1.1, "max_new_tokens": 7},
        ),
    ],
)
def test_defaults_follow_the_generation_config(tiny, tmp_path, config, given, expected):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(config))
    with tritium.Engine(folder, device="cpu") as engine:
        assert vars(engine.input_processor.params(given)).items() >= expected.items()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": None, "input_ids": []}, "the prompt is empty"),
        ({"prompt": None}, "exactly one of"),
        ({"input_ids": [1]}, "exactly one of"),
        ({"prompt": ["a", 5]}, "prompt 1: prompt must be a string, got 5"),
        ({"prompt": "\ud800"}, "not valid Unicode"),
        ({"prompt": "a" * 161}, "161 tokens, but the context holds 160"),
        ({"prompt": "a" * 160}, "no room for output"),
        ({"prompt": "a" * 10**7}, "10000000 characters"),
        ({"prompt": None, "input_ids": [[1], [2, VOCAB]]}, rf"prompt 1: input_ids\[1\] .*0 to 263, got {VOCAB}"),
        ({"prompt": None, "input_ids": [-1]}, "got -1"),
        ({"prompt": None, "input_ids": [1.0]}, "must be an integer"),
        ({"prompt": None, "input_embeds": torch.ones(2, 5)}, rf"\[tokens, {HIDDEN}\], got \[2, 5\]"),
        ({"prompt": None, "input_embeds": torch.full((2, HIDDEN), torch.nan)}, "finite"),
        ({"prompt": None, "input_embeds": [[1.0], [1.0, 2.0]]}, "matrix of numbers"),
        (
            {"prompt": None, "input_embeds": torch.ones(2, HIDDEN), "return_logprob": True, "logprob_start_len": 0},
            "token ids",
        ),
        ({"prompt": None, "messages": [{"role": "user"}]}, r"messages\[0\].content"),
        ({"top_logprobs_num": VOCAB + 1}, "top_logprobs_num must be an integer from 0 to 264"),
        ({"token_ids_logprob": [VOCAB]}, r"token_ids_logprob\[0\]"),
        ({"token_ids_logprob": [1] * 10**5, "return_logprob": True}, "the limit is 8388608"),
        ({"logprob_start_len": 2}, "logprob_start_len must be an integer from -1 to 1"),
        ({"return_logprobs": True}, "did you mean 'return_logprob'"),
        ({"lora_path": "mine"}, "lora_path needs an engine with lora_paths or enable_lora"),
        ({"cache_salt": 5}, "cache_salt must be a string"),
        ({"prompt": ["a", "b"], "rid": ["x", "x"]}, "'x' is given twice"),
        ({"prompt": ["a", "b"], "sampling_params": [{}]}, "1 entries for 2 prompts"),
        *(
            ({"sampling_params": params}, message)
            for params, message in [
                ({"temprature": 1}, "did you mean 'temperature'"),
                ({"max_tokens": 1}, "did you mean 'max_new_tokens'"),
                ({"temperature": float("nan")}, "temperature must be a number from 0 to 1000, got nan"),
                ({"temperature": "1"}, "temperature"),
                ({"top_p": 0}, "top_p"),
                ({"top_k": -2}, "top_k"),
                ({"n": 10**9}, "n must be an integer from 1 to 1024"),
                ({"max_new_tokens": -1}, "max_new_tokens"),
                ({"max_new_tokens": 2, "min_new_tokens": 3}, "min_new_tokens"),
                ({"min_new_tokens": 160}, "room for 159"),
                ({"logit_bias": {VOCAB: 1}}, "logit_bias"),
                ({"logit_bias": {1: float("nan")}}, r"logit_bias\[1\]"),
                ({"stop_token_ids": [10**30]}, "stop_token_ids"),
                ({"stop": [""]}, "stop string"),
                ({"seed": 2**64}, "sampling_seed"),
                ("hot", "must be a dict"),
            ]
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_before_anything_runs(engine, arguments, message):
    steps = engine.stats()["steps"]
    with pytest.raises(tritium.InputError, match=message):
        engine.generate(**{"prompt": "a"} | arguments)
    assert engine.stats()["steps"] == steps


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"page_sise": 1}, "did you mean 'page_size'"),
        ({"page_size": 0}, "page_size must be an integer from 1"),
        ({"dtype": "bf16"}, "unknown dtype"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "CUDA devices"),
        ({"context_length": 161}, "more than the model's 160"),
        ({"max_total_tokens": 8}, "less than page_size"),
        ({"max_total_tokens": 2**30}, "GiB are left"),
        ({"mem_fraction_static": 1e-9}, "no memory is left"),
        ({"json_model_override_args": "{"}, "not JSON"),
        ({"attention_backend": "flashinfer"}, "needs a CUDA device"),
    ],
)
def test_a_bad_option_is_refused(tiny, options, message):
    with pytest.raises(tritium.InputError, match=message):
        tritium.Engine(tiny, **{"device": "cpu"} | options)


def test_a_prompt_larger_than_the_pool_is_refused_or_cut_with_room_for_output(tiny):
    options = {"device": "cpu", "max_total_tokens": 64, "skip_tokenizer_init": True}
    with tritium.Engine(tiny, **options) as engine:
        with pytest.raises(ValueError, match=r"100 tokens, but the KV pool \(max_total_tokens\) holds 64"):
            engine.generate(input_ids=prompt_of(100))
        with pytest.raises(ValueError, match="needs a tokenizer"):
            engine.generate("a")
    with tritium.Engine(tiny, allow_auto_truncate=True, **options) as engine:
        for wanted, kept in ((10, 54), (500, 32)):
            result = engine.generate(input_ids=prompt_of(100), sampling_params=fixed(wanted), return_logprob=True)
            assert (result["meta_info"]["prompt_tokens"], len(result["output_ids"])) == (kept, 64 - kept)
            assert_oracle(tiny, prompt_of(100)[:kept], result)
