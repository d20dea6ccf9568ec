"""LongCat against transformers' longcat_flash. That has no n-gram embeddings, so it is fed brute-force ones."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import EOS, HIDDEN, VOCAB, Bench, assert_oracle, fixed, prompt_of, reference, save_tiny
from support.drafts import draft_at_random
from support.ranks import ranked
from tritium.cli.main import run
from tritium.kernels.layers.ngram_embedding import hash_ngrams
from tritium.models.layers.ngram_embedding import NgramEmbedding, Ngrams

SIZES = {"num_hidden_layers": 4, "num_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8}
SIZES |= {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
SIZES |= {"n_routed_experts": 4, "zero_expert_num": 3, "moe_topk": 3, "expert_ffn_hidden_size": 16}
SIZES |= {"routed_scaling_factor": 2.0}
NGRAMS = {"ngram_vocab_size_ratio": 3, "emb_neighbor_num": 4, "emb_split_num": 2}
PREFIX = "model.ngram_embeddings"


def rows_of(ids, vocab, size, order, splits, end):
    """The last token's row in each table. A supplied embedding has the id -1."""
    first = max((i + 1 for i, token in enumerate(ids[:-1]) if token in (end, -1)), default=0)
    lengths = [length for length in range(2, order + 1) for _ in range(splits)]
    numbers = [sum(token * vocab**back for back, token in enumerate(ids[first:][::-1][:length])) for length in lengths]
    return [number % (size + 2 * table + 1) for table, number in enumerate(numbers)]


def embeddings_of(weights, ids):
    def embedding(tokens):
        terms = [weights["model.embed_tokens.weight"][tokens[-1]]]
        for i, row in enumerate(rows_of(tokens, VOCAB, 3 * VOCAB, 4, 2, EOS)):
            terms.append(weights[f"{PREFIX}.post_projs.{i}.weight"] @ weights[f"{PREFIX}.embedders.{i}.weight"][row])
        return torch.stack(terms).mean(0)

    return torch.stack([embedding(ids[: i + 1]) for i in range(len(ids))])


def edit_config(folder, **changes):
    settings = json.loads(Path(folder, "config.json").read_text()) | changes
    Path(folder, "config.json").write_text(json.dumps({name: each for name, each in settings.items() if each != ...}))


@pytest.fixture(scope="module")
def flash(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("flash"), "LongcatFlash", **SIZES)


@pytest.fixture(scope="module")
def lite(flash, tmp_path_factory):
    """As the real one is: with a prediction head's tensors, and a config that leaves its type to the makers' code."""
    path = shutil.copytree(flash, str(tmp_path_factory.mktemp("lite") / "model"))
    weights = {name: each.clone() for name, each in load_file(f"{path}/model.safetensors").items()}
    generator = torch.Generator().manual_seed(0)
    for i in range(6):
        weights[f"{PREFIX}.embedders.{i}.weight"] = torch.randn(3 * VOCAB + 2 * i + 1, 8, generator=generator)
        weights[f"{PREFIX}.post_projs.{i}.weight"] = torch.randn(HIDDEN, 8, generator=generator) * 0.3
    save_file(weights | {"model.mtp.norm.weight": torch.ones(HIDDEN)}, f"{path}/model.safetensors", {"format": "pt"})

    def feed(_, args, given):
        if given["input_ids"] is not None:
            given |= {"input_ids": None, "inputs_embeds": embeddings_of(weights, given["input_ids"][0].tolist())[None]}
        return args, given

    reference(path).model.register_forward_pre_hook(feed, with_kwargs=True)
    code = {"AutoConfig": "configuration_longcat_ngram.LongcatFlashNgramConfig"}
    edit_config(path, architectures=["LongcatFlashNgramForCausalLM"], model_type=..., auto_map=code, **NGRAMS)
    return path


def with_ends(length, seed=0):
    return [EOS if i % 13 in (7, 9) else token for i, token in enumerate(prompt_of(length, seed))]


def test_hashes_at_the_real_sizes_equal_whole_numbers_modulo_each_table():
    rng, hashing = random.Random(0), (131072, 78 * 131072, 4, 4, 2)
    ids = [rng.choice([2, -1, 131071, rng.randrange(131072), rng.randrange(131072)]) for _ in range(60)]
    ints = [torch.tensor(each, dtype=torch.int32) for each in (ids[1:], [ids], [0], [0, 59], [60])]
    starts = torch.tensor([sum(hashing[1] + 2 * i + 1 for i in range(table)) for table in range(12)])
    for i, rows in enumerate(hash_ngrams(*ints, None, None, *hashing) - starts, 1):
        assert ids[i] < 0 or rows.tolist() == rows_of(ids[: i + 1], *hashing)


@pytest.mark.parametrize(
    ("model", "options"), [("flash", {}), ("lite", {"chunked_prefill_size": 2}), ("lite", {"enable_pdmux": True})]
)
def test_chunks_hits_retraction_and_overlap(request, model, options):
    path, prompts = request.getfixturevalue(model), [with_ends(21), with_ends(26), prompt_of(1, 1)]
    bench = Bench(path, **{"max_total_tokens": 48, "chunked_prefill_size": 16} | options)
    results = bench.run(prompts, fixed(14))
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(path, prompt, result)
    assert results[1]["meta_info"]["cached_tokens"] >= 16 and bench.core.stats()["retractions"]


@pytest.mark.parametrize("tree", [{}, {"speculative_eagle_topk": 2, "speculative_num_draft_tokens": 15}])
def test_a_draft_s_predecessors_are_its_ancestors(lite, tree):
    """A tree's deeper levels are drafted apart from their ancestors, and only right n-grams get those accepted."""
    options = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": lite, "speculative_num_steps": 4}
    bench, prompts = Bench(lite, max_running_requests=2, **options | tree), [with_ends(8), with_ends(3)]
    bench.scheduler.draft_policy.choose = lambda *_: bench.core.runner.models.speculation.drafts[-1]
    for prompt, result in zip(prompts, bench.run(prompts, fixed(31)), strict=True):
        assert_oracle(lite, prompt, result)
        assert result["meta_info"]["spec_accept_histogram"] == [0, 0, 0, 0, 6]


def test_triton_s_kernels_in_graphs_with_a_tree(lite):
    options = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": lite, "speculative_num_steps": 3}
    options |= {"speculative_eagle_topk": 2, "speculative_num_draft_tokens": 5, "kernel_backend": "triton"}
    bench = draft_at_random(Bench(lite, max_running_requests=1, chunked_prefill_size=8, **options), none=0)
    assert_oracle(lite, with_ends(11), bench.run([with_ends(11)], fixed(4))[0])
    stats = bench.core.stats()
    assert stats["kernels"]["hash_ngrams"] == "triton" and stats["accepted_tokens"]
    assert stats["graph_replays"] and not stats["compiles_after_start"]


def test_supplied_embeddings_are_whole_and_end_an_n_gram(lite):
    embeds, bench = torch.randn(6, HIDDEN, generator=torch.Generator().manual_seed(0)), Bench(lite)
    result = bench.run([None], fixed(5), input_embeds=embeds)[0]
    ids = result["output_ids"]
    given = torch.cat([embeds, embeddings_of(load_file(f"{lite}/model.safetensors"), ids)])
    expected = reference(lite)(inputs_embeds=given[None]).logits[0, 5:].log_softmax(-1)[range(5), ids]
    got = torch.tensor([each[0] for each in result["meta_info"]["output_token_logprobs"]])
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


def test_verify_says_what_its_reference_is_and_finds_a_wrong_hash(lite, capsys, monkeypatch):
    assert run(["verify", lite, "--device", "cpu"]) == 0
    assert "has no n-gram embeddings and is given tritium's brute-force version" in capsys.readouterr().out
    monkeypatch.setattr(
        NgramEmbedding, "of", lambda c, k: NgramEmbedding(k, Ngrams.of(c)._replace(end=0), c.hidden_size)
    )
    assert run(["verify", lite, "--device", "cpu", "--tiny"]) == 1
    assert "the first module that differs is model.ngram_embeddings" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"emb_neighbor_num": 1}, {}, "emb_neighbor_num must be"),
        ({"emb_split_num": ...}, {}, "emb_split_num must be"),
        ({"ngram_vocab_size_ratio": 2**22}, {}, "past the limit"),
        ({"ngram_vocab_size_ratio": ...}, {}, "unused: model.ngram_embeddings"),
        ({"eos_token_id": [1, 2]}, {}, "one eos_token_id"),
        ({"mla_scale_kv_lora": False}, {}, "mla_scale_kv_lora=False is not supported"),
        ({}, {"model_impl": "transformers"}, "its tokens depend on each other"),
    ],
)
def test_what_it_cannot_run_is_named(lite, tmp_path, changes, options, message):
    edit_config(path := shutil.copytree(lite, str(tmp_path / "model")), **changes)
    with pytest.raises(ValueError, match=message):
        Bench(path, **options)


@pytest.mark.slow
def test_the_first_stage_of_a_pipeline_gets_the_accepted_drafts_for_its_n_grams(lite):
    options = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": lite, "speculative_num_steps": 4}
    with ranked(lite, pp_size=2, **options) as engine:
        engine._loop.call(lambda core: draft_at_random(core.replicas[0], none=0)).result()
        result = engine.generate(None, fixed(20), input_ids=with_ends(8), return_logprob=True)
        assert engine.stats()["accepted_tokens"] > 8
    assert_oracle(lite, with_ends(8), result)


@pytest.mark.slow
def test_ranks_split_the_tables_and_halves_find_their_predecessors(lite):
    prompts = [with_ends(70), with_ends(5, 1), with_ends(23, 2)]
    with ranked(lite, tp_size=2, ep_size=2, enable_two_batch_overlap=True) as engine:
        results = engine.generate(None, fixed(6), input_ids=prompts, return_logprob=True, logprob_start_len=0)
        stats, stored = engine.stats(), Path(lite, "model.safetensors").stat().st_size
    assert stats["step_forms"]["halves"] and all(rank["weight_bytes"] < 0.575 * stored for rank in stats["ranks"])
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(lite, prompt, result)
