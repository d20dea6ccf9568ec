"""Gemma 4 gives transformers' answers: dense, with experts, with per-layer inputs and shared caches, and for images."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

import tritium
from support import CONTEXT, EOS, Bench, assert_oracle, byte_tokenizer, fixed, prompt_of
from support.drafts import draft_at_random
from support.lora import assert_mixed_batch, save_adapter
from support.media import SPECIAL_BANNED, assert_matches, picture, plain
from support.quantised import copy_with, forms_of, pair, tensors_of
from tritium.engine.frontend.arguments import Arguments
from tritium.errors import InputError
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.multimodal.processors import load_without_video_processor

SLIDING, FULL = "sliding_attention", "full_attention"
TEXT = {
    "vocab_size": 384,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 11,
    "max_position_embeddings": 2 * CONTEXT,
    "final_logit_softcapping": 4.0,
    "eos_token_id": EOS,
}
LARGE = {
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
}
KINDS = {
    "dense": LARGE,
    "experts": LARGE | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "small": {
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 384,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "patch_size": 2,
    "position_embedding_size": 128,
}
TOKENS = {
    "boi_token": "<|image>",
    "image_token": "<|image|>",
    "eoi_token": "<image|>",
    "boa_token": "<|audio>",
    "audio_token": "<|audio|>",
    "eoa_token": "<audio|>",
}
PROMPTS = [prompt_of(29), prompt_of(29)[:21] + prompt_of(6, 1), prompt_of(3, 2)]


def save_randomised(model, folder):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith(("_min", "_max")):  # the bounds of the vision encoder's linear layers
            tensor.fill_(-1.5 if name.endswith("_min") else 1.5)
        else:
            mean = 0.4 if "q_norm" in name else float(bool(re.search("norm|scal", name)))
            tensor.normal_(mean, 0.2, generator=generator)
    model.save_pretrained(folder)
    return str(folder)


def save_text_model(folder, kind):
    byte_tokenizer().save_pretrained(folder)
    return save_randomised(transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**TEXT | KINDS[kind])), folder)


def save_vision_model(folder, kind):
    """The small models clip their encoder's products, and the large ones standardise its output."""
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.add_tokens(list(TOKENS.values()), special_tokens=True)
    tokenizer.save_pretrained(folder)
    tokenizer_file = Path(folder, "tokenizer_config.json")
    tokenizer_file.write_text(json.dumps(json.loads(tokenizer_file.read_text()) | TOKENS))
    image_processor = {
        "image_processor_type": "Gemma4ImageProcessor",
        "patch_size": VISION["patch_size"],
        "max_soft_tokens": 70,
    }
    Path(folder, "processor_config.json").write_text(json.dumps({"image_processor": image_processor}))
    config = transformers.Gemma4Config(
        text_config=TEXT | KINDS[kind],
        vision_config=VISION | {"use_clipped_linears": kind == "small", "standardize": kind != "small"},
        image_token_id=tokenizer.convert_tokens_to_ids(TOKENS["image_token"]),
        audio_token_id=tokenizer.convert_tokens_to_ids(TOKENS["audio_token"]),
        video_token_id=380,
        vision_soft_tokens_per_image=70,
    )
    return save_randomised(transformers.Gemma4ForConditionalGeneration(config), folder)


@pytest.fixture(scope="module")
def text_models(tmp_path_factory):
    return {kind: save_text_model(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


@pytest.fixture(scope="module")
def vision_models(tmp_path_factory):
    return {kind: save_vision_model(tmp_path_factory.mktemp(kind), kind) for kind in ("experts", "small")}


def assert_runs(path, twin=None, num_tokens=6, **options):
    bench = Bench(path, **options)
    for prompt, result in zip(PROMPTS, bench.run(PROMPTS, fixed(num_tokens)), strict=True):
        assert_oracle(twin or path, prompt, result)
    return bench


@pytest.mark.parametrize("kind", KINDS)
def test_chunks_prefix_hits_and_graphs_equal_transformers(text_models, kind):
    bench = assert_runs(text_models[kind], chunked_prefill_size=8, record=True, max_running_requests=2)
    (again,) = bench.run(PROMPTS[:1], fixed(3))
    assert_oracle(text_models[kind], PROMPTS[0], again)
    assert again["meta_info"]["cached_tokens"] and bench.core.stats()["graph_replays"]


def transformers_inputs(path, text, images):
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    if not images:
        return dict(tokenizer([text], return_tensors="pt"))
    try:
        processor = load_without_video_processor(transformers.Gemma4Processor, Checkpoint(path), hears=False)
        return dict(processor(text=[text], images=[images], return_tensors="pt"))
    except ModuleNotFoundError:  # transformers 5.17 needs torchvision for it
        inputs = dict(Gemma4ImageProcessorPil.from_pretrained(path)(images, return_tensors="pt"))
    counts = iter(inputs.pop("num_soft_tokens_per_image").tolist())
    text = re.sub(re.escape("<|image|>"), lambda match: f"<|image>{match[0] * next(counts)}<image|>", text)
    ids = tokenizer([text], return_tensors="pt")["input_ids"]
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == tokenizer.image_token_id).long()}


@pytest.mark.parametrize("kind", ["experts", "small"])
def test_images_equal_transformers(vision_models, kind):
    path = vision_models[kind]
    cases = [
        ("Look: <|image|> What is it?", [picture(0)]),
        ("<|image|><|image|>?", [picture(1, 20, 90), picture(0)]),
        ("A stray <|audio|> token", []),
    ]
    bench = Bench(path, chunked_prefill_size=16)
    jobs = []
    for text, images in cases:
        arguments = Arguments(text, plain(4), return_logprob=True, image_data=images)
        jobs += map(bench.start, bench.input_processor.jobs(arguments, stream=False))
    bench.finish()
    for (text, images), job in zip(cases, jobs, strict=True):
        assert_matches(path, transformers_inputs(path, text, images), bench.results[job], SPECIAL_BANNED)
    assert bench.core.stats()["encoder_runs"] == 2


def test_a_small_model_caches_only_the_layers_with_keys_and_skips_what_it_never_runs(vision_models, tmp_path):
    path = vision_models["small"]
    never_run = [
        "model.language_model.layers.3.self_attn.k_proj.weight",
        "model.language_model.layers.4.self_attn.k_norm.weight",
        "model.audio_tower.output_proj.bias",
        "model.embed_audio.embedding_projection.weight",
    ]
    published = copy_with(path, tmp_path, tensors_of(path) | dict.fromkeys(never_run, torch.ones(2)), audio_config={})
    bench = assert_runs(published, path)
    assert len(bench.core.runner.model.layer_groups) == 3
    with pytest.raises(InputError, match="input_embeds needs a native model file whose layers do not read token ids"):
        bench.submit(None, fixed(1), input_embeds=torch.zeros(3, TEXT["hidden_size"]))


def test_a_config_without_a_vision_encoder_runs_text(vision_models, tmp_path):
    path = vision_models["small"]
    text_tensors = {name: tensor for name, tensor in tensors_of(path).items() if "vision" not in name}
    bench = assert_runs(copy_with(path, tmp_path, text_tensors, vision_config=None), path)
    with pytest.raises(InputError, match="has no vision encoder"):
        bench.input_processor.jobs(Arguments("<|image|>", fixed(1), image_data=picture(0)), stream=False)


def test_an_image_budget_above_the_config_s_is_refused(vision_models):
    bench = Bench(vision_models["experts"], json_model_override_args={"vision_soft_tokens_per_image": 40})
    with pytest.raises(InputError, match="set vision_soft_tokens_per_image to 70"):
        bench.input_processor.jobs(Arguments("<|image|>", fixed(1), image_data=picture(0)), stream=False)


def random_nvfp4(name, shape, generator):
    """Return ModelOpt's tensors for a random weight, and its values."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.randint(16, shape, generator=generator)
    scales = torch.randint(2, 8, (shape[0], shape[1] // 16), generator=generator).float()
    stored = {
        f"{name}.weight": (codes[:, ::2] | codes[:, 1::2] << 4).byte(),
        f"{name}.weight_scale": scales.to(torch.float8_e4m3fn),
        f"{name}.weight_scale_2": torch.tensor(1 / 64),
        f"{name}.input_scale": torch.tensor(0.1),
    }
    return stored, torch.cat([magnitudes, -magnitudes])[codes] * scales.repeat_interleave(16, 1) / 64


def test_nvfp4_experts_stored_one_by_one_equal_their_dequantised_twin(vision_models, tmp_path):
    generator = torch.Generator().manual_seed(0)
    quantised, floats, excluded = {}, {}, ["lm_head", "model.embed_vision*", "model.vision_tower*"]
    for layer in ("model.language_model.layers.0", "model.language_model.layers.1"):
        excluded += [f"{layer}.{module}*" for module in ("mlp", "router", "self_attn")]
        weights = {"gate_proj": [], "up_proj": [], "down_proj": []}
        for expert in range(4):
            for projection, values in weights.items():
                stored, weight = random_nvfp4(f"{layer}.experts.{expert}.{projection}", (32, 32), generator)
                quantised |= stored
                values.append(weight)
        gate, up, down = map(torch.stack, weights.values())
        floats |= {f"{layer}.experts.gate_up_proj": torch.cat([gate, up], 1), f"{layer}.experts.down_proj": down}
    scheme = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": excluded}
    path, twin = pair(tmp_path, vision_models["experts"], quantised, floats, scheme)
    forms = forms_of(assert_runs(path, twin))
    assert len(forms) == 4
    assert forms_of(Bench(path, load_format="dummy")) == forms


@pytest.mark.parametrize("kind", ["experts", "small"])
def test_a_model_accepts_all_of_its_own_drafts(text_models, kind):
    path = text_models[kind]
    bench = draft_at_random(Bench(path, speculative_algorithm="STANDALONE", speculative_draft_model_path=path), 0)
    assert_oracle(path, PROMPTS[0], bench.run(PROMPTS[:1], fixed(12))[0])
    stats = bench.core.stats()
    assert stats["accepted_tokens"] == stats["drafted_tokens"] > 0


@pytest.mark.parametrize("kind", ["dense", "small"])
def test_an_adapter_equals_peft(text_models, tmp_path, kind):
    path = text_models[kind]
    projections = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    folders = {"adapter": save_adapter(tmp_path, path, target_modules=projections)}
    assert_mixed_batch(Bench(path, lora_paths=folders), path, folders, PROMPTS, tokens=3)


@pytest.mark.sweep(sample=2, group="families on Triton")
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["experts", "small"])
def test_triton_kernels(text_models, kind):
    bench = Bench(text_models[kind], kernel_backend="triton", chunked_prefill_size=16, max_running_requests=1)
    assert_oracle(text_models[kind], prompt_of(14), bench.run([prompt_of(14)], fixed(2))[0])


@pytest.mark.sweep(sample=2, group="families on ranks")
@pytest.mark.slow
@pytest.mark.parametrize(("kind", "option"), [("experts", "tp_size"), ("small", "tp_size"), ("dense", "pp_size")])
def test_ranks(text_models, kind, option):
    path = text_models[kind]
    with tritium.Engine(path, device="cpu", max_total_tokens=256, max_running_requests=4, **{option: 2}) as engine:
        assert_oracle(path, PROMPTS[0], engine.generate(None, fixed(4), input_ids=PROMPTS[0], return_logprob=True))
