"""The least time that the hardware allows for a piece of work, from ceilings measured in the same run."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from tritium.kernels.linear.quantised import BITS
from tritium.kernels.runtime.registry import Cost
from tritium.models.layers.embedding import Embedding
from tritium.models.model import Model
from tritium.models.weights.formats.quantised import Quantised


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


def ideal_steps(model: Model, config: Any, requests: Sequence[tuple[list[int], int]], weight_size: int) -> list[Cost]:
    """The cost of each step if all (prompt, output length) requests start at once.

    A prefix that they all share is computed and read once. `weight_size` is the bytes of one stored weight. Tokens
    are taken to choose their experts at random.
    """
    counts, sizes, most = Counter[int](), Counter[int](), 1  # by the number of axes
    tables = {layer.matrix.format for layer in model.modules() if isinstance(layer, Embedding)}
    for name, module in model.named_modules():
        is_table = module in tables or isinstance(module, torch.nn.Embedding)
        if not is_table and name.partition(".")[0] not in model.towers:
            for weight in module.parameters(recurse=False):
                count, size = weight.numel(), weight.numel() * weight_size if weight.ndim == 2 else weight.nbytes
                if isinstance(module, Quantised):
                    count, size = 8 * weight.nbytes // BITS[module.form.kind] * (weight is module.codes), weight.nbytes
                counts[weight.ndim], sizes[weight.ndim] = counts[weight.ndim] + count, sizes[weight.ndim] + size
                most = max(most, len(weight) if weight.ndim == 3 else 1)
    dense, experts = counts[2], counts[3]
    head = config.vocab_size * model.hidden_size if model.task == "generate" else 0
    chosen = getattr(config, "num_experts_per_tok", 1) / most
    prompts, outputs = np.array([len(ids) for ids, _ in requests]), np.array([count for _, count in requests])
    columns = zip(*(ids for ids, _ in requests), strict=False)
    shared = next((i for i, column in enumerate(columns) if len(set(column)) > 1), int(prompts.min()))
    shared *= not model.two_way

    def cost(tokens: int, logits: int, keys_and_pairs: Callable[[int], tuple[int, int]]) -> Cost:
        moved = sizes[2] + sizes[3] * (1 - (1 - chosen) ** tokens)
        flops = 2 * (tokens * (dense - head + experts * chosen) + logits * head)
        for group in model.groups:
            layers, (keys, pairs) = model.layer_groups.count(group), keys_and_pairs(group.window or 1 << 40)
            own = group.cost(tokens, keys, pairs, logits, model.dtype)
            moved, flops = moved + layers * own.bytes, flops + layers * own.flops
        return Cost(int(moved), int(flops))

    def prefill(window: int) -> tuple[int, int]:
        def pairs(lengths: Any) -> Any:
            return lengths**2 if model.two_way else (lengths**2 - np.maximum(lengths - window, 0) ** 2) // 2

        return tokens, int(pairs(shared) + (pairs(prompts) - pairs(shared)).sum())

    def decode(lengths: np.ndarray, window: int) -> tuple[int, int]:
        seen = np.minimum(lengths, window)
        common = np.maximum(shared - (lengths - seen), 0)
        return int(common.max() + (seen - common).sum()), int(seen.sum())

    tokens = int(shared + (prompts - shared).sum())
    running = (prompts[outputs > step] + step for step in range(1, outputs.max()))
    return [
        cost(tokens, len(requests), prefill),
        *(cost(len(each), len(each), partial(decode, each)) for each in running),
    ]
