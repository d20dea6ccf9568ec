"""The state that outlives a request, and that all frontend workers share.

It lives in the core's process, where one event loop runs its `async` methods, so they need no lock. A worker has a
proxy for each field. To share something more, add a field whose class has only `async` methods with sendable types.
"""

import asyncio
from dataclasses import dataclass, fields
from typing import get_type_hints

from tritium.messaging.peer import Peer
from tritium.server.options import ServerOptions
from tritium.server.processes.metric_totals import MetricTotals
from tritium.server.response_store import ResponseStore


@dataclass(frozen=True)
class SharedState:
    """The shared objects of one server, or a worker's proxies of them."""

    metrics: MetricTotals
    responses: ResponseStore

    @staticmethod
    def create(options: ServerOptions) -> "SharedState":
        """Return the state of a new server."""
        responses = ResponseStore(options.response_store_mb << 20, options.response_store_ttl)
        return SharedState(metrics=MetricTotals(), responses=responses)

    def offer(self, peer: Peer, event_loop: asyncio.AbstractEventLoop) -> None:
        """Let a worker call the shared objects, on this event loop."""
        for field in fields(self):
            peer.offer(field.name, getattr(self, field.name), event_loop=event_loop)

    @staticmethod
    def at(peer: Peer) -> "SharedState":
        """Return proxies of the state that the other process offers."""
        classes = get_type_hints(SharedState)
        return SharedState(**{name: peer.proxy(name, interface) for name, interface in classes.items()})
