"""Integer products equal transformers on the dequantised weights, with each block of inputs rounded to int8."""

import logging
import re

import pytest
import torch
import transformers

import tritium
from support import prompt_of, save_tiny
from support.fp8_activations import SMALL, RoundedInputs, distance, expected_logprobs, logprobs_of
from support.quantised import MOE, SIZES, cached_tokens, projections, save_packed, tensors_of
from support.updates import save_changed, save_trained
from tritium.engine.config.validation import parse_options
from tritium.engine.worker.models import _uses_int8_activations
from tritium.errors import InputError
from tritium.kernels.linear.quantised import Form
from tritium.kernels.native import library
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.target import TARGETS
from tritium.models.weights.rounding import quantise

pytestmark = pytest.mark.skipif(bool(library.unsupported(torch.device("cpu"), torch.float32)), reason="C++ kernels")
FORMS = {"int8": Form("int8"), "int4": Form("int4", 32)}
EMBEDDING = "model.embed_tokens.weight"


class RoundedBlocks(RoundedInputs):
    def rounded(self, x):
        blocks = x.reshape(-1, 32)
        largest = torch.maximum(blocks.abs().amax(1), (blocks[:, ::2] + blocks[:, 1::2]).abs().amax(1))
        scales = largest.clamp(min=1e-20) / 127
        return torch.fake_quantize_per_channel_affine(
            blocks, scales, torch.zeros_like(scales).int(), 0, -127, 127
        ).view(x.shape)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """One layer has experts, and the other a dense MLP. The head is tied, and has whole panels."""
    return save_tiny(
        tmp_path_factory.mktemp("moe"), "Qwen3Moe", **SIZES, **MOE, vocab_size=288, tie_word_embeddings=True
    )


def start(path, **options):
    return tritium.Engine(path, **SMALL, device="cpu", **options)


def model_of(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, experts_implementation="eager")


def assert_rounded_oracle(got, model):
    with RoundedBlocks():
        assert distance(got, expected_logprobs(model)) < 1e-4
    assert distance(got, expected_logprobs(model)) > 1e-3


@pytest.mark.parametrize("kind", FORMS)
def test_layers_experts_and_the_head_at_load(tmp_path, moe, kind):
    tensors = tensors_of(moe)
    rounded = {name: quantise(weight, FORMS[kind]).dequantise() for name, weight in projections(tensors).items()}
    model = model_of(save_changed(tmp_path / "twin", moe, rounded))
    with start(moe, quantization=kind, activation_dtype="model") as engine:
        assert distance(logprobs_of(engine), expected_logprobs(model)) < 1e-4

    model.lm_head.weight = torch.nn.Parameter(quantise(tensors[EMBEDDING], Form("int8")).dequantise())
    with start(moe, quantization=kind) as engine:
        assert_rounded_oracle(logprobs_of(engine), model)


@pytest.mark.parametrize("name", ["awq", "gptq-8"])
def test_checkpoints_with_zeros(tmp_path, name):
    path, twin = save_packed(tmp_path, name)
    with start(path) as engine:
        assert_rounded_oracle(logprobs_of(engine), model_of(twin))


def test_a_checkpoint_in_activation_order_stays_near_its_twin(tmp_path):
    """Its blocks are of the reordered inputs, so the oracle would round others."""
    path, twin = save_packed(tmp_path, "gptq-ordered")
    with start(path) as engine:
        assert 1e-4 < distance(logprobs_of(engine), expected_logprobs(model_of(twin))) < 0.1


def test_an_update_reaches_the_panels_and_the_tied_head(tmp_path, moe):
    new = save_trained(tmp_path / "new", moe)
    with start(moe, quantization="int4") as engine, start(new, quantization="int4") as fresh:
        assert not torch.equal(logprobs_of(engine), logprobs_of(fresh))
        engine.update_weights_from_disk(new)
        assert torch.equal(logprobs_of(engine), logprobs_of(fresh))


@pytest.mark.parametrize("activation_dtype", ["int8", "model"])
def test_float32_updates_of_a_bfloat16_engine_are_rounded_as_at_load(tmp_path, moe, activation_dtype):
    """A trainer may send its float32 master weights."""
    old = save_changed(tmp_path / "old", moe, {name: tensor.bfloat16() for name, tensor in tensors_of(moe).items()})
    new = save_trained(tmp_path / "new", moe)
    options = {"quantization": "int8", "activation_dtype": activation_dtype, "dtype": "bfloat16"}
    options["json_model_override_args"] = {"dtype": "bfloat16"}
    with start(old, **options) as engine, start(new, **options) as fresh:
        engine.update_weights_from_disk(new)
        prompts = [prompt_of(30, seed) for seed in range(4)]
        assert torch.equal(logprobs_of(engine, prompts), logprobs_of(fresh, prompts))


def test_deterministic_inference_gives_a_prompt_the_same_bits_in_any_batch(moe):
    prompts = [prompt_of(14, seed) for seed in range(5)]
    with start(moe, quantization="int8", enable_deterministic_inference=True) as engine:
        together = logprobs_of(engine, prompts)
        engine.flush_cache()
        assert torch.equal(logprobs_of(engine, prompts[3:4]), together[3:4])


@pytest.mark.parametrize(("kind", "is_affected"), [("int8", True), ("fp8", False)])
def test_pages_that_were_stored_without_them_miss(tmp_path, moe, kind, is_affected):
    def cached(activation_dtype):
        return cached_tokens(moe, tmp_path, prompt_of(21), quantization=kind, activation_dtype=activation_dtype)

    cached("model")
    assert cached("auto") == (0 if is_affected else 20)


def test_the_log_names_no_product_that_the_model_does_without(tmp_path, caplog):
    caplog.set_level(logging.INFO, "tritium")
    start(save_tiny(tmp_path, **SIZES, vocab_size=288), quantization="int8").shutdown()
    assert "integer_linear" in caplog.text and not re.search(r"\blinear\b", caplog.text)


def test_a_gpu_does_not_use_them():
    def uses(activation_dtype):
        kernels = Kernels(torch.device("cuda"), torch.bfloat16, target=TARGETS["sm_90"])
        return _uses_int8_activations(parse_options({"model_path": "m", "activation_dtype": activation_dtype}), kernels)

    assert not uses("auto")
    with pytest.raises(InputError, match="needs a CPU"):
        uses("int8")
