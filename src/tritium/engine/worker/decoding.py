"""Chooses a step's tokens: the `Decoding` part of the runner, and its plain form, one token for each row.

The *packet* is a step's plan, packed into one integer buffer for a single copy to the device. To *lower* it is to
expand it there into positions, cache slots and the other tensors that the layers read. A *ragged* step is one whose
requests may have several tokens each, as in prefill.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tritium.batch.lowering import Lowering
from tritium.batch.request import Plan
from tritium.batch.sampler import bind_sampler
from tritium.batch.tables import Shape, Step
from tritium.compiler.buckets import Buckets
from tritium.compiler.streams import Prefixes, Stream
from tritium.engine.worker.compilations import Compilations
from tritium.engine.worker.interface import MAX_IN_FLIGHT, Result
from tritium.engine.worker.readout import read_out, upload
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.language import cdiv
from tritium.kernels.sampling.grammar_mask import mask_logits
from tritium.kernels.sampling.op import NO_TOKEN
from tritium.kernels.step.gather import gather_rows
from tritium.models.layers.caches import Pools
from tritium.models.model import Model


class Lowered(NamedTuple):
    """A step that is ready for the layers."""

    step: Step
    caches: Sequence[Any]  # one for each of the target's cached layers
    state: Any = None  # what a `Decoding` passes from its `lower` to its `sample`


class Decoding(Protocol):
    """The part of a runner that comes before and after the layers. `lower` and `sample` are inside a step's graph."""

    def shape_of(self, plan: Plan) -> Shape:
        """Return the padded size at which a plan runs, which is also the key of its graph."""

    def before_forward(self, result: Result) -> None:
        """Queue the work that comes after the step's uploads and before its graph."""

    def lower(self, shape: Shape) -> Lowered:
        """Expand the packet that was uploaded last into the tensors that the layers read."""

    def sample(self, lowered: Lowered, hidden: Tensor) -> Any:
        """Do the part of sampling that a graph can hold. The runner keeps the return value as `Result.outputs`."""

    def finish(self, result: Result) -> None:
        """Set the result's host tensors, and queue the work that fills them from `Result.outputs`."""

    def dry_run_before_forward(self, shape: Shape) -> None:
        """Launch the kernels that `before_forward` needs for a step of this shape."""

    def dry_run_finish(self, shape: Shape, outputs: Any) -> None:
        """Launch the kernels that `finish` needs after a step of this shape."""

    def dry_run_sampling(self, row_counts: Sequence[int]) -> None:
        """Launch the kernels that sample so many rows of a ragged step, with and without masks."""

    def extra_shapes(self, max_unpadded_tokens: int | None = None) -> list[Shape]:
        """Return the shapes beyond the buckets that `shape_of` can give, largest first.

        With `max_unpadded_tokens`, return every unpadded one up to that size instead.
        """

    def extra_graphs(self, shape: Shape) -> Mapping[Hashable, Callable[[], Any]]:
        """Return the work that is replayed before or after a step of this shape, by its key in the runner's graphs."""


class Samples(NamedTuple):
    """The tokens that were sampled for a step's first rows, and the logits that gave them."""

    logits: Tensor  # [rows, vocab]
    tokens: Tensor  # [rows]


class Outputs(NamedTuple):
    """The outputs of a step's graph. A ragged step has no samples yet, since few of its tokens need logits."""

    step: Step
    hidden: Tensor  # [tokens, hidden]
    samples: Samples | None


class PlainDecoding:
    """The `Decoding` that samples one token for each row whose prompt is complete."""

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        stream: Stream,
        lowering: Lowering,
        caches: list[Pools],
        buckets: Buckets,
        compilations: Compilations,
    ) -> None:
        self.model = model
        self.stream = stream
        self.lowering = lowering
        self.limits = lowering.limits
        self.caches = caches
        self.buckets = buckets
        self.compilations = compilations
        self.gather = kernels.bind(gather_rows)
        self.sampler = bind_sampler(kernels)
        self.mask = kernels.bind(mask_logits)
        self.host_tokens = cycle([Prefixes(stream.staging(self.limits.rows)) for _ in range(MAX_IN_FLIGHT)])

    def shape_of(self, plan: Plan) -> Shape:
        """Return the smallest bucket that holds the plan, or the size that it was agreed to run at."""
        if plan.size is None:
            return self.buckets.fit(plan.tokens, len(plan.rows))
        if plan.is_eager:
            return plan.size
        return self.buckets.fit(plan.size.tokens, plan.size.requests, plan.size.uniform)

    def before_forward(self, result: Result) -> None:
        pass

    def lower(self, shape: Shape) -> Lowered:
        """Expand the packet into a step."""
        return Lowered(self.lowering.expand(shape), self.caches)

    def sample(self, lowered: Lowered, hidden: Tensor) -> Outputs:
        """Sample every row of a decode step. The rows of a ragged step are left to `collect`."""
        step = lowered.step
        samples = self.sample_rows(step, hidden, len(step.rows)) if step.uniform else None
        return Outputs(step, hidden, samples)

    def finish(self, result: Result) -> None:
        """Give the result a host buffer for its tokens, and queue `collect`."""
        part, num_parts = result.plan.part
        if part < num_parts:  # only the last part of a split prefill samples
            result.sampled = torch.zeros(len(result.plan.rows), dtype=torch.int32)
            return
        result.sampled = next(self.host_tokens)[len(result.plan.rows)]
        self.stream.run(partial(self.collect, result))

    def dry_run_before_forward(self, shape: Shape) -> None:
        pass

    def dry_run_finish(self, shape: Shape, outputs: Outputs) -> None:
        """Sample all rows of a ragged step."""
        if outputs.samples is None:
            self.sample_rows(outputs.step, outputs.hidden, shape.requests)

    def dry_run_sampling(self, row_counts: Sequence[int]) -> None:
        """Sample so many rows of the largest step, and mask their logits."""
        limits = self.limits
        step = self.lowering.expand(Shape(limits.step_tokens, limits.rows, uniform=False))
        hidden = step.input_ids.new_zeros(limits.step_tokens, self.model.hidden_size, dtype=self.model.dtype)
        for num_rows in row_counts:
            logits = self.sample_rows(step, hidden, num_rows).logits
            if self.model.generates:
                masks = step.rows.new_zeros(num_rows, cdiv(limits.vocab_size, 32))
                self.mask(logits, torch.zeros_like(step.rows[:num_rows]), masks)

    def extra_shapes(self, max_unpadded_tokens: int | None = None) -> list[Shape]:
        """Return none: every step fits a bucket or runs eagerly."""
        return []

    def extra_graphs(self, shape: Shape) -> Mapping[Hashable, Callable[[], Any]]:
        """Return none: `finish` replays no graph."""
        return {}

    def sample_rows(self, step: Step, hidden: Tensor, num_rows: int) -> Samples:
        """Compute the logits of the step's first `num_rows` entries from hidden [tokens, hidden], and sample them."""
        if not self.model.is_last:  # a later pipeline stage samples, so these are placeholders
            return Samples(hidden[:num_rows].flatten(1), step.rows[:num_rows])
        last_hidden = hidden if step.uniform else self.gather(hidden, step.logit_tokens[:num_rows], None)
        if not self.model.generates:  # there is nothing to sample, but an overflow must still be known
            is_finite = last_hidden.isfinite().all(1)
            return Samples(last_hidden, torch.where(is_finite, 0, NO_TOKEN).int())
        logits = self.model.head(last_hidden)
        return Samples(logits, self.sample_tokens(logits, step.logit_rows[:num_rows]))

    def sample_tokens(self, logits: Tensor, rows: Tensor) -> Tensor:
        """Sample from logits [count, vocab] with the settings of table rows [count], and append to those rows."""
        tables = self.lowering.tables
        return self.sampler(
            logits, rows, tables.lengths, tables.tokens, tables.ints, tables.floats, tables.history, tables.bias
        )

    def collect(self, result: Result) -> None:
        """On the stream: sample the rows that the graph did not, and start the copies to the host."""
        plan = result.plan
        step, hidden, samples = result.outputs
        result.outputs = None
        if samples is None:
            # Only a plan's last entry can be a chunk that does not sample.
            with self.compilations.counting():
                samples = self.sample_rows(step, hidden, int(plan.logit_lens.sum()))
        logits, tokens = samples

        masked_logits = None
        if result.masks is not None and self.model.is_last:
            with self.compilations.counting():
                masked_logits = self._sample_under_masks(plan, samples, result.masks[:, 0])

        if tokens.shape == result.sampled.shape:
            result.sampled.copy_(tokens, non_blocking=True)
        else:  # the step has padding, or a chunk that does not sample
            result.sampled[: len(tokens)].copy_(tokens[: len(plan.rows)], non_blocking=True)
        if plan.spans:
            with self.compilations.counting():
                result.pieces += read_out(plan, hidden, logits, masked_logits, tokens, self.model, self.lowering.tables)

    def _sample_under_masks(self, plan: Plan, samples: Samples, masks: np.ndarray) -> Tensor:
        """Sample the entries that have a grammar into `samples.tokens`, and return their masked logits."""
        logits = samples.logits
        entries = upload(plan.grammar_entries, logits, torch.int32)
        rows = upload(plan.rows[plan.grammar_entries], logits, torch.int32)
        masked_logits = self.mask(logits, entries, upload(masks, logits, torch.int32))
        samples.tokens.index_put_((entries,), self.sample_tokens(masked_logits, rows))
        return masked_logits
