"""The KV canary with several ranks and with a split prefill: quiet on an intact cache, loud on a corrupted one."""

import os

import pytest
import torch

from support import Bench, assert_oracle, fixed, prompt_of
from support.ranks import PROMPTS, ranked

VICTIM = list(range(1, 11))

# Ranks load it as a plugin. The last rank of a replica alters one of the victim's values before its third decode step.
CORRUPTER = """
import os
from tritium.engine.worker.runner import Runner

launch = Runner.launch

def corrupt_and_launch(runner, plan, allocators):
    ranks, tables = runner.kernels.ranks, runner.lowering.tables
    is_last = all(group.rank == group.size - 1 for group in (ranks.attention, ranks.pipeline))
    for row, query_len, seq_len in zip(plan.rows.tolist(), plan.query_lens, plan.seq_lens):
        if is_last and (query_len, seq_len) == (1, 13) and tables.tokens[row, :10].tolist() == {victim}:
            runner.kv_cache.layers[-1].pools[1][int(tables.page_ids[0, row, 1]), 2] += 1e-3
    return launch(runner, plan, allocators)

if os.getpid() != {test_pid}:
    Runner.launch = corrupt_and_launch
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "faulty_ranks"),
    [
        ({"tp_size": 2, "enable_hierarchical_cache": True}, [1]),
        ({"pp_size": 2}, [1]),
        ({"dp_size": 2}, [0, 1]),
        ({"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}, [0, 1]),
    ],
    ids=["tp and host tier", "pp", "dp", "dp attention"],
)
def test_a_slot_that_is_corrupted_on_one_rank_fails_only_its_request(tiny, tmp_path, layout, faulty_ranks):
    plugin = tmp_path / "corrupter.py"
    plugin.write_text(CORRUPTER.format(victim=VICTIM, test_pid=os.getpid()))
    with ranked(tiny, enable_kv_canary=True, plugins=[str(plugin)], **layout) as engine:
        for _ in range(2):  # the second round reads pages from the prefix cache, and from the host if there is one
            results = engine.generate(None, fixed(8), input_ids=PROMPTS, return_logprob=True)
            for prompt, result in zip(PROMPTS, results, strict=True):
                assert len(result["output_ids"]) == 8
                assert_oracle(tiny, prompt, result)
        stats = engine.stats()
        assert not stats["canary_faults"] and all(stats["steps_by_group"])
        assert "enable_hierarchical_cache" not in layout or stats["cache_tiers"]["host"]["hit_tokens"]

        victim, other = engine.generate(None, fixed(8), input_ids=[VICTIM, PROMPTS[4]], return_logprob=True)
        message = victim["meta_info"]["finish_reason"]["message"]
        assert "token 7 at position 6, but it has been overwritten" in message
        assert any(f"on rank {rank}," in message for rank in faulty_ranks)
        assert [len(result["output_ids"]) for result in (victim, other)] == [3, 8]
        assert_oracle(tiny, VICTIM, victim)
        assert_oracle(tiny, PROMPTS[4], other)
        assert engine.stats()["canary_faults"] == 1


@pytest.mark.parametrize("corrupts", [False, True])
def test_the_canary_checks_a_prefill_that_runs_in_parts_between_decode_steps(tiny, corrupts):
    bench = Bench(tiny, enable_kv_canary=True, enable_pdmux=True, chunked_prefill_size=16)
    parts = []
    bench.core.watch_steps(lambda plan, *_: parts.append(plan.part[1]))
    decoding_prompt = prompt_of(5)
    decoding = bench.submit(decoding_prompt, fixed(20))
    bench.step()
    long_prompt = prompt_of(40, 1)
    prefilling = bench.submit(long_prompt, fixed(3))
    while max(parts) == 1:  # until the first chunk has run in parts
        bench.step()
    if corrupts:
        page_id = int(bench.scheduler.allocators[0].table[prefilling.request.row, 0])
        with torch.inference_mode():
            bench.core.runner.kv_cache.layers[0].pools[1][page_id, 1] += 1e-3
    bench.finish()

    assert parts.count(2) >= 2
    assert bench.core.stats()["canary_faults"] == corrupts
    assert len(bench.results[prefilling]["output_ids"]) == (0 if corrupts else 3)
    assert_oracle(tiny, long_prompt, bench.results[prefilling])
    assert len(bench.results[decoding]["output_ids"]) == 20
    assert_oracle(tiny, decoding_prompt, bench.results[decoding])
