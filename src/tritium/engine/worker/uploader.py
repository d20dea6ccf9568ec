"""Copies a step's inputs from the host to the device: its packet, and the tensors too large for that.

The *packet* is a step's plan, packed into one integer buffer for a single copy to the device. A *declared input* is a
tensor that a model takes besides token ids, such as `input_embeds`.
"""

from functools import partial
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from tritium.batch.lowering import Lowering
from tritium.batch.request import ADAPTER, Plan
from tritium.compiler.streams import Prefixes, Stream
from tritium.engine.worker.compilations import Compilations
from tritium.engine.worker.interface import MAX_IN_FLIGHT
from tritium.engine.worker.readout import upload
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.step.scatter import scatter_rows
from tritium.models.layers.caches import Pools
from tritium.models.model import Model


class Uploader:
    """Queues a plan's copies to the device. A steady decode step has exactly one, that of its packet."""

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        stream: Stream,
        lowering: Lowering,
        caches: list[Pools],
        compilations: Compilations,
    ) -> None:
        self.model = model
        self.kernels = kernels
        self.stream = stream
        self.lowering = lowering
        self.caches = caches
        self.compilations = compilations
        self.device_packet = Prefixes(lowering.packet)
        host_packets = [stream.staging(len(lowering.packet)) for _ in range(MAX_IN_FLIGHT)]
        self.host_packets = cycle([(Prefixes(packet), packet.numpy()) for packet in host_packets])

    def upload(self, plan: Plan) -> None:
        """Queue the packet, declared inputs, adapters' weights and encoder features of a plan."""
        if plan.part[0] > 1:  # the first part of a split prefill has uploaded all of it
            return
        host_packet, words = next(self.host_packets)
        num_words = self.lowering.pack(plan, words)
        self.stream.copy(self.device_packet[num_words], host_packet[num_words])

        for target, source in self.lowering.uploads(plan):
            self.stream.copy(target, source)
        for slot, lora_weights in plan.loads:
            assert self.model.lora_slots
            for target, source in self.model.lora_slots.uploads(slot, lora_weights):
                self.stream.copy(target, source)
        if self.model.features:
            self._queue_features(plan)

    def dry_run_features(self, num_tokens: int) -> None:
        """Compile what placing so many tokens of encoder features needs, and change nothing that a step reads."""
        buffer = self.lowering.buffers.inputs["input_embeds"]
        features = buffer.new_zeros(num_tokens, buffer.shape[1])  # zeros are the buffer's padding
        with self.compilations.dry_running():
            if self.lowering.limits.source_len:
                spare_slot = self.caches[-1][0].shape[:2].numel() - 1
                self._cache_encoder_output(features, np.full(num_tokens, spare_slot))
            else:
                self._scatter_features(features, np.arange(num_tokens), buffer)

    def _queue_features(self, plan: Plan) -> None:
        for features, places, buffer in self.lowering.features(plan):
            self.stream.run(partial(self._scatter_features, features, places, buffer))
        for admission in plan.admissions:
            source = admission.request.source
            slots = admission.source_slots
            if source and source.features and slots is not None and len(slots):
                encoded = source.features["encoded"][-len(slots) :]
                adapter_slot = admission.request.values.get(ADAPTER, 0)
                self.stream.run(partial(self._cache_encoder_output, encoded, slots, adapter_slot))

    def _scatter_features(self, features: Tensor, places: np.ndarray, buffer: Tensor) -> None:
        """Write features [tokens, hidden] of images or audio to their places [tokens] in a declared input's buffer."""
        index = upload(places, features, torch.int32)
        with self.compilations.counting():
            self.kernels.bind(scatter_rows)(features, index, buffer)

    def _cache_encoder_output(self, encoded: Tensor, slots: np.ndarray, adapter_slot: int = 0) -> None:
        """Write the cross-attention keys and values of encoded [tokens, hidden] to their cache slots [tokens]."""
        index = upload(slots, encoded, torch.int32)
        if self.model.lora_slots:
            self.model.lora_slots.begin_encoded(adapter_slot, len(encoded))
        with self.compilations.counting():
            self.model.cache_encoder_output(encoded, index, self.caches)
