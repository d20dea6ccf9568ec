"""Drafts from a model's own prediction head."""

import pytest
from safetensors.torch import load_file, save_file

from support import TOLERANCE, Bench, assert_oracle, fixed, prompt_of
from support.drafts import draft_at_random, logit_errors
from support.glm import save_glm, save_glm_flash
from support.hybrids import save_hybrid
from support.latent import save_deepseek
from support.nextn import PredictionHead
from support.ranks import ranked
from support.sparse import save_sparse
from tritium import InputError

NEXTN = {"speculative_algorithm": "NEXTN", "speculative_num_steps": 3}
PROMPTS = [prompt_of(12, seed) for seed in range(3)]


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    path = save_deepseek(tmp_path_factory.mktemp("target"), first_k_dense_replace=1, n_shared_experts=2)
    results = Bench(path).run(PROMPTS, fixed(20))
    return PredictionHead(path).learn([p + r["output_ids"] for p, r in zip(PROMPTS, results, strict=True)], 30)


@pytest.fixture(scope="module")
def whole(head, tmp_path_factory):
    return head.save(tmp_path_factory.mktemp("whole"))


def assert_guesses(head, path, **options):
    bench = draft_at_random(Bench(path, chunked_prefill_size=7, disable_cuda_graph=True, **NEXTN | options))
    errors = logit_errors(bench, head)
    # The second prompt parts from the first at a page's edge, where the head's last slot holds another token.
    for prompt in prompt_of(18), prompt_of(16) + prompt_of(3, 1):
        (result,) = bench.run([prompt], fixed(8))
        assert_oracle(head.path, prompt, result)
    assert len(errors) > 10 and max(errors) < 10 * TOLERANCE
    return result["meta_info"]["cached_tokens"]


def test_a_chain_s_logits_equal_a_forward_pass_without_a_cache(head, whole):
    assert assert_guesses(head, whole) == 12


def test_a_tree_s_logits_do_too_with_the_head_in_a_folder_of_its_own(head, tmp_path):
    assert_guesses(head, head.path, speculative_eagle_topk=2, speculative_draft_model_path=head.save(tmp_path, True))


@pytest.mark.parametrize(
    ("family", "save", "layer"),
    [
        ("GlmMoeDsa", save_sparse, {"indexer_types": ["full"], "mlp_layer_types": ["sparse"]}),
        ("Glm4Moe", lambda folder, _: save_glm(folder, use_qk_norm=True, attention_bias=True), {}),
        ("Glm4MoeLite", lambda folder, _: save_glm_flash(folder), {"mlp_layer_types": ["sparse"]}),
        ("Qwen3Next", save_hybrid, {"layer_types": ["full_attention"], "mlp_only_layers": []}),
    ],
)
def test_the_head_is_a_layer_of_the_model_s_own_family(tmp_path, family, save, layer):
    head = PredictionHead(save(tmp_path / "target", family), **layer)
    assert_guesses(head, head.save(tmp_path / "whole"))


@pytest.mark.parametrize("topk", [1, 2])
def test_drafts_are_accepted_and_the_oracle_holds_under_retraction(head, whole, topk):
    bench = Bench(whole, max_total_tokens=88, chunked_prefill_size=16, speculative_eagle_topk=topk, **NEXTN)
    for prompt, result in zip(PROMPTS, draft_at_random(bench, none=0).run(PROMPTS, fixed(20)), strict=True):
        assert_oracle(head.path, prompt, result)
    stats = bench.core.stats()
    assert stats["retractions"] and stats["accept_length"] > 1.7


def test_without_nextn_the_head_is_left_unread(head, whole):
    bench = Bench(whole)
    assert_oracle(head.path, PROMPTS[0], bench.run(PROMPTS[:1], fixed(3))[0])
    assert bench.core.stats()["weight_bytes"] == Bench(head.path).core.stats()["weight_bytes"]


def test_eagle_without_a_draft_model_runs_the_models_own_head(head, whole):
    bench = Bench(whole, speculative_algorithm="EAGLE", speculative_num_steps=3)
    assert_oracle(head.path, PROMPTS[0], bench.run(PROMPTS[:1], fixed(12))[0])
    assert bench.core.stats()["drafted_tokens"] > 0


def test_a_missing_or_broken_head_is_named(tiny, head, tmp_path):
    with pytest.raises(InputError, match=r"NEXTN runs the prediction heads of deepseek_v3, .* this model is llama"):
        Bench(tiny, **NEXTN)
    with pytest.raises(InputError, match="has no prediction head for NEXTN"):
        Bench(head.path, **NEXTN)
    tensors = load_file(file := f"{head.save(tmp_path)}/model.safetensors")
    save_file({name: each.clone() for name, each in tensors.items() if "hnorm" not in name}, file)
    with pytest.raises(InputError, match=r"the prediction head: .* missing: .*hnorm"):
        Bench(str(tmp_path), **NEXTN)


@pytest.mark.slow
def test_the_head_drafts_on_the_last_stage_of_a_pipeline(whole):
    with ranked(whole, pp_size=2, **NEXTN) as engine:
        engine._loop.call(lambda core: draft_at_random(core.replicas[0])).result()
        results = engine.generate(None, fixed(20), input_ids=PROMPTS, return_logprob=True)
        stats = engine.stats()
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert_oracle(whole, prompt, result)
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]


@pytest.mark.slow
def test_shared_experts_and_the_head_on_ranks_whose_experts_move(whole):
    layout = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True, "ep_size": 2, "enable_eplb": True}
    with ranked(whole, eplb_rebalance_num_iterations=4, **layout, **NEXTN) as engine:
        engine._loop.call(lambda own: [draft_at_random(core, i) for i, core in enumerate(own.replicas)]).result()
        for prompts in [*PROMPTS, prompt_of(70)], PROMPTS[:1]:  # the second time, a group is idle
            results = engine.generate(None, fixed(20), input_ids=prompts, return_logprob=True, logprob_start_len=0)
            for prompt, result in zip(prompts, results, strict=True):
                assert_oracle(whole, prompt, result)
        stats = engine.stats()
    assert stats["experts_moved"] and stats["accepted_tokens"] and stats["step_forms"]["packed"]
