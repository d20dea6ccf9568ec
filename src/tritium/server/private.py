"""A server for this process alone, through which a command gets all that the chat API does."""

import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tritium.engine.api import Engine
from tritium.errors import EngineError
from tritium.server.options import ServerOptions
from tritium.server.run import Server, bind
from tritium.server.service import Service


class PrivateServer(NamedTuple):
    """Where a private server listens, and the key that it asks for."""

    url: str
    api_key: str


@contextmanager
def serve_privately(engine: Engine) -> Iterator[PrivateServer]:
    """Serve an engine from a thread during the block, on a free loopback port and under a key that nobody else has."""
    api_key = secrets.token_urlsafe()
    options = ServerOptions(port=0, api_key=api_key)
    with bind(options) as listener:
        server = Server(Service(engine, options, True))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise EngineError("the chat server did not start")
                time.sleep(0.01)
            yield PrivateServer(f"http://{options.host}:{listener.getsockname()[1]}", api_key)
        finally:
            server.should_exit = True
            thread.join()
