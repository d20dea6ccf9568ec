"""The prefix cache: a radix tree whose edges are pages.

A page's key is a hash chained over everything before it, so the key alone is the path from the root, and the tree
is a dictionary. Whoever locks a page locks its ancestors and unlocks leaves first; the least recently unlocked page
therefore has no descendant in use.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from hashlib import sha256
from itertools import takewhile

import numpy as np
import torch

from tritium.batch.request import Request


def page_keys(request: Request, tokens: np.ndarray, page_size: int, lookahead: int = 0) -> list[bytes]:
    """The keys of the full pages of `tokens`, which begin with the request's prompt and run `lookahead` past them.

    Whatever changes a page's contents belongs in here, at full width.
    """
    keys, num_pages = request.page_keys, max(len(tokens) - lookahead, 0) // page_size
    source = request.source.digest if request.source else b""
    root = request.salt, request.switch_offset, *([request.lora_weights.digest] if request.lora_weights else [])
    key = keys[-1] if keys else sha256(source + repr(root).encode()).digest()
    for start in range(len(keys) * page_size, num_pages * page_size, page_size):
        stop = start + page_size + lookahead
        digest = sha256(key + tokens[start:stop].tobytes())
        for name, given in request.inputs.items():
            digest.update(name.encode() + given[start:stop].view(torch.uint8).numpy().tobytes())
        for item in request.media:
            if item.places[0] < stop and start <= item.places[-1]:
                digest.update(item.digest + item.places[:1].tobytes())
        keys.append(key := digest.digest())
    return keys[:num_pages]


def source_keys(request: Request, page_size: int) -> list[bytes]:
    """An encoder attends both ways, so each page depends on all its input; and the last may be partly filled."""
    assert request.source
    root = request.source.digest + repr(request.salt).encode()
    return [sha256(root + start.to_bytes(4)).digest() for start in range(0, request.source.tokens, page_size)]


class RadixTree:
    def __init__(self) -> None:
        self.pages: dict[bytes, int] = {}
        self.locks: Counter[bytes] = Counter()
        self.unlocked: OrderedDict[bytes, None] = OrderedDict()  # in eviction order

    def match(self, keys: Sequence[bytes]) -> int:
        """How many leading pages are cached."""
        return sum(1 for _ in takewhile(self.pages.__contains__, keys))

    def lock(self, keys: Sequence[bytes]) -> list[int]:
        for key in keys:
            self.locks[key] += 1
            self.unlocked.pop(key, None)
        return [self.pages[key] for key in keys]

    def unlock(self, keys: Sequence[bytes]) -> None:
        for key in reversed(keys):
            self.locks[key] -= 1
            if not self.locks[key]:
                del self.locks[key]
                self.unlocked[key] = None

    def forget(self, keys: Sequence[bytes]) -> list[int]:
        """Drop those that are unlocked. Any descendants are out of reach until they are evicted in their turn."""
        return [self.pages.pop(key) for key in keys if self.unlocked.pop(key, True) is None]

    def evict(self, count: int) -> list[int]:
        return [self.pages.pop(self.unlocked.popitem(last=False)[0]) for _ in range(count)]
