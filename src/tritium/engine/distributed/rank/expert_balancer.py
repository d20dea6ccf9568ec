"""`enable_eplb`: experts change places between ranks, so that each rank gets about as many tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.decoder import is_elsewhere
from tritium.models.layers.experts import Experts
from tritium.models.layers.moe import MoE
from tritium.models.model import Model

_LEAST_GAIN = 0.02  # of the mean load; below that, a swap follows noise


def balanced(places: np.ndarray, load: np.ndarray, ranks: int) -> np.ndarray:
    """New places for experts with this load. It swaps while that relieves the busiest rank, so that few move."""
    places, each = places.copy(), len(places) // ranks
    for _ in places:
        homes = places // each
        totals = np.bincount(homes, load, ranks)
        own = np.flatnonzero(homes == totals.argmax())
        relief = load[own, None] - load
        peaks = np.maximum(totals.max() - relief, totals[homes] + relief)
        if peaks.min() >= totals.max() - _LEAST_GAIN * totals.mean():
            break
        first, second = np.unravel_index(peaks.argmin(), peaks.shape)
        places[[own[first], second]] = places[[second, own[first]]]
    return places


class Balancer:
    """Every rank of a stage has the same integers, and so decides alike. Weights and places change in place, between
    two steps, so graphs stay valid."""

    def __init__(self, model: Model, kernels: Kernels) -> None:
        self.group, self.blocks, self.moved = kernels.ranks.stage, kernels.ranks.expert_blocks, 0
        self.mixtures = [each for each in model.modules() if isinstance(each, MoE) and not is_elsewhere(each, kernels)]
        self.seen: Any = 0

    def rebalance(self) -> None:
        """By the load since the last time."""
        if not self.mixtures:
            return
        total = self.group.all_reduce(torch.stack([each.load for each in self.mixtures])).cpu().numpy()
        recent, self.seen = total - self.seen, total
        for mixture, load in zip(self.mixtures, recent, strict=True):
            exchange: Any = mixture.experts.exchange
            old = exchange.order
            if (old != (new := balanced(old, load[: len(old)], self.blocks))).any():  # identities come last
                self._move(mixture.experts, old, new)
                exchange.arrange(new)

    @contextmanager
    def at_home(self) -> Iterator[None]:
        """Within it, every expert is where the loader put it."""
        exchanges: list[Any] = [each.experts.exchange for each in self.mixtures]
        pairs = zip(self.mixtures, (each.order for each in exchanges), strict=True)
        away = [(each.experts, order, home) for each, order in pairs if (order != (home := np.sort(order))).any()]
        moved = self.moved
        for experts, order, home in away:
            self._move(experts, order, home)
        yield
        for experts, order, home in away:
            self._move(experts, home, order)
        self.moved = moved

    def _move(self, experts: Experts, old: np.ndarray, new: np.ndarray) -> None:
        """Each slice of an expert goes to the rank that has that slice of its new block."""
        group, each, sharers = self.group, experts.own.size, self.group.size // self.blocks
        block, place = divmod(group.rank, sharers)
        moving = np.flatnonzero(old != new)
        moving = moving[np.lexsort((old[moving] // each, new[moving] // each))]
        leaving, coming = (moving[places[moving] // each == block] for places in (old, new))
        peers = (far // each * sharers + place for far in (new[leaving], old[coming]))
        sends, receives = (np.bincount(ranks, minlength=group.size).tolist() for ranks in peers)
        indices = (
            torch.from_numpy(own % each).to(experts.down_proj.kernels.device).long()
            for own in (old[leaving], new[coming])
        )
        sources, targets = indices
        for weight in experts.expert_tensors():
            weight.index_copy_(0, targets, group.all_to_all(weight.index_select(0, sources), sends, receives))
        self.moved += len(coming) * (place == 0)
