"""Builds a `Runner` from its parts. This is the one place that knows which option needs which part."""

from collections.abc import Hashable
from typing import Any

from tritium.batch.lowering import Lowering
from tritium.batch.tables import Shape
from tritium.compiler.buckets import Buckets
from tritium.compiler.graphs import Graph
from tritium.compiler.regional import CompiledLayers
from tritium.compiler.streams import Stream
from tritium.engine.config.options import Options
from tritium.engine.distributed.rank.pipeline_stage import PipelineStage
from tritium.engine.distributed.rank.two_batch_overlap import TwoBatchOverlap
from tritium.engine.worker.attention_planner import AttentionPlanner
from tritium.engine.worker.compilations import Compilations
from tritium.engine.worker.decoding import Decoding, PlainDecoding
from tritium.engine.worker.kv_cache import KVCache
from tritium.engine.worker.layer_runner import EAGER, LayerRunner
from tritium.engine.worker.models import Models
from tritium.engine.worker.runner import Runner
from tritium.engine.worker.speculative.decoding import SpeculativeDecoding
from tritium.engine.worker.uploader import Uploader
from tritium.engine.worker.warm_up import WarmUp
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.model import LayerStack


def build_runner(
    options: Options,
    models: Models,
    stream: Stream,
    buckets: Buckets,
    compiled_layers: CompiledLayers | None = None,
) -> Runner:
    """Return a runner whose KV cache has one page, and which has no graphs yet."""
    model = models.target
    limits = models.limits
    kernels = models.kernels
    graphs: dict[Hashable, Graph[Any]] = {}
    compilations = Compilations(kernels.device, compiled_layers)
    lowering = Lowering(limits, kernels, model.inputs, model.values)
    kv_cache = KVCache(models.all, kernels, limits.page_size)
    kv_cache.allocate_one_page()
    caches = kv_cache.caches[0]

    plain = PlainDecoding(model, kernels, stream, lowering, caches, buckets, compilations)
    decoding: Decoding = plain
    stack: LayerStack = model
    if models.speculation:
        is_padded = needs_warm_up(kernels, buckets)
        speculative = SpeculativeDecoding(plain, models, kernels, kv_cache, graphs, is_padded)
        decoding = speculative
        stack = speculative.drafter.watch(stack)
    if options.enable_two_batch_overlap:
        stack = TwoBatchOverlap(stack, kernels.ranks.interleaver, model.values)
    stage = None
    if kernels.ranks.pipeline.size > 1:
        stage = PipelineStage(kernels.ranks.pipeline, limits.step_tokens, kernels.device)

    runner = Runner(
        models,
        stream,
        buckets=buckets,
        graphs=graphs,
        compilations=compilations,
        kv_cache=kv_cache,
        lowering=lowering,
        uploader=Uploader(model, kernels, stream, lowering, caches, compilations),
        attention=AttentionPlanner(kv_cache, kernels, lowering),
        layer_runner=LayerRunner(stack, kv_cache, stream, compiled_layers, stage),
        decoding=decoding,
    )
    if stage:
        warm_up = WarmUp(runner, Buckets(limits, 0, 0), EAGER)
        stage.connect(lambda: warm_up.dry_run(Shape(1, 1, uniform=True)))
    return runner


def needs_warm_up(kernels: Kernels, buckets: Buckets) -> bool:
    """Return whether steps need Triton kernels compiled, or graphs captured. With C++ kernels they do not."""
    device = kernels.runs_on
    is_interpreted = any(binding.default.interpreted_on(device) for binding in kernels.bound.values())
    return device.type == "cuda" or is_interpreted or bool(buckets.shapes())
