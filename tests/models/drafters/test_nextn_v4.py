"""Drafts from DeepSeek V4's prediction head, which reads several residual streams."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import TOLERANCE, Bench, assert_oracle, fixed, prompt_of
from support.drafts import draft_at_random, logit_errors
from support.ranks import ranked
from support.v4 import save_v4
from support.v4_head import V4Head
from tritium import InputError

NEXTN = {"speculative_algorithm": "NEXTN", "speculative_num_steps": 3}


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    return V4Head(save_v4(tmp_path_factory.mktemp("target")), tmp_path_factory.mktemp("layer"))


@pytest.fixture(scope="module")
def whole(head, tmp_path_factory):
    return head.save(tmp_path_factory.mktemp("whole"))


@pytest.mark.parametrize("page_size", [1, 4])
def test_a_chain_s_logits_equal_a_forward_pass_without_a_cache(head, whole, page_size):
    bench = Bench(whole, page_size=page_size, chunked_prefill_size=7, disable_cuda_graph=True, **NEXTN)
    errors = logit_errors(draft_at_random(bench), head)
    # Both are longer than the window, and the second begins with cached pages of the first.
    for prompt in prompt_of(18), prompt_of(16) + prompt_of(3, 1):
        (result,) = bench.run([prompt], fixed(7))
        assert_oracle(head.path, prompt, result)
    assert result["meta_info"]["cached_tokens"]
    assert len(errors) > 10
    assert max(errors) < 10 * TOLERANCE


def test_accepted_drafts_give_the_head_the_target_s_streams(head, whole):
    """A bias towards two tokens makes the random head guess right about half the time."""
    bench = draft_at_random(Bench(whole, disable_cuda_graph=True, **NEXTN), none=0)
    errors = logit_errors(bench, head)
    (result,) = bench.run([prompt_of(9)], fixed(14, logit_bias={5: 50, 6: 50}))
    meta = result["meta_info"]
    assert 0 < meta["spec_accept_token_num"] < meta["spec_draft_token_num"]
    assert max(errors) < 10 * TOLERANCE


def test_with_an_fp8_cache_drafts_change_no_token(whole):
    prompts = [prompt_of(21), prompt_of(5, 1)]
    options = {"kv_cache_dtype": "fp8", "max_running_requests": 2}
    plain = Bench(whole, **options).run(prompts, fixed(8))
    bench = draft_at_random(Bench(whole, **options, **NEXTN), none=0)
    drafted = bench.run(prompts, fixed(8))
    assert [result["output_ids"] for result in drafted] == [result["output_ids"] for result in plain]
    assert bench.core.stats()["drafted_tokens"]
    (window_pool,) = bench.core.runner.decoding.drafter.caches[0]
    assert window_pool.dtype == torch.float8_e4m3fn


def test_a_head_with_fp8_weights_drafts_as_its_dequantised_twin_does(whole, tmp_path):
    """DeepSeek stores a block's power of two as `scale`, beside the weight."""
    twin = shutil.copytree(whole, tmp_path / "twin")
    quantised = shutil.copytree(whole, tmp_path / "quantised")
    floats = load_file(twin / "model.safetensors")
    stored = dict(floats)
    for name in filter(re.compile(r"mtp\.0\.([eh]_proj|attn\.wo_[ab])\.weight").match, floats):
        stored[name] = floats[name].mul(4).to(torch.float8_e4m3fn)
        stored[name.replace(".weight", ".scale")] = torch.full((1, 1), 0.25).to(torch.float8_e8m0fnu)
        floats[name] = stored[name].float() / 4
    save_file(floats, twin / "model.safetensors")
    save_file(stored, quantised / "model.safetensors")
    config = json.loads((quantised / "config.json").read_text())
    (quantised / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))

    outputs = []
    for folder in twin, quantised:
        bench = Bench(str(folder), disable_cuda_graph=True, **NEXTN)
        bench.run([prompt_of(9)], fixed(1))
        outputs.append(bench.core.runner.decoding.drafter.last_hidden[:-1])
    assert len(stored) == len(floats) + 4
    assert outputs[0].any()
    torch.testing.assert_close(*outputs, atol=10 * TOLERANCE, rtol=0)


@pytest.mark.slow
def test_the_head_drafts_on_the_last_stage_of_sharded_ranks(head, whole):
    with ranked(whole, tp_size=2, pp_size=2, **NEXTN) as engine:
        engine._loop.call(lambda core: draft_at_random(core.replicas[0])).result()
        result = engine.generate(None, fixed(10), input_ids=prompt_of(12), return_logprob=True)
        assert engine.stats()["drafted_tokens"]
    assert_oracle(head.path, prompt_of(12), result)


def test_trees_are_refused(whole):
    with pytest.raises(InputError, match="takes only chains"):
        Bench(whole, speculative_eagle_topk=2, **NEXTN)
