"""`tritium serve`: starts the HTTP server."""

from dataclasses import fields
from typing import Any

import typer

from tritium.cli.flags import with_options
from tritium.engine.config.option_fields import check_options
from tritium.engine.config.options import Options
from tritium.engine.config.validation import parse_options
from tritium.server.options import ServerOptions


@with_options(Options, ServerOptions)
def serve(context: typer.Context, *, options: dict[str, Any]) -> None:
    """Serve a model to OpenAI's, Anthropic's and SGLang's clients. SGLang's launch flags work too."""
    server_flags = {field.name: options.pop(field.name, None) for field in fields(ServerOptions)}
    server_options = ServerOptions(**check_options(server_flags, ServerOptions))
    options.setdefault("log_level", "info")
    parse_options(options)  # so that a bad option fails before torch is imported

    from tritium.server.run import serve as run_server

    run_server(options, server_options)
