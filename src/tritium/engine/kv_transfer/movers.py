"""Opens the objects that move one device's KV pages: to the host's pools, and from there to storage."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tritium.batch.cache.tiers.store import Store
from tritium.engine.config.options import Options
from tritium.engine.kv_transfer.identity import namespace
from tritium.engine.kv_transfer.settings import host_pages, open_storage
from tritium.engine.kv_transfer.transfers import Transfers, host_page_bytes
from tritium.engine.worker.kv_canary import CanaryTags
from tritium.engine.worker.runner import Runner


class PageMovers(NamedTuple):
    """The copy engine and the storage client of one replica, and the identity of the pages that they move."""

    transfers: Transfers
    store: Store | None
    identity: dict[str, Any]

    def close(self) -> None:
        self.transfers.close()
        if self.store:
            self.store.close()


def open_movers(
    options: Options, runner: Runner, num_pages: Sequence[int], identity: dict[str, Any], canary: CanaryTags | None
) -> PageMovers:
    """Allocate the host's pools for a device that has `num_pages` in each cache group, and connect to storage."""
    storage = open_storage(options)
    layers = list(runner.kv_cache.layers)
    if canary:
        layers += canary.layers
    device_pages = num_pages[: runner.limits.growing_groups]  # an encoder's keys and values stay on the device
    page_bytes = [host_page_bytes(layers, group) for group in range(len(device_pages))]
    # A page id means the same on every rank, so all take the size of the smallest pool.
    num_host_pages = runner.kernels.ranks.least(host_pages(options, device_pages, page_bytes))
    transfers = Transfers(runner, layers, num_host_pages)
    store = Store(storage, namespace(identity)) if storage else None
    return PageMovers(transfers, store, identity)
