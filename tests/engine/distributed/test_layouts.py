"""Each layout, and the useful pairs, in real processes."""

import pytest
import torch

from support import SMOLLM, assert_oracle, fixed, prompt_of, reference
from support.ranks import SMALL, assert_answers, assert_survives_aborts, on_one_rank, ranked
from tritium.perf.model_spec import ModelSpec
from tritium.perf.tune.cases import find_tasks


def weights(stats):
    return [rank["weight_bytes"] for rank in stats["ranks"]]


def test_tensor_parallel_with_fewer_kv_heads_than_ranks(dense):
    with ranked(dense, tp_size=4) as engine:
        assert assert_answers(engine, dense)["graph_replays"]
        stream = engine.generate(None, fixed(90), input_ids=prompt_of(5), stream=True, rid="long")
        next(stream), engine.abort_request("long")
        assert list(stream)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
        assert engine.flush_cache() and not engine.stats()["pages_cached"]


def test_a_pipeline_with_uneven_stages_and_tied_weights(dense):
    with ranked(dense, pp_size=2) as engine:
        depths = []

        def watch(core):
            core.watch_steps(lambda *_: depths.append(1 + len(core.replicas[0].in_flight)))
            return core.replicas[0].planner.depth

        assert engine._loop.call(watch).result() == 3
        first, last = weights(assert_answers(engine, dense))
    assert max(depths) in (2, 3)  # a third step starts only if the host is quicker than the ranks
    layer = sum(each.nbytes for each in reference(dense).model.layers[0].parameters())
    assert first - last == layer


@pytest.mark.slow
def test_tensor_parallel_in_a_pipeline_of_experts(moe):
    with ranked(moe, tp=2, pp=3) as engine:
        stats = assert_answers(engine, moe)
    assert all(map(sum, stats["expert_load"])) and len(stats["expert_load"]) == 2


@pytest.mark.slow
def test_replicas_are_chosen_by_prefix_and_by_load(dense):
    with ranked(dense, dp_size=2, tp_size=2) as engine:

        def steps_for(prompts):
            before = engine.stats()["steps_by_group"]
            results = engine.generate(None, fixed(2), input_ids=prompts)
            taken = [new - old for new, old in zip(engine.stats()["steps_by_group"], before, strict=True)]
            return [bool(each) for each in taken], [each["meta_info"]["cached_tokens"] for each in results]

        first, second = prompt_of(24, 1), prompt_of(24, 2)
        assert steps_for([first]) == ([True, False], [0]) and steps_for([second]) == ([False, True], [0])
        assert steps_for([[*second, 1], [*second, 2]]) == ([False, True], [24, 24])
        assert steps_for([[*first, 1]]) == ([True, False], [24])
        assert steps_for([[*first, i] for i in range(16)])[0] == [True, True]  # too many to wait for one prefix
        assert_answers(engine, dense)
        stream = engine.generate("a", fixed(90), stream=True, rid="taken")
        with pytest.raises(ValueError, match="rid 'taken'"):
            engine.generate("b", rid="taken")
        list(stream)


@pytest.mark.slow
def test_data_parallel_attention_pads_or_packs_and_keeps_padding_from_the_router(moe):
    layout = {"tp_size": 4, "dp_size": 2, "enable_dp_attention": True}
    with ranked(moe, **layout) as engine:
        prompts = [prompt_of(length, length) for length in (45, 2, 7)]
        results = engine.generate(None, fixed(4), input_ids=prompts, return_routed_experts=True)
        chosen = torch.tensor([token for each in results for token in each["meta_info"]["routed_experts"]])
        counts = [chosen[:, layer].flatten().bincount(minlength=8).tolist() for layer in range(2)]
        assert engine.stats()["expert_load"] == counts
        stats = assert_answers(engine, moe)
    assert stats["step_forms"]["padded"] and stats["step_forms"]["packed"]
    tasks = find_tasks(ModelSpec({"model_path": moe, **SMALL, **layout}), [([1, 2, 3], 4)])
    assert stats["tuning"] and stats["tuning"].keys() <= {str(task.case) for task in tasks}  # so `tune` misses none


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"tp_size": 2, "ep_size": 2, "enable_two_batch_overlap": True},
        {"tp_size": 4, "ep_size": 2, "dp_size": 2, "enable_dp_attention": True, "enable_two_batch_overlap": True},
        {"tp_size": 2, "ep_size": 2, "dp_size": 2, "enable_dp_attention": True, "pp_size": 2},
    ],
    ids=["one group", "sliced blocks in attention groups", "pipeline"],
)
def test_experts_on_ranks_of_their_own_move_under_load(moe, options):
    with ranked(moe, enable_eplb=True, eplb_rebalance_num_iterations=15, **options) as engine:
        stats = assert_answers(engine, moe)
        if "pp_size" in options:
            assert_survives_aborts(engine, moe)
    forms = stats["step_forms"]
    assert stats["experts_moved"] and stats["graph_replays"] and forms["padded"] and forms["packed"]
    assert bool(forms["halves"]) == ("enable_two_batch_overlap" in options)


@pytest.mark.slow
def test_a_prefill_in_parts_on_two_ranks(moe):
    with ranked(moe, tp_size=2, enable_pdmux=True) as engine:
        stats = assert_answers(engine, moe)
        assert stats["steps"] > len(engine.step_records())  # only a prefill's last part has a record
    assert max(weights(stats)) < 1.15 * on_one_rank(moe, True)[1] / 2


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("options", [{"pp_size": 2}, {"tp_size": 3}])
def test_smollm(options):
    with ranked(
        SMOLLM, dtype="float32", page_size=16, max_total_tokens=256, chunked_prefill_size=8, **options
    ) as engine:
        texts = "The lighthouse keeper climbed the stairs every evening, lit the lamp, and", "def fibonacci(n):"
        prompts = [engine.input_processor.tokenizer.encode(text) for text in texts]
        results = engine.generate(None, fixed(8), input_ids=prompts, return_logprob=True, logprob_start_len=0)
        assert "Paris" in engine.chat([{"role": "user", "content": "What is the capital of France?"}])["text"]
        sizes = weights(engine.stats())
    for prompt, result in zip(prompts, results, strict=True):
        assert_oracle(SMOLLM, prompt, result)
    whole = sum(each.nbytes for each in reference(SMOLLM).parameters())
    whole += reference(SMOLLM).lm_head.weight.nbytes * ("pp_size" in options)  # both ends need the tied table
    assert all(abs(size * len(sizes) / whole - 1) < 0.01 for size in sizes)
