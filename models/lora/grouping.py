"""Sorts the rows that a layer multiplies by their adapter's *slot*, its numbered place on the device.

A request's slot is in `Step.inputs`. Before the layers run, `TokenGroupings.fill` derives from it a `Grouping` of the
step's tokens, which all linear layers share. Groupings lie in static buffers, as the rest of a `Step` does, so that
graphs and compiled layers can hold them. Each micro-batch has buffers of its own.

Slots are numbered from 1 here, and 0 means no adapter, so that padding with zeros needs no special care.
"""

from enum import Enum, auto
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.batch.request import ADAPTER
from tritium.batch.tables import Step
from tritium.kernels.distributed.context_parallel import deal_tokens
from tritium.kernels.moe.grouping import NO_EXPERT, group_by_expert
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.attention.dp_attention import GroupExchange
from tritium.models.layers.running_step import running_step

_NUM_MICRO_BATCHES = 2


class Rows(Enum):
    """Which tokens the rows of a linear layer's input are."""

    STEP = auto()  # the tokens of this attention group's step
    GATHERED = auto()  # the tokens of all attention groups, at an MLP that they share
    CONTEXT_PARALLEL = auto()  # this rank's part of the step's tokens, in attention that splits them
    ENCODED = auto()  # one request's encoder output, from which cross-attention makes its keys and values


class Grouping(NamedTuple):
    """Rows sorted by slot, as `add_lora` takes them."""

    order: Tensor  # [at least the rows]: the rows' indices, slot after slot
    starts: Tensor  # [slots + 2]: where each slot's rows begin in `order`, and then those without a slot


class TokenGroupings:
    """The static buffers of a model's groupings. Only those that some layer has asked for are filled."""

    def __init__(self, kernels: Kernels, num_slots: int, max_tokens: int) -> None:
        """`max_tokens` bounds the tokens of a step, and those of an encoder's output."""
        self.kernels = kernels
        self.num_slots = num_slots
        self.max_tokens = max_tokens
        self.group = kernels.bind(group_by_expert)
        self.group_exchange = GroupExchange(kernels)
        self.token_ids = torch.arange(max_tokens, dtype=torch.int32, device=kernels.device)
        self.buffers: dict[Rows, list[Grouping]] = {}  # one for each micro-batch
        self.slot_buffers: list[Tensor] = []  # for each micro-batch, float32 [max_tokens, 1]

    def reserve(self, rows: Rows) -> list[Grouping]:
        """Return the buffers for these rows, one for each micro-batch, and fill them from now on."""
        if rows not in self.buffers:
            if rows is Rows.CONTEXT_PARALLEL:
                self.split_tokens = self.kernels.bind(deal_tokens)
            self.buffers[rows] = [self._allocate(rows) for _ in range(_NUM_MICRO_BATCHES)]
        return self.buffers[rows]

    def reserve_token_slots(self) -> list[Tensor]:
        """Return the buffers with each token's slot, one for each micro-batch, and fill them from now on.

        They are float32 columns, because they travel between ranks beside the routing weights.
        """
        while len(self.slot_buffers) < _NUM_MICRO_BATCHES:
            self.slot_buffers.append(self.token_ids.new_zeros(self.max_tokens, 1, dtype=torch.float32))
        return self.slot_buffers

    def fill(self, step: Step) -> None:
        """Group a step's tokens, or a micro-batch's. All ranks of a stage must call it, since it may gather."""
        num_tokens = len(step.input_ids)
        # This counts requests from 1, and puts padding tokens one past the last request.
        request_numbers = torch.searchsorted(step.query_starts, self.token_ids[:num_tokens], right=True)
        token_slots = F.pad(step.inputs[ADAPTER], (1, 1)).index_select(0, request_numbers)[:, None]

        if self.slot_buffers:
            self.slot_buffers[step.micro_batch][:num_tokens].copy_(token_slots)
        if Rows.STEP in self.buffers:
            self._store(Rows.STEP, step, token_slots)
        if Rows.GATHERED in self.buffers:
            self._store(Rows.GATHERED, step, self.group_exchange.gather(token_slots.float()).int())
        if Rows.CONTEXT_PARALLEL in self.buffers:
            self._store(Rows.CONTEXT_PARALLEL, step, token_slots.index_select(0, self._local_token_ids(step)))

    def fill_encoded(self, slot: int, num_tokens: int) -> None:
        """Put all the tokens of an encoder's output in one slot."""
        if Rows.ENCODED in self.buffers:
            starts = self.buffers[Rows.ENCODED][0].starts
            starts.zero_()
            if slot:
                starts[slot:].fill_(num_tokens)

    def group_by_expert_and_slot(self, expert_ids: Tensor, token_slots: Tensor, num_experts: int) -> Grouping:
        """Group (token, expert) pairs, where each slot of each expert counts as a slot of its own.

        expert_ids is [tokens, k], with NO_EXPERT for padding. token_slots is [tokens, 1].
        """
        slot_ids = token_slots.int() - 1
        # For NO_EXPERT this is negative whatever the slot is.
        pair_slots = torch.add(slot_ids, expert_ids, alpha=self.num_slots).clamp_(min=NO_EXPERT)
        pair_slots.masked_fill_(slot_ids < 0, NO_EXPERT)
        return Grouping(*self.group(pair_slots, num_experts * self.num_slots))

    def _allocate(self, rows: Rows) -> Grouping:
        ranks = self.kernels.ranks
        # Splitting tokens among ranks may add two rows of padding for each rank.
        max_rows = self.max_tokens + 2 * ranks.attention.size
        if rows is Rows.GATHERED:
            max_rows *= ranks.stage.size // ranks.attention.size
        order = torch.arange(max_rows, dtype=torch.int32, device=self.kernels.device)
        return Grouping(order, order.new_zeros(self.num_slots + 2))

    def _store(self, rows: Rows, step: Step, row_slots: Tensor) -> None:
        order, starts = self.group(row_slots - 1, self.num_slots)
        buffers = self.buffers[rows][step.micro_batch]
        buffers.order[: len(order)].copy_(order)
        buffers.starts.copy_(starts)

    def _local_token_ids(self, step: Step) -> Tensor:
        """Return the places in the step of the tokens that this rank attends for under context parallelism."""
        group = self.kernels.ranks.attention
        layout = (step.rows, step.query_starts, step.seq_lens, step.uniform)
        token_ids, *_ = self.split_tokens(step.slots[0], *layout, group.rank, group.size)
        return token_ids


def running_micro_batch() -> int:
    """Return which micro-batch's buffers a layer must read."""
    step = running_step()
    return 0 if step is None else step.micro_batch
