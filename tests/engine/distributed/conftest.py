import sys

import pytest

from support import save_tiny
from support.ranks import MOE


def pytest_runtest_setup(item):
    if sys.platform != "linux":
        pytest.skip("finds processes in /proc")


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """Tied, biased and with an odd number of layers, two of which have a window."""
    sizes = {"num_hidden_layers": 3, "num_attention_heads": 4, "tie_word_embeddings": True}
    window = {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1}
    return save_tiny(tmp_path_factory.mktemp("dense"), "Qwen2", **sizes, **window)


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    """A dense layer between two mixtures."""
    return save_tiny(tmp_path_factory.mktemp("moe"), "Qwen3Moe", num_hidden_layers=3, num_attention_heads=4, **MOE)
