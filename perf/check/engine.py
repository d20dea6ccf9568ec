"""Checks of a whole tiny model: replay against eager, late streams against prompt ones, and the meta device."""

import random
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import Any

import torch

from tritium.batch.tables import Shape
from tritium.compiler.regional import CompiledLayers
from tritium.compiler.streams import DeferredStream, Stream
from tritium.engine.worker.layer_runner import AS_CAPTURED, EAGER
from tritium.engine.worker.warm_up import WarmUp
from tritium.kernels.runtime.language import HAS_TRITON
from tritium.perf.bench.workloads import shipped_models
from tritium.perf.check.ops import Check
from tritium.perf.driver import Driver, fixed_length
from tritium.perf.model_spec import ModelSpec

_TINY = shipped_models()["tiny"] | {
    "dtype": "float32",
    "page_size": 4,
    "chunked_prefill_size": 24,
    "max_running_requests": 4,
}


def engine_checks(device: torch.device) -> Iterator[Check]:
    if HAS_TRITON:
        yield Check("engine replay against eager torch", partial(_check_against_eager, device, "triton", None))
    yield Check(
        "engine on deferred streams", partial(_check_against_eager, torch.device("cpu"), "torch", DeferredStream(0))
    )
    yield Check("engine with drafts against eager torch", partial(_check_drafts, device))
    yield Check("engine on the meta device", _check_meta)


def _check_against_eager(device: torch.device, backend: str, stream: Stream | None) -> str:
    options = _TINY | {"device": str(device), "max_total_tokens": 56}
    eager = {"kernel_backend": "torch", "disable_cuda_graph": True, "disable_overlap_schedule": True}
    expected, _ = _run(options | eager | {"max_total_tokens": 1024}, None)
    got, stats = _run(options | {"kernel_backend": backend}, stream)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    for counter in ("graph_replays", "retractions"):
        if not stats[counter]:
            raise AssertionError(f"the run had no {counter}, so it shows nothing about them")
    if stats["compiles_after_start"]:
        raise AssertionError(f"{stats['compiles_after_start']} kernels were compiled after start")
    return f"{stats['steps']} steps, {stats['graph_replays']} replays, {stats['retractions']} retractions"


def _check_drafts(device: torch.device) -> str:
    options = _TINY | {"device": str(device), "max_total_tokens": 1024}
    expected, _ = _run(options | {"kernel_backend": "torch", "disable_cuda_graph": True}, None)
    drafter = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": _TINY["model_path"]}
    got, stats = _run(options | drafter | {"speculative_eagle_topk": 2, "speculative_num_steps": 2}, None)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    if not stats["accepted_tokens"] or stats["compiles_after_start"]:
        raise AssertionError(f"{stats['accepted_tokens']} accepted, {stats['compiles_after_start']} compiled late")
    return f"{stats['accepted_tokens']} of {stats['drafted_tokens']} guesses accepted"


def _run(given: dict[str, Any], stream: Stream | None) -> tuple[list[Any], dict[str, Any]]:
    """Each request's (logprob, token) pairs, and the engine's counters."""
    driver, rng, jobs = Driver(given, stream, record=True), random.Random(0), []
    if draft_policy := driver.scheduler.draft_policy:  # every size in turn, whether it pays or not
        sizes = cycle(draft_policy.drafts)
        draft_policy.choose = lambda *_: next(sizes)  # type: ignore[method-assign]
    prefix = [rng.randrange(500) for _ in range(9)]
    for i, length in enumerate((22, 3, 6)):
        params = fixed_length(12, temperature=i / 2) | {"top_k": 20 * (i // 2), "seed": i}
        jobs.append(driver.submit(prefix + [rng.randrange(500) for _ in range(length)], params, return_logprob=True))
    driver.finish()
    triples = (driver.results[job]["meta_info"]["output_token_logprobs"] for job in jobs)
    return [[triple[:2] for triple in each] for each in triples], driver.core.stats()


@torch.inference_mode()
def _check_meta() -> str:
    """Meta tensors have no values to read and do not mix with the CPU's; a graph break is an error."""
    runner = ModelSpec(_TINY | {"device": "cpu"}).runner(compiled=CompiledLayers("aot_eager"))
    shapes = Shape(3, 3, True), Shape(20, 3, False), Shape(4, 4, True), Shape(9, 2, False)
    for mode in (EAGER, AS_CAPTURED):
        for shape in shapes:
            WarmUp(runner).dry_run(shape, mode)
    if runner.compilations.total != 2:
        raise AssertionError(f"a decode and a ragged layer took {runner.compilations.total} compilations, not 2")
    return "no host read, stray tensor or graph break"
