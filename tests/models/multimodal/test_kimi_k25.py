"""Kimi K2.5, from a checkpoint in Moonshot's spelling, against transformers."""

import json
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import tritium
from support import Bench, assert_same, fixed, prompt_of
from support.kimi import IDS, IMAGE, NUM_RANKS, save_kimi_tokenizer
from support.latent import SIZES
from support.media import assert_matches, picture
from support.quantised import copy_with, forms_of, matrices_of, tensors_of
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.multimodal.kimi_vision import KimiK25Processor

PATCH = 4
TEXT = SIZES | {"hidden_size": 32, "intermediate_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 2}
TEXT |= {"vocab_size": NUM_RANKS + 256, "max_position_embeddings": 256, "n_routed_experts": 4}
VISION = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
POSITIONS = {"pos_emb_height": 5, "pos_emb_width": 5}
PROCESSING = {
    "in_patch_limit": 30,
    "patch_limit_on_one_side": 12,
    "image_mean": [0.5, 0.4, 0.3],
    "image_std": [0.5] * 3,
}
# The width and height of an image, and of the same image within those limits.
RESIZED = {(13, 18): (13, 18), (50, 34): (27, 19), (9, 90): (4, 48)}
NO_MEDIA = {"logit_bias": {IDS["<|media_pad|>"]: -np.inf}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The model as transformers saves it."""
    folder = tmp_path_factory.mktemp("saved")
    config = transformers.Kimi_K25Config(
        text_config=TEXT | {"model_type": "deepseek_v3"},
        vision_config=VISION | POSITIONS | {"patch_size": PATCH},
        projection_hidden_size=16,
        image_token_id=IDS["<|media_pad|>"],
        tie_word_embeddings=False,
    )
    model = transformers.Kimi_K25ForConditionalGeneration(config)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.normal_("norm" in name, 0.2, generator=generator)
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def published(saved, tmp_path_factory):
    """The same model with Moonshot's config, tensor names, tokenizer and processor settings."""
    folder = tmp_path_factory.mktemp("published")
    tensors = {name.replace("model.blocks.", "model.layers."): tensor for name, tensor in tensors_of(saved).items()}
    expected_names = "vision_tower.encoder.blocks.0.wqkv.bias", "vision_tower.patch_embed.pos_emb.weight"
    expected_names += "mm_projector.proj.2.weight", "language_model.model.layers.1.mlp.experts.3.up_proj.weight"
    assert set(expected_names) < set(tensors)
    copy_with(saved, folder, tensors)
    vision = {f"vt_{name}": size for name, size in VISION.items()}
    vision |= {f"init_{name}": size for name, size in POSITIONS.items()}
    vision |= {"patch_size": PATCH, "mm_hidden_size": 16, "_attn_implementation": "flash_attention_2", "model_type": ""}
    settings = {"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25", "vision_config": vision}
    settings |= {"text_config": TEXT | {"model_type": "kimi_k2"}, "media_placeholder_token_id": IDS["<|media_pad|>"]}
    (folder / "config.json").write_text(json.dumps(settings | {"tie_word_embeddings": False}))
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": PROCESSING}))
    save_kimi_tokenizer(folder)
    return str(folder)


def patches_of(image):
    """Cut an image into patches one by one, after padding it to whole tokens of two by two patches."""
    pixels = np.array(image.resize(RESIZED[image.size], Image.Resampling.BICUBIC))
    pixels = np.pad(pixels, [(0, -size % (2 * PATCH)) for size in pixels.shape[:2]] + [(0, 0)])
    pixels = (pixels / 255 - PROCESSING["image_mean"]) / PROCESSING["image_std"]
    rows, columns = (range(0, size, PATCH) for size in pixels.shape[:2])
    patches = [pixels[y : y + PATCH, x : x + PATCH].transpose(2, 0, 1) for y in rows for x in columns]
    return torch.tensor(np.array(patches)).float(), [1, len(rows), len(columns)]


def test_a_chat_with_images_of_any_size_gets_transformers_answer(saved, published):
    images = [picture(seed, *size) for seed, size in enumerate(RESIZED)]
    content = [{"type": "text", "text": "这是什么?"}, *({"type": "image", "image": image} for image in images)]
    options = {"device": "cpu", "max_total_tokens": 256, "chunked_prefill_size": 16, "logprobs_mode": "raw"}
    with tritium.Engine(published, **options) as engine:
        messages = [{"role": "user", "content": content}]
        result = engine.generate(None, fixed(4, **NO_MEDIA), messages=messages, return_logprob=True)
        tokenizer = engine.tokenizer

    patches, grids = zip(*map(patches_of, images), strict=True)
    expanded = "".join(IMAGE.replace("<|media_pad|>", "<|media_pad|>" * (len(image) // 4)) for image in patches)
    prompt = f"<|im_user|>user<|im_middle|>这是什么?{expanded}<|im_end|><|im_assistant|>assistant<|im_middle|>"
    inputs = {"pixel_values": torch.cat(patches), "image_grid_thw": torch.tensor(grids)}
    inputs["input_ids"] = torch.tensor([tokenizer.encode(prompt)])
    assert_matches(saved, inputs, result, banned=[[IDS["<|media_pad|>"]]] * 2)


def test_the_processor_reads_its_settings_as_transformers_saves_them(published, tmp_path):
    shutil.copytree(published, tmp_path, dirs_exist_ok=True)
    settings = {"max_patches": 30, "size": {"max_height": 12, "max_width": 12}}
    settings |= {name: PROCESSING[name] for name in ("image_mean", "image_std")}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    checkpoint = Checkpoint(str(tmp_path))
    processor = KimiK25Processor(checkpoint, checkpoint.config(), 256)
    for size in RESIZED:
        (part,) = processor.image(picture(0, *size)).parts
        torch.testing.assert_close(part.inputs["pixel_values"], patches_of(picture(0, *size))[0])


def published_quantisation(name):
    folder = Path(find_spec("aiconfigurator_core").origin).with_name("model_configs")
    settings = json.loads((folder / f"{name}_config.json").read_text())
    return settings.get("quantization_config") or settings["text_config"]["quantization_config"]


def random_int4(weight, generator):
    """Return the tensors of a weight in compressed-tensors' int4, as that library packs them, and its values."""
    from compressed_tensors.compressors import pack_to_int32

    codes = torch.randint(-8, 8, weight.shape, generator=generator, dtype=torch.int8)
    scales = torch.randint(4, 16, (len(weight), weight.shape[1] // 32), generator=generator) / 256
    stored = {"_packed": pack_to_int32(codes, 4), "_scale": scales, "_shape": torch.tensor(weight.shape)}
    return stored, codes * scales.repeat_interleave(32, 1)


def random_nvfp4(weight, generator):
    """Return the tensors of a weight in ModelOpt's NVFP4, and its values."""
    codes = torch.randint(16, weight.shape, generator=generator)
    scales = torch.randint(4, 16, (len(weight), weight.shape[1] // 16), generator=generator).float()
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    stored = {"": (codes[:, ::2] | codes[:, 1::2] << 4).byte(), "_scale": scales.to(torch.float8_e4m3fn)}
    stored["_scale_2"] = torch.tensor(1 / 128)
    return stored, torch.cat([magnitudes, -magnitudes])[codes] * scales.repeat_interleave(16, 1) / 128


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "quantise"), [("moonshotai--Kimi-K2.5", random_int4), ("nvidia--Kimi-K2.6-NVFP4", random_nvfp4)]
)
def test_the_published_quantisations_equal_their_dequantised_twins(published, tmp_path, name, quantise):
    quantised, twin = tensors_of(published), tensors_of(published)
    generator = torch.Generator().manual_seed(0)
    for tensor_name in [tensor_name for tensor_name in twin if re.search(r"\.experts\.\d", tensor_name)]:
        stored, twin[tensor_name] = quantise(quantised.pop(tensor_name), generator)
        quantised |= {tensor_name + suffix: tensor for suffix, tensor in stored.items()}
    scheme = {"quantization_config": published_quantisation(name)}
    if quantise is random_int4:  # Moonshot has it in the text part of the config
        scheme = {"text_config": TEXT | {"model_type": "kimi_k2"} | scheme}
    path = copy_with(published, tmp_path / "quantised", quantised, **scheme)
    assert len(matrices_of(path)) == 12

    benches = Bench(path, activation_dtype="model"), Bench(copy_with(published, tmp_path / "twin", twin))
    assert_same(*(bench.run([prompt_of(9)], fixed(3)) for bench in benches))
    # With random weights, the config's lists alone say which modules are quantised.
    assert forms_of(Bench(path, load_format="dummy")).keys() == forms_of(benches[0]).keys() != set()
