"""With `enable_deterministic_inference`, a request's logprobs have the same bits however it is scheduled."""

import pytest
from native_builds import TESTED_SETS, force_instructions

import tritium
from standin_cuda import sized
from support import assert_oracle, fixed, prompt_of, save_tiny
from support.drafts import draft_at_random
from support.latent import save_deepseek
from support.sparse import save_sparse
from support.v4 import save_v4

FAMILIES = {
    "Llama": {},
    "Qwen3Moe": {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 24},
    "Gemma2": {"sliding_window": 37},
    "GptOss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 37},
}


def assert_invariant(path, length, new, neighbours, **options):
    prompt, params = prompt_of(length), fixed(new, temperature=0.9, top_p=0.9, seed=5)
    others = [prompt[: length - 2 - i] + prompt_of(3 + i, i + 1) for i in range(neighbours)]
    options |= {"enable_deterministic_inference": True, "max_running_requests": sized(32, 2)}
    asked = {"return_logprob": True, "top_logprobs_num": 5, "raw_logprobs": True}  # as a prompt's are
    with tritium.Engine(path, **options) as engine:
        alone = engine.generate(None, params, input_ids=prompt, **asked)
        again = engine.generate(None, params, input_ids=prompt, **asked)
        crowded = engine.generate(None, params, input_ids=[*others, prompt], **asked)[-1]
        whole = prompt + alone["output_ids"]
        scored = engine.generate(None, fixed(0), input_ids=whole, logprob_start_len=length, **asked)["meta_info"]
    with tritium.Engine(path, chunked_prefill_size=13, page_size=4, disable_radix_cache=True, **options) as engine:
        chunked = engine.generate(None, params, input_ids=[others[0], prompt], **asked)[-1]
    assert again["meta_info"]["cached_tokens"] > 0 == alone["meta_info"]["cached_tokens"]
    for kind in ("token", "top"):
        found = [each["meta_info"][f"output_{kind}_logprobs"] for each in (alone, again, crowded, chunked)]
        assert found == [scored[f"input_{kind}_logprobs"]] * 4
    return prompt, alone


@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_cpu(tmp_path, family):
    path = save_tiny(tmp_path, family, hidden_size=204, **FAMILIES[family])
    assert_invariant(path, 90, 12, 20, device="cpu")


@pytest.mark.parametrize("instructions", TESTED_SETS, ids=lambda instructions: instructions.name)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sweep(sample=3)
def test_on_a_cpu_in_bfloat16(tmp_path, monkeypatch, family, instructions):
    force_instructions(monkeypatch, instructions)
    path = save_tiny(tmp_path, family, hidden_size=204, **FAMILIES[family])
    assert_invariant(path, 90, 6, 8, device="cpu", dtype="bfloat16")


@pytest.mark.parametrize("save", [save_deepseek, save_sparse, save_v4])
@pytest.mark.sweep(sample=1)
def test_on_a_cpu_in_bfloat16_with_latent_attention(tmp_path, save):
    assert_invariant(save(tmp_path), 45, 6, 4, device="cpu", dtype="bfloat16")


@pytest.mark.parametrize("save", [save_deepseek, save_sparse, save_v4])
def test_on_a_cpu_with_ops_that_run_on_torch(tmp_path, save):
    path = save(tmp_path)
    assert_oracle(path, *assert_invariant(path, 45, 6, 4, device="cpu"), greedy=False)


@pytest.mark.parametrize("kind", ["ngram", "standalone", "eagle3"])
def test_drafts_change_no_bit(tiny, drafters, kind):
    params, results = fixed(40, temperature=0.9, seed=5, logit_bias=dict.fromkeys(range(40, 44), 9.0)), []
    for options in {}, drafters[kind]:
        with tritium.Engine(tiny, device="cpu", enable_deterministic_inference=True, **options) as engine:
            if options:
                engine._loop.call(draft_at_random).result()
            results.append(engine.generate(None, params, input_ids=prompt_of(30), return_logprob=True)["meta_info"])
    assert results[1]["spec_accept_token_num"]
    assert results[0]["output_token_logprobs"] == results[1]["output_token_logprobs"]


@pytest.mark.slow
def test_in_triton(tiny):
    assert_oracle(tiny, *assert_invariant(tiny, 20, 3, 1, device="cpu", kernel_backend="triton"), greedy=False)


@pytest.mark.gpu
@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_gpu(tmp_path, family):
    path = save_tiny(tmp_path, family, hidden_size=sized(576, 48), **FAMILIES[family])
    assert_invariant(
        path,
        *sized((130, 12, 20), (20, 3, 1)),
        context_length=sized(160, 32),
        device="cuda",
        dtype="bfloat16",
        max_total_tokens=8192,
    )


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_backend": "torch"},
        {"dtype": "float16"},
        {"enable_torch_compile": True},
        {"model_impl": "transformers"},
    ],
)
def test_what_cannot_be_invariant_is_refused(tiny, options):
    with pytest.raises(tritium.InputError, match="enable_deterministic_inference"):
        tritium.Engine(tiny, device="cpu", enable_deterministic_inference=True, **options)
