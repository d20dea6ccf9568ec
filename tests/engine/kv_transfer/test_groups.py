"""Latents, an indexer's keys, compressed entries and recurrent states leave the device and come back."""

import pytest

import tritium
from support import assert_oracle, fixed, prompt_of
from support.handover import paired
from support.hybrids import save_hybrid
from support.sparse import save_sparse
from support.v4 import save_v4

SAVERS = {"sparse": save_sparse, "compressed": save_v4, "states": lambda folder: save_hybrid(folder, "FalconH1")}


@pytest.fixture(scope="module", params=SAVERS)
def path(request, tmp_path_factory):
    return SAVERS[request.param](tmp_path_factory.mktemp(request.param))


def test_a_later_engine_resumes_from_storage(path, tmp_path):
    options = {"enable_hierarchical_cache": True, "hicache_storage_url": tmp_path, "hicache_prefetch_threshold": 1}
    for prompt, hit in (prompt_of(42), 0), (prompt_of(42)[:41] + prompt_of(6, 1), 40):
        with tritium.Engine(path, device="cpu", page_size=4, max_total_tokens=128, **options) as engine:
            result = engine.generate(None, fixed(2), input_ids=prompt, return_logprob=True)
            assert result["meta_info"]["cached_tokens"] == hit
            assert_oracle(path, prompt, result)


def test_the_decode_side_of_a_hand_over_computes_only_the_last_page(path):
    with paired(path) as pair:
        for length in 42, 20:
            prompt = prompt_of(length, length)
            assert_oracle(path, prompt, pair.generate(None, fixed(6), input_ids=prompt, return_logprob=True)[0])
        assert [each["tokens"] for each in pair.decode.step_records()] == [3, *[1] * 4, 1, *[1] * 4]
        assert pair.decode.stats()["cache_tiers"]["peer"]["errors"] == 0
