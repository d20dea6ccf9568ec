"""Starts a runner from the options: loads the models, allocates the KV cache, compiles and captures graphs.

A *ragged* step is one whose requests may have several tokens each, as in prefill.
"""

import logging
from typing import Any, NamedTuple

import torch

import tritium.kernels.catalog  # noqa: F401  (declares the implementations)
from tritium.batch.limits import Limits
from tritium.compiler.buckets import Buckets
from tritium.compiler.fused_layers import FusedLayers, first_line
from tritium.compiler.graphs import capturer
from tritium.compiler.native_graphs import native_capturer
from tritium.compiler.parallel_builds import only_compiling
from tritium.compiler.streams import Stream, stream_for
from tritium.engine.config.options import Options
from tritium.engine.config.resolve import choose_device
from tritium.engine.kv_transfer.identity import page_identity
from tritium.engine.kv_transfer.settings import check_storage
from tritium.engine.worker.assembly import build_runner, needs_warm_up
from tritium.engine.worker.compile_setup import compile_and_check, fused_layers_for, give_up, report
from tritium.engine.worker.dtypes import choose_dtype
from tritium.engine.worker.kv_pool import pool_pages
from tritium.engine.worker.layer_runner import EAGER
from tritium.engine.worker.models import Models, build_models
from tritium.engine.worker.runner import Runner
from tritium.engine.worker.startup_log import StartupLog
from tritium.engine.worker.step_check import check_step, on_any_rank
from tritium.engine.worker.warm_up import WarmUp
from tritium.kernels.distributed.collectives import Ranks
from tritium.kernels.native.huge_pages import move_to_huge_pages
from tritium.kernels.native.library import GRAPH_TOKENS
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.choice import ModelChoice

_log = logging.getLogger("tritium")


class _GraphSizes(NamedTuple):
    """The most tokens in a step that has a graph."""

    decode: int
    ragged: int


_GPU_GRAPH_SIZES = _GraphSizes(decode=8192, ragged=2048)  # past 2,048 tokens the GPU hides the launches
_RECORDED_GRAPH_SIZES = _GraphSizes(decode=8, ragged=64)  # a recording on a CPU keeps every intermediate tensor


class StartedRunner(NamedTuple):
    """A runner that is ready for its first step."""

    runner: Runner
    num_pages: list[int]  # of each cache group
    identity: dict[str, Any] | None  # what its KV pages depend on, if they may leave the device


def start_runner(
    options: Options,
    choice: ModelChoice,
    stream: Stream | None = None,
    record: bool = False,
    ranks: Ranks = Kernels.ranks,
) -> StartedRunner:
    """Load the models, allocate the KV cache and warm up.

    Tests pass `stream` and `record` to get the behaviour of CUDA's streams and graphs on a CPU.
    """
    device = choose_device(options.device)
    has_tiers = options.enable_hierarchical_cache or options.disaggregation_mode
    if has_tiers:
        check_storage(options)
    stream = stream or stream_for(device)
    startup_log = StartupLog(ranks)
    models = _load_models(options, choice, device, ranks, startup_log)

    limits = models.limits
    buckets = choose_buckets(options, limits, device, record) if models.capturable else Buckets(limits, 0, 0)
    fused_layers = fused_layers_for(options, choice, models.kernels)
    runner = build_runner(options, models, stream, buckets, fused_layers)

    has_triton_kernels = any(binding.default.source.kernels for binding in runner.kernels.bound.values())
    if device.type == "cuda" and has_triton_kernels:
        startup_log.begin("compiling the kernels that are not in Triton's cache")
        compile_kernels(runner)
    num_pages = pool_pages(options, runner)
    runner.kv_cache.allocate(num_pages)
    startup_log.allocated(runner, num_pages)
    startup_log.begin("compiling layers and warming up" if fused_layers else "warming up")
    _warm_up(options, runner, fused_layers, is_foreign=choice.origin == "transformers")
    startup_log.warmed_up(runner)

    if not has_tiers:
        return StartedRunner(runner, num_pages, None)
    drafter_source = models.speculation.source if models.speculation else None
    sources = [choice, drafter_source] if drafter_source else [choice]
    return StartedRunner(runner, num_pages, page_identity(options, runner, sources))


def choose_buckets(options: Options, limits: Limits, device: torch.device, record: bool = False) -> Buckets:
    """Return the padded sizes that get a graph at start."""
    on_gpu = device.type == "cuda"
    if options.disable_cuda_graph or not (on_gpu or record or options.kernel_backend == "triton"):
        return Buckets(limits, 0, 0)
    sizes = _GPU_GRAPH_SIZES if on_gpu else _RECORDED_GRAPH_SIZES
    # With expert parallelism, prompts reach other ranks' experts in exact numbers, which the host must read.
    max_ragged = sizes.ragged if options.ep_size == 1 else 0
    return Buckets(limits, options.cuda_graph_max_bs or sizes.decode, max_ragged)


def compile_kernels(runner: Runner) -> None:
    """Compile the Triton kernels of every shape class on all cores. The warm-up then finds them ready."""
    warm_up = WarmUp(runner, Buckets(runner.limits, 0, 0), EAGER)
    with only_compiling():
        for _ in warm_up.dry_run_all():
            pass
        warm_up.dry_run_extra_shapes()


def _load_models(
    options: Options, choice: ModelChoice, device: torch.device, ranks: Ranks, startup_log: StartupLog
) -> Models:
    """Build and load the models, and warn if one of them makes the engine slower."""
    dtype, dtype_reason = choose_dtype(options, choice, device)
    kernels = Kernels(
        device,
        dtype,
        options.kernel_backend,
        options.attention_backend,
        options.tuning_dir,
        deterministic=options.enable_deterministic_inference,
    )
    if choice.origin == "transformers" and options.model_impl == "auto" and ranks.world.rank == 0:
        notice = f"{choice.checkpoint.architecture} has no native file, so transformers' code runs it."
        _log.warning("%s", " ".join([notice, *choice.family.losses.sentences()]))
    seed = (options.random_seed or 0) if options.load_format == "dummy" else None
    startup_log.begin_loading(choice, kernels, dtype_reason)
    models = build_models(options, choice, kernels.with_settings(ranks=ranks), seed)
    move_to_huge_pages(models.weight_tensors())
    startup_log.loaded(models)
    if models.target.capturable and not models.capturable:
        _log.warning("graphs are off: the drafter has no native file, so transformers' code runs it")
    return models


def _warm_up(options: Options, runner: Runner, fused_layers: FusedLayers | None, is_foreign: bool) -> None:
    """Compile all that a step can need, and give the runner its graphs.

    A *foreign* model is one whose code comes from transformers. If it cannot be compiled or captured, it runs eagerly.
    """
    kernels = runner.kernels
    has_graphs = runner.models.capturable and not options.disable_cuda_graph
    records_lazily = has_graphs and kernels.is_native and not needs_warm_up(kernels, runner.buckets)
    fault = None
    if fused_layers:
        fault = compile_and_check(runner, fused_layers, records_lazily)
    elif is_foreign and runner.buckets.shapes():
        fault = check_step(runner, records_lazily)
    if fault:
        give_up(runner, fault, keeps_graphs=not is_foreign)
        records_lazily &= not is_foreign

    if needs_warm_up(kernels, runner.buckets):
        _capture_graphs(runner, may_fail=is_foreign)
    elif records_lazily:
        max_tokens = min(options.cuda_graph_max_bs or GRAPH_TOKENS, GRAPH_TOKENS)
        WarmUp(runner).record_lazily(max_tokens, native_capturer(kernels.dtype))
    if options.enable_dp_attention and runner.compilations.variants:
        WarmUp(runner).dry_run_packed(options.dp_size)

    if fused_layers:
        fused_layers.stop_compiling()
        report(runner, fused_layers)
    runner.compilations.mark_started()
    if runner.buckets.shapes() and not runner.graphs:
        _log.warning("CUDA graphs are off: the torch implementations read lengths on the host")


def _capture_graphs(runner: Runner, may_fail: bool) -> None:
    """Dry-run and capture every shape. If that fails and `may_fail` is set, warm up again for eager steps."""
    capture = capturer(runner.kernels.device)
    if not (may_fail and runner.buckets.shapes()):
        WarmUp(runner).capture_graphs(capture)
        return

    fault = None
    try:
        WarmUp(runner).capture_graphs(capture)
    except RuntimeError as error:
        fault = f"capturing its graphs failed ({first_line(error)})"
    if fault := on_any_rank(runner, fault):
        give_up(runner, fault, keeps_graphs=False)
        WarmUp(runner).capture_graphs(capture)
