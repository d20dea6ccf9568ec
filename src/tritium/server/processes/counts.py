"""The few numbers that every request reads, in memory that all of a server's processes map."""

import math
import mmap
import os
import struct
import tempfile
import time
import weakref

# The memory is an array of doubles: these two, each worker's places, and each worker's open requests.
_CREATED = 0
_DRAIN_DEADLINE = 1
_NUM_SERVER_VALUES = 2


class ServerCounts:
    """The queue's places, the open requests and the deadline of a drain, as the worker in one `slot` sees them.

    A worker writes only its own slot, and the totals are sums. So there is no lock that a worker could die or hang
    with, and what a dead worker held is exactly its slot.
    """

    def __init__(self, file_descriptor: int, slot: int) -> None:
        """Map the file that `create` has made, and take over its descriptor."""
        self.file_descriptor = file_descriptor
        self.slot = slot
        weakref.finalize(self, os.close, file_descriptor)
        self._values = memoryview(mmap.mmap(file_descriptor, 0)).cast("d")
        by_worker = self._values[_NUM_SERVER_VALUES:]
        num_workers = len(by_worker) // 2
        self._places = by_worker[:num_workers]
        self._open_requests = by_worker[num_workers:]

    @staticmethod
    def create(num_workers: int) -> "ServerCounts":
        """Return the counts of a new server, in a file that has no name."""
        with tempfile.TemporaryFile() as file:
            values = [time.time(), math.inf, *[0] * (2 * num_workers)]
            file.write(struct.pack(f"{len(values)}d", *values))
            file.flush()
            return ServerCounts(os.dup(file.fileno()), slot=0)

    @property
    def created(self) -> int:
        """When the server started, in Unix time."""
        return int(self._values[_CREATED])

    # The queue.

    @property
    def num_reserved(self) -> int:
        return int(sum(self._places))

    def take_places(self, num_places: int, capacity: int) -> bool:
        """Take more places, or return False if the queue lacks them.

        They are taken first and counted then, so that of two workers who want the last place, at least one sees both.
        """
        self._places[self.slot] += num_places
        if num_places > 0 and self.num_reserved > capacity:
            self.free_places(num_places)
            return False
        return True

    def free_places(self, num_places: int) -> None:
        self._places[self.slot] -= num_places

    @property
    def num_open_requests(self) -> int:
        return int(sum(self._open_requests))

    def add_open_requests(self, change: int) -> None:
        self._open_requests[self.slot] += change

    def clear_slot(self, slot: int) -> None:
        """Give back what a worker that has ended still held."""
        self._places[slot] = 0
        self._open_requests[slot] = 0

    # Draining.

    @property
    def is_draining(self) -> bool:
        return self._values[_DRAIN_DEADLINE] < math.inf

    @property
    def seconds_past_deadline(self) -> float:
        """How long ago the time for open requests ran out. It is negative until then."""
        return time.monotonic() - self._values[_DRAIN_DEADLINE]

    def drain(self, seconds: float) -> None:
        """Refuse new requests, and give the open ones at most this many seconds."""
        deadline = time.monotonic() + seconds
        if deadline < self._values[_DRAIN_DEADLINE]:
            self._values[_DRAIN_DEADLINE] = deadline
