"""Tells attention implementations that plan on the host, such as FlashInfer, the lengths and pages of each step.

A `Layout` is a snapshot of those lengths and pages. A *hint* is what a cache group derives from the lengths to choose
its kernels. A *ragged* step is one whose requests may have several tokens each, as in prefill.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tritium.batch.cache.pages import PageAllocator
from tritium.batch.lowering import Lowering
from tritium.batch.request import Plan
from tritium.batch.tables import Shape
from tritium.engine.worker.kv_cache import KVCache
from tritium.kernels.attention.op import Layout
from tritium.kernels.runtime.dispatch import Kernels
from tritium.kernels.runtime.language import cdiv

Hints = tuple[Any, ...]  # a `CacheGroup.hint` for each of the target's cache groups, or empty if none has one
Layouts = dict[int, Layout]  # by the number of a cache group


class AttentionPlanner:
    """Works out a step's layouts and hints when the step is launched, and hands them over just before it runs."""

    def __init__(self, kv_cache: KVCache, kernels: Kernels, lowering: Lowering) -> None:
        self.kv_cache = kv_cache
        self.kernels = kernels
        self.model = kv_cache.models[0]
        self.groups = self.model.groups
        self.page_size = lowering.limits.page_size
        self.max_pages = lowering.tables.page_ids.shape[2]
        # With draft tokens in flight, the host has only upper bounds of the lengths.
        self.knows_lengths = lowering.limits.draft is None

        # The function that takes each cache group's layout before a step, if the group has a layer on this device.
        self.preparers: dict[int, Callable[[Layout | None], None]] = {}
        all_groups = [(model, group) for model in kv_cache.models for group in model.groups]
        for number, (model, group) in enumerate(all_groups):
            preparer = group.prepare(kernels) if group in model.layer_groups else None
            if preparer and kernels.device.type != "meta":  # meta tensors have no lengths to plan from
                self.preparers[number] = preparer

    def hints(self, plan: Plan, shape: Shape, has_graph: bool) -> Hints:
        """Return each cache group's hint for a ragged step."""
        if shape.draft or not len(plan.rows):
            return ()
        hints = tuple(group.hint(self.kernels, plan.query_lens, plan.seq_lens, has_graph) for group in self.groups)
        return hints if any(hints) else ()

    def dry_run_hints(self) -> Hints:
        """Return hints with which a step of padding compiles all that any hint can need."""
        hints = tuple(group.dry_run_hint(self.kernels) for group in self.groups)
        return hints if any(hints) else ()

    def layouts(
        self,
        shape: Shape,
        is_bucket: bool,
        hints: Hints = (),
        plan: Plan | None = None,
        allocators: Sequence[PageAllocator] = (),
    ) -> Layouts:
        """Return a snapshot of the step's lengths and pages for each group that plans. No plan means all padding."""
        layouts: Layouts = {}
        if not self.knows_lengths:
            return layouts
        for number in self.preparers:
            if plan is None or not len(plan.rows):
                query_lens = np.zeros(0, np.int64)
                seq_lens = np.zeros(0, np.int64)
                page_ids = np.zeros((0, 0), np.int32)
            else:
                query_lens = plan.query_lens
                seq_lens = plan.seq_lens
                page_ids = allocators[number].table[plan.rows, : cdiv(seq_lens.max(), self.page_size)]

            group = self.groups[number]
            pool = self.kv_cache.caches[0][self.model.layer_groups.index(group)][0]
            layout = Layout(
                query_lens, seq_lens, page_ids, shape.requests, shape.uniform, is_bucket, pool, self.max_pages
            )
            layouts[number] = group.layout(layout, shape.tokens, hints[number] if hints else None)
        return layouts

    def prepare(self, layouts: Layouts) -> None:
        """Hand each group its layout, or None if the host does not know the lengths."""
        for number, preparer in self.preparers.items():
            preparer(layouts.get(number))
