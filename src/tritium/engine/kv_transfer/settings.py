"""Turns the `hicache_*` options into a storage backend and the sizes of the host's pools."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from tritium.batch.cache.tiers.storage import FileStorage, RedisStorage, Storage
from tritium.engine.config.layout import Layout
from tritium.engine.config.options import Options, without_password
from tritium.errors import InputError

_GB = 10**9
_MAX_DEFAULT_SHARE = 0.5  # of the machine's memory, for host pools whose size was not asked for
_REDIS_URL = re.compile(r"(rediss?|unix)://")
_HOST_AND_PORT = re.compile(r"[\w.\[\]:-]+:\d+")


def check_storage(options: Options) -> None:
    """Raise `InputError` if the storage cannot be used, so that this is known before the weights load."""
    open_storage(options)


def open_storage(options: Options) -> Storage | None:
    """Return the storage backend that the options name, or None if they name none."""
    url = options.hicache_storage_url
    if url is None and not options.hicache_storage_backend:
        return None
    is_redis = _uses_redis(url, options.hicache_storage_backend)
    if not url:
        url = str(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tritium", "kv"))
    max_bytes = int(options.hicache_storage_size * _GB)
    try:
        if is_redis:
            return RedisStorage(url, max_bytes)
        return FileStorage(Path(url).expanduser().absolute(), max_bytes)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        action = "use the Redis server" if is_redis else "write the folder"
        raise InputError(f"hicache_storage_url: cannot {action} {without_password(url)}: {error}") from None


def _uses_redis(url: str | None, backend: str | None) -> bool:
    """Return whether the storage is Redis and not a folder. Raise `InputError` if `url` does not suit the backend."""
    if url is None:
        if backend == "redis":
            raise InputError("hicache_storage_backend=redis needs hicache_storage_url, such as redis://127.0.0.1:6379")
        return False

    has_scheme = "://" in url
    # A bare HOST:PORT is meant as a server, and would otherwise become a folder of that name.
    is_folder = bool(url) and not has_scheme and not _HOST_AND_PORT.fullmatch(url)
    if not is_folder and not _REDIS_URL.match(url):
        expected = "a folder's path, or a URL that begins with redis://, rediss:// or unix://"
        raise InputError(f"hicache_storage_url must be {expected}, got {without_password(url)!r}")

    is_redis = backend == "redis" if backend else has_scheme
    if is_redis != has_scheme:
        expected = "a URL such as redis://127.0.0.1:6379" if is_redis else "a folder"
        raise InputError(f"hicache_storage_url must be {expected} for this backend, got {without_password(url)!r}")
    return is_redis


def host_pages(options: Options, device_pages: Sequence[int], page_bytes: Sequence[int]) -> list[int]:
    """Return the number of host pages for each cache group, in the proportions that the device has."""
    if options.hicache_storage_size * _GB < sum(page_bytes):
        raise InputError(f"hicache_storage_size leaves no room for a page of {sum(page_bytes)} bytes")
    device_bytes = sum(count * size for count, size in zip(device_pages, page_bytes, strict=True))
    machine_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available_bytes = machine_bytes // Layout.of(options).ranks_on_a_machine

    option_name = "hicache_size"
    if options.hicache_size:
        host_bytes = options.hicache_size * _GB
    elif options.hicache_ratio:
        option_name = "hicache_ratio"
        host_bytes = options.hicache_ratio * device_bytes
    else:
        default_ratio = 2 if options.enable_hierarchical_cache else 1  # a hand-over alone only passes pages through
        host_bytes = min(default_ratio * device_bytes, _MAX_DEFAULT_SHARE * available_bytes)
    if host_bytes > available_bytes:
        raise InputError(
            f"{option_name} asks for {host_bytes / _GB:.1f} GB, "
            f"and the machine has {available_bytes / _GB:.1f} GB of memory for it"
        )

    num_pages = [int(count * host_bytes / device_bytes) for count in device_pages]
    if not all(num_pages):
        raise InputError(f"{option_name} leaves no room for a page of {sum(page_bytes)} bytes")
    return num_pages
