import json

import pytest

import tritium
from support import Bench, assert_oracle, fixed, prompt_of
from support.drafts import draft_at_random, save_twin
from support.sparse import TOP_K, assert_selects, save_sparse
from tritium import InputError
from tritium.perf.counters import sparse

ASKED = {"return_indexer_topk": True}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 40}


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return save_sparse(tmp_path_factory.mktemp("glm"))


@pytest.fixture(scope="module")
def v32(tmp_path_factory):
    rope = YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}
    return save_sparse(tmp_path_factory.mktemp("v32"), "DeepseekV32", rope_parameters=rope)


@pytest.mark.parametrize("family", ["glm", "v32"])
def test_logprobs_and_selections_are_those_of_transformers_through_chunks_hits_and_retraction(family, request):
    path = request.getfixturevalue(family)
    bench, prompts = Bench(path, max_total_tokens=96, chunked_prefill_size=12), [prompt_of(41), prompt_of(3, 1)]
    prompts.append(prompts[0][:22] + prompt_of(4, 2))
    results = bench.run(prompts, fixed(20))
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(path, prompt, result)
    assert results[2]["meta_info"]["cached_tokens"] > TOP_K
    assert (retractions := bench.core.stats()["retractions"])
    assert_selects(path, prompts, bench.run(prompts, fixed(20), logprob_start_len=0, **ASKED))
    assert bench.core.stats()["retractions"] > retractions


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_triton_kernels_select_in_graphs(v32, device):
    options = {"kernel_backend": "triton", "max_running_requests": 2, "chunked_prefill_size": 8, "dtype": "float32"}
    prompts = [prompt_of(12), prompt_of(2, 1)]
    with tritium.Engine(v32, device=device, **options) as engine:
        results = engine.generate(None, fixed(3), input_ids=prompts, return_logprob=True, **ASKED)
        stats = engine.stats()
    assert_selects(v32, prompts, results)
    assert stats["graph_replays"] == stats["steps"] and not stats["compiles_after_start"]
    assert {stats["kernels"][name] for name in ("index_cache", "select_entries", "latent_attention")} == {"triton"}


def test_chains_of_drafts_change_nothing_and_trees_are_refused(glm, tmp_path):
    drafter = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": save_twin(tmp_path, glm)}
    bench, prompts = draft_at_random(Bench(glm, context_length=40, **drafter)), [prompt_of(15), prompt_of(3, 1)]
    assert_selects(glm, prompts, bench.run(prompts, fixed(25), **ASKED))
    assert 0 < bench.core.stats()["accepted_tokens"] < bench.core.stats()["drafted_tokens"]
    with pytest.raises(InputError, match="only chains of drafts"):
        Bench(glm, speculative_eagle_topk=2, **drafter)


def test_selections_are_refused_without_an_indexer_or_a_buffer(engine, tiny, glm, monkeypatch):
    with pytest.raises(InputError, match="return_indexer_topk needs a native model with an indexer"):
        engine.generate("a", **ASKED)
    with pytest.raises(InputError, match="enable_return_indexer_topk needs a native model with an indexer"):
        Bench(tiny, enable_return_indexer_topk=True)
    monkeypatch.setattr("tritium.models.layers.attention.indexer._MAX_DEFAULT_LOG_BYTES", 0)
    with pytest.raises(InputError, match="enable_return_indexer_topk at start"):
        Bench(glm).run([[1]], fixed(1), **ASKED)
    monkeypatch.setattr("tritium.engine.frontend.readout_arguments.MAX_OUTPUTS", 2 * TOP_K * 3)
    bench = Bench(glm, enable_return_indexer_topk=True)
    assert_selects(glm, [[1]], bench.run([[1]], fixed(2), **ASKED))
    with pytest.raises(InputError, match="return_indexer_topk asks for 64 values"):
        bench.run([[1]], fixed(3), **ASKED)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indexer_types": ["shared", "full", "full", "full"]}, "must begin with full"),
        ({"indexer_types": ["full", "half", "full", "full"]}, "indexer_types must give each of 4 layers"),
        ({"index_topk": 0}, "index_topk must be at least 1"),
        ({"index_head_dim": 4}, "of which 8 turn"),
    ],
)
def test_a_config_that_cannot_run_is_refused(glm, changes, message):
    with pytest.raises(InputError, match=message):
        Bench(glm, json_model_override_args=json.dumps(changes))


def test_generate_serves_the_selections(v32):
    from support.server import serving  # this file has a GPU test, and a GPU image may lack the server's packages

    body = {"input_ids": prompt_of(11), "sampling_params": fixed(2), "return_logprob": True, **ASKED}
    with serving(v32) as site:
        assert_selects(v32, [prompt_of(11)], [site.ask("/generate", body)[1]])


def test_decode_reads_only_the_selected_latents_and_ranks_get_equal_shares():
    found = {metric.name: metric.samples[0] for metric in sparse.sparse_counters()}
    for length in sparse.CONTEXTS:
        assert found[f"sparse.decode_at_{length}.latents_loaded"] == sparse.TOP_K * sparse.LATENT_WIDTH * 4
        assert found[f"sparse.decode_at_{length}.index_keys_loaded"] == length * sparse.INDEX_DIM * 4
    assert found["sparse.prefill_cp8.busiest_rank"] == 1 / 8
