"""Reads the bytes of a media file from a path, a URL or base64."""

import base64
import os
import re
import time
import urllib.request
from http.client import HTTPException
from pathlib import Path
from reprlib import repr as brief
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urlsplit

from tritium import __version__
from tritium.errors import InputError
from tritium.media.access import current_access

MAX_BYTES = {"image": 128 << 20, "video": 2 << 30, "audio": 2 << 30}
SILENT_SECONDS = 30  # how long a download may pause
DOWNLOAD_SECONDS = 600  # how long a whole download may take

_BASE64_TEXT = re.compile(r"[A-Za-z0-9+/=\s]+")
_COMMON_ROOT_FOLDER = re.compile("/(home|Users|tmp|mnt|data|var|srv|opt|root|media)/")
_URL_PUNCTUATION = "%/:=&?~#+!$,;'@()*[]"


def is_file(source: Any) -> bool:
    """Return whether a source names or holds a file, as opposed to decoded pixels or samples."""
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview)


def read_file(source: Any, modality: str) -> bytes:
    """Return the bytes of a source that `is_file`, within the size limit of its modality."""
    max_bytes = MAX_BYTES[modality]
    if isinstance(source, os.PathLike):
        data = _read_local(os.fspath(source), max_bytes)
    elif not isinstance(source, str):
        data = bytes(source)
    elif re.match("https?://", source, re.IGNORECASE):
        data = _download(source, max_bytes)
    elif _is_data_url(source) or _is_base64(source):
        data = _decode_inline(source, max_bytes)
    else:
        data = _read_local(source, max_bytes)
    _check_size(len(data), max_bytes)
    if not data:
        raise InputError("the file is empty")
    return data


def _check_size(num_bytes: int, max_bytes: int) -> None:
    if num_bytes > max_bytes:
        raise InputError(f"the file is larger than the limit of {max_bytes >> 20} MiB")


def _is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def _is_base64(text: str) -> bool:
    """Return whether a text is base64 and not a path. A file's name nearly always has a dot, which base64 never has."""
    beginning = text[:4096]
    if len(text) < 64 or not _BASE64_TEXT.fullmatch(beginning) or _COMMON_ROOT_FOLDER.match(text):
        return False
    # A server's answer must not show whether a file exists.
    return current_access.get() is not None or not os.path.exists(beginning)


def _decode_inline(text: str, max_bytes: int) -> bytes:
    """Return the bytes of a data URL or of bare base64."""
    payload = text
    is_base64 = True
    if _is_data_url(text):
        header, _, payload = text.partition(",")
        is_base64 = header.lower().endswith(";base64")
    _check_size(len(payload) // 3, max_bytes)  # no encoding takes more than three characters a byte
    try:
        data = unquote_to_bytes(payload)
        return base64.b64decode(data) if is_base64 else data
    except ValueError as error:
        raise InputError(f"{brief(text)} is neither a file nor whole base64: {error}") from None


def _read_local(name: str, max_bytes: int) -> bytes:
    """Return the bytes of a regular file, given by its path or a `file` URL."""
    try:
        location = urllib.request.url2pathname(urlsplit(name).path) if name.startswith("file://") else name
        path = Path(location).expanduser()
        if rules := current_access.get():
            path = rules.check_path(path)
        _check_size(path.stat().st_size, max_bytes)
        if not path.is_file():
            raise OSError(0, "it is not a regular file")
        return path.read_bytes()
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot read {name[:200]!r}: {getattr(error, 'strerror', error)}") from None


def _download(url: str, max_bytes: int) -> bytes:
    """Return the whole body at an http or https URL."""
    opener = _make_opener()
    data = bytearray()
    deadline = time.monotonic() + DOWNLOAD_SECONDS
    try:
        with opener.open(quote(url, safe=_URL_PUNCTUATION), timeout=SILENT_SECONDS) as response:
            _check_size(response.length or 0, max_bytes)
            while chunk := response.read1(1 << 20):
                data += chunk
                _check_size(len(data), max_bytes)
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it takes more than {DOWNLOAD_SECONDS} seconds")
            if response.length:
                raise ConnectionError(f"the server hung up {response.length} bytes early")
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(f"cannot download {url[:200]}: {error}") from None
    return bytes(data)


def _make_opener() -> urllib.request.OpenerDirector:
    """Return an opener without the handlers for ftp and files, which a redirect could name."""
    handlers: list[urllib.request.BaseHandler]
    if current_access.get():  # a server uses no proxy, which would fetch whatever it is asked for
        handlers = [_RestrictedHttpHandler(), _RestrictedHttpsHandler()]
    else:
        handlers = [urllib.request.ProxyHandler(), urllib.request.HTTPHandler(), urllib.request.HTTPSHandler()]
    handlers += [
        urllib.request.HTTPRedirectHandler(),
        urllib.request.UnknownHandler(),
        urllib.request.HTTPDefaultErrorHandler(),
        urllib.request.HTTPErrorProcessor(),
    ]
    opener = urllib.request.OpenerDirector()
    for handler in handlers:
        opener.add_handler(handler)
    opener.addheaders = [("User-Agent", f"tritium/{__version__}")]
    return opener


class _RestrictedHandler(urllib.request.AbstractHTTPHandler):
    """Opens each connection through the current `MediaAccess`, which checks its address."""

    def do_open(self, http_class: Any, req: Any, **settings: Any) -> Any:
        """Send a request as urllib does, on a connection whose socket comes from the rules."""

        def make_connection(*args: Any, **kwargs: Any) -> Any:
            rules = current_access.get()
            assert rules
            connection = http_class(*args, **kwargs)
            connection._create_connection = rules.connect
            return connection

        return super().do_open(make_connection, req, **settings)


class _RestrictedHttpHandler(_RestrictedHandler, urllib.request.HTTPHandler):
    """urllib's handler for http, under a server's rules."""


class _RestrictedHttpsHandler(_RestrictedHandler, urllib.request.HTTPSHandler):
    """urllib's handler for https, under a server's rules."""
