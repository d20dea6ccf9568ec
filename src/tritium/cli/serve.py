"""`tritium serve`."""

from dataclasses import fields
from typing import Any

from tritium.cli.flags import with_options
from tritium.engine.config.option_fields import check_options
from tritium.engine.config.options import Options
from tritium.engine.config.validation import parse_options
from tritium.server.options import ServerOptions


@with_options(Options, ServerOptions)
def serve(*, options: dict[str, Any]) -> None:
    """Serve a model to OpenAI's, Anthropic's and SGLang's clients."""
    own = {each.name: options.pop(each.name, None) for each in fields(ServerOptions)}
    parsed = ServerOptions(**check_options(own, ServerOptions))
    parse_options(options)
    from tritium.server.run import serve as run_server

    run_server(options, parsed)
