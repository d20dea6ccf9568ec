"""Adapters equal PEFT where a layer's rows are not simply the tokens of one rank's step."""

import pytest

from support import prompt_of
from support.lora import EXPERTS_ONLY, PROMPTS, assert_mixed_on_ranks, save_adapter
from support.ranks import ranked
from support.sparse import save_sparse

pytestmark = pytest.mark.slow
ROOMY = {"max_total_tokens": 256, "max_loras_per_batch": 2}


@pytest.fixture(scope="module")
def three_folders(moe, moe_folders, tmp_path_factory):
    """One more adapter than there are slots, so that slots change hands."""
    return moe_folders | {"third": save_adapter(tmp_path_factory.mktemp("third"), moe, 9, **EXPERTS_ONLY)}


def test_attention_groups_apply_each_others_adapters_in_micro_batches(moe, three_folders):
    layout = {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True, "enable_two_batch_overlap": True}
    with ranked(moe, lora_paths=three_folders, **ROOMY, **layout) as engine:
        assert_mixed_on_ranks(engine, moe, three_folders, [*PROMPTS, prompt_of(60, 1), prompt_of(41, 2)])
        # The idle group must load the adapter too, since it holds half of each MLP and expert.
        for name, folder in three_folders.items():
            assert_mixed_on_ranks(engine, moe, {name: folder}, [prompt_of(40, len(name))], tokens=3)
        stats = engine.stats()
    assert all(stats["steps_by_group"]) and all(stats["step_forms"].values()) and stats["graph_replays"]


@pytest.mark.parametrize(
    "layout",
    [
        {"tp_size": 2, "ep_size": 2, "enable_two_batch_overlap": True},
        {"tp_size": 4, "ep_size": 2, "dp_size": 2, "enable_dp_attention": True},
    ],
    ids=["one group", "sliced blocks in attention groups"],
)
def test_adapters_follow_their_experts_to_other_ranks(moe, three_folders, layout):
    rebalancing = {"enable_eplb": True, "eplb_rebalance_num_iterations": 4}
    with ranked(moe, lora_paths=three_folders, **ROOMY, **layout, **rebalancing) as engine:
        assert_mixed_on_ranks(engine, moe, three_folders, tokens=12)
        assert engine.stats()["experts_moved"]
        assert_mixed_on_ranks(engine, moe, three_folders, PROMPTS[::-1])  # slots are filled anew, after the moves
        forms = engine.stats()["step_forms"]
    assert forms["padded"] and forms["packed"] and bool(forms["halves"]) == ("enable_two_batch_overlap" in layout)


def test_under_context_parallel_prefill(tmp_path):
    base = save_sparse(tmp_path / "base", "DeepseekV32")
    projections = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
    folders = {
        "attention": save_adapter(tmp_path / "attention", base, target_modules=projections),
        "indexer": save_adapter(tmp_path / "indexer", base, 1, target_modules=["wq_b", "wk", "weights_proj"]),
    }
    with ranked(base, lora_paths=folders, tp_size=2, enable_prefill_cp=True, **ROOMY) as engine:
        assert_mixed_on_ranks(engine, base, folders, [prompt_of(length, length) for length in (21, 33, 5, 3)], tokens=4)
        assert "deal_tokens" in engine.stats()["kernels"]
