"""The stage before the scheduler: media becomes features, a budget at a time, and stays in a cache by its digest."""

from collections import OrderedDict, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from tritium.batch.media import Media, Part
from tritium.batch.request import Request
from tritium.engine.worker.interface import StepRunner

_PREFETCHED_REQUESTS = 4
_WAIT_SECONDS = 0.005  # for an item's inputs, when nothing else can run

Key = tuple[str | None, bytes]  # salt and digest


@dataclass
class Entry:
    key: Key
    features: Tensor  # [names, tokens, hidden]
    users: set[Request] = field(default_factory=set)
    filled: int = 0
    parts: deque[Part] = field(default_factory=deque)

    @property
    def is_complete(self) -> bool:
        return self.filled == self.features.shape[1]


class EncoderStage:
    """A request holds its features until it ends, since a retraction needs them again.

    The cache goes over its capacity only for a request that needs more than all of it, which then runs alone.
    """

    def __init__(self, runner: StepRunner, capacity: int) -> None:
        self.model: Any = runner.model
        self.stream, self.device = runner.stream, runner.kernels.device
        self.budget, self.capacity = runner.limits.chunk, capacity
        self.token_bytes = len(self.model.features) * self.model.hidden_size * self.model.dtype.itemsize
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.cache: OrderedDict[Key, Entry] = OrderedDict()  # least recently used first
        self.loads: dict[Request, dict[Key, Future[list[Part]]]] = {}
        self.threads = ThreadPoolExecutor(2, "tritium-media")
        self.runs = self.bytes = 0

    def add(self, request: Request) -> bool:
        """True if its features are all there. Else it waits for `advance`."""
        if not self._missing(request):
            return self._hold(request)
        self.waiting[request] = None
        return False

    def advance(self, may_wait: bool) -> Iterator[tuple[Request, str | None]]:
        """Do one step's share. Give the requests that leave the stage, each with its error if it has one."""
        budget = self.budget
        while self.waiting and budget > 0:
            for request in islice(self.waiting, _PREFETCHED_REQUESTS):
                loads = self.loads.setdefault(request, {})
                for key, item in self._missing(request).items():
                    if key not in loads:
                        loads[key] = self.threads.submit(item.load)
            request, failure = next(iter(self.waiting)), None
            try:
                if not self._hold(request):
                    return
                for key in self._missing(request):
                    entry, load = self.cache[key], self.loads[request][key]
                    if budget <= 0 or not wait([load], _WAIT_SECONDS * may_wait).done:
                        return
                    budget, may_wait = budget - self._encode(entry, load.result(), budget), False
                    if not entry.is_complete:
                        return
            except Exception as error:  # such as too little memory for one large picture
                failure = f"its media could not be encoded: {str(error)[:300] or type(error).__name__}"
            del self.waiting[request], self.loads[request]
            may_wait = False
            yield request, failure

    def release(self, request: Request) -> None:
        self.waiting.pop(request, None)
        for load in self.loads.pop(request, {}).values():
            load.cancel()
        for item in request.items:
            item.features = {}
            if entry := self.cache.get(key := (request.salt, item.digest)):
                entry.users.discard(request)
                if not entry.users and not entry.is_complete:
                    self.bytes -= self.cache.pop(key).features.nbytes
        self.evict(self.capacity)

    def evict(self, most_bytes: int) -> None:
        if self.bytes > most_bytes:
            for key in [key for key, entry in self.cache.items() if not entry.users]:
                self.bytes -= self.cache.pop(key).features.nbytes if self.bytes > most_bytes else 0

    def _missing(self, request: Request) -> dict[Key, Media]:
        return {key: item for key, item in _keyed(request) if not (key in self.cache and self.cache[key].is_complete)}

    def _hold(self, request: Request) -> bool:
        """Give each item its entry, filled or not. False if others must end first, to make room."""
        items = dict(_keyed(request))
        needed = sum(item.tokens for key, item in items.items() if key not in self.cache) * self.token_bytes
        if needed and self.bytes + needed > self.capacity:
            held = {key: entry for key, entry in self.cache.items() if entry.users or key in items}
            if needed + sum(e.features.nbytes for e in held.values()) > self.capacity and held.keys() - items.keys():
                return False
        for key in items.keys() & self.cache.keys():
            self.cache[key].users.add(request)
            self.cache.move_to_end(key)
        self.evict(self.capacity - needed)
        for key, item in _keyed(request):
            if key not in self.cache:
                shape = len(self.model.features), item.tokens, self.model.hidden_size
                self.cache[key] = Entry(key, torch.empty(shape, dtype=self.model.dtype, device=self.device), {request})
                self.bytes += item.tokens * self.token_bytes
            item.features = dict(zip(self.model.features, self.cache[key].features, strict=True))
        return True

    def _encode(self, entry: Entry, parts: list[Part], budget: int) -> int:
        """Run the next parts that fit the budget, and at least one. Return their cost."""
        if not entry.filled:
            entry.parts, self.runs = deque(parts), self.runs + 1
        taken = [entry.parts.popleft()]
        while entry.parts and sum(part.cost for part in taken) + entry.parts[0].cost <= budget:
            taken.append(entry.parts.popleft())
        stop = entry.filled + sum(part.tokens for part in taken)
        self._queue(taken, entry, stop)
        entry.filled = stop
        return budget if entry.parts else sum(part.cost for part in taken)

    def _queue(self, parts: list[Part], entry: Entry, stop: int) -> None:
        inputs = [part.inputs for part in parts]
        self.stream.run(partial(run_encoder, self.model, inputs, entry.features[:, entry.filled : stop]))


def run_encoder(model: Any, parts: list[dict[str, Tensor]], targets: Tensor) -> None:
    joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    inputs = {
        name: each.to(targets.device, model.dtype if each.is_floating_point() else each.dtype)
        for name, each in joined.items()
    }
    for target, found in zip(targets, model.encode(**inputs), strict=True):
        target.copy_(found[: len(target)].view_as(target))


def _keyed(request: Request) -> Iterator[tuple[Key, Media]]:
    return (((request.salt, item.digest), item) for item in request.items)
