"""The tensors of the KV cache on one device. `kv_pool.py` decides how many pages they get."""

from collections.abc import Sequence
from typing import NamedTuple

from tritium.compiler.streams import Event
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.layers.caches import Pools
from tritium.models.model import Model


class CacheLayer(NamedTuple):
    """The cache of one layer."""

    group: int  # the number of its cache group, and so of its page table
    pools: Pools


class PendingCopies(NamedTuple):
    """Copies into or out of the cache that run on another stream, and that the next step must not overtake."""

    events: Sequence[Event]  # one for each of `KVCache.layers`, in order
    is_long: bool  # whether running each layer as soon as its copy is done is worth more than a graph


class KVCache:
    """The caches of every model on the device. Cache groups are numbered model by model, the target's first."""

    def __init__(self, models: Sequence[Model], kernels: Kernels, page_size: int) -> None:
        self.models = models
        self.kernels = kernels
        self.page_size = page_size
        self.pending_copies: PendingCopies | None = None
        self.layers: list[CacheLayer] = []
        # For each model, the caches of its layers. The lists are filled in place, so others may keep them.
        self.caches: list[list[Pools]] = [[] for _ in models]
        # For each cache group, the bytes of one page over all its layers.
        self.page_bytes = [
            model.layer_groups.count(group) * group.page_bytes(page_size, kernels.dtype)
            for model in models
            for group in model.groups
        ]

    def num_bytes(self, num_pages: Sequence[int]) -> int:
        """Return the size of a cache with so many pages in each group."""
        return sum(count * size for count, size in zip(num_pages, self.page_bytes, strict=True))

    def allocate(self, num_pages: Sequence[int]) -> None:
        """Replace the caches with new ones, of so many pages in each group."""
        self.layers = []
        first_group = 0
        for model, caches in zip(self.models, self.caches, strict=True):
            caches.clear()
            groups = model.groups
            for group in model.layer_groups:
                number = first_group + groups.index(group)
                pools = group.allocate(num_pages[number], self.page_size, self.kernels.dtype, self.kernels.device)
                caches.append(pools)
                self.layers.append(CacheLayer(number, pools))
            first_group += len(groups)

    def allocate_one_page(self) -> None:
        """Allocate the smallest caches on which a dry run works, for use before the real size is known."""
        self.allocate([1] * len(self.page_bytes))

    def hold_next_step(self, copies: PendingCopies) -> None:
        """Make the next step wait for these copies. They follow any earlier ones on their stream."""
        self.pending_copies = copies

    def take_pending_copies(self) -> PendingCopies | None:
        """Return the copies that the caller's step must wait for, and forget them."""
        copies = self.pending_copies
        self.pending_copies = None
        return copies
