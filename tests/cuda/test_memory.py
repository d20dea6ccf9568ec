"""An engine takes the device's memory as its options say, and gives all of it back."""

import gc

import pytest
import torch

import standin_cuda
import tritium
from support import assert_oracle, fixed, prompt_of, save_tiny
from support.ranks import MOE
from support.updates import save_trained, tensors_of
from tritium.engine.worker.runner import Runner
from tritium.engine.worker.warm_up import WarmUp

pytestmark = pytest.mark.gpu

MIB = 1 << 20
SMALL = {"device": "cuda", "dtype": "float32", "page_size": 4, "max_running_requests": 2, "chunked_prefill_size": 16}
POOL = {"max_total_tokens": 200 * MIB // 512}  # a token of the tiny model takes 512 bytes
# torch keeps a cuBLAS workspace of 32 MiB for each stream, and a few small tensors.
KEPT_BY_TORCH = 36 * MIB


def reserved():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # those of earlier tests' streams
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def assert_serves(engine, path):
    prompt = prompt_of(9)
    assert_oracle(path, prompt, engine.generate(None, fixed(3), input_ids=prompt, return_logprob=True))


@pytest.mark.standin
def test_the_pool_takes_what_is_free_beside_other_tenants(tmp_path):
    path = save_tiny(tmp_path, max_position_embeddings=1 << 18)
    pool_bytes = []
    with standin_cuda.device_memory(reserved() + 1700 * MIB):
        for tenant_bytes in 0, 100 * MIB:
            reserved()
            tenant = torch.empty(tenant_bytes, dtype=torch.uint8, device="cuda")
            with tritium.Engine(path, **SMALL | {"page_size": 64}) as engine:
                pool_bytes.append(engine.stats()["pool_bytes"])
                assert_serves(engine, path)
        tenant = torch.empty(600 * MIB, dtype=torch.uint8, device="cuda")
        with pytest.raises(tritium.InputError, match="no memory is left for the KV pool"):
            tritium.Engine(path, **SMALL | {"page_size": 64})
    assert tenant.nbytes and pool_bytes[1] > 100 * MIB
    assert pool_bytes[0] - pool_bytes[1] == pytest.approx(100 * MIB, abs=8 * MIB)


def test_shutdown_gives_the_memory_back_while_the_engine_and_its_errors_are_still_held(tiny):
    before = reserved()
    with tritium.Engine(tiny, **SMALL, **POOL) as engine:
        assert torch.cuda.memory_reserved() > before + 200 * MIB
        assert_serves(engine, tiny)
        with pytest.raises(tritium.InputError) as refusal:
            engine.update_weights_from_tensor({"unknown": torch.ones(4)})
    assert refusal.value and torch.cuda.memory_reserved() <= before + KEPT_BY_TORCH


def fail(runner, *_):
    raise torch.OutOfMemoryError("planted")


@pytest.mark.parametrize("stage", ["warm-up", "chat template"])
def test_a_start_that_fails_gives_the_memory_back_while_its_error_is_still_held(tiny, monkeypatch, stage):
    """A caller that tries again with smaller options does so in an `except` block."""
    before = reserved()
    options = {"chat_template": "/no/such/template.jinja"} if stage == "chat template" else {}
    if stage == "warm-up":
        monkeypatch.setattr(WarmUp, "capture_graphs", fail)
    with pytest.raises((torch.OutOfMemoryError, tritium.InputError), match=r"planted|template") as failure:
        tritium.Engine(tiny, **SMALL, **POOL, **options)
    assert failure.value and torch.cuda.memory_reserved() <= before + KEPT_BY_TORCH


def test_a_start_that_poisons_the_device_reports_its_own_error(tiny, monkeypatch):
    """After an illegal access every CUDA call fails, those that clean up too."""

    def poison(*_):
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: fail(None))
        raise RuntimeError("an illegal memory access was encountered")

    monkeypatch.setattr(WarmUp, "capture_graphs", poison)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        tritium.Engine(tiny, **SMALL, **POOL)


def test_an_engine_that_fails_gives_the_memory_back_and_says_where_it_failed(tiny, monkeypatch):
    before = reserved()
    with tritium.Engine(tiny, **SMALL, **POOL) as engine:
        monkeypatch.setattr(Runner, "launch", fail)
        with pytest.raises(tritium.EngineError, match="planted") as failure:
            assert_serves(engine, tiny)
    assert torch.cuda.memory_reserved() <= before + KEPT_BY_TORCH
    assert "in fail" in "".join(failure.value.__cause__.__notes__)


def test_released_memory_goes_to_others_and_graphs_are_valid_after_resuming(tiny, tmp_path):
    newer = save_trained(tmp_path / "newer", tiny)
    before = reserved()
    with tritium.Engine(tiny, **SMALL, **POOL) as engine:
        assert_serves(engine, tiny)
        engine.release_memory_occupation()
        assert torch.cuda.memory_reserved() <= before + KEPT_BY_TORCH + 4 * MIB  # the tables stay
        squatter = torch.full((50 * MIB,), torch.nan, device="cuda")
        engine.resume_memory_occupation()
        assert_serves(engine, tiny)
        engine.update_weights_from_disk(newer)
        assert_serves(engine, newer)
        stats = engine.stats()
    assert squatter.isnan().all()
    assert stats["graph_replays"] == stats["steps"] and not stats["compiles_after_start"]


def test_a_quantised_update_keeps_the_graphs_and_equals_a_fresh_start(tmp_path):
    old = save_tiny(tmp_path / "old", "Qwen3Moe", num_hidden_layers=1, **MOE)
    new = save_trained(tmp_path / "new", old)

    def logprobs(engine):
        result = engine.generate(None, fixed(3), input_ids=prompt_of(5), return_logprob=True)
        return result["meta_info"]["output_token_logprobs"]

    options = SMALL | {"quantization": "int4", "max_total_tokens": 256}
    with tritium.Engine(new, **options) as fresh:
        expected = logprobs(fresh)
    with tritium.Engine(old, **options) as engine:
        assert logprobs(engine) != expected
        engine.update_weights_from_tensor({name: tensor.cuda() for name, tensor in tensors_of(new).items()})
        assert logprobs(engine) == expected
        stats = engine.stats()
    assert stats["graph_replays"] == stats["steps"] and not stats["compiles_after_start"]
