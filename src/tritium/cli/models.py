"""`tritium models`, `port` and `verify`."""

import json
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tritium.cli.flags import with_engine_options
from tritium.cli.progress import log, progress_bar
from tritium.engine.config.option_fields import check_options
from tritium.engine.config.options import Options
from tritium.engine.config.validation import parse_options
from tritium.errors import InputError
from tritium.files import check_replaceable, check_writable, write_whole
from tritium.plugins import load_plugins

if TYPE_CHECKING:
    from tritium.perf.verify.run import Verdict

Model = Annotated[str | None, typer.Argument(help="A Hugging Face hub name or a folder.", metavar="[M]")]
_VERBS = {"generate": "generates text", "embed": "embeds", "classify": "classifies"}
# How the files that these commands write begin.
_SWEEP_OPENING = rb"# Architectures\s+Every causal language model of transformers"
_REPORT_OPENING = (
    rb'\{\s*"format": \d+,\s*"passed": \w+,\s*"architecture"' rb"|\S+ \([^\n]*\) against [^\n]*\n(  ran  |PASS|FAIL)"
)
_REFERENCE_OPENING = rb'.{8}\{"__metadata__":\{"tritium_reference"'
_SHOWN_DIFFERENCES = 5


@with_engine_options
def models(
    name: Model = None,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Verify every causal model of transformers at tiny size.")
    ] = False,
    filter: Annotated[str, typer.Option(help="A glob over the architectures of the sweep.")] = "*",
    output: Annotated[Path | None, typer.Option(help="Where the sweep's table goes, as Markdown.")] = None,
    *,
    options: dict[str, Any],
) -> None:
    """List the registry; or say whether M runs natively, by a plugin, through transformers or not at all.

    It goes by the config, and reads no weights.
    """
    asks = bool(name or options.get("model_path"))
    if (sweep and asks) or (not sweep and (output or filter != "*")):
        raise InputError("--sweep takes no model, and --output and --filter are for --sweep")
    load_plugins(plugins := check_options(options, Options).get("plugins", ()))
    if sweep:
        raise typer.Exit(_sweep(filter, output, plugins))
    if asks:
        raise typer.Exit(_explain(_with_model(name, options)))
    from tritium.models.loading.versions import lacking
    from tritium.models.registry import families, is_native

    width = max(map(len, known := families()))
    for architecture, family in sorted(known.items()):
        origin, release = "native" if is_native(family) else "plugin", lacking(family.model_type)
        needs = f" (needs transformers {release} or later)" if release else ""
        print(f"{architecture:<{width}}  {origin}  {', '.join(family.tasks)}{needs}")
    log("Other decoders may run through transformers' code: ask `tritium models M`.")


def _with_model(name: str | None, options: dict[str, Any]) -> dict[str, Any]:
    from tritium.perf.bench.workloads import with_model

    if name and options.get("model_path") not in (None, name):
        raise InputError(f"two models are given: {name} and {options['model_path']}")
    options = options | ({"model_path": name} if name else {})
    parse_options(options)
    return options | {"model_path": with_model(options)["model_path"]}


def _explain(options: dict[str, Any]) -> int:
    from tritium.engine.config.resolve import open_model
    from tritium.models.loading.checkpoint import Unreadable
    from tritium.perf.model_spec import ModelSpec

    try:
        choice = open_model(parsed := parse_options(options))
        if choice.family.capturable:  # building it shows any setting that its layers refuse
            ModelSpec(options | {"device": "cpu"})
    except Unreadable:
        raise
    except InputError as error:
        print(f"refused: {error}")
        return 1
    how = {"native": "natively", "plugin": "by a plugin"}.get(choice.origin)
    why = "as asked" if parsed.model_impl == "transformers" else "it has no native file"
    how = f"{how} ({choice.family.__name__})" if how else f"through transformers' code ({why})"
    longest = choice.family.longest(choice.config)
    print(f"{choice.checkpoint.architecture} runs {how}. It {_VERBS[choice.task]}, with up to {longest} tokens.")
    return 0


def _sweep(pattern: str, output: Path | None, plugins: tuple[str, ...]) -> int:
    from tritium.perf.verify.sweep import architectures, as_markdown, sweep

    if output:
        check_replaceable(output, "the page of an earlier sweep", _SWEEP_OPENING)
    if not (names := {name: kind for name, kind in architectures().items() if fnmatch(name, pattern)}):
        raise InputError(f"--filter {pattern!r} matches no architecture")
    swept = []
    with progress_bar("sweeping", len(names)) as advance:
        for each in sweep(names, plugins):
            print(f"{each.outcome:<9}{each.architecture}{f': {each.why}' * bool(each.why)}", flush=True)
            swept.append(each)
            advance(1)
    if output:
        write_whole(output, as_markdown(swept))
    return int(any(each.outcome == "DIFFERS" for each in swept))


@with_engine_options
def port(
    name: Model = None,
    output: Annotated[Path | None, typer.Option(help="The new model file. Default: stdout.")] = None,
    *,
    options: dict[str, Any],
) -> None:
    """Write a starting model file from the nearest native family, and list what it could not place."""
    if output:
        check_writable(output)
        if output.is_file() and output.stat().st_size:
            raise InputError(f"{output} exists, and may hold your work; remove it or name another file")
    from tritium.engine.config.resolve import open_checkpoint
    from tritium.models.port import port as make_port

    made = make_port(checkpoint := open_checkpoint(parse_options(_with_model(name, options))))
    leftovers = made.leftovers()
    lines = [
        f"The nearest native family is {made.family.__name__}.",
        "Could not place:" if leftovers else "All is placed.",
    ]
    lines += [f"  {line}" for line in leftovers]
    if output:
        write_whole(output, made.source)
        print("\n".join([*lines, f"Next: tritium verify {checkpoint.name} --plugin {output} --tiny"]))
    else:
        print(made.source, end="")
        log("\n".join(lines))


@with_engine_options
def verify(
    name: Model = None,
    tiny: Annotated[
        bool, typer.Option("--tiny", help="From the config alone, at toy size with random weights.")
    ] = False,
    output: Annotated[Path | None, typer.Option(help="The report: JSON if its name ends in .json, else text.")] = None,
    save_reference: Annotated[
        Path | None, typer.Option(help="Only run transformers, and save what it computes.")
    ] = None,
    reference: Annotated[Path | None, typer.Option(help="Compare with a saved reference.")] = None,
    *,
    options: dict[str, Any],
) -> None:
    """Compare a model with transformers, module by module, and name the first that differs."""
    if save_reference and (reference or output):
        raise InputError("--save-reference compares nothing, so it takes no --reference or --output")
    for path in filter(None, (output, save_reference)):
        check_writable(path)
    from tritium.engine.config.resolve import open_checkpoint, open_model
    from tritium.models.choice import choose_task
    from tritium.models.registry import families, is_native
    from tritium.perf.verify import run
    from tritium.perf.verify.reference import Reference, record_reference

    run.check_options(options := _with_model(name, options))
    checkpoint = open_checkpoint(parsed := parse_options(options))
    patterns = "*config*.json", "model*.safetensors*", "tokenizer*"
    read = [
        reference,
        *map(Path, parsed.plugins),
        *(path for each in patterns for path in checkpoint.folder.glob(each)),
    ]
    for path in filter(None, read) if (written := output or save_reference) and written.exists() else ():
        if written and path.exists() and written.samefile(path):
            raise InputError(f"that would overwrite {path}, which verify reads")
    if output:
        check_replaceable(output, "a report of `verify`", _REPORT_OPENING)
    if save_reference:
        check_replaceable(save_reference, "a saved reference", _REFERENCE_OPENING)
        recorded = record_reference(
            checkpoint, choose_task(checkpoint, parsed.is_embedding)[0], tiny, parsed.model_impl
        )
        recorded.save(save_reference)
        print(f"Saved {len(recorded.modules)} modules of {recorded.source} to {save_reference}")
        return
    choice = open_model(parsed, checkpoint)
    others = [name for name, family in families().items() if not is_native(family)]
    if others and parsed.plugins and choice.origin != "plugin" and parsed.model_impl != "transformers":
        raise InputError(f"no plugin runs {checkpoint.architecture}: they register {', '.join(others)}")
    recorded = (
        Reference.load(reference) if reference else record_reference(checkpoint, choice.task, tiny, parsed.model_impl)
    )
    recorded.check_origin(checkpoint, tiny)
    verdict = run.verify(choice, recorded, options)
    print(text := _as_text(verdict))
    if output:
        document = {"format": 1, "passed": verdict.passed, **asdict(verdict)}
        write_whole(output, (json.dumps(document, indent=1) if output.suffix == ".json" else text) + "\n")
    raise typer.Exit(int(not verdict.passed))


def _as_text(verdict: "Verdict") -> str:
    lines = [f"{verdict.architecture} ({verdict.origin}{', tiny' * verdict.tiny}) against {verdict.reference}"]
    lines += [f"  ran  {scenario}" for scenario in verdict.scenarios]
    if verdict.passed:
        worst = max(verdict.modules.values(), default=0)
        return "\n".join(
            [
                *lines,
                f"PASS: {len(verdict.modules)} modules within {worst:.1e}, results within {verdict.result_error:.1e}",
            ]
        )
    if verdict.differences:
        first, *others = verdict.differences
        size = "" if first.error is None else f" by {first.error:.2g}"
        lines += [f"FAIL: the first module that differs is {first.module}", f"  {first.what}"]
        lines += [f"  {'off' + size + ', ' if size else ''}{first.where}"] * bool(first.where)
        lines += [f"  check {first.hint}"] * bool(first.hint)
        if names := list(dict.fromkeys(each.module for each in others if each.module != first.module)):
            more = len(names) - _SHOWN_DIFFERENCES
            lines.append(f"Also: {', '.join(names[:_SHOWN_DIFFERENCES])}{f' and {more} more' * (more > 0)}")
    else:
        lines.append(
            f"FAIL: not compared, as the reference has no module of that name: {', '.join(verdict.not_compared[:8])}"
        )
        lines.append("  give them the reference's names, or map those with `renames`")
    return "\n".join(lines)
