"""Each feature gives on a GPU what it gives on a CPU, where other tests hold it against transformers."""

import pytest
import torch

import tritium
from support import HIDDEN, assert_same, fixed, prompt_of, save_tiny
from support.latent import save_deepseek
from support.ranks import MOE

pytestmark = pytest.mark.gpu

SMALL = {"dtype": "float32", "page_size": 4, "max_running_requests": 2, "chunked_prefill_size": 16}
PROMPTS = {"input_ids": [prompt_of(21), prompt_of(5, 1)]}
GREEDY = fixed(4)


def assert_as_on_a_cpu(path, request, params=GREEDY, **options):
    results = []
    for device in "cuda", "cpu":
        with tritium.Engine(path, device=device, max_total_tokens=256, **SMALL | options) as engine:
            results.append(engine.generate(sampling_params=params, return_logprob=True, **request))
            assert engine.stats()["compiles_after_start"] == 0
    assert_same(*results)


def test_sampling_grammars_and_every_kind_of_output(tiny):
    pytest.importorskip("llguidance")
    sampled = {"max_new_tokens": 5, "temperature": 0.9, "seed": 1}
    params = [
        sampled | {"top_p": 0.8, "frequency_penalty": 1.5, "logit_bias": {7: 3.0}},
        sampled | {"regex": "[a-f]{9}"},
    ]
    outputs = {"top_logprobs_num": 3, "token_ids_logprob": [0, 9], "logprob_start_len": 1, "return_hidden_states": True}
    assert_as_on_a_cpu(tiny, PROMPTS | outputs, params)


def test_supplied_embeddings(tiny):
    assert_as_on_a_cpu(tiny, {"input_embeds": torch.randn(19, HIDDEN, generator=torch.Generator().manual_seed(0))})


@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize(
    "options",
    [
        {"model_impl": "transformers"},
        {"quantization": "int8"},
        {"quantization": "int4"},
        {"quantization": "fp8", "activation_dtype": "model"},
        {"enable_pdmux": True},
        {"enable_kv_canary": True},
        {"disable_overlap_schedule": True},
    ],
    ids=str,
)
def test_an_option(tmp_path, options):
    path = save_tiny(tmp_path, hidden_size=128, intermediate_size=128, num_attention_heads=2, head_dim=64)
    assert_as_on_a_cpu(path, PROMPTS, **options)


def test_an_adapter_beside_the_base_model(tiny, tmp_path):
    from support.lora import save_adapter

    assert_as_on_a_cpu(tiny, PROMPTS | {"lora_path": ["own", None]}, lora_paths={"own": save_adapter(tmp_path, tiny)})


def test_an_adapter_on_experts_and_their_router(tmp_path):
    from support.lora import save_adapter

    path = save_tiny(tmp_path / "base", "Qwen3Moe", **MOE)
    adapters = {"own": save_adapter(tmp_path / "own", path)}
    assert_as_on_a_cpu(path, PROMPTS | {"lora_path": ["own", None]}, lora_paths=adapters, max_loras_per_batch=2)


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss", "Deepseek"])
def test_experts(tmp_path, family):
    sizes = {"Qwen3Moe": MOE, "GptOss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8}}
    path = save_tiny(tmp_path, family, **sizes[family]) if family in sizes else save_deepseek(tmp_path)
    assert_as_on_a_cpu(path, PROMPTS | {"return_routed_experts": True})


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("family", ["Qwen3VL", "Gemma3", "Qwen2Audio", "Whisper", "T5"])
def test_a_model_with_an_encoder(tiny_family, monkeypatch, family):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # by default its convolutions round float32
    pytest.importorskip("av")
    from support.media import marks, picture, plain, sound

    if family == "T5":
        request = PROMPTS
    elif family == "Whisper":
        request = {"prompt": "", "audio_data": sound(0)}
    else:
        modality, mark = next(iter(marks(family).items()))
        request = {"prompt": f"See {mark}!", f"{modality}_data": sound(0) if modality == "audio" else picture(0)}
    assert_as_on_a_cpu(tiny_family(family), request, plain(4))


def test_a_prefill_engine_hands_its_pages_to_a_decode_engine(tiny):
    pytest.importorskip("aiohttp")
    pytest.importorskip("uvicorn")
    from support.handover import paired

    results = []
    for device in "cuda", "cpu":
        with paired(tiny, device=device, **SMALL) as pair:
            results.append(pair.generate(None, GREEDY, input_ids=prompt_of(21), return_logprob=True)[0])
            assert pair.decode.stats()["cache_tiers"]["peer"]["hit_tokens"] == 20
    assert_same(*results)
