"""The drafter for EAGLE, EAGLE3 and NEXTN heads, which read the target's hidden states (their *features*).

A *tapped* layer is one whose output the head reads. The *carry* is the tuple of tensors that passes from layer to
layer, such as the hidden states and the residual. A draft's *root* is the request's newest token.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tritium.batch.limits import Limits
from tritium.batch.speculative.lowering import NodeLowering
from tritium.batch.tables import Step
from tritium.engine.worker.speculative.model_drafter import ModelDrafter
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.speculative.accept import NOT_REACHED
from tritium.kernels.step.scatter import scatter_rows
from tritium.models.drafters.eagle import Eagle
from tritium.models.layers.attention.standard import Cache
from tritium.models.layers.caches import Context, Pools
from tritium.models.model import Carry, LayerStack, Model, RunLayer


class EagleDrafter(ModelDrafter):
    """Drafts with a head whose input at position i is the target's features at i and the token at i + 1.

    So the head has read a request's newest token by the end of the pass that sampled it. Its output there is kept, and
    gives the first draft token without another run.
    """

    takes_features = True
    cache_lag = 1

    def __init__(
        self,
        target: Model,
        kernels: Kernels,
        limits: Limits,
        node_lowering: NodeLowering,
        model: Eagle,
        caches: list[Pools],
    ) -> None:
        super().__init__(target, kernels, limits, node_lowering, model, caches)
        self.head = model
        self.vocabulary = model.vocabulary
        self.scatter = kernels.bind(scatter_rows)
        width = model.feature_width
        # The features of each token of the target's last pass.
        self.features = torch.zeros(limits.step_tokens, width, dtype=kernels.dtype, device=kernels.device)
        # The head's last output for each table row. Padding writes to one more row.
        self.last_hidden = self.features.new_zeros(limits.rows + 1, width)

    def watch(self, target: LayerStack) -> LayerStack:
        return TappedTarget(target, self.head, self.features)

    def root_hidden(self, root: Step) -> Tensor:
        return self.gather(self.last_hidden, root.rows, None)

    def follow(self, step: Step) -> None:
        """Run the head on the step's tokens, shifted by one."""
        num_tokens = len(step.input_ids)
        is_real = step.seq_lens > 0
        # After a request's last token in the step comes the one that it sampled, or the next of its prompt. Requests
        # that are padding write theirs to a spare place at the end.
        next_ids = torch.cat([step.input_ids[1:], step.input_ids.new_zeros(2)])
        last_places = step.logit_tokens.where(is_real, num_tokens)
        next_ids[last_places] = self.tables.tokens[step.rows, step.seq_lens].clamp(min=0)

        inputs = step.inputs
        if self.shares_input_embeds:
            inputs = inputs | {"input_embeds": inputs["input_embeds"].roll(-1, 0)}
        shifted_step = step._replace(input_ids=next_ids[:num_tokens], inputs=inputs)
        hidden = self.run(shifted_step, self.features[:num_tokens])
        self._keep_last_hidden(step, self.gather(hidden, step.logit_tokens, None))

    def extend(self, root: Step, runs: Tensor, path: Tensor) -> None:
        """Run the head on the accepted tokens, with the target's features in place of the head's own predictions."""
        step = self.node_lowering.expand(root, runs)
        hidden = self.run(step, self.gather(self.features, path.flatten(), None))
        num_accepted = (runs[:, 1:] != NOT_REACHED).sum(1, dtype=torch.int32)
        last_places = root.query_starts[:-1] * runs.shape[1] + num_accepted
        self._keep_last_hidden(root, self.gather(hidden, last_places, None))

    def _keep_last_hidden(self, step: Step, hidden: Tensor) -> None:
        spare_row = len(self.last_hidden) - 1
        self.scatter(hidden, step.rows.where(step.seq_lens > 0, spare_row), self.last_hidden)


class TappedTarget:
    """A `LayerStack` that runs the target, and keeps the head's features of each pass.

    The outputs of the tapped layers ride at the end of the carry, so they cross pipeline stages, micro-batches and the
    parts of a split prefill as the carry does.
    """

    def __init__(self, target: LayerStack, head: Eagle, features: Tensor) -> None:
        self.target = target
        self.head = head
        self.features = features

    def run_layers(self, step: Step, caches: Sequence[Any], run: RunLayer, carry: Carry | None, layers: range) -> Carry:
        """Run some of the target's layers, and return its carry followed by all that was tapped so far."""
        tapped: list[Tensor] = []
        if carry is not None:
            num_tapped = sum(tap < layers.start for tap in self.head.taps)
            carry, tapped = _split_carry(carry, num_tapped)
        layer_indices = iter(layers)

        def run_and_tap(layer: nn.Module, carry: Carry, context: Context, cache: Cache) -> Carry:
            carry = run(layer, carry, context, cache)
            # The residual stream is the sum of the carry's tensors, but for selected keys and per-layer inputs.
            terms = [tensor for tensor in carry if tensor.is_floating_point() and tensor.ndim <= carry[0].ndim]
            for _ in range(self.head.taps.count(next(layer_indices))):
                tapped.append(sum(terms[1:], terms[0]))
            return carry

        carry = self.target.run_layers(step, caches, run_and_tap, carry, layers)
        return *carry, *tapped

    def finish(self, carry: Carry) -> Tensor:
        """Return the target's final hidden states, and store the features that the head makes of the pass."""
        carry, tapped = _split_carry(carry, len(self.head.taps))
        hidden = self.target.finish(carry)
        self.features[: len(hidden)] = self.head.condense(carry, hidden, tapped)
        return hidden


def _split_carry(carry: Carry, num_tapped: int) -> tuple[Carry, list[Tensor]]:
    """Return the target's own carry, and the tapped tensors that follow it."""
    num_carried = len(carry) - num_tapped
    return carry[:num_carried], list(carry[num_carried:])
