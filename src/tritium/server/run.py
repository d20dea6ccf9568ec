"""The server's process: its socket, its signals and its shutdown."""

import logging
import math
import socket
import sys
import time
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn

from tritium.engine.api import Engine
from tritium.engine.config.validation import parse_options
from tritium.engine.distributed.launch import serve_if_secondary_node
from tritium.errors import EngineError, InputError
from tritium.server import wire
from tritium.server.access import allowed_origins
from tritium.server.app import make_app
from tritium.server.options import ServerOptions
from tritium.server.service import Service

DRAIN_SECONDS = 300  # how long open requests have to finish after a signal
_FAILED_DRAIN_SECONDS = 5  # likewise, after the engine has failed
_ERROR_SECONDS = 5  # after the drain, for sending errors to the requests that are still open
# Longer than clients and gateways keep an idle connection, so that they are the ones to close it.
_KEEP_ALIVE_SECONDS = 75


class Server(uvicorn.Server):
    """A server that drains: after a signal it keeps listening, and fails health checks, until open requests end."""

    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            make_app(service),
            log_level="warning",
            lifespan="off",
            ws="none",
            backlog=4096,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)
        self.service = service
        self.drain_deadline = math.inf

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin to drain. A second signal ends the wait for open requests."""
        self._drain(0 if self.service.draining else DRAIN_SECONDS)

    async def on_tick(self, counter: int) -> bool:
        """Return whether the server should exit. uvicorn asks ten times a second."""
        engine = self.service.engine
        if engine.stop_reason:
            self._drain(_FAILED_DRAIN_SECONDS)
        has_drained = self.service.draining and not self.service.num_open_requests
        seconds_late = time.monotonic() - self.drain_deadline
        if seconds_late > 0:
            with suppress(EngineError):  # so that open requests are told, and not just cut off
                engine.fail_open_requests("the server is shutting down")
        return has_drained or seconds_late > _ERROR_SECONDS or await super().on_tick(counter)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Start to listen, and print the address."""
        await super().startup(sockets)
        for listener in sockets or ():
            host, port = listener.getsockname()[:2]
            if ":" in host:
                host = f"[{host}]"
            print(f"tritium is ready at http://{host}:{port}", file=sys.stderr, flush=True)

    def _drain(self, seconds: float) -> None:
        """Refuse new requests, and give the open ones at most this many seconds."""
        self.service.draining = True
        self.drain_deadline = min(self.drain_deadline, time.monotonic() + seconds)


def bind(options: ServerOptions) -> socket.socket:
    """Return a socket that is bound to the server's host and port, and does not listen yet."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # Closing a connection waits until its client has read the rest, which one that stopped never does.
            milliseconds = int(2 * 1000 * wire.UNREAD_SECONDS)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {options.host}, port {options.port}: {error}") from None
    return listener


def serve(engine_options: dict[str, Any], options: ServerOptions) -> None:
    """Load a model and serve it. Return once a signal has drained the server, and raise if the engine failed."""
    if engine_options.get("disaggregation_mode") == "prefill":
        engine_options = {"disaggregation_bootstrap_host": options.host} | engine_options
    parsed = parse_options(engine_options)
    _check_options(options)
    if options.log_requests:
        request_log = logging.getLogger("tritium.requests")
        request_log.addHandler(logging.StreamHandler())
        request_log.setLevel(logging.INFO)
    serve_if_secondary_node(parsed)  # only the first machine listens
    with bind(options) as listener, Engine(**engine_options) as engine:  # a taken port fails before the model loads
        is_local = ip_address(listener.getsockname()[0]).is_loopback
        Server(Service(engine, options, is_local)).run([listener])
        if engine.stop_reason:
            raise EngineError(engine.stop_reason)


def _check_options(options: ServerOptions) -> None:
    """Refuse values that have the right type but cannot be meant."""
    if options.api_key == "":
        raise InputError("api_key is empty")
    if options.admin_api_key == "":
        raise InputError("admin_api_key is empty")
    for origin in allowed_origins(options):
        if origin not in ("*", "null") and "://" not in origin:
            raise InputError(f"allowed_origins needs a scheme, as in https://chat.example.com; got {origin!r}")
    folder = options.allowed_local_media_path
    if folder and not Path(folder).expanduser().is_dir():
        raise InputError(f"allowed_local_media_path={folder!r} is not a folder")
