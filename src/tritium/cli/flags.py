"""Turns the fields of options classes into flags of a command, and into keys of its `--config` file."""

import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from tritium.cli.launch_line import OTHER_FLAGS
from tritium.engine.config.option_fields import check_options, kind_of, spellings
from tritium.engine.config.options import Options
from tritium.engine.config.translation import Translation, translate
from tritium.errors import InputError, located
from tritium.files import check_not_an_input

MAX_CONFIG_BYTES = 1 << 20

Command = Callable[..., Any]


def with_options(*option_classes: Any) -> Callable[[Command], Command]:
    """Return a decorator that gives a command `--config`, and a flag for each field of these dataclasses.

    The command gets the options that the user set, and no others, as its keyword `options`.
    """
    return partial(_add_flags, option_classes)


def _add_flags(option_classes: tuple[Any, ...], command: Command) -> Command:
    """Wrap a command in a function whose signature, which typer reads, also has the options."""
    option_fields = [field for option_class in option_classes for field in fields(option_class)]

    @wraps(command)
    def run(config: Path | None, **arguments: Any) -> Any:
        """Call the command with its options: those of the config file, overridden by the flags."""
        flag_values = {field.name: arguments.pop(field.name) for field in option_fields}
        options = {name: value for name, value in flag_values.items() if value is not None}
        if "context" in arguments:
            options |= arguments["context"].meta.get(OTHER_FLAGS, {})
        if config:
            for output in _output_paths(arguments):
                check_not_an_input(output, [config])
            options = translate(_read_config(config, option_classes) | options, *option_classes)
            options = check_options(options, *option_classes)
        else:
            options = translate(options, *option_classes)
        return command(**arguments, options=options)

    config_flag = typer.Option(help="A YAML file of options. Flags win over it.")
    parameters = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "options"]
    parameters.append(_keyword_parameter("config", Path, config_flag))
    parameters += [_option_parameter(field) for field in option_fields]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _option_parameter(field: Field[Any]) -> inspect.Parameter:
    """Return the parameter from which typer makes an option's flag. A flag for a tuple may be repeated."""
    flags = [f"--{name.replace('_', '-')}" for name in spellings(field)]
    if kind_of(field) is bool and field.default is None:  # it may be on without its flag
        flags = [f"{flag}/--no-{flag.removeprefix('--')}" for flag in flags]
    help_text = field.metadata["help"]
    if field.default:
        help_text += f" Default: {field.default}."
    metavar = "|".join(field.metadata.get("choices", ())) or None
    value_type = list[str] if field.default == () else kind_of(field)
    flag = typer.Option(*flags, help=help_text, metavar=metavar, show_default=False)
    return _keyword_parameter(field.name, value_type, flag)


def _keyword_parameter(name: str, value_type: Any, flag: Any) -> inspect.Parameter:
    """Return a keyword-only parameter for typer, which is None unless the user gives its flag."""
    annotation: Any = Annotated[value_type | None, flag]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _output_paths(arguments: dict[str, Any]) -> list[Path]:
    """Return the files that a command's `--output`, which may be repeated, and its `--plot` name."""
    output = arguments.get("output")
    paths = output if isinstance(output, list) else [output, arguments.get("plot")]
    return [path for path in paths if path]


def _read_config(path: Path, option_classes: tuple[Any, ...]) -> dict[str, Any]:
    """Check the settings in a YAML file, and return them untranslated. Its keys may have dashes, as flags do."""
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
        options = {str(name).replace("-", "_"): value for name, value in settings.items()}
        check_options(Translation(options, *option_classes).options, *option_classes)
        return options


with_engine_options = with_options(Options)
