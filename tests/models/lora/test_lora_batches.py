"""Whatever is switched on, each request of a mixed batch equals PEFT on that request alone."""

import pytest
import torch
import transformers

import tritium
from support import TOLERANCE, Bench, fixed, prompt_of, save_tiny
from support.handover import paired
from support.hybrids import save_hybrid
from support.latent import save_deepseek
from support.lora import PROMPTS, adapted, assert_mixed_batch, assert_peft, save_adapter
from support.ranks import ranked
from tritium.batch.tables import Shape
from tritium.perf.driver import Driver


@pytest.mark.parametrize(
    "options", [{}, {"kernel_backend": "torch"}, {"record": True}, {"enable_pdmux": True}], ids=str
)
def test_under_chunks_retraction_and_fewer_slots_than_adapters(tiny, folders, options):
    sizes = {"chunked_prefill_size": 16, "max_total_tokens": 72, "max_loras_per_batch": 2}
    bench = Bench(tiny, lora_paths=folders, **sizes, **options)
    assert_mixed_batch(bench, tiny, folders, tokens=20, logprob_start_len=0)
    stats = bench.core.stats()
    assert stats["retractions"] and (stats["graph_replays"] or "kernel_backend" in options)


def test_the_triton_kernels_under_graphs(tiny, folders):
    own = {name: folders[name] for name in ("patterns", "late")}
    sizes = {"max_loras_per_batch": 2, "max_running_requests": 4, "chunked_prefill_size": 12}
    bench = Bench(tiny, lora_paths=own, lora_target_modules="all", kernel_backend="triton", **sizes)
    assert_mixed_batch(bench, tiny, own, [prompt_of(length) for length in (5, 4, 2)], tokens=2)
    stats = bench.core.stats()
    assert stats["kernels"]["add_lora"] == "triton" and not stats["compiles_after_start"]
    assert stats["graph_replays"] == stats["steps"]


def test_a_decode_step_on_a_cpu_has_no_python_between_its_layers(tiny, folders):
    def parts(layers):
        shape = {"load_format": "dummy", "json_model_override_args": {"num_hidden_layers": layers}}
        driver = Driver({"model_path": tiny, "device": "cpu", "lora_paths": {"all": folders["all"]}, **shape})
        if not driver.core.runner.kernels.is_native:
            pytest.skip("needs the C++ kernels")
        driver.submit([1, 2], fixed(3), lora_path="all")
        driver.finish()
        return len(driver.core.runner.graphs[Shape(1, 1, True)].replay.args[0])

    assert parts(2) == parts(5)


@pytest.mark.parametrize("kind", ["ngram", "standalone tree", "eagle"])
def test_with_drafts(tiny, folders, drafters, kind):
    bench = Bench(tiny, lora_paths=folders, **drafters[kind])
    bench.scheduler.draft_policy.choose = lambda candidates: bench.scheduler.limits.draft
    assert_mixed_batch(bench, tiny, folders, [prompt * 2 for prompt in PROMPTS[1:5]], tokens=40)
    stats = bench.core.stats()
    assert 0 < stats["accepted_tokens"] < stats["drafted_tokens"]


def test_deterministic_logprobs_do_not_depend_on_the_neighbours_adapters(tiny, folders):
    bench = Bench(tiny, lora_paths=folders, enable_deterministic_inference=True, disable_radix_cache=True)
    together = assert_mixed_batch(bench, tiny, folders)[0]
    (alone,) = bench.run(PROMPTS[:1], fixed(8), lora_path="all")
    assert alone["meta_info"]["output_token_logprobs"] == together["meta_info"]["output_token_logprobs"]


@pytest.mark.slow
def test_over_tensor_and_pipeline_ranks(tiny, folders):
    names = [*folders, None, "later", "all"]
    with ranked(tiny, tp_size=2, pp_size=2, lora_paths=folders, max_loras_per_batch=2) as engine:
        engine.load_lora_adapter("later", folders["patterns"])
        results = engine.generate(None, fixed(8), input_ids=PROMPTS, lora_path=names, return_logprob=True)
    for prompt, name, result in zip(PROMPTS, names, results, strict=True):
        assert_peft(tiny, (folders | {"later": folders["patterns"]}).get(name), prompt, result)


def test_handed_over_from_a_prefill_engine(tiny, folders):
    with paired(tiny, lora_paths=folders, max_loras_per_batch=1) as pair:
        for name in "all", "late", None:
            result, _ = pair.generate(None, fixed(4), input_ids=PROMPTS[0], lora_path=name, return_logprob=True)
            assert_peft(tiny, folders.get(name), PROMPTS[0], result)
        assert pair.decode.stats()["cache_tiers"]["peer"]["bytes_read"]


def save_gpt2(folder):
    torch.manual_seed(0)
    sizes = {"n_embd": 48, "n_head": 4, "n_layer": 2, "vocab_size": 264, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, initializer_range=0.2)).save_pretrained(folder)
    return str(folder)


FAMILIES = {
    "transposed and fused": (save_gpt2, {"fan_in_fan_out": True, "rank_pattern": {"attn.c_proj": 2}}),
    "fused": (lambda folder: save_tiny(folder, "Phi3", pad_token_id=0), {}),
    "one module in two layers of ours": (lambda folder: save_hybrid(folder, "Qwen3_5"), {}),
    "latent": (save_deepseek, {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_other_layouts_of_weights(family, tmp_path):
    save, settings = FAMILIES[family]
    base = save(tmp_path / "base")
    own = {"own": save_adapter(tmp_path / "own", base, **settings)}
    assert_mixed_batch(Bench(base, lora_paths=own), base, own, PROMPTS[2:5], tokens=4)


def test_embeddings_of_bert(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 40}
    config = transformers.BertConfig(**sizes, vocab_size=264, initializer_range=0.2)
    transformers.BertModel(config).save_pretrained(base := str(tmp_path / "base"))
    own = save_adapter(tmp_path / "own", base, kind="AutoModel", target_modules=["query", "value", "output.dense"])
    with tritium.Engine(base, device="cpu", lora_paths={"own": own}) as engine:
        found = engine.encode(input_ids=[PROMPTS[2]] * 2, lora_path=[None, "own"], return_pooled_hidden_states=True)
    plain, got = (torch.tensor(each["pooled_hidden_state"]) for each in found)
    want = adapted(base, own, "AutoModel")(torch.tensor([PROMPTS[2]])).last_hidden_state[0, 0]
    assert (got - want).abs().max() < TOLERANCE < (plain - want).abs().max() / 100
