"""Sends a verify pass's draft tokens to the host, and applies the grammar masks that come back.

A *node* is one token of a draft. See decoding.py for the phases of a pass.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tritium.batch.limits import Limits
from tritium.batch.tables import Shape
from tritium.compiler.streams import Stream
from tritium.engine.worker.interface import DraftTokens
from tritium.engine.worker.readout import upload
from tritium.engine.worker.speculative.drafter import Proposal
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.sampling.grammar_mask import mask_logits
from tritium.kernels.speculative.accept import NOT_REACHED


class DraftBuffers:
    """Static buffers that hold a `Proposal` between the graphs of a pass that runs in phases."""

    def __init__(self, limits: Limits, kernels: Kernels, stream: Stream) -> None:
        self.stream = stream
        self.mask_logits = kernels.bind(mask_logits)
        self.ids = torch.zeros(limits.drafted_tokens, dtype=torch.int32, device=kernels.device)
        self.parents = torch.zeros_like(self.ids)
        # One pair is enough, since the host reads a pass's drafts before it launches the next.
        self.host_ids = stream.staging(limits.drafted_tokens)
        self.host_parents = stream.staging(limits.drafted_tokens)

    def store(self, shape: Shape, proposal: Proposal) -> None:
        """Copy a proposal into the buffers."""
        self.ids[: shape.tokens] = proposal.ids.flatten()
        if proposal.parents is not None:
            self.parents[: shape.tokens] = proposal.parents.flatten()

    def load(self, shape: Shape) -> Proposal:
        """Return views of the proposal that was stored last."""
        ids = self.ids[: shape.tokens].view(shape.requests, -1)
        parents = self.parents[: shape.tokens].view(shape.requests, -1)
        return Proposal(ids, parents if _is_tree(shape) else None)

    def download(self, shape: Shape) -> Callable[[], DraftTokens]:
        """Queue a copy of the stored proposal to the host. Return a function that waits for it, and for no more."""
        self.stream.run(lambda: self.host_ids.copy_(self.ids, non_blocking=True))
        if _is_tree(shape):
            self.stream.run(lambda: self.host_parents.copy_(self.parents, non_blocking=True))
        landed = self.stream.record()

        def wait_for_drafts() -> DraftTokens:
            """Return copies, since the next pass reuses the host buffers."""
            landed.synchronize()
            ids = self.host_ids.numpy()[: shape.tokens].reshape(shape.requests, -1)
            if _is_tree(shape):
                parents = self.host_parents.numpy()[: shape.tokens].reshape(ids.shape)
            else:
                parents = np.broadcast_to(np.arange(ids.shape[1]) - 1, ids.shape)
            return DraftTokens(ids.copy(), parents.copy())

        return wait_for_drafts

    def apply_masks(self, logits: Tensor, entries: np.ndarray, masks: np.ndarray) -> None:
        """Mask the logits [tokens, vocab] of these entries' nodes in place, with masks [entries, nodes, words].

        A node whose mask is empty is taken out of the stored proposal. If its token is sampled, the run ends there.
        """
        num_nodes = masks.shape[1]
        places = (entries[:, None] * num_nodes + np.arange(num_nodes)).ravel()
        node_masks = masks.reshape(len(places), -1)
        device_places = upload(places, logits, torch.int32)
        masked_logits = self.mask_logits(logits, device_places, upload(node_masks, logits, torch.int32))
        logits.index_put_((device_places,), masked_logits)

        dead_ends = places[~node_masks.any(axis=1)]
        if len(dead_ends):
            self.ids.index_fill_(0, upload(dead_ends, logits), NOT_REACHED)

    def dry_run_masks(self, logits: Tensor) -> None:
        """Launch the mask kernel for each shape class of up to all rows of logits [tokens, vocab]."""
        max_nodes, vocab_size = logits.shape
        for power in range(1, max_nodes.bit_length() + 1):
            num_nodes = min(2**power, max_nodes)
            self.mask_logits(logits, self.ids.new_zeros(num_nodes), self.ids.new_zeros(num_nodes, cdiv(vocab_size, 32)))


def _is_tree(shape: Shape) -> bool:
    return shape.draft is not None and shape.draft.branches > 1
