"""Dispatch and combine for a mixture of experts: how tokens reach experts on other ranks, and how results return.

A *block* is the set of experts on one expert-parallel rank. A token's LoRA *slot* is the number of its adapter on the
device.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.kernels.distributed.shards import address_experts, pad_rows
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.attention.dp_attention import GroupExchange, packed_group_tokens, rank_slice_len

# Runs this rank's experts. It takes x [tokens, hidden] and the fields of a `_Routing`, and returns [tokens, hidden].
RunExperts = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


class _Routing(NamedTuple):
    """Which of this rank's experts each token takes."""

    ids: Tensor  # [tokens, k]: local expert ids, or -1
    weights: Tensor  # [tokens, k]
    token_slots: Tensor | None  # [tokens, 1]: each token's LoRA slot, if the experts have adapters


def _unpack_routing(packed: Tensor) -> _Routing:
    """Split the rows of `address_experts` [tokens, 2 * k], which may have one more column with LoRA slots."""
    top_k, has_slots = divmod(packed.shape[1], 2)
    ids = packed[:, :top_k].int() - 1
    # `contiguous` would not copy a single row, which would then stay unaligned.
    weights = packed[:, top_k : 2 * top_k].clone(memory_format=torch.contiguous_format)
    return _Routing(ids, weights, packed[:, -1:] if has_slots else None)


class TensorParallelExchange:
    """Each rank holds a slice of every expert, and runs all tokens of its stage. One device is the simplest case.

    With data-parallel attention, tokens are routed before the groups gather them, so padding takes no expert.
    """

    def __init__(self, kernels: Kernels, num_routed: int, num_shared: int) -> None:
        self.group_exchange = GroupExchange(kernels)
        if self.group_exchange.is_shared:
            self.places = torch.arange(num_routed + num_shared, dtype=torch.int32, device=kernels.device)
            self.address = kernels.bind(address_experts)

    def __call__(
        self, run_experts: RunExperts, x: Tensor, ids: Tensor, weights: Tensor, token_slots: Tensor | None
    ) -> Tensor:
        """Return the experts' output for x [tokens, hidden], given its expert ids and weights [tokens, k]."""
        num_tokens = x.shape[0]
        if self.group_exchange.is_shared:
            packed = self.address(ids, weights, self.places, 1, 0, num_tokens)
            if token_slots is not None:
                packed = torch.cat([packed, token_slots], 1)
            ids, weights, token_slots = _unpack_routing(self.group_exchange.gather(packed))
        partial_sums = run_experts(self.group_exchange.gather(x), ids, weights, token_slots)
        return self.group_exchange.scatter(partial_sums, num_tokens)


class ExpertParallelExchange:
    """Each rank holds a block of the experts, or a slice of one block, and tokens reach it by all-to-all.

    Each rank of an attention group dispatches a slice of the group's tokens. A token goes to a rank once, however many
    of its experts are there. After its routed experts, each block has a copy of the shared ones, which serves the
    tokens that the block's own ranks dispatch.
    """

    def __init__(self, kernels: Kernels, num_routed: int, num_shared: int) -> None:
        self.attention = kernels.ranks.attention
        self.stage = kernels.ranks.stage
        self.num_blocks = kernels.ranks.expert_blocks
        self.num_shared = num_shared
        # For each expert id, its index among all blocks' experts, with their copies of the shared ones.
        self.places = torch.zeros(num_routed + self.num_blocks * num_shared, dtype=torch.int32, device=kernels.device)
        self.address = kernels.bind(address_experts)
        self.pad = kernels.bind(pad_rows)
        self.arrange(np.arange(num_routed))

    def arrange(self, order: np.ndarray) -> None:
        """Record where the routed experts are. order [experts] has each one's index among all blocks' routed experts.

        The table on the device changes in place, so captured graphs stay valid.
        """
        self.order = order
        routed_per_block = len(order) // self.num_blocks
        routed_places = order + order // routed_per_block * self.num_shared
        local_block = self.stage.rank * self.num_blocks // self.stage.size
        block_start = local_block * (routed_per_block + self.num_shared)
        shared_places = block_start + routed_per_block + np.arange(self.num_shared)
        places = np.concatenate([routed_places, shared_places])
        self.places[: len(places)].copy_(torch.from_numpy(places))

    def __call__(
        self, run_experts: RunExperts, x: Tensor, ids: Tensor, weights: Tensor, token_slots: Tensor | None
    ) -> Tensor:
        """Return the experts' output for x [tokens, hidden], given its expert ids and weights [tokens, k]."""
        num_ranks = self.stage.size
        slice_len = rank_slice_len(x.shape[0], self.attention)
        slice_start = self.attention.rank * slice_len

        packed = self.address(ids, weights, self.places, self.num_blocks, slice_start, slice_len)
        if self.num_blocks < num_ranks:  # all ranks that slice a block get its routing
            by_block = packed.view(self.num_blocks, slice_len, -1)
            packed = by_block.repeat(1, num_ranks // self.num_blocks, 1).flatten(0, 1)
        if token_slots is not None:
            local_slots = self.pad(token_slots, slice_start, slice_len)
            packed = torch.cat([packed, local_slots.repeat(num_ranks, 1)], 1)
        local_x = self.pad(x, slice_start, slice_len) if self.attention.size > 1 else x

        if packed_group_tokens() is None:
            partial_sums = self._exchange_padded(run_experts, local_x, packed)
        else:
            partial_sums = self._exchange_exact(run_experts, local_x, packed)
        return self.attention.all_gather(self.stage.sum_terms(partial_sums))[: x.shape[0]]

    def _exchange_padded(self, run_experts: RunExperts, x: Tensor, packed: Tensor) -> Tensor:
        """Send every token to every rank, so that none is dropped and the sizes are static, as a graph needs.

        x is [tokens, hidden], and packed [ranks * tokens, ...] has its routing for each rank. Returns each rank's
        partial sums [ranks * tokens, hidden].
        """
        received_x = self.stage.all_to_all(x.repeat(self.stage.size, 1))
        routing = _unpack_routing(self.stage.all_to_all(packed))
        return self.stage.all_to_all(run_experts(received_x, *routing))

    def _exchange_exact(self, run_experts: RunExperts, x: Tensor, packed: Tensor) -> Tensor:
        """As `_exchange_padded`, but send a token only to the ranks that need it. The host waits for the counts."""
        stage = self.stage
        top_k = packed.shape[1] // 2
        is_needed = packed[:, :top_k].any(1)
        counts = is_needed.view(stage.size, -1).sum(1)
        send_counts, receive_counts = torch.stack([counts, stage.all_to_all(counts)]).tolist()

        rows = is_needed.nonzero()[:, 0]
        received_x = stage.all_to_all(x[rows % len(x)], send_counts, receive_counts)
        received_packed = stage.all_to_all(packed[rows], send_counts, receive_counts)
        outputs = self._run_received(run_experts, received_x, received_packed)
        returned = stage.all_to_all(outputs, receive_counts, send_counts)
        return x.new_zeros(len(packed), x.shape[1]).index_copy_(0, rows, returned)

    def _run_received(self, run_experts: RunExperts, x: Tensor, packed: Tensor) -> Tensor:
        """Run the experts on any number of tokens. Fewer than a padded step has would need kernels of their own."""
        if not len(x):
            return x
        num_missing = self.stage.size * rank_slice_len(1, self.attention) - len(x)
        if num_missing <= 0:
            return run_experts(x, *_unpack_routing(packed))
        padding = (0, 0, 0, num_missing)  # a row of zeros names no expert
        return run_experts(F.pad(x, padding), *_unpack_routing(F.pad(packed, padding)))[: len(x)]
