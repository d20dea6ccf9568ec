"""What PEFT would compute otherwise than we do is refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import tritium
from support import fixed
from support.latent import save_deepseek
from support.lora import save_adapter
from tritium import InputError

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def slotted(tiny):
    sizes = {"max_lora_rank": 8, "lora_target_modules": ["qkv_proj", "o_proj"], "max_loaded_loras": 2}
    with tritium.Engine(tiny, device="cpu", enable_lora=True, **sizes) as engine:
        yield engine


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("plain"), tiny, target_modules=["q_proj"])


def assert_refused(engine, folder, reason):
    with pytest.raises(InputError, match=f"adapter 'bad': .*{reason}"):
        engine.load_lora_adapter("bad", folder)
    with pytest.raises(InputError, match="unknown adapter"):
        engine.generate("a", fixed(1), lora_path="bad")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"modules_to_save": ["norm"]}, "modules_to_save="),
        ({"bias": "all"}, "bias='all'"),
        ({"lora_bias": True}, "lora_bias=True"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices="),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication="),
        ({"alora_invocation_tokens": [3], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens="),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"target_modules": ["embed_tokens"]}, "tensor .*embed_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"target_modules": ["up_proj"]}, "start with up_proj in lora_target_modules"),
        ({"rank_pattern": {"1.self_attn.q_proj": 9}}, "rank 9, above max_lora_rank=8"),
    ],
    ids=str,
)
def test_what_peft_wrote(slotted, tiny, tmp_path, settings, reason):
    assert_refused(slotted, save_adapter(tmp_path, tiny, **{"target_modules": ["q_proj"]} | settings), reason)


@pytest.mark.parametrize(
    ("config", "tensors", "reason"),
    [
        ({"use_next_years_trick": True}, {}, "use_next_years_trick=True"),
        ({"peft_type": "IA3"}, {}, "peft_type='IA3'"),
        ({"r": 2}, {}, "rank 4 and 4, but adapter_config.json gives it 2"),
        ({"lora_alpha": "many"}, {}, "alpha of .* must be a number"),
        ({"rank_pattern": {"(": 4}}, {}, "cannot read .*adapter_config.json"),
        ({"target_modules": ["v_proj"]}, {}, "does not target it"),
        ({"exclude_modules": ".*0.*"}, {}, "does not target it"),
        ({"layers_to_transform": 1}, {}, "does not target it"),
        ({}, {f"{Q}.lora_B.weight": None}, "has no lora_B"),
        ({}, {f"{Q}.lora_A.weight": torch.ones(4, 40)}, "maps 40 values to 96, but the model's maps 48 to 96"),
        ({}, {f"{Q}.lora_A.weight": torch.full((4, 48), torch.nan)}, "not finite"),
        ({}, {f"{Q}.lora_A.weight": torch.ones(4, 48, dtype=torch.int8)}, "quantised adapters"),
        ({}, {f"{Q}.lora_magnitude_vector": torch.ones(96)}, "lora_magnitude_vector is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_changed_files(slotted, plain, tmp_path, config, tensors, reason):
    shutil.copytree(plain, tmp_path, dirs_exist_ok=True)
    settings, weights = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | config))
    changed = {name: each.clone() for name, each in (load_file(weights) | tensors).items() if each is not None}
    save_file(changed, weights)
    assert_refused(slotted, tmp_path, reason)


def test_missing_and_cut_files(slotted, plain, tmp_path):
    assert_refused(slotted, tmp_path / "absent", "there is no folder")
    assert_refused(slotted, tmp_path, "has no adapter_config.json")
    weights = shutil.copytree(plain, tmp_path / "cut") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert_refused(slotted, weights.parent, "cannot read")
    weights.rename(weights.with_suffix(".bin"))
    assert_refused(slotted, weights.parent, "a pickle is not read")


def test_names(slotted, plain):
    assert slotted.load_lora_adapter("first", plain) == {"success": True, "loaded_adapters": {"first": plain}}
    with pytest.raises(InputError, match="name is taken"):
        slotted.load_lora_adapter("first", plain)
    with pytest.raises(InputError, match="prompt 1: unknown adapter in lora_path: 'frist'; did you mean 'first'"):
        slotted.generate(["a", "b"], fixed(1), lora_path=["first", "frist"])
    slotted.load_lora_adapter("second", plain)
    with pytest.raises(InputError, match="max_loaded_loras=2"):
        slotted.load_lora_adapter("third", plain)
    assert [slotted.unload_lora_adapter(name)["loaded_adapters"] for name in ("first", "second")][-1] == {}
    with pytest.raises(InputError, match="unknown adapter in lora_name"):
        slotted.unload_lora_adapter("first")


def test_a_weight_that_attention_reads_itself(tmp_path):
    base = save_deepseek(tmp_path / "base")
    own = save_adapter(tmp_path / "own", base, target_modules=["o_proj", "kv_b_proj"])
    with pytest.raises(InputError, match="kv_b_proj cannot take an adapter"):
        tritium.Engine(base, device="cpu", lora_paths={"own": own})


LATER = {"enable_lora": True, "max_lora_rank": 4}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"enable_lora": True}, "enable_lora needs max_lora_rank or lora_paths"),
        ({"max_loras_per_batch": 2}, "max_loras_per_batch needs enable_lora"),
        ({"lora_paths": ["a=x", "a=y"]}, "got 'a' twice"),
        ({"lora_paths": {"a=b": "x"}}, "cannot have '='"),
        (LATER | {"lora_target_modules": ["lm_head"]}, "'lm_head'; choose from all, down_proj"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_options(tiny, options, reason):
    with pytest.raises(InputError, match=reason):
        tritium.Engine(tiny, device="cpu", **options)
