from functools import cache

import pytest
import torch

import tritium
from support import save_tiny


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def tiny_qwen3(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("qwen3"), "Qwen3")


@pytest.fixture(scope="session")
def shared_engine(tiny):
    with tritium.Engine(model_path=tiny, device="cpu", page_size=4, chunked_prefill_size=32) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    """Starts with an empty cache, and must end with balanced books."""
    assert shared_engine.flush_cache()
    yield shared_engine
    stats = shared_engine.stats()
    assert stats["pages_free"] + stats["pages_cached"] == stats["pages_total"]
    assert stats["running_requests"] == stats["waiting_requests"] == 0


@pytest.fixture(scope="session")
def tiny_family(tmp_path_factory):
    """A family with an encoder, by the start of its architecture's name."""
    from support_media import save_family

    return cache(lambda family: save_family(tmp_path_factory.mktemp(family), family))
