"""Pipeline parallelism on one rank: receives the carry from the stage before, and sends it to the next.

The *carry* is the tuple of tensors that passes from layer to layer, such as the hidden states and the residual.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.batch.tables import aligned
from tritium.engine.worker.interface import MAX_IN_FLIGHT
from tritium.kernels.distributed.collectives import Group
from tritium.models.model import MAX_CARRY_LEN, Carry

# At start, a stage describes its carry to the next in a table with a row for each tensor: the index of its dtype in
# this tuple, the number of its axes after the token axis, and their sizes. Unused places hold -1.
_DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.int64, torch.uint8, torch.bool
_MAX_AXES = 8


class _Send(NamedTuple):
    """A send that has been started."""

    work: Any  # torch.distributed's handle
    source: Tensor  # kept alive until the work is done


class PipelineStage:
    """The `CarryLink` between neighbouring stages. Sends and receives happen outside the stage's graphs."""

    def __init__(self, pipeline: Group, max_tokens: int, device: torch.device) -> None:
        self.pipeline = pipeline
        self.max_tokens = aligned(max_tokens)
        self.device = device
        self.incoming_buffers: list[Tensor] = []
        self.outgoing_buffers: list[Tensor] = []
        self.sends_in_flight: deque[list[_Send]] = deque()

    def connect(self, dry_run: Callable[[], None]) -> None:
        """Learn the carry's shapes from the stage before, call `dry_run`, and tell the next stage what came out."""
        table = torch.full((MAX_CARRY_LEN, 2 + _MAX_AXES), -1, device=self.device)
        if self.pipeline.rank > 0:
            self._receive(table)
            for dtype_index, num_axes, *sizes in table.tolist():
                if dtype_index >= 0:
                    self.incoming_buffers.append(self._new_buffer(sizes[:num_axes], _DTYPES[dtype_index]))

        if self.pipeline.rank < self.pipeline.size - 1:
            dry_run()
            table.fill_(-1)
            for row, buffer in zip(table, self.outgoing_buffers, strict=False):
                description = [_DTYPES.index(buffer.dtype), buffer.ndim - 1, *buffer.shape[1:]]
                row[: len(description)] = torch.tensor(description)
            self._send(table).work.wait()

    def receive(self, num_tokens: int) -> None:
        """Receive the carry from the stage before."""
        for buffer in self.incoming_buffers:
            self._receive(buffer[:num_tokens])

    def incoming(self, num_tokens: int) -> Carry:
        """Return views of the carry that was received last."""
        return tuple(buffer[:num_tokens] for buffer in self.incoming_buffers)

    def hand_on(self, carry: Carry) -> None:
        """Copy a carry to the buffers that `send` reads."""
        if not self.outgoing_buffers:  # this is the dry run of `connect`
            self.outgoing_buffers = [self._new_buffer(tensor.shape[1:], tensor.dtype) for tensor in carry]
        for buffer, tensor in zip(self.outgoing_buffers, carry, strict=True):
            buffer[: len(tensor)].copy_(tensor)

    def send(self, num_tokens: int) -> None:
        """Start sending the carry to the next stage, and wait for the sends of older steps."""
        # The buffers are cloned, since the next step may run before the next stage has taken this one's carry.
        self.sends_in_flight.append([self._send(buffer[:num_tokens].clone()) for buffer in self.outgoing_buffers])
        if len(self.sends_in_flight) > MAX_IN_FLIGHT:
            for oldest in self.sends_in_flight.popleft():
                oldest.work.wait()

    def _new_buffer(self, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(self.max_tokens, *sizes, dtype=dtype, device=self.device)

    def _receive(self, target: Tensor) -> None:
        self.pipeline.backend.recv([target], self.pipeline.rank - 1, 0).wait()

    def _send(self, source: Tensor) -> _Send:
        return _Send(self.pipeline.backend.send([source], self.pipeline.rank + 1, 0), source)
