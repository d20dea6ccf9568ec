"""A checkpoint's `k_scale` and `v_scale` apply to an 8-bit cache, and name the pages that it stores."""

from itertools import cycle

import pytest
import torch

import support.fp8
import tritium
from support import Bench, assert_oracle, fixed, prompt_of, reference, save_tiny
from support.fp8 import assert_rounded
from support.latent import save_deepseek
from support.media import network, save_family
from support.quantised import cached_tokens, copy_with, tensors_of
from tritium import InputError
from tritium.engine.kv_transfer import identity

FP8 = {"kv_cache_dtype": "fp8"}
PROMPT = prompt_of(21)
# For each layer, the scales of keys and of values. With the small ones, some numbers saturate.
SCALES = [(0.003, 0.37), (1.3, 0.004)]
SHARED_SCALES = [(key, key) for key, _ in SCALES]
CACHE_ONLY = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "float", "num_bits": 8}}


def with_scales(path, folder, scales=SCALES, names=("k_scale", "v_scale"), modules=None):
    modules = modules or [f"model.layers.{i}.self_attn" for i in range(len(scales))]
    tensors = tensors_of(path)
    for module, layer_scales in zip(modules, scales, strict=True):
        for name, scale in zip(names, layer_scales, strict=False):
            tensors[f"{module}.{name}"] = torch.tensor(scale)
    return copy_with(path, folder, tensors, quantization_config=CACHE_ONLY)


def round_with_scales(monkeypatch, scales):
    """Make the reference divide what enters its cache by the scales, round it, and multiply it again."""
    plain_rounding = support.fp8._rounded
    # The reference rounds each tensor three times: as it is, and nudged either way to find ties.
    in_order = cycle([scale for layer in scales for scale in layer for _ in range(3)])

    def rounded(x):
        scale = next(in_order)
        return plain_rounding(x / scale) * scale

    monkeypatch.setattr(support.fp8, "_rounded", rounded)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    ("names", "scales"),
    [
        (("k_scale", "v_scale"), SCALES),
        (("k_proj.k_scale", "v_proj.v_scale"), SCALES),
        (("k_proj.output_scale", "v_proj.output_scale"), SCALES),
        (("kv_scale",), SHARED_SCALES),
    ],
)
def test_scales_apply_under_each_of_their_names(llama, tmp_path, monkeypatch, names, scales):
    (result,) = Bench(with_scales(llama, tmp_path, scales, names), **FP8).run([PROMPT], fixed(4))
    round_with_scales(monkeypatch, scales)
    assert_rounded(llama, PROMPT, result)


@pytest.mark.parametrize(
    ("family", "sizes"), [("Qwen3", {}), ("MiniMaxM2", {"num_local_experts": 4, "num_experts_per_tok": 2})]
)
def test_scales_apply_after_the_norms_of_queries_and_keys(tmp_path, monkeypatch, family, sizes):
    plain = save_tiny(tmp_path / "plain", family, **sizes)
    with tritium.Engine(with_scales(plain, tmp_path / "scaled"), device="cpu", **FP8) as engine:
        result = engine.generate(None, fixed(5), input_ids=PROMPT, return_logprob=True)
    round_with_scales(monkeypatch, SCALES)
    assert_rounded(plain, PROMPT, result)


@pytest.mark.parametrize("q_lora_rank", [24, None])
def test_the_key_scale_applies_to_a_whole_latent_row(tmp_path, monkeypatch, q_lora_rank):
    plain = save_deepseek(tmp_path / "plain", q_lora_rank=q_lora_rank)
    bench = Bench(with_scales(plain, tmp_path / "scaled"), **FP8)
    (result,) = bench.run([PROMPT], fixed(4))
    assert {"expanded_attention", "latent_attention"} <= bench.core.stats()["kernels"].keys()
    round_with_scales(monkeypatch, SHARED_SCALES)
    assert_rounded(plain, PROMPT, result, reference(plain))


def test_scales_apply_to_cross_attention(tmp_path, monkeypatch):
    plain = save_family(tmp_path / "plain", "T5")
    model = network(plain)
    blocks = range(len(model.decoder.block))
    modules = [f"decoder.block.{i}.layer.{part}" for i in blocks for part in ("0.SelfAttention", "1.EncDecAttention")]
    scales = [(0.37, 0.37), (0.0003, 0.0002)] * len(blocks)
    (result,) = Bench(with_scales(plain, tmp_path / "scaled", scales, modules=modules), **FP8).run([PROMPT], fixed(4))
    round_with_scales(monkeypatch, scales)
    start = [model.generation_config.decoder_start_token_id]
    assert_rounded(plain, start, result, model, input_ids=torch.tensor([PROMPT]))


def test_a_wide_cache_ignores_the_scales_and_an_8_bit_one_refuses_a_zero(llama, tmp_path):
    path = with_scales(llama, tmp_path, [(0.0, 0.1), (0.1, 0.1)])
    assert_oracle(llama, PROMPT, Bench(path).run([PROMPT], fixed(2))[0])
    with pytest.raises(InputError, match=r"layers\.0\.self_attn\.k_scale must be a positive scale"):
        Bench(path, **FP8)


@pytest.mark.parametrize(
    ("scales", "options", "is_affected"),
    [(SCALES, FP8, True), (SCALES, {}, False), ([(1.0, 1.0)] * 2, FP8, False)],
)
def test_earlier_pages_miss_only_where_scales_apply(llama, tmp_path, monkeypatch, scales, options, is_affected):
    path = with_scales(llama, tmp_path / "model", scales)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(identity, "_facts_since_version_1", lambda runner: {})
        cached_tokens(path, tmp_path / "pages", PROMPT, **options)

    assert cached_tokens(path, tmp_path / "pages", PROMPT, **options) == (0 if is_affected else 20)
    assert cached_tokens(path, tmp_path / "pages", PROMPT, **options) == 20
