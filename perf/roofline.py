"""The roofline: the least time that the hardware allows for some work, from ceilings measured in the same run."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from tritium.engine.worker.dtypes import cpu_has_bfloat16
from tritium.kernels.native import library
from tritium.kernels.native.huge_pages import empty_on_huge_pages
from tritium.kernels.runtime.registry import Cost
from tritium.models.layers.embedding import Embedding
from tritium.models.model import Model
from tritium.models.weights.formats.integer import IntegerPanels
from tritium.models.weights.formats.quantised import Quantised

_NO_WINDOW = 1 << 40  # a sliding window that holds any context


class Ceilings(NamedTuple):
    """The highest memory bandwidth and arithmetic rate that the device reached."""

    bytes_per_second: float  # of a large copy, reads and writes together, or on a CPU of reads alone if that is more
    flops_per_second: float  # of a large matrix product

    def seconds(self, cost: Cost) -> float:
        """Return the least time for this work, which is bound either by memory or by arithmetic."""
        return max(cost.bytes / self.bytes_per_second, cost.flops / self.flops_per_second)


def measure_ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    """Time a large copy, and a large matrix product in the fastest arithmetic for `dtype`."""
    on_gpu = device.type == "cuda"
    source = torch.ones(1 << 28 if on_gpu else 1 << 26, device=device)
    target = torch.empty_like(source)
    size = 8192 if on_gpu else 1024
    copy_seconds = _best_seconds(lambda: target.copy_(source), device)
    matrices = [torch.randn(size, size, device=device, dtype=each) for each in _product_dtypes(device, dtype)]
    matmul_seconds = min(_best_seconds(partial(torch.mm, matrix, matrix.T), device) for matrix in matrices)
    copy_rate = 2 * source.nbytes / copy_seconds
    return Ceilings(copy_rate if on_gpu else max(copy_rate, _cpu_read_rate()), 2 * size**3 / matmul_seconds)


def _cpu_read_rate() -> float:
    """Return the bytes a second at which the CPU reads memory, which can be twice the rate of its copies."""
    values = empty_on_huge_pages(1 << 26, dtype=torch.float32).fill_(1)
    read: Callable[[], object] = values.sum
    if not library.unsupported(values.device, values.dtype):
        totals = torch.empty(torch.get_num_threads())
        read = partial(library.call, "read_all", values.dtype, len(values), (values, totals), (len(values),))
    return values.nbytes / _best_seconds(read, values.device)


def _product_dtypes(device: torch.device, dtype: torch.dtype) -> list[torch.dtype]:
    """Return the dtypes whose arithmetic can multiply matrices of `dtype`. A CPU can widen them to float32."""
    if device.type != "cpu":
        return [dtype]
    has_instructions = dtype == torch.bfloat16 and cpu_has_bfloat16()
    return [torch.float32, dtype] if has_instructions else [torch.float32]


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Return the time of one call, in the fastest of five rounds."""
    on_gpu = device.type == "cuda"
    calls_per_round = 10 if on_gpu else 1
    best = float("inf")
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(calls_per_round):
            work()
        if on_gpu:
            torch.cuda.synchronize(device)
        best = min(best, (time.perf_counter() - start) / calls_per_round)
    return best


class _Weights(NamedTuple):
    """The totals of the matrices that a step multiplies by."""

    dense_params: int
    dense_bytes: int
    expert_params: int
    expert_bytes: int
    num_experts: int  # 1 for a dense model


class _AttentionWork(NamedTuple):
    """What one attention layer does in a step."""

    keys: int  # the cached tokens that it reads
    pairs: int  # the (query, key) pairs that it scores


def ideal_steps(model: Model, config: Any, requests: Sequence[tuple[list[int], int]], weight_size: int) -> list[Cost]:
    """Return the cost of each step if all (prompt ids, output length) requests start at once: a prefill, then decodes.

    A prefix that they all share is computed and read once. `weight_size` is the bytes of one stored weight. Tokens
    are taken to choose their experts at random.
    """
    weights = _count_weights(model, weight_size)
    head_params = config.vocab_size * model.hidden_size if model.task == "generate" else 0
    expert_share = getattr(config, "num_experts_per_tok", 1) / weights.num_experts

    def step_cost(num_tokens: int, num_requests: int, attention_work: Callable[[int], _AttentionWork]) -> Cost:
        share_of_experts_used = 1 - (1 - expert_share) ** num_tokens
        num_bytes = weights.dense_bytes + weights.expert_bytes * share_of_experts_used
        params_per_token = weights.dense_params - head_params + weights.expert_params * expert_share
        flops = 2 * (num_tokens * params_per_token + num_requests * head_params)  # only last tokens need logits
        for group in model.groups:
            num_layers = model.layer_groups.count(group)
            work = attention_work(group.window or _NO_WINDOW)
            layer_cost = group.cost(num_tokens, work.keys, work.pairs, num_requests, model.dtype)
            num_bytes += num_layers * layer_cost.bytes
            flops += num_layers * layer_cost.flops
        return Cost(int(num_bytes), int(flops))

    prompt_lens = np.array([len(prompt_ids) for prompt_ids, _ in requests])
    output_lens = np.array([output_len for _, output_len in requests])
    # With bidirectional attention, a prefix's values depend on what follows it, so nothing is shared.
    shared_len = 0 if model.two_way else _shared_prefix_len([prompt_ids for prompt_ids, _ in requests])
    prefill_tokens = int(shared_len + (prompt_lens - shared_len).sum())

    def prefill_work(window: int) -> _AttentionWork:
        shared_pairs = _prefill_pairs(shared_len, window, model.two_way)
        unshared_pairs = _prefill_pairs(prompt_lens, window, model.two_way) - shared_pairs
        return _AttentionWork(prefill_tokens, int(shared_pairs + unshared_pairs.sum()))

    steps = [step_cost(prefill_tokens, len(requests), prefill_work)]
    for step in range(1, output_lens.max()):
        seq_lens = prompt_lens[output_lens > step] + step
        steps.append(step_cost(len(seq_lens), len(seq_lens), partial(_decode_work, seq_lens, shared_len)))
    return steps


def _count_weights(model: Model, weight_size: int) -> _Weights:
    """Add up the weights, without embedding tables and media encoders. Those with three axes are experts'."""
    params_by_ndim = Counter[int]()
    bytes_by_ndim = Counter[int]()
    num_experts = 1
    embedding_tables = {layer.matrix.format for layer in model.modules() if isinstance(layer, Embedding)}
    for name, module in model.named_modules():
        is_embedding = module in embedding_tables or isinstance(module, torch.nn.Embedding)
        if is_embedding or name.partition(".")[0] in model.towers:
            continue
        for shape, num_bytes in _own_weights(module, weight_size):
            bytes_by_ndim[len(shape)] += num_bytes
            params_by_ndim[len(shape)] += math.prod(shape)
            if len(shape) == 3:
                num_experts = max(num_experts, shape[0])
    return _Weights(params_by_ndim[2], bytes_by_ndim[2], params_by_ndim[3], bytes_by_ndim[3], num_experts)


def _own_weights(module: torch.nn.Module, weight_size: int) -> Iterator[tuple[tuple[int, ...], int]]:
    """Yield the shape and the bytes of each weight that a module holds itself. Scales count with their codes."""
    parameters = list(module.parameters(recurse=False))
    if isinstance(module, Quantised | IntegerPanels):
        yield module.shape, sum(parameter.nbytes for parameter in parameters)
        return
    for weight in parameters:
        yield weight.shape, weight.numel() * weight_size if weight.ndim == 2 else weight.nbytes


def _shared_prefix_len(prompts: list[list[int]]) -> int:
    for position, token_ids in enumerate(zip(*prompts, strict=False)):
        if len(set(token_ids)) > 1:
            return position
    return min(map(len, prompts))


def _prefill_pairs(lengths: Any, window: int, bidirectional: bool) -> Any:
    """Return the (query, key) pairs in a prompt of this length, or in each of an array of lengths."""
    if bidirectional:
        return lengths**2
    return (lengths**2 - np.maximum(lengths - window, 0) ** 2) // 2


def _decode_work(seq_lens: np.ndarray, shared_len: int, window: int) -> _AttentionWork:
    """Return the work of one decode step. What the windows hold of the shared prefix is read only once."""
    visible_lens = np.minimum(seq_lens, window)
    visible_shared_lens = np.maximum(shared_len - (seq_lens - visible_lens), 0)
    num_keys = visible_shared_lens.max() + (visible_lens - visible_shared_lens).sum()
    return _AttentionWork(int(num_keys), int(visible_lens.sum()))
