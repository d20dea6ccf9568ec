"""How the programs of a grouped matrix product share out the pairs.

A *tile* is up to BLOCK_M pairs of one expert. The grid depends on the step's shape alone, so a CUDA graph can hold it:
each program finds its tile from `group_by_expert`'s results on the device, and surplus programs exit.
"""

from typing import NamedTuple

from torch import Tensor

from tritium.kernels.runtime.language import jit, next_power_of_2, tl

# `_find_by_place` packs an expert and two counts of pairs into one int32, so all three must stay below these limits.
_COUNT_LIMIT = tl.constexpr(1 << 9)
_EXPERT_LIMIT = 1 << 13


class Tiling(NamedTuple):
    """The launcher's side of `find_tile`."""

    num_tiles: int  # enough for any routing
    constants: dict[str, int]  # EXPERTS, BLOCK_E and FEW_PAIRS

    @staticmethod
    def of(num_tokens: int, order: Tensor, starts: Tensor, block_m: int) -> "Tiling":
        """Return the tiling of a step's pairs into tiles of `block_m`."""
        num_pairs = len(order)
        num_experts = len(starts) - 2
        # Steps with one tuning key must share their build, so the largest of them decides.
        max_pairs = next_power_of_2(num_tokens) * (num_pairs // num_tokens)
        few_pairs = max_pairs <= num_experts < _EXPERT_LIMIT and max_pairs < _COUNT_LIMIT.value
        num_tiles = min(num_pairs // block_m + num_experts + 1, num_pairs)
        block_e = next_power_of_2(num_experts)
        return Tiling(num_tiles, {"EXPERTS": num_experts, "BLOCK_E": block_e, "FEW_PAIRS": few_pairs})


@jit()
def _find_by_place(
    starts: tl.tensor, place: tl.tensor, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the expert of a place in `order`, and how many of its pairs come before the place and from it on.

    For a place among the padding, all three are 0.
    """
    experts = tl.arange(0, BLOCK_E)
    num_before = place - tl.load(starts + experts, mask=experts < EXPERTS, other=0)
    num_left = tl.load(starts + experts + 1, mask=experts < EXPERTS, other=0) - place
    packed = (experts * _COUNT_LIMIT + num_before) * _COUNT_LIMIT + num_left
    found = tl.sum(tl.where((num_before >= 0) & (num_left > 0), packed, 0), 0)
    return found // (_COUNT_LIMIT * _COUNT_LIMIT), found // _COUNT_LIMIT % _COUNT_LIMIT, found % _COUNT_LIMIT


@jit()
def _find_by_number(
    starts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the expert of a tile, counting all experts' tiles in turn, and how many of its pairs earlier ones have."""
    experts = tl.arange(0, BLOCK_E)
    begins = tl.load(starts + experts, mask=experts < EXPERTS, other=0)
    ends = tl.load(starts + experts + 1, mask=experts < EXPERTS, other=0)
    num_tiles = (ends - begins + BLOCK_M - 1) // BLOCK_M
    is_earlier = (tl.cumsum(num_tiles, 0) <= tile) & (experts < EXPERTS)
    earlier_tiles = tl.sum(tl.where(is_earlier, num_tiles, 0), 0)
    return tl.sum(is_earlier.to(tl.int32), 0), (tile - earlier_tiles) * BLOCK_M


@jit()
def locate_tile(
    starts: tl.tensor, tile: tl.tensor,
    EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, FEW_PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return a tile's expert, its first place in `order`, and how many pairs the expert has from there on.

    The expert EXPERTS stands for padding, and a higher one for a surplus tile.
    """
    if FEW_PAIRS:
        # There is a tile for every place, and those at which an expert's tile begins do the work. So the pairs can be
        # fetched before the expert is known.
        first_place = tile
        expert, num_before, num_left = _find_by_place(starts, first_place, EXPERTS, BLOCK_E)
        expert = tl.where(num_left == 0, EXPERTS, expert)
        expert = tl.where(num_before % BLOCK_M == 0, expert, EXPERTS + 1)
        num_left = tl.maximum(num_left, 1)  # each pair of padding is a tile by itself
    else:
        expert, num_before = _find_by_number(starts, tile, EXPERTS, BLOCK_E, BLOCK_M)
        first_place = tl.load(starts + expert) + num_before
        num_left = tl.load(starts + expert + 1) - first_place
        expert = tl.where(num_left > 0, expert, EXPERTS + 1)
    return expert, first_place, num_left


@jit()
def load_pairs(
    order: tl.tensor, first_place: tl.tensor, num_left: tl.tensor, num_pairs: tl.tensor, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a located tile's pairs [BLOCK_M] in int64, and which of them are live. The others are 0."""
    lanes = tl.arange(0, BLOCK_M)
    pairs = tl.load(order + first_place + lanes, mask=first_place + lanes < num_pairs, other=0)
    live = lanes < num_left
    return tl.where(live, pairs, 0).to(tl.int64), live


@jit()
def find_tile(
    order: tl.tensor, starts: tl.tensor, tile: tl.tensor, num_pairs: tl.tensor,
    EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, FEW_PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Return a tile's expert as `locate_tile` does, and then the results of `load_pairs`."""
    expert, first_place, num_left = locate_tile(starts, tile, EXPERTS, BLOCK_E, BLOCK_M, FEW_PAIRS)
    pairs, live = load_pairs(order, first_place, num_left, num_pairs, BLOCK_M)
    return expert, pairs, live
