"""The sampler in torch. Greedy requests take one argmax together; the others sort and add noise to candidates only."""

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
    """Take every request's argmax, and then sample one by one those for which that is not the answer."""
    if logits.is_cpu and logits.dtype == torch.float32:  # numpy's argmax is vectorised
        best = torch.from_numpy(logits.numpy().argmax(-1))
        peaks = logits.gather(1, best[:, None])[:, 0]
    else:
        peaks, best = logits.max(-1)
    sampled = torch.where(rows >= 0, best, NO_TOKEN).int()

    is_plain_greedy = (ints[rows, ADJUSTED] == 0) & (floats[rows, TEMPERATURE] == 0) & peaks.isfinite()
    needs_sampling = (rows >= 0) & ~is_plain_greedy
    for request in needs_sampling.nonzero().flatten().tolist():
        row = int(rows[request])
        row_ints = ints[row].tolist()
        row_floats = floats[row].tolist()
        output_index = int(lengths[row]) - row_ints[PROMPT_LEN]
        scores = sampling.scale_logits(logits[request], output_index, row_ints, row_floats, history[row], bias[row])
        sampled[request] = _sample_row(scores, output_index, row_ints, row_floats)
    sampling.append_tokens(sampled, rows, lengths, tokens, ints, history)
    return sampled


def _sample_row(scores: Tensor, output_index: int, ints: list[int], floats: list[float]) -> int:
    """Return one request's token from its scores [vocab], without sorting the whole vocabulary."""
    peak, best = scores.max(0)
    if peak == -torch.inf:
        return NO_TOKEN
    if floats[TEMPERATURE] == 0:
        return int(best)

    if 0 < ints[TOP_K] < len(scores):
        kth_score = scores.topk(ints[TOP_K]).values[-1]
        threshold = sampling.filter_threshold(_sorted_from(scores, kth_score), ints, floats)
    elif floats[TOP_P] < 1:
        # All the tokens below this bound together have a probability of less than 1 - top_p.
        bound = peak + math.log((1 - floats[TOP_P]) / len(scores))
        total_mass = (scores - peak).exp().sum(dtype=torch.float64)
        threshold = sampling.filter_threshold(_sorted_from(scores, bound), ints, floats, total_mass)
    else:
        threshold = peak + peak.new_tensor(floats[MIN_P]).log()

    ids = (scores >= threshold).nonzero().flatten()
    noisy_scores = scores[ids] + sampling.gumbel(ints, output_index, ids.int())
    return int(ids[noisy_scores.argmax()])


def _sorted_from(scores: Tensor, bound: Tensor) -> Tensor:
    """Return the scores that are at least `bound`, in descending order."""
    return scores[scores >= bound].sort(descending=True).values
