"""Speculation changes the number of steps and nothing else."""

import json
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.stats import binomtest, chisquare

import tritium
from support import CONTEXT, Bench, assert_oracle, assert_same, byte_tokenizer, fixed, oracle, prompt_of, save_tiny
from support.drafts import draft_at_random, save_twin
from support.media import marks, picture, sound
from tritium.kernels.runtime.target import TARGETS
from tritium.perf.model_spec import ModelSpec
from tritium.perf.tune.cases import find_tasks

KINDS = ["ngram", *(f"{name}{shape}" for name in ("standalone", "eagle", "eagle3") for shape in ("", " tree"))]
TREE = {"speculative_eagle_topk": 2, "speculative_num_draft_tokens": 8}
FEW = dict.fromkeys(range(40, 44), 9.0)  # so that tokens recur, for NGRAM and the penalties
PARAMS = [
    fixed(30),
    fixed(30, logit_bias=FEW),
    fixed(25, temperature=0.8, seed=1),
    fixed(25, temperature=1.2, top_k=5, top_p=0.9, min_p=0.05, seed=2, logit_bias=FEW),
    fixed(30, frequency_penalty=0.4, presence_penalty=0.2, repetition_penalty=1.1, logit_bias=FEW),
    fixed(40, temperature=0.7, seed=3, logit_bias=FEW, stop_token_ids=[41], min_new_tokens=11),
    fixed(1),
    fixed(2),
]


def itself(path, **more):
    return {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": path, **more}


def assert_unchanged(path, drafter, prompts, params, options=None, seed=0, **arguments):
    bench = draft_at_random(Bench(path, seed, **drafter, **options or {}), seed)
    assert_same(bench.run(prompts, params, **arguments), Bench(path).run(prompts, params, **arguments))
    stats = bench.core.stats()
    assert stats["pages_free"] + stats["pages_cached"] == stats["pages_total"]
    assert 0 < stats["accepted_tokens"] <= stats["drafted_tokens"]
    return stats


@pytest.mark.sweep(sample=9)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{"page_size": 1}, {"page_size": 16, "record": True}, {"max_total_tokens": 100}])
def test_greedy_and_seeded_outputs_equal_those_without_speculation(tiny, drafters, kind, options):
    prompts = [prompt_of(9) + prompt_of(seed + 1, seed) for seed in range(len(PARAMS))]
    asked = {"top_logprobs_num": 2, "token_ids_logprob": [3, 40], "return_hidden_states": "page_size" in options}
    stats = assert_unchanged(tiny, drafters[kind], prompts, PARAMS, options | {"chunked_prefill_size": 20}, **asked)
    assert stats["accepted_tokens"] < stats["drafted_tokens"] and stats["compiles_after_start"] == 0
    assert bool(stats["retractions"]) == ("max_total_tokens" in options)


@pytest.mark.parametrize("kind", ["ngram", "standalone", "eagle3 tree"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_triton_kernels_speculate_in_graphs_and_compile_nothing_late(tiny, drafters, kind, device):
    options = {"kernel_backend": "triton", "max_running_requests": 3, "chunked_prefill_size": 16, "dtype": "float32"}
    prompts, params = [[40, 41, 40, 40], prompt_of(5)], [each | {"max_new_tokens": 7} for each in PARAMS[3:5]]
    with tritium.Engine(tiny, device=device, **options, **drafters[kind]) as engine:
        engine._loop.call(lambda core: draft_at_random(core, none=0)).result()
        results, stats = engine.generate(None, params, input_ids=prompts, return_logprob=True), engine.stats()
    assert [each["output_ids"] for each in results] == [each["output_ids"] for each in Bench(tiny).run(prompts, params)]
    assert stats["graph_replays"] == stats["steps"] and stats["compiles_after_start"] == 0 and stats["drafted_tokens"]
    assert {stats["kernels"][name] for name in ("accept", "lower_nodes", "attention")} == {"triton"}


@pytest.mark.parametrize("more", [{"kernel_backend": "torch"}, {"model_impl": "transformers"}])
@pytest.mark.parametrize("kind", ["standalone", "standalone tree"])
def test_torch_s_kernels_and_the_fallback_speculate_too(tiny, drafters, kind, more):
    assert_unchanged(tiny, drafters[kind], [prompt_of(9), prompt_of(14, 1)], PARAMS[1:3], more)


@pytest.mark.sweep(sample=4)
@pytest.mark.parametrize("shape", [{}, TREE], ids=["chain", "tree"])
@pytest.mark.parametrize(
    ("family", "changes", "pool"),
    [
        ("Mistral", {"sliding_window": 9}, 28),
        ("Gemma3", {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}, 120),
        ("Mixtral", {"num_local_experts": 4}, 80),
        ("Phi3", {"head_dim": 8, "pad_token_id": 0, "original_max_position_embeddings": 24}, 120),
    ],
)
def test_windows_experts_and_longrope_are_unchanged(tmp_path, family, changes, pool, shape):
    if family == "Phi3":
        factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "original_max_position_embeddings": 24}
        changes = changes | {"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, **factors}}
    path = save_tiny(tmp_path / "target", family, **changes)
    drafter, prompts = itself(save_twin(tmp_path / "twin", path), **shape), [prompt_of(n, n) for n in (5, 13, 20)] * 2
    options = {"max_total_tokens": pool, "chunked_prefill_size": 16}
    assert_unchanged(path, drafter, prompts, PARAMS[:6], options, return_routed_experts=family == "Mixtral")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pool", [512, 40])
def test_a_request_can_fill_the_context_or_the_pool(tiny, drafters, kind, pool):
    bench, prompt = (
        draft_at_random(Bench(tiny, max_total_tokens=pool, **drafters[kind])),
        prompt_of(min(pool, CONTEXT) - 21),
    )
    (result,) = bench.run([prompt], fixed(21))
    assert len(result["output_ids"]) == 21 and result["meta_info"]["spec_verify_ct"]
    assert_oracle(tiny, prompt, result)


def test_a_stop_inside_an_accepted_run_ends_the_request_there(tiny, engine):
    letters = fixed(24, temperature=1.0, seed=5, logit_bias=dict.fromkeys(range(64, 90), 30.0))
    asked = {"return_logprob": True, "return_hidden_states": True}
    whole = engine.generate("abc", letters)
    with tritium.Engine(tiny, device="cpu", **itself(tiny, speculative_num_steps=6)) as drafting:
        for place in range(2, 16):
            text, token = whole["text"][place : place + 2], whole["output_ids"][place + 2]
            for more in (
                {"stop": text},
                {"stop_token_ids": [token]},
                {"stop": text, "stop_token_ids": [token]},
                {"stop": text, "max_new_tokens": place + 3},
            ):
                expected = engine.generate("abc", letters | more, **asked)
                assert_same(drafting.generate("abc", letters | more, **asked), expected)
                *partial, last = drafting.generate("abc", letters | more, stream=True, **asked)
                assert_same(last, expected)
                assert all(expected["text"].startswith(each["text"]) for each in partial)
        assert drafting.stats()["accept_length"] > 3


@pytest.mark.parametrize("kind", ["ngram", "standalone tree", "eagle"])
def test_a_grammar_request_stays_right_among_drafting_ones(tiny, drafters, kind):
    params = [{"regex": "[0-9]{4}x", "max_new_tokens": 9, "temperature": 1.0, "seed": 1}, *PARAMS[:3]]
    assert_unchanged(tiny, drafters[kind], [prompt_of(6, seed) for seed in range(4)], params)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["standalone", "standalone tree", "ngram"])
def test_the_sampled_distribution_is_unchanged(tiny, drafters, kind):
    """The second and third tokens are the first that drafts can decide."""
    prompt, allowed, draws = [40, 41, 40, 42, 40], [40, 41, 42], 1500
    bench = draft_at_random(Bench(tiny, max_running_requests=64, max_total_tokens=2048, **drafters[kind]), none=0)
    params = [fixed(3, temperature=2.0, seed=seed, logit_bias=dict.fromkeys(allowed, 100.0)) for seed in range(draws)]
    counts = Counter()
    for start in range(0, draws, 25):
        results = bench.run([prompt] * 25, params[start : start + 25], return_logprob=False)
        counts.update(tuple(each["output_ids"]) for each in results)
    chances = {(): 1.0}
    for _ in range(3):
        after = {start: (oracle(tiny, [*prompt, *start])[-1, allowed].double() / 2).softmax(0) for start in chances}
        chances = {(*s, token): p * float(after[s][i]) for s, p in chances.items() for i, token in enumerate(allowed)}
    assert chisquare([counts[each] for each in chances], [draws * p for p in chances.values()]).pvalue > 0.01
    assert bench.core.stats()["accepted_tokens"] > draws / 5


def test_a_model_drafting_for_itself_accepts_everything_and_says_so(tiny):
    with tritium.Engine(tiny, device="cpu", page_size=4, **itself(tiny)) as engine:
        for params in PARAMS[:6]:
            meta = engine.generate(None, params, input_ids=prompt_of(9))["meta_info"]
            assert meta["spec_accept_rate"] == 1 and meta["spec_accept_length"] > 3
            assert meta["spec_accept_token_num"] + meta["spec_verify_ct"] in range(meta["completion_tokens"])[-2:]
            assert sum(meta["spec_accept_histogram"]) == meta["spec_verify_ct"]
        stats = engine.stats()
    assert stats["accepted_tokens"] == stats["drafted_tokens"] > 2 * stats["steps"]


@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize("shape", [{}, TREE], ids=["chain", "tree"])
@pytest.mark.parametrize("family", ["Qwen2VL", "Qwen3VL", "Gemma3"])
def test_it_accepts_everything_after_a_picture_too(tiny_family, family, shape):
    path, results = tiny_family(family), []
    for options in {}, itself(path, **shape):
        with tritium.Engine(path, device="cpu", page_size=4, chunked_prefill_size=16, **options) as engine:
            if options:
                engine._loop.call(lambda core: draft_at_random(core, none=0)).result()
            asked = {"image_data": picture(0, 90, 60), "return_logprob": True}
            results.append(engine.generate(f"a {marks(family)['image']} b", fixed(24, temperature=1, seed=0), **asked))
    assert_same(results[1], results[0])
    histogram = results[1]["meta_info"]["spec_accept_histogram"]
    assert histogram[0] <= 1 and histogram[3] <= 1 < histogram[4]  # steps have 1, 2 or 4 levels; the last may be cut
    assert shape or results[1]["meta_info"]["spec_accept_rate"] == 1


@pytest.mark.parametrize("family", ["T5", "Whisper"])
def test_ngram_drafts_for_an_encoder_decoder(tiny_family, family):
    given, results = {"prompt": "abc"} if family == "T5" else {"audio_data": (sound(0), 16000)}, []
    for options in {}, {"speculative_algorithm": "NGRAM"}:
        with tritium.Engine(tiny_family(family), device="cpu", **options) as engine:
            results.append(
                engine.generate(sampling_params=fixed(24, logit_bias={40: 50}), return_logprob=True, **given)
            )
    assert_same(results[1], results[0])
    assert results[1]["meta_info"]["spec_accept_token_num"] > 10


def test_the_length_of_drafts_follows_acceptance_and_load(tiny, tmp_path):
    def depths(drafter, requests, params, share=None):
        bench, found = Bench(tiny, max_running_requests=64, max_total_tokens=8192, **drafter), []
        bench.core.watch_steps(lambda plan, *_: found.append(plan.draft.depth if plan.draft else 0))
        bench.scheduler.draft_policy.drafter_share = share or bench.scheduler.draft_policy.drafter_share
        bench.run([prompt_of(8, seed) for seed in range(requests)], params, return_logprob=False)
        return found[1:]

    ngram, stranger = {"speculative_algorithm": "NGRAM"}, itself(save_twin(tmp_path, tiny, noise=1.0))
    assert max(depths(ngram, 1, fixed(100, logit_bias={40: 100}))) == 8
    assert not any(depths(ngram, 1, fixed(100, temperature=100.0, seed=0)))
    assert max(depths(itself(tiny), 1, fixed(60), 0.1)) == 4 and not any(depths(itself(tiny), 64, fixed(60), 0.1))
    given_up = depths(stranger, 1, fixed(150), 0.1)
    assert given_up[0] > 1 and 0 < sum(given_up[50:]) < 10


def test_a_good_drafter_is_found_where_the_prior_or_an_early_miss_speaks_against_it(tiny):
    options = itself(tiny, speculative_num_steps=5, speculative_eagle_topk=8, speculative_num_draft_tokens=32)
    for requests, misses in (6, 0), (1, 2):
        bench = Bench(tiny, max_total_tokens=2048, **options)
        bench.scheduler.draft_policy.drafter_share, bench.scheduler.draft_policy.tries[0] = 0.08, misses
        results = bench.run([prompt_of(8, seed) for seed in range(requests)], fixed(150), return_logprob=False)
        assert results[0]["meta_info"]["spec_accept_token_num"] > 60


@pytest.mark.slow
def test_tune_has_keys_for_steps_with_drafts(tiny, drafters):
    tasks = find_tasks(ModelSpec({"model_path": tiny} | drafters["eagle3 tree"], TARGETS["sm_90"]), [([1, 2], 3)])
    assert {"perturb", "compact_cache"} <= {each.case.op for each in tasks}
    assert any("tree" in each.case.key.family for each in tasks if each.case.op == "attention")
    for task in tasks:
        sample = task.case.sample(torch.device("cpu"), meta=True)
        assert task.binding.family or task.binding.op.key(*sample.args) == task.case.key


def test_pages_of_rejected_drafts_come_back(tiny, drafters):
    bench = draft_at_random(Bench(tiny, page_size=1, disable_overlap_schedule=True, **drafters["eagle tree"]), none=0)
    bench.submit(prompt_of(5), fixed(40))
    for _ in range(8):
        bench.step()
        assert bench.core.stats()["pages_held"] == 2 * (bench.scheduler.known[0] - 1)


def test_a_guess_that_overflows_fails_nobody(tmp_path):
    """The drafter guesses a token whose embedding is not a number in the target, which never samples it."""
    path = save_tiny(tmp_path / "target")
    twin, params = save_twin(tmp_path / "twin", path, noise=1.0), fixed(12)
    (guessed,) = Bench(twin).run([prompt_of(9) + Bench(path).run([prompt_of(9)], fixed(1))[0]["output_ids"]], fixed(1))
    file = f"{path}/model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    tensors["model.embed_tokens.weight"][guessed["output_ids"][0]] = torch.nan
    save_file(tensors, file)
    (result,) = draft_at_random(Bench(path, **itself(twin)), none=0).run([prompt_of(9)], params)
    assert_same(result, Bench(path).run([prompt_of(9)], params)[0])
    assert result["meta_info"]["spec_verify_ct"] == 1 and len(result["output_ids"]) == 12


@pytest.mark.parametrize(("single", "acc"), [(1, 1), (0.1, 1), (0.5, 1), (1, 0.4)])
def test_the_lossy_thresholds_accept_as_often_as_they_say(tiny, single, acc):
    lenient = {"speculative_accept_threshold_single": single, "speculative_accept_threshold_acc": acc}
    bench = Bench(tiny, max_running_requests=50, speculative_algorithm="NGRAM", speculative_num_steps=1, **lenient)
    prompt, seconds = prompt_of(3), []
    first = int(oracle(tiny, prompt)[-1].argmax())
    chances = (oracle(tiny, [*prompt, first])[-1] / 0.5).softmax(0)
    guess = int((chances - 0.2).abs().argmin())
    draft_at_random(bench, none=0).core.runner.decoding.drafter.look_up = lambda *args: args[3].fill_(guess)
    for wave in range(20):
        params = [fixed(2, temperature=0.5, seed=50 * wave + i) for i in range(50)]
        outputs = (each["output_ids"] for each in bench.run([prompt] * 50, params, return_logprob=False))
        seconds += [second for own, second in outputs if own == first]
    chance = float(chances[guess])
    assert 0.1 < chance < 0.4 and len(seconds) > 100
    if chance >= single:
        assert set(seconds) == {guess}
    else:
        assert binomtest(seconds.count(guess), len(seconds), chance / acc).pvalue > 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"speculative_algorithm": None, "speculative_num_steps": 3},
            "speculative_num_steps needs speculative_algorithm",
        ),
        ({"speculative_algorithm": "EAGEL"}, "did you mean 'EAGLE'"),
        ({"speculative_algorithm": "EAGLE3"}, "needs speculative_draft_model_path"),
        ({"speculative_draft_model_path": "x"}, "takes no speculative_draft_model_path"),
        ({"speculative_eagle_topk": 2}, "NGRAM drafts chains"),
        ({"speculative_num_steps": 3, "speculative_num_draft_tokens": 6}, "must be 4, got 6"),
        (itself("x", speculative_num_steps=2, **TREE), "must be from 3 to 7, got 8"),
        ({"speculative_num_steps": 33}, "32"),
        ({"speculative_num_draft_tokens": 64}, "at most 33 for a chain"),
        ({"speculative_accept_threshold_acc": 0}, "speculative_accept_threshold_acc"),
        ({"is_embedding": True}, "excludes a model that only encodes"),
        ({"attention_backend": "flashinfer"}, "excludes attention_backend=.flashinfer"),
        (itself("x", enable_deterministic_inference=True, **TREE), "excludes speculative_eagle_topk above 1"),
    ],
)
def test_settings_that_contradict_each_other_fail_at_start(tiny, options, message):
    with pytest.raises(tritium.InputError, match=message):
        tritium.Engine(tiny, device="cpu", **{"speculative_algorithm": "NGRAM"} | options)


def test_a_drafter_with_another_vocabulary_fails_at_start_and_other_padding_does_not(tiny, tmp_path):
    with pytest.raises(tritium.InputError, match="its vocabulary has 300 tokens, and the target's 264"):
        Bench(tiny, **itself(save_tiny(tmp_path / "a", vocab_size=300)))
    settings = json.loads(byte_tokenizer().backend_tokenizer.to_str())
    settings["model"]["vocab"] |= {"a": 65, "b": 64}
    save_tiny(tmp_path / "b")
    (tmp_path / "b" / "tokenizer.json").write_text(json.dumps(settings))
    with pytest.raises(tritium.InputError, match="token 64 is 'b', and the target's 'a'"):
        Bench(tiny, **itself(tmp_path / "b"))
    narrow, wide = (save_tiny(tmp_path / str(size), vocab_size=size) for size in (12800, 12864))
    params = [PARAMS[1] | {"logit_bias": {40: 100}}, fixed(9, logit_bias={12799: 100})]
    for shape in {}, TREE:
        assert_unchanged(narrow, itself(wide, **shape), [[1], [2]], params)
        assert_unchanged(wide, itself(narrow, **shape), [[1], [2]], [params[0], fixed(9, logit_bias={12850: 100})])
