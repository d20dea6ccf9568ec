"""The KV canary on caches without a slot for each token: recurrent states, and entries that pool tokens."""

import pytest
import torch

from support import Bench, assert_oracle, fixed, prompt_of
from support.drafts import draft_at_random
from support.hybrids import save_hybrid
from support.v4 import save_v4
from tritium.models.layers.attention.compressed import Entries

PAGE_SIZE = 4


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return {
        "states": save_hybrid(tmp_path_factory.mktemp("states"), "Qwen3Next"),
        "entries": save_v4(tmp_path_factory.mktemp("entries")),
    }


@pytest.mark.parametrize("speculates", [False, True])
@pytest.mark.parametrize("kind", ["states", "entries"])
def test_chunks_prefix_hits_and_drafts_raise_no_false_alarm(paths, tiny, kind, speculates):
    options = {"enable_kv_canary": True, "chunked_prefill_size": 13}
    if speculates:
        options |= {"speculative_algorithm": "STANDALONE", "speculative_num_steps": 5, "speculative_eagle_topk": 1}
        options["speculative_draft_model_path"] = tiny
    bench = Bench(paths[kind], **options)
    if speculates:
        draft_at_random(bench)
    prompts = [prompt_of(42), prompt_of(3, 1), prompt_of(42)[:30] + prompt_of(5, 2)]
    params = fixed(12, logit_bias={40: 30.0}) if speculates else fixed(12)  # so that drafts are accepted
    for _ in range(2):
        results = bench.run(prompts, params)
        for prompt, result in zip(prompts, results, strict=True):
            assert_oracle(paths[kind], prompt, result, greedy=not speculates)
    assert results[0]["meta_info"]["cached_tokens"]
    assert not speculates or results[0]["meta_info"]["spec_accept_token_num"]
    assert not bench.core.stats()["canary_faults"]


def damage(bench, group, page):
    """Change one bit in a page of the group's last pool."""
    layers = [layer for layer in bench.core.runner.kv_cache.layers if layer.group == group]
    layers[-1].pools[-1][page].view(torch.int32).flatten()[1] ^= 1


def damage_state(bench):
    (group,) = bench.scheduler.limits.recurrent
    damage(bench, group, bench.scheduler.allocators[group].table[0, 2])


def swap_state(bench):
    (group,) = bench.scheduler.limits.recurrent
    bench.core.runner.lowering.tables.page_ids[group, 0, 2] = int(bench.scheduler.allocators[group].table[1, 2])


def damage_entry(bench):
    groups = bench.core.runner.model.groups
    group = next(number for number, kind in enumerate(groups) if isinstance(kind, Entries) and kind.ratio == 10)
    damage(bench, group, bench.scheduler.allocators[group].table[0, 9 // PAGE_SIZE])


@pytest.mark.parametrize(
    ("kind", "plant", "message"),
    [
        ("states", damage_state, "at position 11, but it has been overwritten"),
        ("states", swap_state, "at position 11, but "),
        ("entries", damage_entry, "token 10 at position 9, but it has been overwritten"),
    ],
)
def test_a_planted_fault_aborts_its_request_alone(paths, kind, plant, message):
    bench = Bench(paths[kind], enable_kv_canary=True, page_size=PAGE_SIZE)
    prompts = [list(range(1, 11)), [99, *range(2, 11)]]
    victim, other = (bench.submit(prompt, fixed(9)) for prompt in prompts)
    for _ in range(3):  # 12 tokens, so the next step starts at a page's edge
        bench.step()
    with torch.inference_mode():
        plant(bench)
    bench.finish()
    assert message in bench.results[victim]["meta_info"]["finish_reason"]["message"]
    assert len(bench.results[victim]["output_ids"]) == 3
    assert_oracle(paths[kind], prompts[1], bench.results[other])
    assert bench.core.stats()["canary_faults"] == 1
