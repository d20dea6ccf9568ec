"""The configs of published checkpoints run as docs/architectures.md says."""

import re
from pathlib import Path

import pytest
import transformers

from tritium.perf.verify.sweep import published_configs, sweep_one

PAGE = (Path(__file__).parents[2] / "docs" / "architectures.md").read_text()


def documented_outcome(name):
    return re.search(rf"^\| (\w+) \|.*`{re.escape(name)}`", PAGE, re.MULTILINE)[1]


def test_the_docs_list_every_published_config_and_at_least_78_run():
    outcomes = [documented_outcome(name) for name in published_configs()]
    assert len(outcomes) == 89 and sum(outcome in ("native", "fallback") for outcome in outcomes) >= 78


@pytest.mark.sweep(sample=5)
@pytest.mark.slow
@pytest.mark.skipif(f"transformers {transformers.__version__}:" not in PAGE, reason="the page is of another release")
@pytest.mark.parametrize("name", published_configs())
def test_a_published_config_builds_at_full_size_and_passes_verify(name):
    result = sweep_one(name)
    assert result.outcome == documented_outcome(name), result
