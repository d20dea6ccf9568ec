"""The storage backends in which KV pages outlive a process: a folder or a Redis server. Engines may share either.

Both keep to `size` bytes by evicting the least recently used pages. A call's `names` are the pages of one prefix, in
order. `used_at` is the first one's time of use, in microseconds. Each later one counts as a microsecond older, so that
a prefix is evicted from its end.
"""

import os
import re
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock

from tritium.batch.cache.tiers.direct_io import read_file, write_file
from tritium.files import PRIVATE_FILE_MODE, PRIVATE_FOLDER_MODE, make_private_folder

_TIMEOUT_SECONDS = 5
_TRIMMED_FRACTION = 0.9  # trimming lists the whole folder, so it makes some room to spare
_ABANDONED_SECONDS = 600  # a partly written file is deleted at this age
_PAGE_FILE_NAME = re.compile(r"[0-9a-f]{64}\.(kv|[0-9a-f]{32}\.part)")


class Storage(Protocol):
    """A storage backend. Its methods run on several threads and raise OSError. A failed call is not rolled back."""

    def exists(self, names: Sequence[str], used_at: int) -> list[bool]:
        """Return whether each page is stored, and mark those that are as used."""

    def get(self, names: Sequence[str]) -> list[bytes | None]:
        """Return each page's bytes, or None if it is not stored."""

    def set(self, names: Sequence[str], pages: Sequence[bytes], used_at: int) -> None:
        """Store pages, and evict older ones if the storage is full."""

    def delete(self, names: Sequence[str]) -> None:
        """Delete those of the pages that are stored."""


class FileStorage:
    """Stores each page as a file, whose modification time is its time of use.

    A file is written under another name and then renamed. It is not synced: after a power cut, its checksum makes it a
    miss. A prompt can be recovered from its pages, so files and folders are private to their owner.
    """

    def __init__(self, folder: Path, size: int) -> None:
        self.folder = folder
        self.max_bytes = size
        make_private_folder(folder)
        tempfile.TemporaryFile(dir=folder).close()  # fail at start if the folder takes no files
        self._make_page_folders_private()

    def exists(self, names: Sequence[str], used_at: int) -> list[bool]:
        return [self._touch(self._path(name), used_at - i) for i, name in enumerate(names)]

    def get(self, names: Sequence[str]) -> list[bytes | None]:
        """Read each page's file, if it exists."""
        pages: list[bytes | None] = [None] * len(names)
        for i, name in enumerate(names):
            with suppress(FileNotFoundError):
                pages[i] = read_file(self._path(name))
        return pages

    def set(self, names: Sequence[str], pages: Sequence[bytes], used_at: int) -> None:
        """Write a file for each page, and trim the folder if it has grown past its size."""
        make_private_folder(self.folder)
        try:
            for i, (name, page) in enumerate(zip(names, pages, strict=True)):
                path = self._path(name)
                partial_path = path.with_suffix(f".{uuid.uuid4().hex}.part")
                make_private_folder(path.parent)
                try:
                    write_file(partial_path, page)
                    self._touch(partial_path, used_at - i)
                    partial_path.replace(path)
                except OSError:
                    partial_path.unlink(missing_ok=True)
                    raise
        finally:
            self._add_to_size(sum(map(len, pages)))

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            self._path(name).unlink(missing_ok=True)

    def _make_page_folders_private(self) -> None:
        """Make folders of pages private where others can enter them, as in a store that was copied or is older.

        The top folder may hold the user's other files, so it keeps its permissions.
        """
        for page_folder in self.folder.glob("[0-9a-f][0-9a-f]"):
            with suppress(OSError):  # only its owner may change a folder
                is_public = page_folder.stat().st_mode & 0o077
                if is_public and any(_PAGE_FILE_NAME.fullmatch(path.name) for path in page_folder.iterdir()):
                    page_folder.chmod(PRIVATE_FOLDER_MODE)

    def _path(self, name: str) -> Path:
        return self.folder / name[:2] / f"{name}.kv"

    def _touch(self, path: Path, used_at: int) -> bool:
        """Set a file's time of use, and return whether the file exists."""
        try:
            os.utime(path, ns=(used_at * 1000, used_at * 1000))
        except FileNotFoundError:
            return False
        except PermissionError:  # only its owner may set a file's times
            return path.exists()
        return True

    def _add_to_size(self, added_bytes: int) -> None:
        """Add to the estimate of the folder's bytes that all writers share. Past the limit, trim and correct it."""
        path = self.folder / "pages.size"
        with FileLock(self.folder / "pages.lock", timeout=60 * _TIMEOUT_SECONDS, mode=PRIVATE_FILE_MODE):
            path.touch(PRIVATE_FILE_MODE)
            total = self.max_bytes + 1  # without an estimate, the folder is listed
            with suppress(FileNotFoundError, ValueError):
                total = int(path.read_bytes()) + added_bytes
            if total > self.max_bytes:
                total = self._trim()
            path.write_text(str(total))

    def _trim(self) -> int:
        """Delete abandoned files and the least recently used pages, and return the bytes that remain."""
        files = []
        for path in self.folder.glob("??/*"):
            with suppress(FileNotFoundError):
                if _PAGE_FILE_NAME.fullmatch(path.name):
                    status = path.stat()
                    if path.suffix == ".kv":
                        files.append((status.st_mtime_ns, status.st_size, path))
                    elif status.st_ctime < time.time() - _ABANDONED_SECONDS:
                        path.unlink()

        total = 0
        for _, size, path in sorted(files, reverse=True):  # the most recently used first
            if total + size > _TRIMMED_FRACTION * self.max_bytes:
                path.unlink(missing_ok=True)
            else:
                total += size
        return total


_PREFIX = "tritium:kv:"
# These are Lua scripts so that a page, its time of use and the total size change atomically.
_FORGET = f"""
local function forget(name)
    redis.call('DEL', '{_PREFIX}' .. name)
    redis.call('ZREM', '{_PREFIX}used', name)
    redis.call('DECRBY', '{_PREFIX}total', redis.call('HGET', '{_PREFIX}sizes', name) or 0)
    redis.call('HDEL', '{_PREFIX}sizes', name)
end
"""
_SET = f"""#!lua{_FORGET}
local name, page, used_at, max_bytes = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
forget(name)
redis.call('SET', '{_PREFIX}' .. name, page)
redis.call('ZADD', '{_PREFIX}used', used_at, name)
redis.call('HSET', '{_PREFIX}sizes', name, #page)
redis.call('INCRBY', '{_PREFIX}total', #page)
while tonumber(redis.call('GET', '{_PREFIX}total')) > max_bytes do
    local oldest = redis.call('ZRANGE', '{_PREFIX}used', 0, 0)[1]
    if oldest then forget(oldest) else redis.call('SET', '{_PREFIX}total', 0) end
end
"""


class RedisStorage:
    """Stores each page as a Redis string, beside a sorted set of the times of use and a total of the sizes."""

    def __init__(self, url: str, size: int) -> None:
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        retry = Retry(NoBackoff(), 1, (redis.ConnectionError,))  # replaces a connection from before a server's restart
        self.client = redis.Redis.from_url(
            url, retry=retry, socket_timeout=_TIMEOUT_SECONDS, socket_connect_timeout=_TIMEOUT_SECONDS
        )
        self.errors = redis.exceptions
        self.max_bytes = size
        with self._commands() as commands:
            commands.eval("#!lua flags=allow-oom\nreturn 1", 0)  # checks for a writable server of Redis 7
            commands.execute()

    def exists(self, names: Sequence[str], used_at: int) -> list[bool]:
        """Return whether each page is stored, and mark those that are as used."""
        with self._commands() as commands:
            for name in names:
                commands.exists(_PREFIX + name)
            is_stored = list(map(bool, commands.execute()))
            use_times = {name: used_at - i for i, name in enumerate(names) if is_stored[i]}
            if use_times:
                commands.zadd(f"{_PREFIX}used", use_times, xx=True)
                commands.execute(raise_on_error=False)  # a full server refuses
        return is_stored

    def get(self, names: Sequence[str]) -> list[bytes | None]:
        with self._commands() as commands:
            return commands.mget([_PREFIX + name for name in names]).execute()[0]

    def set(self, names: Sequence[str], pages: Sequence[bytes], used_at: int) -> None:
        with self._commands() as commands:
            for i, (name, page) in enumerate(zip(names, pages, strict=True)):
                commands.eval(_SET, 0, name, page, used_at - i, self.max_bytes)
            commands.execute()

    def delete(self, names: Sequence[str]) -> None:
        with self._commands() as commands:
            commands.eval(f"{_FORGET} for _, name in ipairs(ARGV) do forget(name) end", 0, *names).execute()

    @contextmanager
    def _commands(self) -> Iterator[Any]:
        """Yield a Redis pipeline, and turn its errors into OSError or TimeoutError."""
        try:
            with self.client.pipeline(transaction=False) as commands:
                yield commands
        except self.errors.RedisError as error:
            error_type = TimeoutError if isinstance(error, self.errors.TimeoutError) else OSError
            raise error_type(str(error).rpartition("caused error: ")[2][:200]) from None
