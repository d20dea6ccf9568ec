"""The bytes of a KV page in storage, or on its way to a peer. docs/cache-tiers.md describes the layout."""

import struct
from hashlib import sha256

import numpy as np
from xxhash import xxh3_128_digest

from tritium.batch.cache.tiers.hierarchy import Page

FORMAT = 1
_MAGIC = b"tritiumK"
_HEADER = struct.Struct("<8sII32s16s")  # magic, format, group, name, checksum of the contents


def page_name(namespace: bytes, group: int, key: bytes) -> str:
    """Return the name under which a page is stored. `namespace` identifies the model and the cache's layout."""
    return sha256(namespace + struct.pack("<II", FORMAT, group) + key).hexdigest()


def encode_page(namespace: bytes, page: Page) -> bytes:
    """Return a page's header and contents."""
    return _header(namespace, page, page.memory.data) + page.memory.data


def decode_page(namespace: bytes, page: Page, stored: bytes) -> bool:
    """Copy `stored` into the page's memory, unless it is another page or is damaged. Return whether it was copied."""
    contents = memoryview(stored)[_HEADER.size :]
    if len(contents) != len(page.memory) or stored[: _HEADER.size] != _header(namespace, page, contents):
        return False
    page.memory[:] = np.frombuffer(contents, np.uint8)
    return True


def _header(namespace: bytes, page: Page, contents: memoryview) -> bytes:
    name = bytes.fromhex(page_name(namespace, page.group, page.key))
    return _HEADER.pack(_MAGIC, FORMAT, page.group, name, xxh3_128_digest(contents))
