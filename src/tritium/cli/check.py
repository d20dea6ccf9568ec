"""`tritium check`."""

from fnmatch import fnmatch
from typing import Annotated

import typer

from tritium.errors import InputError, unknown_name
from tritium.plugins import load_plugins


def check(
    op: Annotated[str, typer.Option(help="Only the ops that match this glob. `engine` is the whole tiny model.")] = "*",
    target: Annotated[
        list[str] | None, typer.Option(help="Build for this GPU, such as sm_90, instead of running; may be repeated.")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "auto",
    plugin: Annotated[list[str] | None, typer.Option(help="A Python file or module to import first.")] = None,
) -> None:
    """Check every implementation against its reference, and replay against eager."""
    from tritium.compiler.streams import stream_for
    from tritium.engine.startup import choose_device
    from tritium.kernels.catalog import ops
    from tritium.kernels.target import find_target
    from tritium.perf.check_engine import engine_checks
    from tritium.perf.check_ops import build_checks, value_checks

    load_plugins(plugin or ())
    targets, chosen = [find_target(name) for name in target or ()], [ops[name] for name in ops if fnmatch(name, op)]
    if not chosen and (targets or not fnmatch("engine", op)):
        raise unknown_name("op", op, ops)
    if targets:
        checks = [check for each in targets for declared in chosen for check in build_checks(declared, each)]
    else:
        stream_for(here := choose_device(device))
        checks = [check for declared in chosen for check in value_checks(declared, here)]
        checks += engine_checks(here) if fnmatch("engine", op) else ()
    if not any(check.run for check in checks):
        raise InputError(f"no op that matches {op!r} has an implementation to check here")

    counts = {"ok": 0, "FAIL": 0, "skip": 0}
    for name, run, why_skipped in checks:
        try:
            verdict, note = ("ok", run()) if run else ("skip", why_skipped)
        except Exception as error:
            verdict, note = "FAIL", " ".join(str(error).split()) or repr(error)
        counts[verdict] += 1
        print(f"{verdict:<5}{name:<36} {note}", flush=True)
    print("{ok} passed, {FAIL} failed, {skip} skipped".format_map(counts))
    raise typer.Exit(int(counts["FAIL"] > 0))
