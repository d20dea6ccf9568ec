"""The experts that each token was sent to in NVIDIA's measurements, and the tokens' grouping into tiles."""

from dataclasses import dataclass

import numpy as np

SAMPLES_PER_REPLAY = 5  # NVIDIA times five calls in one graph, each with its own sample of a random load


def choose_experts(load: str, num_tokens: int, top_k: int, num_experts: int) -> np.ndarray:
    """Return expert ids [tokens, top_k] for the load "balanced" or "power_law_EXPONENT".

    NVIDIA's random samples are not published. Of as many seeded ones, this takes the median by experts in use.
    """
    if load == "balanced":
        return _balanced(num_tokens, top_k, num_experts)
    exponent = float(load.removeprefix("power_law_"))
    generator = np.random.default_rng(0)
    samples = [_power_law(generator, exponent, num_tokens, top_k, num_experts) for _ in range(SAMPLES_PER_REPLAY)]
    samples.sort(key=lambda expert_ids: len(np.unique(expert_ids)))
    return samples[SAMPLES_PER_REPLAY // 2]


def _balanced(num_tokens: int, top_k: int, num_experts: int) -> np.ndarray:
    """Spread each token's choices evenly over the experts, and shift them from one token to the next."""
    spacing = -(-num_experts // top_k)
    shifts = np.arange(num_tokens) * max(spacing, num_tokens) // num_tokens
    return (shifts[:, None] + spacing * np.arange(top_k)) % num_experts


def _power_law(
    generator: np.random.Generator, exponent: float, num_tokens: int, top_k: int, num_experts: int
) -> np.ndarray:
    """Give each expert a share of the tokens that follows a bounded power law."""
    num_choices = num_tokens * top_k
    bounds = (1, 0.8 * num_tokens) if num_choices > num_experts else (0.01, 2)
    power = 1 - exponent
    ends = np.power(bounds, power)
    shares = (ends[0] + (ends[1] - ends[0]) * generator.random(num_experts)) ** (1 / power)
    counts = np.rint(shares / shares.sum() * num_choices).astype(np.int64).clip(max=num_tokens)

    # Rounding leaves the total a little off. The least loaded experts make up the difference, one token each.
    while counts.sum() != num_choices:
        missing = int(num_choices - counts.sum())
        order = np.argsort(counts, kind="stable")
        can_change = counts[order] < num_tokens if missing > 0 else counts[order] > 0
        counts[order[can_change][: abs(missing)]] += np.sign(missing)

    # No expert has more than `num_tokens`, so filling column by column never gives a token the same expert twice.
    return np.repeat(np.arange(num_experts), counts).reshape(top_k, num_tokens).T.copy()


@dataclass(frozen=True)
class Tiles:
    """The (token, choice) pairs sorted by expert, with each expert's run padded to whole tiles."""

    pair_ids: np.ndarray  # [capacity]; padding is the number of pairs
    expert_ids: np.ndarray  # [capacity / tile_rows, rounded up]
    num_rows: int  # how much of `pair_ids` is in use, padding included


def group_into_tiles(expert_ids: np.ndarray, tile_rows: int, num_experts: int) -> Tiles:
    """Return what the peers' CUDA kernel `moe_align_block_size` computes, in buffers of the same size."""
    choices = expert_ids.ravel()
    num_pairs = len(choices)
    capacity = num_pairs + min(num_pairs, num_experts) * (tile_rows - 1)
    pair_ids = np.full(capacity, num_pairs, np.int32)
    tile_experts = np.zeros(-(-capacity // tile_rows), np.int32)
    num_tiles = 0
    for expert in np.unique(choices):
        pairs = np.flatnonzero(choices == expert)
        first_row = num_tiles * tile_rows
        pair_ids[first_row : first_row + len(pairs)] = pairs
        end_tile = num_tiles + -(-len(pairs) // tile_rows)
        tile_experts[num_tiles:end_tile] = expert
        num_tiles = end_tile
    return Tiles(pair_ids, tile_experts, num_tiles * tile_rows)
