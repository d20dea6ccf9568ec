"""Prefixes that the device has evicted come back from host memory, and the canary sees a page that is wrong."""

import pytest
import torch

import tritium
from support import Bench, assert_oracle, fixed, prompt_of, save_tiny, tiers_of
from support.drafts import draft_at_random
from support.media import marks, picture
from tritium.engine.worker import layer_runner

SMALL = {"enable_hierarchical_cache": True, "max_total_tokens": 64, "hicache_ratio": 8}
PROMPTS = [prompt_of(41, seed) for seed in range(3)]


def cached(bench, path, prompts):
    """One after the other, so that each evicts the one before."""
    found = []
    for prompt in prompts:
        (result,) = bench.run([prompt], fixed(6))
        assert_oracle(path, prompt, result)
        assert len(result["output_ids"]) == 6
        found.append(result["meta_info"]["cached_tokens"])
    return found


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("policy", ["write_through", "write_back"])
def test_an_evicted_prefix_comes_back(tiny, policy, seed):
    bench = Bench(tiny, seed, record=seed == 1, hicache_write_policy=policy, **SMALL)
    assert cached(bench, tiny, PROMPTS[:1]) == [0]
    assert bool(bench.core.stats()["cache_tiers"]["host"]["bytes_written"]) == (policy == "write_through")
    assert cached(bench, tiny, PROMPTS[1:] + PROMPTS) == [0, 0, 40, 40, 40]
    stats = bench.core.stats()
    host, page = stats["cache_tiers"]["host"], stats["pool_bytes"] // 16
    assert host["hit_tokens"] == 120 and host["bytes_read"] == 30 * page and not stats["compiles_after_start"]
    bench.core.flush()
    assert cached(bench, tiny, PROMPTS[:1]) == [0]


def test_the_selective_policy_keeps_only_what_was_used_twice(tiny):
    bench, (a, b, c) = Bench(tiny, hicache_write_policy="write_through_selective", **SMALL), PROMPTS
    assert cached(bench, tiny, [a, a, b, c, prompt_of(41, 9), b, c, a]) == [0, 40, 0, 0, 0, 0, 0, 40]


def test_a_small_host_pool_keeps_the_start_of_a_prefix(tiny):
    bench = Bench(tiny, **SMALL | {"hicache_ratio": 0.25})
    cached(bench, tiny, PROMPTS[:1])
    bench.scheduler.allocators[0].flush()
    assert cached(bench, tiny, PROMPTS[:1]) == [16] and bench.core.stats()["cache_tiers"]["host"]["errors"]


def test_a_layer_runs_as_soon_as_its_own_pages_have_come(tiny, monkeypatch):
    bench, order = Bench(tiny, **SMALL), []
    cached(bench, tiny, PROMPTS)
    transfers, run_layer = tiers_of(bench.core).transfers, layer_runner.run_layer
    copy, transfers.copy = transfers.copy, lambda *args: (order.append("save" if args[-1] else "load"), copy(*args))
    transfers.stream.random.choice = lambda _: 0
    monkeypatch.setattr(layer_runner, "run_layer", lambda *args: (order.append("layer"), run_layer(*args))[1])
    bench.submit([*PROMPTS[0], 1], fixed(1))
    bench.step()
    with torch.inference_mode():
        bench.core.drain()
    assert order == ["load", "load", "layer"] * 2


@pytest.mark.parametrize("policy", ["write_through", "write_back"])
@pytest.mark.parametrize("kind", ["windows", "fallback", "standalone tree", "eagle3"])
def test_every_cache_group_comes_back_under_the_canary(tiny, drafters, tmp_path, kind, policy):
    path, options = tiny, drafters.get(kind, {}) | SMALL | {"hicache_write_policy": policy, "enable_kv_canary": True}
    if kind == "windows":
        path = save_tiny(tmp_path, "Gemma3", sliding_window=7, layer_types=["sliding_attention", "full_attention"])
    bench = Bench(path, chunked_prefill_size=16, model_impl="transformers" if kind == "fallback" else "auto", **options)
    if kind in drafters:
        draft_at_random(bench)
    # A row keeps the window at its end, so it is a continuation that can resume.
    longer = [prompt + bench.run([prompt], fixed(6))[0]["output_ids"] + [1, 2] for prompt in PROMPTS]
    assert cached(bench, path, longer) == [44] * 3
    assert bench.core.stats()["cache_tiers"]["host"]["hit_tokens"] >= 88 and not bench.core.stats()["canary_faults"]


@pytest.mark.parametrize("family", ["Qwen2VL", "Gemma3", "T5"])
def test_media_and_encoder_decoders_work_with_tiers_and_the_canary(tiny_family, family):
    given = {"prompt": "some words"}
    if family != "T5":
        given = {"prompt": f"a {marks(family)['image']} and more words", "image_data": picture(0, 90, 60)}
    options = {"page_size": 4, "enable_hierarchical_cache": True, "enable_kv_canary": True, "max_running_requests": 2}
    with tritium.Engine(tiny_family(family), device="cpu", **options) as engine:
        first = engine.generate(sampling_params=fixed(9), return_logprob=True, **given)["meta_info"]
        engine._loop.call(lambda core: (tiers_of(core).finish_moves(), core.scheduler.allocators[0].flush())).result()
        again = engine.generate(sampling_params=fixed(9), return_logprob=True, **given)["meta_info"]
        assert family == "T5" or engine.stats()["cache_tiers"]["host"]["hit_tokens"] == again["cached_tokens"] > 8
    logprobs = [[each[0] for each in meta["output_token_logprobs"]] for meta in (first, again)]
    assert len(logprobs[0]) == 9 and logprobs[1] == pytest.approx(logprobs[0], abs=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_triton_kernel_moves_pages_and_compiles_nothing_late(tiny, device):
    options = SMALL | {"kernel_backend": "triton", "dtype": "float32", "max_total_tokens": 16, "page_size": 4}
    with tritium.Engine(tiny, device=device, max_running_requests=1, **options) as engine:
        for prompt in prompt_of(14), prompt_of(14, 1), prompt_of(14):
            assert_oracle(tiny, prompt, engine.generate(None, fixed(2), input_ids=prompt, return_logprob=True))
        stats = engine.stats()
    assert stats["cache_tiers"]["host"]["hit_tokens"] >= 8 and stats["kernels"]["copy_pages"] == "triton"
    assert not stats["compiles_after_start"]


def overwrite(bench, page):
    bench.core.runner.kv_cache.caches[0][1].values[page, 2, 1, 5] += 1e-6


def redirect(bench, page):
    bench.core.runner.lowering.tables.page_ids[0, 0, 1] = int(bench.scheduler.allocators[0].table[1, 1])


def swap(bench, page):
    bench.core.runner.lowering.tables.page_ids[0, 0, 0] = page


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (overwrite, "token 7 at position 6, but it has been overwritten"),
        (redirect, "token 5 at position 4, but it follows other tokens"),
        (swap, "token 1 at position 0, but holds token 5 at position 4"),
    ],
)
def test_the_canary_names_the_request_whose_slot_is_wrong_and_spares_the_others(tiny, caplog, plant, message):
    bench, prompts = Bench(tiny, enable_kv_canary=True), [list(range(1, 11)), [99, *range(2, 11)]]
    victim, other = (bench.submit(ids, fixed(9), rid=rid) for ids, rid in zip(prompts, ["victim", "b"], strict=True))
    for _ in range(3):
        bench.step()
    with torch.inference_mode():
        plant(bench, int(bench.scheduler.allocators[0].table[0, 1]))
    bench.finish()
    reason = bench.results[victim]["meta_info"]["finish_reason"]
    assert "request 'victim'" in reason["message"] and message in reason["message"] and message in caplog.text
    assert [len(bench.results[job]["output_ids"]) for job in (victim, other)] == [3, 9]
    assert cached(bench, tiny, prompts) == [0, 8] and bench.core.stats()["canary_faults"] == 1


def test_the_canary_sees_a_page_that_was_altered_in_host_memory(tiny):
    bench = Bench(tiny, enable_kv_canary=True, **SMALL)
    cached(bench, tiny, PROMPTS)
    tiers_of(bench.core).groups[0].memory[0, 7] ^= 1
    assert "overwritten" in bench.run(PROMPTS[:1], fixed(2))[0]["meta_info"]["finish_reason"]["message"]
    assert cached(bench, tiny, PROMPTS[:1]) == [0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_hierarchical_cache": False, "hicache_size": 1}, "hicache_size needs enable_hierarchical_cache"),
        ({"disaggregation_timeout": 1}, "needs disaggregation_mode"),
        ({"disable_radix_cache": True}, "excludes disable_radix_cache"),
        ({"hicache_size": 10**6}, "asks for 1000000.0 GB"),
        ({"hicache_size": 1e-9}, "no room for a page"),
        ({"hicache_ratio": 0}, "hicache_ratio must be a number above 0"),
        ({"hicache_write_policy": "writeback"}, "did you mean 'write_back'"),
        ({"hicache_storage_backend": "redis"}, "needs hicache_storage_url"),
        ({"hicache_storage_backend": "file", "hicache_storage_url": "redis://:pw@a"}, r"a folder .*//\*\*\*@a"),
        ({"disaggregation_mode": "decode", "is_embedding": True}, "excludes a model that only encodes"),
    ],
)
def test_settings_that_cannot_work_fail_at_start(tiny, options, message):
    with pytest.raises(tritium.InputError, match=message):
        tritium.Engine(tiny, device="cpu", **{"enable_hierarchical_cache": True} | options)
