"""`tritium models`: says which architectures run, and how. `port` and `verify` share its model argument."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tritium.cli.flags import with_engine_options
from tritium.cli.progress import log, progress_bar
from tritium.engine.config.option_fields import check_options
from tritium.engine.config.options import Options
from tritium.engine.config.validation import parse_options
from tritium.errors import InputError
from tritium.files import check_replaceable, write_whole
from tritium.perf import filters
from tritium.plugins import load_plugins

ModelArgument = Annotated[str | None, typer.Argument(help="A Hugging Face hub name or a folder.", metavar="[M]")]
_TASK_VERBS = {"generate": "generates text", "embed": "embeds", "classify": "classifies"}
# This matches the start of a page that a sweep wrote, which may be overwritten.
_SWEEP_OPENING = rb"# (Model a|A)rchitectures\s+Every causal language model of transformers"


@with_engine_options
def models(
    name: ModelArgument = None,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Verify transformers' models and published configs at tiny size.")
    ] = False,
    filter: Annotated[
        list[str] | None, typer.Option(help="A glob over the names of the sweep; may be repeated.")
    ] = None,
    output: Annotated[Path | None, typer.Option(help="Where the sweep's table goes, as Markdown.")] = None,
    *,
    options: dict[str, Any],
) -> None:
    """List the registry; or say whether M runs natively, by a plugin, through transformers or not at all.

    No weights are read or downloaded. A folder's weight files are checked by their headers.
    """
    has_model = bool(name or options.get("model_path"))
    globs = filter or [filters.EVERYTHING]
    has_sweep_flags = output or globs != [filters.EVERYTHING]
    if (sweep and has_model) or (not sweep and has_sweep_flags):
        raise InputError("--sweep takes no model, and --output and --filter are for --sweep")
    plugins = check_options(options, Options).get("plugins", ())
    load_plugins(plugins)
    if sweep:
        raise typer.Exit(_sweep(globs, output, plugins))
    if has_model:
        raise typer.Exit(_explain(options_with_model(name, options)))
    _list_registry()


def options_with_model(name: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with the `model_path` that a command's argument or its `--model` names."""
    from tritium.perf.bench.workloads import with_model

    if name:
        if options.get("model_path") not in (None, name):
            raise InputError(f"two models are given: {name} and {options['model_path']}")
        options = options | {"model_path": name}
    parse_options(options)
    return options | {"model_path": with_model(options)["model_path"]}  # a benchmark model's name becomes its folder


def _list_registry() -> None:
    """Print a line for each architecture that has a native model file or a plugin."""
    from tritium.models.loading.versions import missing_release
    from tritium.models.registry import families, is_native

    registry = families()
    name_width = max(map(len, registry))
    for architecture, family in sorted(registry.items()):
        origin = "native" if is_native(family) else "plugin"
        line = f"{architecture:<{name_width}}  {origin}  {', '.join(family.tasks)}"
        if release := missing_release(family.model_type):
            line += f" (needs transformers {release} or later)"
        print(line)
    log("Other decoders may run through transformers' code: ask `tritium models M`.")


def _explain(options: dict[str, Any]) -> int:
    """Print how a model would run or why it is refused, and return the exit status."""
    from tritium.batch.limits import MAX_DEFAULT_CONTEXT
    from tritium.engine.config.resolve import open_model
    from tritium.models.loading.files import Unreadable
    from tritium.perf.model_spec import ModelSpec

    try:
        parsed = parse_options(options)
        choice = open_model(parsed)
        # Building it shows any setting that its layers refuse.
        model_spec = ModelSpec(options | {"device": "cpu"}) if choice.family.capturable else None
        checks_weights = choice.checkpoint.local and parsed.load_format != "dummy"
        lacks_weights = checks_weights and not choice.checkpoint.holds_weights()
        if checks_weights and not lacks_weights:
            choice.checkpoint.check_weight_files()
    except Unreadable:
        raise
    except InputError as error:
        print(f"refused: {error}")
        return 1

    if choice.origin == "native":
        how = f"natively ({choice.family.__name__})"
    elif choice.origin == "plugin":
        how = f"by a plugin ({choice.family.__name__})"
    elif parsed.model_impl == "transformers":
        how = "through transformers' code (as asked)"
    else:
        how = "through transformers' code (it has no native file)"
    max_len = choice.family.longest(choice.config)
    print(f"{choice.checkpoint.architecture} runs {how}. It {_TASK_VERBS[choice.task]}, with up to {max_len} tokens.")
    if max_len > MAX_DEFAULT_CONTEXT and not parsed.context_length:
        print(f"For more than {MAX_DEFAULT_CONTEXT} tokens, set context_length.")
    if lacks_weights:
        print("The folder has no weights, so it runs only with load_format=dummy.")

    losses = choice.family.losses
    if model_spec and choice.origin != "native" and (failures := model_spec.compile_failures()):
        losses = losses._replace(compilation="; ".join(failures))
    for sentence in losses.sentences():
        print(sentence)
    if choice.task == "generate" and (chat_format := _chat_format(choice.checkpoint, parsed)):
        print(chat_format)
    return 0


def _chat_format(checkpoint: Any, options: Options) -> str | None:
    """Return how a model writes tool calls and reasoning, or None if it has no chat template."""
    from tritium.engine.frontend.prompt.chat_template import ChatTemplate
    from tritium.models.loading.files import reading
    from tritium.server.chat.formats.chat_format import ChatFormat

    try:
        tokenizer = None if options.skip_tokenizer_init else checkpoint.tokenizer()
    except InputError as error:
        return f"Tool calls and reasoning: unknown, since {error}"
    source = None
    if options.chat_template:
        with reading(f"the chat template {options.chat_template}"):
            source = Path(options.chat_template).expanduser().read_text("utf-8-sig")
    if tokenizer is None or not (source or tokenizer.chat_template):
        return None
    configured = checkpoint.generation_defaults()[1]
    eos_ids = [*(configured if isinstance(configured, list) else [configured]), tokenizer.eos_token_id]
    return ChatFormat(tokenizer, ChatTemplate(tokenizer, source), eos_ids).summary()


def _sweep(globs: list[str], output: Path | None, plugins: tuple[str, ...]) -> int:
    """Verify each architecture that matches a glob, and return 1 if any differs from transformers."""
    from tritium.perf.verify.sweep import architectures, published_configs, sweep
    from tritium.perf.verify.sweep_page import as_markdown

    if output:
        check_replaceable(output, "the page of an earlier sweep", _SWEEP_OPENING)
    known = [*architectures(), *published_configs()]
    filters.check_each_matches(globs, known, "architecture or published config")
    selected = [name for name in known if filters.is_selected(name, globs)]

    results = []
    with progress_bar("sweeping", len(selected)) as advance:
        for result in sweep(selected, plugins):
            reason = f": {result.why}" if result.why else ""
            print(f"{result.outcome:<9}{result.name}{reason}", flush=True)
            results.append(result)
            advance(1)
    if output:
        write_whole(output, as_markdown(results))
    return 1 if any(result.outcome == "DIFFERS" for result in results) else 0
