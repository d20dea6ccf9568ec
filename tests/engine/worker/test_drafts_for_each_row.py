"""A grammar, a prompt chunk or a row that cannot draft does not take the drafts of the other rows away."""

import numpy as np
import pytest
import regex
import torch

import tritium
from support import (
    CONTEXT,
    EOS,
    TOLERANCE,
    VOCAB,
    Bench,
    assert_oracle,
    assert_same,
    byte_tokenizer,
    fixed,
    oracle,
    prompt_of,
)
from support.drafts import draft_at_random
from support.hybrids import save_hybrid
from support.ranks import ranked
from tritium.batch.speculative import passes
from tritium.engine.frontend.grammars import Grammars, MaskRequest, fill_masks

# A bias makes four letters recur, so that every drafter is often right. The grammar forbids some after others.
LETTERS = {40: "I", 41: "J", 42: "K", 43: "L"}
BIAS = dict.fromkeys(LETTERS, 9.0)
PATTERN = "([IJ][KL]|K[IJL]|L[IJ]){11}"
CONSTRAINED = {"regex": PATTERN, "max_new_tokens": 40, "temperature": 0, "logit_bias": BIAS}
FREE = fixed(24, logit_bias=BIAS)

DRAFTER_KINDS = ["ngram", "standalone", "standalone tree", "eagle", "eagle tree"]
CASES = [
    *((kind, False) for kind in DRAFTER_KINDS),
    ("eagle3 tree", True),
    ("hybrid", False),
    ("hybrid tree", True),
]


@pytest.fixture(scope="module")
def engine_options(tiny, drafters, tmp_path_factory):
    """For each kind of drafter, the target's path and the options of speculation."""
    hybrid = save_hybrid(tmp_path_factory.mktemp("hybrid"), "Qwen3Next")
    options = {kind: (tiny, drafter) for kind, drafter in drafters.items()}
    options["hybrid"] = hybrid, drafters["ngram"]
    options["hybrid tree"] = hybrid, drafters["standalone tree"]
    return options


@pytest.fixture
def planned_steps(monkeypatch):
    """A list that gets the plan of each step, before it is split into passes."""
    steps = []
    split_into_passes = passes.split_into_passes

    def record_and_split(step):
        steps.append(step)
        return split_into_passes(step)

    monkeypatch.setattr(passes, "split_into_passes", record_and_split)
    return steps


def allowed_after(text):
    """Return the tokens that the pattern allows after `text`, according to another engine of regular expressions."""
    allowed = [token for token, letter in LETTERS.items() if regex.fullmatch(PATTERN, text + letter, partial=True)]
    return [*allowed, EOS] if regex.fullmatch(PATTERN, text) else allowed


def assert_greedy(path, prompt, result, is_constrained, is_processed=False):
    """Check tokens and logprobs against transformers under the bias and, if `is_constrained`, the pattern."""
    output = result["output_ids"]
    logits = oracle(path, [*prompt, *output])[len(prompt) - 1 : -1].clone()
    logits[:, list(LETTERS)] += 9.0
    if is_constrained:
        assert regex.fullmatch(PATTERN, result["text"]) and output[-1] == EOS
        assert logits[:-1].argmax(1).tolist() != output[:-1], "the grammar made no difference"
        for position in range(len(output)):
            mask = torch.full_like(logits[position], -torch.inf)
            mask[allowed_after(result["text"][:position])] = 0
            logits[position] += mask
    assert output == logits.argmax(1).tolist()

    if is_processed:
        logprobs = [logprob for logprob, _, _ in result["meta_info"]["output_token_logprobs"]]
        assert logprobs == pytest.approx(logits.log_softmax(1).amax(1).tolist(), abs=2 * TOLERANCE)
    else:
        assert_oracle(path, prompt, result, greedy=False)


def assert_drafted(result):
    meta = result["meta_info"]
    assert 0 < meta["spec_accept_token_num"] <= meta["spec_draft_token_num"]


@pytest.mark.parametrize(("kind", "record"), CASES)
def test_a_request_with_a_grammar_and_its_neighbour_both_draft(engine_options, planned_steps, kind, record):
    path, drafter = engine_options[kind]
    bench = Bench(path, record=record, max_running_requests=3, logprobs_mode="auto", **drafter)
    draft_at_random(bench, none=0.1)
    prompts = [prompt_of(9), prompt_of(6, 1), prompt_of(13, 2)]
    jobs = [
        bench.submit(prompts[0], FREE, raw_logprobs=True),
        bench.submit(prompts[1], CONSTRAINED, raw_logprobs=True),
        bench.submit(prompts[2], CONSTRAINED),
    ]
    bench.finish()
    free, raw, processed = (bench.results[job] for job in jobs)
    assert_greedy(path, prompts[0], free, is_constrained=False)
    assert_greedy(path, prompts[1], raw, is_constrained=True)
    assert_greedy(path, prompts[2], processed, is_constrained=True, is_processed=True)
    for result in free, raw, processed:
        assert_drafted(result)
    assert any(
        len(step.grammar_entries) == 2 and len(step.rows) == 3 and step.draft_lens.all() for step in planned_steps
    )
    if record:
        stats = bench.core.stats()
        assert stats["graph_replays"] == stats["steps"] and stats["compiles_after_start"] == 0


@pytest.mark.parametrize("kind", ["ngram", "standalone", "eagle tree"])
def test_a_seeded_request_with_a_grammar_samples_what_it_does_without_drafts(tiny, drafters, kind):
    sampled = CONSTRAINED | {"temperature": 1.0, "frequency_penalty": 0.2, "top_k": 3}
    params = [sampled | {"seed": seed} for seed in range(3)]
    params.append({"json_schema": {"type": "array", "items": {"type": "boolean"}}, "max_new_tokens": 30, "seed": 1})
    prompts = [prompt_of(5 + seed, seed) for seed in range(4)]
    options = {"logprobs_mode": "auto", "chunked_prefill_size": 8, "max_total_tokens": 64}
    bench = draft_at_random(Bench(tiny, **options, **drafters[kind]))
    results = bench.run(prompts, params, top_logprobs_num=1)
    assert_same(results, Bench(tiny, **options).run(prompts, params, top_logprobs_num=1))
    assert_drafted(results[0])
    assert bench.core.stats()["retractions"]


def test_a_draft_token_that_the_grammar_forbids_or_ends_with_gets_no_mask():
    grammars = Grammars(byte_tokenizer(), VOCAB, [EOS])
    # After "I": K, the forbidden J, L; then K under J, and EOS under K.
    draft_ids = [42, 41, 43, 42, EOS]
    draft_parents = [0, 0, 0, 2, 1]
    masks = np.full((6, VOCAB // 32 + 1), -1, np.int32)
    try:
        matcher = grammars.new_matcher("regex", "I(K|LJ)")
        assert not fill_masks([MaskRequest(matcher, np.array([40]), masks, draft_ids, draft_parents)])
        allowed = [np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist() for mask in masks]
        assert allowed == [[42, 43], [EOS], [], [41], [], []]

        # The walk has left the request's own matcher where it was.
        assert not fill_masks([MaskRequest(matcher, np.array([40, 43]), masks[:1])])
        assert masks[0].tolist() == masks[3].tolist()
    finally:
        grammars.close()


def test_lossy_acceptance_takes_no_draft_token_that_the_grammar_forbids(tiny, drafters):
    lossy = {"speculative_accept_threshold_single": 1e-6, "speculative_accept_threshold_acc": 0.1}
    bench = draft_at_random(Bench(tiny, **lossy, **drafters["standalone tree"]), none=0)
    params = [CONSTRAINED | {"temperature": 1.0, "seed": seed} for seed in range(4)]
    for result in bench.run([prompt_of(5, seed) for seed in range(4)], params):
        assert regex.fullmatch(PATTERN, result["text"])
        assert_drafted(result)


@pytest.mark.parametrize(("kind", "record"), CASES)
def test_decoding_rows_draft_in_steps_that_hold_a_prompt_chunk(engine_options, planned_steps, kind, record):
    path, drafter = engine_options[kind]
    bench = Bench(path, record=record, max_running_requests=3, chunked_prefill_size=3, **drafter)
    draft_at_random(bench, none=0.1)
    prompts = [prompt_of(3), prompt_of(3, 1), prompt_of(110, 2)]
    free, constrained, long = bench.run(prompts, [FREE, CONSTRAINED, FREE], logprob_start_len=0)
    assert_greedy(path, prompts[0], free, is_constrained=False)
    assert_greedy(path, prompts[1], constrained, is_constrained=True)
    assert_greedy(path, prompts[2], long, is_constrained=False)

    # The long prompt outlasts the first two requests, so they drafted only beside its chunks.
    their_steps = [step for step in planned_steps if step.draft_lens[step.rows < 2].any()]
    assert all(step.query_lens[-1] == 3 and step.draft_lens[-1] == 0 for step in their_steps)
    assert_drafted(free)
    assert_drafted(constrained)


def test_the_policy_itself_drafts_beside_a_grammar_and_prompt_chunks(tiny, planned_steps):
    repeats = {"max_new_tokens": 60, "temperature": 0, "logit_bias": {40: 100}}
    params = [repeats, repeats | {"regex": "I{50}"}, fixed(1)]
    with tritium.Engine(tiny, device="cpu", speculative_algorithm="NGRAM", chunked_prefill_size=8) as engine:
        results = engine.generate(None, params, input_ids=[[40] * 4, [40] * 4, prompt_of(150)])
    assert [result["text"] for result in results[:2]] == ["I" * 60, "I" * 50]
    assert all(result["meta_info"]["spec_accept_token_num"] > 30 for result in results[:2])
    assert any(
        step.query_lens[-1] == 8 and step.draft_lens[:2].all() and len(step.grammar_entries) for step in planned_steps
    )


def test_a_row_on_its_second_try_leaves_its_neighbour_s_drafts_alone(tiny, drafters, planned_steps):
    bench = draft_at_random(Bench(tiny, **drafters["eagle"]), none=0)
    prompts = [prompt_of(9), prompt_of(5, 1)]
    retried, neighbour = (bench.submit(prompt, FREE) for prompt in prompts)
    retried.request.takes_drafts = False  # as after an overflow
    bench.finish()
    assert_greedy(tiny, prompts[0], bench.results[retried], is_constrained=False)
    assert_greedy(tiny, prompts[1], bench.results[neighbour], is_constrained=False)
    assert not bench.results[retried]["meta_info"]["spec_draft_token_num"]
    assert_drafted(bench.results[neighbour])
    assert all(len(step.rows) == 2 for step in planned_steps if step.draft)


def test_a_row_at_the_end_of_the_context_leaves_its_neighbour_s_drafts_alone(tiny, drafters, planned_steps):
    bench = Bench(tiny, **drafters["standalone tree"])
    bench.scheduler.draft_policy.choose = lambda candidates: bench.scheduler.limits.draft
    prompts = [prompt_of(CONTEXT - 7), prompt_of(5, 1)]
    results = bench.run(prompts, [fixed(7), fixed(30)])
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(tiny, prompt, result)
    assert sum(step.draft_lens.tolist() == [0, 3] for step in planned_steps) == 6
    assert_drafted(results[1])


@pytest.mark.parametrize(
    ("kind", "device"),
    [("eagle tree", "cpu"), ("hybrid", "cpu"), pytest.param("hybrid", "cuda", marks=pytest.mark.gpu)],
)
def test_an_engine_s_own_graphs_draft_beside_a_grammar_and_chunks(engine_options, planned_steps, kind, device):
    pytest.importorskip("llguidance")
    path, drafter = engine_options[kind]
    options = {"dtype": "float32", "max_running_requests": 2, "chunked_prefill_size": 4, "max_total_tokens": 256}
    options |= {"speculative_num_steps": 2, "speculative_num_draft_tokens": 5 if "tree" in kind else 3}
    prompts = [prompt_of(3, 1), prompt_of(19)]
    with tritium.Engine(path, device=device, page_size=4, logprobs_mode="raw", **drafter | options) as engine:
        engine._loop.call(lambda core: draft_at_random(core, none=0)).result()
        params = [CONSTRAINED, FREE | {"max_new_tokens": 9}]
        constrained, free = engine.generate(None, params, input_ids=prompts, return_logprob=True)
        stats = engine.stats()
    assert_greedy(path, prompts[0], constrained, is_constrained=True)
    assert_greedy(path, prompts[1], free, is_constrained=False)
    assert_drafted(constrained)
    assert any(step.draft and step.query_lens[-1] == 4 for step in planned_steps)
    assert stats["compiles_after_start"] == 0
    assert device == "cpu" or stats["graph_replays"] == stats["steps"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("eagle tree", {"tp_size": 2}),
        ("standalone", {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}),
    ],
)
def test_ranks_draft_beside_grammars_and_chunks(tiny, drafters, planned_steps, kind, layout):
    options = {"chunked_prefill_size": 4, "max_total_tokens": 512, "logprobs_mode": "processed"}
    prompts = [prompt_of(length, length) for length in (3, 4, 5, 6, 50, 30)]
    params = [CONSTRAINED, CONSTRAINED, FREE, FREE, CONSTRAINED, FREE]
    with ranked(tiny, **drafters[kind], **layout, **options) as engine:
        engine._loop.call(lambda core: [draft_at_random(replica) for replica in core.replicas]).result()
        results = engine.generate(None, params, input_ids=prompts, return_logprob=True)
    for prompt, request_params, result in zip(prompts, params, results, strict=True):
        assert_greedy(tiny, prompt, result, is_constrained=request_params is CONSTRAINED, is_processed=True)
        assert_drafted(result)
    assert any(step.draft and len(step.grammar_entries) and step.query_lens[-1] == 4 for step in planned_steps)
