"""Turns keyword arguments into `Options`, and checks the options against each other."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from tritium.engine.config.features import check_features
from tritium.engine.config.layout import Layout, parse_address
from tritium.engine.config.option_fields import check_options
from tritium.engine.config.options import Options
from tritium.engine.config.translation import translate
from tritium.errors import InputError

# Each of these switches needs its size to be above 1.
_NEEDED_SIZES = {
    "enable_dp_attention": "dp_size",
    "enable_eplb": "ep_size",
    "enable_two_batch_overlap": "tp_size",
    "enable_torch_symm_mem": "tp_size",
    "enable_prefill_cp": "tp_size",
}


def parse_options(arguments: Mapping[str, Any]) -> Options:
    """Return the options for an engine's keyword arguments, or raise `InputError` with the first fault."""
    options = Options(**check_options(translate(arguments, Options), Options))
    if not options.model_path:
        raise InputError("model_path (--model) is required: a Hugging Face hub name or a folder")
    _check_token_limits(options)
    _check_switches(options)
    _check_lora(options)
    check_features(options)
    _check_parallel_sizes(options)
    _check_machines(options)
    options.overrides()  # raises if they are not a JSON object
    return options


def _check_token_limits(options: Options) -> None:
    if options.chunked_prefill_size == 0:
        raise InputError("chunked_prefill_size must be at least 1, or -1 for no chunks, got 0")
    if options.max_total_tokens and options.max_total_tokens < options.page_size:
        raise InputError(f"max_total_tokens={options.max_total_tokens} is less than page_size={options.page_size}")


def _check_switches(options: Options) -> None:
    """Refuse a feature's settings while the feature is off, since they would be silently ignored."""
    if not options.disaggregation_mode:
        _refuse_settings(options, "disaggregation_", needs="disaggregation_mode")
    if not options.enable_hierarchical_cache:
        # Disaggregation passes its pages through the host's pool, so it takes that pool's size too.
        allowed = ("hicache_ratio", "hicache_size") if options.disaggregation_mode else ()
        _refuse_settings(options, "hicache_", needs="enable_hierarchical_cache", allowed=allowed)
    if not options.speculative_algorithm:
        _refuse_settings(options, "speculative_", needs="speculative_algorithm")
    if not options.enable_eplb:
        _refuse_settings(options, "eplb_", needs="enable_eplb")
    if not options.has_lora:
        for prefix in "lora_", "max_lora", "max_loaded_loras":
            _refuse_settings(options, prefix, needs="enable_lora")
    for switch, size in _NEEDED_SIZES.items():
        if getattr(options, switch) and getattr(options, size) == 1:
            raise InputError(f"{switch} needs {size} above 1")


def _refuse_settings(options: Options, prefix: str, needs: str, allowed: tuple[str, ...] = ()) -> None:
    """Raise if an option whose name starts with `prefix` differs from its default."""
    for field in fields(options):
        is_set = getattr(options, field.name) != field.default
        if is_set and field.name.startswith(prefix) and field.name not in allowed:
            raise InputError(f"{field.name} needs {needs}")


def _check_lora(options: Options) -> None:
    if options.enable_lora and not (options.lora_paths or options.max_lora_rank):
        raise InputError("enable_lora needs max_lora_rank or lora_paths, to size its slots")
    num_adapters = len(options.adapter_paths())
    if options.max_loaded_loras and num_adapters > options.max_loaded_loras:
        raise InputError(f"lora_paths has more adapters than max_loaded_loras={options.max_loaded_loras}")


def _check_parallel_sizes(options: Options) -> None:
    tp = options.tp_size
    dp = options.dp_size
    ep = options.ep_size
    if options.enable_dp_attention and tp % dp:
        raise InputError(f"with enable_dp_attention, dp_size={dp} must divide tp_size={tp}: try tp_size={tp * dp}")
    if options.enable_prefill_cp and options.enable_dp_attention and tp == dp:
        raise InputError(f"enable_prefill_cp needs attention groups of several ranks: tp_size above dp_size={dp}")
    if tp % ep:
        raise InputError(f"ep_size={ep} must divide tp_size={tp}: try tp_size={ep}")


def _check_machines(options: Options) -> None:
    """Check that the ranks can find each other, and that the machines get equal numbers of them."""
    if options.node_rank >= options.nnodes:
        raise InputError(f"node_rank={options.node_rank} must be below nnodes={options.nnodes}")
    port = 0
    if options.dist_init_addr:
        _, port = parse_address(options.dist_init_addr)
    if options.nnodes > 1 and not port:
        raise InputError("nnodes needs dist_init_addr: an address of machine 0 that the others reach, and a free port")

    layout = Layout.of(options)
    if layout.size % layout.site.total:
        launchers = "processes that torchrun started" if layout.site.by_torchrun else "machines (nnodes)"
        raise InputError(f"{layout.site.total} {launchers} cannot share the {layout.size} ranks of this layout equally")
