"""Building a tree of drafts. At each level the k likeliest candidates are expanded, and the likeliest of all are kept.

Expanded nodes are numbered as they lie in the drafter's cache: the root is 0, then come k for each level. Candidate
n * k + j is the j-th best child of node n, and its score is the log-probability of its whole path. The chain of best
children is always expanded and always kept, so a tree never does worse than that chain.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tritium.kernels.runtime.language import cdiv, jit, next_power_of_2, tl
from tritium.kernels.runtime.launch import launch
from tritium.kernels.runtime.registry import Cost, Inputs, Key, Sample, Space, op, shape_key
from tritium.kernels.sampling import op as sampling
from tritium.kernels.sampling.triton_kernels import ADJUSTED, LOGIT_LIMIT, NEVER, PROMPT_LEN, TEMPERATURE, WIDTH, gumbel

_ALWAYS = tl.constexpr(float("inf"))


def _perturb_sample(make: Inputs, requests: int, each: int, width: int) -> Sample:
    ints, floats = make.below(2**31 - 1, requests, sampling.SETTINGS_WIDTH), make.normal(requests, 8).float().abs() + 1
    ints[:, sampling.PROMPT_LEN], ints[:, sampling.ADJUSTED], floats[0, sampling.TEMPERATURE] = 2, ints[:, 0] % 2, 0
    logits, rows = make.normal(requests * each, width), make.shuffled(requests) - int(requests > 1)
    logits[0, 0] = torch.nan
    tables = make.below(9, requests) + 2, ints, floats, make.normal(requests, 2 * width, dtype=torch.float32)
    return Sample(f"{requests}x{each}x{width}", (logits, make.shuffled(2 * width)[:width], rows, *tables, 3))


def _perturb_samples(make: Inputs) -> Iterator[Sample]:
    for shape in [(4, 8, 32000)] if make.full_size else [(5, 1, 30), (3, 2, 1100)]:
        yield _perturb_sample(make, *shape)


@op(
    samples=_perturb_samples,
    cost=lambda logits, *_: Cost(3 * logits.nbytes, 20 * logits.numel()),
    fake=lambda logits, *_: torch.empty_like(logits, dtype=torch.float32),
    key=lambda logits, *_: shape_key(logits),
    realize=lambda make, logits, ids, rows, *_: _perturb_sample(make, len(rows), len(logits) // len(rows), len(ids)),
    tolerances=dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), 1e-4),
)
def perturb(
    logits: Tensor, ids: Tensor, rows: Tensor, lengths: Tensor, ints: Tensor, floats: Tensor, bias: Tensor, depth: int
) -> Tensor:
    """A drafter's logits [requests * nodes, width] for the tokens ids [width], with the bias, temperature and noise
    that `sample` will give the target's at `depth` tokens past the row's length. They are finite; a row of -1 gets 0.
    """
    out = torch.zeros_like(logits, dtype=torch.float32).view(len(rows), -1, len(ids))
    for request, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        x, own = logits.view(out.shape)[request].float(), ints[row].tolist()
        if own[sampling.ADJUSTED]:
            x = x + bias[row, ids]
        if (temperature := float(floats[row, sampling.TEMPERATURE])) > 0:
            x = x / temperature + sampling.gumbel(own, int(lengths[row]) + depth - own[sampling.PROMPT_LEN], ids)
        out[request] = x.nan_to_num(-sampling.LOGIT_LIMIT).clamp(-sampling.LOGIT_LIMIT, sampling.LOGIT_LIMIT)
    return out.view(logits.shape)


@jit("depth", "each")
def _perturb(
    logits: tl.tensor, all_ids: tl.tensor, rows: tl.tensor, lengths: tl.tensor, all_ints: tl.tensor, floats: tl.tensor,
    bias: tl.tensor, depth: tl.tensor, out: tl.tensor, each: tl.tensor,
    COLUMNS: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    place, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row, mask, x = tl.load(rows + place // each).to(tl.int64), columns < COLUMNS, tl.zeros([BLOCK], tl.float32)
    if row >= 0:
        ints, ids = all_ints + row * WIDTH, tl.load(all_ids + columns, mask=mask, other=0)
        x = tl.load(logits + place * COLUMNS + columns, mask=mask, other=0.0).to(tl.float32)
        x += tl.load(bias + row * VOCAB + ids, mask=mask & (tl.load(ints + ADJUSTED) != 0), other=0.0)
        temperature = tl.load(floats + row * WIDTH + TEMPERATURE)
        if temperature > 0:
            x = x / temperature + gumbel(ints, tl.load(lengths + row) + depth - tl.load(ints + PROMPT_LEN), ids)
        x = tl.where(x > -LOGIT_LIMIT, tl.minimum(x, LOGIT_LIMIT), -LOGIT_LIMIT)
    tl.store(out + place * COLUMNS + columns, x, mask=mask)


@perturb.implementation("triton", space=Space(BLOCK=(1024, 2048), num_warps=(4, 8)))
def _launch_perturb(*args: Any) -> Tensor:
    (logits, ids, rows, *_, bias, _), config = args[:-1], args[-1]
    out, grid = torch.empty_like(logits, dtype=torch.float32), (len(logits), cdiv(len(ids), config["BLOCK"]))
    launch(_perturb, grid, *args[:-1], out, len(logits) // len(rows), COLUMNS=len(ids), VOCAB=bias.shape[1], **config)
    return out


def tree_tables(requests: int, levels: int, k: int, device: torch.device) -> tuple[Tensor, ...]:
    """Each candidate's score and token, and for each expanded node which candidate it is and its parent node."""
    nodes = 1 + levels * k
    shapes = (requests, (nodes - k) * k), (requests, nodes), (requests, nodes)
    tokens, expanded, parents = (torch.full(shape, -1, dtype=torch.int32, device=device) for shape in shapes)
    return torch.zeros_like(tokens, dtype=torch.float32), tokens, expanded, parents


def _grown(make: Inputs, requests: int, levels: int, k: int, stop: int) -> tuple[Any, ...]:
    """The arguments of `grow_tree` at level `stop`. Scores are rounded, so that some tie."""
    tables = tree_tables(requests, levels, k, make.device)
    for level in range(stop + 1):
        count = requests * (k if level else 1)
        logprobs = -make.below(4, count, k).float().sort().values / 2
        args = logprobs, make.below(99, count, k), *tables, level
        if level < stop:
            grow_tree(*args)
    return args


def _grow_samples(make: Inputs) -> Iterator[Sample]:
    for requests, levels, k, level in [(4, 6, 10, 3)] if make.full_size else [(1, 2, 2, 0), (3, 4, 3, 2)]:
        yield Sample(f"{requests}x{k} level {level}", _grown(make, requests, levels, k, level))


def _fake_level(logprobs: Tensor, ids: Tensor, scores: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return ids.new_empty(len(scores), ids.shape[1]), ids.new_empty(len(scores) * ids.shape[1])


@op(
    samples=_grow_samples,
    cost=lambda logprobs, *_: Cost(4 * logprobs.nbytes, 0),
    mutates=("scores", "tokens", "expanded", "parents"),
    fake=_fake_level,
    key=lambda *_: Key("any", 1),
    realize=lambda make, *_: next(_grow_samples(make)),
)
def grow_tree(
    logprobs: Tensor, ids: Tensor, scores: Tensor, tokens: Tensor, expanded: Tensor, parents: Tensor, level: int
) -> tuple[Tensor, Tensor]:
    """Enter the k best children, logprobs and ids [requests * nodes, k], of a level's nodes into the `tree_tables`.

    Return the next level's tokens [requests, k], and for each the row of `logprobs` that it came from.
    """
    requests, k = len(scores), ids.shape[1]
    first, stop = max(1 + (level - 1) * k, 0), 1 + level * k
    above = scores.gather(1, expanded[:, first:stop].long()) if level else scores.new_zeros(requests, 1)
    fresh = (above[:, :, None] + logprobs.view(requests, -1, k)).flatten(1)
    scores[:, first * k : stop * k], tokens[:, first * k : stop * k] = fresh, ids.view(requests, -1)
    fresh[:, 0] = torch.inf
    best = fresh.argsort(dim=1, descending=True, stable=True)[:, :k]
    expanded[:, stop : stop + k], parents[:, stop : stop + k] = first * k + best, first + best // k
    origins = best // k + (stop - first) * torch.arange(requests, device=ids.device)[:, None]
    return ids.view(requests, -1).gather(1, best), origins.int().flatten()


@jit("level")
def _grow_tree(
    logprobs: tl.tensor, ids: tl.tensor, scores: tl.tensor, tokens: tl.tensor, expanded: tl.tensor, parents: tl.tensor,
    level: tl.tensor, next_ids: tl.tensor, origins: tl.tensor,
    NODES: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    request, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    first, stop = tl.maximum(1 + (level - 1) * K, 0), 1 + level * K
    count, own, nodes = (stop - first) * K, request * (NODES - K) * K, request * NODES
    live = lanes < count
    above = tl.load(expanded + nodes + first + lanes // K, mask=live & (level > 0), other=0)
    fresh = tl.load(scores + own + above, mask=live & (level > 0), other=0.0)
    fresh += tl.load(logprobs + request * count + lanes, mask=live, other=NEVER)
    tl.store(scores + own + first * K + lanes, fresh, mask=live)
    tl.store(tokens + own + first * K + lanes, tl.load(ids + request * count + lanes, mask=live), mask=live)
    fresh = tl.where(lanes == 0, _ALWAYS, fresh)
    for rank in range(K):
        best = tl.min(tl.where(fresh == tl.max(fresh, 0), lanes, count - 1), 0)
        fresh = tl.where(lanes == best, NEVER, fresh)
        tl.store(expanded + nodes + stop + rank, first * K + best)
        tl.store(parents + nodes + stop + rank, first + best // K)
        tl.store(next_ids + request * K + rank, tl.load(ids + request * count + best))
        tl.store(origins + request * K + rank, request * (stop - first) + best // K)


@grow_tree.implementation("triton")
def _launch_grow(*args: Any) -> tuple[Tensor, Tensor]:
    (requests, nodes), k, out = args[4].shape, args[1].shape[1], _fake_level(*args)
    launch(_grow_tree, (requests,), *args, *out, NODES=nodes, K=k, BLOCK=max(next_power_of_2(k * k), 32), num_warps=1)
    return out


def _prune_samples(make: Inputs) -> Iterator[Sample]:
    shapes = [(4, 6, 10, 6, 32)] if make.full_size else [(1, 2, 2, 1, 3), (3, 4, 3, 3, 9), (2, 4, 3, 4, 5)]
    for requests, levels, k, depth, count in shapes:
        grow_tree(*(args := _grown(make, requests, levels, k, depth - 1)))
        yield Sample(f"{requests}x{count} of depth {depth}", (make.below(99, requests), *args[2:5], k, depth, count))


def _fake_tree(roots: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return roots.new_empty(len(roots), args[-1]), roots.new_empty(len(roots), args[-1])


@op(
    samples=_prune_samples,
    cost=lambda roots, scores, *_: Cost(2 * scores.nbytes, 0),
    fake=_fake_tree,
    key=lambda *_: Key("any", 1),
    realize=lambda make, *_: next(_prune_samples(make)),
)
def prune_tree(
    roots: Tensor, scores: Tensor, tokens: Tensor, expanded: Tensor, k: int, depth: int, count: int
) -> tuple[Tensor, Tensor]:
    """Tokens and parents [requests, count] of the roots [requests] and the best candidates of `depth` levels.

    They keep their order. No candidate scores above its parent, and ties go to the earlier, so they form a tree.
    """
    ranked = scores[:, : (1 + (depth - 1) * k) * k].clone()
    ranked[:, 0], ranked[:, k :: k * k] = torch.inf, torch.inf
    kept = ranked.argsort(dim=1, descending=True, stable=True)[:, : count - 1].sort().values
    above = expanded.gather(1, kept // k)
    parents = torch.cat([torch.full_like(roots[:, None], -1), (kept[:, None] <= above[:, :, None]).sum(2)], 1)
    return torch.cat([roots[:, None], tokens.gather(1, kept)], 1), parents.int()


@jit("depth", "count")
def _prune_tree(
    roots: tl.tensor, scores: tl.tensor, tokens: tl.tensor, expanded: tl.tensor, depth: tl.tensor, count: tl.tensor,
    ids: tl.tensor, parents: tl.tensor, NODES: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK)
    own, out, live = request * (NODES - K) * K, request * count, lanes < (1 + (depth - 1) * K) * K
    ranked = tl.load(scores + own + lanes, mask=live, other=NEVER)
    ranked = tl.where(live & ((lanes == 0) | (lanes % (K * K) == K)), _ALWAYS, ranked)
    for _ in range(count - 1):
        best = tl.min(tl.where(ranked == tl.max(ranked, 0), lanes, BLOCK), 0)
        ranked = tl.where(lanes == best, NEVER, ranked)
    kept = live & (ranked == NEVER)
    places = tl.cumsum(kept.to(tl.int32), 0)
    kept = kept & (places < count)
    above = tl.load(expanded + request * NODES + lanes // K, mask=kept, other=-1)
    tl.store(ids + out + places, tl.load(tokens + own + lanes, mask=kept), mask=kept)
    tl.store(parents + out + places, tl.where(above < 0, 0, tl.gather(places, tl.maximum(above, 0), 0)), mask=kept)
    tl.store(ids + out, tl.load(roots + request))
    tl.store(parents + out, -1)


@prune_tree.implementation("triton")
def _launch_prune(*args: Any) -> tuple[Tensor, Tensor]:
    (*tensors, k, depth, count), out = args, _fake_tree(*args)
    block = max(next_power_of_2(tensors[1].shape[1]), 32)
    warps = min(max(block // 256, 1), 8)
    grid, nodes = (len(tensors[0]),), tensors[3].shape[1]
    launch(_prune_tree, grid, *tensors, depth, count, *out, NODES=nodes, K=k, BLOCK=block, num_warps=warps)
    return out
