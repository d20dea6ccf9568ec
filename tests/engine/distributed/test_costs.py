"""The cost model has the counters' traffic, and the manual has the model's table."""

import json
import runpy
from pathlib import Path

import pytest

from tritium.perf.counters.ranks import DECODE_TOKENS, LAYOUTS
from tritium.perf.results import read_results

ROOT = Path(__file__).parents[3]
COSTS = runpy.run_path(str(ROOT / "examples" / "layout_costs.py"))
COUNTERS = {each.name: each.samples[0] for each in read_results(ROOT / "perf" / "baselines" / "counters.json").metrics}
SIZES = "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads"


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_model_s_collectives_and_bytes_are_the_counters(name):
    options = LAYOUTS[name]
    config = json.loads((ROOT / "perf" / "configs" / options["model_path"] / "config.json").read_text())
    experts = config.get("num_experts", 1), config.get("num_experts_per_tok", 1)
    model = COSTS["Model"](*(config[size] for size in SIZES), 128, 0, config["vocab_size"], *experts)
    layout = COSTS["Layout"](*(options.get(f"{size}_size", 1) for size in ("tp", "pp", "dp", "ep")))
    _, counts, sizes = zip(*COSTS["traffic"](model, layout, DECODE_TOKENS), strict=True)
    assert [sum(counts), sum(sizes)] == [
        COUNTERS[f"ranks.{name}.decode.{kind}"] for kind in ("collectives", "bytes_sent")
    ]


def test_one_rank_has_no_collective_and_one_of_eight_an_eighth_of_the_weights():
    assert COUNTERS["step.collectives"] == 0
    assert COUNTERS["ranks.llama_tp8.weight_bytes"] == pytest.approx(2 * 8.03e9 / 8, rel=0.01)
    assert COUNTERS["ranks.moe_tp8_dp2_ep8.weight_bytes"] == pytest.approx(2 * 30.5e9 / 8, rel=0.06)


def test_the_manual_has_the_model_s_table_and_the_counters():
    page = (ROOT / "docs" / "distributed.md").read_text()
    assert COSTS["table"]() in page
    for name in LAYOUTS:
        count, size = (COUNTERS[f"ranks.{name}.decode.{kind}"] for kind in ("collectives", "bytes_sent"))
        assert f"| {count:.0f} | {size / 1e6:.1f} |" in next(line for line in page.splitlines() if f"`{name}`" in line)
