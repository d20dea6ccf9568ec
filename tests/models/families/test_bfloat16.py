"""In bfloat16 a family's C++ kernels get a mix of dtypes: float32 norms, routers, sinks, states and decay rates."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tritium
from support import EOS, VOCAB, byte_tokenizer, fixed, prompt_of, save_tiny
from support.hybrids import save_hybrid
from support.latent import save_deepseek
from support.llama4 import save_llama4
from support.media import marks, picture, save_family, sound
from support.sparse import save_sparse
from support.v4 import save_v4
from tritium.kernels.native import library

pytestmark = pytest.mark.skipif(
    bool(library.unsupported(torch.device("cpu"), torch.float32)), reason="no native kernels here"
)
SEEDS = range(6)  # on one sequence alone, either backend may be half again as far off as the other
PROMPTS = {"input_ids": [prompt_of(45, seed) for seed in SEEDS]}
SCORED_PROMPTS = PROMPTS | {"logprob_start_len": 0}
PICTURES = {"prompt": [f"{marks('Qwen3VL')['image']} What is it?" for _ in SEEDS], "image_data": [*map(picture, SEEDS)]}
SOUNDS = {"audio_data": [*map(sound, SEEDS)]}
GEMMA2 = {"sliding_window": 9, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.5}
GEMMA3 = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
GPT_OSS = {"sliding_window": 9, "num_local_experts": 4, "num_experts_per_tok": 2}
KIMI_LINEAR = {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 6, "v_head_dim": 4}
KIMI_LINEAR |= {"num_key_value_heads": 6, "pad_token_id": None, "bos_token_id": None, "first_k_dense_replace": 1}
KIMI_LINEAR |= {"num_experts": 4, "num_experts_per_token": 2, "moe_intermediate_size": 16}
KIMI_LINEAR["linear_attn_config"] = {"kda_layers": [1], "full_attn_layers": [2], "head_dim": 16, "num_heads": 2}


def save_gpt2(folder):
    config = transformers.GPT2Config(n_embd=48, n_head=3, n_layer=2, vocab_size=VOCAB, eos_token_id=EOS)
    model = transformers.GPT2LMHeadModel(config)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.normal_("ln_" in name and name.endswith("weight"), 0.2, generator=generator)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


class Family(NamedTuple):
    """How to make a tiny checkpoint, an op that must run in C++ for it, and what to ask it."""

    save: Callable
    op: str
    requests: dict = SCORED_PROMPTS


FAMILIES = {
    "Qwen3": Family(partial(save_tiny, family="Qwen3", attention_bias=True), "rotary_cache"),
    "Gemma2": Family(partial(save_tiny, family="Gemma2", **GEMMA2), "attention"),
    "Gemma3": Family(partial(save_tiny, family="Gemma3", **GEMMA3), "rotary_cache"),
    "GPT2": Family(save_gpt2, "add_layer_norm"),
    "GptOss": Family(partial(save_tiny, family="GptOss", **GPT_OSS), "expert_linear"),
    "Llama4": Family(save_llama4, "route_experts"),
    "Qwen3Next": Family(partial(save_hybrid, family="Qwen3Next"), "recurrence"),
    "NemotronH": Family(partial(save_hybrid, family="NemotronH"), "gated_rms_norm"),
    "FalconH1": Family(partial(save_hybrid, family="FalconH1"), "recurrence"),
    "Lfm2Moe": Family(partial(save_hybrid, family="Lfm2Moe"), "causal_convolution"),
    "KimiLinear": Family(partial(save_tiny, family="KimiLinear", **KIMI_LINEAR), "recurrence"),
    "DeepseekV3": Family(save_deepseek, "expanded_attention"),
    # With fewer keys, a changed selection would move about half of the tokens, and so the median.
    "GlmMoeDsa": Family(partial(save_sparse, index_topk=40), "latent_attention"),
    "DeepseekV4": Family(save_v4, "route_experts"),
    "Qwen3VL": Family(partial(save_family, family="Qwen3VL"), "attention", PICTURES),
    "Whisper": Family(partial(save_family, family="Whisper"), "attention", SOUNDS),
    "T5": Family(partial(save_family, family="T5"), "attention", PROMPTS),
}


def round_weights(path):
    """Store the weights in bfloat16, so that engines of either dtype have the same ones."""
    file = Path(path, "model.safetensors")
    tensors = load_file(file)
    for name, tensor in tensors.items():
        gain = 10 if "sink" in name else 1  # a sink near zero would hardly matter
        if tensor.is_floating_point():
            tensors[name] = (gain * tensor).bfloat16()
    save_file(tensors, file, {"format": "pt"})


class Answers(NamedTuple):
    """What an engine made of a batch of requests."""

    output_ids: list[list[int]]
    logprobs: dict[str, torch.Tensor]  # [positions, 64] for "decode", and for "prefill" if the requests ask for them
    kernels: dict[str, str]


def answers_of(path, requests, **options):
    # At this temperature the seed chooses the tokens, so every engine decodes the same ones.
    params = [fixed(16, temperature=1000, sampling_seed=seed) for seed in SEEDS]
    asked = {"sampling_params": params, "return_logprob": True, "token_ids_logprob": [*range(64)]}
    sizes = {"max_total_tokens": 1024, "max_running_requests": len(SEEDS)}
    with tritium.Engine(path, device="cpu", logprobs_mode="raw", **sizes, **options) as engine:
        results = engine.generate(**asked, **requests)
        kernels = engine.stats()["kernels"]

    metas = [result["meta_info"] for result in results]
    positions = {"decode": [row for meta in metas for row in meta["output_token_ids_logprobs"]]}
    if "logprob_start_len" in requests:
        positions["prefill"] = [row for meta in metas for row in meta["input_token_ids_logprobs"][1:]]
    logprobs = {}
    for phase, rows in positions.items():
        logprobs[phase] = torch.tensor([[logprob for logprob, _, _ in row] for row in rows])
    return Answers([result["output_ids"] for result in results], logprobs, kernels)


def median_error(logprobs, exact):
    """The median over positions is taken because rounding may change a token's experts or selected keys."""
    return float((logprobs - exact).abs().mean(1).median())


@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize("name", FAMILIES)
def test_the_native_kernels_are_about_as_near_float32_as_torch_s(tmp_path, name):
    family = FAMILIES[name]
    path = family.save(tmp_path)
    round_weights(path)

    exact = answers_of(path, family.requests, dtype="float32")
    native = answers_of(path, family.requests, dtype="bfloat16")
    in_torch = answers_of(path, family.requests, dtype="bfloat16", kernel_backend="torch")

    assert native.kernels[family.op] == "native"
    assert native.output_ids == in_torch.output_ids == exact.output_ids
    for phase, expected in exact.logprobs.items():
        native_error = median_error(native.logprobs[phase], expected)
        torch_error = median_error(in_torch.logprobs[phase], expected)
        print(f"{name} {phase}: native {native_error:.4f}, torch {torch_error:.4f}")
        assert native_error < 1.5 * torch_error, phase
        assert torch_error < 0.2, phase  # a fault in the family's own code would be in both
