import gc
import logging
import os
import sys
import zlib
from functools import cache

import pytest
import torch

import standin_cuda
import tritium
from support import save_tiny
from tritium.engine.worker import dtypes

pytest_plugins = ["support.sweeps"]

THREADS = torch.get_num_threads()


@cache
def set_aside_imports(generation):
    """Each engine's shutdown searches for garbage, and would go through all that the libraries hold."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


def choose_threads(item):
    """Tiny models are slower on several threads. Kernels and real models keep them all, so that a race can show."""
    marked = any(item.get_closest_marker(name) for name in ("hub", "gpu", "threads"))
    if (marked or item.path.parent.name in ("kernels", "quantised")) and not standin_cuda.is_active():
        os.environ.pop("OMP_NUM_THREADS", None)
        torch.set_num_threads(THREADS)
    else:
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--frontend-workers", type=int, help="answer the tests' HTTP requests in this many processes")


def pytest_configure(config):
    gc.set_threshold(20_000)  # as the command line does: imports bring a million lasting objects
    if config.getoption("--frontend-workers"):
        from support.server import default_options

        default_options["tokenizer_worker_num"] = config.getoption("--frontend-workers")


def pytest_runtest_setup(item):
    choose_threads(item)
    set_aside_imports(len(sys.modules) // 200)
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    patches_server = item.get_closest_marker("in_process") or "monkeypatch" in item.fixturenames
    if patches_server and item.config.getoption("--frontend-workers"):
        pytest.skip("changes the server from inside its process")
    if item.get_closest_marker("real_gpu") and standin_cuda.is_active():
        pytest.skip("needs a GPU itself, not the stand-in")
    if item.get_closest_marker("standin") and not standin_cuda.is_active():
        pytest.skip("needs stand-in CUDA")


@pytest.fixture(autouse=True, scope="session")
def auto_is_float32_on_any_cpu():
    """The oracle's tolerance is float32's. A test with a bfloat16 checkpoint in other processes names the dtype."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dtypes, "cpu_has_bfloat16", lambda: False)
        yield


@pytest.fixture(autouse=True)
def restore_log_level():
    """`serve` and `log_level` set the level for the whole process."""
    logger = logging.getLogger("tritium")
    level = logger.level
    yield
    logger.setLevel(level)


@pytest.fixture(autouse=True)
def no_faults_on_the_stand_in(request):
    """Each test has its own order of streams, and fails on a driver's error even if something swallowed that."""
    if not standin_cuda.is_active():
        yield
        return
    standin_cuda.seed(zlib.crc32(f"{request.config.getoption('--sweep-seed')} {request.node.name}".encode()))
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # work that is still queued belongs to this test
    assert standin_cuda.take_faults() == []


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def tiny_qwen3(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("qwen3"), "Qwen3")


@pytest.fixture(scope="session")
def drafters(tiny, tmp_path_factory):
    """Options for each kind of speculation on `tiny`. All get some guesses accepted, and not all."""
    from support.drafts import save_head, save_twin

    twin, head = save_twin(tmp_path_factory.mktemp("twin"), tiny), save_head(tmp_path_factory.mktemp("head"), tiny, 1)
    head3 = save_head(tmp_path_factory.mktemp("head3"), tiny, 3, taps=[0, 0, 1])
    kinds = {"ngram": {"speculative_algorithm": "NGRAM", "speculative_num_steps": 3}}
    for name, path in ("standalone", twin), ("eagle", head), ("eagle3", head3):
        kinds[name] = {"speculative_algorithm": name, "speculative_draft_model_path": path, "speculative_num_steps": 3}
        kinds[f"{name} tree"] = kinds[name] | {"speculative_eagle_topk": 3, "speculative_num_draft_tokens": 9}
    return kinds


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
    from support.media import save_family

    return cache(lambda family: save_family(tmp_path_factory.mktemp(family), family))
