"""Prefill/decode disaggregation with data parallelism on either side, or on both."""

import pytest

import tritium
from support import assert_oracle, fixed, prompt_of
from support.handover import Pair
from support.ranks import SMALL

REPLICAS = {"dp_size": 2}
DP_ATTENTION = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefill_layout", "decode_layout"),
    [(REPLICAS, {}), ({}, DP_ATTENTION), (DP_ATTENTION, REPLICAS)],
    ids=["replicas to one device", "one device to dp attention", "dp attention to replicas"],
)
def test_every_replica_hands_over_or_takes_over_its_own_requests(tiny, prefill_layout, decode_layout):
    prompts = [prompt_of(length, length) for length in (33, 9, 17, 21, 13, 5)]
    prefill_options = SMALL | prefill_layout | {"disaggregation_bootstrap_port": 0}
    with (
        tritium.Engine(tiny, disaggregation_mode="prefill", **prefill_options) as prefill,
        tritium.Engine(tiny, disaggregation_mode="decode", **SMALL | decode_layout) as decode,
    ):
        pair = Pair(prefill, decode)
        results, first_results = pair.generate(None, fixed(6), input_ids=prompts, return_logprob=True)
        pair.assert_free()
        prefill_stats = prefill.stats()
        decode_stats = decode.stats()
        decode_tokens = sum(record["tokens"] for record in decode.step_records())

    for prompt, result, first_result in zip(prompts, results, first_results, strict=True):
        assert len(result["output_ids"]) == 6
        assert first_result["output_ids"] == result["output_ids"][:1]
        assert_oracle(tiny, prompt, result)
    # Every full page of every prompt came from the peer, so the decode side computed little else than its output.
    handed_tokens = sum(len(prompt) // 4 * 4 for prompt in prompts)
    assert decode_stats["cache_tiers"]["peer"]["hit_tokens"] == handed_tokens
    assert not decode_stats["cache_tiers"]["peer"]["errors"]
    assert decode_tokens < handed_tokens
    for layout, stats in ((prefill_layout, prefill_stats), (decode_layout, decode_stats)):
        if layout:
            assert len(stats["steps_by_group"]) == 2 and all(stats["steps_by_group"])
