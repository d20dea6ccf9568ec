"""Chooses the running requests that give up their rows or pages to waiting requests of higher priority."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tritium.batch.cache.pages import PageAllocator
from tritium.batch.request import Request
from tritium.kernels.runtime.language import cdiv


class Preemption(NamedTuple):
    """A waiting request may preempt the running ones whose priority is lower by more than `threshold`.

    Each method takes the `running` requests in the order in which they would yield, the lowest priority first.
    """

    threshold: int

    def for_rows(self, waiting: Iterable[Request], running: Sequence[Request]) -> list[Request]:
        """With every row taken, return a victim for each of the `waiting` requests, highest first, that has one."""
        victims = []
        for victim, request in zip(running, waiting, strict=False):
            if not self._allows(request, victim):
                break
            victims.append(victim)
        return victims

    def for_pages(
        self, request: Request, keys: list[bytes], running: Sequence[Request], allocators: Sequence[PageAllocator]
    ) -> list[Request]:
        """Return the next victim for a request that lacks pages, or none if all possible victims have too few.

        `keys` are those of its prefix. Victims go one at a time, since pages that rows share may not come free.
        """
        victims = [victim for victim in running if self._allows(request, victim)]
        victim_rows = [victim.row for victim in victims]
        spare_pages = len(running) - len(victims)  # an admission leaves a page for each request that runs
        for allocator in allocators:
            if allocator.window:  # it needs only a few pages to start
                continue
            needed_pages = cdiv(len(request.tokens), allocator.page_size) - allocator.tree.match(keys) + spare_pages
            if needed_pages > allocator.available + sum(allocator.counts[row] for row in victim_rows):
                return []
        return victims[:1]

    def _allows(self, request: Request, victim: Request) -> bool:
        return request.priority - victim.priority > self.threshold
