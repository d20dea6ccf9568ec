"""LoRA *slots*: room on the device for several adapters, so that the requests of a step can each have their own."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager

from torch import Tensor

from tritium.batch.request import ADAPTER, LoRAWeights
from tritium.batch.tables import Step
from tritium.errors import InputError
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.decoder import Decoder
from tritium.models.layers.attention.sparse import SparseAttention
from tritium.models.layers.attention.standard import CrossAttention
from tritium.models.layers.linear import Linear
from tritium.models.layers.mlp import MLP, GatedMLP
from tritium.models.layers.moe.experts import Experts
from tritium.models.lora.adapters import ExpertsAdapter, LinearAdapter, Upload
from tritium.models.lora.encoder import EncoderAdapter
from tritium.models.lora.grouping import Rows, TokenGroupings
from tritium.models.lora.targets import SlotLayout, decoder_linears, encoder_linears, routed_experts


class DeviceSlots:
    """The device memory for a model's LoRA adapters, which the model keeps as `lora_slots`.

    `layout` says which weights can be adapted, and up to which LoRA rank. Creating this attaches an adapter to each.

    Slots are numbered from 1, since 0 means no adapter. Every rank of a replica has the same adapter under the same
    number.
    """

    def __init__(self, model: Decoder, kernels: Kernels, layout: SlotLayout, num_slots: int, max_tokens: int) -> None:
        """`max_tokens` bounds the tokens of a step, and those of an encoder's output."""
        self.layout = layout
        self.groupings = TokenGroupings(kernels, num_slots, max_tokens)
        self.linear_adapters: list[LinearAdapter] = []
        self.experts_adapters: dict[Experts, ExpertsAdapter] = {}
        self._adapt_linears(model)
        self._adapt_experts(model)
        self.encoder_adapter = EncoderAdapter(encoder_linears(model))
        model.values.append(ADAPTER)  # declares a buffer on the device that holds each request's slot
        model.weight_bytes += sum(adapter.nbytes for adapter in self.linear_adapters)
        model.weight_bytes += sum(adapter.nbytes for adapter in self.experts_adapters.values())

    def begin(self, step: Step) -> None:
        """Group a step's tokens by slot, before any of its layers run."""
        self.groupings.fill(step)

    def begin_encoded(self, slot: int, num_tokens: int) -> None:
        """Choose the slot with which cross-attention projects one request's encoder output. 0 means none."""
        self.groupings.fill_encoded(slot, num_tokens)

    def adapting_encoder(self, inputs: Mapping[str, Tensor]) -> AbstractContextManager[None]:
        """Return a context in which the encoder applies any adapter that came with its inputs."""
        return self.encoder_adapter.applying(inputs)

    def uploads(self, slot: int, lora_weights: LoRAWeights) -> Iterator[Upload]:
        """Yield the copies that put an adapter in a slot."""
        weights = lora_weights.weights
        for name in weights:
            if name not in self.layout.targets or not self.layout.has_room_for(name):
                raise InputError(f"this rank has no slots on {name}: the machines' lora_paths differ")
        for linear_adapter in self.linear_adapters:
            yield from linear_adapter.slot_uploads(slot - 1, weights)
        for experts, experts_adapter in self.experts_adapters.items():
            # Rebalancing may have moved the experts since the last upload.
            yield from experts_adapter.slot_uploads(slot - 1, weights, experts.local_expert_ids())

    def _adapt_linears(self, model: Decoder) -> None:
        """Attach an adapter to each of this pipeline stage's linear layers that has a part with slots."""
        non_step_rows = _non_step_rows(model)
        for name, linear in decoder_linears(model).items():
            has_slots = any(map(self.layout.has_room_for, linear.part_names(name)))
            if has_slots and _layer_index(name) in model.own_layers:
                rows = non_step_rows.get(linear, Rows.STEP)
                adapter = LinearAdapter(name, linear, self.groupings, rows, self.layout.max_rank)
                linear.matrix.attach_adapter(adapter)
                self.linear_adapters.append(adapter)

    def _adapt_experts(self, model: Decoder) -> None:
        """Attach adapters to this pipeline stage's routed experts, if they have slots."""
        slotted = self.layout.slotted
        if not any(short_name.startswith("experts.") for short_name in slotted):
            return
        for name, experts in routed_experts(model).items():
            if _layer_index(name) in model.own_layers:
                adapter = ExpertsAdapter(name, experts, self.groupings, slotted, self.layout.max_rank)
                experts.adapter = adapter
                self.experts_adapters[experts] = adapter


def _layer_index(name: str) -> int:
    """Return the index in a name such as `layers.3.mlp.up_proj`."""
    return int(name.split(".")[1])


def _non_step_rows(model: Decoder) -> dict[Linear, Rows]:
    """Return the linear layers whose input is not simply the step's tokens, each with the tokens it takes."""
    rows: dict[Linear, Rows] = {}
    for module in model.layers.modules():
        if isinstance(module, MLP | GatedMLP) and module.group_exchange.is_shared:
            first_linear = module.gate_up_proj if isinstance(module, GatedMLP) else module.up_proj
            rows[first_linear] = Rows.GATHERED
            rows[module.down_proj] = Rows.GATHERED
        elif isinstance(module, SparseAttention) and module.split:
            rows |= {inner: Rows.CONTEXT_PARALLEL for inner in module.modules() if isinstance(inner, Linear)}
        elif isinstance(module, CrossAttention):
            rows[module.k_proj] = Rows.ENCODED
            rows[module.v_proj] = Rows.ENCODED
    return rows
