"""GLM-5's latent norms take the config's epsilon, and the pages that were stored with another one miss."""

import pytest

import tritium
from support import Bench, assert_oracle, fixed, prompt_of, reference
from support.sparse import save_sparse
from tritium.engine.kv_transfer import identity

PROMPT = prompt_of(13)


def test_glm_s_latent_norms_take_the_epsilon_of_the_config(tmp_path):
    path = save_sparse(tmp_path, rms_norm_eps=0.1)
    for layer in reference(path).model.layers:
        layer.self_attn.q_a_layernorm.variance_epsilon = 0.1
        layer.self_attn.kv_a_layernorm.variance_epsilon = 0.1
    assert_oracle(path, PROMPT, Bench(path).run([PROMPT], fixed(3))[0])


def cached_tokens(path, storage):
    options = {"device": "cpu", "page_size": 4, "max_total_tokens": 64, "hicache_prefetch_threshold": 1}
    options |= {"enable_hierarchical_cache": True, "hicache_storage_url": storage, "hicache_prefetch_timeout": 60}
    with tritium.Engine(path, **options) as engine:
        return engine.generate(None, fixed(1), input_ids=PROMPT)["meta_info"]["cached_tokens"]


@pytest.mark.parametrize(
    ("family", "epsilon", "expected"), [("GlmMoeDsa", 1e-5, 0), ("GlmMoeDsa", 1e-6, 12), ("DeepseekV32", 1e-5, 12)]
)
def test_earlier_pages_miss_only_where_the_epsilon_changed(tmp_path, monkeypatch, family, epsilon, expected):
    path = save_sparse(tmp_path / "model", family, rms_norm_eps=epsilon)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(identity, "_facts_since_version_1", lambda runner: {})
        cached_tokens(path, tmp_path / "pages")
    assert cached_tokens(path, tmp_path / "pages") == expected
