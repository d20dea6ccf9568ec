import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import tritium
from support import Bench, assert_oracle, fixed, prompt_of, save_tiny


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **settings}}


LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=40)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Llama", {"attention_bias": True, "mlp_bias": True, "shard_size": "40KB"}),
        ("Llama", {"tie_word_embeddings": True, "num_key_value_heads": 6, **LLAMA3}),
        ("Llama", rope("linear", factor=2.0)),
        ("Llama", rope("dynamic", factor=2.0)),
        ("Qwen2", {"tie_word_embeddings": True}),
        ("Qwen2", {"num_key_value_heads": 1, **YARN}),
        ("Qwen3", {"head_dim": 24, "attention_bias": True}),
        ("Qwen3", {"max_position_embeddings": 40, **YARN}),
    ],
)
def test_a_family_matches_transformers(tmp_path, family, changes):
    path, prompts = save_tiny(tmp_path, family, **changes), [prompt_of(70), prompt_of(3, 1)]
    assert len(list(tmp_path.glob("*.safetensors"))) > ("shard_size" in changes)
    results = Bench(path, chunked_prefill_size=32).run(prompts, fixed(8), logprob_start_len=0)
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(path, prompt, result)


@pytest.fixture
def copy(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "model"))


def edit_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


K_PROJ = "model.layers.1.self_attn.k_proj.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_weights(folder, lambda tensors: tensors.pop(K_PROJ)), f"missing: {K_PROJ}"),
        (lambda folder: edit_weights(folder, lambda tensors: tensors.pop("lm_head.weight")), "missing: lm_head.weight"),
        (lambda folder: edit_weights(folder, lambda tensors: tensors.update(extra=torch.ones(1))), "unused: extra"),
        (lambda folder: edit_weights(folder, lambda t: t.update({K_PROJ: t[K_PROJ][:1]})), f"{K_PROJ} has shape"),
        (
            lambda folder: edit_weights(folder, lambda t: t.update({K_PROJ: t[K_PROJ].char()})),
            f"{K_PROJ} is torch.int8",
        ),
        (lambda folder: cut(folder / "model.safetensors"), "model.safetensors, which may be cut short"),
        (lambda folder: cut(folder / "config.json"), "cannot read .*config.json"),
        (lambda folder: cut(folder / "generation_config.json"), "cannot read .*generation_config.json"),
        (lambda folder: cut(folder / "tokenizer.json"), "cannot read the tokenizer"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "config.json").unlink(), "cannot read .*config.json"),
        (
            lambda folder: edit_config(folder, architectures=["MambaForCausalLM"]),
            "its config is of another model_type",
        ),
        (lambda folder: edit_config(folder, hidden_act="mish"), "activation 'mish'"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "hqq"}), "'hqq' is not supported"),
        (lambda folder: edit_config(folder, quantization_config="fp8"), "must have a quant_method"),
        (lambda folder: edit_config(folder, num_hidden_layers=0), "num_hidden_layers in"),
        (lambda folder: edit_config(folder, **rope("linear", factor=2.0, partial_rotary_factor=0.5)), "partial_rotary"),
        (lambda folder: shutil.rmtree(folder), "is not a folder"),
    ],
)
def test_a_bad_checkpoint_fails_in_one_line_that_names_the_cause(copy, damage, message):
    damage(copy)
    with pytest.raises(ValueError, match=message) as caught:
        tritium.Engine(model_path=copy, device="cpu")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("same", [True, False])
def test_a_tied_config_with_a_stored_head_runs_as_in_transformers(copy, same):
    edit_config(copy, tie_word_embeddings=True)
    if same:
        edit_weights(copy, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    bench = Bench(str(copy), kernel_backend="torch")  # the others pack the head
    assert_oracle(str(copy), prompt_of(5), bench.run([prompt_of(5)], fixed(3))[0])
    assert (bench.core.runner.model.lm_head.weight is bench.core.runner.model.embed_tokens.weight) == same


def test_overrides_change_the_config_under_either_name_of_the_scaling(tiny, tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}
    scaled = save_tiny(tmp_path, rope_parameters=scaling | {"rope_theta": 10000.0})
    bench = Bench(tiny, json_model_override_args=json.dumps({"rope_scaling": scaling}))
    assert_oracle(scaled, prompt_of(50), bench.run([prompt_of(50)], fixed(3))[0])
    with pytest.raises(ValueError, match="did you mean 'rms_norm_eps'"):
        Bench(tiny, json_model_override_args={"rms_norm_esp": 1.0})


def test_dummy_weights_need_only_a_config_and_follow_the_seed(tiny, tmp_path):
    shutil.copy(Path(tiny, "config.json"), tmp_path)
    benches = (Bench(str(tmp_path), load_format="dummy", random_seed=seed) for seed in (1, 1, 2))
    first, again, other = (bench.run([prompt_of(5)], fixed(8))[0]["output_ids"] for bench in benches)
    assert first == again != other
