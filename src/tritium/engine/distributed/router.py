"""Chooses a request's replica or attention group, by the prefix that each has and by its load."""

from collections.abc import Sequence
from itertools import takewhile
from weakref import WeakValueDictionary

from tritium.batch.request import Request
from tritium.engine.core.engine_core import EngineCore

# What one more open request costs its neighbours, as a share of computing a newcomer's prompt; and at least in tokens.
_CROWDING, _LEAST_TOKENS = 1 / 8, 4


class Router:
    """A whole hit outweighs eight more open requests. Without one, the group with the fewest gets the request."""

    def __init__(self, cores: Sequence[EngineCore]) -> None:
        self.cores, self.turn = cores, 0
        # The pages that open requests are about to compute, so that a burst with one prefix stays together.
        self.promised = [WeakValueDictionary[bytes, Request]() for _ in cores]

    def choose(self, request: Request) -> EngineCore:
        if len(self.cores) == 1:
            return self.cores[0]
        scheduler, count = self.cores[0].scheduler, len(self.cores)
        keys = scheduler.prefix_keys(request, request.reusable_len)
        crowding = max(_CROWDING * len(request.tokens), _LEAST_TOKENS)

        def cost(i: int) -> float:
            return crowding * len(self.cores[i].jobs) - scheduler.limits.page_size * self._hit(i, keys)

        best = min(((self.turn + i) % count for i in range(count)), key=cost)  # equals take turns
        self.turn = best + 1
        self.promised[best].update(dict.fromkeys(keys, request))
        return self.cores[best]

    def _hit(self, i: int, keys: Sequence[bytes]) -> int:
        core, promised = self.cores[i], self.promised[i]
        ledger = max(core.scheduler.growing, key=lambda each: each.reach)
        tier = core.tiers.groups[core.scheduler.growing.index(ledger)] if core.tiers else None

        def has(key: bytes) -> bool:
            return key in ledger.tree.pages or bool(tier and tier.has(key)) or promised.get(key) in core.jobs

        return sum(1 for _ in takewhile(has, keys))
