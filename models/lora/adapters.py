"""The adapters that are attached to a model's weights. Each holds one weight's matrices for all slots.

A *slot* is the room on the device for one adapter. A `Share` is one tensor-parallel rank's slice of an axis. `down` and
`up` are PEFT's `lora_A` and `lora_B`, and `ranks` holds LoRA ranks.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tritium.errors import InputError
from tritium.kernels.linear.lora import add_lora
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.linear import Linear
from tritium.models.layers.moe.experts import Experts
from tritium.models.layers.running_step import running_step
from tritium.models.lora.grouping import Rows, TokenGroupings, running_micro_batch
from tritium.models.weights.shard import Share

# An adapter's (down, up) matrices on the host, by the name of their target. `peft_files.Matrices` has their shapes.
HostWeights = Mapping[str, tuple[Tensor, Tensor]]
# A copy to make: its destination on the device, and its source on the host.
Upload = tuple[Tensor, Tensor]


class SlotMatrices:
    """One weight's adapter matrices in every slot, in the layout of `add_lora`.

    The weight may fuse several parts, such as the query, key and value. A rank keeps the share of each matrix that
    meets its share of the weight, so adapters need no collective of their own.
    """

    def __init__(
        self,
        kernels: Kernels,
        row_shares: Mapping[str, Sequence[Share]],
        column_share: Share,
        slots_shape: tuple[int, ...],
        max_rank: int,
    ) -> None:
        """`row_shares` has this rank's outputs for each part's name. `slots_shape` is (slots,) or (experts, slots)."""
        self.row_shares = row_shares
        self.column_share = column_share
        self.widths = [sum(share.size for share in shares) for shares in row_shares.values()]
        num_parts = len(row_shares)
        self.ranks = torch.zeros(*slots_shape, num_parts, dtype=torch.int32, device=kernels.device)
        self.down = self.ranks.new_empty(*slots_shape, num_parts, max_rank, column_share.size, dtype=kernels.dtype)
        self.up = self.down.new_empty(*slots_shape, max_rank, sum(self.widths))
        self.add_lora = kernels.bind(add_lora)

    @property
    def nbytes(self) -> int:
        return self.down.nbytes + self.up.nbytes

    def uploads(self, index: tuple[int | slice, ...], weights: HostWeights) -> Iterator[Upload]:
        """Yield the copies that put an adapter at this index of the slots' axes. A part that it lacks gets rank 0."""
        slot_ranks = self.ranks[index]
        slot_down = self.down[index]
        slot_up = self.up[index]
        part_ranks = [weights[name][0].shape[-2] if name in weights else 0 for name in self.row_shares]
        yield slot_ranks, torch.tensor(part_ranks, dtype=torch.int32).expand_as(slot_ranks).contiguous()
        top_rank = max(part_ranks)
        if top_rank == 0:
            return

        # The parts lie side by side in `up`, so they are joined on the host and copied at once.
        joined_up = torch.zeros(*slot_up.shape[:-2], top_rank, slot_up.shape[-1], dtype=slot_up.dtype)
        part_ups = joined_up.split(self.widths, -1)
        for part, (name, shares) in enumerate(self.row_shares.items()):
            if name not in weights:
                continue
            down, up = weights[name]
            rank = part_ranks[part]
            yield slot_down[..., part, :rank, :], _columns_in(down, self.column_share)
            part_ups[part][..., :rank, :] = torch.cat([_columns_in(up, share) for share in shares], -1)
        yield slot_up[..., :top_rank, :], joined_up


class LinearAdapter(SlotMatrices):
    """The adapter of a linear layer."""

    def __init__(self, name: str, linear: Linear, groupings: TokenGroupings, rows: Rows, max_rank: int) -> None:
        row_shares = dict(zip(linear.part_names(name), linear.pieces, strict=True))
        super().__init__(groupings.kernels, row_shares, linear.columns, (groupings.num_slots,), max_rank)
        self.groupings = groupings.reserve(rows)
        self.takes_step_tokens = rows is Rows.STEP

    def __call__(self, x: Tensor, out: Tensor) -> Tensor:
        """Return out [rows, outputs] plus each row's adapter applied to x [rows, inputs]."""
        step = running_step()
        if step is not None and self.takes_step_tokens and x.shape[:-1] != step.input_ids.shape:
            name = next(iter(self.row_shares))
            raise InputError(f"{name} cannot take adapters: its input is not the step's {len(step.input_ids)} tokens")
        order, starts = self.groupings[running_micro_batch()]
        out = out.contiguous()
        self.add_lora(x.contiguous(), out, self.down, self.up, self.ranks, order, starts, self.widths)
        return out

    def slot_uploads(self, slot_index: int, weights: HostWeights) -> Iterator[Upload]:
        """Yield the copies that put an adapter in a slot."""
        return self.uploads((slot_index,), weights)


class ExpertProjectionAdapter(SlotMatrices):
    """The adapter of one projection in all of this rank's experts. To `add_lora`, each (expert, slot) is a slot."""

    def __call__(self, x: Tensor, out: Tensor, order: Tensor, starts: Tensor) -> Tensor:
        """Return out [tokens, k, outputs] plus each pair's adapter applied to x [tokens, k or 1, inputs]."""
        out = out.contiguous()
        tables = (self.down.flatten(0, 1), self.up.flatten(0, 1), self.ranks.flatten(0, 1))
        self.add_lora(x.flatten(0, 1).contiguous(), out.flatten(0, 1), *tables, order, starts, self.widths)
        return out


class ExpertsAdapter:
    """The adapters of one layer's routed experts, and the routing of (token, expert) pairs to their slots."""

    def __init__(
        self, name: str, experts: Experts, groupings: TokenGroupings, slotted: frozenset[str], max_rank: int
    ) -> None:
        """Attach an adapter to each of the experts' two weights that `slotted` has a projection of."""
        self.num_local_experts = experts.num_local
        self.groupings = groupings
        self.slot_buffers = groupings.reserve_token_slots()
        self.projections: list[ExpertProjectionAdapter] = []
        # Any fused shared experts come after the routed ones. Their ranks stay 0.
        slots_shape = (experts.num_local, groupings.num_slots)
        for weight, parts in ((experts.gate_up_proj, experts.first_projections), (experts.down_proj, ("down_proj",))):
            if slotted.isdisjoint(f"experts.{part}" for part in parts):
                continue
            row_shares = {f"{name}.{part}": [share] for part, share in zip(parts, weight.shard.rows, strict=True)}
            adapter = ExpertProjectionAdapter(
                groupings.kernels, row_shares, weight.shard.columns, slots_shape, max_rank
            )
            weight.attach_adapter(adapter)
            self.projections.append(adapter)

    @property
    def nbytes(self) -> int:
        return sum(projection.nbytes for projection in self.projections)

    def token_slots(self, num_tokens: int) -> Tensor:
        """Return the slots [tokens, 1] of the running step's tokens, which go with them to their experts."""
        return self.slot_buffers[running_micro_batch()][:num_tokens]

    def group(self, expert_ids: Tensor, token_slots: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `order` and `starts` with which the projections' adapters are called."""
        return self.groupings.group_by_expert_and_slot(expert_ids, token_slots, self.num_local_experts)

    def expert_tensors(self) -> Iterator[Tensor]:
        """Yield the tensors [experts, ...] that must move with an expert to another rank."""
        for projection in self.projections:
            yield from (projection.ranks, projection.down, projection.up)

    def slot_uploads(self, slot_index: int, weights: HostWeights, expert_ids: Tensor) -> Iterator[Upload]:
        """Yield the copies that put an adapter in a slot. `expert_ids` lists this rank's routed experts in order."""
        for projection in self.projections:
            local_weights = {}
            for name in projection.row_shares.keys() & weights.keys():
                down, up = weights[name]
                local_weights[name] = (down[expert_ids], up[expert_ids])
            yield from projection.uploads((slice(len(expert_ids)), slot_index), local_weights)


def _columns_in(matrix: Tensor, share: Share) -> Tensor:
    """Return a share of a matrix's last axis, with zeros where the share runs past its end."""
    return F.pad(matrix[..., share.stored], (0, share.size - share.stored_size)).contiguous()
