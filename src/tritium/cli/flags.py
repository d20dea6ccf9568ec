"""The engine's options as flags of any command that loads a model."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from tritium.engine.config.option_fields import check_options, kind_of, spellings
from tritium.engine.config.options import Options
from tritium.errors import InputError, located
from tritium.files import check_not_an_input

MAX_CONFIG_BYTES = 1 << 20


def with_options(*kinds: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a command a flag for each option, and `--config`. It gets those that were set as its `options`."""
    return partial(_with_flags, kinds)


def _with_flags(kinds: tuple[Any, ...], command: Callable[..., Any]) -> Callable[..., Any]:
    known = [each for kind in kinds for each in fields(kind)]

    def keyword(name: str, kind: Any, option: Any) -> inspect.Parameter:
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option])

    added = [keyword("config", Path | None, typer.Option(help="A YAML file of options. Flags win over it."))]
    for each in known:
        flags = [f"--{name.replace('_', '-')}" for name in spellings(each)]
        default = f" Default: {each.default}." if each.default else ""
        metavar = "|".join(each.metadata.get("choices", ())) or None
        option = typer.Option(*flags, help=each.metadata["help"] + default, metavar=metavar, show_default=False)
        added.append(keyword(each.name, (list[str] if each.default == () else kind_of(each)) | None, option))

    @wraps(command)
    def run(config: Path | None, **given: Any) -> Any:
        flags = {each.name: value for each in known if (value := given.pop(each.name)) is not None}
        if config:
            named = given.get("output")
            outputs = named if isinstance(named, list) else [named, given.get("plot")]
            for output in outputs:
                if output:
                    check_not_an_input(output, [config])
        return command(**given, options=(_read_config(config, kinds) if config else {}) | flags)

    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "options"]
    run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
    return run


def _read_config(path: Path, kinds: tuple[Any, ...]) -> dict[str, Any]:
    import yaml

    with located(str(path)):
        try:
            if path.stat().st_size > MAX_CONFIG_BYTES:
                raise InputError(f"it is larger than the limit of {MAX_CONFIG_BYTES >> 20} MiB")
            settings = yaml.safe_load(path.read_bytes()) or {}
        except (OSError, yaml.YAMLError, RecursionError) as error:
            raise InputError(str(error)) from None
        if not isinstance(settings, dict):
            raise InputError("it must map option names to values")
        return check_options({str(name).replace("-", "_"): value for name, value in settings.items()}, *kinds)


with_engine_options = with_options(Options)
