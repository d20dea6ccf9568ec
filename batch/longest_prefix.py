"""The queue of `schedule_policy="lpm"`, longest prefix match: requests whose prefixes are cached start first.

So requests that share a prefix run together, before other prompts can evict it. A *group* is the requests of one call.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tritium.batch.cache.pages import PageAllocator
from tritium.batch.request import Request
from tritium.batch.waiting import WaitingQueue

WINDOW = 128  # only this many requests at the head of the queue are compared, however long it is
MAX_OVERTAKES = 256  # a request starts next once this many later ones have gone before it
_MAX_HASHED_TOKENS = 1 << 18  # for one choice, so that a burst of long prompts does not stall the running requests


@dataclass
class _Candidate:
    """A request that has been compared with others."""

    keys: list[bytes]  # of the pages that it could take from the prefix cache
    num_overtakes: int = 0


class LongestPrefixQueue(WaitingQueue):
    """Among requests that priority and fairness rank alike, prefers the longest cached prefix to the oldest.

    `prefix_keys` gives the keys of a request's leading tokens, and `allocator` is the cache group to look them up in.
    """

    def __init__(self, prefix_keys: Callable[[Request, int], list[bytes]], allocator: PageAllocator) -> None:
        super().__init__()
        self.prefix_keys = prefix_keys
        self.allocator = allocator
        self.candidates: dict[Request, _Candidate] = {}
        # The choice stands until it starts. So a request that waits for pages gets them, and a step compares nothing.
        self.chosen: Request | None = None

    def add_first(self, request: Request) -> None:
        """Put a retracted request at the head. Nothing may overtake it, since its caller is waiting in mid-output."""
        super().add_first(request)
        self.candidates[request] = _Candidate([], MAX_OVERTAKES)
        self.chosen = None

    def discard(self, request: Request) -> None:
        super().discard(request)
        self.candidates.pop(request, None)
        if request is self.chosen:
            self.chosen = None

    def first(self) -> Request:
        if self.chosen is None or self.chosen.priority < self.priorities[-1]:
            self.chosen = self._choose()
        return self.chosen

    def _choose(self) -> Request:
        """Return the request with the longest cached prefix, and count it against those that it overtakes."""
        compared: list[Request] = []
        hit_pages: list[int] = []
        num_hashed = 0
        for request in islice(self._equals_by_age(), WINDOW):
            if request not in self.candidates:
                if num_hashed >= _MAX_HASHED_TOKENS:
                    break
                num_hashed += len(request.tokens)
                self.candidates[request] = _Candidate(self.prefix_keys(request, request.reusable_len))
            candidate = self.candidates[request]
            if candidate.num_overtakes >= MAX_OVERTAKES:
                return request
            compared.append(request)
            hit_pages.append(self._count_hit_pages(candidate.keys))

        best = hit_pages.index(max(hit_pages))
        for request in compared[:best]:
            self.candidates[request].num_overtakes += 1
        return compared[best]

    def _equals_by_age(self) -> Iterator[Request]:
        """Yield the requests of the highest priority whose groups have the fewest rows, oldest first."""
        fewest_rows = self.num_running[super().first().group]
        for group, requests in self.groups.items():
            if self.num_running.get(group, 0) == fewest_rows:
                yield from requests

    def _count_hit_pages(self, keys: list[bytes]) -> int:
        """Return how many of these leading pages a request would not have to compute."""
        if self.allocator.window:
            return int(np.flatnonzero(self.allocator.resumable(keys))[-1])
        cached_pages = self.allocator.tree.pages
        return bisect_left(keys, True, key=lambda key: key not in cached_pages)  # a prefix is evicted from its end
