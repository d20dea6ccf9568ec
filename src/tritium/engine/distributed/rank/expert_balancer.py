"""Expert-parallel load balancing (`enable_eplb`): experts change ranks, so that each gets about as many tokens.

A *block* is the experts of one expert-parallel group of ranks.
An expert's *place* is its index among the experts of all blocks. With n experts in a block, the expert at place p is
number p % n of block p // n. At start, each expert's place is its id.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.moe.exchange import ExpertParallelExchange
from tritium.models.layers.moe.experts import Experts
from tritium.models.layers.moe.mixture import MoE
from tritium.models.model import Model

_MIN_GAIN = 0.02  # of the mean load; below that, a swap follows noise


def balanced_places(places: np.ndarray, load: np.ndarray, num_blocks: int) -> np.ndarray:
    """Return new places [experts] for experts with this load [experts].

    Pairs of experts are swapped for as long as that relieves the busiest block, so that few move.
    """
    places = places.copy()
    block_size = len(places) // num_blocks
    for _ in range(len(places)):
        blocks = places // block_size
        block_loads = np.bincount(blocks, load, num_blocks)
        busiest_load = block_loads.max()
        candidates = np.flatnonzero(blocks == block_loads.argmax())
        # For a swap of each candidate with each expert: what the busiest block sheds, and the higher of the new loads.
        relief = load[candidates, None] - load
        peaks = np.maximum(busiest_load - relief, block_loads[blocks] + relief)
        if peaks.min() >= busiest_load - _MIN_GAIN * block_loads.mean():
            break
        candidate, partner = np.unravel_index(peaks.argmin(), peaks.shape)
        expert = candidates[candidate]
        places[[expert, partner]] = places[[partner, expert]]
    return places


class ExpertBalancer:
    """Moves the experts of one rank's layers.

    Every rank of a pipeline stage has the same counts, and so decides alike. Weights and places change in place,
    between two steps, so graphs stay valid.
    """

    def __init__(self, model: Model, kernels: Kernels) -> None:
        self.group = kernels.ranks.stage
        self.num_blocks = kernels.ranks.expert_blocks
        self.device = kernels.device
        all_mixtures = [module for module in model.modules() if isinstance(module, MoE)]
        self.mixtures = [mixture for mixture in all_mixtures if not mixture.experts.down_proj.is_elsewhere]
        self.previous_load: np.ndarray | int = 0  # [layers, experts], at the last rebalancing
        self.num_moved = 0  # experts that have come to this rank's block, counted by its first rank

    def rebalance(self) -> None:
        """Move experts according to their load since the last call."""
        if not self.mixtures:
            return
        local_load = torch.stack([mixture.load for mixture in self.mixtures])
        total_load = self.group.all_reduce(local_load).cpu().numpy()
        recent_load = total_load - self.previous_load
        self.previous_load = total_load
        for mixture, load in zip(self.mixtures, recent_load, strict=True):
            exchange = _exchange_of(mixture.experts)
            old_places = exchange.order
            # Identity experts come last, and have no place.
            new_places = balanced_places(old_places, load[: len(old_places)], self.num_blocks)
            if (old_places != new_places).any():
                self.num_moved += self._move(mixture.experts, old_places, new_places)
                exchange.arrange(new_places)

    @contextmanager
    def at_home(self) -> Iterator[None]:
        """Within this context, every expert's weights are where the loader put them."""
        displaced = []
        for mixture in self.mixtures:
            places = _exchange_of(mixture.experts).order
            home_places = np.sort(places)
            if (places != home_places).any():
                self._move(mixture.experts, places, home_places)
                displaced.append((mixture.experts, home_places, places))
        yield
        for experts, home_places, places in displaced:
            self._move(experts, home_places, places)

    def _move(self, experts: Experts, old_places: np.ndarray, new_places: np.ndarray) -> int:
        """Send each slice of a moving expert to the rank that has that slice of its new block.

        Return how many experts came to this rank's block, or 0 if the rank is not the block's first.
        """
        block_size = experts.own.size
        ranks_per_block = self.group.size // self.num_blocks
        block, rank_in_block = divmod(self.group.rank, ranks_per_block)
        old_blocks = old_places // block_size
        new_blocks = new_places // block_size

        # An all-to-all needs what is sent in the order of its receivers, and gives it in the order of its senders.
        moving = np.flatnonzero(old_places != new_places)
        moving = moving[np.lexsort((old_blocks[moving], new_blocks[moving]))]
        leaving = moving[old_blocks[moving] == block]
        arriving = moving[new_blocks[moving] == block]
        receivers = new_blocks[leaving] * ranks_per_block + rank_in_block
        senders = old_blocks[arriving] * ranks_per_block + rank_in_block
        send_counts = np.bincount(receivers, minlength=self.group.size).tolist()
        receive_counts = np.bincount(senders, minlength=self.group.size).tolist()

        sources = torch.from_numpy(old_places[leaving] % block_size).to(self.device).long()
        targets = torch.from_numpy(new_places[arriving] % block_size).to(self.device).long()
        for tensor in experts.expert_tensors():
            arrived = self.group.all_to_all(tensor.index_select(0, sources), send_counts, receive_counts)
            tensor.index_copy_(0, targets, arrived)
        return len(arriving) if rank_in_block == 0 else 0


def _exchange_of(experts: Experts) -> ExpertParallelExchange:
    assert isinstance(experts.exchange, ExpertParallelExchange)  # `enable_eplb` needs several blocks
    return experts.exchange
