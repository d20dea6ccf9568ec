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
    family: Annotated[
        str | None, typer.Option("--from", metavar="FAMILY", help="The native family to start from, such as qwen3_moe.")
    ] = None,
    *,
    options: dict[str, Any],
) -> None:
    """Write a starting model file from the nearest native family, and list what it could not place."""
    if output:
        check_writable(output)
        if has_content(output):
            raise InputError(f"{output} exists, and may hold your work; remove it or name another file")

    from tritium.engine.config.resolve import open_checkpoint
    from tritium.models.port.draft import draft_port

    checkpoint = open_checkpoint(parse_options(options_with_model(name, options)))
    draft = draft_port(checkpoint, family)
    source = draft.text(checkpoint.architecture)
    leftovers = draft.leftovers()
    summary = [f"{'The port starts from' if family else 'The nearest native family is'} {draft.family.__name__}."]
    summary += [f"  changed: {edit}" for edit in draft.edits]
    summary.append("Could not place:" if leftovers else "All is placed.")
    summary += [f"  {line}" for line in leftovers]

    if output:
        write_whole(output, source)
        summary.append(f"Next: tritium verify {checkpoint.name} --plugin {output} --tiny")
        print("\n".join(summary))
    else:
        print(source, end="")
        log("\n".join(summary))
