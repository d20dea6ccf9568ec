"""The prefix cache: a radix tree whose edges are KV pages.

A page's key is a hash that is chained over all tokens before it. The key alone is therefore the path from the root, and
the tree can be a dictionary. Whoever locks a page also locks its ancestors, and unlocks the leaves first. So the least
recently unlocked page never has a descendant that is in use.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from hashlib import sha256
from itertools import takewhile

import numpy as np
import torch

from tritium.batch.request import Request


def page_keys(request: Request, tokens: np.ndarray, page_size: int, lookahead: int = 0) -> list[bytes]:
    """Return the keys of the full pages of `tokens`, and remember them in `request.page_keys`.

    `tokens` begins with the request's prompt. A page counts only if `lookahead` more tokens follow it, since its
    contents depend on them: that is 1 with an EAGLE head, else 0. Everything that changes a page's contents must go
    into its key, without being truncated.
    """
    keys = request.page_keys
    num_pages = max(len(tokens) - lookahead, 0) // page_size
    if keys:
        parent_key = keys[-1]
    else:
        # `switch_offset` tells LongRoPE's two sets of angles apart. `source` is an encoder-decoder's encoder input.
        root: tuple[object, ...] = (request.salt, request.switch_offset)
        if request.lora_weights:
            root += (request.lora_weights.digest,)
        source_digest = request.source.digest if request.source else b""
        parent_key = sha256(source_digest + repr(root).encode()).digest()

    for start in range(len(keys) * page_size, num_pages * page_size, page_size):
        stop = start + page_size + lookahead
        digest = sha256(parent_key + tokens[start:stop].tobytes())
        for name, values in request.inputs.items():
            digest.update(name.encode() + values[start:stop].view(torch.uint8).numpy().tobytes())
        for item in request.media:
            if item.places[0] < stop and start <= item.places[-1]:  # the item's token positions overlap this page
                digest.update(item.digest + item.places[:1].tobytes())
        parent_key = digest.digest()
        keys.append(parent_key)
    return keys[:num_pages]


def source_keys(request: Request, page_size: int) -> list[bytes]:
    """Return the keys of the pages of an encoder-decoder's cross-attention cache. The last may be partly filled.

    An encoder is bidirectional, so each page depends on its whole input.
    """
    assert request.source
    root = request.source.digest + repr(request.salt).encode()
    return [sha256(root + start.to_bytes(4)).digest() for start in range(0, request.source.tokens, page_size)]


class RadixTree:
    """Cached pages by their keys, with a reference count for each and a least-recently-used order of eviction."""

    def __init__(self) -> None:
        self.pages: dict[bytes, int] = {}  # from a key to its page id
        self.locks: Counter[bytes] = Counter()
        self.unlocked: OrderedDict[bytes, None] = OrderedDict()  # in eviction order

    def match(self, keys: Sequence[bytes]) -> int:
        """Return how many leading pages are cached."""
        return sum(1 for _ in takewhile(self.pages.__contains__, keys))

    def lock(self, keys: Sequence[bytes]) -> list[int]:
        """Protect pages from eviction, and return their ids."""
        for key in keys:
            self.locks[key] += 1
            self.unlocked.pop(key, None)
        return [self.pages[key] for key in keys]

    def unlock(self, keys: Sequence[bytes]) -> None:
        """Drop one lock from each page, last to first, so that a prefix is evicted from its end."""
        for key in reversed(keys):
            self.locks[key] -= 1
            if not self.locks[key]:
                del self.locks[key]
                self.unlocked[key] = None

    def forget(self, keys: Sequence[bytes]) -> list[int]:
        """Remove the pages that are unlocked, and return their ids.

        Their descendants cannot be matched any more, and wait for their own eviction.
        """
        page_ids = []
        for key in keys:
            if key in self.unlocked:
                del self.unlocked[key]
                page_ids.append(self.pages.pop(key))
        return page_ids

    def evict(self, count: int) -> list[int]:
        """Remove the `count` least recently unlocked pages, and return their ids."""
        return [self.pages.pop(self.unlocked.popitem(last=False)[0]) for _ in range(count)]
