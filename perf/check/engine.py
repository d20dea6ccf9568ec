"""Checks of a whole engine on a tiny model: graph replay, deferred streams, speculation and the meta device."""

import random
from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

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
_EAGER_TORCH = {"kernel_backend": "torch", "disable_cuda_graph": True}
_LARGE_POOL = {"max_total_tokens": 1024}
_SMALL_POOL = {"max_total_tokens": 56}  # so small that requests are retracted


class _Run(NamedTuple):
    """The results of `_run_requests` on one engine."""

    outputs: list[list[tuple[float | None, int]]]  # each request's (logprob, token) pairs
    stats: dict[str, Any]


def engine_checks(device: torch.device) -> Iterator[Check]:
    """Yield the checks of the engine. The checks of deferred streams and of the meta device always run on the CPU."""
    if HAS_TRITON:
        yield Check("engine replay against eager torch", partial(_check_against_eager, device, "triton", None))
    cpu = torch.device("cpu")
    yield Check("engine on deferred streams", partial(_check_against_eager, cpu, "torch", DeferredStream(0)))
    yield Check("engine with drafts against eager torch", partial(_check_drafts, device))
    yield Check("engine on the meta device", _check_meta)


def _check_against_eager(device: torch.device, backend: str, stream: Stream | None) -> str:
    """Compare an engine that replays graphs, overlaps steps and retracts requests with one that does none of that."""
    options = _TINY | {"device": str(device)}
    expected = _run_requests(options | _EAGER_TORCH | _LARGE_POOL | {"disable_overlap_schedule": True})
    actual = _run_requests(options | _SMALL_POOL | {"kernel_backend": backend}, stream)
    torch.testing.assert_close(actual.outputs, expected.outputs, atol=1e-4, rtol=0)

    stats = actual.stats
    for counter in ("graph_replays", "retractions"):
        if not stats[counter]:
            raise AssertionError(f"the run had no {counter}, so it shows nothing about them")
    if stats["compiles_after_start"]:
        raise AssertionError(f"{stats['compiles_after_start']} kernels were compiled after start")
    return f"{stats['steps']} steps, {stats['graph_replays']} replays, {stats['retractions']} retractions"


def _check_drafts(device: torch.device) -> str:
    """Compare speculative decoding with a tree of draft tokens against plain eager decoding."""
    options = _TINY | _LARGE_POOL | {"device": str(device)}
    speculation = {
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": _TINY["model_path"],
        "speculative_eagle_topk": 2,
        "speculative_num_steps": 2,
    }
    expected = _run_requests(options | _EAGER_TORCH)
    actual = _run_requests(options | speculation)
    torch.testing.assert_close(actual.outputs, expected.outputs, atol=1e-4, rtol=0)

    stats = actual.stats
    if not stats["accepted_tokens"] or stats["compiles_after_start"]:
        raise AssertionError(f"{stats['accepted_tokens']} accepted, {stats['compiles_after_start']} compiled late")
    return f"{stats['accepted_tokens']} of {stats['drafted_tokens']} draft tokens accepted"


def _run_requests(options: dict[str, Any], stream: Stream | None = None) -> _Run:
    """Run three requests that share a prefix: a greedy one, a sampled one, and one sampled with top-k."""
    driver = Driver(options, stream, record=True)
    if draft_policy := driver.scheduler.draft_policy:
        # Use every draft size in turn, whether it pays or not.
        drafts = cycle(draft_policy.drafts)
        draft_policy.choose = lambda *_: next(drafts)  # type: ignore[method-assign]

    rng = random.Random(0)
    prefix = [rng.randrange(500) for _ in range(9)]
    jobs = []
    for seed, (suffix_len, temperature, top_k) in enumerate([(22, 0.0, 0), (3, 0.5, 0), (6, 1.0, 20)]):
        suffix = [rng.randrange(500) for _ in range(suffix_len)]
        params = fixed_length(12, temperature) | {"top_k": top_k, "seed": seed}
        jobs.append(driver.submit(prefix + suffix, params, return_logprob=True))
    driver.finish()

    outputs = []
    for job in jobs:
        entries = driver.results[job]["meta_info"]["output_token_logprobs"]
        outputs.append([(logprob, token) for logprob, token, _ in entries])
    return _Run(outputs, driver.core.stats())


@torch.inference_mode()
def _check_meta() -> str:
    """Run steps on the meta device under torch.compile, where a host read, a CPU tensor or a graph break raises."""
    runner = ModelSpec(_TINY | {"device": "cpu"}).runner(compiled=CompiledLayers("aot_eager"))
    shapes = (
        Shape(3, 3, uniform=True),
        Shape(20, 3, uniform=False),
        Shape(4, 4, uniform=True),
        Shape(9, 2, uniform=False),
    )
    for mode in (EAGER, AS_CAPTURED):
        for shape in shapes:
            WarmUp(runner).dry_run(shape, mode)
    if runner.compilations.total != 2:
        raise AssertionError(f"a decode and a ragged layer took {runner.compilations.total} compilations, not 2")
    return "no host read, stray tensor or graph break"
