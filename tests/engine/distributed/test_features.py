"""Plugins, media, speculation, cache tiers, hand-over, graphs, compilation and tuning, across ranks."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tritium
from support import assert_oracle, fixed, prompt_of, save_tiny
from support.drafts import draft_at_random
from support.fallback import JET_MOE
from support.media import SPECIAL_BANNED, assert_matches, marks, picture, plain, processed
from support.ranks import PROMPTS, SMALL, assert_answers, assert_survives_aborts, descendants, pids_of, ranked
from support.server import serving
from tritium.batch.tables import Shape
from tritium.cli.main import run
from tritium.compiler.regional import CompiledLayers
from tritium.engine.worker.warm_up import WarmUp
from tritium.models import registry
from tritium.models.families.dense.llama import Llama
from tritium.perf.driver import Driver
from tritium.perf.model_spec import ModelSpec
from tritium.perf.tune.run import Tuner

GROUPS = {"tp_size": 4, "dp_size": 2, "enable_dp_attention": True}


@pytest.mark.slow
def test_a_plugin_s_model_runs_in_attention_groups_and_halves_without_knowing(tmp_path, monkeypatch):
    monkeypatch.setitem(registry._registered, False, dict(registry._registered[False]))
    path = save_tiny(tmp_path, "Granite", residual_multiplier=0.7, logits_scaling=2.0, embedding_multiplier=1.5)
    (plugin := tmp_path / "granite.py").write_text((Path(__file__).parents[3] / "examples" / "my_model.py").read_text())
    with ranked(
        path, tp_size=2, dp_size=2, enable_dp_attention=True, enable_two_batch_overlap=True, plugins=[plugin]
    ) as engine:
        assert assert_answers(engine, path)["step_forms"]["halves"]


@pytest.mark.slow
def test_a_class_that_only_this_process_has_is_refused(tiny, monkeypatch):
    monkeypatch.setitem(registry._registered, False, dict(registry._registered[False]))
    tritium.register_model("LlamaForCausalLM")(type("Mine", (Llama,), {"__module__": __name__}))
    with pytest.raises(tritium.InputError, match=r"rank 0 lacks the model class Mine .* name that in plugins"):
        tritium.Engine(tiny, dp_size=2, **SMALL)


@pytest.mark.slow
def test_pictures_reach_the_stages_that_need_them(tiny_family):
    path, mark = tiny_family("Qwen3VL"), marks("Qwen3VL")["image"]
    first, second = picture(0), picture(1, 20, 90)
    prompts = [
        (f"Look: {mark}\nWhat?", [first]),
        (f"Look: {mark}\nWho?", [first]),
        (f"{mark} and {mark}", [second, first]),
    ]
    with ranked(path, tp_size=2, pp_size=2, chunked_prefill_size=7, max_total_tokens=96, logprobs_mode="raw") as engine:
        for _ in range(2):
            texts, images = zip(*prompts, strict=True)
            results = engine.generate(list(texts), plain(20), image_data=list(images), return_logprob=True)
            for (text, items), result in zip(prompts, results, strict=True):
                assert_matches(path, processed(path, text, items), result, SPECIAL_BANNED)
            engine.flush_cache()
        assert engine.stats()["encoder_runs"] == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("standalone", {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}),
        ("eagle3 tree", {"tp_size": 2}),
    ],
)
def test_speculation(tiny, drafters, kind, layout):
    with ranked(tiny, **drafters[kind], **layout) as engine:
        engine._loop.call(lambda own: [draft_at_random(core, i) for i, core in enumerate(own.replicas)]).result()
        stats = assert_answers(engine, tiny)
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"] and stats["accept_length"] > 1


@pytest.mark.slow
def test_a_stored_page_counts_only_when_every_rank_has_it(moe, tmp_path):
    options = {"enable_hierarchical_cache": True, "hicache_storage_url": str(tmp_path), "hicache_prefetch_threshold": 4}
    prompt = prompt_of(41, 5)
    with ranked(moe, tp_size=2, pp_size=2, hicache_ratio=4, **options) as engine:

        def hit(ids=prompt):
            result = engine.generate(None, fixed(3), input_ids=ids, return_logprob=True)
            assert_oracle(moe, ids, result)
            return result["meta_info"]["cached_tokens"]

        def shards():
            engine.flush_cache()
            return set(tmp_path.glob("*/*.kv"))

        assert hit(prompt[:21]) == 0
        early = shards()
        assert hit() == 20
        late = shards() - early
        assert len(late) == len(early) == 4 * 5
        assert hit() == 40 and engine.stats()["cache_tiers"]["storage"]["hit_tokens"] == 60
        assert hit(prompt_of(100, 6)) == 0 and hit() == 40  # it left the device, but not the host
        assert engine.stats()["cache_tiers"]["host"]["hit_tokens"] >= 36
        shards(), min(late).unlink()
        assert 20 <= hit() < 40
        shards(), min(early).write_bytes(min(early).read_bytes()[:-4] + bytes(4))
        assert hit() < 20 and engine.stats()["cache_tiers"]["storage"]["errors"] == 1
        assert_survives_aborts(engine, moe)


@pytest.mark.slow
def test_a_hand_over_between_two_engines_of_two_ranks_and_n_gram_drafts(tiny):
    with (
        ranked(tiny, tp_size=2, disaggregation_mode="prefill", disaggregation_bootstrap_port=0) as prefill,
        ranked(tiny, tp_size=2, disaggregation_mode="decode", speculative_algorithm="NGRAM") as decode,
        ThreadPoolExecutor(1) as thread,
    ):
        room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": prefill.stats()["bootstrap_port"], "bootstrap_room": 1}
        asked = {"input_ids": PROMPTS[0], "sampling_params": fixed(6), "return_logprob": True, **room}
        decode._loop.call(lambda own: draft_at_random(own.replicas[0], none=0)).result()
        given = thread.submit(prefill.generate, **asked)
        assert_oracle(tiny, PROMPTS[0], decode.generate(**asked))
        assert given.result() and decode.stats()["cache_tiers"]["peer"]["hit_tokens"] == 68
        assert decode.stats()["drafted_tokens"]


def drive(path, prompts, count, **options):
    """With the twin of CUDA's graphs, so steps are padded to buckets and replayed without Python."""
    driver = Driver({"model_path": path, **SMALL, **options}, record=True)
    try:
        jobs = [driver.submit(ids, fixed(count), return_logprob=True, logprob_start_len=0) for ids in prompts]
        driver.finish()
        stats = driver.core.stats()
    finally:
        driver.core.close()
    for prompt, job in zip(prompts, jobs, strict=True):
        assert_oracle(path, prompt, driver.results[job])
    assert stats["graph_replays"] and not stats["compiles_after_start"]
    return stats


@pytest.mark.slow
def test_graphs_hold_the_collectives_of_groups_and_stages(moe):
    stats = drive(moe, PROMPTS, 12, tp_size=2, dp_size=2, enable_dp_attention=True, pp_size=2, chunked_prefill_size=16)
    assert stats["graph_replays"] == 2 * stats["step_forms"]["padded"]


@pytest.mark.slow
def test_triton_s_kernels_around_the_collectives(moe):
    options = {"kernel_backend": "triton", "max_running_requests": 2, "chunked_prefill_size": 8, "ep_size": 2}
    stats = drive(moe, [prompt_of(5), prompt_of(2, 1)], 2, **options, **GROUPS)
    assert {stats["kernels"][op] for op in ("pad_rows", "gather_shard", "address_experts", "append_tokens")} == {
        "triton"
    }


@pytest.mark.slow
def test_packed_steps_of_single_rank_groups_compile_nothing_late(moe):
    options = {"kernel_backend": "triton", "max_running_requests": 2, "chunked_prefill_size": 8, "ep_size": 2}
    with ranked(moe, **options, **GROUPS | {"tp_size": 2}) as engine:
        for prompt in [1, 2], [5, 6, 7]:  # a rank's experts get a single token
            assert_oracle(moe, prompt, engine.generate(None, fixed(1), input_ids=prompt, return_logprob=True))
        assert engine.stats()["step_forms"]["packed"] == 2


@pytest.mark.slow
def test_a_replica_that_waits_for_a_grammar_s_step_holds_no_other_up_and_ranks_outlive_a_sigterm(tiny):
    with ranked(tiny, dp_size=2) as engine, ThreadPoolExecutor() as pool:
        for pid in descendants(os.getpid()):
            if "distributed.rank.node" in Path(f"/proc/{pid}/cmdline").read_text():
                os.kill(pid, signal.SIGTERM)
        os.kill(paused := pids_of(engine)[0], signal.SIGSTOP)
        try:
            guided = engine.generate("a", {"max_new_tokens": 9, "regex": "[a-f]{6}"}, stream=True)
            time.sleep(0.3)
            assert len(pool.submit(engine.generate, "b", fixed(3)).result(5)["output_ids"]) == 3
        finally:
            os.kill(paused, signal.SIGCONT)
        assert len(list(guided)[-1]["text"]) == 6


def test_what_needs_one_rank_or_weights_is_refused(tiny, tmp_path, capsys):
    path = save_tiny(tmp_path, "JetMoe", **JET_MOE)
    with pytest.raises(tritium.InputError, match="does not run without weights"):
        tritium.Engine(path, dp_size=2, **SMALL)
    assert run(["bench", "engine", "--model", tiny, "--workload", "restore", "--tp", "2"]) == 2
    assert "runs on one rank" in capsys.readouterr().err


@pytest.mark.slow
def test_compiled_layers_hold_the_collectives(tiny):
    stats = drive(tiny, PROMPTS[:4], 4, enable_torch_compile=True, model_impl="transformers", tp_size=2)
    assert stats["compiled_layers"] == 2


def test_attention_groups_need_no_more_compiled_graphs_than_one_rank(tiny):
    model_spec = ModelSpec({"model_path": tiny, **SMALL, **GROUPS})
    with torch.inference_mode():
        runner = model_spec.runner(compiled=CompiledLayers("eager"))
        for tokens in 2, 1, 3, 4, 7:
            WarmUp(runner).dry_run(Shape(tokens, tokens, uniform=True))
    assert runner.layer_runner.compiled_layers.compilations == 1


@pytest.mark.slow
@pytest.mark.threads
def test_ranks_use_the_tables_that_tune_writes_for_their_layout(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Tuner, "gain", lambda *_: (1.0, "not timed"))  # that would start two more engines
    options, threads = {"tp_size": 2, "max_running_requests": 1, "chunked_prefill_size": 1}, torch.get_num_threads()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert run(["tune", "--model", tiny, *flags, "--op", "linear", "--output", str(tmp_path)]) == 0
    with ranked(tiny, tuning_dir=tmp_path, **options) as engine:
        engine.generate("ab", fixed(2))
        used = {key: origin for key, origin in engine.stats()["tuning"].items() if key.startswith("linear")}
    assert set(used.values()) == {"user"} and torch.get_num_threads() == threads
    assert "linear float32 48->80 tokens=1" in used  # half of 6 + 2 + 2 heads of 16


@pytest.mark.slow
def test_the_server_s_own_routes(tiny):
    with serving(tiny, dp_size=2, enable_metrics=True) as site:
        status, chunks = site.ask("/generate", {"text": "Hello", "sampling_params": fixed(3), "stream": True})
        assert status == 200 and chunks[-2]["meta_info"]["completion_tokens"] == 3
        assert len(site.ask("/server_info")[1]["internal_states"][0]["ranks"]) == 2
        assert "sglang:num_running_reqs" in site.ask("/metrics")[1]
        for path, body in ("/health_generate", None), ("/abort_request", {"abort_all": True}), ("/flush_cache", {}):
            assert site.ask(path, body)[0] == 200
        site.assert_idle()
