"""Builds the kernel arguments (a `Step`) for draft tokens on the device, since the host does not know them.

A *node* is one token of a draft's chain or tree, and its *root* is the request's newest token.
"""

import torch
from torch import Tensor

from tritium.batch.limits import Limits
from tritium.batch.tables import Buffers, Shape, Step, Tables
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.speculative.lowering import lower_nodes


class NodeLowering:
    """Makes a `Step` of draft nodes from the decode step that holds their roots.

    It has argument buffers of its own. So the roots' step stays valid, and a step of nodes is valid until the next.
    """

    def __init__(self, limits: Limits, kernels: Kernels, tables: Tables, inputs: dict[str, Tensor]) -> None:
        """`inputs` are the model's extra input buffers by name, which hold only padding in a decode step."""
        assert limits.draft
        self.tables = tables
        self.page_size = limits.page_size
        self.lower_nodes = kernels.bind(lower_nodes)
        self.buffers = Buffers(limits, tables, ())
        self.buffers.inputs = inputs
        self.tree = torch.zeros(limits.drafted_tokens * limits.draft.reach, dtype=torch.int32, device=kernels.device)
        self.node_ids = self.tree.new_zeros(limits.drafted_tokens, limits.draft.reach)

    def expand(
        self, root: Step, ids: Tensor, parents: Tensor | None = None, first_node: int = 0, cache_lag: int = 0
    ) -> Step:
        """Return the step that runs the nodes `ids` [requests, queries]. `lower_nodes` explains the arguments."""
        num_requests, num_queries = ids.shape
        num_tokens = num_requests * num_queries
        num_nodes = first_node + num_queries
        step = self.buffers.step(Shape(num_tokens, num_requests, uniform=num_queries == 1))
        node_ids = self.node_ids[:num_requests, :num_nodes]
        tree = None
        if parents is not None:
            tree = self.tree[: num_tokens * num_nodes].view(num_tokens, num_nodes)

        roots = root.query_starts, root.seq_lens, root.rows
        tables = self.tables.page_ids, self.tables.mrope_deltas
        outputs = step.input_ids, step.positions, step.slots, step.query_starts, step.seq_lens, node_ids, tree
        self.lower_nodes(ids, parents, *roots, *tables, *outputs, first_node, cache_lag, self.page_size)
        return step._replace(rows=root.rows, inputs=root.inputs | step.inputs, tree=tree, nodes=node_ids)

    def slots(self, num_tokens: int) -> Tensor:
        """Return the KV slots [groups, tokens] of the step that was expanded last."""
        return self.buffers.slots[:, :num_tokens]
