"""Where pages outlive a process: a folder or a Redis server, which any number of engines may share.

Both keep to a size by dropping what was used longest ago. `used` is that time in microseconds for the first name, and
each later one counts as a microsecond older, so that a prefix loses its end first.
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

_WAIT_SECONDS = 5
_TRIMMED_SHARE = 0.9  # a folder is listed to be trimmed, so it then gets some room
_ABANDONED_SECONDS = 600
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.(kv|[0-9a-f]{32}\.part)")


class Storage(Protocol):
    """Its methods run on several threads, and raise OSError. What a call had done by then stays done."""

    def exists(self, names: Sequence[str], used: int) -> list[bool]: ...

    def get(self, names: Sequence[str]) -> list[bytes | None]: ...

    def set(self, names: Sequence[str], pages: Sequence[bytes], used: int) -> None: ...

    def delete(self, names: Sequence[str]) -> None: ...


class FileStorage:
    """A page is renamed into place. It is not synced: after a power cut its checksum makes it a miss.

    A prompt can be recovered from its pages, so files and folders are private to their owner.
    """

    def __init__(self, folder: Path, size: int) -> None:
        self.folder, self.size = folder, size
        make_private_folder(folder)
        tempfile.TemporaryFile(dir=folder).close()
        self._close_open_folders()

    def exists(self, names: Sequence[str], used: int) -> list[bool]:
        return [self._touch(self._path(name), used - i) for i, name in enumerate(names)]

    def get(self, names: Sequence[str]) -> list[bytes | None]:
        pages: list[bytes | None] = [None] * len(names)
        for i, name in enumerate(names):
            with suppress(FileNotFoundError):
                pages[i] = read_file(self._path(name))
        return pages

    def set(self, names: Sequence[str], pages: Sequence[bytes], used: int) -> None:
        make_private_folder(self.folder)
        try:
            for i, (name, page) in enumerate(zip(names, pages, strict=True)):
                draft = (path := self._path(name)).with_suffix(f".{uuid.uuid4().hex}.part")
                make_private_folder(path.parent)
                try:
                    write_file(draft, page)
                    self._touch(draft, used - i)
                    draft.replace(path)
                except OSError:
                    draft.unlink(missing_ok=True)
                    raise
        finally:
            self._count(sum(map(len, pages)))

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            self._path(name).unlink(missing_ok=True)

    def _close_open_folders(self) -> None:
        """Make folders of pages private where others can enter them, as in a store that was copied or is older.

        The top folder may hold the user's other files, so it keeps its permissions.
        """
        for page_folder in self.folder.glob("[0-9a-f][0-9a-f]"):
            with suppress(OSError):  # only its owner may change a folder
                is_open = page_folder.stat().st_mode & 0o077
                if is_open and any(_OWN_FILE.fullmatch(path.name) for path in page_folder.iterdir()):
                    page_folder.chmod(PRIVATE_FOLDER_MODE)

    def _path(self, name: str) -> Path:
        return self.folder / name[:2] / f"{name}.kv"

    def _touch(self, path: Path, used: int) -> bool:
        try:
            os.utime(path, ns=(used * 1000, used * 1000))
        except FileNotFoundError:
            return False
        except PermissionError:  # only its owner may date a file
            return path.exists()
        return True

    def _count(self, added: int) -> None:
        """All writers add to one estimate of the folder's bytes. Past the size, a listing corrects it."""
        path = self.folder / "pages.size"
        with FileLock(self.folder / "pages.lock", timeout=60 * _WAIT_SECONDS, mode=PRIVATE_FILE_MODE):
            path.touch(PRIVATE_FILE_MODE)
            total = self.size + 1
            with suppress(FileNotFoundError, ValueError):
                total = int(path.read_bytes()) + added
            path.write_text(str(total if total <= self.size else self._trim()))

    def _trim(self) -> int:
        files, total = [], 0
        for path in self.folder.glob("??/*"):
            with suppress(FileNotFoundError):
                if _OWN_FILE.fullmatch(path.name):
                    status = path.stat()
                    if path.suffix == ".kv":
                        files.append((status.st_mtime_ns, status.st_size, path))
                    elif status.st_ctime < time.time() - _ABANDONED_SECONDS:
                        path.unlink()
        for _, size, path in sorted(files, reverse=True):
            if total + size > _TRIMMED_SHARE * self.size:
                path.unlink(missing_ok=True)
            else:
                total += size
        return total


_PREFIX = "tritium:kv:"
# A page, its place in the order of use and its share of the total change together, or not at all.
_FORGET = f"""
local function forget(name)
    redis.call('DEL', '{_PREFIX}' .. name)
    redis.call('ZREM', '{_PREFIX}used', name)
    redis.call('DECRBY', '{_PREFIX}total', redis.call('HGET', '{_PREFIX}sizes', name) or 0)
    redis.call('HDEL', '{_PREFIX}sizes', name)
end
"""
_SET = f"""#!lua{_FORGET}
local name, page, used, most = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
forget(name)
redis.call('SET', '{_PREFIX}' .. name, page)
redis.call('ZADD', '{_PREFIX}used', used, name)
redis.call('HSET', '{_PREFIX}sizes', name, #page)
redis.call('INCRBY', '{_PREFIX}total', #page)
while tonumber(redis.call('GET', '{_PREFIX}total')) > most do
    local oldest = redis.call('ZRANGE', '{_PREFIX}used', 0, 0)[1]
    if oldest then forget(oldest) else redis.call('SET', '{_PREFIX}total', 0) end
end
"""


class RedisStorage:
    def __init__(self, url: str, size: int) -> None:
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        # One more try replaces a connection from before a restart.
        waits = {"socket_timeout": _WAIT_SECONDS, "socket_connect_timeout": _WAIT_SECONDS}
        self.client = redis.Redis.from_url(url, retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)), **waits)
        self.errors, self.size = redis.exceptions, size
        with self._commands() as commands:
            commands.eval("#!lua flags=allow-oom\nreturn 1", 0)  # it must take writes, and scripts of Redis 7
            commands.execute()

    def exists(self, names: Sequence[str], used: int) -> list[bool]:
        with self._commands() as commands:
            for name in names:
                commands.exists(_PREFIX + name)
            found = list(map(bool, commands.execute()))
            if times := {name: used - i for i, name in enumerate(names) if found[i]}:
                commands.zadd(f"{_PREFIX}used", times, xx=True).execute(raise_on_error=False)  # a full one refuses
        return found

    def get(self, names: Sequence[str]) -> list[bytes | None]:
        with self._commands() as commands:
            return commands.mget([_PREFIX + name for name in names]).execute()[0]

    def set(self, names: Sequence[str], pages: Sequence[bytes], used: int) -> None:
        with self._commands() as commands:
            for i, (name, page) in enumerate(zip(names, pages, strict=True)):
                commands.eval(_SET, 0, name, page, used - i, self.size)
            commands.execute()

    def delete(self, names: Sequence[str]) -> None:
        with self._commands() as commands:
            commands.eval(f"{_FORGET} for _, name in ipairs(ARGV) do forget(name) end", 0, *names).execute()

    @contextmanager
    def _commands(self) -> Iterator[Any]:
        try:
            with self.client.pipeline(transaction=False) as commands:
                yield commands
        except self.errors.RedisError as error:
            kind = TimeoutError if isinstance(error, self.errors.TimeoutError) else OSError
            raise kind(str(error).rpartition("caused error: ")[2][:200]) from None
