"""Moves pages between tiers for prefill-decode disaggregation when `disable_radix_cache` is set.

Pages move by their keys, so such a request does get keys. Each is the usual key behind the request's `page_scope`, a
random prefix that no other request has. So no request finds another's pages.
"""

import os
from collections.abc import Callable, Container, Sequence

import numpy as np

from tritium.batch.cache.pages import PageAllocator
from tritium.batch.cache.tiers.host import HostTier

_SCOPE_BYTES = 16
_KEY_BYTES = 32  # of a key without a scope


def new_scope() -> bytes:
    """Return a `page_scope` for one request."""
    return os.urandom(_SCOPE_BYTES)


def unscoped(key: bytes) -> bytes:
    """Return a page's key without any scope. A peer knows the page by this key."""
    return key[-_KEY_BYTES:]


class PrivateTier(HostTier):
    """A host tier that keeps a page, here or on the device, only while it is locked or its request is in transit.

    `scopes_in_transit` returns the scopes of the requests whose pages are still to be sent or loaded.
    """

    def __init__(
        self, allocator: PageAllocator, memory: np.ndarray, scopes_in_transit: Callable[[], Container[bytes]]
    ) -> None:
        super().__init__(allocator, memory, None)
        self.scopes_in_transit = scopes_in_transit

    def on_release(self, keys: Sequence[bytes]) -> None:
        """Free the pages of a row that has ended, unless they are still to be sent."""
        self.drop_unused()

    def drop_unused(self) -> None:
        """Free the device's and the host's pages that no request will read again."""
        if not self.allocator.tree.unlocked and not self.tree.unlocked:
            return
        scopes = self.scopes_in_transit()
        device_keys = [key for key in self.allocator.tree.unlocked if key[:_SCOPE_BYTES] not in scopes]
        host_keys = [key for key in self.tree.unlocked if key[:_SCOPE_BYTES] not in scopes]
        self.allocator.forget(device_keys)
        self.free += self.tree.forget(host_keys)
