"""A rank that sums through symmetric memory. It is here so that a new process can import it."""

from contextlib import nullcontext
from functools import reduce
from unittest.mock import Mock, patch

import pytest
import torch
import torch.distributed as dist

from tritium.compiler.cuda_graphs import CudaGraph
from tritium.kernels.distributed import symmetric_memory
from tritium.kernels.distributed.collectives import Group
from tritium.kernels.distributed.interleaver import Interleaver
from tritium.kernels.distributed.symmetric_memory import ONE_SHOT_BYTES, TWO_SHOT_BYTES, Unavailable

SIZE = 2
WIDTH = 64
DTYPE = torch.bfloat16
ROW_BYTES = WIDTH * DTYPE.itemsize


def run_rank(rank, store_path):
    torch.cuda.set_device(rank)
    store = dist.FileStore(store_path, SIZE)
    backend = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), rank, SIZE, dist.ProcessGroupNCCL.Options())
    interleaver = Interleaver()

    def join(name):
        place = torch.device("cuda", rank), DTYPE, interleaver
        return symmetric_memory.join_symmetric_memory(name, backend, dist.PrefixStore(name, store), *place)

    with torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode():
        group = Group(rank, SIZE, Mock(wraps=backend), before_wait=interleaver.switch)
        group.symmetric = join("working")
        assert_sums_replay(group)
        assert_micro_batches_use_nccl(group, interleaver)
        assert_one_rank_s_failure_reaches_all(rank, join)
        torch.cuda.synchronize()
    backend.shutdown()


def assert_sums_replay(group):
    """Every replay has new values on every rank, so a buffer that is left from an earlier sum is wrong."""
    one_shot_rows = ONE_SHOT_BYTES // ROW_BYTES
    x = torch.zeros(TWO_SHOT_BYTES // ROW_BYTES + 1, WIDTH, dtype=DTYPE, device="cuda")

    def messages(x):
        small = [x[:1].clone(), x[:one_shot_rows].clone(), x[: one_shot_rows + 1].clone()]
        oddly_placed = [x[:4].clone()[:, :8], x[0].clone()[1:9]]
        for_nccl = [x.clone(), x[0, :3].clone(), x[:1].float()]
        return small + oddly_placed + for_nccl

    def sums():
        return [group.all_reduce(message) for message in messages(x)]

    sums()
    assert [call.args[0][0].shape for call in group.backend.allreduce.call_args_list] == [x.shape, (3,), (1, WIDTH)]
    graph = CudaGraph(sums)
    for seed in range(2):
        inputs = torch.randn(SIZE, *x.shape, generator=torch.Generator().manual_seed(seed)).to(DTYPE)
        x.copy_(inputs[group.rank])
        expected = [reduce(torch.add, terms) for terms in zip(*map(messages, inputs), strict=True)]
        torch.testing.assert_close([total.cpu() for total in graph.replay()], expected, rtol=0, atol=0)


def assert_micro_batches_use_nccl(group, interleaver):
    def micro_batch():
        return group.all_reduce(torch.ones(WIDTH, dtype=DTYPE, device=f"cuda:{group.rank}"))

    group.backend.reset_mock()
    assert [total.tolist() for total in interleaver.run(micro_batch, micro_batch)] == [[SIZE] * WIDTH] * 2
    assert group.backend.allreduce.call_count == 2


def assert_one_rank_s_failure_reaches_all(rank, join):
    real_sum = symmetric_memory.SymmetricAllReduce.all_reduce

    def wrong_sum(symmetric, x):
        real_sum(symmetric, x)
        x += 1

    no_memory = patch("torch.distributed._symmetric_memory.empty", side_effect=RuntimeError("no memory"))
    no_links = patch("torch._C._distributed_c10d._detect_dma_connectivity", return_value=Mock(matrix=[[0, 0]] * 2))
    faults = {
        "several machines": patch("socket.gethostname", return_value="another machine"),
        "NVLink failed on the group's rank 1: GPUs 0 and 1 have none": no_links,
        "allocating failed on the group's rank 1: no memory": no_memory,
        "rank 1: a sum is wrong": patch.object(symmetric_memory.SymmetricAllReduce, "all_reduce", wrong_sum),
    }
    for number, (message, fault) in enumerate(faults.items()):
        with fault if rank == 1 else nullcontext(), pytest.raises(Unavailable, match=message):
            join(f"fault-{number}")
