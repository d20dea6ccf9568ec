"""`verify`, `port`, `models` and plugins."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tritium
import tritium.layers
from support import assert_oracle, fixed, prompt_of, save_tiny
from support.hybrids import HYBRIDS
from tritium.cli.main import run
from tritium.kernels.runtime.target import MAX_SPILLED_BYTES
from tritium.models import registry
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.port.source import Source
from tritium.perf.counters.suite import bench_counters
from tritium.perf.verify.sweep import architectures, published_configs

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "my_model.py")
MIXED = {"use_sliding_window": True, "sliding_window": 4096, "max_window_layers": 2}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
# Each architecture's changes to its default config, and its launches in a layer at batch 1.
NATIVE = {
    "LlamaForCausalLM": ({"attention_bias": True, "mlp_bias": True}, 10),
    "MistralForCausalLM": ({}, 10),
    "MinistralForCausalLM": ({"head_dim": 128, "layer_types": ["full_attention", "sliding_attention"] * 16}, 10),
    "Qwen2ForCausalLM": (MIXED, 10),
    "Qwen3ForCausalLM": (MIXED, 10),
    "Phi3ForCausalLM": ({"rope_parameters": LONGROPE, "max_position_embeddings": 131072}, 10),
    "SmolLM3ForCausalLM": ({}, 10),
    "GPT2LMHeadModel": ({"scale_attn_by_inverse_layer_idx": True}, 10),
    "Gemma2ForCausalLM": ({}, 12),
    "Gemma3ForCausalLM": ({"rope_parameters": GEMMA_ROPE}, 12),
    "MixtralForCausalLM": ({}, 9),
    "Qwen3MoeForCausalLM": ({"mlp_only_layers": [0]}, 9),
    "GptOssForCausalLM": ({}, 9),
    "DeepseekV2ForCausalLM": ({"num_experts_per_tok": 6, "q_lora_rank": None, "moe_intermediate_size": 1408}, 15),
    "DeepseekV3ForCausalLM": ({"first_k_dense_replace": 1}, 15),
    "DeepseekV4ForCausalLM": ({"compress_ratios": [0, 4, 128], "num_hidden_layers": 3, "num_hash_layers": 1}, 24),
    "DeepseekV32ForCausalLM": ({"first_k_dense_replace": 1, "num_hidden_layers": 2}, 22),
    "GlmMoeDsaForCausalLM": ({"first_k_dense_replace": 1, "num_hidden_layers": 3, "index_topk_pattern": "FSF"}, 20),
    "LongcatFlashForCausalLM": ({"num_layers": 3}, 34),
    "BertModel": ({}, 10),
    "XLMRobertaModel": ({}, 10),
    "RobertaModel": ({}, 10),
}
WITH_ENCODERS = [
    f"{name}ForConditionalGeneration"
    for name in ("Qwen2VL", "Qwen2_5_VL", "Qwen3VL", "Idefics3", "SmolVLM", "Gemma3", "Qwen2Audio", "Whisper", "T5")
]
# Recurrent hybrids are slow in transformers, so theirs are small from the start.
SMALL = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "num_hidden_layers": 2}
HYBRID = {f"{name}ForCausalLM": SMALL | HYBRIDS[name] for name in ("Qwen3Next", "Bamba", "FalconH1")}
HYBRID |= {f"{name}ForCausalLM": SMALL | HYBRIDS[name] for name in ("NemotronH", "Lfm2", "Lfm2Moe", "GraniteMoeHybrid")}
HYBRID["Mamba2ForCausalLM"] = {"num_hidden_layers": 3, "n_groups": 1, "chunk_size": 16}
HYBRID["Qwen3_5MoeForConditionalGeneration"] = {"text_config": SMALL | HYBRIDS["Qwen3_5"]}
OF_THE_SAME_PARTS = "Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM", "Qwen3_5ForConditionalGeneration"
TESTED_WITH_THEIR_FAMILIES = {"Gemma3TextModel", "Gemma4TextModel", "LongcatFlashNgramForCausalLM"}
TESTED_WITH_THEIR_FAMILIES |= {"Qwen4ForCausalLM", "Qwen4MoeForCausalLM"}  # the oldest transformers lacks them
TESTED_WITH_THEIR_FAMILIES |= {
    f"{name}ForConditionalGeneration" for name in ("Kimi_K25", "Mistral3", "Qwen4", "Qwen4Moe", "Qwen4Exp")
}
OTHER_HEADS = ["BertForSequenceClassification", "XLMRobertaForSequenceClassification", "BertForMaskedLM"]
OTHER_HEADS += ["LlamaForSequenceClassification", "Qwen3Model", "Gemma3TextModel"]


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setitem(registry._registered, False, {})


def config_only(folder, architecture, **changes):
    changes = NATIVE.get(architecture, ({},))[0] | HYBRID.get(architecture, {}) | changes
    getattr(transformers, architecture).config_class(architectures=[architecture], **changes).save_pretrained(folder)
    return str(folder)


def six_layers_of(path):
    """They have every kind of layer, and tracing takes time for each."""
    config = json.loads((file := Path(path, "config.json")).read_text())
    text = config.get("text_config", config)
    if text.get("num_hidden_layers", 0) > 6:
        text |= {name: text[name][:6] for name in ("layer_types", "no_rope_layers") if text.get(name)}
        text["num_hidden_layers"] = 6
    file.write_text(json.dumps(config))
    return path


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def verify(path, *flags):
    status = run(["verify", str(path), "--device", "cpu", "--output", f"{path}/report.json", *map(str, flags)])
    return status, json.loads(Path(path, "report.json").read_text()) if status < 2 else None


def test_every_native_family_is_listed_here_or_in_the_sweep():
    listed = {*NATIVE, *WITH_ENCODERS, *HYBRID, *OF_THE_SAME_PARTS, *architectures()}
    listed |= {json.loads(path.read_text())["architectures"][0] for path in published_configs().values()}
    assert registry.families().keys() - listed <= TESTED_WITH_THEIR_FAMILIES


@pytest.mark.sweep(sample=6)
@pytest.mark.parametrize("architecture", [*NATIVE, *HYBRID, *OTHER_HEADS, *WITH_ENCODERS])
def test_a_native_family_passes_verify_from_its_config_alone(tmp_path, architecture):
    status, report = verify(config_only(tmp_path, architecture), "--tiny")
    assert (status, report["origin"], report["differences"]) == (0, "native", [])
    assert len(report["modules"]) >= 15 and "a mixed batch" in report["scenarios"]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["Gemma2ForCausalLM", "GptOssForCausalLM", "BertModel"])
def test_the_triton_kernels_pass_verify(tmp_path, architecture):
    small = {"num_attention_heads": 2, "hidden_size": 64, "num_hidden_layers": 2}
    small |= {} if "Bert" in architecture else {"num_key_value_heads": 1}
    small |= {"head_dim": 32} if architecture[0] == "G" else {}
    assert verify(config_only(tmp_path, architecture, **small), "--tiny", "--kernel-backend", "triton")[0] == 0


@pytest.mark.sweep(sample=2)
@pytest.mark.slow
@pytest.mark.parametrize("architecture", NATIVE)
def test_a_native_family_meets_the_counters_bars_at_full_width(tmp_path, architecture):
    path = config_only(
        tmp_path, architecture, **{"scale_attn_by_inverse_layer_idx": False} if "GPT2" in architecture else {}
    )
    results = bench_counters({"model_path": six_layers_of(path), "cuda_graph_max_bs": 256}, ["short"], "[!b]*", print)
    values = {metric.name: metric.samples[0] for metric in results.metrics}
    assert values["step.launches_in_a_layer"] <= NATIVE[architecture][1]
    if architecture.endswith(("CausalLM", "HeadModel")):
        kinds = "copies_to_device", "replays", "launches_outside_graphs", "syncs"
        assert [values[f"step.{kind}"] for kind in kinds] == [1, 1, 0, 0]
        assert values["host.python_lines_for_each_request"] == 0
    zeros = {name: values[name] for name in values if name.endswith(("compilations", "breaks"))}
    spills = [value for name, value in values.items() if name.endswith("spilled_bytes")]
    assert not {name: value for name, value in zeros.items() if value}
    assert len(spills) > 10 and max(spills) <= MAX_SPILLED_BYTES


MLP_HALF = "return norm_then(self.post_attention_layernorm, self.mlp, hidden, residual, context)"
SEPARATE_NORM = "hidden, residual = self.post_attention_layernorm(hidden, residual);"


@pytest.mark.sweep(sample=8)
@pytest.mark.parametrize(
    ("architecture", "right", "wrong", "module"),
    [
        ("LlamaForCausalLM", "interleaved=False", "interleaved=True", "model.layers.0.self_attn"),
        ("Gemma2ForCausalLM", "offset=1.0", "offset=0.0", "model.layers.0.input_layernorm"),
        ("LlamaForCausalLM", "self.mlp = mlp", "self.mlp = mlp; mlp.gate_up_proj.parts = dict(reversed(mlp.gate_up_proj.parts.items()))", "model.layers.0.mlp"),  # noqa: E501
        ("FalconH1ForCausalLM", "scales=config.ssm_multipliers", "scales=[1] * 5", "model.layers.0.mamba"),
        ("FalconH1ForCausalLM", "gate_first=not ", "gate_first=", "model.layers.0.mamba.norm"),
        ("Qwen2ForCausalLM", "qkv_bias=True", "qkv_bias=False", "model.layers.0.self_attn.k_proj"),
        ("LlamaForCausalLM", "qkv_bias=bias", "qkv_bias=bias, scale=0.1", "model.layers.0.self_attn"),
        ("MixtralForCausalLM", "normalise=True", "normalise=False", "model.layers.0.mlp"),
        ("GlmMoeDsaForCausalLM", "interleaved=True", "interleaved=False", "model.layers.0.self_attn.indexer"),
        ("Qwen2ForCausalLM", "layer_window(config, index)", "None", "model.layers.2.self_attn"),
        ("Gemma2ForCausalLM", "config.final_logit_softcapping", "None", "lm_head"),
        ("Gemma2ForCausalLM", "config.attn_logit_softcapping", "None", "model.layers.0.self_attn"),
        ("LlamaForCausalLM", MLP_HALF, f"{SEPARATE_NORM} return self.mlp(hidden, context), residual * 1.01", "model.layers.0"),  # noqa: E501
        ("LlamaForCausalLM", MLP_HALF, f"{SEPARATE_NORM} return self.mlp(hidden) * (1 + context.uniform), residual", "model.layers.0"),  # noqa: E501
        ("LlamaForCausalLM", MLP_HALF, f"{SEPARATE_NORM} return self.mlp(hidden).nothing, residual", "model.layers.0"),
    ],
)  # fmt: skip
def test_a_planted_fault_is_located(tmp_path, capsys, architecture, right, wrong, module):
    path, plugin = config_only(tmp_path, architecture), tmp_path / "port.py"
    assert run(["port", path, "--output", str(plugin)]) == 0 and right in plugin.read_text()
    plugin.write_text(plugin.read_text().replace(right, wrong))
    status, report = verify(path, "--tiny", "--plugin", plugin)
    assert (status, report["differences"][0]["module"]) == (1, module)
    assert f"the first module that differs is {module}\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("architecture", "right", "wrong", "module", "what"),
    [
        ("MistralForCausalLM", "=config.sliding_window", "=min(config.sliding_window, 1024)", "0.self_attn", "1024, and transformers' is 4096"),  # noqa: E501
        ("Qwen2ForCausalLM", "layer_window(config, index)", "layer_window(config, index % 8)", "8.self_attn", "window is None"),  # noqa: E501
        ("MixtralForCausalLM", "config.num_experts_per_tok", "min(config.num_experts_per_tok, 3)", "0.mlp", "token is 3"),  # noqa: E501
    ],
)  # fmt: skip
def test_a_setting_that_is_wrong_only_at_the_real_size_is_located(tmp_path, architecture, right, wrong, module, what):
    path, plugin = config_only(tmp_path, architecture, num_experts_per_tok=4), tmp_path / "port.py"
    assert run(["port", path, "--output", str(plugin)]) == 0 and right in plugin.read_text()
    plugin.write_text(plugin.read_text().replace(right, wrong))
    status, report = verify(path, "--tiny", "--plugin", plugin)
    first = report["differences"][0]
    assert (status, first["where"]) == (1, "with the real config")
    assert first["module"].endswith(f"layers.{module}") and what in first["what"]


def test_a_fault_that_only_graphs_show_is_found(tmp_path, monkeypatch):
    path = config_only(tmp_path, "LlamaForCausalLM")
    monkeypatch.setattr("tritium.compiler.native_graphs._replay", lambda parts, outputs: outputs)
    status, report = verify(path, "--tiny")
    assert status == 1 and "under graphs" in report["differences"][0]["what"]


@pytest.mark.parametrize(
    ("name", "target", "wrong", "module"),
    [
        ("Qwen2VL", "models.decoder.column_axes", lambda r, d: torch.zeros(r.dim).int(), "layers.0.self_attn"),
        (
            "Qwen3VL",
            "models.families.multimodal.qwen_vl.Qwen3VL.encode",
            lambda m, **_: torch.ones(3, 99, 512),
            "embed_tokens",
        ),
        (
            "Gemma3",
            "models.decoder.Decoder.shared_context",
            lambda m, step: {"ahead": step.ahead * 0},
            "layers.0.self_attn",
        ),
        (
            "Qwen2Audio",
            "models.families.multimodal.qwen_audio.padding_mask",
            lambda v, t: 0.0 * v[:, None, None],
            "embed_tokens",
        ),
        (
            "Whisper",
            "models.families.encoders.whisper.Whisper.encode",
            lambda m, **_: torch.ones(1, 30, 32),
            "0.encoder_attn",
        ),
        (
            "T5",
            "models.families.encoders.t5.T5.encode",
            lambda m, **_: torch.ones(1, 30, 32),
            "0.layer.1.EncDecAttention",
        ),
    ],
)
def test_a_fault_that_only_media_shows_is_located(tmp_path, monkeypatch, name, target, wrong, module):
    monkeypatch.setattr(f"tritium.{target}", wrong)
    status, report = verify(config_only(tmp_path, f"{name}ForConditionalGeneration"), "--tiny")
    assert status == 1 and report["differences"][0]["module"].endswith(module)


@pytest.mark.sweep(sample=3)
@pytest.mark.slow
@pytest.mark.parametrize("architecture", WITH_ENCODERS)
def test_a_family_with_an_encoder_decodes_in_one_copy_and_one_replay(tmp_path, architecture):
    options = {"model_path": six_layers_of(config_only(tmp_path, architecture)), "cuda_graph_max_bs": 256}
    values = {each.name: each.samples[0] for each in bench_counters(options, ["short"], "step.*", print).metrics}
    kinds = "copies_to_device", "replays", "launches_outside_graphs", "syncs"
    assert [values[f"step.{kind}"] for kind in kinds] == [1, 1, 0, 0]


def test_a_module_that_could_not_be_compared_is_no_pass(tmp_path):
    path, plugin = config_only(tmp_path, "LlamaForCausalLM"), tmp_path / "port.py"
    run(["port", path, "--output", str(plugin)])
    source = plugin.read_text().replace("self.input_layernorm", "self.first")
    plugin.write_text(source.replace('model_type = "llama"', r'renames = {r"input_layernorm\.": "first."}'))
    status, report = verify(path, "--tiny", "--plugin", plugin)
    assert (status, report["differences"], report["not_compared"][0]) == (1, [], "layers.0.first")


@pytest.mark.parametrize("model_type", ["llama", "alpaca"])
def test_a_renamed_llama_is_ported_unedited(tmp_path, tiny, capsys, model_type):
    path, plugin = save_tiny(tmp_path), str(tmp_path / "port.py")
    edit_config(path, architectures=["AlpacaForCausalLM"], model_type=model_type)
    with pytest.raises(ValueError, match=r"unknown architecture 'AlpacaForCausalLM'.*tritium port"):
        tritium.Engine(path)
    assert run(["port", path, "--output", plugin]) == 0 and "All is placed" in capsys.readouterr().out
    assert verify(path, "--plugin", plugin)[0] == verify(path, "--plugin", plugin, "--tiny")[0] == 0
    with tritium.Engine(path, device="cpu", plugins=[plugin]) as engine:
        assert_oracle(tiny, prompt_of(9), engine.generate(None, fixed(4), input_ids=prompt_of(9), return_logprob=True))
    assert run(["port", path, "--output", plugin]) == 2


@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize(
    "architecture", ["Gemma3ForCausalLM", "Qwen3MoeForCausalLM", "GPT2LMHeadModel", "RobertaModel"]
)
def test_a_port_is_of_the_nearest_family_and_imports_only_public_names(tmp_path, architecture):
    path, plugin = config_only(tmp_path, architecture), tmp_path / "port.py"
    six_layers_of(path)
    edit_config(path, architectures=[architecture.replace(architecture[:3], "New", 1)])
    assert run(["port", path, "--output", str(plugin)]) == 0 and "TODO" not in plugin.read_text()
    public = {"tritium": tritium.__all__, "tritium.layers": tritium.layers.__all__}
    for node in ast.walk(ast.parse(plugin.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tritium"):
            assert {alias.name for alias in node.names} <= set(public[node.module])
    status, report = verify(path, "--tiny", "--plugin", plugin)
    assert (status, report["origin"]) == (0, "plugin")


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize(("kind", "blocks"), [("qwen2_moe", set()), ("deepseek_v32", {"SparseAttention"})])
def test_a_port_has_no_mechanism_that_the_model_lacks_and_all_that_its_classes_use(tmp_path, kind, blocks):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=2, architectures=["NewForCausalLM"])
    config.save_pretrained(tmp_path)
    assert run(["port", str(tmp_path), "--output", plugin := str(tmp_path / "port.py")]) == 0
    assert {
        name for name in ("SparseAttention", "GatedDeltaNet", "Mamba2") if name in Path(plugin).read_text()
    } == blocks
    assert run(["models", str(tmp_path), "--plugin", plugin]) == 0


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("name", ["Glm", "StableLm", "Qwen2Moe", "Olmo2"])
def test_the_first_draft_of_a_model_that_differs_only_in_keywords_and_names_passes(tmp_path, name):
    path, plugin = config_only(tmp_path, f"{name}ForCausalLM", num_hidden_layers=2), tmp_path / "port.py"
    assert run(["port", path, "--output", str(plugin)]) == 0
    assert verify(path, "--tiny", "--plugin", plugin)[1]["passed"]


def test_a_port_of_a_model_with_images_is_verified_with_them(tmp_path):
    path, plugin = six_layers_of(config_only(tmp_path, "Idefics3ForConditionalGeneration")), tmp_path / "port.py"
    assert run(["port", path, "--output", str(plugin)]) == 0
    status, report = verify(path, "--tiny", "--plugin", plugin)
    assert (status, report["origin"]) == (0, "plugin") and any("media" in name for name in report["scenarios"])


def test_a_port_starts_from_the_family_that_is_named(tmp_path, capsys):
    path = config_only(tmp_path, "LlamaForCausalLM", num_hidden_layers=2)
    for name in "Qwen3", "qwen3", "Qwen3ForCausalLM":
        assert run(["port", path, "--from", name]) == 0
        source, summary = capsys.readouterr()
        assert "class LlamaPort(" in source and "starts from Qwen3." in summary and "qk_norm=None" in source
    assert run(["port", path, "--from", "qwen33"]) == 2 and "did you mean 'qwen3'" in capsys.readouterr().err


def test_the_port_of_every_family_defines_each_name_that_it_uses(tmp_path):
    known = {each for each in registry.families().values() if registry.is_native(each)}
    for family in known:
        (tmp_path / f"{family.__name__}.py").write_text(Source.of(family, "New").text("NewModel"))
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F821", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert len(known) > 20 and done.returncode == 0, done.stdout


def test_a_family_that_transformers_lacks_names_the_release_that_has_it(tmp_path, monkeypatch, capsys):
    path, has = config_only(tmp_path, "DeepseekV4ForCausalLM"), type(transformers.CONFIG_MAPPING).__contains__
    monkeypatch.setattr(
        type(transformers.CONFIG_MAPPING), "__contains__", lambda own, kind: kind != "deepseek_v4" and has(own, kind)
    )
    with pytest.raises(tritium.InputError, match=(message := "needs transformers 5.8 or later")):
        tritium.Engine(path, device="cpu")
    saving = ["--tiny", "--save-reference", str(tmp_path / "saved")]
    for command, status in (["models"], 1), (["verify", "--tiny"], 2), (["verify", *saving], 2), (["port"], 2):
        assert run([*command, path]) == status and message in "".join(capsys.readouterr())
    assert run(["models"]) == 0 and capsys.readouterr().out.count(message) == 1


def test_port_lists_what_it_could_not_place_and_names_stay_text(tmp_path, capsys):
    path, plugin, odd = save_tiny(tmp_path), tmp_path / "port.py", 'x"""\nraise SystemExit'
    tensors = load_file(weights := tmp_path / "model.safetensors") | {odd: torch.ones(1)}
    extra = {f"model.layers.{i}.extra.weight": torch.ones(2) for i in range(2)}
    save_file({name: each.clone() for name, each in (tensors | extra).items()}, weights)
    edit_config(path, architectures=[odd], depth_scale=1.4, **{odd: odd})
    assert run(["port", path, "--output", str(plugin)]) == 0
    for text in capsys.readouterr().out, plugin.read_text():
        assert "tensor model.layers.N.extra.weight has no place" in text and "depth_scale = 1.4 is not read" in text
    assert not any(isinstance(node, ast.Raise) for node in ast.walk(ast.parse(plugin.read_text())))


@pytest.mark.parametrize("flags", [[], ["--tiny"]])
def test_a_saved_reference_is_used_without_transformers_model(tmp_path, monkeypatch, capsys, flags):
    path, saved = save_tiny(tmp_path / "a", "Qwen3"), tmp_path / "saved.safetensors"
    assert run(["verify", path, "--save-reference", str(saved), *flags]) == 0
    other = save_tiny(tmp_path / "b", "Qwen3", rms_norm_eps=0.1)
    monkeypatch.setattr(transformers.Qwen3Model, "forward", None)
    assert verify(path, "--reference", saved)[0] == 0
    assert verify(other, "--reference", saved)[0] == 2 and "its rms_norm_eps is" in capsys.readouterr().err
    with safe_open(saved, "pt") as file:
        facts = json.loads(file.metadata()["tritium_reference"])
    save_file(load_file(saved), newer := tmp_path / "newer", {"tritium_reference": json.dumps(facts | {"format": 2})})
    (tmp_path / "cut").write_bytes(saved.read_bytes()[:-100])
    for bad, message in (
        (newer, "format 2"),
        (tmp_path / "cut", "cannot read"),
        (f"{path}/model.safetensors", "cannot read"),
    ):
        assert verify(path, "--reference", bad)[0] == 2 and message in capsys.readouterr().err


def test_the_example_plugin_reaches_every_command(tmp_path, capsys):
    multipliers = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1}
    path, plugin = save_tiny(tmp_path, "Granite", logits_scaling=2.0, **multipliers), ["--plugin", EXAMPLE]
    assert run(["models", path]) == 0 and "through transformers' code" in capsys.readouterr().out
    assert run(["models", path, *plugin]) == 0 and "by a plugin" in capsys.readouterr().out
    assert run(["models"]) == 0 and "GraniteForCausalLM" in capsys.readouterr().out
    assert verify(path, *plugin)[0] == verify(path, "--tiny", *plugin)[0] == 0
    assert run(["generate", "--model", path, "--model-impl", "native", "--max-new-tokens", "2", "hi", *plugin]) == 0
    assert run(["bench", "counters", "--model", path, "--filter", "step.*", "--workload", "short", *plugin]) == 0
    assert run(["tune", "--model", path, "--dry-run", *plugin]) == 1 and "keys are tuned" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    "model", ["openai-community/gpt2", "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"]
)
def test_a_real_model_passes_verify(model):
    assert run(["verify", model, "--device", "cpu"]) == 0


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("Llama", {"is_causal": False}, "is_causal=false"),
        ("Llama", {"architectures": ["LlamaForTokenClassification"]}, "not a decoder that generates text"),
        ("Granite", {"num_hidden_layers": 1}, "unused: model.layers.1."),
    ],
)
def test_what_would_run_wrongly_is_refused(tmp_path, family, changes, message):
    edit_config(save_tiny(tmp_path, family), **changes)
    with pytest.raises(ValueError, match=message):
        tritium.Engine(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("config.logits_scaling", "config.logit_scale", "Granite could not be built (port.py, line"),
        ('"GraniteForCausalLM"', '"GranitForCausalLM"', "no plugin runs GraniteForCausalLM"),
        ("(Decoder):\n", "(Decoder):\n    model_type = 'lama'\n", "did you mean 'llama'"),
    ],
)
def test_a_slip_in_a_model_file_gets_one_line(tmp_path, capsys, old, new, message):
    (tmp_path / "port.py").write_text(Path(EXAMPLE).read_text().replace(old, new))
    assert verify(save_tiny(tmp_path, "Granite"), "--plugin", tmp_path / "port.py")[0] == 2
    assert message in capsys.readouterr().err


def test_sizes_that_a_config_lacks_do_not_come_from_the_family_s_defaults(tmp_path):
    path = config_only(tmp_path, "GPTNeoXForCausalLM", hidden_size=96, num_attention_heads=6)
    config = Checkpoint(path).config(like="llama")
    assert (config.head_dim, config.num_key_value_heads) == (16, 6)


def test_verify_overwrites_nothing_that_it_reads(tmp_path):
    path, plugin = save_tiny(tmp_path, "Granite"), tmp_path / "port.py"
    plugin.write_text(Path(EXAMPLE).read_text())
    for flag, file in ("--output", plugin), ("--save-reference", tmp_path / "model.safetensors"):
        before = file.read_bytes()
        assert run(["verify", path, "--plugin", str(plugin), flag, str(file)]) == 2
        assert file.read_bytes() == before
