"""The op that gives a drafter's logits the noise with which the target will sample.

The target samples by Gumbel-max, with noise that depends only on the seed, the output index and the token. Ranking a
tree's candidates under the same noise puts first the tokens that the target is likely to sample.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Config, Cost, Inputs, Sample, Space, op, shape_key
from tritium.kernels.sampling import op as sampling
from tritium.kernels.sampling.triton_kernels import ADJUSTED, LOGIT_LIMIT, PROMPT_LEN, TEMPERATURE, WIDTH, gumbel


def _sample(make: Inputs, num_requests: int, num_nodes: int, width: int) -> Sample:
    """Return requests of which one is greedy, one is padding, and about half have a bias. One logit is NaN."""
    ints = make.below(2**31 - 1, num_requests, sampling.SETTINGS_WIDTH)
    ints[:, sampling.PROMPT_LEN] = 2
    ints[:, sampling.ADJUSTED] = ints[:, 0] % 2
    floats = make.normal(num_requests, sampling.SETTINGS_WIDTH).float().abs() + 1
    floats[0, sampling.TEMPERATURE] = 0

    logits = make.normal(num_requests * num_nodes, width)
    logits[0, 0] = torch.nan
    rows = make.shuffled(num_requests)
    if num_requests > 1:
        rows = rows - 1
    lengths = make.below(9, num_requests) + 2
    bias = make.normal(num_requests, 2 * width, dtype=torch.float32)
    ids = make.shuffled(2 * width)[:width]
    return Sample(f"{num_requests}x{num_nodes}x{width}", (logits, ids, rows, lengths, ints, floats, bias, 3))


def _samples(make: Inputs) -> Iterator[Sample]:
    cases = [(4, 8, 32000)] if make.full_size else [(5, 1, 30), (3, 2, 1100)]
    for num_requests, num_nodes, width in cases:
        yield _sample(make, num_requests, num_nodes, width)


@op(
    samples=_samples,
    cost=lambda logits, *_: Cost(3 * logits.nbytes, 20 * logits.numel()),
    fake=lambda logits, *_: torch.empty_like(logits, dtype=torch.float32),
    key=lambda logits, *_: shape_key(logits),
    realize=lambda make, logits, ids, rows, *_: _sample(make, len(rows), len(logits) // len(rows), len(ids)),
    tolerances=dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), 1e-4),
)
def perturb(
    logits: Tensor, ids: Tensor, rows: Tensor, lengths: Tensor, ints: Tensor, floats: Tensor, bias: Tensor, depth: int
) -> Tensor:
    """Return the logits with the bias, temperature and noise that `sample` uses `depth` tokens past a row's length.

    The result is finite and in float32. A request whose row is -1 gets zeros.

    logits [requests * nodes, width]: the drafter's.
    ids [width]: the token of each column.
    rows [requests]: the table rows. `lengths`, `ints`, `floats` and `bias` are the tables, as in `sample`.
    """
    out = torch.zeros_like(logits, dtype=torch.float32)
    num_nodes = len(logits) // len(rows)
    for request, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        nodes = slice(request * num_nodes, (request + 1) * num_nodes)
        scores = logits[nodes].float()
        settings = ints[row].tolist()
        if settings[sampling.ADJUSTED]:
            scores = scores + bias[row, ids]
        temperature = float(floats[row, sampling.TEMPERATURE])
        if temperature > 0:
            output_index = int(lengths[row]) + depth - settings[sampling.PROMPT_LEN]
            scores = scores / temperature + sampling.gumbel(settings, output_index, ids)
        out[nodes] = scores.nan_to_num(-sampling.LOGIT_LIMIT).clamp(-sampling.LOGIT_LIMIT, sampling.LOGIT_LIMIT)
    return out


@jit("depth", "num_nodes")
def _perturb(
    logits: tl.tensor,
    ids: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    ints: tl.tensor,
    floats: tl.tensor,
    bias: tl.tensor,
    depth: tl.tensor,
    out: tl.tensor,
    num_nodes: tl.tensor,
    COLUMNS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Run one program for each row of logits and block of its columns."""
    place = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + place // num_nodes).to(tl.int64)
    is_column = columns < COLUMNS
    scores = tl.zeros([BLOCK], tl.float32)
    if row >= 0:
        settings = ints + row * WIDTH
        token_ids = tl.load(ids + columns, mask=is_column, other=0)
        scores = tl.load(logits + place * COLUMNS + columns, mask=is_column, other=0.0).to(tl.float32)
        has_bias = tl.load(settings + ADJUSTED) != 0
        scores += tl.load(bias + row * VOCAB + token_ids, mask=is_column & has_bias, other=0.0)
        temperature = tl.load(floats + row * WIDTH + TEMPERATURE)
        if temperature > 0:
            output_index = tl.load(lengths + row) + depth - tl.load(settings + PROMPT_LEN)
            scores = scores / temperature + gumbel(settings, output_index, token_ids)
        scores = tl.where(scores > -LOGIT_LIMIT, tl.minimum(scores, LOGIT_LIMIT), -LOGIT_LIMIT)  # NaN is lowest
    tl.store(out + place * COLUMNS + columns, scores, mask=is_column)


@perturb.implementation("triton", space=Space(BLOCK=(1024, 2048), num_warps=(4, 8)))
def _launch_perturb(
    logits: Tensor,
    ids: Tensor,
    rows: Tensor,
    lengths: Tensor,
    ints: Tensor,
    floats: Tensor,
    bias: Tensor,
    depth: int,
    config: Config,
) -> Tensor:
    """Launch `_perturb` over a fresh output."""
    out = torch.empty_like(logits, dtype=torch.float32)
    num_nodes = len(logits) // len(rows)
    grid = len(logits), cdiv(len(ids), config["BLOCK"])
    tables = lengths, ints, floats, bias
    sizes = {"COLUMNS": len(ids), "VOCAB": bias.shape[1]}
    launch(_perturb, grid, logits, ids, rows, *tables, depth, out, num_nodes, **sizes, **config)
    return out
