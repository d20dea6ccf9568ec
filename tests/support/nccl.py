"""A rank that replays every collective in a CUDA graph. It is here so that a new process can import it."""

import torch
import torch.distributed as dist

from tritium.compiler.cuda_graphs import CudaGraph
from tritium.kernels.distributed.collectives import Group


def collectives(x, group):
    """Call the ops themselves, since `Group` skips them for a group of one."""
    ops = torch.ops.tritium_ranks
    ops.all_reduce(total := x.clone(), group.handle)
    ops.broadcast(first := x.clone(), group.handle)
    return {
        "all_reduce": total,
        "broadcast": first,
        "all_gather": ops.all_gather(x, group.size, group.handle),
        "reduce_scatter": ops.reduce_scatter(x, group.size, group.handle),
        "all_to_all": ops.all_to_all(x, [], [], group.handle),
    }


def expected(inputs, rank):
    size = len(inputs)
    return {
        "all_reduce": sum(inputs),
        "broadcast": inputs[0],
        "all_gather": torch.cat(inputs),
        "reduce_scatter": sum(inputs).chunk(size)[rank],
        "all_to_all": torch.cat([x.chunk(size)[rank] for x in inputs]),
    }


def replay_collectives(rank, size, store_path):
    """Every replay has new values on every rank, so a result that is left from an earlier call is wrong."""
    torch.cuda.set_device(rank)
    backend = dist.ProcessGroupNCCL(dist.FileStore(store_path, size), rank, size, dist.ProcessGroupNCCL.Options())
    group = Group(rank, size, backend)
    with torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode():
        x = torch.zeros(4, 8, device="cuda")
        collectives(x, group)
        graph = CudaGraph(lambda: collectives(x, group))
        for seed in range(2):
            inputs = list(torch.randn(size, 4, 8, generator=torch.Generator().manual_seed(seed)))
            x.copy_(inputs[rank])
            torch.testing.assert_close(graph.replay(), expected(inputs, rank), check_device=False)
    del graph  # NCCL keeps a communicator until the graphs that use it are gone
    backend.shutdown()
