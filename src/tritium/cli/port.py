"""`tritium port`: starts the model file for a new architecture."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tritium.cli.flags import with_engine_options
from tritium.cli.models import ModelArgument, options_with_model
from tritium.cli.progress import log
from tritium.engine.config.validation import parse_options
from tritium.errors import InputError
from tritium.files import check_writable, has_content, write_whole


@with_engine_options
def port(
    name: ModelArgument = None,
    output: Annotated[Path | None, typer.Option(help="The new model file. Default: stdout.")] = None,
    *,
    options: dict[str, Any],
) -> None:
    """Write a starting model file from the nearest native family, and list what it could not place."""
    if output:
        check_writable(output)
        if has_content(output):
            raise InputError(f"{output} exists, and may hold your work; remove it or name another file")

    from tritium.engine.config.resolve import open_checkpoint
    from tritium.models.port import port as make_port

    checkpoint = open_checkpoint(parse_options(options_with_model(name, options)))
    ported = make_port(checkpoint)
    leftovers = ported.leftovers()
    summary = [f"The nearest native family is {ported.family.__name__}."]
    summary.append("Could not place:" if leftovers else "All is placed.")
    summary += [f"  {line}" for line in leftovers]

    if output:
        write_whole(output, ported.source)
        summary.append(f"Next: tritium verify {checkpoint.name} --plugin {output} --tiny")
        print("\n".join(summary))
    else:
        print(ported.source, end="")
        log("\n".join(summary))
