"""How tokens reach their experts on other ranks, and how the results come back."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tritium.kernels.distributed.shards import address_experts, pad_rows
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.sharding import Meeting, slice_rows, uneven_counts

# This rank's part, for x, its own expert ids, their weights, and the tokens' LoRA slots if the experts have adapters.
Compute = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def _choices(addressed: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Split rows of `address_experts` into expert ids and weights [tokens, k], and any last column of LoRA slots."""
    top_k, has_slots = divmod(addressed.shape[1], 2)
    ids = addressed[:, :top_k].int() - 1
    weights = addressed[:, top_k : 2 * top_k].clone(
        memory_format=torch.contiguous_format
    )  # one row would stay unaligned
    return ids, weights, addressed[:, -1:] if has_slots else None


class SlicedExperts:
    """Each rank has a slice of every expert. Tokens are routed before they meet, so padding has no expert."""

    def __init__(self, kernels: Kernels, count: int, shared: int) -> None:
        self.meeting = Meeting(kernels)
        if self.meeting.is_shared:
            self.places = torch.arange(count + shared, dtype=torch.int32, device=kernels.device)
            self.address = kernels.bind(address_experts)

    def __call__(self, compute: Compute, x: Tensor, ids: Tensor, weights: Tensor, token_slots: Tensor | None) -> Tensor:
        meeting, tokens = self.meeting, x.shape[0]
        if meeting.is_shared:
            addressed = self.address(ids, weights, self.places, 1, 0, tokens)
            if token_slots is not None:
                addressed = torch.cat([addressed, token_slots], 1)
            ids, weights, token_slots = _choices(meeting.gather(addressed))
        return meeting.scatter(compute(meeting.gather(x), ids, weights, token_slots), tokens)


class SpreadExperts:
    """Each rank has a block of the experts, or a slice of one, and sends its share of tokens by all-to-all.

    A token goes to a rank once, however many of its experts are there. The fixed form has room for every token at every
    rank, so nothing is dropped and the sizes are static. The exact form asks the device who goes where.

    Each block has a copy of the `shared` experts after its own, for the tokens that its ranks send.
    """

    def __init__(self, kernels: Kernels, count: int, shared: int) -> None:
        self.attention, self.stage = kernels.ranks.attention, kernels.ranks.stage
        self.blocks, self.shared = kernels.ranks.expert_blocks, shared
        self.places = torch.zeros(count + self.blocks * shared, dtype=torch.int32, device=kernels.device)
        self.address, self.pad = kernels.bind(address_experts), kernels.bind(pad_rows)
        self.arrange(np.arange(count))

    def arrange(self, order: np.ndarray) -> None:
        """`order` has each routed expert's place among all blocks'. The table changes in place, under graphs."""
        self.order, each, block = order, len(order) // self.blocks, self.stage.rank * self.blocks // self.stage.size
        shared = block * (each + self.shared) + each + np.arange(self.shared)
        places = np.concatenate([order + order // each * self.shared, shared])
        self.places[: len(places)].copy_(torch.from_numpy(places))

    def __call__(self, compute: Compute, x: Tensor, ids: Tensor, weights: Tensor, token_slots: Tensor | None) -> Tensor:
        stage, each = self.stage, slice_rows(x.shape[0], self.attention)
        first = self.attention.rank * each
        addressed = self.address(ids, weights, self.places, self.blocks, first, each)
        if self.blocks < stage.size:
            addressed = addressed.view(self.blocks, each, -1).repeat(1, stage.size // self.blocks, 1).flatten(0, 1)
        if token_slots is not None:
            addressed = torch.cat([addressed, self.pad(token_slots, first, each).repeat(stage.size, 1)], 1)
        own = self.pad(x, first, each) if self.attention.size > 1 else x
        if uneven_counts() is None:
            arrived = stage.all_to_all(own.repeat(stage.size, 1))
            parts = stage.all_to_all(compute(arrived, *_choices(stage.all_to_all(addressed))))
        else:
            parts = self._exact(compute, own, addressed)
        return self.attention.all_gather(stage.sum_terms(parts))[: x.shape[0]]

    def _exact(self, compute: Compute, own: Tensor, addressed: Tensor) -> Tensor:
        stage, is_wanted = self.stage, addressed[:, : addressed.shape[1] // 2].any(1)
        counts = is_wanted.view(stage.size, -1).sum(1)
        sends, receives = torch.stack([counts, stage.all_to_all(counts)]).tolist()
        rows = is_wanted.nonzero()[:, 0]
        arrived, routing = (stage.all_to_all(each, sends, receives) for each in (own[rows % len(own)], addressed[rows]))
        back = stage.all_to_all(compute(arrived, *_choices(routing)) if len(arrived) else arrived, receives, sends)
        return own.new_zeros(len(addressed), own.shape[1]).index_copy_(0, rows, back)
