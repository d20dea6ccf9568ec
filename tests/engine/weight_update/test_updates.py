import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import tritium
from support import assert_oracle, assert_same, fixed, prompt_of, reference, save_tiny
from support.handover import paired
from support.latent import save_deepseek
from support.lora import assert_peft, save_adapter
from support.media import picture
from support.nextn import PredictionHead
from support.server import until
from support.updates import save_changed, save_trained, tensors_of, trained
from tritium.compiler.streams import DeferredStream
from tritium.engine import builder
from tritium.errors import EngineError, InputError
from tritium.kernels.native import library
from tritium.kernels.native.products.linear import pack_panels

PROMPT, Q = prompt_of(21), "model.layers.0.self_attn.q_proj.weight"
needs_native = pytest.mark.skipif(bool(library.unsupported(torch.device("cpu"), torch.float32)), reason="C++ kernels")


def start(path, **options):
    return tritium.Engine(path, **{"device": "cpu", "page_size": 4, "max_total_tokens": 512} | options)


def ask(engine, **more):
    return engine.generate(None, fixed(6), input_ids=PROMPT, return_logprob=True, **more)


def assert_serves(engine, path, cached=0):
    assert_oracle(path, PROMPT, result := ask(engine))
    assert result["meta_info"]["cached_tokens"] == cached


def on_core(engine, question):
    return engine._loop.call(question).result()


def test_weights_from_disk_replace_the_old_and_their_pages(tiny, newer):
    with start(tiny) as engine:
        for path in tiny, newer, tiny:
            assert engine.update_weights_from_disk(Path(path))[0]
            assert_serves(engine, path)
            assert_serves(engine, path, cached=20)
        with pytest.raises(AssertionError):
            assert_oracle(newer, PROMPT, ask(engine))


@pytest.mark.parametrize("kernel_backend", ["auto", "torch"])
def test_a_part_of_a_fused_and_packed_weight_changes_alone(tmp_path, tiny, kernel_backend):
    """The old weights fit 16 bits and the new do not, so a packed one needs another format, or another library."""
    rounded = {name: each.half().bfloat16().float() for name, each in tensors_of(tiny).items()}
    old, fresh = save_changed(tmp_path / "old", tiny, rounded), trained(tiny)
    changes = {name: fresh[name] for name in (Q, "model.layers.1.mlp.up_proj.weight", "model.norm.weight")}
    with start(old, kernel_backend=kernel_backend) as engine:
        assert_serves(engine, old)
        for pair in changes.items():
            engine.update_weights_from_tensor([pair])
        assert_serves(engine, save_changed(tmp_path / "new", old, changes))


@needs_native
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_panels_give_back_what_was_packed(dtype):
    weight = torch.randn(3, 37, 11).to(dtype).float()
    assert torch.equal(pack_panels(weight).plain(), weight)


def test_another_librarys_form_is_read_back_or_given_up(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(library, "library", lambda dtype: "no compiler")
    old = save_changed(tmp_path / "old", tiny, {name: each.half().float() for name, each in tensors_of(tiny).items()})
    with start(old) as engine:
        assert_serves(engine, old)
        assert engine.stats()["kernels"]["linear"] != "native"
        engine.update_weights_from_tensor(change := {Q: trained(tiny)[Q]})
        assert_serves(engine, save_changed(tmp_path / "new", old, change))


def test_bad_updates_name_their_fault_and_change_nothing(tmp_path, tiny, newer, tiny_qwen3):
    good, last = trained(tiny), "model.norm.weight"
    cut, lacking, other = (shutil.copytree(newer, tmp_path / name) for name in ("cut", "lacking", "other"))
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-9])
    save_file({name: each for name, each in good.items() if name != Q}, lacking / "model.safetensors")
    (other / "config.json").write_text(
        json.dumps(json.loads((other / "config.json").read_text()) | {"rms_norm_eps": 0.1})
    )
    with start(tiny) as engine:
        assert_serves(engine, tiny)
        for tensors, message in [
            (good | {"model.layers.2.mlp.up_proj.weight": good[Q]}, "unused: model.layers.2.mlp.up_proj.weight"),
            (good | {last: good[last][1:]}, rf"{last} has shape \[47\]"),
            (good | {last: good[last].int()}, f"{last} is torch.int32"),
            (good | {last: good[last].to(torch.float8_e4m3fn)}, f"dtype of {last}"),
            (good | {last: good[last].to("meta")}, f"{last} must be a whole, dense tensor"),
            (good | {Q: good[Q].index_fill(0, torch.tensor(3), torch.nan)}, f"{Q} has NaN"),
            (good | {last: good[last].double() * 1e60}, "too large for torch.float32"),
            ([(Q, good[Q])] * 2, "twice"),
            ([], "is empty"),
            (good[Q], "pairs"),
        ]:
            with pytest.raises(InputError, match=message):
                engine.update_weights_from_tensor(tensors)
        for path, message in [
            (cut, "cut short"),
            (lacking, f"missing: {Q}"),
            (other, "rms_norm_eps=0.1"),
            (tiny_qwen3, "Qwen3ForCausalLM"),
        ]:
            with pytest.raises(InputError, match=message):
                engine.update_weights_from_disk(path)
        assert_serves(engine, tiny, cached=20)


def test_open_requests_finish_on_the_old_weights_and_later_ones_wait_for_the_new(tiny, newer):
    with start(tiny) as engine, ThreadPoolExecutor(1) as thread:
        steps = on_core(engine, lambda core: core.replicas[0].plan)
        on_core(engine, lambda core: setattr(core.replicas[0], "plan", lambda: steps() if core.steps < 3 else None))
        early = ask(engine, stream=True)
        update = thread.submit(engine.update_weights_from_disk, newer)
        until(lambda: on_core(engine, lambda core: core.job_table.is_holding))
        late, dropped = ask(engine, stream=True), ask(engine, stream=True, rid="dropped")
        engine.abort_request("dropped")
        assert list(dropped)[-1]["meta_info"]["finish_reason"]["type"] == "abort" and not update.done()
        on_core(engine, lambda core: setattr(core.replicas[0], "plan", steps))
        assert_oracle(tiny, PROMPT, list(early)[-1])
        assert_oracle(newer, PROMPT, list(late)[-1])

        on_core(engine, lambda core: setattr(core.replicas[0], "plan", lambda: None))
        stuck = ask(engine, stream=True)
        engine.update_weights_from_disk(tiny, abort_all_requests=True)
        assert "abort_all_requests" in list(stuck)[-1]["meta_info"]["finish_reason"]["message"]


def test_an_adapter_stays_in_its_slot_on_the_new_base_without_its_old_pages(tmp_path, tiny, newer):
    folder = save_adapter(tmp_path, tiny)
    with start(tiny, lora_paths={"own": folder}) as engine:
        assert_peft(tiny, folder, PROMPT, ask(engine, lora_path="own"))
        with pytest.raises(InputError, match="is an adapter; load it with load_lora_adapter"):
            engine.update_weights_from_disk(folder)
        engine.update_weights_from_disk(newer)
        assert_peft(newer, folder, PROMPT, ask(engine, lora_path="own"))
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert_peft(newer, folder, PROMPT, ask(engine, lora_path="own"))


def test_a_tied_head_follows_the_embedding(tmp_path):
    old = save_tiny(tmp_path / "old", tie_word_embeddings=True)
    new = save_trained(tmp_path / "new", old)
    with start(old) as engine:
        engine.update_weights_from_tensor(state := reference(new).state_dict())
        assert_serves(engine, new)
        with pytest.raises(InputError, match="differ, but the model that is running ties them"):
            engine.update_weights_from_tensor(state | {"lm_head.weight": state["lm_head.weight"] + 1})
        back = tensors_of(old)
        engine.update_weights_from_tensor({"lm_head.weight": back.pop("model.embed_tokens.weight")} | back)
        assert_serves(engine, old)


def test_latent_attention_stacked_experts_and_a_prediction_head_follow(tmp_path):
    old = PredictionHead(save_deepseek(tmp_path / "base")).save(tmp_path / "old")
    tensors, options = trained(old), {"speculative_algorithm": "NEXTN", "speculative_num_steps": 2}
    tensors["model.layers.2.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    new = save_changed(tmp_path / "new", old, tensors)

    def drafters_pages(engine):
        return on_core(
            engine, lambda core: core.runner.decoding.drafter.caches[0][0][core.scheduler.allocators[-1].table[0, :5]]
        )

    with start(old, **options) as engine, start(new, **options) as fresh:
        ask(engine), ask(fresh)
        for pair in reference(new).state_dict().items():
            engine.update_weights_from_tensor([pair])
        assert_serves(engine, new)
        assert not torch.allclose(drafters_pages(engine), drafters_pages(fresh), atol=1e-4)
        engine.update_weights_from_disk(new)
        assert_serves(engine, new)
        assert torch.allclose(drafters_pages(engine), drafters_pages(fresh), atol=1e-4)


def test_the_fallback_takes_updates_and_lends_its_memory(tiny, newer):
    with start(tiny, model_impl="transformers") as engine:
        engine.update_weights_from_disk(newer)
        assert_serves(engine, newer)
        engine.release_memory_occupation(), engine.resume_memory_occupation()
        assert_serves(engine, newer)
        with pytest.raises(InputError, match="unused: norm"):
            engine.update_weights_from_tensor({"norm": torch.ones(48)})
        engine.update_weights_from_tensor(tensors_of(tiny))
        assert_serves(engine, tiny)


def test_storage_is_shared_only_by_engines_with_the_same_weights(tmp_path, tiny, newer):
    tiers = {"enable_hierarchical_cache": True, "hicache_storage_url": str(tmp_path), "hicache_prefetch_threshold": 4}
    with start(tiny, **tiers) as one, start(newer, **tiers) as two:
        assert_serves(one, tiny)
        one.update_weights_from_disk(newer)
        assert_serves(one, newer)
        one.flush_cache()
        assert_serves(two, newer, cached=20)
        two.update_weights_from_disk(tiny)
        assert_serves(two, tiny, cached=20)
        # The same tensor on top of other weights gives other weights.
        for engine, base in (one, newer), (two, tiny):
            engine.update_weights_from_tensor(change := {Q: trained(tiny, 2)[Q]})
            assert_serves(engine, save_changed(tmp_path / f"after {base == tiny}", base, change))
            engine.flush_cache()
        for engine, cached in (one, 0), (two, 20):
            engine.update_weights_from_tensor(tensors_of(newer))
            assert_serves(engine, newer, cached)
            engine.flush_cache()


def test_pages_are_handed_over_only_between_the_same_weights(tiny, newer):
    with paired(tiny) as pair:
        generate = partial(pair.generate, None, fixed(6), input_ids=PROMPT, return_logprob=True)
        generate()
        pair.decode.update_weights_from_tensor(tensors_of(newer))
        assert "differ in weights" in generate()[0]["meta_info"]["finish_reason"]["message"]
        pair.prefill.update_weights_from_tensor(tensors_of(newer))
        assert_oracle(newer, PROMPT, generate()[0])


def test_a_picture_is_encoded_again(tmp_path, tiny_family):
    old = tiny_family("Qwen2_5_VL")
    new, messages = save_trained(tmp_path / "new", old), [{"role": "user", "content": "What is it?"}]
    with start(old) as engine, start(new) as fresh:
        look = {"image_data": picture(0), "return_logprob": True}
        engine.chat(messages, fixed(3), **look)
        engine.update_weights_from_disk(new)
        assert_same(engine.chat(messages, fixed(3), **look), fresh.chat(messages, fixed(3), **look))
        assert engine.stats()["encoder_runs"] == 2


def test_an_embedders_dense_module_follows(tmp_path, tiny):
    kinds = ("Transformer", ""), ("Pooling", "pooling"), ("Dense", "dense")
    files = {
        "modules.json": [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in kinds],
        "pooling/config.json": {"word_embedding_dimension": 48, "pooling_mode_mean_tokens": True},
        "dense/config.json": {"in_features": 48, "out_features": 5, "bias": False},
    }
    for folder in (old := tmp_path / "old"), (new := tmp_path / "new"):
        shutil.copytree(tiny, folder)
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content))
        save_file({"linear.weight": torch.randn(5, 48) / 8}, folder / "dense" / "model.safetensors")
    with start(str(old)) as engine, start(str(new)) as fresh:
        assert engine.encode("text")["embedding"] != (wanted := fresh.encode("text")["embedding"])
        engine.update_weights_from_disk(new)
        assert engine.encode("text")["embedding"] == wanted


def held_bytes(core):
    runner = core.runner
    forms = [form for each in runner.kernels.bound.values() for _, own in each.packed.values() for form in own.values()]
    weights = [
        *runner.model.parameters(),
        *runner.models.drafter.parameters(),
        *(getattr(each, "words", each) for each in forms),
    ]
    pools = [pool for _, cache in runner.kv_cache.layers for pool in cache]
    return [sum(each.untyped_storage().nbytes() for each in own) for own in (weights, pools)]


@needs_native
@pytest.mark.parametrize("records", [False, True])
def test_memory_is_lent_and_graphs_are_valid_after(tiny, newer, drafters, monkeypatch, records):
    """With `records`, the twins of CUDA's graphs and streams run."""
    if records:
        monkeypatch.setattr(
            builder, "build_engine", partial(builder.build_engine, stream=DeferredStream(0), record=True)
        )
    small = {"max_running_requests": 1, "chunked_prefill_size": 16, "speculative_num_steps": 1}
    with start(tiny, **drafters["eagle"] | small) as engine:
        stream, weights = ask(engine, stream=True), on_core(engine, held_bytes)[0]
        graphs = on_core(engine, lambda core: [*core.runner.graphs.values()])
        engine.release_memory_occupation()
        assert_oracle(tiny, PROMPT, list(stream)[-1])
        assert on_core(engine, held_bytes) == [0, 0]
        with pytest.raises(EngineError, match="resume_memory_occupation"):
            ask(engine)
        with pytest.raises(InputError, match="weights are released"):
            engine.update_weights_from_disk(newer)
        squatters = [torch.full((size,), torch.nan) for size in range(16, 30000, 100)]  # at the old addresses
        engine.resume_memory_occupation()
        assert_serves(engine, tiny)
        again = on_core(engine, lambda core: [*core.runner.graphs.values()])
        assert len(again) == len(graphs) and not {*again} & {*graphs} and all(each.isnan().all() for each in squatters)

        engine.release_memory_occupation(["kv_cache", "weights"])
        engine.resume_memory_occupation(["weights"])
        assert on_core(engine, held_bytes) == [weights, 0]
        engine.update_weights_from_disk(newer)
        with pytest.raises(EngineError, match="released"):
            ask(engine)
        engine.resume_memory_occupation(["kv_cache"])
        replays = engine.stats()["graph_replays"]
        assert_serves(engine, newer)
        engine.update_weights_from_disk(tiny)
        assert_serves(engine, tiny)
        assert engine.stats()["graph_replays"] > replays and not engine.stats()["compiles_after_start"]


def test_a_release_or_resume_without_room_can_be_tried_again(tiny, monkeypatch):
    resize = torch.UntypedStorage.resize_
    with start(tiny) as engine:
        with monkeypatch.context() as patch, pytest.raises(InputError, match="nothing was released"):
            patch.setattr("tempfile.tempdir", str(Path(tiny, "absent")))
            engine.release_memory_occupation()
        assert_serves(engine, tiny)
        with pytest.raises(InputError, match="did you mean 'weights'"):
            engine.release_memory_occupation(["weight"])
        engine.release_memory_occupation()
        with monkeypatch.context() as patch, pytest.raises(InputError, match="stays released"):
            patch.setattr(torch.UntypedStorage, "resize_", lambda own, size: resize(own, size << 40 * (size > 30000)))
            engine.resume_memory_occupation()
        engine.resume_memory_occupation()
        assert_serves(engine, tiny)
