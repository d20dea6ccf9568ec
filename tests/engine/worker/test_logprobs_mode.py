"""Output logprobs are those of the distribution that a token was drawn from, unless raw ones are asked for."""

import json

import pytest
import torch
import transformers

import tritium
from support import EOS, TOLERANCE, VOCAB, Bench, assert_oracle, fixed, oracle, prompt_of, reference
from support.drafts import draft_at_random

PROMPTS = [prompt_of(9), prompt_of(14, 1), prompt_of(3, 2)]
# The bias makes a few tokens repeat, so that the penalties act and drafts are accepted.
BIAS = dict.fromkeys(range(40, 44), 7.0) | {EOS: 7.0}
PARAMS = [
    fixed(12, temperature=0.6, seed=1, top_k=5, top_p=0.7),
    {"max_new_tokens": 12, "min_new_tokens": 7, "temperature": 1.4, "seed": 2, "logit_bias": BIAS},
    fixed(12, logit_bias=BIAS, repetition_penalty=1.2, frequency_penalty=0.3, presence_penalty=0.2),
]


def expected_logprobs(path, prompt, output, params):
    """Apply the parameters with transformers' own processors, and OpenAI's formula for its two penalties."""
    logits = reference_logits(path, prompt + output)[len(prompt) - 1 : -1]
    rows = []
    for index, scores in enumerate(logits[:, None].clone()):
        ids = torch.tensor([prompt + output[:index]])
        for token, bias in params.get("logit_bias", {}).items():
            scores[0, token] += bias
        scores = transformers.RepetitionPenaltyLogitsProcessor(float(params.get("repetition_penalty", 1)))(ids, scores)
        counts = torch.tensor(output[:index], dtype=torch.long).bincount(minlength=VOCAB)
        scores = scores - params.get("frequency_penalty", 0) * counts - params.get("presence_penalty", 0) * (counts > 0)
        if least := params.get("min_new_tokens"):
            scores = transformers.MinNewTokensLengthLogitsProcessor(len(prompt), least, EOS)(ids, scores)
        rows.append((scores[0] / (params["temperature"] or 1)).log_softmax(-1))
    return torch.stack(rows).clamp(min=torch.finfo(torch.float32).min)


def reference_logits(path, ids):
    return reference(path)(torch.tensor([ids])).logits[0]


def assert_processed(path, results):
    for prompt, params, result in zip(PROMPTS, PARAMS, results, strict=True):
        meta = result["meta_info"]
        expected = expected_logprobs(path, prompt, result["output_ids"], params)
        for kind in "token", "top", "token_ids":
            for position, found in enumerate(meta[f"output_{kind}_logprobs"]):
                for logprob, token, _ in [found] if kind == "token" else found:
                    assert logprob == pytest.approx(expected[position, token].item(), abs=2 * TOLERANCE)
        raw = oracle(path, prompt)
        for position, (logprob, token, _) in enumerate(meta["input_token_logprobs"][1:]):
            assert logprob == pytest.approx(raw[position, token].item(), abs=TOLERANCE)
        json.dumps(meta, allow_nan=False)


ASKED = {"return_logprob": True, "top_logprobs_num": 3, "token_ids_logprob": [EOS, 41], "logprob_start_len": 0}


def test_by_default_they_follow_bias_penalties_and_temperature(engine, tiny):
    assert_processed(tiny, engine.generate(None, PARAMS, input_ids=PROMPTS, **ASKED))


def test_they_are_the_same_under_retraction(tiny):
    bench = Bench(tiny, logprobs_mode="auto", max_total_tokens=40, record=True)
    assert_processed(tiny, bench.run(PROMPTS, PARAMS, **ASKED))
    assert bench.core.stats()["retractions"]


def test_each_token_of_an_accepted_run_has_the_penalties_of_those_before_it(tiny):
    drafter = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": tiny, "speculative_num_steps": 3}
    bench = draft_at_random(Bench(tiny, logprobs_mode="auto", **drafter))
    results = bench.run(PROMPTS, PARAMS, **ASKED)
    assert_processed(tiny, results)
    assert results[2]["meta_info"]["spec_accept_token_num"]


def test_a_grammar_s_allowed_tokens_share_all_the_probability(engine, tiny):
    prompt, params = prompt_of(9), {"max_new_tokens": 3, "temperature": 0.5, "regex": "[ab]{9}", "seed": 0}
    result, _ = engine.generate(None, [params, fixed(3)], input_ids=[prompt, prompt], **ASKED)
    raw = oracle(tiny, prompt + result["output_ids"])[len(prompt) - 1 :]
    for position, (first, second, third) in enumerate(result["meta_info"]["output_top_logprobs"]):
        expected = (raw[position, [first[1], second[1]]] / 0.5).log_softmax(0)
        assert [first[0], second[0]] == pytest.approx(expected.tolist(), abs=2 * TOLERANCE)
        assert third[0] == torch.finfo(torch.float32).min


def test_raw_ones_are_given_by_option_or_by_request_and_processed_overrides_the_request(engine, tiny):
    with tritium.Engine(tiny, device="cpu", logprobs_mode="raw") as raw_engine:
        for own, arguments in (raw_engine, {}), (engine, {"raw_logprobs": True}):
            results = own.generate(None, PARAMS, input_ids=PROMPTS, return_logprob=True, **arguments)
            for prompt, result in zip(PROMPTS, results, strict=True):
                assert_oracle(tiny, prompt, result, greedy=False)
    assert_processed(tiny, Bench(tiny, logprobs_mode="processed").run(PROMPTS, PARAMS, raw_logprobs=True, **ASKED))
