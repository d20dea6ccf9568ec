"""Qwen3-VL-MoE, whose published checkpoints stack their experts the other way round than transformers saves them."""

import pytest
import torch
from einops import reduce, repeat

from support import Bench, assert_same, fixed, prompt_of
from support.media import (
    SPECIAL_BANNED,
    assert_matches,
    marks,
    network,
    picture,
    plain,
    processed,
    save_family,
    submit,
    video_inputs,
)
from support.quantised import copy_with, forms_of, tensors_of
from support.ranks import ranked

FAMILY = "Qwen3VLMoe"
BLOCK = 32


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Its `gate_up_proj` is square, so that only `down_proj` shows the orientation."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
    text = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "moe_intermediate_size": 64}
    text |= {"num_hidden_layers": 2, "rope_parameters": rope}
    return save_family(tmp_path_factory.mktemp("saved"), FAMILY, text_config=text)


def published_experts(path):
    """Return the stacked experts as [experts, inputs, outputs]."""
    weights = network(path).state_dict()
    return {name: weight.mT for name, weight in weights.items() if ".experts." in name}


def save_fp8_experts(path, folder):
    """Write published experts in FP8 blocks, and a twin that has their values as transformers holds them."""
    quantised = {}
    floats = {}
    for name, weight in published_experts(path).items():
        scales = reduce(weight.abs(), "e (i bi) (o bo) -> e i o", "max", bi=BLOCK, bo=BLOCK) / 448
        spread = repeat(scales, "e i o -> e (i bi) (o bo)", bi=BLOCK, bo=BLOCK)
        codes = (weight / spread).to(torch.float8_e4m3fn)
        quantised |= {name: codes, f"{name}_scale_inv": scales}
        floats[name] = (codes.float() * spread).mT
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    fp8 = copy_with(path, folder / "fp8", tensors_of(path) | quantised, quantization_config=scheme)
    return fp8, copy_with(path, folder / "twin", tensors_of(path) | floats)


@pytest.mark.parametrize("layout", ["saved", "published"])
def test_images_and_video_match_transformers_in_either_orientation(saved, tmp_path, layout):
    path = saved if layout == "saved" else copy_with(saved, tmp_path, tensors_of(saved) | published_experts(saved))
    bench = Bench(path, chunked_prefill_size=13)
    image_text = f"Look: {marks(FAMILY)['image']}?"
    frames = [picture(seed, 48, 32) for seed in range(5)]
    image = submit(bench, image_text, plain(4), image_data=picture(0))
    video = submit(bench, f"See {marks(FAMILY)['video']} Why?", plain(4), video_data={"video": frames, "fps": 0.9})
    bench.finish()
    assert_matches(saved, processed(saved, image_text, [picture(0)]), bench.results[image], SPECIAL_BANNED)
    inputs = video_inputs(saved, FAMILY, frames, [0, 1, 2, 3, 4, 4], 0.9, 5, (32, 24))
    assert_matches(saved, inputs, bench.results[video], SPECIAL_BANNED)


def test_published_fp8_experts_equal_their_dequantised_twin(saved, tmp_path):
    fp8, twin = save_fp8_experts(saved, tmp_path)
    bench = Bench(fp8)
    assert {form.kind for form in forms_of(bench).values()} == {"fp8"}
    assert_same(bench.run([prompt_of(9)], fixed(4)), Bench(twin).run([prompt_of(9)], fixed(4)))


@pytest.mark.sweep(sample=2, group="families on ranks")
@pytest.mark.slow
def test_ranks_read_their_parts_of_published_fp8_experts(saved, tmp_path):
    fp8, twin = save_fp8_experts(saved, tmp_path)
    with ranked(fp8, tp_size=2) as engine:
        result = engine.generate(None, fixed(4), input_ids=prompt_of(9), return_logprob=True)
    assert_matches(twin, {"input_ids": torch.tensor([prompt_of(9)])}, result)
