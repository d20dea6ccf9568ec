"""A runner whose steps may run only some of the layers, with other steps between the parts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tritium.batch.cache.pages import PageLedger
from tritium.batch.request import Plan
from tritium.batch.tables import Step
from tritium.engine.worker.runner import Result, Runner
from tritium.models.decoder import Decoder
from tritium.models.model import Carry, run_layer


class SlicingRunner(Runner):
    model: Decoder
    paused: tuple[Step, Carry | None]

    def launch(self, plan: Plan, ledgers: list[PageLedger]) -> Result:
        if plan.part[0] == 1:
            return super().launch(plan, ledgers)
        result = self._begin(plan, next(self.staging)[1])
        self.stream.run(partial(self._execute, self._layouts(result.shape, plan, ledgers, result.hints), result))
        return result

    def _execute(self, layouts: Any, result: Result) -> None:
        (part, parts), count = result.plan.part, len(self.model.layers)
        if parts == 1:
            return super()._execute(layouts, result)
        self._prepare(layouts)
        with self.noting_variants():
            step, carry = (self._own_copy(self.lowering.expand(result.shape)), None) if part == 1 else self.paused
            layers = range((part - 1) * count // parts, part * count // parts)
            carry = self.model.run_layers(step._replace(hints=result.hints), self.caches, run_layer, carry, layers)
            self.paused = step, carry if part < parts else None
            if part == parts:
                hidden = self.model.finish(carry)
                result.held = hidden, *self._draw(step, hidden, int(result.plan.logit_lens.sum()))

    def _collect(self, result: Result) -> None:
        if result.held:
            super()._collect(result)

    def _own_copy(self, step: Step) -> Step:
        """The steps between rewrite the argument buffers, but not these rows' pages and tokens.

        The copies keep their strides, on which kernels specialise.
        """

        def copied(each: Tensor) -> Tensor:
            if each is step.page_ids or each is step.tokens:
                return each
            return torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=each.device).copy_(each)

        return tree_map_only(Tensor, copied, step)
