"""The bytes of a media file, from a path, a URL or base64."""

import base64
import os
import re
import time
import urllib.request as web
from http.client import HTTPException
from pathlib import Path
from reprlib import repr as brief
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urlsplit

from tritium import __version__
from tritium.errors import InputError
from tritium.media.access import access

MAX_BYTES = {"image": 128 << 20, "video": 2 << 30, "audio": 2 << 30}
SILENT_SECONDS, DOWNLOAD_SECONDS = 30, 600


def is_file(source: Any) -> bool:
    """Whether `read_file` is the one to take it."""
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview)


def read_file(source: Any, modality: str) -> bytes:
    most = MAX_BYTES[modality]
    if not isinstance(source, str | os.PathLike):
        data = bytes(source)
    elif isinstance(source, str) and re.match("https?://", source, re.IGNORECASE):
        data = _download(source, most)
    elif isinstance(source, str) and (source[:5].lower() == "data:" or _is_base64(source)):
        data = _inline(source, most)
    else:
        data = _local(os.fspath(source), most)
    _check_size(len(data), most)
    if not data:
        raise InputError("the file is empty")
    return data


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise InputError(f"the file is larger than the limit of {most >> 20} MiB")


def _is_base64(text: str) -> bool:
    """A file's name nearly always has a dot, which base64 never has."""
    looks_so = len(text) >= 64 and bool(re.fullmatch(r"[A-Za-z0-9+/=\s]+", text[:4096]))
    looks_so = looks_so and not re.match("/(home|Users|tmp|mnt|data|var|srv|opt|root|media)/", text)
    return looks_so and (access.get() is not None or not os.path.exists(text[:4096]))


def _inline(text: str, most: int) -> bytes:
    header, _, payload = text.partition(",") if text[:5].lower() == "data:" else (";base64", "", text)
    _check_size(len(payload) // 3, most)
    try:
        data = unquote_to_bytes(payload)
        return base64.b64decode(data) if header.lower().endswith(";base64") else data
    except ValueError as error:
        raise InputError(f"{brief(text)} is neither a file nor whole base64: {error}") from None


def _local(name: str, most: int) -> bytes:
    try:
        path = Path(web.url2pathname(urlsplit(name).path) if name.startswith("file://") else name).expanduser()
        path = rules.path(path) if (rules := access.get()) else path
        _check_size(path.stat().st_size, most)
        if not path.is_file():
            raise OSError(0, "it is not a regular file")
        return path.read_bytes()
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot read {name[:200]!r}: {getattr(error, 'strerror', error)}") from None


class _Checked(web.AbstractHTTPHandler):
    def do_open(self, http_class: Any, req: Any, **settings: Any) -> Any:
        def connection(*args: Any, **more: Any) -> Any:
            made, rules = http_class(*args, **more), access.get()
            assert rules
            made._create_connection = rules.connect
            return made

        return super().do_open(connection, req, **settings)


class _Http(_Checked, web.HTTPHandler):
    pass


class _Https(_Checked, web.HTTPSHandler):
    pass


def _download(url: str, most: int) -> bytes:
    opener = web.OpenerDirector()  # without the handlers for ftp and files, which a redirect could name
    # A proxy would fetch whatever it is asked for.
    senders = (_Http, _Https) if access.get() else (web.ProxyHandler, web.HTTPHandler, web.HTTPSHandler)
    handlers = *senders, web.HTTPRedirectHandler, web.UnknownHandler
    for handler in (*handlers, web.HTTPDefaultErrorHandler, web.HTTPErrorProcessor):
        opener.add_handler(handler())
    opener.addheaders = [("User-Agent", f"tritium/{__version__}")]
    data, deadline = bytearray(), time.monotonic() + DOWNLOAD_SECONDS
    try:
        with opener.open(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), timeout=SILENT_SECONDS) as response:
            _check_size(response.length or 0, most)
            while more := response.read1(1 << 20):
                data += more
                _check_size(len(data), most)
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it takes more than {DOWNLOAD_SECONDS} seconds")
            if response.length:
                raise ConnectionError(f"the server hung up {response.length} bytes early")
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(f"cannot download {url[:200]}: {error}") from None
    return bytes(data)
