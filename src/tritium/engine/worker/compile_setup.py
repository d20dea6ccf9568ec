"""Decides whether an engine uses torch.compile, compiles its layers at start, and reports the outcome."""

import logging

from tritium.compiler.fused_layers import FusedLayers
from tritium.engine.config.options import Options
from tritium.engine.worker.layer_runner import EAGER
from tritium.engine.worker.runner import Runner
from tritium.engine.worker.step_check import check_step
from tritium.engine.worker.warm_up import WarmUp
from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.choice import ModelChoice
from tritium.models.model import run_layer

_log = logging.getLogger("tritium")
# The size of the steps that are compiled first, for which Inductor chooses its blocks and its use of threads.
_TYPICAL_TOKENS = 64


def fused_layers_for(options: Options, choice: ModelChoice, kernels: Kernels) -> FusedLayers | None:
    """Return what compiles the model's layers, or None if they run as they are."""
    on_gpu = kernels.device.type == "cuda"
    is_wanted = options.enable_torch_compile
    if is_wanted is None:
        is_wanted = on_gpu and choice.origin == "transformers" and not options.enable_deterministic_inference
    if not (is_wanted and choice.family.capturable):
        return None

    has_own_kernels = kernels.is_native or kernels.backend == "triton" or (on_gpu and kernels.backend == "auto")
    if choice.origin == "native" and has_own_kernels:
        if kernels.ranks.world.rank == 0:
            _log.info("torch.compile is not used: %s already runs on fused kernels", choice.checkpoint.architecture)
        return None
    return FusedLayers(folds_launches=kernels.fuses_products and choice.origin != "transformers")


def compile_and_check(runner: Runner, fused_layers: FusedLayers, records_lazily: bool) -> str | None:
    """Compile each kind of layer, and return what a trial step finds wrong with the result, if anything.

    If no layer gains by it, the runner goes on as if nothing had been compiled.
    """
    warm_up = WarmUp(runner)
    with fused_layers.timed():
        warm_up.dry_run(runner.buckets.shape(1, uniform=True), EAGER)  # so that inlined ops count as having run
        if records_lazily:  # a native graph returns to Python for each torch op, while a CUDA graph only launches it
            runner.model.run_end = fused_layers
        warm_up.dry_run_forms(_TYPICAL_TOKENS)
        fault = check_step(runner, records_lazily)
    if not fused_layers.num_compiled:
        _run_uncompiled(runner)
    return fault


def give_up(runner: Runner, fault: str, keeps_graphs: bool) -> None:
    """Say what went wrong, and make the runner do without compiled layers, and without graphs unless it keeps them."""
    _run_uncompiled(runner)
    if not keeps_graphs:
        runner.graphs.clear()
        runner.buckets.clear()
    loss = "without torch.compile" if keeps_graphs else "eagerly, without torch.compile or graphs"
    _log.warning("the model runs %s: %s", loss, fault)


def _run_uncompiled(runner: Runner) -> None:
    runner.layer_runner.compiled_layers = None
    runner.model.run_end = run_layer


def report(runner: Runner, fused_layers: FusedLayers) -> None:
    """Put what was compiled, and how long that took, in the log and the statistics."""
    compilations = runner.compilations
    compilations.num_compiled_layers = fused_layers.num_compiled if runner.layer_runner.compiled_layers else 0
    compilations.compile_seconds = round(fused_layers.seconds, 2)
    if runner.kernels.ranks.stage.rank:
        return
    for kind in fused_layers.failures:
        _log.warning("%s cannot be compiled whole, so it runs uncompiled: %s", kind.name, kind.failure)
    _log.info(
        "torch.compile added %.1f s to the start, and %d of %d layers run compiled",
        fused_layers.seconds,
        compilations.num_compiled_layers,
        len(fused_layers.layers),
    )
