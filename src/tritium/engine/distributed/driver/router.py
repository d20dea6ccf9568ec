"""Cache-aware routing: chooses a request's replica by the prefix that each replica has, and by its load."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

from tritium.batch.cache.tiers.host import HostTier
from tritium.batch.request import Request
from tritium.engine.core.replica import Replica

# The cost in tokens of each open request on a replica: this share of the new request's prompt, and at least a few.
_LOAD_SHARE = 1 / 8
_MIN_LOAD_TOKENS = 4


class Router:
    """Sends each request to the replica where it costs least.

    A hit on the whole prompt outweighs eight more open requests. Without any hit, the replica with the fewest gets the
    request, and ties go round-robin.
    """

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self.replicas = replicas
        self.next_index = 0  # the replica that wins a tie
        # The pages that each replica's open requests are about to compute, so a burst with one prefix stays together.
        self.promised_pages = [WeakValueDictionary[bytes, Request]() for _ in replicas]

    def choose(self, request: Request) -> Replica:
        """Return the replica for a new request."""
        num_replicas = len(self.replicas)
        if num_replicas == 1:
            return self.replicas[0]
        scheduler = self.replicas[0].scheduler
        keys = scheduler.prefix_keys(request, request.reusable_len)
        load_tokens = max(_LOAD_SHARE * len(request.tokens), _MIN_LOAD_TOKENS)

        def cost(index: int) -> float:
            hit_tokens = scheduler.limits.page_size * self._count_hit_pages(index, keys)
            return load_tokens * len(self.replicas[index].jobs) - hit_tokens

        candidates = [(self.next_index + offset) % num_replicas for offset in range(num_replicas)]
        best = min(candidates, key=cost)
        self.next_index = best + 1
        self.promised_pages[best].update(dict.fromkeys(keys, request))
        return self.replicas[best]

    def _count_hit_pages(self, index: int, keys: Sequence[bytes]) -> int:
        """Return how many leading keys a replica has on its device or host, or is about to compute."""
        replica = self.replicas[index]
        promised_pages = self.promised_pages[index]
        # The cache group that keeps the longest prefixes decides.
        allocator = max(replica.scheduler.growing, key=lambda allocator: allocator.reach)
        host_tier = allocator.lower_tier if isinstance(allocator.lower_tier, HostTier) else None
        for num_hit, key in enumerate(keys):
            is_cached = host_tier.has(key) if host_tier else key in allocator.tree.pages
            if not is_cached and promised_pages.get(key) not in replica.jobs:
                return num_hit
        return len(keys)
