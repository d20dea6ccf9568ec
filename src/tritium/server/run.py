"""Runs the server: its socket, the core with its frontend workers, and the HTTP server inside each worker."""

import asyncio
import logging
import socket
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import uvicorn

import tritium
from tritium.engine.api import Engine
from tritium.engine.config.options import Options, redacted
from tritium.engine.config.validation import parse_options
from tritium.engine.distributed.launch import serve_if_secondary_node
from tritium.errors import EngineError, InputError
from tritium.logs import set_log_level
from tritium.server import wire
from tritium.server.access import allowed_origins, with_cors
from tritium.server.app import make_app
from tritium.server.connection import Connection, StreamOutlets
from tritium.server.options import SECRET_OPTIONS, ServerOptions
from tritium.server.processes.pool import ERROR_SECONDS, FAILED_DRAIN_SECONDS, FrontendPool
from tritium.server.service import Service
from tritium.server.tls import tls_context

# Longer than clients and gateways keep an idle connection, so that they are the ones to close it.
_KEEP_ALIVE_SECONDS = 75
_BACKLOG = 4096  # connections that no worker has accepted yet

_log = logging.getLogger("tritium")


class Server(uvicorn.Server):
    """A server that drains: it keeps listening, and fails health checks, until no worker has an open request."""

    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            StreamOutlets(with_cors(make_app(service), service.options)),
            log_config=None,  # see `configure_logging`
            access_log=False,
            lifespan="off",
            http=Connection,
            ws="none",
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        config.load()
        config.ssl = tls_context(service.options)
        super().__init__(config)
        self.service = service

    async def on_tick(self, counter: int) -> bool:
        """Return whether the server should exit. uvicorn asks ten times a second."""
        engine = self.service.engine
        if engine.stop_reason:
            self.service.counts.drain(FAILED_DRAIN_SECONDS)
        elif self.service.draining:
            await self._fail_paused_requests()
        has_drained = self.service.draining and not self.service.num_open_requests
        seconds_late = self.service.counts.seconds_past_deadline
        if seconds_late > 0:
            with suppress(EngineError):  # so that open requests are told, and not just cut off
                engine.fail_open_requests("the server is shutting down")
        return has_drained or seconds_late > ERROR_SECONDS or await super().on_tick(counter)

    async def _fail_paused_requests(self) -> None:
        """If the engine is paused, end the open requests. A draining server takes no call that would continue them."""
        with suppress(EngineError, TimeoutError):
            stats = await asyncio.wait_for(self.service.engine.async_stats(), 1)
            if stats["paused"]:
                self.service.engine.fail_open_requests("the server is shutting down")


def new_event_loop() -> asyncio.AbstractEventLoop:
    """Return an event loop of the kind that uvicorn prefers: uvloop's, if that is installed."""
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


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


def listen(listener: socket.socket) -> None:
    """Begin to take connections. Servers that load at the same time can bind one port, and only one can listen."""
    try:
        listener.listen(_BACKLOG)
    except OSError as error:
        host, port = listener.getsockname()[:2]
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None


def serve(engine_options: dict[str, Any], options: ServerOptions) -> None:
    """Load a model and serve it. Return once a signal has drained the server, and raise if the engine failed."""
    if engine_options.get("disaggregation_mode") == "prefill":
        engine_options = {"disaggregation_bootstrap_host": options.host} | engine_options
    parsed = parse_options(engine_options)
    _check_options(options)
    configure_logging(parsed, options)
    _log_options(parsed, options)
    serve_if_secondary_node(parsed)  # only the first machine listens
    # A taken port fails before the model loads, and the workers start while it loads.
    with bind(options) as listener, FrontendPool(parsed, options, listener) as pool, Engine(**engine_options) as engine:
        pool.serve(engine)


def configure_logging(engine_options: Options, options: ServerOptions) -> None:
    """Set up the logs of one of the server's processes."""
    level = engine_options.log_level
    set_log_level(level)
    set_log_level("warning" if level in ("debug", "info") else level, "uvicorn")  # its info would repeat ours
    logging.getLogger("tritium.requests").setLevel(logging.INFO if options.log_requests else logging.WARNING)


def _log_options(engine_options: Options, options: ServerOptions) -> None:
    """Log the options that differ from their defaults and, for debugging, the others. A secret shows as stars."""
    defaults = asdict(Options()) | asdict(ServerOptions())
    changed = []
    unchanged = []
    for name, value in (redacted(asdict(engine_options)) | asdict(options)).items():
        shown = "***" if name in SECRET_OPTIONS and value else repr(value)
        if value == defaults[name]:
            unchanged.append(f"{name}={shown}")
        else:
            changed.append(f"{name}={shown}")
    _log.info("tritium %s starts with %s", tritium.__version__, ", ".join(changed))
    _log.debug("the other options have their defaults: %s", ", ".join(unchanged))


def _check_options(options: ServerOptions) -> None:
    """Refuse values that have the right type but cannot be meant."""
    if options.api_key == "":
        raise InputError("api_key is empty")
    if options.admin_api_key == "":
        raise InputError("admin_api_key is empty")
    for origin in allowed_origins(options):
        if origin not in ("*", "null") and "://" not in origin:
            raise InputError(f"allowed_origins needs a scheme, as in https://chat.example.com; got {origin!r}")
        if origin != "*" and ("*" in origin or origin.count("/") > 2):
            raise InputError(f"an origin in allowed_origins has no path and no pattern, or is * alone; got {origin!r}")
    tls_context(options)  # each worker makes its own, but only after the model has loaded
    folder = options.allowed_local_media_path
    if folder and not Path(folder).expanduser().is_dir():
        raise InputError(f"allowed_local_media_path={folder!r} is not a folder")
