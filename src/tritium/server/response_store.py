"""The memory of the Responses API: finished responses by their ids, within limits on their size and their age."""

import asyncio
from collections import OrderedDict
from contextvars import Context
from typing import NamedTuple

_ENTRY_OVERHEAD_BYTES = 512  # for an id, a timer and a place in the table


class _Entry(NamedTuple):
    record: bytes
    expiry: asyncio.TimerHandle


class ResponseStore:
    """Keeps records of bytes for `ttl` seconds. When it is full, the record that was used longest ago goes first.

    All of its methods run on one event loop.
    """

    def __init__(self, max_bytes: int, ttl: float) -> None:
        self._max_bytes = max_bytes
        self._ttl = ttl
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._num_bytes = 0

    async def put(self, response_id: str, record: bytes) -> bool:
        """Store a record, and return whether it fits."""
        if _size_of(record) > self._max_bytes:
            return False
        self._remove(response_id)
        while self._num_bytes + _size_of(record) > self._max_bytes:
            self._remove(next(iter(self._entries)))
        # The timer gets an empty context, because the caller's would keep its whole request alive.
        expiry = asyncio.get_running_loop().call_later(self._ttl, self._remove, response_id, context=Context())
        self._entries[response_id] = _Entry(record, expiry)
        self._num_bytes += _size_of(record)
        return True

    async def get(self, response_id: str) -> bytes | None:
        """Return a record, or None if there is none of this id."""
        if response_id not in self._entries:
            return None
        self._entries.move_to_end(response_id)
        return self._entries[response_id].record

    async def delete(self, response_id: str) -> bool:
        """Remove a record, and return whether there was one."""
        return self._remove(response_id)

    def _remove(self, response_id: str) -> bool:
        entry = self._entries.pop(response_id, None)
        if entry is None:
            return False
        entry.expiry.cancel()
        self._num_bytes -= _size_of(entry.record)
        return True


def _size_of(record: bytes) -> int:
    return len(record) + _ENTRY_OVERHEAD_BYTES
