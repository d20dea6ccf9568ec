"""FP8 activations equal transformers on the dequantised weights, with inputs that compressed-tensors rounds."""

import pytest
import torch
import transformers

import tritium
from support import prompt_of, save_tiny
from support.fp8_activations import PROMPTS, SMALL, assert_rounded_oracle, distance, expected_logprobs, logprobs_of
from support.quantised import (
    MOE,
    ONE_LAYER,
    SIZES,
    cached_tokens,
    copy_with,
    save_compressed,
    save_fp8,
    tensors_of,
)
from support.updates import save_trained
from tritium.engine.config.validation import parse_options
from tritium.engine.worker.models import _uses_fp8_activations
from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.target import TARGETS
from tritium.models.weights.formats.w8a8 import W8A8

WIDE = SIZES | MOE | {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "moe_intermediate_size": 256}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), attention_bias=True, **ONE_LAYER)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """One layer has experts, and the other a dense MLP."""
    return save_tiny(tmp_path_factory.mktemp("moe"), "Qwen3Moe", **SIZES, **MOE)


@pytest.fixture(scope="module")
def wide_moe(tmp_path_factory):
    """Every projection has several blocks of 128 by 128."""
    return save_tiny(tmp_path_factory.mktemp("wide"), "Qwen3Moe", **WIDE)


def start(path, **options):
    return tritium.Engine(path, **SMALL | {"device": "cpu", "activation_dtype": "fp8"} | options)


def model_of(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, experts_implementation="eager")


def formats_of(engine):
    modules = engine._loop.call(lambda core: list(core.runner.model.modules())).result()
    return [module for module in modules if isinstance(module, W8A8)]


def save_static(folder, path, largest):
    """The modules of a fused layer have different scales, of which `largest` is one."""
    quantised, twin = save_compressed(folder, path, "FP8")
    tensors = tensors_of(quantised)
    for name in tensors:
        if name.endswith("input_scale"):
            is_smaller = any(module in name for module in ("q_proj", "v_proj", "up_proj"))
            tensors[name] = torch.tensor([largest / 3 if is_smaller else largest])
    return copy_with(quantised, folder / "static", tensors), twin


def test_scales_by_token_and_the_option_that_turns_them_off(tmp_path, moe):
    path, twin = save_fp8(tmp_path, moe, None)
    with start(path) as engine:
        assert_rounded_oracle(logprobs_of(engine), model_of(twin))
    for activation_dtype in "model", "auto":  # a CPU has no FP8 products
        with start(path, activation_dtype=activation_dtype) as engine:
            assert distance(logprobs_of(engine), expected_logprobs(model_of(twin))) < 1e-4


def test_a_static_scale_is_the_largest_of_a_fused_layer_and_follows_an_update(tmp_path, llama):
    path, twin = save_static(tmp_path / "old", llama, 0.03)
    new_path, new_twin = save_static(tmp_path / "new", save_trained(tmp_path / "trained", llama), 0.005)
    with start(path) as engine:
        assert_rounded_oracle(logprobs_of(engine), model_of(twin), static_scale=0.03)
        engine.update_weights_from_disk(new_path)
        assert_rounded_oracle(logprobs_of(engine), model_of(new_twin), static_scale=0.005)


def test_blocks_and_an_update_whose_scales_are_not_blocks(tmp_path, wide_moe):
    path, twin = save_fp8(tmp_path / "square", wide_moe, (128, 128))
    flat_path, flat_twin = save_fp8(tmp_path / "flat", wide_moe, (64, 128))
    with start(path) as engine:
        assert {weight.scale_rows for weight in formats_of(engine)} == {128}
        with pytest.raises(InputError, match="scales that differ within 128 outputs"):
            engine.update_weights_from_disk(flat_path)
        assert_rounded_oracle(logprobs_of(engine), model_of(twin), group=128)
    with start(flat_path) as engine:
        assert {weight.scale_rows for weight in formats_of(engine)} == {1}
        assert_rounded_oracle(logprobs_of(engine), model_of(flat_twin), group=128)


def test_random_weights_have_the_format_of_real_ones(tmp_path, wide_moe):
    path, twin = save_fp8(tmp_path, wide_moe, (128, 128))
    with start(path, load_format="dummy") as engine:
        engine.update_weights_from_disk(path)
        assert_rounded_oracle(logprobs_of(engine), model_of(twin), group=128)


def test_an_adapter_gets_the_inputs_before_they_are_rounded(tmp_path, llama):
    import peft

    from support.lora import save_adapter

    path, twin = save_fp8(tmp_path, llama, None)
    adapter = save_adapter(tmp_path / "adapter", twin)
    with start(path, lora_paths={"own": adapter}) as engine:
        got = logprobs_of(engine, lora_path=["own"] * len(PROMPTS))
    assert_rounded_oracle(got, peft.PeftModel.from_pretrained(model_of(twin), adapter).eval())


@pytest.mark.slow
def test_ranks_that_split_whole_blocks_round_as_one_rank_does(tmp_path, wide_moe):
    path, twin = save_fp8(tmp_path, wide_moe, (128, 128))
    with start(path, tp_size=2) as engine:
        assert_rounded_oracle(logprobs_of(engine), model_of(twin), group=128)


@pytest.mark.slow
@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize(
    "options",
    [
        {"enable_torch_compile": True, "model_impl": "transformers"},
        {"enable_deterministic_inference": True, "kernel_backend": "triton"},
    ],
    ids=["compiled", "deterministic"],
)
def test_with_a_feature(tmp_path, llama, options):
    path, twin = save_fp8(tmp_path, llama, None)
    with start(path, max_running_requests=2, chunked_prefill_size=16, **options) as engine:
        got = logprobs_of(engine)
        if "enable_deterministic_inference" in options:
            assert torch.equal(logprobs_of(engine, PROMPTS[4:5]), got[4:5])
    assert_rounded_oracle(got, model_of(twin))


@pytest.mark.parametrize(("kind", "is_affected"), [("fp8", True), ("int8", False)])
def test_stored_pages_miss_only_where_activations_are_rounded(tmp_path, llama, kind, is_affected):
    def cached(activation_dtype):
        return cached_tokens(llama, tmp_path, prompt_of(21), quantization=kind, activation_dtype=activation_dtype)

    cached("model")
    assert cached("fp8") == (0 if is_affected else 20)
    assert cached("fp8") == 20


def test_the_option_on_each_gpu():
    def uses(activation_dtype, target):
        kernels = Kernels(torch.device("cuda"), torch.bfloat16, target=TARGETS[target])
        return _uses_fp8_activations(parse_options({"model_path": "m", "activation_dtype": activation_dtype}), kernels)

    assert [target for target in TARGETS if uses("auto", target)] == ["sm_89", "sm_90", "sm_100"]
    assert not uses("model", "sm_90")
    with pytest.raises(InputError, match="needs sm_89 or later, and this GPU is sm_80"):
        uses("fp8", "sm_80")


def test_a_cpu_refuses_them_with_deterministic_inference(llama):
    with pytest.raises(InputError, match="enable_deterministic_inference cannot be honoured"):
        start(llama, quantization="fp8", enable_deterministic_inference=True)
