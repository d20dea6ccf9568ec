"""The core's loop reaches features only through admission stages and step hooks."""

import re
from pathlib import Path

import pytest

from tritium.engine import core

FEATURES = r"tier|encoder|adapter|lora|canary|grammar|guide|mask|draft|hand-?over|disaggregat|updater|kv_transfer"


@pytest.mark.parametrize("name", ["engine_core", "replica", "job_table", "step_log", "thread"])
def test_the_files_of_the_loop_name_no_feature(name):
    source = (Path(core.__file__).parent / f"{name}.py").read_text()
    assert not re.findall(FEATURES, source, re.IGNORECASE)
