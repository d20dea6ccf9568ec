"""Steps over drafts, which are lowered on the device alone: the host knows neither their tokens nor their places."""

import torch
from torch import Tensor

from tritium.batch.limits import Limits
from tritium.batch.tables import Buffers, Shape, Step, Tables
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.speculative.lowering import lower_nodes


class NodeLowering:
    """It has argument buffers of its own, so a step is valid until the next, and its root's step throughout."""

    def __init__(self, limits: Limits, kernels: Kernels, tables: Tables, inputs: dict[str, Tensor]) -> None:
        """`inputs` are the declared buffers, which hold only padding in a decode step."""
        assert limits.draft
        self.tables, self.page_size, self.lower = tables, limits.page_size, kernels.bind(lower_nodes)
        self.buffers = Buffers(limits, tables, ())
        self.buffers.inputs = inputs
        self.tree = torch.zeros(limits.drafted_tokens * limits.draft.reach, dtype=torch.int32, device=kernels.device)
        self.ids = self.tree.new_zeros(limits.drafted_tokens, limits.draft.reach)

    def expand(self, root: Step, ids: Tensor, parents: Tensor | None = None, first: int = 0, behind: int = 0) -> Step:
        """The step for ids [requests, queries]. `lower_nodes` explains the arguments."""
        (requests, queries), tokens = ids.shape, ids.numel()
        step = self.buffers.step(Shape(tokens, requests, uniform=queries == 1))
        tree = None if parents is None else self.tree[: tokens * (first + queries)].view(tokens, -1)
        roots, tables = (root.query_starts, root.seq_lens, root.rows), (self.tables.page_ids, self.tables.mrope_deltas)
        nodes = self.ids[:requests, : first + queries]
        self.lower(ids, parents, *roots, *tables, *step[:5], nodes, tree, first, behind, self.page_size)
        return step._replace(rows=root.rows, inputs=root.inputs | step.inputs, tree=tree, nodes=nodes)
