"""`tritium verify`: compares a model with transformers, and prints the verdict."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tritium.cli.flags import with_engine_options
from tritium.cli.models import ModelArgument, options_with_model
from tritium.engine.config.options import Options
from tritium.engine.config.validation import parse_options
from tritium.errors import InputError
from tritium.files import check_replaceable, check_writable, write_whole

if TYPE_CHECKING:
    from tritium.models.choice import ModelChoice
    from tritium.perf.verify.probe import Finding
    from tritium.perf.verify.run import Verdict

# These match the start of this command's own files, which may be overwritten: a JSON or text report, and a reference.
_REPORT_OPENING = (
    rb'\{\s*"format": \d+,\s*"passed": \w+,\s*"architecture"' rb"|\S+ \([^\n]*\) against [^\n]*\n(  ran  |PASS|FAIL)"
)
_REFERENCE_OPENING = rb'.{8}\{"__metadata__":\{"tritium_reference"'
_CHECKPOINT_FILES = ("*config*.json", "model*.safetensors*", "tokenizer*")
_MAX_SHOWN_DIFFERENCES = 5
_MAX_SHOWN_NOT_COMPARED = 8


@with_engine_options
def verify(
    name: ModelArgument = None,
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
    destination = output or save_reference
    if destination:
        check_writable(destination)

    from tritium.engine.config.resolve import open_checkpoint, open_model
    from tritium.models.choice import choose_task
    from tritium.perf.verify import run
    from tritium.perf.verify.recording import record_reference
    from tritium.perf.verify.reference import Reference

    options = options_with_model(name, options)
    run.check_options(options)
    parsed = parse_options(options)
    checkpoint = open_checkpoint(parsed)
    if destination:
        _check_not_read(destination, checkpoint.folder, parsed.plugins, reference)
    if output:
        check_replaceable(output, "a report of `verify`", _REPORT_OPENING)

    if save_reference:
        check_replaceable(save_reference, "a saved reference", _REFERENCE_OPENING)
        task, _ = choose_task(checkpoint, parsed.is_embedding)
        recorded = record_reference(checkpoint, task, tiny, parsed.model_impl)
        recorded.save(save_reference)
        print(f"Saved {len(recorded.modules)} modules of {recorded.source} to {save_reference}")
        return

    choice = open_model(parsed, checkpoint)
    _check_plugin_is_used(choice, parsed)
    if reference:
        recorded = Reference.load(reference)
    else:
        recorded = record_reference(checkpoint, choice.task, tiny, parsed.model_impl)
    recorded.check_origin(checkpoint, tiny)
    verdict = run.verify(choice, recorded, options)

    report = _as_text(verdict)
    print(report)
    if output:
        if output.suffix == ".json":
            report = json.dumps({"format": 1, "passed": verdict.passed, **asdict(verdict)}, indent=1)
        write_whole(output, report + "\n")
    raise typer.Exit(0 if verdict.passed else 1)


def _check_not_read(destination: Path, model_folder: Path, plugins: tuple[str, ...], reference: Path | None) -> None:
    """Refuse to write over a file of the checkpoint, a plugin or the reference."""
    if not destination.exists():
        return
    inputs = [reference] if reference else []
    inputs += map(Path, plugins)
    for pattern in _CHECKPOINT_FILES:
        inputs += model_folder.glob(pattern)
    for path in inputs:
        if path.exists() and destination.samefile(path):
            raise InputError(f"that would overwrite {path}, which verify reads")


def _check_plugin_is_used(choice: "ModelChoice", options: Options) -> None:
    """Refuse plugins that register only other architectures. A pass would say nothing about them."""
    from tritium.models.registry import families, is_native

    registered = [name for name, family in families().items() if not is_native(family)]
    if registered and options.plugins and choice.origin != "plugin" and options.model_impl != "transformers":
        raise InputError(f"no plugin runs {choice.checkpoint.architecture}: they register {', '.join(registered)}")


def _as_text(verdict: "Verdict") -> str:
    """Return the report for a person: what ran, and then PASS or FAIL with the details."""
    kind = f"{verdict.origin}, tiny" if verdict.tiny else verdict.origin
    lines = [f"{verdict.architecture} ({kind}) against {verdict.reference}"]
    lines += [f"  ran  {scenario}" for scenario in verdict.scenarios]
    if verdict.passed:
        worst_error = max(verdict.modules.values(), default=0)
        lines.append(
            f"PASS: {len(verdict.modules)} modules within {worst_error:.1e}, results within {verdict.result_error:.1e}"
        )
    elif verdict.differences:
        lines += _describe_differences(verdict.differences)
    else:
        names = ", ".join(verdict.not_compared[:_MAX_SHOWN_NOT_COMPARED])
        lines.append(f"FAIL: not compared, as the reference has no module of that name: {names}")
        lines.append("  give them the reference's names, or map those with `renames`")
    return "\n".join(lines)


def _describe_differences(differences: list["Finding"]) -> list[str]:
    """Return lines that explain the first difference, and name the other modules that differ."""
    first, *later = differences
    lines = [f"FAIL: the first module that differs is {first.module}", f"  {first.what}"]
    if first.where:
        size = "" if first.error is None else f"off by {first.error:.2g}, "
        lines.append(f"  {size}{first.where}")
    if first.hint:
        lines.append(f"  check {first.hint}")

    other_modules = list(dict.fromkeys(finding.module for finding in later if finding.module != first.module))
    if other_modules:
        line = f"Also: {', '.join(other_modules[:_MAX_SHOWN_DIFFERENCES])}"
        num_hidden = len(other_modules) - _MAX_SHOWN_DIFFERENCES
        if num_hidden > 0:
            line += f" and {num_hidden} more"
        lines.append(line)
    return lines
