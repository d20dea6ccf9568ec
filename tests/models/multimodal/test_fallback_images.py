"""A vision-language model without a native file takes images as transformers does, or says why it cannot."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import tritium
from support import EOS, Bench, byte_tokenizer, fixed
from support.media import SPECIAL_BANNED, assert_matches, marks, picture, plain, processed
from tritium.engine.frontend.arguments import Arguments
from tritium.errors import InputError
from tritium.models.choice import choose_model
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.multimodal.processors import load_without_video_processor

TEXT = {
    "vocab_size": 384,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 400,
    "bos_token_id": None,
    "eos_token_id": EOS,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
SQUARE = {"height": 16, "width": 16}
CLIP = {"size": {"shortest_edge": 16}, "crop_size": SQUARE}
LLAVA = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
GRID = [[16, 32], [32, 16], [32, 32]]
TILES = {"image_processor_type": "GotOcr2ImageProcessor", "size": SQUARE, "max_patches": 3, "crop_to_patches": True}
# For each family: the changes to its config, its image processor's settings, and its processor's.
FAMILIES = {
    "Llava": ({}, {"image_processor_type": "CLIPImageProcessor", **CLIP}, LLAVA),
    "LlavaNext": (
        {"image_grid_pinpoints": GRID, "vision_feature_layer": [-3, -1]},
        {"image_processor_type": "LlavaNextImageProcessor", "image_grid_pinpoints": GRID, **CLIP},
        LLAVA,
    ),
    "InternVL": ({}, TILES, {"image_seq_length": 4}),
    "AyaVision": ({"alignment_intermediate_size": 24}, TILES, {"img_size": 16, "patch_size": 8}),
}
NAMED_TOKENS = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": "<image>",
    "video_token": "<video>",
}
AYA_TOKENS = ["<|START_OF_IMG|>", "<|END_OF_IMG|>", "<|IMG_PATCH|>", "TILE", "TILE_GLOBAL"]
CASES = [
    ("Look: <image>\nWhat is it?", [picture(0)]),
    ("Look: <image>\nWhose is it?", [picture(0)]),
    ("Look: <image>\nWhat is it?", [picture(1, 20, 45)]),
    ("<image> and <image>", [picture(1, 20, 45), picture(0)]),
    ("Look: no media", []),
]


def save_model(folder, family, **processor_changes):
    changes, image_processor, processor = FAMILIES[family]
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.add_tokens([*NAMED_TOKENS.values(), *AYA_TOKENS], special_tokens=True)
    tokenizer.save_pretrained(folder)
    files = {
        "tokenizer_config.json": json.loads(Path(folder, "tokenizer_config.json").read_text()) | NAMED_TOKENS,
        "preprocessor_config.json": image_processor,
        "processor_config.json": processor | processor_changes,
    }
    for name, content in files.items():
        Path(folder, name).write_text(json.dumps(content))

    model_class = getattr(transformers, f"{family}ForConditionalGeneration")
    config = model_class.config_class(text_config=dict(TEXT), vision_config=dict(VISION), **changes)
    config.image_token_id = tokenizer.convert_tokens_to_ids("<|IMG_PATCH|>" if family == "AyaVision" else "<image>")
    model = model_class(config)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.normal_("norm" in name and name.endswith("weight"), 0.2, generator=generator)
    model.save_pretrained(folder)
    return str(folder)


def transformers_inputs(path, family, text, images):
    processor = load_without_video_processor(getattr(transformers, f"{family}Processor"), Checkpoint(path))
    return dict(processor(text=[text], images=images or None, return_tensors="pt"))


def run_cases(bench):
    jobs = []
    for text, images in CASES:
        arguments = Arguments(text, plain(4), return_logprob=True, image_data=images)
        jobs += map(bench.start, bench.input_processor.jobs(arguments, stream=False))
    bench.finish()
    assert bench.core.stats()["encoder_runs"] == 2
    return [bench.results[job] for job in jobs]


@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize("family", FAMILIES)
def test_images_cut_by_chunks_and_cached_equal_transformers(tmp_path, family):
    path = save_model(tmp_path, family)
    bench = Bench(path, chunked_prefill_size=7, record=True)
    results = run_cases(bench)
    for (text, images), result in zip(CASES, results, strict=True):
        assert_matches(path, transformers_inputs(path, family, text, images), result, SPECIAL_BANNED)
    assert results[1]["meta_info"]["cached_tokens"] >= 12 > results[2]["meta_info"]["cached_tokens"]
    assert bench.core.stats()["graph_replays"]


@pytest.mark.slow
def test_a_native_family_forced_through_transformers_keeps_its_images(tiny_family):
    path = tiny_family("SmolVLM")
    results = run_cases(Bench(path, model_impl="transformers", chunked_prefill_size=40))
    for (text, images), result in zip(CASES, results, strict=True):
        assert_matches(path, processed(path, text, images), result, SPECIAL_BANNED)


@pytest.mark.slow
@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("option", ["tp_size", "pp_size"])
def test_ranks(tmp_path, option):
    path = save_model(tmp_path, "LlavaNext")
    text, images = CASES[3]
    options = {"max_total_tokens": 512, "max_running_requests": 2, "logprobs_mode": "raw", option: 2}
    with tritium.Engine(path, device="cpu", **options) as engine:
        result = engine.generate(text, plain(3), image_data=images, return_logprob=True)
    assert_matches(path, transformers_inputs(path, "LlavaNext", text, images), result, SPECIAL_BANNED)


@pytest.mark.slow
@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize(
    ("family", "reason"),
    [("Qwen2VL", "positions depend on the images"), ("Qwen3VL", "deep-stacked"), ("Gemma3", "mask depends")],
)
def test_images_that_reach_further_than_the_embeddings_are_refused(tiny_family, family, reason):
    bench = Bench(tiny_family(family), model_impl="transformers")
    with pytest.raises(InputError, match=f"takes only text through transformers' code: .*{reason}"):
        bench.input_processor.jobs(Arguments(marks(family)["image"], fixed(1), image_data=picture(0)), stream=False)


def test_a_processor_that_disagrees_with_the_encoder_costs_only_the_images(tmp_path):
    choice = choose_model(Checkpoint(save_model(tmp_path, "Llava", num_additional_image_tokens=0)))
    assert choice.family.losses.images == "its processor gives an image 15 tokens, and its encoder 16"
