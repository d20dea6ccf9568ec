"""From options to a runner that is ready: device, model, pool, compilation and graphs."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import tritium.kernels.catalog  # noqa: F401  (declares the implementations)
from tritium.batch.limits import Limits
from tritium.batch.tables import aligned
from tritium.compatibility import Feature
from tritium.compiler.buckets import Buckets
from tritium.compiler.graphs import capturer
from tritium.compiler.native_graphs import native_capturer
from tritium.compiler.parallel_builds import only_compiling
from tritium.compiler.regional import CompiledLayers
from tritium.compiler.streams import Stream, stream_for
from tritium.engine.config.features import check_features
from tritium.engine.config.options import Options
from tritium.engine.config.resolve import choose_device
from tritium.engine.distributed.pipeline_stage import StageRunner
from tritium.engine.frontend.lora_registry import add_slots, first_folders
from tritium.engine.kv_transfer.settings import check_tiers, identity
from tritium.engine.worker.kv_pool import pool_pages
from tritium.engine.worker.runner import Runner
from tritium.engine.worker.slicing import SlicingRunner
from tritium.engine.worker.speculative.runner import DraftingRunner
from tritium.engine.worker.speculative.settings import Speculation
from tritium.errors import InputError
from tritium.kernels.distributed.collectives import Ranks
from tritium.kernels.native.library import GRAPH_TOKENS
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.choice import Choice
from tritium.models.layers.caches import CacheGroup, States
from tritium.models.layers.indexer import declare_selections
from tritium.models.model import Model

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


def choose_limits(options: Options, choice: Choice, device: torch.device) -> Limits:
    longest = choice.family.longest(choice.config)
    if options.context_length and options.context_length > longest:
        raise InputError(f"context_length={options.context_length} is more than the model's {longest}")
    max_len = options.context_length or min(longest, choice.pooling.max_tokens or longest)
    chunk, rows = options.chunked_prefill_size or (1024 if device.type == "cpu" else 8192), options.max_running_requests
    chunk = max_len if chunk < 0 else min(max(chunk, max_len * choice.whole_prompts), rows * max_len)
    span, source_len = choice.family.two_way_span(choice.config), choice.family.longest_source(choice.config)
    vocab = choice.config.get_text_config().vocab_size
    limits = Limits(rows, max_len, max(chunk, span), options.page_size, vocab, whole_prompts=choice.whole_prompts)
    return replace(limits, spans=choice.family.spans, two_way_span=span, source_len=source_len)


class Models(NamedTuple):
    target: Model
    limits: Limits  # now that the cache groups are known
    speculation: Speculation | None
    drafter: Model | None
    kind: type[Runner] = Runner

    def runner(self, kernels: Kernels, stream: Stream) -> Runner:
        if self.speculation:
            return DraftingRunner(self.target, kernels, self.limits, stream, self.speculation, self.drafter)
        return self.kind(self.target, kernels, self.limits, stream)


def build_models(options: Options, choice: Choice, kernels: Kernels, seed: int | None) -> Models:
    """With a `seed`, the weights are random."""
    limits, speculation = choose_limits(options, choice, kernels.runs_on), Speculation.of(options, choice)
    if speculation:
        limits = replace(limits, draft=speculation.drafts[-1], lookahead=int(speculation.reads_hidden))
    kernels.drafts, kernels.fuses_shared_experts = speculation is not None, not options.disable_shared_experts_fusion
    kernels.fp8_cache = options.kv_cache_dtype == "fp8"
    folders = first_folders(options, choice) if options.has_lora else None
    model = choice.build(kernels, limits, seed)
    if folders is not None:
        add_slots(options, folders, model, kernels, limits.step_tokens)
    declare_selections(model, aligned(limits.step_tokens), kernels.device, options.enable_return_indexer_topk)
    # A drafter stays within its attention group, so groups need not draft alike.
    ranks, kernels.ranks = kernels.ranks, Ranks(kernels.ranks.attention, kernels.ranks.attention)
    drafter, kernels.ranks = speculation.load(model, kernels, limits, seed) if speculation else None, ranks
    groups = model.groups + (drafter.groups if drafter else [])
    _check_groups(options, limits, groups)
    recurrent = tuple(i for i, group in enumerate(groups) if isinstance(group, States))
    limits = replace(limits, windows=tuple(g.window for g in groups), recurrent=recurrent, switch_len=model.switch_len)
    if options.max_total_tokens:
        limits = limits.within([options.max_total_tokens // limits.page_size] * limits.groups)
    kind = StageRunner if ranks.pipeline.size > 1 else SlicingRunner if options.enable_pdmux else Runner
    return Models(model, limits, speculation, drafter, kind)


def _check_groups(options: Options, limits: Limits, groups: list[CacheGroup]) -> None:
    has_states = any(isinstance(group, States) for group in groups)
    for most in (group.most_nodes for group in groups):
        if limits.draft and 0 < most < limits.draft.nodes:
            raise InputError(f"with this model's cache, speculative_num_draft_tokens must be at most {most}")
    if options.max_mamba_cache_size and not has_states:
        raise InputError("max_mamba_cache_size needs a model with recurrent layers, and this one has none")
    slots_in_a_page = {pool.shape[0] for group in groups for pool in group.pools(limits.page_size, torch.float32)}
    has_trait = {
        Feature.RECURRENT: has_states,
        Feature.SPARSE_ATTENTION: not all(group.takes_trees for group in groups),
        Feature.COMPRESSED_CACHE: not has_states and slots_in_a_page != {limits.page_size},
    }
    check_features(options, [trait for trait in has_trait if has_trait[trait]])


def start_runner(
    options: Options, choice: Choice, stream: Stream | None = None, record: bool = False, ranks: Ranks = Kernels.ranks
) -> tuple[Runner, list[int], dict[str, Any] | None]:
    """The runner, the pages of each cache group, and their identity if they may leave the device.

    `stream` and `record` put the test twins in place on a CPU.
    """
    config, device = choice.config, choose_device(options.device)
    if has_tiers := options.enable_hierarchical_cache or options.disaggregation_mode:
        check_tiers(options, choice)
    stream = stream or stream_for(device)
    kernels = Kernels(
        device,
        choose_dtype(options, config, device),
        options.kernel_backend,
        options.attention_backend,
        options.tuning_dir,
        deterministic=options.enable_deterministic_inference,
    )
    kernels.ranks = ranks
    if choice.origin == "transformers" and options.model_impl == "auto" and not ranks.world.rank:
        _log.warning(
            "%s has no native file, so transformers' code runs it on tritium's attention, without CUDA graphs",
            choice.checkpoint.architecture,
        )
    seed = (options.random_seed or 0) if options.load_format == "dummy" else None
    models = build_models(options, choice, kernels, seed)
    runner, limits = models.runner(kernels, stream), models.limits
    if models.drafter and not models.drafter.capturable and models.target.capturable:
        _log.warning("graphs are off: the drafter has no native file, so transformers' code runs it")
    buckets = choose_buckets(options, limits, device, record) if runner.capturable else Buckets(limits, 0, 0)
    if device.type == "cuda" and any(each.default.source.kernels for each in kernels.bound.values()):
        compile_kernels(runner)
    num_pages = pool_pages(options, runner, buckets)
    runner.allocate(num_pages)
    if options.enable_torch_compile:
        runner.dry_run(buckets.shape(1, uniform=True))  # eagerly, so that inlined ops count as having run
        runner.compiled = CompiledLayers()
    interprets = any(each.default.interpreted_on(device) for each in kernels.bound.values())
    if device.type == "cuda" or interprets or runner.compiled or buckets.shapes():
        runner.warm_up(buckets, capturer(device))
    elif kernels.is_native and runner.capturable and not options.disable_cuda_graph:
        runner.record_lazily(min(options.cuda_graph_max_bs or GRAPH_TOKENS, GRAPH_TOKENS), native_capturer())
    if buckets.shapes() and not runner.graphs:
        _log.warning("CUDA graphs are off: the torch implementations read lengths on the host")
    sources = [choice, models.speculation.source] if models.speculation and models.speculation.source else [choice]
    return runner, num_pages, identity(options, runner, sources) if has_tiers else None


def compile_kernels(runner: Runner) -> None:
    """Compile the Triton kernels of every shape class on all cores. The warm-up then finds them ready."""
    limits = runner.limits
    runner.allocate([1] * limits.groups)
    with only_compiling():
        for _ in runner.dry_run_all(Buckets(limits, 0, 0)):
            pass
        runner.dry_run_transforms()


def choose_buckets(options: Options, limits: Limits, device: torch.device, record: bool = False) -> Buckets:
    on_gpu = device.type == "cuda"
    if options.disable_cuda_graph or not (on_gpu or record or options.kernel_backend == "triton"):
        return Buckets(limits, 0, 0)
    uniform, ragged = _GPU_BUCKETS if on_gpu else _RECORDED_BUCKETS
    # Prompts reach other ranks' experts in exact numbers, which the host must read.
    return Buckets(limits, options.cuda_graph_max_bs or uniform, ragged * (options.ep_size == 1))
