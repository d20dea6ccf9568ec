"""NCCL's collectives move data between GPUs, and an engine on several answers as transformers does."""

import pytest
import torch
import torch.multiprocessing

import tritium
from support import assert_oracle, fixed, prompt_of, save_tiny
from support.drafts import draft_at_random
from support.nccl import replay_collectives
from support.ranks import MOE, ranked
from support.updates import save_trained, trainer

pytestmark = pytest.mark.gpu
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

SAMPLED = pytest.mark.sweep(sample=1)
SMALL = {"device": "cuda", "dtype": "float32", "page_size": 4, "max_running_requests": 2, "chunked_prefill_size": 16}


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=needs_two)])
def test_collectives_replay_in_a_cuda_graph(tmp_path, size):
    torch.multiprocessing.spawn(replay_collectives, (size, str(tmp_path / "store")), nprocs=size)


@needs_two
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("Llama", {"tp_size": 2}),
        pytest.param("Llama", {"pp_size": 2}, marks=SAMPLED),
        pytest.param("Qwen3Moe", {"tp_size": 2, "ep_size": 2}, marks=SAMPLED),
        pytest.param("Qwen3Moe", {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}, marks=SAMPLED),
        pytest.param("Llama", {"tp_size": 2, "enable_deterministic_inference": True}, marks=SAMPLED),
    ],
    ids=["tp", "pp", "ep", "dp attention", "deterministic"],
)
def test_two_gpus_answer_as_transformers_does(tmp_path, family, layout):
    path = save_tiny(tmp_path, family, **MOE if family == "Qwen3Moe" else {})
    prompts = [prompt_of(21), prompt_of(5, 1)]
    with ranked(path, **SMALL, **layout, watchdog_timeout=300) as engine:
        results = engine.generate(None, fixed(5), input_ids=prompts, return_logprob=True, logprob_start_len=0)
        stats = engine.stats()
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(path, prompt, result)
    assert stats["graph_replays"] and stats["kernels"]["attention"] == "triton"


@needs_two
def test_the_last_stage_sends_its_drafts_and_what_it_accepted(tiny):
    options = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": tiny, "speculative_num_steps": 1}
    with ranked(tiny, **SMALL, **options, pp_size=2, watchdog_timeout=300) as engine:
        engine._loop.call(lambda core: draft_at_random(core.replicas[0], none=0)).result()
        result = engine.generate(None, fixed(6), input_ids=prompt_of(5), return_logprob=True)
        stats = engine.stats()
    assert_oracle(tiny, prompt_of(5), result)
    assert stats["accepted_tokens"] and stats["graph_replays"] == stats["steps"]


@needs_two
def test_a_trainer_on_another_gpu_pushes_new_weights(tiny, tmp_path):
    newer, prompt = save_trained(tmp_path / "newer", tiny), prompt_of(9)
    with trainer() as pusher, tritium.Engine(tiny, **SMALL) as engine:
        engine.init_weights_update_group(**pusher.open_group(backend="nccl"))
        engine.update_weights_from_distributed(**pusher.push(newer))
        pusher.wait()
        assert_oracle(newer, prompt, engine.generate(None, fixed(3), input_ids=prompt, return_logprob=True))
