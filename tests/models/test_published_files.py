"""Checkpoints whose files disagree, or use older spellings, load with their meaning or are refused by name."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from support import EOS, Bench, assert_oracle, fixed, prompt_of, save_tiny
from tritium import InputError
from tritium.models.loading.checkpoint import Checkpoint

INDEX = "model.safetensors.index.json"
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
ROPE = {"rope_type": "default", "rope_theta": 777.0, "mrope_section": [2, 3, 3], "mrope_interleaved": True}


@pytest.fixture
def folder(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "model"))


def update_json(path, **fields):
    before = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(before | fields))


def assert_answers_as_transformers(folder):
    prompt = prompt_of(9)
    (result,) = Bench(str(folder)).run([prompt], fixed(3))
    assert_oracle(str(folder), prompt, result)


@pytest.mark.parametrize("shards", ["gone", "stale"])
def test_a_single_file_comes_before_an_index_that_was_left_behind(tmp_path, shards):
    folder = Path(save_tiny(tmp_path / "model", shard_size="50KB", num_hidden_layers=1))
    if shards == "gone":
        for shard in folder.glob("model-*.safetensors"):
            shard.unlink()
    newer = Path(save_tiny(tmp_path / "newer"))
    for name in "config.json", "model.safetensors":
        shutil.copy(newer / name, folder)

    assert_answers_as_transformers(folder)
    assert "model.layers.1.mlp.up_proj.weight" in Checkpoint(str(folder)).tensor_names()


def test_an_index_that_lists_the_single_file_beside_another_counts(tmp_path):
    folder = Path(save_tiny(tmp_path))
    (folder / "mtp.safetensors").touch()
    update_json(folder / INDEX, weight_map={"a": "model.safetensors", "b": "mtp.safetensors"})
    assert [path.name for path in Checkpoint(str(folder)).weight_files()] == ["model.safetensors", "mtp.safetensors"]


def test_the_config_can_name_the_file_of_weights(tmp_path):
    folder = Path(save_tiny(tmp_path))
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    update_json(folder / "config.json", transformers_weights="other.safetensors")
    assert_answers_as_transformers(folder)


@pytest.mark.parametrize("token", [EOS, 7])
def test_generation_stops_at_the_end_token_of_the_tokenizer_and_of_the_generation_config(folder, token):
    update_json(folder / "generation_config.json", eos_token_id=7)
    (result,) = Bench(str(folder)).run([prompt_of(4)], {"max_new_tokens": 5, "logit_bias": {token: 100}})
    assert result["output_ids"] == [token]
    assert result["meta_info"]["finish_reason"]["type"] == "stop"


def save_byte_level_tokenizer(folder, file_adds_bos, **config):
    """Write a tokenizer of DeepSeek's kind, and return the one that its tokenizer.json describes."""
    vocabulary = {char: i for i, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary | {"Ġc": 256}, [("Ġ", "c")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<bos>", "<eos>"])
    tokenizer.post_processor = processors.ByteLevel()
    if file_adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 257)])
    tokenizer.save(str(folder / "tokenizer.json"))
    update_json(folder / "tokenizer_config.json", bos_token="<bos>", eos_token="<eos>", unk_token=None, **config)
    return tokenizer


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "deepseek_v3"])
@pytest.mark.parametrize(
    ("declared_class", "flag", "file_adds_bos", "has_bos"),
    [
        ("LlamaTokenizerFast", True, False, True),
        ("LlamaTokenizerFast", True, True, True),
        ("LlamaTokenizerFast", False, True, False),
        ("LlamaTokenizerFast", None, True, True),
        ("LlamaTokenizerFast", None, False, False),
        ("PreTrainedTokenizerFast", False, True, True),  # this class has never had the flag
    ],
)
def test_ids_are_those_of_tokenizer_json_after_the_bos_that_the_config_asks_for(
    tmp_path, model_type, declared_class, flag, file_adds_bos, has_bos
):
    update_json(tmp_path / "config.json", model_type=model_type, architectures=["AnyForCausalLM"])
    config = {} if flag is None else {"add_bos_token": flag}
    described = save_byte_level_tokenizer(tmp_path, file_adds_bos, tokenizer_class=declared_class, **config)
    text = "the cat\n 雲上"
    expected = described.encode(text, add_special_tokens=False).ids

    tokenizer = Checkpoint(str(tmp_path)).tokenizer()
    assert tokenizer.encode(text) == ([257, *expected] if has_bos else expected)
    assert tokenizer.encode(text, add_special_tokens=False) == expected
    assert tokenizer.decode(expected) == text


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nested")
    text_config = {"hidden_size": 48, "num_hidden_layers": 3, "head_dim": 16, "rope_parameters": dict(ROPE)}
    config = transformers.Qwen3VLConfig(text_config=text_config, architectures=["Qwen3VLForConditionalGeneration"])
    config.save_pretrained(folder)
    return str(folder)


def test_a_nested_override_keeps_the_other_fields(nested):
    expected = Checkpoint(nested).config().to_dict()
    expected["text_config"]["max_position_embeddings"] = 99
    overrides = {"text_config": {"max_position_embeddings": 99}}
    assert Checkpoint(nested, overrides=overrides).config().to_dict() == expected


@pytest.mark.parametrize(
    ("overrides", "changes"),
    [
        ({"text_config": {"rope_parameters": {"rope_theta": 5.0}}}, {"rope_theta": 5.0}),
        ({"text_config": {"rope_parameters": YARN}}, YARN),
        ({"text_config": {"rope_scaling": YARN}}, YARN),
        ({"text_config": {"rope_theta": 5.0}}, {"rope_theta": 5.0}),
        ({"rope_scaling": YARN}, YARN),
    ],
)
def test_a_rotary_override_reaches_the_language_model_and_keeps_its_other_settings(nested, overrides, changes):
    config = Checkpoint(nested, overrides=overrides).config()
    assert config.text_config.rope_parameters == ROPE | changes


def test_a_misspelt_nested_override_is_refused(nested):
    with pytest.raises(InputError, match=r"text_config\.hiden_size"):
        Checkpoint(nested, overrides={"text_config": {"hiden_size": 8}}).config()
