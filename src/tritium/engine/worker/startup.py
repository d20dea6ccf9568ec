"""From options to a runner that is ready: device, model, pool, compilation and graphs."""

import logging
from typing import Any

import torch

import tritium.kernels.catalog  # noqa: F401  (declares the implementations)
from tritium.batch.limits import Limits
from tritium.compiler.buckets import Buckets
from tritium.compiler.graphs import capturer
from tritium.compiler.native_graphs import native_capturer
from tritium.compiler.parallel_builds import only_compiling
from tritium.compiler.regional import CompiledLayers
from tritium.compiler.streams import Stream, stream_for
from tritium.engine.config.options import Options
from tritium.engine.config.resolve import choose_device
from tritium.engine.kv_transfer.identity import page_identity
from tritium.engine.kv_transfer.settings import check_storage
from tritium.engine.worker.assembly import build_runner, needs_warm_up
from tritium.engine.worker.kv_pool import pool_pages
from tritium.engine.worker.layer_runner import EAGER
from tritium.engine.worker.models import build_models
from tritium.engine.worker.runner import Runner
from tritium.engine.worker.warm_up import WarmUp
from tritium.kernels.distributed.collectives import Ranks
from tritium.kernels.native.library import GRAPH_TOKENS
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.choice import Choice

_log = logging.getLogger("tritium")

# The largest (decode, ragged) steps with graphs. Past 2,048 tokens the GPU hides the launches; a recording on a CPU
# keeps every intermediate tensor, so its buckets are few.
_GPU_BUCKETS = 8192, 2048
_RECORDED_BUCKETS = 8, 64


def choose_dtype(options: Options, config: Any, device: torch.device) -> torch.dtype:
    if options.dtype != "auto":
        return getattr(torch, options.dtype)
    return stored_dtype(config) if device.type != "cpu" else torch.float32


def stored_dtype(config: Any) -> torch.dtype:
    return config.dtype or torch.bfloat16


def start_runner(
    options: Options, choice: Choice, stream: Stream | None = None, record: bool = False, ranks: Ranks = Kernels.ranks
) -> tuple[Runner, list[int], dict[str, Any] | None]:
    """The runner, the pages of each cache group, and their identity if they may leave the device.

    `stream` and `record` put the test twins in place on a CPU.
    """
    config, device = choice.config, choose_device(options.device)
    if has_tiers := options.enable_hierarchical_cache or options.disaggregation_mode:
        check_storage(options)
    stream = stream or stream_for(device)
    kernels = Kernels(
        device,
        choose_dtype(options, config, device),
        options.kernel_backend,
        options.attention_backend,
        options.tuning_dir,
        deterministic=options.enable_deterministic_inference,
    )
    if choice.origin == "transformers" and options.model_impl == "auto" and not ranks.world.rank:
        _log.warning(
            "%s has no native file, so transformers' code runs it on tritium's attention, without CUDA graphs",
            choice.checkpoint.architecture,
        )
    seed = (options.random_seed or 0) if options.load_format == "dummy" else None
    models = build_models(options, choice, kernels.with_settings(ranks=ranks), seed)
    kernels = models.kernels
    limits = models.limits
    if models.target.capturable and not models.capturable:
        _log.warning("graphs are off: the drafter has no native file, so transformers' code runs it")
    buckets = choose_buckets(options, limits, device, record) if models.capturable else Buckets(limits, 0, 0)
    compiled_layers = CompiledLayers() if options.enable_torch_compile else None
    runner = build_runner(options, models, stream, buckets, compiled_layers)
    if device.type == "cuda" and any(each.default.source.kernels for each in kernels.bound.values()):
        compile_kernels(runner)
    num_pages = pool_pages(options, runner)
    runner.kv_cache.allocate(num_pages)
    warm_up = WarmUp(runner)
    if compiled_layers:
        warm_up.dry_run(buckets.shape(1, uniform=True), EAGER)  # so that inlined ops count as having run
    if needs_warm_up(kernels, buckets, compiled_layers):
        warm_up.capture_graphs(capturer(device))
    elif kernels.is_native and models.capturable and not options.disable_cuda_graph:
        warm_up.record_lazily(min(options.cuda_graph_max_bs or GRAPH_TOKENS, GRAPH_TOKENS), native_capturer())
    if options.enable_dp_attention and runner.compilations.variants:
        warm_up.dry_run_packed(options.dp_size)
    runner.compilations.mark_started()
    if buckets.shapes() and not runner.graphs:
        _log.warning("CUDA graphs are off: the torch implementations read lengths on the host")
    sources = [choice, models.speculation.source] if models.speculation and models.speculation.source else [choice]
    return runner, num_pages, page_identity(options, runner, sources) if has_tiers else None


def compile_kernels(runner: Runner) -> None:
    """Compile the Triton kernels of every shape class on all cores. The warm-up then finds them ready."""
    warm_up = WarmUp(runner, Buckets(runner.limits, 0, 0), EAGER)
    with only_compiling():
        for _ in warm_up.dry_run_all():
            pass
        warm_up.dry_run_extra_shapes()


def choose_buckets(options: Options, limits: Limits, device: torch.device, record: bool = False) -> Buckets:
    on_gpu = device.type == "cuda"
    if options.disable_cuda_graph or not (on_gpu or record or options.kernel_backend == "triton"):
        return Buckets(limits, 0, 0)
    uniform, ragged = _GPU_BUCKETS if on_gpu else _RECORDED_BUCKETS
    # Prompts reach other ranks' experts in exact numbers, which the host must read.
    return Buckets(limits, options.cuda_graph_max_bs or uniform, ragged * (options.ep_size == 1))
