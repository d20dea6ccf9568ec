"""What a start on a GPU compiles, and on which threads."""

import logging
import threading
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import triton

import tritium
from tritium.compiler.parallel_builds import only_compiling
from tritium.kernels.catalog import ops

pytestmark = pytest.mark.gpu


def test_the_outputs_of_kernels_that_are_only_compiled_are_valid_indices():
    torch.full((1 << 16,), -1, dtype=torch.int32, device="cuda")  # the allocator gives this block out next
    with only_compiling():
        indices = torch.empty(1 << 16, dtype=torch.int32, device="cuda")
    assert not indices.any()


@pytest.mark.parametrize("drafter", [None, "ngram"])
def test_every_kernel_compiles_in_the_pool_of_threads(tiny, drafters, monkeypatch, drafter):
    threads = []
    compile_kernel = triton.compiler.compile

    def noting_the_thread(*args, **keywords):
        threads.append(threading.current_thread().name)
        return compile_kernel(*args, **keywords)

    monkeypatch.setattr(triton.compiler, "compile", noting_the_thread)
    for op in ops.values():
        for implementation in op.implementations.values():
            for kernel in implementation.source.kernels:  # forget what earlier tests have compiled
                monkeypatch.setattr(kernel, "device_caches", defaultdict(kernel.create_binder))
    options = {"dtype": "float32", "page_size": 4, "max_running_requests": 2, "chunked_prefill_size": 16}
    tritium.Engine(tiny, device="cuda", **options, **drafters.get(drafter, {})).shutdown()
    assert len(threads) > 8
    assert "tritium" not in threads  # the engine's own thread


def test_the_log_names_the_gpu_and_its_kernels_and_a_profile_is_written(tiny, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tritium")
    options = {"dtype": "float32", "page_size": 4, "max_running_requests": 2, "chunked_prefill_size": 16}
    with tritium.Engine(tiny, device="cuda", **options) as engine:
        engine.start_profile(tmp_path, num_steps=2)
        engine.generate("abc", {"max_new_tokens": 4, "ignore_eos": True})
        (path,) = engine.stop_profile()
    assert Path(path).stat().st_size
    assert torch.cuda.get_device_name() in caplog.text and "CUDA graphs, and" in caplog.text
    assert "kernels: triton" in caplog.text
