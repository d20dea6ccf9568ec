"""GLM-4.5 to 4.7, MiniMax-M2 and MiMo against transformers, from files in the form in which they are published."""

import json
import re
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch

import tritium
from support import Bench, assert_oracle, fixed, prompt_of, save_tiny
from support.fp8 import assert_rounded
from support.glm import save_glm, save_glm_flash
from support.lora import assert_mixed_batch, save_adapter
from support.quantised import SIZES, copy_with, forms_of, pair, save_compressed, save_fp8, tensors_of
from support.ranks import ranked
from tritium import InputError
from tritium.models.loading.checkpoint import Checkpoint

PROMPTS = [prompt_of(19), prompt_of(3, 1)]
MIMO_V2 = "XiaomiMiMo--MiMo-V2-Flash"
MINIMAX = "MiniMaxAI--MiniMax-M2.5"
SHARED_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHARED_FIELDS += ("head_dim", "vocab_size", "max_position_embeddings", "num_experts_per_tok", "eos_token_id")
SHARED_FIELDS += ("num_local_experts", "n_routed_experts", "moe_intermediate_size", "v_head_dim")


def published(name):
    file = distribution("aiconfigurator-core").locate_file(f"aiconfigurator_core/model_configs/{name}_config.json")
    return json.loads(Path(file).read_text())


def as_published(path, folder, name, tensors=None, **changes):
    """Return a copy of a tiny checkpoint under a published config, which takes only its sizes and `changes`."""
    saved = json.loads(Path(path, "config.json").read_text())
    settings = published(name) | {field: saved[field] for field in SHARED_FIELDS if field in saved}
    settings |= {"quantization_config": saved.get("quantization_config"), "torch_dtype": "float32", "dtype": "float32"}
    copy = copy_with(path, folder, tensors or tensors_of(path))
    Path(copy, "config.json").write_text(json.dumps(settings | changes))
    return copy


def with_router_biases(path):
    """Give the routers' corrections, which are not parameters and so start as zeros, values that change choices."""
    tensors = tensors_of(path)
    generator = torch.Generator().manual_seed(1)
    for name in sorted(tensors):
        if name.endswith("e_score_correction_bias"):
            tensors[name] = 0.2 * torch.randn(tensors[name].shape, generator=generator)
    return copy_with(path, f"{path}-biased", tensors)


def assert_equal(path, twin, **options):
    bench = Bench(path, chunked_prefill_size=8, **options)
    for prompt, result in zip(PROMPTS, bench.run(PROMPTS, fixed(3), logprob_start_len=0), strict=True):
        assert_oracle(twin, prompt, result)
    return bench


@pytest.fixture(scope="module")
def minimax(tmp_path_factory):
    rope = {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5}
    sizes = SIZES | {"intermediate_size": 32, "num_local_experts": 4, "num_experts_per_tok": 2, "bos_token_id": None}
    return with_router_biases(save_tiny(tmp_path_factory.mktemp("minimax"), "MiniMaxM2", rope_parameters=rope, **sizes))


@pytest.fixture(scope="module")
def mimo(tmp_path_factory):
    """Heads are an eighth of their real size. No setting that MiMo spells in its own way has its default."""
    rope = {"rope_type": "default", "partial_rotary_factor": 0.5}
    path = save_tiny(
        tmp_path_factory.mktemp("mimo"),
        "MiMoV2Flash",
        **SIZES | {"head_dim": 24, "v_head_dim": 16, "n_routed_experts": 4, "num_experts_per_tok": 2},
        moe_intermediate_size=32,
        layer_types=["sliding_attention", "full_attention"],
        mlp_layer_types=["sparse", "dense"],
        rope_parameters={"full_attention": rope | {"rope_theta": 300}, "sliding_attention": rope | {"rope_theta": 20}},
        sliding_window=6,
        rms_norm_eps=1e-2,
    )
    return with_router_biases(path)


def as_mimo_is_published(path, folder, tensors=None, **changes):
    fields = {"hybrid_layer_pattern": [1, 0], "moe_layer_freq": [1, 0], "layernorm_epsilon": 1e-2}
    fields |= {"rope_theta": 300, "swa_rope_theta": 20, "partial_rotary_factor": 0.5}
    fields |= {"sliding_window": 5, "sliding_window_size": 5}
    fields |= {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_head_dim": 24, "swa_v_head_dim": 16}
    tensors = tensors or tensors_of(path)
    assert "model.layers.0.self_attn.attention_sink_bias" in tensors
    head = {"model.mtp.layers.0.eh_proj.weight": torch.zeros(64, 128)}
    return as_published(path, folder, MIMO_V2, tensors | head, **fields | changes)


@pytest.mark.parametrize("changes", [{"use_qk_norm": True, "attention_bias": True}, {"use_qk_norm": False}])
def test_glm(tmp_path, changes):
    path = with_router_biases(save_glm(tmp_path / "glm", **changes))
    assert_equal(path, path)


def test_glm_in_fp8_with_a_scale_for_each_channel(tmp_path):
    path, twin = save_compressed(tmp_path, save_glm(tmp_path / "glm", attention_bias=True), "FP8_DYNAMIC")
    assert {str(form) for form in forms_of(assert_equal(path, twin)).values()} == {"fp8"}


def test_glm_flash_counts_its_dense_layers(tmp_path):
    twin = save_glm_flash(tmp_path / "twin", num_hidden_layers=3, mlp_layer_types=["dense", "dense", "sparse"])
    config = Path(copy_with(twin, tmp_path / "counted", tensors_of(twin), first_k_dense_replace=2), "config.json")
    settings = json.loads(config.read_text())
    del settings["mlp_layer_types"]
    config.write_text(json.dumps(settings))
    assert_equal(str(config.parent), twin)


def test_minimax_in_fp8_blocks_with_rotary_dim(minimax, tmp_path):
    quantised, twin = save_fp8(tmp_path, minimax, (16, 16), r"(_proj|\.w\d)\.weight$")
    path = as_published(quantised, tmp_path / "published", MINIMAX, rotary_dim=8)
    assert "model.layers.0.block_sparse_moe.experts.0.w1.weight_scale_inv" in tensors_of(path)
    assert {str(form) for form in forms_of(assert_equal(path, twin)).values()} == {"fp8/16"}


def test_minimax_in_nvfp4_with_its_published_exclusions(minimax, tmp_path):
    fp4_values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    generator = torch.Generator().manual_seed(0)
    quantised, floats = {}, {}
    for name, weight in sorted(tensors_of(minimax).items()):
        if re.search(r"\.w\d\.weight$", name):
            codes = torch.randint(16, weight.shape, generator=generator)
            scales = torch.randint(1, 8, (len(weight), weight.shape[1] // 16), generator=generator).float()
            floats[name] = fp4_values[codes] * scales.repeat_interleave(16, 1) / 64
            quantised[name] = (codes[:, ::2] | codes[:, 1::2] << 4).byte()
            quantised[f"{name}_scale"] = scales.to(torch.float8_e4m3fn)
            quantised[f"{name}_scale_2"] = torch.tensor(1 / 64)
            quantised[name.replace(".weight", ".input_scale")] = torch.tensor(1.0)
    name = "nvidia--MiniMax-M2.5-NVFP4"
    path, twin = pair(tmp_path, minimax, quantised, floats, published(name)["quantization_config"])
    path = as_published(path, tmp_path / "published", name, rotary_dim=8)
    forms = forms_of(assert_equal(path, twin))
    assert len(forms) == 4 and all(".experts." in weight for weight in forms)
    assert forms_of(Bench(path, load_format="dummy")) == forms


def test_mimo_v2_in_its_published_spellings(mimo, tmp_path):
    assert_equal(as_mimo_is_published(mimo, tmp_path), mimo)


def in_blocks_by_head(tensors, layer):
    """Quantise each KV head's 24 key rows and 16 value rows as one matrix, in blocks of 16, and store the two apart."""
    names = [f"model.layers.{layer}.self_attn.{part}_proj.weight" for part in "kv"]
    heads = torch.cat([tensors[name].unflatten(0, (2, -1)) for name in names], 1)
    blocks = torch.nn.functional.pad(heads, (0, 0, 0, 8)).view(2, 3, 16, 4, 16)
    scales = blocks.abs().amax((2, 4), keepdim=True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    quantised, floats = {}, {}
    for name, rows, own_blocks in zip(names, (slice(0, 24), slice(24, 40)), (slice(0, 2), slice(2, 3)), strict=True):
        quantised[name] = codes.view(2, 48, 64)[:, rows].flatten(0, 1)
        quantised[f"{name}_scale_inv"] = scales[:, own_blocks].reshape(-1, 4)
        floats[name] = (codes.float() * scales).view(2, 48, 64)[:, rows].flatten(0, 1)
    return quantised, floats


@pytest.fixture(scope="module")
def mimo_in_fp8(mimo, tmp_path_factory):
    """The checkpoint and its twin. As published, `o_proj` stays in floats, and the full layer's blocks go by head."""
    folder = tmp_path_factory.mktemp("mimo-fp8")
    path, twin = save_fp8(folder, mimo, (16, 16), r"(?<!o)_proj\.weight$")
    quantised, floats = in_blocks_by_head(tensors_of(mimo), 1)
    path = as_mimo_is_published(path, folder / "published", tensors_of(path) | quantised)
    return path, copy_with(twin, folder / "by-head", tensors_of(twin) | floats)


def test_mimo_v2_in_fp8_blocks_that_cross_from_keys_to_values(mimo_in_fp8, tmp_path):
    path, twin = mimo_in_fp8
    assert {str(form) for form in forms_of(assert_equal(path, twin)).values()} == {"fp8/16"}
    odd_scales = {"model.layers.1.self_attn.k_proj.weight_scale_inv": torch.ones(6, 4)}
    with pytest.raises(InputError, match="fit neither blocks of 16 rows nor blocks within each head"):
        Bench(copy_with(path, tmp_path, tensors_of(path) | odd_scales))


def test_mimo_7b_is_qwen2_and_leaves_its_prediction_head_unread(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 640000}
    twin = save_tiny(tmp_path / "twin", "Qwen2", rope_parameters=rope, rms_norm_eps=1e-5)
    tensors = tensors_of(twin) | {"model.mtp_layers.0.input_proj.weight": torch.zeros(48, 96)}
    assert_equal(as_published(twin, tmp_path / "published", "XiaomiMiMo--MiMo-7B-Base", tensors), twin)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (MINIMAX, {"qk_norm_type": "per_head"}, "supports only qk_norm_type='per_layer', got 'per_head'"),
        (MINIMAX, {"attn_type_list": [0, 1]}, "linear attention"),
        (MIMO_V2, {"swa_num_key_value_heads": 4}, "supports only swa_num_key_value_heads=8"),
        (MIMO_V2, {"add_full_attention_sink_bias": True}, "add_full_attention_sink_bias"),
        (MIMO_V2, {"moe_layer_freq": 1}, "moe_layer_freq must be a list"),
        (MIMO_V2, {"sliding_window": 64}, "contradicts sliding_window_size=128"),
    ],
)
def test_a_field_that_would_be_ignored_is_refused(tmp_path, name, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(published(name) | changes))
    with pytest.raises(InputError, match=message):
        Checkpoint(str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["minimax", "mimo"])
def test_adapters_and_an_8_bit_cache(request, tmp_path, family):
    path = request.getfixturevalue(family)
    adapters = {"a": save_adapter(tmp_path, path, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])}
    assert_mixed_batch(Bench(path, lora_paths=adapters), path, adapters, PROMPTS, tokens=3)
    assert_rounded(path, PROMPTS[0], Bench(path, kv_cache_dtype="fp8").run(PROMPTS[:1], fixed(3))[0])


@pytest.mark.sweep(sample=2, group="families on Triton")
@pytest.mark.slow
@pytest.mark.parametrize("family", ["minimax", "mimo"])
def test_a_step_on_the_triton_kernels(request, family):
    path = request.getfixturevalue(family)
    with tritium.Engine(path, device="cpu", kernel_backend="triton", max_total_tokens=64, page_size=4) as engine:
        result = engine.generate(None, fixed(2), input_ids=prompt_of(7), return_logprob=True)
    assert_oracle(path, prompt_of(7), result)


def assert_equal_on_ranks(path, twin, **options):
    with ranked(path, **options) as engine:
        results = engine.generate(None, fixed(3), input_ids=PROMPTS, return_logprob=True, logprob_start_len=0)
    for prompt, result in zip(PROMPTS, results, strict=True):
        assert_oracle(twin, prompt, result)


@pytest.mark.sweep(sample=2, group="families on ranks")
@pytest.mark.slow
def test_the_norm_across_heads_on_more_ranks_than_kv_heads(minimax):
    assert_equal_on_ranks(minimax, minimax, tp_size=4)


@pytest.mark.sweep(sample=2, group="families on ranks")
@pytest.mark.slow
def test_mimo_v2_in_fp8_on_two_ranks(mimo_in_fp8):
    assert_equal_on_ranks(*mimo_in_fp8, tp_size=2)
