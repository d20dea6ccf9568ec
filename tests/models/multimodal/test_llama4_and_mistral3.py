"""Images in Llama 4 and Mistral 3, whose processors in transformers need torchvision, and Mistral's checkpoints."""

import base64
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import save_file

from support import Bench, assert_oracle, byte_tokenizer, fixed, prompt_of, save_tiny
from support.media import SPECIAL_BANNED, assert_matches, picture, plain, submit
from support.quantised import matrices_of, pair, tensors_of
from tritium import InputError
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.multimodal.llama4_processor import Llama4Processor
from tritium.models.multimodal.pixtral_processor import PixtralProcessor
from tritium.models.tiny import tiny_network
from tritium.perf.verify.media import shrink_tower

SPECIAL = "[IMG] [IMG_BREAK] [IMG_END] <|patch|> <|image|> <|image_start|> <|image_end|>".split()  # noqa: SIM905
SPECIAL += ["<|tile_x_separator|>", "<|tile_y_separator|>"]
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 16.0, "original_max_position_embeddings": 10}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
TEXT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
TEXT["max_position_embeddings"] = 160


def save_model(folder, family, image_token, image_settings, **text_settings):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.save_pretrained(folder)
    architecture = f"{family}ForConditionalGeneration"
    settings = {"architectures": [architecture], "text_config": TEXT | text_settings, "tie_word_embeddings": False}
    settings["image_token_index"] = tokenizer.convert_tokens_to_ids(image_token)
    getattr(transformers, architecture).config_class(**settings).save_pretrained(folder)
    checkpoint = Checkpoint(str(folder))
    _, network = tiny_network(checkpoint, checkpoint.config(), "whole", shrink_tower)
    network.save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(image_settings))
    return str(folder)


def save_llama4(folder):
    image_settings = {"size": {"height": 32, "width": 32}, "max_patches": 4}
    return save_model(folder, "Llama4", "<|patch|>", image_settings, no_rope_layers=[1, 0], max_position_embeddings=512)


def save_mistral3(folder, **text_settings):
    text_settings = text_settings or {"model_type": "ministral3", "rope_parameters": YARN}
    return save_model(folder, "Mistral3", "[IMG]", {"size": {"longest_edge": 32}}, **text_settings)


@pytest.fixture(scope="module")
def mistral3(tmp_path_factory):
    return save_mistral3(tmp_path_factory.mktemp("mistral3"))


def processor_of(path, processor_class):
    checkpoint = Checkpoint(path)
    return processor_class(checkpoint, checkpoint.config(), 512)


def assert_images_match(path, processor, prompts, batch):
    """`batch` makes transformers' inputs from the tiles or images of a prompt."""
    placeholder = processor.placeholder("image")
    bench = Bench(path, chunked_prefill_size=13)
    jobs = [submit(bench, text.replace("@", placeholder), plain(4), image_data=images) for text, images in prompts]
    bench.finish()
    for (text, images), job in zip(prompts, jobs, strict=True):
        items = [processor.image(image) for image in images]
        expanded = text.replace("@", "{}").format(*(item.text for item in items))
        ids = Checkpoint(path).tokenizer()(expanded, return_tensors="pt")["input_ids"]
        pixels = [part.inputs["pixel_values"].float() for item in items for part in item.parts]
        assert_matches(path, {"input_ids": ids, **batch(pixels)}, bench.results[job], SPECIAL_BANNED)


def test_llama4_with_tiled_and_single_images_matches_transformers(tmp_path):
    path = save_llama4(tmp_path)
    prompts = [("Look: @ and @?", [picture(0), picture(1, 9, 20)]), ("Look: @!", [picture(2, 20, 90)])]
    processor = processor_of(path, Llama4Processor)
    assert_images_match(path, processor, prompts, lambda tiles: {"pixel_values": torch.cat(tiles)})


def padded_images(images):
    sizes = torch.tensor([image.shape[2:] for image in images])
    pixels = torch.zeros(len(images), 3, *sizes.amax(0).tolist())
    for padded, image in zip(pixels, images, strict=True):
        padded[:, : image.shape[2], : image.shape[3]] = image[0]
    return {"pixel_values": pixels, "image_sizes": sizes}


@pytest.mark.parametrize("text_type", ["ministral3", pytest.param("mistral", marks=pytest.mark.slow)])
def test_mistral3_with_images_of_any_shape_matches_transformers(mistral3, tmp_path, text_type):
    path = mistral3 if text_type == "ministral3" else save_mistral3(tmp_path, model_type="mistral", sliding_window=None)
    prompts = [("Look: @ and @?", [picture(0), picture(1, 9, 20)]), ("One token each: @@", [picture(2, 5, 5)] * 2)]
    assert_images_match(path, processor_of(path, PixtralProcessor), prompts, padded_images)


def test_pixtral_breaks_rows_and_refuses_an_image_without_any(mistral3):
    processor = processor_of(mistral3, PixtralProcessor)
    assert processor.image(picture(0, 64, 30)).text == "[IMG]" * 4 + "[IMG_BREAK]" + "[IMG]" * 4 + "[IMG_END]"
    with pytest.raises(InputError, match="900x2"):
        processor.image(picture(0, 900, 2))


def fingerprint(tiles):
    """Return a number that depends on every pixel and on its place."""
    return float(tiles.double().flatten() @ torch.arange(tiles.numel()).double().cos())


# What transformers 5.17's Llama4Processor gave with torchvision 0.26, at the published sizes.
@pytest.mark.parametrize(
    ("width", "height", "rows", "columns", "expected"),
    [(50, 34, 1, 1, 5.0777), (337, 336, 1, 2, 0.2571), (300, 1000, 3, 1, -1.6537), (2000, 1500, 3, 4, 14.097)],
)
def test_llama4_s_tiles_are_those_of_transformers(tmp_path, width, height, rows, columns, expected):
    Path(tmp_path, "config.json").write_text('{"architectures": ["A"], "model_type": "llama4"}')
    config = SimpleNamespace(vision_config=SimpleNamespace(image_size=336, patch_size=14, pixel_shuffle_ratio=0.5))
    processed = Llama4Processor(Checkpoint(str(tmp_path)), config, 8192).image(picture(0, width, height))
    tiles = torch.cat([part.inputs["pixel_values"] for part in processed.parts])
    assert processed.text.count("<|tile_y_separator|>") == (rows if rows * columns > 1 else 0)
    assert processed.text.count("<|tile_x_separator|>") == rows * (columns - 1)
    assert processed.text.count("<|patch|>") == 144 * len(tiles)
    assert fingerprint(tiles) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("changes", [{}, {"sliding_window": 9}])
def test_ministral3_matches_transformers_past_its_original_context(tmp_path, changes):
    path = save_tiny(tmp_path, "Ministral3", rope_parameters=YARN, **changes)
    (result,) = Bench(path, chunked_prefill_size=16, record=True).run([prompt_of(35)], fixed(8), logprob_start_len=0)
    assert_oracle(path, prompt_of(35), result)


def test_mistral_s_static_fp8_loads_beside_its_consolidated_file(mistral3, tmp_path):
    quantised = {}
    floats = {}
    for name, weight in tensors_of(mistral3).items():
        if name.startswith("language_model.model.layers.") and name.endswith("_proj.weight"):
            scale = (weight.abs().max() / 440).bfloat16()
            codes = (weight / scale).to(torch.float8_e4m3fn)
            activation_scale = torch.tensor(0.03125).bfloat16()
            quantised |= {name: codes, f"{name}_scale_inv": scale}
            quantised[name.replace(".weight", ".activation_scale")] = activation_scale
            floats[name] = codes.float() * scale.float()
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None, "dequantize": False}
    scheme["modules_to_not_convert"] = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    path, twin = pair(tmp_path, mistral3, quantised, floats, scheme)
    save_file({"tok_embeddings.weight": torch.zeros(2, 2)}, Path(path, "consolidated.safetensors"))

    matrices = matrices_of(path)
    assert len(matrices) == 14 and {matrix.activations.scale for matrix in matrices.values()} == {0.03125}
    (result,) = Bench(path).run([prompt_of(23)], plain(4))
    assert_matches(twin, {"input_ids": torch.tensor([prompt_of(23)])}, result, SPECIAL_BANNED)


def test_a_folder_with_only_tekken_json_begins_a_text_with_bos(tmp_path):
    Path(tmp_path, "config.json").write_text('{"architectures": ["A"], "model_type": "mistral3"}')
    pieces = [*(bytes([byte]) for byte in range(256)), b"ab"]
    special = ["<unk>", "<s>", "</s>", "[IMG]"]
    tekken = {
        "config": {"pattern": r"\p{L}+|.", "default_vocab_size": 261, "default_num_special_tokens": 4},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)],
        "special_tokens": [{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(special)],
    }
    Path(tmp_path, "tekken.json").write_text(json.dumps(tekken))
    tokenizer = Checkpoint(str(tmp_path)).tokenizer()
    assert tokenizer.encode("ab[IMG]c") == [1, 4 + 256, 3, 4 + ord("c")]
    assert tokenizer.eos_token_id == 2
