"""The core reaches features only through admission stages and step hooks."""

import re
from pathlib import Path

import pytest

from tritium.engine import core

FEATURES = (
    r"tier|encoder|adapter|lora|canary|grammar|guide|mask|draft|hand-?over|disaggregat|updater|kv_transfer"
    r"|pipeline|pdmux|speculat|\broom|\btally"
)


@pytest.mark.parametrize("path", sorted(Path(core.__file__).parent.glob("*.py")), ids=lambda path: path.stem)
def test_the_files_of_the_core_name_no_feature(path):
    assert not re.findall(FEATURES, path.read_text(), re.IGNORECASE)
