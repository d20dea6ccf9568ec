"""The server's process: its socket, its signals and its end."""

import logging
import socket
import sys
import time
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import uvicorn

from tritium.engine.api import Engine
from tritium.engine.config.validation import parse_options
from tritium.engine.core.engine_core import EngineCore
from tritium.engine.distributed.launch import follow
from tritium.errors import EngineError, InputError
from tritium.server import wire
from tritium.server.access import allowed_origins
from tritium.server.app import make_app
from tritium.server.options import ServerOptions
from tritium.server.service import Service

DRAIN_SECONDS, _LAST_SECONDS = 300, 5


class Server(uvicorn.Server):
    """On a signal it keeps listening, so that health checks see it fail, until the open requests have ended."""

    def __init__(self, service: Service) -> None:
        settings: Any = {"log_level": "warning", "lifespan": "off", "ws": "none", "backlog": 4096}
        # Longer than clients and gateways keep an idle connection, so that they are the ones to close it.
        super().__init__(
            uvicorn.Config(make_app(service), timeout_keep_alive=75, timeout_graceful_shutdown=1, **settings)
        )
        self.service, self.deadline = service, float("inf")

    def handle_exit(self, sig: int, frame: Any) -> None:
        self._drain(0 if self.service.draining else DRAIN_SECONDS)

    async def on_tick(self, counter: int) -> bool:
        if self.service.engine._loop.stopped:
            self._drain(5)
        has_drained = self.service.draining and not self.service.open_exchanges
        if (late := time.monotonic() - self.deadline) > 0:
            with suppress(EngineError):  # so that open requests are told, and not just cut off
                self.service.engine._loop.call(_fail_all)
        return has_drained or late > _LAST_SECONDS or await super().on_tick(counter)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for each in sockets or ():
            host, port = each.getsockname()[:2]
            print(
                f"tritium is ready at http://{f'[{host}]' if ':' in host else host}:{port}", file=sys.stderr, flush=True
            )

    def _drain(self, seconds: float) -> None:
        self.service.draining, self.deadline = True, min(self.deadline, time.monotonic() + seconds)


def _fail_all(core: EngineCore) -> None:
    for job in core.jobs.values():
        job.deliver(EngineError("the server is shutting down"))


def bind(options: ServerOptions) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # Closing a connection waits until its client has read the rest, which one that stopped never does.
            bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2000 * wire.UNREAD_SECONDS))
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {options.host}, port {options.port}: {error}") from None
    return bound


def serve(engine_options: dict[str, Any], options: ServerOptions) -> None:
    """Returns once a signal has drained it, and raises if the engine died."""
    if engine_options.get("disaggregation_mode") == "prefill":
        engine_options = {"disaggregation_bootstrap_host": options.host} | engine_options
    parsed = parse_options(engine_options)
    if options.api_key == "":
        raise InputError("api_key is empty")
    if options.admin_api_key == "":
        raise InputError("admin_api_key is empty")
    for origin in allowed_origins(options):
        if origin not in ("*", "null") and "://" not in origin:
            raise InputError(f"allowed_origins needs a scheme, as in https://chat.example.com; got {origin!r}")
    if (folder := options.allowed_local_media_path) and not Path(folder).expanduser().is_dir():
        raise InputError(f"allowed_local_media_path={folder!r} is not a folder")
    if options.log_requests:
        logging.getLogger("tritium.requests").addHandler(logging.StreamHandler())
        logging.getLogger("tritium.requests").setLevel(logging.INFO)
    follow(parsed)  # only the first machine listens
    with bind(options) as bound, Engine(**engine_options) as engine:  # a taken port fails before the model loads
        Server(Service(engine, parsed, options, ip_address(bound.getsockname()[0]).is_loopback)).run([bound])
        if reason := engine._loop.stopped:
            raise EngineError(reason)
