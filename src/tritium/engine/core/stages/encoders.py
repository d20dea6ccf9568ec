"""The admission stage in which images, video, audio and an encoder-decoder's input become features.

*Features* are the encoder's outputs. A `Part` is the share of a media item that is encoded at once.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritium.batch.cache.pages import LeakError
from tritium.batch.media import Media, Part
from tritium.batch.request import Request
from tritium.engine.core.admission import AdmissionStage, StageOutcome
from tritium.engine.core.job import Job
from tritium.engine.worker.interface import StepRunner

_PREFETCHED_REQUESTS = 4  # whose media is preprocessed ahead of the encoder
_PREPROCESSING_THREADS = 2


class FeatureKey(NamedTuple):
    """The cache key of a media item's features."""

    salt: str | None
    digest: bytes


@dataclass
class CacheEntry:
    """The features of one media item, which the encoder fills part by part."""

    key: FeatureKey
    features: Tensor  # [feature names, tokens, hidden]; on the meta device if ranks have the values
    users: set[Request] = field(default_factory=set)
    num_filled: int = 0  # tokens
    remaining_parts: deque[Part] = field(default_factory=deque)

    @property
    def is_complete(self) -> bool:
        return self.num_filled == self.features.shape[1]


class EncoderRun(NamedTuple):
    """One run of the encoder, which fills the tokens from `start` to `stop` of a cache entry."""

    entry: CacheEntry
    inputs: list[dict[str, Tensor]]  # of each part
    start: int
    stop: int
    cached_keys: list[FeatureKey]  # every entry of the cache, so that ranks can drop the others


class EncoderStage(AdmissionStage):
    """Runs the encoder for waiting requests, a chunk's worth each step, and caches the features by their digests.

    A request holds its features until it ends, since a retraction needs them again. The cache exceeds its `capacity`
    in bytes only for a request that needs more than all of it, which then runs alone.

    `encode` executes or queues a run of the encoder, and raises if that fails.
    """

    def __init__(
        self, runner: StepRunner, encode: Callable[[EncoderRun], None], capacity: int, wakeup: threading.Event
    ) -> None:
        self.model: Any = runner.model
        self.device = runner.kernels.device
        self.encode = encode
        self.capacity = capacity
        self.wakeup = wakeup
        self.step_budget = runner.limits.chunk_size  # in the units of `Part.cost`
        self.budget = 0  # what is left of it in this step
        self.token_bytes = len(self.model.features) * self.model.hidden_size * self.model.dtype.itemsize
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.cache: OrderedDict[FeatureKey, CacheEntry] = OrderedDict()  # least recently used first
        self.loads: dict[Request, dict[FeatureKey, Future[list[Part]]]] = {}  # preprocessing, on `threads`
        self.threads = ThreadPoolExecutor(_PREPROCESSING_THREADS, "tritium-media")
        self.runs = 0  # items that the encoder has begun
        self.bytes = 0  # in the cache

    def add(self, job: Job) -> bool:
        """Let a request move on at once if all its features are cached."""
        if not self._missing_items(job.request):
            return self._hold_entries(job.request)
        self.waiting[job.request] = None
        return False

    def poll(self) -> Iterator[StageOutcome]:
        """Encode for the waiting requests in order, until the budget is spent or the first of them cannot go on."""
        self.budget = self.step_budget
        while self.waiting and self.budget > 0:
            self._start_loads()
            request = next(iter(self.waiting))
            failure = None
            try:
                if not self._encode_request(request):
                    break
            except Exception as error:  # such as too little memory for one large image
                failure = f"its media could not be encoded: {str(error)[:300] or type(error).__name__}"
            del self.waiting[request]
            del self.loads[request]
            yield StageOutcome(request, failure)
        if self.waiting and self.budget <= 0:
            self.wakeup.set()  # there is more to do at once

    def release(self, request: Request) -> None:
        """Drop a request's hold on its entries, and the incomplete ones that no other request waits for."""
        self.waiting.pop(request, None)
        for load in self.loads.pop(request, {}).values():
            load.cancel()
        for key, item in _keyed_items(request):
            item.features = {}
            entry = self.cache.get(key)
            if entry:
                entry.users.discard(request)
                if not entry.users and not entry.is_complete:
                    self._drop(key)
        self._evict(self.capacity)

    def flush(self, device_only: bool = False) -> None:
        self._evict(0)

    def switch_weights(self, weights_id: list[Any]) -> None:
        if self.cache:
            raise LeakError("idle, yet features that the old weights computed are still held")

    def stats(self) -> dict[str, Any]:
        return {"encoder_runs": self.runs, "encoder_cache_bytes": self.bytes}

    def _start_loads(self) -> None:
        """Have the threads preprocess the missing items of the first few waiting requests."""
        wakeup = self.wakeup
        for request in islice(self.waiting, _PREFETCHED_REQUESTS):
            loads = self.loads.setdefault(request, {})
            for key, item in self._missing_items(request).items():
                if key not in loads:
                    loads[key] = self.threads.submit(item.load)
                    loads[key].add_done_callback(lambda _: wakeup.set())

    def _encode_request(self, request: Request) -> bool:
        """Encode as much of a request's media as the budget allows. Return whether all its features exist."""
        if not self._hold_entries(request):
            return False
        for key in self._missing_items(request):
            load = self.loads[request][key]
            if self.budget <= 0 or not load.done():
                return False
            entry = self.cache[key]
            self._encode_parts(entry, load.result())
            if not entry.is_complete:
                return False
        return True

    def _encode_parts(self, entry: CacheEntry, all_parts: list[Part]) -> None:
        """Run an item's next parts that fit the budget, and at least one. If any are left, the budget is spent."""
        if not entry.num_filled:
            entry.remaining_parts = deque(all_parts)
            self.runs += 1
        remaining = entry.remaining_parts
        parts = [remaining.popleft()]
        cost = parts[0].cost
        while remaining and cost + remaining[0].cost <= self.budget:
            cost += remaining[0].cost
            parts.append(remaining.popleft())

        stop = entry.num_filled + sum(part.tokens for part in parts)
        self.encode(EncoderRun(entry, [part.inputs for part in parts], entry.num_filled, stop, list(self.cache)))
        entry.num_filled = stop
        self.budget = 0 if remaining else self.budget - cost

    def _missing_items(self, request: Request) -> dict[FeatureKey, Media]:
        """Return the items of a request whose features are absent or incomplete."""
        missing = {}
        for key, item in _keyed_items(request):
            if key not in self.cache or not self.cache[key].is_complete:
                missing[key] = item
        return missing

    def _hold_entries(self, request: Request) -> bool:
        """Give each of a request's items its entry, filled or not. Return False if others must end to make room."""
        items = dict(_keyed_items(request))
        new_tokens = sum(item.tokens for key, item in items.items() if key not in self.cache)
        new_bytes = new_tokens * self.token_bytes
        if new_bytes and not self._has_room(new_bytes, items):
            return False

        for key in items.keys() & self.cache.keys():
            self.cache[key].users.add(request)
            self.cache.move_to_end(key)
        self._evict(self.capacity - new_bytes)
        for key, item in _keyed_items(request):
            if key not in self.cache:
                shape = (len(self.model.features), item.tokens, self.model.hidden_size)
                features = torch.empty(shape, dtype=self.model.dtype, device=self.device)
                self.cache[key] = CacheEntry(key, features, users={request})
                self.bytes += features.nbytes
            item.features = dict(zip(self.model.features, self.cache[key].features, strict=True))
        return True

    def _has_room(self, new_bytes: int, items: dict[FeatureKey, Media]) -> bool:
        """Return whether eviction can make room for a request's new entries, or no other request holds any."""
        if self.bytes + new_bytes <= self.capacity:
            return True
        kept = {key: entry for key, entry in self.cache.items() if entry.users or key in items}
        kept_bytes = sum(entry.features.nbytes for entry in kept.values())
        is_alone = kept.keys() <= items.keys()
        return kept_bytes + new_bytes <= self.capacity or is_alone

    def _evict(self, max_bytes: int) -> None:
        """Drop unused entries, least recently used first, until the cache has at most `max_bytes`."""
        if self.bytes <= max_bytes:
            return
        unused_keys = [key for key, entry in self.cache.items() if not entry.users]
        for key in unused_keys:
            if self.bytes > max_bytes:
                self._drop(key)

    def _drop(self, key: FeatureKey) -> None:
        self.bytes -= self.cache.pop(key).features.nbytes


def encode_locally(runner: StepRunner, run: EncoderRun) -> None:
    """Queue a run of the encoder on the stream of a device in this process."""
    targets = run.entry.features[:, run.start : run.stop]
    runner.stream.run(partial(run_encoder, runner.model, run.inputs, targets))


def run_encoder(model: Any, parts: list[dict[str, Tensor]], targets: Tensor) -> None:
    """Run the model's encoder on the inputs of these parts, and write `targets` [feature names, tokens, hidden]."""
    inputs = {}
    for name in parts[0]:
        joined = torch.cat([part[name] for part in parts])
        dtype = model.dtype if joined.is_floating_point() else joined.dtype
        inputs[name] = joined.to(targets.device, dtype)
    for target, features in zip(targets, model.features_for(inputs), strict=True):
        target.copy_(features[: len(target)].view_as(target))


def _keyed_items(request: Request) -> list[tuple[FeatureKey, Media]]:
    return [(FeatureKey(request.salt, item.digest), item) for item in request.items]
