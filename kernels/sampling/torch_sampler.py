"""Sampling on a CPU: greedy rows in one pass, and for the others a sort and noise over the candidates alone."""

import math

import torch
from torch import Tensor

from tritium.kernels.sampling import op as sampling
from tritium.kernels.sampling.op import ADJUSTED, MIN_P, NO_TOKEN, PROMPT_LEN, TEMPERATURE, TOP_K, TOP_P


@sampling.sample.implementation("torch", captures=())
def _sample(
    logits: Tensor, rows: Tensor, lengths: Tensor, tokens: Tensor, ints: Tensor, floats: Tensor,
    history: Tensor, bias: Tensor,
) -> Tensor:  # fmt: skip
    if logits.is_cpu and logits.dtype == torch.float32:  # numpy's is vectorised
        best = torch.from_numpy(logits.numpy().argmax(-1))
        peaks = logits.gather(1, best[:, None])[:, 0]
    else:
        peaks, best = logits.max(-1)
    sampled = torch.where(rows >= 0, best, NO_TOKEN).int()
    plain = (ints[rows, ADJUSTED] == 0) & (floats[rows, TEMPERATURE] == 0) & peaks.isfinite()
    for place in ((rows >= 0) & ~plain).nonzero().flatten().tolist():
        row = int(rows[place])
        row_ints, row_floats = ints[row].tolist(), floats[row].tolist()
        index = int(lengths[row]) - row_ints[PROMPT_LEN]
        x = sampling.scaled(logits[place], index, row_ints, row_floats, history[row], bias[row])
        sampled[place] = _draw(x, index, row_ints, row_floats)
    sampling.commit(sampled, rows, lengths, tokens, ints, history)
    return sampled


def _draw(x: Tensor, index: int, ints: list[int], floats: list[float]) -> int:
    peak, best = x.max(0)
    if peak == -torch.inf:
        return NO_TOKEN
    if floats[TEMPERATURE] == 0:
        return int(best)
    if 0 < ints[TOP_K] < len(x):
        floor = sampling.threshold(_descending(x, x.topk(ints[TOP_K]).values[-1]), ints, floats)
    elif floats[TOP_P] < 1:
        # All the tokens below this bound together weigh less than 1 - top_p.
        bound = peak + math.log((1 - floats[TOP_P]) / len(x))
        floor = sampling.threshold(_descending(x, bound), ints, floats, (x - peak).exp().sum(dtype=torch.float64))
    else:
        floor = peak + peak.new_tensor(floats[MIN_P]).log()
    ids = (x >= floor).nonzero().flatten()
    return int(ids[(x[ids] + sampling.gumbel(ints, index, ids.int())).argmax()])


def _descending(x: Tensor, floor: Tensor) -> Tensor:
    return x[x >= floor].sort(descending=True).values
