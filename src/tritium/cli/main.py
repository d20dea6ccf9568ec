"""`tritium` and `python -m tritium`. Commands import torch only once they run, so that help is quick."""

import gc
import os
import sys

import typer

import tritium
from tritium.cli.bench import bench
from tritium.cli.chat import chat
from tritium.cli.check import check
from tritium.cli.compare import compare
from tritium.cli.explain import explain
from tritium.cli.generate import generate
from tritium.cli.launch_line import LaunchCommand
from tritium.cli.models import models
from tritium.cli.port import port
from tritium.cli.serve import serve
from tritium.cli.tune import tune
from tritium.cli.verify import verify
from tritium.errors import EngineError, InputError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (generate, chat, serve, check, explain, tune, models, port, verify, bench, compare):
    app.command(cls=LaunchCommand if command is serve else None)(command)


@app.callback(invoke_without_command=True)
def _root(context: typer.Context, version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    """A Triton-first LLM inference runtime."""
    if version or not context.invoked_subcommand:
        print(tritium.__version__ if version else context.get_help())
        raise typer.Exit


def run(arguments: list[str]) -> int:
    """Run a command. Return 0 for success, 1 for a failure, 2 for bad usage or input, and 130 for an interrupt."""
    try:
        return app(arguments, prog_name="tritium", standalone_mode=False) or 0
    except (InputError, EngineError, OSError) as error:
        message = str(error)
        status = 2 if isinstance(error, InputError) else 1
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer's usage errors, whose class has moved between versions
            raise
        message = " ".join(error.format_message().split())
        status = 2
    print(f"error: {message}", file=sys.stderr)
    return status


def main() -> None:
    """Run the command in `sys.argv`, and end the process with its status."""
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    # torch and transformers bring a million lasting objects. Searching them for garbage, again and again while they
    # are imported and once more at the exit, would take over a second.
    gc.set_threshold(20_000)
    status = run(sys.argv[1:])
    gc.freeze()
    if status == 130:
        # The engine's thread may be inside torch, loading; Python's own exit would wait for it or abort.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
