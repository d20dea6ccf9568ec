"""The runner of one stage of a pipeline. The carry comes and goes in static buffers, outside the stage's graphs."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritium.batch.limits import Limits
from tritium.batch.tables import Shape, Step, aligned
from tritium.compiler.streams import Stream
from tritium.engine.worker.runner import DEPTH, Result, Runner
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.decoder import Decoder
from tritium.models.layers.caches import Pools
from tritium.models.model import RunLayer

_DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.int64, torch.uint8, torch.bool
_MOST_TENSORS, _MOST_AXES = 64, 8


class StageRunner(Runner):
    model: Decoder

    def __init__(self, model: Decoder, kernels: Kernels, limits: Limits, stream: Stream) -> None:
        super().__init__(model, kernels, limits, stream)
        self.pipeline, self.run_model, self.generates = (
            kernels.ranks.pipeline,
            self._run_stage,
            self.generates and model.is_last,
        )
        self.incoming: list[Tensor] = []
        self.outgoing: list[Tensor] = []
        self.sending: deque[list[tuple[Any, Tensor]]] = deque()
        self._learn_carry()

    def _learn_carry(self) -> None:
        """Each stage runs a token of padding, and tells the next what came out: (dtype, axes, sizes) of each tensor."""
        table = torch.full((_MOST_TENSORS, 2 + _MOST_AXES), -1, device=self.kernels.device)
        if not self.model.is_first:
            self._receive(table)
            specs = (spec for spec in table.tolist() if spec[0] >= 0)
            self.incoming = [self._buffer(sizes[:axes], _DTYPES[dtype]) for dtype, axes, *sizes in specs]
        if not self.model.is_last:
            self.allocate([1] * self.limits.groups)
            self.dry_run(Shape(1, 1, uniform=True))
            for spec, buffer in zip(table.fill_(-1), self.outgoing, strict=False):
                spec[: buffer.ndim + 1] = torch.tensor(
                    [_DTYPES.index(buffer.dtype), buffer.ndim - 1, *buffer.shape[1:]]
                )
            self._send(table)[0].wait()

    def _buffer(self, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(aligned(self.limits.step_tokens), *sizes, dtype=dtype, device=self.kernels.device)

    def _run_stage(self, step: Step, caches: Sequence[Pools], run: RunLayer) -> Tensor:
        model, tokens = self.model, len(step.input_ids)
        carry = model.run_layers(step, caches, run, tuple(each[:tokens] for each in self.incoming), model.own_layers)
        if model.is_last:
            return model.finish(carry)
        self.outgoing = self.outgoing or [self._buffer(each.shape[1:], each.dtype) for each in carry]
        for buffer, each in zip(self.outgoing, carry, strict=True):
            buffer[:tokens].copy_(each)
        return carry[0]

    def _draw(self, step: Step, hidden: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return (
            super()._draw(step, hidden, count) if self.model.is_last else (hidden[:count].flatten(1), step.rows[:count])
        )

    def _execute(self, layouts: Any, result: Result) -> None:
        tokens = result.shape.tokens
        for buffer in self.incoming:
            self._receive(buffer[:tokens])
        super()._execute(layouts, result)
        # The next step may run before the next stage has taken this one's carry.
        self.sending.append([self._send(buffer[:tokens].clone()) for buffer in self.outgoing])
        for work, _ in self.sending.popleft() if len(self.sending) > DEPTH else ():
            work.wait()

    def _receive(self, target: Tensor) -> None:
        self.pipeline.backend.recv([target], self.pipeline.rank - 1, 0).wait()

    def _send(self, source: Tensor) -> tuple[Any, Tensor]:
        return self.pipeline.backend.send([source], self.pipeline.rank + 1, 0), source
