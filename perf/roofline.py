"""The least time that the hardware allows for a piece of work, from ceilings measured in the same run."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from tritium.kernels.registry import Cost
from tritium.models.decoder import Decoder
from tritium.models.layers import Linear


class Ceilings(NamedTuple):
    bytes_per_second: float  # of a large copy, reads and writes together
    flops_per_second: float  # of a large matrix product

    def seconds(self, cost: Cost) -> float:
        return max(cost.bytes / self.bytes_per_second, cost.flops / self.flops_per_second)


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    on_gpu = device.type == "cuda"

    def fastest(work: Callable[[], object]) -> float:
        calls, best = 10 if on_gpu else 1, float("inf")
        for _ in range(5):
            start = time.perf_counter()
            for _ in range(calls):
                work()
            if on_gpu:
                torch.cuda.synchronize(device)
            best = min(best, (time.perf_counter() - start) / calls)
        return best

    source = torch.ones(1 << 28 if on_gpu else 1 << 26, device=device)
    target, size = torch.empty_like(source), 8192 if on_gpu else 1024
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return Ceilings(
        2 * source.nbytes / fastest(lambda: target.copy_(source)), 2 * size**3 / fastest(lambda: matrix @ matrix.T)
    )


def ideal_steps(model: Decoder, requests: Sequence[tuple[list[int], int]], weight_size: int) -> list[Cost]:
    """The cost of each step if all (prompt, output length) requests start at once.

    A prefix that they all share is computed and read once. `weight_size` is the bytes of one stored weight.
    """
    head = model.lm_head.weight.numel()
    body = sum(module.weight.numel() for module in model.layers.modules() if isinstance(module, Linear))
    token_bytes = (
        sum(2 * g.kv_heads * g.head_dim for g in model.layer_groups) * model.embed_tokens.weight.element_size()
    )
    pair_flops = sum(4 * g.heads * g.head_dim for g in model.layer_groups)
    prompts, outputs = np.array([len(ids) for ids, _ in requests]), np.array([count for _, count in requests])
    columns = zip(*(ids for ids, _ in requests), strict=False)
    shared = next((i for i, column in enumerate(columns) if len(set(column)) > 1), int(prompts.min()))

    tokens, pairs = shared + (prompts - shared).sum(), (shared**2 + (prompts**2 - shared**2).sum()) // 2
    flops = 2 * (int(tokens) * body + len(requests) * head) + int(pairs) * pair_flops
    steps = [Cost((body + head) * weight_size + int(tokens) * token_bytes, flops)]
    for step in range(1, outputs.max()):
        lengths = prompts[outputs > step] + step
        read = (body + head) * weight_size + int(shared + (lengths - shared).sum()) * token_bytes
        steps.append(Cost(read, 2 * len(lengths) * (body + head) + int(lengths.sum()) * pair_flops))
    return steps
