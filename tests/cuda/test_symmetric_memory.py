"""`enable_torch_symm_mem` on two GPUs with NVLink. On stand-in CUDA, torch's allocator and kernels are replaced."""

import os

import pytest
import torch
import torch.multiprocessing

from support import assert_oracle, fixed, prompt_of
from support.ranks import ranked
from support.symmetric_memory import run_rank

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]

# Each rank imports this. It fails any all-reduce by NCCL.
NO_NCCL = """
import os

import torch.distributed as dist

if os.getpid() != CALLER:
    dist.ProcessGroupNCCL.allreduce = None
"""


@pytest.fixture(autouse=True)
def nvlink():
    if not torch._C._distributed_c10d._detect_dma_connectivity(torch.autograd.DeviceType.CUDA, "nvlink").matrix[0][1]:
        pytest.skip("needs NVLink between the first two GPUs")


def test_small_sums_replay_in_a_graph_and_ranks_fall_back_together(tmp_path):
    torch.multiprocessing.spawn(run_rank, (str(tmp_path / "store"),), nprocs=2)


@pytest.mark.sweep(sample=0)
def test_an_engine_answers_as_transformers_does_without_nccl_s_all_reduce(tiny, tmp_path):
    plugin = tmp_path / "no_nccl.py"
    plugin.write_text(NO_NCCL.replace("CALLER", str(os.getpid())))
    options = {"device": "cuda", "dtype": "float32", "max_running_requests": 2, "chunked_prefill_size": 16}
    prompt = prompt_of(21)
    with ranked(
        tiny, tp_size=2, enable_torch_symm_mem=True, plugins=[plugin], watchdog_timeout=300, **options
    ) as engine:
        result = engine.generate(None, fixed(3), input_ids=prompt, return_logprob=True, logprob_start_len=0)
        assert engine.stats()["graph_replays"]
    assert_oracle(tiny, prompt, result)
