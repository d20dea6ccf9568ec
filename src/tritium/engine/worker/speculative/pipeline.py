"""Speculative decoding with pipeline parallelism.

Only the last stage has the drafter and the sampler. So a verify pass always runs in phases, and the last stage tells
the others twice what it found: the drafts before they verify them, and the accepted tokens before they commit those.
The stages therefore take a verify pass one after another, and do not overlap it with other steps.

The *carry* is the tuple of tensors that passes from layer to layer, such as the hidden states and the residual.
"""

import torch
from torch import Tensor

from tritium.batch.limits import DraftShape, Limits
from tritium.batch.tables import Shape, Step, Tables, aligned
from tritium.engine.worker.speculative.drafter import Accepted, Drafter, Proposal
from tritium.engine.worker.speculative.eagle_drafter import TappedTarget
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.drafters.eagle import Eagle
from tritium.models.model import LayerStack, Model


class DraftRelay:
    """Copies tensors from the last stage to all the others. Like the carry, they travel outside any graph."""

    def __init__(self, limits: Limits, kernels: Kernels) -> None:
        self.pipeline = kernels.ranks.pipeline
        # The two tensors of an `Accepted`. They are sent whole, which makes one message of a few KiB.
        self.outcome = torch.zeros(2, aligned(limits.drafted_tokens), dtype=torch.int32, device=kernels.device)

    def share_proposal(self, proposal: Proposal) -> None:
        """Overwrite each earlier stage's proposal with the last stage's."""
        self._share(proposal.ids)
        if proposal.parents is not None:
            self._share(proposal.parents)

    def share_accepted(self, shape: Shape, accepted: Accepted | None) -> None:
        """Send what was accepted on the last stage. The others, which pass None, receive it for `received`."""
        if accepted:
            for buffer, tensor in zip(self.received(shape), accepted, strict=True):
                buffer.copy_(tensor)
        self._share(self.outcome)

    def received(self, shape: Shape) -> Accepted:
        """Return views of what `share_accepted` received last."""
        assert shape.draft
        run_len = shape.draft.depth + 1
        runs, path = self.outcome[:, : shape.requests * run_len]
        return Accepted(runs.view(-1, run_len), path.view(-1, run_len))

    def _share(self, tensor: Tensor) -> None:
        backend = self.pipeline.backend
        last_stage = self.pipeline.size - 1
        if not self.pipeline.is_last:
            backend.recv([tensor], last_stage, 0).wait()
            return
        for stage in range(last_stage):
            backend.send([tensor], stage, 0).wait()


class AbsentDrafter(Drafter):
    """Takes the drafter's place on earlier stages. It only passes on the hidden states that a head reads."""

    def __init__(self, kernels: Kernels, limits: Limits, tables: Tables, model: Model | None) -> None:
        super().__init__(kernels, limits, tables)
        self.model = model

    def watch(self, target: LayerStack) -> LayerStack:
        """Return the target, with the outputs that a head taps added to its carry."""
        if not isinstance(self.model, Eagle):
            return target
        return TappedTarget(target, self.model, features=torch.empty(0))  # only the last stage calls `finish`

    def propose(self, root: Step, draft: DraftShape) -> Proposal:
        """Return a placeholder, which `DraftRelay` overwrites."""
        return Proposal(root.rows.new_zeros(len(root.rows), draft.nodes), None)

    def follow(self, step: Step) -> None:
        """Do nothing: there is no state to keep."""

    def extend(self, root: Step, runs: Tensor, path: Tensor) -> None:
        """Do nothing: there is no state to keep."""
